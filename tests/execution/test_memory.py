import asyncio
import re

import numpy as np
import pyarrow as pa
import pytest

import asyncexec
from asyncexec.config.arguments import read_config
from asyncexec.kernels.hashing import hash_rows
from asyncexec.nodes import (
    Aggregate,
    Filter,
    ForeignScan,
    HashJoin,
    Limit,
    LocalScan,
    MergeAppend,
    NestedLoop,
    Sort,
)
from asyncexec.runtime.kept import KeptRows
from asyncexec.runtime.memory import Memory
from asyncexec.runtime.spill_manager import SpillManager
from asyncexec.runtime.stats import NodeStats, QueryStats
from asyncexec.values import types
from asyncexec.values.batch import Batch, Vector
from tests.support.joins import KINDS, joined
from tests.support.servers import ENDLESS, SHARDS, first_column, integers, local, series
from tests.support.spilling import (
    SMALL,
    assert_nothing_left,
    check_spilled,
    generated,
    spread,
    streamed,
    tuples,
)

# Values that are equal without being the same bytes, for each type that has such.
KEYS = {
    "int": "nullif(g % 5000, 7)",
    "text": "nullif(repeat('ab', g % 9) || g % 701, '9') COLLATE \"C\"",
    "char": "(g % 5000 || repeat(' ', g % 3))::bpchar COLLATE \"C\"",
    "numeric": "CASE WHEN g % 97 = 0 THEN 'NaN' ELSE round(g % 5000 - 99.0, g % 3) END",
    "decimal": "(CASE WHEN g % 97 = 0 THEN NULL ELSE g % 5000 / -4.0 END)::numeric(9, 2)",
    "float": "CASE WHEN g % 97 = 0 THEN 'NaN' ELSE (g % 500 - 9)::float8 * (1 - g % 2 * 2) END",
    "interval": "g % 5000 * (ARRAY[interval '1 day', '24 hours', '1 mon'])[1 + g % 3]",
    "uuid": "md5((g % 5000)::text)::uuid",
    "bool": "nullif(g % 3, 2) = 1",
}


@pytest.fixture
async def small(connect):
    return await connect(memory_limit=SMALL)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (None, 1 << 30),
        (70_000, 70_000),
        ("256MB", 256 << 20),
        (" 1.5 GiB", 3 << 29),
        ("64kb", SMALL),
    ],
)
def test_the_option(given, meant):
    assert read_config([], {"memory_limit": given})[1].memory_limit == meant


def test_the_option_in_a_file(tmp_path):
    (tmp_path / "shards.toml").write_text('memory_limit = "2GB"')
    assert read_config(tmp_path / "shards.toml", {})[1].memory_limit == 2 << 30


@pytest.mark.parametrize("given", [0, -1, 256, True, 1e9, "", "MB", "-1MB", "1 parsec", "0kB", []])
def test_a_bad_limit(given):
    with pytest.raises(asyncexec.ConfigurationError, match=r"memory_limit must be .*256MB"):
        asyncexec.connect([], memory_limit=given)


@pytest.mark.parametrize("key", KEYS)
async def test_sort(small, oracle, key):
    columns = f"g, {KEYS[key]} AS k"
    order = ["k DESC NULLS LAST", "g"]
    sql = f"SELECT g FROM ({generated(columns, 12_000)}) t ORDER BY {', '.join(order)}"
    plan = Sort(spread(columns, 12_000), order)
    await check_spilled(small, oracle, plan, sql, ordered=True, only=["g"])


@pytest.mark.parametrize("shape", ["random", "sorted", "reversed", "equal", "few"])
@pytest.mark.parametrize("limit", [None, 30_000])
async def test_many_runs_are_merged_in_passes_and_ties_keep_their_order(small, shape, limit):
    count = 120_000
    places = np.arange(count)
    random = np.random.default_rng(0).integers(0, count, count)
    keys = {"random": random, "sorted": places, "reversed": -places, "few": random % 3}
    keys = keys.get(shape, places * 0)
    rows = pa.Table.from_batches(pa.table({"k": keys, "place": places}).to_batches(3000))
    table, stats = await streamed(small, Sort(LocalScan(rows), ["k"], limit))
    assert np.array_equal(table["place"], np.argsort(keys, kind="stable")[:limit])
    assert stats.spilled_bytes > 1.5 * rows.nbytes


async def test_a_sort_for_a_few_rows_does_not_spill(small):
    result = await small.run(Limit(Sort(series(1, 200_000), ["a DESC"]), 3))
    assert first_column(result) == [200_000, 199_999, 199_998]
    assert result.stats.plan.children[0].spilled_bytes == 0


