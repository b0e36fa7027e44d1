"""Runs one statement, and starts it again after an error that another try may avoid."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Awaitable, Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import NamedTuple

import pyarrow as pa

from asyncexec.errors import (
    ClosedError,
    Deadlock,
    Error,
    PlanError,
    QueryTimeout,
    TornRead,
    UnknownOutcome,
    UnsupportedError,
)
from asyncexec.execution import explain
from asyncexec.execution.output import Outlet
from asyncexec.execution.plan_state import PlanState
from asyncexec.execution.query import Query
from asyncexec.execution.requirements import changes_rows
from asyncexec.nodes import LocalScan, Node
from asyncexec.nodes.select import Select
from asyncexec.planner.planning import Planned
from asyncexec.postgres.metadata_query import Description
from asyncexec.postgres.protocol.guard import GuardFailed
from asyncexec.runtime.stats import QueryStats
from asyncexec.session import crossing_keys, stream_transaction
from asyncexec.session.auditing import audited
from asyncexec.session.each.runner import Each
from asyncexec.session.follow_up import follow_up
from asyncexec.session.planning import Planning
from asyncexec.session.restating import restate
from asyncexec.session.statement_log import StatementLog
from asyncexec.values import types
from asyncexec.values.batch import Batch
from asyncexec.values.feed import Feed
from asyncexec.values.types import Column, Columns

_QUERY_PLAN = (Column("QUERY PLAN", types.TEXT),)
# How often a statement starts again because others were in its way, and its pauses before that.
_MAX_COLLISIONS = 10
_PAUSE_SECONDS = 0.002


class Outcome(NamedTuple):
    """All that a statement gave."""

    columns: Columns
    batches: Sequence[Batch]
    changed_rows: int | None  # None if it is the rows that it returned which count
    failures: dict[str, Error]
    stats: QueryStats


class Portal:
    """A statement with its arguments, which can be run once.

    Either `collect` all its rows, or give it to a `Cursor`. It starts again only while it has
    given no row, and has left nothing written.
    """

    #: Its latest try, for whoever shows progress. None while it is being planned.
    query: Query | None = None
    #: It is shown each plan before that runs, and may refuse it.
    check: Callable[[Planned], None] | None = None
    _next_plan: Node | None = None
    _unfinished: Mapping[str, Error] = MappingProxyType({})
    _collisions = 0
    _effects = 0  # of its transaction's earlier statements
    _admitted = _gave_rows = _noted = _repeatable = _wrote = False

    def __init__(
        self, planning: Planning, data: Feed | None = None, *, first_row_only: bool = False
    ) -> None:
        self._planning = planning
        # Planning may rewrite it.
        query = planning.query
        query = query.origin[0] if isinstance(query, Select) and query.origin else query
        self._text = query if isinstance(query, str) else None
        self._data = data
        self._first_row_only = first_row_only
        # The planning's, or one with the transaction that a stream which writes has begun.
        self._context = planning.context

    async def plan(self) -> Node:
        """One that can be kept, and run later."""
        self._planning.as_written = True
        planning, plan = self._planning, await self._plan()
        plan = planning.planned.watchful_plan if planning.planned else plan
        args = planning.args
        return replace(plan, args=args) if isinstance(plan, Select) and args else plan

    async def look_ahead(self) -> Node:
        """The plan that it will try first, for a client that chooses by it how to run it."""
        self._next_plan = await self._plan(to_run=True)
        return self._next_plan

    async def describe(self, *, verified: bool = False) -> Description:
        """If it is to be `verified`, a shard is asked whether a kept plan still holds."""
        self._planning.as_written = True
        await self._plan()
        if verified and await self._planning.is_stale(self._context):
            await self.restart_after(GuardFailed())
            await self._plan()
        if (description := self.description) is None:
            raise UnsupportedError("only SQL that is planned can be described", sqlstate="0A000")
        return description

    @property
    def description(self) -> Description | None:
        """That of its latest plan, if the planner has made one."""
        if (planned := self._planning.planned) is None:
            return None
        if planned.parsed.explain:
            return Description(tuple(planned.parameters), _QUERY_PLAN)
        return Description(tuple(planned.parameters), planned.columns, planned.origin)

    async def explain(self, *, analyze: bool, render: explain.Render = explain.render) -> str:
        self._planning.as_written = True
        if not analyze:
            return render(PlanState.of(await self._plan()), None)
        while True:
            query = await self.start(measuring=True)
            try:
                async for _ in query.output:
                    pass
                return render(query.root, query.stats)
            except Error as error:
                await self.restart_after(error)
            finally:
                await query.close()

    async def collect(self, outlet: Outlet | None = None) -> Outcome:
        """With an `outlet`, the outcome has only the last rows of a large result."""
        log = StatementLog(self._planning.query)
        try:
            with log.span.inside():
                query, batches = await self._collect(outlet)
        except BaseException as error:
            self._restate(error)
            log.end(error)
            if self._wrote:
                self.fail(error)
            raise
        log.end(None, query.stats)
        columns = query.columns or ()
        changed = None if columns and not query.reports_status else query.affected_rows
        failures = {**query.failures, **self._planning.failures, **query.excused}
        failures = failures and self.restated(failures)
        return Outcome(columns, batches, changed, failures, query.stats)

    async def start(self, *, measuring: bool = False) -> Query:
        """For a reader, who must then `end` it. When `measuring`, EXPLAIN's own plan is run."""
        log = StatementLog(self._planning.query)
        try:
            with log.span.inside():
                plan = await self._plan(to_run=True)
                if not self._planning.explains:
                    await self._begin_own_transaction(plan)
                elif not measuring:
                    plan = await self._explained()
                query = (await self._prepare(plan, streams=not measuring)).start()
        except BaseException as error:
            self._restate(error)
            log.end(error)
            raise
        query.on_end(lambda _: log.end(query.error, query.stats))
        if self._wrote and not (query.runs_user_code or measuring):
            # So that closing it early cannot cut it short.
            try:
                await query.finish()
                if query.error is not None:
                    raise query.error
                await self._note_settings(query)
            except BaseException as error:
                await query.close()
                if not isinstance(error, Error):
                    self.fail(error)
                    raise
                await self.restart_after(error)
                return await self.start()
        return query

    async def confirm(self, query: Query) -> None:
        """For one that has ended. With `LIMIT 0` it ran no statement, and so no guard."""
        if not query.scans.running and await self._planning.is_stale(self._context):
            raise GuardFailed
        await self._note_settings(query)

    async def end(self, *, commit: bool) -> None:
        """Ends its own transaction, if it has one."""
        block, self._context = self._context.block, self._planning.context
        if block is not None and block is not self._context.block:
            try:
                await block.end(commit=commit)
            except Error as error:
                self._restate(error)
                raise
            self._unfinished = block.transaction.unfinished

    async def restart_after(self, error: Error) -> None:
        """Returns if starting again may help; else raises."""
        try:
            block = self._planning.context.block
            is_final = self._gave_rows or isinstance(error, ClosedError | UnknownOutcome)
            if is_final or (block and block.has_failed):
                raise error
            self._context.state.check_usable()
            await self.end(commit=False)
            if crossing_keys.is_violation(error):
                raise await crossing_keys.explain(self._context, error)
            if isinstance(error, TornRead | Deadlock):
                await self._after_a_collision(error)
            else:
                await self._planning.revise(
                    error,
                    wrote=self._wrote,
                    repeatable=self._repeatable,
                    left_nothing=self._left_nothing,
                )
            self._context = context = self._planning.context
            if (block := context.block) and (
                block.has_failed or not block.transaction.phase.is_open
            ):
                raise error
        except BaseException as final:
            self.fail(final)
            raise

    def fail(self, error: BaseException) -> None:
        """For good, so that its transaction cannot commit."""
        self._restate(error)
        block = self._context.block
        if block is not None and (self._wrote or not isinstance(error, ClosedError)):
            block.fail(error, self.query)

    @property
    def planned(self) -> Planned | None:
        """Its latest plan, if the planner has made it."""
        return self._planning.planned

    @property
    def args(self) -> Sequence[object]:
        """Those of its latest plan: the caller's own, and then the lifted literals."""
        return self._planning.args

    @property
    def has_own_transaction(self) -> bool:
        """Whether `start` has begun one, which `end` is to commit."""
        return self._context.block is not self._planning.context.block

    @property
    def failures(self) -> dict[str, Error]:
        """Beside its query's own: of the shards that its plan or its commit did without."""
        return {**self._planning.failures, **self._unfinished}

    def restated(self, failures: dict[str, Error]) -> dict[str, Error]:
        """Copies, since a shard that is down gives one error to many statements."""
        own = {shard: copy(error) for shard, error in failures.items()}
        for error in own.values():
            self._restate(error)
        return own

    def _restate(self, error: BaseException) -> None:
        if isinstance(error, Error) and self._text is not None:
            restate(error, self._text)

    async def _after_a_collision(self, error: TornRead | Deadlock) -> None:
        """Its plan is as good as before. The next try takes the barrier, or waits for its turn."""
        final = error.is_final if isinstance(error, TornRead) else self._context.block is not None
        if (
            final
            or self._collisions == _MAX_COLLISIONS
            or (self.query and self.query.runs_user_code)
        ):
            raise error
        if self._wrote and not await self._left_nothing(error):
            raise error
        pause = _PAUSE_SECONDS * ((1 << self._collisions) - 1) * random.random()
        self._collisions += 1
        await self._planning.in_time(
            asyncio.sleep(pause), "while other transactions were in its way"
        )

    async def _plan(self, *, to_run: bool = False) -> Node:
        planning = self._planning
        if self._next_plan is not None:
            plan, self._next_plan = self._next_plan, None
            return plan
        if not self._admitted:
            self._admitted = True
            if turn := planning.admit():
                await turn
            if settling := planning.settle_session_calls():
                await self._or_fail(settling)
        while True:
            try:
                plan = await planning.plan()
            except Error as error:
                await self.restart_after(error)
                continue
            overlaps = planning.planned is not None and not planning.planned.draws.are_apart
            if not (overlaps and to_run and (not planning.explains or self._analyzes)):
                break
            await self._or_fail(planning.set_sequences_apart())
        if self.check is not None and planning.planned is not None:
            self.check(planning.planned)
        # A partial answer can do without a busy shard.
        if to_run and not self._context.partial and (not planning.explains or self._analyzes):
            if backlog := planning.backlog_wait(plan):
                await backlog
        return plan

    async def _note_settings(self, query: Query) -> None:
        if self._planning.context.change_setting is not None and not self._noted:
            self._noted = True
            await self._or_fail(self._planning.note_settings(query))

    async def _or_fail(self, work: Awaitable[None]) -> None:
        """For what no other try would do better."""
        try:
            await work
        except Error as error:
            self.fail(error)
            raise

    @property
    def _analyzes(self) -> bool:
        planned = self._planning.planned
        return planned is not None and planned.parsed.analyze

    async def _explained(self) -> Node:
        lines = (await self.explain(analyze=self._analyzes)).split("\n")
        return LocalScan(pa.table({_QUERY_PLAN[0].name: lines}))

    async def _collect(self, outlet: Outlet | None) -> tuple[Query, list[Batch]]:
        planning = self._planning
        if outlet is not None:
            outlet = partial(self._give, outlet)
        while True:
            plan = await self._plan(to_run=True)
            if planning.explains:
                plan = await self._explained()
            query = await self._prepare(plan, first_row_only=self._first_row_only)
            # Hand-written SQL may call anything, so its transaction ends if it is cancelled.
            if planning.planned is None and self._context.block is not None:
                self._wrote = True
            try:
                batches = await query.collect(outlet)
                await self.confirm(query)
                return query, batches
            except Error as error:
                await self.restart_after(error)

    def _give(self, outlet: Outlet, batch: Batch) -> Awaitable[None]:
        self._gave_rows = True
        return outlet(batch)

    async def _prepare(
        self, plan: Node, *, first_row_only: bool = False, streams: bool = False
    ) -> Query:
        planning, context = self._planning, self._context
        planned, block = planning.planned, context.block
        writes = context.options.writable and changes_rows(plan)
        # In a user's transaction, a query that calls a function which writes cannot be cut short.
        calls = bool(planning.context.block and planned and planned.may_write)
        if writes and planned and planning.context.is_read_only:
            command = planned.plan.command.upper().replace("SELECT", "SELECT FOR UPDATE")
            message = f"cannot execute {command} in a read-only transaction"
            self.fail(refusal := PlanError(message, sqlstate="25006"))
            raise refusal
        if block is not None:
            await planning.in_time(
                block.make_way(writes=writes or calls), "behind other statements"
            )
            self._effects = block.transaction.effects
        if planning.each:
            each = Each(context, str(planning.query), planning.args)
            query = await each.start(planning.shards, self._new_query, planning.deadline)
        elif writes and context.partial:
            raise PlanError("a statement that writes or locks rows cannot be partial")
        else:
            checked = plan
            if planned is None or planned.may_write or planned.parsed.writes:
                checked = await planning.in_time(audited(plan, context, planning.shards, planned))
            writes |= checked is not plan
            query = self._new_query(
                checked, context.partial, first_row_only and not (writes or calls), streams
            )
        self._wrote = calls or (query.writes and writes)
        self._repeatable = query.repeatable
        if planned:
            follow_up(query, planned, context)
        return query

    def _new_query(
        self, plan: Node, partial: bool, first_row_only: bool = False, streams: bool = False
    ) -> Query:
        planning, context, block = self._planning, self._context, self._context.block
        context.state.check_usable()
        self.query = query = Query(
            plan,
            planning.environment(self._data),
            args=planning.args,
            deadline=planning.deadline,
            partial=partial,
            atomic=context.is_atomic,
            transaction=block.transaction if block else None,
            first_row_only=first_row_only,
            streams=streams,
        )
        context.state.queries.add(query)
        if block is not None:
            block.watch(query)
            # Nobody may be there to hear of its failure.
            if query.writes and query.runs_user_code:
                query.on_end(lambda error: block.fail(error, query) if error else None)
        return query

    async def _begin_own_transaction(self, plan: Node) -> None:
        planning, context = self._planning, self._context
        if planning.each and Each(context, str(planning.query), planning.args).is_non_atomic:
            return
        if context.block is None:
            shard_of = planning.environment().shard_of
            if await planning.in_time(stream_transaction.is_needed(plan, context, shard_of)):
                block = stream_transaction.begin(plan, context, shard_of)
                self._context = context._replace(block=block)

    async def _left_nothing(self, error: Error) -> bool:
        """Whether a write that has failed was rolled back whole, and can be sent again."""
        if isinstance(error, QueryTimeout) or (self._data and not self._data.can_be_read_again):
            return False
        if (block := self._context.block) is None:
            before_any_commit = isinstance(error, GuardFailed | TornRead)
            return self._context.is_atomic or before_any_commit
        await self._planning.in_time(block.transaction.settle(), "while it was being stopped")
        return block.transaction.effects == self._effects
