"""The messages that describe and carry rows."""

import struct
from collections.abc import Sequence

from asyncexec.postgres.codec import oids
from asyncexec.server.replies import message, string
from asyncexec.values.batch import Batch
from asyncexec.values.printing import Style, printed
from asyncexec.values.types import Columns, PgType


def parameter_description(types: Sequence[PgType]) -> bytes:
    numbers = [oids.element_oid(one) or 25 for one in types]
    return message(b"t", struct.pack(f"!H{len(types)}I", len(types), *numbers))


def row_description(columns: Columns) -> bytes:
    fields = (
        string(name) + struct.pack("!IhIhih", 0, 0, oids.element_oid(pg_type) or 25, -1, -1, 0)
        for name, pg_type in columns
    )
    return message(b"T", len(columns).to_bytes(2) + b"".join(fields))


def data_rows(batch: Batch, style: Style) -> bytes:
    width = len(batch.columns)
    texts = [printed(batch.vector(n), style).to_pylist() for n in range(width)]
    rows = (b"".join(_field(column[n]) for column in texts) for n in range(batch.num_rows))
    return b"".join(message(b"D", width.to_bytes(2) + row) for row in rows)


def _field(text: str | None) -> bytes:
    return b"\xff" * 4 if text is None else len(raw := text.encode()).to_bytes(4) + raw