@pytest.mark.parametrize("key", KEYS)
async def test_aggregate(small, oracle, key):
    columns = f"g, {KEYS[key]} AS k, g % 2 * (g % 1000) AS other"
    calls = {"n": ("count", "*"), "total": ("sum", "g"), "least": ("min", "g")}
    plan = Aggregate(spread(columns, 12_000), ["k", "other"], calls)
    sql = f"SELECT count(*), sum(g), min(g) FROM ({generated(columns, 12_000)}) t GROUP BY k, other"
    await check_spilled(small, oracle, plan, sql, only=list(calls))


async def test_spilled_states_keep_their_digits(connect, oracle):
    executor = await connect(memory_limit="1MB")
    columns = (
        "g % 9000 AS k, round(g / 7.0, g % 4) AS n, g * 100000000000000 AS big, ARRAY[g % 9000]"
    )
    calls = {"avg": ("avg", "n"), "sum": ("sum", "big"), "array": ("any_value", "array")}
    result = await executor.run(Aggregate(spread(columns, 30_000), ["k"], calls))
    assert result.stats.plan.spilled_bytes > 0
    sql = f'SELECT k, avg(n), sum(big), min("array") AS array FROM ({generated(columns, 30_000)}) t'
    await oracle.check(result, sql + " GROUP BY k")


async def test_few_groups_do_not_spill(small):
    plan = Aggregate(local(k=np.arange(300_000) % 5), ["k"], {"n": ("count", "*")})
    result = await small.run(plan)
    assert sorted(result.rows()) == [(k, 60_000) for k in range(5)]
    assert result.stats.spilled_bytes == 0


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("condition", [None, "(l.g + r.g) % 3 = 0"])
@pytest.mark.parametrize("sizes", [(7000, 6000), (300, 6000), (0, 6000)], ids=str)
@pytest.mark.one_in(2)
async def test_every_kind_of_join(small, oracle, kind, condition, sizes):
    left = "g, CASE WHEN g % 5 > 0 THEN g * 3 % 7000 END AS k", sizes[0]
    right = "g, CASE WHEN g % 4 > 0 THEN g % 5000 + 100::int8 END AS k", sizes[1]
    plan = HashJoin(spread(*left), spread(*right), ["k"], kind, condition)
    sql = joined(kind, generated(*left), generated(*right), f"l.k = r.k AND {condition or 'true'}")
    if sizes[0] or kind in ("right", "full"):
        await check_spilled(small, oracle, plan, sql)
    else:
        await oracle.check(await small.run(plan), sql)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        *((key, key) for key in KEYS if key != "bool"),
        ("int", "numeric"),
        ("decimal", "numeric"),
        ("float", "int"),
        ("text", "char"),
    ],
)
async def test_keys_that_are_equal_meet_in_one_part(small, oracle, left, right):
    left, right = (f"g AS {name}, {KEYS[key]} AS k" for name, key in (("a", left), ("b", right)))
    plan = HashJoin(spread(left, 6000), spread(right, 7000), ["k"], "left", "a % 20 = b % 20")
    on = "l.k = r.k AND a % 20 = b % 20"
    sql = (
        f"SELECT a, b FROM ({joined('left', generated(left, 6000), generated(right, 7000), on)}) t"
    )
    await check_spilled(small, oracle, plan, sql, only=["a", "b"])


async def test_keys_that_cannot_be_compared_are_refused_after_spilling_too(small):
    with pytest.raises(asyncexec.PlanError, match="mixes text and integer"):
        await small.run(HashJoin(local(a=["x"]), series(1, 50_000), ["a"]))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("keyed", [True, False], ids=["HashJoin", "NestedLoop"])
@pytest.mark.one_in(2)
async def test_one_key_larger_than_the_limit_on_both_sides(small, oracle, kind, keyed):
    left = "g AS a, CASE WHEN g > 12 THEN 0 ELSE g END AS k, repeat('x', 9000) AS wide", 50
    right = "g AS b, CASE WHEN g > 5 THEN 0 ELSE g * 4 END AS k, repeat('y', 9000) AS wide", 45
    sides, on = (spread(*left), spread(*right)), "l.k = r.k AND (a > 2 * b OR l.k > 0) AND b <> 30"
    plan = HashJoin(*sides, ["k"], kind, on) if keyed else NestedLoop(*sides, kind, on)
    only = ["a"] if kind in ("semi", "anti") else ["a", "b"]
    sql = (
        f"SELECT {', '.join(only)} FROM ({joined(kind, generated(*left), generated(*right), on)}) t"
    )
    await check_spilled(small, oracle, plan, sql, only=only)


