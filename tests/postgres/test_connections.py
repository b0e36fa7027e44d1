"""Leases, sharing, snapshots and freedom from deadlock."""

import asyncio
import datetime
import random
import tempfile

import pytest

import asyncexec
from asyncexec.nodes import (
    Aggregate,
    Append,
    ForeignScan,
    HashJoin,
    Limit,
    LocalScan,
    MergeAppend,
    NestedLoop,
    Node,
    Outer,
)
from asyncexec.runtime import spill_manager as space
from tests.support.servers import (
    ENDLESS,
    SHARDS,
    SLEEP,
    PassThrough,
    Script,
    eventually,
    first_column,
    gather,
    integers,
    series,
    spool_files,
)

MODES = pytest.mark.parametrize(
    "mode", [{}, {"fetch_size": 700}, {"fetch_size": 700, "prefetch": 0}], ids=str
)


def total(child):
    return Aggregate(child, aggregates={"n": ("count", "*"), "sum": ("sum", "a")})


def total_of(count):
    return [(count, count * (count + 1) // 2)]


class MadeUp(Node):
    """Scans that the executor cannot see before they start."""

    def __init__(self, shards, pause=0.0):
        self.shards, self.pause = shards, pause

    async def batches(self, scope):
        for shard in self.shards:
            async with scope.open(series(1, 1, shard)) as batches:
                async for batch in batches:
                    yield batch
            await asyncio.sleep(self.pause)


async def test_connections_open_lazily_and_are_reused(executor, server):
    assert await server.backends() == []
    for _ in range(3):
        await executor.run(series(1, 1, "s1"))
    assert [backend["datname"] for backend in await server.backends()] == ["shard1"]


async def test_connections_open_at_the_same_time(connect, link, dsns):
    links = [await link(dsn) for dsn in dsns]
    for one in links:
        one.stall()
    executor = await connect([one.dsn for one in links])
    task = asyncio.create_task(executor.run(gather("SELECT 1")))
    await eventually(lambda: all(one.connections_made for one in links))
    for one in links:
        one.resume()
    assert (await task).rowcount == 3


async def test_shards_with_one_dsn_share_a_connection(connect, dsns):
    executor = await connect([dsns[0]] * 3)
    assert len(set(first_column(await executor.run(gather("SELECT pg_backend_pid()"))))) == 1


async def test_queries_never_share_one_and_the_pool_is_bounded(connect, server, session, dsns):
    executor, keeper = await connect(pool_size=3), await session(dsns[0])
    plan = ForeignScan("s0", "SELECT pg_backend_pid() FROM pg_advisory_xact_lock_shared(1)")
    async with keeper.transaction():
        await keeper.execute("SELECT pg_advisory_xact_lock(1)")
        running = asyncio.gather(*(executor.run(plan) for _ in range(9)))
        await server.until_waiting(3, "advisory")
    results = await running
    assert len({first_column(result)[0] for result in results}) == 3
    assert len(await server.backends()) == 3


async def test_waiters_are_served_in_order(connect):
    executor = await connect(pool_size=1)
    plan = ForeignScan("s0", "SELECT clock_timestamp()")
    results = await asyncio.gather(*(executor.run(plan) for _ in range(20)))
    moments = [first_column(result)[0] for result in results]
    assert moments == sorted(moments)


@MODES
@pytest.mark.parametrize("shape", ["append", "merge", "join"])
@pytest.mark.one_in(2)
async def test_a_hundred_scans_on_one_connection(connect, mode, shape):
    executor = await connect(pool_size=1, **mode)
    sql = "SELECT generate_series($1::int, 300000, 100) AS a"
    scans = [ForeignScan("s0", sql, [first]) for first in range(1, 101)]
    if shape == "join":
        plan = HashJoin(Append(scans), Append(scans[::-1]), ["a"], "semi")
    else:
        plan = Append(scans) if shape == "append" else MergeAppend(scans, ["a"])
    values = (await executor.run(plan, timeout=60)).to_arrow()["a"].to_pylist()
    assert (values if shape == "merge" else sorted(values)) == list(range(1, 300_001))


@MODES
@pytest.mark.one_in(3)
async def test_two_hundred_queries_on_one_connection_each(connect, mode):
    executor = await connect(pool_size=1, **mode)
    rng = random.Random(1)

    def random_plan():
        a, b, c = rng.sample(SHARDS, 3)
        lookup = ForeignScan(b, "SELECT $1::int", [Outer("a")])
        thirds = [series(1, 1, a), series(2, 2, b), series(3, 3, a)]
        return rng.choice(
            [
                Append(thirds),
                Append(thirds, concurrent=False),
                Append([PassThrough(scan) for scan in thirds]),
                NestedLoop(series(1, 3, a), lookup, "semi"),
                HashJoin(series(1, 3, c), series(1, 2000, a), ["a"], "semi"),
                Limit(MergeAppend([series(1, 2000, a), series(5, 2000, b)], ["a"]), 3),
                Append([MadeUp([a, b]), MadeUp([c])]),
            ]
        )

    results = await asyncio.gather(*(executor.run(random_plan(), timeout=60) for _ in range(200)))
    assert {result.rowcount for result in results} == {3}


@MODES
@pytest.mark.parametrize(
    "outer",
    [
        series(1, 400_000),
        Append([series(1, 399_000), series(399_001, 400_000)], concurrent=False),
        PassThrough(series(1, 400_000)),
    ],
    ids=["one scan", "coming back", "a user's node"],
)
@pytest.mark.one_in(2)
async def test_a_query_inside_anothers_loop(connect, mode, outer):
    executor = await connect(pool_size=1, **mode)
    seen = []
    async with executor.stream(outer, timeout=60) as batches:
        async for batch in batches:
            seen += batch["a"].to_pylist()
            assert first_column(await executor.run(series(9, 9), timeout=60)) == [9]
    assert seen == list(range(1, 400_001))


async def test_a_query_inside_a_node_of_another(connect, server):
    executor = await connect(pool_size=1)

    class Asking(PassThrough):
        async def batches(self, scope):
            async for batch in super().batches(scope):
                assert first_column(await executor.run(series(9, 9))) == [9]
                with pytest.raises(asyncexec.ShardError):
                    await executor.run(ForeignScan("s0", "SELECT * FROM missing"))
                yield batch

    assert (await executor.run(total(Asking(series(1, 200_000))), timeout=60)).rows() == total_of(
        200_000
    )
    assert len(await server.backends()) == 1


async def test_scans_that_cannot_be_foreseen_get_the_overflow_connection(connect, server):
    executor = await connect(pool_size=1)

    def crossing(mine, theirs):
        children = [ForeignScan(mine, "SELECT 1 AS a FROM pg_sleep(0.1)"), MadeUp([theirs])]
        return executor.run(Append(children, concurrent=False), timeout=20)

    results = await asyncio.gather(crossing("s0", "s1"), crossing("s1", "s0"))
    assert [result.rowcount for result in results] == [2, 2]
    await server.until(lambda backends: len(backends) == 2)


async def test_a_plan_that_waits_for_the_query_that_it_blocks(connect):
    executor = await connect(pool_size=1)
    gate = asyncio.Event()

    async def fed():
        yield integers([1])
        await gate.wait()

    lookup = ForeignScan("s0", "SELECT $1::int AS b", [Outer("a")])
    async with executor.stream(NestedLoop(LocalScan(fed), lookup), timeout=20) as batches:
        async for _ in batches:
            assert (await executor.run(series(1, 1), timeout=20)).rowcount == 1
            gate.set()


async def test_a_query_inside_a_local_scan(connect):
    executor = await connect(pool_size=1)

    async def asking():
        yield (await executor.run(series(1, 2))).to_arrow()

    holding = Append([series(1, 1), series(2, 2)], concurrent=False)
    for sides in [(LocalScan(asking), holding), (holding, LocalScan(asking))]:
        assert (await executor.run(HashJoin(*sides, ["a"]), timeout=20)).rowcount == 2


async def test_a_vacating_scan_spills_to_a_file_that_goes_with_the_query(connect):
    executor = await connect(pool_size=1, memory_limit="8MB")
    sql = "SELECT a, md5(a::text), ARRAY[a], a / 7.0 FROM (SELECT generate_series(1, 150000) a) t"
    async with executor.stream(ForeignScan("s0", sql)) as batches:
        seen = [await anext(batches)]
        await executor.run(series(1, 1))
        assert len(spool_files()) == 1
        seen += [batch async for batch in batches]
    assert batches.stats.spilled_bytes > 1 << 20
    assert not spool_files()
    async with executor.stream(ForeignScan("s0", sql)) as unspooled:
        expected = [row for batch in [b async for b in unspooled] for row in batch.to_pylist()]
    assert [row for batch in seen for row in batch.to_pylist()] == expected


@pytest.mark.parametrize("fault", ["no directory", "too large"])
async def test_a_spool_that_fails_is_an_error_and_frees_the_connection(
    connect, server, monkeypatch, tmp_path, fault
):
    if fault == "no directory":
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    else:
        monkeypatch.setattr(space, "MAX_FILE_BYTES", 1 << 20)
    executor = await connect(pool_size=1, memory_limit="64kB")
    async with executor.stream(ForeignScan("s0", ENDLESS)) as batches:
        await anext(batches)
        assert first_column(await executor.run(series(9, 9))) == [9]
        with pytest.raises(asyncexec.ResourceError, match="temporary file"):
            async for _ in batches:
                pass
    await server.assert_nothing_left()


@pytest.mark.both_loops
async def test_a_slow_reader_holds_the_server_back(executor, server):
    async with executor.stream(ForeignScan("s0", ENDLESS)) as batches:
        await anext(batches)
        await server.until_waiting(1, "ClientWrite")
        await asyncio.sleep(0.2)
        assert batches.stats.plan.batches <= 3
        assert not spool_files()
        await server.until_waiting(1, "ClientWrite")


@pytest.mark.parametrize(("prefetch", "most_rows"), [(0, 300), (4, 2000)])
async def test_fetch_size_bounds_what_is_read_ahead(connect, link, dsns, prefetch, most_rows):
    wire = await link(dsns[0])
    executor = await connect([wire.dsn], fetch_size=100, prefetch=prefetch)
    await executor.run(series(1, 0))
    before = wire.bytes_to_client
    async with executor.stream(series(1, 10**9)) as batches:
        await anext(batches)
        await asyncio.sleep(0.1)
        assert (wire.bytes_to_client - before) // 15 < most_rows + 50


@pytest.mark.parametrize(("prefetch", "round_trips"), [(0, 11), (4, 3), (16, 1)])
async def test_prefetch_sends_requests_together(connect, prefetch, round_trips):
    executor = await connect(fetch_size=100, prefetch=prefetch)
    for _ in range(2):
        result = await executor.run(series(1, 1050))
    assert first_column(result) == list(range(1, 1051))
    assert result.stats.scans[0].round_trips == round_trips


@pytest.mark.parametrize("scans", [1, 20])
async def test_a_warm_query_is_written_at_once(connect, link, dsns, server, scans):
    wire = await link(dsns[0])
    executor = await connect([wire.dsn], settings={"TimeZone": "Asia/Tokyo"})
    plan = Append([ForeignScan("s0", "SELECT name, tier FROM customers LIMIT 1")] * scans)
    await executor.run(plan)
    await server.assert_nothing_left()
    wire.stall()
    task = asyncio.create_task(executor.run(plan))

    def held_back():
        return b"".join(data or b"" for end in wire._ends for _, data in end._inbound)

    await eventually(lambda: held_back().count(b"Asia/Tokyo") == scans)
    before = wire.bytes_to_server
    wire.resume()  # delivers what has been written so far, before any reply can come
    at_first = wire.bytes_to_server - before
    assert (await task).rowcount == scans
    await server.assert_nothing_left()
    afterwards = wire.bytes_to_server - before - at_first
    assert afterwards == 0 if scans == 1 else afterwards < 130  # only the unawaited clean-up


@MODES
@pytest.mark.parametrize(
    "between", [Append([]), Limit(ForeignScan("s0", ENDLESS), 1)], ids=["", "cancel"]
)
async def test_one_snapshot_of_each_database(connect, new_database, session, mode, between):
    dsn = await new_database("CREATE TABLE t AS SELECT 1 AS a")
    executor, writer = await connect([dsn], **mode), await session(dsn)
    read, gate = ForeignScan("s0", "SELECT a FROM t"), asyncio.Event()
    pause = Script(gate)
    task = asyncio.create_task(executor.run(Append([read, between, pause, read], concurrent=False)))
    await pause.started.wait()
    await writer.execute("UPDATE t SET a = 2")
    gate.set()
    assert set(first_column(await task)) == {1}
    assert first_column(await executor.run(read)) == [2]


@pytest.mark.parametrize("mode", [{}, {"fetch_size": 700}, {"writable": True}], ids=str)
async def test_a_limit_in_one_branch_does_not_disturb_its_neighbours(connect, mode):
    executor = await connect(**mode)
    limited = Limit(ForeignScan("s0", ENDLESS), 1)
    plan = Append([limited, series(2, 100_000), limited, series(100_001, 200_000)])
    for _ in range(2):
        assert (await executor.run(total(plan), timeout=20)).rows() == [(200_001, 20_000_100_001)]


async def test_a_slow_request_sent_ahead_does_not_hold_up_a_neighbours_turns(connect):
    executor = await connect(fetch_size=10, prefetch=1)
    sql = "SELECT a FROM generate_series(1, 99) a, pg_sleep(CASE WHEN a > 20 THEN 60 ELSE 0 END)"
    plan = Append([Limit(ForeignScan("s0", sql), 20), series(21, 1000)])
    assert (await executor.run(total(plan), timeout=20)).rows() == total_of(1000)


async def test_a_slow_scan_that_is_no_longer_wanted_frees_a_shared_connection(executor):
    first_to_answer = Limit(Append([ForeignScan("s0", SLEEP), series(1, 1, "s1")]), 1)
    await executor.run(gather("SELECT 1"))
    result = await executor.run(Append([first_to_answer, series(2, 2)]), timeout=20)
    assert sorted(first_column(result)) == [1, 2]


async def test_settings_hold_for_the_statement_and_nothing_outlives_it(connect):
    executor = await connect(
        settings={"TimeZone": "Asia/Tokyo", "app.note": "it's; --"}, pool_size=1
    )
    await executor.run(ForeignScan("s0", "SELECT set_config('work_mem', '77MB', false)"))
    sql = "SELECT current_setting(name) FROM unnest(ARRAY['TimeZone', 'app.note', 'work_mem']) name"
    assert first_column(await executor.run(ForeignScan("s0", sql))) == [
        "Asia/Tokyo",
        "it's; --",
        "4MB",
    ]


@MODES
async def test_schemas_of_one_database_as_shards(connect, new_database, mode):
    dsn = await new_database(
        """CREATE SCHEMA a; CREATE SCHEMA "B"", x"; CREATE TABLE t AS SELECT 0 AS v;
           CREATE TABLE a.t AS SELECT 1 AS v; CREATE TABLE "B"", x".t AS SELECT 2 AS v"""
    )
    shards = {"s0": {"dsn": dsn, "schema": "a"}, "s1": dsn, "s2": {"dsn": dsn, "schema": 'B", x'}}
    executor = await connect(shards, **mode)
    plan = Append([ForeignScan(shard, "SELECT v FROM t") for shard in SHARDS], concurrent=False)
    for _ in range(2):
        assert first_column(await executor.run(plan)) == [1, 0, 2]


@MODES
async def test_a_changed_table_is_noticed(connect, new_database, session, mode):
    dsn = await new_database("CREATE TABLE t AS SELECT 1 AS a")
    executor, admin = await connect([dsn], pool_size=1, **mode), await session(dsn)
    scan = ForeignScan("s0", "SELECT * FROM t WHERE a = $1", ["1"])
    for change, row in [
        ("SELECT", (1,)),
        ("ALTER TABLE t ADD b inet DEFAULT '::1'", (1, "::1")),
        ("ALTER TABLE t ALTER a TYPE text", ("1", "::1")),
    ]:
        await admin.execute(change)
        assert (await executor.run(Append([scan, scan, scan]))).rows() == [row] * 3
    await admin.execute("ALTER TABLE t DROP b")
    assert (await executor.run(scan)).rows() == [("1",)]


async def test_a_parameter_follows_its_columns_new_type(connect, new_database, session):
    dsn = await new_database("CREATE TABLE t AS SELECT date '2020-01-01' AS at")
    executor, admin = await connect([dsn], pool_size=1), await session(dsn)
    scan = ForeignScan("s0", "SELECT 1 FROM t WHERE at >= $1", [datetime.datetime(2020, 1, 1, 12)])
    assert (await executor.run(scan)).rowcount == 1
    await admin.execute("ALTER TABLE t ALTER at TYPE timestamp")
    assert (await executor.run(scan)).rowcount == 0


async def test_prepared_statements_are_bounded(connect):
    executor = await connect(pool_size=1)
    many = Append([ForeignScan("s0", f"SELECT {number} AS a") for number in range(1, 401)])
    for _ in range(2):
        assert (await executor.run(total(many))).rows() == total_of(400)
    kept = await executor.run(ForeignScan("s0", "SELECT count(*) FROM pg_prepared_statements"))
    assert first_column(kept)[0] <= 257
