"""Repeated lookups go round the backend, and no client can tell."""

import asyncio
import logging
from typing import NamedTuple

import pytest

from asyncexec.postgres.codec.parameters import Binary
from asyncexec.postgres.protocol import messages
from asyncexec.server import Server
from tests.support.fleet import Fleet, T
from tests.support.raw_client import RawClient, query, raw_client, sqlstates
from tests.support.servers import eventually

SCRIPT = f"""{T} CREATE TYPE mood AS ENUM ('glad');
ALTER TABLE t ADD at timestamptz DEFAULT '2024-01-01 00:00+00', ADD moods mood[] DEFAULT '{{glad}}';
CREATE FUNCTION loud(a int) RETURNS int STABLE LANGUAGE plpgsql
AS 'BEGIN IF a = 5 THEN RAISE NOTICE ''five''; END IF; RETURN a; END'"""
BY_KEY = "SELECT a, at FROM t WHERE k = $1"
KEYS = [1, 2, 3, 4, 5, 6, 0, 7, 8, 99] * 2
IN_BINARY = messages.result_formats([True])


def extended(sql, value, *, name=b"", formats=b"\0\0", describes=True, limit=0):
    return b"".join(
        [
            b"" if name else messages.parse(b"", sql),
            messages.bind(b"", name, [value], formats),
            messages.describe_portal(b"") * describes,
            messages.execute(b"", limit),
            messages.SYNC,
        ]
    )


def comparable(replies):
    """Tables' OIDs differ between any two servers, and so may the moment of an error or a notice."""
    read = {b"T": messages.read_row_description, b"N": lambda body: messages.read_error(body)["M"]}
    replies = sorted(replies, key=lambda reply: reply[0] != b"N")
    return sqlstates(replies) or [(kind, read.get(kind, bytes)(body)) for kind, body in replies]


class Pair(NamedTuple):
    made: Fleet
    served: Server
    ours: RawClient
    theirs: RawClient
    log: pytest.LogCaptureFixture

    async def agree(self, *requests):
        """Sends each to the server and to one PostgreSQL. Gives how many needed no query."""
        self.log.clear()
        for request in requests:
            self.ours.send(request)
            self.theirs.send(request)
            found = comparable(await self.ours.replies())
            assert found == comparable(await self.theirs.replies()), request
        return max(len(requests) - len(self.log.records), 0)


@pytest.fixture
async def pair(fleet, serve, resources, shop_dsns, caplog):
    caplog.set_level(logging.DEBUG, "asyncexec.queries")
    made = await fleet(SCRIPT, trusted_functions=["loud"])
    served = await serve(made.executor)
    ours = await resources.enter_async_context(raw_client(served.dsn))
    theirs = await resources.enter_async_context(raw_client(shop_dsns[0], database="shop"))
    return Pair(made, served, ours, theirs, caplog)


@pytest.mark.both_loops
async def test_every_form_of_lookup_gives_one_servers_bytes(pair):
    await pair.agree(messages.parse(b"s", BY_KEY) + messages.SYNC)
    forms = [
        lambda k: query(BY_KEY.replace("$1", str(k))),
        lambda k: query(f"SELECT k, b FROM t WHERE k = {k} AND a < {k + k % 2}"),
        lambda k: extended(BY_KEY, b"%d" % k),
        lambda k: extended("", b"%d" % k, name=b"s", describes=False),
        lambda k: extended("", Binary(k.to_bytes(4)), name=b"s", formats=IN_BINARY, limit=1),
    ]
    for setting in ("SET TimeZone = 'Asia/Tokyo'", "SET DateStyle = 'German'", "RESET ALL"):
        for client in (pair.ours, pair.theirs):
            await client.rows(setting)
        for form in forms:
            assert await pair.agree(*map(form, KEYS))


async def test_what_is_unusual_is_left_to_the_backend(pair):
    for sql in (
        "SELECT 1 / (a - 5) FROM t WHERE k = $1",
        "SELECT loud(a) FROM t WHERE k = $1",
        "SELECT repeat('Z', CASE a WHEN 5 THEN 200000 ELSE 1 END) FROM t WHERE k = $1",
    ):
        assert await pair.agree(*(extended(sql, b"%d" % k) for k in KEYS))
        await pair.agree(extended(sql, b"two"), extended(sql, None))
    # Only the first shard's OIDs may be in an array.
    moods = [
        extended("SELECT moods FROM t WHERE k = $1", b"%d" % k, formats=IN_BINARY) for k in KEYS
    ]
    rows = set()
    for request in moods:
        pair.ours.send(request)
        rows.add(dict(await pair.ours.replies()).get(b"D"))
    assert len(rows - {None}) == 1


async def test_a_lookup_follows_a_transaction_and_a_migration(pair):
    lookups = [query(f"SELECT a, b FROM t WHERE k = {k}") for k in KEYS]
    assert await pair.agree(*lookups)
    await pair.agree(query("BEGIN"), query("UPDATE t SET a = -a"), *lookups, query("ROLLBACK"))
    assert await pair.agree(*lookups)
    await pair.made.migrate("ALTER TABLE t ALTER b TYPE text USING 'b' || b")
    assert await pair.agree(*lookups)


async def test_more_clients_than_connections_each_get_their_own_rows(fleet, serve):
    served = await serve((await fleet(pool_size=1)).executor)

    async def look_up(first):
        async with raw_client(served.dsn) as client:
            for k in (1 + number % 8 for number in range(first, first + 40)):
                assert await client.rows(f"SELECT a FROM t WHERE k = {k}") == [[str(k)]]

    await asyncio.gather(*map(look_up, range(8)))


@pytest.mark.parametrize("ending", ["commit", "cancel", "vanish"])
async def test_a_lookup_that_waits_for_a_lock(pair, server, ending):
    lookup, holder = extended(BY_KEY, b"1"), pair.made.shards[1]
    assert await pair.agree(*[lookup] * 5)
    await holder.execute("BEGIN; LOCK t")
    pair.ours.send(lookup)
    await server.until_waiting(1, "relation")
    if ending == "commit":
        pair.ours.send(query("SELECT 7"))  # which must keep its place behind the lookup
        await eventually(lambda: pair.served.activity()[0].state == "active")
        await holder.execute("COMMIT")
        assert b"2024" in dict(await pair.ours.replies())[b"D"]
        assert dict(await pair.ours.replies())[b"D"].endswith(b"7")
        return
    if ending == "cancel":
        await pair.ours.cancel()
        assert sqlstates(await pair.ours.replies()) == ["57014"]
    else:
        pair.ours.writer.transport.abort()
    await server.until_waiting(0, "relation")
    await holder.execute("COMMIT")
    await eventually(lambda: not any(pool.in_use for pool in pair.made.executor.stats().pools))
