"""Dead, silent and slow servers: retries, failing fast, replicas and hedging."""

import asyncio
import logging

import pytest
import uvloop

import asyncexec
from asyncexec.nodes import Append, ForeignScan
from asyncexec.postgres.pool import endpoint
from asyncexec.testing import Cluster
from tests.support.servers import (
    PATIENCE_SECONDS,
    SLEEP,
    eventually,
    first_column,
    our_tasks,
    series,
)
from tests.support.storm import run_storm
from tests.support.timers import NEVER, LongTimers

WHERE = "SELECT pg_is_in_recovery() FROM t"
WAIT = "pg_advisory_xact_lock_shared(1)"
BLOCKED = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'advisory'"


@pytest.fixture(scope="module")
def servers():
    with Cluster(settings={"synchronous_commit": "on"}) as primary:
        uvloop.run(primary.create_database("db", "CREATE TABLE t AS SELECT 1 AS a"))
        with primary.replica() as replica:
            yield primary, replica


@pytest.fixture
def primary(servers):
    yield servers[0]
    servers[0].start()


@pytest.fixture
def replica(servers):
    return servers[1]


def pool_of(executor, shard="s0"):
    return next(pool for pool in executor.stats().pools if shard in pool.shards)


async def until_count(connection, sql, count):
    async with asyncio.timeout(PATIENCE_SECONDS):
        while await connection.fetchval(sql) != count:  # noqa: ASYNC110
            await asyncio.sleep(0.005)


@pytest.mark.parametrize("writable", [False, True])
async def test_a_dead_idle_connection_is_replaced(connect, link, new_database, server, writable):
    wire = await link(await new_database("CREATE TABLE t (a int)"))
    executor = await connect([wire.dsn], writable=writable)
    plan = ForeignScan("s0", "INSERT INTO t VALUES (1) RETURNING a") if writable else series(1, 1)
    await executor.run(plan)
    wire.stall()  # so that the news of its death has not arrived when it is used
    await server.terminate()
    wire.stall_at(b"").add_done_callback(lambda _: wire.resume())
    assert first_column(await executor.run(plan)) == [1]
    assert await executor.fetchval("SELECT count(*) FROM t") == 2 * writable
    assert pool_of(executor).retries == 1


async def test_an_idle_connection_that_was_dropped_silently_is_replaced(connect, link, dsns):
    wire = await link(dsns[0])
    executor = await connect([wire.dsn])
    await executor.run(series(1, 1))
    await asyncio.sleep(1.05)
    for end in wire._ends:  # as a firewall forgets a connection, and lets new ones through
        end._writable = False
    assert first_column(await executor.run(series(2, 2))) == [2]
    assert pool_of(executor).connections_opened == 2


async def test_a_read_is_retried_a_few_times_and_a_write_never(connect, new_database):
    dsn = await new_database("CREATE SEQUENCE tries")
    sql = "SELECT pg_terminate_backend(pg_backend_pid()), pg_sleep(9)"
    executor = await connect([dsn], writable=True)
    with pytest.raises(asyncexec.ShardUnavailable):
        await executor.run(ForeignScan("s0", f"{sql} WHERE nextval('tries') > 0"))
    assert await executor.fetchval("SELECT last_value FROM tries") == 1
    executor = await connect([dsn])
    with pytest.raises(asyncexec.ShardUnavailable) as raised:
        await executor.run(ForeignScan("s0", sql))
    assert (raised.value.sqlstate, pool_of(executor).retries) == ("57P01", 3)
    with pytest.raises(asyncexec.ShardError):
        await executor.run(ForeignScan("s0", "SELECT 1 / 0"))
    assert pool_of(executor).retries == 3


