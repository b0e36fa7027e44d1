"""MERGE, and writes in WITH."""

import asyncio

import pytest

import asyncexec
from tests.support.random_compound_writes import (
    OPTIONS,
    ROWS,
    TABLES,
    assert_agrees,
    assert_same_outcome,
    random_statement,
)
from tests.support.soak import share

ARCHIVE = "WITH d AS (DELETE FROM items RETURNING k, id, v) INSERT INTO archive TABLE d"
IN_WITH = [
    ARCHIVE,
    "WITH p AS (DELETE FROM parents WHERE k < 5 RETURNING k), t AS (DELETE FROM toys WHERE k IN (TABLE p) RETURNING id), c AS (DELETE FROM children USING p WHERE p.k = children.k) SELECT sum(id) FROM t",
    "WITH p AS (INSERT INTO parents VALUES (20), (21)) INSERT INTO children VALUES (20, 1), (21, 2)",
    "WITH i AS (INSERT INTO parents VALUES (3), (40) ON CONFLICT DO NOTHING RETURNING k) SELECT k, 'new' FROM i UNION ALL SELECT k, 'old' FROM parents WHERE k IN (3, 40)",
    "WITH a AS (INSERT INTO items (k, id) VALUES (1, 1), (2, 2) RETURNING 1) DELETE FROM items WHERE EXISTS (TABLE a)",
    "WITH a AS (UPDATE items SET v = 0 RETURNING *) SELECT id, (SELECT count(*) FROM items i WHERE i.v = a.id) FROM a",
    "WITH d AS (DELETE FROM parents WHERE k > 7 RETURNING *) SELECT (SELECT count(*) FROM toys), count(*) FROM d",
    "WITH d AS (DELETE FROM items RETURNING id) SELECT 1 / (id - 9) FROM d",
    "WITH d AS (DELETE FROM rates RETURNING *) INSERT INTO items (k, id) TABLE d RETURNING *",
    "WITH n AS MATERIALIZED (SELECT id FROM items ORDER BY id LIMIT 2 FOR UPDATE SKIP LOCKED), u AS (UPDATE items i SET v = 0 FROM n WHERE i.id = n.id RETURNING i.*) SELECT * FROM u",
    "WITH p AS (DELETE FROM parents WHERE n = 1 RETURNING k) DELETE FROM children WHERE k IN (TABLE p) RETURNING id",
    "SELECT * FROM (WITH d AS (DELETE FROM items RETURNING id) TABLE d) x",
]
MERGES = [
    "MERGE INTO archive USING (VALUES (9), (9), (10)) v(x) ON id = x WHEN MATCHED THEN DELETE",
    "MERGE INTO archive USING (VALUES (9), (9)) v(x) ON id = x WHEN MATCHED THEN UPDATE SET id = 1",
    "MERGE INTO archive USING (VALUES (9), (NULL)) v(x) ON id = x WHEN NOT MATCHED AND x > 0 THEN INSERT (id) VALUES (x)",
    "MERGE INTO archive a USING items JOIN parents USING (k) ON a.id = items.id WHEN MATCHED THEN UPDATE SET v = n WHEN NOT MATCHED THEN INSERT VALUES (k, id, n)",
    "WITH d AS (DELETE FROM items RETURNING id, k) MERGE INTO archive a USING d ON a.id = d.id WHEN MATCHED THEN UPDATE SET k = d.k WHEN NOT MATCHED THEN INSERT (id) VALUES (d.id)",
]
ON_ONE_SHARD = [
    "WITH c AS (INSERT INTO children VALUES ($1, 1) RETURNING k) INSERT INTO parents SELECT k, 1 FROM c ON CONFLICT DO NOTHING",
    "WITH d AS (DELETE FROM items WHERE k = $1 RETURNING *) INSERT INTO children SELECT k, id FROM d",
    "WITH u AS (UPDATE parents SET n = 9 WHERE k = $1 RETURNING k) INSERT INTO parents SELECT $1, 9 WHERE NOT EXISTS (TABLE u)",
    "WITH i AS (INSERT INTO items (k) VALUES ($1) RETURNING *) TABLE i",
    "MERGE INTO parents p USING (SELECT $1::int) s(k) ON p.k = s.k WHEN MATCHED THEN UPDATE SET n = 5, k = s.k WHEN NOT MATCHED THEN INSERT VALUES (s.k, 6)",
]


def version_of(shards):
    return shards.oracle.get_server_version().major


