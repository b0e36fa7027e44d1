"""What all nodes of a plan have in common, and the questions that can be asked of any part."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from asyncexec.planner.logical.distribution import GATHERED, Distribution, Layout
from asyncexec.planner.logical.expressions import Call, ColumnRef, Reach
from asyncexec.planner.logical.sources import INPUT, CteName, Source, TableSource, Term
from asyncexec.planner.logical.tree import Expr, TreeNode, contains, walk
from asyncexec.values.caching import cached_property
from asyncexec.values.types import Column, Columns

Symbol = Source | CteName


class Plan(TreeNode):
    """A node that gives rows."""

    @property
    def distribution(self) -> Distribution:
        raise NotImplementedError

    @property
    def defines(self) -> Sequence[Symbol]:
        """What it gives the expressions above it to refer to."""
        return ()

    @property
    def needs(self) -> Collection[Symbol]:
        """What it refers to, beside what its parts do."""
        return ()

    @property
    def tables(self) -> Sequence[TableSource]:
        """Those that it reads, beside what its parts do."""
        return ()


class Nested(Plan):
    """A plan whose names are its own. It answers for its parts, so each is looked at once."""

    @cached_property
    def outer_terms(self) -> list[Term]:
        return outer_terms(self.parts)

    @cached_property
    def needs(self) -> Collection[Symbol]:
        used: set[Symbol] = set()
        inside: set[Symbol] = set()
        for node in self._own_nodes:
            if isinstance(node, ColumnRef):
                used.update((node.source, *node.binding.rivals))
            elif isinstance(node, Plan):
                used.update(node.needs)
                inside.update(node.defines)
        return used - inside

    @cached_property
    def tables(self) -> Sequence[TableSource]:
        return _tables(self._own_nodes)

    @cached_property
    def calls(self) -> list[Call]:
        return _calls(self._own_nodes)

    @property
    def is_closed(self) -> bool:
        """Whether it can be run by itself."""
        return not self.needs

    @cached_property
    def _own_nodes(self) -> list[Expr]:
        return [node for node in own_nodes(self.parts) if type(node) is not dict]


class Subquery(TreeNode):
    """An expression that runs a query."""

    def computed_beside(self, rows: Distribution) -> Distribution:
        """Of `rows`, once it is computed for each of them."""
        raise NotImplementedError

    def filters_in_place(self, rows: Distribution) -> bool:
        """Whether each shard can decide it for its own rows, if NULL is as good as false."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False, kw_only=True)
class Subplan(Plan):
    """Rows that come to the executor. Its columns are named c0, c1, ….

    The rules are done with it, so no walk looks inside.
    """

    columns: Columns
    estimated_rows: float | None = None

    @property
    def distribution(self) -> Distribution:
        return GATHERED

    @property
    def defines(self) -> Sequence[Symbol]:
        return (INPUT,)

    @property
    def inputs(self) -> Sequence[Subplan]:
        """Those whose rows go into its own."""
        return ()

    def estimated(self, rows: float | None) -> Self:
        return replace(self, estimated_rows=rows)

    def signature(self) -> Hashable:
        return self


def numbered(columns: Iterable[Column]) -> Columns:
    return tuple(Column(f"c{position}", column.type) for position, column in enumerate(columns))


def own_nodes(root: object) -> Iterator[Expr]:
    """As `walk`, but it does not look inside a block."""
    return walk(root, _is_not_nested)


def outer_terms(root: object) -> list[Term]:
    """The columns that it uses and does not define."""
    used: dict[Term, None] = {}
    inside: set[Symbol] = set()
    for node in own_nodes(root):
        if isinstance(node, ColumnRef):
            used[node.term] = None
        elif isinstance(node, Nested):
            used |= dict.fromkeys(node.outer_terms)
        elif isinstance(node, Plan):
            inside.update(node.defines)
    return [term for term in used if term[0] not in inside]


def sources_in(root: object) -> set[Source]:
    """Those that it defines, without its subqueries' own."""
    plans = (node for node in own_nodes(root) if isinstance(node, Plan))
    return {symbol for plan in plans for symbol in plan.defines if isinstance(symbol, Source)}


def tables_in(root: object) -> list[TableSource]:
    """Also those of the common table expressions that it refers to."""
    return _tables(own_nodes(root))


def reads_shards(root: object) -> bool:
    return any(source.sharded for source in tables_in(root))


def calls_in(root: object) -> list[Call]:
    return _calls(own_nodes(root))


def own_calls(root: object) -> Iterator[Call]:
    """Without those of its subqueries."""
    return (node for node in own_nodes(root) if isinstance(node, Call))


def is_volatile(root: object) -> bool:
    return any(call.volatile for call in calls_in(root))


def returns_set(root: object) -> bool:
    return any(call.returns_set for call in calls_in(root))


def has_subquery(root: object) -> bool:
    return contains(root, Subquery)


def computed_beside(rows: Distribution, expressions: object) -> Distribution:
    """Of `rows`, once `expressions` are computed for each of them."""
    for node in own_nodes(expressions) if rows.on_shards else ():
        if isinstance(node, Call) and node.volatile:
            rows = rows.varying()
        elif isinstance(node, Reach) and rows.whole and node.only_shards:
            rows = rows.join(Distribution(Layout.WHOLE, node.only_shards), "left")
        elif isinstance(node, Subquery):
            rows = node.computed_beside(rows)
    return rows


def filtered(rows: Distribution, conditions: Iterable[Expr]) -> Distribution:
    for condition in conditions:
        if not (isinstance(condition, Subquery) and condition.filters_in_place(rows)):
            rows = computed_beside(rows, condition)
    return rows


def _is_not_nested(node: Expr) -> bool:
    return not isinstance(node, Nested)


def _tables(nodes: Iterable[Expr]) -> list[TableSource]:
    found: dict[TableSource, None] = {}
    for node in nodes:
        if isinstance(node, Plan):
            found |= dict.fromkeys(node.tables)
        elif isinstance(node, Reach) and node.only_shards:
            found[node.source] = None
    return [*found]


def _calls(nodes: Iterable[Expr]) -> list[Call]:
    found: list[Call] = []
    for node in nodes:
        if isinstance(node, Call):
            found.append(node)
        elif isinstance(node, Nested):
            found += node.calls
    return found
