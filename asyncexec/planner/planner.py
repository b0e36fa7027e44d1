"""Plans statements, and remembers the plans."""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import NamedTuple

from asyncexec.catalog.catalog import Catalog, NotRead
from asyncexec.catalog.shards import Shard, Shards, UnknownShard
from asyncexec.errors import StaleCatalog, UnsupportedError
from asyncexec.nodes.select import Select
from asyncexec.planner import drift, tenants
from asyncexec.planner.binder import bind
from asyncexec.planner.bound import SHARD, Bound
from asyncexec.planner.context import Context
from asyncexec.planner.guards import guard
from asyncexec.planner.reduce import Reducer
from asyncexec.planner.rules.prune_shards import Kept, Pruner
from asyncexec.planner.statements import Parsed, read_statement
from asyncexec.postgres.errand import Description
from asyncexec.sql.parse import check_text, too_deep
from asyncexec.sql.tree import walk

MAX_KEPT_PLANS = 1024
MAX_KEPT_CHARS = 4 << 20
_MAX_PLANS_OF_ONE_STATEMENT = 64
_MAX_INLINE_CHARS = 10_000


class Planned(NamedTuple):
    plan: Select
    parsed: Parsed


@dataclass
class _Entry:
    """One statement, with a plan for each set of shards that its arguments have left."""

    parsed: Parsed
    catalog: Catalog
    pruner: Pruner | None
    plans: dict[object, Select] = field(default_factory=dict)
    descriptions: dict[str, Description] = field(default_factory=dict)


class Planner:
    def __init__(self, shards: Shards) -> None:
        self.catalog = Catalog(shards)
        self.disabled_rules: frozenset[str] = frozenset()  # for tests
        self._shards = shards
        self._entries: OrderedDict[tuple[str, object], _Entry] = OrderedDict()
        self._kept_chars = self._kept_plans = 0
        self._refreshing = asyncio.Lock()

    @property
    def expired(self) -> bool:
        return monotonic() - self.catalog.made_at > self._shards.options.refresh_interval

    async def refresh(self, *, since: float, keep_plans: bool = False) -> None:
        """Unless it has been done `since` that moment. Plans notice most changes themselves."""
        async with self._refreshing:
            if self.catalog.made_at <= since:
                before, started = self._shards.by_name, monotonic()
                await self._shards.discover()
                self.catalog = Catalog(self._shards)
                self.catalog.made_at = started
                if not keep_plans or self._shards.by_name is not before:
                    self._entries.clear()
                    self._kept_chars = self._kept_plans = 0

    def forget(self, sql: str, restriction: object) -> None:
        if entry := self._entries.pop((sql, restriction), None):
            self._kept_chars -= len(sql) * len(entry.plans)
            self._kept_plans -= len(entry.plans)

    async def plan(
        self,
        sql: str,
        args: Sequence[object],
        shards: Mapping[str, Shard],
        restriction: object,
        *,
        partial: bool = False,
        names_are_fresh: bool = True,
    ) -> Planned:
        key = (sql, restriction)
        try:
            entry = self._entries.get(key) or await self._begin(sql, shards, names_are_fresh)
            kept = entry.pruner.kept(args) if entry.pruner else ()
            if entry.pruner and entry.pruner.unknown_names:
                entry.pruner.unknown_names.clear()
                if self._shards.options.discover and not names_are_fresh:
                    raise UnknownShard("_shard is compared with a name that is not known")
            if (plan := entry.plans.get((kept, partial))) is None:
                plan = await self._plan(entry, kept, shards, partial, args)
                self._keep(key, entry, (kept, partial), plan)
            elif key in self._entries:
                self._entries.move_to_end(key)
        except RecursionError:
            raise too_deep() from None
        return Planned(plan, entry.parsed)

    def _keep(self, key: tuple[str, object], entry: _Entry, variant: object, plan: Select) -> None:
        self.forget(*key)
        if len(entry.plans) >= _MAX_PLANS_OF_ONE_STATEMENT + len(entry.catalog.all_shards):
            entry.plans.clear()
            entry.descriptions.clear()
        entry.plans[variant] = plan
        if entry.catalog is self.catalog or entry.catalog.all_shards is self._shards.by_name:
            self._entries[key] = entry
            self._kept_chars += len(key[0]) * len(entry.plans)
            self._kept_plans += len(entry.plans)
        while len(self._entries) > 1 and (
            self._kept_plans > MAX_KEPT_PLANS or self._kept_chars > MAX_KEPT_CHARS
        ):
            self.forget(*next(iter(self._entries)))

    async def _begin(self, sql: str, shards: Mapping[str, Shard], names_are_fresh: bool) -> _Entry:
        writable = self._shards.options.writable
        if len(check_text(sql)) > _MAX_INLINE_CHARS:
            parsed = await asyncio.to_thread(read_statement, sql, writable=writable)
        else:
            parsed = read_statement(sql, writable=writable)
        if not shards:
            raise UnknownShard("there are no shards to run SQL on")
        catalog = self.catalog
        await catalog.read(
            (f["relname"] for kind, f in walk(parsed.query) if kind == "RangeVar"), shards
        )
        while True:
            try:
                bound = bind(parsed.query, catalog, shards)
                break
            except NotRead as unread:  # a table of a view
                await catalog.read(unread.args, shards)
        if bound.unknown_function and not names_are_fresh:
            raise StaleCatalog  # it may be an aggregate, or read a table
        pruning = "prune_shards" not in self.disabled_rules
        return _Entry(parsed, catalog, Pruner(bound, catalog) if pruning else None)

    async def _plan(
        self,
        entry: _Entry,
        kept: Sequence[Kept],
        shards: Mapping[str, Shard],
        partial: bool,
        args: Sequence[object],
    ) -> Select:
        bound = bind(entry.parsed.query, entry.catalog, shards, kept)
        drift.check_columns(bound)
        # A fused statement would fail for all its tenants at once.
        disabled = self.disabled_rules | ({"fuse_schemas"} if partial else set())
        context = Context(entry.catalog, shards, bound, disabled, entry.descriptions, args)
        await context.check()
        isolated = context.options.isolated
        if isolated is None and self._shards.are_tenants:
            tenants.refuse_mixing(bound, context.places)
        if bound.opaque_functions and not isolated and not _names_one_shard(bound, shards):
            name = bound.opaque_functions[0]
            raise UnsupportedError(
                f"the function {name}() may read a table, and would see only one shard's rows",
                hint=f'If it reads no sharded table, list "{name}" in trusted_functions '
                "or declare it IMMUTABLE.",
            )
        piece = await Reducer(context).plan(bound.query, context.columns)
        read = {
            shard for source in bound.tables if source.sharded for shard in source.table.relations
        }
        pruned = (
            [name for name in shards if name not in read]
            if any(k is not None for k in kept)
            else []
        )
        return Select(
            context.sharing.enclose(piece.node),
            [column.name for column in context.columns],
            len(context.parameters),
            pruned,
            guard(context),
            [view.name for view in bound.views],
        )


def _names_one_shard(bound: Bound, shards: Mapping[str, Shard]) -> bool:
    """Then that shard's own answer is what was asked for."""
    sharded = [source for source in bound.tables if source.sharded]
    read = {shard for source in sharded for shard in source.table.holders.values()}
    named = all(source.table.named_shard or SHARD in source.used for source in sharded)
    return len(shards) == 1 or (len(read) == 1 and named)
