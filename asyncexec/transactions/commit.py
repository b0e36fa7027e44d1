"""Commits the transactions of a write: plainly if one database was written, else in two phases."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from asyncexec.errors import (
    Error,
    Option,
    Phrase,
    QueryTimeout,
    ShardError,
    ShardUnavailable,
    UnknownOutcome,
    for_the_log,
    listed,
)
from asyncexec.postgres.failures import doubt_about, request_failure
from asyncexec.postgres.pool.lease import Lease
from asyncexec.postgres.pool.pool import Pool
from asyncexec.postgres.protocol import messages
from asyncexec.postgres.protocol.pipeline import PipelinedRequest, Step
from asyncexec.runtime.tasks import together
from asyncexec.sql import quote
from asyncexec.transactions import decisions, gate, ledger_entry, prepared, tickets
from asyncexec.transactions.decisions import Decision, Record
from asyncexec.transactions.identity import ASK_FACTS, STARTED, Facts
from asyncexec.transactions.participant import (
    COMMIT_SEPARATELY,
    Known,
    Participant,
    known_by_connection,
    require_two_phases,
)
from asyncexec.transactions.phases import Phase
from asyncexec.transactions.primary import POLL_SECONDS

# For asking a server again, after a step that left doubt.
_SECOND_TRY_SECONDS = 2.0
_ASK_XID = messages.command("SELECT pg_catalog.pg_current_xact_id()")
_ASK_SESSION = messages.command(f"SELECT {prepared.NEEDS_SETTINGS}, {STARTED}")
_NOT_SERIALIZABLE = "40001"
_DURABLY = prepared.durably()

_log = logging.getLogger("asyncexec.commits")


class Commit:
    """Ends a write on all its databases. `peers` are the pools of all the writer's shards.

    `run` must be in a task that nobody cancels. `interrupt` stops it while that is safe.
    """

    def __init__(
        self, name: str, shards: Mapping[Lease, str], *, atomic: bool, peers: Iterable[Pool]
    ) -> None:
        self._name = name
        # The shards on which a committed write stays prepared until it is recovered.
        self.unfinished: dict[str, Error] = {}
        self.outcome = Phase.IN_DOUBT  # until `run` knows better
        self._atomic = atomic
        self._peers = peers
        self._interruption: Error | None = None
        self._committed: list[str] = []  # the shards that did so by themselves
        self._all = [
            Participant(shard, lease, lease.current)
            for lease, shard in sorted(shards.items(), key=lambda pair: pair[0].pool.rank)
            if lease.current is not None
        ]

    def interrupt(self, error: Error) -> None:
        self._interruption = self._interruption or error
        for one in self._all:
            one.lease.changed.notify()

    async def run(self) -> None:
        """Raises UnknownOutcome, or else an error after which nothing atomic is committed."""
        try:
            await self._run()
        except UnknownOutcome:
            raise
        except Error:
            self.outcome = Phase.PARTLY_COMMITTED if self._committed else Phase.ROLLED_BACK
            raise
        self.outcome = Phase.COMMITTED

    async def _run(self) -> None:
        await together(self._wait_for(one, None) for one in self._all if not one.transaction.quiet)
        writers = [one for one in self._all if one.transaction.wrote]
        for one in self._all:
            # Even where it only read, it may have held the locks that made its writes right.
            if writers and one.transaction.answered and not one.transaction.is_open:
                raise ShardUnavailable(
                    "the connection was lost before the commit", sqlstate="08006", shard=one.shard
                )
        self._check()
        used = [one for one in self._all if one.transaction.answered and one.transaction.is_open]
        is_serializable = any(one.lease.mode.isolation == "serializable" for one in used)
        if len(used) > 1 and is_serializable:
            writers = await self._take_tickets(used, writers)
        if self._atomic and len(writers) > 1:
            await self._in_two_phases(writers)
        else:
            await self._plainly(writers)
        readers = [one for one in self._all if one not in writers and one.transaction.is_open]
        if writers:  # one that has nothing to keep is rolled back later, and nobody waits for that
            readers = [one for one in readers if one.transaction.effects or is_serializable]
        for failure in await together(self._end(one, "COMMIT") for one in readers):
            if failure and failure.sqlstate == _NOT_SERIALIZABLE and not writers:
                raise failure

    async def _take_tickets(
        self, used: Sequence[Participant], writers: list[Participant]
    ) -> list[Participant]:
        """Gives those that must commit together. A server may yet refuse even a reader's commit."""

        async def take(one: Participant) -> None:
            if failure := await self._send(one, [*map(Step, tickets.taking(self._name))]):
                raise failure

        await self._learn_facts(used)
        databases = {one.known.facts.identity[:3]: one for one in used}
        first, *rest = (databases[identity] for identity in sorted(databases))
        await take(first)  # so that of two which commit at once, one succeeds
        await together(map(take, rest))
        together_with_the_writers = writers and all(one.known.facts.max_prepared for one in used)
        return [*used] if together_with_the_writers else writers

    async def _plainly(self, writers: Sequence[Participant]) -> None:
        failures = await together(self._end(one, "COMMIT") for one in writers)
        self._committed = [one.shard for one, e in zip(writers, failures, strict=True) if not e]
        if failed := sorted(
            filter(None, failures), key=lambda e: not isinstance(e, UnknownOutcome)
        ):
            if self._committed:
                note = f"With atomic=False, the write is committed on {listed(self._committed)}."
                failed[0].detail = " ".join(filter(None, [failed[0].detail, note]))
            raise failed[0]

    async def _in_two_phases(self, writers: Sequence[Participant]) -> None:
        await self._learn_facts(writers)
        require_two_phases(writers)
        # One that has only read can always be prepared, and one that has used NOTIFY cannot.
        decider = max(writers, key=lambda one: (one.transaction.wrote, one.known.has_table))
        others = [one for one in writers if one is not decider]
        databases = len(
            {pool.dsn.label for pool in (*self._peers, *(o.lease.pool for o in writers))}
        )
        identity = decider.known.facts.identity
        decision = Decision.new(identity, decider.xid, decider.shard, databases, self._name)
        entries = ledger_entry.entries([one.known.facts.identity for one in writers])
        for one, entry in zip(writers, entries, strict=True):
            one.entering = [*map(Step, entry), Step(gate.ENTER)]
            one.preamble = [Step(_DURABLY), Step(_ASK_SESSION)]
        try:
            for number, one in enumerate(others, 1):
                one.prepared = decision.prepared_name(number)
            entered = [self._enter(decider), *map(self._prepare, others)]
            for failure in filter(None, await together(entered)):
                raise failure
            self._check()
            record = await self._decide(decider, decision, others)
        except UnknownOutcome as doubt:
            for one in others:  # a caller that was cancelled hears nothing
                _log_unfinished(one, doubt)
            raise
        except Error as error:
            await together(self._finish(one, commit=False) for one in others if one.prepared)
            if left := [one.shard for one in others if one.prepared]:
                note = f"It may stay prepared on {listed(left)}, with its locks."
                error.hint = Phrase(
                    Option.RECOVER,
                    " rolls it back.",
                    Phrase(" ", error.advice) if error.advice else "",
                )
                error.detail = " ".join(filter(None, [error.detail, note]))
            raise
        for failure in filter(None, await together(self._finish(o, commit=True) for o in others)):
            raise failure
        if not self.unfinished:
            await self._forget(decider, decision, record)

    async def _learn_facts(self, writers: Sequence[Participant]) -> None:
        async def learn(one: Participant) -> Error | None:
            connection, xid = one.transaction.connection, one.xid or one.transaction.xid
            if connection not in known_by_connection or xid is None:
                facts, table, own = map(Step, (ASK_FACTS, decisions.ASK_HAS_TABLE, _ASK_XID))
                if failure := await self._send(one, [facts, table, own]):
                    return failure
                address, xid = one.lease.pool.dsn.label, own.rows[0][0]
                known_by_connection[connection] = Known(
                    Facts.read(facts.rows[0], address), bool(table.rows)
                )
            one.known, one.xid = known_by_connection[connection], xid
            return None

        for failure in filter(None, await together(map(learn, writers))):
            raise failure

    async def _enter(self, decider: Participant) -> Error | None:
        """While the others prepare, so that a reader seldom finds only some of them at the gate."""
        failure = await self._send(decider, decider.entering)
        decider.check_the_gate()
        return failure

    async def _prepare(self, one: Participant) -> Error | None:
        sql = f"PREPARE TRANSACTION {quote.literal(one.prepared)}"
        failure = await self._end(one, sql, one.entering)
        one.check_the_gate()
        one.answered = not isinstance(failure, UnknownOutcome)
        if one.unreplicated:
            timed_out = isinstance(self._interruption, QueryTimeout)
            return (QueryTimeout if timed_out else ShardUnavailable)(
                "the write was not replicated to the synchronous standby before the wait was "
                "cancelled, and nothing was committed",
                sqlstate="57014",
                shard=one.shard,
            )
        if not one.answered:
            return self._lost(one)
        if failure is not None:
            one.prepared = ""
            if failure.sqlstate == "0A000":  # it has used NOTIFY or a temporary table
                failure.hint = COMMIT_SEPARATELY
        return failure

    async def _decide(
        self, decider: Participant, decision: Decision, others: Sequence[Participant]
    ) -> Record | None:
        """Returns once the decision is committed and replicated. Gives its record, if known."""
        text = decision.text([one.known.facts.identity for one in others])
        recording = [Step(payload) for payload in decisions.recording(text)]
        failure = await self._end(decider, "COMMIT", recording)
        if isinstance(failure, UnknownOutcome):
            committed = await self._ask_again(decider, decision, others[0])
            if committed is None:
                failure.hint = Phrase(
                    "Do not repeat it unchecked. ", Option.RECOVER, " finishes it, either way."
                )
                raise failure
            if not committed:
                raise self._lost(decider)
        elif failure is not None:
            failure.position = None  # it is in a statement of ours
            raise failure
        for row in recording[-1].rows:  # there are none after a cancel
            record = Record.read(text, *row)
            decider.known.has_table = not record.object
            return record
        return None

    async def _ask_again(
        self, decider: Participant, decision: Decision, witness: Participant
    ) -> bool | None:
        with suppress(Error, TimeoutError):
            async with asyncio.timeout(_SECOND_TRY_SECONDS):
                primary = await decider.primary()
                now, earlier = primary.facts.identity, decider.known.facts.identity
                while (outcome := await primary.outcome(decision)) == "running":  # noqa: ASYNC110
                    await asyncio.sleep(POLL_SECONDS)
                if outcome == "committed":
                    await primary.replicate()
                    return True
                if now.is_same_run(earlier):
                    return False
                # A recovery may have deleted the decision, but only after finishing the others.
                if now.follows(earlier):
                    if witness.prepared in await (await witness.primary()).prepared():
                        return False
        return None

    async def _finish(self, one: Participant, *, commit: bool) -> UnknownOutcome | None:
        """Clears `one.prepared`, if it is sure to be finished. Says if a failover has lost it."""
        name, failure = one.prepared, self._lost(one)
        if one.answered:
            steps, end = prepared.ending(
                name, commit=commit, level=one.level, needs_settings=one.needs_settings
            )
            request = one.transaction.send_as_it_is(steps)
            await self._wait_for(one, request, grace=one.lease.seconds_to_stop / 2)
            if end.tag and not request.unreplicated:
                one.prepared = ""
                return None
            failure = request_failure(request, one.shard, "COMMIT") or failure
        with suppress(Error, TimeoutError):
            async with asyncio.timeout(_SECOND_TRY_SECONDS):
                primary = await one.primary()
                if not one.answered:
                    await primary.stop(one.xid, one.known.facts.identity)
                if not await primary.finish(name, commit=commit) and commit:
                    if not await primary.has_committed(one.xid, one.known.facts):
                        return _lost_in_a_failover(one.shard)
                    await primary.replicate()
                one.prepared = ""
                return None
        _log_unfinished(one, failure)
        if commit:
            if isinstance(failure, UnknownOutcome):  # but the decision outlives a failover
                message = "the end of the commit is not replicated to the synchronous standby"
                failure = ShardUnavailable(message, sqlstate="57014", shard=one.shard)
            failure.hint = Phrase(
                "The write is committed, and will be seen there after ", Option.RECOVER, "."
            )
            self.unfinished[one.shard] = failure
        return None

    async def _forget(
        self, decider: Participant, decision: Decision, record: Record | None
    ) -> None:
        if record is None:
            with suppress(Error, TimeoutError):
                async with asyncio.timeout(_SECOND_TRY_SECONDS):
                    records, _ = await (await decider.primary()).records()
                    record = records.get(decision.name)
        if record is not None and decider.lease.current is not None:
            # Nobody waits for it: the next lease's request queues behind it.
            deletion = PipelinedRequest(
                [Step(payload) for payload in record.deletion()], lambda _: None
            )
            decider.lease.current.connection.send(deletion)

    async def _send(self, one: Participant, steps: Sequence[Step]) -> Error | None:
        request = one.transaction.send_as_it_is(steps)
        await self._wait_for(one, request)
        if failure := self._interruption or request_failure(request, one.shard, "COMMIT"):
            failure.position = None  # it is in a statement of ours
        return failure

    async def _end(self, one: Participant, sql: str, before: Sequence[Step] = ()) -> Error | None:
        """Sends COMMIT or PREPARE, and says what went wrong."""
        last = Step(messages.command(sql))
        request = one.transaction.end([*one.preamble, *before, last])
        await self._wait_for(one, request)
        one.note(request)
        failure = request_failure(request, one.shard, "COMMIT")
        if doubt := doubt_about(request, last, one.shard, self._interruption or failure):
            return doubt
        if last.tag is not None and last.tag != b"ROLLBACK":
            return None
        if failure is None:
            return ShardError("the transaction was rolled back", sqlstate="25P02", shard=one.shard)
        return self._interruption if self._interruption and request.ignored else failure

    async def _wait_for(
        self, one: Participant, request: PipelinedRequest | None, *, grace: float = 0
    ) -> None:
        """Waits until nothing is running there. `grace` after an interruption, it is cancelled."""
        transaction, loop = one.transaction, asyncio.get_running_loop()
        timers: list[asyncio.TimerHandle] = []
        while not transaction.quiet:
            if not timers and (self._interruption is not None or request is None):
                timers = [loop.call_later(grace + one.lease.seconds_to_stop, transaction.give_up)]
                if request is not None:
                    timers.append(loop.call_later(grace, transaction.abandon, request))
            await one.lease.changed.wait()
        for timer in timers:
            timer.cancel()

    def _lost(self, one: Participant) -> Error:
        return self._interruption or ShardUnavailable(
            "the connection was lost during the commit, and nothing was committed",
            sqlstate="08006",
            shard=one.shard,
        )

    def _check(self) -> None:
        if self._interruption is not None:
            raise self._interruption


def _log_unfinished(one: Participant, cause: Error) -> None:
    _log.warning(
        "%s may stay prepared on shard %r, with its locks, until %s is run: %s",
        *(one.prepared, one.shard, Option.RECOVER.value, for_the_log(cause)),
    )


def _lost_in_a_failover(shard: str) -> UnknownOutcome:
    return UnknownOutcome(
        "the write is committed on the other shards, but this one's primary may lack its part",
        sqlstate="08007",
        shard=shard,
        detail="A standby that was behind has been promoted, or someone has rolled it back.",
        hint="Do not repeat it without checking.",
    )
