"""Errors, timeouts and early ends, and what is left afterwards."""

import asyncio
import pickle
import random
import re
import socket
import traceback

import pytest

import asyncexec
from asyncexec.nodes import (
    Aggregate,
    Append,
    ForeignScan,
    HashJoin,
    Limit,
    MergeAppend,
    Node,
    Project,
)
from tests.support.servers import (
    ENDLESS,
    SHARDS,
    SLEEP,
    Script,
    eventually,
    first_column,
    gather,
    integers,
    our_tasks,
    series,
)

MISSING = "SELECT a FROM missing"
LATE_ERROR = "SELECT 1 / (300000 - a) AS a FROM (SELECT generate_series(1, 400000) a) t"
MODES = pytest.mark.parametrize("mode", [{}, {"fetch_size": 5000}], ids=str)


@MODES
@pytest.mark.parametrize(("sql", "sqlstate"), [(MISSING, "42P01"), (LATE_ERROR, "22012")])
async def test_a_shards_error_stops_the_others(connect, server, mode, sql, sqlstate):
    executor = await connect(**mode)
    plan = Append([ForeignScan("s0", SLEEP), ForeignScan("s1", sql), ForeignScan("s2", ENDLESS)])
    with pytest.raises(asyncexec.ShardError) as raised:
        await executor.run(Aggregate(plan, aggregates={"n": ("count", "*")}), timeout=20)
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.shard, error.sqlstate, error.sql) == ("s1", sqlstate, sql)
    assert all(part in str(error) for part in ('"s1"', sqlstate, sql))
    await server.assert_nothing_left()
    assert (await executor.run(gather("SELECT 1"))).rowcount == 3


async def test_an_error_points_at_its_position(executor):
    with pytest.raises(asyncexec.ShardError) as raised:
        await executor.run(ForeignScan("s0", "SELECT 'é',\n  nope FROM orders"))
    assert str(raised.value).splitlines()[-2:] == ["  nope FROM orders", "  ^"]


async def test_the_real_error_is_reported_among_scans_of_one_connection(executor):
    plan = Append([series(1, 5), ForeignScan("s0", MISSING), *[series(1, 5)] * 20])
    for _ in range(2):
        with pytest.raises(asyncexec.ShardError, match="missing"):
            await executor.run(plan)


async def test_an_error_behind_unread_rows_still_stops_the_query(executor, server):
    plan = HashJoin(
        ForeignScan("s0", "SELECT 1 / (9 - a) AS a FROM generate_series(1, 9) a"),
        ForeignScan("s1", SLEEP),
        ["a"],
    )
    with pytest.raises(asyncexec.ShardError, match="division"):
        await executor.run(plan, timeout=20)
    await server.assert_nothing_left()


async def test_a_limit_does_not_delay_an_error_that_comes_before_any_row(executor):
    slow, bad = ForeignScan("s0", SLEEP), ForeignScan("s1", MISSING)
    for plan in (MergeAppend([slow, bad], ["a"]), HashJoin(bad, slow, ["a"])):
        with pytest.raises(asyncexec.ShardError, match="missing"):
            await executor.run(Limit(plan, 10), timeout=20)


async def test_rows_before_an_error_are_given_and_a_limit_may_stop_short_of_it(executor):
    scan = ForeignScan("s0", "SELECT a + 0 / (9 - a) AS a FROM generate_series(1, 9) a")
    assert first_column(await executor.run(Limit(scan, 3))) == [1, 2, 3]
    async with executor.stream(scan) as batches:
        assert (await anext(batches)).num_rows == 8
        for _ in range(2):
            with pytest.raises(asyncexec.ShardError):
                await anext(batches)


async def test_a_users_node_can_recover_from_its_childs_error(executor):
    class Fallback(Node):
        async def batches(self, scope):
            for child in (ForeignScan("s0", MISSING), series(4, 4)):
                try:
                    async with scope.open(child) as batches:
                        async for batch in batches:
                            yield batch
                except asyncexec.ShardError:
                    await asyncio.sleep(0.1)

    assert first_column(await executor.run(Fallback())) == [4]


@MODES
@pytest.mark.both_loops
@pytest.mark.parametrize("ending", ["limit", "break", "cancel", "timeout", "outer timeout"])
@pytest.mark.one_in(2)
async def test_an_early_end_leaves_nothing(connect, server, mode, ending):
    executor = await connect(**mode)
    plan = Append([ForeignScan("s0", ENDLESS), series(1, 9), ForeignScan("s1", SLEEP)])
    count = Aggregate(plan, aggregates={"n": ("count", "*")})
    await executor.run(gather("SELECT 1"))
    backends = {backend["pid"] for backend in await server.backends()}
    if ending == "limit":
        assert (await executor.run(Limit(plan, 200_000))).rowcount == 200_000
    elif ending == "break":
        async with executor.stream(plan) as batches:
            async for _ in batches:
                await server.until_waiting(1)
                break
    elif ending == "cancel":
        task = asyncio.create_task(executor.run(count))
        await server.until_waiting(1)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
    elif ending == "timeout":
        with pytest.raises(asyncexec.QueryTimeout, match="waiting for s0, s1") as raised:
            await executor.run(count, timeout=0.2)
        assert isinstance(raised.value, TimeoutError)
    else:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(executor.run(count), 0.2)
    await server.assert_nothing_left()
    assert set(first_column(await executor.run(gather("SELECT pg_backend_pid()")))) == backends


