"""Tenants are added, dropped and migrated while queries run."""

import asyncio
from contextlib import asynccontextmanager

import pytest

import asyncexec

TABLES = """
CREATE TABLE {0}.users (id int PRIMARY KEY, old text, wide int);
CREATE TABLE {0}.bills (user_id int, amount int);
INSERT INTO {0}.users VALUES (1), (2);
INSERT INTO {0}.bills VALUES (1, 1), (2, 2);
"""
TENANT = "CREATE SCHEMA {0};" + TABLES
# Each gives 1 for every tenant that it reads.
OVER_ALL = (
    "SELECT count(*) / 2 FROM users",
    "SELECT count(DISTINCT _shard) FROM users WHERE id = 1",
    "SELECT sum(amount) / 3 FROM users JOIN bills ON user_id = id",
)
OVER_ONE = (
    "SELECT count(*) / 2 FROM t000.users",
    "SELECT max(id) / 2 FROM users WHERE _shard = 't001'",
)


@pytest.fixture
def tenants(resources, new_database, session):
    async def opened(count, **options):
        dsn = await new_database("".join(TENANT.format(f"t{n:03}") for n in range(count)))
        search = {"dsn": dsn, "schemas": "t*"}
        executor = await resources.enter_async_context(
            asyncexec.connect(discover=search, isolated=True, **options)
        )
        return executor, await session(dsn)

    return opened


@asynccontextmanager
async def under_load(executor):
    """Gives every answer or error of the queries over all tenants, once the block has ended."""
    answers, running = [], True

    async def repeat(sql):
        while running:
            try:
                answer = await executor.fetchval(sql)
            except asyncexec.Error as error:
                answer = f"{sql}: {error}"
            if sql in OVER_ALL or answer != 1:
                answers.append(answer)

    callers = [asyncio.create_task(repeat(sql)) for sql in (*OVER_ALL, *OVER_ONE)]
    try:
        yield answers
    finally:
        running = False
        await asyncio.gather(*callers)


@pytest.mark.slow
async def test_a_migration_rolls_through_a_hundred_tenants(tenants):
    executor, admin = await tenants(100, refresh_interval=0.5)
    async with under_load(executor) as answers:
        for name in executor.shards:
            await admin.execute(f"ALTER TABLE {name}.users ADD note text DEFAULT '', DROP old")
            await admin.execute(f"CREATE INDEX ON {name}.bills (user_id)")
            await admin.execute(f"ALTER TABLE {name}.users ALTER wide TYPE bigint")
    assert set(answers) == {100}


@pytest.mark.slow
async def test_tenants_are_added(tenants):
    executor, admin = await tenants(5, refresh_interval=0.1)
    async with under_load(executor) as answers:
        for name in (f"t{n:03}" for n in range(5, 25)):
            await admin.execute(f"CREATE SCHEMA {name}")
            await executor.refresh()
            assert name in executor.shards
            await admin.execute(TABLES.format(name))
            assert await executor.fetchval(f"SELECT count(*) FROM {name}.users") == 2
    assert answers and set(answers) <= set(range(5, 26))
    assert [await executor.fetchval(sql) for sql in OVER_ALL] == [25] * 3


@pytest.mark.slow
async def test_tenants_are_dropped(tenants):
    executor, admin = await tenants(12)
    async with under_load(executor) as answers:
        for left in range(11, 3, -1):
            # One table at a time, or the server may choose the DROP as a deadlock's victim.
            for what in ("TABLE {}.users", "TABLE {}.bills", "SCHEMA {}"):
                await admin.execute("DROP " + what.format(f"t{left:03}"))
            assert await executor.fetchval(OVER_ALL[0]) == left
    assert answers and set(answers) <= set(range(4, 13))


async def test_a_database_is_dropped(connect, cluster):
    for name in ("leaving1", "leaving2"):
        await cluster.create_database(name, "CREATE TABLE t AS SELECT 1 AS a")
    executor = await connect(
        {"main": cluster.dsn()}, discover={"dsn": cluster.dsn(), "databases": "leaving?"}
    )
    assert await executor.fetchval("SELECT count(*) FROM t") == 2
    await cluster.execute("DROP DATABASE leaving1 WITH (FORCE)")
    assert await executor.fetchval("SELECT count(*) FROM t") == 1
    assert executor.shards == ["main", "leaving2"]
