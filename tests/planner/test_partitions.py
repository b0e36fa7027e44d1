"""What only a server can finish is split by its keys, and gives the same answer."""

import os
import re

import pytest
import uvloop

import asyncexec
from asyncexec.nodes import (
    Aggregate,
    ForeignScan,
    HashJoin,
    Partition,
    Project,
    Repartition,
    Sort,
    partitions,
    sent_rows,
)
from tests.support.corpus import check_corpus
from tests.support.random_partitions import SCHEMA, keep_shard, random_query
from tests.support.servers import Oracle, first_column, series
from tests.support.soak import share
from tests.support.sql import (
    CORPUS,
    PLACED,
    assert_agrees,
    disagreement,
    oracle_answer,
    without_rules,
)

pytestmark = pytest.mark.needs_rule("scale_out")

SEEDS = range(int(os.environ.get("ASYNCEXEC_SEEDS", "400")))
# Each is the rules that are off. Without the first few, more is left to the evaluator.
VARIANTS = [
    [],
    ["plan_locally"],
    ["plan_joins", "compare_branches"],
    ["plan_joins", "plan_locally", "compare_branches", "append_branches", "push_down_limit"],
    ["broadcast", "lookup"],
]
BY_KEY = "SELECT k, total(v) FROM a GROUP BY k"
SPLIT = [
    "SELECT total(v) OVER (PARTITION BY k) FROM ROWS ORDER BY id OFFSET 1 FETCH NEXT ROW WITH TIES",
    "SELECT k, json_agg(v ORDER BY id)::text FROM ROWS GROUP BY k ORDER BY k DESC LIMIT 3",
    "SELECT id, total(v) OVER (PARTITION BY doc), total(v) OVER (PARTITION BY team) FROM ROWS",
    "SELECT id, word, total(v) OVER (PARTITION BY k) FROM ROWS ORDER BY word, 1",
    "SELECT DISTINCT ON (list || id) id FROM ROWS ORDER BY list || id, id",
    "SELECT count(*) FROM (SELECT doc, id FROM ROWS EXCEPT ALL SELECT doc, id FROM b WHERE k > 0) s",
    "SELECT count(*) FROM ROWS FULL JOIN (SELECT * FROM a WHERE k > 0) b USING (address)",
    "SELECT count(DISTINCT doc || to_jsonb(id)), count(DISTINCT list || id), sum(v) FROM ROWS",
    "SELECT k, tier, total(v) FROM ROWS GROUP BY GROUPING SETS (k, tier)",
]


@pytest.fixture(scope="module")
def keyed_dsns(cluster):
    async def create():
        scripts = [SCHEMA, *(SCHEMA + keep_shard(number) for number in range(3))]
        return [await cluster.create_database(f"keyed{n}", s) for n, s in enumerate(scripts)]

    return uvloop.run(create())


@pytest.fixture
async def keyed(keyed_dsns, connect, session, monkeypatch):
    """`await keyed(**options)` gives an executor to which twelve rows are many, and the oracle."""
    monkeypatch.setattr(partitions, "PARTITION_ROWS", 12)

    async def opened(**options):
        return await connect(keyed_dsns[1:], **options), Oracle(await session(keyed_dsns[0]))

    return opened


async def test_random_queries(keyed):
    (roomy, oracle), (tight, _) = await keyed(), await keyed(memory_limit="64kB", pool_size=1)
    faults = []
    for seed in share(SEEDS, 25, "partitions"):
        sql, rules = random_query(seed), VARIANTS[seed % len(VARIANTS)]
        expected = await oracle_answer(oracle.connection, sql)
        executor = without_rules(tight if seed % 3 == 0 else roomy, *rules)
        if fault := await disagreement(executor, expected, sql):
            faults.append(f"seed {seed} without {rules}: {fault}")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("rules", VARIANTS[::3], ids=["as planned", "with no kernels"])
async def test_the_corpus(connect, oracle, monkeypatch, rules):
    monkeypatch.setattr(partitions, "PARTITION_ROWS", 250)
    executor = without_rules(await connect(**PLACED), *rules)
    await check_corpus(executor, oracle, share(CORPUS, 80, rules))


def steps(result):
    return [node for node in result.stats.plan.walk() if node.name == "Repartition" and node.loops]


def hosts(result):
    """The shards that finished some partition."""
    scans = (child.scan for step in steps(result) for child in step.children if child.scan)
    return {scan.shard for scan in scans}


@pytest.mark.parametrize("sql", SPLIT)
@pytest.mark.one_in(2)
async def test_no_statement_is_sent_all_the_rows(keyed, monkeypatch, sql):
    monkeypatch.setattr(sent_rows, "MAX_INPUT_ROWS", 45)
    executor, oracle = await keyed()
    sql = sql.replace("ROWS", "(SELECT * FROM a WHERE k <> 0) a")
    await assert_agrees(executor, oracle, sql)
    with pytest.raises(asyncexec.ResourceError, match="needs all its rows on one server"):
        await without_rules((await keyed())[0], "scale_out").run(sql)


