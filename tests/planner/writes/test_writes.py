"""INSERT, UPDATE and DELETE over the shards."""

import asyncio
import datetime
import uuid
from decimal import Decimal

import pyarrow as pa
import pytest

import asyncexec
from asyncexec.nodes import Limit
from tests.support.random_writes import random_write
from tests.support.servers import first_column
from tests.support.shop import ACCOUNTS, OPTIONS
from tests.support.soak import share


@pytest.mark.parametrize("first", [0, 1000])
@pytest.mark.one_in(2)
async def test_random_writes_leave_what_one_server_would(shop, first):
    await shop.agree(ACCOUNTS)
    for seed in share(range(first, first + 130), 2, first):
        sql, args = random_write(seed)
        await shop.agree(sql, *args)
        await shop.assert_same_tables(f"seed {seed}: {sql} {args}")


async def test_an_insert_never_sees_its_own_rows(shop, connect):
    await shop.agree(
        "INSERT INTO entries (account, n) SELECT g, g FROM generate_series(1, 30000) g"
    )
    executor = await connect(shop.dsns, **OPTIONS, pool_size=1, fetch_size=100, memory_limit="1MB")
    for shift in ("0", "1"):  # the first stays on its shards
        sql = f"INSERT INTO entries (account, n) SELECT account{' + 1' * int(shift)}, -n - {shift}00000 FROM entries"
        assert ("Distribute" in await executor.explain(sql)) == bool(int(shift))
        await shop.agree(sql, through=executor)
    assert await executor.fetchval("SELECT count(*) FROM entries") == 120_000


async def test_routing_by_a_name(shop):
    await shop.agree(ACCOUNTS)
    executor = shop.executor
    await executor.run("INSERT INTO notes (body, _shard) VALUES ('a', $1)", "s1")
    await executor.run("INSERT INTO notes (_shard, body) VALUES ('s0', 'b'), ('s' || 2, 'c')")
    await executor.run(
        "INSERT INTO notes (n, _shard, body) SELECT 1, _shard, 'd' FROM notes WHERE body = 'c'"
    )
    await executor.run("INSERT INTO s0.notes VALUES ('e')")
    await executor.only("s1").run("INSERT INTO notes DEFAULT VALUES")
    await executor.run("INSERT INTO notes (_shard) VALUES ('s0')")
    changed = await executor.run(
        "UPDATE notes SET n = 5 WHERE _shard = 's1' AND body = 'a' RETURNING _shard, notes"
    )
    assert (await executor.run("DELETE FROM s1.accounts WHERE id = 3")).rowcount == 0
    assert changed.rows() == [("s1", "(a,5)")]
    assert await shop.on_each("SELECT body FROM notes ORDER BY 1") == [
        [("b",), ("e",), (None,)],
        [("a",), (None,)],
        [("c",), ("d",)],
    ]


REFUSED = [
    ("INSERT INTO accounts (id) VALUES (NULL)", "NULL for its shard key"),
    ("INSERT INTO accounts (id) VALUES (30), (NULL)", "NULL for its shard key"),
    (
        "INSERT INTO accounts (id) SELECT nullif(g, 99) FROM generate_series(20, 99) g",
        "NULL for",
    ),
    ("INSERT INTO accounts (name) VALUES ('x')", "no value for its shard key"),
    ("INSERT INTO accounts VALUES (30), (DEFAULT)", "no value for its shard key"),
    ("INSERT INTO notes VALUES ('x')", "cannot be routed"),
    ("INSERT INTO notes (body, _shard) VALUES ('x', 's9')", "no shard takes"),
    ("INSERT INTO notes (body, _shard) VALUES ('x', 's0'), ('y', NULL)", "NULL for _shard"),
    ("INSERT INTO accounts (id, _shard) VALUES (30, 's1')", 'belongs on the shard "s0"'),
    ("INSERT INTO s1.accounts VALUES (30)", 'belongs on the shard "s0"'),
    ("INSERT INTO s1.accounts SELECT 30", 'belongs on the shard "s0"'),
    ("UPDATE accounts SET (name, id) = (SELECT 'x', id + 100)", "cannot move"),
    ("UPDATE notes SET _shard = 's0'", "cannot be updated"),
    (
        "INSERT INTO accounts VALUES (1) ON CONFLICT (id) DO UPDATE SET id = 20",
        "cannot move",
    ),
    ("INSERT INTO archive VALUES (1)", "made of files"),
    ("DELETE FROM labels", "has rows in files"),
    ("DELETE FROM s0.rates", "must reach every database"),
    ("UPDATE stamps SET id = DEFAULT", "no primary key"),
    ("DELETE FROM accounts WHERE CURRENT OF c", "cursors"),
    ("TRUNCATE accounts", "each"),
    ("DELETE FROM accounts WHERE ctid IN (SELECT ctid FROM accounts LIMIT 1)", "same ctid"),
    ("DELETE FROM accounts WHERE ctid = '(0,1)'", "same ctid"),
    ("COPY accounts (id) FROM STDIN", "executor.copy"),
    ("BEGIN", "executor.transaction"),
]


