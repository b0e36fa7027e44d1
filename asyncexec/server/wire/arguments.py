"""The values of a Bind, as the arguments that a session takes."""

import re
import struct

import numpy as np

from asyncexec.server.wire.binary import containers
from asyncexec.server.wire.binary.converter import Converter, in_a_thread_if_many, items_of
from asyncexec.server.wire.binary.scalars import RECEIVERS, implied_digits
from asyncexec.server.wire.encodings import decoded
from asyncexec.server.wire.types import WireType

# Shards are pruned by the items of a list, and not by an array's text.
_ITEM = r'(?:"(?:[^"\\]|\\.)*+"|(?!(?i:null)[,}])[^\s{}",\\]++)'
_PLAIN_ARRAY = re.compile(rf"\{{{_ITEM}(?:,{_ITEM})*+\}}", re.DOTALL)
_MAX_LISTED_CHARS = 20_000
_PLAIN_HEADER = struct.Struct("!iiIii")
_INTEGERS = {"int2": struct.Struct("!h"), "int4": struct.Struct("!i"), "int8": struct.Struct("!q")}
_DIGITS = re.compile(rb"-?\d{1,19}")
_NUMBER = re.compile(rb"-?\d{1,100}(?:\.\d{1,100})?(?:[eE][-+]?\d\d?)?")
_SPELLINGS = {
    **dict.fromkeys(("numeric", "float8"), _NUMBER),
    **dict.fromkeys(("text", "varchar", "bpchar", "name"), re.compile(b".*", re.DOTALL)),
    "bool": re.compile(rb"[tf01]|true|false", re.IGNORECASE),
    "uuid": re.compile(rb"[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}", re.IGNORECASE),
}


def is_plain(text: bytes, of: WireType) -> bool | None:
    """Whether it has the usual spelling of its type. None for a type that has many."""
    if of.form in _INTEGERS:
        limit = 1 << 8 * of.length - 1
        return bool(_DIGITS.fullmatch(text)) and -limit <= int(text) < limit
    return bool(spelling.fullmatch(text)) if (spelling := _SPELLINGS.get(of.form)) else None


def from_text(value: bytes, of: WireType) -> object:
    text = decoded(value)
    if of.form == "array" and len(text) <= _MAX_LISTED_CHARS and of.parts[0].delimiter == ",":
        if _PLAIN_ARRAY.fullmatch(text):
            return containers.parse_array(text, ",")[1]
    return text


def from_simple_binary(value: bytes, of: WireType) -> object:
    """None if it takes `from_binary`."""
    if (layout := _INTEGERS.get(of.form)) and len(value) == layout.size:
        return layout.unpack(value)[0]
    if of.form == "bytea":
        return value
    if of.form == "numeric" and implied_digits(value):
        return None
    receive = RECEIVERS.get(of.form)
    return receive and receive(value)


async def from_binary(value: bytes, of: WireType, converter: Converter) -> object:
    if of.form != "array":
        return (await converter.to_text([value], of))[0]
    [item] = of.parts
    if (numbers := _integers(value, item)) is not None:
        return numbers
    dimensions, values = await in_a_thread_if_many(len(value) // 8, lambda: items_of(value, item))
    texts = await converter.to_text(values, item)
    if dimensions == [(len(texts), 1)] and item.delimiter == ",":
        return texts
    return containers.print_array(dimensions, texts, item.delimiter)


def _integers(array: bytes, item: WireType) -> list[int] | None:
    """Those of a plain array with no NULL, which is how long lists of keys come."""
    if item.form not in _INTEGERS:
        return None
    count, rest = divmod(len(array) - _PLAIN_HEADER.size, 4 + item.length)
    if rest or count < 0 or _PLAIN_HEADER.unpack_from(array) != (1, 0, item.oid, count, 1):
        return None
    fields = np.frombuffer(array, f">i4, >i{item.length}", offset=_PLAIN_HEADER.size)
    return fields["f1"].tolist() if (fields["f0"] == item.length).all() else None
