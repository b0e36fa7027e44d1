"""Columns of text as values, for the plain forms whose meaning no setting changes."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asyncexec.errors import DataError
from asyncexec.kernels import numeric
from asyncexec.values import buffers, decimals
from asyncexec.values.types import (
    DECIMAL_NAN,
    FLOATS,
    INTEGERS,
    MAX_DECIMAL256_DIGITS,
    NUMERICS,
    STRINGS,
    Kind,
    PgType,
)

_DATE = r"([1-9]\d{3}|0[1-9]\d\d)-\d\d-\d\d"
_CLOCK = r"([01]\d|2[0-3]):\d\d(:[0-5]\d(\.\d{1,6})?)?"
_NAIVE = rf"{_DATE}([ T]{_CLOCK})?"
_ZONED = rf"{_DATE}[ T]{_CLOCK}(Z|[-+](0\d|1[0-5])(:?[0-5]\d)?)"
_NUMERIC = r"NaN|(0|-?[1-9]\d*)(\.\d+)?|-0\.0*[1-9]\d*"
_FLOAT = r"NaN|-?Infinity|-?\d{1,20}(\.\d{1,20})?([eE][-+]?(0?\d|1[0-7]))?"
_UUID = "-".join(f"[0-9a-fA-F]{{{digits}}}" for digits in (8, 4, 4, 4, 12))
_TRUE = pa.array(["t", "true", "y", "yes", "on", "1"])
_BOOLEANS = pa.concat_arrays([_TRUE, pa.array(["f", "false", "n", "no", "off", "0"])])


def parse(texts: pa.Array, target: PgType, *, in_utc: bool = False) -> pa.Array | None:
    """None if a server must read some of them, or say what is wrong with them."""
    try:
        return _parse(texts, target, in_utc)
    except pa.ArrowInvalid:
        return None


def rounded(texts: pa.Array, target: PgType) -> pa.Array:
    """Numerics in their text form, at the precision and scale of `target`."""
    assert target.precision is not None and target.scale is not None
    overflow = DataError(f"a value overflows {target}", sqlstate="22003")
    nans = buffers.is_true(pc.equal(texts, "NaN"))
    if (decimals.special_mask(texts) & ~nans).any():
        raise overflow
    finite = pc.if_else(nans, "0", texts) if nans.any() else texts
    before, after = (int(digits.max(initial=0)) for digits in decimals.digit_counts(finite))
    if before > target.precision - target.scale + 1:
        raise overflow
    if after > target.scale:
        # Halves go away from zero, so one more digit is all that counts.
        finite = pc.replace_substring_regex(finite, rf"(\.\d{{{target.scale + 1}}})\d+", r"\1")
    try:
        wide = finite.cast(pa.decimal256(MAX_DECIMAL256_DIGITS, target.scale + 1))
        wide = pc.round(wide, target.scale, round_mode="half_towards_infinity")
        if target.kind is Kind.NUMERIC:
            values = wide.cast(pa.decimal256(target.precision, target.scale))
            return pc.if_else(nans, "NaN", decimals.to_text(values))
        values = wide.cast(target.storage)
    except pa.ArrowInvalid:
        raise overflow from None
    if nans.any():
        words = buffers.numbers(values, buffers.DECIMAL_WORDS).copy()
        words[nans] = (DECIMAL_NAN % 2**64, DECIMAL_NAN >> 64)
        return buffers.from_numbers(words, target.storage, nulls_of=values)
    return values


def _parse(texts: pa.Array, target: PgType, in_utc: bool) -> pa.Array | None:
    kind = target.kind
    if kind in STRINGS:
        if _has_nul(texts):
            raise DataError("text cannot hold a NUL character", sqlstate="22021")
        return texts
    if kind is Kind.ENUM:
        labels = pa.array(target.labels, pa.string())
        return texts if _all(pc.is_in(texts.drop_null(), labels)) else None
    if kind is Kind.BOOL:
        words = pc.ascii_lower(texts)
        known = _all(pc.is_in(words.drop_null(), _BOOLEANS))
        return pc.if_else(words.is_valid(), pc.is_in(words, _TRUE), None) if known else None
    if kind in NUMERICS and _match(texts, _NUMERIC) and numeric.are_short(texts):
        return texts if target.precision is None else rounded(texts, target)
    if kind is Kind.UUID and _match(texts, _UUID):
        digits = pc.replace_substring(texts, "-", "").fill_null("0" * 32).cast(pa.binary(32))
        data = bytes.fromhex(buffers.numbers(digits, "S32").tobytes().decode())
        return buffers.from_numbers(np.frombuffer(data, "V16"), target.storage, nulls_of=texts)
    if kind is Kind.TIME and _match(texts, _CLOCK):
        moments = pc.binary_join_element_wise("1970-01-01", texts, " ").cast(pa.timestamp("us"))
        return moments.view(target.storage)
    if kind is Kind.TIMESTAMPTZ and in_utc and _match(texts, _NAIVE):
        return texts.cast(pa.timestamp("us")).view(target.storage)
    forms = {Kind.DATE: _DATE, Kind.TIMESTAMP: _NAIVE, Kind.TIMESTAMPTZ: _ZONED}
    form = r"-?\d+" if kind in INTEGERS else _FLOAT if kind in FLOATS else forms.get(kind)
    return texts.cast(target.storage) if form and _match(texts, form) else None


def _match(texts: pa.Array, form: str) -> bool:
    return _all(pc.match_substring_regex(texts, rf"\A({form})\z"))


def _all(tests: pa.Array) -> bool:
    return pc.all(tests).as_py() is not False


def _has_nul(texts: pa.Array) -> bool:
    _, offsets, data = texts.buffers()
    if data is None or not len(texts):
        return False
    ends = np.frombuffer(offsets, np.int32, len(texts) + 1, 4 * texts.offset)
    used = np.frombuffer(data, np.uint8)[ends[0] : ends[-1]]
    return not used.all() and bool(pc.any(pc.match_substring(texts, "\0")).as_py())
