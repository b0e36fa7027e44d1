"""host_connections, idle connections, snapshots under load, and what can be watched."""

import asyncio
from contextlib import asynccontextmanager

import pytest
import uvloop
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import asyncexec
from asyncexec.nodes import Append, ForeignScan
from asyncexec.runtime import telemetry
from tests.support.servers import SLEEP, PassThrough, eventually, first_column, series
from tests.support.sql import CORPUS, PLACED, assert_agrees

COUNT = 12
WAIT = "SELECT pg_advisory_xact_lock_shared(1)::text"


@pytest.fixture(scope="module")
def many(cluster):
    async def create():
        script = """CREATE TABLE t AS SELECT {} + 12 * g AS id,
                    ('n' || g) COLLATE "und-x-icu" AS name
                    FROM generate_series(0, 9999) g"""
        return [await cluster.create_database(f"many{n}", script.format(n)) for n in range(COUNT)]

    return uvloop.run(create())


@asynccontextmanager
async def blocking(keeper):
    """In that session's database, `WAIT` lasts until the block ends."""
    async with keeper.transaction():
        await keeper.execute("SELECT pg_advisory_xact_lock(1)")
        yield


def waiting(executor):
    return sum(pool.waiting for pool in executor.stats().pools)


@asynccontextmanager
async def at_most(server, limit):
    counts, over = [], asyncio.Event()

    async def watch():
        while not over.is_set():
            counts.append(len(await server.backends()))

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        over.set()  # a cancel would leave a task of asyncpg's behind
        await watcher
    assert max(counts) == limit


async def test_many_databases_through_a_few_connections(connect, many, server):
    executor = await connect(many, host_connections=3)
    async with at_most(server, 3):
        answers = await asyncio.gather(
            executor.fetchval("SELECT count(*) FROM t"),
            executor.fetchval(
                "SELECT count(*) FROM t a JOIN t b ON a.id = b.id + 1 WHERE a.id < 9"
            ),
            executor.fetchval("SELECT count(*) FROM t WHERE id > (SELECT avg(id) FROM t)"),
            executor.fetchval("SELECT id FROM t ORDER BY id OFFSET 100000"),
            executor.fetchval("SELECT name FROM t ORDER BY name DESC"),
        )
        own = await executor.run(PassThrough(Append([series(1, 1, s) for s in executor.shards])))
    assert (answers, own.rowcount) == ([120_000, 8, 60_000, 100_000, "n9999"], COUNT)
    assert sum(pool.waits for pool in executor.stats().pools)


@pytest.mark.parametrize("limit", [1, 4])
@pytest.mark.one_in(2)
async def test_the_corpus_joins_at_once_under_a_cap(connect, oracle, limit):
    executor = await connect(**PLACED, host_connections=limit)
    joins = [sql for sql in CORPUS if "products" in sql and "orders" in sql]
    await asyncio.gather(*(executor.run(sql) for sql in joins), return_exceptions=True)
    for sql in joins:
        await assert_agrees(executor, oracle, sql)


async def test_a_plan_that_must_hold_too_many_is_refused(connect, many):
    executor = await connect(many, host_connections=3, writable=True)
    with pytest.raises(asyncexec.ResourceError, match=r"host_connections \(3\)"):
        await executor.each("DELETE FROM t")
    every = Append([series(1, 1, shard) for shard in executor.shards])
    with pytest.raises(asyncexec.ResourceError, match=r"host_connections \(3\)"):
        await (await connect(many, host_connections=3)).run(
            Append([every, every], concurrent=False)
        )
    assert await executor.fetchval("SELECT count(*) FROM t") == 120_000


async def test_a_large_query_does_not_starve_small_ones(connect, many, session):
    executor = await connect(many, host_connections=1)
    order = []

    async def run(name, plan):
        async with executor.stream(plan) as batches:
            async for _ in batches:
                order.append(name)

    plans = {
        "large": Append([ForeignScan(shard, WAIT) for shard in executor.shards]),
        "first": series(1, 1, "s5"),
        "second": series(1, 1, "s1"),
    }
    tasks = []
    async with blocking(await session(many[0])):
        for count, (name, plan) in enumerate(plans.items(), COUNT - 1):
            tasks.append(asyncio.create_task(run(name, plan)))
            await eventually(lambda count=count: waiting(executor) == count)
    await asyncio.gather(*tasks)
    assert order.index("first") < order.index("second") < COUNT // 2


async def test_a_query_inside_a_stream_gets_a_connection(connect, many):
    executor = await connect(many, host_connections=1)
    async with executor.stream(series(1, 500_000)) as batches:
        async for _ in batches:
            assert first_column(await executor.run(series(7, 7, "s1"))) == [7]


async def test_idle_connections_expire(connect, server):
    executor = await connect(idle_timeout=0.1)
    await executor.each("SELECT 1")
    await server.until(lambda backends: not backends)
    await eventually(lambda: not any(pool.idle for pool in executor.stats().pools))
    assert (await executor.each("SELECT 1")).rowcount == 3


@pytest.fixture
async def two_tenants(new_database):
    tenant = "CREATE SCHEMA {0}; CREATE TABLE {0}.accounts AS SELECT 1 AS id, 500 AS amount;"
    dsn = await new_database(tenant.format("a") + tenant.format("b"))
    return {name: {"dsn": dsn, "schema": name} for name in "ab"}


