"""Walks a statement from its tables upwards, and has each clause take account of the labels."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

from asyncexec.catalog.catalog import Catalog
from asyncexec.errors import UnsupportedError
from asyncexec.planner.isolation import grouping, shapes, subqueries
from asyncexec.planner.isolation.joins import Pairing, joined, without_using
from asyncexec.planner.isolation.keys import keys_of
from asyncexec.planner.isolation.labels import (
    Label,
    Labels,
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
from asyncexec.planner.logical.expressions import Call, ColumnRef, expression, identity_of, parsed
from asyncexec.planner.logical.operators import NO_ROWS, Aggregate, Distinct, Filter, Operator
from asyncexec.planner.logical.plan import tables_in
from asyncexec.planner.logical.relations import From, Leaf, Scan, leaves
from asyncexec.planner.logical.sources import SHARD, Aliases, CteName, Level, Source, TableSource
from asyncexec.planner.logical.subqueries import CteScan, Form, SubLink, SubqueryScan, relinked
from asyncexec.planner.logical.tree import Expr, find, signature, transform, transform_parts
from asyncexec.planner.logical.writes import Insert, Modify

T = TypeVar("T")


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


class _Rewritten(NamedTuple):
    block: Block
    shape: Shape | None  # None if its rows belong to no tenant
    within: Source | None = None  # an outer source, to whose tenant its rows are confined


class _Rewriter:
    def __init__(self, labels: Labels, root: Block) -> None:
        self._labels = labels
        self._root = root
        self._aliases = Aliases(leaf.alias for leaf in find(root, Leaf))
        self._shapes: dict[Source | CteName, Shape] = {}
        self._recursions: set[CteName] = set()  # they pass labels on, used or not
        self._open: list[Block] = []  # the block at hand, and those around it
        self._correlations: dict[int, tuple[Expr, Source, Source]] = {}  # by their tests' ids
        self._confined: set[object] = set()  # the levels whose rows are of one tenant
        self._group_keys: set[object] = set()  # the signatures of all that is grouped by

    def statement(self) -> Block:
        block = self._query(self._root).block
        return relinked(with_labels_passed_on(block, self._shapes, self._recursions))

    def _query(
        self, block: Block, *, pairs: bool = False, defines: CteName | None = None
    ) -> _Rewritten:
        """If it `pairs`, its rows are joined to the outer row that it refers to."""
        self._open.append(block)
        if block.ctes:
            definitions = tuple(map(self._definition, block.ctes.definitions))
            block = replace(block, ctes=replace(block.ctes, definitions=definitions))
        if isinstance(block.leaf, SetOp):
            done = self._set_operation(block, block.leaf, pairs, defines)
        elif isinstance(block.leaf, From):
            done = self._select(block, pairs)
        else:
            done = _Rewritten(replace(block, root=self._values(block.root)), None)
        self._open.pop()
        return done

    def _definition(self, cte: Cte) -> Cte:
        body, shape, _ = self._query(cte.body, defines=cte.name if cte.name.recursive else None)
        if shape:
            self._shapes[cte.name] = shape._replace(traits=replace(shape.traits, transparent=False))
        return replace(cte, body=body)

    def _set_operation(
        self, block: Block, leaf: SetOp, pairs: bool, recursion: CteName | None
    ) -> _Rewritten:
        done: list[_Rewritten] = []
        for branch in leaf.branches:
            if recursion and done and any(s in self._labels.traits for s in block.tables):
                # The later rows come from the first, and may be of a tenant if those are not.
                first = shapes.shape_of_branches([each.shape for each in done])
                self._shapes[recursion] = first or Shape(None, Traits())
            done.append(self._query(branch, pairs=pairs))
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
            return _Rewritten(block, shape, within)
        return _Rewritten(*shapes.compared_by_tenant(self._labels, block, shape, self._aliases))

    def _select(self, block: Block, pairs: bool) -> _Rewritten:
        labels, level = self._labels, block.level
        if insert := block.find(Insert):
            labels.excluded = insert.target
        if sum(map(self._may_have_labels, leaves(block.items))) > 1:
            block = without_using(block)
        block, label, within = self._rows(block, pairs)
        if within:
            self._confined.add(level)
        if aggregate := block.find(Aggregate):
            self._group_keys.update(map(signature, block.group_keys))
            keys, of_groups = grouping.grouped_by_tenant(labels, block, aggregate.keys)
            block = block.with_(replace(aggregate, keys=tuple(keys)))
            if within and of_groups is None and within.level not in labels.groups:
                of_groups = self._outer_label(within)
            certain = isinstance(of_groups, ColumnRef) and labels.is_certain(of_groups.source)
            always = certain and not block.has_grouping_sets
            label = Label(of_groups, always, label.members if label else ()) if of_groups else None
            labels.groups[level] = of_groups
        block = block.with_(
            *(self._operator(op) for op in block.operators if not isinstance(op, Filter))
        )
        distinct = block.find(Distinct)
        if distinct and distinct.on:
            block = grouping.distinct_on_tenant(labels, block, distinct)
        elif distinct:
            if block.names is None and label:
                raise unknown_columns()
            of_rows = labels.of_keys(block.outputs)
            certain = isinstance(of_rows, ColumnRef) and labels.is_certain(of_rows.source)
            always = certain and label is not None and label.always
            label = Label(of_rows, always, label.members) if label and of_rows else None
        if not within:
            block = grouping.with_ties_broken(labels, block)
        shape = shapes.shape_of(labels, block, label) if label else None
        labels.groups.pop(level, None)
        if shape and distinct and not distinct.on and not within:
            block, shape = shapes.distinct_by_tenant(labels, block, shape, self._aliases)
        return _Rewritten(block, shape, within)

    def _rows(self, block: Block, pairs: bool) -> tuple[Block, Label | None, Source | None]:
        """Its FROM and WHERE."""
        labels = self._labels
        pairing = Pairing(labels, partial(self._leaf, block), self._values)
        found = [*map(pairing.item, block.items)]
        conditions = [part for old in block.conditions for part in conjuncts(self._values(old))]
        label: Label | None = None
        merges = (write := block.find(Modify)) is not None and write.COMMAND == "Merge"
        for own in (own for _, own in found if own):
            if label:
                test, sure = pairing.pair(label, own, conditions, () if merges else (label, own))
                conditions.append(test)
                own = joined(label, own, "inner", sure=sure and not merges)
            label = own
        within = None
        for _, inner, outer in filter(None, map(self._correlations.get, map(id, conditions))):
            if inner.level is block.level:
                labels.note_same_tenant(inner, within := outer)
        referred = [term for term in block.outer_terms if labels.of(term[0]) is not None]
        if pairs and label and referred and not (within or block.aggregated):
            within = referred[0][0]
            compared = {x[0] for x, _ in equalities(conditions) if labels.is_witness(x)}
            sure = labels.is_certain(within) or within in compared
            sure &= label.always or not compared.isdisjoint(label.members)
            conditions.append(same_tenant(label.value, self._outer_label(within), sure=sure))
            if sure and isinstance(label.value, ColumnRef):
                labels.note_same_tenant(label.value.source, within)
            within = within if sure else None
        return block.reading(item for item, _ in found).where(conditions), label, within

    def _leaf(self, block: Block, leaf: Leaf) -> tuple[Leaf, Label | None]:
        source, shape, within = leaf.source, None, None
        if isinstance(leaf, SubqueryScan):
            inner, shape, within = self._query(leaf.block, pairs=leaf.lateral)
            leaf = replace(leaf, block=inner)
            self._shapes |= {source: shape} if shape else {}
        elif isinstance(leaf, CteScan):
            shape = self._shapes.get(leaf.cte)
        elif not isinstance(leaf, Scan):
            leaf = transform_parts(leaf, self._value)
        if shape:
            self._labels.traits[source] = by_name(shape.traits, source)
        traits = self._labels.traits.get(source)
        if traits is None or within in block.sources:  # then it is paired already
            return leaf, None
        return leaf, Label(label_of(source), traits.always, (source,))

    def _may_have_labels(self, leaf: Leaf) -> bool:
        if isinstance(leaf, CteScan):
            return leaf.cte in self._shapes
        return any(source in self._labels.traits for source in tables_in(leaf))

    def _operator(self, op: Operator) -> Operator:
        op = replace(op, input=NO_ROWS)
        if isinstance(op, Aggregate):
            with self._before_grouping():
                keys = self._values(op.keys)
            return replace(op, keys=keys, having=self._values(op.having))
        return transform_parts(op, self._value)

    def _values(self, root: T) -> T:
        return transform(root, self._value)

    def _value(self, node: Expr) -> Expr | None:
        labels, level = self._labels, self._open[-1].level
        if isinstance(node, Block):
            return self._query(node).block
        aggregates = isinstance(node, Call) and node.aggregate_of in labels.groups
        if level in labels.groups and not aggregates and signature(node) in self._group_keys:
            with self._before_grouping():
                return self._values(node)
        if isinstance(node, SubLink):
            return self._sublink(node)
        if isinstance(node, Call):
            return self._call(node)
        kind, fields = parsed(node)
        if kind == "WindowDef":
            return {kind: grouping.partitioned_by_tenant(labels, self._values(fields))}
        return self._comparison(node) if subqueries.operator_of(node) else None

    def _call(self, call: Call) -> Call:
        labels, level = self._labels, call.aggregate_of
        if level is None or call.kind == "GroupingFunc":
            call = transform_parts(call, self._value)
            if window := call.fields.get("over"):
                window = grouping.partitioned_by_tenant(labels, window)
                call = replace(call, fields=call.fields | {"over": window})
            return call
        in_sets = any(b.level is level and b.has_grouping_sets for b in self._open)
        of_groups = labels.groups.get(level)
        with self._before_grouping(level):
            call = transform_parts(call, self._value)
            if "agg_distinct" not in call.fields or level in self._confined:
                return call
            # Only a group of NULL keys spans tenants, and only a count can say so.
            if (
                of_groups
                and not in_sets
                and (
                    (isinstance(of_groups, ColumnRef) and labels.is_certain(of_groups.source))
                    or call.name != "count"
                )
            ):
                return call
            return grouping.with_distinct_ids(labels, call)

    def _sublink(self, link: SubLink) -> Expr:
        if (link.form, link.operator) == (Form.ALL, ("<>",)):
            return expression("NOT $1", self._sublink(replace(link, form=Form.ANY, operator=())))
        member = link.form is Form.ANY and link.operator in ((), ("=",))
        block, shape, within = self._query(link.block, pairs=member or link.form is Form.EXISTS)
        link = replace(link, block=block, tested=self._values(link.tested))
        if link.form is Form.VALUE and within and shape and shape.traits.keys:
            self._labels.id_values.add(block.level)
        if member and within:
            same = self._in_tenant_of(within, link.tested)
            return expression("$1 AND $2", link, same) if same else link
        if not (member and shape):
            return link
        level = self._open[-1].level
        return subqueries.member_in_tenant(self._labels, link, shape, level, self._aliases)

    def _comparison(self, node: Expr) -> Expr:
        labels, block, (kind, fields) = self._labels, self._open[-1], parsed(node)
        operator, form = subqueries.operator_of(node), fields["kind"]
        for ours, theirs in (("lexpr", "rexpr"), ("rexpr", "lexpr")):
            link = fields[theirs]
            if not isinstance(link, SubLink):
                continue
            if (link.form, form, operator, theirs) == (Form.ARRAY, "AEXPR_OP_ANY", "=", "rexpr"):
                return self._sublink(SubLink(Form.ANY, link.block, fields[ours]))
            if link.form is Form.VALUE and form == "AEXPR_OP" and operator in ("=", "<>"):
                inner, shape, within = self._query(link.block)
                value, link = self._values(fields[ours]), replace(link, block=inner)
                node = {kind: fields | {ours: value, theirs: link}}
                if within:
                    is_an_id = labels.keys_in([value]) or (shape and shape.traits.keys)
                    same = self._in_tenant_of(within, value) if is_an_id else None
                    return subqueries.compared_in_tenant(node, same) if same else node
                if shape is None:
                    return node
                return subqueries.equal_in_tenant(
                    labels, node, value, link, shape, block.level, self._aliases
                )
        node = {kind: self._values(fields)}
        pair = block.outer_terms and subqueries.correlated_by_key(labels, node, block.outer_terms)
        if not pair:
            return node
        (inner_source, _), (outer, _) = pair
        sure = all(map(labels.is_witness, pair)) and form not in (
            "AEXPR_DISTINCT",
            "AEXPR_NOT_DISTINCT",
        )
        same = same_tenant(self._outer_label(inner_source), self._outer_label(outer), sure=sure)
        if sure:
            self._correlations[id(same)] = same, inner_source, outer
        return subqueries.compared_in_tenant(node, same)

    def _in_tenant_of(self, within: Source, value: Expr | None) -> Expr | None:
        """For a value that is compared with a subquery's, whose rows are in `within`'s tenant.

        None if they are of one tenant already, as the rows of one block are.
        """
        labels = self._labels
        term = next((t for t in labels.terms_in(value) if t[0].level is not within.level), None)
        if term is None or labels.of(within) is None:
            return None
        sure = labels.is_witness(identity_of(value)) and labels.is_certain(within)
        same = same_tenant(self._outer_label(term[0]), self._outer_label(within), sure=sure)
        if sure and term[0].level is self._open[-1].level:
            self._correlations[id(same)] = same, term[0], within
        return same

    def _outer_label(self, source: Source) -> Expr:
        """As the block at hand would write it."""
        for block in reversed(self._open):
            if block.level is source.level:
                break
            if any(other.alias == source.alias for other in block.level.sources):
                raise refusal(
                    f'a subquery refers to a row of "{source.alias}", and hides that name',
                    "Give its own table another alias.",
                )
        label = self._labels.of(source, self._open[-1].level)
        assert label is not None
        return label

    @contextmanager
    def _before_grouping(self, level: Level | None = None) -> Iterator[None]:
        """For an expression that sees the rows of a block, and not its groups."""
        groups = self._labels.groups
        saved = dict(groups)
        groups.pop(level or self._open[-1].level, None)
        yield
        groups.update(saved)
