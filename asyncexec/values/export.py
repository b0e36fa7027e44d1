"""From the executor's lossless columns to the Arrow types that users see."""

from collections.abc import AsyncGenerator, AsyncIterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asyncexec.errors import DataError, PlanError
from asyncexec.values import buffers, decimals, metadata
from asyncexec.values.batch import Batch
from asyncexec.values.types import (
    INT32_RANGE,
    INT64_RANGE,
    MAX_DECIMAL128_DIGITS,
    MAX_DECIMAL256_DIGITS,
    MICROSECONDS_PER_DAY,
    Columns,
    Kind,
    PgType,
)

_MAX_INTERVAL_MICROSECONDS = INT64_RANGE[1] // 1000


class _Unrepresentable(Exception):
    """Its argument is the value, in words."""


class Exporter:
    """Converts the batches of one stream. `numeric` is the type for numerics with no scale."""

    def __init__(self, numeric: pa.DataType | None = None) -> None:
        self._numeric = check_numeric_option(numeric)
        self._columns: Columns | None = None
        self._schema = pa.schema([])

    def __call__(self, batch: Batch) -> pa.RecordBatch:
        if batch.columns is not self._columns:
            self._columns = batch.columns
            self._schema = _schema(batch.columns, [self._numeric] * len(batch.columns))
        return _export_batch(batch, self._schema)


async def exported(batches: AsyncIterable[Batch]) -> AsyncGenerator[pa.RecordBatch, None]:
    """The batches that have rows; or if none has, an empty one, which tells the columns."""
    export = Exporter()
    empty: Batch | None = None
    any_rows = False
    async for batch in batches:
        if batch.num_rows:
            any_rows = True
            yield export(batch)
        else:
            empty = batch
    if empty is not None and not any_rows:
        yield export(empty)


def to_table(columns: Columns, batches: Sequence[Batch], numeric: pa.DataType | None) -> pa.Table:
    """A whole result, in which a numeric with no scale is by default the narrowest decimal."""
    check_numeric_option(numeric)
    numerics = [numeric or _narrowest_decimal(i, columns, batches) for i in range(len(columns))]
    schema = _schema(columns, numerics)
    return pa.Table.from_batches([_export_batch(batch, schema) for batch in batches], schema)


def check_numeric_option(numeric: object) -> pa.DataType:
    if numeric is None:
        return pa.string()
    if isinstance(numeric, pa.DataType) and (
        numeric in (pa.string(), pa.float32(), pa.float64()) or pa.types.is_decimal(numeric)
    ):
        return numeric
    raise PlanError(
        f"numeric must be pyarrow.string(), a float type or a decimal type, not {numeric!r}"
    )


def _schema(columns: Columns, numerics: Sequence[pa.DataType]) -> pa.Schema:
    return pa.schema(
        metadata.annotate(name, pg_type, _public_type(pg_type, numeric))
        for (name, pg_type), numeric in zip(columns, numerics, strict=True)
    )


def _public_type(pg_type: PgType, numeric: pa.DataType) -> pa.DataType:
    if pg_type.element is not None:
        return pa.list_(_public_type(pg_type.element, numeric))
    match pg_type.kind:
        case Kind.NUMERIC if pg_type.precision is not None:
            return pa.decimal256(pg_type.precision, pg_type.scale)
        case Kind.NUMERIC:
            return numeric
        case Kind.INTERVAL:
            return pa.month_day_nano_interval()
        case Kind.UUID:
            return pa.uuid()
    return pg_type.storage


def _narrowest_decimal(position: int, columns: Columns, batches: Sequence[Batch]) -> pa.DataType:
    name, pg_type = columns[position]
    base = pg_type.element or pg_type
    if base.kind is not Kind.NUMERIC or base.precision is not None:
        return pa.string()
    whole_digits = scale = 0
    for batch in batches:
        texts = batch.arrays[position]
        if pg_type.element is not None:
            texts = texts.flatten()[0].flatten()
        before, after = decimals.digit_counts(texts)
        # The zero of "0.5" takes no precision.
        before = before - buffers.is_true(pc.starts_with(pc.ascii_ltrim(texts, "-"), "0"))
        whole_digits = max(whole_digits, int(before.max(initial=0)))
        scale = max(scale, int(after.max(initial=0)))
    precision = max(1, whole_digits + scale)
    if precision > MAX_DECIMAL256_DIGITS:
        raise _refusal(name, pg_type, f"numbers that need {precision} digits", "decimal256")
    decimal = pa.decimal128 if precision <= MAX_DECIMAL128_DIGITS else pa.decimal256
    return decimal(precision, scale)


