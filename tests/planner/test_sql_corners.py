"""Unusual forms of SQL give one server's answer, and the protocol's limits are named."""

from pathlib import Path

import pytest
import uvloop

import asyncexec
from asyncexec.nodes import ForeignScan
from tests.support.sql import disagreement, oracle_answer, without_rules

FOLDER = Path(__file__).parents[1] / "corpus" / "corners"
QUERIES = [sql for sql in (FOLDER / "queries.sql").read_text().splitlines() if sql[:2] != "--"]
OPTIONS = {"replicated": ["r", "lucky"], "placements": [{"keys": {"t": "k"}, "method": "modulo"}]}


@pytest.fixture(scope="module")
def databases(cluster):
    """One with every row, and three shards."""

    async def create(name, others):
        script = (FOLDER / "schema.sql").read_text()
        script += "".join(f"DELETE FROM {table} WHERE {others};" for table in "tez")
        # So that each copy stores its rows in an order of its own.
        script += f"UPDATE r SET id = id WHERE {others.replace('k', 'id')};"
        return await cluster.create_database(name, script + "ALTER TABLE z DROP k")

    shards = [(f"corners{n}", f"k % 3 <> {n}") for n in range(3)]
    return [uvloop.run(create(*database)) for database in [("corners", "false"), *shards]]


@pytest.mark.parametrize("rules", [(), ("split_aggregates", "plan_joins")], ids=["all", "fewer"])
@pytest.mark.one_in(2)
async def test_each_query(connect, session, databases, rules):
    oracle = await session(databases[0])
    executor = without_rules(await connect(databases[1:], **OPTIONS), *rules)
    faults = [await disagreement(executor, await oracle_answer(oracle, q), q) for q in QUERIES]
    assert not any(faults), "\n".join(filter(None, faults))


async def test_a_write_calls_a_function_in_from_once(connect, databases):
    executor = await connect(databases[1:], writable=True, **OPTIONS)
    rows = await executor.fetch("UPDATE t SET a = a FROM random() y RETURNING y")
    assert (len(rows), len(set(rows))) == (12, 1)


async def test_returning_reads_other_shards_for_the_old_row(fleet):
    fleet = await fleet()
    # Before PostgreSQL 18 there is no `old`, and the error must be the same.
    await fleet.agree("UPDATE t SET a = 0 RETURNING (SELECT count(*) FROM t u WHERE u.a < old.a)")


async def test_a_sample_is_not_sized_by_one_shards_rows(executor):
    with pytest.raises(asyncexec.UnsupportedError, match="a subquery in TABLESAMPLE"):
        await executor.run("SELECT FROM orders TABLESAMPLE system ((SELECT count(*) FROM edges))")


async def test_too_many_parameters(executor):
    too_many = "SELECT $1::int, $70000::int"
    for run in (executor.run, executor.each):
        with pytest.raises(asyncexec.PlanError, match="at most 65535 parameters"):
            await run(too_many, *range(70_000))
    with pytest.raises(asyncexec.PlanError, match="at most 65535 parameters"):
        ForeignScan("s0", too_many)


async def test_the_planners_own_parameters_count(executor, monkeypatch):
    monkeypatch.setattr("asyncexec.sql.parse.MAX_PARAMETERS", 2)  # 65,535 take seconds to plan
    await executor.run("SELECT id FROM customers WHERE id IN ($1, $2)", 1, 2)
    with pytest.raises(asyncexec.PlanError, match="at most 2 parameters, with those that"):
        await executor.run("SELECT now() FROM customers WHERE id IN ($1, $2)", 1, 2)
