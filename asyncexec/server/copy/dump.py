"""COPY TO STDOUT: the rows of a query, one to a message, as the client reads them."""

import asyncio
from typing import Protocol

from asyncexec.errors import DataError
from asyncexec.postgres.metadata_query import Description
from asyncexec.server.copy import lines
from asyncexec.server.copy.lines.dialect import BINARY_HEADER, BINARY_TRAILER, bodies
from asyncexec.server.copy.statement import Copy
from asyncexec.server.copy.table import column_list, find_table
from asyncexec.server.replies import message
from asyncexec.server.stream import ClientStream
from asyncexec.server.wire import Codec
from asyncexec.server.wire.binary.containers import sized
from asyncexec.server.wire.rows import PIECE_BYTES
from asyncexec.values.batch import Batch


class Rows(Protocol):
    """Those of the query. Their description may change until the first have come."""

    @property
    def description(self) -> Description: ...

    async def fetch(self) -> Batch | None: ...


async def dump(
    copy: Copy, rows: Rows, codec: Codec, stream: ClientStream, only: tuple[str, ...] | None
) -> int:
    count, dialect, batch = 0, copy.dialect, await rows.fetch()
    signature = await codec.signature(rows.description)
    writer = await codec.writer(signature, (dialect.binary,), only)
    names = [column.name for column in signature.columns]
    quoted = bytes(copy.forced("force_quote", names))
    stream.send(message(b"H", dialect.announced(len(names))))
    if copy.header:
        row = len(names).to_bytes(2) + b"".join(sized(name.encode()) for name in names)
        stream.send(_encoded(lines.join(message(b"D", row), dialect, bytes(len(names))), copy))
    # Clients expect it in the first row's message.
    start = BINARY_HEADER if dialect.binary else b""
    while batch is not None:
        for piece in batch.pieces(PIECE_BYTES):
            data = _encoded(lines.join(await writer.encode(piece), dialect, quoted), copy)
            if start:
                first = next(bodies(data))
                data, start = message(b"d", start + first) + data[5 + len(first) :], b""
            count += piece.num_rows
            stream.send(data)
            await stream.drain()
            await asyncio.sleep(0)
        batch = await rows.fetch()
    if dialect.binary:
        stream.send(message(b"d", start + BINARY_TRAILER))
    stream.send(message(b"c"))
    return count


async def query_of(copy: Copy, codec: Codec, only: tuple[str, ...] | None) -> str:
    if copy.table:
        table = await find_table(copy, codec, only)
        names = column_list([column.name for column in table.columns])
        return f"SELECT {names} FROM {'ONLY ' * table.has_heirs}{copy.table_sql}"
    return copy.query


def _encoded(data: bytes, copy: Copy) -> bytes:
    if copy.codec == "utf-8" or copy.dialect.binary:
        return data
    try:
        return b"".join(message(b"d", line.decode().encode(copy.codec)) for line in bodies(data))
    except UnicodeEncodeError as error:
        raise DataError(
            f'the character "{error.object[error.start]}" has no equivalent in that encoding',
            sqlstate="22P05",
        ) from None
