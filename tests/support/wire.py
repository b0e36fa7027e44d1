"""The very bytes that a statement gives, through the server and from PostgreSQL itself."""

from contextlib import asynccontextmanager
from typing import NamedTuple
from unittest.mock import patch

from scramp.core import IterationCount

from asyncexec.postgres.protocol import messages
from tests.support.raw_client import query, raw_client, sqlstates


class Answer(NamedTuple):
    error: str | None
    parameters: tuple
    fields: tuple
    rows: list


@asynccontextmanager
async def logged_in(dsn):
    """To either. A test's cluster hashes its password only once, to save time."""
    async with raw_client(dsn, logged_in=False) as client:
        with patch.object(IterationCount, "MIN_ITERATION_COUNT", 1):
            await client.log_in(database=client.dsn.path[1:])
        yield client


async def answer(client, sql, parameters=(), oids=(), *, binary=False):
    """By the extended protocol. A parameter is in binary if it is a `Binary`."""
    formats = messages.result_formats([binary] if isinstance(binary, bool) else binary)
    client.send(
        messages.parse(b"", sql, oids),
        messages.describe_statement(b""),
        messages.bind(b"", b"", parameters, formats),
        messages.execute(b""),
        messages.SYNC,
    )
    return _read(await client.replies())


async def simple_answer(client, sql):
    client.send(query(sql))
    return _read(await client.replies())


def _read(replies):
    if errors := sqlstates(replies):
        print(dict(replies)[b"E"][:300])  # which pytest shows if the test fails
        return Answer(errors[0], (), (), [])
    last = dict(replies)
    return Answer(
        None,
        messages.read_parameter_description(last.get(b"t", b"")),
        messages.read_row_description(last.get(b"T", b"")),
        [messages.read_row(body) for kind, body in replies if kind == b"D"],
    )
