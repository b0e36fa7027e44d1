"""What it costs to follow a parent, and to keep tenants apart with `isolated="joins"`."""

from functools import partial
from itertools import count

import pyarrow as pa

import asyncexec
from bench.fixtures import far_away
from bench.harness import median, race

ROUND_TRIP = 0.02
USERS, ROWS, TENANTS = 20_000, 200_000, 100
# `placed` is the same table as `follower`, with the shard key.
BLOG = """
CREATE TABLE users (id int PRIMARY KEY, tenant int NOT NULL);
CREATE TABLE follower (user_id int NOT NULL REFERENCES users, n int);
CREATE TABLE placed (user_id int NOT NULL REFERENCES users, n int, tenant int NOT NULL);
"""
OPTIONS = {
    "writable": True,
    "placements": [{"keys": {"users": "tenant", "placed": "tenant"}, "method": "modulo"}],
}
TENANT = """
CREATE SCHEMA t{0}; SET search_path = t{0};
CREATE TABLE users (id int PRIMARY KEY, plan int);
CREATE TABLE bills (id int PRIMARY KEY, user_id int NOT NULL REFERENCES users, amount int);
INSERT INTO users SELECT g, g % 3 FROM generate_series(1, 100) g;
INSERT INTO bills SELECT g, g % 90 + 1, g * {0} FROM generate_series(1, 1000) g;
CREATE INDEX ON bills (user_id);
"""
# Each with what `isolated=True` must be asked for the same answer.
REPORTS = {
    "a join": ("SELECT plan, sum(amount) FROM users u JOIN bills ON user_id = u.id GROUP BY 1",)
    * 2,
    "NOT EXISTS": (
        "SELECT count(*) FROM users u WHERE NOT EXISTS (SELECT FROM bills WHERE user_id = u.id)",
    )
    * 2,
    "count(DISTINCT user_id)": (
        "SELECT count(DISTINCT user_id) FROM bills",
        "SELECT sum(n)::int8 FROM (SELECT count(DISTINCT user_id) AS n FROM bills) t",
    ),
}


async def fill(executor):
    await executor.run(f"INSERT INTO users SELECT g, g FROM generate_series(1, {USERS}) g")
    await executor.each("ANALYZE users")


async def one_row(fixtures, report):
    report.section("4 shards 20 ms away, warm; the peer is a table that has the shard key")
    ids = count(1)
    with far_away(await fixtures.databases("parents_far", 4, BLOG), ROUND_TRIP) as dsns:
        async with asyncexec.connect(dsns, **OPTIONS) as executor:
            await fill(executor)
            contenders = {
                "ours": lambda: executor.run("INSERT INTO follower VALUES ($1, 0)", next(ids)),
                "peer": lambda: executor.run("INSERT INTO placed VALUES ($1, 0, $1)", next(ids)),
            }
            seconds = await race(contenders, 20, median)
    report.times("an INSERT that follows its parent", *seconds.values(), 4.5)


async def many_rows(fixtures, report):
    report.section(f"{ROWS:,} rows over 4 shards; the peer is a table that has the shard key")
    users = [n % USERS + 1 for n in range(ROWS)]
    rows = pa.table({"user_id": users, "n": range(ROWS)})
    async with asyncexec.connect(await fixtures.databases("parents", 4, BLOG), **OPTIONS) as db:
        await fill(db)
        contenders = {
            "ours": partial(db.copy, "follower", rows),
            "peer": partial(db.copy, "placed", rows.append_column("tenant", rows["user_id"])),
        }
        report.times("copy", *(await race(contenders, 1)).values(), 1.5)
        await db.each("ANALYZE")
        join = "SELECT count(*), sum(n) FROM users u JOIN {} t ON t.user_id = u.id {}".format
        contenders = {
            "ours": partial(db.fetch, join("follower", "")),
            "peer": partial(db.fetch, join("placed", "AND t.tenant = u.tenant")),
        }
        report.times(
            "a join along the key", *(await race(contenders, 5, agree=list)).values(), 1.25
        )


async def tenants(fixtures, report):
    report.section(f'{TENANTS} tenant schemas with isolated="joins", warm; the peer has True')
    script = "".join(map(TENANT.format, range(TENANTS)))
    [dsn] = await fixtures.databases("joined_tenants", 1, script)
    async with asyncexec.connect(discover={"dsn": dsn, "schemas": "t*"}, isolated="joins") as ours:
        peer = ours.using(isolated=True)
        for case, (sql, by_hand) in REPORTS.items():
            contenders = {"ours": partial(ours.fetch, sql), "peer": partial(peer.fetch, by_hand)}
            seconds = await race(contenders, 9, agree=lambda rows: sorted(map(tuple, rows)))
            report.times(case, *seconds.values(), 2)


async def run(fixtures, report):
    await one_row(fixtures, report)
    await many_rows(fixtures, report)
    await tenants(fixtures, report)
