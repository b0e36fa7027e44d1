"""An INSERT whose rows are sent in chunks acts as one statement on each shard."""

import pyarrow as pa
import pytest

import asyncexec

ROWS = 3_000
TABLES = """
CREATE TABLE t (k int PRIMARY KEY, a text, tags text[]);
CREATE TABLE tree (k int, id int, parent int, pad text, PRIMARY KEY (k, id), FOREIGN KEY (k, parent) REFERENCES tree);
CREATE TABLE r (id int PRIMARY KEY, parent int REFERENCES r, pad text);
CREATE TABLE watched (k int, pad text) PARTITION BY LIST (k);
CREATE TABLE watched_all PARTITION OF watched DEFAULT;
CREATE TABLE calls (seen bigint);
CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql
  AS 'BEGIN INSERT INTO calls SELECT count(*) FROM added; RETURN NULL; END';
CREATE TRIGGER note AFTER INSERT ON watched REFERENCING NEW TABLE AS added EXECUTE FUNCTION note();
"""
OPTIONS = {
    "writable": True,
    "memory_limit": "1MB",  # so that few rows are many chunks
    "replicated": ["r"],
    "placements": [{"keys": dict.fromkeys(["t", "tree", "watched"], "k"), "method": "modulo"}],
}
PAD = "repeat(md5(g::text), 30)"
SERIES = f"FROM generate_series(1, {ROWS}) g"


@pytest.fixture
async def executor(shop, connect):
    for connection in (shop.oracle, *shop.shards):
        await connection.execute(TABLES)
    before = await shop.on_each(objects := "SELECT oid FROM pg_largeobject_metadata ORDER BY 1")
    yield await connect(shop.dsns, **OPTIONS)
    assert await shop.on_each(objects) == before  # another test may have left a ledger there


async def test_an_upsert_cannot_change_a_row_twice(shop, executor):
    upsert = "ON CONFLICT (k) DO UPDATE SET a = excluded.a"
    for sql in (
        f"INSERT INTO t SELECT g % {ROWS - 1}, {PAD} {SERIES} {upsert}",
        f"INSERT INTO t (k, a) VALUES (1, 'a'), (2, 'b'), (1, DEFAULT) {upsert}",
        f"INSERT INTO r SELECT g % {ROWS - 1}, NULL, {PAD} "
        f"FROM (SELECT g {SERIES}) s, (SELECT count(*) FROM t) c ON CONFLICT (id) DO UPDATE SET pad = ''",
    ):
        with pytest.raises(asyncexec.Error) as raised:
            await executor.run(sql)
        assert raised.value.sqlstate == "21000"
    assert await shop.on_each("SELECT k FROM t UNION ALL SELECT id FROM r") == [[]] * 3


async def test_a_large_upsert_returns_its_rows_in_order(shop, executor):
    text = f"""{PAD} || '"\"" \\é'"""
    sql = (
        f"INSERT INTO t SELECT g, nullif({text}, ''), ARRAY['', {text}, NULL] {SERIES} "
        "ON CONFLICT (k) DO UPDATE SET a = '' {} RETURNING *"
    )
    for condition in ("", "WHERE t.k % 5 = 0"):
        async with executor.transaction() as tx, tx.stream(sql.format(condition)) as batches:
            rows = [tuple(row.values()) async for batch in batches for row in batch.to_pylist()]
        expected = list(map(tuple, await shop.oracle.fetch(sql.format(condition))))
        assert (sorted(rows) if condition else rows) == expected


