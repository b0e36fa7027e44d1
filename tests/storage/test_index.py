"""Indexes on Parquet files, on a disk and in a real object store."""

import os
import random
import re
import shutil
from datetime import UTC, datetime
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import asyncexec
from asyncexec.nodes import IndexScan
from asyncexec.storage.index.format import IndexWriter
from asyncexec.values import types
from tests.support.archives import file_stats, index
from tests.support.minio import Minio
from tests.support.servers import first_column

ROWS = 6000
STORED = Path(__file__).parents[1] / "stored" / "index_v1"


def shuffled(seed=0):
    """Each key is there three times, and one row in a hundred has none."""
    keys = [None if n % 100 == 99 else n // 3 for n in range(ROWS)]
    random.Random(seed).shuffle(keys)
    return pa.table(
        {"k": keys, "n": range(ROWS), "s": [None if k is None else f"s{k:04}" for k in keys]}
    )


def write(folder, table, filesystem=None):
    for part in range(3):
        rows, path = table.slice(part * ROWS // 3, ROWS // 3), f"{folder}/{part}.parquet"
        pq.write_table(rows, path, row_group_size=50, filesystem=filesystem, compression="none")


@pytest.fixture
async def indexed(connect, dsns, tmp_path):
    write(tmp_path, shuffled())
    executor = await connect(dsns[:1], files={"t": tmp_path})
    await index(executor, "t", "k")
    return executor


@pytest.fixture(scope="module")
def minio():
    with Minio() as minio:
        minio.filesystem().create_dir("bucket")
        yield minio


async def test_ranges_forward_and_backward(indexed):
    keys = shuffled()["k"].to_pylist()
    present, nulls = sorted(k for k in keys if k is not None), [None] * keys.count(None)
    for order, expected in {
        "ASC": present + nulls,
        "ASC NULLS FIRST": nulls + present,
        "DESC": nulls + present[::-1],
        "DESC NULLS LAST": present[::-1] + nulls,
    }.items():
        rows = await indexed.fetch(IndexScan("t", ["k", "n"], column="k", order=order))
        assert [k for k, _ in rows] == expected
        assert all(keys[n] == k for k, n in rows)
    scan = IndexScan(
        "t", ["k"], "k > $1 AND k <= 400 AND n % 2 = 0", [100], column="k", order="DESC"
    )
    assert first_column(await indexed.run(scan)) == sorted(
        (k for k in keys[::2] if k is not None and 100 < k <= 400), reverse=True
    )
    with pytest.raises(asyncexec.PlanError, match="there is none"):
        await indexed.run(IndexScan("t", column="n"))


async def test_the_planner_picks_it_for_few_rows(indexed):
    await index(indexed, "t", "s")
    for sql, rows, most in [
        ("SELECT n FROM t WHERE k = 7", 3, 3),
        ("SELECT n FROM t WHERE k IN (7, 1500) OR k BETWEEN 900 AND 901", 12, 12),
        ("SELECT n FROM t WHERE s LIKE 's001_' AND n >= 0", 30, 30),
        ("SELECT n FROM t ORDER BY k LIMIT 5", 5, 6),
        ("SELECT n FROM t WHERE k < 1000 ORDER BY k DESC, n LIMIT 5 OFFSET 2", 5, 24),
    ]:
        assert "IndexScan" in await indexed.explain(sql)
        result = await indexed.run(sql)
        assert result.rowcount == rows
        assert file_stats(result).buffers.reads_issued <= most, sql
    for sql in (
        "SELECT n FROM t WHERE k > 7",
        "SELECT n FROM t WHERE k % 9 = 0",
        "TABLE t ORDER BY k",
    ):
        assert "IndexScan" not in await indexed.explain(sql)
    changed = await indexed.explain("SELECT count(*) FROM t WHERE k > $1", 7, analyze=True)
    assert "changed course" in changed


async def test_explain_shows_the_buffers(connect, dsns, tmp_path):
    near = sorted(range(ROWS), key=lambda n: n + random.Random(n).randrange(200))
    write(tmp_path, pa.table({"k": near}))
    executor = await connect(dsns[:1], files={"t": tmp_path})
    await index(executor, "t", "k")
    figures = (
        r"Buffers: hit=(\d+) read=(\d+) joined in flight=(\d+) reads issued=(\d+) "
        r"mean look-ahead=([\d.]+) I/O wait=([\d.]+) ms"
    )
    runs = [await executor.explain(IndexScan("t", column="k"), analyze=True) for _ in range(2)]
    cold, warm = ([float(n) for n in re.search(figures, text).groups()] for text in runs)
    hit, read, joined, issued, distance, waited = cold
    assert (read, joined > 0, issued <= read, distance > 1, waited > 0) == (120, *[True] * 4)
    assert warm[:4] == [hit + read + joined, 0, 0, 0]


@pytest.mark.parametrize("change", ["rewritten", "same time", "added", "removed", "damaged"])
async def test_an_index_older_than_its_files_is_never_used(indexed, tmp_path, change):
    sql = "SELECT n FROM t WHERE k = 7 ORDER BY n"
    assert "IndexScan" in await indexed.explain(sql)
    held = await indexed.plan(sql)
    before = {path: path.stat() for path in tmp_path.glob("*.parquet")}
    if change in ("rewritten", "same time"):
        write(tmp_path, shuffled(1))
        for path, then in before.items() if change == "same time" else ():
            os.utime(path, ns=(then.st_atime_ns, then.st_mtime_ns))
    elif change == "added":
        shutil.copy(tmp_path / "0.parquet", tmp_path / "3.parquet")
    elif change == "removed":
        (tmp_path / "1.parquet").unlink()
    else:
        [path] = tmp_path.glob("*.index")
        path.write_bytes(path.read_bytes()[:-100])
    rows = pq.read_table(tmp_path).to_pylist()
    assert first_column(await indexed.run(sql)) == sorted(r["n"] for r in rows if r["k"] == 7)
    assert "the index on k is not used" in await indexed.explain(sql)
    with pytest.raises(asyncexec.PlanError, match="cannot be used"):
        await indexed.run(held)
    await index(indexed, "t", "k")
    assert "IndexScan" in await indexed.explain(sql)


async def test_other_keys_under_the_same_size_time_and_footer(connect, dsns, tmp_path):
    path, sql = tmp_path / "t.parquet", "SELECT count(*) FROM t WHERE k = 2"
    plain = {"compression": "none", "use_dictionary": False}
    pq.write_table(pa.table({"k": [0, 1, 2, 3]}), path, **plain)
    executor, then = await connect(dsns[:1], files={"t": path}), path.stat()
    await index(executor, "t", "k")
    path.chmod(0o600)
    assert "IndexScan" in await executor.explain(sql)
    pq.write_table(pa.table({"k": [0, 2, 2, 3]}), path, **plain)
    os.utime(path, ns=(then.st_atime_ns, then.st_mtime_ns))
    assert await executor.fetchval(sql) == 2


async def test_keys_that_were_read_in_another_time_zone(connect, new_database, tmp_path):
    dsn, noon = await new_database("CREATE TABLE t (at timestamptz)"), datetime(2024, 1, 1, 12)
    pq.write_table(pa.table({"at": [noon.replace(year=2000, tzinfo=UTC)]}), tmp_path / "1.parquet")
    pq.write_table(pa.table({"at": [noon]}), tmp_path / "2.parquet")
    berlin, tokyo = [
        await connect([dsn], files={"t": tmp_path}, settings={"TimeZone": zone})
        for zone in ("Europe/Berlin", "Asia/Tokyo")
    ]
    await index(berlin, "t", "at")
    sql = "SELECT count(*) FROM t WHERE at = '2024-01-01 12:00'"
    assert "IndexScan" in await berlin.explain(sql)
    assert [await executor.fetchval(sql) for executor in (berlin, tokyo)] == [1, 1]


async def test_a_small_pool_does_not_read_a_row_group_for_each_row(connect, dsns, tmp_path):
    keys = random.Random(0).sample(range(100_000), 100_000)
    rows = pa.table({"k": keys, "n": range(100_000)})
    pq.write_table(rows, tmp_path / "t.parquet", row_group_size=10_000)
    executor = await connect(dsns[:1], files={"t": tmp_path}, memory_limit="2MB")
    await index(executor, "t", "k")
    expected = rows.sort_by("k").filter(pc.field("n") >= 30_000)["n"].to_pylist()
    result = await executor.run("SELECT n FROM t WHERE n >= 30000 ORDER BY k LIMIT 600")
    assert (first_column(result), file_stats(result).buffers.read <= 20) == (expected[:600], True)
    scan = IndexScan("t", ["n"], "k < 9000 AND n >= 30000", column="k")
    assert first_column(await executor.run(scan)) == [n for n in expected if keys[n] < 9000]


async def test_a_failed_write_leaves_the_old_index(indexed, tmp_path, monkeypatch):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(IndexWriter, "commit", full_disk)
    with pytest.raises(asyncexec.DataError, match=r"could not write.*No space"):
        await index(indexed, "t", "k")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


async def test_only_a_killed_builds_draft_is_deleted(indexed, tmp_path):
    path = (await index(indexed, "t", "k")).path
    running = IndexWriter(indexed.session.state.shards.store.sources["t"], path, types.INT8)
    drafts = list(tmp_path.glob("*.tmp"))
    (tmp_path / f"{os.path.basename(path)}.0123abcd.tmp").touch()
    await index(indexed, "t", "k")
    assert list(tmp_path.glob("*.tmp")) == drafts != []
    running.discard()


async def test_what_cannot_be_indexed(connect, dsns, tmp_path):
    (tmp_path / "c.csv").write_text("a\n1\n")
    pq.write_table(pa.table({"a": [[1]]}), tmp_path / "l.parquet")
    files = {"c": tmp_path / "c.csv", "l": tmp_path / "l.parquet", "m": pa.table({"a": [1]})}
    executor = await connect(dsns[:1], files=files)
    for table, column, cause in [
        ("c", "a", "only Parquet"),
        ("m", "a", "no Parquet files"),
        ("l", "a", "cannot be indexed"),
        ("l", "b", "does not exist"),
        ("x", "a", 'no table "x"'),
    ]:
        with pytest.raises(asyncexec.Error, match=cause):
            await index(executor, table, column)


async def test_an_index_of_format_version_1_opens(connect, dsns, tmp_path):
    shutil.copytree(STORED, tmp_path / "t")
    os.utime(tmp_path / "t" / "rows.parquet", (1_700_000_000, 1_700_000_000))
    executor = await connect(dsns[:1], files={"t": tmp_path / "t"})
    assert await executor.fetch(IndexScan("t", column="k")) == [(1, "b"), (2, "c"), (None, "a")]
    [path] = (tmp_path / "t").glob("*.index")
    path.write_bytes(path.read_bytes()[:-12] + b"\2\0\0\0AXINDEX\n")
    with pytest.raises(asyncexec.PlanError, match="format version 2"):
        await executor.run(IndexScan("t", column="k"))


@pytest.mark.slow
async def test_in_an_object_store_behind_a_slow_link(connect, dsns, link, minio, server):
    write("bucket/archive/year=2024", shuffled(), minio.filesystem())
    slow = await link(f"tcp://127.0.0.1:{minio.port}", round_trip=0.005)
    one = {
        "path": "s3://bucket/archive/year=2024/1.parquet",
        "endpoint": f"http://127.0.0.1:{slow.port}",
        "region": "us-east-1",
        "access_key": minio.access_key,
        "secret_key": minio.secret_key,
    }
    files = {
        "t": minio.url("bucket/archive", slow.port),
        "two": minio.url("bucket/arch*/*/[01].parquet", slow.port),
        "one": one,
        "encoded": one | {"path": "s3://bucket/archive/year%3D2024/1.parquet"},
        "gone": minio.url("bucket/gone.parquet", slow.port),
        "locked": one | {"secret_key": "hunter2hunter2"},
    }
    executor = await connect(dsns[:1], files=files)
    for table, rows in {"t": ROWS, "two": 4000, "one": 2000, "encoded": 2000}.items():
        assert await executor.fetchval(f"SELECT count(n) FROM {table}") == rows
    for table in ("t", "one"):
        sql = f"SELECT n FROM {table} WHERE k BETWEEN 707 AND 712 ORDER BY 1"
        scanned = await executor.run(sql)
        await index(executor, table, "k")
        found = await executor.run(sql)
        assert found.rows() == scanned.rows()
        assert 0 < file_stats(found).row_groups <= 18 < file_stats(scanned).row_groups
    write("bucket/archive/year=2024", shuffled(1), minio.filesystem())
    assert "older than its files" in await executor.explain(sql)
    for table, name in {
        "gone": "s3://bucket/gone.parquet",
        "locked": "s3://bucket/archive",
    }.items():
        with pytest.raises(asyncexec.DataError, match=name) as raised:
            await executor.run(f'TABLE "{table}"')
        assert not re.search(f"hunter2|{minio.secret_key}", str(raised.value))
    for n, rows in enumerate([pa.table({"a": [1]}), pa.table({"a": pa.repeat(0, 2_000_000)})]):
        pq.write_table(rows, f"bucket/[x]/{n:02}.parquet", filesystem=minio.filesystem())
    more = files | {"x": minio.url("bucket/[x]")}
    executor = await connect(dsns[:1], files=more, memory_limit="8MB")
    with pytest.raises(asyncexec.DataError, match=r"/00\.parquet changed"):
        async with executor.stream("TABLE x") as batches:
            await anext(batches)
            pq.write_table(shuffled(), "bucket/[x]/00.parquet", filesystem=minio.filesystem())
            async for _ in batches:
                pass
    # A reading of the catalog is shared, so it would rightly outlive a query that timed out.
    await executor.explain("SELECT count(n) FROM t")
    slow.stall()
    with pytest.raises(asyncexec.QueryTimeout):
        await executor.run("SELECT count(n) FROM t", timeout=0.1)
    await server.assert_nothing_left()
    slow.resume()