async def test_a_satisfied_limit_frees_the_shards_before_its_rows_are_read(executor, server):
    blocked = Script(asyncio.Event())
    async with executor.stream(Append([Limit(gather(ENDLESS), 1), blocked])):
        await server.until(lambda backends: any("ROLLBACK" in b["query"] for b in backends))
        await server.until(lambda backends: all(b["state"] != "active" for b in backends))
        assert blocked.open_runs == 1


async def test_limit_zero_runs_nothing(executor):
    result = await executor.run(Limit(gather("SELECT name, pg_sleep(60) FROM customers"), 0))
    assert (result.columns, result.rows()) == (["name", "pg_sleep"], [])
    share = Project(Aggregate(series(1, 5), aggregates={"n": ("count", "*")}), ["100 / n"])
    assert (await executor.run(Limit(share, 0))).rows() == []


async def test_a_timeout_stops_the_servers_while_the_reader_is_away(connect, server):
    executor = await connect(timeout=0.5)
    await executor.run(series(1, 1), timeout=20)
    async with executor.stream(ForeignScan("s0", ENDLESS)) as batches:
        await eventually(lambda: not our_tasks())
        await server.assert_nothing_left()
        with pytest.raises(asyncexec.QueryTimeout):
            await anext(batches)


async def test_a_cancel_that_is_lost_is_sent_again(connect, new_database, server):
    dsn = await new_database(
        """CREATE FUNCTION stubborn() RETURNS int LANGUAGE plpgsql AS $$ BEGIN
             FOR i IN 1..2 LOOP
               BEGIN PERFORM pg_sleep(60); EXCEPTION WHEN query_canceled THEN NULL; END;
             END LOOP;
             PERFORM pg_sleep(60); RETURN 1;
           END $$"""
    )
    executor = await connect([dsn])
    task = asyncio.create_task(executor.run(ForeignScan("s0", "SELECT stubborn()")))
    await server.until_waiting(1)
    task.cancel()
    await asyncio.wait([task])
    await server.assert_nothing_left()


async def test_cancelling_at_random_moments_harms_no_later_query(connect, server):
    executor = await connect(pool_size=1)
    rng = random.Random(2)
    for _ in range(60):
        task = asyncio.create_task(executor.run(gather(rng.choice([SLEEP, "SELECT 1"]))))
        for _ in range(rng.randrange(1, 3)):
            await asyncio.sleep(rng.choice([0, 0, 0.001, 0.004]))
            task.cancel()
        await asyncio.wait([task])
        assert (await executor.run(gather("SELECT pg_sleep(0.002)"), timeout=20)).rowcount == 3
    await server.assert_nothing_left()


async def test_a_silent_link_cannot_hang_the_clean_up(connect, link, dsns, monkeypatch):
    # The clean-up must end unaided, and it lasts about as long as a checkup waits to start.
    monkeypatch.setattr("asyncexec.postgres.pool.endpoint._QUIET_SECONDS", 60)
    wire = await link(dsns[0])
    executor = await connect([wire.dsn], pool_size=1)
    await executor.run(series(1, 1))
    wire.stall()
    with pytest.raises(asyncexec.QueryTimeout):
        await executor.run(series(1, 1), timeout=0.05)
    assert not our_tasks()
    wire.resume()
    assert first_column(await executor.run(series(2, 2))) == [2]


@MODES
@pytest.mark.both_loops
@pytest.mark.parametrize("after_bytes", [1, 40, 100_003, 3_000_003])
async def test_a_cut_link_never_passes_for_the_end(connect, link, dsns, mode, after_bytes):
    wire = await link(dsns[0])
    executor = await connect([wire.dsn], **mode)
    await executor.run(series(1, 1))
    await asyncio.sleep(0.01)
    wire.cut(after_bytes=after_bytes)
    rows = 0
    try:
        async with executor.stream(series(1, 400_000)) as batches:
            async for batch in batches:
                rows += batch.num_rows
    except asyncexec.ShardUnavailable as error:
        assert after_bytes > 1000 and re.search(r'"s0".*lost', str(error))
    else:
        assert after_bytes < 10**6 and (rows, batches.stats.scans[0].retries) == (400_000, 1)
    assert first_column(await executor.run(series(2, 2))) == [2]


