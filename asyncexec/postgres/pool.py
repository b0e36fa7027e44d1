"""The connections to one database."""

import asyncio
from collections import OrderedDict
from contextlib import suppress
from itertools import count
from typing import Protocol

from asyncexec.errors import ClosedError
from asyncexec.postgres.connection import Connection
from asyncexec.postgres.driver import Backend
from asyncexec.postgres.dsn import Dsn
from asyncexec.postgres.oids import TypeNames
from asyncexec.runtime.tasks import Signal

_CLOSE_SECONDS = 2.0
_ranks = count()


class Holder(Protocol):
    def on_granted(self) -> None: ...

    def on_contention(self) -> None:
        """Someone has begun to wait for a place in the pool."""


class Pool:
    """Grants `size` places, first come. A place is the right to one connection, opened lazily."""

    def __init__(self, dsn: Dsn, *, size: int, connect_timeout: float) -> None:
        self.dsn = dsn
        self.size = size
        self.connect_timeout = connect_timeout
        self.rank = next(_ranks)  # the order in which a query takes several places
        self.types = TypeNames()
        self.has_schema_shards = self.closed = False
        self.holders: set[Holder] = set()
        self.waiters: OrderedDict[Holder, None] = OrderedDict()
        self._released = Signal()
        self._idle: list[Connection] = []
        self._open: set[Connection] = set()

    def request(self, holder: Holder) -> None:
        if len(self.holders) < self.size:
            self._grant(holder)
            return
        self.waiters[holder] = None
        if len(self.waiters) == 1:
            for other in list(self.holders):
                other.on_contention()

    def overdraw(self, holder: Holder) -> bool:
        """Grant a waiter the one spare place, which exists only to break a deadlock."""
        if len(self.holders) > self.size:
            return False
        del self.waiters[holder]
        self._grant(holder)
        return True

    def release(self, holder: Holder, connection: Connection | None = None) -> None:
        """Give up a place or the wait for one. `connection` is fit for the next holder."""
        self.waiters.pop(holder, None)
        self.holders.discard(holder)
        self._released.notify()
        if connection is not None and len(self._open) > self.size:
            connection.backend.close()
            self._open.discard(connection)
        if connection is not None and connection.wire.lost is None:
            connection.trim()
            self._idle.append(connection)
        while self.waiters and len(self.holders) < self.size:
            self._grant(self.waiters.popitem(last=False)[0])

    def take_idle(self) -> Connection | None:
        # The most recently used has the most statements prepared.
        while self._idle:
            connection = self._idle.pop()
            if connection.wire.lost is None:
                return connection
        return None

    async def open(self) -> Connection:
        if self.closed:  # under a statement that was still being planned
            raise ClosedError("the executor was closed")
        connection = Connection(await Backend.open(self.dsn, self.connect_timeout))
        self._open.add(connection)
        connection.wire.closed.add_done_callback(lambda _: self._open.discard(connection))
        return connection

    async def close(self) -> None:
        with suppress(TimeoutError):  # a statement that is being planned has no query to stop
            async with asyncio.timeout(_CLOSE_SECONDS):
                while self.holders:
                    await self._released.wait()
        self._idle.clear()
        closing = [connection.wire.closed for connection in self._open]
        for connection in list(self._open):
            connection.backend.close()
        if closing:
            await asyncio.wait(closing)

    def _grant(self, holder: Holder) -> None:
        self.holders.add(holder)
        holder.on_granted()
