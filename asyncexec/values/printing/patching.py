"""Joins the fast way of printing a column to the slow one."""

from collections.abc import Callable
from typing import Any

import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from asyncexec.values.buffers import Mask


def patched(
    texts: pa.Array, wrong: Mask, values: npt.NDArray[Any], write: Callable[[Any], str]
) -> pa.Array:
    """`texts`, with those that are `wrong` and not NULL written again from `values`."""
    if not wrong.any():
        return texts
    if texts.null_count:
        wrong = wrong & texts.is_valid().to_numpy(zero_copy_only=False)
    rewritten = pa.array(map(write, values[wrong].tolist()), pa.string())
    return pc.replace_with_mask(texts, pa.array(wrong), rewritten)


def one_by_one(array: pa.Array, write: Callable[[Any], str]) -> pa.Array:
    """Writes each distinct value once."""
    encoded = pc.dictionary_encode(array)
    return pa.array(map(write, encoded.dictionary.to_pylist()), pa.string()).take(encoded.indices)
