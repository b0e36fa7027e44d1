"""A real PgBouncer in transaction mode, with fewer servers than we have connections."""

import asyncio
from decimal import Decimal

import asyncpg
import pytest

import asyncexec
from asyncexec.nodes import Append, ForeignScan, Limit, MergeAppend, NestedLoop, Outer, Sort
from asyncexec.testing import PgBouncer
from tests.support.servers import ENDLESS, PATIENCE_SECONDS, SLEEP, first_column, local, series
from tests.support.sql import CORPUS, PLACED, disagreement, oracle_answer

SHARDS = ["shard0", "shard1", "shard2"]
SESSION = """
SELECT pg_backend_pid(), current_user, current_setting('app.tenant', true) > '' IS TRUE,
       (SELECT count(*) FROM pg_prepared_statements), (SELECT count(*) FROM pg_cursors),
       session_user, to_regclass('pg_temp.left_over'),
       (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()),
       (SELECT array_agg(name || '=' || setting ORDER BY name) FROM pg_settings
        WHERE name !~ '^plpgsql')"""


@pytest.fixture
def pooler(cluster, resources):
    def started(servers=1, connect_query="", **settings):
        settings = {"default_pool_size": servers, **settings}
        return resources.enter_context(
            PgBouncer(cluster, settings=settings, connect_query=connect_query)
        )

    return started


@pytest.fixture
def neighbour(resources):
    """Another client of the pooler, which keeps no statements either."""

    async def opened(dsn):
        connection = await asyncpg.connect(
            dsn, statement_cache_size=0, server_settings={"application_name": "test"}
        )
        resources.push_async_callback(connection.close)
        return connection

    return opened


async def state(connection):
    async with connection.transaction():
        return tuple(await connection.fetchrow(SESSION))


def shard_dsns(bouncer):
    return [bouncer.dsn(name) for name in SHARDS]


def name_of(dsn):
    return dsn.rpartition("/")[2]


@pytest.mark.parametrize("mode", [{}, {"fetch_size": 50}, {"writable": True}], ids=str)
@pytest.mark.one_in(3)
async def test_sql_beside_other_clients_leaves_nothing_behind(
    pooler, connect, neighbour, oracle, mode
):
    bouncer = pooler(servers=1)
    other = await neighbour(bouncer.dsn("shard0"))
    before = await state(other)
    settings = {"work_mem": "9MB", "app.tenant": "7", "application_name": "ours"}
    executor = await connect(shard_dsns(bouncer), settings=settings, **PLACED, **mode)
    turn = asyncio.Lock()

    async def check(sql):
        async with turn:
            expected = await oracle_answer(oracle.connection, sql)
            assert await state(other) == before
        return [await disagreement(executor, expected, sql) for _ in range(2)]

    faults = await asyncio.gather(*map(check, CORPUS[::7]))
    assert not [fault for pair in faults for fault in pair if fault]
    assert await state(other) == before


async def test_a_warm_query_is_one_round_trip(pooler, connect, link):
    wire = await link(pooler().dsn("shard0"))
    executor = await connect([wire.dsn])
    for query, text in [
        (series(1, 3), b"generate_series"),
        ("SELECT count(*) FROM orders", b"orders"),
    ]:
        await executor.run(query)
        wire.stall()
        written = wire.stall_at(text)
        task = asyncio.create_task(executor.run(query))
        await asyncio.wait_for(written, PATIENCE_SECONDS)  # though no reply can have come
        wire.resume()
        sent = wire.bytes_to_server
        assert [scan.round_trips for scan in (await task).stats.scans] == [1]
        assert wire.bytes_to_server == sent


async def test_without_a_pooler_statements_are_kept(connect):
    executor = await connect(pool_size=1)
    kept = ForeignScan("s0", "SELECT statement FROM pg_prepared_statements")
    for _ in range(2):
        assert first_column(result := await executor.run(kept)) == [kept.sql]
    assert result.stats.scans[0].round_trips == 1


