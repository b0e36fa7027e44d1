"""The suite that every node passes. Each wraps a sorted column `a` and keeps all its rows."""

import asyncio
import pickle
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import asyncexec
from asyncexec import nodes
from asyncexec.kernels.ordered.call import AggregateCall
from asyncexec.kernels.sorting import SortKey
from asyncexec.nodes import (
    Aggregate,
    Append,
    Expand,
    FileScan,
    Filter,
    ForeignScan,
    HashJoin,
    IndexScan,
    Limit,
    LocalScan,
    MergeAppend,
    NestedLoop,
    Outer,
    Partition,
    Project,
    Repartition,
    SetOp,
    Sort,
    Window,
)
from asyncexec.nodes.choose import Choose, Watched
from asyncexec.nodes.expand_into import Copy, ExpandInto
from asyncexec.nodes.in_batches import InBatches
from asyncexec.nodes.ordered_aggregate import OrderedAggregate
from asyncexec.nodes.partition_top import PartitionTop
from asyncexec.nodes.reuse import Reuse
from asyncexec.nodes.share import Share
from asyncexec.nodes.unique import Unique
from asyncexec.values.types import INT4, Column
from tests.support.archives import index
from tests.support.servers import SLEEP, PassThrough, Script, first_column, integers, local, series

NOTHING = series(1, 0, "s1")
REUSE = Reuse(1, (Column("a", INT4),))
COPY = Copy(REUSE.columns)
PLANS = {
    "ForeignScan": lambda child: child,
    "Append": lambda child: Append([child, NOTHING]),
    "Append in turn": lambda child: Append([NOTHING, child], concurrent=False),
    "Append with a local child": lambda child: Append([LocalScan(integers([])), child]),
    "MergeAppend": lambda child: MergeAppend([child, NOTHING], ["a"]),
    "Filter": lambda child: Filter(child, "a > 0"),
    "Project": lambda child: Project(child, ["a + 0 AS a"]),
    "Limit": lambda child: Limit(child, 10**9),
    "Sort": lambda child: Sort(child, ["a DESC"]),
    "Sort top-N": lambda child: Sort(child, ["a"], limit=10**6),
    "Aggregate": lambda child: Aggregate(child, ["a"]),
    "SetOp left": lambda child: SetOp(child, NOTHING, ["a"], "except", all=True),
    "Window": lambda child: Project(Window(child, {"b": ("max", "a")}, [], ["a"]), ["b AS a"]),
    "Unique": lambda child: Unique(child, ["a"]),
    "PartitionTop": lambda child: PartitionTop(child, ["a"], [], "row_number", 1),
    "Expand": lambda child: Project(Filter(Expand(child, [[], ["a"]]), "set = 1"), ["a"]),
    "ExpandInto": lambda child: ExpandInto(
        child, [Filter(COPY, "a % 2 = 0"), Aggregate(Filter(COPY, "a % 2 = 1"), ["a"])]
    ),
    "OrderedAggregate": lambda child: Project(
        OrderedAggregate(child, ["a"], {"m": AggregateCall("mode", ("a",), order=(SortKey("a"),))}),
        ["m AS a"],
    ),
    "HashJoin left": lambda child: HashJoin(child, NOTHING, ["a"], "anti"),
    "HashJoin right": lambda child: Project(
        HashJoin(local(b=[0]), child, [("b", "a")], "right"), ["a"]
    ),
    "NestedLoop left": lambda child: NestedLoop(child, series(1, 1, "s1"), "semi"),
    "NestedLoop lateral": lambda child: Project(
        NestedLoop(local(b=[0]), Filter(child, "a > $1", [Outer("b")])), ["a"]
    ),
    "Repartition": lambda child: Repartition(child, ["a"], Sort(Partition(), ["a"])),
    "Repartition in batches": lambda child: Repartition(child, [], Partition()),
    "Share": lambda child: Share(HashJoin(REUSE, REUSE, ["a"], "semi"), {1: child}, [1]),
    "Choose few": lambda child: Choose([Watched(1, child, 10**6)], 1 << 30, REUSE, NOTHING),
    "Choose many": lambda child: Choose(
        [Watched(1, child, -1)], 1 << 30, NOTHING, REUSE, False, True
    ),
    "InBatches": lambda child: InBatches(child, 1, REUSE, 7000, "InBatches"),
    "a user's node": PassThrough,
}
# These have no child to wrap.
FILE_SCANS = {"FileScan": FileScan, "IndexScan": partial(IndexScan, column="a")}


