"""Moves over an answer's rows, as a cursor or a portal with a row limit does."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import AsyncGenerator
from operator import itemgetter

import numpy as np

from asyncexec.errors import PlanError
from asyncexec.postgres.metadata_query import Description
from asyncexec.runtime.memory import Memory
from asyncexec.runtime.spill_manager import Extent, SpillManager
from asyncexec.runtime.stats import NodeStats, QueryStats
from asyncexec.server.backend.actions import Direction, Fetch
from asyncexec.server.backend.answers import Answer
from asyncexec.topology.shards import Shards
from asyncexec.values.batch import Batch

ALL = 2**63 - 1
# Of the rows that it keeps, so much is in memory and the rest in a temporary file.
_MEMORY_BYTES = 64 << 10
_PIECE_BYTES = 256 << 10
# PostgreSQL lets most cursors go back even without SCROLL, but few clients want that.
_UNASKED_HISTORY_BYTES = 4 << 20

Rows = AsyncGenerator[Batch, None]


class Window:
    """Reads rows as they are wanted, and keeps those that may be wanted again.

    Its position is the number of the current row: 0 before the first, and one more than the last
    at the end.
    """

    def __init__(self, answer: Answer, shards: Shards, *, scrolls: bool | None = False) -> None:
        self.answer = answer
        self.scrolls = scrolls
        self._position = self._count = self._read_bytes = 0
        self._ended = self.has_failed = False
        self._keeps_all = scrolls is not False
        # Each with the number of the rows before it. The latest is in memory, however large.
        self._kept: list[tuple[int, Batch | Extent]] = []
        self._loaded: tuple[Extent, Batch] | None = None
        self._stats = NodeStats("cursor")
        memory = Memory(shards.options.memory_limit, QueryStats(self._stats), 0, shards.budget)
        self._holding = memory.holding(self._stats)
        self._spill = SpillManager(memory)

    async def start(self) -> None:
        """So that it sees no later write."""
        await self._reach(1, self._position)

    async def read_all(self) -> None:
        """It then needs no shard, and little memory."""
        await self._reach(ALL, self._position)

    def travel(self, direction: Direction, count: int) -> Rows:
        if direction in ("absolute", "relative") or not count:
            return self._jump(count, absolute=direction == "absolute")
        if (direction == "forward") == (count > 0):
            return self._forward(abs(count))
        return self._backward(abs(count))

    @property
    def is_reading(self) -> bool:
        """Whether its query is still running."""
        return not (self._ended or self.has_failed)

    @property
    def is_on_a_row(self) -> bool:
        return 0 < self._position <= self._count

    async def close(self) -> None:
        self._kept, self._loaded = [], None
        self._holding.release()
        try:
            await self.answer.close()
        finally:
            await self._spill.close()

    async def _forward(self, count: int) -> Rows:
        last = self._position + count
        while self._position < last:
            await self._reach(self._position + 1, self._position)
            if self._position >= self._count:
                self._position = self._count + 1
                return
            before, batch = await self._batch_with(self._position + 1)
            rows = batch.slice(self._position - before, min(last - self._position, batch.num_rows))
            self._position += rows.num_rows
            yield rows

    async def _backward(self, count: int) -> Rows:
        self._check_goes_back()
        last = self._position - count
        while self._position > max(last, 1):
            before, batch = await self._batch_with(self._position - 1)
            first = max(last, before + 1)
            rows = batch.take(np.arange(self._position - 2 - before, first - 2 - before, -1))
            self._position = first
            yield rows
        self._position = max(last, 0)

    async def _jump(self, count: int, *, absolute: bool) -> Rows:
        row = count if absolute else self._position + count
        if absolute and count < 0:
            self._check_goes_back()
            await self._reach(ALL, self._position)
            row += self._count + 1
        elif row < self._position or (row == self._position and self.is_on_a_row):
            self._check_goes_back()
        await self._reach(row, row - 1)
        self._position = min(max(row, 0), self._count + 1)
        if self.is_on_a_row:
            before, batch = await self._batch_with(row)
            yield batch.slice(row - 1 - before, 1)

    def _check_goes_back(self) -> None:
        if not self._keeps_all:
            raise _forward_only()

    async def _reach(self, row: int, passed: int) -> None:
        """Reads up to `row`, if there is one. It need not keep the first rows, up to `passed`."""
        while self._count < row and not self._ended:
            self.has_failed = True  # unless it gets past these
            batch = await self.answer.fetch()
            await self._put_away(passed)
            self.has_failed = False
            if batch is None:
                self._ended = True
            else:
                self._kept.append((self._count, batch))
                self._count += batch.num_rows
                self._read_bytes += batch.nbytes
                self._holding.grow(batch.nbytes)

    async def _put_away(self, passed: int) -> None:
        kept = self._kept
        if self.scrolls is None and self._read_bytes > _UNASKED_HISTORY_BYTES:
            self._keeps_all = False
        while kept and not self._keeps_all and kept[0][0] + kept[0][1].num_rows <= passed:
            if isinstance(dropped := kept.pop(0)[1], Batch):
                self._holding.release(dropped.nbytes)
        if kept and self._holding.nbytes > _MEMORY_BYTES and isinstance(last := kept[-1][1], Batch):
            before, stored = kept[-1][0], list[tuple[int, Batch | Extent]]()
            for piece in last.pieces(_PIECE_BYTES):
                stored.append((before, await self._spill.store(piece, self._stats)))
                before += piece.num_rows
            kept[-1:] = stored
            self._holding.release(last.nbytes)

    async def _batch_with(self, row: int) -> tuple[int, Batch]:
        if (at := bisect_right(self._kept, row - 1, key=itemgetter(0))) == 0:
            raise _forward_only()
        before, rows = self._kept[at - 1]
        if isinstance(rows, Batch):
            return before, rows
        if self._loaded is None or self._loaded[0] is not rows:
            batch = await self._spill.load(rows)
            self._holding.release(self._loaded[1].nbytes if self._loaded else 0)
            self._holding.grow(batch.nbytes)
            self._loaded = rows, batch
        return before, self._loaded[1]


class FetchAnswer(Answer):
    """The rows of one FETCH."""

    def __init__(self, window: Window, fetch: Fetch, *, is_binary: bool) -> None:
        self.is_binary = is_binary
        self._window = window
        self._rows = window.travel(fetch.direction, fetch.rows)

    @property
    def description(self) -> Description:
        return self._window.answer.description

    def tag(self, rows_sent: int) -> str:
        return f"FETCH {rows_sent}"

    async def fetch(self) -> Batch | None:
        return await anext(self._rows, None)

    async def close(self) -> None:
        await self._rows.aclose()


def _forward_only() -> PlanError:
    hint = "Declare it with SCROLL option to enable backward scan."
    return PlanError("cursor can only scan forward", sqlstate="55000", hint=hint)