async def test_a_sum_never_changes_while_amounts_move(connect, two_tenants, session, server):
    executor, writer = (
        await connect(two_tenants, isolated=False),
        await session(two_tenants["a"]["dsn"]),
    )
    done = False

    async def move():
        while not done:
            await writer.execute(
                "UPDATE a.accounts SET amount = amount - 7;"
                "UPDATE b.accounts SET amount = amount + 7"
            )

    async def total(query):
        for _ in range(60):
            assert sum(first_column(await executor.run(query))) == 1000

    moving = asyncio.create_task(move())
    try:
        await asyncio.gather(
            total("SELECT sum(amount) FROM accounts"),
            total("SELECT amount FROM a.accounts UNION ALL SELECT amount FROM b.accounts"),
            total("SELECT max(amount) + (SELECT min(amount) FROM accounts) FROM accounts"),
            total(Append([ForeignScan(name, "SELECT amount FROM accounts") for name in "ab"])),
        )
    finally:
        done = True
        await moving


async def test_a_table_that_is_rewritten_meanwhile_does_not_look_empty(
    connect, two_tenants, session, server
):
    executor, migration = (
        await connect(two_tenants, isolated=False),
        await session(two_tenants["a"]["dsn"]),
    )
    sql = "SELECT count(*) FROM accounts WHERE amount >= (SELECT avg(amount) FROM accounts)"
    await executor.run(sql)
    async with migration.transaction():
        await migration.execute("ALTER TABLE b.accounts ADD noise float8 DEFAULT random()")
        query = asyncio.create_task(executor.fetchval(sql))
        await server.until_waiting(1, "relation")
    assert await query == 2


async def test_what_cannot_be_locked_is_read_all_the_same(connect, new_database):
    dsns = [await new_database(f"CREATE MATERIALIZED VIEW m AS SELECT {n} AS a") for n in range(2)]
    executor = await connect(dsns)
    for round_trips in (2, 1):
        result = await executor.run("SELECT a FROM m WHERE a > (SELECT avg(a) FROM m)")
        assert result.rows() == [(1,)]
        assert max(scan.round_trips for scan in result.stats.scans) == round_trips


async def test_stats(connect, dsns, server, session):
    executor = await connect(pool_size=1)
    async with blocking(await session(dsns[1])):
        sleepers = [asyncio.create_task(executor.run(ForeignScan("s1", WAIT))) for _ in range(2)]
        await server.until_waiting(1, "advisory")
        await eventually(lambda: waiting(executor))
        during = executor.stats()
    await asyncio.gather(*sleepers)
    [after] = executor.only("s1").stats().pools
    assert (during.running_queries, executor.stats().running_queries) == (2, 0)
    assert [(p.shards, p.in_use, p.waiting) for p in during.pools][:2] == [
        (["s0"], 0, 0),
        (["s1"], 1, 1),
    ]
    assert (after.size, after.idle, after.leases, after.waits, after.connections_opened) == (
        1,
        1,
        2,
        1,
        1,
    )
    assert after.longest_wait_seconds == after.wait_seconds > 0
    assert after.database.endswith("/shard1") and "@" not in repr(after)


async def test_spans(executor, monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(telemetry, "_tracer", provider.get_tracer("asyncexec"))
    sql = "SELECT id FROM orders WHERE status <> $1"
    with provider.get_tracer("application").start_as_current_span("request") as request:
        await executor.run(sql, "secret")
        async with executor.stream(sql, "secret") as batches:
            assert sum([batch.num_rows async for batch in batches])
        with pytest.raises(asyncexec.ShardError):
            await executor.run("SELECT 1 / (id - id) FROM s1.orders")
    spans = exporter.get_finished_spans()
    queries = [span for span in spans if span.name == "asyncexec.query"]
    scans = [
        [s for s in spans if s.parent and s.parent.span_id == q.context.span_id] for q in queries
    ]
    assert [query.parent.span_id for query in queries] == [request.context.span_id] * 3
    assert [sorted(s.attributes["asyncexec.shard"] for s in own) for own in scans] == [
        *[executor.shards] * 2,
        ["s1"],
    ]
    assert queries[0].attributes["db.query.text"] == sql and queries[0].attributes["asyncexec.rows"]
    assert [query.status.is_ok for query in queries] == [True, True, False]
    assert scans[2][0].attributes["db.response.status_code"] == "22012"
    assert not any("secret" in span.to_json() for span in spans)


async def test_many_callers_are_served_in_order_and_can_time_out(connect, server):
    executor = await connect(pool_size=1)
    blocker = asyncio.create_task(executor.run(ForeignScan("s0", SLEEP)))
    await server.until_waiting(1)
    plan = ForeignScan("s0", "SELECT clock_timestamp()")
    callers = [asyncio.create_task(executor.fetchval(plan)) for _ in range(60)]
    await eventually(lambda: executor.stats().pools[0].waiting == 60)
    assert executor.stats().running_queries < 20
    with pytest.raises(asyncexec.QueryTimeout, match="waiting for s0"):
        await executor.run(plan, timeout=0.05)
    assert first_column(await executor.run(series(1, 1, "s1"))) == [1]
    callers.pop(40).cancel()
    blocker.cancel()
    served = await asyncio.gather(*callers)
    assert served == sorted(served)


@pytest.mark.parametrize("partial", [False, True])
async def test_busy_small_callers_do_not_shut_out_a_wide_one(connect, partial):
    executor = await connect(pool_size=2)
    wide = None

    async def small():
        while wide is None:
            await executor.run("SELECT count(*) FROM s0.orders", partial=partial)

    async with asyncio.TaskGroup() as callers:
        for _ in range(10):
            callers.create_task(small())
        await eventually(lambda: executor.stats().pools[0].leases > 30)
        wide = await executor.fetchval("SELECT count(*) FROM orders", timeout=10)
    assert wide == 6000
