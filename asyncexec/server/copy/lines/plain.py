"""COPY's formats for machines with no C compiler. It gives the same bytes, slowly."""

import re
from array import array
from itertools import accumulate

from asyncexec.postgres.protocol.messages import read_row
from asyncexec.server.copy.lines.dialect import Dialect, Ending, Mark, Split, bodies
from asyncexec.server.replies import message

_LETTERS = dict(zip(b"\b\t\n\v\f\r", b"btnvfr", strict=True))
_CONTROLS = {letter: control for control, letter in _LETTERS.items()}
_ESCAPE = re.compile(rb"\\(?:([0-7]{1,3})|x([0-9A-Fa-f]{1,2})|(.)|\Z)", re.DOTALL)
_END_MARKER = b"\\."

_Field = tuple[bytes, Mark]


class _Stop(Exception):
    """There is no further whole row. Its arguments are an `Ending`, and the bytes that it takes."""


def join(rows: bytes, dialect: Dialect, quoted: bytes) -> bytes:
    """A CopyData message for each DataRow. `quoted` says of each column whether that is forced."""

    def written(value: bytes | None, forced: int) -> bytes:
        if value is None:
            return dialect.null
        if not dialect.csv:
            escaped = {*_LETTERS, dialect.delimiter, *b"\\"}
            return b"".join(b"\\" * (c in escaped) + bytes([_LETTERS.get(c, c)]) for c in value)
        is_mistakable = value == dialect.null or (value == _END_MARKER and len(quoted) == 1)
        if not (forced or is_mistakable or {dialect.delimiter, dialect.quote, *b"\r\n"} & {*value}):
            return value
        mark, escape = bytes([dialect.quote]), bytes([dialect.escape])
        return mark + b"".join(escape * (c in mark + escape) + bytes([c]) for c in value) + mark

    def line(body: bytes) -> bytes:
        return bytes([dialect.delimiter]).join(map(written, read_row(body), quoted)) + b"\n"

    return b"".join(message(b"d", body if dialect.binary else line(body)) for body in bodies(rows))


def split(data: bytes, dialect: Dialect, newline: bytes, is_last: bool) -> Split:
    """`newline` is that of the lines so far, if there were any."""
    rows: list[list[_Field]] = []
    at, ending = 0, Ending.MORE
    try:
        while at < len(data):
            if dialect.binary:
                row, at = _binary_row(data, at, is_last)
            else:
                row, at, newline = _line(data, at, dialect, newline, is_last)
            rows.append(row)
    except _Stop as stop:
        ending, at = stop.args[0], at + stop.args[1]
    values = [value for row in rows for value, _ in row]
    offsets = array("i", accumulate(map(len, values), initial=0)).tobytes()
    marks = bytes(mark for row in rows for _, mark in row)
    widths = array("i", map(len, rows)).tobytes()
    return Split(at, ending, newline, b"".join(values), offsets, marks, widths)


def _binary_row(data: bytes, at: int, is_last: bool) -> tuple[list[_Field], int]:
    def take(size: int) -> bytes:
        nonlocal at
        if (at := at + size) > len(data):
            raise _Stop(Ending.CUT_SHORT if is_last else Ending.MORE, 0)
        return data[at - size : at]

    row = []
    if (width := int.from_bytes(take(2))) == 0xFFFF:
        raise _Stop(Ending.MARKER, 2)
    for _ in range(width):
        if (size := int.from_bytes(take(4), signed=True)) < -1:
            raise _Stop(Ending.BAD_SIZE, 0)
        row.append((take(max(size, 0)), Mark.NULL if size < 0 else Mark.VALUE))
    return row, at


def _line(
    data: bytes, at: int, dialect: Dialect, newline: bytes, is_last: bool
) -> tuple[list[_Field], int, bytes]:
    if data.startswith(_END_MARKER, at):
        if (following := data[at + 2 : at + 3]) in (b"\r", b"\n") or (is_last and not following):
            raise _Stop(Ending.MARKER, 2)
        if not following:
            raise _Stop(Ending.MORE, 0)
    row = []
    while True:
        field, at = (_csv_field if dialect.csv else _text_field)(data, at, dialect, is_last)
        row.append(field)
        if at == len(data) or data[at] != dialect.delimiter:
            break
        at += 1
    found = data[at : at + 1 + (data.startswith(b"\r\n", at) and newline != b"\r")]
    if not is_last and at + len(found) == len(data) and found in (b"", b"\r"):
        raise _Stop(Ending.MORE, 0)
    if found and newline and found != newline:
        raise _Stop(Ending.STRAY_NEWLINE if found == b"\n" else Ending.STRAY_RETURN, 0)
    return row, at + len(found), newline or found


def _text_field(data: bytes, start: int, dialect: Dialect, _: bool) -> tuple[_Field, int]:
    at = start
    while at < len(data) and data[at] not in (dialect.delimiter, *b"\r\n"):
        if data.startswith(_END_MARKER, at):
            raise _Stop(Ending.STRAY_MARKER, 0)
        at = min(at + 1 + (data[at] == _END_MARKER[0]), len(data))
    if (raw := data[start:at]) == dialect.null:
        return (b"", Mark.NULL), at
    return (_ESCAPE.sub(_unescaped, raw), Mark.VALUE), at


def _unescaped(found: re.Match[bytes]) -> bytes:
    octal, hexadecimal, other = found.groups(b"")
    if octal or hexadecimal:
        return bytes([int(octal or hexadecimal, 8 if octal else 16) & 0xFF])
    return bytes(_CONTROLS.get(byte, byte) for byte in other)


def _csv_field(data: bytes, at: int, dialect: Dialect, is_last: bool) -> tuple[_Field, int]:
    value, inside, was_quoted = bytearray(), False, False
    escaped = (bytes([dialect.quote]), bytes([dialect.escape]))
    while at < len(data) and (inside or data[at] not in (dialect.delimiter, *b"\r\n")):
        if inside and data[at] == dialect.escape and data[at + 1 : at + 2] in escaped:
            at += 1
            value.append(data[at])
        elif data[at] == dialect.quote:
            inside, was_quoted = not inside, True
        else:
            value.append(data[at])
        at += 1
    if inside:
        raise _Stop(Ending.OPEN_QUOTE if is_last else Ending.MORE, 0)
    null = Mark.QUOTED_NULL if was_quoted else Mark.NULL
    return (bytes(value), null if value == dialect.null else Mark.VALUE), at
