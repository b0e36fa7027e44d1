"""Intervals as text, in each IntervalStyle."""

import struct
from typing import NamedTuple

from asyncexec.values.printing.moments import MICROSECONDS_PER_SECOND, clock, in_seconds
from asyncexec.values.types import INT32_RANGE, INT64_RANGE

_INFINITIES = {
    (INT32_RANGE[side], INT32_RANGE[side], INT64_RANGE[side]): text
    for side, text in enumerate(("-infinity", "infinity"))
}


class _Span(NamedTuple):
    """Years and months have one sign, and so have the parts of `time`."""

    years: int
    months: int
    days: int
    hours: int
    minutes: int
    microseconds: int
    time: int


def print_interval(stored: bytes, style: str) -> str:
    months, days, time = fields = struct.unpack("=iiq", stored)
    if fields in _INFINITIES:
        return _INFINITIES[fields]
    minutes, microseconds = _split(time, 60 * MICROSECONDS_PER_SECOND)
    span = _Span(*_split(months, 12), days, *_split(minutes, 60), microseconds, time)
    return _STYLES[style](span)


def _split(number: int, unit: int) -> tuple[int, int]:
    whole, rest = divmod(abs(number), unit)
    return (-whole, -rest) if number < 0 else (whole, rest)


def _counted(number: int, unit: str) -> str:
    return f"{number} {unit}{'s' * (number != 1)}"


def _postgres(span: _Span) -> str:
    parts, after_negative = [], False
    for number, unit in zip(span, ("year", "mon", "day"), strict=False):
        if number:
            parts.append("+" * (after_negative and number > 0) + _counted(number, unit))
            after_negative = number < 0
    if span.time or not parts:
        parts.append(("-" if span.time < 0 else "+" * after_negative) + clock(abs(span.time)))
    return " ".join(parts)


def _verbose(span: _Span) -> str:
    sign = -1 if next(filter(None, span), 0) < 0 else 1
    units = zip(span, ("year", "mon", "day", "hour", "min"), strict=False)
    parts = [_counted(sign * number, unit) for number, unit in units if number]
    if span.microseconds:
        plural = abs(span.microseconds) != MICROSECONDS_PER_SECOND
        parts.append(f"{in_seconds(sign * span.microseconds)} sec{'s' * plural}")
    return f"@ {' '.join(parts) or '0'}{' ago' * (sign < 0)}"


def _sql_standard(span: _Span) -> str:
    months = span.years * 12 + span.months
    calendar, time = f"{abs(span.years)}-{abs(span.months)}", clock(abs(span.time), 1)
    if min(span) < 0 < max(span) or (months and (span.days or span.time)):
        first, second, third = ("-" if part < 0 else "+" for part in (months, span.days, span.time))
        return f"{first}{calendar} {second}{abs(span.days)} {third}{time}"
    sign = "-" * (min(span) < 0)
    if months:
        return sign + calendar
    if span.days:
        return f"{sign}{abs(span.days)} {time}"
    return sign + time if span.time else "0"


def _iso_8601(span: _Span) -> str:
    parts = [f"{n}{unit}" if n else "" for n, unit in zip(span, "YMDHM", strict=False)]
    seconds = f"{in_seconds(span.microseconds)}S" if span.microseconds else ""
    date, time = "".join(parts[:3]), "".join(parts[3:]) + seconds
    return f"P{date}{'T' * bool(time)}{time}" if any(span) else "PT0S"


_STYLES = {
    "postgres": _postgres,
    "postgres_verbose": _verbose,
    "sql_standard": _sql_standard,
    "iso_8601": _iso_8601,
}
