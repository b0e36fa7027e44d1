"""A statement whose names are resolved, and what binding it has found out."""

from dataclasses import dataclass, field

from asyncexec.catalog.catalog import Table
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.operators import NO_ROWS
from asyncexec.planner.logical.sources import TableSource
from asyncexec.planner.logical.writes import Modify, write_of, writes_in

_UNBOUND = Block(NO_ROWS, ())


@dataclass
class Bound:
    block: Block = _UNBOUND
    tables: list[TableSource] = field(default_factory=list)
    views: list[Table] = field(default_factory=list)  # those that were expanded
    opaque_functions: list[str] = field(default_factory=list)
    unknown_function: bool = False  # it may be newer than the catalog
    volatile: bool = False
    may_write: bool = False  # by a function, if the executor is writable
    needs_search_path: bool = False
    called_on: set[str] = field(default_factory=set)  # tenants whose rows come from a function
    tenants: set[str] = field(default_factory=set)  # with those whose own tables it reads
    locks: bool = False

    @property
    def write(self) -> Modify | None:
        return self.block.find(Modify)

    @property
    def writes(self) -> list[Modify]:
        """With those in its WITH."""
        return [*map(write_of, writes_in(self.block))]
