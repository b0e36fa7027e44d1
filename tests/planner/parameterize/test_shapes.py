"""Statements that differ only in literals share a plan, and each keeps its own meaning."""

import os
import random
import re
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import asyncexec
from asyncexec.nodes import ForeignScan
from asyncexec.planner.parameterize.parameterizer import USES_BEFORE_OWN_PLAN
from asyncexec.sql.literals import split_literals
from tests.support.archives import file_stats
from tests.support.corpus import check_corpus
from tests.support.literals import TYPED, assert_same_outcome, sent
from tests.support.sql import CORPUS, PLACED

SEEDS = int(os.environ.get("ASYNCEXEC_SEEDS", 1))
# For each kind of hole: usual literals, and odd ones.
LITERALS = {
    "int": (
        [*map(str, range(12))],
        "-1 -2 40000 2147483647 2147483648 -2147483648 3000000000 9223372036854775808 1.5 2.0 1e1 "
        "007 .5 NULL '3' 'x' -0".split(),
    ),
    "real": (["0.1", "0.5", "1.5", "0.30", "1"], ["16777217", "1e300", "1e999", "'0.1'", "-0.0"]),
    "text": (
        ["'x1'", "'x2'", "'v1'", "'c1'", "'x%'", "''"],
        "'it''s'|'a\\'|E'x\\061'|U&'x\\0031'|$$x1$$|$a$'$a$|'c1 '|'toolong'|'é'|'$1'|'x'\n'1'|N'x1'"
        "|'now'|NULL|1|'--'".split("|"),
    ),
    "day": (
        ["'2024-01-03'", "'2024-01-09'", "'2024-01-05 12:00+02'"],
        ["'2024-02-30'", "'Jan 4 2024'", "'infinity'", "'tomorrow'", "'0000-01-01'", "''"],
    ),
    "span": (["'2 days'", "'5 hours'", "'1 week'"], ["'5'", "'1:30'", "'soon'"]),
    "uuid": ([f"'{n:032}'" for n in range(4)], ["'nil'", f"'{{{1:032}}}'"]),
    "json": (["'{\"a\": 1}'", "'{\"a\": 2}'", "'{}'"], ["'NaN'", "'\"\\u0000\"'", "'{'"]),
    "mood": (["'sad'", "'ok'", "'happy'"], ["'angry'"]),
    "table": (["'t'", "'pg_class'"], ["'missing'"]),
}
QUERIES = """
SELECT k, s FROM t WHERE k = <int>
SELECT k FROM t WHERE <int> = k AND small <> <int> -- it's 5
SELECT k FROM t /* 'a' /* 1 */ 2 */ WHERE k = <int>
SELECT k AS "1'" FROM t WHERE k IN (<int>, <int>, <int>) OR k BETWEEN <int> AND <int>
SELECT k FROM t WHERE k = ANY (ARRAY[<int>, <int>]) AND s NOT IN (<text>, <text>)
SELECT k FROM t WHERE k!=<int> AND k -<int> > 0 AND k = $1
SELECT <int>, <text>, <int> AS a, <text> AS b, <real> AS c, <int>::text
SELECT small + <int>, small * <int> AS p, CASE WHEN k > <int> THEN <int> ELSE <real> END, coalesce(s, <text>) FROM t
SELECT k FROM t WHERE r = <real> OR f = <real> OR n = <real> OR r IN (<real>, <real>)
SELECT k FROM t WHERE s = <text> OR v = <text> OR c = <text> OR s LIKE <text> OR upper(s) = upper(<text>)
SELECT k FROM t WHERE d > <day> AND at < <day>::timestamptz + interval <span>
SELECT k FROM t WHERE d = date <day> OR at >= timestamp with time zone <day> OR span = interval <span> hour
SELECT k FROM t WHERE u = <uuid> OR j @> <json> OR m = <mood> OR k = <int>
SELECT k FROM t WHERE d = <day> AND k = <int> LIMIT 0
SELECT k, small FROM t ORDER BY <int> DESC, k LIMIT <int> OFFSET <int>
SELECT k FROM t WHERE k > <int> ORDER BY k FETCH FIRST <int> ROWS ONLY
SELECT small + 1, count(*) FROM t WHERE k > <int> GROUP BY small + 1 HAVING count(*) > <int>
SELECT k % 2 + <int>, count(*) FROM t GROUP BY 1
SELECT small + <int>, count(*) FROM t GROUP BY ROLLUP (small + <int>), small
SELECT DISTINCT small + <int> FROM t ORDER BY small + <int>
SELECT s, sum(k) FROM t WHERE k <> <int> GROUP BY s HAVING sum(k) > <int>
SELECT n::numeric(<int>, 1), s::char(<int>), <text>::varchar(2) FROM t WHERE k = <int>
SELECT count(*) FROM t WHERE k < 0 AND big > <int> + <int> * <int>
SELECT k, <table>::regclass::text FROM t WHERE k = <int>
SELECT a.k, b.k FROM t a JOIN t b ON a.small = b.k AND b.s <> <text> WHERE a.k < <int>
SELECT k FROM t WHERE small IN (SELECT k + <int> FROM t WHERE s = <text>)
WITH w AS (SELECT k, <int> AS x FROM t WHERE k > <int>) SELECT x, count(*) FROM w GROUP BY x
SELECT <text> AS x UNION SELECT s FROM t WHERE k = <int>
SELECT * FROM (VALUES (<int>, <text>), (<real>, <text>)) v
""".strip().splitlines()
WRITES = """
INSERT INTO t (k, small, n, s, v) VALUES (<int> + 20, <int>, <real>, <text>, <text>) RETURNING k, n, v
INSERT INTO t (k, d, span, j, m) VALUES (<key>, <day>, <span>, <json>, <mood>), (<key>, <day>, NULL, NULL, 'ok')
INSERT INTO t (k, big, s) VALUES (<key>, <int>, <int>) ON CONFLICT (k) DO UPDATE SET small = <int>
UPDATE t SET small = <int>, v = <text>, f = f + <real> WHERE k = <int> RETURNING small
UPDATE t SET small = <int> WHERE k = 999
DELETE FROM t WHERE k = <int> AND s = <text>
""".strip().splitlines()


