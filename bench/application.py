"""What an application's own SQL costs: serial ids, unique keys and executemany."""

from functools import partial
from itertools import count

import asyncpg

import asyncexec
from bench import compound_writes, unique_keys
from bench.fixtures import far_away
from bench.harness import median, race

ROUND_TRIP = 0.02
EVENTS = "CREATE TABLE events (id bigserial PRIMARY KEY, tenant int NOT NULL, note text, n int)"
COUNTERS = "CREATE TABLE counters (tenant int PRIMARY KEY, n int)"
KEYS = {"events": "tenant", "counters": "tenant"}
BY_TENANT = {"writable": True, "placements": [{"keys": KEYS, "method": "modulo"}]}
INSERT = "INSERT INTO events (tenant, note, n) VALUES ($1, $2, $3)"
UPSERT = "INSERT INTO counters VALUES ($1, $2) ON CONFLICT (tenant) DO UPDATE SET n = excluded.n"
UPDATE = "UPDATE counters SET n = n + $2 WHERE tenant = $1"
ROWS = 10_000


async def serial_ids(fixtures, report):
    report.section("4 shards 20 ms away, warm; the peer is asyncpg on one server")
    tenants = count()
    with far_away(await fixtures.databases("serial", 5, EVENTS), ROUND_TRIP) as (one, *dsns):
        connection = await asyncpg.connect(one)
        async with asyncexec.connect(dsns, **BY_TENANT) as executor:
            await executor.setup()
            sql = f"{INSERT} RETURNING id"
            contenders = {
                "ours": lambda: executor.fetchval(sql, next(tenants), "a", 1),
                "peer": lambda: connection.fetchval(sql, 1, "a", 1),
            }
            seconds = await race(contenders, 30, median)
        await connection.close()
    report.times("an INSERT with a serial id", seconds["ours"], seconds["peer"], 1.25)


async def many_rows(fixtures, report):
    report.section(f"executemany of {ROWS:,} rows over 4 shards; the peer is asyncpg on one server")
    one, *dsns = await fixtures.databases("many", 5, f"{EVENTS}; {COUNTERS}")
    rows = [(n % 1000, f"note {n}", n) for n in range(ROWS)]
    keyed = [(n, n) for n in range(ROWS)]
    connection = await asyncpg.connect(one)
    async with asyncexec.connect(dsns, **BY_TENANT) as executor:
        await executor.setup()
        for case, sql, args, at_most in (
            ("INSERT", INSERT, rows, 1),
            ("INSERT … ON CONFLICT DO UPDATE", UPSERT, keyed, 1),
            ("UPDATE by the key", UPDATE, keyed, 1),
        ):
            contenders = {
                "ours": partial(executor.executemany, sql, args),
                "peer": partial(connection.executemany, sql, args),
            }
            seconds = await race(contenders, 7)
            report.times(case, seconds["ours"], seconds["peer"], at_most)
    await connection.close()


async def run(fixtures, report):
    await serial_ids(fixtures, report)
    await compound_writes.run(fixtures, report)
    await many_rows(fixtures, report)
    await unique_keys.run(fixtures, report)
