"""The transaction in which a global transaction's statements run on one connection."""

import asyncio
from collections.abc import Callable, Collection, Sequence
from operator import attrgetter
from typing import NamedTuple

from asyncexec.postgres import deferred
from asyncexec.postgres.canceller import Canceller
from asyncexec.postgres.commands import (
    ASK_PID,
    ASK_XID,
    BEGIN,
    BEGIN_AT,
    CHAIN,
    COMMIT,
    RELEASE,
    RELEASE_BESIDE,
    RESET,
    ROLLBACK,
    ROLLBACK_TO,
    SAVEPOINT,
    SHOW_WARNINGS,
    SWEEP,
    UNLOCK,
)
from asyncexec.postgres.connect import refusals
from asyncexec.postgres.connect.connection import Connection
from asyncexec.postgres.mode import Mode
from asyncexec.postgres.pgbouncer.saturation import saturation
from asyncexec.postgres.pgbouncer.session import NOTE_SETTINGS, RESTORE_SETTINGS
from asyncexec.postgres.protocol.pipeline import OnNotice, PipelinedRequest, Step
from asyncexec.postgres.protocol.settings import Settings, set_locally
from asyncexec.postgres.protocol.table_locks import TableLocks
from asyncexec.postgres.replay import Replay, Replayer, Savepoint
from asyncexec.runtime.tasks import Signal, Tasks

_SINK = attrgetter("sink")


class Ending(NamedTuple):
    """A request that ends a transaction, and its COMMIT or PREPARE TRANSACTION."""

    request: PipelinedRequest
    step: Step


class _Written(NamedTuple):
    """What a transaction had written when it came to a savepoint."""

    wrote: bool
    xid: str | None
    paths: tuple[str | None, ...]


