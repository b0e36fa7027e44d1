"""`executemany` has the outcome that asyncpg's has on one server."""

import asyncio
import datetime
import sqlite3
import uuid
from decimal import Decimal

import asyncpg
import pytest

import asyncexec
import asyncexec.sync
from asyncexec.session.many import bulk, runner
from tests.support.soak import share

TABLES = """
CREATE TYPE mood AS ENUM ('ok', 'sad');
CREATE TABLE t (k int PRIMARY KEY, a int CHECK (a < 1000), b text DEFAULT 'b');
CREATE TABLE kinds (k int, m mood, n numeric(4, 1), u uuid, at timestamptz, list int[], raw bytea,
                    j jsonb, short varchar(2));
CREATE TABLE tree (k int, id int, parent int, PRIMARY KEY (k, id), FOREIGN KEY (k, parent) REFERENCES tree);
CREATE TABLE counted (k int, a int UNIQUE); CREATE TABLE calls (k int, n bigint);
CREATE FUNCTION count_them() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO calls SELECT NEW.k, count(*) FROM counted WHERE k = NEW.k; RETURN NEW; END $$;
CREATE TRIGGER count_them AFTER INSERT ON counted FOR EACH ROW EXECUTE FUNCTION count_them();
CREATE TABLE users (k int, email text UNIQUE, n int DEFAULT 0);
CREATE TABLE copied (k int PRIMARY KEY, a int);
"""
PLACED = ("t", "kinds", "tree", "counted", "calls", "users")
OPTIONS = {
    "placements": [{"keys": dict.fromkeys(PLACED, "k"), "method": "modulo"}],
    "replicated": ["copied"],
}
ADD = "INSERT INTO t (k, a) VALUES ($1, $2)"
SIGN_UP = "INSERT INTO users VALUES ($1, $2)"
NOON = datetime.datetime(2024, 1, 2, 12, tzinfo=datetime.UTC)
KINDS = ("sad", Decimal("1.25"), uuid.UUID(int=7), NOON, [1, None], b"\0\\", '{"a": "\\""}', "ab")
CASES = [
    (ADD, [(k, k) for k in range(30)]),
    (ADD, []),
    (ADD, [(40, 1), (41, 1000), (3, 1), (42, 1)]),
    (ADD, [(40, 1), (4, 1), (41, 1000), (42, 1)]),
    (ADD, [(40, 1), (41, 1), (40, 2)]),
    (f"{ADD} ON CONFLICT DO NOTHING RETURNING *", [(40, 1), (3, 1), (40, 2), (41, None)]),
    (f"{ADD} ON CONFLICT (k) DO UPDATE SET a = t.a * 2 + $2", [(k % 5 + 39, k) for k in range(20)]),
    (f"{ADD} ON CONFLICT (k) DO UPDATE SET a = excluded.a + t.a", [(k % 18, 1) for k in range(30)]),
    (f"{ADD} ON CONFLICT (k) DO UPDATE SET a = excluded.a + t.a", [(1, 1), (2, 1), (1, 3)]),
    ("INSERT INTO t VALUES ($1 + 50, coalesce($2, 7), DEFAULT)", [(0, None), (1, 1), (2, None)]),
    ("INSERT INTO t VALUES ($1, $1 * 2, '$1' || $2)", [(60, 'a"'), (61, "NULL"), (62, "{,}")]),
    ("INSERT INTO t VALUES ($1, (SELECT count(*) FROM t))", [(70,), (71,), (72,)]),
    ("UPDATE t SET a = a * 2 % 100 + $2 WHERE k = $1 RETURNING a", [(k % 7, k) for k in range(30)]),
    ("UPDATE t SET a = $2 / (a - 7) WHERE k = $1", [(9, 1), (8, 5000), (7, 1), (10, 1)]),
    ("UPDATE t SET a = a % 50 + 1 WHERE k = $1 OR a = $2", [(1, 2), (2, 3), (None, 4)]),
    ("UPDATE t SET a = a % 50 + 1 WHERE k = ANY ($1)", [([1],), ([1, 2],), ([],), ([3, 2],)]),
    ("DELETE FROM t WHERE k = $1", [(20,), (21,), (20,), (None,), (22,)]),
    ("SELECT 1 / $1", [(1,), (0,)]),
    (f"INSERT INTO kinds VALUES ({', '.join(f'${n}' for n in range(1, 10))})",
     [(0, *KINDS), (1, *[None] * 8), (2, *KINDS)]),
    ("INSERT INTO kinds (short, j, raw, at, u, n, m, k) VALUES ($8, $7, $6, $5, $4, $3, $2, $1)",
     [(3, *KINDS[:4], *KINDS[5:]), (4, *[None] * 7), (5, "ok", 1, None, NOON, b"", "1", "a  ")]),
    ("INSERT INTO kinds (k, short) VALUES ($1, $2)", [(1, "ab"), (2, "abc")]),
    ("INSERT INTO tree VALUES ($1, $2, $3)", [(1, 1, None), (1, 2, 1), (2, 1, 1)]),
    ("INSERT INTO tree VALUES ($1, $2, $3)", [(1, 3, 4), (1, 4, None)]),
    ("INSERT INTO counted VALUES ($1, $2)", [(k % 4, k) for k in range(12)]),
    ("INSERT INTO counted VALUES ($1, $2)", [(0, 20), (1, 21), (2, 20), (0, 1)]),
    (SIGN_UP, [(0, "a"), (1, "b"), (2, "c")]),
    (SIGN_UP, [(0, "d"), (1, "d"), (2, "a")]),
    (f"{SIGN_UP} ON CONFLICT DO NOTHING", [(2, "d"), (1, "d"), (2, "a"), (0, "e")]),
    (f"{SIGN_UP} ON CONFLICT (email) DO UPDATE SET n = users.n + 1", [(1, "a"), (1, "f"), (2, "f")]),
    ("UPDATE users SET email = $2 WHERE email = $1", [("a", "b"), ("c", "g")]),
    ("UPDATE users SET k = $2 WHERE email = $1", [("a", 1), ("a", 2)]),
    ("INSERT INTO copied VALUES ($1, $2)", [(1, 1), (2, 2)]),
    ("UPDATE copied SET a = a * $1", [(2,), (3,)]),
]  # fmt: skip


