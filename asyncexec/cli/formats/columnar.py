"""Parquet and Arrow files, with the Arrow types that a stream gives."""

import re
from collections import Counter
from typing import Any

import pyarrow as pa

from asyncexec.cli.destination import Destination
from asyncexec.cli.exits import UsageError
from asyncexec.errors import DataError
from asyncexec.values.batch import Batch, Vector
from asyncexec.values.export import Exporter
from asyncexec.values.printing import Style, printed
from asyncexec.values.types import MAX_DECIMAL128_DIGITS, MAX_DECIMAL256_DIGITS, TEXT, Kind

_ROW_GROUP_BYTES = 16 << 20


def numeric_type(text: str | None) -> pa.DataType | None:
    if text in (None, "float"):
        return text and pa.float64()
    if digits := re.fullmatch(r"(\d{1,2}), ?(\d{1,2})", text or ""):
        precision, scale = map(int, digits.groups())
        if max(scale, 1) <= precision <= MAX_DECIMAL256_DIGITS:
            narrow = precision <= MAX_DECIMAL128_DIGITS
            return (pa.decimal128 if narrow else pa.decimal256)(precision, scale)
    raise UsageError("--numeric takes float, or a precision and a scale such as 38,10")


class _Sink:
    """Never closed, since Arrow's writers add their ending whenever they are collected."""

    closed = False

    def __init__(self, destination: Destination) -> None:
        self.write = destination.write


class ArrowWriter:
    """The file format, which is Feather's; or into a pipe, which cannot seek, the stream format."""

    def __init__(self, destination: Destination, numeric: pa.DataType | None) -> None:
        self._destination = destination
        self._sink = _Sink(destination)
        self._export = Exporter(numeric)
        self._writer: Any = None

    def write(self, batch: Batch, style: Style) -> None:
        rows = self._export(batch)
        if self._writer is None:
            start = pa.ipc.new_file if self._destination.is_file else pa.ipc.new_stream
            self._writer = start(self._sink, rows.schema)
        self._writer.write_batch(rows)

    def finish(self) -> None:
        self._writer.close()


class ParquetWriter:
    """Holds one row group. Parquet's own interval would lose microseconds, so those are text."""

    def __init__(self, destination: Destination, numeric: pa.DataType | None) -> None:
        self._sink = _Sink(destination)
        self._export = Exporter(numeric)
        self._writer: Any = None
        self._held: list[pa.RecordBatch] = []
        self._held_bytes = 0

    def write(self, batch: Batch, style: Style) -> None:
        vectors = [_storable(batch.vector(i), style) for i in range(len(batch.columns))]
        rows = self._export(Batch.of(batch.names, vectors, batch.num_rows))
        if self._writer is None:
            self._start(rows.schema)
        self._held.append(rows)
        self._held_bytes += rows.nbytes
        if self._held_bytes >= _ROW_GROUP_BYTES:
            self._write_row_group()

    def finish(self) -> None:
        self._write_row_group()
        self._writer.close()

    def _start(self, schema: pa.Schema) -> None:
        import pyarrow.parquet as pq

        if not schema.names:
            raise DataError("the statement has no columns, and a Parquet file needs one")
        name, count = Counter(schema.names).most_common(1)[0]
        if count > 1:
            raise DataError(
                f'{count} columns are named "{name}", which readers of Parquet refuse',
                hint="Give each its own name with AS.",
            )
        self._writer = pq.ParquetWriter(self._sink, schema, compression="zstd")

    def _write_row_group(self) -> None:
        if self._held_bytes:
            self._writer.write_table(pa.Table.from_batches(self._held))
        self._held, self._held_bytes = [], 0


def _storable(vector: Vector, style: Style) -> Vector:
    is_interval = (vector.type.element or vector.type).kind is Kind.INTERVAL
    return Vector(TEXT, printed(vector, style)) if is_interval else vector
