"""Has the comparisons, calls and subqueries of an expression take account of the labels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Protocol, TypeVar

from asyncexec.planner.isolation import grouping, passing, strays, subqueries
from asyncexec.planner.isolation.carriers import carried, operands
from asyncexec.planner.isolation.labels import Labels, Rewritten, refusal, same_tenant
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.expressions import Call, ColumnRef, expression, identity_of, parsed
from asyncexec.planner.logical.plan import is_volatile
from asyncexec.planner.logical.sources import Aliases, Level, Source, Term
from asyncexec.planner.logical.subqueries import Form, SubLink
from asyncexec.planner.logical.tree import Expr, contains, signature, transform, transform_parts
from asyncexec.planner.logical.windows import spelt_out

T = TypeVar("T")

_OF_ONE_VALUE = ("AEXPR_OP", "AEXPR_DISTINCT", "AEXPR_NOT_DISTINCT")
_OF_IDS = ("=", "<>", *subqueries.ORDERS)


class QueryRewriter(Protocol):
    def __call__(self, block: Block, *, pairs: bool = False) -> Rewritten: ...


class Expressions:
    """`query` rewrites their subqueries."""

    def __init__(self, labels: Labels, aliases: Aliases, query: QueryRewriter) -> None:
        self._labels = labels
        self._aliases = aliases
        self._query = query
        self.open: list[Block] = []  # the block at hand, and those around it
        self.correlations: dict[int, tuple[Expr, Source, Source]] = {}  # by their tests' ids
        self.group_keys: set[object] = set()  # the signatures of all that is grouped by

    def values(self, root: T) -> T:
        return transform(root, self.value)

    def value(self, node: Expr) -> Expr | None:
        labels, level = self._labels, self.open[-1].level
        if isinstance(node, Block):
            return self._query(node).block
        aggregates = isinstance(node, Call) and node.aggregate_of in labels.groups
        if level in labels.groups and not aggregates and signature(node) in self.group_keys:
            with self.before_grouping():
                return self.values(node)
        if isinstance(node, SubLink):
            return self._sublink(node)
        if subqueries.operator_of(node):
            return self._comparison(node)
        if found := subqueries.as_comparisons(node):
            return self._implicit_comparison(node, *found)
        if isinstance(node, Call):
            return self._combined(self._call(node))
        return self._combined(transform_parts(node, self.value)) if operands(node) else None

    def _implicit_comparison(self, node: Expr, values: list[Expr], explicit: Expr) -> Expr:
        """The `explicit` form repeats the first of the `values`."""
        may_repeat = not (contains(values[0], SubLink) or is_volatile(values))
        if may_repeat and self._labels.keys_in(values):
            if contains(values, SubLink) or self._pair(values):
                return self.values(explicit)
        node = transform_parts(node, self.value)
        rewritten = subqueries.as_comparisons(node)
        assert rewritten is not None
        strays.check_compared(self._labels, rewritten[0])
        return node

    def _pair(self, values: Sequence[Expr]) -> tuple[Term, Term] | None:
        return subqueries.correlated_by_key(self._labels, values, self.open[-1].outer_terms)

    def _combined(self, node: Expr) -> Expr:
        """What an operator or a function makes of the ids of two tenants is unknown."""
        labels, values = self._labels, operands(node)
        if len(values) < 2 or labels.keys_in([node]) or labels.stray_in(node):
            return node
        ids = [value for value in values if labels.keys_in([value]) or labels.stray_in(value)]
        strays.check_compared(labels, ids if not carried(node) else ())
        pair = self._pair(ids) if len(ids) > 1 else None
        if pair is None or pair[0][0].level in labels.confined:
            return node
        same = same_tenant(*(self.outer_label(source) for source, _ in pair), sure=False)
        return expression("CASE WHEN $1 THEN $2 END", same, node)

    def _call(self, call: Call) -> Call:
        labels, level = self._labels, call.aggregate_of
        if level is None or call.kind == "GroupingFunc":
            block = self.open[-1]
            if window := call.fields.get("over"):
                call = replace(call, fields=call.fields | {"over": spelt_out(window, block)})
            call = transform_parts(call, self.value)
            if (window := call.fields.get("over")) and block.level not in labels.confined:
                window = grouping.window_by_tenant(labels, window)
                call = replace(call, fields=call.fields | {"over": window})
            return call
        in_sets = any(b.level is level and b.has_grouping_sets for b in self.open)
        of_groups = labels.groups.get(level)
        with self.before_grouping(level):
            call = transform_parts(call, self.value)
            if "agg_distinct" not in call.fields or level in labels.confined:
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
        written = link.block
        member = link.form is Form.ANY and link.operator in ((), ("=",))
        block, shape, within = done = self._query(
            link.block, pairs=member or link.form is Form.EXISTS
        )
        link = replace(link, block=block, tested=self.values(link.tested))
        if link.form in (Form.VALUE, Form.ARRAY, Form.JSON_ARRAY):
            passing.note_value(self._labels, written, done)
        elif member:
            strays.check_found(self._labels, link.tested_values, done)
        if member and within:
            same = self._in_tenant_of(within, link.tested)
            return expression("$1 AND $2", link, same) if same else link
        if not (member and shape):
            return link
        level = self.open[-1].level
        return subqueries.member_in_tenant(self._labels, link, shape, level, self._aliases)

    def _comparison(self, node: Expr) -> Expr:
        labels, block, (kind, fields) = self._labels, self.open[-1], parsed(node)
        operator, form = subqueries.operator_of(node), fields["kind"]
        for ours, theirs in (("lexpr", "rexpr"), ("rexpr", "lexpr")):
            link = fields[theirs]
            if not isinstance(link, SubLink):
                continue
            if (link.form, form, operator, theirs) == (Form.ARRAY, "AEXPR_OP_ANY", "=", "rexpr"):
                return self._sublink(SubLink(Form.ANY, link.block, fields[ours]))
            if link.form is Form.VALUE and form in _OF_ONE_VALUE and operator in _OF_IDS:
                inner, shape, within = done = self._query(link.block)
                value, link = self.values(fields[ours]), replace(link, block=inner)
                node = {kind: fields | {ours: value, theirs: link}}
                if operator in subqueries.ORDERS:
                    if within or shape is None:
                        return node
                    return subqueries.ordered_by_tenant(
                        labels, node, value, link, shape, block.level, self._aliases
                    )
                strays.check_found(labels, [value], done)
                if within:
                    is_an_id = labels.keys_in([value]) or (shape and shape.traits.keys)
                    same = self._in_tenant_of(within, value) if is_an_id else None
                    return subqueries.compared_in_tenant(node, same) if same else node
                if shape is None:
                    return node
                return subqueries.equal_in_tenant(
                    labels, node, value, link, shape, block.level, self._aliases
                )
        node = {kind: self.values(fields)}
        if operator in subqueries.MATCHES:
            strays.check_compared(labels, operands(node))
        if not (pair := self._pair(operands(node))):
            return node
        (inner_source, _), (outer, _) = pair
        sure = all(map(labels.is_witness, pair)) and not subqueries.is_null_safe(node)
        same = same_tenant(self.outer_label(inner_source), self.outer_label(outer), sure=sure)
        if sure:
            self.correlations[id(same)] = same, inner_source, outer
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
        same = same_tenant(self.outer_label(term[0]), self.outer_label(within), sure=sure)
        if sure and term[0].level is self.open[-1].level:
            self.correlations[id(same)] = same, term[0], within
        return same

    def outer_label(self, source: Source) -> Expr:
        """As the block at hand would write it."""
        for block in reversed(self.open):
            if block.level is source.level:
                break
            if any(other.alias == source.alias for other in block.level.sources):
                raise refusal(
                    f'a subquery refers to a row of "{source.alias}", and hides that name',
                    "Give its own table another alias.",
                )
        label = self._labels.of(source, self.open[-1].level)
        assert label is not None
        return label

    @contextmanager
    def before_grouping(self, level: Level | None = None) -> Iterator[None]:
        """For an expression that sees the rows of a block, and not its groups."""
        groups = self._labels.groups
        saved = dict(groups)
        groups.pop(level or self.open[-1].level, None)
        yield
        groups.update(saved)
