"""Shards and discovery servers that refuse, go silent, and come back."""

import asyncio

import pytest

import asyncexec
from asyncexec.testing import Link
from tests.support.servers import PATIENCE_SECONDS, eventually, first_column, our_tasks
from tests.support.soak import share
from tests.support.sql import PLACED

# Longer than a test's patience, so a query that waits for a silent shard fails its test.
NEVER = {"connect_timeout": 600, "timeout": PATIENCE_SECONDS}
COUNT = "SELECT count(*) FROM customers"
EVALUATED = "SELECT max(r) FROM (SELECT cardinality(array_agg(id) OVER ()) r FROM customers) t"
WITHOUT_S0 = {
    "SELECT count(*) FROM s1.customers": 100,
    f"{COUNT} WHERE _shard = 's2'": 100,
    f"{COUNT} WHERE _shard <> 's0'": 200,
    f"{COUNT} WHERE id IN (1, 2)": 2,
    f"{COUNT} WHERE id = NULL": 0,
    f"{COUNT} JOIN countries ON code = country WHERE id = 1": 1,
    "SELECT count(*) FROM s1.customers a JOIN s2.customers b ON b.id = a.id + 1": 100,
    "SELECT count(*) > 0 FROM paid_orders WHERE customer_id IN (1, 2, 4, 5)": True,
    EVALUATED.replace("customers", "customers WHERE _shard IN ('s1', 's2')"): 200,
    "SELECT count(*) FROM countries": 6,
    "SELECT 1": 1,
}
TENANT = "CREATE SCHEMA {0}; CREATE TABLE {0}.t AS SELECT 1 AS a;"


class Breakable(Link):
    """While `broken`, it hangs up on every connection."""

    broken = False

    def break_down(self):
        self.broken = True
        self.cut()

    async def _dial(self, server):
        if self.broken:
            server.connection_lost(None)
        else:
            await super()._dial(server)


@pytest.fixture
def breakable(resources):
    return lambda dsn: resources.enter_async_context(Breakable(dsn))


@pytest.fixture
async def first(breakable, dsns):
    return await breakable(dsns[0])


@pytest.fixture
def behind_first(connect, first, dsns):
    return lambda **options: connect([first.dsn, *dsns[1:]], **PLACED | options)


async def until_whole(executor, sql):
    """A shard that has failed is tried again only after a while."""
    async with asyncio.timeout(PATIENCE_SECONDS):
        while (result := await executor.run(sql, partial=True)).failures:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
    return result


@pytest.mark.parametrize("how", ["stall", "break_down"])
@pytest.mark.needs_rule("prune_shards")
@pytest.mark.one_in(2)
async def test_a_shard_that_is_not_needed(behind_first, first, how):
    getattr(first, how)()
    for sql, expected in share([*WITHOUT_S0.items()], 2, how):
        executor = await behind_first(**NEVER)
        assert await executor.fetchval(sql) == expected, sql
        await executor.close()
    assert await (await behind_first(**NEVER)).only("s1", "s2").fetchval(COUNT) == 200


@pytest.mark.needs_rule("prune_shards")
async def test_a_shard_that_goes_silent_before_a_refresh(behind_first, first):
    executor = await behind_first(refresh_interval=1e-6, **NEVER)
    assert await executor.fetchval(COUNT) == 300
    first.stall()
    for sql, expected in WITHOUT_S0.items():
        assert await executor.fetchval(sql) == expected, sql
    first.resume()


@pytest.mark.needs_rule("prune_shards")
async def test_a_shard_that_may_be_needed(behind_first, first):
    first.break_down()
    executor = await behind_first()
    for sql in (COUNT, f"{COUNT} WHERE id IN (1, 3)", "TABLE s0.countries", "TABLE only_there"):
        with pytest.raises(asyncexec.ShardUnavailable, match='shard "s0"'):
            await executor.run(sql)
    with pytest.raises(asyncexec.ShardUnavailable, match='shard "s0"'):
        await executor.run(f"{COUNT} WHERE id = 3", partial=True)
    with pytest.raises(asyncexec.PlanError, match='did you mean "orders"'):
        await executor.run("TABLE s1.ordres")


@pytest.mark.parametrize("warm", [False, True], ids=["never read", "planned before"])
async def test_partial_answers(behind_first, first, warm):
    executor = await behind_first()
    expected = {
        COUNT: 200,
        EVALUATED: 200,
        f"{COUNT} c FULL JOIN countries k ON code = country WHERE code = 'AQ'": 1,
        "SELECT count(*) FROM (TABLE s0.customers UNION ALL TABLE s1.customers) t": 100,
        "SELECT count(*) FROM (SELECT 1 FROM countries UNION ALL SELECT 2 FROM customers) t": 206,
    }
    for sql in expected if warm else ():
        assert not (await executor.run(sql, partial=True)).failures
    first.break_down()
    for sql, value in expected.items():
        result = await executor.run(sql, partial=True)
        assert (result.rows(), list(result.failures)) == ([(value,)], ["s0"]), sql
    async with executor.stream("SELECT id FROM customers ORDER BY name", partial=True) as batches:
        assert sum([batch.num_rows async for batch in batches]) == 200
    assert isinstance(batches.failures["s0"], asyncexec.ShardUnavailable)
    first.broken = False
    assert (await until_whole(executor, COUNT)).rows() == [(300,)]


