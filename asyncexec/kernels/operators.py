"""Comparison, arithmetic and text operators on two vectors of one length."""

import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asyncexec.errors import DataError, PlanError, UnsupportedError
from asyncexec.kernels import casts, numeric
from asyncexec.kernels.grouping import KeyIndex
from asyncexec.kernels.keys import equality_key, order_key
from asyncexec.values import buffers, types
from asyncexec.values.batch import Vector
from asyncexec.values.types import FLOATS, INTEGERS, NUMERICS, STRINGS, Kind

COMPARISONS = {
    "=": pc.equal,
    "<>": pc.not_equal,
    "<": pc.less,
    "<=": pc.less_equal,
    ">": pc.greater,
    ">=": pc.greater_equal,
}
_INTEGER_ARITHMETIC = {
    "+": pc.add_checked,
    "-": pc.subtract_checked,
    "*": pc.multiply_checked,
    "/": pc.divide_checked,
    "%": pc.remainder,
}
_FLOAT_ARITHMETIC = {"+": pc.add, "-": pc.subtract, "*": pc.multiply, "/": pc.divide}


def compare(operator: str, left: Vector, right: Vector) -> Vector:
    subject = f"an operand of {operator}"
    common = casts.common_type([left.type, right.type], f"the operator {operator}")
    if common.kind is Kind.NUMERIC:
        a, b = numeric.as_fixed(left), numeric.as_fixed(right)
        if a is not None and b is not None and numeric.fit_together(a, b):
            return Vector(types.BOOL, COMPARISONS[operator](a, b))
    key = equality_key if operator in ("=", "<>") else order_key
    a, b = (key(casts.cast(side, common), subject) for side in (left, right))
    return Vector(types.BOOL, COMPARISONS[operator](a, b))


def calculate(operator: str, left: Vector, right: Vector) -> Vector:
    if left.type.kind not in casts.NUMBERS or right.type.kind not in casts.NUMBERS:
        raise UnsupportedError(
            f"{left.type} {operator} {right.type} cannot be computed here",
            hint="Compute it in a ForeignScan's SQL.",
        )
    common = casts.common_type([left.type, right.type], f"the operator {operator}")
    if common.kind in NUMERICS:
        return numeric.calculate(operator, left, right)
    a, b = casts.cast(left, common).array, casts.cast(right, common).array
    if common.kind in FLOATS:
        return Vector(common, _calculate_floats(operator, a, b))
    if operator in "/%" and (buffers.is_true(pc.equal(b, 0)) & buffers.valid(a)).any():
        raise numeric.division_by_zero()
    try:
        return Vector(common, _INTEGER_ARITHMETIC[operator](a, b))
    except pa.ArrowInvalid:
        raise casts.out_of_range(common) from None


def _calculate_floats(operator: str, a: pa.Array, b: pa.Array) -> pa.Array:
    if operator not in _FLOAT_ARITHMETIC:
        raise PlanError(f"operator does not exist: {operator} on floats", sqlstate="42883")
    finite = buffers.is_true(pc.and_(pc.is_finite(a), pc.is_finite(b)))
    zero_a, zero_b = buffers.is_true(pc.equal(a, 0)), buffers.is_true(pc.equal(b, 0))
    if operator == "/" and (zero_b & buffers.is_true(pc.invert(pc.is_nan(a)))).any():
        raise numeric.division_by_zero()
    results = _FLOAT_ARITHMETIC[operator](a, b)
    casts.check_floats(results, finite, operator in "*/" and finite & ~zero_a & ~zero_b)
    return results


def negate(vector: Vector) -> Vector:
    if vector.type.kind in FLOATS:
        return Vector(vector.type, pc.negate(vector.array))
    zeros = Vector(types.INT2, pa.repeat(pa.scalar(0, pa.int16()), len(vector.array)))
    return calculate("-", zeros, vector)


