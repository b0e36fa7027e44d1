"""What an application's own SQL costs: serial ids, unique keys and executemany."""

from itertools import count

import asyncpg

import asyncexec
from bench.fixtures import far_away
from bench.harness import median, race

ROUND_TRIP = 0.02
EVENTS = "CREATE TABLE events (id bigserial PRIMARY KEY, tenant int NOT NULL, note text, n int)"
BY_TENANT = {"writable": True, "placements": [{"keys": {"events": "tenant"}, "method": "modulo"}]}
INSERT = "INSERT INTO events (tenant, note, n) VALUES ($1, $2, $3)"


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


async def run(fixtures, report):
    await serial_ids(fixtures, report)
