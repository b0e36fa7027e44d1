"""Turns a statement's batches into DataRow messages."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from asyncexec.errors import Error, ResourceError, UnsupportedError
from asyncexec.server.wire import encoder
from asyncexec.server.wire.binary.converter import Converter
from asyncexec.server.wire.encoder import Encoder, Field
from asyncexec.server.wire.records import RecordTypes
from asyncexec.server.wire.signature import ResultColumn, Signature
from asyncexec.server.wire.types import TEXT, WireType
from asyncexec.values import types
from asyncexec.values.batch import Batch
from asyncexec.values.printing import Style, printed
from asyncexec.values.types import NUMERICS, STRINGS, Columns, Kind, PgType

PIECE_BYTES = 1 << 20  # which are encoded between two turns of the other clients
# Other tasks get a turn after so many rows that Python has to work on.
_SLOW_ROWS = 1024
_MAX_LAYOUTS = 8
# Any of these may stand for another, where a shard lacks a type.
_HELD_AS_TEXT = frozenset({*STRINGS, Kind.ENUM, Kind.OTHER, Kind.ARROW})


class _Layout(NamedTuple):
    """How batches of some columns are encoded. Those that the encoder cannot take come first."""

    columns: Columns
    encoder: Encoder
    to_print: Sequence[int]
    to_convert: Sequence[tuple[int, WireType]]  # to binary, from text

    @property
    def is_direct(self) -> bool:
        return encoder.BUILT and not (self.to_print or self.to_convert)


class RowWriter:
    """For some formats, under the settings that its session had when it was made."""

    __slots__ = ("_converter", "_formats", "_signature", "_style")

    def __init__(
        self, signature: Signature, formats: tuple[bool, ...], style: Style, converter: Converter
    ) -> None:
        self._signature = signature
        self._formats = formats
        self._style = style
        self._converter = converter

    async def encode(self, batch: Batch) -> bytes:
        key, kept = (self._formats, self._style), self._signature.encoders
        layout: _Layout | None = kept.get(key)
        if layout is None or (layout.columns is not batch.columns != layout.columns):
            if len(kept) >= _MAX_LAYOUTS:
                kept.clear()
            layout = kept[key] = await self._lay_out(batch.columns)
        try:
            if layout.is_direct:
                return layout.encoder.encode(batch.arrays, batch.num_rows)
            starts = range(0, batch.num_rows, _SLOW_ROWS)
            return b"".join([await self._slowly(layout, batch, start) for start in starts])
        except OverflowError:
            raise ResourceError("a row can take at most 2 GiB", sqlstate="54000") from None

    async def _slowly(self, layout: _Layout, batch: Batch, start: int) -> bytes:
        if start:
            await asyncio.sleep(0)
        batch = batch.slice(start, _SLOW_ROWS)
        arrays = list(batch.arrays)
        for position in layout.to_print:
            arrays[position] = printed(batch.vector(position), self._style)
        for position, of in layout.to_convert:
            values = await self._converter.to_binary(arrays[position].to_pylist(), of, self._style)
            arrays[position] = pa.array(values, pa.binary())
        return layout.encoder.encode(arrays, batch.num_rows)

    async def _lay_out(self, columns: Columns) -> _Layout:
        signature, fields, to_print, to_convert = self._signature, [], [], []
        if [_family(c.type) for c in columns] != [_family(c.held) for c in signature.columns]:
            raise changed_result_type()
        records = RecordTypes(self._converter.directory, signature.shard, *signature.as_described)
        for position, (_, held) in enumerate(columns):
            column = signature.columns[position]
            # Text is the same in both formats, and stands for a type that the home shard lacks.
            binary = self._formats[position] and column.type is not TEXT
            if binary and _is_converted(held, column):
                of = await records.of_column(position, len(columns), column.type)
                to_convert.append((position, of))
                fields.append(Field(types.BYTEA, binary))
            elif binary:
                fields.append(Field(held, binary, column.type.parts[0].oid if held.element else 0))
            elif encoder.prints(held, self._style):
                fields.append(Field(held))
            else:
                to_print.append(position)
                fields.append(Field(types.TEXT))
        return _Layout(columns, encoder.new_encoder(fields, self._style), to_print, to_convert)


def changed_result_type() -> Error:
    return UnsupportedError(
        "cached plan must not change result type",
        sqlstate="0A000",
        # By this, drivers know that they are to prepare it again.
        server_source_function="RevalidateCachedQuery",
    )


def _is_converted(held: PgType, column: ResultColumn) -> bool:
    return Kind.OTHER in (held.kind, column.held.kind)


def _family(pg_type: PgType) -> object:
    if pg_type.element is not None:
        return (_family(pg_type.element),)
    kind = pg_type.kind
    return Kind.TEXT if kind in _HELD_AS_TEXT else Kind.NUMERIC if kind in NUMERICS else kind