async def test_refusals(shop, connect):
    await shop.agree(ACCOUNTS)
    files = {"archive": pa.table({"a": [1]}), "labels": pa.table({"word": ["x"], "uses": [1]})}
    executor = await connect(shop.dsns, files=files, **OPTIONS)
    for sql, reason in REFUSED:
        with pytest.raises(asyncexec.Error, match=reason):
            await executor.run(sql)
        await shop.assert_same_tables(sql)
        assert await shop.on_each("TABLE notes") == [[]] * 3, sql


async def test_all_of_it_needs_writable(executor):
    for sql in ("DELETE FROM orders", "SELECT * FROM orders FOR UPDATE"):
        with pytest.raises(asyncexec.PlanError, match="writable=True"):
            await executor.run(sql)
    with pytest.raises(asyncexec.PlanError, match="writable=True"):
        await executor.copy("orders", pa.table({"id": [1]}))
    with pytest.raises(asyncexec.PlanError, match="writable=True"):
        async with executor.transaction() as tx:
            await tx.run("DELETE FROM orders")
    with pytest.raises(asyncexec.PlanError, match="writable=True"):
        await executor.recover()


async def test_range_and_list_placements(shop, connect):
    placements = [
        {"keys": {"accounts": "id"}, "method": "range", "bounds": {"s0": [0, 10], "s2": [10, 20]}},
        {"keys": {"labels": "word"}, "method": "list", "values": {"s1": ["a"], "s2": ["b"]}},
        {"keys": {"notes": "n"}, "method": lambda n: "s0" if n < 0 else "s1"},
    ]
    executor = await connect(shop.dsns, writable=True, placements=placements)
    await executor.run("INSERT INTO accounts VALUES (0), (9.5), (19)")
    await executor.run("INSERT INTO labels VALUES ('a'), ('b')")
    await executor.run("INSERT INTO notes (n) VALUES (-1), (1)")
    for sql in (
        "accounts VALUES (20)",
        "accounts VALUES (1), (-1)",
        "accounts SELECT 20",
        "labels VALUES ('c')",
    ):
        with pytest.raises(asyncexec.DataError, match="no shard takes"):
            await executor.run(f"INSERT INTO {sql}")
    keys = "SELECT id::text FROM accounts UNION SELECT word FROM labels UNION SELECT n::text FROM notes"
    assert [sorted(key for (key,) in rows) for rows in await shop.on_each(keys)] == [
        ["-1", "0"],
        ["1", "a"],
        ["10", "19", "b"],
    ]


HASHED = {
    "int2": range(-20, 20),
    "int8": [(-3) ** n for n in range(39)],
    "text": ["é" * n + "x" * (n % 2) for n in range(30)],
    "char(9)": [f"k{n}" for n in range(30)],
    "uuid": [uuid.UUID(int=7**n) for n in range(40)],
    "date": [datetime.date(1990 + n, 1, 1) for n in range(30)],
    "timestamptz": [datetime.datetime(1990 + n, 1, 1, tzinfo=datetime.UTC) for n in range(30)],
    "float4": [-0.0, float("inf"), *(n / 4 for n in range(-9, 19, 2))],
    "bytea": [bytes(range(n)) for n in range(20)],
    "time": [datetime.time(n, n) for n in range(20)],
    "bool": [True, False],
    "numeric": [Decimal(0), *(Decimal(-7) ** n / 10**9 for n in range(25)), Decimal("10000.00")],
}


