"""From users' Arrow data to the executor's columns."""

from collections.abc import AsyncGenerator, AsyncIterable, Iterator

import numpy as np
import pyarrow as pa

from asyncexec.errors import DataError, PlanError
from asyncexec.values import buffers, decimals, metadata, types
from asyncexec.values.batch import BATCH_ROWS, Batch, unify_columns
from asyncexec.values.types import Column, Columns, Kind, PgType

_BY_ARROW_TYPE = {
    pa.null(): types.TEXT,
    pa.bool_(): types.BOOL,
    pa.int8(): types.INT2,
    pa.uint8(): types.INT2,
    pa.int16(): types.INT2,
    pa.uint16(): types.INT4,
    pa.int32(): types.INT4,
    pa.uint32(): types.INT8,
    pa.int64(): types.INT8,
    pa.uint64(): types.numeric(20, 0),
    pa.float16(): types.FLOAT4,
    pa.float32(): types.FLOAT4,
    pa.float64(): types.FLOAT8,
    pa.string(): types.TEXT,
    pa.large_string(): types.TEXT,
    pa.string_view(): types.TEXT,
    pa.binary(): types.BYTEA,
    pa.large_binary(): types.BYTEA,
    pa.binary_view(): types.BYTEA,
    pa.date32(): types.DATE,
    pa.date64(): types.DATE,
    pa.month_day_nano_interval(): types.INTERVAL,
}
_BY_EXTENSION_NAME = {"arrow.uuid": types.UUID, "arrow.json": types.JSON}
_BY_ANNOTATION = {t.kind.value: t for t in (types.NUMERIC, types.JSON, types.JSONB)}


class Ingester:
    """Converts the batches of one source, which `source` names in errors."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._schema: pa.Schema | None = None
        self._columns: Columns = ()

    def split(self, data: object) -> Iterator[Batch]:
        """A table or a batch, as at least one batch of bounded size."""
        if not isinstance(data, pa.RecordBatch | pa.Table):
            raise PlanError(
                f"{self._source} gave a {type(data).__name__}, not a pyarrow.RecordBatch"
            )
        if not data.num_rows:
            yield self(pa.RecordBatch.from_pylist([], data.schema))
        for batch in data.to_batches() if isinstance(data, pa.Table) else [data]:
            for start in range(0, batch.num_rows, BATCH_ROWS):
                yield self(
                    batch if batch.num_rows <= BATCH_ROWS else batch[start : start + BATCH_ROWS]
                )

    def __call__(self, batch: pa.RecordBatch) -> Batch:
        if self._schema is None or not batch.schema.equals(self._schema, check_metadata=True):
            self._adopt(batch.schema)
        arrays = []
        for column, array in zip(self._columns, batch.columns, strict=True):
            try:
                arrays.append(ingest(column.type, array))
            except pa.ArrowInvalid as error:
                raise DataError(
                    f'column "{column.name}" of {self._source} holds a value that '
                    f"PostgreSQL's {column.type} cannot: {error}"
                ) from None
        return Batch(self._columns, arrays, batch.num_rows)

    def _adopt(self, schema: pa.Schema) -> None:
        columns = tuple(
            Column(field.name, metadata.annotated_type(field) or _pg_type(field.type))
            for field in schema
        )
        if self._schema is not None:
            columns = unify_columns(self._columns, columns, f"batches of {self._source}")
        self._schema, self._columns = schema, columns


async def ingested(source: AsyncIterable[object], name: str) -> AsyncGenerator[Batch, None]:
    """Closes a `source` that can be closed."""
    ingester = Ingester(name)
    iterator = aiter(source)
    try:
        async for data in iterator:
            for batch in ingester.split(data):
                yield batch
    finally:
        if close := getattr(iterator, "aclose", None):
            await close()


def stored_type(field: pa.Field) -> PgType:
    """For a column of a file, whose metadata is not trusted to name a type."""
    annotated = _BY_ANNOTATION.get(metadata.annotated_kind(field) or "")
    if annotated is not None and field.type in (pa.string(), pa.large_string()):
        return annotated
    found = _pg_type(field.type)
    if found.kind is Kind.ARROW and pa.types.is_decimal(field.type):
        return types.NUMERIC
    return types.JSON if found.kind is Kind.ARROW and pa.types.is_nested(field.type) else found


def _pg_type(arrow: pa.DataType) -> PgType:
    if isinstance(arrow, pa.BaseExtensionType):
        known = _BY_EXTENSION_NAME.get(arrow.extension_name)
    else:
        known = _BY_ARROW_TYPE.get(arrow)
    if known:
        return known
    if pa.types.is_dictionary(arrow):
        return _pg_type(arrow.value_type)
    if pa.types.is_decimal(arrow) and 0 <= arrow.scale <= arrow.precision:
        return types.numeric(arrow.precision, arrow.scale)
    if pa.types.is_timestamp(arrow):
        return types.TIMESTAMP if arrow.tz is None else types.TIMESTAMPTZ
    if pa.types.is_time(arrow):
        return types.TIME
    if pa.types.is_duration(arrow):
        return types.INTERVAL
    if pa.types.is_fixed_size_binary(arrow):
        return types.BYTEA
    if isinstance(arrow, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        element = _pg_type(arrow.value_type)
        if element.kind not in (Kind.ARRAY, Kind.ARROW):
            return types.array_of(element)
    return PgType(Kind.ARROW, str(arrow), arrow=arrow)


def ingest(pg_type: PgType, array: pa.Array) -> pa.Array:
    if array.type == pg_type.storage:
        return array
    if pa.types.is_dictionary(array.type):
        return ingest(pg_type, array.dictionary).take(array.indices)
    if isinstance(array, pa.ExtensionArray):
        return ingest(pg_type, array.storage)
    if pg_type.element is not None:
        lists = buffers.list_of(ingest(pg_type.element, array.flatten()), array)
        plain_shapes = pa.repeat(b"", len(array))
        fields = list(pg_type.storage)
        return pa.StructArray.from_arrays(
            [lists, plain_shapes], fields=fields, mask=lists.is_null()
        )
    if pg_type.kind is Kind.NUMERIC:
        return decimals.to_text(array)
    if pg_type.kind is Kind.INTERVAL:
        return _ingest_interval(array)
    return array.cast(pg_type.storage)


def _ingest_interval(array: pa.Array) -> pa.Array:
    if pa.types.is_duration(array.type):
        fields = np.zeros(len(array), buffers.INTERVAL_FIELDS)
        fields["time"] = buffers.numbers(array.cast(pa.duration("us")), np.int64)
    else:
        fields = buffers.numbers(array, buffers.INTERVAL_FIELDS).copy()
        if (fields["time"] % 1000).any():
            raise pa.ArrowInvalid("it is finer than a microsecond")
        fields["time"] //= 1000
    return buffers.from_numbers(fields, types.INTERVAL.storage, nulls_of=array)
