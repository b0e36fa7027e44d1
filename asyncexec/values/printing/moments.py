"""Dates, times and timestamps as text, in each DateStyle."""

import datetime
from functools import cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asyncexec.values import buffers
from asyncexec.values.printing import zones
from asyncexec.values.printing.fixed import Part, as_part, side_by_side
from asyncexec.values.printing.patching import one_by_one, patched
from asyncexec.values.printing.style import XSD, Style
from asyncexec.values.types import INT32_RANGE, INT64_RANGE, MICROSECONDS_PER_DAY

MICROSECONDS_PER_SECOND = 1_000_000

_DAYS_PER_400_YEARS = 146_097
_EPOCH = datetime.date(1970, 1, 1)
# Arrow prints these as PostgreSQL does, in any zone.
_FIRST_DAY = (datetime.date(1, 2, 1) - _EPOCH).days
_LAST_DAY = (datetime.date(9999, 12, 1) - _EPOCH).days
_WEEKDAYS = "Mon Tue Wed Thu Fri Sat Sun".split()
MONTHS = "Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec".split()


def print_dates(array: pa.Array, style: Style) -> pa.Array:
    days = buffers.numbers(array, np.int32)
    unusual = _is_unusual(days, style)
    texts = side_by_side([_iso_dates(np.where(unusual, 0, days))], array)
    return patched(texts, unusual, days, partial(print_date, style=style))


def print_times(array: pa.Array) -> pa.Array:
    times = buffers.numbers(array, np.int64)
    within_a_day = buffers.from_numbers(times % MICROSECONDS_PER_DAY, pa.time64("us"), array)
    texts = _trim_fraction(within_a_day.cast(pa.string()))
    return patched(texts, times == MICROSECONDS_PER_DAY, times, clock)


