"""The encoder for machines with no C compiler. It gives the same bytes, slowly."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from asyncexec.postgres.codec import binary_fields
from asyncexec.server.replies import message
from asyncexec.server.wire.binary import containers, scalars
from asyncexec.values.batch import Vector
from asyncexec.values.printing import Style, printed
from asyncexec.values.types import NUMERICS, PgType


class Field(NamedTuple):
    """How one column is to be written."""

    type: PgType  # that of its arrays
    binary: bool = False
    item_oid: int = 0  # for an array in binary


class PlainEncoder:
    """Gives one DataRow for each row."""

    def __init__(self, fields: Sequence[Field], style: Style) -> None:
        self._fields = fields
        self._style = style

    def encode(self, arrays: Sequence[pa.Array], rows: int) -> bytes:
        columns = [
            _sent(Vector(field.type, array), field.item_oid)
            if field.binary
            else printed(Vector(field.type, array), self._style).cast(pa.binary()).to_pylist()
            for field, array in zip(self._fields, arrays, strict=True)
        ]
        width = len(columns).to_bytes(2)
        bodies = (b"".join(containers.sized(column[n]) for column in columns) for n in range(rows))
        return b"".join(message(b"D", width + body) for body in bodies)


def _sent(vector: Vector, item_oid: int = 0) -> list[bytes | None]:
    pg_type, array = vector
    if pg_type.element is not None:
        lists, shapes = array.flatten()
        items = iter(_sent(Vector(pg_type.element, lists.flatten())))
        return [
            None if shape is None else _array(shape, list(islice(items, count)), item_oid)
            for shape, count in zip(
                shapes.to_pylist(), lists.value_lengths().to_pylist(), strict=True
            )
        ]
    if pg_type.kind in NUMERICS:  # a server reads digits with zeros around them, but sends none
        texts = printed(vector, Style()).to_pylist()
        return [None if text is None else scalars.send_numeric(text) for text in texts]
    fields = pc.binary_join_element_wise(*binary_fields.field(vector), b"").to_pylist()
    return [None if field == containers.NULL else field[4:] for field in fields]


def _array(shape: bytes, items: list[bytes | None], item_oid: int) -> bytes:
    dimensions = containers.read_dimensions(shape) or [(len(items), 1)]
    return containers.send_array(dimensions, items, item_oid)