async def test_few_rows_take_one_statement(executor):
    for ending in ("", " ORDER BY 1 LIMIT 3"):
        sql = f"SELECT profile, json_agg(id) FROM customers GROUP BY 1{ending}"
        await executor.run(sql)
        scans = (await executor.run(sql)).stats.scans
        assert [scan.round_trips for scan in scans] == [1] * 4


async def test_one_key_past_the_limit_is_refused(keyed, monkeypatch):
    monkeypatch.setattr(sent_rows, "MAX_INPUT_ROWS", 45)
    executor, _ = await keyed()
    with pytest.raises(asyncexec.ResourceError, match=r"the \d+ rows of one key") as raised:
        await executor.run(BY_KEY)
    assert raised.value.sqlstate == "54000"


async def test_explain_shows_partitions_skew_and_spilling(connect, oracle):
    executor = await connect(memory_limit="1MB")
    rows = "SELECT id, id * (id % 2) AS k, lpad('', 900) || random() * 0 AS v FROM orders"
    sql = f"SELECT md5(json_agg(v ORDER BY id)::text) FROM ({rows}) o GROUP BY k"
    await assert_agrees(executor, oracle, sql)
    text = await executor.explain(sql, analyze=True)
    assert re.search(r"Repartition by .* spilled=\d", text)
    found = re.search(r"partitions=(\d+) largest=(\d+) rows skew=([\d.]+) split again=1", text)
    assert int(found[1]) > 5 and 3000 <= int(found[2]) < 3100 and float(found[3]) > 3


async def test_the_servers_that_take_partitions(keyed, keyed_dsns, session):
    executor, _ = await keyed()
    assert hosts(await executor.run(BY_KEY)) == {"s0", "s1", "s2"}
    for own in ("random()", "current_database()"):
        sql = f"SELECT k, json_agg(v), {own} FROM a GROUP BY k"
        assert hosts(await executor.run(sql)) == {"s0"}
    assert hosts(await (await keyed(evaluator="s1"))[0].run(BY_KEY)) == {"s1"}
    shard = await session(keyed_dsns[2])
    await shard.execute("ALTER FUNCTION twice(int) STRICT")
    try:
        assert hosts(await (await keyed())[0].run(BY_KEY)) == {"s0", "s2"}
    finally:
        await shard.execute("ALTER FUNCTION twice(int) CALLED ON NULL INPUT")


async def test_now_is_one_instant_and_volatile_calls_are_made_once(keyed):
    executor, _ = await keyed()
    for once in ("now(), statement_timestamp()", "now(), (SELECT random())"):
        result = await executor.run(f"SELECT {once}, json_agg(v) OVER (PARTITION BY k) FROM a")
        assert steps(result)[0].partitions.count > 3
        assert len({row[:2] for row in result.rows()}) == 1 and len(result.rows()) == 160


async def test_in_a_transaction_on_one_connection(keyed):
    executor, oracle = await keyed(writable=True, pool_size=1)
    expected = len(await oracle.connection.fetch(BY_KEY))
    with pytest.raises(LookupError):
        async with executor.transaction() as transaction:
            await transaction.run("UPDATE a SET k = -1 WHERE id = 1")
            async with transaction.stream(BY_KEY) as batches:
                await anext(batches)
            assert len((await transaction.run(BY_KEY)).rows()) == expected + 1
            raise LookupError


@pytest.mark.usefixtures("keyed")
async def test_a_partial_answer_sends_nothing_to_a_shard_that_is_out(keyed_dsns, connect):
    executor = await connect(keyed_dsns[1:])
    fails = "1 / (current_database() <> 'keyed2')::int = 1"
    result = await executor.run(f"SELECT k, total(v) FROM a WHERE {fails} GROUP BY k", partial=True)
    assert list(result.failures) == ["s1"] and hosts(result) == {"s0", "s2"}


async def test_a_plan_of_ones_own(executor, monkeypatch):
    monkeypatch.setattr(partitions, "PARTITION_ROWS", 100)
    rows = Project(series(1, 5000), {"k": "a % 700", "a": "a"})
    sums = Aggregate(Partition(), ["k"], {"n": ("sum", "a")})
    result = await executor.run(Repartition(rows, ["k"], sums))
    assert dict(result.rows()) == {k: sum(range(k, 5001, 700)) for k in range(700)}
    assert result.stats.plan.partitions.count > 20
    result = await executor.run(Repartition(series(1, 5000), [], Partition()))
    assert first_column(result) == list(range(1, 5001))
    with pytest.raises(asyncexec.PlanError, match="not in the `finish`"):
        await executor.run(Partition())
    documents = ForeignScan("s0", "SELECT '1'::jsonb AS k")
    with pytest.raises(asyncexec.UnsupportedError, match="only a server can compare"):
        await executor.run(Repartition(documents, ["k"], Partition()))


async def test_explain_shows_how_other_nodes_spill(connect):
    executor, rows = await connect(memory_limit="1MB"), series(1, 40_000)
    for plan, shown in (
        (Sort(rows, ["a DESC"]), r"sorted runs=\d"),
        (Aggregate(rows, ["a"]), r"partitions=\d+ largest=\d+ rows skew="),
        (HashJoin(rows, rows, ["a"], "semi"), r"partitions=\d+ largest=\d+ rows skew="),
    ):
        assert re.search(shown, await executor.explain(plan, analyze=True))
