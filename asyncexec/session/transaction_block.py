"""One transaction of the user's, from its first statement to its commit."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from asyncexec.config import checks
from asyncexec.errors import Error, PlanError, ShardError, read_only, suggest
from asyncexec.execution.audit.audit import Audit
from asyncexec.execution.query import Query
from asyncexec.planner.planner import Planner
from asyncexec.postgres.mode import ISOLATION_LEVELS
from asyncexec.postgres.pool.pool import Pool
from asyncexec.postgres.protocol.settings import set_locally
from asyncexec.postgres.replay import Replay, Savepoint
from asyncexec.session.executor_state import ExecutorState
from asyncexec.topology.common_settings import CommonSettings
from asyncexec.topology.session_settings import SessionSettings
from asyncexec.transactions import savepoints
from asyncexec.transactions.global_transaction import GlobalTransaction
from asyncexec.transactions.phases import Phase

_MAX_PAST_SCANS = 256


@dataclass(frozen=True)
class TransactionOptions:
    isolation: str | None = None
    timeout: float | None = None  # for each statement, and for the commit
    atomic: bool | None = None
    readonly: bool = False

    def __post_init__(self) -> None:
        if self.isolation is not None and self.isolation not in ISOLATION_LEVELS:
            choices = suggest(self.isolation, ISOLATION_LEVELS)
            raise PlanError(f'unknown isolation "{self.isolation}"{choices}')
        if self.timeout is not None:
            checks.seconds("timeout", self.timeout)
        if self.atomic is not None:
            checks.flag("atomic", self.atomic)
        checks.flag("readonly", self.readonly)


class PastScan(NamedTuple):
    """A statement that has run on a shard, and may have drawn from a sequence."""

    shard: str
    sql: str
    is_empty: bool  # it wrote no row


@dataclass(frozen=True, eq=False)
class Mark:
    """A savepoint of the user's, with all that a rollback to it restores."""

    name: str | None  # that of a `with` block has none
    savepoint: Savepoint
    settings: SessionSettings
    lasting_settings: SessionSettings
    audit: Audit
    migrations: int
    queries: int  # how many had begun