@pytest.mark.parametrize("partial", [False, True])
@pytest.mark.parametrize("how", ["stall", "break_down"])
@pytest.mark.one_in(2)
async def test_a_plan_moves_off_a_replaceable_shard(behind_first, first, how, partial):
    executor, sql = await behind_first(**NEVER), "SELECT count(*) FROM countries"
    await executor.run(COUNT)
    assert [scan.shard for scan in (await executor.run(sql, partial=partial)).stats.scans] == ["s0"]
    getattr(first, how)()
    result = await executor.run(sql, partial=partial)
    assert (result.rows(), result.failures) == ([(6,)], {})
    first.resume()


async def test_planning_moves_off_a_silent_replaceable_shard(behind_first, first):
    executor = await behind_first(**NEVER)
    await executor.run(COUNT)
    first.stall()
    async with executor.stream("SELECT 7 AS a") as batches:
        assert [batch.to_pylist() async for batch in batches] == [[{"a": 7}]]
    first.resume()


async def test_a_slow_statement_stays_on_its_replaceable_shard(behind_first):
    executor = await behind_first()
    await executor.run(COUNT)
    result = await executor.run("SELECT count(*) FROM (SELECT generate_series(1, 12000000)) t")
    assert (result.rows(), result.stats.scans[0].shard) == ([(12_000_000,)], "s0")


@pytest.mark.needs_rule("plan_locally")
async def test_a_named_evaluator_is_never_replaced(connect, first, dsns):
    first.break_down()
    for shards, evaluator in [(dsns[1:], first.dsn), ([first.dsn, *dsns[1:]], "s0")]:
        executor = await connect(shards, evaluator=evaluator)
        executor = executor.only(*executor.shards[-2:])
        assert await executor.fetchval(COUNT) == 200
        with pytest.raises(asyncexec.ShardUnavailable, match=r"s0|evaluator"):
            await executor.run(EVALUATED, partial=True)


@pytest.mark.needs_rule("prune_shards")
async def test_a_timeout_names_what_planning_waits_for(behind_first, first):
    executor = await behind_first(**NEVER)
    first.stall()
    await executor.run(f"{COUNT} WHERE _shard <> 's0'")
    with pytest.raises(asyncexec.QueryTimeout, match=r"planned, waiting for s0 \("):
        await executor.run(COUNT, timeout=0.05)
    first.resume()
    await executor.run(COUNT)
    first.stall()
    with pytest.raises(asyncexec.QueryTimeout, match=r"planned, waiting for s0 \("):
        await executor.run("SELECT 1 FROM s0.orders", timeout=0.05)
    first.resume()


async def test_closing_ends_a_wait_for_the_catalog(behind_first, first):
    first.stall()
    executor = await behind_first(**NEVER)
    waiting = asyncio.create_task(executor.run(COUNT))
    await eventually(lambda: first.connections_made)
    await executor.close()
    with pytest.raises(asyncexec.ClosedError):
        await waiting


async def test_refreshes_do_not_pile_up_on_a_silent_shard(behind_first, first):
    first.stall()
    executor = await behind_first(refresh_interval=1e-6, **NEVER)
    for _ in range(20):
        assert await executor.fetchval("SELECT count(*) FROM countries") == 6
    await eventually(lambda: len(our_tasks()) <= 4)  # two readings, each with its connecting


async def test_many_silent_databases(connect, first, dsns):
    first.stall()
    silent = [first.dsn.replace("shard0", f"other{n}") for n in range(40)]
    executor = await connect([*silent, dsns[1]], replicated=["countries"], **NEVER)
    assert await executor.fetchval("SELECT count(*) FROM countries") == 6


async def test_every_schema_of_a_database_is_a_failure(connect, breakable, new_database):
    far = await breakable(await new_database(TENANT.format("a") + TENANT.format("b")))
    near = await new_database(TENANT.format("c"))
    far.break_down()
    dsns = {"a": far.dsn, "b": far.dsn, "c": near}
    executor = await connect({name: {"dsn": dsn, "schema": name} for name, dsn in dsns.items()})
    result = await executor.run("SELECT _shard FROM t", partial=True)
    assert first_column(result) == ["c"]
    assert {name: error.shard for name, error in result.failures.items()} == {"a": "a", "b": "b"}
    assert "without a, b" in await executor.explain("TABLE t", partial=True)


