"""Takes arrays, records and ranges apart and puts them together, in text and in binary.

The text that is read here is as a server prints it. The binary forms come from clients.
"""

import re
import struct
from collections.abc import Sequence
from math import prod
from typing import Any

from asyncexec.errors import DataError, ResourceError
from asyncexec.server.requests import Fields, ProtocolViolation
from asyncexec.values.arrays import Dimensions

NULL = b"\xff" * 4
EMPTY, LOWER_INCLUDED, UPPER_INCLUDED, NO_LOWER, NO_UPPER = 1, 2, 4, 8, 16

_MAX_DIMENSIONS = 6
_BOUNDS = re.compile(r"\[(-?\d+):-?\d+\]")
_QUOTED = r'"(?:[^"\\]|\\.|"")*+"'
_MEMBER = re.compile(rf'({_QUOTED}|[^",]*),', re.DOTALL)
_RANGE = re.compile(rf'[\[(](?:{_QUOTED}|[^"\])])*+[\])]', re.DOTALL)
_ESCAPED = re.compile(r'\\(.)|"(")', re.DOTALL)

Texts = list[str | None]
Values = list[bytes | None]


def malformed(what: str = "incorrect binary data format") -> DataError:
    return DataError(what, sqlstate="22P03")


def sized(value: bytes | None) -> bytes:
    return NULL if value is None else len(value).to_bytes(4) + value


def read_dimensions(data: bytes) -> Dimensions:
    return list(struct.iter_unpack("!ii", data))


def parse_array(text: str, delimiter: str) -> tuple[Dimensions, Texts]:
    start = text.index("{")
    depth = len(text) - start - len(text[start:].lstrip("{"))
    lengths, level, items = [0] * depth, -1, Texts()
    pattern = rf"{_QUOTED}|[{{}}]|[^{{}}{re.escape(delimiter)}]+"
    for token in re.findall(pattern, text[start:], re.DOTALL):
        if token == "}":
            level -= 1
            continue
        if level >= 0:
            lengths[level] += 1
        if token == "{":
            level += 1
            lengths[level] = 0
        else:
            items.append(None if token == "NULL" else _unquoted(token))
    lowers = [*map(int, _BOUNDS.findall(text, 0, start))] or [1] * depth
    return list(zip(lengths, lowers, strict=True)), items


def print_array(dimensions: Dimensions, items: Texts, delimiter: str) -> str:
    if not items:
        return "{}"
    parts = ["NULL" if item is None else _quoted(item) for item in items]
    for length, _ in reversed(dimensions):
        groups = (parts[start : start + length] for start in range(0, len(parts), length))
        parts = ["{" + delimiter.join(group) + "}" for group in groups]
    return "".join(f"[{low}:{low + length - 1}]" for length, low in dimensions) + "=" + parts[0]


def send_array(dimensions: Dimensions, items: Values, oid: int) -> bytes:
    bounds = [number for pair in dimensions for number in pair] if items else []
    head = struct.pack(f"!iiI{len(bounds)}i", len(bounds) // 2, None in items, oid, *bounds)
    return head + b"".join(map(sized, items))


def receive_array(data: bytes) -> tuple[Dimensions, int, Values]:
    """Its dimensions, the OID of its items' type, and those."""
    fields = Fields(data)
    depth, flags, oid = struct.unpack("!iiI", fields.take(12))
    if depth > _MAX_DIMENSIONS:
        raise ResourceError(
            f"number of array dimensions ({depth}) exceeds the maximum allowed ({_MAX_DIMENSIONS})",
            sqlstate="54000",
        )
    if depth < 0 or flags not in (0, 1):
        raise malformed("invalid array header")
    dimensions = read_dimensions(fields.take(8 * depth))
    count = prod(length for length, _ in dimensions) if depth else 0
    if any(length < 0 for length, _ in dimensions) or count >= 1 << 27:
        raise ResourceError("array size exceeds the maximum allowed", sqlstate="54000")
    items = [_member(fields) for _ in range(count)]
    _end(fields)
    return dimensions, oid, items


def parse_record(text: str) -> Texts:
    """That of no fields looks like that of one NULL."""
    return [_unquoted(field) if field else None for field in _MEMBER.findall(text[1:-1] + ",")]


def print_record(fields: Sequence[str | None]) -> str:
    return f"({','.join('' if field is None else _quoted(field) for field in fields)})"


def send_record(fields: Sequence[bytes | None], oids: Sequence[int]) -> bytes:
    pairs = (oid.to_bytes(4) + sized(field) for oid, field in zip(oids, fields, strict=True))
    return len(oids).to_bytes(4) + b"".join(pairs)


def receive_record(data: bytes, width: int) -> list[tuple[int, bytes | None]]:
    """Each field, with the OID of its type."""
    fields = Fields(data)
    if (count := fields.int32()) != width:
        raise DataError(f"wrong number of columns: {count}, expected {width}", sqlstate="42804")
    found = [(int.from_bytes(fields.take(4)), _member(fields)) for _ in range(width)]
    _end(fields)
    return found


def parse_range(text: str) -> tuple[int, Texts]:
    """Its flags, and its two bounds."""
    if text == "empty":
        return EMPTY, [None, None]
    lower, upper = bounds = parse_record(text)
    flags = NO_LOWER if lower is None else LOWER_INCLUDED * (text[0] == "[")
    return flags | (NO_UPPER if upper is None else UPPER_INCLUDED * (text[-1] == "]")), bounds


def print_range(flags: int, bounds: Texts) -> str:
    start, end = "[" if flags & LOWER_INCLUDED else "(", "]" if flags & UPPER_INCLUDED else ")"
    return "empty" if flags & EMPTY else start + print_record(bounds)[1:-1] + end


def send_range(flags: int, bounds: Values) -> bytes:
    return bytes([flags]) + b"".join(sized(bound) for bound in bounds if bound is not None)


def receive_range(data: bytes) -> tuple[int, Values]:
    fields = Fields(data)
    [flags] = fields.take(1)
    bounds = [
        None if flags & (EMPTY | missing) else fields.take(fields.int32())
        for missing in (NO_LOWER, NO_UPPER)
    ]
    fields.end()
    return flags, bounds


def parse_multirange(text: str) -> Texts:
    return _RANGE.findall(text)


def print_multirange(ranges: Sequence[Any]) -> str:
    return "{" + ",".join(ranges) + "}"


def send_multirange(ranges: Values) -> bytes:
    return len(ranges).to_bytes(4) + b"".join(map(sized, ranges))


def receive_multirange(data: bytes) -> Values:
    fields = Fields(data)
    ranges: Values = [fields.take(fields.int32()) for _ in range(int.from_bytes(fields.take(4)))]
    fields.end()
    return ranges


def _member(fields: Fields) -> bytes | None:
    size = fields.int32()
    try:
        return None if size == -1 else fields.take(size)
    except ProtocolViolation as error:
        raise malformed(error.message) from None


def _end(fields: Fields) -> None:
    if fields.remain:
        raise malformed()


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _unquoted(token: str) -> str:
    return _ESCAPED.sub(r"\1\2", token[1:-1]) if token[0] == '"' else token
