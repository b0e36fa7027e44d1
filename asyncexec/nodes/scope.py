"""What a running node is given. `execution.scope` implements it."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Coroutine,
    Mapping,
    Sequence,
)
from contextlib import (
    AbstractAsyncContextManager,
    aclosing,
    asynccontextmanager,
)
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import pyarrow as pa

from asyncexec.config.options import Options
from asyncexec.errors import Error
from asyncexec.postgres.codec.sent_arrays import SentArray
from asyncexec.postgres.scan_spec import ScanSpec
from asyncexec.runtime.channel import Channel
from asyncexec.runtime.kernel_timer import FEW_ROWS
from asyncexec.runtime.memory import Memory
from asyncexec.runtime.spill_manager import SpillManager
from asyncexec.runtime.stats import NodeStats
from asyncexec.storage.file_set import FileSet
from asyncexec.storage.store import FileStore
from asyncexec.topology.shard import Shard
from asyncexec.values.batch import BATCH_ROWS, Batch
from asyncexec.values.export import exported
from asyncexec.values.feed import Feed

T = TypeVar("T")

_MANY_ROWS = 2 * BATCH_ROWS

# Entering starts it, and leaving stops it.
Running = AbstractAsyncContextManager[AsyncIterator[Batch], None]
# What Reuse can read, by number.
Offers = Mapping[int, Callable[[], AsyncGenerator[Batch, None]]]


class Arrays(NamedTuple):
    """Rows as a server takes them: an array for each column, or the format and data of a COPY."""

    rows: int
    columns: Sequence[SentArray | bytes]


class Child(Protocol):
    """Any `Node`."""

    def batches(self, scope: Scope) -> AsyncIterator[pa.RecordBatch]: ...


class Sources(Protocol):
    """What a leaf may read besides a shard, and the executor's options."""

    @property
    def options(self) -> Options: ...

    @property
    def store(self) -> FileStore: ...

    @property
    def copied(self) -> Feed | None:
        """The rows that the caller has given to `copy`."""

    async def list_files(self, table: str) -> FileSet:
        """They are listed once, so that every scan of them sees the same."""


class Scope(ABC):
    """One run of one node. A user's node needs only `open`, and perhaps `spawn` and `stop`.

    A parent may change the first group of fields in the scope that `below` gives, before it runs.
    """

    args: Sequence[object]  # of a planned statement
    outer_row: Batch | None  # of the nearest NestedLoop
    inputs: Sequence[Mapping[str | None, Arrays]]  # of the nearest Send: by table, then by shard
    offered: Offers
    describe_only: bool  # only the columns are wanted, so scans give no rows
    hypothetical: bool  # and it is not a real run, so writes are not made either
    counted: bool  # the rows that it writes are a part of the query's `rowcount`
    rows_wanted: int | None  # by the parent, at most; the only one that children do not inherit

    stats: NodeStats
    memory: Memory
    spill: SpillManager

    # Children

    @abstractmethod
    def below(self, child: Child, offers: Offers | None = None) -> Scope:
        """The scope for one run of `child`."""

    @abstractmethod
    def run(self) -> Running:
        """Drives this scope's node in the current task."""

    @abstractmethod
    def feed(
        self,
        put: Callable[[Batch], Awaitable[None]],
        end: Callable[[BaseException | None], None],
    ) -> asyncio.Task[None]:
        """Drives this scope's node in a task of its own, which alone reads and closes it."""

    def read(self, child: Child) -> Running:
        return self.below(child).run()

    @asynccontextmanager
    async def open(self, child: Child) -> AsyncIterator[AsyncIterator[pa.RecordBatch]]:
        """Run `child`, and close it on leaving. Its batches have the types that a stream's have."""
        async with self.read(child) as exact, aclosing(exported(exact)) as batches:
            yield batches

    def pump(self, into: Channel, producer: int = 0) -> asyncio.Task[None]:
        into.join()
        return self.feed(partial(into.put, producer), into.leave)

    def prefetch(self) -> Prefetched:
        """Start this scope's node now, to be read later. `stop` its task when done."""
        return Prefetched(self)

    async def collect(self, children: Sequence[Scope]) -> list[Batch]:
        """Runs them at once, for all the rows of each. The first failure stops the rest."""

        async def read(child: Scope) -> Batch:
            async with child.run() as batches:
                return Batch.concat([batch async for batch in batches])

        if len(children) == 1:
            return [await read(children[0])]
        tasks = [self.spawn(read(child)) for child in children]
        try:
            return await asyncio.gather(*tasks)
        finally:
            await self.stop(tasks)

    # Tasks and kernels

    @abstractmethod
    def spawn(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start a task that ends with the query at the latest. Await it for its outcome."""

    @abstractmethod
    async def stop(self, tasks: Collection[asyncio.Task[Any]]) -> None:
        """Cancel tasks and wait for them."""

    @abstractmethod
    def compute(self, rows: int, function: Callable[..., T], *args: object) -> Awaitable[T]:
        """Call `function`; in a thread unless this node's earlier calls show that it is brief."""

    def compute_held(self, rows: int, function: Callable[..., T], *args: object) -> Awaitable[T]:
        """For a node that holds rows. Its calls differ in kind, so a quick one proves little."""
        if rows > _MANY_ROWS or (rows >= FEW_ROWS and self.memory.scarce):
            return self.spill.in_a_thread(function, *args)
        return self.compute(rows, function, *args)

    # The world outside the plan

    @property
    @abstractmethod
    def sources(self) -> Sources: ...

    @property
    @abstractmethod
    def failures(self) -> Mapping[str, Error]:
        """The shards that a partial answer has left out so far."""

    @property
    @abstractmethod
    def shard(self) -> Shard:
        """The one that this node's `shard_use` names."""

    @abstractmethod
    def scan(self, spec: ScanSpec) -> Running:
        """Runs a statement there. The query fills in how: its transaction, locks and batches."""

    @abstractmethod
    def transaction_start(self) -> datetime | str | None:
        """What `now()` is to give in this node's statement. None leaves it to the server."""

    @abstractmethod
    def statement_start(self) -> datetime | None:
        """Likewise for `statement_timestamp()`."""

    @abstractmethod
    def rows_written(self) -> dict[str, int]:
        """By the latest run of each shard's write at or below this node."""

    @property
    @abstractmethod
    def keeps_snapshots(self) -> bool:
        """Whether its transaction goes on seeing each database as it first did."""

    @abstractmethod
    def report_status(self) -> None:
        """The query's rows say what each shard did, so their number is not its `rowcount`."""


class Prefetched:
    """A node that runs in the background, one batch ahead of its reader."""

    def __init__(self, scope: Scope) -> None:
        self._channel = Channel()
        self.scope = scope
        self.task = scope.pump(self._channel)

    @property
    def ready(self) -> bool:
        return self._channel.ready

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Batch:
        return (await anext(self._channel))[1]