@pytest.mark.needs_rule("prune_shards")
async def test_an_isolated_tenant_needs_only_its_own_database(connect, breakable, new_database):
    script = "CREATE TABLE rates AS SELECT 2 AS rate;" + TENANT.format("a") + TENANT.format("b")
    far, near = await breakable(await new_database(script)), await new_database(script)
    places = {"far": (far.dsn, "a"), "near_a": (near, "a"), "near_b": (near, "b")}
    shards = {name: {"dsn": dsn, "schema": schema} for name, (dsn, schema) in places.items()}
    executor = await connect(shards, isolated=True)
    far.break_down()
    sql = "SELECT a * rate FROM rates, t WHERE t._shard = 'near_b'"
    assert await executor.fetch(sql) == [(2,)]
    with pytest.raises(asyncexec.ShardUnavailable, match="far"):
        await executor.run("SELECT a * rate FROM rates, t")


@pytest.mark.needs_rule("prune_shards")
async def test_a_discovery_server_that_is_down(connect, breakable, new_database):
    far_dsn = await new_database(TENANT.format("far1"))
    far, near = await breakable(far_dsn), await new_database(TENANT.format("near1"))
    searches = [{"dsn": far.dsn, "schemas": "far*"}, {"dsn": near, "schemas": "near*"}]
    far.break_down()
    executor = await connect({"own": {"dsn": near, "schema": "public"}}, discover=searches)
    everyone = "SELECT _shard FROM t"
    for sql in ("TABLE near1.t", "SELECT a FROM t WHERE _shard = 'near1'"):
        assert await executor.fetch(sql) == [(1,)]
    for asking in (
        executor.run(everyone),
        executor.run(f"{everyone} WHERE _shard <> 'own'"),
        executor.run(f"{everyone} WHERE _shard IN ('near1', 'far1')"),
        executor.run("TABLE far1.t"),
        executor.only("far1").run(everyone),
        executor.each("SELECT 1"),
        executor.refresh(),
    ):
        with pytest.raises(asyncexec.ShardUnavailable, match="discover 1"):
            await asking
    for asking in (executor.run(everyone, partial=True), executor.each("SELECT", partial=True)):
        assert list((await asking).failures) == ["(discover 1)"]
    far.broken = False
    assert sorted(first_column(await until_whole(executor, everyone))) == ["far1", "near1"]

    far.break_down()
    with pytest.raises(asyncexec.ShardUnavailable):
        await executor.refresh()
    assert executor.shards == ["own", "far1", "near1"]
    assert list((await executor.run(everyone, partial=True)).failures) == ["far1"]


@pytest.mark.parametrize("interval", [1e-6, 600])
@pytest.mark.needs_rule("prune_shards")
async def test_a_silent_discovery_server_delays_no_other_tenant(
    connect, link, new_database, session, interval
):
    far = await link(await new_database(TENANT.format("far1")))
    near = await new_database(TENANT.format("near1"))
    searches = [{"dsn": far.dsn, "schemas": "far*"}, {"dsn": near, "schemas": "near*"}]
    executor = await connect({"own": near}, discover=searches, refresh_interval=interval, **NEVER)
    admin = await session(near)
    far.stall()
    assert await executor.fetch("TABLE near1.t") == [(1,)]
    await admin.execute(TENANT.format("near2"))
    assert await executor.fetch("TABLE near2.t") == [(1,)]
    await admin.execute(TENANT.format("near3"))
    assert await executor.only("near3").fetch("TABLE t") == [(1,)]
    await admin.execute(TENANT.format("near4"))
    assert await executor.fetch("SELECT a FROM t WHERE _shard = 'near4'") == [(1,)]
    far.resume()


async def test_a_misconfigured_search_stops_connect(cluster, server):
    with pytest.raises(asyncexec.ShardUnavailable, match="does not exist"):
        await asyncexec.connect(discover={"dsn": cluster.dsn("misspelt"), "schemas": "*"})


async def test_a_query_whose_transaction_is_lost_starts_again(
    connect, new_database, session, server
):
    script = """CREATE TABLE t AS SELECT 1 AS n; CREATE FUNCTION gate(int8) RETURNS int8
                LANGUAGE sql AS 'SELECT $1 FROM pg_advisory_xact_lock_shared(7)'"""
    dsns = [await new_database(script) for _ in range(2)]
    executor, admin = await connect(dsns, trusted_functions=["gate"]), await session(dsns[0])
    sql = "SELECT count(*) FROM t WHERE gate(n) <= (SELECT sum(n) FROM t)"
    async with admin.transaction():
        await admin.execute("SELECT pg_advisory_xact_lock(7)")
        running = asyncio.create_task(executor.fetchval(sql))
        await server.until_waiting(1, "advisory")  # in its second visit to that shard
        [waiting] = [b for b in await server.backends() if b["wait_event"] == "advisory"]
        await admin.execute("SELECT pg_terminate_backend($1, 5000)", waiting["pid"])
    assert await running == 2
