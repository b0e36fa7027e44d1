"""Texts of one length, put together from parts in NumPy. That is much faster than Arrow's casts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from asyncexec.values.buffers import validity

Part = npt.NDArray[Any]  # one item of ASCII for each row, all of one length


def side_by_side(parts: Sequence[Part | bytes], nulls_of: pa.Array) -> pa.Array:
    """Bytes are the same in every row."""
    if not len(nulls_of):
        return pa.array([], pa.string())
    arrays = [
        np.frombuffer(p, f"V{len(p)}") if isinstance(p, bytes) else p for p in parts if len(p)
    ]
    rows = np.empty(len(nulls_of), [("", array.dtype) for array in arrays])
    for name, array in zip(rows.dtype.names or (), arrays, strict=True):
        rows[name] = array
    offsets = np.arange(0, rows.nbytes + 1, rows.itemsize, dtype=np.int32)
    data = pa.py_buffer(rows.view(np.uint8))
    return pa.StringArray.from_buffers(len(rows), pa.py_buffer(offsets), data, validity(nulls_of))


def as_part(values: pa.Array) -> Part:
    """Of new values whose texts all have one length."""
    texts = values.cast(pa.string())
    width = len(texts[0].as_py())
    return np.frombuffer(texts.buffers()[2], f"V{width}", len(texts))
