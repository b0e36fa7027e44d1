"""The FROM clause: scans, and the joins of them."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from asyncexec.catalog.catalog import Table
from asyncexec.planner.logical.conditions import conjuncts, equalities
from asyncexec.planner.logical.distribution import (
    ANYWHERE,
    GATHERED,
    SCATTERED,
    Distribution,
    JoinKind,
    Key,
    Layout,
    Link,
)
from asyncexec.planner.logical.expressions import Call, Reach
from asyncexec.planner.logical.plan import (
    Plan,
    Subplan,
    Symbol,
    computed_beside,
    filtered,
    is_volatile,
    outer_terms,
)
from asyncexec.planner.logical.sources import SHARD, Source, TableSource
from asyncexec.planner.logical.tree import Expr, find, walk
from asyncexec.sql.tree import Tree
from asyncexec.values.caching import cached_property
from asyncexec.values.types import Columns


class FromItem(Plan):
    def distribution_under(self, conditions: Sequence[Expr]) -> Distribution:
        """Of those of its rows that meet `conditions`, which may join its tables by their keys."""
        return self.distribution

    def lateral_to(self, outer: Distribution) -> Distribution:
        """Of `outer`, joined to what this gives for each of its rows."""
        return SCATTERED


@dataclass(frozen=True, eq=False)
class Leaf(FromItem):
    """An item of FROM that is no join."""

    source: Source = field(compare=False)
    alias: str

    @property
    def defines(self) -> Sequence[Symbol]:
        return (self.source,)


@dataclass(frozen=True, eq=False)
class Scan(Leaf):
    source: TableSource
    part: Literal["shards", "files"] | None = None  # of a table that has both

    @property
    def table(self) -> Table:
        return self.source.table

    @property
    def tables(self) -> Sequence[TableSource]:
        return (self.source,)

    @property
    def reads_files(self) -> bool:
        return self.table.files is not None and self.part != "shards"

    @cached_property
    def distribution(self) -> Distribution:
        source, table = self.source, self.table
        if self.reads_files:
            return SCATTERED
        if table.replicated or len(table.holders) == 1:
            repeatable = source.sample is None and not source.varies
            return Distribution(Layout.WHOLE, tuple(table.relations), repeatable=repeatable)
        return keys_of(source)

    def signature(self) -> Hashable:
        source, table = self.source, self.table
        holders = () if table.vacant else table.holders
        return self.alias, source.only, source.sample and source, table.files, self.part, *holders


@dataclass(frozen=True, eq=False)
class FunctionScan(Leaf):
    """A function, XMLTABLE or JSON_TABLE. Only a server knows its columns."""

    PARTS = ("fields",)

    kind: str
    fields: Tree
    hosts: tuple[str, ...] = field(compare=False)  # the shards that the statement works with

    @property
    def tenants_calls(self) -> list[Call]:
        """Those that run in each tenant, with `isolated=True`."""
        called = (each["List"]["items"][0] for each in self.fields.get("functions", ()))
        return [call for call in called if isinstance(call, Call) and call.runs_in is not None]

    @cached_property
    def distribution(self) -> Distribution:
        for call in self.tenants_calls[:1]:
            shards = [name for name in self.hosts if name in (call.runs_in or ())]
            return Distribution.over(shards) if shards else SCATTERED
        # It is called once, unless its arguments come from each row of a sharded table.
        sources = (source for source, _ in outer_terms(self))
        once = all(isinstance(s, TableSource) and s.table.replicated for s in sources)
        rows = computed_beside(ANYWHERE, [*find(self.fields, Reach)])
        return rows.varying() if once and is_volatile(self) else rows


class Arrays(Leaf):
    """Rows that a server would be sent as arrays."""

    @property
    def subplans(self) -> Sequence[Subplan]:
        return ()

    @property
    def distribution(self) -> Distribution:
        return GATHERED


@dataclass(frozen=True, eq=False)
class SubplanScan(Arrays):
    """The rows of a subplan. If they are `sent`, they go wherever their statement runs."""

    subplan: Subplan
    sent: bool = False

    @property
    def subplans(self) -> Sequence[Subplan]:
        return (self.subplan,)

    @property
    def distribution(self) -> Distribution:
        return ANYWHERE if self.sent else GATHERED

    def signature(self) -> Hashable:
        return self.subplan


@dataclass(frozen=True, eq=False)
class BatchScan(Arrays):
    """Numbered rows, each with the rows of `matches` that have its number in their first column."""

    batch: Subplan
    matches: tuple[Subplan, ...] = ()

    @property
    def subplans(self) -> Sequence[Subplan]:
        return self.batch, *self.matches


@dataclass(frozen=True, eq=False)
class MatchScan(Arrays):
    """For the current row of a BatchScan: its rows of one of the matches."""

    batch: Source
    position: int
    columns: Columns

    @property
    def needs(self) -> Collection[Symbol]:
        return (self.batch,)


@dataclass(frozen=True, eq=False)
class Join(FromItem):
    PARTS = ("left", "right", "on")

    left: FromItem
    right: FromItem
    kind: JoinKind = "inner"
    on: Expr | None = None
    using: tuple[str, ...] = ()
    using_equalities: tuple[Expr, ...] = field(default=(), compare=False)
    natural: bool = False  # and its columns are not known, so that USING cannot say it
    alias: Tree | None = None
    using_alias: Tree | None = None

    @property
    def conditions(self) -> list[Expr]:
        return [*self.using_equalities] if self.using else conjuncts(self.on)

    @property
    def preserved(self) -> tuple[FromItem, ...]:
        """The sides that it never extends with NULLs."""
        sides = {"inner": (self.left, self.right), "left": (self.left,), "right": (self.right,)}
        return sides.get(self.kind, ())

    @cached_property
    def distribution(self) -> Distribution:
        return computed_beside(self.distribution_under(()), self)

    def distribution_under(self, conditions: Sequence[Expr]) -> Distribution:
        if self.kind == "inner":
            return _inner_join([self], conditions)
        left = self.left.distribution_under(conditions if self.kind == "left" else ())
        right = self.right.distribution_under(conditions if self.kind == "right" else ())
        joined = left.join(right, self.kind, set(equalities(self.conditions)))
        return (
            self.right.lateral_to(left) if self.kind == "left" and joined is SCATTERED else joined
        )


@dataclass(frozen=True, eq=False)
class From(Plan):
    """Every combination of the items' rows. With no items, one row."""

    PARTS = ("items",)

    items: tuple[FromItem, ...] = ()
    ordered: bool = field(default=False, compare=False)  # its joins have been planned

    @cached_property
    def distribution(self) -> Distribution:
        return join_distribution(self.items, ())


