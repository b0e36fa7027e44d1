"""The offset from UTC that a TimeZone setting gives each moment."""

import datetime
import io
import re
import struct
from contextlib import suppress
from functools import lru_cache
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np
import numpy.typing as npt

SECONDS_PER_DAY = 86_400

_SECONDS_PER_400_YEARS = 146_097 * SECONDS_PER_DAY
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_FIXED = re.compile(r"<?([^>]*(?=>)|[A-Za-z]*)>?([-+]?)(\d+)(?::(\d+))?(?::(\d+))?")
_DEFAULT_DAYLIGHT_RULE = ",M3.2.0,M11.1.0"


@lru_cache(maxsize=16)
def find_zone(name: str) -> datetime.tzinfo:
    """UTC for one that this machine does not know: the text then still means the same moment."""
    with suppress(ZoneInfoNotFoundError, ValueError, OSError):
        return ZoneInfo(name)
    with suppress(ValueError):
        if fixed := _FIXED.fullmatch(name):
            hours, minutes, seconds = (int(part or 0) for part in fixed.groups()[2:])
            west = datetime.timedelta(hours=hours, minutes=minutes, seconds=seconds)
            return datetime.timezone(west if fixed[2] == "-" else -west, fixed[1])
        return _from_posix_rule(name if "," in name else name + _DEFAULT_DAYLIGHT_RULE)
    return datetime.UTC


def _from_posix_rule(rule: str) -> ZoneInfo:
    """zoneinfo reads such a rule only as the last line of a TZif file, so this makes one."""
    block = b"TZif2" + bytes(15) + struct.pack(">6l", 0, 0, 0, 0, 1, 1) + bytes(7)
    return ZoneInfo.from_file(io.BytesIO(2 * block + f"\n{rule}\n".encode()))


def local_time(zone: datetime.tzinfo, seconds: int) -> tuple[int, str]:
    """The offset in seconds, and its abbreviation."""
    # Python's years end at 1 and 9999, but far from today the rules repeat with the calendar.
    cycles, rest = divmod(seconds, _SECONDS_PER_400_YEARS)
    seconds = max(-2, min(cycles, 2)) * _SECONDS_PER_400_YEARS + rest
    local = (_EPOCH + datetime.timedelta(seconds=seconds)).astimezone(zone)
    return int((local.utcoffset() or datetime.timedelta()).total_seconds()), local.tzname() or ""


def offset_at(zone: datetime.tzinfo, seconds: int) -> int:
    return local_time(zone, seconds)[0]


def offsets(zone: datetime.tzinfo, seconds: npt.NDArray[np.int64]) -> npt.NDArray[np.int64]:
    """Looks up the ends of each day, and single moments only on a day when the clocks change."""
    if (fixed := zone.utcoffset(None)) is not None:
        return np.full(len(seconds), int(fixed.total_seconds()))
    days, places = np.unique(seconds // SECONDS_PER_DAY, return_inverse=True)
    first, last = (
        np.array([_offset_at_midnight(zone, day) for day in ends.tolist()], np.int64)[places]
        for ends in (days, days + 1)
    )
    changing = first != last
    first[changing] = [offset_at(zone, moment) for moment in seconds[changing].tolist()]
    return first


@lru_cache(maxsize=1 << 15)
def _offset_at_midnight(zone: datetime.tzinfo, day: int) -> int:
    return offset_at(zone, day * SECONDS_PER_DAY)
