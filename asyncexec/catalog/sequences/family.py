"""The sequences that would be one on one server, and whether they overlap."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from math import gcd

from asyncexec.catalog.sequences.sequence import Sequence
from asyncexec.errors import Error, listed

# With less than this share of its values left, a sequence is said to be running out.
_LOW_SHARE = 0.25


@dataclass(eq=False)
class Family:
    """`members` are in an order that every executor agrees on.

    Those of a family that `is_copied` fill only replicated tables, so only the first copy's draws,
    and it is the one member. `unseen` is the error of a database that may have one more.
    """

    members: list[Sequence]
    is_copied: bool = False
    fills_a_key: bool = False  # a shard key, whose equal values meet on one shard anyway
    unseen: Error | None = None

    @property
    def name(self) -> str:
        return self.members[0].name

    @property
    def sign(self) -> int:
        return self.members[0].sign

    @property
    def stride(self) -> int:
        return gcd(*(member.increment for member in self.members))

    @property
    def has_ranges(self) -> bool:
        """Whether MINVALUE and MAXVALUE keep them apart."""
        ranges = sorted((member.minimum, member.maximum) for member in self.members)
        return all(lower[1] < upper[0] for lower, upper in pairwise(ranges))

    def lanes(self) -> dict[Sequence, int] | None:
        """A value of each one's lane. None if they overlap."""
        members, stride = self.members, self.stride
        starts = {member: member.start for member in members}
        # Whoever interleaves by hand may give RESTART and no START.
        places = {
            member: member.start if member.next is None else member.next for member in members
        }
        if self.has_ranges:
            return places
        for lanes in (starts, places):
            wraps = (m.minimum if m.sign > 0 else m.maximum for m in members)
            if len({lane % stride for lane in lanes.values()}) == len(members) and all(
                not member.cycles or (wrap - lanes[member]) % stride == 0
                for member, wrap in zip(members, wraps, strict=True)
            ):
                return lanes
        return None

    def fault(self, *, keys_too: bool = False) -> str | None:
        """Why it may give a value twice, if it may."""
        if (lanes := self.lanes()) is None:
            return f"gives the same values on {self._shards(self.members)}"
        if strayed := self.strayed(lanes):
            return f"has been set to other shards' values on {self._shards(strayed)}"
        if (keys_too or not self.fills_a_key) and (behind := self.behind()):
            return f"has yet to reach values that are in use, on {self._shards([*behind])}"
        return None

    def strayed(self, lanes: dict[Sequence, int]) -> list[Sequence]:
        """By `setval` or RESTART."""
        return [
            member
            for member, lane in lanes.items()
            if member.next is not None
            and (
                (member.next - lane) % member.increment
                or (not member.cycles and (member.next - member.start) * member.sign < 0)
            )
        ]

    def behind(self) -> dict[Sequence, int]:
        """The furthest value in use that each would give, where it has room to pass that."""
        stride, found = self.stride, dict[Sequence, int]()
        values: dict[int, list[int]] = {}
        for value in {value for member in self.members for value in member.in_use}:
            values.setdefault(value % stride, []).append(value)
        for member in self.members:
            if (first := member.next) is None or member.cycles:
                continue
            to_come = range(first, self.limit(member), member.increment)[:-1]
            if reached := [v for v in values.get(first % stride, ()) if v in to_come]:
                found[member] = max(reached, key=self.sign.__mul__)
        return found

    def limit(self, member: Sequence) -> int:
        """The last value that both it and its columns can hold."""
        widths = (column.bits for column in member.columns if column.bits)
        return member.sign * min(member.sign * member.bound, (1 << min(widths, default=64) - 1) - 1)

    def shortages(self) -> Iterator[str]:
        """A warning, if some are near their ends."""
        left = {
            member: max((self.limit(member) - member.next) // member.increment + 1, 0)
            for member in self.members
            if member.next is not None and not member.cycles
            if abs(self.limit(member) - member.next)
            < _LOW_SHARE * abs(self.limit(member) - (member.minimum, member.maximum)[self.sign < 0])
            or (self.limit(member) - member.next) * member.sign < 0
        }
        if left:
            yield (
                f'the sequence "{self.name}" is running out on {self._shards([*left])}, with room '
                f"for {min(left.values()):,} more values; change it and its columns to bigint"
            )

    @staticmethod
    def _shards(members: list[Sequence]) -> str:
        return listed(sorted({member.shard.name for member in members}))