async def test_hash_places_a_row_as_a_partitioned_table_would(shop, connect):
    tables = {f"t{number}": pg_type for number, pg_type in enumerate(HASHED)}
    placements = [{"keys": {table: "k"}, "method": "hash"} for table in tables]
    executor = await connect(shop.dsns, writable=True, placements=placements)
    await executor.each(
        "".join(f"CREATE TABLE {t} (k {pg_type});" for t, pg_type in tables.items())
    )
    for table, pg_type in tables.items():
        keys = list(HASHED[pg_type])
        await shop.oracle.execute(
            f"CREATE TABLE {table} (k {pg_type}) PARTITION BY HASH (k);"
            + "".join(
                f"CREATE TABLE {table}_{n} PARTITION OF {table} FOR VALUES WITH (MODULUS 3, REMAINDER {n});"
                for n in range(3)
            )
        )
        await shop.oracle.executemany(f"INSERT INTO {table} VALUES ($1)", [(key,) for key in keys])
        await executor.copy(table, pa.table({"k": keys}))
        await executor.run(f"INSERT INTO {table} SELECT unnest($1::{pg_type}[])", keys)
        for key in keys[:8]:
            await executor.run(f"INSERT INTO {table} VALUES ($1)", key)
        for n, held in enumerate(await shop.on_each(f"SELECT DISTINCT k FROM {table} ORDER BY 1")):
            expected = await shop.oracle.fetch(f"SELECT k FROM {table}_{n} ORDER BY 1")
            assert held == list(map(tuple, expected)), pg_type


async def test_a_replicated_table_gets_the_same_values_everywhere(shop):
    executor = shop.executor
    for sql, count in {
        "INSERT INTO stamps (word) VALUES ('a'), (md5(random()::text))": 2,
        "INSERT INTO stamps DEFAULT VALUES": 1,
        "INSERT INTO stamps (word) SELECT _shard FROM (VALUES ('s')) v(_shard)": 1,
        "INSERT INTO stamps (word) VALUES ('a'), ('b') ON CONFLICT DO NOTHING": 1,
        "INSERT INTO stamps (word) VALUES ('a'), ('c') ON CONFLICT (word) DO UPDATE SET token = DEFAULT": 2,
        "UPDATE stamps SET token = gen_random_uuid() WHERE id > 1": 5,
        "UPDATE stamps SET at = now()": 6,
        "DELETE FROM stamps WHERE id = (SELECT id FROM stamps ORDER BY random() LIMIT 1)": 1,
        "DELETE FROM stamps WHERE random() < 2 AND id = (SELECT min(id) FROM stamps)": 1,
    }.items():
        assert (await executor.run(sql)).rowcount == count, sql
        first, *others = await shop.on_each("TABLE stamps ORDER BY id")
        assert others == [first] * 2, sql
    added = await executor.fetch("INSERT INTO stamps (word) VALUES ('z') RETURNING token")
    assert (await executor.copy("stamps", pa.table({"word": ["x", "y"]}))).rowcount == 2
    first, *others = await shop.on_each("SELECT token FROM stamps WHERE word >= 'x' ORDER BY word")
    assert (len(first), first[2:], others) == (3, added, [first] * 2)


async def test_tenants_must_be_named(connect, new_database, session):
    dsn = await new_database(
        "CREATE TABLE plans (a int);"
        + "".join(
            f"""CREATE SCHEMA {s}; CREATE TYPE {s}.mood AS ENUM ('ok');
                CREATE TABLE {s}.t (id serial, m {s}.mood); CREATE TABLE {s}.log (id int);
                CREATE TRIGGER log AFTER INSERT ON {s}.t FOR EACH ROW EXECUTE FUNCTION log();"""
            for s in "xy"
        ).join(
            [
                """CREATE FUNCTION log() RETURNS trigger LANGUAGE plpgsql
                   AS 'BEGIN INSERT INTO log VALUES (NEW.id); RETURN NULL; END';""",
                "",
            ]
        )
    )
    executor = await connect(
        {s: {"dsn": dsn, "schema": s} for s in "xy"}, writable=True, isolated=True
    )
    rows = (
        "INSERT INTO t (m, _shard) VALUES ('ok', 'x'), ('ok', 'y'), ('ok', 'y') RETURNING _shard, *"
    )
    assert await executor.fetch(rows) == [("x", 1, "ok"), ("y", 1, "ok"), ("y", 2, "ok")]
    assert await executor.fetch("SELECT _shard, count(*) FROM log GROUP BY 1 ORDER BY 1") == [
        ("x", 1),
        ("y", 2),
    ]
    for sql in ("DELETE FROM t", "UPDATE t SET m = NULL WHERE _shard = 'x' OR id = 1"):
        with pytest.raises(asyncexec.PlanError, match="names no shard"):
            await executor.run(sql)
    latest = "UPDATE t SET m = NULL WHERE id = (SELECT max(id) FROM log)"
    assert (await executor.only("x").run(latest)).rowcount == 1
    assert (await executor.run(f"{latest} AND _shard IN ('x', 'y')")).rowcount == 2
    assert (await executor.run("DELETE FROM y.t")).rowcount == 2
    assert (await executor.run("INSERT INTO plans VALUES (1)")).rowcount == 1
    assert (await executor.run("UPDATE plans SET a = a + 1 RETURNING a")).rows() == [(2,)]