async def test_a_row_may_refer_to_a_later_one(shop, executor):
    await shop.agree(
        f"INSERT INTO tree SELECT g % 2, g, {ROWS} - g % 2, {PAD} {SERIES}", through=executor
    )
    rows = {"id": range(-ROWS, 0), "parent": [-1] * ROWS, "pad": ["x" * 1000] * ROWS}
    await executor.copy("tree", pa.table(rows | {"k": [2] * ROWS}))
    await executor.copy("r", pa.table(rows))
    assert await shop.on_each("SELECT (SELECT count(*) FROM tree), count(*) FROM r") == [
        [(count, ROWS)] for count in (ROWS // 2, ROWS // 2, ROWS)
    ]


async def test_a_statement_trigger_fires_once_on_a_shard(shop, executor):
    await executor.run(f"INSERT INTO watched SELECT g, {PAD} {SERIES}")
    await executor.copy("watched", pa.table({"k": range(ROWS), "pad": ["x" * 1000] * ROWS}))
    await executor.run("INSERT INTO watched VALUES (0, DEFAULT), (3, ''), (1, ''), (4, DEFAULT)")
    large = [(ROWS // 3,)] * 2
    assert await shop.on_each("TABLE calls") == [[*large, (2,)], [*large, (2,)], large]


async def test_what_it_returns_does_not_see_its_earlier_rows(executor):
    sql = (
        f"INSERT INTO r SELECT g, NULL, {PAD} {SERIES}, (SELECT count(*) FROM t) c "
        "RETURNING EXISTS (SELECT FROM r)"
    )
    assert set(await executor.fetch(sql)) == {(False,)}


async def test_tenants_of_one_database(connect, new_database):
    script = "CREATE SCHEMA {0}; CREATE TYPE {0}.mood AS ENUM ('ok'); CREATE TABLE {0}.t (k int PRIMARY KEY, m {0}.mood, pad text);"
    dsn = await new_database(script.format("x") + script.format("y"))
    shards = {name: {"dsn": dsn, "schema": name} for name in "xy"}
    executor = await connect(shards, writable=True, memory_limit="1MB")
    await executor.run(
        f"INSERT INTO t (k, m, pad, _shard) SELECT g, 'ok', {PAD}, chr(120 + g % 2) {SERIES} "
        "ON CONFLICT (k) DO UPDATE SET m = NULL"
    )
    sql = "SELECT _shard, k % 2, count(m) FROM t GROUP BY 1, 2 ORDER BY 1"
    assert await executor.fetch(sql) == [("x", 0, ROWS // 2), ("y", 1, ROWS // 2)]


async def test_rows_with_any_pattern_of_defaults(shop, connect):
    script = """CREATE DOMAIN seven AS int DEFAULT 7; CREATE TABLE wide (
        k int, a int DEFAULT 0.4 + 1.4, b text DEFAULT 'b' || 1, c seven, d numeric(3, 1) DEFAULT 1.25, e int,
        f varchar(2)[] DEFAULT '{f}', g int GENERATED BY DEFAULT AS IDENTITY, h int GENERATED ALWAYS AS (k) STORED)"""
    placements = [{"keys": {"wide": "k"}, "method": "modulo"}]
    executor = await connect(shop.dsns, writable=True, placements=placements)
    await executor.each(script)
    await shop.oracle.execute(script)
    given = ["0", "'x'", "0", "0", "0", "'{x}'"]
    rows = (
        f"({k}, {', '.join('DEFAULT' if k >> n & 1 else v for n, v in enumerate(given))}, "
        f"{'DEFAULT' if k % 3 == 0 else -1}, DEFAULT)"
        for k in range(64)
    )
    sql = f"INSERT INTO wide VALUES {', '.join(rows)} RETURNING k, a, b, c, d, e, f, g > 0, h"
    await shop.agree(sql, through=executor)
    await shop.shards[1].execute("ALTER TABLE wide ALTER a DROP DEFAULT, ALTER e SET DEFAULT 5")
    sql = "INSERT INTO wide (k, a, e) VALUES (0, DEFAULT, DEFAULT), (1, DEFAULT, DEFAULT), (2, 0, 0) RETURNING a, e"
    assert await executor.fetch(sql) == [(2, None), (None, 5), (0, 0)]
    await shop.executor.run(
        "INSERT INTO stamps (id, word) VALUES (DEFAULT, (SELECT max(name) FROM accounts)), (7, 'b')"
    )
    first, *others = await shop.on_each("TABLE stamps ORDER BY id")
    assert ([row[0] for row in first], others) == ([1, 7], [first] * 2)
