"""One run of a plan, from its first task to the return of its last connection."""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from time import perf_counter
from typing import Any

from asyncexec.catalog.options import Options
from asyncexec.catalog.shards import Shard, find_shard
from asyncexec.errors import ClosedError, Error, QueryTimeout, ShardTimeout, for_the_log, listed
from asyncexec.nodes.base import Node
from asyncexec.nodes.foreign_scan import ForeignScan
from asyncexec.nodes.local_scan import LocalScan
from asyncexec.nodes.planned_scan import PlannedScan
from asyncexec.nodes.scope import Reader, Scope
from asyncexec.nodes.sites import Site
from asyncexec.postgres.lease import Lease
from asyncexec.postgres.leases import Leases, Need
from asyncexec.postgres.pool import Pool
from asyncexec.runtime.memory import Memory, result_too_large
from asyncexec.runtime.space import Space
from asyncexec.runtime.spool import Spool
from asyncexec.runtime.stats import NodeStats, QueryStats
from asyncexec.runtime.tasks import Signal, Tasks
from asyncexec.storage.file_set import FileSet
from asyncexec.storage.store import Store
from asyncexec.values import pools
from asyncexec.values.batch import Batch
from asyncexec.values.types import Columns

# How long an error that is sure to end the query waits behind the rows that came before it.
_ERROR_DELAY_SECONDS = 0.05
_PART_KEPT_TO_FINISH = 0.2  # of a partial query's timeout

_log = logging.getLogger("asyncexec.queries")


@dataclass(frozen=True)
class Environment:
    """What an executor lends to its queries."""

    shards: Mapping[str, Shard]
    options: Options
    tasks: Tasks
    evaluators: Mapping[str, Shard]  # which may be outside `shards`
    store: Store
    files: dict[str, FileSet]  # those that this call has listed

    def shard_of(self, scan: ForeignScan) -> Shard:
        evaluates = isinstance(scan, PlannedScan) and scan.shard in self.evaluators
        return find_shard(self.evaluators if evaluates else self.shards, scan.shard)


class Deadline:
    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._at = perf_counter() + timeout

    @property
    def remaining(self) -> float:
        return max(self._at - perf_counter(), 0)


