"""Keeps the rows of different tenants from pairing in FROM."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from asyncexec.errors import PlanError
from asyncexec.planner.isolation.labels import (
    Label,
    Labels,
    first_of,
    label_of,
    refusal,
    same_tenant,
)
from asyncexec.planner.isolation.outputs import unknown_columns
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.conditions import conjunction, conjuncts, equalities
from asyncexec.planner.logical.expressions import ColumnRef, expression
from asyncexec.planner.logical.operators import Project
from asyncexec.planner.logical.origins import Origins
from asyncexec.planner.logical.relations import FromItem, FunctionScan, Join, Leaf, Scan, leaves
from asyncexec.planner.logical.sources import SHARD, Binding, Source, TableSource
from asyncexec.planner.logical.subqueries import SubqueryScan
from asyncexec.planner.logical.tree import Expr, contains, find, transform, transform_parts
from asyncexec.values.types import INTEGERS


class Pairing:
    """`leaf` and `condition` rewrite what stands in FROM, with any subqueries in that."""

    def __init__(
        self,
        labels: Labels,
        leaf: Callable[[Leaf], tuple[Leaf, Label | None]],
        condition: Callable[[Expr | None], Expr | None],
    ) -> None:
        self._labels = labels
        self._leaf = leaf
        self._condition = condition

    def item(self, item: FromItem) -> tuple[FromItem, Label | None]:
        if not isinstance(item, Join):
            assert isinstance(item, Leaf)
            return self._leaf(item)
        (left, a), (right, b) = self.item(item.left), self.item(item.right)
        on, kind = self._condition(item.on), item.kind
        label = a or b
        if a and b:
            if item.natural or item.using:
                raise unknown_columns()
            narrowed = {"inner": (a, b), "left": (b,), "right": (a,)}.get(kind, ())
            test, sure = self.pair(a, b, conjuncts(on), narrowed)
            on, label = conjunction([*conjuncts(on), test]), joined(a, b, kind, sure=sure)
        for side, own in ((item.left, a), (item.right, b)):
            if own and not any(side is kept for kept in item.preserved):
                self._labels.optional.update(leaf.source for leaf in leaves([side]))
                label = own._replace(always=False) if label is own else label
        return replace(item, left=left, right=right, on=on), label

    def pair(
        self, a: Label, b: Label, conditions: Sequence[Expr], narrowed: Sequence[Label]
    ) -> tuple[Expr, bool]:
        """The test for one tenant, and whether rows that meet `conditions` are sure to have one.

        The rows of the `narrowed` sides have no effect unless they pass it.
        """
        labels = self._labels
        compared = [*equalities(conditions)]
        direct = (
            (label_of(x[0]), label_of(y[0]))
            for x, y in compared
            if x[0] in a.members and y[0] in b.members
            if labels.is_witness(x) and labels.is_witness(y)
        )
        witnessed = {x[0] for x, _ in compared if labels.is_witness(x)}
        sure = all(side.always or not witnessed.isdisjoint(side.members) for side in (a, b))
        ours, theirs = next(direct, (a.value, b.value))
        if sure and isinstance(ours, ColumnRef) and isinstance(theirs, ColumnRef):
            for side, one, other in ((a, ours, theirs), (b, theirs, ours)):
                if side in narrowed and one.source in labels.traits:
                    labels.note_same_tenant(one.source, other.source)
        return same_tenant(ours, theirs, sure=sure), sure


def joined(a: Label, b: Label, kind: str, *, sure: bool) -> Label:
    members = a.members + b.members
    # A table's own label tells the planner where the rows lie.
    both = (b, a) if _is_a_tables(b) and not _is_a_tables(a) else (a, b)
    for side in {"inner": both, "left": (a,), "right": (b,)}.get(kind, ()):
        if side.always or sure:
            return Label(side.value, side.always or kind == "inner", members)
    return Label(first_of([a.value, b.value]) or a.value, a.always and b.always, members)


def _is_a_tables(label: Label) -> bool:
    return isinstance(label.value, ColumnRef) and isinstance(label.value.source, TableSource)


def without_alias(block: Block, join: Join) -> Block:
    """A join's alias hides its tables, and so their labels."""
    assert join.alias
    alias, inside = join.alias["aliasname"], {leaf.source for leaf in leaves([join])}
    users = [inner for inner in find(block.root, Block) if inside & dict(inner.outer_terms).keys()]
    others = {source.alias for each in (block, *users) for source in each.sources - inside}
    others |= {source.alias for source, _ in block.outer_terms}
    merged = {name for each in _joins(join) for name in each.using}
    hidden = refusal("a join's alias hides the tenants of its tables", "Leave the alias out.")
    if "colnames" in join.alias or block.names is None or others & {s.alias for s in inside}:
        raise hidden

    def spelt(node: Expr) -> Expr | None:
        if node is join:
            return replace(join, alias=None)
        if not isinstance(node, ColumnRef) or node.source not in inside or node.path[0] != alias:
            return None
        if node.name in merged:
            return replace(node, path=(node.name,))
        if node.binding.rivals:
            raise hidden
        return _column(node.source, node.name)

    return transform_parts(block, spelt)


