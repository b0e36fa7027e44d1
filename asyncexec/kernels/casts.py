"""Casts, and the type in which two values meet."""

from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asyncexec.errors import DataError, PlanError, UnsupportedError
from asyncexec.kernels import numeric
from asyncexec.values import buffers, decimals, text, types
from asyncexec.values.batch import Vector
from asyncexec.values.types import FLOATS, INTEGERS, MOMENTS, NUMERICS, STRINGS, Kind, PgType

NUMBERS = INTEGERS + NUMERICS + FLOATS

_BY_WIDTH = (*INTEGERS, *NUMERICS, *FLOATS)
# A server could compare these, by its time zone or by casts that are not known here.
_OPAQUE = (Kind.OTHER, Kind.ARROW, Kind.OID, Kind.ARRAY, Kind.TIME, Kind.INTERVAL)


def common_type(operands: Sequence[PgType], subject: str, *, as_result: bool = False) -> PgType:
    """Where operands meet. With `as_result`, where the branches of a CASE or COALESCE do."""
    common = operands[0]
    for other in operands[1:]:
        common = types.unify(common, other) or _promote(common, other, subject, as_result)
    return common


def _promote(a: PgType, b: PgType, subject: str, as_result: bool) -> PgType:
    if a.kind in NUMBERS and b.kind in NUMBERS:
        wider = max(a, b, key=lambda pg_type: _BY_WIDTH.index(pg_type.kind))
        if wider.kind in FLOATS:
            return wider if as_result else types.FLOAT8
        return types.NUMERIC if wider.kind in NUMERICS else wider
    if a.kind in STRINGS and b.kind in STRINGS:
        padded, plain = (a, b) if a.kind is Kind.BPCHAR else (b, a)
        winner = a if as_result else padded if plain.name == "character varying" else plain
        return replace(winner, collation=types.unify_collations(a.collation, b.collation))
    if (a.kind in MOMENTS and b.kind in MOMENTS) or a.kind in _OPAQUE or b.kind in _OPAQUE:
        raise UnsupportedError(
            f"{subject} mixes {a} and {b}, which only a server can do",
            hint="Cast them to one type in a ForeignScan's SQL.",
        )
    raise PlanError(f"{subject} mixes {a} and {b}", sqlstate="42804" if as_result else "42883")


def cast(vector: Vector, target: PgType) -> Vector:
    source, array = vector
    if source.kind is target.kind and source.storage == target.storage:
        return Vector(target, array)
    if source.kind in NUMBERS and target.kind in INTEGERS:
        return Vector(target, _to_integers(vector, target))
    if source.kind in NUMBERS and target.kind in FLOATS:
        return Vector(target, _to_floats(vector, target))
    if source.kind in FLOATS and target == types.NUMERIC:
        digits = 6 if source.kind is Kind.FLOAT4 else 15
        floats = array.to_pylist()
        return numeric.from_decimals(
            None if f is None else Decimal(f"{f:.{digits}g}") for f in floats
        )
    if source.kind in INTEGERS + NUMERICS and target.kind in (Kind.NUMERIC, Kind.TEXT):
        return Vector(target, numeric.as_texts(vector))
    if source.kind in STRINGS and target.kind in STRINGS:
        return Vector(target, pc.ascii_rtrim(array, " ") if source.kind is Kind.BPCHAR else array)
    if source.kind in (Kind.BOOL, Kind.UUID, Kind.ENUM, Kind.JSON, Kind.JSONB) and (
        target.kind is Kind.TEXT
    ):
        return Vector(target, pa.array(text.to_texts(vector), pa.string()))
    raise UnsupportedError(
        f"a cast from {source} to {target} cannot be computed here",
        hint="Cast it in a ForeignScan's SQL.",
    )


def out_of_range(pg_type: PgType) -> DataError:
    return DataError(f"{pg_type} out of range", sqlstate="22003")


def check_floats(results: pa.Array, finite: buffers.Mask, nonzero: buffers.Mask | bool) -> None:
    """Raise where a result that should be `finite` or `nonzero` is not."""
    if (buffers.is_true(pc.is_inf(results)) & finite).any():
        raise DataError("value out of range: overflow", sqlstate="22003")
    if (buffers.is_true(pc.equal(results, 0)) & nonzero).any():
        raise DataError("value out of range: underflow", sqlstate="22003")


def _to_integers(vector: Vector, target: PgType) -> pa.Array:
    array = vector.array
    if vector.type.kind in NUMERICS:
        if decimals.special_mask(numeric.as_texts(vector)).any():
            raise DataError(f"cannot convert NaN or infinity to {target}", sqlstate="0A000")
        values = numeric.as_decimals(vector)
        array = numeric.from_decimals(
            v if v is None else numeric.round_to(v, 0) for v in values
        ).array
    elif vector.type.kind in FLOATS:
        rounded = np.rint(buffers.numbers(array.cast(pa.float64()), np.float64))
        if not ((rounded >= -(2.0**63)) & (rounded < 2.0**63)).all():
            raise out_of_range(target)
        array = buffers.from_numbers(rounded.astype(np.int64), pa.int64(), nulls_of=array)
    try:
        return array.cast(target.storage)
    except pa.ArrowInvalid:
        raise out_of_range(target) from None


def _to_floats(vector: Vector, target: PgType) -> pa.Array:
    array = vector.array
    if vector.type.kind in INTEGERS:
        return array.cast(target.storage, safe=False)
    if vector.type.kind in FLOATS:
        finite, nonzero = pc.is_finite(array), pc.not_equal(array, 0)
    else:
        # By way of text, which rounds once; Arrow's cast from a decimal is not exact.
        array = numeric.as_texts(vector)
        finite = pa.array(~decimals.special_mask(array))
        nonzero = pc.not_equal(pc.ascii_trim(array, "0."), "")
    floats = array.cast(target.storage, safe=False)
    check_floats(floats, buffers.is_true(finite), buffers.is_true(nonzero))
    return floats
