"""What all the sessions of an executor share: its pools, its catalogs and its plans."""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from time import monotonic
from typing import Protocol
from weakref import WeakSet

from asyncexec.config.arguments import ShardSpec
from asyncexec.config.options import Options
from asyncexec.errors import ClosedError, Error, read_only
from asyncexec.planner.plan_cache import MAX_PLANS
from asyncexec.planner.planner import Planner
from asyncexec.postgres.pool.pool import Pool
from asyncexec.runtime.stats import ExecutorStats
from asyncexec.session.interleaving import Interleaver
from asyncexec.session.replan_policy import NO_SUCH_DATABASE
from asyncexec.topology.common_settings import CommonSettings, planning_part
from asyncexec.topology.session_settings import SessionSettings
from asyncexec.topology.shard import Shard, find_shard
from asyncexec.topology.shards import Shards
from asyncexec.topology.single_flight import Reachability
from asyncexec.transactions import recovery, setup
from asyncexec.transactions.admission import Admission
from asyncexec.transactions.lock_watcher import LockWatcher
from asyncexec.transactions.recovery import Recovered
from asyncexec.transactions.setup import Change

# A refusal that waiting will not cure: a wrong user, password or database.
_MISCONFIGURED_STATES = ("28", NO_SUCH_DATABASE)
# Each of a server's clients may bring its own time zone. Past the first few, plans are counted.
_PLANS_PER_CATALOG = 16
_FEW_PLANNERS = 16
_USES_BETWEEN_COUNTS = 256


class Stoppable(Protocol):
    @property
    def stopped(self) -> bool: ...

    def abort(self, error: Error) -> None: ...


class ExecutorState:
    """It belongs to the first event loop that uses it."""

    def __init__(self, specs: Sequence[ShardSpec], options: Options) -> None:
        self.specs = specs
        self.shards = shards = Shards(specs, options)
        self.settings = SessionSettings(options.settings)  # with which a session starts
        self.planner = Planner(shards, CommonSettings(self.settings))
        self._other_planners: OrderedDict[SessionSettings, Planner] = OrderedDict()
        self._uses_of_others = 0
        # All that closing has to stop.
        self.queries: WeakSet[Stoppable] = WeakSet([shards.single_flight])
        self.admission = Admission(shards.options.pool_size)
        recover = self.recover if options.writable else None
        self._lock_watcher = LockWatcher(self._pools_by_shard, shards.tasks, recover)
        shards.pools.on_stall = self._lock_watcher.on_stall
        self.loop: asyncio.AbstractEventLoop | None = None
        self.closing: asyncio.Task[None] | None = None
        self.undiscovered = bool(shards.options.discover)
        # No two of these are one database and schema. No migration changes that.
        self.distinct_shards: frozenset[Shard] = frozenset()

    def check_usable(self) -> None:
        if self.closing is not None:
            raise ClosedError("the executor is closed")
        running = asyncio.get_running_loop()
        self.loop = self.loop or running
        if self.loop is not running:
            raise ClosedError("the executor belongs to another event loop; connect on this one")

    def planner_for(self, settings: SessionSettings) -> Planner:
        """Sessions share a catalog and plans, unless their settings change what a plan means."""
        if settings is self.settings or (key := planning_part(settings)) == planning_part(
            self.settings
        ):
            return self.planner
        planners = self._other_planners
        if key not in planners:
            own = replace(key, given=self.settings.updated(key.given).given)
            planners[key] = Planner(self.shards, CommonSettings(own))
            self._uses_of_others = 0
        planners.move_to_end(key)
        if len(planners) > _FEW_PLANNERS and not self._uses_of_others % _USES_BETWEEN_COUNTS:
            self._drop_unused_planners()
        self._uses_of_others += 1
        return planners[key]

    async def refresh(self) -> None:
        """A search that fails keeps its shards and is raised, except that of `connect`."""
        self.check_usable()
        connecting, reachability = self.undiscovered, Reachability()
        since = monotonic()
        self.distinct_shards = frozenset()
        self.shards.store.forget()
        self.planner.cross_checks.forget()
        self.follow_the_catalog()
        await self.shards.discover(since, reachability)
        self.undiscovered = False
        for error in reachability.down.values():
            if not connecting or (error.sqlstate or "").startswith(_MISCONFIGURED_STATES):
                raise error

    def follow_the_catalog(self) -> None:
        """After a statement that may have changed it."""
        if self.closing is None:
            self.planner.refresh()
            self._other_planners.clear()

    async def recover(self) -> list[Recovered]:
        if not self.shards.options.writable:
            raise read_only("recover() needs to write")
        self.check_usable()
        reachability = Reachability()
        await self.shards.discover(monotonic(), reachability)
        level = self.settings.get("synchronous_commit")
        found = await recovery.recover(self._pools_by_shard(), self.shards.tasks, level)
        for error in reachability.down.values():
            raise error
        return found

    async def setup(self, only: Sequence[str] | None, *, dry_run: bool) -> list[Change]:
        if not (dry_run or self.shards.options.writable):
            raise read_only("setup() needs to write")
        await self.refresh()
        shards, role = self.shards, self.settings.get("role")
        pools = {name: shard.pool for name, shard in self.view(only).items()}
        changes = await setup.set_up(pools, shards.tasks, shards.options, role, dry_run)
        if len(pools) == len(shards.by_name) > 1:  # a sequence concerns all the shards
            interleaver = Interleaver(shards, shards.options, self.settings)
            try:
                changes += await interleaver.set_up(dry_run=dry_run)
            finally:
                self.follow_the_catalog()
        order = {name: number for number, name in enumerate(pools)}
        return sorted(changes, key=lambda change: order[change.shard])

    def stats(self, only: Sequence[str] | None) -> ExecutorStats:
        pools = self.shards.pools
        names: dict[Pool, list[str]] = {pool: [] for pool in pools.by_dsn.values() if not only}
        for name, shard in self.view(only).items():
            names.setdefault(shard.pool, []).append(name)
        return ExecutorStats(
            sum(not query.stopped for query in self.queries),
            [replace(pools.stats(pool), shards=own) for pool, own in names.items()],
        )

    async def close(self) -> None:
        if self.closing is None:
            self.closing = asyncio.create_task(self._shut_down(), name="asyncexec close")
        await asyncio.shield(self.closing)

    def view(self, only: Sequence[str] | None) -> Mapping[str, Shard]:
        everything = self.shards.by_name
        return everything if only is None else {name: find_shard(everything, name) for name in only}

    def _drop_unused_planners(self) -> None:
        """Together they keep what a few could. A database's catalog counts as some plans."""
        planners, catalog = self._other_planners, _PLANS_PER_CATALOG * len(self.shards.pools.by_dsn)
        size = sum(planner.plan_count + catalog for planner in planners.values())
        while len(planners) > _FEW_PLANNERS and size > _FEW_PLANNERS * MAX_PLANS:
            size -= planners.popitem(last=False)[1].plan_count + catalog

    def _pools_by_shard(self) -> dict[str, Pool]:
        return {name: shard.pool for name, shard in self.shards.by_name.items()}

    async def _shut_down(self) -> None:
        shards = self.shards
        self._lock_watcher.stop()
        for query in list(self.queries):
            query.abort(ClosedError("the executor was closed"))
        shards.pools.refuse_new_connections()
        await shards.tasks.wait()
        await shards.pools.close()
        await shards.store.close()
