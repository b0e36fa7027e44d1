"""Runs one application on one PostgreSQL, and split across three, and compares the two.

    python examples/saas/run.py           # the three are reached through the library
    python examples/saas/run.py --serve   # they are reached by asyncpg, through the server

schema.sql and workload.py are the application. asyncexec.toml is all that splitting it takes.
The exit status is 1 if a statement's outcome or a stored row differs, ids and clock times aside.
It needs PostgreSQL 15 or later, for MERGE.
"""

import argparse
import asyncio
import os
import sys
import tomllib
from contextlib import asynccontextmanager
from itertools import zip_longest
from pathlib import Path

from clients import ERRORS, AsyncpgClient, ExecutorClient
from stored import stored_rows
from workload import STEPS

import asyncexec
from asyncexec.testing import Cluster

SCHEMA = Path(__file__).with_name("schema.sql")
CONFIG = Path(__file__).with_name("asyncexec.toml")


async def create_databases(cluster):
    """Gives the DSN of the one database, and those of the three shards."""
    await cluster.execute("CREATE ROLE member; CREATE ROLE analyst")
    names = ["whole", "SHARD_A", "SHARD_B", "SHARD_C"]
    whole, *shards = await asyncio.gather(
        *(cluster.create_database(name.lower(), SCHEMA.read_text()) for name in names)
    )
    os.environ.update(zip(names[1:], shards, strict=True))
    return whole, shards


@asynccontextmanager
async def connect_to_shards(*, serve):
    async with asyncexec.connect(CONFIG) as executor:
        await executor.setup()
        if serve:
            async with (
                asyncexec.server.serve(executor, port=0) as server,
                AsyncpgClient.connect(server.dsn, []) as client,
            ):
                yield client
        else:
            yield ExecutorClient(executor, [])


async def outcomes(step, db):
    db.outcomes.clear()
    try:
        await step(db)
    except (*ERRORS, AssertionError) as error:
        sys.exit(f"{step.__name__} failed: {error}\nIts last statement was: {db.outcomes[-1][0]}")
    return db.outcomes


def report(what, pairs):
    """Prints how one server and three compare, and returns whether they agree."""
    differences = [(one, three) for one, three in pairs if one != three]
    print(f"{what:<40}{'DIFFERENT' if differences else 'same'}")
    for one, three in differences:
        print(f"  one server: {one}\n  three:      {three}")
    return not differences


async def compare(cluster, *, serve):
    whole, shards = await create_databases(cluster)
    agreed = []
    async with AsyncpgClient.connect(whole, []) as one, connect_to_shards(serve=serve) as three:
        for step in STEPS:
            expected, got = await outcomes(step, one), await outcomes(step, three)
            what = f"{step.__name__.replace('_', ' '):<20}{len(expected):>5} statements"
            agreed.append(report(what, zip_longest(expected, got)))

    replicated = tomllib.loads(CONFIG.read_text())["replicated"]
    expected, got = await stored_rows([whole]), await stored_rows(shards, replicated)
    what = f"{f'{len(expected)} tables':<20}{sum(c.total() for c in expected.values()):>5} rows"
    surplus = [
        ((name, expected[name] - got[name]), (name, got[name] - expected[name]))
        for name in expected.keys() | got.keys()
    ]
    return report(what, surplus) and all(agreed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--serve", action="store_true", help="go through the server")
    serve = parser.parse_args().serve
    with Cluster(settings={"max_prepared_transactions": 20}) as cluster:
        sys.exit(0 if asyncio.run(compare(cluster, serve=serve)) else 1)
