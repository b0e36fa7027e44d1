"""The executor, and `connect`, which makes one."""

from __future__ import annotations

import asyncio
from collections.abc import Generator
from dataclasses import replace
from time import monotonic
from typing import Any, Self

import pyarrow as pa

from asyncexec.call import Call, Shared
from asyncexec.catalog import checks
from asyncexec.catalog.config import ShardsArgument, read_config
from asyncexec.catalog.shards import Shards, find_shard
from asyncexec.errors import ClosedError, PlanError
from asyncexec.nodes.base import Node
from asyncexec.postgres.pool import Pool
from asyncexec.result import Result, Row, Stream
from asyncexec.runtime.stats import ExecutorStats
from asyncexec.statement import Sql


def connect(shards: ShardsArgument | None = None, **options: Any) -> Executor:
    """An executor over `shards`, to be awaited or entered. It connects when it first needs to.

    `shards` is a list of DSNs (named s0, s1, …), a dict from name to a DSN or to
    `{"dsn", "schema", "replicas", "password"}`, or the path of a TOML file. docs/api.md lists the
    options.
    """
    return Executor(Shared(Shards(*read_config(shards, options))), None)


class Executor:
    """Runs queries over the shards. Many tasks may use one at once, all on one event loop."""

    def __init__(self, shared: Shared, only: tuple[str, ...] | None) -> None:
        self._shared = shared
        self._only = only

    @property
    def shards(self) -> list[str]:
        return list(self._shared.shards.by_name if self._only is None else self._only)

    def only(self, *names: str) -> Executor:
        """This executor, restricted to some shards. It shares connections and needs no close."""
        # With discovery a name may be new, which its first query will find out.
        if self._only is not None or not self._shared.shards.options.discover:
            for name in names:
                find_shard(dict.fromkeys(self.shards), name)
        return Executor(self._shared, tuple(dict.fromkeys(names)))

    async def run(
        self,
        query: Node | Sql,
        /,
        *args: object,
        timeout: float | None = None,
        partial: bool = False,
    ) -> Result:
        """All the rows of a plan or of SQL, in which `args` are $1, $2, …"""
        return Result(*await self._call(query, args, timeout, partial).collect())

    def stream(
        self,
        query: Node | Sql,
        /,
        *args: object,
        timeout: float | None = None,
        partial: bool = False,
        numeric: pa.DataType | None = None,
    ) -> Stream:
        """The rows as they come. `numeric` is the type for numerics with no scale, else text."""
        return Stream(self._call(query, args, timeout, partial), numeric)

    async def explain(
        self,
        query: Node | Sql,
        /,
        *args: object,
        analyze: bool = False,
        timeout: float | None = None,
        partial: bool = False,
    ) -> str:
        """The plan as text. With `analyze` the query is run, and its rows are thrown away."""
        return await self._call(query, args, timeout, partial).explain(
            checks.flag("analyze", analyze)
        )

    async def plan(self, sql: Sql, /, *args: object, timeout: float | None = None) -> Node:
        """Without `args`, they are given to `run` and prune nothing."""
        return await self._call(sql, args, timeout, False).plan()

    async def each(
        self, sql: Sql, /, *args: object, timeout: float | None = None, partial: bool = False
    ) -> Result:
        """Run a statement as it is on every shard. The first column is `_shard`."""
        if isinstance(sql, Node):
            raise PlanError(f"each takes SQL, not {type(sql).__name__}")
        call = self._call(sql, args, timeout, partial)
        call.on_each_shard = True
        return Result(*await call.collect())

    async def fetch(
        self, query: Node | Sql, /, *args: object, timeout: float | None = None
    ) -> list[Row]:
        return (await self.run(query, *args, timeout=timeout)).rows()

    async def fetchrow(
        self, query: Node | Sql, /, *args: object, timeout: float | None = None
    ) -> Row | None:
        call = self._call(query, args, timeout, False)
        call.first_row_only = True
        return next(iter(Result(*await call.collect()).rows()), None)

    async def fetchval(
        self, query: Node | Sql, /, *args: object, column: int = 0, timeout: float | None = None
    ) -> Any:
        row = await self.fetchrow(query, *args, timeout=timeout)
        return None if row is None else row[column]

    def stats(self) -> ExecutorStats:
        """Each pool's use and waits, at this moment."""
        shards = self._shared.shards
        names: dict[Pool, list[str]] = {
            p: [] for p in shards.pools.by_dsn.values() if not self._only
        }
        for name, shard in self._shared.view(self._only).items():
            names.setdefault(shard.pool, []).append(name)
        return ExecutorStats(
            sum(not query.stopped for query in self._shared.queries),
            [replace(shards.pools.stats(pool), shards=own) for pool, own in names.items()],
        )

    async def refresh(self) -> None:
        """Discover the shards again, and forget the catalog and every plan."""
        self._shared.shards.store.forget()
        await self._shared.refresh(monotonic())

    async def close(self) -> None:
        """Stop every query and close every connection."""
        shared = self._shared
        if self._only is not None:
            return
        if shared.closing is None:
            shared.closing = asyncio.create_task(self._shut_down(), name="asyncexec close")
        await asyncio.shield(shared.closing)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        self._shared.check_usable()
        if self._shared.undiscovered:
            try:
                await self.refresh()
            except BaseException:
                await self.close()
                raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"<Executor shards={self.shards}>"

    def _call(
        self, query: Node | Sql, args: tuple[object, ...], timeout: float | None, partial: bool
    ) -> Call:
        limit = (
            self._shared.shards.options.timeout
            if timeout is None
            else checks.seconds("timeout", timeout)
        )
        return Call(self._shared, self._only, query, args, limit, checks.flag("partial", partial))

    async def _shut_down(self) -> None:
        shards = self._shared.shards
        for query in list(self._shared.queries):
            query.abort(ClosedError("the executor was closed"))
        shards.pools.refuse_new_connections()
        await shards.tasks.wait()
        await shards.pools.close()
        await shards.store.close()