def print_timestamps(array: pa.Array, style: Style, *, zoned: bool) -> pa.Array:
    moments = buffers.numbers(array, np.int64)
    unusual = _is_unusual(moments // MICROSECONDS_PER_DAY, style)
    local = np.where(unusual, 0, moments)
    zone = zones.find_zone(style.time_zone) if zoned else None
    if zone is None:
        texts = _iso_timestamps(local, b"", style, array)
    else:
        offsets = zones.offsets(zone, local // MICROSECONDS_PER_SECOND)
        local += offsets * MICROSECONDS_PER_SECOND
        if offsets.min() == offsets.max():
            texts = _iso_timestamps(local, _offset(int(offsets[0]), style).encode(), style, array)
        else:
            suffixes = one_by_one(pa.array(offsets), partial(_offset, style=style))
            texts = _iso_timestamps(local, b"", style, array)
            texts = pc.binary_join_element_wise(texts, suffixes, "")
    return patched(texts, unusual, moments, partial(print_timestamp, style=style, zone=zone))


def clock(microseconds: int, hour_digits: int = 2) -> str:
    minutes, rest = divmod(microseconds, 60 * MICROSECONDS_PER_SECOND)
    return f"{minutes // 60:0{hour_digits}}:{minutes % 60:02}:{in_seconds(rest, 2)}"


def in_seconds(microseconds: int, digits: int = 1) -> str:
    whole, fraction = divmod(abs(microseconds), MICROSECONDS_PER_SECOND)
    sign = "-" * (microseconds < 0)
    return f"{sign}{whole:0{digits}}" + f".{fraction:06}".rstrip("0").rstrip(".")


def _is_unusual(days: np.ndarray, style: Style) -> buffers.Mask:
    mask: buffers.Mask = (days < _FIRST_DAY) | (days > _LAST_DAY)
    return mask | (style.dates not in ("ISO", XSD))


def _iso_timestamps(local: np.ndarray, suffix: bytes, style: Style, nulls_of: pa.Array) -> pa.Array:
    seconds = local // MICROSECONDS_PER_SECOND
    fractions = local - seconds * MICROSECONDS_PER_SECOND
    days = seconds // zones.SECONDS_PER_DAY
    times = _clocks().take(seconds - days * zones.SECONDS_PER_DAY)
    parts: list[Part | bytes] = [_iso_dates(days), b"T" if style.dates == XSD else b" ", times]
    if not fractions.any():
        return side_by_side([*parts, suffix], nulls_of)
    thousands = fractions // 1000
    parts += [b".", _thousand().take(thousands), _thousand().take(fractions - thousands * 1000)]
    texts = _trim_fraction(side_by_side(parts, nulls_of))
    return pc.binary_join_element_wise(texts, suffix.decode(), "") if suffix else texts


def _iso_dates(days: np.ndarray) -> Part:
    """Days that lie close together are printed once each."""
    first, last = int(days.min()), int(days.max())
    if last - first >= len(days):
        return as_part(pa.array(days.astype(np.int32), pa.date32()))
    each = pa.array(np.arange(first, last + 1, dtype=np.int32), pa.date32())
    texts: Part = as_part(each).take(days - first)
    return texts


@cache
def _clocks() -> np.ndarray:
    seconds = pa.array(np.arange(zones.SECONDS_PER_DAY, dtype=np.int32), pa.time32("s"))
    return as_part(seconds)


@cache
def _thousand() -> np.ndarray:
    return as_part(pa.array([f"{number:03}" for number in range(1000)]))


def _trim_fraction(texts: pa.Array) -> pa.Array:
    return pc.ascii_rtrim(pc.ascii_rtrim(texts, "0"), ".")


def _calendar(days: int) -> tuple[datetime.date, str, str]:
    """A date with the same day, month and weekday; the year; and the era."""
    cycles, rest = divmod(days, _DAYS_PER_400_YEARS)
    date = _EPOCH + datetime.timedelta(rest)
    year = date.year + 400 * cycles
    return (date, f"{year:04}", "") if year > 0 else (date, f"{1 - year:04}", " BC")


def print_date(days: int, style: Style, time: str = "") -> str:
    if days in INT32_RANGE:
        return "infinity" if days > 0 else "-infinity"
    date, year, era = _calendar(days)
    day, month = f"{date.day:02}", f"{date.month:02}"
    first, second = (day, month) if style.day_first else (month, day)
    match style.dates:
        case "SQL":
            return f"{first}/{second}/{year}{time}{era}"
        case "German":
            return f"{day}.{month}.{year}{time}{era}"
        case "Postgres":
            return f"{first}-{second}-{year}{era}"
    return f"{year}-{month}-{day}{time}{era}"


def print_timestamp(moment: int, style: Style, zone: datetime.tzinfo | None) -> str:
    if moment in INT64_RANGE:
        return "infinity" if moment > 0 else "-infinity"
    suffix = ""
    if zone is not None:
        offset, abbreviation = zones.local_time(zone, moment // MICROSECONDS_PER_SECOND)
        moment += offset * MICROSECONDS_PER_SECOND
        suffix = _offset(offset, style) if style.dates in ("ISO", XSD) else f" {abbreviation}"
    days, time = divmod(moment, MICROSECONDS_PER_DAY)
    if style.dates != "Postgres":
        return print_date(days, style, f"{'T' if style.dates == XSD else ' '}{clock(time)}{suffix}")
    date, year, era = _calendar(days)
    day, month = f"{date.day:02}", MONTHS[date.month - 1]
    named = f"{day} {month}" if style.day_first else f"{month} {day}"
    return f"{_WEEKDAYS[date.weekday()]} {named} {clock(time)} {year}{suffix}{era}"


def _offset(seconds: int, style: Style) -> str:
    text = clock(abs(seconds) * MICROSECONDS_PER_SECOND).removesuffix(":00")
    if style.dates != XSD and seconds % 3600 == 0:
        text = text.removesuffix(":00")
    return ("-" if seconds < 0 else "+") + text
