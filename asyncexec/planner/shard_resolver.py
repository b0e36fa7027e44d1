"""Finds out which shards a statement needs, and waits for the catalog of those alone."""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from time import monotonic
from typing import NamedTuple

from asyncexec.catalog import declarations
from asyncexec.catalog.catalog import Catalog, NotListed, NotRead, Table
from asyncexec.errors import Error, PlanError, StaleCatalog
from asyncexec.planner import unplaced
from asyncexec.planner.bind.binder import bind
from asyncexec.planner.checks import unions
from asyncexec.planner.cross_checks import CrossChecks
from asyncexec.planner.logical.bound import Bound
from asyncexec.planner.misplaced import MisplacedTables
from asyncexec.planner.pruning import Kept, Pruner
from asyncexec.planner.shard_set import ShardSet, choose_shards, is_anywhere, needed_shards
from asyncexec.planner.workers.request import PartitionRequest
from asyncexec.sql.relations import table_references, written_references
from asyncexec.sql.tree import Tree
from asyncexec.storage.file_set import FileSet
from asyncexec.storage.store import FileStore
from asyncexec.topology.discovery import SearchResult
from asyncexec.topology.session_settings import SessionSettings
from asyncexec.topology.shard import Shard, UnknownShard
from asyncexec.topology.single_flight import Reachability

# How long an executor's first statement waits for the settings of a shard that it does not need.
_COMMON_SETTINGS_SECONDS = 0.25
_NO_SHARDS = "there are no shards to run SQL on, and even a query of files needs one to check it"


@dataclass
class Attempt(Reachability):
    """What a call has learnt from its earlier tries."""

    settings: SessionSettings = field(default_factory=SessionSettings)  # of the call's session
    partial: bool = False
    partitions: PartitionRequest | None = None
    names_are_fresh: bool = False  # the catalog is no older than the call
    shards_are_listed: bool = False  # discovery has been waited for
    reads_every_shard: bool = False  # a type or a function may be on some shards only
    sends_rows_to_shards: bool = True
    reads_times: bool = True  # the executor can read its arguments of date and time types
    gathers_everything: bool = False  # so that PostgreSQL decides what is evaluated
    must_lock_ahead: bool = False  # however many tables it reads
    began_at: float = field(default_factory=monotonic)
    unknown_names: Sequence[str] = ()  # that `_shard` is compared with
    files: dict[str, FileSet] = field(default_factory=dict)

    @property
    def is_exceptional(self) -> bool:
        """Whether it needs a plan of its own, which no other call would want."""
        return self.gathers_everything or self.must_lock_ahead or self.partitions is not None

    async def look(self, store: FileStore, table: str) -> FileSet:
        """Once for each try."""
        if table not in self.files:
            self.files[table] = await store.look(table)
        return self.files[table]


class Relisted(Exception):
    """Discovery has changed the shards, so the resolver must be made anew."""


class Findings(NamedTuple):
    kept: tuple[Kept, ...]
    shard_set: ShardSet
    failures: dict[str, Error]  # of the shards that a partial answer does without
    search_results: Sequence[
        SearchResult
    ]  # of the searches whose new tenants would be in the answer
    moves_calls: bool  # as the statement was bound


