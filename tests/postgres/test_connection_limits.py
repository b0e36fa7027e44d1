"""By default the executor leaves room for a server's other clients, and refuses nothing for it."""

import asyncio
import math
from contextlib import AsyncExitStack, asynccontextmanager

import asyncpg
import pytest
import uvloop

import asyncexec
from asyncexec.nodes import Append, ForeignScan
from asyncexec.postgres.pool import endpoint, host_limiter, quota
from asyncexec.testing import Cluster
from tests.support.apart import apart
from tests.support.servers import PATIENCE_SECONDS, series

USABLE = 18  # of which the executor's share is 12, and 15 at a stretch
NAMES = [f"db{number}" for number in range(22)]
OURS = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'asyncexec'"


@pytest.fixture(scope="module")
def small():
    settings = {"max_connections": USABLE + 3, "max_prepared_transactions": 60, "jit": "off"}

    async def create():
        await cluster.execute(
            "CREATE TABLE t AS SELECT 1 AS a; GRANT ALL ON t TO PUBLIC", "template1"
        )
        for name in NAMES:
            await cluster.create_database(name)
        await cluster.execute(
            f"""CREATE USER app PASSWORD '{cluster.password}';
                CREATE USER few PASSWORD '{cluster.password}' CONNECTION LIMIT 6;
                ALTER DATABASE db21 CONNECTION LIMIT 3"""
        )
        await cluster.execute("REVOKE ALL ON FUNCTION pg_stat_get_activity FROM PUBLIC", "db20")

    with Cluster(settings=settings) as cluster:
        uvloop.run(create())
        yield cluster


@pytest.fixture
def patient(monkeypatch):
    """An executor goes past its share after a long wait, which a busy machine can cause."""
    monkeypatch.setattr(quota, "LONG_SECONDS", math.inf)
    monkeypatch.setattr(host_limiter, "_MAX_FIRST_WAIT_SECONDS", math.inf)
    monkeypatch.setattr(endpoint, "_GOODBYE_SECONDS", PATIENCE_SECONDS)


def dsns_of(cluster, names, user="app"):
    return [cluster.dsn(name).replace("//postgres:", f"//{user}:") for name in names]


@asynccontextmanager
async def peak(cluster):
    """Gives a list that ends up holding the most connections that executors had."""
    watcher, counts, over = await asyncpg.connect(cluster.dsn()), [0], asyncio.Event()
    while await watcher.fetchval(OURS):  # noqa: ASYNC110 (an earlier test's are still ending)
        await asyncio.sleep(0.005)

    async def watch():
        while not over.is_set():
            counts[0] = max(counts[0], await watcher.fetchval(OURS))
            await asyncio.sleep(0.005)

    watching = asyncio.create_task(watch())
    try:
        yield counts
    finally:
        over.set()
        await watching
        counts[0] = max(counts[0], await watcher.fetchval(OURS))
        await watcher.close()


async def burst(executor, queries=8):
    plan = Append([ForeignScan(s, "SELECT pg_sleep(0.03)::text") for s in executor.shards])
    results = await asyncio.gather(*(executor.run(plan) for _ in range(queries)))
    assert {result.rowcount for result in results} == {len(executor.shards)}


@pytest.mark.parametrize(
    ("names", "user", "at_most"),
    [
        (NAMES[:6], "app", 14),
        (NAMES[:6], "postgres", 14),
        (NAMES[:3], "few", 5),
        (["db21"], "app", 2),
    ],
    ids=["server", "superuser", "role", "database"],
)
@pytest.mark.one_in(2)
async def test_the_first_burst_leaves_room(small, patient, connect, names, user, at_most):
    async with peak(small) as most:
        await burst(await connect(dsns_of(small, names, user)))
    assert 2 <= most[0] <= at_most


async def test_spellings_and_users_of_one_server_share_its_cap(small, patient, connect, link):
    dsns = dsns_of(small, NAMES[:3]) + dsns_of(small, NAMES[3:6], "postgres")
    async with peak(small) as most:
        await burst(await connect([(await link(dsn)).dsn for dsn in dsns]))
    assert most[0] <= 14


async def test_other_clients_are_counted(small, patient, connect, session):
    sql = "SELECT pg_advisory_xact_lock_shared(1)::text"

    async def until_each_is_blocked_or_queued():
        async with asyncio.timeout(PATIENCE_SECONDS):
            while True:
                blocked = await others[0].fetchval(f"{OURS} AND wait_event = 'advisory'")
                pools = [pool for executor in executors for pool in executor.stats().pools]
                in_use, waiting = sum(p.in_use for p in pools), sum(p.waiting for p in pools)
                if (in_use, waiting) == (blocked, len(queries) - blocked):
                    return
                await asyncio.sleep(0.005)

    async with peak(small) as most:
        others = [await session(dsn) for dsn in dsns_of(small, NAMES[:8], "postgres")]
        for other in others:
            await other.execute("SELECT pg_advisory_lock(1)")
        executors, queries = [], []
        for _ in range(2):
            executors.append(executor := await connect(dsns_of(small, NAMES[:4])))
            scans = [ForeignScan(shard, sql) for shard in executor.shards * 3]
            queries += [asyncio.create_task(executor.run(scan)) for scan in scans]
            await until_each_is_blocked_or_queued()
        await session(dsns_of(small, ["db0"])[0])
    for other in others:
        await other.execute("SELECT pg_advisory_unlock(1)")
    assert {result.rowcount for result in await asyncio.gather(*queries)} == {1}
    assert most[0] <= 8


async def test_a_server_that_fills_up_is_waited_for(small, connect, session):
    async with peak(small):
        for dsn in dsns_of(small, NAMES[:15]):
            await session(dsn)
        await burst(await connect(dsns_of(small, ["db20"])), 20)  # which hides the count


async def test_writes_over_more_databases_than_the_share(small, connect):
    executor = await connect(dsns_of(small, NAMES[:16], "postgres"), writable=True)

    async def in_a_transaction():
        async with executor.transaction() as tx:
            await tx.run("SELECT a FROM t FOR SHARE")

    await asyncio.gather(*(executor.run("SELECT a FROM t FOR SHARE") for _ in range(2)))
    assert (await executor.run("UPDATE t SET a = 1")).rowcount == 16
    await in_a_transaction()


async def test_transactions_that_each_take_their_connections_one_by_one(small, connect):
    async with peak(small) as most:
        executor = await connect(dsns_of(small, NAMES[:5]), writable=True)

        async def visit_all():
            async with executor.transaction() as tx:
                for shard in executor.shards:
                    await tx.run(series(1, 1, shard))

        await asyncio.gather(*(visit_all() for _ in range(8)))
    assert most[0] < USABLE


async def test_a_query_gets_past_open_transactions_that_hold_the_share(small, connect):
    executor = await connect(dsns_of(small, NAMES[:2]), writable=True)
    async with AsyncExitStack() as stack:
        for shard in executor.shards * 7:
            tx = await stack.enter_async_context(apart(executor.only(shard).transaction()))
            await tx.run("SELECT a FROM t")
        assert await executor.only("s0").fetchval("SELECT a FROM t", timeout=30) == 1


async def test_more_databases_than_the_server_could_hold(small, connect):
    executor = await connect(dsns_of(small, NAMES[:20]), writable=True)
    assert await executor.fetchval("SELECT count(*) FROM t WHERE a >= (SELECT avg(a) FROM t)") == 20
    with pytest.raises(asyncexec.ResourceError, match=rf"max_connections \({USABLE}\)"):
        await executor.run("UPDATE t SET a = 2")
