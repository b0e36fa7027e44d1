"""A statement whose names are resolved, and what binding it has found out."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from operator import or_
from typing import NamedTuple

from asyncexec.catalog.catalog import Table
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.operators import NO_ROWS
from asyncexec.planner.logical.sources import TableSource
from asyncexec.planner.logical.writes import Modify, write_of, writes_in

_UNBOUND = Block(NO_ROWS, ())
_ADVISORY = re.compile(r"pg_\w*advisory")


class Reached(NamedTuple):
    """What is used inside functions, and so is named nowhere in the statement."""

    tables: frozenset[Table] = frozenset()
    views: frozenset[Table] = frozenset()
    functions: frozenset[str] = frozenset()
    schemas: frozenset[str] = frozenset()  # of those functions
    as_the_user: frozenset[Table] = frozenset()  # the tables to which the user's policies apply
    writes: bool = False
    raises: bool = False  # by RAISE or ASSERT
    uses_the_path: bool = False  # by a function that looks a name up
    is_hidden: bool = False  # some of it is read with another's privileges

    def __or__(self, other: Reached) -> Reached:
        return Reached._make(map(or_, self, other))

    @property
    def copies_written(self) -> list[Table]:
        found = (table for table in self.tables if table.written and table.replicated)
        return sorted(found, key=lambda table: table.name)

    @property
    def advisory_calls(self) -> list[str]:
        return sorted(filter(_ADVISORY.match, self.functions))

    @property
    def concern_of_all(self) -> str | None:
        """What it does that must not be left to whichever shard runs it."""
        for table in self.copies_written:
            return f'writes the replicated table "{table.name}"'
        return "takes an advisory lock" if self.advisory_calls else None


@dataclass
class Bound:
    block: Block = _UNBOUND
    tables: list[TableSource] = field(default_factory=list)
    views: list[Table] = field(default_factory=list)  # those that were expanded
    opaque_functions: list[str] = field(default_factory=list)  # they may read a sharded table
    obstacles: dict[str, str] = field(default_factory=dict)  # why these cannot run on any shard
    concerns: dict[str, str] = field(default_factory=dict)  # each function's `concern_of_all`
    copies: TableSource | None = None  # its functions write this, so each copy runs the statement
    anchor: Block | None = None  # gives the shard on which its functions must run
    reached: Reached = field(default_factory=Reached)
    names_one_shard: bool = False  # so that shard's own answer is what was asked for
    unknown_function: bool = False  # it may be newer than the catalog
    volatile: bool = False
    may_write: bool = False  # by a function, if the executor is writable
    needs_search_path: bool = False
    called_on: set[str] = field(default_factory=set)  # tenants whose rows come from a function
    tenants: set[str] = field(default_factory=set)  # with those whose own tables it reads
    locks: bool = False

    @property
    def uses_shards_rows(self) -> bool:
        """Whether it or its functions use any table that is not replicated."""
        tables = (*self.reached.tables, *(source.table for source in self.tables))
        return not all(table.replicated and not table.named_shard for table in tables)

    @property
    def write(self) -> Modify | None:
        return self.block.find(Modify)

    @property
    def writes(self) -> list[Modify]:
        """With those in its WITH."""
        return [*map(write_of, writes_in(self.block))]