def _export_batch(batch: Batch, schema: pa.Schema) -> pa.RecordBatch:
    if not batch.columns:
        return pa.record_batch([pa.nulls(batch.num_rows)], ["rows"]).select([])
    arrays = []
    for column, array, target in zip(batch.columns, batch.arrays, schema.types, strict=True):
        try:
            arrays.append(_export(column.type, array, target))
        except _Unrepresentable as value:
            raise _refusal(column.name, column.type, str(value), target) from None
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


def _refusal(name: str, pg_type: PgType, value: str, target: object) -> DataError:
    casts = "text or float8" if pg_type.name == "numeric" else "text"
    return DataError(
        f'column "{name}" holds {value}, which Arrow\'s {target} cannot hold',
        hint=f'Cast it to {casts} in the query ("{name}"::text).',
    )


def _export(pg_type: PgType, array: pa.Array, target: pa.DataType) -> pa.Array:
    match pg_type.kind:
        case Kind.DECIMAL if decimals.nan_mask(array).any():
            raise _Unrepresentable("NaN")
        case Kind.NUMERIC if target != pa.string():
            return _export_numeric(array, target)
        case Kind.DATE:
            _refuse_infinities(array, np.int32, INT32_RANGE)
        case Kind.TIMESTAMP | Kind.TIMESTAMPTZ:
            _refuse_infinities(array, np.int64, INT64_RANGE)
        case Kind.TIME if (buffers.numbers(array, np.int64) == MICROSECONDS_PER_DAY).any():
            raise _Unrepresentable("24:00:00")
        case Kind.INTERVAL:
            return _export_interval(array, target)
        case Kind.UUID:
            return pa.ExtensionArray.from_storage(target, array)
        case Kind.ARRAY:
            assert pg_type.element is not None
            lists, shapes = array.flatten()
            if pc.max(pc.binary_length(shapes)).as_py():
                raise _Unrepresentable("an array of several dimensions or not counted from 1")
            items = _export(pg_type.element, lists.flatten(), target.value_type)
            return buffers.list_of(items, lists)
    return array


def _export_numeric(texts: pa.Array, target: pa.DataType) -> pa.Array:
    special = decimals.special_mask(texts)
    if pa.types.is_floating(target):
        floats = texts.cast(target)
        if (buffers.is_true(pc.is_inf(floats)) & ~special).any():
            raise _Unrepresentable("a number too large")
        return floats
    if special.any():
        raise _Unrepresentable(texts[int(special.argmax())].as_py())
    # Arrow's parser wraps around on more digits than its integer holds, so measure them first.
    before, after = decimals.digit_counts(texts)
    widest = pa.decimal256(MAX_DECIMAL256_DIGITS, int(after.max(initial=0)))
    if int(before.max(initial=0)) + max(widest.scale, target.scale) > widest.precision + 1:
        raise _Unrepresentable("a number with too many digits")
    try:
        return texts.cast(widest).cast(target)
    except pa.ArrowInvalid:
        raise _Unrepresentable("a number with too many digits") from None


def _refuse_infinities(
    array: pa.Array, dtype: type[np.integer], infinities: tuple[int, int]
) -> None:
    values = buffers.numbers(array, dtype)
    if values.min(initial=0) == infinities[0] or values.max(initial=0) == infinities[1]:
        raise _Unrepresentable("an infinity")


def _export_interval(array: pa.Array, target: pa.DataType) -> pa.Array:
    fields = buffers.numbers(array, buffers.INTERVAL_FIELDS).copy()
    time = fields["time"]
    if ((time > _MAX_INTERVAL_MICROSECONDS) | (time < -_MAX_INTERVAL_MICROSECONDS)).any():
        raise _Unrepresentable("an interval that is infinite or has over 292 years in hours")
    time *= 1000
    return buffers.from_numbers(fields, target, nulls_of=array)
