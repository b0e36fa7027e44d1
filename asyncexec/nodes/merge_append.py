from __future__ import annotations

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass

import numpy as np

from asyncexec.errors import PlanError
from asyncexec.kernels.sorting import SortKey, parse_order, sort_order
from asyncexec.nodes.base import Input, Node, Operator, check_each
from asyncexec.nodes.scope import Prefetched, Scope
from asyncexec.nodes.union import UnionColumns
from asyncexec.values.batch import BATCH_ROWS, Batch

# With more children than this, first find out which of them can have any of the next rows.
_FEW_CHILDREN = 4
_MIN_WINDOW_ROWS = 1024


@dataclass(frozen=True)
class MergeAppend(Operator):
    """The rows of children that are each sorted by `order_by`, in that order.

    A child that is not sorted is an error. Holds about two batches for each child. An early close
    stops them all.
    """

    children: Sequence[Node]
    order_by: Sequence[str]

    def __post_init__(self) -> None:
        self._set(
            children=check_each(self.children, Node, "MergeAppend's children"),
            order_by=check_each(self.order_by, str, "MergeAppend's order_by"),
        )
        parse_order(self.order_by)

    def inputs(self) -> Sequence[Input]:
        return [Input(child, compared=True) for child in self.children]

    def details(self) -> str:
        return "by " + ", ".join(self.order_by)

    async def exact_batches(self, scope: Scope) -> AsyncGenerator[Batch, None]:
        keys = parse_order(self.order_by)
        columns = UnionColumns(scope.site)
        runs = [_Run(i, scope.below(c).prefetch(), columns) for i, c in enumerate(self.children)]
        window = max(_MIN_WINDOW_ROWS, 4 * BATCH_ROWS // max(len(runs), 4))
        try:
            live = runs
            while live:
                for run in live:
                    await run.fill(window)
                if not any(run.pending for run in live):
                    if known := [run.rows.slice(0, 0) for run in runs if run.rows is not None]:
                        yield _merge_empty(known, keys)
                    return
                live = [run for run in live if run.pending]
                rows = sum(min(run.pending, window) for run in live)
                yield await scope.compute(rows, _merge, live, keys, window)
        finally:
            await scope.stop([run.source.task for run in runs])


class _Run:
    """A child's rows that are not yet merged, after the last one that was, if there is one.

    That row is kept so that the order is checked across batches too.
    """

    def __init__(self, position: int, source: Prefetched, columns: UnionColumns) -> None:
        self.position = position
        self.source = source
        self.rows: Batch | None = None
        self.merged = 0
        self.ended = False
        self._columns = columns

    @property
    def pending(self) -> int:
        return 0 if self.rows is None else self.rows.num_rows - self.merged

    async def fill(self, window: int) -> None:
        while not self.ended and (
            not self.pending or (self.pending < window and self.source.ready)
        ):
            batch = await anext(self.source, None)
            if batch is None:
                self.ended = True
            else:
                batch = self._columns.conform(self.position, batch)
                self.rows = batch if self.rows is None else Batch.concat([self.rows, batch])

    def peek(self, start: int, count: int) -> Batch:
        assert self.rows is not None
        return self.rows.slice(start, count)

    def advance(self, count: int) -> None:
        if count:
            self.rows, self.merged = self.peek(self.merged + count - 1, self.pending + 1), 1


def _merge_empty(batches: Sequence[Batch], keys: Sequence[SortKey]) -> Batch:
    empty = Batch.concat(batches)
    sort_order(empty, keys)  # a key that cannot be compared is an error with no rows too
    return empty


def _merge(runs: Sequence[_Run], keys: Sequence[SortKey], window: int) -> Batch:
    """Every row that no unseen row can precede: those up to the first end of an open window."""
    if len(runs) > _FEW_CHILDREN:
        runs = _contenders(runs, keys, window)
    windows = [run.peek(0, run.merged + window) for run in runs]
    sizes = np.array([rows.num_rows for rows in windows])
    ends = np.cumsum(sizes)
    rows = Batch.concat(windows)
    order = sort_order(rows, keys, in_runs=True)
    places = np.empty(len(order), np.intp)
    places[order] = np.arange(len(order))

    cut = len(order)
    for run, start, end in zip(runs, ends - sizes, ends, strict=True):
        if (np.diff(places[start:end]) < 0).any():
            raise PlanError(
                f"MergeAppend's child {run.position + 1} is not sorted by "
                + ", ".join(map(str, keys))
            )
        if not run.ended or run.pending > window:
            cut = min(cut, places[end - 1] + 1)
    wanted = np.ones(len(order), bool)
    for run, start, end in zip(runs, ends - sizes, ends, strict=True):
        wanted[start : start + run.merged] = False
        run.advance(int(np.searchsorted(places[start + run.merged : end], cut)))
    return rows.take(order[:cut][wanted[order[:cut]]])


def _contenders(runs: Sequence[_Run], keys: Sequence[SortKey], window: int) -> list[_Run]:
    """The runs whose next row is not after the first end of a window."""
    if all(run.ended and run.pending <= window for run in runs):
        return list(runs)
    ends: list[Batch] = []
    for run in runs:
        ends += (run.peek(run.merged, 1), run.peek(run.merged + min(run.pending, window) - 1, 1))
    chosen = set()
    for place in sort_order(Batch.concat(ends), keys).tolist():
        run = runs[place // 2]
        chosen.add(run)
        if place % 2 and (not run.ended or run.pending > window):
            break
    return [run for run in runs if run in chosen]
