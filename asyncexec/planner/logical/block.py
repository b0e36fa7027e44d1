"""A query block: one SELECT, VALUES, set operation or write, as a chain of operators."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, ClassVar, TypeVar

from asyncexec.planner.logical.conditions import conjunction, conjuncts
from asyncexec.planner.logical.distribution import SCATTERED, Distribution, Key
from asyncexec.planner.logical.expressions import Ordering, identity_of
from asyncexec.planner.logical.operators import (
    Aggregate,
    Distinct,
    Filter,
    Limit,
    Operator,
    Project,
    Sort,
    Values,
    Window,
    group_members,
    resolved,
)
from asyncexec.planner.logical.plan import (
    Nested,
    Plan,
    Symbol,
    calls_in,
    computed_beside,
    sources_in,
)
from asyncexec.planner.logical.relations import From, FromItem
from asyncexec.planner.logical.sources import CteName, Level, Source
from asyncexec.planner.logical.tree import Expr, TreeNode
from asyncexec.sql.tree import Tree
from asyncexec.values.caching import cached_property

Op = TypeVar("Op", bound=Operator)

_LISTS = frozenset({"array_agg", "string_agg", "json_agg", "jsonb_agg", "xmlagg"})


@dataclass(frozen=True, eq=False)
class Block(Nested):
    """`root` leads down, through at most one operator of each kind, to the block's `leaf`.

    That is a From, Values, a SetOp or a Subplan.
    """

    PARTS = ("root", "ctes")

    root: Plan
    names: tuple[str, ...] | None = field(compare=False)  # None if only the server knows them
    level: Level = field(default_factory=Level, compare=False)
    ctes: With | None = None
    # Each part of its rows may be grouped, ordered and limited by itself.
    partial: bool = field(default=False, compare=False)
    # It is a correlated subquery's own part, which a shard runs for each row that it is sent.
    batched: bool = field(default=False, compare=False)
    reason: str = field(default="", compare=False)  # why it may need the evaluator

    def __post_init__(self) -> None:
        leaf, operators = _unstacked(self.root)
        outputs = next((op.values for op in operators if isinstance(op, Project)), ())
        clauses = [op.expressions for op in operators if not isinstance(op, Filter)]
        root = leaf
        for position, op in enumerate(operators):
            shared = () if self.partial else op.groupings(outputs, clauses)
            groups = tuple(frozenset(filter(None, map(identity_of, each))) for each in shared)
            if op.input is not root or op.groups != groups:
                operators[position] = replace(op, input=root, groups=groups)
            root = operators[position]
        vars(self).update(root=root, _leaf=leaf, _operators=operators)

    if TYPE_CHECKING:
        _leaf: ClassVar[Plan]
        _operators: ClassVar[list[Operator]]

    @property
    def leaf(self) -> Plan:
        return self._leaf

    @property
    def operators(self) -> Sequence[Operator]:
        """From the leaf upwards."""
        return self._operators

    def find(self, kind: type[Op]) -> Op | None:
        for op in self._operators:
            if isinstance(op, kind):
                return op
        return None

    def has(self, *kinds: type[Operator]) -> bool:
        return any(isinstance(op, kinds) for op in self._operators)

    def with_(self, *operators: Operator | None) -> Block:
        """With each of these in its place, instead of any other of its kind."""
        by_stage = {op.STAGE: op for op in (*self._operators, *filter(None, operators))}
        return replace(self, root=stacked(self._leaf, by_stage.values()))

    def without(self, *kinds: type[Operator]) -> Block:
        kept = [op for op in self._operators if not isinstance(op, kinds)]
        return replace(self, root=stacked(self._leaf, kept)) if self.has(*kinds) else self

    def over(self, rows: Plan) -> Block:
        """What it does after WHERE, applied to other rows."""
        above = (op for op in self._operators if not isinstance(op, Filter))
        return replace(self, root=stacked(rows, above))

    def reading(self, items: Iterable[FromItem]) -> Block:
        """With another FROM."""
        assert isinstance(self._leaf, From)
        leaf = replace(self._leaf, items=tuple(items))
        return replace(self, root=stacked(leaf, self._operators))

    def where(self, conditions: Sequence[Expr]) -> Block:
        """With another WHERE."""
        if (condition := conjunction(conditions)) is None:
            return self.without(Filter)
        old = self.find(Filter)
        return self.with_(replace(old, condition=condition) if old else Filter(condition))

    def named(self, values: Iterable[Expr] | None = None) -> Block:
        """With each output's name written out, so that it survives a change of its value."""
        assert self.names is not None
        return self.with_(Project(self.outputs if values is None else (*values,), self.names))

    @property
    def rows(self) -> Plan:
        """Its FROM and WHERE."""
        return self.find(Filter) or self._leaf

    @property
    def items(self) -> tuple[FromItem, ...]:
        return self._leaf.items if isinstance(self._leaf, From) else ()

    @property
    def conditions(self) -> list[Expr]:
        where = self.find(Filter)
        return conjuncts(where.condition) if where else []

    @property
    def clauses(self) -> list[object]:
        """The expressions of all that follows WHERE, in the order of SQL's text."""
        above = [op for op in self._operators if not isinstance(op, Filter)]
        above.sort(key=lambda op: (not isinstance(op, Distinct), not isinstance(op, Project)))
        return [op.expressions for op in above]

    @property
    def outputs(self) -> tuple[Expr, ...]:
        project = self.find(Project)
        return project.values if project else ()

    @property
    def group_keys(self) -> list[Expr]:
        """The expressions that it groups by, in any of its sets."""
        aggregate, outputs = self.find(Aggregate), self.outputs
        return [
            resolved(key, outputs) for key in group_members(aggregate.keys if aggregate else ())
        ]

    @property
    def order(self) -> tuple[Ordering, ...]:
        sort = self.find(Sort)
        return sort.keys if sort else ()

    @property
    def aggregated(self) -> bool:
        return self.has(Aggregate)

    @property
    def grouped(self) -> bool:
        aggregate = self.find(Aggregate)
        return aggregate is not None and bool(aggregate.keys)

    @property
    def has_grouping_sets(self) -> bool:
        aggregate = self.find(Aggregate)
        return aggregate is not None and aggregate.has_sets

    @property
    def windowed(self) -> bool:
        window = self.find(Window)
        return window is not None and window.used

    @property
    def counted(self) -> bool:
        """Whether it has a LIMIT, and not just an OFFSET."""
        limit = self.find(Limit)
        return limit is not None and limit.count is not None

    @property
    def is_set_operation(self) -> bool:
        return isinstance(self._leaf, SetOp)

    @property
    def is_select(self) -> bool:
        """As opposed to VALUES or a set operation."""
        return not isinstance(self._leaf, SetOp | Values)

    @property
    def ordered(self) -> bool:
        """Whether its joins have been planned."""
        return isinstance(self._leaf, From) and self._leaf.ordered

    @cached_property
    def sources(self) -> set[Source]:
        """Those of its own FROM."""
        return sources_in(self._leaf)

    @cached_property
    def subqueries(self) -> list[Block]:
        """The blocks that are directly inside it."""
        return [node for node in self._own_nodes if isinstance(node, Block)]

    def groupings(self) -> Iterator[list[Expr]]:
        """For each operator before ORDER BY that looks at several rows, what they share."""
        for op in self._operators:
            if op.STAGE < Sort.STAGE:
                yield from op.groupings(self.outputs, self.clauses)

    @cached_property
    def distribution(self) -> Distribution:
        """Its keys are by position."""
        return self._of_outputs(self.root.distribution)

    @cached_property
    def body_distribution(self) -> Distribution:
        """Before ORDER BY and LIMIT are applied."""
        ending = [op for op in self._operators if op.STAGE >= Sort.STAGE]
        body = ending[0].input if ending else self.root
        return self._of_outputs(computed_beside(body.distribution, [e.expressions for e in ending]))

    @cached_property
    def row_distribution(self) -> Distribution:
        """Of its FROM and WHERE, with the subqueries that it runs for each row."""
        return computed_beside(self.rows.distribution, self.clauses)

    def _of_outputs(self, rows: Distribution) -> Distribution:
        if self.is_set_operation:
            return rows
        if rows.whole:
            return rows.varying() if self._lists_in_any_order() else rows
        known = () if self.partial or self.names is None else self.outputs
        return rows.renamed((identity_of(value), at) for at, value in enumerate(known))

    def _lists_in_any_order(self) -> bool:
        """Whether it makes one list of rows that each copy may store in an order of its own."""
        calls = calls_in(self.outputs) if self.aggregated else ()
        lists = any(
            c.aggregate_of and c.name in _LISTS and "agg_order" not in c.fields for c in calls
        )
        return lists and self.is_closed and bool(self.tables)


