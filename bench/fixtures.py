"""The shards, the slow links and the peers."""

import asyncio
import multiprocessing
from contextlib import AsyncExitStack, contextmanager
from importlib.resources import files
from urllib.parse import urlsplit

import duckdb
import uvloop

from asyncexec.testing import Link

ROWS_PER_SHARD = 1_000_000
SHARD = f"""
CREATE TABLE narrow AS SELECT g AS a, g % 1000 AS b FROM generate_series(1, {ROWS_PER_SHARD}) g;
CREATE TABLE mixed AS
SELECT g::bigint AS id, g % 5000 AS customer, (g % 100003 / 100.0)::numeric(12, 2) AS total,
       g / 8.0::float8 AS weight,
       timestamptz '2024-01-01 00:00+00' + g * interval '1 min' AS placed,
       date '2024-01-01' + g % 365 AS due, (ARRAY['open', 'paid', 'shipped'])[1 + g % 3] AS status,
       'note for order ' || g AS note, g % 4 = 0 AS gift, md5(g::text)::uuid AS reference
FROM generate_series(1, {ROWS_PER_SHARD // 4}) g;
"""


class Fixtures:
    """Each set of databases is made when a benchmark first asks for it."""

    def __init__(self, cluster):
        self.cluster = cluster
        self._made = set()

    async def databases(self, prefix, count, script, vacuum=True):
        names = [f"{prefix}{number}" for number in range(count)]
        if prefix not in self._made:
            self._made.add(prefix)
            for number, name in enumerate(names):
                await self.cluster.create_database(name, script.replace("{shard}", str(number)))
                if vacuum:
                    await self.cluster.execute("VACUUM (FREEZE, ANALYZE)", name)
            await self.cluster.execute("CHECKPOINT")
        return [self.cluster.dsn(name) for name in names]

    async def large_shards(self):
        return await self.databases("large", 4, SHARD)

    async def postgres_fdw(self, name, dsns, tables, fetch_size=100_000):
        """A database in which each of `tables` has a foreign partition on each shard."""
        script = ["CREATE EXTENSION postgres_fdw"]
        for number, dsn in enumerate(dsns):
            parts = urlsplit(dsn)
            script += [
                f"""CREATE SERVER s{number} FOREIGN DATA WRAPPER postgres_fdw OPTIONS (
                    host '{parts.hostname}', port '{parts.port}', dbname '{parts.path[1:]}',
                    async_capable 'true', fetch_size '{fetch_size}')""",
                f"""CREATE USER MAPPING FOR postgres SERVER s{number}
                    OPTIONS (user 'postgres', password '{parts.password}')""",
                f"CREATE SCHEMA s{number}",
                f"""IMPORT FOREIGN SCHEMA public LIMIT TO ({", ".join(tables)})
                    FROM SERVER s{number} INTO s{number}""",
            ]
        for table in tables:
            script.append(f"CREATE TABLE {table} (LIKE s0.{table})")
            script += (f"ALTER TABLE s{n}.{table} INHERIT {table}" for n in range(len(dsns)))
        return await self.cluster.create_database(name, ";".join(script))


def load_extension(connection, name):
    (extension,) = files(f"duckdb_extension_{name}").rglob(f"{name}.duckdb_extension")
    connection.load_extension(str(extension))


def duckdb_over(dsns, tables, replicated=()):
    """A DuckDB connection in which each of `tables` is a view of all the shards."""
    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    load_extension(connection, "postgres_scanner")
    for number, dsn in enumerate(dsns):
        connection.execute(f"ATTACH '{dsn}' AS s{number} (TYPE postgres, READ_ONLY)")
    for table in tables:
        union = " UNION ALL ".join(f"SELECT * FROM s{n}.{table}" for n in range(len(dsns)))
        connection.execute(f"CREATE VIEW {table} AS {union}")
    for table in replicated:
        connection.execute(f"CREATE VIEW {table} AS SELECT * FROM s0.{table}")
    return connection


@contextmanager
def far_away(dsns, round_trip):
    """The same databases behind links, which run in another process so as not to share our loop."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    relay = context.Process(target=_relay, args=(dsns, round_trip, theirs), daemon=True)
    relay.start()
    try:
        yield ours.recv()
    finally:
        relay.kill()
        relay.join()


def _relay(dsns, round_trip, pipe):
    async def serve():
        async with AsyncExitStack() as stack:
            links = [await stack.enter_async_context(Link(d, round_trip=round_trip)) for d in dsns]
            pipe.send([link.dsn for link in links])
            await asyncio.Event().wait()

    uvloop.run(serve())
