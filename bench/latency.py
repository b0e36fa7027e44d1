"""Small results from many distant shards."""

import asyncio

import asyncpg

import asyncexec
from asyncexec.nodes import Append, ForeignScan
from bench.fixtures import far_away
from bench.harness import median, race

SHARD = """
CREATE TABLE orders AS
SELECT g * 16 + {shard} AS id, g % 100 * 16 + {shard} AS customer,
       (ARRAY['open', 'paid', 'shipped'])[1 + g % 3] AS status,
       (g * 7717 % 100003 / 100.0)::numeric(12, 2) AS total
FROM generate_series(1, 1000) g;
ALTER TABLE orders ADD PRIMARY KEY (id);
"""


async def gather(connections, sql, *args):
    """What someone would write by hand, over connections that are already open."""
    results = await asyncio.gather(*(connection.fetch(sql, *args) for connection in connections))
    return [row for rows in results for row in rows]


async def run(fixtures, report):
    report.section("16 shards 20 ms away, warm")
    sql = "SELECT id, status, total FROM orders WHERE id < $1"
    with far_away(await fixtures.databases("small", 16, SHARD), 0.02) as dsns:
        connections = [await asyncpg.connect(dsn) for dsn in dsns]
        async with asyncexec.connect(dsns) as executor:

            async def ours():
                plan = Append([ForeignScan(shard, sql, [176]) for shard in executor.shards])
                return (await executor.run(plan)).rows()

            contenders = {"ours": ours, "gather": lambda: gather(connections, sql, 176)}
            seconds = await race(contenders, 100, median, lambda rows: sorted(map(tuple, rows)))
        report.times("10 rows from each: asyncio.gather", *seconds.values(), 1.25)
        for connection in connections:
            await connection.close()
