"""One call of the executor: from a plan or SQL to a running query."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import replace
from time import monotonic
from typing import TypeVar
from weakref import WeakSet

import pyarrow as pa

from asyncexec import explain
from asyncexec.catalog.shards import Shard, Shards, UnknownShard, find_shard
from asyncexec.errors import (
    ClosedError,
    Error,
    PlanError,
    QueryTimeout,
    StaleCatalog,
)
from asyncexec.nodes import Append, ForeignScan, Limit, LocalScan, Node
from asyncexec.nodes.direct import DirectRun
from asyncexec.nodes.labelled import Labelled
from asyncexec.nodes.query import Deadline, Environment, Query
from asyncexec.nodes.select import Select
from asyncexec.nodes.sites import Site
from asyncexec.planner.planner import Planner
from asyncexec.values.batch import Batch

T = TypeVar("T")

# What a statement can raise once a table, a schema or a database has changed under its plan.
_STALE_STATES = ("42", "0A000", "3D000", "3F000")
_MAX_REFRESHES = 2


class Shared:
    """What an executor shares with those that `only` makes of it."""

    def __init__(self, shards: Shards) -> None:
        self.shards = shards
        self.planner = Planner(shards)
        self.queries: WeakSet[Query | DirectRun] = WeakSet()
        self.loop: asyncio.AbstractEventLoop | None = None
        self.closing: asyncio.Task[None] | None = None
        self.undiscovered = bool(shards.options.discover)

    def check_usable(self) -> None:
        if self.closing is not None:
            raise ClosedError("the executor is closed")
        self.loop = self.loop or asyncio.get_running_loop()
        if self.loop is not asyncio.get_running_loop():
            raise ClosedError("the executor belongs to another event loop; connect on this one")

    async def refresh(self, since: float, *, keep_plans: bool = False) -> None:
        self.check_usable()
        await self.planner.refresh(since=since, keep_plans=keep_plans)
        self.undiscovered = False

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
        self._refreshes = 0
        self._views: Sequence[str] = ()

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
            if plain and (direct := DirectRun.of(plan, environment, self._args)):
                self._shared.check_usable()
                self._shared.queries.add(query := direct)
                if self.first_row_only:
                    direct.want_first_row_only()
            else:
                query = await self._start(plan, analyze, False)
            try:
                return query, await query.collect()
            except Error as error:
                await self.recover(error)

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
        return query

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
        """Refresh the catalog and return, if starting again may help; else raise `error`."""
        planned = isinstance(self._query, str) and not self.on_each_shard
        if isinstance(error, UnknownShard):
            curable = bool(self._shared.shards.options.discover)
        else:
            curable = planned and (error.sqlstate or "").startswith(_STALE_STATES)
            curable &= error.position is None or error.shard is not None  # not a syntax error
        if not curable or self._refreshes >= (
            _MAX_REFRESHES if isinstance(error, StaleCatalog) else 1
        ):
            if error.sqlstate == "42501" and self._views:
                error.hint = (
                    f'The view "{self._views[0]}" spans shards, so it is expanded, '
                    "which needs privileges on its tables."
                )
            raise error
        self._refreshes += 1
        if isinstance(self._query, str):
            self._shared.planner.forget(self._query, self._only)
        await self._in_time(self._shared.refresh(monotonic(), keep_plans=True))

    async def _plan(self) -> tuple[Node, bool | None]:
        """With whether it is EXPLAIN ANALYZE; None if it is no EXPLAIN."""
        shared = self._shared
        shared.check_usable()
        if self._timeout is not None and self._deadline is None:
            self._deadline = Deadline(self._timeout)
        if shared.undiscovered or shared.planner.expired:
            await self._in_time(shared.refresh(shared.planner.catalog.made_at))
        while True:
            try:
                return await self._in_time(self._plan_once())
            except Error as error:
                await self.recover(error)

    async def _plan_once(self) -> tuple[Node, bool | None]:
        query, shards = self._query, self._shared.view(self._only)
        if isinstance(query, Node):
            sites = list(Site.of(query).walk())
            if self._args and not any(isinstance(site.node, Select) for site in sites):
                raise PlanError("this plan takes no arguments; give a ForeignScan its own `args`")
            environment = self._environment()
            for site in sites:
                if isinstance(site.node, ForeignScan):
                    environment.shard_of(site.node)
            return query, None
        if self.on_each_shard:
            return Append([Labelled(ForeignScan(name, query, self._args)) for name in shards]), None
        plan, parsed = await self._shared.planner.plan(
            query,
            self._args,
            shards,
            self._only,
            partial=self._partial,
            names_are_fresh=self._refreshes > 0,
        )
        self._views = plan.expanded_views
        return plan, parsed.analyze if parsed.explain else None

    async def _in_time(self, work: Awaitable[T]) -> T:
        if self._deadline is None:
            return await work
        try:
            async with asyncio.timeout(self._deadline.remaining):
                return await work
        except TimeoutError:
            message = f"the query timed out after {self._timeout:g} s, while it was being planned"
            raise QueryTimeout(message, sqlstate="57014") from None

    def _environment(self) -> Environment:
        shards = self._shared.shards
        evaluator = shards.options.evaluator
        named = (
            {evaluator: shards.by_name[evaluator]} if isinstance(evaluator, str) else shards.outside
        )
        return Environment(self._shared.view(self._only), shards.options, shards.tasks, named)
