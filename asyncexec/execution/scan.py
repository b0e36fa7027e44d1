"""One run of one statement on a shard, as a part of a query."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from functools import partial
from time import perf_counter

from asyncexec.errors import ShardError, ShardUnavailable
from asyncexec.execution.consistency import Witness
from asyncexec.execution.notices import Notices
from asyncexec.execution.plan_state import PlanState
from asyncexec.execution.query_state import QueryState
from asyncexec.nodes.base import ShardUse
from asyncexec.nodes.scope import Scope
from asyncexec.postgres.hedge import HedgedScan, can_hedge
from asyncexec.postgres.pool.lease import Lease
from asyncexec.postgres.scan import Scan
from asyncexec.postgres.scan_spec import ScanSpec
from asyncexec.runtime.lazy_task import LazyTask
from asyncexec.runtime.spool import Spool
from asyncexec.runtime.stats import ScanStats
from asyncexec.runtime.tasks import failure_of
from asyncexec.sql.outline import outline
from asyncexec.values.batch import Batch

_IN_FAILED_TRANSACTION = "25P02"


class RunningScan:
    """Runs a node's statement on its lease, and keeps the query's account of it.

    Entering sends the statement, and gives its batches. Leaving cancels it, unless it writes.

    The task that enters drives it, and a small result needs no other. But a scan must be able to
    vacate its connection while its reader is away. So it moves to a task of its own if it still
    runs when its first batch is ready.
    """

    _lease: Lease
    _scan: Scan | HedgedScan
    _witness: Witness | None = None

    def __init__(self, query: QueryState, state: PlanState, scope: Scope, spec: ScanSpec) -> None:
        assert state.use is not None, "a node that scans must have a `shard_use`"
        self._query = query
        self._state = state
        self._use: ShardUse = state.use
        self._spec = spec
        self._counted = scope.counted
        self._spool = Spool(query.spill, state.stats, query.permit)
        self._complete(spec, scope)
        self._task: asyncio.Task[None] | None = None

    async def __aenter__(self) -> AsyncIterator[Batch]:
        spec, spool, scans = self._spec, self._spool, self._query.scans
        if scans.failures and (failure := scans.failures.get(spec.shard)):
            if spec.drains:
                return _nothing()
            if isinstance(failure, ShardUnavailable):
                raise failure
        scan = self._prepare()
        if spec.writes or spec.drains:
            return await self._run_apart(scan)
        spool.on_put, spool.reader_waiting = scan.interrupt, True
        try:
            ended = await scan
        except Exception as error:
            self._end(error)
        except BaseException:
            self._end(None)
            spool.discard()
            raise
        else:
            self._query.permit.moved_at = perf_counter()  # the loop has just had its turns
            if ended:
                self._end(None)
            else:
                self._move(scan)
                self._query.permit.end_waiver()
        return spool

    async def __aexit__(self, *_: object) -> None:
        if self._task is not None or self._spool.full:
            self._spool.discard()
        if self._task is not None and not self._spec.writes:
            await self._query.tasks.stop([self._task])

    def _complete(self, spec: ScanSpec, scope: Scope) -> None:
        """The node has said what to run. How it runs depends on the query around it."""
        query, use = self._query, self._use
        options, connections = query.environment.options, query.connections
        spec.settings = query.environment.settings.under(spec.settings)
        if options.fetch_size is not None:
            spec.fetch_size, spec.prefetch = options.fetch_size, options.prefetch
        if (notices := query.environment.notices) is not None:
            spec.on_notice = partial(_pass_on, notices, use, query.started_at)
        spec.compared = self._state.role.compared
        spec.drains = query.partial and not use.essential
        spec.volatile = use.volatile and (use.planned or "(" in spec.sql)  # else it has no call
        # A query that was written by hand comes from no client of a server.
        spec.may_leave_objects = spec.volatile and (use.planned or not outline(spec.sql).is_query)
        spec.undone = use.frees_locks and use.only_reads
        if connections.writable:
            spec.writes = use.may_write and not scope.hypothetical
            spec.may_write = connections.commits_later and (use.volatile or use.changes_rows)
            spec.undone |= use.effect == "peeks"
            may_be_stopped = query.may_be_cut_short(self._state) or query.partial or spec.undone
            spec.final = spec.writes or (use.planned and use.volatile and not may_be_stopped)
            if (watch := query.environment.watch_draws) and (use.volatile or use.changes_rows):
                watch(spec)
        elif scope.rows_wanted == 1 and query.requirements.is_lone_read:
            spec.max_rows = 1  # and never more, since a server then uses no parallel workers
        spec.describe_only = scope.describe_only and not spec.writes

    def _prepare(self) -> LazyTask:
        query, state, spec = self._query, self._state, self._spec
        connections, running = query.connections, query.scans.running
        pool, hedge = query.environment.shard_of(self._use).pool, query.environment.options.hedge
        stats = state.stats.scan = state.stats.scan or ScanStats(spec.shard, spec.sql)
        self._lease = lease = (
            connections.claim(pool, spec.shard)
            if self._use.needs_snapshot
            else connections.claim_standalone(pool)
        )
        if state.expected:
            state.expected = False
            connections.release_claim(pool)
        running[spec.shard] = running.get(spec.shard, 0) + 1
        if (consistency := query.consistency) is not None:
            if spec.writes:
                consistency.end()
            elif self._use.is_checked and not spec.describe_only:
                spec.witness = self._witness = consistency.witness(pool)
        self._scan = scan = (
            HedgedScan(spec, lease, self._spool, stats, hedge, connections.claim_standalone)
            if hedge and can_hedge(lease)
            else Scan(spec, lease, self._spool, stats)
        )
        return LazyTask(self._run_beside_writes() if connections.writable else scan.run())

    async def _run_beside_writes(self) -> None:
        """A write that fails aborts its connection's transaction, and so fails the scans after it.

        Any of their errors may be the first to reach the caller, so they all give the write's.
        """
        failed_writes = self._query.scans.failed_writes
        try:
            await self._scan.run()
        except ShardError as error:
            if error.sqlstate == _IN_FAILED_TRANSACTION and self._lease in failed_writes:
                raise failed_writes[self._lease] from None
            if self._spec.final:
                failed_writes[self._lease] = error
            raise

    async def _run_apart(self, scan: LazyTask) -> AsyncIterator[Batch]:
        """A write outlives its reader, and a scan that is left out is cancelled without it."""
        scans, spec, task = self._query.scans, self._spec, self._move(scan)
        if spec.writes:
            scans.writes.append(task)
        else:
            scans.dispensable[task] = spec.shard, self._lease
        try:
            return self._spool if not spec.drains or await self._shard_answers() else _nothing()
        except BaseException:
            await self.__aexit__()
            raise

    def _move(self, scan: LazyTask) -> asyncio.Task[None]:
        self._task = self._query.tasks.spawn(scan, self._state.stats.name, self._task_ended)
        return self._task

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        self._query.scans.dispensable.pop(task, None)
        self._end(failure_of(task), cancelled=task.cancelled())

    def _end(self, error: BaseException | None, *, cancelled: bool = False) -> None:
        query, spec, scans = self._query, self._spec, self._query.scans
        if self._witness is not None:
            self._witness.end()
        self._lease.drop()
        self._spool.end(error)
        scans.running[spec.shard] -= 1
        if spec.writes and (stats := self._state.stats.scan) is not None:
            stats.status = self._scan.tag.decode()
            if self._counted and self._use.effect == "writes":
                scans.affected_rows = (scans.affected_rows or 0) + self._scan.affected_rows
        if query.partial:
            query.changed.notify()
        if error is None or cancelled:
            return
        # A shard is wholly in or wholly out, so one that has given rows cannot be left out.
        excusable = spec.drains and not spec.writes and spec.shard not in scans.answered
        if excusable and isinstance(error, ShardError):
            scans.leave_out(spec.shard, error)
        else:
            query.report(self._state, error, has_rows=self._spool.full)

    async def _shard_answers(self) -> bool:
        """For a partial answer, once all of the shard's running scans have ended."""
        scans, shard = self._query.scans, self._spec.shard
        while scans.running[shard]:
            await self._query.changed.wait()
        if shard in scans.failures:
            return False
        if not self._use.guards:
            scans.answered.add(shard)
        return True


def _pass_on(notices: Notices, use: ShardUse, run: float, body: bytes, planning: bool) -> None:
    repeats = planning or not use.planned or use.effect == "repeats"
    notices.hear(use.shard, None if repeats else run, body)


async def _nothing() -> AsyncIterator[Batch]:
    batch: Batch
    for batch in ():
        yield batch
