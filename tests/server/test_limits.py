"""What one client cannot do to the server, or to the others."""

import asyncio
import logging

import asyncpg
import pytest

from asyncexec.postgres.protocol import messages
from asyncexec.server.activity import shown
from asyncexec.server.backend import answers
from tests.support.raw_client import message, query, raw_client, sqlstates
from tests.support.servers import ENDLESS, SLEEP, eventually

LOCK = "BEGIN; UPDATE t SET a = -1 WHERE k IN (1, 2)"


async def test_a_full_server_refuses_clients_and_still_takes_a_cancel(executor, serve, server):
    served = await serve(executor, max_clients=1)
    async with raw_client(served.dsn) as client:
        with pytest.raises(asyncpg.TooManyConnectionsError):
            await asyncpg.connect(served.dsn)
        client.send(query(SLEEP))
        await server.until_waiting(1)
        await client.cancel(client.key[:4] + bytes(4))
        assert [one.state for one in served.activity()] == ["active"]
        await client.cancel()
        assert sqlstates(await client.replies()) == ["57014"]
        await client.cancel()  # which comes too late, and must not strike the next statement
        assert await client.rows("SELECT 1") == [["1"]]
    await eventually(lambda: not served.activity())
    async with raw_client(served.dsn) as client:
        assert await client.rows("SELECT 2") == [["2"]]


async def test_each_limit_is_refused_by_name(executor, serve):
    served = await serve(executor, max_message_size="2kB", max_prepared_statements=2)
    async with raw_client(served.dsn) as client:
        client.send(
            *(messages.parse(name, "SELECT 1") for name in (b"a", b"b", b"c")), messages.SYNC
        )
        assert sqlstates(await client.replies()) == ["53400"]
        client.send(b"Q\0\1\0\0")  # refused before its body has come
        assert await client.farewell() == "54000"
    async with raw_client(
        (await serve(executor, login_timeout=0.01)).dsn, logged_in=False
    ) as client:
        assert await client.farewell() == "57014"


@pytest.mark.both_loops
@pytest.mark.parametrize(
    ("last_words", "vanishes"),
    [
        (b"", True),
        (query(SLEEP), True),
        (query(ENDLESS), True),
        (b"", False),
        (b"Q\0\0", False),
        (query(ENDLESS), False),
    ],
    ids=[
        "gone",
        "gone in a query",
        "gone in its rows",
        "silent",
        "half a message",
        "reads nothing",
    ],
)
@pytest.mark.one_in(2)
async def test_a_client_that_stalls_or_vanishes_frees_its_locks(
    fleet, serve, server, last_words, vanishes
):
    made = await fleet()
    served = await serve(made.executor, **({} if vanishes else {"stall_timeout": 0.3}))
    async with raw_client(served.dsn) as client:
        client.send(query(LOCK), last_words)
        assert not sqlstates(await client.replies())
        if vanishes:
            client.writer.transport.abort()
        await eventually(lambda: not served.activity())
    await server.until(lambda backends: all(one["state"] == "idle" for one in backends))
    await made.assert_same_rows()


async def test_what_a_client_sent_before_it_left_is_obeyed(fleet, serve):
    made = await fleet()
    served = await serve(made.executor)
    async with raw_client(served.dsn) as client:
        await client.rows(LOCK)
        client.send(query("COMMIT"), message(b"X"))
        client.writer.write_eof()
        assert await client.replies() == [(b"C", b"COMMIT\0"), (b"Z", b"I")]
    await made.oracle.execute(f"{LOCK}; COMMIT")
    await made.assert_same_rows()


async def test_draining_lets_a_transaction_end(fleet, serve):
    made = await fleet()
    served = await serve(made.executor)
    async with raw_client(served.dsn) as idle, raw_client(served.dsn) as busy:
        await busy.rows(LOCK)
        draining = asyncio.create_task(served.drain())
        assert await idle.farewell() == "57P01"
        with pytest.raises(ConnectionRefusedError):
            await asyncpg.connect(served.dsn)
        await busy.rows("COMMIT")
        assert await busy.farewell() == "57P01"
        await draining
    await made.oracle.execute(f"{LOCK}; COMMIT")
    await made.assert_same_rows()