@dataclass(frozen=True, eq=False)
class SetOp(Plan):
    PARTS = ("branches",)

    branches: tuple[Block, ...]
    operators: tuple[str, ...]  # how each but the first meets those before it, as in "UNION ALL"

    @cached_property
    def distribution(self) -> Distribution:
        rows, *others = (branch.distribution for branch in self.branches)
        for operator, other in zip(self.operators, others, strict=True):
            if rows.whole and other.whole:
                rows = rows.join(other, "inner")
            elif rows.spread and other[:2] == rows[:2]:
                rows = rows._replace(keys=_common_keys(rows, other, operator), links=frozenset())
                if operator != "UNION ALL" and not any(key.not_null for key in rows.keys):
                    return SCATTERED
            else:
                return SCATTERED
        return rows


@dataclass(frozen=True, eq=False)
class Cte(Plan):
    """The definition of a common table expression."""

    PARTS = ("body",)

    name: CteName = field(compare=False)
    body: Block
    options: Tree  # the parser's other fields

    @property
    def defines(self) -> Sequence[Symbol]:
        return (self.name,)

    @property
    def distribution(self) -> Distribution:
        return self.body.distribution


@dataclass(frozen=True, eq=False)
class With(TreeNode):
    """Each definition refers only to itself and to those before it."""

    PARTS = ("definitions",)

    definitions: tuple[Cte, ...]
    recursive: bool = False
    isolated: bool = field(default=False, compare=False)  # one recursion, set apart to run whole

    def followed_by(self, inner: With | None) -> With:
        if inner is None:
            return self
        return With(self.definitions + inner.definitions, self.recursive or inner.recursive)


def stacked(leaf: Plan, operators: Iterable[Operator | None]) -> Plan:
    """The operators over `leaf`, in SQL's order."""
    for op in sorted(filter(None, operators), key=lambda op: op.STAGE):
        leaf = op if op.input is leaf else replace(op, input=leaf)
    return leaf


def _common_keys(left: Distribution, right: Distribution, operator: str) -> frozenset[Key]:
    """Of a set operation's result. A NULL key can be in it only if it could be on these sides."""

    def not_null(ours: bool, theirs: bool) -> bool:
        kind = operator.split()[0]
        return {"UNION": ours and theirs, "INTERSECT": ours or theirs, "EXCEPT": ours}[kind]

    return frozenset(
        a._replace(not_null=not_null(a.not_null, b.not_null))
        for a in left.keys
        for b in right.keys
        if (a.family, a.column) == (b.family, b.column)
    )


def _unstacked(root: Plan) -> tuple[Plan, list[Operator]]:
    operators = []
    while isinstance(root, Operator):
        operators.append(root)
        root = root.input
    return root, operators[::-1]
