from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from asyncexec.kernels.routing import Router
from asyncexec.nodes.base import Input, Node, Operator
from asyncexec.nodes.reuse import offer
from asyncexec.nodes.scope import Scope
from asyncexec.nodes.writes.screen import Parts, Screen
from asyncexec.runtime.batch_buffer import rebatched
from asyncexec.runtime.kept import KeptRows
from asyncexec.values import types
from asyncexec.values.batch import Batch, Indices, Vector
from asyncexec.values.text import to_array_literal
from asyncexec.values.types import Column, Columns

MAX_ROWS = 1 << 18
MAX_BYTES = 8 << 20

# Where a staged chunk lies in its store: its start, its length and its number of rows.
EXTENTS = (Column("c0", types.INT8), Column("c1", types.INT4), Column("c2", types.INT4))
# Between a staged chunk's columns. No array literal holds it, since quotes are escaped.
STAGED_SEPARATOR = '"""'

Holder = str | None  # None is every copy of a replicated table


@dataclass(frozen=True, eq=False)
class Store:
    """The statements that keep staged rows in one database, and remove them."""

    append: Node
    remove: Node


class Staging(NamedTuple):
    """How rows that are too many for one message are inserted by one statement on each shard.

    Each of the `statements` finds the extents of its rows by Reuse, under `number`.
    """

    number: int
    statements: Mapping[str | None, Node]
    stores: Mapping[str | None, Sequence[Store]]


@dataclass(frozen=True)
class Distribute(Operator):
    """Inserts the rows of `source`, each by its holder's statement, which finds them by Reuse.

    All of `source` is read and routed first, to the temporary file if need be, so that it never
    sees its own rows. They are sent a chunk at a time. Each chunk is a statement, unless there is
    `staging`. What RETURNING gives is in the order of the source, unless rows were skipped.
    """

    source: Node
    number: int
    statements: Mapping[Holder, Node]
    returning: Columns
    router: Router | None
    key_column: int | None = None
    shard_column: int | None = None
    staging: Staging | None = None
    screen: Screen | None = None

    def inputs(self) -> Sequence[Input]:
        """Staging seldom runs, and needs no database that these do not."""
        each = (Input(node, late=True, repeated=True) for node in self.statements.values())
        return [Input(self.source), *each, *(self.screen.inputs() if self.screen else ())]

    def column_names(self) -> Sequence[str]:
        return [column.name for column in self.returning]

    def output_columns(self) -> Columns:
        return self.returning

    def details(self) -> str:
        columns = [c for c in (self.key_column, self.shard_column) if c is not None]
        return f"by {', '.join(f'c{c}' for c in columns)}" if columns else ""

    def child_titles(self) -> Sequence[str]:
        return [f"#{self.number}"]

    async def exact_batches(self, scope: Scope) -> AsyncGenerator[Batch, None]:
        kept, dealt = (KeptRows(scope.spill, scope.stats) for _ in range(2))
        try:
            async with scope.read(self.source) as batches:
                async for batch in batches:
                    await scope.compute(batch.num_rows, self._split, batch)
                    await kept.put(batch)
            kept.end()
            if kept.rows <= MAX_ROWS and kept.nbytes <= _max_bytes(scope):
                if kept.rows:
                    yield await self._insert(scope, Batch.concat([b async for b in kept.read()]))
            elif self.staging is None:
                async with aclosing(_chunks(scope, kept)) as chunks:
                    async for rows in chunks:
                        yield await self._insert(scope, rows)
            else:
                async with aclosing(
                    self._insert_staged(scope, self.staging, kept, dealt)
                ) as returned:
                    async for batch in returned:
                        yield batch
        finally:
            kept.discard()
            dealt.discard()
        yield Batch.nulls(self.returning)

    async def _insert(self, scope: Scope, rows: Batch) -> Batch:
        if not (parts := await self._deal(scope, rows)):
            return Batch.nulls(self.returning)
        scopes = [
            scope.below(self.statements[holder], offer(self.number, rows.take(own)))
            for holder, own in parts.items()
        ]
        return _in_order(await scope.collect(scopes), list(parts.values()))

    async def _deal(self, scope: Scope, rows: Batch) -> Parts:
        parts = await scope.compute(rows.num_rows, self._split, rows)
        return await self.screen.screened(scope, rows, parts) if self.screen else parts

    async def _insert_staged(
        self, scope: Scope, staging: Staging, kept: KeptRows, dealt: KeptRows
    ) -> AsyncGenerator[Batch, None]:
        """`dealt` gets a batch for each chunk: the position of each row's holder, in order."""
        staged, holders = _StagedRows(staging, scope), [*self.statements]
        async with aclosing(_chunks(scope, kept)) as chunks:
            async for rows in chunks:
                if parts := await self._deal(scope, rows):
                    await staged.add({holder: rows.take(own) for holder, own in parts.items()})
                    await dealt.put(_destinations(parts, holders))
        dealt.end()
        extents = staged.extents()
        returned = {holder: KeptRows(scope.spill, scope.stats) for holder in extents}

        async def insert(holder: Holder) -> None:
            below = scope.below(staging.statements[holder], offer(staging.number, extents[holder]))
            async with below.run() as batches:
                async for batch in batches:
                    await returned[holder].put(batch)
            returned[holder].end()

        tasks = [scope.spawn(insert(holder)) for holder in extents]
        try:
            await asyncio.gather(*tasks)
            await staged.remove()
            if self.returning:
                async with aclosing(self._merged(dealt, returned)) as batches:
                    async for batch in batches:
                        yield batch
        finally:
            await scope.stop(tasks)
            for own in returned.values():
                own.discard()

    async def _merged(
        self, dealt: KeptRows, returned: Mapping[Holder, KeptRows]
    ) -> AsyncGenerator[Batch, None]:
        """Takes from each holder as many rows as it was given of each chunk."""
        async with AsyncExitStack() as stack:
            readers = {
                holder: _Taker(await stack.enter_async_context(aclosing(own.read())))
                for holder, own in returned.items()
            }
            async for chunk in await stack.enter_async_context(aclosing(dealt.read())):
                went = chunk.arrays[0].to_numpy()
                parts = {
                    holder: np.flatnonzero(went == n)
                    for n, holder in enumerate(self.statements)
                    if holder in readers
                }
                found = [await readers[holder].take(len(own)) for holder, own in parts.items()]
                yield _in_order(found, list(parts.values()))
            for reader in readers.values():  # a rule may return more rows than it is given
                while (rest := await reader.take(MAX_ROWS)).num_rows:
                    yield rest

    def _split(self, rows: Batch) -> dict[Holder, Indices]:
        def column(position: int | None) -> Vector | None:
            return None if position is None else rows.vector(position)

        if self.router is None:
            return {None: np.arange(rows.num_rows)}
        parts = self.router.split(column(self.key_column), column(self.shard_column), rows.num_rows)
        return dict(parts.items())


