"""What a statement's names stand for. The binder fills these in, and the rules only read them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import NamedTuple

from asyncexec.catalog.catalog import Table
from asyncexec.planner.logical.tree import Expr
from asyncexec.sql.deparse import Template

SHARD = "_shard"
WHOLE_ROW = "(row)"
TABLE_NAME = "(table)"  # tableoid::regclass, which only the row's own shard can compute
SYSTEM_COLUMNS = ("tableoid", "ctid", "xmin", "xmax", "cmin", "cmax")


@dataclass(eq=False)
class Level:
    """One SELECT, however it is rewritten. The rest is what pruning needs to know of it."""

    depth: int = 0
    outermost: Level | None = None  # None if it is one itself, or a branch of one
    sources: list[Source] = field(default_factory=list)
    filters: list[Expr] = field(default_factory=list)  # the conjuncts of its WHERE
    # If a condition on its output holds for its input too: its source and its columns.
    passes_on: tuple[Source, list[tuple[Binding, str]]] | None = None


@dataclass(eq=False)
class Source:
    """An item of FROM, as its columns know it."""

    alias: str
    names: list[str] = field(default_factory=list)
    level: Level = field(default_factory=Level)
    renamed: str | None = None  # if another source of the statement has the same alias
    # What is true of every row of it that can affect the result.
    conditions: list[Expr] = field(default_factory=list)
    pinned: set[str] = field(default_factory=set)  # columns used with no reference, as by USING
    used: set[str] = field(default_factory=set)

    @property
    def unique_alias(self) -> str:
        return self.renamed or self.alias


@dataclass(eq=False, kw_only=True)
class TableSource(Source):
    table: Table
    real_names: dict[str, str]  # an alias may rename columns
    only: bool
    of_tenants: bool = False  # it is their own, and not one that they share
    sample: Template | None = None
    varies: bool = False  # it is a view whose copies may each give other rows
    is_implied: bool = False  # a function uses it, and the statement does not name it
    read_whole: bool = False  # so a column that is added changes the answer
    # Columns that hold a parent's key, each with that key. Its equal values are on one shard.
    links: list[tuple[object, tuple[str, ...]]] = field(default_factory=list)
    relies_on_keys_of: list[Table] = field(default_factory=list)  # their primary and foreign ones

    @property
    def sharded(self) -> bool:
        return self.table.is_sharded

    def is_never_null(self, name: str) -> bool:
        real = self.real_names[name]
        return all(real in r.columns and r.columns[real].not_null for r in self.table.holders)


@dataclass(eq=False)
class CteName:
    """A common table expression, in its definition and in each reference."""

    name: str
    columns: list[str] | None  # None if only the server knows them
    recursive: bool = False
    stays_in_tenant: bool = False  # each row of the recursion comes from rows of its own tenant


Term = tuple[Source, str]  # a column of an item of FROM

# The rows of the subplan that a block is stacked on. Its columns are c0, c1, ….
INPUT = Source("_rows")


class Binding(NamedTuple):
    """What a column's name was resolved to."""

    source: Source
    name: str
    direct: bool = True  # as written, it would mean the same with the source alone in FROM
    rivals: tuple[Source, ...] = ()  # other sources that it may come from

    @property
    def identity(self) -> Term | None:
        return None if self.rivals else (self.source, self.name)


def column_names(count: int) -> list[str]:
    return [f"c{position}" for position in range(count)]


class Aliases:
    """Makes up aliases that no item of FROM has, anywhere in a statement."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._numbers: defaultdict[str, Iterator[int]] = defaultdict(partial(count, 1))

    def new(self, base: str) -> str:
        stem = base[:12]
        alias = next(a for n in self._numbers[stem] if (a := f"{stem}_{n}") not in self._taken)
        self._taken.add(alias)
        return alias
