"""Damaged conversations end in errors or a closed connection, and leave the server as it was."""

import random
import struct

from asyncexec.postgres.codec.parameters import Binary
from asyncexec.postgres.protocol import messages
from tests.support.raw_client import message, query, raw_client, sqlstates, startup
from tests.support.soak import share

LOG_IN = [
    startup(user="asyncexec", options="-c TimeZone=UTC"),
    message(b"p", b"SCRAM-SHA-256\0\0\0\0\x0cn,,n=,r=abcd"),
    message(b"p", b"c=biws,r=abcd,p=AAAA"),
]
TYPED = "SELECT $1::numeric, $2::int[], $3::timestamptz, $4::jsonb, $5::text, $6::int4range"
VALUES = [
    struct.pack("!5h", 1, 0, 0, 0, 7),
    struct.pack("!7i", 1, 0, 23, 1, 1, 4, 9),
    bytes(8),
    b"\1{}",
    b"abc",
    b"\1",
]
CONVERSATIONS = [
    [query("BEGIN; SELECT * FROM t ORDER BY k; SHOW TimeZone"), query("ROLLBACK")],
    [
        messages.parse(b"s", "SELECT a FROM t WHERE k = $1", [23]),
        messages.describe_statement(b"s"),
        *[messages.bind(b"", b"s", [b"1"]) + messages.execute(b"") + messages.SYNC] * 3,
        messages.bind(b"p", b"s", [Binary(b"\0\0\0\2")], messages.result_formats([True])),
        messages.describe_portal(b"p"),
        messages.execute(b"p", 1),
        messages.FLUSH,
        messages.close_portal(b"p"),
        messages.close_statement(b"s"),
    ],
    [
        messages.parse(b"", TYPED),
        messages.bind(b"", b"", [*map(Binary, VALUES)]),
        messages.execute(b""),
    ],
    [
        query("BEGIN; COPY t FROM STDIN"),
        message(b"d", b"20\t1\t\\N\n"),
        message(b"c"),
        message(b"f", b"no\0"),
    ],
    [query("COPY t TO STDOUT"), message(b"F", bytes(10))],
]
EDGES = [b"\xff\xff\xff\xff", b"\x7f\xff\xff\xff", b"\x80\0\0\0", bytes(4), b"\xff\xff", b"\0", b""]


def damaged(rng, conversation):
    parts = list(conversation)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(parts))
        part, how = parts[at], rng.random()
        if how < 0.2:
            parts.insert(at, rng.choice(rng.choice(CONVERSATIONS)))
        elif part:
            start = rng.randrange(len(part))
            patch = rng.choice([*EDGES, rng.randbytes(1), rng.randbytes(5)])
            part = part[:start] + patch + part[start + rng.choice([len(patch), 1, 99]) :]
            # Most keep a true length, so that the damage gets past the framing.
            parts[at] = message(part[:1], part[5:]) if how < 0.85 and part[0:1].isalpha() else part
    return b"".join(parts)


async def test_damaged_messages(fleet, serve, caplog):
    made = await fleet()
    served = await serve(made.executor, max_message_size="1MB")
    seen = set()
    for seed in share(range(10_000), 50, "messages"):
        rng = random.Random(seed)
        logged_in = rng.random() < 0.8
        async with raw_client(served.dsn, logged_in=logged_in) as client:
            client.send(
                damaged(rng, rng.choice(CONVERSATIONS) if logged_in else LOG_IN), messages.SYNC
            )
            client.writer.write_eof()
            found = sqlstates(await client.replies(until=None))
        assert "XX000" not in found, (seed, caplog.text)
        seen.update(found)
    assert {"08P01", "54000"} <= seen
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
    async with raw_client(served.dsn) as client:
        assert await client.rows("SELECT a FROM t WHERE k = 1") == [["1"]]
