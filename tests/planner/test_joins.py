import asyncio

import pyarrow as pa
import pytest

import asyncexec
from asyncexec.nodes import (
    Aggregate,
    Append,
    Filter,
    ForeignScan,
    HashJoin,
    Limit,
    NestedLoop,
    Outer,
)
from tests.support.joins import KINDS, joined
from tests.support.servers import SHARDS, Script, gather, integers, local, series

ORDERS = "SELECT id, product_id, quantity, status FROM orders WHERE id < 300"
PRODUCTS = "SELECT id, id % 10 AS quantity, price FROM products"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("keys", "condition"),
    [
        ([("product_id", "id")], None),
        ([("quantity", "quantity")], "price > 50 AND l.id < r.id"),
        ([("product_id", "id"), ("quantity", "quantity")], None),
    ],
)
@pytest.mark.parametrize("empty", ["", "left", "right"])
@pytest.mark.one_in(2)
async def test_every_kind(executor, oracle, kind, keys, condition, empty):
    left = ORDERS + " AND false" * (empty == "left")
    right = PRODUCTS + " WHERE false" * (empty == "right")
    on = " AND ".join(filter(None, [*(f"l.{a} = r.{b}" for a, b in keys), condition]))
    for plan in (
        HashJoin(gather(left), gather(right), keys, kind, condition),
        NestedLoop(gather(left), gather(right), kind, on),
    ):
        await oracle.check(await executor.run(plan), joined(kind, left, right, on))


@pytest.mark.parametrize("mode", [{}, {"fetch_size": 2}], ids=str)
@pytest.mark.parametrize("kind", ["inner", "left", "semi", "anti"])
@pytest.mark.parametrize("left", [ORDERS, ORDERS + " AND false"], ids=["rows", "no rows"])
@pytest.mark.one_in(3)
async def test_the_right_side_runs_for_each_left_row(connect, oracle, mode, kind, left):
    executor = await connect(pool_size=1, **mode)
    right = gather(PRODUCTS + " WHERE id BETWEEN $1 AND $1 + 2", [Outer("product_id")])
    result = await executor.run(NestedLoop(gather(left), right, kind, "price > 40"))
    on = "r.id BETWEEN product_id AND product_id + 2 AND price > 40"
    await oracle.check(result, joined(kind, left, PRODUCTS, on))


@pytest.mark.parametrize("mode", [{}, {"fetch_size": 3}], ids=str)
@pytest.mark.parametrize("in_flight", [1, 16])
@pytest.mark.parametrize("one_connection", [False, True])
@pytest.mark.one_in(2)
async def test_no_stale_row_of_an_earlier_run(
    connect, dsns, server, mode, in_flight, one_connection
):
    executor = await connect([dsns[0]] * 3 if one_connection else dsns, **mode)
    sql = "SELECT $1::int AS echo, generate_series(1, $2) AS n FROM pg_sleep($3)"
    speeds = [(2, 0), (50_000, 0), (5, 0.004)]
    scans = [
        ForeignScan(s, sql, [Outer("a"), *speed]) for s, speed in zip(SHARDS, speeds, strict=True)
    ]
    plan = NestedLoop(series(1, 40), Limit(Append(scans), 2), in_flight=in_flight)
    rows = (await executor.run(plan, timeout=60)).rows()
    assert [(a, echo) for a, echo, _ in rows] == [(a, a) for a in range(1, 41) for _ in range(2)]
    await server.assert_nothing_left()


async def test_nested_loops_each_have_their_own_outer_row(executor):
    def upto(column, name):
        return ForeignScan("s0", f"SELECT generate_series(1, $1) AS {name}", [Outer(column)])

    result = await executor.run(
        NestedLoop(series(1, 2), NestedLoop(upto("a", "b"), upto("b", "c")))
    )
    assert result.rows() == [(1, 1, 1), (2, 1, 1), (2, 2, 1), (2, 2, 2)]


async def test_a_local_right_side_takes_outer_values(executor):
    right = Filter(local(b=[1, 2, 3]), "b > $1", [Outer("a")])
    result = await executor.run(NestedLoop(series(2, 3), right, "left"))
    assert result.rows() == [(2, 3), (3, None)]


async def test_a_skewed_join_comes_in_bounded_batches(executor):
    same = local(a=[1] * 1500)
    async with executor.stream(HashJoin(same, same, ["a"])) as batches:
        sizes = [batch.num_rows async for batch in batches]
    assert (sum(sizes), max(sizes)) == (1500**2, 65_536)


@pytest.mark.parametrize("args", [[0], [Outer("a")]], ids=["once", "lateral"])
async def test_a_wide_value_comes_in_bounded_batches(executor, args):
    left = ForeignScan("s0", "SELECT 0 AS a, repeat('x', 40000)")
    right = ForeignScan("s1", "SELECT generate_series($1::int, 60000)", args)
    async with executor.stream(NestedLoop(left, right)) as batches:
        assert (await anext(batches)).nbytes < 16 << 20


@pytest.mark.parametrize("key", ["g", "g * 1000003::int8", "md5(g::text)"])
async def test_a_large_join(executor, key):
    def side(step):
        return ForeignScan("s0", f"SELECT {key} AS k FROM generate_series(0, 299999, {step}) g")

    plan = Aggregate(HashJoin(side(2), side(3), ["k"], "full"), aggregates={"n": ("count", "*")})
    assert (await executor.run(plan)).rows() == [(200_000,)]


async def test_the_extremes_of_a_key_do_not_wrap_around(executor):
    ends = [-(2**63), 2**63 - 1]
    for right in ends:
        plan = HashJoin(local(a=[*ends, 0, None]), local(a=pa.array([right, None])), ["a"])
        assert (await executor.run(plan)).rows() == [(right, right)]


async def test_both_sides_start_before_either_gives_a_row(executor):
    gate = asyncio.Event()
    left, right = Script(gate, integers([1])), Script(gate, integers([1]))
    task = asyncio.create_task(executor.run(HashJoin(left, right, ["a"])))
    await left.started.wait()
    await right.started.wait()
    gate.set()
    assert (await task).rows() == [(1, 1)]


async def test_bad_joins(executor):
    dependent = ForeignScan("s0", "SELECT $1::int", [Outer("a")])
    with pytest.raises(asyncexec.PlanError, match="cannot depend"):
        NestedLoop(series(1, 1), dependent, "full")
    for plan, message in [
        (dependent, "not on the right side of a NestedLoop"),
        (HashJoin(series(1, 1), local(a=["1"]), ["a"]), "mixes integer and text"),
        (HashJoin(series(1, 1), series(1, 1), ["a"], condition="a > 0"), "ambiguous"),
        (HashJoin(series(1, 1), Script(), ["a"], "left"), "columns are not known"),
    ]:
        with pytest.raises(asyncexec.PlanError, match=message):
            await executor.run(plan)
