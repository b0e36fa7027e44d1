"""What a statement takes and gives, and the messages that describe that."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from asyncexec.server.replies import NO_DATA, message, string
from asyncexec.server.requests import ProtocolViolation
from asyncexec.server.wire.types import WireType
from asyncexec.topology.shard import Shard
from asyncexec.values.caching import cached_property
from asyncexec.values.types import MOMENTS, Kind, PgType

T = TypeVar("T")

_FIELD = struct.Struct("!IhIhih")
_STYLED = frozenset({*MOMENTS, Kind.INTERVAL, Kind.FLOAT4, Kind.FLOAT8, Kind.BYTEA, Kind.OTHER})


class ResultColumn(NamedTuple):
    """One column of a result."""

    name: str
    held: PgType  # as the executor holds it
    type: WireType
    modifier: int = -1
    table_oid: int = 0
    number: int = 0  # in that table


@dataclass(frozen=True, eq=False)
class Signature:
    """A statement's types, by the OIDs of one home shard. Clients with that home share it."""

    parameters: tuple[WireType, ...]
    columns: tuple[ResultColumn, ...]
    unused: frozenset[int]  # the positions of parameters that are only declared
    shard: Shard  # which has described it, and so has all its types
    as_described: tuple[str, tuple[int, ...]]  # its text there, and its parameters' OIDs
    encoders: dict[Any, Any] = field(default_factory=dict)  # which its `RowWriter`s keep here

    @cached_property
    def parameter_description(self) -> bytes:
        oids = [parameter.oid for parameter in self.parameters]
        return message(b"t", struct.pack(f"!H{len(oids)}I", len(oids), *oids))

    def row_description(self, result_formats: Sequence[bool] = ()) -> bytes:
        """NoData if it has no columns."""
        if not result_formats or (len(result_formats) == 1 and not result_formats[0]):
            return self._in_text
        return self._described(self.formats(result_formats))

    def formats(self, result_formats: Sequence[bool]) -> tuple[bool, ...]:
        """For each column whether it is to be in binary, from what Bind says."""
        given, width = len(result_formats), len(self.columns)
        if given <= 1:
            return (bool(given and result_formats[0]),) * width
        if given != width and width:
            raise ProtocolViolation(
                f"bind message has {given} result formats but query has {width} columns"
            )
        return tuple(result_formats[:width])

    def used(self, values: Sequence[T]) -> Sequence[T]:
        """Of one value for each parameter, those that the statement takes."""
        if not self.unused:
            return values
        return [value for position, value in enumerate(values) if position not in self.unused]

    @cached_property
    def has_style(self) -> bool:
        """Whether a setting can change the text of any column."""
        return any((c.held.element or c.held).kind in _STYLED for c in self.columns)

    @cached_property
    def _in_text(self) -> bytes:
        return self._described(self.formats(()))

    def _described(self, formats: Sequence[bool]) -> bytes:
        fields = (
            string(c.name)
            + _FIELD.pack(c.table_oid, c.number, c.type.oid, c.type.length, c.modifier, binary)
            for c, binary in zip(self.columns, formats, strict=True)
        )
        return message(b"T", len(formats).to_bytes(2) + b"".join(fields)) if formats else NO_DATA
