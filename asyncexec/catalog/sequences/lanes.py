"""The statements that interleave a family of sequences, beyond every value in use."""

from collections import Counter
from itertools import count
from math import gcd, isqrt

from asyncexec.catalog.sequences.family import Family
from asyncexec.catalog.sequences.sequence import Sequence
from asyncexec.errors import DataError, Option, Phrase, PlanError, UnsupportedError

# The least number of lanes, by the bits of the values. More lanes use the values up sooner.
_LANES_OF_A_BIGINT = 31
_LANES_OF_AN_INTEGER = 11


def interleaving(family: Family) -> dict[Sequence, str]:
    """A statement for each member that must change. All must have been read, with their rows."""
    members, lanes = family.members, family.lanes()
    if len({member.sign for member in members}) > 1:
        raise UnsupportedError(
            f'the sequence "{family.name}" ascends on some shards and descends on others',
            sqlstate="0A000",
        )
    increments = {member: member.increment for member in members}
    if lanes is None:
        stride, lanes = _new_lanes(family)
        increments = dict.fromkeys(members, stride * family.sign)
        passed = dict.fromkeys(members, _furthest(family))
    elif not (strayed := family.strayed(lanes)):
        passed = family.behind()
    elif family.has_ranges:
        passed = {member: member.start - member.sign for member in strayed} | family.behind()
    else:  # whoever sets one means to set them all
        passed = dict.fromkeys(members, _furthest(family))
    if passed:
        _check_all_was_seen(family)
    return {
        member: _restart(family, member, increments[member], lanes[member], value)
        for member, value in passed.items()
    }


def lane_count(family: Family, shards: int) -> int:
    """With room for more shards. A prime, so that one lane's values spread under any modulus."""
    bits = min(family.limit(member).bit_length() for member in family.members)
    if bits < 31:
        least = shards + 1
    else:
        least = max(2 * shards, _LANES_OF_A_BIGINT if bits > 32 else _LANES_OF_AN_INTEGER)
    return next(filter(_is_prime, count(least)))


def looks_interleaved(member: Sequence, shards: int) -> bool:
    """For one whose fellows cannot be seen: its increment has a factor that `lane_count` gives."""
    step = abs(member.increment)
    factors = (
        n for d in range(1, min(isqrt(step), 1000) + 1) if step % d == 0 for n in (d, step // d)
    )
    least = lane_count(Family([member]), 1)
    return any(max(shards, least) <= n < 1 << 20 and _is_prime(n) for n in factors)


def _check_all_was_seen(family: Family) -> None:
    for member in family.members:
        for column in member.columns:
            if column.bits and not (column.is_readable or column.is_known_empty):
                raise PlanError(
                    f'the sequence "{member.name}" must start beyond the values of '
                    f'"{column.table}.{column.name}", which this role cannot read in every row',
                    sqlstate="42501",
                    shard=member.shard.name,
                    hint=Phrase(
                        "Run ", Option.SETUP, " as an owner whom row-level security does not limit."
                    ),
                )


def _new_lanes(family: Family) -> tuple[int, dict[Sequence, int]]:
    """The stride, and a value of each lane. Those that have a lane keep it, if there are enough."""
    members = family.members
    strides = Counter(stride for stride, _ in {_lane_of(member) for member in members})
    stride = max(strides, key=lambda stride: (strides[stride], stride))
    kept = {_lane_of(m)[1]: m for m in reversed(members) if abs(m.increment) == stride}
    origin = next(iter(kept.values())).start
    unit = gcd(stride, *(lane - origin for lane in kept))  # the increment that the user chose
    if stride // unit < len(members):
        stride, kept = unit * lane_count(family, len(members)), {}
    first = _after(_furthest(family), origin, unit * family.sign)
    free = (lane for lane in count(first, unit * family.sign) if lane % stride not in kept)
    lanes = {member: lane for lane, member in kept.items()}
    return stride, {m: lanes[m] if m in lanes else next(free) for m in members}


def _lane_of(member: Sequence) -> tuple[int, int]:
    return abs(member.increment), member.start % abs(member.increment)


def _furthest(family: Family) -> int:
    """No value beyond it has been given, or is in use."""
    members, sign = family.members, family.sign
    given = [m.start - sign for m in members if not m.cycles]
    given += (m.next - sign for m in members if m.next is not None)
    return max([*given, *(value for m in members for value in m.in_use)], key=sign.__mul__)


def _after(value: int, lane: int, increment: int) -> int:
    """The lane's first value beyond this one."""
    return value + increment - (value - lane) % increment


def _restart(family: Family, member: Sequence, increment: int, lane: int, passed: int) -> str:
    """With START too, to which TRUNCATE … RESTART IDENTITY goes back."""
    start, limit, sign = _after(passed, lane, increment), family.limit(member), member.sign
    edge, word = (member.minimum, "MINVALUE") if sign > 0 else (member.maximum, "MAXVALUE")
    wrap = _after(edge - sign, lane, increment)
    if member.cycles and (start - limit) * sign > 0:
        start = wrap
    if (room := (limit - start) // increment + 1) <= 0:
        raise DataError(
            f'the sequence "{member.name}" has no room for a value of each shard beyond {passed}',
            sqlstate="2200H",
            shard=member.shard.name,
            hint="Change it and its columns to bigint, or move its MAXVALUE or MINVALUE.",
        )
    sql = f"ALTER SEQUENCE {member.sql} INCREMENT BY {increment} START WITH {start} RESTART"
    if member.cache > 1:  # nothing could move a session's cached values past an explicit id
        sql += " CACHE 1"
    if member.cycles:
        return f"{sql} {word} {wrap}"
    return sql if limit.bit_length() > 32 else f"{sql} /* room for {room:,} more values */"


def _is_prime(number: int) -> bool:
    return number > 1 and all(number % n for n in range(2, isqrt(number) + 1))
