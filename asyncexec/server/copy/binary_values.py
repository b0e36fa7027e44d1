"""The fields of a binary COPY, as columns that lose nothing on their way to the shards."""

import asyncio
from collections.abc import Sequence

import pyarrow as pa

from asyncexec.postgres.codec.decoder import new_decoder
from asyncexec.postgres.codec.decoder.contract import CorruptData, ValueOutOfRange
from asyncexec.server.wire.binary.converter import Converter
from asyncexec.server.wire.encoder import Field, new_encoder
from asyncexec.server.wire.signature import ResultColumn
from asyncexec.values import types
from asyncexec.values.batch import Vector
from asyncexec.values.printing import Style, printed
from asyncexec.values.text import to_text_array
from asyncexec.values.types import FLOATS, INTEGERS, Kind, PgType

_PLAIN_ARROW = frozenset({Kind.BOOL, Kind.BYTEA, *INTEGERS, *FLOATS})
_SLOW_VALUES = 1024
_MAX_GROWTH = 8


async def as_arrow(
    fields: Sequence[pa.Array], columns: Sequence[ResultColumn], converter: Converter
) -> list[pa.Array]:
    """Numbers and bytes as they are, and the rest as text."""
    arrays = []
    for values, column in zip(fields, columns, strict=True):
        if (array := _decoded(values, column.held)) is None:
            texts = []
            for start in range(0, len(values), _SLOW_VALUES):
                piece = values.slice(start, _SLOW_VALUES).to_pylist()
                texts += await converter.to_text(piece, column.type)
                await asyncio.sleep(0)
            array = pa.array(texts, pa.string())
        arrays.append(array)
    return arrays


def _decoded(values: pa.Array, pg_type: PgType) -> pa.Array | None:
    """None unless they are all as a server would have sent them, which the decoder expects."""
    if pg_type.kind in (Kind.OTHER, Kind.ARRAY):
        return None
    if pg_type.kind is Kind.DECIMAL:
        pg_type = types.NUMERIC  # they may have any scale
    rows = new_encoder([Field(types.BYTEA, binary=True)], Style()).encode([values], len(values))
    decoder, offset, parts = new_decoder([pg_type]), 0, []
    try:
        while offset < len(rows):
            offset = decoder.feed(rows, offset)
            parts += decoder.take()
            if sum(part.nbytes for part in parts) > _MAX_GROWTH * (len(rows) + 1024):
                return None  # the converter limits the zeros that numerics imply
    except (CorruptData, ValueOutOfRange):
        return None
    vector = Vector(pg_type, pa.concat_arrays(parts))
    if pg_type.kind is Kind.UUID:
        return printed(vector, Style())
    return vector.array if pg_type.kind in _PLAIN_ARROW else to_text_array(vector)
