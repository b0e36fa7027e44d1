"""Repeats a short read with no task, no transaction object and no decoding.

It only borrows what scans have left ready: an idle connection, with the statement prepared and its
guard primed. It gives the rows as the server sent them, or else nothing. Whatever is unusual, such
as an error, a notice, a wait or a large result, is left for a scan to meet again.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakKeyDictionary

from asyncexec.postgres.codec.decoder import skip_rows
from asyncexec.postgres.commands import BEGIN_A_READ, ROLLBACK
from asyncexec.postgres.connect.connection import Connection
from asyncexec.postgres.lookup_traffic import Traffic
from asyncexec.postgres.pool.host_limiter import Account
from asyncexec.postgres.pool.pool import Pool
from asyncexec.postgres.protocol import messages
from asyncexec.postgres.protocol.pipeline import PipelinedRequest, Step
from asyncexec.postgres.protocol.settings import Settings, setting_call
from asyncexec.postgres.protocol.statement import name_for
from asyncexec.postgres.scan_spec import ScanSpec
from asyncexec.runtime.tasks import Tasks

MAX_REPLY_BYTES = 64 << 10

# A Bind's values, the formats that end it, and the Execute that follows.
Call = tuple[Sequence[bytes | None], bytes, bytes]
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
        self.pool, self.tasks = pool, tasks
        self.traffic = _TRAFFIC.get(tasks) or _TRAFFIC.setdefault(tasks, Traffic())
        self._spec, self._key = spec, spec.statement_key
        self._frame = _Frame.under(spec.settings)
        self._before_rows = _BEFORE_ROWS[spec.guard is not None]

    def start(self, call: Call, on_reply: OnReply) -> Borrower | None:
        """None if nothing is ready for it."""
        borrower = Borrower(self, call, on_reply)
        if not borrower.begin():
            if not borrower.may_wait:
                return None
            self.traffic.queue(borrower)
        return borrower

    def request(self, connection: Connection, call: Call) -> bytes | None:
        """None unless a scan has left all that it needs there."""
        spec, statement = self._spec, connection.statements.recall(self._key)
        if statement is None or statement.prepared_at < spec.not_before or not connection.is_direct:
            return None
        guard = spec.guard.ready_on(connection.guards, alone=True) if spec.guard else b""
        if guard is None:
            return None
        (values, formats, execute), (prepare, begin, end) = call, self._frame
        parse = b"" if statement.name else messages.parse(b"", spec.sql)
        bind = messages.open_portal(b"", statement.name, values, formats)
        if len(spec.settings) not in connection.frames:
            begin = prepare + begin
        return b"".join((begin, parse, bind, guard, execute, end))

    def note_sent(self, connection: Connection) -> None:
        connection.frames.add(len(self._spec.settings))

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

    __slots__ = ("_call", "_connection", "_lookup", "_on_reply", "_reply", "has_ended", "slot")

    owner = None
    idle_seconds = 0.0
    runs_user_code = False

    def __init__(self, lookup: Lookup, call: Call, on_reply: OnReply) -> None:
        self.slot: Account | None = None
        self.has_ended = False
        self._lookup = lookup
        self._call = call
        self._on_reply = on_reply
        self._connection: Connection | None = None
        self._reply = b""

    @property
    def may_wait(self) -> bool:
        """Whether it lacks only a connection, which another lookup is about to give back."""
        pool = self._lookup.pool
        return not (pool.primary.idle or pool.waiters) and Borrower in map(type, pool.holders)

    def on_granted(self) -> None:
        pass

    def on_contention(self) -> None:
        """It ends soon by itself."""

    def begin(self) -> bool:
        lookup = self._lookup
        pool, endpoint = lookup.pool, lookup.pool.primary
        if not endpoint.idle or pool.is_full or pool.discards_plans:
            return False
        connection = next(reversed(endpoint.idle))
        request = lookup.request(connection, self._call)
        if request is None or not endpoint.account.server.try_take(self, endpoint.account):
            return False
        pool.request(self)
        if (taken := endpoint.take_idle()) is not connection or connection.wire.lock:
            self._give_back(taken)
            return False
        self._connection, connection.wire.tap = connection, self._receive
        lookup.note_sent(connection)
        lookup.traffic.watch(self)
        lookup.traffic.defer(self._send, request)
        return True

    def give_up(self) -> None:
        """If it is running, its statement is cancelled and its connection is dropped."""
        self.has_ended = True
        self._lookup.traffic.forget(self)
        if (connection := self._connection) is not None:
            self._connection, connection.wire.tap = None, lambda _: None
            self._lookup.tasks.spawn(
                _cancel(connection), "cancel", lambda _: self._drop(connection)
            )
        self._on_reply(None)

    def _send(self, request: bytes) -> None:
        if self._connection is not None and self._connection.wire.is_open:
            self._connection.wire.outbox.write(request)

    def _receive(self, data: bytes) -> None:
        lookup, connection = self._lookup, self._connection
        assert connection is not None
        self._reply = reply = self._reply + data
        if (rows := lookup.rows_in(reply)) is None:
            if not _is_whole(reply):
                if len(reply) > MAX_REPLY_BYTES:
                    self.give_up()
                return
            connection.frames.clear()  # somebody's DEALLOCATE may be the cause
            if not reply.endswith(b"I"):
                connection.send(PipelinedRequest([Step(ROLLBACK)], lambda _: None))
        self.has_ended, connection.wire.tap = True, None
        lookup.traffic.forget(self)
        lookup.traffic.defer(self._on_reply, rows)
        self._give_back(connection)

    def _drop(self, connection: Connection) -> None:
        connection.backend.close("a lookup was given up")
        self._give_back(None)

    def _give_back(self, connection: Connection | None) -> None:
        pool = self._lookup.pool
        if connection is not None:
            pool.primary.keep(connection)
        assert self.slot is not None
        self.slot.server.release(self)
        pool.release(self)


_TRAFFIC: WeakKeyDictionary[Tasks, Traffic] = WeakKeyDictionary()


async def _cancel(connection: Connection) -> None:
    with suppress(OSError):
        await connection.backend.cancel()


def _is_whole(reply: bytes) -> bool:
    at = 0
    while at + 5 < len(reply) and reply[at] != messages.READY:
        at += 1 + int.from_bytes(reply[at + 1 : at + 5])
    return reply[at:-1] == _READY
