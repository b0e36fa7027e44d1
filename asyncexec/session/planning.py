"""Gets one statement its plan: in time, and again after an error that another plan may avoid."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from time import monotonic
from types import MappingProxyType
from typing import TypeVar

from asyncexec.errors import Error, QueryTimeout, ShardTimeout, listed
from asyncexec.execution.environment import Environment
from asyncexec.execution.query import Query
from asyncexec.execution.requirements import requirements_of
from asyncexec.nodes import Node
from asyncexec.nodes.select import Select
from asyncexec.planner.checks.functions import TakesLocks
from asyncexec.planner.planning import Planned
from asyncexec.planner.shard_resolver import Attempt
from asyncexec.postgres.protocol.guard import GuardFailed
from asyncexec.runtime.deadline import Deadline
from asyncexec.session import drawing, user_plans
from asyncexec.session.context import StatementContext
from asyncexec.session.each.runner import Each
from asyncexec.session.functions import advisory, sequences, set_config
from asyncexec.session.functions.calls import Calls, calls_in
from asyncexec.session.replan_policy import ReplanPolicy, may_be_from_a_stale_plan
from asyncexec.session.staleness import is_stale
from asyncexec.session.statement import Statement
from asyncexec.topology.shard import Shard
from asyncexec.values.feed import Feed

T = TypeVar("T")


class Planning:
    """Keeps what the statement has learnt from one try to the next, and its deadline."""

    # Defaults, which most statements never change.
    as_written = False  # the plan is to be shown or described, so nothing is lifted
    deadline: Deadline | None = None
    planned: Planned | None = None  # unless it runs SQL that the planner does not see
    explains = False  # the statement is an EXPLAIN of that plan
    failures: Mapping[str, Error] = MappingProxyType({})  # of shards that the plan does without
    _policy: ReplanPolicy | None = None
    _interleavings = 0

    def __init__(
        self, context: StatementContext, statement: Statement, args: Sequence[object]
    ) -> None:
        self.context = context
        self.query = statement.query
        self.args = self._own_args = args  # a plan may take lifted literals after the caller's own
        self.each = statement.each
        self._attempt = Attempt(
            settings=context.settings, partial=context.partial, partitions=context.partitions
        )

    @property
    def shards(self) -> Mapping[str, Shard]:
        return self.planned.shards if self.planned else self.context.view()

    def environment(self, data: Feed | None = None) -> Environment:
        shards = self.context.shards
        evaluator = self.context.settings.locks_on or shards.options.evaluator
        evaluators: Mapping[str, Shard] = shards.outside
        if isinstance(evaluator, str) and evaluator in shards.by_name:
            evaluators = {evaluator: shards.by_name[evaluator]}
        drawn, options = self.context.drawn, shards.options
        reach = drawn and self.planned and self.planned.draws.reach
        if self.context.fetch_size is not None and options.fetch_size is None:
            options = replace(options, fetch_size=self.context.fetch_size)
        return Environment(
            self.shards,
            options,
            shards.tasks,
            evaluators,
            shards.store,
            self._attempt.files,
            data,
            shards.budget,
            self.context.settings,
            self.context.notices,
            partial(drawn.watch, reach=reach) if drawn and reach else None,
        )

    def admit(self) -> Awaitable[None] | None:
        """Starts the clock. Gives what to await, if its turn has not come."""
        state, timeout = self.context.state, self.context.timeout
        state.check_usable()
        if timeout is not None:
            self.deadline = Deadline(timeout)
        if (planner := self.context.planner).expired:
            planner.refresh()  # which waits for nothing
        return None if state.admission.try_enter() else self._wait_for_a_turn()

    def settle_session_calls(self) -> Awaitable[None] | None:
        """Once, before the first try. Gives what to await, if it calls such as `lastval`."""
        if self.each or not isinstance(self.query, str) or not (calls := calls_in(self.query)):
            return None
        return self.in_time(self._settle(calls, self.query))

    async def note_settings(self, query: Query) -> None:
        """Tells the session of those that a planned query has changed. It must have ended."""
        kept, args = self.query, self._own_args
        if isinstance(kept, Select) and kept.origin:
            args, kept = args if kept.args is None else kept.args, kept.origin[0]
        if isinstance(kept, str) and not self.each and not self.explains:
            await self.in_time(set_config.follow(self.context, query, kept, args))

    def plan(self) -> Awaitable[Node]:
        """One try."""
        context = self.context
        plan = self._plan_without_the_slow if context.partial else self._plan
        return self.in_time(self._within_the_transaction(plan) if context.block else plan())

    async def set_sequences_apart(self) -> None:
        """For a plan whose sequences overlap. The next `plan` finds them apart, or tries again."""
        assert self.planned is not None
        self._interleavings += 1
        work = drawing.set_apart(self.context, self.planned.draws, tries=self._interleavings)
        try:
            await self.in_time(work, "while its sequences were being set up")
        finally:
            self._forget()

    def backlog_wait(self, plan: Node) -> Awaitable[None] | None:
        """What to await, if its scans would now only add to a queue."""
        admission, block, shards = self.context.state.admission, self.context.block, self.shards
        names = {
            shards[name].pool: name for name in requirements_of(plan).first_shards if name in shards
        }
        if pool := admission.busiest(names, block.transaction if block else None):
            return self.in_time(admission.wait_for_backlog(pool), f"waiting for {names[pool]}")
        return None

    async def revise(
        self,
        error: Error,
        *,
        wrote: bool,
        repeatable: bool,
        left_nothing: Callable[[Error], Awaitable[bool]],
    ) -> None:
        """Returns if the next `plan` may avoid `error`; else raises.

        `left_nothing` tells whether a write that has failed was rolled back whole.
        """
        kept, planned = self.query, self.planned
        if isinstance(kept, Select) and kept.origin and isinstance(error, GuardFailed):
            if await left_nothing(error):  # a plan that the user kept goes back to its SQL
                self.query, only = kept.origin
                self.context = self.context._replace(only=only)
                self._own_args = self._own_args if kept.args is None else kept.args
        if self._policy is None:
            context = self.context
            self._policy = ReplanPolicy(
                context.shards, context.planner, self._attempt, self._forget
            )
        if self.each or not isinstance(self.query, str):
            self._policy.for_a_plan(error, repeatable=repeatable)
            return
        undone = not (wrote or (planned and planned.may_write)) or await left_nothing(error)
        if planned and undone and may_be_from_a_stale_plan(error, planned):
            error = GuardFailed() if await self.is_stale(self.context, error.shard) else error
        self._policy.for_sql(error, planned, undone=undone)

    async def is_stale(self, context: StatementContext, suspect: str | None = None) -> bool:
        """`context` has the transaction in which the plan ran."""
        if self.planned is None:
            return False
        return await self.in_time(is_stale(self.planned, context, suspect))

    def in_time(
        self, work: Awaitable[T], doing: str = "while it was being planned"
    ) -> Awaitable[T]:
        return work if self.deadline is None else self._until(self.deadline, work, doing)

    async def _until(self, deadline: Deadline, work: Awaitable[T], doing: str) -> T:
        self._attempt.awaited.clear()
        try:
            async with asyncio.timeout(deadline.remaining):
                return await work
        except TimeoutError:
            message = f"the query timed out after {deadline.timeout:g} s, {doing}"
            if awaited := sorted(set(self._attempt.awaited)):
                message += f", waiting for {listed(awaited)}"
            raise QueryTimeout(message, sqlstate="57014") from None

    async def _settle(self, calls: Calls, sql: str) -> None:
        context = self.context
        if context.block is not None:
            await context.block.make_way(writes=False)
        self.query = await sequences.with_values_written(context, calls, sql, self._own_args)
        self.context = await advisory.placed(context, calls)
        self._attempt.settings = self.context.settings

    async def _wait_for_a_turn(self) -> None:
        state = self.context.state
        await self.in_time(state.admission.enter(), "waiting behind other calls")
        state.check_usable()

    async def _within_the_transaction(self, plan: Callable[[], Awaitable[Node]]) -> Node:
        assert self.context.block is not None
        self.context.block.check_open()
        with self.context.lending():
            return await plan()

    def _forget(self) -> None:
        if isinstance(self.query, str):
            self.context.planner.forget(self.query, self.context.only)
        if self.planned and self.planned.plan.origin:
            self.context.planner.forget(*self.planned.plan.origin)

    async def _plan_without_the_slow(self) -> Node:
        """Shards that keep it waiting for half the time left are left out, unless all do."""
        attempt = self._attempt
        while self.deadline is not None:
            try:
                async with asyncio.timeout(self.deadline.remaining / 2):
                    return await self._plan()
            except TimeoutError as error:
                if isinstance(error, Error):
                    raise
            shards = self.context.view()
            slow = {shards[name].pool for name in attempt.awaited if name in shards}
            lost = [name for name, shard in shards.items() if shard.pool in slow]
            attempt.awaited.clear()
            if not lost or {*lost, *attempt.down} >= shards.keys():
                break
            attempt.note_failure(lost, ShardTimeout.of(lost[0], self.deadline.timeout))
        return await self._plan()

    async def _plan(self) -> Node:
        context, query, attempt = self.context, self.query, self._attempt
        self.planned, planner = None, context.planner
        if isinstance(query, str) and not self.each:
            try:
                planned, self.args, self.failures, _ = await planner.plan(
                    query, self._own_args, context.only, attempt, as_written=self.as_written
                )
            except TakesLocks as taken:
                self.context = await advisory.at_home(context, taken.functions)
                return await self._plan()
            self.planned, self.explains = planned, planned.parsed.explain
            # What comes while it runs need not be in its answer, which could else never end.
            is_fresh = planned.catalog_made_at >= attempt.began_at and self._policy
            return planned.plan if is_fresh and not attempt.down else planned.watchful_plan
        if context.only:
            await planner.find_shards(context.only, attempt)
        if isinstance(query, str):
            return Each(context, query, self.args).plan(await self._every_shard())
        uses = await user_plans.check(query, self.args, context, attempt)
        environment = self.environment()
        for use in uses:
            environment.shard_of(use)  # which refuses a name that is not known
        return query

    async def _every_shard(self) -> Mapping[str, Shard]:
        context, shards = self.context, self.context.shards
        if context.only is None:
            # It must not pass over a tenant that is newer than the catalog.
            await shards.discover(monotonic(), self._attempt)
            down = self._attempt.down
            self.failures = {name: down[name] for name in shards.searches if name in down}
            if self.failures and not (context.partial and shards.by_name):
                raise next(iter(self.failures.values()))
        return context.view()
