"""float4 and float8 as text."""

import math
from decimal import Decimal
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from asyncexec.values import buffers
from asyncexec.values.printing.patching import patched

# Between these, and below the type's own digits, neither Arrow nor PostgreSQL uses an exponent.
_LEAST_PLAIN_EXPONENT = -4
_ARROW_PLAIN_DIGITS = 10


def print_floats(array: pa.Array, extra_digits: int) -> pa.Array:
    width: Any = np.float32 if array.type == pa.float32() else np.float64
    digits = np.finfo(width).precision
    values = buffers.numbers(array, width)
    sizes = np.abs(values)
    plain = (sizes > 10.0**_LEAST_PLAIN_EXPONENT) & (sizes < 10 ** min(digits, _ARROW_PLAIN_DIGITS))
    right = (plain & (extra_digits > 0)) | (sizes == 0)
    write = partial(_write, width=width, digits=digits, extra_digits=extra_digits)
    return patched(array.cast(pa.string()), ~right, values, write)


def _write(value: float, width: Any, digits: int, extra_digits: int) -> str:
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if extra_digits <= 0:
        return f"{value:.{max(digits + extra_digits, 1)}g}"
    number = _shortest(width(abs(value))).normalize()
    sign, exponent = "-" * (value < 0), number.adjusted()
    if _LEAST_PLAIN_EXPONENT <= exponent < digits:
        return f"{sign}{number:f}"
    return f"{sign}{number.scaleb(-exponent):f}e{exponent:+03}"


def _shortest(size: Any) -> Decimal:
    """PostgreSQL never prints the point halfway to a neighbour, though it would read back right.

    So 1e23 is 9.999999999999999e+22. Only where floats are far apart is such a point short.
    """
    number = Decimal(np.format_float_scientific(size))
    if size < 2 ** (np.finfo(size).nmant + 1):
        return number
    exact, below = int(size), int(np.nextafter(size, -size))
    gap_above = 1 << (exact.bit_length() - np.finfo(size).nmant - 1)
    places = len(number.normalize().as_tuple().digits)
    while not exact + below < 2 * int(number) < 2 * exact + gap_above:
        number = Decimal(f"{float(size):.{places - 1}e}")
        places += 1
    return number