async def test_a_backend_that_is_ended_after_its_first_rows(executor, server):
    await executor.run(series(1, 1, "s1"))
    with pytest.raises(asyncexec.ShardUnavailable) as raised:
        async with executor.stream(
            ForeignScan("s0", f"SELECT generate_series(1, 2000) UNION ALL {SLEEP}")
        ) as batches:
            async for _ in batches:
                await server.terminate()
    assert raised.value.sqlstate == "57P01"
    assert (await executor.run(gather("SELECT 1"))).rowcount == 3


@pytest.fixture
def refusing_dsn():
    with socket.socket() as bound:  # ours, and not listening
        bound.bind(("127.0.0.1", 0))
        yield f"postgresql://me:hunter2@127.0.0.1:{bound.getsockname()[1]}/db"


async def test_connection_failures_name_the_shard_and_hide_the_password(
    connect, link, cluster, refusing_dsn
):
    silent = await link(cluster.dsn())
    silent.stall()
    shards = {
        "refusing": refusing_dsn,
        "silent": silent.dsn,
        "wrong": f"postgresql://postgres:hunter2@127.0.0.1:{cluster.port}/postgres",
        "absent": cluster.dsn("absent"),
    }
    for shard, sqlstate in zip(shards, ["08001", "08001", "28P01", "3D000"], strict=True):
        executor = await connect(shards, connect_timeout=0.5 if shard == "silent" else 20)
        with pytest.raises(asyncexec.ShardUnavailable, match=shard) as raised:
            await executor.run(ForeignScan(shard, "SELECT 1"))
        assert raised.value.sqlstate == sqlstate
        assert "hunter2" not in "".join(traceback.format_exception(raised.value)) + repr(executor)
    silent.resume()


async def test_partial_leaves_a_failed_shard_out_whole(connect, dsns, refusing_dsn):
    executor = await connect([dsns[0], dsns[1], refusing_dsn])
    plan = Append(
        [series(1, 2), series(3, 3, "s1"), ForeignScan("s1", LATE_ERROR), series(4, 4, "s2")]
    )
    result = await executor.run(plan, partial=True)
    assert first_column(result) == [1, 2]
    assert {name: e.sqlstate for name, e in result.failures.items()} == {
        "s1": "22012",
        "s2": "08001",
    }
    with pytest.raises(asyncexec.ShardError):
        await executor.run(gather(MISSING), partial=True)
    with pytest.raises(asyncexec.ShardError):  # its first rows cannot be taken back
        await executor.run(
            Append([series(1, 2), ForeignScan("s0", MISSING)], concurrent=False), partial=True
        )


async def test_a_stream_can_be_closed_from_another_task(executor, server):
    stream = executor.stream(ForeignScan("s0", SLEEP))
    await asyncio.create_task(stream.__aenter__())
    reader = asyncio.create_task(anext(stream))
    await server.until_waiting(1)
    await asyncio.create_task(stream.__aexit__(None, None, None))
    with pytest.raises(asyncexec.ClosedError):
        await reader
    await server.assert_nothing_left()


async def test_a_failure_never_cancels_the_readers_task(executor):
    gate = asyncio.Event()
    async with executor.stream(
        Append([Script(integers([1])), Script(gate, KeyError())])
    ) as batches:
        await anext(batches)
        gate.set()
        await eventually(lambda: not our_tasks())
        with pytest.raises(KeyError):
            await anext(batches)


async def test_a_reader_that_gives_up_waiting_loses_no_row(executor):
    gate = asyncio.Event()
    async with executor.stream(Script(gate, integers([1]))) as batches:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(batches), 0.01)
        gate.set()
        assert [batch async for batch in batches] == [integers([1])]


async def test_a_task_that_a_node_forgets_ends_with_the_query(executor):
    tasks = []

    class Careless(Node):
        async def batches(self, scope):
            tasks.append(scope.spawn(asyncio.sleep(60)))
            yield integers([1])

    await executor.run(Careless())
    assert tasks[0].cancelled()


async def test_closing_the_executor_stops_its_queries(executor, server):
    tasks = [asyncio.create_task(executor.run(ForeignScan(shard, SLEEP))) for shard in SHARDS]
    await server.until_waiting(3)
    await executor.close()
    for outcome in await asyncio.gather(*tasks, return_exceptions=True):
        assert isinstance(outcome, asyncexec.ClosedError)
    await server.until(lambda backends: not backends)
    with pytest.raises(asyncexec.ClosedError):
        await executor.run(series(1, 1))


async def test_a_failed_write_is_reported_though_a_later_scan_fails_first(connect):
    class SlowToRaise(asyncexec.nodes.Node):
        def __init__(self):
            self.write, self.read = (
                ForeignScan("s0", "DO $$ BEGIN RAISE 'no'; END $$"),
                series(1, 1),
            )

        async def batches(self, scope):
            with pytest.raises(asyncexec.ShardError):
                async with scope.open(self.write) as batches:
                    await anext(batches)
            async with scope.open(self.read) as batches:
                yield await anext(batches)

    executor = await connect(writable=True)
    with pytest.raises(asyncexec.ShardError) as raised:
        await executor.run(SlowToRaise())
    assert raised.value.sqlstate == "P0001"
