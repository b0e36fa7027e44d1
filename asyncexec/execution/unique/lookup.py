"""Finds the shards that hold some keys, once no other transaction can be adding those.

A writer locks its keys in every database, and then looks for them there. It keeps the locks until
it ends, even while it is prepared. So of two that write one key, the later sees the other's row.
All lock the same database first, which keeps two from waiting for each other.

The lock table is small. A writer of many keys takes the table's *gate* instead, which the others
must pass, and waits only for those that had locked one of its keys before.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from asyncexec.errors import LockTimeout, SerializationFailure, StaleCatalog
from asyncexec.execution.query import Query
from asyncexec.execution.scope import QueryScope
from asyncexec.execution.unique import statements
from asyncexec.execution.unique.keys import Index, Keys
from asyncexec.execution.unique.statements import KeyScan
from asyncexec.postgres.pool.pool import Pool
from asyncexec.runtime.tasks import together
from asyncexec.values import arrays
from asyncexec.values.batch import Batch, Indices

T = TypeVar("T")

_LOCK_PATIENCE = "1s"
_POOL_PATIENCE_SECONDS = 0.1


class Locking(Enum):
    NOTHING = auto()
    VALUES = auto()
    GATE = auto()


class Survey(NamedTuple):
    """What a database showed once its gate was taken."""

    locked: Sequence[int]  # by others
    nbytes: int
    may_be_stale: bool


class Found(NamedTuple):
    """The rows that have the keys of some candidates. Each array has an item for each row."""

    indexes: Sequence[tuple[int, Index]]  # each with its key's position
    position: Indices  # in those
    candidate: Indices
    own: Any  # this transaction wrote it
    unseen: Any  # it was committed after this transaction's snapshot
    versions: pa.Array

    @property
    def key(self) -> Indices:
        return np.array([position for position, _ in self.indexes])[self.position]

    def index_at(self, row: int) -> Index:
        return self.indexes[int(self.position[row])][1]


async def run(scope: QueryScope, scan: KeyScan, *args: object) -> Batch:
    below = scope.below(scan)
    below.args = args
    return (await scope.collect([below]))[0]


async def as_committed(
    scope: QueryScope, scan: KeyScan, *args: object
) -> AsyncGenerator[Batch, None]:
    """On another connection, which has a snapshot of its own.

    It must not wait for long, since those that it waits for may be waiting for its transaction.
    """
    scan = replace(scan, settings=(*scan.settings, ("lock_timeout", _LOCK_PATIENCE)))
    environment, pool = replace(scope.query.environment, copied=None), scan.on.pool
    while True:
        reserve = pool.reserve if pool.is_full else None
        own = replace(scan, on=replace(scan.on, pool=reserve or pool))
        query = Query(own, environment, args=args).start()
        try:
            if reserve or not pool.reserve or await _begins_soon(query) or not pool.is_full:
                async for batch in query.output:
                    yield batch
                return
        except LockTimeout as error:
            raise concurrent_update() from error
        finally:
            await query.close()


async def _begins_soon(query: Query) -> bool:
    with suppress(TimeoutError):
        await asyncio.wait_for(query.wait_for_columns(), _POOL_PATIENCE_SECONDS)
        return True
    return False


class Lookup:
    """Looks for one table's keys on behalf of one statement."""

    def __init__(self, scope: QueryScope, keys: Keys, locking: Locking) -> None:
        self.scope = scope
        self.keys = keys
        self._locking = locking
        self._surveys: dict[Pool, Survey] = {}

    async def surveys(self) -> dict[Pool, Survey]:
        """Takes the gate."""
        await self._in_order(self._survey)
        return self._surveys

    async def find(self, candidates: Batch, *, for_update: bool = False) -> Found:
        """With `for_update`, the rows that it finds stay as they are until the transaction ends."""
        given = await self.scope.compute(candidates.num_rows, statements.as_argument, candidates)
        parts = await self._in_order(lambda pool: self._find(pool, given, for_update))
        indexes: list[tuple[int, Index]] = []
        positions = []
        for part in parts:
            positions.append(part.position + len(indexes))
            indexes += part.indexes
        rest = (np.concatenate([part[n] for part in parts]) for n in (2, 3, 4))
        versions = pa.concat_arrays([part.versions for part in parts])
        return Found(
            indexes, np.concatenate(positions), next(rest), next(rest), next(rest), versions
        )

    async def _in_order(self, ask: Callable[[Pool], Coroutine[Any, Any, T]]) -> list[T]:
        pools = [*self.keys.by_pool]
        waits = self._locking is Locking.VALUES or (
            self._locking is Locking.GATE and (not self._surveys or self._surveys[pools[0]].locked)
        )
        first = [await ask(pools.pop(0))] if waits else []
        return first + await together(map(ask, pools))

    async def _survey(self, pool: Pool) -> Survey:
        if pool not in self._surveys:
            gate = statements.taking_the_gate(self.keys, pool)
            row = await run(self.scope, statements.survey(self.keys, pool), gate)
            locked, *rest = (array[0].as_py() for array in row.arrays)
            self._surveys[pool] = Survey([*map(int, locked.split())], *rest)
        return self._surveys[pool]

    async def _locks(self, pool: Pool, given: str) -> list[str]:
        if self._locking is Locking.VALUES:
            return [statements.locking_values(self.keys, pool), given]
        if self._locking is Locking.GATE and (locked := (await self._survey(pool)).locked):
            held = arrays.literal([*map(str, locked)])
            return [statements.awaiting_values(self.keys, pool), given, held]
        return []

    async def _find(self, pool: Pool, given: str, for_update: bool) -> Found:
        locks, batches = await self._locks(pool, given), []
        for scan in statements.lookups(self.keys, pool, locking=for_update):
            batches.append(await run(self.scope, scan, given, *locks))
            locks = []
        rows = Batch.concat(batches)
        unseen = np.zeros(rows.num_rows, bool)
        mark = rows.arrays[0].to_numpy().min(initial=0)
        if mark == statements.FILTERED:
            raise StaleCatalog(f'row-level security has begun to hide rows of "{self.keys.table}"')
        if mark == statements.SNAPSHOT:
            rows, unseen = await self._up_to_date(pool, given, rows)
        index, candidate, own, versions = rows.arrays
        return Found(
            self.keys.by_pool[pool],
            index.to_numpy(),
            candidate.to_numpy(),
            own.to_numpy(zero_copy_only=False),
            unseen,
            versions,
        )

    async def _up_to_date(self, pool: Pool, given: str, seen: Batch) -> tuple[Batch, Any]:
        """The transaction's own rows, and those now committed that it has not replaced."""
        scans = statements.lookups(self.keys, pool, locking=False, effect="peeks")
        now = Batch.concat(
            [b for scan in scans async for b in as_committed(self.scope, scan, given)]
        )
        now = now.take(np.flatnonzero(now.arrays[0].to_numpy() >= 0))
        positions, versions = seen.arrays[0].to_numpy(), seen.arrays[3].to_pylist()
        snapshot = _Snapshot.read(versions[int(positions.argmin())])
        visible = {version.rpartition(" ")[0] for version in versions}
        kept, unseen = [], []
        for row, version in enumerate(now.arrays[3].to_pylist()):
            is_visible = version.rpartition(" ")[0] in visible
            if is_visible or snapshot.is_older_than(*map(int, version.split()[2:])):
                kept.append(row)
                unseen.append(not is_visible)
        own = seen.take(np.flatnonzero(seen.arrays[2].to_numpy(zero_copy_only=False)))
        rows = Batch.concat([own, now.take(np.array(kept, np.intp))])
        return rows, np.array([False] * own.num_rows + unseen, bool)


class _Snapshot(NamedTuple):
    """A transaction's, with its own id if it has written. Ids are as rows have them."""

    xmin: int
    xmax: int
    running: set[int]
    own: int | None

    @classmethod
    def read(cls, text: str) -> _Snapshot:
        snapshot, *own = text.split()
        xmin, xmax, *running = (
            int(x) % (1 << 32) for x in snapshot.replace(":", ",").split(",") if x
        )
        return cls(xmin, xmax, {*running}, int(own[0]) % (1 << 32) if own else None)

    def is_older_than(self, inserter: int, deleter: int) -> bool:
        """Of a committed row that it does not show. Else the transaction itself has deleted it."""
        if self.own is None or not deleter:
            return True
        if deleter == self.own or _precedes(inserter, self.xmin):
            return False
        if inserter in self.running or not _precedes(inserter, self.xmax):
            return True
        raise concurrent_update()  # a snapshot does not list subtransactions


def concurrent_update() -> SerializationFailure:
    return SerializationFailure(
        "could not serialize access due to concurrent update", sqlstate="40001"
    )


def _precedes(xid: int, other: int) -> bool:
    return (xid - other) % (1 << 32) >= 1 << 31
