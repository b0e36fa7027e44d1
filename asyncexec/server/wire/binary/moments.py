"""Dates and times, between a server's text in any DateStyle and their binary forms."""

import datetime
import re
import struct

from asyncexec.errors import DataError
from asyncexec.values.printing import Style, zones
from asyncexec.values.printing.moments import (
    MICROSECONDS_PER_SECOND,
    MONTHS,
    clock,
    print_date,
    print_timestamp,
)
from asyncexec.values.types import (
    INT32_RANGE,
    INT64_RANGE,
    MICROSECONDS_PER_DAY,
    POSTGRES_EPOCH_DAYS,
)

_ISO = Style()
_EPOCH_MICROSECONDS = POSTGRES_EPOCH_DAYS * MICROSECONDS_PER_DAY
_DAYS_PER_400_YEARS = 146_097
_INFINITIES = ("-infinity", "infinity")
_CLOCK = re.compile(r"(\d\d):(\d\d):(\d\d)(?:\.(\d+))?")
_MAX_OFFSET_SECONDS = 16 * 3600


def send_date(text: str, style: Style) -> bytes:
    if text in _INFINITIES:
        return struct.pack("!i", INT32_RANGE[_INFINITIES.index(text)])
    return struct.pack("!i", _days(text.removesuffix(" BC"), text.endswith(" BC"), style))


def send_timestamp(text: str, style: Style) -> bytes:
    """Or a timestamptz, if the text has a zone."""
    if text in _INFINITIES:
        return struct.pack("!q", INT64_RANGE[_INFINITIES.index(text)])
    date, time, zone = _around_the_clock(text.removesuffix(" BC"))
    if style.dates == "Postgres":  # such as Wed Dec 17 07:37:16 1997 PST
        year, _, zone = zone.lstrip().partition(" ")
        named = (str(MONTHS.index(w) + 1) if w in MONTHS else w for w in date.split()[1:])
        date = " ".join([*named, year])
    local = _days(date, text.endswith(" BC"), style) * MICROSECONDS_PER_DAY + time
    if zone:
        is_iso = style.dates == "ISO"
        offset = _offset(zone) if is_iso else _abbreviated(zone.strip(), local, style)
        local -= offset * MICROSECONDS_PER_SECOND
    return struct.pack("!q", local)


def send_time(text: str) -> bytes:
    """Or a timetz."""
    _, time, zone = _around_the_clock(text)
    return struct.pack("!qi", time, -_offset(zone)) if zone else struct.pack("!q", time)


def date_text(days: int) -> str:
    return print_date(_since_1970(days, POSTGRES_EPOCH_DAYS, INT32_RANGE), _ISO)


def timestamp_text(moment: int) -> str:
    return print_timestamp(_since_1970(moment, _EPOCH_MICROSECONDS, INT64_RANGE), _ISO, None)


def timestamptz_text(moment: int) -> str:
    moment = _since_1970(moment, _EPOCH_MICROSECONDS, INT64_RANGE)
    return print_timestamp(moment, _ISO, datetime.UTC)


def time_text(time: int) -> str:
    if not 0 <= time <= MICROSECONDS_PER_DAY:
        raise DataError("time out of range", sqlstate="22008")
    return clock(time)


def timetz_text(time: int, west: int) -> str:
    if abs(west) >= _MAX_OFFSET_SECONDS:
        raise DataError("time zone displacement out of range", sqlstate="22009")
    return time_text(time) + ("-" if west > 0 else "+") + clock(abs(west) * MICROSECONDS_PER_SECOND)


def _since_1970(number: int, shift: int, infinities: tuple[int, int]) -> int:
    if number in infinities:
        return number
    if number + shift in infinities:
        raise DataError("date or timestamp out of range", sqlstate="22008")
    return number + shift


def _around_the_clock(text: str) -> tuple[str, int, str]:
    """What comes before the time of day, that in microseconds, and what comes after it."""
    before, hours, minutes, seconds, fraction, after = _CLOCK.split(text, 1)
    whole = (int(hours) * 60 + int(minutes)) * 60 + int(seconds)
    return before, whole * MICROSECONDS_PER_SECOND + int((fraction or "").ljust(6, "0")), after


def _days(text: str, before_christ: bool, style: Style) -> int:
    year, month, day = numbers = [*map(int, re.findall(r"\d+", text))]
    if style.dates != "ISO":
        month, day, year = numbers
        if style.day_first or style.dates == "German":
            month, day = day, month
    cycles, rest = divmod((1 - year if before_christ else year) - 2000, 400)
    within = datetime.date(2000 + rest, month, day) - datetime.date(2000, 1, 1)
    return cycles * _DAYS_PER_400_YEARS + within.days


def _offset(text: str) -> int:
    parts = zip(text[1:].split(":"), (3600, 60, 1), strict=False)
    return sum(int(part) * unit for part, unit in parts) * (-1 if text[0] == "-" else 1)


def _abbreviated(abbreviation: str, local: int, style: Style) -> int:
    """By the session's own zone. A server would take the IST of India for that of Israel."""
    zone = zones.find_zone(style.time_zone)
    seconds = (local + _EPOCH_MICROSECONDS) // MICROSECONDS_PER_SECOND
    for side in (-1, 1):
        offset = zones.offset_at(zone, seconds + side * zones.SECONDS_PER_DAY)
        if zones.local_time(zone, seconds - offset) == (offset, abbreviation):
            return offset
    return zones.offset_at(zone, seconds)
