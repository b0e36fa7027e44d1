"""One query's hold on one connection."""

from __future__ import annotations

import asyncio
from time import perf_counter
from typing import Protocol

from asyncexec.postgres.connection import Connection
from asyncexec.postgres.flight import Flight
from asyncexec.postgres.pool import Pool
from asyncexec.postgres.transaction import Transaction
from asyncexec.runtime.tasks import Signal, Tasks

# How long a statement that nobody wants may take to stop before its connection is dropped.
_STOP_SECONDS = 1.0
_STOP_ROUND_TRIPS = 8


class Owner(Protocol):
    writable: bool
    aided: bool

    def on_contention(self) -> None: ...


class Lease:
    """Takes a place in the pool when first needed, and returns it when the last claim is dropped.

    Returning it runs on callbacks and on the executor's tasks, so it finishes even if the query's
    caller is cancelled again while waiting for `returned`.
    """

    def __init__(self, pool: Pool, owner: Owner, tasks: Tasks, *, shared: bool) -> None:
        self.pool = pool
        self.owner = owner
        self.shared = shared
        self.requested = self.granted = False
        self.claims = 0
        self.quiet_since = perf_counter()
        self.contention = Signal()
        self.returned: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._tasks = tasks
        self._transaction: Transaction | None = None
        self._opening: asyncio.Task[Connection] | None = None
        self._open_error: BaseException | None = None
        self._deadline: asyncio.TimerHandle | None = None
        self._changed = Signal()

    @property
    def idle_seconds(self) -> float:
        """For how long it has been held with nothing running."""
        busy = self._opening or (self._transaction and not self._transaction.quiet)
        return 0.0 if busy else perf_counter() - self.quiet_since

    def claim(self) -> None:
        assert not self.returned.done()
        self.claims += 1

    def drop(self) -> None:
        self.claims -= 1
        if not self.claims:
            self._try_to_return()

    def request(self) -> None:
        if not self.requested:
            self.requested = True
            self.pool.request(self)

    async def take_place(self) -> None:
        self.request()
        while not self.granted:
            await self._changed.wait()

    async def transaction(self) -> Transaction:
        """Raises whatever connecting raised."""
        await self.take_place()
        if not (self._transaction or self._opening or self._open_error):
            if idle := self.pool.take_idle():
                self._begin(idle)
            else:
                self._opening = self._tasks.spawn(self.pool.open(), "connect")
                self._opening.add_done_callback(self._opened)
        while self._transaction is None:
            if self._open_error is not None:
                raise self._open_error
            await self._changed.wait()
        return self._transaction

    async def commit(self) -> Flight | None:
        """Once no scan is left. If this is cancelled, so is the COMMIT."""
        transaction = self._transaction
        if transaction is None:
            return None
        while not transaction.quiet:
            await self._changed.wait()
        flight = transaction.commit()
        if flight is not None:
            try:
                await flight.done
            finally:
                transaction.abandon(flight)
        return flight

    def on_granted(self) -> None:
        self.granted = True
        self.quiet_since = perf_counter()
        self._changed.notify()

    def on_contention(self) -> None:
        if self._transaction is not None:
            self._transaction.connection.wire.throttle()
        self.contention.notify()
        self.owner.on_contention()

    def _begin(self, connection: Connection) -> None:
        self._transaction = Transaction(
            connection,
            shared=self.shared,
            writable=self.owner.writable,
            tasks=self._tasks,
            on_quiet=self._try_to_return,
        )

    def _opened(self, opening: asyncio.Task[Connection]) -> None:
        self._opening = None
        self._open_error = ConnectionAbortedError() if opening.cancelled() else opening.exception()
        if self._open_error is None:
            self._begin(opening.result())
        self._changed.notify()
        self._try_to_return()

    def _try_to_return(self) -> None:
        self._changed.notify()
        self.quiet_since = perf_counter()
        if self.claims or self.returned.done():
            return
        transaction = self._transaction
        if transaction is None:
            if self._opening is not None:
                self._opening.cancel()
                return
            self.pool.release(self)
        elif transaction.quiet:
            # Nobody waits for the end of a read: the next lease's flight queues behind it.
            transaction.roll_back()
            self.pool.release(self, transaction.connection)
        else:
            if self._deadline is None:
                round_trip = transaction.connection.wire.round_trip_seconds
                self._deadline = asyncio.get_running_loop().call_later(
                    _STOP_SECONDS + _STOP_ROUND_TRIPS * round_trip, transaction.give_up
                )
            return
        if self._deadline is not None:
            self._deadline.cancel()
        self.granted = self.requested = False
        self.returned.set_result(None)
