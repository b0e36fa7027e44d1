"""Arrow data from outside, as values of the PostgreSQL type that is nearest to its own."""

import json
from itertools import islice, pairwise
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asyncexec.errors import DataError, UnsupportedError
from asyncexec.kernels.casts import NUMBERS
from asyncexec.values import arrays, buffers, decimals, layouts, types
from asyncexec.values.batch import Vector
from asyncexec.values.ingest import ingest, stored_type
from asyncexec.values.printing import Style, printed
from asyncexec.values.printing.style import XSD
from asyncexec.values.text import to_texts
from asyncexec.values.types import MICROSECONDS_PER_DAY, Kind, PgType

T = TypeVar("T")

_FIRST_DAY, _LAST_DAY = -2_440_588, 2_145_042_905  # 4714 BC and 5874897 AD
_MICROSECONDS_PER_TICK = {"s": 10**6, "ms": 10**3, "us": 1}
_LISTS = pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray
_LIST_VIEWS = pa.ListViewArray | pa.LargeListViewArray
_AS_TO_JSON = Style(dates=XSD)
_quoted = json.JSONEncoder(ensure_ascii=False).encode


def natural(array: pa.Array, pg_type: PgType) -> Vector:
    """`pg_type` is its `stored_type`, or json for a list."""
    if pa.types.is_dictionary(array.type):
        array = layouts.plain(array).dictionary_decode()
    arrow = array.type
    if pg_type.kind is Kind.ARROW:
        raise UnsupportedError(f"Arrow's {arrow} has no counterpart in PostgreSQL")
    if pg_type.kind is Kind.JSON and pa.types.is_nested(arrow):
        texts = pa.array(_json_texts(array), pa.string(), mask=~buffers.valid(array))
        return Vector(pg_type, texts)
    if pg_type.element is not None and isinstance(array, _LISTS):
        array = buffers.list_of(natural(array.flatten(), pg_type.element).array, array)
    elif getattr(arrow, "unit", None) == "ns":  # which PostgreSQL would round too
        whole, rest = np.divmod(buffers.numbers(array, np.int64), 1000)
        coarse = pa.duration("us") if pa.types.is_duration(arrow) else pg_type.storage
        array = buffers.from_numbers(whole + (rest >= 500), coarse, nulls_of=array)
    elif pa.types.is_timestamp(arrow) or pa.types.is_date32(arrow):
        array = _moments(array, pg_type)
    elif pa.types.is_decimal(arrow) and arrow.scale < 0:
        array = decimals.to_text(array.cast(pa.decimal256(types.MAX_DECIMAL256_DIGITS, 0)))
    array = ingest(pg_type, array)
    if array.type == pa.string():
        try:
            array.validate(full=True)
        except pa.ArrowInvalid:
            raise DataError("it holds text that is not UTF-8", sqlstate="22021") from None
    elif pg_type.kind is Kind.TIME:
        ticks = buffers.numbers(array, np.int64)
        if ticks.min(initial=0) < 0 or ticks.max(initial=0) > MICROSECONDS_PER_DAY:
            raise DataError("time out of range", sqlstate="22008")
    return Vector(pg_type, array)


def array_literals(array: pa.Array) -> list[str | None] | None:
    """Lists of lists, as the text of arrays of several dimensions. None for anything else."""

    def nested(values: pa.Array) -> list[object]:
        if not isinstance(values, _LISTS):
            return [*to_texts(_leaves(values))]
        parts = zip(_split(nested(values.flatten()), values), buffers.valid(values), strict=True)
        return [items if present else None for items, present in parts]

    if not isinstance(array, _LISTS):
        return None
    return [arrays.literal(items) if isinstance(items, list) else None for items in nested(array)]


def _moments(array: pa.Array, pg_type: PgType) -> pa.Array:
    """DuckDB's infinities are the greatest integer and its negative, in any unit."""
    ticks = buffers.numbers(array, f"i{array.type.byte_width}")
    limits = np.iinfo(ticks.dtype)
    if pg_type.kind is Kind.DATE:
        factor, first, last = 1, _FIRST_DAY, _LAST_DAY
    else:
        factor = _MICROSECONDS_PER_TICK[array.type.unit]
        first, last = _FIRST_DAY * MICROSECONDS_PER_DAY // factor, limits.max // factor
    if first <= ticks.min(initial=0) and ticks.max(initial=0) <= last:
        return array
    early, late = ticks <= -limits.max, ticks == limits.max
    if not (early | late | ((first <= ticks) & (ticks <= last))).all():
        raise DataError(f"{pg_type} out of range", sqlstate="22008")
    ticks = np.where(early, limits.min, np.where(late, limits.max, ticks * factor))
    return buffers.from_numbers(ticks, pg_type.storage, nulls_of=array)


def _json_texts(array: pa.Array) -> list[str]:
    """Each value as `to_json` would write it."""
    if pa.types.is_dictionary(array.type):
        array = layouts.plain(array).dictionary_decode()
    if isinstance(array, pa.MapArray):
        offsets = array.offsets.to_numpy()
        keys, items = array.values[offsets[0] : offsets[-1]].flatten()
        names = (key if key[0] == '"' else _quoted(key) for key in _json_texts(keys))
        pairs = [f"{name}: {item}" for name, item in zip(names, _json_texts(items), strict=True)]
        bounds = (offsets - offsets[0]).tolist()
        texts = [_braced(pairs[a:b]) for a, b in pairwise(bounds)]
    elif isinstance(array, _LISTS | _LIST_VIEWS):
        texts = [f"[{', '.join(items)}]" for items in _split(_json_texts(array.flatten()), array)]
    elif isinstance(array, pa.StructArray):
        members = [
            [f"{name}: {text}" for text in _json_texts(child)]
            for name, child in zip(map(_quoted, array.type.names), array.flatten(), strict=True)
        ]
        texts = [_braced([member[row] for member in members]) for row in range(len(array))]
    elif pa.types.is_nested(array.type):
        texts = [json.dumps(value, ensure_ascii=False, default=str) for value in array.to_pylist()]
    else:
        return _json_leaves(_leaves(array))
    present = buffers.valid(array).tolist()
    return [text if ok else "null" for text, ok in zip(texts, present, strict=True)]


def _json_leaves(vector: Vector) -> list[str]:
    kind = vector.type.kind
    texts = vector.array.cast(pa.string()) if kind is Kind.BOOL else printed(vector, _AS_TO_JSON)
    if kind in NUMBERS:
        quoted = pc.binary_join_element_wise('"', texts, '"', "")
        texts = pc.if_else(decimals.special_mask(texts), quoted, texts)
    elif kind not in (Kind.BOOL, Kind.JSON):
        return ["null" if text is None else _quoted(text) for text in texts.to_pylist()]
    found: list[str] = texts.fill_null("null").to_pylist()
    return found


def _leaves(array: pa.Array) -> Vector:
    return natural(array, stored_type(pa.field("", array.type)))


def _split(items: list[T], lists: pa.Array) -> list[list[T]]:
    remaining = iter(items)
    return [list(islice(remaining, n)) for n in lists.value_lengths().fill_null(0).to_pylist()]


def _braced(members: list[str]) -> str:
    return "{" + ", ".join(members) + "}"
