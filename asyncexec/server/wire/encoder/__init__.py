"""Arrow arrays to DataRow messages: compiled, or in plain Python where it was not built."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Protocol

import pyarrow as pa

from asyncexec.server.wire.encoder.plain import Field, PlainEncoder
from asyncexec.values.printing import Style, zones
from asyncexec.values.types import FLOATS, MOMENTS, Kind, PgType

try:
    from asyncexec.server.wire.encoder._compiled import CompiledEncoder, Zone
except ImportError:
    BUILT = False  # the decoder, which is missing too, gives the warning
else:
    BUILT = True

__all__ = ["BUILT", "Encoder", "Field", "new_encoder", "prints"]


class Encoder(Protocol):
    def encode(self, arrays: Sequence[pa.Array], rows: int) -> bytes:
        """Raises OverflowError if a row is too long for a message."""


def new_encoder(fields: Sequence[Field], style: Style) -> Encoder:
    """For fields that are in binary, or of a type that it `prints`."""
    return CompiledEncoder(fields, _zone(style.time_zone)) if BUILT else PlainEncoder(fields, style)


def prints(pg_type: PgType, style: Style) -> bool:
    """The compiled one knows any time zone, and the defaults of the other settings."""
    kind = (pg_type.element or pg_type).kind
    if kind in MOMENTS:
        return style.dates == "ISO"
    if kind in FLOATS:
        return style.extra_float_digits > 0
    if kind is Kind.INTERVAL:
        return style.intervals == "postgres"
    return style.bytea == "hex" if kind is Kind.BYTEA else kind is not Kind.ARROW


@lru_cache(maxsize=32)
def _zone(name: str) -> "Zone":
    return Zone(partial(zones.offset_at, zones.find_zone(name)))