def filled(template, rng):
    def literal(hole):
        if hole[1] == "key":
            return str(rng.randrange(60))
        usual, odd = LITERALS[hole[1]]
        return rng.choice(odd if rng.random() < 0.4 / template.count(">") else usual)

    return re.sub(r"<(\w+)>", literal, template)


@pytest.mark.parametrize("seed", range(SEEDS))
async def test_random_literals_give_one_servers_outcome(fleet, seed):
    fleet, rng, lifted = await fleet(TYPED), random.Random(seed), 0
    for number, template in enumerate(QUERIES + WRITES):
        for turn in range(10):
            sql, args = filled(template, rng), [rng.randrange(12)] * ("$1" in template)
            result = await assert_same_outcome(fleet, sql, *args)
            if result is not None and template in QUERIES and turn > 7:
                # With a comment of its own it is the first of its shape.
                as_written = await fleet.executor.run(f"/* {number} {turn} */ {sql}", *args)
                assert result.to_arrow().schema == as_written.to_arrow().schema, sql
                lifted += sent(result) != sent(as_written)
    await fleet.assert_same_rows()
    assert lifted > len(QUERIES) / 2


@pytest.mark.slow
async def test_the_corpus_has_the_same_plans_with_its_literals_lifted(connect, oracle):
    executor, lifted = await connect(**PLACED), 0
    for sql in (sql for sql in CORPUS[::3] if split_literals(sql)[1]):
        # Each literal is another in the first of its shape, which need not be valid.
        texts, literals = split_literals(sql)
        others = [each[:-1] + "x'" if each[0] == "'" else each + "1" for each in literals]
        with suppress(asyncexec.Error):
            await executor.run(texts[0] + "".join(map(str.__add__, others, texts[1:])))
        await check_corpus(executor, oracle, [sql])
        with suppress(asyncexec.Error):
            results = [await executor.run(text) for text in (sql, f"/**/ {sql}")]
            ours, as_written = ([node.name for node in r.stats.plan.walk()] for r in results)
            assert ours == as_written, sql
            lifted += sent(results[0]) != sent(results[1])
    assert lifted > 10


async def test_a_shape_is_planned_once_and_routed_by_its_own_literals(fleet):
    executor = (await fleet()).executor
    await executor.run("SELECT a FROM t WHERE k = 8")
    results = [await executor.run(f"SELECT a FROM t WHERE k = {k}") for k in range(1, 7)]
    assert [result.rows() for result in results] == [[(k,)] for k in range(1, 7)]
    shards = [[scan.shard for scan in result.stats.scans] for result in results]
    assert shards == [[executor.shards[k % 3]] for k in range(1, 7)]
    [sql] = set().union(*map(sent, results))
    assert "$1" in sql
    for name in executor.shards:
        result = await executor.run(f"SELECT count(*) FROM t WHERE _shard = '{name}'")
        assert [scan.shard for scan in result.stats.scans] == [name]