class Query:
    """The plan runs in tasks of the query's own, and its reader only takes batches from `output`.

    So stopping the query never cancels the reader's task, and any task can stop it.
    """

    def __init__(
        self,
        plan: Node,
        environment: Environment,
        *,
        args: Sequence[object] = (),
        deadline: Deadline | None = None,
        partial: bool = False,
    ) -> None:
        self.environment = environment
        self.partial = partial
        self.moment = datetime.now(UTC)
        self._args = args
        self.started_at = self.last_turn_at = perf_counter()
        self.root = Site.of(plan)
        self.stats = QueryStats(self.root.stats)
        self.columns: Columns | None = None
        self.error: BaseException | None = None
        self.failures: dict[str, Error] = {}
        self.affected_rows: int | None = None
        self.running_scans: Counter[str] = Counter()  # by shard
        self.answered_shards: set[str] = set()
        # The running scans of a partial query that it can do without, and their shards.
        self.dispensable: dict[asyncio.Task[None], tuple[str, Lease]] = {}
        self.writes: list[asyncio.Task[None]] = []
        self.changed = Signal()
        self.tasks = Tasks()
        sites = list(self.root.walk())
        scans = [(site, site.node) for site in sites if isinstance(site.node, ForeignScan)]
        self.memory = Memory(environment.options.memory_limit, self.stats, len(scans))
        self.space = Space(self.memory)
        self.output = Spool(self.space, NodeStats("output"), self.changed.notify)
        open_ended = not all(site.built_in for site in sites)
        # Whether the plan can wait for the application's own code.
        self.aided = open_ended or any(isinstance(s.node, LocalScan) and s.waits for s in sites)
        only_reads = not open_ended and all(scan.only_reads for _, scan in scans)
        writable = environment.options.writable and not only_reads
        # Whether running it again can do no harm.
        self.repeatable = not (self.aided or writable)
        self.leases = Leases(
            self._survey(scans, writable),
            open_ended=open_ended,
            aided=self.aided,
            writable=writable,
            all_pools=lambda: dict.fromkeys(shard.pool for shard in environment.shards.values()),
            query_tasks=self.tasks,
            executor_tasks=environment.tasks,
            on_contention=self.changed.notify,
        )
        for site, scan in scans:
            site.expected = scan.needs_snapshot and not (self.leases.crowded and site.role.late)
        self.stopped = False
        self._closed = self._committing = False
        self._timers: list[asyncio.TimerHandle] = []
        if deadline is not None:
            self._call_later(deadline.remaining, self._time_out, deadline.timeout)
            if partial:
                remaining = deadline.remaining - deadline.timeout * _PART_KEPT_TO_FINISH
                self._call_later(max(remaining, 0), self._leave_out_the_slow, deadline.timeout)
        self.tasks.spawn(self._drive(), "plan").add_done_callback(self._driven)
        self.supervisor = environment.tasks.spawn(self._supervise(), "query")

    async def collect(self) -> list[Batch]:
        batches = []
        try:
            # Only the result's own size can fail it. The nodes below give way to it by spilling.
            with self.memory.holding(NodeStats("result")) as holding:
                async for batch in self.output:
                    size = batch.nbytes
                    if holding.nbytes + size > self.memory.limit:
                        raise result_too_large(self.memory.limit)
                    holding.grow(size)
                    batches.append(batch)
            return batches
        finally:
            await self.close()

    async def files(self, table: str) -> FileSet:
        """Listed once, so that every scan of them sees the same."""
        listed = self.environment.files
        return listed.get(table) or listed.setdefault(
            table, await self.environment.store.look(table)
        )

    def abort(self, error: Error) -> None:
        """Stop at once. Whoever reads on gets `error`, never a short result."""
        self._stop(error)
        self._closed = True
        self.output.discard(self.error or error)

    async def close(self) -> None:
        """Return when nothing of the query is left. If cancelled, the clean-up goes on."""
        self.abort(ClosedError("the stream is closed"))
        if not self.supervisor.done():
            await asyncio.wait([self.supervisor])

    def leave_out(self, shard: str, error: Error) -> None:
        if shard not in self.failures:
            self.failures[shard] = error
            _log.warning("shard %r is left out of a partial answer: %s", shard, for_the_log(error))

    def fail_soon(self, error: BaseException) -> None:
        if not self.stopped:
            self._call_later(_ERROR_DELAY_SECONDS, self._stop, error)

    def outcome(self, task: asyncio.Task[Any]) -> BaseException | None:
        """A cancelled producer must not pass for one that finished."""
        return (
            ClosedError("a task of the query was cancelled")
            if task.cancelled()
            else task.exception()
        )

    def strike_off_below(self, site: Site) -> None:
        """Give up the leases that were being kept for scans that will now never start."""
        for below in site.walk() if site.children else (site,):
            if below.expected and isinstance(below.node, ForeignScan):
                below.expected = False
                self.leases.strike_off(self.environment.shard_of(below.node).pool)

    def _survey(self, scans: list[tuple[Site, ForeignScan]], writable: bool) -> dict[Pool, Need]:
        in_turns = self.environment.options.fetch_size is not None
        needs: dict[Pool, Need] = {}
        for site, scan in scans:
            need = needs.setdefault(self.environment.shard_of(scan).pool, Need(scan.shard))
            if not scan.needs_snapshot:
                need.asides = True
                continue
            need.scans += 1
            need.late += site.role.late
            need.repeated |= site.role.repeated
            need.commits_last |= writable and (scan.may_write or in_turns)
            need.tables.update(scan.tables_read)
        return needs

    async def _drive(self) -> None:
        self.leases.enclose()
        pools.CURRENT.set(pools.SYSTEM if self.memory.scarce else None)
        output = self.output
        async with Reader(Scope(self, self.root, self._args)) as batches:
            async for batch in batches:
                # While another query waits for a connection held here, do not wait for the reader:
                # it may be the very task that is running that query.
                while output.backlogged or (output.full and not self.leases.contended):
                    await self.changed.wait()
                if self.failures and batch.num_rows and not self._may_yet_answer():
                    self._fail_if_none_answered()  # before a count of nothing can be read
                self.columns = batch.columns
                output.put(batch)
                self.changed.notify()
        await self._run_skipped_writes()
        for write in self.writes:
            await write
        await self.tasks.close()
        self._fail_if_none_answered()
        self._committing = self.leases.writable
        await self.leases.commit()

    def _may_yet_answer(self) -> bool:
        scans = (site.node for site in self.root.walk() if isinstance(site.node, ForeignScan))
        return bool(self.answered_shards) or any(s.shard not in self.failures for s in scans)

    def _fail_if_none_answered(self) -> None:
        if self.failures and not self.answered_shards:
            raise next(iter(self.failures.values()))

    async def _run_skipped_writes(self) -> None:
        """As in PostgreSQL, a write is made even if a LIMIT never asks for its rows."""
        for site in self.root.walk() if self.leases.writable else ():
            skipped = not site.stats.loops and not site.role.repeated
            if skipped and isinstance(site.node, ForeignScan) and site.node.may_write:
                async with Reader(Scope(self, site)) as batches:
                    await anext(batches, None)

    def _driven(self, driver: asyncio.Task[None]) -> None:
        self._stop(self.outcome(driver))

    async def _supervise(self) -> None:
        try:
            while not self.stopped:
                await self.changed.wait()
        finally:
            await self.tasks.close()
            await self.leases.close()
            self.stats.elapsed_seconds = perf_counter() - self.started_at
            self.output.end(self.error)
        try:
            while self.stats.spilled_bytes and self.output.full and not self._closed:
                await self.changed.wait()  # unread rows may still be in the file
        finally:
            await self.space.close()

    def _stop(self, error: BaseException | None) -> None:
        if not self.stopped:
            self.stopped, self.error = True, error
            for timer in self._timers:
                timer.cancel()
            self.changed.notify()

    def _leave_out_the_slow(self, timeout: float) -> None:
        for producer, (shard, lease) in self.dispensable.items() if self.answered_shards else ():
            if shard not in self.answered_shards:
                self.leave_out(shard, ShardTimeout.of(shard, timeout))
                lease.unawaited = True
                self.tasks.cancel([producer])

    def _time_out(self, timeout: float) -> None:
        message, sqlstate = f"the query timed out after {timeout:g} s", "57014"
        if self._committing:
            message, sqlstate = f"{message} while committing, so its writes may be kept", "08007"
        elif awaited := sorted(+self.running_scans):
            message += f", waiting for {listed(awaited)}"
        self.abort(QueryTimeout(message, sqlstate=sqlstate))

    def _call_later(self, delay: float, callback: Callable[[Any], None], argument: object) -> None:
        self._timers.append(asyncio.get_running_loop().call_later(delay, callback, argument))
