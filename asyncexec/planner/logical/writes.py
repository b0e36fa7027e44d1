"""The operators that change a table."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import ClassVar, Self

from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.conditions import equated
from asyncexec.planner.logical.expressions import identity_of, is_star, kind_of
from asyncexec.planner.logical.operators import Filter, Operator, Values
from asyncexec.planner.logical.plan import is_volatile
from asyncexec.planner.logical.relations import From, Scan
from asyncexec.planner.logical.sources import SHARD, TableSource
from asyncexec.planner.logical.tree import Expr, TreeNode, signature
from asyncexec.sql.tree import Tree, column
from asyncexec.values.caching import cached_property


@dataclass(frozen=True, eq=False)
class WrittenColumn(TreeNode):
    PARTS = ("path",)

    name: str
    path: tuple[Tree, ...] = ()  # to a field or an element of it


@dataclass(frozen=True, eq=False)
class Assignment(TreeNode):
    PARTS = ("column", "value")

    column: WrittenColumn
    value: Expr

    @property
    def name(self) -> str:
        return self.column.name

    @property
    def takes_the_new_value(self) -> bool:
        """Whether it is `a = excluded.a`."""
        return self.value == column("excluded", self.name)


@dataclass(frozen=True, eq=False)
class OnConflict(TreeNode):
    PARTS = ("infer", "assignments", "condition")

    action: str
    infer: Tree | None = None
    assignments: tuple[Assignment, ...] = ()
    condition: Expr | None = None

    @property
    def inferred(self) -> set[str | None]:
        """The columns by which a conflict is found. None is an expression."""
        return {each["IndexElem"].get("name") for each in (self.infer or {}).get("indexElems", ())}


@dataclass(frozen=True, eq=False, kw_only=True)
class Modify(Operator):
    """Changes the table that is the first item of its input. A Project above it is RETURNING."""

    STAGE = 2
    COMMAND: ClassVar[str]

    returning_options: tuple[Tree, ...] = ()
    # Its table once more, on the shards that may be given rows: moved ones, or a MERGE's new ones.
    arrivals: TableSource | None = None

    @property
    def scan(self) -> Scan:
        """Of the table that it changes."""
        rows = self.input.input if isinstance(self.input, Filter) else self.input
        assert isinstance(rows, From) and isinstance(rows.items[0], Scan)
        return rows.items[0]

    @property
    def target(self) -> TableSource:
        return self.scan.source

    @property
    def changes(self) -> Sequence[Assignment]:
        """What it sets in rows that are there already."""
        return ()

    @property
    def deletes(self) -> bool:
        return isinstance(self, Delete)

    def row_name(self, which: str) -> str:
        """What RETURNING calls the "old" or the "new" row."""
        options = (option["ReturningOption"] for option in self.returning_options)
        wanted = f"RETURNING_OPTION_{which.upper()}"
        return next((each["value"] for each in options if each["option"] == wanted), which)


@dataclass(frozen=True, eq=False)
class Delete(Modify):
    COMMAND = "Delete"
    PARTS = ("input",)


@dataclass(frozen=True, eq=False)
class Update(Modify):
    COMMAND = "Update"
    PARTS = ("input", "assignments")

    assignments: tuple[Assignment, ...]

    @property
    def changes(self) -> Sequence[Assignment]:
        return self.assignments


@dataclass(frozen=True, eq=False)
class Insert(Modify):
    """With no `source`, one row of defaults."""

    COMMAND: ClassVar[str] = "Insert"
    PARTS = ("input", "source", "columns", "conflict")

    columns: tuple[WrittenColumn, ...] = ()  # as they are listed
    source: Block | None = None
    conflict: OnConflict | None = None
    override: str = "OVERRIDING_NOT_SET"

    @property
    def changes(self) -> Sequence[Assignment]:
        return self.conflict.assignments if self.conflict else ()

    @property
    def fillable(self) -> list[str]:
        """The columns in the order in which they take values."""
        return [column.name for column in self.columns] or [*self.target.table.columns]

    @property
    def width(self) -> int | None:
        """How many columns its rows have. None if only a server knows."""
        names = self.source.names if self.source else ()
        return None if names is None else len(names)

    @property
    def given(self) -> list[str]:
        """The columns that it gives values."""
        return self.fillable if self.columns else self.fillable[: self.width]

    @cached_property
    def value_rows(self) -> tuple[tuple[Expr, ...], ...] | None:
        """Those of a plain VALUES list, whose items each take their column's type."""
        if self.source is None or self.source.ctes or not isinstance(self.source.root, Values):
            return None
        rows = self.source.root.rows
        starred = any(kind_of(v) == "A_Indirection" and is_star(v) for row in rows for v in row)
        return None if starred else rows

    def routes_by(self, name: str) -> bool:
        """Whether the value that it gives this column is the whole of a key, or a shard."""
        table = self.target.table
        if name != table.key:
            return name == SHARD and name not in table.columns
        return not any(column.name == name and column.path for column in self.columns)

    def into(self, names: Iterable[str]) -> Self:
        return replace(self, columns=tuple(map(WrittenColumn, names)))