@pytest.mark.parametrize(("kind", "count"), [("semi", 400_000), ("anti", 0)])
async def test_a_heavy_key_is_not_paired_to_see_that_it_matches(small, kind, count):
    rows = local(k=np.zeros(400_000, int))
    plan = Aggregate(HashJoin(rows, rows, ["k"], kind), [], {"n": ("count", "*")})
    assert await small.fetchval(plan, timeout=20) == count


async def test_a_limit_ends_a_spilled_join_of_an_endless_left_side(small, server):
    plan = HashJoin(ForeignScan("s0", ENDLESS), series(1, 10_000, "s1"), ["a"])
    result = await small.run(Limit(plan, 5), timeout=20)
    assert [a == b for a, b in result.rows()] == [True] * 5
    assert result.stats.plan.children[0].spilled_bytes > 0
    await assert_nothing_left(server)


async def test_a_left_side_joined_in_portions(small):
    left = local(a=np.arange(300_000) % 9000)
    table, _ = await streamed(small, HashJoin(left, local(a=np.arange(3000)), ["a"], "anti"))
    assert np.array_equal(np.bincount(table["a"]), [0] * 3000 + [33] * 6000)


async def test_values_wider_than_the_limit(small, oracle):
    columns = "g, g % 2 AS k, (repeat('x', 300000) || g * 7 % 10) COLLATE \"C\" AS wide"
    rows, sql = spread(columns, 24), generated(columns, 24)
    for plan, expected in [
        (Sort(rows, ["wide", "g"]), f"{sql} ORDER BY wide, g"),
        (Aggregate(rows, ["wide"]), f"SELECT DISTINCT wide FROM ({sql}) t"),
        (
            Aggregate(rows, ["k"], {"m": ("max", "wide")}),
            f"SELECT k, max(wide) FROM ({sql}) t GROUP BY k",
        ),
        (HashJoin(rows, rows, ["wide"]), joined("inner", sql, sql, "l.wide = r.wide")),
    ]:
        await check_spilled(small, oracle, plan, expected, ordered=isinstance(plan, Sort))


async def test_one_wide_row_with_many_partners_comes_in_small_batches(connect):
    executor = await connect(memory_limit="32MB")
    right = local(k=range(10_000), wide=["x" * 100_000, *[""] * 9999])
    async with executor.stream(HashJoin(local(k=[0] * 500), right, ["k"])) as batches:
        sizes = [batch.nbytes async for batch in batches]
    assert sum(sizes) > 500 * 100_000 and max(sizes) < 3 << 20


async def test_every_type_comes_back_from_the_file(connect, executor):
    tiny = await connect(memory_limit=1024)
    for table in ("exotic", "orders", "customers"):
        plan = Sort(ForeignScan("s0", f"SELECT *, 1 AS one FROM {table} ORDER BY id"), ["one"])
        (ours, stats), (theirs, _) = await streamed(tiny, plan), await streamed(executor, plan)
        assert stats.spilled_bytes > 0 and repr(tuples(ours)) == repr(tuples(theirs))
    nested = pa.StructArray.from_arrays([pa.array(["x", "y"] * 500).dictionary_encode()], ["d"])
    table, stats = await streamed(tiny, Sort(local(a=range(1000), nested=nested), ["a DESC"]))
    assert stats.spilled_bytes > 0 and table["nested"].to_pylist() == nested.to_pylist()[::-1]


@pytest.mark.parametrize("limit", [SMALL, 8 << 20])
@pytest.mark.parametrize("mode", [{}, {"fetch_size": 5000}], ids=str)
@pytest.mark.one_in(2)
async def test_nodes_share_one_budget_and_leave_room_for_the_result(connect, oracle, limit, mode):
    executor = await connect(memory_limit=limit, pool_size=1, **mode)
    left, right = ("g % 60000 AS k, md5(g::text) AS m", 70_000), ("g AS j, g % 7 AS v", 70_000)
    pairs = HashJoin(spread(*left), spread(*right), [("k", "j")])
    totals = Aggregate(pairs, ["k", "m"], {"total": ("sum", "v")})
    plan = Filter(Sort(totals, ["total", "k"]), "k % 1000 = 1")
    result = await executor.run(plan, timeout=60)
    sql = joined("inner", generated(*left), generated(*right), "k = j")
    await oracle.check(
        result, f"SELECT k, m, sum(v) AS total FROM ({sql}) t WHERE k % 1000 = 1 GROUP BY k, m"
    )
    holders = list(result.stats.plan.walk())[1:4]
    assert all(node.spilled_bytes and node.peak_memory_bytes for node in holders)
    assert result.stats.peak_memory_bytes <= max(limit, 3 << 20) * 1.01