async def outcome(call):
    try:
        return await call
    except (asyncpg.PostgresError, asyncexec.Error) as error:
        return error.sqlstate, error.detail


async def test_it_agrees_with_one_server(fleet, monkeypatch):
    monkeypatch.setattr(runner, "_MAX_ROWS", 16)
    own = await fleet(TABLES, **OPTIONS)
    for sql, rows in [CASES[0], *share(CASES[1:], 2, "cases")]:
        expected = await outcome(own.oracle.executemany(sql, rows))
        assert await outcome(own.executor.executemany(sql, iter(rows))) == expected, sql
    for table in PLACED:
        await own.assert_same_rows(table)
    await own.agree("TABLE copied")


async def test_updates_are_joined_only_where_their_order_cannot_matter(fleet, monkeypatch):
    monkeypatch.setattr(bulk, "_WORTH_A_JOIN", 2)
    own = await fleet(f"{TABLES} CREATE UNIQUE INDEX ON t ((k % 3)) WHERE b = 'one'", **OPTIONS)
    await own.agree("INSERT INTO t SELECT g, g FROM generate_series(0, 8) g")
    for sql, rows in [
        ("UPDATE t x SET a = a * 2 + $1 WHERE $2 = x.k AND a < 7; -- c", [(1, 1), (2, 8), (3, 2)]),
        ("UPDATE t SET a = a * 2 + $2 WHERE k = $1", [(1, 1), (1, 2), (None, 3)]),
        ("UPDATE t SET a = $2 WHERE k = $1", [(1, 1), (5, 2000), (0, 3000)]),
        ("UPDATE t SET b = $2 WHERE k = $1", [(0, "one"), (1, "b")]),
        ("UPDATE t SET b = $2 WHERE k = $1", [(3, "one"), (0, "b")]),
    ]:
        expected = await outcome(own.oracle.executemany(sql, rows))
        assert await outcome(own.executor.executemany(sql, rows)) == expected, sql
    await own.assert_same_rows("t")


