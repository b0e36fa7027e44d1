"""Repeats a short read with no task, no transaction object and no decoding.

It only borrows what scans have left ready: an idle connection, with the statement prepared and its
guard primed. It gives the rows as the server sent them, or else nothing. Whatever is unusual, such
as an error, a notice, a wait or a large result, is left for a scan to meet again.
"""

from __future__ import annotations

import asyncio
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakKeyDictionary

from asyncexec.postgres.codec.decoder import skip_rows
from asyncexec.postgres.commands import BEGIN_A_READ, ROLLBACK
from asyncexec.postgres.connect.connection import Connection
from asyncexec.postgres.pool.host_limiter import Account
from asyncexec.postgres.pool.pool import Pool
from asyncexec.postgres.protocol import messages
from asyncexec.postgres.protocol.pipeline import PipelinedRequest, Step
from asyncexec.postgres.protocol.settings import Settings, setting_call
from asyncexec.postgres.protocol.statement import name_for
from asyncexec.postgres.scan_spec import ScanSpec
from asyncexec.runtime.tasks import Tasks

MAX_REPLY_BYTES = 64 << 10
# One that is still running at two sweeps in a row is given up.
SWEEP_SECONDS = 0.25

# Takes the DataRows with their CommandComplete or PortalSuspended, or None if there are none.
OnReply = Callable[[bytes | None], None]

_READY = b"Z\0\0\0\5"
_COMPLETED = rb"(?:[123]\0\0\0\x04)*+C\0\0\0.[^\0]*+\0"
_END = re.compile(rb"(C\0\0\0.[^\0]*+\0|s\0\0\0\x04)" + _COMPLETED + _READY + b"I", re.DOTALL)
_BOUND = rb"(?:[123]\0\0\0\x04)++"
_BEFORE_SETTINGS = re.compile(_COMPLETED + _BOUND, re.DOTALL)
# From the end of BEGIN or the settings to the rows, without a guard and with one.
_BEFORE_ROWS = [re.compile(_COMPLETED + more, re.DOTALL) for more in (_BOUND, _COMPLETED)]


class _Frame(NamedTuple):
    """The commands around a lookup, which would cost a server much to parse each time."""

    prepare: bytes
    begin: bytes
    end: bytes

    @classmethod
    def under(cls, settings: Settings) -> _Frame:
        calls = [(BEGIN_A_READ, []), *[setting_call(settings, "true")] * bool(settings)]
        prepare, runs = b"", []
        for sql, values in [*calls, ("ROLLBACK", [])]:
            name = name_for(sql)
            prepare += messages.close_statement(name) + messages.parse(name, sql)
            runs.append(messages.open_portal(b"", name, values) + messages.execute(b""))
        return cls(prepare, b"".join(runs[:-1]), runs[-1] + messages.SYNC)


class Lookup:
    """A statement that reads from one shard, and calls nothing volatile."""

    def __init__(self, spec: ScanSpec, pool: Pool, tasks: Tasks) -> None:
        self._spec, self._key = spec, spec.statement_key
        self._pool = pool
        self._sweeper = _SWEEPERS.get(tasks) or _SWEEPERS.setdefault(tasks, _Sweeper())
        self._tasks = tasks
        self._frame = _Frame.under(spec.settings)
        self._before_rows = _BEFORE_ROWS[spec.guard is not None]

    def start(
        self, values: Sequence[bytes | None], formats: bytes, execute: bytes, on_reply: OnReply
    ) -> Borrower | None:
        """None if nothing is ready for it. `formats` end its Bind, and `execute` is a message."""
        pool, spec, endpoint = self._pool, self._spec, self._pool.primary
        if not endpoint.idle or pool.is_full or pool.discards_plans:
            return None
        connection = next(reversed(endpoint.idle))
        statement = connection.statements.recall(self._key)
        if statement is None or statement.prepared_at < spec.not_before or not connection.is_direct:
            return None
        guard = spec.guard.ready_on(connection.guards, alone=True) if spec.guard else b""
        borrower = Borrower(self, connection, on_reply)
        if guard is None or not borrower.take(pool):
            return None
        parse = b"" if statement.name else messages.parse(b"", spec.sql)
        bind = messages.open_portal(b"", statement.name, values, formats)
        prepare, begin, end = self._frame
        if len(spec.settings) not in connection.frames:
            connection.frames.add(len(spec.settings))
            begin = prepare + begin
        connection.wire.tap = borrower.receive
        connection.wire.outbox.write(b"".join((begin, parse, bind, guard, execute, end)))
        self._sweeper.watch(borrower)
        return borrower

    def rows_in(self, reply: bytes) -> bytes | None:
        """None unless it is the whole reply of a lookup that has gone as expected."""
        at = 0
        if self._spec.settings:
            if (begun := _BEFORE_SETTINGS.match(reply)) is None:
                return None
            at = skip_rows(reply, begun.end())
        if (opened := self._before_rows.match(reply, at)) is None:
            return None
        end = _END.fullmatch(reply, skip_rows(reply, start := opened.end()))
        return None if end is None else reply[start : end.end(1)]


