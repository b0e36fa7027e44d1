"""Every query of the corpus gives the oracle's answer, however the rows are arranged."""

import pytest
import uvloop

from asyncexec.planner.reduce import RULES
from tests import fuzz
from tests.conftest import SCHEMA, keep_shard
from tests.sql_support import CORPUS, PLACED, disagreement, oracle_answer, without_rules

_answers = {}


@pytest.fixture(scope="module")
def arrangements(cluster, dsns):
    async def create():
        seven = [
            await cluster.create_database(f"seventh{i}", SCHEMA + keep_shard(i, 7))
            for i in range(7)
        ]
        script = "".join(
            f"CREATE SCHEMA t{i}; SET search_path = t{i}; {SCHEMA} {keep_shard(i, 3)}"
            + ("DROP TABLE countries;" if i else "ALTER TABLE countries SET SCHEMA public;")
            for i in range(3)
        )
        dsn = await cluster.create_database("schemas", script)
        schemas = {f"t{i}": {"dsn": dsn, "schema": f"t{i}"} for i in range(3)}
        return {1: [cluster.dsn("oracle")], 3: dsns, 7: seven, "schemas": schemas}

    return uvloop.run(create())


async def check_corpus(executor, oracle, skip=None):
    faults = []
    for sql in CORPUS:
        if sql not in _answers:
            _answers[sql] = await oracle_answer(oracle.connection, sql)
        if skip is None or skip not in sql:
            faults.append(await disagreement(executor, _answers[sql], sql))
    assert not any(faults), "\n".join(filter(None, faults))


@pytest.mark.parametrize("placed", [True, False], ids=["placed", "undeclared"])
@pytest.mark.parametrize("shards", [1, 3, 7, "schemas"])
async def test_each_arrangement(connect, oracle, arrangements, shards, placed):
    options = PLACED if placed else {"replicated": ["countries"]}
    executor = await connect(arrangements[shards], isolated=False, **options)
    await check_corpus(executor, oracle, "public.customers" if shards == "schemas" else None)


@pytest.mark.parametrize(
    "options", [{"pool_size": 1}, {"pool_size": 1, "fetch_size": 500}], ids=str
)
async def test_on_one_connection_each(connect, oracle, options):
    await check_corpus(await connect(**PLACED, **options), oracle)


async def test_with_every_rule_off(connect, oracle):
    await check_corpus(without_rules(await connect(**PLACED), *RULES), oracle)


async def test_random_queries(cluster, server):
    assert await fuzz.run(cluster, range(400)) == []
