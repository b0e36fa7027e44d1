"""The subplans that write or lock rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from asyncexec.catalog.ancestry import Reference
from asyncexec.execution.unique.keys import Index, Keys
from asyncexec.kernels.routing import Router
from asyncexec.nodes.arguments import RowBound
from asyncexec.nodes.base import Effect
from asyncexec.nodes.writes.routed import Given
from asyncexec.planner.logical.plan import Subplan
from asyncexec.planner.logical.sources import TableSource
from asyncexec.planner.logical.subplans import Derived, Merge, Offered, Remote


@dataclass(frozen=True, eq=False, kw_only=True)
class Dispatch(Remote):
    """Each of `shards` runs the block as a statement of its own, under its own names."""

    effect: Effect
    concurrent: bool = True  # else in turn
    copies: bool = False  # it only inserts rows that it reads there
    merge: Merge | None = None
    first: str = ""  # SQL that takes locks, before the statement takes its snapshot
    keys: Keys | None = None  # whose columns its RETURNING has after `columns`


@dataclass(frozen=True, eq=False, kw_only=True)
class Replication(Subplan):
    """Writes the first copy of a replicated table, and then the others."""

    leading: Dispatch
    following: Dispatch
    stored: Offered | None = None  # what `leading` returns after `columns`, for the others
    at_once: bool = False  # they take all of that in one statement

    @property
    def inputs(self) -> Sequence[Subplan]:
        return self.leading, self.following


@dataclass(frozen=True, eq=False, kw_only=True)
class CheckedInsert(Subplan):
    """An INSERT of VALUES that goes as it is, once each row is seen to belong on its one shard."""

    insert: Dispatch
    router: Router
    keys: Sequence[Given]
    shard_names: Sequence[Given]

    @property
    def inputs(self) -> Sequence[Subplan]:
        return (self.insert,)


class Following(NamedTuple):
    """New rows, with a column for each of `names`, go where their `references` lead."""

    target: TableSource
    names: tuple[str, ...]
    references: tuple[Reference, ...]
    hidden: tuple[Mapping[str, Index], ...]  # each one's `hidden_indexes`
    present: int | None = None  # of rows that are stored already, the column with their shard


@dataclass(frozen=True, eq=False, kw_only=True)
class Located(Derived):
    """The rows of its input, with their parents' shard after the columns that are named."""

    by: Following


@dataclass(frozen=True, eq=False, kw_only=True)
class DrawnKeys(Derived):
    """New rows, with values of their shard key's default in the column at `position`."""

    count: Offered  # as many rows as need one
    draws: tuple[Dispatch, ...]  # each for a share of them
    position: int
    where_marked: bool  # only the rows that say DEFAULT need one


class Staged(NamedTuple):
    """An insert of rows that were first put in a large object, at the offered `extents`."""

    extents: Offered
    insert: Dispatch | Replication


@dataclass(frozen=True, eq=False, kw_only=True)
class RoutedInsert(Derived):
    """Deals the rows of its input to their shards, where `insert` reads them as `chunk`."""

    chunk: Offered
    insert: Dispatch | Replication
    router: Router | None  # None for a replicated table
    holders: tuple[str, ...]
    key_column: int | None
    shard_column: int | None
    staged: Staged | None  # for when a shard could tell that its rows came in several statements


@dataclass(frozen=True, eq=False, kw_only=True)
class CopySource(Subplan):
    """The rows that `executor.copy` is given. Their key is converted, and the rest is text."""

    target: TableSource
    names: tuple[str, ...]
    router: Router | None


@dataclass(frozen=True, eq=False, kw_only=True)
class CopyIn(CopySource):
    """The same rows, sent to their shards by COPY."""

    stored: tuple[str, ...]  # the columns that COPY names
    shard_column: int | None
    constants: Dispatch | None  # gives the values of the last of `stored`
    following: Following | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class FirstLocked(Subplan):
    """Locks only the first rows of all shards: `peek` finds how many each has of them."""

    peek: Dispatch
    lock: Dispatch
    bound: RowBound
    compared: tuple[int, ...]  # the columns in which a locked row must be as it was seen

    @property
    def inputs(self) -> Sequence[Subplan]:
        return self.peek, self.lock
