"""One run of a plan, from its first batch to the return of its last connection."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Self

from asyncexec.errors import ClosedError, Error, QueryTimeout, listed
from asyncexec.execution.environment import Environment
from asyncexec.execution.output import Collector, Outlet, Output
from asyncexec.execution.plan_state import PlanState
from asyncexec.execution.query_state import QueryState
from asyncexec.execution.scope import QueryScope, finish_writes
from asyncexec.nodes.base import Node
from asyncexec.runtime.deadline import Deadline
from asyncexec.runtime.lazy_task import LazyTask
from asyncexec.runtime.tasks import failure_of
from asyncexec.transactions import turns
from asyncexec.transactions.global_transaction import GlobalTransaction
from asyncexec.values import pools
from asyncexec.values.batch import Batch
from asyncexec.values.types import Columns

_PART_KEPT_TO_FINISH = 0.2  # of a partial query's timeout


class Query:
    """Runs a plan once: either `collect` it, or `start` it and read `output`.

    The root of a stream runs in a task of the query's own, so the query can stop while its reader
    is away. That of a collected read runs inline, in the caller's task. Any task can stop a query.
    """

    def __init__(
        self,
        plan: Node,
        environment: Environment,
        *,
        args: Sequence[object] = (),
        deadline: Deadline | None = None,
        partial: bool = False,
        atomic: bool = True,
        transaction: GlobalTransaction | None = None,
        first_row_only: bool = False,
        streams: bool = False,
    ) -> None:
        """One that `streams` is to be started, and gives its rows to a user as they come."""
        state = QueryState(plan, environment, transaction, atomic, partial, first_row_only, streams)
        self._streams = streams
        self._state, self.stats, self.scans = state, state.memory.stats, state.scans
        self.writes = state.connections.writes
        self.runs_user_code = state.requirements.runs_user_code
        # Whether running it again can do no harm.
        self.repeatable = not (self.runs_user_code or state.connections.writable)
        self.excused: dict[str, Error] = {}  # failures that took nothing from its rows
        self._args = args
        self._deadline = deadline
        self.columns: Columns | None = None
        self.ended = False  # its tasks have stopped, and what became of its writes is known
        self._closed = False
        self._rows: Output | Collector | None = None
        self._listeners: Sequence[Callable[[BaseException | None], None]] = ()
        self._supervisor: asyncio.Task[None] | None = None
        if state.connections.transaction.mode.holds:
            self.on_end(state.connections.transaction.enrol(self.abort))

    # Running it

    async def collect(self, outlet: Outlet | None = None) -> list[Batch]:
        """All its rows, but for those given to `outlet`. Nothing of it is left afterwards."""
        state = self._state
        self._rows = rows = Collector(state.spill, state.environment.options.memory_limit, outlet)
        try:
            # Whatever has to finish its clean-up must not be in a task that others may cancel.
            if self.repeatable and not state.requirements.works_in_bulk:
                await self._run_inline(rows)
            else:
                self._run_in_a_task(rows)
            while not self.ended:
                await state.changed.wait()
            if state.error is not None:
                raise state.error
            return await rows.load() if rows.in_file else rows.held
        finally:
            rows.close()
            if self._supervisor is not None or not self.ended:
                await self.close()

    def start(self) -> Self:
        """Whoever starts it must `close` it."""
        self._rows = output = Output(self._state)
        self._run_in_a_task(output)
        return self

    @property
    def output(self) -> Output:
        assert isinstance(self._rows, Output), "the query was not started"
        return self._rows

    async def wait_for_columns(self) -> None:
        """Or for the query to stop without any."""
        while self.columns is None and not self.stopped:
            await self._state.changed.wait()

    async def finish(self) -> None:
        """Return when it has ended. The rows that have not been read are spooled."""
        if isinstance(self._rows, Output):
            self._rows.draining = True
            self._state.changed.notify()
        while not self.ended:
            await self._state.changed.wait()

    def on_end(self, listener: Callable[[BaseException | None], None]) -> None:
        """It is told how the query ended, before the query's reader is."""
        if self.ended:
            listener(self.error)
        else:
            self._listeners = [*self._listeners, listener]

    # Stopping it

    def abort(self, error: Error) -> None:
        """Stop at once. Whoever reads on gets `error`, never a short result."""
        state = self._state
        state.stop(error)
        state.connections.interrupt(error)
        self._closed = True
        state.changed.notify()
        # What became of a write is known only once its statements have stopped.
        if isinstance(self._rows, Output) and (self.ended or not state.connections.outcome_pending):
            self._rows.discard(state.error or error)
        if self._supervisor is None and not self.ended:
            self._supervisor = state.environment.tasks.spawn(self._supervise(), "query")

    async def close(self) -> None:
        """Return when nothing of the query is left. If cancelled, the clean-up goes on."""
        self.abort(ClosedError("the stream is closed"))
        if self._supervisor is not None and not self._supervisor.done():
            await asyncio.wait([self._supervisor])

    # What is known of it

    @property
    def root(self) -> PlanState:
        return self._state.root

    @property
    def started_at(self) -> float:
        return self._state.started_at

    @property
    def failures(self) -> dict[str, Error]:
        return self.scans.failures

    @property
    def affected_rows(self) -> int | None:
        return self.scans.affected_rows

    @property
    def reports_status(self) -> bool:
        """Whether its rows say what each shard did."""
        return self.scans.reports_status

    @property
    def stopped(self) -> bool:
        return self._state.stopped

    @property
    def error(self) -> BaseException | None:
        return self._state.error

    # The root

    def _run_in_a_task(self, rows: Output | Collector) -> None:
        state = self._state
        if state.stopped:
            self.abort(ClosedError("the query was stopped before it began"))
            return
        if self._deadline is not None:
            self._set_timers(self._deadline)
        state.tasks.spawn(self._enclose(rows), "plan", lambda task: state.stop(failure_of(task)))
        self._supervisor = state.environment.tasks.spawn(self._supervise(), "query")

    async def _enclose(self, rows: Output | Collector) -> None:
        with self._state.connections.enclosing():
            await self._run_root(rows)

    async def _run_inline(self, rows: Collector) -> None:
        state, caller = self._state, asyncio.current_task()
        if state.stopped:
            return
        if self._deadline is not None:
            self._set_timers(self._deadline)
        if state.requirements.is_lone_read:  # so that a lookup never waits behind large queries
            state.permit.waive()
        assert caller is not None
        state.caller, cancellations, failure = caller, caller.cancelling(), None
        try:
            await self._run_root(rows)
        except (Exception, asyncio.CancelledError) as error:
            failure = error
        finally:
            state.caller = None
        if state.stopped:  # so it has cancelled the caller
            caller.uncancel()
            state.changed.notify()
        if isinstance(failure, asyncio.CancelledError):
            if caller.cancelling() > cancellations or not state.stopped:
                raise failure
        state.stop(failure)
        if self._supervisor is None and not (supervisor := LazyTask(self._supervise())).start():
            self._supervisor = state.environment.tasks.spawn(supervisor, "query")

    async def _run_root(self, rows: Output | Collector) -> None:
        state, scans = self._state, self._state.scans
        # One that others may be waiting for starts at once, and takes a permit as its rows come.
        if not (state.permit.held or state.permit.try_enter() or state.connections.may_be_awaited):
            await state.permit.enter()
        if state.takes_a_turn:
            await turns.take_turn(
                state.connections.transaction, state.connections.pools, state.requirements.tables
            )
        if state.consistency is not None:
            await state.consistency.begin()
        unsettled = state.consistency if self._streams else None
        scope = QueryScope(state, state.root, self._args)
        if state.first_row_only:
            scope.rows_wanted = 1
        pool, callers_pool = pools.SYSTEM if state.memory.scarce else None, pools.CURRENT.get()
        if pool is not callers_pool:
            pools.CURRENT.set(pool)
        try:
            async with scope.run() as batches:
                async for batch in batches:
                    if scans.failures and batch.num_rows and not self._may_yet_answer():
                        scans.fail_if_none_answered()  # before a count of nothing can be read
                    if unsettled is not None and batch.num_rows:
                        await unsettled.settle()
                        unsettled = None
                    self.columns = batch.columns
                    if state.first_row_only and batch.num_rows:
                        await rows.add(batch.slice(0, 1))
                        break
                    await rows.add(batch)
        finally:
            if pool is not callers_pool:
                pools.CURRENT.set(callers_pool)
        if state.connections.writable:
            await finish_writes(state)
        if state.partial:
            await state.tasks.close()
            scans.fail_if_none_answered()

    def _may_yet_answer(self) -> bool:
        shards = (state.use.shard for state in self.root.walk() if state.use is not None)
        return any(shard not in self.failures for shard in shards)

    # The end

    async def _supervise(self) -> None:
        """Ends the query once it has stopped. Nobody cancels it, so it may commit."""
        state = self._state
        try:
            while not state.stopped or state.caller is not None:
                await state.changed.wait()
        finally:
            await state.tasks.close()
            state.permit.leave()
            state.error = await state.connections.end(state.error, self._deadline)
            self._announce_the_end()
        try:
            while not self._closed and self._rows is not None and self._rows.in_file:
                await state.changed.wait()
        finally:
            await state.spill.close()

    def _announce_the_end(self) -> None:
        state = self._state
        if state.connections.writable:
            self.excused.update(state.connections.transaction.unfinished)
        self.stats.elapsed_seconds = perf_counter() - state.started_at
        self.ended = True
        listeners, self._listeners = self._listeners, ()
        for listener in listeners:
            listener(state.error)
        if isinstance(self._rows, Output):
            if self._closed and state.error is not None:
                self._rows.discard(state.error)
            self._rows.end(state.error)
        state.changed.notify()

    def _set_timers(self, deadline: Deadline) -> None:
        state = self._state
        state.call_later(deadline.remaining, self._time_out, deadline.timeout)
        if state.partial:
            left = max(deadline.remaining - deadline.timeout * _PART_KEPT_TO_FINISH, 0)
            state.call_later(left, self.scans.leave_out_the_slow, state.tasks, deadline.timeout)

    def _time_out(self, timeout: float) -> None:
        message = f"the query timed out after {timeout:g} s"
        if self._state.permit.waiting:
            message += ", waiting for other queries to leave room in total_memory_limit"
        elif awaited := self.scans.awaited:
            message += f", waiting for {listed(awaited)}"
        self.abort(QueryTimeout(message, sqlstate="57014"))
