"""The server's lookups beside PgBouncer's and a direct connection's, and its idle clients."""

import asyncio
import re
import resource
import tempfile

import asyncpg
import psutil

from asyncexec.testing import PgBouncer
from bench.harness import median
from bench.serving import served

ACCOUNTS, SHARDS, IDLE_CLIENTS = 400_000, 4, 1000
SECONDS, ROUNDS = 2, 3
TABLE = """
CREATE TABLE accounts (id int PRIMARY KEY, balance int, name text);
INSERT INTO accounts SELECT g, g % 1000, 'account ' || g FROM generate_series(1, {last}) g
WHERE {keeps}"""
PLACED = '[[placements]]\nkeys = { accounts = "id" }\nmethod = "modulo"'
LOOKUP = f"\\set id random(1, {ACCOUNTS})\nSELECT balance, name FROM accounts WHERE id = :id;"


async def rate(dsn, script, mode, clients, seconds=SECONDS):
    process = await asyncio.create_subprocess_exec(
        *("pgbench", "-n", "-f", script, "-M", mode, "-c", str(clients), "-T", str(seconds), dsn),
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    output = (await process.communicate())[0].decode()
    if process.returncode:
        raise AssertionError(output)
    return float(re.search(r"tps = ([\d.]+)", output)[1])


async def lookups(report, ours, pooled, direct):
    with tempfile.NamedTemporaryFile("w") as script:
        print(LOOKUP, file=script, flush=True)
        await rate(ours, script.name, "prepared", 16, seconds=1)
        report.section("Routed lookups a second, with pgbench; the ratio is of the time for each")
        for mode in ("simple", "prepared"):
            for clients in (1, 16):
                rounds = [
                    [await rate(dsn, script.name, mode, clients) for dsn in (ours, pooled, direct)]
                    for _ in range(ROUNDS)
                ]
                own, *peers = map(median, zip(*rounds, strict=True))
                for name, peer, bound in zip(
                    ("PgBouncer", "direct"), peers, ([2], []), strict=True
                ):
                    case = f"{mode}, {clients} clients, beside {name}"
                    report.row(case, f"{own:,.0f}", f"{peer:,.0f}", peer / own, *bound)


async def idle_clients(report, cluster, dsns):
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    watcher = await asyncpg.connect(cluster.dsn())
    async with served(dsns, f"idle_timeout = 1\n{PLACED}") as (dsn, process):

        async def client(number):
            connection = await asyncpg.connect(dsn)
            await connection.fetchrow("SELECT name FROM accounts WHERE id = $1", number)
            return connection

        clients = [await client(number) for number in range(20)]
        before = psutil.Process(process.pid).memory_info().rss
        clients += [await client(number) for number in range(IDLE_CLIENTS)]
        await asyncio.sleep(3)
        each = (psutil.Process(process.pid).memory_info().rss - before) / IDLE_CLIENTS / 1000
        held = await watcher.fetchval(
            "SELECT count(*) FROM pg_stat_activity WHERE datname ~ '^accounts'"
        )
        await asyncio.gather(watcher.close(), *(one.close() for one in clients))
    report.section(f"{IDLE_CLIENTS:,} idle clients, each after one lookup")
    report.row("memory for each", f"{each:.1f} KB", "100 KB", each / 100, 1)
    report.row("connections to the shards", str(held), "", held, 0)


async def run(fixtures, report):
    script = TABLE.format(last=ACCOUNTS, keeps=f"g % {SHARDS} = {{shard}}")
    dsns = await fixtures.databases("accounts", SHARDS, script)
    [whole] = await fixtures.databases("all_accounts", 1, TABLE.format(last=ACCOUNTS, keeps="true"))
    # Before 1.21, PgBouncer keeps prepared statements only in this mode, which is also its fastest.
    with PgBouncer(fixtures.cluster, settings={"pool_mode": "session"}) as pooler:
        async with served(dsns, PLACED) as (dsn, _):
            await lookups(report, dsn, pooler.dsn("all_accounts0"), whole)
    await idle_clients(report, fixtures.cluster, dsns)
