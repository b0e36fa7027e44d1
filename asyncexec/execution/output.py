"""Where a query's rows go: to a reader who takes them one batch at a time, or into a result."""

from collections.abc import Awaitable, Callable

from asyncexec.execution.query_state import QueryState
from asyncexec.runtime.memory import Holding, result_too_large
from asyncexec.runtime.spill_manager import Extent, SpillManager
from asyncexec.runtime.spool import Spool
from asyncexec.runtime.stats import NodeStats
from asyncexec.values.batch import Batch

_SMALL_RESULT_BYTES = 64 << 10  # which is kept in memory, and not counted against the total

Outlet = Callable[[Batch], Awaitable[None]]


class Output(Spool):
    """The queue between the root and the reader of a stream."""

    def __init__(self, query: QueryState) -> None:
        super().__init__(query.spill, NodeStats("output"))
        self.on_change = query.changed.notify
        self.draining = False  # the query is to end without waiting for its reader
        self._query = query

    async def add(self, batch: Batch) -> None:
        query = self._query
        # While another query waits for a connection held here, do not wait for the reader:
        # it may be the very task that is running that query.
        while self.backlogged or (self.full and not (self.draining or query.connections.contended)):
            if self.backlogged:
                await query.changed.wait()
            elif await query.permit.wait_for_reader(batch):
                break
        self.put(batch)
        query.changed.notify()


class Collector:
    """Gathers a whole result. Only its own size can fail it: the nodes give way by spilling.

    If other queries leave it no room, it goes to the file. It is read back once its query has
    ended, by when it can keep nobody waiting for a lock or a connection.

    With an `outlet`, it holds only a small result, or the last few rows of a large one.
    """

    def __init__(self, spill: SpillManager, limit: int, outlet: Outlet | None = None) -> None:
        self.held: list[Batch] = []
        self.in_file: list[Extent] = []
        self._spill = spill
        self._limit = limit
        self._outlet = outlet
        self._nbytes = 0
        self._holding: Holding | None = None
        self._closed = False

    async def add(self, batch: Batch) -> None:
        self._nbytes += batch.nbytes
        if self._outlet is not None and self._nbytes > _SMALL_RESULT_BYTES:
            rows, self.held, self._nbytes = [*self.held, batch], [], 0
            for one in rows:
                await self._outlet(one)
            return
        if self._nbytes > self._limit:
            raise result_too_large(self._limit)
        self.held.append(batch)
        memory = self._spill.memory
        if self._nbytes <= _SMALL_RESULT_BYTES:
            memory.note_peak(self._nbytes)
        elif not self._closed:
            holding = self._holding = self._holding or memory.holding(NodeStats("result"))
            if self.in_file or memory.is_crowded(self._nbytes - holding.nbytes):
                await self._move_to_the_file(holding)
            else:
                holding.resize(self._nbytes)

    async def load(self) -> list[Batch]:
        """What is `in_file`."""
        assert self._holding is not None
        async with self._spill.memory.budget.loading:
            self._holding.resize(self._nbytes)
            return [await self._spill.load(extent) for extent in self.in_file]

    def close(self) -> None:
        self._closed, self.held = True, []
        if self._holding is not None:
            self._holding.release()

    async def _move_to_the_file(self, holding: Holding) -> None:
        while self.held:
            self.in_file.append(await self._spill.store(self.held.pop(0), holding.stats))
        holding.release()
