"""Whether the rows that a function reads lie on the shard that calls it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.conditions import equated
from asyncexec.planner.logical.expressions import Call, ColumnRef, Reach, fields_of, identity_of
from asyncexec.planner.logical.relations import FunctionScan, Leaf, Scan, keys_of
from asyncexec.planner.logical.sources import Source, TableSource, Term
from asyncexec.planner.logical.subqueries import CteScan, Form, SubLink, SubqueryScan
from asyncexec.planner.logical.tree import Expr, find

Stored = tuple[TableSource, str]  # a column of a table


class Lineage:
    """Follows the columns of some blocks through their subqueries, to the tables that they scan."""

    def __init__(self, root: object) -> None:
        self._leaves: dict[Source, Leaf] = {leaf.source: leaf for leaf in find(root, Leaf)}

    def stored(self, term: Term | None) -> Stored | None:
        """The column of which it is a copy, unless it is NULL."""
        while term is not None:
            source, name = term
            match self._leaves.get(source):
                case Scan() as scan:
                    return None if scan.reads_files else (scan.source, name)
                case SubqueryScan(block=block) | CteScan(body=Block() as block) if (
                    source.names.count(name) == 1 and len(block.outputs) == len(source.names)
                ):
                    term = identity_of(block.outputs[source.names.index(name)])
                case _:
                    return None
        return None

    def out_of_reach(
        self, root: Block, shards: Sequence[str], *, within_tenants: bool
    ) -> Iterator[tuple[Call, Reach]]:
        """Of a block that `shards` run. `within_tenants`, only rows of one tenant ever pair."""
        tests = (condition for block in find(root, Block) for condition in block.conditions)
        matched = {call for test in tests for call in self._matched_with_keys(test)}
        for call in root.calls:
            for reach in call.reaches if call not in matched else ():
                if not self._is_local(reach, shards, within_tenants):
                    yield call, reach

    def _matched_with_keys(self, condition: Expr) -> Iterator[Call]:
        """As in `key IN (SELECT f())`, where the keys that `f` gives on other shards match no row.

        Nothing may tell NULL from false here, so it is looked for only under AND and OR.
        """
        if (logic := fields_of(condition, "BoolExpr")) and logic["boolop"] != "NOT_EXPR":
            for part in logic["args"]:
                yield from self._matched_with_keys(part)
        sides = equated(condition)
        if isinstance(condition, SubLink) and condition.form is Form.ANY and condition.tested:
            sides = (condition.tested, condition) if condition.operator in ((), ("=",)) else None
        for column, value in (sides, sides[::-1]) if sides else ():
            stored, call = self.stored(identity_of(column)), _lone_call(value)
            if stored and call and call.gives_keys_of:
                table, name = stored[0].table, stored[0].real_names.get(stored[1])
                is_matched = value is condition or not call.returns_set
                if is_matched and (table.placement, table.key) == (call.gives_keys_of, name):
                    yield call

    def _is_local(self, reach: Reach, shards: Sequence[str], within_tenants: bool) -> bool:
        if reach.source.table.files:  # no server has those rows
            return False
        if reach.only_shards and {*shards} <= {*reach.only_shards}:
            return True
        pairs: defaultdict[TableSource, set[tuple[Term, Term]]] = defaultdict(set)
        for column, value in zip(reach.columns, reach.values, strict=True):
            if stored := self.stored(identity_of(value)):
                pairs[stored[0]].add((stored, (reach.source, column)))
        return any(
            (within_tenants and source.of_tenants)
            or (source.sharded and lie_together(source, reach.source, equal))
            for source, equal in pairs.items()
        )


def lie_together(one: TableSource, other: TableSource, equal: Collection[object]) -> bool:
    """Whether their rows are on one shard if these pairs of their columns are `equal`."""
    return keys_of(one).meets(keys_of(other), equal)


def _lone_call(value: Expr) -> Call | None:
    """Of `f()`, `(SELECT f())` or `(SELECT * FROM f())`."""
    if isinstance(value, SubLink) and value.form in (Form.VALUE, Form.ANY):
        block = value.block
        if len(block.operators) != 1 or len(block.outputs) != 1:
            return None
        match block.items, block.outputs[0]:
            case (), Call() as call:
                return call
            case [FunctionScan() as scan], ColumnRef(source=source) if source is scan.source:
                [first, *others] = scan.fields.get("functions", [{}])
                is_plain = first and not (others or "ordinality" in scan.fields)
                return _lone_call(first["List"]["items"][0]) if is_plain else None
    return value if isinstance(value, Call) else None
