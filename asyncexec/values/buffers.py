"""NumPy views of Arrow arrays, for the types that Arrow has no kernels for."""

from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

Mask = npt.NDArray[np.bool_]

# Arrow's month_day_nano has the same layout, with nanoseconds for `time`.
INTERVAL_FIELDS = np.dtype([("months", "i4"), ("days", "i4"), ("time", "i8")])
DECIMAL_WORDS = np.dtype([("low", "u8"), ("high", "i8")])


def valid(array: pa.Array) -> Mask:
    mask: Mask = array.is_valid().to_numpy(zero_copy_only=False)
    return mask


def validity(array: pa.Array) -> pa.Buffer | None:
    """A bitmap for a new array with the same NULLs, even if this one is a slice."""
    return array.is_valid().buffers()[1] if array.null_count else None


def is_true(array: pa.Array) -> Mask:
    mask: Mask = (array.fill_null(False) if array.null_count else array).to_numpy(False)
    return mask


def numbers(array: pa.Array, dtype: npt.DTypeLike) -> npt.NDArray[Any]:
    """The values of a fixed-width array, read-only, with zero for NULL."""
    dtype = np.dtype(dtype)
    if len(array) == 0:
        return np.empty(0, dtype)
    values = np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)
    if array.null_count:
        values = values.copy()
        values[~valid(array)] = np.zeros(1, dtype)
    return values


def from_numbers(values: npt.NDArray[Any], as_type: pa.DataType, nulls_of: pa.Array) -> pa.Array:
    data = pa.py_buffer(np.ascontiguousarray(values).view(np.uint8))
    return pa.Array.from_buffers(as_type, len(values), [validity(nulls_of), data])


def list_of(items: pa.Array, lengths_of: pa.Array) -> pa.Array:
    """Lists with the lengths and the NULLs of `lengths_of`, whose flattened values are `items`."""
    offsets = np.zeros(len(lengths_of) + 1, np.int32)
    np.cumsum(lengths_of.value_lengths().fill_null(0).to_numpy(), out=offsets[1:])
    mask = lengths_of.is_null() if lengths_of.null_count else None
    return pa.ListArray.from_arrays(offsets, items, mask=mask)