@pytest.mark.parametrize("how", ["plan", "one shard", "all shards"])
async def test_a_result_too_large_to_collect(small, server, how):
    sql = "SELECT id, g FROM orders, generate_series(1, $1::int) g WHERE id < 500"
    executor = small.only("s0") if how == "one shard" else small

    def query(copies):
        return [ForeignScan("s0", sql, [copies])] if how == "plan" else [sql, copies]

    with pytest.raises(
        asyncexec.ResourceError, match=r"(?s)memory_limit.*executor\.stream"
    ) as raised:
        await executor.run(*query(10**6))
    assert raised.value.sqlstate == "53200"
    await server.until(lambda backends: all(b["state"] == "idle" for b in backends))
    result = await executor.run(*query(1))
    assert 0 < result.rowcount * 8 <= result.stats.peak_memory_bytes <= SMALL
    async with executor.stream(*query(100)) as batches:
        assert sum([batch.num_rows async for batch in batches]) == 100 * result.rowcount


async def test_slices_count_only_their_own_rows(small):
    assert (await small.run(Limit(local(a=np.arange(10**6)), 1000, 5))).rowcount == 1000


async def test_a_merge_of_wide_rows_holds_few(connect):
    executor = await connect(memory_limit="4MB")
    sql = "SELECT g + $1 AS a, repeat('x', 10000) FROM generate_series(1, 1000) g"
    scans = [ForeignScan(shard, sql, [1000 * n]) for n, shard in enumerate(SHARDS)]
    table, stats = await streamed(executor, MergeAppend(scans, ["a"]))
    assert table["a"].to_pylist() == list(range(1, 3001))
    assert 0 < stats.plan.peak_memory_bytes < 3 << 20


async def test_explain_analyze_shows_memory_and_bytes(small, link, connect, dsns):
    lines = (await small.explain(Sort(series(1, 300_000), ["a"]), analyze=True)).splitlines()
    held = r"peak memory=[\d.]+ KiB spilled=[\d.]+ MiB"
    assert re.search(rf"^Sort by a  \(rows=300000 .* {held}", lines[0])
    assert re.search(rf"^Total: .*\(received=4.3 MiB sent=\d+ B {held}\)", lines[-1])

    wire = await link(dsns[0])
    executor = await connect([wire.dsn])
    scan = ForeignScan("s0", "SELECT length($1::text)", ["x" * 50_000])
    await executor.run(scan)
    before = wire.bytes_to_server
    stats = (await executor.run(scan)).stats
    assert stats.bytes_sent == stats.scans[0].bytes_sent == wire.bytes_to_server - before > 50_000


def test_a_hash_depends_on_the_value_alone_and_on_all_of_it():
    texts = [None, "", *("x" * n + end for n in range(20) for end in ("a", "b", "a\0"))]
    alone = [int(hash_rows([pa.array([text], pa.string())], 0)[0]) for text in texts]
    assert hash_rows([pa.array(["before", *texts, "after"])[1:-1]], 0).tolist() == alone
    assert len(set(alone)) == len(texts)
    assert not set(alone) & set(hash_rows([pa.array(texts)], 1).tolist())


def test_a_node_below_leaves_room_for_one_above():
    memory = Memory(1000, QueryStats(NodeStats("plan")), scans=0)
    stats = NodeStats("node")
    with memory.workspace(stats) as above, memory.workspace(stats) as below:
        assert not below.try_grow(751) and below.try_grow(750)
        assert not memory.holding(stats).try_grow(1)
        assert above.try_grow(250) and not above.try_grow(1)
    assert (memory.used, stats.peak_memory_bytes) == (0, 1000)


async def test_kept_rows_are_read_by_many_while_they_are_written(server):
    stats = NodeStats("node")
    space = SpillManager(Memory(10_000, QueryStats(stats), scans=0))
    kept, written = KeptRows(space, stats), [[], *([n] * 1000 for n in range(5)), []]

    async def read():
        seen = []
        with pytest.raises(KeyError):
            async for batch in kept.read():
                seen.append(batch.arrays[0].to_pylist())
        return seen

    early = asyncio.create_task(read())
    for values in written:
        await kept.put(Batch.of(["a"], [Vector(types.INT4, integers(values)[0])], len(values)))
    kept.end(KeyError())
    assert await early == await read() == written
    assert (kept.rows, stats.memory_bytes) == (5000, 8000) and stats.spilled_bytes >= 12_000
    kept.discard()
    assert space.memory.used == 0
    await space.close()
