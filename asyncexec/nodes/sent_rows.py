"""Rows on their way to a server: as arrays, in memory or in the temporary file."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asyncexec.config.placement.placements import Locator
from asyncexec.errors import ResourceError
from asyncexec.nodes.scope import Arrays, Scope
from asyncexec.postgres.codec import parameters, sent_arrays
from asyncexec.postgres.codec.rope import Piece
from asyncexec.postgres.codec.sent_arrays import SentArray, items_of
from asyncexec.runtime.batch_buffer import BatchBuffer
from asyncexec.runtime.memory import Holding
from asyncexec.runtime.spill_manager import Extent, SpillManager
from asyncexec.values import buffers, types
from asyncexec.values.batch import Batch, Indices, Vector
from asyncexec.values.types import Column, Columns

# What one statement can be sent, which is all that a server takes.
MAX_INPUT_ROWS = sent_arrays.MAX_ITEMS
MAX_INPUT_BYTES = parameters.MAX_MESSAGE_BYTES - (1 << 20)

# So little is held whatever the budget says, since the file would cost more.
_FEW_BYTES = 16 << 10
_BYTES = (Column("", types.BYTEA),)

_Encoded = dict[str | None, tuple[int, list[list[memoryview]]]]  # by shard: rows, and each column


class ByName:
    """Locates rows by a column that holds their shard's name."""

    key_type = types.TEXT

    def split(self, keys: Vector, shards: Sequence[str]) -> dict[str, Indices]:
        names = pa.array(shards, keys.array.type)
        owners = buffers.numbers(pc.index_in(keys.array, names).fill_null(-1), np.int32)
        return {shard: np.flatnonzero(owners == place) for place, shard in enumerate(shards)}


BY_NAME = ByName()


class Route(NamedTuple):
    """How the rows of one table are dealt to the shards.

    Each of `shards` is sent only the rows whose key, in `column`, it may hold.
    """

    column: int
    locator: Locator | ByName
    shards: tuple[str, ...]


class Excess(NamedTuple):
    """What to say if a statement would be sent more than its server takes."""

    subject: str
    hint: str


@dataclass(frozen=True, slots=True)
class _InFile:
    spill: SpillManager
    extent: Extent
    nbytes: int

    def __len__(self) -> int:
        return self.nbytes

    def load(self) -> asyncio.Future[Batch]:
        return self.spill.load(self.extent)


class _Table:
    def __init__(self, route: Route | None) -> None:
        self.route = route
        self.columns: Columns = ()
        self.waiting = BatchBuffer()
        self.rows = Counter[str | None]()
        self.pieces: dict[str | None, list[list[Piece]]] = {}

    def encoded(self, batches: Sequence[Batch]) -> _Encoded:
        rows = Batch.concat([batch for batch in batches if batch.num_rows] or batches[:1])
        parts: dict[str | None, Batch] = {None: rows}
        if route := self.route:
            owned = route.locator.split(rows.vector(route.column), route.shards)
            parts = {shard: rows.take(own) for shard, own in owned.items() if len(own)}
        width = range(len(rows.columns))
        return {
            shard: (part.num_rows, [[*items_of(part.vector(n))] for n in width])
            for shard, part in parts.items()
        }

    def arrays(self, shard: str | None) -> Arrays:
        rows, pieces = self.rows[shard], self.pieces.get(shard) or [[]] * len(self.columns)
        pairs = zip(self.columns, pieces, strict=True)
        return Arrays(rows, [SentArray(column.type, rows, own) for column, own in pairs])


class SentRows:
    """Makes the `inputs` of a scope, a batch at a time. What `holding` cannot take is spooled."""

    def __init__(
        self, scope: Scope, holding: Holding, routes: Sequence[Route | None], excess: Excess
    ) -> None:
        self.nbytes = Counter[str | None]()  # for each shard; for all of them, under None
        self._scope = scope
        self._holding = holding
        self._tables = [*map(_Table, routes)]
        self._excess = excess

    async def add(self, position: int, batch: Batch) -> None:
        table = self._tables[position]
        table.columns = batch.columns
        table.waiting.add(batch)
        if table.waiting.nbytes >= self._scope.memory.batch_bytes:
            await self._encode(table)

    async def finish(self) -> list[Mapping[str | None, Arrays]]:
        found: list[Mapping[str | None, Arrays]] = []
        for table in self._tables:
            if table.waiting:
                await self._encode(table)
            shards = table.route.shards if table.route else (None,)
            found.append({shard: table.arrays(shard) for shard in shards})
        return found

    async def _encode(self, table: _Table) -> None:
        waiting = table.waiting
        encoded = await self._scope.compute_held(waiting.work, table.encoded, waiting.drain())
        for shard, (rows, columns) in encoded.items():
            table.rows[shard] += rows
            self.nbytes[shard] += sum(len(piece) for pieces in columns for piece in pieces)
            kept = table.pieces.setdefault(shard, [[] for _ in columns])
            for own, pieces in zip(kept, columns, strict=True):
                own += [await self._keep(piece) for piece in pieces]
        routed = max((n for shard, n in self.nbytes.items() if shard is not None), default=0)
        if self.nbytes[None] + routed > MAX_INPUT_BYTES:
            raise self._refusal("1 GiB")
        if max(table.rows.values(), default=0) > MAX_INPUT_ROWS:
            raise self._refusal(f"{MAX_INPUT_ROWS:,} rows")

    async def _keep(self, piece: memoryview) -> Piece:
        holding, spill = self._holding, self._scope.spill
        if holding.nbytes + len(piece) <= _FEW_BYTES:
            holding.grow(len(piece))
        elif holding.nbytes > holding.memory.allowance // 4 or not holding.try_grow(len(piece)):
            ends = pa.py_buffer(np.array([0, len(piece)], np.int32))
            value = pa.Array.from_buffers(pa.binary(), 1, [None, ends, pa.py_buffer(piece)])
            extent = await spill.store(Batch(_BYTES, [value], 1), holding.stats)
            return _InFile(spill, extent, len(piece))
        return piece

    def _refusal(self, limit: str) -> ResourceError:
        subject, hint = self._excess
        message = f"{subject}, and a server takes no more than {limit} in one statement"
        return ResourceError(message, sqlstate="54000", hint=hint)


def held_arrays(batches: Sequence[Batch]) -> Arrays:
    """For rows whose number the caller has bounded."""
    rows, columns = sum(batch.num_rows for batch in batches), enumerate(batches[0].columns)
    return Arrays(
        rows,
        [
            SentArray(column.type, rows, [p for each in batches for p in items_of(each.vector(n))])
            for n, column in columns
        ],
    )
