"""Makes a block's parts mean the same wherever they are moved to."""

from dataclasses import replace

from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.builders import subquery_scan
from asyncexec.planner.logical.conditions import conjunction
from asyncexec.planner.logical.distribution import JoinKind
from asyncexec.planner.logical.expressions import TRUE, ColumnRef, column_of, expression
from asyncexec.planner.logical.grouping import by_position
from asyncexec.planner.logical.origins import Origins
from asyncexec.planner.logical.relations import (
    From,
    FromItem,
    FunctionScan,
    Join,
    Leaf,
    Scan,
    leaves,
)
from asyncexec.planner.logical.sources import Binding, Source
from asyncexec.planner.logical.subqueries import CteScan, SubqueryScan
from asyncexec.planner.logical.tree import Expr, find, transform, transform_parts
from asyncexec.values.caching import cached_property
from asyncexec.values.types import INTEGERS


class _Unclear(Exception):
    """Only the server knows what some name means."""


def qualified(block: Block) -> Block | None:
    """The same block, in which its sources' aliases are unique and qualify every reference.

    Its outputs are all named and referred to by position, and its joins have no USING or alias.
    """
    if block.names is None or block.ctes or not isinstance(block.leaf, From):
        return None
    try:
        return _Qualifier(block).rewrite()
    except _Unclear:
        return None


class _Qualifier:
    def __init__(self, block: Block) -> None:
        self._block = block
        self._functions: set[Source] = set()
        self._merged: dict[Binding, Expr] = {}

    def rewrite(self) -> Block:
        block = self._block
        for leaf in leaves(block.items):
            self._check(leaf)
        items = [*map(self._item, block.items)]
        rest = transform(block.named().reading(()), self._reference)
        return transform_parts(rest, by_position).reading(items)

    def _check(self, leaf: Leaf) -> None:
        names = leaf.source.names
        if isinstance(leaf, FunctionScan) and leaf.kind == "RangeFunction":
            self._functions.add(leaf.source)
        elif (
            isinstance(leaf, FunctionScan | CteScan)
            or len(set(names)) < len(names)
            or (isinstance(leaf, SubqueryScan) and leaf.block.names is None)
        ):
            raise _Unclear

    def _item(self, item: FromItem) -> FromItem:
        if isinstance(item, Join):
            if item.natural or len(item.using_equalities) < len(item.using):
                raise _Unclear
            left, right = self._item(item.left), self._item(item.right)
            conditions = transform(item.conditions, self._reference)
            for equality in item.using_equalities:
                self._merge(equality, item.kind)
            return Join(left, right, item.kind, conjunction(conditions) or TRUE)
        if isinstance(item, Scan):
            return replace(item, alias=item.source.unique_alias)
        item = transform(item, self._reference)
        return subquery_scan(item.block, item.source) if isinstance(item, SubqueryScan) else item

    @cached_property
    def _origins(self) -> Origins:
        return Origins(self._block)

    def _merge(self, equality: Expr, kind: JoinKind) -> None:
        """Notes what the column that USING makes of two stands for."""
        a, b = find(equality, ColumnRef)
        left, right = (self._reference(side) or side for side in (a, b))
        first, second = (self._origins.type_of(side.term) for side in (a, b))
        if first is None or second is None:
            raise _Unclear
        if kind == "full":
            merged = Binding(a.source, a.name, False, (b.source,))
            self._merged[merged] = expression("coalesce($1, $2)", left, right)
        elif first.kind in INTEGERS and second.kind in INTEGERS:
            kept, value, own = (b, right, second) if kind == "right" else (a, left, first)
            wider = max(first.kind, second.kind, key=INTEGERS.index)
            if wider is not own.kind:
                self._merged[kept.binding._replace(direct=False)] = expression(
                    f"$1::{wider}", value
                )
        elif first != second:
            raise _Unclear

    def _reference(self, node: Expr) -> Expr | None:
        if not isinstance(node, ColumnRef) or node.qualified:
            return None
        binding = node.binding
        if self._block.sources.isdisjoint((binding.source, *binding.rivals)):
            return None
        if binding in self._merged:
            return self._merged[binding]
        of_a_function = binding.rivals == (binding.source,) and binding.source in self._functions
        if (binding.rivals and not of_a_function) or node.star:
            raise _Unclear
        return column_of(node.term)
