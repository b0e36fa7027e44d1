"""One call of the executor: from a plan or SQL to a running query."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar
from weakref import WeakSet

import pyarrow as pa

from asyncexec import explain
from asyncexec.catalog.health import Silent, Spare
from asyncexec.catalog.inquiries import Contacts, Inquiries
from asyncexec.catalog.shards import Shard, Shards, UnknownShard, find_shard
from asyncexec.errors import (
    ClosedError,
    Error,
    PlanError,
    QueryTimeout,
    ShardError,
    ShardUnavailable,
    StaleCatalog,
)
from asyncexec.nodes import Append, ForeignScan, Limit, LocalScan, Node
from asyncexec.nodes.direct import DirectRun
from asyncexec.nodes.labelled import Labelled
from asyncexec.nodes.query import Deadline, Environment, Query
from asyncexec.nodes.select import Select
from asyncexec.nodes.sites import Site
from asyncexec.planner.planner import Planned, Planner
from asyncexec.planner.survey import Attempt
from asyncexec.postgres.retries import SnapshotLost
from asyncexec.values.batch import Batch

T = TypeVar("T")

_NO_SUCH_DATABASE = "3D000"
# What a statement can raise once a table, a schema or a database has changed under its plan.
_STALE_STATES = ("42", "0A000", _NO_SUCH_DATABASE, "3F000")
# A function, a type or a schema is missing.
_UNDEFINED_STATES = ("42883", "42704", "3F000")
# A refusal that waiting will not cure: a wrong user, password or database.
_MISCONFIGURED_STATES = ("28", _NO_SUCH_DATABASE)
_UNTRANSLATABLE = "22P05"
# A migration that rolls through the shards can overtake one call several times.
_MAX_REFRESHES = 12
_MAX_RESTARTS = 2
_MAX_LISTED_SHARDS = 20


class Shared:
    """What an executor shares with those that `only` makes of it."""

    def __init__(self, shards: Shards) -> None:
        self.shards = shards
        self.planner = Planner(shards)
        # All that closing has to stop.
        self.queries: WeakSet[Query | DirectRun | Inquiries] = WeakSet([shards.inquiries])
        self.loop: asyncio.AbstractEventLoop | None = None
        self.closing: asyncio.Task[None] | None = None
        self.undiscovered = bool(shards.options.discover)

    def check_usable(self) -> None:
        if self.closing is not None:
            raise ClosedError("the executor is closed")
        self.loop = self.loop or asyncio.get_running_loop()
        if self.loop is not asyncio.get_running_loop():
            raise ClosedError("the executor belongs to another event loop; connect on this one")

    async def refresh(self, since: float) -> None:
        """A search that fails keeps its shards and is raised, except that of `connect`."""
        self.check_usable()
        connecting, contacts = self.undiscovered, Contacts()
        self.planner.refresh()
        await self.shards.discover(since, contacts)
        self.undiscovered = False
        for error in contacts.down.values():
            if not connecting or (error.sqlstate or "").startswith(_MISCONFIGURED_STATES):
                raise error

    def view(self, only: Sequence[str] | None) -> Mapping[str, Shard]:
        everything = self.shards.by_name
        return everything if only is None else {name: find_shard(everything, name) for name in only}


class Call:
    def __init__(
        self,
        shared: Shared,
        only: tuple[str, ...] | None,
        query: Node | str,
        args: Sequence[object],
        timeout: float | None,
        partial: bool,
    ) -> None:
        if not isinstance(query, Node | str):
            raise PlanError(f"a query is a plan or SQL, not {type(query).__name__}")
        self.on_each_shard = self.first_row_only = False
        self._shared = shared
        self._only = only
        self._query = query
        self._args = args
        self._timeout = timeout
        self._partial = partial
        self._deadline: Deadline | None = None
        self.failures: Mapping[str, Error] = {}  # of the shards that the plan does without
        self._attempt = Attempt(partial=partial)
        self._planned: Planned | None = None
        self._restarts = 0
        self._cured: list[str] = []  # the errors after which the catalog was refreshed

    async def plan(self) -> Node:
        plan, _ = await self._plan()
        return replace(plan, args=self._args) if isinstance(plan, Select) and self._args else plan

    async def start(self, *, unwrap_explain: bool = False) -> Query:
        return await self._start(*await self._plan(), unwrap_explain)

    async def collect(self) -> tuple[Query | DirectRun, list[Batch]]:
        while True:
            plan, analyze = await self._plan()
            query: Query | DirectRun
            environment = self._environment()
            plain = analyze is None and not (self._partial or self._deadline)
            spares: Sequence[Spare] = ()
            if plain and (direct := DirectRun.of(plan, environment, self._args)):
                self._shared.check_usable()
                self._shared.queries.add(query := direct)
                if self.first_row_only:
                    direct.want_first_row_only()
                spares = self._spares
            else:
                query = await self._start(plan, analyze, False)
            try:
                if spares:
                    async with self._shared.shards.health.watching(spares):
                        batches = await query.collect()
                else:
                    batches = await query.collect()
            except Error as error:
                await self.recover(error)
            else:
                query.failures.update(self.failures)
                return query, batches

    async def _start(self, plan: Node, analyze: bool | None, unwrap_explain: bool) -> Query:
        if analyze is not None and not unwrap_explain:
            lines = (await self.explain(analyze)).split("\n")
            plan = LocalScan(pa.table({"QUERY PLAN": lines}))
        if self.first_row_only and not unwrap_explain:
            plan = Limit(plan, 1)
        self._shared.check_usable()
        query = Query(
            plan,
            self._environment(),
            args=self._args,
            deadline=self._deadline,
            partial=self._partial,
        )
        self._shared.queries.add(query)

        def give_up(silence: Error) -> None:
            if query.columns is None:  # else rows may have been read, and it cannot start again
                query.abort(silence)

        for watch in self._shared.shards.health.watch(self._spares, give_up):
            query.supervisor.add_done_callback(watch.end)
        return query

    @property
    def _spares(self) -> Sequence[Spare]:
        return self._planned.watched if self._planned else ()

    async def explain(self, analyze: bool) -> str:
        if not analyze:
            return explain.render(Site.of((await self._plan())[0]), None)
        while True:
            query = await self.start(unwrap_explain=True)
            try:
                async for _ in query.output:
                    pass
                return explain.render(query.root, query.stats)
            except Error as error:
                await self.recover(error)
            finally:
                await query.close()

    async def recover(self, error: Error) -> None:
        """Return if starting again may help; else raise `error`."""
        is_sql = isinstance(self._query, str) and not self.on_each_shard
        if isinstance(error, UnknownShard):
            cured = bool(self._shared.shards.options.discover) and self._refresh_for(error)
        else:
            cured = is_sql and (self._is_stale(error) or self._can_work_around(error))
        if not cured:
            views = self._planned.plan.expanded_views if self._planned else ()
            if error.sqlstate == "42501" and views and isinstance(error, ShardError):
                error.hint = (
                    f'The view "{views[0]}" spans shards, so it is expanded, '
                    "which needs privileges on its tables."
                )
            raise error

    def _is_stale(self, error: Error) -> bool:
        is_syntax = error.position is not None and error.shard is None
        if is_syntax or not (error.sqlstate or "").startswith(_STALE_STATES):
            return False
        self._attempt.reads_every_shard |= error.sqlstate in _UNDEFINED_STATES
        return self._refresh_for(error)

    def _refresh_for(self, error: Error) -> bool:
        """Unless that has failed to cure the same error before."""
        planner, attempt, planned = self._shared.planner, self._attempt, self._planned
        repeated = error.message in self._cured and not isinstance(error, StaleCatalog)
        if repeated or len(self._cured) >= _MAX_REFRESHES:
            return False
        if isinstance(self._query, str):
            planner.forget(self._query, self._only)
        attempt.shards_are_listed = False
        if not self._cured and planned and planned.catalog_made_at < planner.catalog.made_at:
            self._cured.append("")  # under load, the first call to notice refreshes for the rest
            return True
        self._cured.append(error.message)
        self._shared.check_usable()
        planner.refresh(keep_plans=True)
        attempt.names_are_fresh = True
        return True

    def _can_work_around(self, error: Error) -> bool:
        """By planning without the shard. The planner raises the error again if it cannot."""
        shards, attempt, planned = self._shared.shards, self._attempt, self._planned
        shard = shards.by_name.get(error.shard or "")
        if shard is None or shard.name in attempt.down:
            return False
        if planned and planned.volatile and shards.options.writable:
            return False  # it may have written
        if error.sqlstate == _UNTRANSLATABLE and attempt.sends_rows_to_shards:
            attempt.sends_rows_to_shards = False  # its encoding lacks another shard's character
            return True
        if isinstance(error, Silent):
            return True
        if isinstance(error, SnapshotLost) and self._restarts < _MAX_RESTARTS:
            self._restarts += 1  # only a connection is lost, so the shard stays in
            return True
        if isinstance(error, ShardUnavailable):
            shards.health.distrust(shard.pool)
            lost = [name for name, other in shards.by_name.items() if other.pool is shard.pool]
            attempt.note_failure(lost, error)
            return True
        relied_on = self._partial and planned and shard.name in planned.plan.relies_on
        if relied_on and isinstance(error, ShardError):
            attempt.note_failure([shard.name], error)
            return len(attempt.down) <= _MAX_REFRESHES  # the fault may be the statement's
        return False

    async def _plan(self) -> tuple[Node, bool | None]:
        """With whether it is EXPLAIN ANALYZE; None if it is no EXPLAIN."""
        shared = self._shared
        shared.check_usable()
        if self._timeout is not None and self._deadline is None:
            self._deadline = Deadline(self._timeout)
        if shared.planner.expired:
            shared.planner.refresh()
        while True:
            try:
                return await self._in_time(self._plan_once())
            except Error as error:
                await self.recover(error)

    async def _plan_once(self) -> tuple[Node, bool | None]:
        query, planner = self._query, self._shared.planner
        self._planned = None
        if isinstance(query, str) and not self.on_each_shard:
            planned, self.failures = await planner.plan(
                query, self._args, self._only, self._attempt
            )
            self._planned = planned
            return planned.plan, planned.parsed.analyze if planned.parsed.explain else None
        if self._only:
            await planner.find_shards(self._only, self._attempt)
        if isinstance(query, str):
            names = await self._every_shard()
            return Append([Labelled(ForeignScan(name, query, self._args)) for name in names]), None
        sites = list(Site.of(query).walk())
        if self._args and not any(isinstance(site.node, Select) for site in sites):
            raise PlanError("this plan takes no arguments; give a ForeignScan its own `args`")
        scans = [site.node for site in sites if isinstance(site.node, ForeignScan)]
        if self._shared.undiscovered and self._only is None:
            await self._shared.shards.discover(planner.catalog.made_at, self._attempt)
            self._shared.undiscovered = False
        if self._shared.shards.searches and self._only is None:
            named = {scan.shard for scan in scans} - self._shared.shards.outside.keys()
            if named:
                await planner.find_shards(sorted(named), self._attempt)
        environment = self._environment()
        for scan in scans:
            environment.shard_of(scan)
        return query, None

    async def _every_shard(self) -> Mapping[str, Shard]:
        shards = self._shared.shards
        if self._only is None:
            await shards.discover(self._shared.planner.catalog.made_at, self._attempt)
            self.failures = {name: self._attempt.down[name] for name in shards.blind_searches}
            if self.failures and not (self._partial and shards.by_name):
                raise next(iter(self.failures.values()))
        return self._shared.view(self._only)

    async def _in_time(self, work: Awaitable[T]) -> T:
        if self._deadline is None:
            return await work
        self._attempt.awaited.clear()
        try:
            async with asyncio.timeout(self._deadline.remaining):
                return await work
        except TimeoutError:
            message = f"the query timed out after {self._timeout:g} s, while it was being planned"
            if awaited := sorted(set(self._attempt.awaited)):
                more = len(awaited) - _MAX_LISTED_SHARDS
                message += f", waiting for {', '.join(awaited[:_MAX_LISTED_SHARDS])}"
                message += f" and {more} more" if more > 0 else ""
            raise QueryTimeout(message, sqlstate="57014") from None

    def _environment(self) -> Environment:
        shards = self._shared.shards
        evaluator = shards.options.evaluator
        named: Mapping[str, Shard] = shards.outside
        if isinstance(evaluator, str) and evaluator in shards.by_name:
            named = {evaluator: shards.by_name[evaluator]}
        view = self._planned.shards if self._planned else self._shared.view(self._only)
        return Environment(view, shards.options, shards.tasks, named)