async def test_a_deadlock_with_a_migration_is_retried(connect, new_database, session, server):
    dsn = await new_database(
        """CREATE TABLE a AS SELECT 1 AS x; CREATE TABLE b AS SELECT 2 AS x;
           CREATE TABLE gate AS SELECT"""
    )
    executor = await connect([dsn], settings={"deadlock_timeout": "10ms"})
    migration, keeper = await session(dsn), await session(dsn)
    await executor.run(sql := "SELECT a.x + b.x FROM a, gate, b")
    async with migration.transaction():
        await migration.execute("SET LOCAL deadlock_timeout = '1min'; LOCK b")
        async with keeper.transaction():  # so that it is the query that closes the cycle
            await keeper.execute("LOCK gate")
            query = asyncio.create_task(executor.fetchval(sql))
            await server.until_waiting(1, "relation")
            locking = asyncio.create_task(migration.execute("LOCK a"))
            await until_count(keeper, "SELECT count(*) FROM pg_locks WHERE NOT granted", 2)
        await locking
    assert (await query, pool_of(executor).retries) == (3, 1)


async def test_a_restart_is_outlasted_and_an_outage_fails_fast(connect, primary, link, caplog):
    wire = await link(primary.dsn("db"))
    executor = await connect([wire.dsn])
    await executor.run(WHERE)
    primary.stop()
    with caplog.at_level(logging.INFO, "asyncexec"):
        with pytest.raises(asyncexec.ShardUnavailable, match="could not connect"):
            await executor.run(WHERE)
        attempts = wire.connections_made
        failures = await asyncio.gather(
            *(executor.run(WHERE) for _ in range(50)), return_exceptions=True
        )
        assert all("keeps failing" in str(failure) for failure in failures)
        assert wire.connections_made - attempts < 5 and pool_of(executor).failing
        primary.start()
        assert await executor.fetchval(WHERE) is False
    assert not pool_of(executor).failing
    assert all(word in caplog.text for word in ("asked again", "is failing", "answers again"))
    assert primary.password not in caplog.text


async def test_a_wrong_password_is_neither_retried_nor_hidden(connect, primary):
    executor = await connect([primary.dsn("db").replace(primary.password, "wrong")])
    for _ in range(5):
        with pytest.raises(asyncexec.ShardUnavailable) as raised:
            await executor.run(series(1, 1))
        assert raised.value.sqlstate == "28P01"
    assert not pool_of(executor).retries


async def test_a_silent_link_ends_a_query_with_no_timeout_but_a_slow_one_does_not(
    connect, link, dsns, session, server, monkeypatch
):
    monkeypatch.setattr(endpoint, "_TICK_SECONDS", 0.02)
    monkeypatch.setattr(endpoint, "_QUIET_SECONDS", 0.05)
    wire, keeper, timers = await link(dsns[0]), await session(dsns[0]), LongTimers(monkeypatch)
    executor = await connect([wire.dsn], connect_timeout=NEVER)
    async with keeper.transaction():
        await keeper.execute("SELECT pg_advisory_xact_lock(1)")
        slow = asyncio.create_task(executor.run(ForeignScan("s0", f"SELECT {WAIT}::text")))
        await server.until_waiting(1, "advisory")
        made = wire.connections_made
        await eventually(lambda: wire.connections_made >= made + 2)  # one check has been answered
    assert (await slow).rowcount == 1 and not pool_of(executor).retries
    wire.stall()
    with pytest.raises(asyncexec.ShardUnavailable, match="connect_timeout"):
        await timers.expire_throughout(executor.run(series(1, 1)))
    assert pool_of(executor).failing


async def test_closing_does_not_wait_for_a_silent_server(connect, link, dsns):
    wire = await link(dsns[0])
    wire.stall()
    executor = await connect([wire.dsn], connect_timeout=600)
    queries = [asyncio.create_task(executor.run(query)) for query in ("TABLE orders", series(1, 1))]
    await eventually(lambda: wire.connections_made == 2)
    await executor.close()
    for query in queries:
        with pytest.raises(asyncexec.ClosedError):
            await query


