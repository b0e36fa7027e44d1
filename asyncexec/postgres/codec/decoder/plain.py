"""The decoder for machines with no C compiler. It gives the same arrays, slowly."""

import struct
from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import pyarrow as pa

from asyncexec.postgres.codec.decoder import contract
from asyncexec.postgres.codec.decoder.contract import CorruptData, ValueOutOfRange
from asyncexec.values.types import (
    DECIMAL_NAN,
    INT32_RANGE,
    INT64_RANGE,
    MICROSECONDS_PER_DAY,
    Kind,
    PgType,
)

_Reader = Callable[[bytes], Any]

_INT32 = struct.Struct("!i")
_NUMERIC_SIGNS = {0x0000: "", 0x4000: "-"}
_NUMERIC_SPECIALS = {0xC000: "NaN", 0xD000: "Infinity", 0xF000: "-Infinity"}
_MAX_NUMERIC_SCALE = 0x3FFF


class _TooLate(Exception):
    pass


class PlainDecoder:
    """See `contract.Decoder`."""

    def __init__(self, types: Sequence[PgType]) -> None:
        self.rows = 0
        self._types = types
        self._readers = [_reader(pg_type) for pg_type in types]
        self._values: list[list[Any]] = [[] for _ in types]
        self._size = 0
        # A numeric's text can be far longer than its bytes on the wire.
        self._expanding = [i for i, t in enumerate(types) if (t.element or t).kind is Kind.NUMERIC]
        self._text_size = 0

    @property
    def full(self) -> bool:
        size = max(self._size, self._text_size)
        return self.rows >= contract.FULL_ROWS or size >= contract.FULL_BYTES

    def feed(self, data: bytes, offset: int) -> int:
        while len(data) - offset >= 5 and data[offset] == ord("D") and not self.full:
            (size,) = _INT32.unpack_from(data, offset + 1)
            if size < 6:
                raise CorruptData("a wrong length")
            end = offset + 1 + size
            if end > len(data):
                break
            try:
                self._read_row(data[offset + 5 : end])
            except (struct.error, UnicodeDecodeError) as error:
                raise CorruptData("a value of another type") from error
            self.rows += 1
            self._size += size
            offset = end
        return offset

    def take(self) -> list[pa.Array]:
        arrays = [_build(*column) for column in zip(self._types, self._values, strict=True)]
        self._values = [[] for _ in self._types]
        self.rows = self._size = self._text_size = 0
        return arrays

    def _read_row(self, row: bytes) -> None:
        if int.from_bytes(row[:2]) != len(self._readers):
            raise CorruptData("a wrong length")
        for position, field in enumerate(_split(row, 2, len(self._readers))):
            try:
                value = None if field is None else self._readers[position](field)
            except _TooLate:
                raise ValueOutOfRange.timestamp(position) from None
            self._values[position].append(value)
        for position in self._expanding:
            if value := self._values[position][-1]:
                texts = [value] if isinstance(value, str) else filter(None, value[0])
                self._text_size += sum(map(len, texts))


def skip_rows(data: bytes, offset: int) -> int:
    while len(data) - offset >= 5 and data[offset] == ord("D"):
        size: int = _INT32.unpack_from(data, offset + 1)[0]
        if not 4 <= size < len(data) - offset:
            break
        offset += 1 + size
    return offset


def _split(data: bytes, offset: int, count: int) -> list[bytes | None]:
    fields: list[bytes | None] = []
    for _ in range(count):
        (size,) = _INT32.unpack_from(data, offset)
        offset += 4
        if not -1 <= size <= len(data) - offset:
            raise CorruptData("a wrong length")
        fields.append(None if size < 0 else data[offset : offset + size])
        offset += max(size, 0)
    if offset != len(data):
        raise CorruptData("a wrong length")
    return fields


def _unpacker(layout: str) -> _Reader:
    unpack = struct.Struct(layout).unpack
    return lambda field: unpack(field)[0]


def _require(condition: bool) -> None:
    if not condition:
        raise CorruptData("a value of another type")


def _bool(field: bytes) -> bool:
    _require(field in (b"\0", b"\1"))
    return field == b"\1"


def _date(field: bytes) -> int:
    days: int = _INT32.unpack(field)[0]
    if days in INT32_RANGE:
        return days
    days += contract.DAYS_FROM_1970_TO_2000
    _require(days < INT32_RANGE[1])
    return days


def _timestamp(field: bytes) -> int:
    moment: int = struct.unpack("!q", field)[0]
    if moment in INT64_RANGE:
        return moment
    moment += contract.MICROSECONDS_FROM_1970_TO_2000
    if moment >= INT64_RANGE[1]:
        raise _TooLate
    return moment


