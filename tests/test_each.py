"""`each` with statements that write: migrations and maintenance."""

import asyncio

import pytest

import asyncexec
from tests.shop import ACCOUNTS

HAS_COLUMN = "SELECT count(*) FROM information_schema.columns WHERE column_name = 'extra'"


@pytest.fixture
async def tenants(connect, new_database):
    dsn = await new_database(
        "".join(f"CREATE SCHEMA {s}; CREATE TABLE {s}.t (a int);" for s in "xyz")
    )
    return dsn, await connect({s: {"dsn": dsn, "schema": s} for s in "xyz"}, writable=True)


async def test_a_migration_is_all_or_nothing_and_the_catalog_follows(shop):
    executor = shop.executor
    await shop.agree(ACCOUNTS)
    script = "ALTER TABLE accounts ADD extra int; -- a comment; not a statement\nUPDATE accounts SET extra = 6 / (id - {});"
    with pytest.raises(asyncexec.ShardError, match='"s2": division'):
        await executor.each(script.format(5))
    assert await shop.on_each(HAS_COLUMN) == [[(0,)]] * 3
    result = await executor.each(script.format(0))
    assert (sorted(result.rows()), result.rowcount) == (
        [(f"s{n}", "UPDATE 3") for n in range(3)],
        9,
    )
    await executor.each("CREATE VIEW big AS SELECT id FROM accounts WHERE extra > 1")
    assert await executor.fetchval("SELECT count(*) FROM big") == 3


async def test_a_write_on_a_new_connection_is_made_once(shop, connect):
    for _ in range(4):
        await (await connect(shop.dsns[:1], writable=True)).each("INSERT INTO notes VALUES ('x')")
    assert (await shop.on_each("SELECT count(*) FROM notes"))[0] == [(4,)]


async def test_shard_by_shard_reports_each_outcome(tenants, session, server):
    dsn, executor = tenants
    blocker = await session(dsn)
    await blocker.execute("ALTER TABLE x.t ADD extra text")
    await blocker.execute("BEGIN; LOCK TABLE y.t")
    migration = asyncio.create_task(executor.each("ALTER TABLE t ADD extra int", atomic=False))
    await server.until_waiting(1, "relation")
    await server.until(lambda backends: sum(b["state"] != "idle" for b in backends) == 1)
    assert await executor.only("z").fetch("SELECT extra FROM t", timeout=5) == []
    await blocker.execute("COMMIT")
    result = await migration
    assert result.rows() == [("y", "ALTER TABLE"), ("z", "ALTER TABLE")]
    assert {name: error.sqlstate for name, error in result.failures.items()} == {"x": "42701"}
    await blocker.execute("BEGIN; LOCK TABLE y.t")
    result = await executor.each("ALTER TABLE t DROP extra", atomic=False, timeout=0.5)
    assert [type(error) for error in result.failures.values()] == [asyncexec.QueryTimeout]
    assert len(result.rows()) == 2


async def test_what_cannot_run_in_a_transaction(tenants, session):
    dsn, executor = tenants
    index = "CREATE INDEX CONCURRENTLY by_a ON t (a)"
    with pytest.raises(asyncexec.ShardError, match="atomic=False"):
        await executor.each(index)
    assert len((await executor.only("x").each(index, atomic=False)).rows()) == 1
    assert (await executor.each("VACUUM t")).rows() == [(name, "VACUUM") for name in "xyz"]
    with pytest.raises(asyncexec.ShardError, match="does not exist"):
        await executor.each("VACUUM u")
    found = await (await session(dsn)).fetch(
        "SELECT schemaname FROM pg_indexes WHERE indexname = 'by_a'"
    )
    assert list(map(tuple, found)) == [("x",)]


async def test_a_script_that_cannot_run_in_a_transaction(tenants):
    _, executor = tenants
    script = "SET lock_timeout = '9s'; CREATE INDEX CONCURRENTLY by_a ON t (a); ANALYZE t"
    assert (await executor.only("x").each(script, atomic=False)).rows() == [("x", "ANALYZE")]
    assert len((await executor.each("VACUUM t; ANALYZE t")).rows()) == 3
    left = "SELECT current_setting('lock_timeout'), to_regclass('by_a') IS NOT NULL"
    assert sorted((await executor.each(left)).rows()) == [(s, "0", s == "x") for s in "xyz"]
    with pytest.raises(asyncexec.PlanError, match="each cannot run BEGIN"):
        await executor.each("BEGIN; DROP TABLE t; COMMIT")