@pytest.mark.parametrize("mode", [{}, {"fetch_size": 1}, {"writable": True}], ids=str)
async def test_a_changed_table_is_noticed(pooler, connect, cluster, new_database, mode):
    name = name_of(await new_database("CREATE TABLE t AS SELECT 1.5::numeric(4, 1) AS a"))
    executor = await connect([pooler().dsn(name)], pool_size=1, **mode)
    scan = ForeignScan("s0", "SELECT * FROM t")
    for change, expected in [
        ("SELECT", {"a": Decimal("1.5")}),
        ("ALTER TABLE t ALTER a TYPE numeric(9, 3) USING 1.625", {"a": Decimal("1.625")}),
        ("ALTER TABLE t RENAME a TO b", {"b": Decimal("1.625")}),
        ("ALTER TABLE t ALTER b TYPE text", {"b": "1.625"}),
        ("ALTER TABLE t ADD c int DEFAULT 2", {"b": "1.625", "c": 2}),
        ("ALTER TABLE t ADD d int DEFAULT 3", {"b": "1.625", "c": 2, "d": 3}),
    ]:
        await cluster.execute(change, name)
        for query in (scan, Append([scan, Limit(scan, 0)]), scan.sql):
            result = await executor.run(query)
            assert result.columns == list(expected)
            assert [tuple(row) for row in result.rows()] == [tuple(expected.values())]


async def test_a_changed_collation_or_parameter_is_noticed(pooler, connect, cluster, new_database):
    name = name_of(await new_database("CREATE TABLE t AS SELECT unnest('{a,B}'::text[]) a, 1 b"))
    executor = await connect([pooler().dsn(name)], pool_size=1)
    plan = Sort(ForeignScan("s0", "SELECT a FROM t"), ["a"])
    assert first_column(await executor.run(plan)) == ["B", "a"]
    assert (await executor.run(ForeignScan("s0", "SELECT FROM t WHERE b = $1", [1]))).rowcount == 2
    await cluster.execute(
        'ALTER TABLE t ALTER a TYPE text COLLATE "und-x-icu", ALTER b TYPE text', name
    )
    fresh = await connect([cluster.dsn(name)])
    outcomes = await asyncio.gather(executor.run(plan), fresh.run(plan), return_exceptions=True)
    ours, theirs = (str(o) if isinstance(o, Exception) else first_column(o) for o in outcomes)
    assert ours == theirs != ["B", "a"]
    by_text = ForeignScan("s0", "SELECT FROM t WHERE b = $1", ["1"])
    assert (await executor.run(by_text)).rowcount == 2


async def test_writes_keep_the_poolers_settings_and_leave_none(pooler, connect, neighbour, cluster):
    await cluster.execute("CREATE DATABASE latin ENCODING LATIN1 TEMPLATE template0")
    await cluster.execute("CREATE TABLE t (a text); GRANT ALL ON t TO public", "latin")
    bouncer = pooler(connect_query="SET lock_timeout = '7s'")
    other = await neighbour(bouncer.dsn("latin"))
    before = await state(other)
    assert "lock_timeout=7000" in before[-1]
    executor = await connect([bouncer.dsn("latin")], writable=True, pool_size=1)
    meddling = """set_config('work_mem', '9MB', false) || set_config('app.tenant', '7', false)
        || set_config('lock_timeout', '1s', false) || set_config('role', 'pg_monitor', false)"""
    insert = ForeignScan("s0", f"INSERT INTO t VALUES ($1) RETURNING *, {meddling}", ["é"])
    for plan in (insert, Append([insert, insert]), ForeignScan("s0", f"SELECT {meddling}")):
        await executor.run(plan)
        assert await state(other) == before
    await executor.each(
        "CREATE TEMP TABLE left_over (); SELECT pg_advisory_lock(1); SET SESSION AUTHORIZATION pg_monitor"
    )
    assert await state(other) == before
    await other.execute("ALTER TABLE t ADD b int")
    assert (await executor.run(insert)).columns[:2] == ["a", "b"]
    with pytest.raises(asyncexec.ShardError, match="division by zero"):
        await executor.run(Append([insert, ForeignScan("s0", "SELECT 1 / 0")]))
    written = "SELECT a, length(a), current_setting('application_name') FROM t"
    rows = (await executor.run(ForeignScan("s0", written))).rows()
    assert [tuple(row) for row in rows] == [("é", 1, "asyncexec")] * 4


