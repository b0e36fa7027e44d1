"""What an executor lends to its queries."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from asyncexec.config.options import Options
from asyncexec.execution.notices import Notices
from asyncexec.nodes.base import ShardUse
from asyncexec.postgres.pool.pool import Pool
from asyncexec.postgres.scan_spec import ScanSpec
from asyncexec.runtime.budget import Budget
from asyncexec.runtime.tasks import Tasks
from asyncexec.storage.file_set import FileSet
from asyncexec.storage.store import FileStore
from asyncexec.topology.session_settings import SessionSettings
from asyncexec.topology.shard import Shard, find_shard
from asyncexec.values.feed import Feed


@dataclass(slots=True)
class Environment:
    """The shards, files and limits of one call."""

    shards: Mapping[str, Shard]
    options: Options
    tasks: Tasks
    evaluators: Mapping[str, Shard]  # which may be outside `shards`
    store: FileStore
    files: dict[str, FileSet]  # those that this call has listed
    copied: Feed | None
    budget: Budget
    settings: SessionSettings
    notices: Notices | None = None
    watch_draws: Callable[[ScanSpec], None] | None = None  # of each scan that may make some

    def shard_of(self, use: ShardUse) -> Shard:
        evaluates = use.planned and use.shard in self.evaluators
        return use.beyond or find_shard(self.evaluators if evaluates else self.shards, use.shard)

    def pools(self) -> Iterator[Pool]:
        return (shard.pool for shard in self.shards.values())

    async def list_files(self, table: str) -> FileSet:
        return self.files.get(table) or self.files.setdefault(table, await self.store.look(table))
