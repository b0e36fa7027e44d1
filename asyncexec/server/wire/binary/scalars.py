"""The binary forms that need no server, by `WireType.form`.

A sender takes the text that a server prints. A receiver takes what a client has sent, and gives
text that a server reads alike under any settings.
"""

import math
import re
import struct
import uuid
from collections.abc import Callable
from contextlib import suppress
from ipaddress import ip_address
from typing import Any

from asyncexec.postgres.codec.decoder.contract import CorruptData
from asyncexec.postgres.codec.decoder.plain import numeric_text
from asyncexec.server.requests import Fields, ProtocolViolation
from asyncexec.server.wire.binary import moments
from asyncexec.server.wire.binary.containers import malformed
from asyncexec.server.wire.encodings import decoded
from asyncexec.values.text import interval

Sender = Callable[[str], bytes]
Receiver = Callable[[bytes], str]

_STRINGS = "text varchar bpchar name enum json unknown cstring pg_node_tree".split()
_WHOLE = {"int2": "!h", "int4": "!i", "int8": "!q", "oid": "!I", "xid": "!I", "cid": "!I"}
_WHOLE["xid8"] = "!Q"
_SHAPES = {
    "point": "({},{})",
    "lseg": "[({},{}),({},{})]",
    "box": "({},{}),({},{})",
    "line": "{{{},{},{}}}",
    "circle": "<({},{}),{}>",
}
_COORDINATE = re.compile(r"[^][(){}<>,]+")
# The scale of an infinity is a by-product of how a server stores it.
_SPECIAL_NUMERICS = {"NaN": (0xC000, 0), "Infinity": (0xD000, 32), "-Infinity": (0xF000, 32)}
_ORDINARY_ZEROS = 40
_MAX_SCALE = 0x3FFF
_FAMILIES = {4: 2, 16: 3}  # by the length of an address


def send_numeric(text: str) -> bytes:
    if text in _SPECIAL_NUMERICS:
        return struct.pack("!4xHH", *_SPECIAL_NUMERICS[text])
    whole, _, fraction = text.removeprefix("-").partition(".")
    whole = "0" * (-len(whole) % 4) + whole
    digits = whole + fraction + "0" * (-len(fraction) % 4)
    groups = [int(digits[start : start + 4]) for start in range(0, len(digits), 4)]
    if not (used := [place for place, group in enumerate(groups) if group]):
        return struct.pack("!6xH", len(fraction))
    groups, weight = groups[used[0] : used[-1] + 1], len(whole) // 4 - 1 - used[0]
    head = len(groups), weight, 0x4000 * text.startswith("-"), len(fraction)
    return struct.pack(f"!HhHH{len(groups)}H", *head, *groups)


def implied_digits(numeric: bytes) -> int:
    """Ten bytes can stand for a hundred thousand zeros. This is 0 for any ordinary number."""
    weight, scale = int.from_bytes(numeric[2:4], signed=True), int.from_bytes(numeric[6:8])
    return max(4 * max(weight, 0) + scale - 2 * len(numeric) - _ORDINARY_ZEROS, 0)


def _receive_numeric(data: bytes) -> str:
    _check_size(data, 8 + 2 * int.from_bytes(data[:2]))
    with suppress(CorruptData):
        if int.from_bytes(data[6:8]) <= _MAX_SCALE:
            return numeric_text(data)
    raise malformed('invalid external "numeric" value')


def _check_size(data: bytes, size: int) -> None:
    if len(data) < size:
        raise ProtocolViolation("insufficient data left in message")
    if len(data) > size:
        raise malformed()


def _packed(layout: str, read: Callable[[str], Any]) -> Sender:
    return lambda text: struct.pack(layout, read(text))


def _unpacked(layout: str, write: Callable[..., str]) -> Receiver:
    fields = struct.Struct(layout)

    def receive(data: bytes) -> str:
        if len(data) != fields.size:
            _check_size(data, fields.size)
        return write(*fields.unpack(data))

    return receive


def _float(number: float) -> str:
    if math.isfinite(number):
        return repr(number)
    return "NaN" if math.isnan(number) else "Infinity" if number > 0 else "-Infinity"


def _versioned(data: bytes) -> str:
    if (version := Fields(data).take(1)) != b"\1":
        raise malformed(f"unsupported version number {version[0]}")
    return decoded(data[1:])


def _send_bytea(text: str) -> bytes:
    if text.startswith("\\x"):
        return bytes.fromhex(text[2:])
    return text.encode().decode("unicode_escape").encode("latin-1")


def _send_char(text: str) -> bytes:
    return bytes([int(text[1:], 8)]) if len(text) == 4 else text.encode()[:1] or b"\0"


def _char(byte: int) -> str:
    return f"\\{byte:03o}" if byte > 127 else chr(byte).strip("\0")