@pytest.fixture(params=PLANS.values(), ids=list(PLANS))
def wrap(request):
    return request.param


def test_the_suite_covers_every_node():
    covered = {name.split()[0] for name in PLANS} | {*FILE_SCANS}
    assert set(nodes.__all__) - covered == {"LocalScan", "Node", "Outer", "Partition", "Scope"}


async def test_empty_input_keeps_its_columns(executor, wrap):
    result = await executor.run(wrap(series(1, 0)))
    assert (result.columns, result.rows()) == (["a"], [])
    assert result.to_arrow().schema == integers([]).schema


@pytest.mark.one_in(2)
async def test_many_batches_and_a_second_run(executor, wrap):
    plan = pickle.loads(pickle.dumps(wrap(series(1, 150_000))))
    for _ in range(2):
        values = (await executor.run(plan)).to_arrow()["a"]
        assert values.sort().to_pylist() == list(range(1, 150_001))


@pytest.mark.parametrize("good_rows", [0, 100_000])
@pytest.mark.one_in(2)
async def test_a_failure_reaches_the_caller_bare(executor, server, wrap, good_rows):
    sql = "SELECT a + 0 / ($1 + 1 - a) AS a FROM (SELECT generate_series(1, 200000) AS a) t"
    with pytest.raises(asyncexec.ShardError) as raised:
        await executor.run(wrap(ForeignScan("s0", sql, [good_rows])))
    assert raised.value.sqlstate == "22012"
    await server.assert_nothing_left()


async def test_the_failure_of_a_users_node_is_not_wrapped(executor, wrap):
    failure = LookupError("mine")
    with pytest.raises(LookupError) as raised:
        await executor.run(wrap(Script(integers([1]), failure)))
    assert raised.value is failure


@pytest.mark.one_in(2)
async def test_an_early_close(executor, server, wrap):
    async with executor.stream(wrap(series(1, 600_000))) as batches:
        assert (await anext(batches)).num_rows
    await server.assert_nothing_left()


async def test_cancellation(executor, server, wrap):
    task = asyncio.create_task(executor.run(wrap(ForeignScan("s0", SLEEP))))
    await server.until_waiting(1)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    await server.assert_nothing_left()
    assert first_column(await executor.run(wrap(series(7, 7)))) == [7]


@pytest.mark.one_in(2)
async def test_a_slow_consumer(executor, wrap):
    source = Script(*(integers(range(start, start + 50)) for start in range(1, 500, 50)))
    seen = []
    async with executor.stream(wrap(source)) as batches:
        async for batch in batches:
            await asyncio.sleep(0.003)
            seen += batch["a"].to_pylist()
    assert sorted(seen) == list(range(1, 501))
    assert source.open_runs == 0


@pytest.mark.parametrize("scan", FILE_SCANS.values(), ids=list(FILE_SCANS))
async def test_the_scans_of_files(connect, server, tmp_path, scan):
    rows = pa.table({"a": range(1, 150_001)})
    pq.write_table(rows, tmp_path / "t.parquet", row_group_size=5000)
    executor = await connect(files={"t": tmp_path})
    await index(executor, "t", "a")
    assert (await executor.run(scan("t", condition="a < 0"))).to_arrow() == rows[:0]
    plan = pickle.loads(pickle.dumps(scan("t")))
    for _ in range(2):
        assert (await executor.run(plan)).to_arrow() == rows
    for good_rows in (0, 100_000):
        with pytest.raises(asyncexec.DataError, match="division"):
            await executor.run(scan("t", condition="0 / ($1 + 1 - a) = 0", args=[good_rows]))
    async with executor.stream(plan) as batches:
        await anext(batches)
        await asyncio.sleep(0.003)
        await anext(batches)
    for turns in range(0, 40, 5):
        task = asyncio.create_task(executor.run(plan))
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
    await server.assert_nothing_left()
