"""Gives a call its plan: a cached one if that will do, or else a new one."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from time import monotonic

from asyncexec.catalog.catalog import Catalog, NotRead
from asyncexec.planner.checks.functions import OutOfReach
from asyncexec.planner.cross_checks import CrossChecks
from asyncexec.planner.parameterize.long_arguments import (
    has_long_argument,
    with_long_arguments_written,
)
from asyncexec.planner.parameterize.parameterizer import Parameterizer, PlannedCall, PlanText
from asyncexec.planner.plan_cache import CachedStatement, Key, PlanCache
from asyncexec.planner.planning import Planned, make_plan
from asyncexec.planner.shard_resolver import Attempt, Relisted, ShardResolver
from asyncexec.planner.statements import Parsed, read_statement
from asyncexec.planner.switches import Feature
from asyncexec.planner.tenants import are_kept_apart
from asyncexec.runtime.tasks import together
from asyncexec.runtime.time_slices import TimeSlicer
from asyncexec.sql.parse import too_deep
from asyncexec.topology.common_settings import CommonSettings
from asyncexec.topology.shard import find_shard
from asyncexec.topology.shards import Shards
from asyncexec.topology.single_flight import Reachability

# Finding the cached plan of a statement this short is too quick to be worth a time slice.
_MAX_UNSLICED_CHARS = 2000


class Planner:
    """Owns a catalog and the plans that were made from it.

    All that can take long runs in time slices, so it can be cancelled, and other tasks may run at
    any checkpoint as well as at an `await`.
    """

    def __init__(self, shards: Shards, common_settings: CommonSettings) -> None:
        self.cross_checks = CrossChecks()
        self.catalog = Catalog(shards, monotonic(), common_settings, self.cross_checks.samples)
        self.disabled_rules: frozenset[str] = frozenset()  # for tests
        self._shards = shards
        self._misplaced = self.cross_checks.samples.misplaced
        self._common_settings = common_settings.chosen
        self._cache = PlanCache()
        self._parameterizer = Parameterizer(self._cache)
        self._slicer = TimeSlicer()

    @property
    def expired(self) -> bool:
        return monotonic() - self.catalog.made_at > self._shards.options.refresh_interval

    @property
    def plan_count(self) -> int:
        return len(self._cache)

    def refresh(self, *, keep_plans: bool = False) -> None:
        """Waits for nothing: a statement waits for the shards and the searches that it needs.

        Plans notice most changes themselves.
        """
        self._catch_up()
        self.catalog = self.catalog.renewed(monotonic())
        if not keep_plans:
            self._cache.clear()
            self._parameterizer = Parameterizer(self._cache)
            self._shards.health.distrusted = frozenset()
        for search in self._shards.due_searches(self.catalog.made_at, Reachability()):
            self._shards.single_flight.start(search)

    def forget(self, sql: str, only: tuple[str, ...] | None) -> None:
        self._cache.forget((sql, only))

    async def find_shards(self, names: Sequence[str], attempt: Attempt) -> None:
        """Waits for discovery only if one of them is not known."""
        shards = self._shards
        await shards.discover(attempt.began_at, attempt, names)
        for name in names:
            if name not in shards.by_name:
                for search in shards.searches.keys() & attempt.down.keys():
                    raise attempt.down[search]
                find_shard(shards.by_name, name)

    async def plan(
        self,
        sql: str,
        args: Sequence[object],
        only: tuple[str, ...] | None,
        attempt: Attempt,
        *,
        as_written: bool = False,
    ) -> PlannedCall:
        """Its literals may become parameters, unless the plan is to be shown `as_written`."""
        plan_text: PlanText = partial(self._plan_text, only, attempt)
        plan = plan_text
        if not (as_written or (sql, only) in self._cache):
            plan = partial(self._parameterizer.plan, plan_text=plan_text)
        if len(sql) <= _MAX_UNSLICED_CHARS and not has_long_argument(args):
            return await plan(sql, args)
        return await self._slicer.run(_plan_long_call(plan, sql, args))

    def find(
        self, sql: str, args: Sequence[object], only: tuple[str, ...] | None, attempt: Attempt
    ) -> PlannedCall | None:
        """A kept plan for a short statement. Its files, tenants and times are not looked at."""
        if self.expired:
            return None
        if (sql, only) in self._cache:
            return self._find((sql, only), args, attempt)
        return self._parameterizer.find(
            sql, args, lambda text, values: self._find((text, only), values, attempt)
        )

    async def _plan_text(
        self, only: tuple[str, ...] | None, attempt: Attempt, sql: str, args: Sequence[object]
    ) -> PlannedCall:
        key = sql, only
        while True:
            try:
                call = self._find(key, args, attempt) or await self._slicer.run(
                    self._make(key, args, attempt)
                )
            except RecursionError:
                raise too_deep() from None
            planned = call.planned
            if planned.time_args and not all(arg.is_readable(args) for arg in planned.time_args):
                attempt.reads_times = False
                continue
            if planned.empty_searches and await self._finds_a_tenant(planned, attempt):
                continue
            if not planned.files or await self._files_fit(planned, attempt):
                return call
            self._cache.forget(key)

    def _find(self, key: Key, args: Sequence[object], attempt: Attempt) -> PlannedCall | None:
        self._catch_up()
        statement = self._cache.get(key)
        if statement is None or not statement.resolver.is_current or attempt.down:
            return None
        variant = statement.resolver.variant(statement.resolver.kept(args, attempt), attempt, ())
        planned = self._reusable(statement, variant, attempt)
        return planned and PlannedCall(planned, args, {}, statement.primary_key)

    def _reusable(
        self, statement: CachedStatement, variant: object, attempt: Attempt
    ) -> Planned | None:
        planned = statement.plans.get(variant)
        if planned is None or not attempt.sends_rows_to_shards or attempt.is_exceptional:
            return None
        if planned.probes.outdated or not planned.trusted.isdisjoint(
            self._shards.health.distrusted
        ):
            return None
        if attempt.down and not planned.replaceable_names.isdisjoint(attempt.down):
            return None
        return planned

    async def _make(self, key: Key, args: Sequence[object], attempt: Attempt) -> PlannedCall:
        cached, writable = self._cache.get(key), self._shards.options.writable
        parsed = cached.parsed if cached else read_statement(key[0], writable=writable)
        while True:
            statement = await self._statement(key, parsed, attempt)
            try:
                return await self._resolve_and_plan(key, statement, args, attempt)
            except Relisted:
                continue

    async def _statement(self, key: Key, parsed: Parsed, attempt: Attempt) -> CachedStatement:
        only = key[1]
        if only:
            await self.find_shards(only, attempt)
        self._catch_up()
        cached = self._cache.get(key)
        # Another call may have put back what this one has found stale.
        if cached and (cached.resolver.catalog is self.catalog or not attempt.names_are_fresh):
            return cached
        prunes = Feature.PRUNE_SHARDS not in self.disabled_rules
        resolver = ShardResolver(
            parsed.statement, self.catalog, only, self.cross_checks, prunes=prunes
        )
        return CachedStatement(parsed, resolver)

    async def _resolve_and_plan(
        self, key: Key, statement: CachedStatement, args: Sequence[object], attempt: Attempt
    ) -> PlannedCall:
        resolver = statement.resolver
        while True:
            findings = await resolver.settle(args, attempt)
            self._catch_up()
            common_settings, misplaced = self._common_settings, self._misplaced
            variant = resolver.variant(findings.kept, attempt, findings.failures)
            is_cached = self._cache.get(key) is statement
            if is_cached and (planned := self._reusable(statement, variant, attempt)):
                return PlannedCall(planned, args, findings.failures, statement.primary_key)
            try:
                planned = await make_plan(
                    key,
                    statement.parsed,
                    resolver,
                    findings,
                    args,
                    attempt,
                    descriptions=statement.descriptions,
                    feedback=statement.feedback,
                    disabled_rules=self.disabled_rules,
                )
            except NotRead as unread:
                await resolver.read(unread.shards, attempt, name=unread.name)
                continue
            except OutOfReach:
                if findings.moves_calls or are_kept_apart(resolver.catalog):
                    raise
                resolver.move_calls()
                continue
            self._catch_up()
            lasts = (
                common_settings is self._common_settings
                and misplaced is self._misplaced
                and not attempt.is_exceptional
            )
            if lasts and self._may_keep(key, statement):
                self._cache.keep(key, statement, variant, planned)
            return PlannedCall(planned, args, findings.failures, statement.primary_key)

    def _may_keep(self, key: Key, statement: CachedStatement) -> bool:
        """Not if it was forgotten, or the catalog refreshed, while it was being planned."""
        if self._cache.get(key) is statement:
            return True
        return not statement.plans and statement.resolver.catalog is self.catalog

    def _catch_up(self) -> None:
        """With what the searches and the readings that run by themselves have found."""
        if self.catalog.all_shards is not self._shards.by_name:
            self.catalog = self.catalog.renewed(self.catalog.made_at)
            self._cache.clear()
        if self._common_settings is not self.catalog.common_settings.chosen:
            self._common_settings = self.catalog.common_settings.chosen
            self._cache.clear()
        if self._misplaced is not self.cross_checks.samples.misplaced:
            self._misplaced = self.cross_checks.samples.misplaced
            self._cache.clear()

    async def _finds_a_tenant(self, planned: Planned, attempt: Attempt) -> bool:
        shards, known = self._shards, self._shards.by_name
        due = [
            search
            for search in shards.due_searches(attempt.began_at, attempt)
            if (name := search.names[0]) in planned.empty_searches
            and not shards.pools.get(shards.searches[name].dsn).failing
        ]
        await shards.single_flight.wait(due, attempt)
        return shards.by_name is not known

    async def _files_fit(self, planned: Planned, attempt: Attempt) -> bool:
        """Their columns and their indexes may have changed."""
        store = self._shards.store
        found = await together(attempt.look(store, f.source.table) for f in planned.files)
        self.catalog.files |= {files.source.table: files for files in found}
        return all(a.shape == b.shape for a, b in zip(found, planned.files, strict=True))


async def _plan_long_call(plan: PlanText, sql: str, args: Sequence[object]) -> PlannedCall:
    call = await plan(sql, args)
    return call._replace(args=with_long_arguments_written(call.args, call.planned.parameters))
