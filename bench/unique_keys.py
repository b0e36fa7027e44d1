"""What it costs to keep a key unique that lacks the shard key."""

from itertools import count
from time import perf_counter

import asyncpg
import pyarrow as pa
import pyarrow.compute as pc

import asyncexec
from bench.fixtures import far_away
from bench.harness import median, race

ROUND_TRIP = 0.02
ROWS = 1_000_000
COLUMNS = "id bigserial PRIMARY KEY, tenant int NOT NULL, email text"
TABLES = f"""CREATE TABLE plain ({COLUMNS}); CREATE TABLE keyed ({COLUMNS} UNIQUE);
    CREATE TABLE promised ({COLUMNS} UNIQUE)"""
KEYS = dict.fromkeys(("plain", "keyed", "promised"), "tenant")
OPTIONS = {
    "writable": True,
    "placements": [{"keys": KEYS, "method": "modulo", "unique": ["promised.email"]}],
}


async def one_row(fixtures, report):
    report.section("4 shards 20 ms away, warm; the peer is the same INSERT with no unique email")
    numbers = count()
    with far_away(await fixtures.databases("unique_row", 4, TABLES), ROUND_TRIP) as dsns:
        async with asyncexec.connect(dsns, **OPTIONS) as executor:
            await executor.setup()

            def inserting(table):
                sql = f"INSERT INTO {table} (tenant, email) VALUES ($1, $2) RETURNING id"
                return lambda: executor.fetchval(sql, n := next(numbers), f"user{n}@example.com")

            seconds = await race(
                {"ours": inserting("keyed"), "peer": inserting("plain")}, 30, median
            )
    report.times("an INSERT with a unique email", seconds["ours"], seconds["peer"], 4.25)


async def many_rows(fixtures, report):
    report.section(f"copy of {ROWS:,} rows with a unique email over 4 shards")
    dsns = await fixtures.databases("unique_copy", 4, TABLES)
    numbers = pa.array(range(ROWS))
    emails = pc.binary_join_element_wise("user", numbers.cast(pa.string()), "@example.com", "")
    rows, seconds = pa.table({"tenant": numbers, "email": emails}), dict.fromkeys(KEYS, 1e9)
    async with asyncexec.connect(dsns, **OPTIONS) as executor:
        await executor.setup()
        for table in [*KEYS] * 2:
            started = perf_counter()
            await executor.copy(table, rows)
            seconds[table] = min(seconds[table], perf_counter() - started)
            for dsn in dsns:
                connection = await asyncpg.connect(dsn)
                await connection.execute(f"TRUNCATE {table}")
                await connection.close()
    report.times("beside a table with no such key", seconds["keyed"], seconds["plain"], 3)
    report.times("beside the same index, unchecked", seconds["keyed"], seconds["promised"], 1.5)


async def run(fixtures, report):
    await one_row(fixtures, report)
    await many_rows(fixtures, report)
