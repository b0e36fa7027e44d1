"""The shards, and the pools that those with the same DSN share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from asyncexec.catalog.config import ShardSpec
from asyncexec.catalog.discovery import Search
from asyncexec.catalog.options import Options
from asyncexec.errors import ConfigurationError, PlanError, suggest
from asyncexec.postgres.dsn import Dsn
from asyncexec.postgres.errand import errand
from asyncexec.postgres.pool import Pool
from asyncexec.postgres.settings import Settings
from asyncexec.runtime.tasks import Tasks, together
from asyncexec.sql.quote import identifier

T = TypeVar("T")

# The name of an evaluator that was given as a DSN.
EVALUATOR = "(evaluator)"


@dataclass(frozen=True)
class Shard:
    name: str
    pool: Pool
    schema: str | None
    common_settings: Settings

    @cached_property
    def settings(self) -> Settings:
        """What a statement runs under if its names are to be this shard's."""
        if self.schema is None:
            return self.database_settings
        return (*self.common_settings, ("search_path", f"{identifier(self.schema)}, public"))

    @cached_property
    def database_settings(self) -> Settings:
        # Another shard's path may be in force in the transaction that they share.
        reset: Settings = (("search_path", None),) if self.pool.has_schema_shards else ()
        return (*reset, *self.common_settings)


class UnknownShard(PlanError):
    """Discovery may yet find it."""


class Shards:
    """`by_name` is replaced, never changed, so a running query keeps the shards it began with."""

    def __init__(self, specs: Sequence[ShardSpec], options: Options) -> None:
        self.options = options
        self.tasks = Tasks()
        self.pools = options.new_pools(self.tasks)
        self.configured = [spec.name for spec in specs]
        self._specs = specs
        self.by_name = self._build(specs)
        for search in options.discover:
            self.pools.get(search.dsn).has_schema_shards |= search.for_schemas
        # An evaluator that is no shard.
        self.outside: dict[str, Shard] = {}
        if isinstance(options.evaluator, Dsn):
            self.outside = self._build([ShardSpec(EVALUATOR, options.evaluator)])
        if not options.discover:
            self._check_names()

    @property
    def are_tenants(self) -> bool:
        return bool(self.options.discover) or any(spec.schema for spec in self._specs)

    async def discover(self) -> None:
        found = await together(map(self._search, self.options.discover))
        specs = [*self._specs, *(spec for specs in found for spec in specs)]
        if (shards := self._build(specs)) != self.by_name:
            self.by_name = shards
        if self.options.discover:
            self._check_names()

    async def _search(self, search: Search) -> list[ShardSpec]:
        async with errand(self.pools.get(search.dsn), "(discover)", (), self.tasks) as asking:
            names = await search.run(asking)
        if search.for_schemas:
            return [ShardSpec(name, search.dsn, name) for name in names]
        return [ShardSpec(name, search.dsn.with_database(name)) for name in names]

    def _build(self, specs: Sequence[ShardSpec]) -> dict[str, Shard]:
        shards: dict[str, Shard] = {}
        for spec in specs:
            if spec.name in shards:
                raise ConfigurationError(
                    f'two shards are named "{spec.name}"', hint='Leave one out with "exclude".'
                )
            pool = self.pools.get(spec.dsn, spec.replicas)
            pool.has_schema_shards |= spec.schema is not None
            shards[spec.name] = Shard(spec.name, pool, spec.schema, self.options.settings)
        return shards

    def _check_names(self) -> None:
        options = self.options
        named = [("evaluator", options.evaluator)] if isinstance(options.evaluator, str) else []
        for placement in options.placements:
            named += (("a placement", name) for name in (*placement.shards, *placement.by_shard))
            if placement.method in ("modulo", "hash") and options.discover and not placement.shards:
                raise ConfigurationError(
                    f'a {placement.method} placement needs "shards" when shards are discovered, '
                    "because their order can change"
                )
            if both := options.replicated & placement.keys.keys():
                raise ConfigurationError(f'the table "{min(both)}" is both replicated and placed')
        for owner, name in named:
            if name not in self.by_name:
                raise ConfigurationError(
                    f'{owner} names the unknown shard "{name}"{suggest(name, self.by_name)}'
                )


def find_shard(shards: Mapping[str, T], name: str) -> T:
    if not isinstance(name, str) or "://" in name:
        raise PlanError("a shard is given by its name, one of executor.shards")
    if name not in shards:
        raise UnknownShard(f'unknown shard "{name}"{suggest(name, shards)}')
    return shards[name]
