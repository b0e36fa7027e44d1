"""`python -m tests.fuzz [COUNT [FIRST_SEED]]`: random queries against the oracle."""

import sys

import asyncpg
import uvloop

import asyncexec
from asyncexec.planner.reduce import RULES
from asyncexec.testing import Cluster
from tests.conftest import SCHEMA, keep_shard
from tests.random_queries import random_query
from tests.sql_support import PLACED, disagreement, oracle_answer, without_rules

# Few orders, so that time goes on many queries and not on many rows.
SMALL = SCHEMA + "DELETE FROM orders WHERE id > 400;"


async def faults(dsns, oracle, seeds):
    """Each query runs with all rules on, and again with one of them off, each in its turn."""
    async with (
        asyncexec.connect(dsns, **PLACED) as executor,
        asyncexec.connect(dsns, **PLACED) as lame,
    ):
        for seed in seeds:
            sql, rule = random_query(seed), RULES[seed % len(RULES)]
            expected = await oracle_answer(oracle, sql)
            if fault := await disagreement(executor, expected, sql):
                yield f"seed {seed}: {fault}"
            elif fault := await disagreement(without_rules(lame, rule), expected, sql):
                yield f"seed {seed} without {rule}: {fault}"


async def run(cluster, seeds):
    dsns = [await cluster.create_database(f"few{i}", SMALL + keep_shard(i, 3)) for i in range(3)]
    oracle = await asyncpg.connect(await cluster.create_database("few", SMALL))
    found = []
    async for fault in faults(dsns, oracle, seeds):
        print(fault, flush=True)
        found.append(fault)
    await oracle.close()
    return found


if __name__ == "__main__":
    count, first = (int(n) for n in [*sys.argv[1:], *["20000", "0"][len(sys.argv) - 1 :]])
    with Cluster(settings={"jit": "off"}) as cluster:
        failed = len(uvloop.run(run(cluster, range(first, first + count))))
    print(f"{count - failed} passed, {failed} failed")
    sys.exit(bool(failed))
