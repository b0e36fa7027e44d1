"""The executor, and `connect`, which makes one."""

from __future__ import annotations

import asyncio
from collections.abc import Generator
from functools import partial as bind
from typing import Any, Self
from weakref import WeakSet

import pyarrow as pa

from asyncexec import explain
from asyncexec.catalog import options as checks
from asyncexec.catalog.config import ShardsArgument, read_config
from asyncexec.catalog.shards import Shards, find_shard
from asyncexec.errors import ClosedError, PlanError, UnsupportedError
from asyncexec.nodes.base import Node
from asyncexec.nodes.foreign_scan import ForeignScan
from asyncexec.nodes.query import Environment, Query
from asyncexec.nodes.sites import Site
from asyncexec.result import Result, Stream
from asyncexec.runtime.tasks import Tasks


def connect(shards: ShardsArgument | None = None, **options: Any) -> Executor:
    """An executor over `shards`, to be awaited or entered. It connects when it first needs to.

    `shards` is a list of DSNs (named s0, s1, …), a dict from name to a DSN or to
    `{"dsn": …, "schema": …}`, or the path of a TOML file. docs/api.md lists the options.
    """
    specs, checked = read_config(shards, options)
    everything = Shards(specs, checked)
    return Executor(_Shared(everything), Environment(everything.by_name, checked, Tasks()))


class _Shared:
    """What an executor shares with those that `only` makes of it."""

    def __init__(self, shards: Shards) -> None:
        self.shards = shards
        self.queries: WeakSet[Query] = WeakSet()
        self.loop: asyncio.AbstractEventLoop | None = None
        self.closing: asyncio.Task[None] | None = None


class Executor:
    """Runs queries over the shards. Many tasks may use one at once, all on one event loop."""

    def __init__(self, shared: _Shared, environment: Environment, *, owner: bool = True) -> None:
        self._shared = shared
        self._environment = environment
        self._owner = owner

    @property
    def shards(self) -> list[str]:
        return list(self._environment.shards)

    def only(self, *names: str) -> Executor:
        """This executor, restricted to some shards. It shares connections and needs no close."""
        ours = self._environment
        shards = {name: find_shard(ours.shards, name) for name in names}
        return Executor(self._shared, Environment(shards, ours.options, ours.tasks), owner=False)

    async def run(
        self,
        query: Node | str,
        /,
        *args: object,
        timeout: float | None = None,
        partial: bool = False,
    ) -> Result:
        """All the rows of a query."""
        running = await self._start(query, args, timeout, partial)
        try:
            return Result(running, [batch async for batch in running.output])
        finally:
            await running.close()

    def stream(
        self,
        query: Node | str,
        /,
        *args: object,
        timeout: float | None = None,
        partial: bool = False,
        numeric: pa.DataType | None = None,
    ) -> Stream:
        """The rows as they come. `numeric` is the type for numerics with no scale, else text."""
        return Stream(bind(self._start, query, args, timeout, partial), numeric)

    async def explain(
        self,
        query: Node | str,
        /,
        *args: object,
        analyze: bool = False,
        timeout: float | None = None,
        partial: bool = False,
    ) -> str:
        """The plan as text. With `analyze` the query is run, and its rows are thrown away."""
        if not checks.flag("analyze", analyze):
            root = Site.of(self._plan(query, args))
            for site in root.walk():
                if isinstance(site.node, ForeignScan):
                    find_shard(self._environment.shards, site.node.shard)
            return explain.render(root, None)
        running = await self._start(query, args, timeout, partial)
        try:
            async for _ in running.output:
                pass
        finally:
            await running.close()
        return explain.render(running.root, running.stats)

    async def close(self) -> None:
        """Stop every query and close every connection."""
        shared = self._shared
        if not self._owner:
            return
        if shared.closing is None:
            shared.closing = asyncio.create_task(self._shut_down(), name="asyncexec close")
        await asyncio.shield(shared.closing)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        self._check_usable()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"<Executor shards={self.shards}>"

    async def _shut_down(self) -> None:
        for query in list(self._shared.queries):
            query.abort(ClosedError("the executor was closed"))
        await self._environment.tasks.wait()
        await asyncio.gather(*(pool.close() for pool in self._shared.shards.pools.values()))

    def _check_usable(self) -> None:
        shared = self._shared
        if shared.closing is not None:
            raise ClosedError("the executor is closed")
        shared.loop = shared.loop or asyncio.get_running_loop()
        if shared.loop is not asyncio.get_running_loop():
            raise ClosedError("the executor belongs to another event loop; connect on this one")

    def _plan(self, query: Node | str, args: tuple[object, ...]) -> Node:
        if isinstance(query, str):
            raise UnsupportedError("SQL over all shards is not planned yet; build a plan of nodes")
        if not isinstance(query, Node):
            raise PlanError(f"a query is a plan or SQL, not {type(query).__name__}")
        if args:
            raise PlanError("this plan takes no arguments; give a ForeignScan its own `args`")
        return query

    async def _start(
        self, query: Node | str, args: tuple[object, ...], timeout: float | None, partial: bool
    ) -> Query:
        self._check_usable()
        environment = self._environment
        running = Query(
            self._plan(query, args),
            environment,
            timeout=environment.options.timeout
            if timeout is None
            else checks.seconds("timeout", timeout),
            partial=checks.flag("partial", partial),
        )
        self._shared.queries.add(running)
        return running
