"""From an Arrow table to pandas and Polars, sharing its buffers.

Neither can group, sort or print Arrow's uuids and intervals, so those two are converted.
"""

from __future__ import annotations

from collections import Counter
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from asyncexec.errors import DataError
from asyncexec.values import buffers
from asyncexec.values.printing.columns import print_uuids
from asyncexec.values.types import INT64_RANGE, MICROSECONDS_PER_DAY

if TYPE_CHECKING:
    import pandas
    import polars

# The rest of an interval is at most 292 years, or it would not have reached Arrow.
_MAX_DAYS = INT64_RANGE[1] // MICROSECONDS_PER_DAY - 300 * 366


def to_pandas(table: pa.Table) -> pandas.DataFrame:
    library = _library("pandas")
    # By position: Arrow's own conversion gives columns of one name the type of the last.
    arrays = enumerate(map(library.arrays.ArrowExtensionArray, _usable_columns(table)))
    frame = library.DataFrame(dict(arrays), library.RangeIndex(table.num_rows), copy=False)
    frame.columns = table.column_names
    return frame


def to_polars(table: pa.Table) -> polars.DataFrame:
    library = _library("polars")
    require_distinct_names(table.column_names, "Polars")
    for field in table.schema:
        item = field.type.value_type if pa.types.is_list(field.type) else field.type
        if pa.types.is_decimal256(item):
            raise DataError(
                f'column "{field.name}" needs {item.precision} digits, and Polars holds 38',
                hint="Round it, or cast it to text or float8, in the query.",
            )
    if table.num_columns:
        table = pa.Table.from_arrays(_usable_columns(table), table.column_names)
    frame: polars.DataFrame = library.from_arrow(table, rechunk=False)
    return frame


def require_distinct_names(names: list[str], library: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise DataError(
                f'{count} columns are named "{name}", which {library} does not allow',
                hint="Give each its own name with AS.",
            )


def _library(name: str) -> Any:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        message = f"to_{name}() needs {name}: pip install {name}"
        raise ModuleNotFoundError(message, name=name) from None


def _usable_columns(table: pa.Table) -> list[pa.ChunkedArray]:
    columns = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        if (target := _usable_type(column.type)) != column.type:
            column = pa.chunked_array([_convert(name, chunk) for chunk in column.chunks], target)
        columns.append(column)
    return columns


def _usable_type(arrow: pa.DataType) -> pa.DataType:
    if pa.types.is_list(arrow):
        item = _usable_type(arrow.value_type)
        return arrow if item == arrow.value_type else pa.list_(item)
    if arrow == pa.uuid():
        return pa.string()
    return pa.duration("us") if arrow == pa.month_day_nano_interval() else arrow


def _convert(name: str, array: pa.Array) -> pa.Array:
    if pa.types.is_list(array.type):
        return buffers.list_of(_convert(name, array.flatten()), array)
    return print_uuids(array.storage) if array.type == pa.uuid() else _durations(name, array)


def _durations(name: str, array: pa.Array) -> pa.Array:
    fields = buffers.numbers(array, buffers.INTERVAL_FIELDS)
    days = fields["days"].astype(np.int64)
    if fields["months"].any() or (np.abs(days) > _MAX_DAYS).any():
        raise DataError(
            f'column "{name}" holds an interval with months, or too long for a duration',
            hint=f'In the query, cast it to text or take extract(epoch FROM "{name}").',
        )
    microseconds = days * MICROSECONDS_PER_DAY + fields["time"] // 1000
    return buffers.from_numbers(microseconds, pa.duration("us"), nulls_of=array)
