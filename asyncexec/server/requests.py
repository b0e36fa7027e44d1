"""Reads the messages that a client sends. None of their contents can be trusted."""

import struct
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple, TypeVar

from asyncexec.errors import DataError, Error

T = TypeVar("T")

QUERY, PARSE, BIND, DESCRIBE, EXECUTE, CLOSE, FLUSH, SYNC, TERMINATE = b"QPBDECHSX"
FUNCTION_CALL, PASSWORD, COPY_DATA, COPY_DONE, COPY_FAIL = b"Fpdcf"
STATEMENT, PORTAL = b"SP"  # what Describe and Close are about

_INT16, _INT32 = struct.Struct("!H"), struct.Struct("!i")
_MAX_KEPT_BYTES = 200


class ProtocolViolation(Error):
    """A client has sent what the protocol does not allow."""

    default_code = "08P01"


class Parse(NamedTuple):
    name: str
    sql: str
    parameter_oids: tuple[int, ...]  # there may be fewer than parameters; 0 leaves one open


class Bind(NamedTuple):
    portal: str
    statement: str
    values: list[bytes | None]
    in_binary: tuple[bool, ...]  # for each value
    result_formats: tuple[bool, ...]  # none, one for all the columns, or one for each


class Execute(NamedTuple):
    portal: str
    max_rows: int  # 0 for all


class Target(NamedTuple):
    """What Describe or Close is about."""

    is_portal: bool
    name: str


class Fields:
    """Takes a message's fields one after another."""

    __slots__ = ("_at", "_body")

    def __init__(self, body: bytes) -> None:
        self._body, self._at = body, 0

    @property
    def remain(self) -> bool:
        return self._at < len(self._body)

    def take(self, size: int) -> bytes:
        start, self._at = self._at, self._at + size
        if size < 0 or self._at > len(self._body):
            raise _too_short()
        return self._body[start : self._at]

    def count(self) -> int:
        return int(_INT16.unpack(self.take(2))[0])

    def int32(self) -> int:
        return int(_INT32.unpack(self.take(4))[0])

    def text(self) -> str:
        if (end := self._body.find(0, self._at)) < 0:
            raise ProtocolViolation("invalid string in message")
        raw, self._at = self._body[self._at : end], end + 1
        try:
            return raw.decode()
        except UnicodeDecodeError as error:
            raise invalid_byte(raw[error.start]) from None

    def value(self) -> bytes | None:
        return None if (size := self.int32()) == -1 else self.take(size)

    def formats(self) -> tuple[bool, ...]:
        count = self.count()
        codes = struct.unpack(f"!{count}H", self.take(2 * count))
        if codes and max(codes) > 1:
            raise DataError(f"unsupported format code: {max(codes)}", sqlstate="22023")
        return tuple(map(bool, codes))

    def end(self) -> None:
        if self.remain:
            raise ProtocolViolation("invalid message format")


def read_text(body: bytes) -> str:
    """Of Query or CopyFail."""
    fields = Fields(body)
    text = fields.text()
    fields.end()
    return text


def read_parse(body: bytes) -> Parse:
    fields = Fields(body)
    name, sql, count = fields.text(), fields.text(), fields.count()
    oids = struct.unpack(f"!{count}I", fields.take(4 * count))
    fields.end()
    return Parse(name, sql, oids)


def read_bind(body: bytes) -> Bind:
    """All but its values are the same from one run of a statement to the next."""
    try:
        at = body.index(0, body.index(0) + 1) + 1
        at += 4 + 2 * int.from_bytes(body[at : at + 2])
        portal, statement, in_binary = _bind_head(body[:at])
        values: list[bytes | None] = []
        for _ in in_binary:
            (size,) = _INT32.unpack_from(body, at)
            start, at = at + 4, at + 4 + (0 if size == -1 else size)
            if not start <= at <= len(body):
                raise _too_short()
            values.append(None if size == -1 else body[start:at])
    except (ValueError, struct.error):
        raise _too_short() from None
    return Bind(portal, statement, values, in_binary, _bind_tail(body[at:]))


def _kept_if_short(read: Callable[[bytes], T]) -> Callable[[bytes], T]:
    kept = lru_cache(maxsize=256)(read)
    return lambda part: kept(part) if len(part) <= _MAX_KEPT_BYTES else read(part)


@_kept_if_short
def _bind_head(part: bytes) -> tuple[str, str, tuple[bool, ...]]:
    fields = Fields(part)
    portal, statement, formats = fields.text(), fields.text(), fields.formats()
    count = fields.count()
    if len(formats) > 1 and len(formats) != count:
        message = f"bind message has {len(formats)} parameter formats but {count} parameters"
        raise ProtocolViolation(message)
    return portal, statement, formats if len(formats) > 1 else (formats or (False,)) * count


@_kept_if_short
def _bind_tail(part: bytes) -> tuple[bool, ...]:
    fields = Fields(part)
    formats = fields.formats()
    fields.end()
    return formats


def invalid_byte(byte: int) -> DataError:
    return DataError(f'invalid byte sequence for encoding "UTF8": {byte:#04x}', sqlstate="22021")


def _too_short() -> ProtocolViolation:
    return ProtocolViolation("insufficient data left in message")


def read_execute(body: bytes) -> Execute:
    fields = Fields(body)
    portal, max_rows = fields.text(), fields.int32()
    fields.end()
    return Execute(portal, max(max_rows, 0))


def read_target(body: bytes) -> Target:
    fields = Fields(body)
    (kind,), name = fields.take(1), fields.text()
    fields.end()
    if kind not in (STATEMENT, PORTAL):
        raise ProtocolViolation(f"invalid message subtype {kind}")
    return Target(kind == PORTAL, name)


def read_parameters(fields: Fields) -> dict[str, str]:
    """Those of a start-up message."""
    parameters = {}
    while name := fields.text():
        parameters[name] = fields.text()
    fields.end()
    return parameters
