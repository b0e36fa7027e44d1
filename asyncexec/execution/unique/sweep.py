"""Finds the few keys that may repeat in a whole table, from the hashes of all of them.

That costs less than a lookup for each, once a statement has written a good part of the table.
"""

from __future__ import annotations

from collections.abc import AsyncGenerator, Mapping
from contextlib import ExitStack, aclosing

import numpy as np

from asyncexec.execution.scope import QueryScope
from asyncexec.execution.unique import statements
from asyncexec.execution.unique.keys import Index, UniqueKey
from asyncexec.execution.unique.lookup import Survey, as_committed
from asyncexec.execution.unique.statements import LOCKED_BITS, KeyScan
from asyncexec.postgres.pool.pool import Pool
from asyncexec.runtime.kept import KeptRows
from asyncexec.runtime.tasks import together
from asyncexec.values import arrays
from asyncexec.values.batch import Batch, Indices

_PARTS_OF_THE_LIMIT = 8  # that the hashes which are sorted together may take
_MAX_SUSPECTS = 100_000


async def suspects(
    scope: QueryScope, key: UniqueKey, surveys: Mapping[Pool, Survey], into: KeptRows, *, own: bool
) -> None:
    """The rows whose hash occurs twice, or is locked by another; or only the `own` among those."""
    locked = np.array([hashed for survey in surveys.values() for hashed in survey.locked], np.int64)
    with ExitStack() as stack:

        def new_rows() -> KeptRows:
            stack.callback((rows := KeptRows(scope.spill, scope.stats)).discard)
            return rows

        every = new_rows()
        await together(
            _hash(scope, key, index, every, surveys[index.holder.shard.pool].may_be_stale)
            for index in key.indexes
        )
        every.end()
        count = 1 + every.nbytes * _PARTS_OF_THE_LIMIT // scope.sources.options.memory_limit
        parts = [every] if count == 1 else [new_rows() for _ in range(count)]
        if count > 1:
            async for batch in every.read():
                pieces = await scope.compute(batch.num_rows, _split, batch, count)
                for part, piece in zip(parts, pieces, strict=True):
                    await part.put(piece)
            every.discard()
        found: list[int] = []
        for part in parts:
            part.end()
            if part.rows:
                whole = Batch.concat([batch async for batch in part.read()])
                part.discard()
                found += (await scope.compute(whole.num_rows, _repeated, whole, locked)).tolist()
            if found and (len(found) > _MAX_SUSPECTS or part is parts[-1]):
                given, found = arrays.literal([*map(str, found)]), []
                await together(
                    _keep(_read(scope, statements.rows_with_hashes(key, i, own=own), given), into)
                    for i in key.indexes
                )


async def _hash(
    scope: QueryScope, key: UniqueKey, index: Index, into: KeptRows, may_be_stale: bool
) -> None:
    await _keep(_read(scope, statements.hashes(key, index, own=may_be_stale)), into)
    if may_be_stale:
        await _keep(as_committed(scope, statements.hashes(key, index, own=False)), into)


async def _read(scope: QueryScope, scan: KeyScan, *args: object) -> AsyncGenerator[Batch, None]:
    below = scope.below(scan)
    below.args = args
    async with below.run() as batches:
        async for batch in batches:
            yield batch


async def _keep(batches: AsyncGenerator[Batch, None], into: KeptRows) -> None:
    async with aclosing(batches):
        async for batch in batches:
            await into.put(batch)


def _split(hashes: Batch, count: int) -> list[Batch]:
    parts = hashes.arrays[0].to_numpy() % count
    ends = np.cumsum(np.bincount(parts, minlength=count))[:-1]
    return [hashes.take(own) for own in np.split(np.argsort(parts, kind="stable"), ends)]


def _repeated(hashes: Batch, locked: Indices) -> Indices:
    ordered = np.sort(hashes.arrays[0].to_numpy())
    found = ordered[1:][ordered[1:] == ordered[:-1]]
    if len(locked):
        found = np.concatenate([found, ordered[np.isin(ordered & LOCKED_BITS, locked)]])
    return np.unique(found)
