"""COPY FROM STDIN: a client's data becomes the batches that `executor.copy` would be given."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

import pyarrow as pa

from asyncexec.errors import Error, UnsupportedError
from asyncexec.server import requests
from asyncexec.server.copy.binary_values import as_arrow
from asyncexec.server.copy.condition import Condition
from asyncexec.server.copy.keys import key_of, with_plain_keys
from asyncexec.server.copy.reader import RowReader
from asyncexec.server.copy.statement import Copy
from asyncexec.server.copy.table import column_list, find_table
from asyncexec.server.replies import message
from asyncexec.server.stream import ClientStream, Hangup
from asyncexec.server.wire import Codec
from asyncexec.session.session import ExecuteOptions
from asyncexec.session.statement import Statement
from asyncexec.values.feed import Feed


async def load(copy: Copy, codec: Codec, stream: ClientStream, only: tuple[str, ...] | None) -> int:
    table = await find_table(copy, codec, only)
    if not (names := [column.name for column in table.columns]):
        raise UnsupportedError("COPY FROM needs at least one column", sqlstate="0A000")
    reader = RowReader(copy, names, stream.max_message_bytes)
    condition = await Condition.of(copy, table.columns, codec.session, only) if copy.where else None

    async def batches() -> AsyncGenerator[pa.Table, None]:
        # The client is asked for its data only once the statement has its plan and its shards.
        yield pa.table(dict.fromkeys(names, pa.array([], pa.string())))
        stream.send(message(b"G", copy.dialect.announced(len(names))))
        key, is_last = key_of(portal.planned.plan) if portal.planned else None, False
        while not is_last:
            is_last = await _receive(stream, reader)
            if columns := reader.take(is_last=is_last):
                converter = await codec.converter(table.signature, only)
                if copy.dialect.binary:
                    columns = await as_arrow(columns, table.columns, converter)
                rows = pa.table(columns, names=names)
                rows = await condition.filter(rows) if condition else rows
                yield await with_plain_keys(rows, key, table.columns, converter) if key else rows

    async with aclosing(batches()) as source:
        statement = Statement(f"COPY {copy.table_sql} ({column_list(names)}) FROM STDIN", only)
        portal = codec.session.bind(statement, (), ExecuteOptions(data=(feed := Feed(source))))
        await feed.open()
        outcome = await portal.collect()
    return outcome.changed_rows or 0


async def _receive(stream: ClientStream, reader: RowReader) -> bool:
    """Until the reader has enough to work on. Tells whether the data has ended."""
    while not reader.is_full:
        if not stream.has_input:
            stream.flush()
            await stream.next_kind()  # which does not wait for ever
        kind, body = await stream.receive()
        if kind == requests.COPY_DATA:
            reader.add(body)
        elif kind == requests.COPY_DONE:
            return True
        elif kind == requests.COPY_FAIL:
            raise Error(f"COPY from stdin failed: {requests.read_text(body)}", sqlstate="57014")
        elif kind not in (requests.FLUSH, requests.SYNC):
            complaint = f"unexpected message type {kind:#04x} during COPY from stdin"
            raise Hangup(requests.ProtocolViolation(complaint))
    return False