def with_star_divided(block: Block) -> Block:
    """A bare `*` beside a function would take in the labels, so each item lists its own part."""
    project = block.find(Project)
    joins = [join for item in block.items for join in _joins(item)]
    if (
        block.names is not None
        or not project
        or any(j.using or j.natural or j.alias for j in joins)
    ):
        return block
    columns: list[tuple[Expr, str | None]] = []
    for value, name in project.labelled:
        if isinstance(value, ColumnRef) and value.star and not value.path:
            columns += ((each, None) for leaf in leaves(block.items) for each in _columns(leaf))
        else:
            columns.append((value, name))
    return block.with_(Project((*(v for v, _ in columns),), (*(name for _, name in columns),)))


def _columns(leaf: Leaf) -> list[ColumnRef]:
    source, names = leaf.source, leaf.source.names
    inner = leaf.block if isinstance(leaf, SubqueryScan) else getattr(leaf, "body", None)
    is_known = isinstance(leaf, Scan) or (inner and inner.names is not None and SHARD not in names)
    if is_known and len({*names}) == len(names):
        return [_column(source, name) for name in names]
    return [ColumnRef(Binding(source, "*", False, (source,)), (source.alias,), star=True)]


def aliased_joins(block: Block) -> list[Join]:
    """Each before those inside it."""
    return [join for item in block.items for join in _joins(item) if join.alias]


def without_using(block: Block) -> Block:
    """USING leaves no room for another condition, so its joins get an ON instead."""
    joins = [join for item in block.items for join in _joins(item) if join.using]
    if not joins:
        return block
    if block.names is None or any(join.using_alias or join.alias for join in joins):
        raise unknown_columns()
    origins, sources = Origins(block), block.sources
    names = {name for join in joins for name in join.using}
    merged: dict[Binding, Expr] = {}

    def spelt(node: Expr) -> Expr | None:
        if not isinstance(node, ColumnRef) or node.source not in sources:
            return None
        if len(node.path) > 1 or node.name not in names:
            return None
        if node.binding in merged:
            return merged[node.binding]
        return None if node.binding.rivals else _column(node.source, node.name)

    def with_on(item: FromItem) -> FromItem:
        if not isinstance(item, Join):
            return transform(item, spelt)
        left, right = with_on(item.left), with_on(item.right)
        on = conjunction(transform(item.conditions, spelt))
        for name in sorted({*item.using} - {c.path[0] for c in find(item.conditions, ColumnRef)}):
            if contains(item, FunctionScan):
                raise unknown_columns()
            message = f'column "{name}" specified in USING clause does not exist in both tables'
            raise PlanError(message, sqlstate="42703")
        for a, b in (find(equality, ColumnRef) for equality in item.using_equalities):
            kept = b if item.kind == "right" else a
            values = [spelt(side) or side for side in (kept, a if kept is b else b)]
            first, second = (origins.type_of(side.term) for side in (a, b))
            if item.kind == "full":
                both = Binding(a.source, a.name, False, (b.source,))
                merged[both] = expression("coalesce($1, $2)", *values)
            elif first and second and first.kind is not second.kind:
                # The column has the type that the two have in common.
                cast = "CASE WHEN true THEN $1 ELSE $2 END"
                if first.kind in INTEGERS and second.kind in INTEGERS:
                    cast = f"$1::{max(first.kind, second.kind, key=INTEGERS.index)}"
                merged[kept.binding._replace(direct=False)] = expression(cast, *values)
        return replace(item, left=left, right=right, on=on, using=(), using_equalities=())

    items = [*map(with_on, block.items)]
    rest = (block.named() if block.outputs else block).reading(())
    return transform_parts(rest, spelt).reading(items)


def _joins(item: FromItem) -> list[Join]:
    return [item, *_joins(item.left), *_joins(item.right)] if isinstance(item, Join) else []


def _column(source: Source, name: str) -> ColumnRef:
    return ColumnRef(Binding(source, name), (source.alias, name))