def _send_network(text: str, is_cidr: bool) -> bytes:
    address, _, bits = text.partition("/")
    packed = ip_address(address).packed
    size = len(packed)
    return bytes([_FAMILIES[size], int(bits or 8 * size), is_cidr, size]) + packed


def _receive_network(data: bytes) -> str:
    family, bits, _, size = Fields(data).take(4)
    if _FAMILIES.get(size) != family or bits > 8 * size:
        raise malformed('invalid external "inet" value')
    _check_size(data, 4 + size)
    return f"{ip_address(data[4:])}/{bits}"


def _send_bits(text: str) -> bytes:
    size = -(-len(text) // 8)
    return len(text).to_bytes(4) + int(text.ljust(8 * size, "0") or "0", 2).to_bytes(size)


def _receive_bits(data: bytes) -> str:
    if (count := Fields(data).int32()) < 0:
        raise malformed("invalid length in external bit string")
    _check_size(data, 4 + -(-count // 8))
    return f"{int.from_bytes(data[4:]):0{8 * (len(data) - 4)}b}"[:count]


def _send_shape(text: str) -> bytes:
    numbers = [*map(float, _COORDINATE.findall(text))]
    return struct.pack(f"!{len(numbers)}d", *numbers)


def _shape(template: str) -> Receiver:
    return _unpacked(f"!{template.count('{}')}d", lambda *xs: template.format(*map(_float, xs)))


def _send_points(text: str) -> bytes:
    coordinates = _send_shape(text)
    return (len(coordinates) // 16).to_bytes(4) + coordinates


def _receive_points(data: bytes, brackets: str = "()") -> str:
    if (count := Fields(data).int32()) <= 0:
        raise malformed("invalid number of points in external value")
    _check_size(data, 4 + 16 * count)
    points = (f"({_float(x)},{_float(y)})" for x, y in struct.iter_unpack("!dd", data[4:]))
    return brackets[0] + ",".join(points) + brackets[1]


SENDERS: dict[str, Sender] = {
    **dict.fromkeys((*_STRINGS, "xml", "void"), str.encode),
    **dict.fromkeys(("jsonb", "jsonpath"), lambda text: b"\1" + text.encode()),
    **{form: _packed(layout, int) for form, layout in _WHOLE.items()},
    **dict.fromkeys(_SHAPES, _send_shape),
    **dict.fromkeys(("bit", "varbit"), _send_bits),
    **dict.fromkeys(("time", "timetz"), moments.send_time),
    **dict.fromkeys(("macaddr", "macaddr8"), lambda text: bytes.fromhex(text.replace(":", ""))),
    "bool": _packed("?", "t".__eq__),
    "float4": _packed("!f", float),
    "float8": _packed("!d", float),
    "numeric": send_numeric,
    "bytea": _send_bytea,
    "char": _send_char,
    "uuid": lambda text: uuid.UUID(text).bytes,
    "inet": lambda text: _send_network(text, False),
    "cidr": lambda text: _send_network(text, True),
    "poly": _send_points,
    "path": lambda text: bytes([text[0] == "("]) + _send_points(text),
    "tid": lambda text: struct.pack("!IH", *map(int, text[1:-1].split(","))),
    "pg_lsn": lambda text: struct.pack("!II", *(int(half, 16) for half in text.split("/"))),
}
STYLED_SENDERS = {
    "date": moments.send_date,
    "timestamp": moments.send_timestamp,
    "timestamptz": moments.send_timestamp,
}
RECEIVERS: dict[str, Receiver] = {
    **dict.fromkeys(_STRINGS, decoded),
    **dict.fromkeys(("jsonb", "jsonpath"), _versioned),
    **{form: _unpacked(layout, str) for form, layout in _WHOLE.items()},
    **{form: _shape(template) for form, template in _SHAPES.items()},
    **dict.fromkeys(("bit", "varbit"), _receive_bits),
    **dict.fromkeys(("inet", "cidr"), _receive_network),
    "bool": _unpacked("?", lambda value: "true" if value else "false"),
    "float4": _unpacked("!f", _float),
    "float8": _unpacked("!d", _float),
    "numeric": _receive_numeric,
    "bytea": lambda data: "\\x" + data.hex(),
    "char": _unpacked("B", _char),
    "uuid": _unpacked("16s", lambda data: str(uuid.UUID(bytes=data))),
    "date": _unpacked("!i", moments.date_text),
    "time": _unpacked("!q", moments.time_text),
    "timetz": _unpacked("!qi", moments.timetz_text),
    "timestamp": _unpacked("!q", moments.timestamp_text),
    "timestamptz": _unpacked("!q", moments.timestamptz_text),
    "interval": _unpacked("!qii", lambda time, days, months: interval(months, days, time)),
    "poly": _receive_points,
    "path": lambda data: _receive_points(data[1:], "()" if any(data[:1]) else "[]"),
    "tid": _unpacked("!IH", "({},{})".format),
    "pg_lsn": _unpacked("!II", "{:X}/{:X}".format),
}