@pytest.mark.parametrize(("kind", "corners"), [("with_writes", IN_WITH), ("merge", MERGES)])
async def test_they_leave_what_one_server_would(fleet, kind, corners):
    shards = await fleet(TABLES + ROWS, **OPTIONS)
    if kind == "merge" and version_of(shards) < 15:
        pytest.skip("MERGE needs PostgreSQL 15")
    for sql in share(corners, 2, kind):
        await assert_agrees(shards, sql)
    for seed in share(range(120), 24, kind):
        sql, args = random_statement(kind, seed, version_of(shards))
        await assert_agrees(shards, sql, *args)


async def test_one_shard_is_sent_the_statement_as_it_is(fleet):
    shards = await fleet(TABLES + ROWS, **OPTIONS)
    for sql in ON_ONE_SHARD[: None if version_of(shards) >= 15 else -1]:
        for key in (2, 20):
            assert await assert_same_outcome(shards, sql, key)
        plan = await shards.executor.plan(sql, 2)
        assert plan.commits_at_once, sql
    for table in ("parents", "children", "items"):
        await shards.assert_same_rows(table)


async def test_what_one_server_alone_can_do_is_refused(fleet):
    shards = await fleet(
        f"""{TABLES} {ROWS} CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql
                AS 'BEGIN PERFORM FROM archive; RETURN NULL; END';
            CREATE TRIGGER g AFTER DELETE ON items EXECUTE FUNCTION f()""",
        **OPTIONS,
    )
    children_first = (
        "WITH c AS (INSERT INTO children VALUES (30), (31) RETURNING k) INSERT INTO parents TABLE c"
    )
    for sql, cause in ((children_first, "foreign key"), (ARCHIVE, "trigger")):
        with pytest.raises(asyncexec.UnsupportedError, match=cause):
            await shards.executor.run(sql)
    for table in ("parents", "children", "items", "archive"):
        await shards.assert_same_rows(table)


async def test_many_rows_pass_from_one_part_to_the_next_in_little_memory(fleet):
    many = "INSERT INTO items SELECT g, g + 1 FROM generate_series(1, 30000) g WHERE owns(g)"
    shards = await fleet(TABLES + many, memory_limit="256kB", **OPTIONS)
    result = await shards.executor.run(ARCHIVE)
    assert result.rowcount == 30000 and result.stats.spilled_bytes
    sums = "SELECT (SELECT count(*) FROM items), count(*) FROM archive WHERE 's' || id % 3 = _shard"
    assert await shards.executor.fetch(sums) == [(0, 30000)]


async def test_workers_claim_each_job_once(fleet):
    shards = await fleet(TABLES + ROWS, **OPTIONS)
    waiting = "SELECT id FROM items WHERE note = 'n' ORDER BY id LIMIT 2 FOR UPDATE SKIP LOCKED"
    claims = [
        f"WITH next AS ({waiting}) UPDATE items SET note = 'a' FROM next WHERE items.id = next.id RETURNING items.id",
        f"UPDATE items SET note = 'b' WHERE id IN ({waiting}) RETURNING id",
        f"WITH gone AS (DELETE FROM items WHERE id IN ({waiting}) RETURNING id) TABLE gone",
    ]
    claimed = []
    async with shards.executor.transaction() as first:
        claimed += await first.fetch(claims[0])
        for sql in claims:
            claimed += await shards.executor.fetch(sql)
    assert sorted(claimed) == [(n,) for n in range(1, 9)]
    for rows in await asyncio.gather(*map(shards.executor.fetch, claims)):
        assert len(rows) <= 2
        claimed += rows
    assert len({*claimed}) == len(claimed)


async def test_ordered_rows_get_ascending_ids(fleet):
    """SQLAlchemy sorts what this returns by its id, to give each object its own."""
    shards = await fleet("CREATE TABLE t (id serial PRIMARY KEY, k int, n int)")
    rows = ", ".join(f"(${n + 1}::INTEGER, {n})" for n in range(4))
    sql = f"""INSERT INTO t (k, n) SELECT p0::INTEGER, n FROM (VALUES {rows}) AS imp_sen(p0, n)
              ORDER BY n RETURNING id, k, n"""
    for keys, spread in (((2, 2, 0, 1), True), ((1, 4, 1, 7), False)):
        returned = sorted(await shards.executor.fetch(sql, *keys))
        assert [row[1:] for row in returned] == [*zip(keys, range(4), strict=True)]
        plan = await shards.executor.explain(sql, *keys)
        assert ("DrawKeys" in plan) == spread and "CheckUnique" not in plan
