"""Every query of the corpus gives the oracle's answer, however the rows are arranged."""

import pytest
import uvloop

from tests.support import fuzz
from tests.support.corpus import SCHEMA, check_corpus, check_with_rules_off_in_rotation, keep_shard
from tests.support.soak import SOAKING, share
from tests.support.sql import (
    CORPUS,
    CORPUS_TOPICS,
    JOIN_METHODS,
    PLACED,
    RULES,
    disagreement,
    forcing,
    is_ordered,
    oracle_answer,
    without_rules,
)

IN_ANY_SCHEMA = [sql for sql in CORPUS if "public.customers" not in sql]
JOINING = [
    sql for sql in CORPUS if sql in CORPUS_TOPICS["joins"] or "JOIN" in sql or sql.count("FROM") > 1
]
WITHIN_TENANTS = [
    sql
    for sql in CORPUS
    if sql.startswith(
        ("SELECT id FROM", "SELECT o.id", "SELECT a.id", "SELECT p.id", "SELECT id, (S")
    )
    and not is_ordered(sql)
    and not sql.endswith(("WHERE", "99"))
]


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


@pytest.mark.parametrize("placed", [True, False], ids=["placed", "undeclared"])
@pytest.mark.parametrize("shards", [1, 3, 7, "schemas"])
@pytest.mark.one_in(4)
async def test_each_arrangement(connect, oracle, arrangements, shards, placed):
    options = PLACED if placed else {"replicated": ["countries"]}
    executor = await connect(arrangements[shards], isolated=False, **options)
    queries = IN_ANY_SCHEMA if shards == "schemas" else CORPUS
    one_in = 10 if shards != 3 else 1 if placed else 3
    await check_corpus(executor, oracle, share(queries, one_in, [shards, placed]))


@pytest.mark.parametrize(
    "options", [{"pool_size": 1}, {"pool_size": 1, "fetch_size": 500}], ids=str
)
async def test_on_one_connection_each(connect, oracle, options):
    await check_corpus(await connect(**PLACED, **options), oracle, share(CORPUS, 6, options))


@pytest.mark.parametrize("method", JOIN_METHODS)
@pytest.mark.one_in(2)
async def test_with_each_method_forced(connect, oracle, method):
    executor = without_rules(await connect(**PLACED), *forcing(method))
    await check_corpus(executor, oracle, CORPUS if SOAKING else share(JOINING, 2, method))


@pytest.mark.slow
async def test_with_no_evaluator(connect, oracle):
    executor = await connect(**PLACED, evaluator=False)
    await check_corpus(executor, oracle, share(CORPUS, 4, "no evaluator"), may_refuse=True)


async def test_with_little_memory(connect, oracle):
    executor = await connect(**PLACED, memory_limit=fuzz.SPILLING_BYTES)
    queries = share(CORPUS, 2, "little memory")
    await check_corpus(without_rules(executor, *forcing("hash_join")), oracle, queries)


async def test_isolated_tenants_with_the_same_ids(connect, cluster, session):
    """A query that neither groups, orders nor limits at its top gives each tenant's own rows."""
    dsns = [
        await cluster.create_database(
            f"twin{n}", f"{SCHEMA} UPDATE orders SET total = total + {n};"
        )
        for n in range(2)
    ]
    executor = await connect(dsns, isolated=True, replicated=["countries"])
    tenants = [await session(dsn) for dsn in dsns]
    faults = []
    for sql in WITHIN_TENANTS:
        (names, ours), (_, theirs) = [await oracle_answer(tenant, sql) for tenant in tenants]
        faults.append(await disagreement(executor, (names, ours + theirs), sql))
    assert len(faults) > 15
    assert not any(faults), "\n".join(filter(None, faults))


async def test_with_each_rule_off_in_rotation(connect, oracle):
    queries = share(CORPUS, 2, "rotation")
    await check_with_rules_off_in_rotation(await connect(**PLACED), oracle, queries)


async def test_with_every_rule_off(connect, oracle):
    executor = without_rules(await connect(**PLACED), *RULES)
    await check_corpus(executor, oracle, share(CORPUS, 2, "every"))


async def test_random_queries(cluster, server):
    assert await fuzz.run(cluster, range(len(fuzz.TURNS if SOAKING else fuzz.VARIANTS))) == []
