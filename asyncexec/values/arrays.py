"""PostgreSQL's arrays, which may have several dimensions and start anywhere."""

import struct
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from asyncexec.values.batch import Vector

Dimensions = list[tuple[int, int]]  # the length and the lower bound of each


def nested(
    arrays: Vector, convert: Callable[[Vector], list[Any]]
) -> Iterator[tuple[list[Any] | None, Dimensions]]:
    """Each array as nested lists of converted items, and its dimensions unless they are plain."""
    assert arrays.type.element is not None
    lists: pa.ListArray
    lists, shapes = arrays.array.flatten()
    items = convert(Vector(arrays.type.element, lists.flatten()))
    ends = np.cumsum(lists.value_lengths().fill_null(0).to_numpy()).tolist()
    start = 0
    for end, shape in zip(ends, shapes.to_pylist(), strict=True):
        if shape is None:
            yield None, []
            continue
        values = items[start:end]
        dimensions = list(struct.iter_unpack("!ii", shape))
        for length, _ in reversed(dimensions[1:]):
            values = [values[i : i + length] for i in range(0, len(values), length)]
        yield values, dimensions
        start = end


def literal(items: list[Any]) -> str:
    """An array literal, from nested lists whose leaves are PostgreSQL's text or None."""
    return "{" + ",".join(map(_item_literal, items)) + "}"


def _item_literal(item: list[Any] | str | None) -> str:
    if item is None:
        return "NULL"
    if isinstance(item, list):
        return literal(item)
    return '"' + item.replace("\\", "\\\\").replace('"', '\\"') + '"'