@pytest.mark.both_loops
async def test_draining_waits_for_a_slow_reader(executor, serve):
    served = await serve(executor)
    async with raw_client(served.dsn) as client:
        [stream] = [one._stream for one in served._clients.values()]
        stream.transport.set_write_buffer_limits(1 << 30)  # so that the statement ends unread
        client.send(query("SELECT repeat('x', 1 << 20) FROM generate_series(1, 16)"))
        await eventually(lambda: stream.has_unsent and served.activity()[0].state == "idle")
        draining = asyncio.create_task(served.drain())
        assert (await client.replies())[-2] == (b"C", b"SELECT 16\0")
        assert await client.farewell() == "57P01"
        await draining


async def test_a_client_may_rest_after_preparing_without_a_sync(executor, serve):
    served = await serve(executor)
    client = await asyncpg.connect(served.dsn)
    await client.prepare("SELECT 1")
    await eventually(lambda: served.activity()[0].state == "idle")
    await client.close()


async def test_a_write_whose_rows_cannot_be_sent_is_not_kept(fleet, serve):
    made = await fleet()
    client = await asyncpg.connect((await serve(made.executor)).dsn)
    with pytest.raises(asyncpg.FeatureNotSupportedError):
        await client.fetch(
            "DELETE FROM t WHERE k = 1 RETURNING CASE a WHEN 1 THEN (1, 2) ELSE (true, 3) END"
        )
    await client.close()
    await made.assert_same_rows()


async def test_a_cancel_does_not_lose_the_result_of_a_short_write(fleet, serve, monkeypatch):
    monkeypatch.setattr(answers, "_SHORT_WRITE_SECONDS", 60)
    made, write = await fleet(), "UPDATE t SET a = 0 WHERE k = 3"
    served = await serve(made.executor)
    async with raw_client(served.dsn) as client:
        async with made.shards[0].transaction():
            await made.shards[0].execute(write)
            client.send(query(write))
            while not await made.oracle.fetch("SELECT FROM pg_locks WHERE NOT granted"):
                pass
            await client.cancel()
        assert (await client.replies())[0] == (b"C", b"UPDATE 1\0")


async def test_idle_clients_hold_no_connection(connect, serve):
    executor = await connect(pool_size=1)
    served = await serve(executor)
    clients = [await asyncpg.connect(served.dsn) for _ in range(5)]
    assert len({await client.fetchval("SELECT count(*) FROM orders") for client in clients}) == 1
    await eventually(lambda: not any(pool.in_use for pool in executor.stats().pools))
    await asyncio.gather(*(client.close() for client in clients))


async def test_running_and_slow_statements_are_shown_without_their_values(
    executor, serve, server, caplog
):
    caplog.set_level(logging.INFO, "asyncexec.server")
    served = await serve(executor, slow_statement=1e-9)
    async with raw_client(served.dsn) as client, raw_client(served.dsn) as watcher:
        client.send(query("SELECT pg_sleep(60), 'hunter2' -- hunter2"))
        await server.until_waiting(1)
        rows = await watcher.rows("SHOW asyncexec.activity")
        assert [(row[0], row[1], row[3], row[5]) for row in rows] == [
            (str(int.from_bytes(client.key[:4])), "asyncexec", "active", "SELECT pg_sleep(?), ?"),
            (
                str(int.from_bytes(watcher.key[:4])),
                "asyncexec",
                "active",
                "SHOW asyncexec.activity",
            ),
        ]
        await client.cancel()
        await client.replies()
        client.send(messages.command("SELECT $1::int", [b"hunter2"]), messages.SYNC)
        assert sqlstates(await client.replies()) == ["22P02"]
    assert "SELECT pg_sleep(?), ?" in caplog.text and "SELECT $1::int" in caplog.text
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize(
    "sql",
    [
        "ALTER ROLE a PASSWORD 'hunter2'",
        "DO $x$ hunter2 $x$",
        "SELECT U&'hunter2', E'\\'hunter2' /* hunter2 */",
        "SELECT 'hunter2",
        f"SELECT '{'hunter2' * 1000}'",
    ],
)
def test_no_constant_is_shown(sql):
    assert "hunter2" not in shown(sql) and shown(sql).startswith(sql[:2])