async def test_a_stream_that_is_left_early_has_still_written(shop):
    await shop.agree(ACCOUNTS)
    async with shop.executor.stream("UPDATE accounts SET balance = 1 RETURNING id"):
        pass
    assert (
        await shop.executor.fetchval("UPDATE accounts SET balance = balance + 1 RETURNING balance")
        == 2
    )
    assert await shop.executor.fetchval("SELECT sum(balance) FROM accounts") == 18
    assert "Delete" in await shop.executor.explain("DELETE FROM accounts")
    with pytest.raises(asyncexec.PlanError, match="partial"):
        await shop.executor.run("DELETE FROM accounts", partial=True)
    assert await shop.executor.fetchval("SELECT count(*) FROM accounts") == 9


async def test_a_write_follows_a_migration_and_is_made_once(shop):
    sql = "INSERT INTO accounts (id) VALUES ($1) RETURNING *"
    assert len(await shop.executor.fetchrow(sql, 3)) == 5
    for shard in shop.shards:
        await shard.execute("ALTER TABLE accounts ADD extra int")
    assert len(await shop.executor.fetchrow(sql, 6)) == 6
    assert await shop.executor.fetchval("SELECT count(*) FROM accounts") == 2


async def test_round_trips(shop, connect, link):
    links = [await link(dsn) for dsn in shop.dsns]
    executor = await connect([each.dsn for each in links], **OPTIONS)
    for key in (3, 6):
        result = await executor.run(
            "INSERT INTO accounts (id) VALUES ($1) RETURNING id", key, timeout=9
        )
    assert (first_column(result), [scan.round_trips for scan in result.stats.scans]) == ([6], [1])
    links[1].stall()  # a routed write needs no other shard
    await executor.run("UPDATE accounts SET balance = 0 WHERE id = 3", timeout=5)
    links[1].resume()


async def test_less_usual_statements(shop):
    await shop.agree(ACCOUNTS)
    cells = [
        "-1.5",
        "DEFAULT",
        "'7'",
        "$1",
        "$1::numeric(3, 0)",
        "-2::int",
        "1e2",
        "(SELECT 1) + 1",
    ]
    names = ["NULL", "'it''s \\'", "true", "B'01'", "'f'::boolean"]
    many = ", ".join(f"({n + 100}, {cells[n % 8]}, {names[n % 5]}, 'ok')" for n in range(40))
    await shop.agree(
        f"INSERT INTO accounts (id, balance, name, mood) VALUES {many}", Decimal("2.5")
    )
    for sql in (
        "INSERT INTO accounts (id, balance) VALUES (20, 1), (23, DEFAULT), (23, 9) ON CONFLICT DO NOTHING",
        "INSERT INTO accounts VALUES (generate_series(30, 33))",
        "INSERT INTO accounts VALUES (40), (41), (42) ORDER BY 1 DESC LIMIT 2",
        "INSERT INTO accounts (id, name) VALUES (50, 't'::boolean), (51, 'f'::boolean)",
        "INSERT INTO labels SELECT ROW(id, name) FROM accounts",
        "WITH c AS (SELECT 60 AS n) INSERT INTO accounts WITH c AS (SELECT n + 1 FROM c) TABLE c",
        "INSERT INTO accounts VALUES (1), (2) ON CONFLICT (id) DO UPDATE "
        "SET balance = (SELECT count(*) FROM accounts a WHERE a.balance > excluded.id)",
        "INSERT INTO entries SELECT id % 4, id FROM accounts",
        "WITH x AS (SELECT account, sum(n) FROM entries GROUP BY 1), "
        "y AS (SELECT * FROM x ORDER BY sum DESC, account LIMIT 3) UPDATE accounts SET balance = 0 "
        "WHERE id IN (SELECT account FROM y ORDER BY 1 DESC LIMIT 2) RETURNING id",
        "WITH x AS (SELECT n FROM entries), y AS (SELECT id FROM accounts WHERE id IN (TABLE x) "
        "ORDER BY id LIMIT 1 FOR UPDATE) UPDATE accounts SET balance = 2 WHERE id IN (TABLE y)",
        "DELETE FROM entries a USING entries b WHERE a.account = b.account AND a.ctid < b.ctid AND false",
        "SELECT FROM accounts FOR KEY SHARE",
    ):
        assert await shop.agree(sql) is not None
        await shop.assert_same_tables(sql)
    pairs = "SELECT _shard, ctid FROM accounts ORDER BY id LIMIT 2"
    deleted = f"DELETE FROM accounts WHERE (_shard, ctid) IN ({pairs}) RETURNING id"
    assert sorted(await shop.executor.fetch(deleted)) == [(1,), (2,)]
    with pytest.raises(asyncexec.PlanError, match="halfway"):
        await shop.executor.run(Limit(await shop.executor.plan("DELETE FROM rates RETURNING 1"), 1))