class LocalTransaction:
    """One database's part of a transaction. It outlives a request that fails or is abandoned.

    A `shared` one has several statements. It keeps a savepoint, so that a failure or a cancel
    costs neither the snapshot nor the other scans: their requests are marked `ignored`, to be sent
    again. A write runs outside the savepoint, since its failure ends the transaction anyway. Each
    would else be a subtransaction, and more than 64 of those slow every session of the server.

    That of a user's transaction has a `replay`. The user's savepoints all lie below its own.
    """

    def __init__(
        self,
        connection: Connection,
        mode: Mode,
        *,
        shared: bool,
        tasks: Tasks,
        on_quiet: Callable[[], None],
        locks: TableLocks | None = None,
        replay: Replay | None = None,
    ) -> None:
        at_its_level = mode.writes or replay is not None
        self._begin = (
            BEGIN_AT[mode.isolation, mode.writable]
            if at_its_level
            else BEGIN[shared, mode.writable]
        )
        self._replayer = None if replay is None else Replayer[_Written](replay)
        self.keeps_effects = mode.writable or replay is not None  # such as locks and settings
        self.may_hold_session_locks = False
        self.may_leave_objects = False  # such as prepared statements
        self.rollback: PipelinedRequest | None = None  # which nobody need wait for
        self.connection = connection
        self.shared = shared
        self._writable = mode.writable
        self._on_quiet = on_quiet
        self.held_back = self.failures = 0
        self.was_idle = False  # its connection had been used before
        self.answered = False  # some result depends on its snapshot, or it has written
        self.wrote = False
        self.xid: str | None = None
        self.began_at: str | None = None  # its now(), once it has tried to write
        self.ending: Ending | None = None
        self.reset_later = False  # settings were changed outside a transaction
        self._written_paths: dict[str | None, None] = {}
        self._locks = locks
        self.takes_one_snapshot = shared and not at_its_level  # for all its statements
        self._owes_note = False
        self._noting: Step | None = None
        # The step of each running request that leaves the savepoint.
        self._releases: dict[PipelinedRequest, Step] = {}
        self._writing: set[PipelinedRequest] = set()
        self.effects = 0  # statements that may have changed something, or have aborted it
        self._aborted = False
        self._last_error = ""
        self._on_notice: OnNotice | None = None  # that of its latest statement
        self.in_use = self._begun = False
        self._beginning: PipelinedRequest | None = None
        self._reset: Sequence[bytes] = RESET
        self._requests: list[PipelinedRequest] = []
        self._canceller = Canceller(connection, self._requests, tasks)
        self._failed_meanwhile = False
        self._resumed = Signal()
        self._queue: asyncio.Lock | None = None

    @property
    def quiet(self) -> bool:
        """No statement is running, and no cancel is on its way."""
        return not self._requests and self._canceller.task is None

    @property
    def is_writable(self) -> bool:
        return self._writable

    @property
    def backend_pid(self) -> str | None:
        """Behind a pooler, it is known once a server has been lent."""
        if self._beginning is None or not self._begun:
            return str(self.connection.backend.announced_pid) if self.connection.is_direct else None
        return next((row[0] for row in self._beginning.steps[1].rows), None)

    @property
    def pooler_refusal(self) -> Exception | None:
        """Why a pooler has lent it no server, if that is what went wrong."""
        backend = self.connection.backend
        reason = self._last_error or str(backend.wire.lost)
        return backend.refusal or refusals.at_first_use(reason)

    @property
    def is_open(self) -> bool:
        return self._begun and self.connection.wire.lost is None

    async def send(
        self,
        steps: Sequence[Step],
        *,
        last: bool = False,
        opens_portal: bool = False,
        repeatable: bool = True,
        may_write: bool = False,
        undone: bool = False,
        final: bool = False,
        then: Sequence[Step] = (),
    ) -> PipelinedRequest:
        """`last` says that the scan needs nothing more, so a lone one can end the transaction.

        A request that is not `repeatable` is never queued behind another, which may be cancelled.
        One that is `undone` leaves no lock and no setting to a shared transaction. The last step of
        a `final` one executes a portal, and cannot be undone by itself. `then` follow that step.
        """
        if self._must_wait(repeatable):
            # In a queue, or each of a thousand tenants' statements would wake all the others.
            self._queue = self._queue or asyncio.Lock()
            async with self._queue:
                while self._must_wait(repeatable):
                    await self._wait_behind_the_others()
        before: list[bytes] = []
        after: list[bytes] = []
        self.in_use = True
        if not self._begun and not self.connection.is_direct:
            self.begin_alone()
        if not self._begun:
            self._begun, self._reset = True, RESET
            before = [self._begin, *([SAVEPOINT] * self.shared)]
        if self._replayer is not None and self._is_behind:
            written = _Written(self.wrote, self.xid, (*self._written_paths,))
            self._send_control(*before, RELEASE, *self._replayer.catch_up(written), SAVEPOINT)
            before = []
        release = Step(RELEASE_BESIDE) if self.shared and final else None
        if release is not None:
            steps, after = [*steps[:-1], release, steps[-1]], [SAVEPOINT]
        elif self.shared and (undone or (last and not self.keeps_effects)):
            after = [ROLLBACK_TO]
        elif self.shared and (opens_portal or self.keeps_effects):
            after = [RELEASE, SAVEPOINT]  # so that a later rollback leaves this work alone
        elif last and not self.shared:
            unlock = [UNLOCK] * self.may_hold_session_locks
            after = [COMMIT, *self._reset] if self._writable else [*unlock, ROLLBACK]
            after += self._sweep_for_a_pooler
        first = list(map(Step, before))
        if self._locks is not None:
            first += self._set_up(self._locks)
        closing, commits = list(map(Step, after)), after[:1] == [COMMIT]
        if may_write and not commits and self.xid is None:
            closing.insert(0, Step(ASK_XID))
        warnings = [Step(SHOW_WARNINGS)] if commits else ()
        request = self._send([*first, *steps, *then, *warnings, *closing])
        if commits:
            self.ending = Ending(request, closing[0])
        if release is not None:
            self._releases[request] = release
        if may_write:
            self._writing.add(request)
        return request

    async def roll_back_to(self, savepoint: Savepoint) -> PipelinedRequest | None:
        """Gives the request, once it has ended. There is none if nothing has run here since."""
        while self._replayer and self._replayer.has(savepoint):
            if not self.quiet:
                await self._wait_behind_the_others()
                continue
            command, (self.wrote, self.xid, paths) = self._replayer.roll_back_to(savepoint)
            self._written_paths, self._aborted = dict.fromkeys(paths), False
            request = self._send_control(command, SAVEPOINT)
            await asyncio.shield(request.done)
            return request
        return None

    def unlocked(self, tables: Collection[str]) -> Collection[str]:
        """Those that are not locked before its snapshot is taken."""
        return () if self._locks and self._locks.tables.issuperset(tables) else tables

    async def settle(self) -> None:
        """Return once the abandoned requests have ended, so that `effects` counts them."""
        while self._canceller.abandoned:
            await self.connection.wire.progressed.wait()

    @property
    def _is_behind(self) -> bool:
        return self._replayer is not None and self._replayer.is_behind and not self._aborted

    def _must_wait(self, repeatable: bool) -> bool:
        return bool(
            self._canceller.task or (self._requests and (self._is_behind or not repeatable))
        )

    async def _wait_behind_the_others(self) -> None:
        self.held_back += 1
        try:
            self.connection.wire.throttle()
            await self._resumed.wait()
        finally:
            self.held_back -= 1

    def _allow_writes(self) -> None:
        """For the executor's own, at the commit."""
        if self._replayer is not None and self._replayer.forbids_writes and not self._aborted:
            self._send_control(*self._replayer.release_from(0), SAVEPOINT)

    def _set_up(self, locks: TableLocks) -> list[Step]:
        """The locks come first, since any SELECT takes the snapshot."""
        locking = locks.next_step()
        steps = [] if locking is None else [locking]
        if self._owes_note:
            steps.append(Step(NOTE_SETTINGS))
        if steps:
            steps += (Step(RELEASE), Step(SAVEPOINT))
        if self._owes_note:
            self._owes_note, self._noting = False, steps[-1]
        return steps

    def note_path_of_write(self, settings: Settings) -> None:
        paths = [value for name, value in settings if name == "search_path"]
        self._written_paths |= dict.fromkeys(paths[-1:])

    def send_as_it_is(self, steps: Sequence[Step]) -> PipelinedRequest:
        """With no BEGIN and no savepoint."""
        self.in_use = True
        self._allow_writes()
        return self._send(steps)

    def begin_with(self, steps: Sequence[Step]) -> PipelinedRequest:
        """They have a BEGIN of their own. It is rolled back unless later steps commit it."""
        self._begun = True
        return self.send_as_it_is(steps)

    def send_aside(self, steps: Sequence[Step]) -> PipelinedRequest:
        """At once, on a shared one, for what no statement's failure is to skip or undo.

        Those ahead of it have saved their effects, unless they have failed.
        """
        return self._send([Step(ROLLBACK_TO), *steps, Step(RELEASE), Step(SAVEPOINT)])

    def begin_alone(self) -> PipelinedRequest:
        """Ask a pooler for a server, in a short request that the next need not wait for.

        PgBouncer takes a server back at the end of a transaction even if it has passed on half
        of the next request, so a long one must never be the first.
        """
        if not self._begun:
            self._begun, self._reset = True, RESTORE_SETTINGS
            self._owes_note = self._writable and self._locks is not None
            begin = [self._begin, *[NOTE_SETTINGS] * (self._writable and not self._owes_note)]
            # The question takes a snapshot, which a shared one must not have yet.
            begin[1:1] = [ASK_PID, *[CHAIN] * self.shared]
            self._beginning = self._send([*map(Step, begin + [SAVEPOINT] * self.shared)])
            saturation().watch(self.connection, self._beginning)
        assert self._beginning is not None
        return self._beginning

    def renew(self, steps: Sequence[Step]) -> PipelinedRequest:
        """Runs `steps`, and then starts afresh, so that the next request takes a later snapshot.

        It is for a shared transaction in which no statement of the user's has run.
        """
        if not self.connection.is_direct:
            self.begin_alone()
        before = [] if self._begun else [self._begin]
        noted = [NOTE_SETTINGS] * (self._writable and self._reset is RESTORE_SETTINGS)
        self._begun = self.in_use = True
        if self._replayer is not None:
            self._replayer.forget()
        return self._send([*map(Step, before), *steps, *map(Step, [CHAIN, *noted, SAVEPOINT])])

    def step_back(self) -> None:
        """Give back the server that `begin_alone` asked for, as soon as it comes."""
        if self._begun and not self.in_use:
            self._begun = False
            self._send_control(ROLLBACK)

    def abandon(self, request: PipelinedRequest) -> None:
        if not request.finished:
            request.ignored = True
            self._canceller.abandoned.add(request)
            self.connection.wire.throttle()
            self._watch()

    def end(self, steps: Sequence[Step]) -> PipelinedRequest:
        """The last of `steps` is a COMMIT or a PREPARE TRANSACTION."""
        assert self.quiet
        self._allow_writes()
        changed = self._replayer.replay.settings if self._replayer and self.wrote else ()
        settings = [set_locally(changed)] if changed else []
        triggers = map(Step, [*settings, *deferred.before_commit(self._written_paths)])
        reset = map(Step, [*self._reset, *self._sweep_for_a_pooler])
        request = self._send([*triggers, Step(SHOW_WARNINGS), *steps, *reset])
        request.on_notice, self.ending = self._on_notice, Ending(request, steps[-1])
        return request

    def roll_back(self) -> None:
        assert self.quiet
        if self._begun:
            self._end_by_rollback()
        if self.reset_later:
            for command in RESET:
                self._send_control(command)
        if (self.may_leave_objects or self.reset_later) and self.connection.is_direct:
            self._send_control(SWEEP)

    @property
    def _sweep_for_a_pooler(self) -> Sequence[bytes]:
        """It takes its server back with the request that ends a transaction. Else it can wait."""
        return [SWEEP] if self.may_leave_objects and not self.connection.is_direct else ()

    def _end_by_rollback(self) -> None:
        """In one request, since a pooler takes its server back after the first."""
        self._begun = False
        unlock = [UNLOCK] * (self.may_hold_session_locks or self._writable)  # as a trigger may
        self.rollback = self._send_control(ROLLBACK, *unlock, *self._sweep_for_a_pooler)

    def give_up(self) -> None:
        """Drop the connection, whose state is unknown."""
        if self._canceller.task is not None:
            self._canceller.task.cancel()
        self.connection.backend.close("the server did not stop a statement in time")

    def _send(self, steps: Sequence[Step]) -> PipelinedRequest:
        request = PipelinedRequest(steps, self._request_done)
        self._requests.append(request)
        self.connection.send(request)
        return request

    def _request_done(self, request: PipelinedRequest) -> None:
        self._requests.remove(request)
        self._canceller.abandoned.discard(request)
        if request.error is not None or request.lost is not None:
            self._last_error = request.error.fields.get("M", "") if request.error else ""
        if self._locks is not None:
            self._locks.note(request)
        if self._noting is not None and self._noting in request.steps:
            self._owes_note = self._noting.tag is None
        if not self.answered and request.error is None and request.lost is None:
            self.answered = any(map(_SINK, request.steps))
        if self._writable:
            self._note_writes(request)
        if request is self._beginning and request.error is not None:
            self.connection.fail_like(request)
            request.lost = self.connection.wire.lost
        if request.transaction_status == b"I":
            self._begun = False
            if self._replayer is not None:
                self._replayer.forget()
        elif request.error is not None and not request.doomed and request.lost is None:
            if self._canceller.task is None:
                self._recover()
            else:
                self._failed_meanwhile = True
        if not self._requests:
            self._resumed.notify()
        self._watch()

    def _note_writes(self, request: PipelinedRequest) -> None:
        release, failed = self._releases.pop(request, None), request.error is not None
        self._aborted |= failed and release is not None and release.tag is not None
        self.effects += self._aborted or (request in self._writing and not failed)
        self._writing.discard(request)
        self._on_notice = request.on_notice or self._on_notice
        for step in request.steps:
            if step.payload is ASK_XID and step.tag is not None:
                self.xid = step.rows[0][0] if step.rows else None  # an ignored request has no rows
                self.began_at = step.rows[0][1] if step.rows else self.began_at
                self.wrote |= self.xid is not None or not step.rows
                self.answered |= self.wrote
        if self.ending is not None and request is self.ending.request:
            if request.error is not None and self.ending.step.tag is not None:
                self.connection.backend.close("its settings could not be reset")

    def _recover(self) -> None:
        if self._aborted:  # it has no savepoint, so whatever follows fails, and so would a COMMIT
            return
        self.failures += 1
        for request in self._requests:
            request.doomed = request.ignored = True
        if self.shared:
            self._begun = True
            self._send_control(ROLLBACK_TO)
        else:
            self._end_by_rollback()

    def _send_control(self, *payloads: bytes) -> PipelinedRequest:
        def check(request: PipelinedRequest) -> None:
            if request.error is not None and request.lost is not None:
                self.connection.fail_like(request)  # so the next lease knows that nothing ran
            elif request.error is not None:
                self.connection.backend.close("the query's transaction could not be recovered")

        self.connection.send(request := PipelinedRequest([*map(Step, payloads)], check))
        return request

    def _watch(self) -> None:
        self._canceller.watch(self._cancelled)
        if self.quiet:
            self._on_quiet()

    def _cancelled(self, may_still_strike: bool) -> None:
        if may_still_strike:
            self.connection.backend.close("a statement could not be cancelled")
        elif self._failed_meanwhile:
            self._recover()
        self._canceller.task = None
        self._failed_meanwhile = False
        self._resumed.notify()
        self._watch()
