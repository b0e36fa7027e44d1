"""A queue of batches that can be made to take more than it should hold in memory."""

import asyncio
import os
import tempfile
from collections import deque
from collections.abc import Callable
from typing import IO, Any, Self, TypeVar

import pyarrow as pa

from asyncexec.errors import ResourceError
from asyncexec.runtime.tasks import Signal
from asyncexec.values.batch import Batch
from asyncexec.values.types import Columns

T = TypeVar("T")

MAX_MEMORY_BYTES = 16 << 20
MAX_FILE_BYTES = 32 << 30
_MAX_UNWRITTEN_BATCHES = 4


class SpoolSpace:
    """One query's room for spooled batches: some memory, then one private file with no name."""

    def __init__(self) -> None:
        self.memory_bytes = 0
        self.spilled_bytes = 0
        self._file: IO[bytes] | None = None
        self._in_threads: set[asyncio.Future[Any]] = set()

    def write(self, batch: Batch) -> asyncio.Future["_Extent"]:
        data = pa.record_batch(list(batch.arrays), schema=_schema(batch.columns)).serialize()
        extent = _Extent(batch.columns, self.spilled_bytes, data.size)
        if self.spilled_bytes + data.size > MAX_FILE_BYTES:
            raise ResourceError(
                f"the query would spool more than {MAX_FILE_BYTES >> 30} GiB to free a connection",
                hint="Read it faster, or raise pool_size so that other queries need not wait.",
            )
        self.spilled_bytes += data.size
        if self._file is None:
            try:
                self._file = tempfile.TemporaryFile(prefix="asyncexec-")  # noqa: SIM115
            except OSError as error:
                raise _storage_error(error) from error
        return self._in_thread(extent.write, data)

    async def read(self, extent: "_Extent") -> Batch:
        return await asyncio.shield(self._in_thread(extent.read))

    async def close(self) -> None:
        # A thread must not write to a descriptor that has been closed and given to another.
        if self._in_threads:
            await asyncio.wait(self._in_threads)
        if self._file is not None:
            self._file.close()

    def _in_thread(self, function: Callable[..., T], *args: object) -> asyncio.Future[T]:
        assert self._file is not None
        descriptor = self._file.fileno()

        def run() -> T:
            try:
                return function(descriptor, *args)
            except OSError as error:
                raise _storage_error(error) from error

        future = asyncio.get_running_loop().run_in_executor(None, run)
        self._in_threads.add(future)
        future.add_done_callback(self._forget)
        return future

    def _forget(self, future: asyncio.Future[Any]) -> None:
        self._in_threads.discard(future)
        future.exception()


class _Extent:
    """Where a batch lies in the file."""

    def __init__(self, columns: Columns, offset: int, size: int) -> None:
        self._columns = columns
        self._offset = offset
        self._size = size

    def write(self, descriptor: int, data: pa.Buffer) -> Self:
        written = 0
        while written < self._size:
            written += os.pwrite(descriptor, data[written:], self._offset + written)
        return self

    def read(self, descriptor: int) -> Batch:
        data = pa.allocate_buffer(self._size)
        done = 0
        while done < self._size:
            count = os.preadv(descriptor, [memoryview(data)[done:]], self._offset + done)
            if not count:
                raise OSError("the file is shorter than what was written to it")
            done += count
        stored = pa.ipc.read_record_batch(data, _schema(self._columns))
        return Batch(self._columns, stored.columns, stored.num_rows)


class Spool:
    """Batches in order, then the end or an error. `put` never waits.

    The producer stops while the spool is `full`, unless it holds a connection that someone is
    waiting for. It must stop while the spool is `backlogged`. `on_change` is called when either
    may have ceased, and when the reader begins to wait.
    """

    def __init__(self, space: SpoolSpace, on_change: Callable[[], None] = lambda: None) -> None:
        self.on_change = on_change
        self.reader_waiting = False
        self._space = space
        self._entries: deque[tuple[Batch | asyncio.Future[_Extent], int]] = deque()
        self._unwritten = 0
        self._write_error: BaseException | None = None
        self._ended = False
        self._error: BaseException | None = None
        self._arrived = Signal()

    @property
    def full(self) -> bool:
        return bool(self._entries)

    @property
    def backlogged(self) -> bool:
        return self._unwritten >= _MAX_UNWRITTEN_BATCHES

    def put(self, batch: Batch) -> None:
        if self._ended:
            return
        if self._write_error is not None:
            raise self._write_error
        # The first batch is the queue itself; only those behind it are spooled.
        size = batch.nbytes if self._entries else 0
        if not size or self._space.memory_bytes + size <= MAX_MEMORY_BYTES:
            self._space.memory_bytes += size
            self._entries.append((batch, size))
        else:
            writing = self._space.write(batch)
            self._unwritten += 1
            writing.add_done_callback(self._written)
            self._entries.append((writing, 0))
        self.reader_waiting = False
        self._arrived.notify()

    def end(self, error: BaseException | None = None) -> None:
        """Take no more. The reader gets what is here, and then `error` if there is one."""
        if not self._ended:
            self._ended, self._error = True, error
            self._arrived.notify()

    def discard(self, error: BaseException | None = None) -> None:
        """Drop what is here and whatever is put later."""
        self._space.memory_bytes -= sum(size for _, size in self._entries)
        self._entries.clear()
        self._error = self._error or error
        self.end(error)
        self.on_change()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Batch:
        while True:
            if self._entries:
                head = entry, size = self._entries[0]
                if not isinstance(entry, Batch):
                    # It stays queued until it has been read, so a cancelled reader loses nothing.
                    entry = await self._space.read(await asyncio.shield(entry))
                    if not self._entries or self._entries[0] is not head:
                        continue
                self._entries.popleft()
                self._space.memory_bytes -= size
                self.on_change()
                return entry
            if self._ended:
                raise self._error or StopAsyncIteration
            self.reader_waiting = True
            self.on_change()
            await self._arrived.wait()

    def _written(self, writing: asyncio.Future[_Extent]) -> None:
        self._unwritten -= 1
        self._write_error = self._write_error or writing.exception()
        self.on_change()


def _schema(columns: Columns) -> pa.Schema:
    return pa.schema((column.name, column.type.storage) for column in columns)


def _storage_error(error: OSError) -> ResourceError:
    return ResourceError(
        f"could not spool rows to a temporary file: {error.strerror or error}",
        hint="Free some space, or point TMPDIR at a disk that has it.",
    )