class ShardResolver:
    """It is shared by the calls of one statement, so it keeps nothing of theirs."""

    def __init__(
        self,
        statement: Tree,
        catalog: Catalog,
        only: Sequence[str] | None,
        cross_checks: CrossChecks,
        *,
        prunes: bool,
    ) -> None:
        self._cross_checks = cross_checks
        self._misplaced: MisplacedTables | None = None
        self._system_shards: Sequence[Kept] = ()
        self._first_shards: Sequence[Kept] = ()
        self.moves_calls = False  # it is set for good, once a plan has needed it
        self.catalog = catalog
        everything = catalog.all_shards
        self.shards: Mapping[str, Shard] = (
            everything if only is None else {name: everything[name] for name in only}
        )
        self.bound = Bound()
        self._statement = statement
        self._may_grow = only is None and bool(catalog.options.discover)
        self._prunes = prunes
        self._pruner: Pruner | None = None
        self._bound_at: object = None
        self._complete = False
        references = [*table_references(statement)]
        references += written_references(statement)
        self._names = {fields["relname"] for fields in references}
        self._qualifiers = {f.get("catalogname") or f.get("schemaname") for f in references}

    @property
    def is_current(self) -> bool:
        return self._complete or self._bound_at == self._state(())

    def move_calls(self) -> None:
        self.moves_calls, self._complete = True, False

    def kept(self, args: Sequence[object], attempt: Attempt) -> tuple[Kept, ...]:
        # Another call may bind it anew while long arguments are looked through.
        pruner, misplaced, system_shards = self._pruner, self._misplaced, self._system_shards
        first_shards = self._first_shards
        kept = (None,) * len(self.bound.tables) if pruner is None else pruner.kept(args)
        if misplaced is not None:
            kept = misplaced.kept(kept, args)
        if system_shards:
            kept = tuple(one or keep for one, keep in zip(system_shards, kept, strict=True))
        if first_shards and attempt.settings.fills_first_shard:
            kept = tuple(one or keep for one, keep in zip(first_shards, kept, strict=True))
        if pruner is not None and pruner.unknown_names:
            attempt.unknown_names = [*pruner.unknown_names]
            pruner.unknown_names.clear()
            if self.catalog.options.discover and not attempt.names_are_fresh:
                raise UnknownShard("_shard is compared with a name that is not known")
        return kept

    def variant(self, kept: Sequence[Kept], attempt: Attempt, left_out: Iterable[str]) -> object:
        """Equal for calls that can share a plan. More of the catalog may show more views."""
        shape = len(self.bound.views), self.moves_calls
        return shape, kept, attempt.partial, attempt.reads_times, *left_out

    async def settle(self, args: Sequence[object], attempt: Attempt) -> Findings:
        await self._look_for_named_tenants(attempt)
        named = [shard for name in self._qualifiers if (shard := self.shards.get(name or ""))]
        for fetch in self.catalog.due_fetches(self._names, named, attempt):
            self.catalog.shards.single_flight.start(fetch)
        while True:
            try:
                if findings := await self._advance(args, attempt):
                    return findings
            except NotListed as unlisted:
                files = await attempt.look(self.catalog.shards.store, unlisted.table)
                self.catalog.files[unlisted.table] = files
            except NotRead as unread:
                if not await self.read(unread.shards, attempt, name=unread.name, any_one=True):
                    if failure := next(filter(None, map(attempt.down.get, unread.shards)), None):
                        raise failure from None
                    raise

    async def read(
        self, names: Iterable[str], attempt: Attempt, *, name: str = "", any_one: bool = False
    ) -> bool:
        """Whether there was anything to wait for. `name` is one more table to learn of."""
        self._names.update(filter(None, [name]))
        reachable = self.catalog.all_shards | self.catalog.shards.outside
        fetches = self.catalog.due_fetches(self._names, map(reachable.__getitem__, names), attempt)
        if fetches:
            self._ask_for_common_settings(attempt)
            strict = not (any_one or attempt.partial or attempt.reads_every_shard)
            await self.catalog.shards.single_flight.wait(
                fetches, attempt, any_one=any_one, give_up_on_failure=strict
            )
        return bool(fetches)

    async def _advance(self, args: Sequence[object], attempt: Attempt) -> Findings | None:
        """None after it has waited, since the catalog may then say something else."""
        try:
            self._bind(attempt)
        except PlanError as error:
            if error.sqlstate == "42P01" and self._may_grow:
                await self._list_shards(attempt)
                for name in self.catalog.shards.blind_searches:
                    raise attempt.down[name] from None
            if self.shards:
                raise
            raise UnknownShard(_NO_SHARDS) from None
        bound, state, moves_calls = self.bound, self._bound_at, self.moves_calls
        if self._misplaced is not None and await self._sample((), attempt):
            return None
        kept = self.kept(args, attempt)
        needed = needed_shards(bound, kept)
        names = [name for name in self.shards if name in needed]
        search_results: list[SearchResult] = []
        if self._may_grow and (not self.shards or self._may_need_unknown_shards(kept)):
            if not attempt.shards_are_listed and await self._list_shards(attempt):
                return None
            if self.catalog.shards.by_name is not self.catalog.all_shards:
                raise Relisted
            names += self.catalog.shards.blind_searches
            search_results += self.catalog.shards.search_results.values()
        failures = {name: attempt.down[name] for name in names if name in attempt.down}
        if failures and (not attempt.partial or len(failures) == len(names)):
            raise next(iter(failures.values()))
        if not self.shards:
            raise UnknownShard(_NO_SHARDS)
        widely = attempt.reads_every_shard and not needed
        filled = self._filled_on_one_shard(attempt)
        if await self.read(self.shards if widely or filled else needed, attempt):
            return None
        # A replicated table's sequence counts on the first shard, not on whichever answers first.
        calls = bound.block.calls if bound.may_write and not needed else ()
        if any(call.name in ("nextval", "setval") for call in calls):
            if await self.read([*self.shards][:1], attempt, any_one=True):
                return None
        for table in filled:
            for name in attempt.down.keys() & table.unread:
                raise attempt.down[name]
            await unplaced.check_is_on_one_shard(self.catalog, table, attempt.settings)
        if await self._consult(needed, attempt) or self._is_outdated(state, attempt):
            return None
        if self._leaves_out_shards_that_lack_a_table(kept, attempt):
            return None
        shard_set = choose_shards(self.catalog, self.shards, bound, kept, frozenset(attempt.down))
        if self._misplaced is not None:
            shard_set = replace(
                shard_set, tables=[*map(self._misplaced.without_placement, shard_set.tables)]
            )
        if await self._wait_for_common_settings(attempt):
            return None
        if bound.tables:
            declarations.check_spelling(self.catalog, {s.table.name for s in bound.tables})
            declarations.check_distinct(self.catalog, self.shards.values())
        for source in bound.tables:
            declarations.check_table(self.catalog, source.table)
        if bound.unknown_function and not attempt.names_are_fresh:
            raise StaleCatalog  # it may be an aggregate, or read a table
        return Findings(kept, shard_set, failures, search_results, moves_calls)

    def _filled_on_one_shard(self, attempt: Attempt) -> list[Table]:
        firsts = self._first_shards if attempt.settings.fills_first_shard else ()
        return [s.table for s, first in zip(self.bound.tables, firsts, strict=False) if first]

    async def _consult(self, needed: Collection[str], attempt: Attempt) -> bool:
        """Whether that has changed what is known."""
        tables, catalog = [source.table for source in self.bound.tables], self.catalog
        look = self._cross_checks.look_for_tenants_tables
        return await look(catalog, tables, self._names, attempt.began_at) or await self._sample(
            needed, attempt
        )

    async def _sample(self, needed: Collection[str], attempt: Attempt) -> bool:
        tables = [source.table for source in self.bound.tables]
        names = self._names | {table.name for table in tables}
        for placement in dict.fromkeys(t.placement for t in tables if t.placement):
            named = all(table.named_shard for table in tables if table.placement is placement)
            shards = {name: self.shards[name] for name in needed} if named else self.shards
            if placement.method and await self._cross_checks.sample(
                self.catalog, placement, shards, needed, names, attempt, attempt.began_at
            ):
                return True
        return False

    def _leaves_out_shards_that_lack_a_table(self, kept: Sequence[Kept], attempt: Attempt) -> bool:
        """Which only a partial answer may do."""
        down = len(attempt.down)
        for source, keep in zip(self.bound.tables, kept, strict=True):
            table = source.table if keep is None else source.table.on(keep)
            for shard, error in declarations.find_absences(self.catalog, table).items():
                if not (attempt.partial and attempt.names_are_fresh):
                    raise error
                attempt.note_failure([shard], error)
        return len(attempt.down) > down

    def _state(self, left_out: Collection[str]) -> tuple[object, ...]:
        """All that a binding depends on."""
        misplaced = self._cross_checks.samples.misplaced
        return self.catalog.readings, frozenset(left_out), misplaced, self.moves_calls

    def _is_outdated(self, state: object, attempt: Attempt) -> bool:
        return state != self._state(attempt.down if attempt.partial else ())

    def _bind(self, attempt: Attempt) -> None:
        """Other tasks may run meanwhile, so nothing is published until all of it is known."""
        while self._is_outdated(self._bound_at, attempt):
            catalog, shards = self.catalog, self.shards
            left_out = frozenset(attempt.down if attempt.partial else ())
            state, misplaced = self._state(left_out), self._cross_checks.samples.misplaced
            complete = not catalog.due_fetches(self._names, shards.values(), Reachability())
            bind_to = partial(
                bind,
                self._statement,
                catalog,
                shards,
                left_out=left_out,
                moves_calls=self.moves_calls,
            )
            bound = bind_to()
            unions.check_materialized_views(catalog, bound, shards, left_out)
            system_shards = unions.system_shards(catalog, bound, shards, left_out)
            first_shards = unplaced.first_shards(catalog, bound, shards)
            pruner = Pruner(bound, catalog) if self._prunes else None
            doubted = None
            if any(source.table.placement in misplaced for source in bound.tables):
                doubted = MisplacedTables(misplaced, bind_to, bound, catalog, shards)
            if state == self._state(left_out):
                self.bound, self._pruner, self._misplaced = bound, pruner, doubted
                self._system_shards, self._first_shards = system_shards, first_shards
                self._bound_at, self._complete = state, complete

    def _may_need_unknown_shards(self, kept: Sequence[Kept]) -> bool:
        return len(self.bound.called_on) > 1 or any(
            keep is None or not keep <= self.shards.keys()
            for source, keep in zip(self.bound.tables, kept, strict=True)
            if not is_anywhere(source.table) and not source.table.named_shard
        )

    async def _list_shards(self, attempt: Attempt) -> bool:
        """Whether it had to wait."""
        shards, since = self.catalog.shards, self.catalog.made_at
        waits = bool(shards.due_searches(since, attempt))
        # Once these are found, the statement may have no need of the other searches.
        wanted = [name for name in attempt.unknown_names if name not in self.shards]
        await shards.discover(since, attempt, wanted)
        attempt.shards_are_listed = not shards.due_searches(since, attempt)
        if shards.by_name is not self.catalog.all_shards:
            raise Relisted
        return waits

    async def _look_for_named_tenants(self, attempt: Attempt) -> None:
        """Else a new tenant's name would pass for a schema, which every shard may have."""
        shards = self.catalog.shards
        unknown = self._qualifiers - {None, "public", "pg_catalog"} - self.shards.keys()
        if self._may_grow and (wanted := [n for n in unknown if n and shards.could_discover(n)]):
            await shards.discover(monotonic(), attempt, wanted)
            if any(name in shards.by_name for name in wanted):
                raise Relisted

    def _deciding_shard(self, down: Collection[str]) -> Shard | None:
        """The first that is not down, unless its settings are known."""
        shards = self.catalog.shards
        for shard in self.catalog.all_shards.values():
            if self.catalog.common_settings.knows(shard.pool):
                break
            if shard.name not in down and not shards.health.doubts(shard):
                return shard
        return None

    def _ask_for_common_settings(self, attempt: Attempt) -> None:
        if first := self._deciding_shard(attempt.down):
            for fetch in self.catalog.due_fetches(self._names, [first], attempt):
                self.catalog.shards.single_flight.start(fetch)

    async def _wait_for_common_settings(self, attempt: Attempt) -> bool:
        """Whether it had to. Without this, a first answer would depend on who won a race."""
        common_settings = self.catalog.common_settings
        if common_settings.awaited_until is None:
            common_settings.awaited_until = monotonic() + _COMMON_SETTINGS_SECONDS
        first, remaining = (
            self._deciding_shard(attempt.down),
            common_settings.awaited_until - monotonic(),
        )
        if first is None or remaining <= 0:
            return False
        mark = len(attempt.awaited)
        with suppress(TimeoutError):
            async with asyncio.timeout(remaining):
                await self.read([first.name], attempt)
        del attempt.awaited[mark:]
        return True
