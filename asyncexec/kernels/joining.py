"""Pairs batches of left rows with all of the right rows, in pieces of bounded size."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from asyncexec.kernels import casts
from asyncexec.kernels.grouping import KeyIndex
from asyncexec.kernels.keys import equality_key
from asyncexec.values import buffers
from asyncexec.values.batch import BATCH_ROWS, Batch, Indices
from asyncexec.values.types import Columns, PgType

KINDS = ("inner", "left", "right", "full", "semi", "anti")
_PIECE_BYTES = 8 << 20

# Says which of some left rows, each beside a right row, belong together.
Condition = Callable[[Batch, int], buffers.Mask]


def piece_rows(left: Batch, right: Batch) -> int:
    """How many pairs to make at a time. A wide value that is repeated must not fill memory."""
    width = sum(a.nbytes // max(len(a), 1) for side in (left, right) for a in side.arrays)
    return max(1, min(BATCH_ROWS, _PIECE_BYTES // max(width, 1)))


class Matcher:
    """One join. With no `keys`, every pair of rows is a candidate."""

    def __init__(
        self, kind: str, right: Batch, keys: Sequence[tuple[str, str]], condition: Condition | None
    ) -> None:
        self._kind = kind
        self._right = right
        self._keys = keys
        self._condition = condition
        self._matched_right = np.zeros(right.num_rows if kind in ("right", "full") else 0, bool)
        self._key_types: list[PgType] | None = None
        self._index: KeyIndex | None = None
        # The right rows by group. The group -1, which is the last, is empty.
        self._grouped_rows: Indices = np.arange(right.num_rows)
        self._sizes: Indices = np.array([right.num_rows, 0])
        self._starts: Indices = np.zeros(2, np.intp)

    def join(self, left: Batch) -> Iterator[Batch]:
        """Yields after each piece of work, even an empty one, so that the caller can pause."""
        groups = self._find_groups(left)
        pairing = self._kind not in ("semi", "anti")
        if not pairing and self._condition is None:
            matched = self._sizes[groups] > 0
        else:
            matched = np.zeros(left.num_rows, bool)
            for left_rows, right_rows in self._candidates(groups, piece_rows(left, self._right)):
                pairs = left.take(left_rows).beside(self._right.take(right_rows))
                if self._condition is not None:
                    kept = np.flatnonzero(self._condition(pairs, len(left.columns)))
                    left_rows, right_rows = left_rows[kept], right_rows[kept]
                    pairs = pairs.take(kept) if pairing else pairs
                matched[left_rows] = True
                if len(self._matched_right):
                    self._matched_right[right_rows] = True
                yield pairs if pairing else left.slice(0, 0)
        if not pairing:
            yield left.take(np.flatnonzero(matched == (self._kind == "semi")))
        elif self._kind in ("left", "full"):
            alone = left.take(np.flatnonzero(~matched))
            yield alone.beside(Batch.nulls(self._right.columns, alone.num_rows))

    def unmatched_right(self, left: Columns) -> Iterator[Batch]:
        rows = np.flatnonzero(~self._matched_right)
        for start in range(0, len(rows), BATCH_ROWS):
            alone = self._right.take(rows[start : start + BATCH_ROWS])
            yield Batch.nulls(left, alone.num_rows).beside(alone)

    def _find_groups(self, left: Batch) -> Indices:
        if not self._keys:
            return np.zeros(left.num_rows, np.intp)
        key_types = [
            casts.common_type([left.named(a).type, self._right.named(b).type], f'the key "{a}"')
            for a, b in self._keys
        ]

        def keys_of(batch: Batch, side: int) -> list[object]:
            return [
                equality_key(casts.cast(batch.named(names[side]), common), f'key "{names[side]}"')
                for names, common in zip(self._keys, key_types, strict=True)
            ]

        if self._index is None or key_types != self._key_types:
            self._key_types, self._index = key_types, KeyIndex(keys_of(self._right, 1))
            self._index.prepare_to_find()
            groups = self._index.groups
            self._grouped_rows = np.argsort(groups.ids, kind="stable")
            self._sizes = np.append(groups.counts(), 0)
            self._starts = np.cumsum(self._sizes) - self._sizes
        return self._index.find(keys_of(left, 0))

    def _candidates(self, groups: Indices, step: int) -> Iterator[tuple[Indices, Indices]]:
        """At least one piece, so that a faulty condition fails even when there are no rows."""
        sizes = self._sizes[groups]
        ends = np.cumsum(sizes)
        total = int(ends[-1]) if len(ends) else 0
        if not total:
            yield groups[:0], groups[:0]
        for start in range(0, total, step):
            stop = min(start + step, total)
            first, last = np.searchsorted(ends, [start, stop - 1], side="right")
            span = slice(first, last + 1)
            begins = ends[span] - sizes[span]
            counts = np.minimum(ends[span], stop) - np.maximum(begins, start)
            within = np.arange(start, stop) + np.repeat(self._starts[groups[span]] - begins, counts)
            yield np.repeat(np.arange(first, last + 1), counts), self._grouped_rows[within]
