"""Where the rows of a plan lie, and so where it can run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from enum import Enum, auto
from itertools import product
from typing import Literal, NamedTuple

from asyncexec.planner.logical.sources import Term


class Layout(Enum):
    WHOLE = auto()  # any one of the shards can give all the rows
    SPREAD = auto()  # the rows are the union of what each of the shards gives
    GATHERED = auto()  # they are in the executor
    SCATTERED = auto()  # they cannot be computed until some rows have moved


class Key(NamedTuple):
    """A column whose equal values are on one shard, as are those of any key of its family."""

    family: object
    column: Term | int  # for a whole block, the position of an output
    not_null: bool  # NULL keys are promised nothing


class Link(NamedTuple):
    """Columns that hold a parent's key. Rows that are equal in all of them are on one shard."""

    family: object
    columns: tuple[Term | int, ...]
    not_null: bool


JoinKind = Literal["inner", "left", "right", "full", "semi", "anti"]


class Distribution(NamedTuple):
    layout: Layout
    shards: tuple[str, ...] = ()  # none, for whole rows that need no table
    keys: frozenset[Key] = frozenset()
    repeatable: bool = True  # each shard would compute the same
    links: frozenset[Link] = frozenset()

    @classmethod
    def over(cls, shards: Iterable[str]) -> Distribution:
        """Of rows that each of `shards` has a part of."""
        names = tuple(shards)
        return cls(Layout.SPREAD if len(names) > 1 else Layout.WHOLE, names)

    @property
    def whole(self) -> bool:
        return self.layout is Layout.WHOLE

    @property
    def spread(self) -> bool:
        return self.layout is Layout.SPREAD

    @property
    def on_shards(self) -> bool:
        """Whether the shards can compute it as they are."""
        return self.whole or self.spread

    def is_whole_on(self, shards: Iterable[str]) -> bool:
        return self.whole and (not self.shards or {*self.shards}.issuperset(shards))

    def varying(self) -> Distribution:
        return self._replace(repeatable=False) if self.on_shards else self

    def keeps_together(self, columns: Collection[Term]) -> bool:
        """Whether rows that agree in `columns` are on one shard."""
        return any(key.not_null and key.column in columns for key in self.keys) or any(
            link.not_null and all(column in columns for column in link.columns)
            for link in self.links
        )

    def meets(
        self, other: Distribution, equal: Collection[object], *, never_null: bool = False
    ) -> bool:
        """Whether rows of the two are on one shard if these pairs of their columns are `equal`."""
        return any(
            a.family == b.family
            and ((a.not_null and b.not_null) or not never_null)
            and all(pair in equal for pair in zip(a.columns, b.columns, strict=True))
            for a in self._all_links()
            for b in other._all_links()
        )

    def _all_links(self) -> Iterator[Link]:
        yield from (Link(key.family, (key.column,), key.not_null) for key in self.keys)
        yield from self.links

    def _null_extended(self) -> frozenset[Link]:
        return frozenset(link._replace(not_null=False) for link in self._all_links())

    def renamed(self, columns: Iterable[tuple[Term | int | None, Term | int]]) -> Distribution:
        """With its keys under new names. Those that get none are dropped."""
        if not (self.keys or self.links):
            return self
        names: defaultdict[object, list[Term | int]] = defaultdict(list)
        for old, new in columns:
            names[old].append(new)
        keys = (key._replace(column=new) for key in self.keys for new in names[key.column])
        links = (
            link._replace(columns=new)
            for link in self.links
            for new in product(*map(names.__getitem__, link.columns))
        )
        return self._replace(keys=frozenset(keys), links=frozenset(links))

    def join(
        self, other: Distribution, kind: JoinKind, equal: Collection[tuple[Term, Term]] = ()
    ) -> Distribution:
        """`equal` are the pairs of columns that the join's conditions equate."""
        left, right = self, other
        if not (left.on_shards and right.on_shards):
            return GATHERED if left == right == GATHERED else SCATTERED
        if kind == "right" or (kind == "inner" and left.whole):
            left, right, kind = right, left, "left" if kind == "right" else kind
        common = _common_shards(left, right)
        if left.whole and right.whole:
            repeatable = left.repeatable and right.repeatable
            found = common or not (left.shards or right.shards)
            return Distribution(Layout.WHOLE, common, repeatable=repeatable) if found else SCATTERED
        if left.whole or (common != left.shards and (kind != "inner" or right.whole)):
            return SCATTERED
        if right.whole:
            # Its unmatched rows would come once from each shard.
            return left if kind != "full" and right.repeatable else SCATTERED
        if not (common and left.meets(right, equal)):
            return SCATTERED
        if kind == "full":
            same = len(common) == len(right.shards)
            links = left._null_extended() | right._null_extended()
            return Distribution(Layout.SPREAD, common, links=links) if same else SCATTERED
        # A key that an outer join may have made NULL names no shard, but a further join can use it.
        if kind != "inner":
            links = left.links | right._null_extended()
            return Distribution(Layout.SPREAD, common, left.keys, links=links)
        keys, links = left.keys | right.keys, left.links | right.links
        return Distribution(Layout.SPREAD, common, keys, links=links)


ANYWHERE = Distribution(Layout.WHOLE)
GATHERED = Distribution(Layout.GATHERED)
SCATTERED = Distribution(Layout.SCATTERED)


def _common_shards(left: Distribution, right: Distribution) -> tuple[str, ...]:
    if right.whole and not right.shards:
        return left.shards
    if left.whole and not left.shards:
        return right.shards
    theirs = set(right.shards)
    return tuple(shard for shard in left.shards if shard in theirs)