async def test_a_timeout_names_the_shards_that_are_connecting_or_queued(
    connect, link, dsns, server, monkeypatch
):
    wire, timers = await link(dsns[1]), LongTimers(monkeypatch)
    wire.stall()
    executor = await connect([dsns[0], wire.dsn, dsns[2]], pool_size=1, connect_timeout=600)
    blocker = asyncio.create_task(executor.run(ForeignScan("s0", SLEEP)))
    await server.until_waiting(1)
    query = asyncio.create_task(executor.each("SELECT 1", timeout=NEVER))
    await eventually(lambda: pool_of(executor, "s2").idle)
    await timers.expire()
    with pytest.raises(asyncexec.QueryTimeout, match=r"waiting for s0, s1 \("):
        await query
    blocker.cancel()
    await asyncio.wait([blocker])


async def test_a_partial_query_leaves_out_a_shard_that_would_miss_its_timeout(
    executor, server, monkeypatch
):
    timers = LongTimers(monkeypatch)
    plan = Append(
        [series(1, 2), ForeignScan("s1", f"SELECT generate_series(1, 9000) UNION ALL {SLEEP}")]
    )
    query = asyncio.create_task(executor.run(plan, partial=True, timeout=NEVER))
    await eventually(lambda: pool_of(executor).idle)
    await server.until_waiting(1)
    await timers.expire()
    result = await query
    assert first_column(result) == [1, 2]
    assert list(result.failures) == ["s1"] and isinstance(result.failures["s1"], TimeoutError)
    await server.until(lambda backends: all(b["state"] == "idle" for b in backends))
    await eventually(lambda: not our_tasks())
    await server.assert_nothing_left()


async def test_reads_fail_over_and_back_and_writes_do_not(connect, primary, replica):
    shard = {"dsn": primary.dsn("db"), "replicas": [replica.dsn("db")]}
    executor = await connect({"s0": shard}, writable=True)
    assert await executor.fetchval(WHERE) is False
    primary.stop()
    assert await executor.fetchval(WHERE) is True
    assert await (await connect({"s0": shard})).fetchval(WHERE) is True
    with pytest.raises(asyncexec.ShardUnavailable):
        await executor.each("DELETE FROM t")
    primary.start()
    async with asyncio.timeout(20):
        while await executor.fetchval(WHERE):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
    assert pool_of(executor).failovers


@pytest.mark.parametrize("hedge", [True, 0.05])
async def test_a_slow_read_is_hedged_and_the_loser_cancelled(
    connect, primary, replica, session, hedge
):
    executor = await connect(
        [{"dsn": primary.dsn("db"), "replicas": [replica.dsn("db")]}], hedge=hedge
    )
    keepers = [await session(server.dsn("db")) for server in (primary, replica)]
    for winner, loser in (keepers[::-1], keepers):
        for keeper in keepers:
            await keeper.execute("SELECT pg_advisory_lock(1)")
        query = asyncio.create_task(executor.run(f"{WHERE}, {WAIT}"))
        for keeper in keepers:
            await until_count(keeper, BLOCKED, 1)
        await winner.execute("SELECT pg_advisory_unlock(1)")
        result = await query
        assert (result.rows(), result.stats.scans[0].hedges) == ([(winner is keepers[1],)], 1)
        await until_count(loser, BLOCKED, 0)  # though its lock is still held
        await loser.execute("SELECT pg_advisory_unlock(1)")
        await eventually(lambda: not our_tasks())


async def test_statements_that_share_a_snapshot_stay_on_one_server(connect, primary, replica):
    executor = await connect(
        [{"dsn": primary.dsn("db"), "replicas": [replica.dsn("db")]}], hedge=0.01
    )
    slow = ForeignScan(
        "s0", f"{WHERE}, pg_sleep(CASE WHEN pg_is_in_recovery() THEN 0 ELSE 0.2 END)"
    )
    assert first_column(await executor.run(Append([ForeignScan("s0", WHERE), slow]))) == [False] * 2


