"""Chooses how to print a column, and prints the types that need no file of their own."""

import binascii
import re
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa

from asyncexec.values import arrays, buffers, decimals
from asyncexec.values.batch import Vector
from asyncexec.values.printing import moments
from asyncexec.values.printing.fixed import Part, side_by_side
from asyncexec.values.printing.floats import print_floats
from asyncexec.values.printing.intervals import print_interval
from asyncexec.values.printing.patching import one_by_one
from asyncexec.values.printing.style import Style
from asyncexec.values.types import Kind

_NEEDS_QUOTES_IN_AN_ARRAY = re.compile(r'\A(null)?\Z|[{},"\\ \t\n\r\v\f]', re.IGNORECASE | re.ASCII)
_ESCAPED_BYTES = [
    "\\\\" if byte == ord("\\") else chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}"
    for byte in range(256)
]
_BOOLEANS = np.frombuffer(b"ft", "V1")


def printed(vector: Vector, style: Style) -> pa.Array:
    """An array of strings, with NULL for NULL."""
    pg_type, array = vector
    if array.null_count == len(array):
        return pa.nulls(len(array), pa.string())
    match pg_type.kind:
        case Kind.BOOL:
            return side_by_side([_BOOLEANS.take(buffers.is_true(array).view(np.uint8))], array)
        case Kind.FLOAT4 | Kind.FLOAT8:
            return print_floats(array, style.extra_float_digits)
        case Kind.DECIMAL:
            return decimals.to_text(array)
        case Kind.BYTEA if style.bytea == "hex":
            return one_by_one(array, lambda value: "\\x" + value.hex())
        case Kind.BYTEA:
            return one_by_one(array, lambda value: "".join(_ESCAPED_BYTES[b] for b in value))
        case Kind.UUID:
            return print_uuids(array)
        case Kind.DATE:
            return moments.print_dates(array, style)
        case Kind.TIME:
            return moments.print_times(array)
        case Kind.TIMESTAMP | Kind.TIMESTAMPTZ:
            return moments.print_timestamps(array, style, zoned=pg_type.kind is Kind.TIMESTAMPTZ)
        case Kind.INTERVAL:
            return one_by_one(array, partial(print_interval, style=style.intervals))
        case Kind.ARRAY:
            nested = arrays.nested(vector, lambda items: printed(items, style).to_pylist())
            return pa.array([_array(*value) for value in nested], pa.string())
        case Kind.ARROW:
            return pa.array([v if v is None else str(v) for v in array.to_pylist()], pa.string())
    return array.cast(pa.string())


def text_bytes(texts: pa.Array) -> pa.Buffer:
    """All the strings of an array, end to end."""
    _, offsets, data = texts.buffers()
    if not len(texts) or data is None:
        return pa.py_buffer(b"")
    ends = np.frombuffer(offsets, np.int32, len(texts) + 1, texts.offset * 4)
    return data[int(ends[0]) : int(ends[-1])]


def print_uuids(array: pa.Array) -> pa.Array:
    pairs = buffers.numbers(array, buffers.DECIMAL_WORDS).view(">u2").reshape(-1, 8)
    a, b, c, d, e, f, g, h = _hex_of_pairs().take(pairs).T
    return side_by_side([a, b, b"-", c, b"-", d, b"-", e, b"-", f, g, h], array)


@cache
def _hex_of_pairs() -> Part:
    return np.frombuffer(binascii.hexlify(np.arange(1 << 16, dtype=">u2").data), np.uint32)


def _array(items: list[Any] | None, dimensions: arrays.Dimensions) -> str | None:
    if items is None:
        return None
    if all(lower == 1 for _, lower in dimensions):
        return _item(items)
    bounds = "".join(f"[{lower}:{lower + length - 1}]" for length, lower in dimensions)
    return f"{bounds}={_item(items)}"


def _item(item: list[Any] | str | None) -> str:
    if item is None:
        return "NULL"
    if isinstance(item, list):
        return "{" + ",".join(map(_item, item)) + "}"
    if _NEEDS_QUOTES_IN_AN_ARRAY.search(item):
        return '"' + item.replace("\\", "\\\\").replace('"', '\\"') + '"'
    return item
