"""Walks a statement from its tables upwards, and has each clause take account of the labels."""

from __future__ import annotations

from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from operator import is_not

from asyncexec.catalog.catalog import Catalog
from asyncexec.errors import UnsupportedError
from asyncexec.planner.isolation import grouping, passing, shapes, strays
from asyncexec.planner.isolation.expressions import Expressions
from asyncexec.planner.isolation.joins import (
    Pairing,
    aliased_joins,
    joined,
    with_star_divided,
    without_alias,
    without_using,
)
from asyncexec.planner.isolation.keys import keys_of
from asyncexec.planner.isolation.labels import (
    Label,
    Labels,
    Rewritten,
    Shape,
    Traits,
    label_of,
    refusal,
    same_tenant,
)
from asyncexec.planner.isolation.outputs import by_name, unknown_columns, with_labels_passed_on
from asyncexec.planner.logical.block import Block, Cte, SetOp, stacked
from asyncexec.planner.logical.bound import Bound
from asyncexec.planner.logical.conditions import conjuncts, equalities
from asyncexec.planner.logical.expressions import ColumnRef
from asyncexec.planner.logical.operators import (
    NO_ROWS,
    Aggregate,
    Distinct,
    Filter,
    Operator,
    Values,
)
from asyncexec.planner.logical.plan import tables_in
from asyncexec.planner.logical.relations import From, Join, Leaf, Scan, leaves
from asyncexec.planner.logical.sources import SHARD, Aliases, CteName, Source, TableSource
from asyncexec.planner.logical.subqueries import CteScan, SubLink, SubqueryScan, relinked
from asyncexec.planner.logical.tree import find, signature, transform_parts
from asyncexec.planner.logical.writes import Insert, Modify


def isolate_joins(catalog: Catalog, bound: Bound, *, pruned: bool) -> None:
    """Rewrites its block. A statement that reads one tenant means the same as it is.

    So nothing is refused until its tables are `pruned`, which may leave only one.
    """
    sources = [source for source in bound.tables if _has_tenants_rows(source)]
    tables = [source.table for source in sources]
    if len({name for table in tables for name in (*table.holders.values(), *table.unread)}) < 2:
        return
    labels = Labels()
    for source, keys in keys_of(catalog, bound.block, sources).items():
        assert isinstance(source, TableSource)
        required = [*filter(source.is_never_null, source.names)]
        own = [*map(frozenset[object], keys)]
        labels.traits[source] = Traits(own, True, (), required, origin=source, transparent=True)
        source.relies_on_keys_of.append(source.table)
    with nullcontext() if pruned else suppress(UnsupportedError):
        bound.block = _Rewriter(labels, bound.block).statement()
    for source in sources if pruned else ():
        if SHARD in source.names and SHARD in source.used:
            raise refusal(
                f'the column _shard of "{source.table.name}" hides the name of its tenant',
                "Give the column another name with the table's alias.",
            )


def _has_tenants_rows(source: TableSource) -> bool:
    table = source.table
    return source.of_tenants and not (table.named_shard or table.is_system)