class Borrower:
    """One run of a lookup, which holds a connection as a lease would."""

    __slots__ = ("_connection", "_lookup", "_on_reply", "_reply", "slot")

    owner = None
    idle_seconds = 0.0
    runs_user_code = False

    def __init__(self, lookup: Lookup, connection: Connection, on_reply: OnReply) -> None:
        self.slot: Account | None = None
        self._lookup = lookup
        self._connection = connection
        self._on_reply = on_reply
        self._reply = b""

    def on_granted(self) -> None:
        pass

    def on_contention(self) -> None:
        """It ends soon by itself."""

    def take(self, pool: Pool) -> bool:
        endpoint = pool.primary
        if not endpoint.account.server.try_take(self, endpoint.account):
            return False
        pool.request(self)
        taken = endpoint.take_idle()
        if taken is self._connection and not taken.wire.lock:
            return True
        self._give_back(taken)
        return False

    def receive(self, data: bytes) -> None:
        self._reply = reply = self._reply + data
        if (rows := self._lookup.rows_in(reply)) is None:
            if not _is_whole(reply):
                if len(reply) > MAX_REPLY_BYTES:
                    self.give_up()
                return
            self._connection.frames.clear()  # somebody's DEALLOCATE may be the cause
            if not reply.endswith(b"I"):
                self._connection.send(PipelinedRequest([Step(ROLLBACK)], lambda _: None))
        self._connection.wire.tap = None
        self._on_reply(rows)  # first, since the client is waiting
        self._lookup._sweeper.forget(self)
        self._give_back(self._connection)

    def give_up(self) -> None:
        """Its statement is cancelled, and its connection is dropped."""
        self._lookup._sweeper.forget(self)
        self._connection.wire.tap = lambda _: None
        self._lookup._tasks.spawn(self._cancel(), "cancel", lambda _: self._drop())
        self._on_reply(None)

    async def _cancel(self) -> None:
        with suppress(OSError):
            await self._connection.backend.cancel()

    def _drop(self) -> None:
        self._connection.backend.close("a lookup was given up")
        self._give_back(None)

    def _give_back(self, connection: Connection | None) -> None:
        pool = self._lookup._pool
        if connection is not None:
            pool.primary.keep(connection)
        assert self.slot is not None
        self.slot.server.release(self)
        pool.release(self)


class _Sweeper:
    """One timer for all of an executor's lookups, since each would cost more than its work."""

    def __init__(self) -> None:
        self._running: dict[Borrower, bool] = {}  # whether the last sweep saw it
        self._timer: asyncio.TimerHandle | None = None
        self.forget = self._running.__delitem__

    def watch(self, borrower: Borrower) -> None:
        self._running[borrower] = False
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(SWEEP_SECONDS, self._sweep)

    def _sweep(self) -> None:
        for borrower, was_seen in [*self._running.items()]:
            self._running[borrower] = True
            if was_seen:
                borrower.give_up()
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(SWEEP_SECONDS, self._sweep) if self._running else None


_SWEEPERS: WeakKeyDictionary[Tasks, _Sweeper] = WeakKeyDictionary()


def _is_whole(reply: bytes) -> bool:
    at = 0
    while at + 5 < len(reply) and reply[at] != messages.READY:
        at += 1 + int.from_bytes(reply[at + 1 : at + 5])
    return reply[at:-1] == _READY