@dataclass(frozen=True, eq=False)
class Copy(Insert):
    """`executor.copy`, whose rows are its argument."""

    COMMAND = "Copy"

    override: str = "OVERRIDING_SYSTEM_VALUE"

    @property
    def given(self) -> list[str]:
        """Without generated columns, so that a table's own rows can be copied back."""
        columns = self.target.table.columns
        return [name for name in self.fillable if not (name in columns and columns[name].generated)]


class Match(StrEnum):
    BOTH = "MERGE_WHEN_MATCHED"
    TARGET_ONLY = "MERGE_WHEN_NOT_MATCHED_BY_SOURCE"
    SOURCE_ONLY = "MERGE_WHEN_NOT_MATCHED_BY_TARGET"


@dataclass(frozen=True, eq=False)
class When(TreeNode):
    """A clause of a MERGE. The values that it inserts are `assignments` too."""

    PARTS = ("condition", "assignments")

    match: Match
    command: str  # INSERT, UPDATE, DELETE or NOTHING
    condition: Expr | None = None
    assignments: tuple[Assignment, ...] = ()
    override: str = "OVERRIDING_NOT_SET"

    def value_of(self, name: str | None) -> Expr | None:
        """What it gives the whole of a column."""
        own = (each for each in self.assignments if each.name == name and not each.column.path)
        return next((each.value for each in own), None)


@dataclass(frozen=True, eq=False)
class Merge(Modify):
    """Its source is the second item of its input, and ON is that input's condition."""

    COMMAND = "Merge"
    PARTS = ("input", "whens")

    whens: tuple[When, ...]

    def doing(self, command: str) -> list[When]:
        return [when for when in self.whens if when.command == command]

    @property
    def changes(self) -> Sequence[Assignment]:
        return [each for when in self.doing("UPDATE") for each in when.assignments]

    @property
    def deletes(self) -> bool:
        return bool(self.doing("DELETE"))


def writes_in(statement: Block) -> list[Block]:
    """Those in its WITH, and then itself if it is one."""
    parts = (each.body for each in (statement.ctes.definitions if statement.ctes else ()))
    return [block for block in (*parts, statement) if block.has(Modify)]


def with_each_write(statement: Block, change: Callable[[Block], Block]) -> Block:
    """`change` is given each of them without its WITH."""
    if ctes := statement.ctes:
        definitions = (
            replace(each, body=with_each_write(each.body, change))
            if each.body.has(Modify)
            else each
            for each in ctes.definitions
        )
        ctes = replace(ctes, definitions=(*definitions,))
    if statement.has(Modify):
        statement = change(replace(statement, ctes=None) if ctes else statement)
    return replace(statement, ctes=ctes) if ctes else statement


def key_changes(block: Block) -> list[Assignment]:
    """A write's assignments that may give a row another shard key than it has."""
    write = write_of(block)
    table = write.target.table
    if table.key is None or table.key not in table.columns:
        return []
    return [*write.changes] if table.columns[table.key].generated else changes_of(block, table.key)


def changes_of(block: Block, name: str) -> list[Assignment]:
    """A write's assignments that may give a column another value than it has."""
    write = write_of(block)
    key = write.target, name
    sides = filter(None, map(equated, block.conditions))
    equal = [b for pair in sides for a, b in (pair, pair[::-1]) if identity_of(a) == key]
    same = {signature(value) for value in equal if not is_volatile(value)}
    whens = write.whens if isinstance(write, Merge) else ()
    unmatched = {each for w in whens if w.match is Match.TARGET_ONLY for each in w.assignments}

    def keeps(each: Assignment) -> bool:
        if identity_of(each.value) == key or each.takes_the_new_value:  # by which it was routed
            return True
        return each not in unmatched and signature(each.value) in same

    return [a for a in write.changes if a.name == name and (a.column.path or not keeps(a))]


def write_of(block: Block) -> Modify:
    write = block.find(Modify)
    assert write is not None
    return write


def insert_of(block: Block) -> Insert:
    insert = block.find(Insert)
    assert insert is not None
    return insert


def without_source(block: Block) -> Block:
    """A write without the rows that it inserts, if any."""
    insert = block.find(Insert)
    return block.with_(replace(insert, source=None)) if insert else block


def is_default(value: Expr) -> bool:
    return kind_of(value) == "SetToDefault"
