"""The shards, and the pools that those with the same DSN share."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from asyncexec.catalog.config import ShardSpec
from asyncexec.catalog.options import Options
from asyncexec.errors import PlanError, suggest
from asyncexec.postgres.dsn import Dsn
from asyncexec.postgres.pool import Pool
from asyncexec.postgres.scan import Settings
from asyncexec.sql.quote import identifier


@dataclass(frozen=True)
class Shard:
    name: str
    pool: Pool
    schema: str | None
    common_settings: Settings

    @property
    def settings(self) -> Settings:
        """What a hand-written statement runs under."""
        if self.schema is not None:
            return (*self.common_settings, ("search_path", f"{identifier(self.schema)}, public"))
        if self.pool.has_schema_shards:
            # Another shard's path may be in force in the transaction that they share.
            return (("search_path", None), *self.common_settings)
        return self.common_settings


class Shards:
    def __init__(self, specs: Iterable[ShardSpec], options: Options) -> None:
        self.pools: dict[Dsn, Pool] = {}
        self.by_name: dict[str, Shard] = {}
        for spec in specs:
            if spec.dsn not in self.pools:
                self.pools[spec.dsn] = Pool(
                    spec.dsn, size=options.pool_size, connect_timeout=options.connect_timeout
                )
            pool = self.pools[spec.dsn]
            pool.has_schema_shards |= spec.schema is not None
            self.by_name[spec.name] = Shard(spec.name, pool, spec.schema, options.settings)


def find_shard(shards: Mapping[str, Shard], name: str) -> Shard:
    if not isinstance(name, str) or "://" in name:
        raise PlanError("a shard is given by its name, one of executor.shards")
    if name not in shards:
        raise PlanError(f'unknown shard "{name}"{suggest(name, shards)}')
    return shards[name]
