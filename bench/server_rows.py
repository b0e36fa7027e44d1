"""Many rows through the server, beside one PostgreSQL that holds them all."""

import asyncio
import hashlib
import tempfile
from functools import partial

import asyncpg

from bench.harness import median, race
from bench.serving import served

ROWS, SHARDS, ROUNDS = 1_000_000, 4, 3
TABLES = f"""
CREATE TABLE sales AS
SELECT g::bigint AS id, g % 5000 AS customer, 'note for order ' || g AS note,
       (g % 100003 / 100.0)::numeric(12, 2) AS total,
       timestamptz '2024-01-01 00:00+00' + g * interval '61.5 s' AS placed, g / 7::float8 AS weight
FROM generate_series(1, {ROWS}) g WHERE {{keeps}};
CREATE TABLE loaded (LIKE sales)"""
SETTINGS = '[[placements]]\nkeys = { sales = "id", loaded = "id" }\nmethod = "modulo"'
EVERYTHING = "SELECT * FROM sales"


async def psql(dsn, output, *commands):
    flags = (part for command in commands for part in ("-c", command))
    process = await asyncio.create_subprocess_exec(
        "psql", "-XqAt", "-v", "ON_ERROR_STOP=1", "-o", output, *flags, dsn
    )
    if await process.wait():
        raise AssertionError(f"psql failed at {commands}")
    return output


async def fetch(dsn):
    connection = await asyncpg.connect(dsn)
    try:
        await connection.fetch(EVERYTHING)
    finally:
        await connection.close()


def digest(path):
    with open(path, "rb") as lines:
        return hashlib.sha1(b"".join(sorted(lines))).hexdigest()


async def run(fixtures, report):
    dsns = await fixtures.databases(
        "sales", SHARDS, TABLES.format(keeps=f"g % {SHARDS} = {{shard}}")
    )
    [whole] = await fixtures.databases("all_sales", 1, TABLES.format(keeps="true"))
    report.section("A million rows of six types through the server, beside one PostgreSQL")
    with tempfile.NamedTemporaryFile() as file:
        async with served(dsns, SETTINGS, "--write") as (dsn, _):

            async def compare(case, work, *bound):
                times = await race(
                    {"ours": partial(work, dsn), "one": partial(work, whole)},
                    ROUNDS if bound else 1,
                    median,
                    digest if bound else None,
                )
                report.times(case, times["ours"], times["one"], *bound)

            def running(*commands, output=file.name):
                return lambda target: psql(target, output, *commands)

            await compare("psql, SELECT", running(EVERYTHING), 1.5)
            await compare(
                "psql, in another zone", running("SET TimeZone = 'Europe/Oslo'", EVERYTHING)
            )
            await compare("asyncpg, in binary", fetch)
            await compare("psql, \\copy to", running(f"\\copy sales to {file.name} csv"))
            load = f"\\copy loaded from {file.name} csv"
            await compare("psql, \\copy from", running(load, output="/dev/null"))