async def test_schema_shards(pooler, connect, neighbour, new_database):
    script = "".join(
        f"CREATE SCHEMA t{i}; CREATE TABLE t{i}.t AS SELECT {i} AS a;" for i in range(5)
    )
    dsn = pooler().dsn(name_of(await new_database(script)))
    other = await neighbour(dsn)
    before = await state(other)
    shards = {f"t{i}": {"dsn": dsn, "schema": f"t{i}"} for i in range(5)}
    executor = await connect(shards, isolated=True)
    scans = [executor.run(ForeignScan(f"t{i % 5}", "SELECT a FROM t")) for i in range(30)]
    assert [first_column(r) for r in await asyncio.gather(*scans)] == [[i % 5] for i in range(30)]
    assert await executor.fetchval("SELECT sum(a) FROM t") == 10
    assert await state(other) == before


@pytest.mark.both_loops
async def test_a_timeout_and_a_limit_stop_the_server(pooler, connect, server):
    executor = await connect([pooler().dsn("shard0")])
    pid = ForeignScan("s0", "SELECT pg_backend_pid()")
    before = first_column(await executor.run(pid))
    with pytest.raises(asyncexec.QueryTimeout):
        await executor.run(ForeignScan("s0", SLEEP), timeout=0.1)
    assert not [b for b in await server.running() if b["query"] == SLEEP]
    assert (await executor.run(Limit(ForeignScan("s0", ENDLESS), 5))).rowcount == 5
    assert first_column(await executor.run(pid)) == before


@pytest.mark.slow
async def test_waiting_for_a_server_ends_in_a_clear_error(pooler, connect, neighbour):
    dsn = pooler(query_wait_timeout=0.6).dsn("shard0")
    other, executor = await neighbour(dsn), await connect([dsn])
    await executor.run(series(1, 1))
    async with other.transaction():
        for _ in ("an old connection", "a new one"):
            with pytest.raises(asyncexec.ShardUnavailable, match="query_wait_timeout"):
                await executor.run(series(1, 1))
    assert (await executor.run(series(1, 1))).rowcount == 1


async def test_long_requests_behind_an_unanswered_rollback(pooler, connect):
    executor = await connect([pooler(servers=2).dsn("shard0")], pool_size=4)

    async def caller(number):
        for size in range(1000, 400_000, 10_000):
            text = str(number) * size
            scan = ForeignScan("s0", "SELECT length($1::text), left($1, 1)", [text])
            rows = (await executor.run(Append([scan, scan]), timeout=20)).rows()
            assert [tuple(row) for row in rows] == [(size, str(number))] * 2

    await asyncio.gather(*map(caller, range(6)))


async def test_queries_that_hold_several_databases_cannot_deadlock(pooler, connect):
    dsns = shard_dsns(pooler(servers=1))
    executors = [await connect(dsns), await connect(dsns)]

    def crosswise(first, second):
        def echo(shard, column, name):
            return ForeignScan(shard, f"SELECT $1::int + 1 AS {name}", [Outer(column)])

        inner = NestedLoop(local(a=[1, 2]), echo(first, "a", "b"))
        return NestedLoop(inner, echo(second, "b", "c"))

    plans = [crosswise(f"s{i % 3}", f"s{(i + 1 + i % 2) % 3}") for i in range(24)]
    for _ in ("cold", "warm"):
        runs = (executors[i // 12].run(plan, timeout=20) for i, plan in enumerate(plans))
        for result in await asyncio.gather(*runs):
            assert sorted(map(tuple, result.rows())) == [(1, 2, 3), (2, 3, 4)]


@pytest.mark.parametrize("mode", [{}, {"fetch_size": 20_000, "prefetch": 1}], ids=str)
async def test_a_paused_scan_gives_its_server_to_one_that_waits(pooler, connect, mode):
    executor = await connect(shard_dsns(pooler(servers=1)), **mode)
    wide = "SELECT g AS a, repeat('x', 200) FROM generate_series(1, 120000) g"
    async with executor.stream(ForeignScan("s0", wide)) as batches:
        rows = len(await anext(batches))
        assert (await executor.run(series(1, 3), timeout=10)).rowcount == 3
        assert rows + sum([len(batch) async for batch in batches]) == 120_000
    # Two names for one database are two pools of ours, but one of the pooler's.
    dsn = pooler(servers=1).dsn("shard0")
    twice = await connect([dsn, dsn + "?application_name=second"], **mode)
    merged = MergeAppend([ForeignScan(shard, wide) for shard in twice.shards], ["a"])
    assert (await twice.run(merged, timeout=20)).rowcount == 240_000