class _Taker:
    """Reads at least one batch, any number of rows at a time."""

    def __init__(self, batches: AsyncGenerator[Batch, None]) -> None:
        self._batches = batches
        self._held: Batch | None = None

    async def take(self, count: int) -> Batch:
        parts = [self._held or await anext(self._batches)]
        while sum(part.num_rows for part in parts) < count:
            if (batch := await anext(self._batches, None)) is None:
                break
            parts.append(batch)
        whole = Batch.concat(parts)
        self._held = whole.slice(count)
        return whole.slice(0, count)


def _max_bytes(scope: Scope) -> int:
    return min(MAX_BYTES, 4 * scope.memory.batch_bytes)


def _chunks(scope: Scope, kept: KeptRows) -> AsyncGenerator[Batch, None]:
    return rebatched(kept.read(), MAX_ROWS, _max_bytes(scope))


def _destinations(parts: Parts, holders: Sequence[Holder]) -> Batch:
    numbers = np.repeat([*map(holders.index, parts)], [*map(len, parts.values())])
    in_order = numbers[np.argsort(np.concatenate([*parts.values()]), kind="stable")]
    return Batch.of(["holder"], [Vector(types.INT4, pa.array(in_order, pa.int32()))], len(in_order))


def _in_order(found: Sequence[Batch], places: Sequence[Indices]) -> Batch:
    returned = Batch.concat(found)
    if len(found) > 1 and [batch.num_rows for batch in found] == list(map(len, places)):
        return returned.take(np.argsort(np.concatenate(places)))
    return returned


class _StagedRows:
    """What one run has put in the stores."""

    def __init__(self, staging: Staging, scope: Scope) -> None:
        self._stores = staging.stores
        self._scope = scope
        self._sizes: defaultdict[Store, int] = defaultdict(int)
        self._extents: defaultdict[str | None, list[tuple[int, int, int]]] = defaultdict(list)

    async def add(self, parts: Mapping[str | None, Batch]) -> None:
        rows = sum(part.num_rows for part in parts.values())
        chunks = await self._scope.compute(rows, lambda: list(map(_as_chunk, parts.values())))
        starts = dict(self._sizes)
        added: defaultdict[Store, list[bytes]] = defaultdict(list)
        for (holder, part), chunk in zip(parts.items(), chunks, strict=True):
            stores = self._stores[holder]  # several are the copies of a replicated table
            self._extents[holder].append((self._sizes[stores[0]], len(chunk), part.num_rows))
            for store in stores:
                added[store].append(chunk)
                self._sizes[store] += len(chunk)
        scopes = [self._scope.below(store.append) for store in added]
        for below, (store, own) in zip(scopes, added.items(), strict=True):
            below.args = (starts.get(store, 0), b"".join(own))
        await self._scope.collect(scopes)

    def extents(self) -> dict[str | None, Batch]:
        def batch(rows: list[tuple[int, int, int]]) -> Batch:
            columns = zip(zip(*rows, strict=True), EXTENTS, strict=True)
            return Batch(EXTENTS, [pa.array(own, c.type.storage) for own, c in columns], len(rows))

        return {holder: batch(rows) for holder, rows in self._extents.items()}

    async def remove(self) -> None:
        """After a failure, the rollback does."""
        await self._scope.collect([self._scope.below(store.remove) for store in self._sizes])


def _as_chunk(rows: Batch) -> bytes:
    columns = (to_array_literal([rows.vector(n)]) for n in range(len(rows.columns)))
    return STAGED_SEPARATOR.encode().join(columns) or b"{}"