def _time(field: bytes) -> int:
    microseconds: int = struct.unpack("!q", field)[0]
    _require(0 <= microseconds <= MICROSECONDS_PER_DAY)
    return microseconds


def _interval(field: bytes) -> bytes:
    return struct.pack("=iiq", *reversed(struct.unpack("!qii", field)))


def _jsonb(field: bytes) -> str:
    _require(field[:1] == b"\1")
    return field[1:].decode()


def _numeric_parts(field: bytes) -> tuple[int, int, str, str]:
    """The sign's code, the scale, and the digits before and after the point."""
    count, weight, sign, scale = struct.unpack_from("!HhHH", field)
    groups = struct.unpack(f"!{count}H", field[8:])
    _require(max(groups, default=0) <= 9999)
    digits = "0000" * (-weight - 1) + "".join(f"{group:04}" for group in groups)
    point = 4 * max(weight + 1, 0)
    return sign, scale, digits[:point].ljust(point, "0").lstrip("0"), digits[point:]


def numeric_text(field: bytes) -> str:
    sign, scale, whole, fraction = _numeric_parts(field)
    if sign in _NUMERIC_SPECIALS:
        return _NUMERIC_SPECIALS[sign]
    _require(sign in _NUMERIC_SIGNS and scale <= _MAX_NUMERIC_SCALE)
    text = _NUMERIC_SIGNS[sign] + (whole or "0")
    return f"{text}.{fraction[:scale].ljust(scale, '0')}" if scale else text


def _decimal(precision: int, scale: int, field: bytes) -> bytes:
    sign, _, whole, fraction = _numeric_parts(field)
    if _NUMERIC_SPECIALS.get(sign) == "NaN":
        value = DECIMAL_NAN
    else:
        _require(sign in _NUMERIC_SIGNS and len(whole) + scale <= precision)
        _require(not fraction[scale:].strip("0"))
        value = int(f"{_NUMERIC_SIGNS[sign]}0{whole}{fraction[:scale].ljust(scale, '0')}")
    return value.to_bytes(16, "little", signed=True)


def _array(read_item: _Reader, field: bytes) -> tuple[list[Any], bytes]:
    dimensions, _, _ = struct.unpack_from("!iii", field)
    _require(0 <= dimensions <= contract.MAX_ARRAY_DIMENSIONS)
    bounds = struct.unpack_from(f"!{2 * dimensions}i", field, 12)
    _require(min(bounds[::2], default=1) > 0)
    start = 12 + 8 * dimensions
    fields = _split(field, start, prod(bounds[::2]) if dimensions else 0)
    items = [None if item is None else read_item(item) for item in fields]
    return items, b"" if bounds[1:] == (1,) else field[12:start]


_READERS: dict[Kind, _Reader] = {
    Kind.BOOL: _bool,
    Kind.INT2: _unpacker("!h"),
    Kind.INT4: _unpacker("!i"),
    Kind.INT8: _unpacker("!q"),
    Kind.OID: _unpacker("!I"),
    Kind.FLOAT4: _unpacker("!f"),
    Kind.FLOAT8: _unpacker("!d"),
    Kind.NUMERIC: numeric_text,
    Kind.BYTEA: bytes,
    Kind.DATE: _date,
    Kind.TIME: _time,
    Kind.TIMESTAMP: _timestamp,
    Kind.TIMESTAMPTZ: _timestamp,
    Kind.INTERVAL: _interval,
    Kind.UUID: _unpacker("16s"),
    Kind.JSONB: _jsonb,
}


def _reader(pg_type: PgType) -> _Reader:
    if pg_type.element is not None:
        return partial(_array, _reader(pg_type.element))
    if pg_type.kind is Kind.DECIMAL:
        assert pg_type.precision is not None and pg_type.scale is not None
        return partial(_decimal, pg_type.precision, pg_type.scale)
    return _READERS.get(pg_type.kind, bytes.decode)


def _build(pg_type: PgType, values: list[Any]) -> pa.Array:
    if pg_type.kind is Kind.DECIMAL:
        return pa.array(values, pa.binary(16)).view(pg_type.storage)
    if pg_type.element is None:
        return pa.array(values, pg_type.storage)
    offsets = [0]
    items: list[Any] = []
    for value in values:
        items.extend(value[0] if value else ())
        offsets.append(len(items))
    shapes = pa.array([value and value[1] for value in values], pa.binary())
    nulls = shapes.is_null()
    lists = pa.ListArray.from_arrays(offsets, _build(pg_type.element, items), mask=nulls)
    return pa.StructArray.from_arrays([lists, shapes], fields=list(pg_type.storage), mask=nulls)
