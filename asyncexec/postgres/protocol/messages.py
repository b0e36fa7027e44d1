"""The messages of the extended query protocol."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from asyncexec.postgres.codec.parameters import Binary, Parameter
from asyncexec.postgres.codec.rope import Payload, Rope

# Replies.
ERROR = ord("E")
READY = ord("Z")
DATA_ROW = ord("D")
ROW_DESCRIPTION = ord("T")
PARAMETER_DESCRIPTION = ord("t")
NO_DATA = ord("n")
EMPTY_QUERY = ord("I")
PORTAL_SUSPENDED = ord("s")
# Parse, Bind, Close and a command are complete.
COMPLETIONS = frozenset(b"123C")
# Parse, Bind and Close complete; the start of a COPY, whose data is on its way already; and
# notices, notifications and settings, which come at any time.
UNREMARKABLE = frozenset(b"123GNAS")

SYNC = b"S\0\0\0\4"
FLUSH = b"H\0\0\0\4"

MAX_PARAMETERS = 65_535
_COPY_MESSAGE_BYTES = 256 << 10

_int16 = struct.Struct("!H").pack
_int32 = struct.Struct("!i").pack
_IN_BINARY = (Binary, Rope)
_FIELD = struct.Struct("!IhIhih")


@dataclass(frozen=True)
class Field:
    """One column of a row description."""

    name: str
    type_oid: int
    typmod: int
    # The table's column that it shows, if it is one.
    table_oid: int = field(default=0, compare=False)
    number: int = field(default=0, compare=False)


def _message(kind: bytes, body: bytes) -> bytes:
    return kind + _int32(len(body) + 4) + body


def parse(name: bytes, sql: str, parameter_oids: Sequence[int] = ()) -> bytes:
    oids = struct.pack(f"!H{len(parameter_oids)}I", len(parameter_oids), *parameter_oids)
    return _message(b"P", b"%b\0%b\0%b" % (name, sql.encode(), oids))


def result_formats(binary: Sequence[bool]) -> bytes:
    return struct.pack(f"!H{len(binary)}H", len(binary), *binary)


def bind(
    portal: bytes, statement: bytes, parameters: Sequence[Parameter] = (), formats: bytes = b"\0\0"
) -> Payload:
    if not parameters:
        return _message(b"B", b"%b\0%b\0\0\0\0\0%b" % (portal, statement, formats))
    count = _int16(len(parameters))
    parts: list[Any] = [portal, b"\0", statement, b"\0", count]
    parts += [b"\0\1" if type(value) in _IN_BINARY else b"\0\0" for value in parameters]
    parts.append(count)
    for value in parameters:
        parts += (_int32(-1),) if value is None else (_int32(len(value)), value)
    parts.append(formats)
    if Rope not in map(type, parameters):
        return _message(b"B", b"".join(parts))
    body = Rope.of(parts)
    return b"B" + _int32(len(body) + 4) + body


def open_portal(
    portal: bytes,
    statement: bytes = b"",
    parameters: Sequence[Parameter] = (),
    formats: bytes = b"\0\0",
) -> bytes:
    """As `bind`, for parameters that are all in memory."""
    message = bind(portal, statement, parameters, formats)
    assert isinstance(message, bytes)
    return message


def describe_statement(name: bytes) -> bytes:
    return _message(b"D", b"S%b\0" % name)


@lru_cache(maxsize=1)
def describe_portal(name: bytes) -> bytes:
    return _message(b"D", b"P%b\0" % name)


@lru_cache(maxsize=16)
def execute(portal: bytes, max_rows: int = 0) -> bytes:
    return _message(b"E", b"%b\0%b" % (portal, _int32(max_rows)))


def close_statement(name: bytes) -> bytes:
    return _message(b"C", b"S%b\0" % name)


def close_portal(name: bytes) -> bytes:
    return _message(b"C", b"P%b\0" % name)


def command(
    sql: str, parameters: Sequence[Parameter] = (), parameter_oids: Sequence[int] = ()
) -> bytes:
    """Run a statement without keeping it. Its rows come as text."""
    return parse(b"", sql, parameter_oids) + open_portal(b"", b"", parameters) + execute(b"")


def beside(statement: bytes, *, closes: bool = True) -> bytes:
    """Run a prepared statement, and leave the unnamed portal as it is.

    Unless it `closes` its own portal, it must be the last to use it in the transaction.
    """
    run = open_portal(b"asyncexec", statement) + execute(b"asyncexec")
    return run + close_portal(b"asyncexec") * closes


def command_beside(sql: str) -> bytes:
    return parse(b"", sql) + beside(b"")


def copy_data(data: bytes) -> bytes:
    """All the data of the COPY that was just executed. After an error the server ignores it."""
    view, step = memoryview(data), _COPY_MESSAGE_BYTES
    pieces = (view[start : start + step] for start in range(0, len(data), step))
    parts = (part for piece in pieces for part in (b"d", _int32(len(piece) + 4), piece))
    return b"".join([*parts, _message(b"c", b"")])


def read_error(body: bytes) -> dict[str, str]:
    return {chr(part[0]): part[1:].decode(errors="replace") for part in body.split(b"\0") if part}


def read_parameter_description(body: bytes) -> tuple[int, ...]:
    return struct.unpack(f"!{int.from_bytes(body[:2])}I", body[2:])


@lru_cache(maxsize=256)
def read_row_description(body: bytes) -> tuple[Field, ...]:
    fields = []
    offset = 2
    for _ in range(int.from_bytes(body[:2])):
        end = body.index(0, offset)
        table_oid, number, type_oid, _, typmod, _ = _FIELD.unpack_from(body, end + 1)
        fields.append(Field(body[offset:end].decode(), type_oid, typmod, table_oid, number))
        offset = end + 1 + _FIELD.size
    return tuple(fields)


def read_text_row(body: bytes) -> list[str | None]:
    return [None if value is None else value.decode() for value in read_row(body)]


def read_row(body: bytes) -> list[bytes | None]:
    values: list[bytes | None] = []
    offset = 2
    for _ in range(int.from_bytes(body[:2])):
        (size,) = struct.unpack_from("!i", body, offset)
        offset += 4
        values.append(None if size < 0 else body[offset : offset + size])
        offset += max(size, 0)
    return values
