"""What clients are doing, as the log and `SHOW asyncexec.activity` tell it."""

from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from asyncexec.sql.parse import without_constants

_MAX_SHOWN_CHARS = 1000


class Activity(NamedTuple):
    """One client, at one moment."""

    pid: int
    user: str
    client: str  # its address
    state: str  # active, idle, or idle in transaction
    seconds: float  # in that state
    query: str  # its latest, without constants


def shown(sql: str) -> str:
    """Some clients write their parameters into the text, and DDL has passwords there."""
    return without_constants(sql[:_MAX_SHOWN_CHARS]) + " ..." * (len(sql) > _MAX_SHOWN_CHARS)


def as_table(clients: Sequence[Activity]) -> pa.Table:
    types = (pa.int32(), pa.string(), pa.string(), pa.string(), pa.float64(), pa.string())
    schema = pa.schema(zip(Activity._fields, types, strict=True))
    return pa.Table.from_pylist([one._asdict() for one in sorted(clients)], schema)