async def test_a_retry_never_mixes_two_snapshots(connect, new_database, session, server):
    dsn = await new_database("CREATE TABLE t AS SELECT 1 AS a")
    executor, writer = await connect([dsn]), await session(dsn)
    waiting = ForeignScan("s0", "SELECT a FROM t, pg_sleep(CASE a WHEN 1 THEN 60 ELSE 0 END)")
    plan = Append([ForeignScan("s0", "TABLE t"), waiting], concurrent=False)

    async def break_it():
        await server.until_waiting(1)
        await writer.execute("UPDATE t SET a = 3 - a")
        await server.terminate()

    assert first_column((await asyncio.gather(executor.run(plan), break_it()))[0]) == [2, 2]
    await writer.execute("UPDATE t SET a = 1")
    with pytest.raises(asyncexec.ShardUnavailable):
        async with executor.stream(plan) as batches:
            async for batch in batches:
                assert batch["a"].to_pylist() == [1]
                await break_it()


@pytest.mark.slow
def test_the_corpus_in_a_storm():
    storm = run_storm(200, seed=1)
    assert not storm.wrong
    assert storm.outcomes["the oracle's answer"] > 75 and storm.faults.total() > 5


async def test_a_function_that_writes_is_never_run_again(connect, new_database, session):
    dsn = await new_database("""
        CREATE TABLE t AS SELECT 1 AS v; CREATE TABLE log (v int);
        CREATE FUNCTION bump() RETURNS int LANGUAGE sql AS 'INSERT INTO log VALUES (1) RETURNING v'
    """)
    executor, owner = await connect([dsn], writable=True), await session(dsn)
    await executor.run("SELECT bump(), v FROM t")
    await owner.execute("ALTER TABLE t ALTER v TYPE bigint; DELETE FROM log")
    assert await executor.fetch("SELECT bump(), v FROM t") == [(1, 1)]
    assert await owner.fetchval("SELECT count(*) FROM log") == 1


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.one_in(2)
async def test_a_partial_query_outlasts_a_silent_evaluator(connect, link, dsns, warm):
    wire = await link(dsns[0])
    executor = await connect([wire.dsn, *dsns[1:]], connect_timeout=60)
    sql = "SELECT max(r) FROM (SELECT cardinality(array_agg(id) OVER ()) AS r FROM customers) c"
    if warm:
        await executor.run(sql, partial=True)
    wire.stall()
    result = await executor.run(sql, partial=True, timeout=4)
    assert (result.rows(), list(result.failures)) == ([(200,)], ["s0"])


async def test_a_partial_stream_gives_no_row_if_all_fail(executor, caplog):
    sql = "SELECT count(*) FROM orders WHERE ($1 || id)::int > 0"
    with pytest.raises(asyncexec.ShardError):
        async with executor.stream(sql, "secret", partial=True) as batches:
            await anext(batches)
    assert "left out" in caplog.text and "secret" not in caplog.text


async def test_impatient_callers_do_not_make_a_server_look_dead(connect, link, dsns):
    executor = await connect([(await link(dsns[0], 0.12)).dsn])
    for _ in range(3):
        with pytest.raises(asyncexec.QueryTimeout):
            await executor.run(series(1, 1), timeout=0.2)
    assert first_column(await executor.run(series(1, 1))) == [1]


async def test_queries_that_hold_connections_fail_over_under_a_cap(connect, primary, replica):
    shards = [{"dsn": primary.dsn(n), "replicas": [replica.dsn(n)]} for n in ("db", "postgres")]
    executor = await connect(shards, host_connections=4)
    both = Append([series(1, 1, shard) for shard in executor.shards])
    primary.stop()
    plan = Append([both, both], concurrent=False)
    assert {r.rowcount for r in await asyncio.gather(*(executor.run(plan) for _ in range(20)))} == {
        4
    }


async def test_a_silent_host_is_found_out_once_for_all_its_databases(connect, link, dsns):
    wire = await link(dsns[0])
    wire.stall()
    names = [wire.dsn.replace("shard0", f"other{n}") for n in range(12)]
    executor = await connect(names, host_connections=2, connect_timeout=0.3)
    with pytest.raises(asyncexec.ShardUnavailable, match="connect_timeout"):
        await executor.each("SELECT 1", partial=True)
    assert wire.connections_made == 2