async def test_keys_that_the_server_computes(shop, connect):
    placements = [{"keys": {"given": "k", "made": "k", "days": "k"}, "method": "hash"}]
    zone = {"TimeZone": "Asia/Tokyo"}
    executor = await connect(shop.dsns, writable=True, placements=placements, settings=zone)
    await executor.each(
        """CREATE TABLE given (k int GENERATED BY DEFAULT AS IDENTITY); CREATE TABLE days (k date);
           CREATE TABLE made (a int, k int GENERATED ALWAYS AS (a + 1) STORED)"""
    )
    sql = "INSERT INTO given OVERRIDING USER VALUE VALUES (500) RETURNING k"
    assert await executor.fetchval(sql) < 500
    await shop.shards[0].execute("INSERT INTO made SELECT generate_series(1, 9)")
    with pytest.raises(asyncexec.UnsupportedError, match="cannot move"):
        await executor.run("UPDATE made SET a = a + 1")
    await executor.run("INSERT INTO days SELECT timestamptz '2024-01-31 23:00+00'")
    assert await executor.fetchval("SELECT count(*) FROM days WHERE k = '2024-02-01'") == 1


async def test_copies_agree_on_what_each_server_would_answer_differently(shop):
    await shop.executor.run("INSERT INTO rates VALUES ('DE', 1), ('SE', 2)")
    await shop.shards[1].execute("UPDATE rates SET rate = 1 WHERE code = 'DE'")  # moves it last
    for sql in (
        "DELETE FROM rates WHERE code IN (SELECT code FROM rates LIMIT 1)",
        "UPDATE rates SET rate = pg_backend_pid()",
        "INSERT INTO stamps VALUES (9, current_catalog, NULL, NULL)",
        "UPDATE stamps SET at = 'now'",
        "INSERT INTO stamps (word) SELECT word FROM stamps ON CONFLICT (word) "
        "DO UPDATE SET word = excluded.word, token = excluded.token",
    ):
        assert (await shop.executor.run(sql)).rowcount == 1
        first, *others = await shop.on_each(
            "SELECT r::text, s::text FROM rates r LEFT JOIN stamps s ON true"
        )
        assert others == [first] * 2, sql


@pytest.mark.parametrize("isolation", ["read_committed", "repeatable_read"])
async def test_writers_of_a_replicated_table_take_turns(shop, server, isolation):
    async def update():
        async with shop.executor.transaction(isolation=isolation) as tx:
            await tx.run("UPDATE rates SET rate = 2")

    async with shop.executor.transaction() as tx:
        await tx.run("INSERT INTO rates VALUES ('J', 1)")
        updating = asyncio.create_task(update())
        await server.until_waiting(1, "advisory")
    [failure] = await asyncio.gather(updating, return_exceptions=True)
    assert failure is None or (isolation, failure.sqlstate) == ("repeatable_read", "40001")
    first, *others = await shop.on_each("SELECT rate FROM rates")
    assert others == [first] * 2 and (first == [(2,)] or isolation == "repeatable_read")
