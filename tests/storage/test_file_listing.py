"""Which files make a table: table formats' logs, odd names, and files that have no time."""

from urllib.parse import quote

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import fs

import asyncexec
from asyncexec.nodes import FileScan, IndexScan
from tests.support.archives import index
from tests.support.minio import Minio
from tests.support.servers import first_column

UUID = "0e7c5f5a-7d0b-4c6e-9f3a-1b2c3d4e5f60"
# A file of the log, a file of rows, and the ways in which a table may come to include that.
LOGGED = {
    "Delta Lake": ("t/_delta_log/0.json", "t/y=1/a.parquet", ["", "t", "t/y=1", "t/y=1/*"]),
    "Spark": ("t/_spark_metadata/0", "t/a.parquet", ["", "t", "t/*.parquet", "**/*.parquet"]),
    "Hudi": ("t/.hoodie/hoodie.properties", "t/eu/a.parquet", ["", "t", "t/*/*.parquet"]),
    "Iceberg": ("t/metadata/v1.metadata.json", "t/data/a.parquet", ["t", "t/data", "*/data/*"]),
    "Paimon": ("t/snapshot/snapshot-1", "t/bucket-0/a.parquet", ["t", "t/bucket-0"]),
    "Hive": ("t/_SUCCESS", "t/delta_0000001_0000001_0000/a.parquet", ["", "t"]),
    "DuckLake": ("t/_SUCCESS", f"t/ducklake-{UUID}.parquet", ["t"]),
}


@pytest.fixture(scope="module")
def minio():
    with Minio() as minio:
        minio.filesystem().create_dir("bucket")
        yield minio


def put(filesystem, path, values=(1,)):
    filesystem.create_dir(path.rpartition("/")[0])
    with filesystem.open_output_stream(path) as file:
        pq.write_table(pa.table({"k": values}), file, compression="none", use_dictionary=False)


@pytest.mark.parametrize("is_local", [True, False])
@pytest.mark.one_in(2)
async def test_files_under_a_log_are_refused(connect, dsns, tmp_path, minio, is_local):
    top = str(tmp_path) if is_local else "bucket/logs"
    filesystem = fs.LocalFileSystem() if is_local else minio.filesystem()
    refused, read = {}, {}
    for name, (log, rows, ways) in LOGGED.items():
        for path in (log, rows):
            put(filesystem, f"{top}/{name}/{path}")
        refused |= {f"{name}/{way}".rstrip("/"): name for way in ways}
        read[f"{name}/{rows}"] = {}
    for path in ("beside/t/_delta_log/0.json", "beside/u/a.parquet", "common/metadata/a.parquet"):
        put(filesystem, f"{top}/{path}")
    read |= {"beside": {}, "beside/u": {}, "common": {}, "Spark/t/a*": {"ignore_log": True}}
    sources = {**{path: {} for path in refused}, **read}
    files = {
        f"t{n}": {"path": f"{top}/{path}", "filesystem": filesystem, **options}
        for n, (path, options) in enumerate(sources.items())
    }
    executor = await connect(dsns[:1], files=files)
    for table, path in zip(files, sources, strict=True):
        if path in read:
            assert await executor.fetch(f"TABLE {table}") == [(1,)], path
            continue
        with pytest.raises(asyncexec.DataError, match=f"(?s)kept by {refused[path]}.*ignore_log"):
            await executor.run(f"TABLE {table}")


async def test_odd_characters_in_keys(connect, dsns, minio):
    keys = ["me@host/a@b", "at=12:00@eu/a", "a b+c#d&e", "a?v=1", "a[1]", "a1", "100%", "a%41", "é"]
    filesystem, files = minio.filesystem(), {}
    for number, key in enumerate(keys):
        put(filesystem, path := f"bucket/odd/{key}.parquet", [number])
        for way, source in enumerate(
            [
                {"path": path, "filesystem": filesystem},
                {"path": f"s3://{path}", "filesystem": filesystem},
                {"path": f"s3://key:se/cret@{quote(path)}?region=x", "filesystem": filesystem},
                minio.url(path),
            ]
        ):
            files[f"t{number}_{way}"] = source
    executor = await connect(dsns[:1], files=files)
    for table in files:
        assert await executor.fetch(f"SELECT k FROM {table}") == [(int(table[1]),)], files[table]


@pytest.fixture
def timeless(tmp_path):
    """fsspec's file system in memory, like several of its remote ones, reports no time."""
    from fsspec.implementations.memory import MemoryFileSystem

    memory, folder = MemoryFileSystem(), f"/{tmp_path.name}"
    yield fs.PyFileSystem(fs.FSSpecHandler(memory)), folder
    memory.rm(folder, recursive=True)


async def test_a_file_with_no_time_is_replaced_by_one_of_its_size(connect, dsns, timeless):
    filesystem, folder = timeless
    put(filesystem, path := f"{folder}/a.parquet", [0, 1, 2, 3])
    assert filesystem.get_file_info(path).mtime_ns is None
    executor = await connect(dsns[:1], files={"t": {"path": folder, "filesystem": filesystem}})
    sql = "SELECT k FROM t WHERE k = $1"
    assert await executor.fetch(sql, 7) == []
    put(filesystem, path, [4, 5, 6, 7])
    assert await executor.fetch(sql, 7) == [(7,)]

    await index(executor, "t", "k")
    assert "IndexScan" in await executor.explain(sql, 5)
    assert await executor.fetch(sql, 5) == [(5,)]
    put(filesystem, path, [4, 5, 5, 7])  # which has the same footer too
    assert first_column(await executor.run(sql, 5)) == [5, 5]
    assert "older than its files" in await executor.explain(sql, 5)


@pytest.mark.parametrize("scan", [FileScan("t"), IndexScan("t", column="k")], ids=["file", "index"])
async def test_a_file_with_no_time_is_replaced_during_a_scan(connect, dsns, timeless, scan):
    filesystem, folder = timeless
    put(filesystem, path := f"{folder}/a.parquet", range(1_000_000))
    executor = await connect(dsns[:1], files={"t": {"path": folder, "filesystem": filesystem}})
    await index(executor, "t", "k")
    with pytest.raises(asyncexec.DataError, match="changed while it was being read"):
        async with executor.stream(scan) as batches:
            await anext(batches)
            put(filesystem, path, range(1, 1_000_001))
            async for _ in batches:
                pass


async def test_a_csv_file_with_no_time_is_replaced(connect, dsns, timeless):
    filesystem, folder = timeless
    files = {"t": {"path": f"{folder}/a.csv", "filesystem": filesystem}}
    executor = await connect(dsns[:1], files=files)
    for content, rows in {b"a\n1\n2\n": [(1,), (2,)], b"a\nxyz\n": [("xyz",)]}.items():
        with filesystem.open_output_stream(f"{folder}/a.csv") as file:
            file.write(content)
        assert await executor.fetch("TABLE t") == rows
