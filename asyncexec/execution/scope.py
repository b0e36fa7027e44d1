"""The scope that a query gives each run of a node, and the loop that drives a node's generator."""

from __future__ import annotations

import asyncio
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Awaitable,
    Callable,
    Collection,
    Coroutine,
    Mapping,
    Sequence,
)
from datetime import UTC, datetime
from functools import partial
from time import perf_counter
from types import MappingProxyType
from typing import Any, Self, TypeVar

from asyncexec.errors import Error, PlanError
from asyncexec.execution.environment import Environment
from asyncexec.execution.plan_state import PlanState
from asyncexec.execution.query_state import QueryState
from asyncexec.execution.scan import RunningScan
from asyncexec.nodes.base import Operator
from asyncexec.nodes.scope import Arrays, Child, Offers, Scope
from asyncexec.postgres.scan_spec import ScanSpec
from asyncexec.runtime.kernel_timer import TURN_SECONDS, KernelTimer
from asyncexec.runtime.tasks import failure_of
from asyncexec.topology.shard import Shard
from asyncexec.values.batch import Batch
from asyncexec.values.ingest import ingested
from asyncexec.values.types import Columns

T = TypeVar("T")


_NO_OFFERS: Offers = MappingProxyType({})


class QueryScope(Scope):
    """A `Scope` at one position of one query's plan."""

    def __init__(self, query: QueryState, state: PlanState, args: Sequence[object] = ()) -> None:
        self.query, self.state, self.args = query, state, args
        self.stats, self.memory, self.spill = state.stats, query.memory, query.spill
        self.outer_row: Batch | None = None
        self.rows_wanted: int | None = None
        self.describe_only = self.hypothetical = False
        self.counted = True
        self.inputs: Sequence[Mapping[str | None, Arrays]] = ()
        self.offered: Offers = _NO_OFFERS

    def below(self, child: Child, offers: Offers | None = None) -> QueryScope:
        below = QueryScope(self.query, self.state.child(child), self.args)
        below.outer_row, below.inputs, below.counted = self.outer_row, self.inputs, self.counted
        below.describe_only, below.hypothetical = self.describe_only, self.hypothetical
        below.offered = {**self.offered, **offers} if offers else self.offered
        return below

    def run(self) -> Reader:
        return Reader(self)

    def feed(
        self,
        put: Callable[[Batch], Awaitable[None]],
        end: Callable[[BaseException | None], None],
    ) -> asyncio.Task[None]:
        return self.query.tasks.spawn(self._drive(put), self.stats.name, partial(self._driven, end))

    async def _drive(self, put: Callable[[Batch], Awaitable[None]]) -> None:
        async with Reader(self) as batches:
            async for batch in batches:
                await put(batch)

    def _driven(
        self, end: Callable[[BaseException | None], None], task: asyncio.Task[None]
    ) -> None:
        end(error := failure_of(task))
        if error is not None and not task.cancelled():
            self.query.report(self.state, error)

    def spawn(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        return self.query.tasks.spawn(coroutine, self.stats.name)

    async def stop(self, tasks: Collection[asyncio.Task[Any]]) -> None:
        await self.query.tasks.stop(tasks)

    def compute(self, rows: int, function: Callable[..., T], *args: object) -> Awaitable[T]:
        timer = self.state.timer = self.state.timer or KernelTimer()
        return timer.run(rows, function, *args)

    @property
    def sources(self) -> Environment:
        return self.query.environment

    @property
    def failures(self) -> Mapping[str, Error]:
        return self.query.scans.failures

    @property
    def shard(self) -> Shard:
        assert self.state.use is not None
        return self.query.environment.shard_of(self.state.use)

    def scan(self, spec: ScanSpec) -> RunningScan:
        return RunningScan(self.query, self.state, self, spec)

    def transaction_start(self) -> datetime | str | None:
        use, connections = self.state.use, self.query.connections
        assert use is not None
        writes_only_here = connections.writes and len(connections.pools) == 1
        if (clock := connections.transaction.clock) is None:
            return None if writes_only_here else self.statement_start()
        # A write runs by itself in its transaction, and learns the instant along with its id.
        learns = writes_only_here and use.changes_rows
        stays = clock.confined and not self.sources.options.evaluator
        return clock.read(self.shard.pool, may_keep_time=use.needs_snapshot and (stays or learns))

    def statement_start(self) -> datetime | None:
        requirements = self.query.requirements
        has_company = requirements.planned_statements != 1 or requirements.open_ended
        if has_company or self.state.role.repeated:
            return datetime.fromtimestamp(self.query.wall_time, UTC)
        return None

    def rows_written(self) -> dict[str, int]:
        return {
            state.use.shard: int(state.stats.scan.status.split()[-1])
            for state in self.state.walk()
            if state.use is not None and state.use.changes_rows
            if state.stats.scan is not None and state.stats.scan.status
        }

    @property
    def keeps_snapshots(self) -> bool:
        return self.query.connections.transaction.mode.keeps_snapshots

    def report_status(self) -> None:
        self.query.scans.reports_status = True


class Reader:
    """Runs a scope's node: records its statistics, gives the loop its turns, and closes it.

    An empty batch is passed on only when it has something new to say about the columns.
    """

    _batches: AsyncGenerator[Batch, None]

    def __init__(self, scope: QueryScope) -> None:
        self._scope = scope
        self._columns: Columns | None = None
        self._exhausted = False

    async def __aenter__(self) -> Self:
        scope = self._scope
        node, stats = scope.state.node, scope.stats
        stats.loops += 1
        stats.running += 1
        if stats.opened_at is None:
            stats.opened_at = perf_counter() - scope.query.started_at
        if scope.state.built_in and isinstance(node, Operator):
            self._batches = node.exact_batches(scope)
            return self
        batches: object = node.batches(scope)
        if not isinstance(batches, AsyncIterable):
            if isinstance(batches, Coroutine):
                batches.close()
            raise PlanError(f"{stats.name}.batches must be an async generator")
        self._batches = ingested(batches, stats.name)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._scope.stats.running -= 1
        if not self._exhausted or self._scope.state.expected:
            try:
                await self._batches.aclose()
            finally:
                self._scope.query.release_claims(self._scope.state)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Batch:
        while True:
            try:
                batch = await self._batches.__anext__()
            except StopAsyncIteration:
                self._exhausted = True
                raise
            query, stats, now = self._scope.query, self._scope.stats, perf_counter()
            permit = query.permit
            if batch.num_rows:
                stats.rows += batch.num_rows
                stats.batches += 1
                stats.last_batch_at = now - query.started_at
                if stats.first_batch_at is None:
                    stats.first_batch_at = stats.last_batch_at
            if not permit.held:
                await permit.resume(batch.nbytes)
            if now - permit.moved_at > TURN_SECONDS:
                await asyncio.sleep(0)
                permit.moved_at = perf_counter()
            if batch.num_rows or batch.columns != self._columns:
                self._columns = batch.columns
                return batch


async def finish_writes(query: QueryState) -> None:
    """As in PostgreSQL, a user's write is made even if a LIMIT never asks for its rows."""
    for state in query.root.walk():
        skipped = not state.stats.loops and not state.role.repeated
        if skipped and state.use is not None and state.use.may_write and not state.use.planned:
            async with QueryScope(query, state).run() as batches:
                await anext(batches, None)
    for write in query.scans.writes:
        await write