class TransactionBlock:
    """What a session keeps beside a `GlobalTransaction`: savepoints, settings, plans and streams.

    A statement that fails ends it at once. With a savepoint, it waits for a rollback instead.
    """

    stopped = True  # to an executor, which closes it with its queries, it is no running query

    def __init__(
        self,
        state: ExecutorState,
        settings: SessionSettings,
        options: TransactionOptions,
        only: Sequence[str] | None,
        *,
        for_stream: bool = False,
    ) -> None:
        """`only` are all the shards that it will use, if that is known."""
        state.check_usable()
        self.options, self.only = options, only
        self.timeout = options.timeout or state.shards.options.timeout
        self.settings = self.lasting_settings = self._first_settings = settings
        self.marks: list[Mark] = []
        self.past: dict[PastScan, None] = {}  # the latest last
        self.takes_advisory_locks = False
        self.audit = Audit(state.planner_for(settings).catalog)
        self._state = state
        self._for_stream = for_stream
        self._own_planners: dict[CommonSettings, Planner] = {}
        self._migrations = self._begun_queries = 0
        self._last_task = 0, 0  # to begin a query, and the number from which all are its own
        self._queries: set[Query] = set()
        self._numbers: WeakKeyDictionary[Query, int] = WeakKeyDictionary()
        self._undone: WeakSet[Query] = WeakSet()
        self._failure: BaseException | None = None
        self._forbids_writes: Savepoint | None = None
        self.transaction = self._new_transaction()
        if options.readonly:
            self.set_read_only(True)
        state.queries.add(self)

    @property
    def replay(self) -> Replay:
        assert self.transaction.replay is not None
        return self.transaction.replay

    @property
    def has_failed(self) -> bool:
        return self._failure is not None or self.transaction.failure is not None

    @property
    def has_migrated(self) -> bool:
        return self._migrations > 0

    @property
    def has_begun(self) -> bool:
        """Whether any query has run in it."""
        return self._begun_queries > 0

    @property
    def is_read_only(self) -> bool:
        return self._forbids_writes is not None or not self._state.shards.options.writable

    @property
    def written_pools(self) -> set[Pool]:
        leases = self.transaction.leases.by_pool.values()
        return {lease.pool for lease in leases if lease.current and lease.current.wrote}

    def planner_for(self, settings: SessionSettings) -> Planner:
        planner = self._state.planner_for(settings)
        if not self._migrations:
            return planner
        if (common := planner.catalog.common_settings) not in self._own_planners:
            self._own_planners[common] = Planner(self._state.shards, common)
        return self._own_planners[common]

    def changed_the_catalog(self) -> None:
        """Nobody else may see that before the commit."""
        self._migrations += 1
        self._own_planners.clear()

    # Its statements

    def check_open(self) -> None:
        self.transaction.check_open()
        if self._failure is not None:
            raise self._refusal()

    async def make_way(self, *, writes: bool) -> None:
        """A statement must not see a later write, so before one, open streams are spooled whole."""
        while waited := [
            query
            for query in self._queries
            if (writes or query.writes) and not (query.ended or query.runs_user_code)
        ]:
            await waited[0].finish()
        self.check_open()

    def watch(self, query: Query) -> None:
        self._queries.add(query)
        self._numbers[query] = self._begun_queries
        if self._last_task[0] != (task := id(asyncio.current_task())):
            self._last_task = task, self._begun_queries
        self._begun_queries += 1
        query.on_end(lambda _: self._note_end(query))

    def fail(self, error: BaseException, query: Query | None = None) -> None:
        """For a statement that has failed for good. `query` is its latest try."""
        if query is not None and query in self._undone:
            return
        if self._forbids_writes and isinstance(error, ShardError) and error.sqlstate == "25006":
            error.hint = None  # which blames the executor
        if query is not None and query.writes and query in self._numbers:
            # A savepoint that came while it ran could not undo it.
            self.marks = [mark for mark in self.marks if mark.queries <= self._numbers[query]]
        if self.marks and self.transaction.phase.is_open:
            self._failure = self._failure or error
        else:
            self.abort(error)

    def abort(self, error: BaseException) -> None:
        """Ends it, whatever savepoints it has."""
        self.transaction.abort(error)

    # Its modes and settings

    async def set_isolation(self, level: str) -> None:
        current = self.options.isolation
        if level == current or (self._begun_queries and level == (current or ISOLATION_LEVELS[0])):
            return
        if self._begun_queries:
            raise _too_late("SET TRANSACTION ISOLATION LEVEL must be called before any query")
        if self.marks:
            raise _too_late(
                "SET TRANSACTION ISOLATION LEVEL must not be called in a subtransaction"
            )
        self.options = replace(self.options, isolation=level)
        await self._begin_anew()

    async def reach(self, only: Sequence[str] | None) -> None:
        """For a statement that may use those shards, whatever was said at its beginning."""
        if self.only is None or only == self.only:
            return
        if not databases_of(self._state, only) <= databases_of(self._state, self.only):
            if self._begun_queries:
                raise _too_late(
                    "a transaction that began on some shards can be given others only before any "
                    "query"
                )
            self.only = None
            await self._begin_anew()

    async def _begin_anew(self) -> None:
        unused, self.transaction = self.transaction, self._new_transaction()
        self.transaction.replay = unused.replay
        await unused.rollback()

    def set_read_only(self, wanted: bool) -> None:
        if wanted == self.is_read_only:
            return
        if wanted:
            self._forbids_writes = self.replay.push(read_only=True)
        elif self._forbids_writes is None:
            raise read_only("this transaction is to write")
        elif self.marks:
            raise _too_late("cannot set transaction read-write mode inside a read-only transaction")
        elif self._begun_queries:
            raise _too_late("transaction read-write mode must be set before any query")
        else:
            self.replay.release(self._forbids_writes)
            self._forbids_writes = None

    def change_setting(self, name: str, value: str | None, *, local: bool) -> None:
        """Each statement brings its settings along, so a database is told only of a reset."""
        if value is None:
            self.replay.direct(f"reset {name}", set_locally(((name, None),)))
        if not local:
            self.lasting_settings = self.lasting_settings.updated(((name, value),))
        self._use_settings(self.settings.updated(((name, value),)))

    # Its savepoints

    async def save(self, name: str | None) -> Mark:
        await self.make_way(writes=True)
        state = self.settings, self.lasting_settings, self.audit.copy(), self._migrations
        self.marks.append(Mark(name, self.replay.push(), *state, self._begun_queries))
        return self.marks[-1]

    def find(self, name: str) -> Mark:
        for mark in reversed(self.marks if self.transaction.phase.is_open else ()):
            if mark.name == name:
                return mark
        raise PlanError(f'savepoint "{name}" does not exist', sqlstate="3B001")

    def release(self, mark: Mark) -> None:
        self.check_open()
        self._forget_after(mark)
        self.marks.pop()
        self.replay.release(mark.savepoint)

    def is_alone_since(self, mark: Mark) -> bool:
        """Whether a rollback to it would undo only what the current task has run."""
        task, first = self._last_task
        all_own = task == id(asyncio.current_task()) and first <= mark.queries
        return self.marks[-1:] == [mark] and (all_own or self._begun_queries == mark.queries)

    def drop(self, mark: Mark) -> None:
        """Releases one that the user has not made, whether or not a statement has failed since."""
        if self.marks[-1:] == [mark]:
            self.replay.release(self.marks.pop().savepoint)
            if self._failure is not None:
                self.fail(self._failure)

    async def roll_back_to(self, mark: Mark) -> None:
        """Returns once its locks are free. If it cannot, the whole transaction is rolled back."""
        self.transaction.check_open()
        self._forget_after(mark)
        self._failure = self._failure or PlanError("it is being rolled back to a savepoint")
        try:
            for query in [query for query, n in self._numbers.items() if n >= mark.queries]:
                self._undone.add(query)
                del self._numbers[query]
            for query in self._queries.intersection(self._undone):
                await query.close()
            await savepoints.roll_back_to(self.transaction, mark.savepoint, self.timeout)
        except BaseException as error:
            self.abort(error)
            raise
        self.lasting_settings, self.audit = mark.lasting_settings, mark.audit.copy()
        self._use_settings(mark.settings)
        if self._migrations != mark.migrations:
            self._migrations, self._own_planners = mark.migrations, {}
        self._failure = None

    # Its end

    async def end(self, *, commit: bool) -> None:
        if commit and self._failure is not None:
            self.abort(self._failure)
        used = savepoints.local_transactions(self.transaction) if self.takes_advisory_locks else ()
        if not commit:
            await self.transaction.rollback()
        else:
            if self.transaction.phase.is_open:
                await self._end_the_audit()
            await self.transaction.commit(self.timeout)
        # Nobody else waits for a ROLLBACK, but whoever is told that a lock is free may try it.
        if rollbacks := [local.rollback.done for local in used if local.rollback]:
            await asyncio.wait(rollbacks, timeout=self._state.shards.options.connect_timeout)

    async def _end_the_audit(self) -> None:
        """Deferred triggers, and what its statements left to be judged, may still fail it."""
        streams = list(self._queries)
        if query := self.audit.before_commit(self.transaction, self.timeout, self.settings):
            if self._forbids_writes is not None:
                self.replay.release(self._forbids_writes)
            self.watch(query)
            try:
                for stream in streams:
                    await stream.close()
                await query.collect()
            except BaseException as error:
                self.abort(error)
                await self.transaction.rollback()
                raise

    def _new_transaction(self) -> GlobalTransaction:
        shards, options = self._state.shards, self.options
        pools = databases_of(self._state, self.only)
        transaction = GlobalTransaction.explicit(
            self._state.admission,
            shards.tasks,
            lambda: (shard.pool for shard in shards.by_name.values()),
            confined=len(pools) == 1,
            close_queries=self._close_queries,
            isolation=options.isolation,
            atomic=shards.options.atomic if options.atomic is None else options.atomic,
            for_stream=self._for_stream,
            writable=shards.options.writable,
            consistent_over=[p for p in pools if isinstance(p, Pool) and shards.options.consistent],
        )
        transaction.on_end(self._publish_the_catalog)
        return transaction

    def _forget_after(self, mark: Mark) -> None:
        if self.marks[-1:] != [mark]:
            if mark not in self.marks:
                raise PlanError("the savepoint has ended with an earlier one", sqlstate="3B001")
            del self.marks[self.marks.index(mark) + 1 :]
        if self._forbids_writes and self._forbids_writes.depth > mark.savepoint.depth:
            self._forbids_writes = None

    def _use_settings(self, settings: SessionSettings) -> None:
        self.settings, first = settings, self._first_settings.given
        self.replay.settings = tuple(pair for pair in settings.sent if pair not in first)

    def _note_end(self, query: Query) -> None:
        self._queries.discard(query)
        for state in query.root.walk():
            use, scan = state.use, state.stats.scan
            if use is not None and scan is not None and (use.volatile or use.changes_rows):
                past = PastScan(use.shard, scan.sql, (scan.status or "").endswith(" 0"))
                self.past.pop(past, None)
                self.past[past] = None
        while len(self.past) > _MAX_PAST_SCANS:
            del self.past[next(iter(self.past))]

    def _refusal(self) -> Error:
        refusal = PlanError(
            "the transaction is aborted, because one of its statements failed",
            sqlstate="25P02",
            detail=self._failure.message if isinstance(self._failure, Error) else None,
            hint="Roll back to a savepoint, or end the transaction.",
        )
        refusal.__cause__ = self._failure
        return refusal

    async def _close_queries(self) -> None:
        for query in list(self._queries):
            await query.close()

    def _publish_the_catalog(self) -> None:
        if self._migrations and self.transaction.phase is not Phase.ROLLED_BACK:
            self._state.follow_the_catalog()


def databases_of(state: ExecutorState, only: Sequence[str] | None) -> set[Pool | str]:
    """A shard that has yet to be discovered stands for its database."""
    shards = state.shards.by_name
    return {shards[name].pool if name in shards else name for name in only or shards}


def _too_late(message: str) -> PlanError:
    return PlanError(message, sqlstate="25001")
