"""Chooses the order and the methods of a graph's joins, by what they would cost in microseconds."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache

from asyncexec.planner.context import Context
from asyncexec.planner.deliveries import routable_keys
from asyncexec.planner.feedback import MIN_COSTLY_GROUPS
from asyncexec.planner.joins.group_sizes import GroupSizes
from asyncexec.planner.joins.push_down import can_restrict
from asyncexec.planner.joins.sizes import Sizes, positions
from asyncexec.planner.joins.steps import Here, OnShards, Step
from asyncexec.planner.joins.units import Unit
from asyncexec.planner.logical.origins import compare_alike
from asyncexec.planner.logical.plan import is_volatile
from asyncexec.planner.logical.relations import file_scans
from asyncexec.planner.logical.sources import Term
from asyncexec.planner.switches import Feature
from asyncexec.runtime.time_slices import checkpoint, paced

# Measured on loopback, for both ends together. Only their ratios matter.
_STAGE = 2000.0  # waiting for one statement before the next can start
_RECEIVE_ROW, _RECEIVE_VALUE, _RECEIVE_BYTE = 0.3, 0.15, 0.005
_SEND_ROW, _SEND_VALUE, _SEND_BYTE = 0.2, 0.4, 0.007
_JOIN_ROW = 0.15
_GROUP_ROW = 0.15
# More for each row, on a shard whose hash table is too large for its caches or its work_mem.
_COSTLY_JOIN_ROW, _COSTLY_GROUP_ROW = 0.5, 1.0
# More keys than this outgrow the usual work_mem, so every row that is tested goes through a file.
_MOST_HASHED_KEYS, _SPILLED_JOIN_ROW = 64_000, 1.0
_INDEX_PROBE = 1.5
_SCATTERED_READING = 4  # how many times more a row costs by an index than in a scan
_SCANNING = 0.8  # the part of a unit's work that no filter can save without an index
_UNIT_OF_WORK = 5.0  # one of PostgreSQL's units of cost
_KEYLESS = 1e6
_NEVER = 1e15
# Up to this many units every set is kept, and a join on no condition is considered too.
_EXHAUSTIVE_UNITS = 7
_KEPT_OF_EACH_SIZE = 40

# A plan is given up only if its estimate proves this many times too low.
_SURPRISE = 4
MIN_LIMIT_ROWS = 1000
# With fewer rows to save, a filter is not worth planning.
MIN_FILTERED_ROWS = 5000


# The cheapest way to join one set, by the unit on whose shards it ends. None is the executor.
_Best = dict[int | None, Step]


class Search:
    def __init__(
        self,
        context: Context,
        sizes: Sizes,
        *,
        reduces: bool,
        groups: GroupSizes | None = None,
        groups_here: bool = False,
    ) -> None:
        """If the query `reduces` its rows, few of them need leave the shards, or its `groups`.

        `groups_here` says that the kernels are known to be able to make those.
        """
        self._groups = groups
        self._groups_here = groups_here
        self._on_shards: list[OnShards] = []
        self._context = context
        self._sizes = sizes
        self._units = sizes.units
        self._reduces = reduces
        self._routable = [
            routable_keys(context, unit.distribution, unit.items) for unit in sizes.units
        ]
        self._keys = cache(sizes.keys)
        self._needs = cache(sizes.needs)
        self.filter_keys = cache(self._filter_keys)
        self._copies = cache(self._count_copies)
        self._send_row = cache(self._cost_to_send_row)
        self._receive_row = cache(self._cost_to_receive_row)
        self._neighbours = cache(sizes.neighbours)
        self.key_count = cache(self._count_keys)
        self._key_values = cache(self._count_key_values)
        self._has_index = cache(self._is_indexed_by)
        self._can_be_filtered = [*map(self._may_be_filtered, sizes.units)]

    def best(self) -> Step:
        leaves = [OnShards(1 << i, self._work(i), i) for i in range(len(self._units))]
        here: dict[int, Step] = {leaf.members: leaf for leaf in leaves}
        lying = {leaf.members: [leaf] * self._can_be_sent_to(leaf.unit) for leaf in leaves}
        by_size = [[], list(here)]
        finished: list[Step] = list(leaves)
        self._on_shards = [leaf for leaf in leaves if self._units[leaf.unit].distribution.on_shards]
        for size in range(2, len(leaves) + 1):
            found: dict[int, _Best] = {}
            for first, second in self._pairs(by_size, size):
                checkpoint()
                best = found.setdefault(first | second, {})
                if lying[first]:
                    self._sending(lying[first], here[second], best)
                for step in self._joining(here[first], here[second]):
                    if None not in best or step.cost < best[None].cost:
                        best[None] = step
            for members, best in paced(found.items()):
                finished = list(best.values())
                here[members] = min(finished, key=self._delivered)
                lying[members] = [step for step in finished if isinstance(step, OnShards)]
                self._on_shards += lying[members]
            by_size.append(
                sorted(found, key=lambda m: self._delivered(here[m]))[:_KEPT_OF_EACH_SIZE]
            )
        return min(finished, key=self.finished)

    def steps_on_shards(self) -> list[OnShards]:
        """All that `best` has found."""
        return self._on_shards

    def finished(self, step: Step) -> float:
        """The cost of the whole query, if it joins all its units by `step`."""
        if not self._reduces:
            return self._delivered(step)
        rows = self._sizes.rows(step.members)
        if isinstance(step, OnShards):
            if self._groups is None:
                return step.cost + _GROUP_ROW * rows
            cost, groups = self._grouping(step, self._groups)
            return cost + _GROUP_ROW * groups
        if self._groups_here:
            return step.cost + _GROUP_ROW * rows
        # Not every expression can be computed here, so the rows may have to go to a server.
        return step.cost + (_STAGE + rows * self._send_row(step.members)) / 2

    def grouped_early(self, step: OnShards) -> float:
        """The same, if the rows of `step` are grouped, and then joined here to each other unit."""
        assert self._groups is not None
        sizes, members = self._sizes, step.members
        cost, groups = self._grouping(step, self._groups)
        for position in positions(sizes.all & ~members):
            bringing = self._work(position) + self._receiving(1 << position)
            if self.filter_keys(members, position):
                keys = min(self.key_count(members, position), groups)
                bringing = min(bringing, self._looking_up(members, position, keys))
            cost += bringing + _JOIN_ROW * (groups + sizes.rows(1 << position))
        joined = sizes.rows(sizes.all) * groups / sizes.rows(members)
        return cost + (_JOIN_ROW + _GROUP_ROW) * joined

    def max_sent_rows(self, step: OnShards, sent: Step) -> int:
        """Past this many, it would be cheaper to bring the unit's rows here."""
        unit = 1 << step.unit
        even = self._receiving(unit) / (
            self._send_row(sent.members) * self._copies(sent.members, step.unit)
        )
        return self._limit(even, sent.members)

    def max_filtering_rows(self, keys: Step, unit: int) -> int:
        """Past this many, it would be cheaper to bring all the unit's rows."""
        rows = self._sizes.rows(keys.members)
        each = self._looking_up(keys.members, unit, 1) - self._looking_up(keys.members, unit, 0)
        saved = (
            self._receiving(1 << unit) + self._work(unit) - self._looking_up(keys.members, unit, 0)
        )
        hashed, spilled = (
            (saved - extra) / max(each, _SEND_ROW)
            for extra in (0, self._spilling(keys.members, unit, self._sizes.rows(1 << unit)))
        )
        even = max(min(hashed, _MOST_HASHED_KEYS), spilled, 0)
        return round(even * rows / self.key_count(keys.members, unit))

    def limit_for_a_planned_filter(self, keys: Step, unit: int) -> int:
        return self._limit(self.max_filtering_rows(keys, unit), keys.members)

    def is_indexed(self, pairs: list[tuple[Term, Term]]) -> bool:
        attributes = (self._sizes.origins.attribute(term) for _, term in pairs)
        return any(attribute and attribute.leads_an_index for attribute in attributes)

    def _limit(self, even: float, members: int) -> int:
        return round(max(even, _SURPRISE * self._sizes.rows(members), MIN_LIMIT_ROWS))

    def _pairs(self, by_size: list[list[int]], size: int) -> list[tuple[int, int]]:
        """The sets whose joins are worth costing."""
        if len(self._units) <= _EXHAUSTIVE_UNITS:
            return [*self._joinable(by_size, size, range(1, size), only_linked=False)]
        linked = [*self._joinable(by_size, size, range(1, size), only_linked=True)]
        return linked or [*self._joinable(by_size, size, [size - 1], only_linked=False)]

    def _joinable(
        self, by_size: list[list[int]], size: int, first_sizes: Iterable[int], *, only_linked: bool
    ) -> Iterator[tuple[int, int]]:
        for part in first_sizes:
            for first in by_size[part]:
                if part == 1 and self._sizes.kind(first) != "inner":
                    continue
                near = self._neighbours(first) if only_linked else self._sizes.all
                for second in by_size[size - part]:
                    if (
                        second & near
                        and not first & second
                        and (
                            self._sizes.kind(second) == "inner"
                            or not self._needs(second.bit_length() - 1) & ~first
                        )
                    ):
                        yield first, second

    def _can_be_sent_to(self, position: int) -> bool:
        unit, context = self._units[position], self._context
        allowed = context.may_exchange_rows and context.allows(Feature.BROADCAST)
        return allowed and unit.distribution.on_shards and self._units[-1].kind != "full"

    def _sending(self, steps: list[OnShards], sent: Step, best: _Best) -> None:
        """`steps` are the ways to join one set on shards. Notes those that `sent` best extends."""
        sizes, first, second = self._sizes, steps[0].members, sent.members
        rows, delivered = sizes.rows(second), self._delivered(sent)
        sending = rows * self._send_row(second)
        joining = _JOIN_ROW * sizes.rows(first | second) + self._risk(first, second)
        costly = _COSTLY_JOIN_ROW * sizes.rows(first) if rows > MIN_COSTLY_GROUPS else 0
        for step in steps:
            cost = step.cost + delivered + (0 if step.sent else _STAGE)
            copies = self._copies(second, step.unit)
            cost += sending * copies + (costly if copies > 1 else 0)
            if copies > 1 and rows > _MOST_HASHED_KEYS:
                cost += self._spilling(second, step.unit, sizes.rows(first))
            if not step.sent and sizes.kind(second) in ("inner", "semi"):
                cost -= self._work(step.unit) - self._work_for_keys(second, step.unit, rows)
            cost += joining
            if step.unit not in best or cost < best[step.unit].cost:
                best[step.unit] = OnShards(first | second, cost, step.unit, (*step.sent, sent))

    def _joining(self, first: Step, second: Step) -> Iterator[Here]:
        sizes, members = self._sizes, first.members | second.members
        rows = [sizes.rows(side) for side in (first.members, second.members, members)]
        pairs = sum(rows) if self._keys(first.members, second.members) else rows[0] * rows[1]
        plain = self._delivered(first) + self._delivered(second) + _JOIN_ROW * pairs
        plain += self._risk(first.members, second.members)
        plain += 0 if self._context.allows(Feature.HASH_JOIN) else _NEVER
        fallback = None
        for keys, other in ((first, second), (second, first)):
            preserved = other is first and self._sizes.kind(second.members) not in ("inner", "semi")
            if isinstance(other, OnShards) and not other.sent and not preserved:
                if self.filter_keys(keys.members, other.unit):
                    count = self.key_count(keys.members, other.unit)
                    cost = self._delivered(keys) + self._looking_up(keys.members, other.unit, count)
                    matches = self.matches(keys.members, other.unit, count)
                    cost += _JOIN_ROW * (sizes.rows(keys.members) + matches + rows[2])
                    yield Here(members, cost, first, second, other, waits=True)
                    least = max(sizes.rows(keys.members), MIN_FILTERED_ROWS)
                    may_be_few = not sizes.is_whole_table(keys.members)
                    if may_be_few and sizes.rows(other.members) >= least:
                        fallback = other
        yield Here(members, plain, first, second, fallback)

    def _risk(self, first: int, second: int) -> float:
        """Without a key, a wrong estimate costs the square, and no second course can help."""
        if self._keys(first, second):
            return 0
        return _KEYLESS if self._sizes.between(first, second) else _KEYLESS * 10

    def _may_be_filtered(self, unit: Unit) -> bool:
        allowed = self._context.may_send_rows and self._context.allows(Feature.LOOKUP)
        plain = not (is_volatile([unit.items, unit.filters]) or file_scans(unit.items))
        return allowed and plain and self._units[-1].kind != "full"

    def _filter_keys(self, members: int, position: int) -> list[tuple[Term, Term]]:
        """The keys of a set by which a unit can be filtered on its shards."""
        unit, origins = self._units[position], self._sizes.origins
        if not self._can_be_filtered[position]:
            return []
        found = {
            theirs: (ours, theirs)
            for ours, theirs in self._keys(members, 1 << position)
            if (origins.table_column(theirs) or origins.is_shard_name(theirs))
            and compare_alike(
                origins.type_of(ours) or origins.type_of(theirs), origins.type_of(theirs)
            )
            and can_restrict(unit, theirs)
        }
        pairs = [*found.values()]
        if all(origins.is_shard_name(theirs) for theirs in found):
            return []
        return pairs if self._context.may_exchange_rows or self.go_home(pairs) else []

    def go_home(self, pairs: list[tuple[Term, Term]]) -> bool:
        """Whether each key is wanted only by the shard that it was read from."""
        origins = self._sizes.origins
        named = [ours for ours, theirs in pairs if origins.is_shard_name(theirs)]
        return (
            len(named) == 1
            and origins.is_shard_name(named[0])
            and origins.are_of_one_row([ours for ours, _ in pairs])
        )

    def _count_keys(self, members: int, position: int) -> float:
        pairs = self.filter_keys(members, position)
        values = self._sizes.matching([(ours, ours) for ours, _ in pairs])
        return max(min(self._sizes.rows(members), values), 1)

    def matches(self, members: int, position: int, keys: float) -> float:
        return self._sizes.rows(1 << position) * min(keys / self._key_values(members, position), 1)

    def _count_key_values(self, members: int, position: int) -> float:
        """How many a unit has, of the columns by which it is joined to a set."""
        return self._sizes.matching([(b, b) for _, b in self._keys(members, 1 << position)])

    def _is_indexed_by(self, members: int, position: int) -> bool:
        return self.is_indexed(self._keys(members, 1 << position))

    def _looking_up(self, members: int, position: int, keys: float) -> float:
        width = len(self.filter_keys(members, position))
        sending = keys * (_SEND_ROW + _SEND_VALUE * width) * self._copies(members, position)
        receiving = self.matches(members, position, keys) * self._receive_row(1 << position)
        rows = self._sizes.rows(1 << position)
        spilling = self._spilling(members, position, rows) if keys > _MOST_HASHED_KEYS else 0
        work = self._work_for_keys(members, position, keys) + spilling
        return _STAGE + sending + work + receiving

    def _spilling(self, members: int, position: int, rows: float) -> float:
        """What it adds to testing `rows` on a unit's shards, if a set has too many keys."""
        return 0 if self._has_index(members, position) else _SPILLED_JOIN_ROW * rows

    def _work(self, position: int) -> float:
        return _UNIT_OF_WORK * self._sizes.work(position)

    def _work_for_keys(self, members: int, position: int, keys: float) -> float:
        share = self.matches(members, position, keys) / self._sizes.rows(1 << position)
        by_scan = self._work(position) * (_SCANNING + (1 - _SCANNING) * share)
        if not self._has_index(members, position):
            # A subquery that is joined in steps of its own would only start them later.
            return by_scan if self._units[position].distribution.on_shards else self._work(position)
        probes = keys * self._copies(members, position) * _INDEX_PROBE
        return min(by_scan, probes + _SCATTERED_READING * share * self._work(position))

    def _count_copies(self, members: int, position: int) -> int:
        """How many shards each row of a set would be sent to."""
        rows = self._units[position].distribution
        keys = (
            self._keys(members, 1 << position) if self._neighbours(1 << position) & members else ()
        )
        if any(theirs in self._routable[position] for _, theirs in keys):
            return 1
        return 1 if rows.whole else len(rows.shards) if rows.spread else len(self._context.shards)

    def _cost_to_send_row(self, members: int) -> float:
        sizes = self._sizes
        return (
            _SEND_ROW
            + _SEND_VALUE * len(sizes.needed(members))
            + _SEND_BYTE * sizes.row_bytes(members)
        )

    def _cost_to_receive_row(self, members: int) -> float:
        sizes = self._sizes
        values = _RECEIVE_VALUE * len(sizes.needed(members))
        return _RECEIVE_ROW + values + _RECEIVE_BYTE * sizes.row_bytes(members)

    def _receiving(self, members: int) -> float:
        return self._sizes.rows(members) * self._receive_row(members)

    def _delivered(self, step: Step) -> float:
        return step.cost + (self._receiving(step.members) if isinstance(step, OnShards) else 0)

    def _grouping(self, step: OnShards, sizes: GroupSizes) -> tuple[float, float]:
        """The cost of a step whose rows come here as groups, and the number of those."""
        rows, groups, shards = sizes.groups(step.members, step.unit)
        each = _GROUP_ROW + _COSTLY_GROUP_ROW * min(groups / shards / MIN_COSTLY_GROUPS, 1)
        # A shard compares keys a column at a time.
        each += _GROUP_ROW * sizes.width(step.members)
        return step.cost + each * rows + groups * self._receive_row(step.members), groups
