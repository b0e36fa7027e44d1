"""The subplans of a write that runs in several steps."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from asyncexec.catalog.catalog import Table
from asyncexec.errors import Error, ShardError
from asyncexec.kernels.routing import Router
from asyncexec.nodes.writes.routed import Given
from asyncexec.planner.logical.plan import Subplan
from asyncexec.planner.logical.subplans import Derived, Offered


class Step(NamedTuple):
    """Runs the origins of some offers at once."""

    rows: tuple[Offered, ...]
    counted: bool  # in the statement's `rowcount`


@dataclass(frozen=True, eq=False, kw_only=True)
class Stepwise(Derived):
    """Its input, once each of `steps` has run to its end, in order."""

    steps: tuple[Step, ...]

    @property
    def inputs(self) -> Sequence[Subplan]:
        return *(rows for step in self.steps for rows in step.rows), self.input


@dataclass(frozen=True, eq=False, kw_only=True)
class Conditional(Derived):
    """Its input runs only if `test` gives a row."""

    test: Subplan


@dataclass(frozen=True, eq=False, kw_only=True)
class Switched(Subplan):
    """The one for the shard that `test` names, or else the first."""

    test: Subplan
    by_shard: Mapping[str, Subplan]

    @property
    def inputs(self) -> Sequence[Subplan]:
        return self.test, *self.by_shard.values()


@dataclass(frozen=True, eq=False, kw_only=True)
class Forbidden(Derived):
    """Fails if its input gives a row."""

    error: Callable[[str], Error]  # of that row's first value
    subject: str


@dataclass(frozen=True, eq=False, kw_only=True)
class Translated(Derived):
    """Raises another error for one of a server's."""

    sqlstate: str
    error: Callable[[ShardError], Error]


@dataclass(frozen=True, eq=False, kw_only=True)
class Strayed(Derived):
    """The rows whose key belongs on another shard than theirs; if `inverted`, the others."""

    router: Router
    inverted: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class CheckedKeys(Derived):
    """Its input runs once `keys` are seen to belong on `holder`."""

    router: Router
    holder: str
    keys: Sequence[Given]


@dataclass(frozen=True, eq=False, kw_only=True)
class Paired(Derived):
    """Each row that an INSERT returns, and then the row that it was `given`."""

    given: Subplan

    @property
    def inputs(self) -> Sequence[Subplan]:
        return self.input, self.given


@dataclass(frozen=True, eq=False, kw_only=True)
class Obstacles(Subplan):
    """The reasons why rows of a table cannot move between shards."""

    ends: tuple[Table, ...]  # where they leave, and where they arrive
    assigned: tuple[str, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class DeferredChecks(Subplan):
    """Checks now, on `shards`, the deferred foreign keys that refer to a table."""

    table: Table
    shards: tuple[str, ...]
