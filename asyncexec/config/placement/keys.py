"""Values of a placement's key, as Python values that compare as they do on the server."""

import datetime
import re
import uuid
from decimal import MAX_PREC, ROUND_HALF_UP, Context, Decimal, InvalidOperation
from typing import Any

from asyncexec.values.types import INT64_RANGE, INTEGERS, NUMERICS, Kind, PgType

_ISO_MOMENT = re.compile(
    r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d{1,6})?)?(Z|[-+]\d\d(:\d\d)?)?)?", re.ASCII
)
_C_LOCALE = re.compile(r"(libc (C|POSIX)|builtin C) \w+")  # with an encoding's name
_EXACT = Context(MAX_PREC, ROUND_HALF_UP)

_MICROSECOND_DIGITS = 6
_MAX_NUMERIC_DIGITS = 131_072

MAX_NAME_BYTES = 63
VARLENA_HEADER = 4  # which a type's modifier counts


class NotAKey(Exception):
    """It is not certain what the server would make of the value, so nothing may be pruned."""


def read_key(value: object, key_type: PgType) -> Any:
    """From a Python value or PostgreSQL's text."""
    kind = key_type.kind
    try:
        if kind in INTEGERS or kind in NUMERICS:
            return _number(value, whole=kind in INTEGERS)
        if kind is Kind.UUID and isinstance(value, str | uuid.UUID):
            return uuid.UUID(str(value))
        if kind in (Kind.DATE, Kind.TIMESTAMP, Kind.TIMESTAMPTZ):
            return _moment(value, kind)
    except (ValueError, InvalidOperation):
        raise NotAKey from None
    if isinstance(value, str) and (key_type.collation is None or key_type.collation.deterministic):
        if kind in (Kind.TEXT, Kind.ENUM):
            return str.__str__(value)
        if kind is Kind.BPCHAR:
            return value.rstrip(" ")
    raise NotAKey


def has_known_order(key_type: PgType) -> bool:
    """For text, that of its bytes in the database's encoding."""
    collation = key_type.collation
    by_bytes = collation is None or collation.bytewise or _C_LOCALE.fullmatch(collation.locale)
    return key_type.kind is not Kind.ENUM and bool(by_bytes)


def rounded(key: Any, modifier: int) -> Any:
    """As a numeric or a timestamp with this modifier will hold it. A scale may be negative."""
    if isinstance(key, Decimal) and modifier >= VARLENA_HEADER and key.is_finite():
        scale = ((modifier - VARLENA_HEADER & 0x7FF) ^ 0x400) - 0x400
        return key.quantize(Decimal(1).scaleb(-scale), context=_EXACT)
    if isinstance(key, datetime.datetime) and 0 <= modifier < _MICROSECOND_DIGITS:
        epoch = datetime.datetime(2000, 1, 1, tzinfo=key.tzinfo and datetime.UTC)
        unit = datetime.timedelta(microseconds=10 ** (_MICROSECOND_DIGITS - modifier))
        steps = (abs(key - epoch) + unit / 2) // unit  # halves go away from that year
        return epoch + unit * (steps if key >= epoch else -steps)
    return key


def _number(value: object, *, whole: bool) -> int | Decimal:
    if type(value) is int and whole:
        return value
    if whole and type(value) is str and len(value) < 19 and value.isascii() and value.isdigit():
        return int(value)
    if isinstance(value, bool) or not isinstance(value, int | str | Decimal):
        raise NotAKey
    number = Decimal(value)
    if not number.is_finite() or abs(number.adjusted()) > _MAX_NUMERIC_DIGITS:
        raise NotAKey
    if not whole:
        return number
    if not INT64_RANGE[0] <= number <= INT64_RANGE[1] or number != int(number):
        raise NotAKey
    return int(number)


def _moment(value: object, kind: Kind) -> datetime.date:
    if isinstance(value, str) and _ISO_MOMENT.fullmatch(value):
        parse = datetime.date if kind is Kind.DATE else datetime.datetime
        value = parse.fromisoformat(value)
    if isinstance(value, datetime.datetime):
        fits = kind is (Kind.TIMESTAMP if value.utcoffset() is None else Kind.TIMESTAMPTZ)
    else:
        fits = kind is Kind.DATE
    # The first and last years hold the values that stand for the infinities.
    if not fits or not isinstance(value, datetime.date) or not 1 < value.year < 9999:
        raise NotAKey
    return value