def concatenate(left: Vector, right: Vector) -> Vector:
    kinds = {left.type.kind, right.type.kind}
    if not kinds & {*STRINGS} or not kinds <= {*STRINGS, *INTEGERS, *NUMERICS}:
        raise UnsupportedError(f"{left.type} || {right.type} cannot be computed here")
    collation = types.unify_collations(left.type.collation, right.type.collation)
    a, b = casts.cast(left, types.TEXT).array, casts.cast(right, types.TEXT).array
    return Vector(replace(types.TEXT, collation=collation), pc.binary_join_element_wise(a, b, ""))


def like(values: Vector, patterns: Vector) -> Vector:
    if values.type.kind not in STRINGS or patterns.type.kind not in STRINGS:
        raise PlanError(
            f"operator does not exist: {values.type} LIKE {patterns.type}", sqlstate="42883"
        )
    equality_key(values, "an operand of LIKE")  # refuses a collation that does not match by bytes
    texts = casts.cast(patterns, types.TEXT).array
    groups = KeyIndex([texts]).groups
    by_pattern = np.argsort(groups.ids, kind="stable")
    results = np.zeros(len(texts), bool)
    for rows in np.split(by_pattern, np.cumsum(groups.counts())[:-1]):
        if len(rows) and (pattern := texts[int(rows[0])].as_py()) is not None:
            matches = pc.match_substring_regex(values.array.take(rows), _like_as_regex(pattern))
            results[rows] = buffers.is_true(matches)
    unknown = ~(buffers.valid(values.array) & buffers.valid(texts))
    return Vector(types.BOOL, pa.array(results, mask=unknown))


def like_prefix(pattern: str) -> str:
    """What every match starts with."""
    return re.split(r"[%_\\]", pattern, maxsplit=1)[0]


def is_among(values: Vector, wanted: Vector) -> Vector:
    """`values = ANY(wanted)`."""
    common = casts.common_type([values.type, wanted.type], "the operator =")
    keys, known = (equality_key(casts.cast(v, common), "an operand of =") for v in (values, wanted))
    found = buffers.is_true(pc.is_in(keys, known, skip_nulls=True))
    unknown = ~buffers.valid(keys) & (len(known) > 0) | ~found & (known.null_count > 0)
    return Vector(types.BOOL, pa.array(found, mask=unknown))


def _like_as_regex(pattern: str) -> str:
    parts = []
    for token in re.findall(r"\\.?|.", pattern, re.DOTALL):
        if token == "\\":
            raise DataError("LIKE pattern must not end with escape character", sqlstate="22025")
        parts.append({"%": ".*", "_": "."}.get(token) or f"\\x{{{ord(token[-1]):x}}}")
    return f"(?s)\\A{''.join(parts)}\\z"


def _round(values: Vector, scales: Vector | None = None) -> Vector:
    exact = values.type.kind in (NUMERICS if scales is None else NUMERICS + INTEGERS)
    if not exact or (scales is not None and scales.type.kind not in (Kind.INT2, Kind.INT4)):
        raise UnsupportedError(f"this round() of {values.type} cannot be computed here")
    digits = [0] * len(values.array) if scales is None else scales.array.to_pylist()
    return numeric.from_decimals(
        None if value is None or scale is None else numeric.round_to(value, scale)
        for value, scale in zip(numeric.as_decimals(values), digits, strict=True)
    )


def _abs(vector: Vector) -> Vector:
    if vector.type.kind in NUMERICS:
        return Vector(types.NUMERIC, pc.ascii_ltrim(numeric.as_texts(vector), "-"))
    if vector.type.kind not in casts.NUMBERS:
        raise UnsupportedError(f"abs() of {vector.type} cannot be computed here")
    try:
        return Vector(vector.type, pc.abs_checked(vector.array))
    except pa.ArrowInvalid:
        raise casts.out_of_range(vector.type) from None


def _root(vector: Vector) -> Vector:
    values = numeric.as_decimals(casts.cast(vector, types.NUMERIC))
    return numeric.from_decimals(None if v is None else numeric.square_root(v) for v in values)


FUNCTIONS: dict[str, Callable[..., Vector]] = {
    "round()": _round,
    "abs()": _abs,
    "asyncexec.root()": _root,
}