async def test_rows_travel_together_and_follow_a_migration(fleet):
    own = await fleet(TABLES, **OPTIONS)
    executor, sizes = own.executor, []
    for start, migration in ((0, "SELECT"), (600, "ALTER TABLE t ALTER a TYPE bigint")):
        await own.migrate(migration)
        async with executor.transaction() as tx:
            rows = [(k, 1) for k in range(start, start + 600)]
            await tx.executemany("UPDATE t SET a = a + $2 WHERE k = $1", rows[:3])
            await tx.executemany(ADD, rows)
            await tx.executemany("UPDATE t SET a = a + $2 WHERE k = $1", rows)
            sizes.append(tx.session.block._begun_queries)
    assert sizes[0] == 3 and sizes[1] < 20
    assert await executor.fetchval("SELECT sum(a) FROM t") == 2400


async def test_in_a_transaction_and_from_any_iterable(fleet):
    executor = (await fleet(TABLES, **OPTIONS)).executor

    async def reused(keys):
        row = [0, 0]
        for row[0] in keys:
            yield row

    def failing():
        yield from ((100, 1), (101, 1))
        raise ZeroDivisionError

    async with executor.transaction() as tx:
        await asyncio.gather(*(tx.executemany(ADD, reused(range(n, n + 5))) for n in (0, 5)))
        for rows, kind in (
            ([(20, 1), (0, 1)], asyncexec.ShardError),
            (failing(), ZeroDivisionError),
        ):
            with pytest.raises(kind):
                async with tx.transaction():
                    await tx.executemany(ADD, rows)
        await tx.only("s1").executemany(ADD, [(10, 1), (13, 1)])
    with pytest.raises(asyncexec.Error, match="rolled back"):
        async with executor.transaction() as tx:
            with pytest.raises(asyncexec.ShardError):
                await tx.executemany(ADD, [(20, 1), (0, 1)])
    for rows in ([(20, 1), (21,)], [(20, 1), "ab"], [(20, 1), (None, 1)], [(20, 1), (21, [1])], 5):
        with pytest.raises(asyncexec.Error):
            await executor.executemany(ADD, rows)
    with pytest.raises(asyncexec.QueryTimeout):
        sql = "UPDATE t SET b = pg_sleep($2) WHERE k = $1"
        await executor.executemany(sql, [(1, 0), (2, 60)], timeout=0.05)
    assert await executor.fetchrow("SELECT count(*), min(b) FROM t") == (12, "b")


async def test_the_blocking_api_iterates_in_the_callers_thread(fleet):
    own = await fleet(TABLES, **OPTIONS)

    def work():
        source = sqlite3.connect(":memory:")
        numbers = (
            "WITH g(n) AS (SELECT 1 UNION SELECT n + 1 FROM g WHERE n < 600) SELECT n, 1 FROM g"
        )
        with asyncexec.sync.connect(own.dsns, writable=True, **OPTIONS) as executor:
            executor.executemany(ADD, source.execute(numbers))
            with executor.transaction() as tx:
                tx.executemany(ADD, ((k, executor.fetchval("SELECT 1")) for k in (-1, -2)))
                tx.executemany(ADD, [(-3, 1)])
            with pytest.raises(ZeroDivisionError):
                executor.executemany(ADD, ((k, 1 // (k - 1300)) for k in range(1000, 2000)))
            with pytest.raises(asyncexec.ShardError):
                executor.executemany(ADD, iter([(700, 1), (1, 1)]))
            source.close()
            return executor.fetchval("SELECT count(*) FROM t")

    assert await asyncio.to_thread(work) == 603