class _Rewriter:
    def __init__(self, labels: Labels, root: Block) -> None:
        self._labels = labels
        self._root = root
        self._aliases = Aliases(leaf.alias for leaf in find(root, Leaf))
        self._expressions = Expressions(labels, self._aliases, self._query)
        self._shapes: dict[Source | CteName, Shape] = {}
        self._within: dict[Source | None, Source | None] = {}  # of each subquery in FROM
        self._recursions: set[CteName] = set()  # they pass labels on, used or not

    def statement(self) -> Block:
        block = self._query(self._root).block
        return relinked(with_labels_passed_on(block, self._shapes, self._recursions))

    def _query(
        self, block: Block, *, pairs: bool = False, defines: CteName | None = None
    ) -> Rewritten:
        """If it `pairs`, its rows are joined to the outer row that it refers to."""
        self._expressions.open.append(block)
        if block.ctes:
            definitions = tuple(map(self._definition, block.ctes.definitions))
            block = replace(block, ctes=replace(block.ctes, definitions=definitions))
        if isinstance(block.leaf, SetOp):
            done = self._set_operation(block, block.leaf, pairs, defines)
        elif isinstance(block.leaf, From):
            done = self._select(block, pairs)
        else:
            done = Rewritten(replace(block, root=self._expressions.values(block.root)), None)
            for row in done.block.leaf.rows if isinstance(done.block.leaf, Values) else ():
                passing.note_outputs(self._labels, block.level, row)
        self._labels.stray_outputs[done.block.level] = self._labels.stray_outputs.setdefault(
            block.level, {}
        )
        self._expressions.open.pop()
        return done

    def _definition(self, cte: Cte) -> Cte:
        body, shape, _ = self._query(cte.body, defines=cte.name if cte.name.recursive else None)
        self._labels.stray_outputs[cte.name] = self._labels.stray_outputs[body.level]
        if shape:
            self._shapes[cte.name] = shape._replace(traits=replace(shape.traits, transparent=False))
        return replace(cte, body=body)

    def _set_operation(
        self, block: Block, leaf: SetOp, pairs: bool, recursion: CteName | None
    ) -> Rewritten:
        done: list[Rewritten] = []
        for branch in leaf.branches:
            if recursion and done and any(s in self._labels.traits for s in block.tables):
                # The later rows come from the first, and may be of a tenant if those are not.
                first = shapes.shape_of_branches([each.shape for each in done])
                self._shapes[recursion] = first or Shape(None, Traits())
            done.append(self._query(branch, pairs=pairs))
        lost = {
            n: c for each in done for n, c in self._labels.stray_outputs[each.block.level].items()
        }
        self._labels.stray_outputs[block.level] = lost
        for cause in lost.values() if {*leaf.operators} != {"UNION ALL"} else ():
            raise strays.lost(cause, "made distinct")
        leaf = replace(leaf, branches=tuple(each.block for each in done))
        block = replace(block, root=stacked(leaf, map(self._operator, block.operators)))
        shape = shapes.shape_of_branches([each.shape for each in done])
        within = done[0].within if all(each.within is done[0].within for each in done) else None
        if shape and recursion:
            self._recursions.add(recursion)
            own = (scan for scan in find(block, CteScan) if scan.cte is recursion)
            recursion.stays_in_tenant = shape.traits.always and all(
                any(
                    scan.source in each.block.sources and not each.block.aggregated for each in done
                )
                for scan in own
            )
        if shape is None or {*leaf.operators} == {"UNION ALL"} or within or recursion:
            return Rewritten(block, shape, within)
        return Rewritten(*shapes.compared_by_tenant(self._labels, block, shape, self._aliases))

    def _select(self, block: Block, pairs: bool) -> Rewritten:
        labels, level = self._labels, block.level
        if insert := block.find(Insert):
            labels.excluded = insert.target
        while join := next(filter(self._hides_labels, aliased_joins(block)), None):
            block = without_alias(block, join)
        if sum(map(self._may_have_labels, leaves(block.items))) > 1:
            block = with_star_divided(without_using(block))
        block, label, within = self._rows(block, pairs)
        if within:
            labels.confined.add(level)
        if aggregate := block.find(Aggregate):
            self._expressions.group_keys.update(map(signature, block.group_keys))
            self._expressions.values(
                [*find(block.group_keys, SubLink)]
            )  # to learn which of them give ids
            keys, of_groups = grouping.grouped_by_tenant(labels, block, aggregate.keys)
            block = block.with_(replace(aggregate, keys=tuple(keys)))
            if within and of_groups is None and within.level not in labels.groups:
                of_groups = self._expressions.outer_label(within)
            certain = isinstance(of_groups, ColumnRef) and labels.is_certain(of_groups.source)
            always = certain and not block.has_grouping_sets
            label = Label(of_groups, always, label.members if label else ()) if of_groups else None
            labels.groups[level] = of_groups
        written = block.outputs
        block = block.with_(
            *(self._operator(op) for op in block.operators if not isinstance(op, Filter))
        )
        if block.names is not None and any(map(is_not, block.outputs, written)):
            block = block.named()
        distinct = block.find(Distinct)
        if distinct and distinct.on:
            block = grouping.distinct_on_tenant(labels, block, distinct)
        elif distinct:
            if block.names is None and label:
                raise unknown_columns()
            strays.check_grouped(labels, block.outputs)
            of_rows = labels.of_keys(block.outputs)
            certain = isinstance(of_rows, ColumnRef) and labels.is_certain(of_rows.source)
            always = certain and label is not None and label.always
            label = Label(of_rows, always, label.members) if label and of_rows else None
        if not within:
            block = grouping.with_ties_broken(labels, block)
        shape = shapes.shape_of(labels, block, label) if label else None
        passing.note_outputs(self._labels, level, block.outputs)
        labels.groups.pop(level, None)
        if shape and distinct and not distinct.on and not within:
            block, shape = shapes.distinct_by_tenant(labels, block, shape, self._aliases)
        return Rewritten(block, shape, within)

    def _rows(self, block: Block, pairs: bool) -> tuple[Block, Label | None, Source | None]:
        """Its FROM and WHERE."""
        labels = self._labels
        pairing = Pairing(labels, partial(self._leaf, block), self._expressions.values)
        found = [*map(pairing.item, block.items)]
        conditions = [
            part for old in block.conditions for part in conjuncts(self._expressions.values(old))
        ]
        label: Label | None = None
        merges = (write := block.find(Modify)) is not None and write.COMMAND == "Merge"
        for own in (own for _, own in found if own):
            if label:
                test, sure = pairing.pair(label, own, conditions, () if merges else (label, own))
                conditions.append(test)
                own = joined(label, own, "inner", sure=sure and not merges)
            label = own
        within = self._within.get(getattr(found[0][0], "source", None)) if len(found) == 1 else None
        for _, inner, outer in filter(
            None, map(self._expressions.correlations.get, map(id, conditions))
        ):
            if inner.level is block.level:
                labels.note_same_tenant(inner, within := outer)
        referred = [term for term in block.outer_terms if labels.of(term[0]) is not None]
        if pairs and label and referred and not (within or block.aggregated):
            within = referred[0][0]
            compared = {x[0] for x, _ in equalities(conditions) if labels.is_witness(x)}
            sure = labels.is_certain(within) or within in compared
            sure &= label.always or not compared.isdisjoint(label.members)
            conditions.append(
                same_tenant(label.value, self._expressions.outer_label(within), sure=sure)
            )
            if sure and isinstance(label.value, ColumnRef):
                labels.note_same_tenant(label.value.source, within)
            within = within if sure else None
        return block.reading(item for item, _ in found).where(conditions), label, within

    def _leaf(self, block: Block, leaf: Leaf) -> tuple[Leaf, Label | None]:
        source, shape, within = leaf.source, None, None
        if isinstance(leaf, SubqueryScan):
            inner, shape, within = self._query(leaf.block, pairs=leaf.lateral)
            leaf = replace(leaf, block=inner)
            self._within[source] = within
            self._shapes |= {source: shape} if shape else {}
        elif isinstance(leaf, CteScan):
            shape = self._shapes.get(leaf.cte)
        elif not isinstance(leaf, Scan):
            leaf = transform_parts(leaf, self._expressions.value)
        passing.note_columns(self._labels, leaf)
        if shape:
            self._labels.traits[source] = by_name(shape.traits, source)
        traits = self._labels.traits.get(source)
        if traits is None or within in block.sources:  # then it is paired already
            return leaf, None
        return leaf, Label(label_of(source), traits.always, (source,))

    def _hides_labels(self, join: Join) -> bool:
        return any(map(self._may_have_labels, leaves([join])))

    def _may_have_labels(self, leaf: Leaf) -> bool:
        if isinstance(leaf, CteScan):
            return leaf.cte in self._shapes
        return any(source in self._labels.traits for source in tables_in(leaf))

    def _operator(self, op: Operator) -> Operator:
        op = replace(op, input=NO_ROWS)
        if isinstance(op, Aggregate):
            with self._expressions.before_grouping():
                keys = self._expressions.values(op.keys)
            return replace(op, keys=keys, having=self._expressions.values(op.having))
        return transform_parts(op, self._expressions.value)
