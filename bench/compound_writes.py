"""What it costs to set a shard key, to MERGE, and to write in WITH."""

import math
from functools import partial

import asyncpg

import asyncexec
from bench.fixtures import far_away
from bench.harness import median, race

ROUND_TRIP = 0.02
TABLES = """CREATE TABLE jobs (tenant int NOT NULL, id int, n int);
            CREATE TABLE done (tenant int NOT NULL, id int, n int)"""
FILL = "INSERT INTO jobs SELECT g, g, 0 FROM generate_series(1, 100) g"
PLACEMENTS = [{"keys": {"jobs": "tenant", "done": "tenant"}, "method": "modulo"}]
# Each with the most that it may take, in times the peer's one round trip.
CASES = {
    "an ORM's save, by the shard key": (
        "UPDATE jobs SET tenant = $1, n = 1 WHERE tenant = $1",
        1.25,
    ),
    "a plain UPDATE, by another column": ("UPDATE jobs SET n = 1 WHERE id = $1", math.inf),
    "an ORM's save, by another column": ("UPDATE jobs SET tenant = $1, n = 1 WHERE id = $1", 2.75),
    "a move to another shard": ("UPDATE jobs SET tenant = tenant + 1 WHERE id = $1 + 1", math.inf),
    "two writes in WITH, on one shard": (
        """WITH u AS (UPDATE jobs SET n = 2 WHERE tenant = $1 RETURNING *)
           INSERT INTO done SELECT * FROM u""",
        1.25,
    ),
    "MERGE on one shard": (
        """MERGE INTO jobs USING (SELECT $1::int) AS s(k) ON tenant = k
           WHEN MATCHED THEN UPDATE SET n = 3 WHEN NOT MATCHED THEN INSERT VALUES (k, k, 0)""",
        1.25,
    ),
}


async def run(fixtures, report):
    report.section("4 shards 20 ms away, warm; the peer is asyncpg on one server")
    with far_away(await fixtures.databases("compound", 5, TABLES), ROUND_TRIP) as (one, *dsns):
        connection = await asyncpg.connect(one)
        async with asyncexec.connect(dsns, writable=True, placements=PLACEMENTS) as executor:
            await connection.execute(FILL)
            await executor.run(FILL)
            for case, (sql, at_most) in CASES.items():
                contenders = {
                    "ours": partial(executor.run, sql, 1),
                    "peer": partial(connection.execute, sql, 1),
                }
                seconds = await race(contenders, 9, median)
                report.times(case, seconds["ours"], seconds["peer"], at_most)
        await connection.close()
