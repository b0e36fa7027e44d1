"""Unique keys between transactions: waiting, snapshots, savepoints and deferred constraints."""

import asyncio

import pytest

from tests.support.soak import share
from tests.support.sqlstates import raises
from tests.support.unique_keys import by_k

TABLES = """CREATE TABLE t (k int, email text UNIQUE, n int DEFAULT 0);
    INSERT INTO t SELECT g, 'u' || g FROM generate_series(1, 6) g WHERE owns(g);
    CREATE TABLE seats (k int, seat int CONSTRAINT one_each UNIQUE DEFERRABLE INITIALLY DEFERRED);
    INSERT INTO seats SELECT g, g FROM generate_series(1, 3) g WHERE owns(g);
    CREATE TABLE jobs (k int, id serial PRIMARY KEY);
    CREATE FUNCTION enqueue() RETURNS trigger LANGUAGE plpgsql AS
        'BEGIN INSERT INTO jobs (k) VALUES (OLD.k); RETURN NULL; END';
    CREATE TRIGGER enqueue AFTER DELETE ON seats FOR EACH ROW EXECUTE FUNCTION enqueue();"""
INSERT = "INSERT INTO t VALUES ($1, $2)"
MANY = "INSERT INTO t SELECT $1, $2 || g FROM generate_series(1, 200) g"
WAITING = "SELECT count(*) FROM pg_locks WHERE NOT granted"


@pytest.fixture
async def two(fleet, connect):
    """Two executors of the same shards, and a way to start a statement that is to wait."""
    made = await fleet(TABLES, placements=by_k("t", "seats", "jobs"))
    other = await connect(made.dsns, writable=True, placements=by_k("t", "seats", "jobs"))

    async def blocked(work):
        task = asyncio.ensure_future(work)
        while not await made.oracle.fetchval(WAITING):
            assert not task.done(), task.result()
        return task

    return made.executor, other, blocked


class Undo(Exception):
    pass


async def test_the_second_writer_of_a_key_waits_for_the_first(two):
    one, other, blocked = two
    async with one.transaction() as tx:
        await tx.run(INSERT, 1, "a")
        await other.run(INSERT, 2, "unrelated")
        plain = await blocked(other.run(INSERT, 2, "a"))
    with raises("23505"):
        await plain

    with pytest.raises(Undo):
        async with one.transaction() as tx:
            await tx.run(INSERT, 1, "b")
            plain = await blocked(other.run(INSERT, 2, "b"))
            raise Undo
    assert (await plain).rowcount == 1

    upsert = f"{INSERT} ON CONFLICT (email) DO UPDATE SET n = 7 RETURNING k, n"
    async with one.transaction() as tx:
        await tx.run(INSERT, 1, "c")
        waiting = await blocked(other.fetch(upsert, 2, "c"))
    assert await waiting == [(1, 7)]

    async with one.transaction() as tx:
        await tx.run(INSERT, 1, "d7")
        await other.run(MANY, 2, "e")
        bulk = await blocked(other.run(MANY, 2, "d"))
    with raises("23505"):
        await bulk


async def test_an_explicit_id_waits_only_for_one_who_may_have_drawn_it(two):
    one, other, blocked = two
    draw, give = "INSERT INTO jobs (k) VALUES (1) RETURNING id", "INSERT INTO jobs VALUES (2, $1)"
    old = await one.fetchval(draw)
    stride = await one.fetchval(draw) - old
    await one.run("DELETE FROM jobs")
    async with one.transaction() as tx:
        drawn = await tx.fetchval(draw)
        for free in (old, drawn + 1, drawn + 5 * stride):
            await other.run(give, free)
        waiting = await blocked(other.run(give, drawn))
        assert await tx.fetchval(draw) == drawn + 6 * stride
    with raises("23505"):
        await waiting
    async with one.transaction() as tx:
        await tx.run("DELETE FROM seats WHERE k = 1")
        waiting = await blocked(other.run(f"{give} ON CONFLICT DO NOTHING", drawn + 7 * stride))
    assert (await waiting).rowcount == 0


async def test_many_keys_keep_nobody_waiting_and_are_checked_again_at_the_commit(two):
    one, other, _ = two
    async with one.transaction() as first, other.transaction() as second:
        await first.run(MANY, 1, "a")
        await second.run(MANY, 2, "b")
    with raises("23505"):
        async with one.transaction() as tx:
            await tx.run(MANY, 1, "c")
            await other.run(INSERT, 2, "c5")
    assert await one.fetch("SELECT k FROM t WHERE email LIKE 'c%'") == [(2,)]


@pytest.mark.parametrize("isolation", share(["repeatable_read", "serializable"], 2, "levels"))
async def test_a_snapshot_hides_no_duplicate_and_shows_no_stale_one(two, isolation):
    one, other, _ = two
    for sql, state in ((INSERT, "23505"), (f"{INSERT} ON CONFLICT DO NOTHING", "40001")):
        with raises(state):
            async with one.transaction(isolation=isolation) as tx:
                await tx.run("SELECT count(*) FROM t")
                await other.run(INSERT, 2, state)
                await tx.run(sql, 1, state)
    async with one.transaction(isolation=isolation) as tx:
        await tx.run("DELETE FROM t WHERE k = 2 AND email = 'u2'")
        await other.run("DELETE FROM t WHERE k = 3")
        await tx.run("INSERT INTO t VALUES (1, 'u2'), (1, 'u3')")
        with raises("23505"):
            async with tx.transaction():
                await tx.run(INSERT, 2, "u2")
    assert await one.fetch("SELECT k FROM t WHERE email IN ('u2', 'u3')") == [(1,), (1,)]


async def test_a_check_gets_its_second_connection_while_waiters_fill_the_pool(
    two, connect, shop_dsns
):
    *_, blocked = two
    small = await connect(shop_dsns[1:], writable=True, placements=by_k("t"), pool_size=2)
    async with small.transaction(isolation="repeatable_read") as tx:
        await tx.run(INSERT, 1, "a")
        waiting = await blocked(small.run(INSERT, 2, "a"))
        await tx.run(INSERT, 1, "b")
    with raises("23505"):
        await waiting


async def test_deferred_constraints(two):
    one, _, _ = two
    move = "UPDATE seats SET seat = $2 WHERE k = $1"
    async with one.transaction() as tx:
        await tx.run(move, 1, 2)
        await tx.run(move, 2, 1)
    with raises("23505"):
        async with one.transaction() as tx:
            await tx.run(move, 1, 3)
            assert await tx.fetchval("SELECT count(*) FROM seats WHERE seat = 3") == 2
    async with one.transaction() as tx:
        await tx.run(move, 1, 3)
        for name in ("ALL", "one_each"):
            with raises("23505"):
                async with tx.transaction():
                    await tx.run(f"SET CONSTRAINTS {name} IMMEDIATE")
        await tx.run(move, 3, 2)
        await tx.run("SET CONSTRAINTS one_each IMMEDIATE")
        with raises("23505"):
            async with tx.transaction():
                await tx.run(move, 3, 1)
    with raises("23505"):
        await one.run(move, 3, 1)
    assert await one.fetch("SELECT seat FROM seats ORDER BY k") == [(3,), (1,), (2,)]
