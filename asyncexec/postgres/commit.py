"""Commits the transactions of a write: plainly if one database was written, else in two phases."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from asyncexec.errors import (
    Error,
    QueryTimeout,
    ShardError,
    ShardUnavailable,
    UnknownOutcome,
    UnsupportedError,
    for_the_log,
    listed,
)
from asyncexec.postgres import decisions, messages
from asyncexec.postgres.connection import Facts
from asyncexec.postgres.decisions import Decision
from asyncexec.postgres.failures import flight_failure
from asyncexec.postgres.flight import Flight, Step
from asyncexec.postgres.lease import Lease
from asyncexec.postgres.outside import Outside
from asyncexec.postgres.transaction import Transaction
from asyncexec.runtime.tasks import together
from asyncexec.sql import quote

# For a second connection to a server whose first broke during the commit.
_SECOND_TRY_SECONDS = 2.0
_POLL_SECONDS = 0.02
_XID = "SELECT pg_catalog.pg_current_xact_id()"
_STATUS = "SELECT pg_catalog.pg_xact_status($1::xid8)"
_RECOVER = "executor.recover() or `python -m asyncexec recover`"

_log = logging.getLogger("asyncexec.commits")


@dataclass(eq=False)
class _Participant:
    shard: str
    lease: Lease
    transaction: Transaction
    prepared: str = ""  # its name, if it may have been prepared

    @property
    def facts(self) -> Facts:
        assert self.transaction.connection.facts is not None
        return self.transaction.connection.facts


class Commit:
    """`run` must be in a task that nobody cancels. `interrupt` stops it while that is safe."""

    def __init__(self, shards: Mapping[Lease, str], *, atomic: bool) -> None:
        # The shards on which a committed write stays prepared until it is recovered.
        self.unfinished: dict[str, Error] = {}
        self._atomic = atomic
        self._interruption: Error | None = None
        self._all = [
            _Participant(shard, lease, lease.current)
            for lease, shard in sorted(shards.items(), key=lambda pair: pair[0].pool.rank)
            if lease.current is not None
        ]

    def interrupt(self, error: Error) -> None:
        self._interruption = self._interruption or error
        for one in self._all:
            one.lease.changed.notify()

    async def run(self) -> None:
        """Raises UnknownOutcome, or else an error after which nothing atomic is committed."""
        await together(self._land(one, None) for one in self._all if not one.transaction.quiet)
        writers = [one for one in self._all if one.transaction.wrote]
        for one in self._all:
            # Even where it only read, it may have held the locks that made its writes right.
            if writers and one.transaction.answered and not one.transaction.is_open:
                raise ShardUnavailable(
                    "the connection was lost before the commit", sqlstate="08006", shard=one.shard
                )
        self._check()
        if self._atomic and len(writers) > 1:
            await self._in_two_phases(writers)
        else:
            await self._plainly(writers)
        readers = [one for one in self._all if one not in writers and one.transaction.is_open]
        await together(self._end(one, "COMMIT") for one in readers)

    async def _plainly(self, writers: Sequence[_Participant]) -> None:
        failures = await together(self._end(one, "COMMIT") for one in writers)
        if failed := sorted(
            filter(None, failures), key=lambda e: not isinstance(e, UnknownOutcome)
        ):
            if done := [one.shard for one, e in zip(writers, failures, strict=True) if e is None]:
                note = f"With atomic=False, the write is committed on {listed(done)}."
                failed[0].detail = " ".join(filter(None, [failed[0].detail, note]))
            raise failed[0]

    async def _in_two_phases(self, writers: Sequence[_Participant]) -> None:
        await self._learn_facts(writers)
        decider = max(writers, key=lambda one: one.facts.has_decisions)
        others = [one for one in writers if one is not decider]
        assert decider.transaction.xid is not None
        decision = Decision.new(decider.facts.database, decider.transaction.xid, decider.shard)
        try:
            for number, one in enumerate(others, 1):
                one.prepared = decision.prepared_name(number)
            for failure in filter(None, await together(map(self._prepare, others))):
                raise failure
            self._check()
            await self._decide(decider, decision, others)
        except UnknownOutcome:
            raise
        except Error:
            await together(self._finish(one, commit=False) for one in others if one.prepared)
            raise
        if all(await together(self._finish(one, commit=True) for one in others)):
            decider.transaction.send_unawaited(
                messages.command(decisions.FORGET, [decision.name.encode()])
            )

    async def _learn_facts(self, writers: Sequence[_Participant]) -> None:
        async def ask(one: _Participant) -> Error | None:
            facts, xid = (Step(messages.command(sql)) for sql in (decisions.FACTS, _XID))
            flight = one.transaction.send_as_it_is([facts, xid])
            await self._land(one, flight)
            if not flight.ignored and xid.rows:
                one.transaction.connection.facts = decisions.read_facts(facts.rows[0])
                one.transaction.xid = xid.rows[0][0]
            return self._interruption or flight_failure(flight, one.shard, "COMMIT")

        unknown = (o for o in writers if not (o.transaction.connection.facts and o.transaction.xid))
        for failure in filter(None, await together(map(ask, unknown))):
            raise failure
        if unable := [one.shard for one in writers if not one.facts.max_prepared]:
            raise UnsupportedError(
                "this write reaches several databases, which needs two-phase commit, but "
                f"max_prepared_transactions is 0 on {listed(unable)}; nothing was committed",
                sqlstate="55000",
                hint="Raise max_prepared_transactions there and restart the server, or pass "
                "atomic=False to commit each database by itself.",
            )

    async def _prepare(self, one: _Participant) -> Error | None:
        failure = await self._end(one, f"PREPARE TRANSACTION {quote.literal(one.prepared)}")
        if isinstance(failure, UnknownOutcome):  # but then it is rolled back
            return self._interruption or ShardUnavailable(
                "the connection was lost during the commit, and nothing was committed",
                sqlstate="08006",
                shard=one.shard,
            )
        if failure is not None:
            one.prepared = ""
            if failure.sqlstate == "0A000":  # it has used NOTIFY or a temporary table
                failure.hint = "Pass atomic=False to commit each database by itself."
        return failure

    async def _decide(
        self, decider: _Participant, decision: Decision, others: Sequence[_Participant]
    ) -> None:
        connection, facts = decider.transaction.connection, decider.facts
        recording = decision.record(
            [one.facts.database for one in others], has_table=facts.has_decisions
        )
        failure = await self._end(decider, "COMMIT", recording)
        connection.facts = None if failure else facts._replace(has_decisions=True)
        if isinstance(failure, UnknownOutcome):
            committed = await self._ask_again(decider, decision, others[0])
            if committed is None:
                failure.hint = f"Do not repeat it unchecked. {_RECOVER} finishes it, either way."
                raise failure
            if not committed:
                raise self._interruption or ShardUnavailable(
                    "the connection was lost during the commit, and nothing was committed",
                    sqlstate="08006",
                    shard=decider.shard,
                )
        elif failure is not None:
            failure.position = None  # it is in a statement of ours
            if failure.sqlstate == "42501":
                failure.hint = (
                    "Two-phase commit needs this table, with USAGE on its schema and SELECT, "
                    "INSERT and DELETE on it: " + "; ".join(decisions.DEFINITION)
                )
            for one in others:  # the table may have been dropped there too
                one.transaction.connection.facts = None
            raise failure

    async def _ask_again(
        self, decider: _Participant, decision: Decision, witness: _Participant
    ) -> bool | None:
        xid = witness.transaction.xid
        assert xid is not None
        with suppress(Error, OSError):
            async with asyncio.timeout(_SECOND_TRY_SECONDS):
                again = await self._reconnect(decider)
                while (committed := await decision.is_committed(again)) is None:  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_SECONDS)
                if committed:
                    return True
                # A recovery may have finished it meanwhile, and deleted the decision.
                return await (await self._reconnect(witness)).rows(_STATUS, xid) == [["committed"]]
        return None

    async def _finish(self, one: _Participant, *, commit: bool) -> bool:
        """Whether it is sure to be prepared no longer."""
        sql = decisions.ending(one.prepared, commit=commit)
        flight = one.transaction.send_as_it_is([Step(messages.command(sql))])
        await self._land(one, flight, cancels=False)
        if (failure := flight_failure(flight, one.shard, sql)) is None or flight.steps[0].tag:
            return True
        with suppress(Error, OSError):
            async with asyncio.timeout(_SECOND_TRY_SECONDS):
                await decisions.finish(await self._reconnect(one), one.prepared, commit=commit)
                return True
        _log.warning(
            "%s stays prepared on shard %r, with its locks, until %s is run: %s",
            *(one.prepared, one.shard, _RECOVER, for_the_log(failure)),
        )
        if commit:
            failure.hint = f"The write is committed, and will be seen there after {_RECOVER}."
            self.unfinished[one.shard] = failure
        return False

    async def _reconnect(self, one: _Participant) -> Outside:
        if one.transaction.connection.wire.lost is not None:
            one.lease.replace(one.transaction)
            try:
                one.transaction = await one.lease.transaction()
            except Exception as cause:  # whatever the driver raises
                raise ConnectionError from cause
        return Outside(one.transaction, one.shard)

    async def _end(self, one: _Participant, sql: str, before: Sequence[bytes] = ()) -> Error | None:
        """Sends COMMIT or PREPARE, and says what went wrong."""
        last = Step(messages.command(sql))
        flight = one.transaction.end([*map(Step, before), last])
        await self._land(one, flight)
        if last.tag is not None and last.tag != b"ROLLBACK":
            return None
        failure = flight_failure(flight, one.shard, "COMMIT")
        failed_sooner = flight.error is not None and flight.error.step is not last
        if flight.lost is not None and not failed_sooner:
            return UnknownOutcome.of(one.shard, self._interruption or failure)
        if failure is None:
            return ShardError("the transaction was rolled back", sqlstate="25P02", shard=one.shard)
        return self._interruption if self._interruption and flight.ignored else failure

    async def _land(
        self, one: _Participant, flight: Flight | None, *, cancels: bool = True
    ) -> None:
        """Waits until nothing is running there. After an interruption, not for long."""
        transaction, patience = one.transaction, None
        while not transaction.quiet:
            if patience is None and (self._interruption is not None or flight is None):
                loop = asyncio.get_running_loop()
                patience = loop.call_later(one.lease.seconds_to_stop, transaction.give_up)
                if flight is not None and cancels:
                    transaction.abandon(flight)
            await one.lease.changed.wait()
        if patience is not None:
            patience.cancel()

    def _check(self) -> None:
        if self._interruption is not None:
            raise self._interruption


def timed_out(timeout: float) -> QueryTimeout:
    return QueryTimeout(f"the time ran out after {timeout:g} s, while committing", sqlstate="57014")