@pytest.mark.parametrize("key", ["int8", "numeric", "text", "uuid", "date"])
async def test_every_type_of_key_is_routed(fleet, key):
    script = f"CREATE TABLE t (k {key} PRIMARY KEY, a int)"
    fleet = await fleet(script, placements=[{"keys": {"t": "k"}, "method": "hash"}])
    form = {"text": "'k{}'", "uuid": "'{:032}'", "date": "'2024-01-0{}'"}.get(key, "{}")
    for n in range(1, 6):
        await fleet.agree(f"INSERT INTO t VALUES ({form.format(n)}, {n})")
        result = await assert_same_outcome(fleet, f"SELECT a FROM t WHERE k = {form.format(n)}")
        assert len(result.stats.scans) == 1


async def test_a_plan_is_shown_and_a_mistake_is_placed_as_written(fleet):
    executor = (await fleet(TYPED)).executor
    sql = "SELECT k FROM t WHERE k = {} AND d > '{}'".format
    for k in range(3):
        await executor.run(sql(k, f"2024-01-0{k + 1}"))
    assert "k = 7" in await executor.explain(sql(7, "2024-01-01"))
    for k in (7, 8):
        assert f"k = {k}" in str((await executor.run("EXPLAIN " + sql(k, "2024-01-01"))).rows())
    with pytest.raises(asyncexec.ShardError) as raised:
        await executor.run(sql(7, "2024-13-01"))
    error = raised.value
    assert error.sqlstate == "22008" and "k = 7" in error.sql
    assert error.sql[error.position - 1 :].startswith("'2024-13-01'")
    for k in (1, 2):  # a lifted literal must not stand in for a missing argument
        with pytest.raises(asyncexec.PlanError, match="takes 1 parameter"):
            await executor.run(f"SELECT k FROM t WHERE k = $1 AND small = {k}")


async def test_a_shard_plans_for_each_value_unless_it_finds_one_row(fleet):
    executor = (await fleet(pool_size=1)).executor
    for n in range(20):
        await executor.run(f"SELECT b FROM t WHERE a = {n}")
        await executor.run(f"SELECT b FROM t WHERE k = {3 * n}")
        await executor.run(f"SELECT b FROM t ORDER BY a LIMIT {n + 1}")
    kept = "SELECT statement FROM pg_prepared_statements WHERE statement ~ '^SELECT (t.)?b.*[$]1'"
    [(statement,)] = (await executor.run(ForeignScan(executor.shards[0], kept))).rows()
    assert "k = " in statement


async def test_a_text_that_recurs_gets_a_plan_of_its_own(fleet):
    executor = (await fleet()).executor
    await executor.run("SELECT b FROM t WHERE a = 1")
    runs = range(USES_BEFORE_OWN_PLAN + 1)
    first, *_, last = [await executor.run("SELECT b FROM t WHERE a = 2") for _ in runs]
    assert "$1" in sent(first).pop() and "a = 2" in sent(last).pop()


async def test_a_string_between_bounds_of_two_types_is_read_as_each(fleet):
    fleet = await fleet(TYPED)
    for day in (3, 4, 5):
        noon = f"'2024-01-0{day} 12:00+00'"
        await assert_same_outcome(fleet, f"SELECT k FROM t WHERE {noon} BETWEEN d AND at")


async def test_a_shape_follows_a_migration(fleet):
    fleet = await fleet(TYPED)
    for column_type in ("text", "int USING k", "date USING d", "mood USING m"):
        await fleet.migrate(f"ALTER TABLE t ALTER s TYPE {column_type}")
        for literal in ("'x1'", "'1'", "'2'", "'2024-01-03'", "'ok'", "'sad'"):
            await assert_same_outcome(fleet, f"SELECT k FROM t WHERE s = {literal}")


async def test_files_are_skipped_by_each_statements_own_literals(connect, tmp_path):
    pq.write_table(pa.table({"k": range(1000)}), tmp_path / "f.parquet", row_group_size=100)
    executor = await connect(files={"f": tmp_path / "f.parquet"})
    for k in (5, 150, 720):
        listed = ", ".join(map(str, [k, k + 1] * 60))
        for condition in (f"k BETWEEN {k} AND {k + 1}", f"k IN ({listed})"):
            result = await executor.run(f"SELECT k FROM f WHERE {condition} ORDER BY k LIMIT {k}")
            assert result.rows() == [(k,), (k + 1,)]
            assert file_stats(result).row_groups == 1
