"""The cap on the connections to one host and port, over all its databases."""

from __future__ import annotations

import asyncio
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from asyncexec.postgres.connection import Connection
from asyncexec.runtime.tasks import Signal


class SlotHolder(Protocol):
    slot: Server | None

    def on_contention(self) -> None:
        """Someone has begun to wait for what it holds."""


@dataclass(eq=False)
class Ticket:
    owner: object
    holders: Sequence[SlotHolder]
    granted: asyncio.Future[None]


class Server:
    """Grants `limit` slots, each the right to use one connection. Idle connections need none.

    The queries that wait take turns, in the order that they came. So one that wants a slot for
    each of many databases delays a later one by a single slot.
    """

    def __init__(self, name: str, limit: int) -> None:
        self.name = name
        self.limit = limit
        self.holders: set[SlotHolder] = set()
        self.connections = 0  # with those that are opening or closing
        self.answered_at = self.silent_at = 0.0  # when a connect last succeeded, and timed out
        self.idle: OrderedDict[Connection, Callable[[Connection], None]] = OrderedDict()
        self._queues: OrderedDict[object, deque[Ticket]] = OrderedDict()
        self._closing = self._wanting_room = 0
        self._changed = Signal()

    @property
    def contended(self) -> bool:
        return bool(self._queues)

    @property
    def waiting(self) -> int:
        return sum(len(ticket.holders) for queue in self._queues.values() for ticket in queue)

    def try_take(self, holder: SlotHolder) -> bool:
        if holder.slot is None and not self._queues and len(self.holders) < self.limit:
            self.holders.add(holder)
            holder.slot = self
        return holder.slot is self

    def request(
        self, owner: object, holders: Sequence[SlotHolder], *, first: bool = False
    ) -> Ticket:
        """Slots for all of `holders` at once, so that two queries cannot each hold half.

        One that holds other slots already goes `first`, since those ahead may be waiting for them.
        """
        ticket = Ticket(owner, holders, asyncio.get_running_loop().create_future())
        was_contended = self.contended
        self._queues.setdefault(owner, deque()).append(ticket)
        if first:
            self._queues.move_to_end(owner, last=False)
        self._serve()
        if self.contended and not was_contended:
            for holder in list(self.holders):
                holder.on_contention()
        return ticket

    def withdraw(self, ticket: Ticket) -> None:
        if not ticket.granted.done():
            ticket.granted.cancel()
            queue = self._queues[ticket.owner]
            queue.remove(ticket)
            if not queue:
                del self._queues[ticket.owner]
            self._serve()

    def release(self, holder: SlotHolder) -> None:
        self.holders.discard(holder)
        holder.slot = None
        self._serve()

    def keep_idle(self, connection: Connection, evict: Callable[[Connection], None]) -> None:
        self.idle[connection] = evict
        self._changed.notify()

    async def make_room(self) -> None:
        """For a holder that is about to connect. Waits until the server has let an idle one go."""
        self._wanting_room += 1
        try:
            while self.connections >= self.limit:
                if self.idle and self._closing < self._wanting_room:
                    connection, evict = self.idle.popitem(last=False)
                    self._closing += 1
                    connection.wire.closed.add_done_callback(self._evicted)
                    evict(connection)
                await self._changed.wait()
        finally:
            self._wanting_room -= 1
        self.connections += 1

    def on_closed(self) -> None:
        self.connections -= 1
        self._changed.notify()

    def _evicted(self, _: object) -> None:
        self._closing -= 1
        self._changed.notify()

    def _serve(self) -> None:
        while self._queues:
            owner, queue = next(iter(self._queues.items()))
            if len(self.holders) + len(queue[0].holders) > self.limit:
                return
            ticket = queue.popleft()
            if queue:
                self._queues.move_to_end(owner)
            else:
                del self._queues[owner]
            for holder in ticket.holders:
                self.holders.add(holder)
                holder.slot = self
            ticket.granted.set_result(None)
