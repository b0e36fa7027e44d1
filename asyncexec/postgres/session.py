"""The leases of a user's transaction, which its statements borrow.

It takes a database's place only when a statement needs it, and so in no fixed order. To keep that
from deadlocking, no more transactions that may use several databases run at once than a pool has
places.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from asyncexec.errors import ClosedError, Error, PlanError
from asyncexec.postgres import messages
from asyncexec.postgres.commit import Commit
from asyncexec.postgres.lease import Lease
from asyncexec.postgres.leases import LENDER, Leases, Need, crowded_server, too_crowded
from asyncexec.postgres.pool import Pool
from asyncexec.runtime.tasks import Tasks

ISOLATION_LEVELS = ("read_committed", "repeatable_read", "serializable")


class Session(Leases):
    def __init__(self, isolation: str | None, gate: asyncio.Semaphore | None, tasks: Tasks) -> None:
        super().__init__(
            {},
            open_ended=False,
            aided=True,
            writable=True,
            all_pools=tuple,
            query_tasks=tasks,
            executor_tasks=tasks,
            on_contention=lambda: None,
        )
        self.holds = self.writes = True
        level = f" ISOLATION LEVEL {isolation.replace('_', ' ')}" if isolation else ""
        self.begin = messages.command(f"BEGIN{level}")
        self.keeps_snapshots = isolation in ISOLATION_LEVELS[1:]
        self.moment = datetime.now(UTC)
        self.failure: BaseException | None = None
        self.ended = False
        self._gate = gate
        self._entering = asyncio.Lock()
        self._admitted = False

    @contextmanager
    def lending(self) -> Iterator[None]:
        """The catalog is then asked on this transaction's connections, which see its changes."""
        token = LENDER.set(self)
        try:
            yield
        finally:
            LENDER.reset(token)

    def check_open(self) -> None:
        if self.failure is not None:
            raise PlanError(
                "the transaction was rolled back, because one of its statements failed",
                sqlstate="25P02",
                detail=self.failure.message if isinstance(self.failure, Error) else None,
            ) from self.failure
        if self.ended:
            raise ClosedError("the transaction has ended")

    @property
    def spans_databases(self) -> bool:
        return len(self._leases) > 1

    def lend(self, pool: Pool, shard: str) -> Lease:
        self.check_open()
        if pool not in self._leases:
            if server := crowded_server([*self._leases, pool]):
                raise too_crowded(server)
            self._needs[pool] = Need(shard)
            self._add(pool, shared=True, claims=1)
        return self._leases[pool]

    def lend_if_held(self, pool: Pool) -> Lease | None:
        lease = None if self.ended else self._leases.get(pool)
        return lease if lease is not None and lease.granted else None

    async def wait_for_place(self, lease: Lease) -> None:
        if self._gate is not None and not self._admitted:
            async with self._entering:
                if not self._admitted:
                    await self._gate.acquire()
                    self._admitted = True
        await self._take_place(lease, in_order=not self.spans_databases)

    async def ready_to_commit(self, *, atomic: bool) -> Commit:
        """Call once it has `ended`, and its statements with it."""
        for lease in self._leases.values():
            while lease.claims > 1:  # a reading of the catalog outlives the statement that began it
                await lease.changed.wait()
        return Commit(self.participants, atomic=atomic)

    async def close(self) -> None:
        self.ended = True
        try:
            await super().close()
        finally:
            if self._gate is not None and self._admitted:
                self._admitted = False
                self._gate.release()

    def _borrow(self, pool: Pool) -> Lease | None:
        return None
