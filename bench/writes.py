"""Loading rows, and the round trips of a commit."""

import asyncio
from itertools import count
from time import perf_counter

import asyncpg

import asyncexec
from bench.fixtures import SHARD, far_away
from bench.harness import median, race
from bench.latency import SHARD as SMALL_SHARD

EMPTY = SHARD.split(";")[1] + "; TRUNCATE mixed"
ROUND_TRIP = 0.02


async def copy_by_hand(connections, records):
    parts = [[] for _ in connections]
    for record in records:
        parts[record[0] % len(parts)].append(record)
    loads = zip(connections, parts, strict=True)
    await asyncio.gather(*(c.copy_records_to_table("mixed", records=own) for c, own in loads))


async def loading(fixtures, report):
    report.section("Loading 1M x 10 mixed into 4 shards")
    async with asyncexec.connect(await fixtures.large_shards()) as executor:
        result = await executor.run("SELECT * FROM mixed")
    table, records = result.to_arrow(), list(map(tuple, result.rows()))
    dsns = await fixtures.databases("loaded", 4, EMPTY)
    connections = [await asyncpg.connect(dsn) for dsn in dsns]
    placements = [{"keys": {"mixed": "id"}, "method": "modulo"}]
    async with asyncexec.connect(dsns, writable=True, placements=placements) as executor:

        def from_arrow():
            rows = zip(*(column.to_pylist() for column in table.columns), strict=True)
            return copy_by_hand(connections, rows)

        contenders = {
            "ours": lambda: executor.copy("mixed", table),
            "asyncpg, from the same Arrow table": from_arrow,
            "asyncpg, from tuples made beforehand": lambda: copy_by_hand(connections, records),
        }
        seconds = {name: [] for name in contenders}
        for turn in range(4):
            for name, load in contenders.items():
                if turn == 0 or load is not from_arrow:
                    await executor.each("TRUNCATE mixed")
                    started = perf_counter()
                    await load()
                    seconds[name].append(perf_counter() - started)
                    assert await executor.fetchval("SELECT count(*) FROM mixed") == len(records)
    ours = min(seconds.pop("ours"))
    for peer, theirs in seconds.items():
        report.times(peer, ours, min(theirs), 0.5)
    for connection in connections:
        await connection.close()


async def committing(fixtures, report):
    report.section("16 shards 20 ms away, warm; the peer is one round trip")
    placements, keys = [{"keys": {"orders": "id"}, "method": "modulo"}], count(10**6, 16)
    with far_away(await fixtures.databases("written", 16, SMALL_SHARD), ROUND_TRIP) as dsns:
        connection = await asyncpg.connect(dsns[0])
        async with asyncexec.connect(dsns, writable=True, placements=placements) as executor:
            contenders = {
                "trip": lambda: connection.fetchval("SELECT 1"),
                "update": lambda: executor.run("UPDATE orders SET total = total + 1 WHERE id < 32"),
                "pause": lambda: asyncio.sleep(2 * ROUND_TRIP),  # while the decision is deleted
                "insert": lambda: executor.run("INSERT INTO orders (id) VALUES ($1)", next(keys)),
            }
            seconds = await race(contenders, 30, median)
        await connection.close()
    report.times("an UPDATE on all of them", seconds["update"], seconds["trip"], 5)
    report.times("a routed INSERT", seconds["insert"], seconds["trip"], 1.25)


async def run(fixtures, report):
    await loading(fixtures, report)
    await committing(fixtures, report)
