"""Makes the subplans of the steps that the search chose, with courses for wrong estimates."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial

from asyncexec.errors import UnsupportedError
from asyncexec.planner.joins.join_here import join_here
from asyncexec.planner.joins.prune_outputs import pruned
from asyncexec.planner.joins.push_down import can_push, pushed_down
from asyncexec.planner.joins.rows import Brought, Rows
from asyncexec.planner.joins.search import Search
from asyncexec.planner.joins.sizes import Sizes
from asyncexec.planner.joins.steps import Here, OnShards, Step
from asyncexec.planner.joins.units import Unit
from asyncexec.planner.local.expressions import NeedsAServer
from asyncexec.planner.logical.builders import group_by
from asyncexec.planner.logical.conditions import equalities, equals, equated
from asyncexec.planner.logical.distribution import SCATTERED
from asyncexec.planner.logical.expressions import column_of, expression
from asyncexec.planner.logical.origins import compare_alike
from asyncexec.planner.logical.plan import Subplan, numbered, outer_terms
from asyncexec.planner.logical.sources import Term
from asyncexec.planner.logical.subplans import Batched, Choice, UniqueKeys
from asyncexec.planner.logical.tree import Expr
from asyncexec.planner.optimizer import Optimizer
from asyncexec.values.types import Kind

# What is to be done with some joined rows.
Use = Callable[[Rows], Awaitable[Subplan]]

LOOKUP_KEYS = 16_384  # in a batch, if an index finds them
_FILTER_KEYS = 1 << 20  # if each batch costs a scan
_MAX_HELD_BYTES = 64 << 20
# Waiting for the keys costs little beside a side that is this many times larger.
_WORTH_THE_WAIT = 8


class Builder:
    def __init__(self, optimizer: Optimizer, sizes: Sizes, search: Search) -> None:
        self._context = optimizer.context
        self._sizes = sizes
        self._search = search
        self._plan = optimizer.plan

    async def build(self, step: Step, use: Use) -> Subplan:
        if isinstance(step, Here):
            return await self._join(step, use)
        if step.sent:
            return await self._broadcast(step, use)
        return await use(await self._rows_of(self._sizes.units[step.unit], step.unit))

    async def bring(self, step: Step) -> Brought:
        subplan = await self.build(step, partial(self._select, step.members))
        return Brought(
            subplan.estimated(self._sizes.rows(step.members)), self._sizes.needed(step.members)
        )

    async def _select(self, members: int, rows: Rows) -> Subplan:
        terms = self._sizes.needed(members)
        if self._has_repeats_to_drop(members):
            return await self._plan(
                replace(rows.select(terms, group_by(range(len(terms)))), partial=True)
            )
        return await self._plan(rows.select(terms))

    def _has_repeats_to_drop(self, members: int) -> bool:
        """A semi or anti join needs each key once."""
        sizes, terms = self._sizes, self._sizes.needed(members)
        if self._sizes.kind(members) not in ("semi", "anti") or not terms:
            return False
        keys = [term for _, term in sizes.keys(sizes.all & ~members, members)]
        types = [sizes.origins.type_of(term) for term in terms]
        plain = set(terms) <= set(keys) and all(map(compare_alike, types, types))
        return plain and sizes.rows(members) > 2 * sizes.matching([(t, t) for t in terms])

    async def _rows_of(self, unit: Unit, position: int) -> Rows:
        rows = Rows.of_unit(unit)
        if unit.distribution.on_shards or unit.subplan:
            return rows
        terms = [term for term in self._sizes.needed(1 << position) if term not in unit.computed]
        terms = list(dict.fromkeys([*terms, *outer_terms(list(unit.computed.values()))]))
        if scan := unit.subquery:
            block, left = pushed_down(scan, rows.conditions)
            names, used = scan.source.names, [*terms, *outer_terms(left)]
            block, kept = pruned(block, [names.index(name) for _, name in used])
            terms = [(scan.source, names[at]) for at in kept]
        else:
            block, left = rows.select(terms, ordered=False), []
        found = Rows.of(self._context, Brought(await self._plan(block), terms))
        return found.where(left).with_values(unit.computed)

    def _conditions(self, first: int, second: int) -> tuple[list[Expr], list[Expr]]:
        """Those that decide which rows match, and those that apply to the joined rows."""
        links, inner = self._sizes.between(first, second), self._sizes.kind(second) == "inner"
        on = [link.condition for link in links if inner or link.of is not None]
        return on, [link.condition for link in links if not inner and link.of is None]

    def _join_by_server(self, rows: Rows, first: int, sent: Brought, second: int) -> Rows:
        on, after = self._conditions(first, second)
        if any(map(equated, on)):
            on = [part if equated(part) else _unestimated(part) for part in on]
        after = list(map(_unestimated, after))
        other = Rows.of(self._context, sent, sent=True)
        return rows.join(other, self._sizes.kind(second), on).where(after)

    async def _broadcast(self, step: OnShards, use: Use) -> Subplan:
        brought = [await self.bring(sent) for sent in step.sent]

        async def on_shards(inputs: Sequence[Brought]) -> Subplan:
            rows, members = Rows.of_unit(self._sizes.units[step.unit]), 1 << step.unit
            for sent, its in zip(step.sent, inputs, strict=True):
                rows = self._join_by_server(rows, members, its, sent.members)
                members |= sent.members
            return await use(rows)

        async def here(inputs: Sequence[Brought]) -> Subplan:
            unit = OnShards(1 << step.unit, 0, step.unit)
            members, found = unit.members, None
            for sent, its in zip(step.sent, inputs, strict=True):
                last = sent is step.sent[-1]
                then = use if last else partial(self._select, members | sent.members)
                if found is not None:
                    subplan = await then(await self._joined(found, members, its, sent.members))
                else:
                    # The first may still be small, if it is another that proved too large.
                    narrows = not last and self._sizes.kind(sent.members) in ("inner", "semi")
                    filtered = narrows and self._search.filter_keys(sent.members, step.unit)
                    join = Here(
                        members | sent.members, 0, unit, sent, unit if filtered else None, True
                    )
                    subplan = await self._join(join, then, its)
                members |= sent.members
                found = Brought(subplan, self._sizes.needed(members))
            return subplan

        limits = [self._search.max_sent_rows(step, sent) for sent in step.sent]
        lying = self._sizes.units[step.unit].distribution
        pools = {self._context.shards[name].pool for name in lying.shards}
        copies = len(pools) if lying.spread else 1
        return await self._choose(brought, limits, on_shards, here, copies=copies)

    async def _join(self, step: Here, use: Use, second: Brought | None = None) -> Subplan:
        """`second` is the rows of the second side, if they have been planned already."""
        first, unit = step.first, step.filtered

        async def joined(given: dict[Step, Brought]) -> Rows:
            a, b = [given.get(side) or await self.bring(side) for side in (first, step.second)]
            return await self._joined(a, first.members, b, step.second.members)

        known = {step.second: second} if second else {}
        if unit is None:
            return await use(await joined(known))
        small = step.second if unit is first else first
        keys = known.get(small) or await self.bring(small)
        pairs = self._usable_keys(keys, small.members, unit.unit)
        if not pairs:
            return await use(await joined({small: keys}))

        async def filtered(inputs: Sequence[Brought]) -> Subplan:
            found = await self._look_up(inputs[0], pairs, unit.unit, small.members)
            return await self._select(step.members, await joined({small: inputs[0], unit: found}))

        async def whole(inputs: Sequence[Brought]) -> Subplan:
            return await self._select(step.members, await joined({small: inputs[0]}))

        search, sizes = self._search, self._sizes
        limit = search.limit_for_a_planned_filter if step.waits else search.max_filtering_rows
        waits = step.waits or sizes.rows(unit.members) > _WORTH_THE_WAIT * sizes.rows(small.members)
        subplan = await self._choose(
            [keys],
            [limit(small, unit.unit)],
            filtered,
            whole,
            expects_few=step.waits,
            head_start=not waits,
            rereads=True,
        )
        return await use(Rows.of(self._context, Brought(subplan, sizes.needed(step.members))))

    async def _joined(self, left: Brought, first: int, right: Brought, second: int) -> Rows:
        context, sizes, kind = self._context, self._sizes, self._sizes.kind(second)
        on, after = self._conditions(first, second)
        keys = [
            part
            for part in on
            if any(a in left.terms and b in right.terms for a, b in equalities([part]))
        ]
        attempts = [(on, after)]
        if kind == "inner" and keys and len(keys) < len(on):
            attempts.append((keys, [part for part in on if not any(part is key for key in keys)]))
        sides, local_kind = (left, right), kind
        if kind in ("inner", "left", "full") and sizes.rows(first) < sizes.rows(second):
            sides, local_kind = (right, left), "right" if kind == "left" else kind
        for matching, later in attempts:
            terms = list(dict.fromkeys([*sizes.needed(first | second), *outer_terms(later)]))
            if subplan := join_here(context, *sides, local_kind, matching, terms):
                return Rows.of(
                    context, Brought(subplan.estimated(sizes.rows(first | second)), terms)
                ).where(later)
        if kind == "full":
            raise NeedsAServer
        if kind == "inner" and sides[0] is right:
            left, first, right, second = right, second, left, first
        shared = right._replace(subplan=context.sharing.share(right.subplan))
        return self._join_by_server(Rows.of(context, left), first, shared, second)

    def _usable_keys(self, keys: Brought, members: int, position: int) -> list[tuple[Term, Term]]:
        types = dict(zip(keys.terms, (column.type for column in keys.subplan.columns), strict=True))
        return [
            (ours, theirs)
            for ours, theirs in self._search.filter_keys(members, position)
            if compare_alike(types[ours], self._sizes.origins.type_of(theirs))
            and types[ours].kind not in (Kind.JSON, Kind.JSONB)
        ]

    async def _look_up(
        self, outer: Brought, pairs: list[tuple[Term, Term]], position: int, members: int
    ) -> Brought:
        context, sizes = self._context, self._sizes
        terms = list(dict.fromkeys(ours for ours, _ in pairs))
        chosen = [outer.terms.index(term) for term in terms]
        count = self._search.key_count(members, position)
        keys = UniqueKeys(
            input=outer.subplan,
            keys=(*chosen,),
            columns=numbered(outer.subplan.columns[i] for i in chosen),
            estimated_rows=count,
        )
        batch = replace(context.sharing.offer(keys), goes_home=self._search.go_home(pairs))
        on: list[Expr] = [equals(column_of(theirs), column_of(ours)) for ours, theirs in pairs]
        wanted = Rows([], [], {}).join(
            Rows.of(context, Brought(batch, terms), sent=True), "semi", on
        )
        unit = sizes.units[position]
        unit = replace(unit, filters=unit.filters + wanted.conditions)
        if unit.subquery and all(can_push(unit.subquery, theirs) for _, theirs in pairs):
            unit.distribution = (
                SCATTERED  # so that the keys are looked up before it groups its rows
            )
        found = await self._select(1 << position, await self._rows_of(unit, position))
        indexed = self._search.is_indexed(pairs)
        matches = Batched(
            input=keys,
            batch=batch,
            body=found,
            columns=found.columns,
            max_rows=LOOKUP_KEYS if indexed else _FILTER_KEYS,
            label="Lookup" if indexed else "KeyFilter",
            estimated_rows=self._search.matches(members, position, count),
        )
        return Brought(matches, sizes.needed(1 << position))

    async def _choose(
        self,
        brought: Sequence[Brought],
        limits: Sequence[int],
        if_few: Callable[[Sequence[Brought]], Awaitable[Subplan]],
        otherwise: Callable[[Sequence[Brought]], Awaitable[Subplan]],
        *,
        copies: int = 1,
        expects_few: bool = True,
        head_start: bool = False,
        rereads: bool = False,
    ) -> Subplan:
        """`if_few` sends its inputs `copies` times, or `rereads` them."""
        context = self._context
        context.progress.choices_left -= 1
        if context.progress.choices_left < 0:
            return await (otherwise if rereads else if_few)(brought)
        offered = [context.sharing.offer(each.subplan) for each in brought]
        inputs = [each._replace(subplan=rows) for each, rows in zip(brought, offered, strict=True)]
        courses = []
        for course in (if_few, otherwise):
            try:
                courses.append(await course(inputs))
            except (UnsupportedError, NeedsAServer):
                # Some value cannot be sent, or cannot be brought, so there is only the other way.
                if course is otherwise and rereads:
                    raise
                return await (otherwise if course is if_few else if_few)(brought)
        # As text, and in a message for each database, rows take several times their size.
        max_bytes = min(_MAX_HELD_BYTES, context.options.memory_limit // (4 * (copies + 1)))
        return Choice(
            watched=tuple(zip(offered, limits, strict=True)),
            max_bytes=max_bytes,
            if_few=courses[0],
            otherwise=courses[1],
            expects_few=expects_few,
            head_start=head_start,
            columns=courses[0].columns,
        )


def _unestimated(condition: Expr) -> Expr:
    """A server has no statistics of arrays. It would expect almost no row to meet the condition,
    and then loop over them for each row; of this form it expects half."""
    return expression("coalesce($1, false)", condition)
