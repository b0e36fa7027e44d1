"""Arrow data from outside, as the values that a column of some type would hold after an INSERT."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asyncexec.errors import DataError
from asyncexec.kernels import casts, numeric, parsing
from asyncexec.kernels.natural import array_literals, natural
from asyncexec.values import buffers, layouts, types
from asyncexec.values.batch import Vector
from asyncexec.values.printing import Style, printed
from asyncexec.values.text import to_texts
from asyncexec.values.types import (
    FLOATS,
    INT64_RANGE,
    INTEGERS,
    MICROSECONDS_PER_DAY,
    MOMENTS,
    NUMERICS,
    POSTGRES_EPOCH_DAYS,
    STRINGS,
    Kind,
    PgType,
)

_JSON = (Kind.JSON, Kind.JSONB)
_BY_SETTINGS = (*MOMENTS, Kind.TIME, Kind.INTERVAL)
_MICROSECOND_DIGITS = 6
_POSTGRES_EPOCH = POSTGRES_EPOCH_DAYS * MICROSECONDS_PER_DAY
_VARLENA_HEADER = 4  # which the modifier of a character type counts
# Text that starts with one of these marks is to be read as its type, and then cast.
_MARKS = {Kind.TIMESTAMPTZ: 1, Kind.TIMESTAMP: 2, Kind.TIME: 3, Kind.INTERVAL: 4}


class NeedsParsing(Exception):
    """Only a server can make values of these `texts`."""

    def __init__(self, texts: pa.Array) -> None:
        self.texts = texts


@dataclass(frozen=True)
class Target:
    """A column that is to be filled."""

    name: str
    type: PgType
    modifier: int = -1  # a length, or the digits of a second
    not_null: bool = False
    in_utc: bool = False  # TimeZone is UTC, so a time with no zone needs no server
    settings: str = ""  # those by which a server reads a date or a time
    fitted_by_server: bool = False  # only a server knows what its modifier does
    has_reading: bool = False  # what needs parsing goes through `reading`, and not a plain cast

    def convert(self, array: pa.Array, source: PgType) -> pa.Array:
        """`source` is the `stored_type` of its field."""
        try:
            if self.type.kind in _JSON and source.element is not None:
                source = types.JSON
            elif self.type.element is not None and source.kind is Kind.JSON:
                if (literals := array_literals(array)) is not None:
                    raise NeedsParsing(pa.array(literals, pa.string()))
            values = self._converted(natural(array, source), self.type)
            if self.fitted_by_server and values.null_count < len(values):
                raise NeedsParsing(pa.array(to_texts(Vector(self.type, values)), pa.string()))
            return self.finish(values)
        except pa.ArrowInvalid as error:
            raise DataError(f"no room in {self.type}: {error}", sqlstate="22003") from None

    def convert_bound(self, array: pa.Array, source: PgType) -> pa.Array:
        """A least or greatest value, which may be cut short, or a meaningless NaN."""
        if source.kind is Kind.TEXT:
            texts = natural(array, source).array
            if self.modifier < 0:
                return texts
            return pc.utf8_slice_codeunits(texts, 0, self.modifier - _VARLENA_HEADER)
        if source.kind in FLOATS:
            array = pc.if_else(pc.is_nan(array), None, array)
        return self.convert(array, source)

    @property
    def signature(self) -> str:
        """Equal for targets that make the same of every value."""
        zone = self.settings if self.type.kind in (*_BY_SETTINGS, *STRINGS) else ""
        return f"{self.type.kind} {self.type.precision} {self.type.scale} {self.modifier} {zone}"

    def reading(self, text: str, type_name: str) -> str:
        """The SQL by which a server makes a value of the `text` of a `NeedsParsing`."""
        brackets = "" if self.type.element is None else "[]"
        cases = "".join(
            f" WHEN {mark} THEN pg_catalog.substr({text}, 2)::pg_catalog.{kind.name.lower()}"
            f"{brackets}::{type_name}"
            for kind, mark in _MARKS.items()
            if self._is_cast_by_server(kind)
        )
        plain = f"{text}::{type_name}"
        return f"CASE pg_catalog.ascii({text}){cases} ELSE {plain} END" if cases else plain

    def _is_cast_by_server(self, source: Kind) -> bool:
        """Whether settings say what it becomes, and reading its text as the type would not do."""
        kind = (self.type.element or self.type).kind
        if not self.has_reading:
            return False
        if source is Kind.TIMESTAMPTZ and kind in (Kind.DATE, Kind.TIMESTAMP):
            return not self.in_utc
        if source in (Kind.TIMESTAMP, Kind.TIMESTAMPTZ) and kind is Kind.TIME:
            return True
        return source in _MARKS and kind in STRINGS

    def _for_server(self, vector: Vector) -> NeedsParsing:
        texts = pa.array(to_texts(vector), pa.string())
        if self._is_cast_by_server(kind := (vector.type.element or vector.type).kind):
            texts = pc.binary_join_element_wise(chr(_MARKS[kind]), texts, "")
        return NeedsParsing(texts)

    def is_identity(self, source: PgType | None) -> bool:
        """Whether it leaves every value as it is."""
        same = source is not None and (source.kind, source.scale) == (
            self.type.kind,
            self.type.scale,
        )
        return same and (self.modifier < 0 or self.type.kind is Kind.TEXT)

    def finish(self, array: pa.Array) -> pa.Array:
        """What the modifier does to values of the type."""
        if self.modifier < 0:
            return array
        if self.type.element is not None:
            lists, shapes = array.flatten()
            items = replace(self, type=self.type.element).finish(lists.flatten())
            return _arrays_of(items, lists, shapes, self.type)
        if self.type.kind in STRINGS:
            return self._fit_length(array)
        if self.type.kind in (Kind.TIME, *MOMENTS[1:]) and self.modifier < _MICROSECOND_DIGITS:
            ticks = buffers.numbers(array, np.int64)
            unit = 10 ** (_MICROSECOND_DIGITS - self.modifier)
            # Halves go away from the year 2000, from which PostgreSQL counts.
            down = (ticks < _POSTGRES_EPOCH) & (self.type.kind is not Kind.TIME)
            nearest = (ticks + unit // 2 - down) // unit * unit
            rounded = np.where(np.isin(ticks, INT64_RANGE), ticks, nearest)
            return buffers.from_numbers(rounded, array.type, nulls_of=array)
        return array

    def may_need_parsing(self, source: PgType) -> bool:
        if self.fitted_by_server or (self.type.element is not None and source.element is None):
            return True
        ours, theirs = ((t.element or t).kind for t in (self.type, source))
        if self._is_cast_by_server(theirs):
            return True
        if ours in STRINGS or (ours is theirs and ours is not Kind.NUMERIC):
            return False
        return not (
            ours in casts.NUMBERS and theirs in casts.NUMBERS and theirs is not Kind.NUMERIC
        ) and not self.keeps_order(source)

    def keeps_order(self, source: PgType) -> bool:
        """Whether the least and the greatest of some stored values are still that after it."""
        kind = self.type.kind
        if self.fitted_by_server:
            return False
        if source.kind in MOMENTS and kind in MOMENTS:
            return self.in_utc or (source.kind is Kind.TIMESTAMPTZ) == (kind is Kind.TIMESTAMPTZ)
        if source.kind is Kind.NUMERIC and source.precision is None:
            return False  # it is stored as text
        if source.kind in casts.NUMBERS:
            return kind in casts.NUMBERS
        if source.kind is Kind.TEXT:
            return kind in (Kind.TEXT, Kind.ENUM)  # for an enum, only equality is asked
        if source.kind is Kind.BYTEA:
            return kind in (Kind.BYTEA, Kind.UUID)
        return source.kind is kind and kind in (Kind.BOOL, Kind.UUID, Kind.TIME)

    def _converted(self, vector: Vector, target: PgType) -> pa.Array:
        source, array = vector
        kind = target.kind
        if array.null_count == len(array):
            return pa.nulls(len(array), target.storage)
        if source.kind in STRINGS or (source.kind is Kind.NUMERIC and source.precision is None):
            if source.kind is Kind.NUMERIC and kind in INTEGERS:
                return casts.cast(Vector(source, self._parsed(array, source)), target).array
            return self._parsed(array, target)
        if source.element is not None and target.element is not None:
            return self._array(vector, target)
        if source.element is target.element and self._is_cast_by_server(source.kind):
            raise self._for_server(vector)
        if (
            source.kind is kind
            and source.storage == target.storage
            and not (kind is Kind.NUMERIC and source != target)
        ):
            return array
        if source.kind in casts.NUMBERS and kind in casts.NUMBERS:
            return self._number(vector, target)
        if source.kind in MOMENTS and kind in MOMENTS:
            return self._moment(vector, target)
        if source.kind in _JSON and kind in (*_JSON, *STRINGS):
            return array if kind is not Kind.JSONB else self._parsed(array, target)
        if source.kind is Kind.BYTEA and kind in (Kind.UUID, *STRINGS):
            return (
                array.cast(target.storage)
                if kind is Kind.UUID
                else self._parsed(array.cast(pa.string()), target)
            )
        if source.kind in INTEGERS and kind is Kind.OID:
            return array.cast(target.storage)
        if source.kind in FLOATS and kind in STRINGS:
            return printed(vector, Style())
        if kind in (*STRINGS, Kind.OTHER) and (
            source.kind in casts.NUMBERS
            or source.kind in (Kind.BOOL, Kind.UUID, Kind.DATE)
            or kind is Kind.OTHER
        ):
            return self._parsed(pa.array(to_texts(vector), pa.string()), target)
        raise DataError(f"it is {source}, which cannot be cast to {target}", sqlstate="42804")

    def _parsed(self, texts: pa.Array, target: PgType) -> pa.Array:
        values = parsing.parse(texts, target, in_utc=self.in_utc)
        if values is None:
            raise NeedsParsing(texts)
        return values

    def _array(self, vector: Vector, target: PgType) -> pa.Array:
        assert vector.type.element is not None and target.element is not None
        lists, shapes = vector.array.flatten()
        try:
            items = self._converted(Vector(vector.type.element, lists.flatten()), target.element)
        except NeedsParsing:
            raise self._for_server(vector) from None
        return _arrays_of(items, lists, shapes, target)

    def _number(self, vector: Vector, target: PgType) -> pa.Array:
        if target.kind not in NUMERICS:
            return casts.cast(vector, target).array
        if vector.type.kind in FLOATS:
            vector = casts.cast(vector, types.NUMERIC)
        elif target.kind is Kind.DECIMAL and (fixed := numeric.as_fixed(vector)) is not None:
            if fixed.type.scale <= target.storage.scale:
                return fixed.cast(target.storage)
        texts = numeric.as_texts(vector)
        return texts if target.precision is None else parsing.rounded(texts, target)

    def _moment(self, vector: Vector, target: PgType) -> pa.Array:
        if not self.keeps_order(vector.type):
            if vector.type.kind is Kind.TIMESTAMPTZ and not self.has_reading:
                raise DataError(
                    f"it is timestamptz, which is cast to {target} only if TimeZone is UTC",
                    sqlstate="42804",
                )
            raise self._for_server(vector)
        array = vector.array
        if vector.type.kind is Kind.DATE:
            array = array.cast(types.TIMESTAMP.storage)
        if target.kind is not Kind.DATE:
            return array.view(target.storage)
        days = (buffers.numbers(array, np.int64) // MICROSECONDS_PER_DAY).astype(np.int32)
        return buffers.from_numbers(days, target.storage, nulls_of=array)

    def _fit_length(self, texts: pa.Array) -> pa.Array:
        length = self.modifier - _VARLENA_HEADER
        if (pc.max(pc.binary_length(texts)).as_py() or 0) > length:
            if pc.max(pc.utf8_length(pc.ascii_rtrim(texts, " "))).as_py() > length:
                raise DataError(f"a value is too long for {self.type}({length})", sqlstate="22001")
            texts = pc.utf8_slice_codeunits(texts, 0, length)
        return pc.utf8_rpad(texts, length) if self.type.kind is Kind.BPCHAR else texts


def one_array(column: pa.ChunkedArray) -> pa.Array:
    if column.num_chunks == 1:
        return column.chunk(0)
    if pa.types.is_dictionary(column.type):
        column = column.cast(layouts.plain_type(column.type))
    return column.combine_chunks()


def _arrays_of(items: pa.Array, lists: pa.Array, shapes: pa.Array, pg_type: PgType) -> pa.Array:
    parts = [buffers.list_of(items, lists), shapes]
    return pa.StructArray.from_arrays(parts, fields=list(pg_type.storage), mask=lists.is_null())