def keys_of(source: TableSource) -> Distribution:
    """Of a sharded table, with the columns that place its rows."""
    table = source.table
    keys = [] if SHARD in source.names else [Key(SHARD, (source, SHARD), True)]
    for name, real in source.real_names.items():
        if real == table.key:
            keys.append(Key(table.placement, (source, name), source.is_never_null(name)))
    links = frozenset(
        Link(family, tuple((source, n) for n in names), all(map(source.is_never_null, names)))
        for family, names in source.links
    )
    return Distribution(Layout.SPREAD, (*table.holders.values(),), frozenset(keys), links=links)


def join_distribution(items: Sequence[FromItem], conditions: Sequence[Expr]) -> Distribution:
    """Of a FROM and its WHERE."""
    return filtered(computed_beside(_inner_join(items, conditions), items), conditions)


def leaves(items: Iterable[FromItem]) -> Iterator[Leaf]:
    for item in items:
        if isinstance(item, Join):
            yield from leaves((item.left, item.right))
        elif isinstance(item, Leaf):
            yield item


def never_null_extended(items: Iterable[FromItem]) -> Iterator[TableSource]:
    for item in items:
        if isinstance(item, Join):
            yield from never_null_extended(item.preserved)
        elif isinstance(item, Scan):
            yield item.source


def without_inner_joins(items: Sequence[FromItem]) -> tuple[list[FromItem], list[Expr]]:
    """The same rows, as a list of items and the conditions on them."""
    found, conditions, pending = [], [], [*reversed(items)]
    while pending:
        item = pending.pop()
        if isinstance(item, Join) and item.kind == "inner":
            pending += (item.right, item.left)
            conditions += item.conditions
        else:
            found.append(item)
    return found, conditions


def file_scans(root: object) -> list[Scan]:
    return [scan for scan in find(root, Scan) if scan.reads_files]


def subplans_in(root: object) -> list[Subplan]:
    """Those that a server would be sent to run it, once for each use."""
    found: list[Subplan] = []
    for node in walk(root):
        if isinstance(node, Subplan):
            found.append(node)
        elif isinstance(node, Arrays):
            found += node.subplans
    return found


def _inner_join(items: Sequence[FromItem], filters: Sequence[Expr]) -> Distribution:
    sides, conditions = without_inner_joins(items)
    conditions += filters
    waiting = [(side, side.distribution_under(conditions)) for side in sides]
    if waiting and all(own is GATHERED for _, own in waiting):
        return GATHERED
    rows, equal = ANYWHERE, set(equalities(conditions)) if len(sides) > 1 else ()
    while waiting:
        for position, (side, own) in enumerate(waiting):
            joined = rows.join(own, "inner", equal)
            if joined.on_shards or (joined := side.lateral_to(rows)).on_shards:
                rows = joined
                del waiting[position]
                break
        else:
            return SCATTERED
    return rows
