"""What the subplan of a write needs in order to keep unique keys unique across shards."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from asyncexec.catalog.catalog import Table
from asyncexec.execution.unique.keys import Keys
from asyncexec.planner.logical.subplans import Derived
from asyncexec.planner.logical.write_subplans import Dispatch
from asyncexec.values import types
from asyncexec.values.types import FLOATS, MOMENTS, PgType


@dataclass(frozen=True, eq=False, kw_only=True)
class KeptUnique(Derived):
    """A write whose `keys` are looked up on every shard."""

    keys: Keys
    screening: Screening | None = None  # if its input is a RoutedInsert or a CopyIn


class Foresight(NamedTuple):
    """How the columns of `keys` are known of rows that have yet to be stored."""

    keys: Keys
    positions: Sequence[int | None] = ()  # among the rows' own columns; None is NULL
    computes: Dispatch | None = None
    trial: Dispatch | None = None


class Screening(NamedTuple):
    """What is done with new rows before they are sent."""

    arbiters: Foresight | None = None
    unreturned: Foresight | None = None
    updates: bool = False
    assigned: frozenset[str] = frozenset()
    moves: bool = False


def exported_types(table: Table, keys: Keys) -> list[PgType]:
    """Text, but for the types that a session's settings could have printed inexactly."""
    found = (
        {r.columns[name].type for r in table.holders if name in r.columns} for name in keys.columns
    )
    return [
        own.pop() if len(own) == 1 and {t.kind for t in own} <= {*FLOATS, *MOMENTS} else types.TEXT
        for own in found
    ]
