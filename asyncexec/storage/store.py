"""What an executor keeps of its files between queries, and the threads that read them."""

from __future__ import annotations

import asyncio
import logging
import threading
from collections import OrderedDict, defaultdict
from collections.abc import AsyncGenerator, Callable, Generator, Hashable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

from asyncexec.errors import ClosedError, DataError, PlanError, suggest
from asyncexec.runtime.tasks import together
from asyncexec.storage.columns import stored_name
from asyncexec.storage.file_set import FileSet, has_no_type, known_fields
from asyncexec.storage.formats import Described, describe
from asyncexec.storage.index.format import Index, IndexedFile
from asyncexec.storage.listing import Listing, list_files
from asyncexec.storage.parquet.reader import ParquetFile
from asyncexec.storage.prefetch.buffer_pool import BufferPool
from asyncexec.storage.sources import FileSource
from asyncexec.storage.stored_file import StoredFile, changed, check_unchanged
from asyncexec.storage.table_logs import refuse_logged_files
from asyncexec.values import pools

T = TypeVar("T")

THREADS = 32
# Of footers and index directories, and of each pool of row groups.
MAX_KEPT_BYTES = POOL_BYTES = 64 << 20
MAX_POOLS = 4
_MAX_SAMPLES_FOR_TYPES = 16
_CLOSE_SECONDS = 0.25

_log = logging.getLogger("asyncexec.files")


class FileStore:
    """Lists and describes an executor's files in threads, and caches what does not change."""

    def __init__(self, sources: Mapping[str, FileSource]) -> None:
        self.sources = sources
        # By table: the columns that a scan has found to need a server, which its plan lacked.
        self.text_columns: defaultdict[str, set[str]] = defaultdict(set)
        self._threads = ThreadPoolExecutor(THREADS, "asyncexec files")
        self._running: set[Future[Any]] = set()
        self._closed = False
        self._sets: dict[str, FileSet] = {}
        self._pools: OrderedDict[Hashable, BufferPool[Any]] = OrderedDict()
        self._lock = threading.Lock()
        self._kept: OrderedDict[Hashable, Future[Any]] = OrderedDict()
        self._kept_bytes = 0

    async def look(self, table: str) -> FileSet:
        """As the files are now. It is the same object for as long as they do not change."""
        if table not in self.sources:
            granted = (name for name, source in self.sources.items() if source.is_granted)
            raise PlanError(
                f'the option files has no table "{table}"{suggest(table, granted)}',
                sqlstate="42P01",
            )
        source, known = self.sources[table], self._sets.get(table)
        if not source.is_granted:
            raise PlanError(
                f'permission denied for the files of table "{table}"',
                sqlstate="42501",
                hint="The server's configuration grants them, in a user's list of files.",
            )
        if source.rows is not None:
            listing = Listing("", "", (StoredFile("", "", 0, 0),), ())
        else:
            listing = await self.run(_list_anew, source, known and known.listing)
        if known is not None and (known.listing is listing or source.rows is not None):
            return known
        settled = source.rows is not None or await self.run(_is_settled, listing)
        found = await self._examine(source, listing)
        if settled:
            self._sets[table] = found
        return found

    def forget(self) -> None:
        self._sets.clear()
        self._pools.clear()
        with self._lock:
            self._kept.clear()
            self._kept_bytes = 0

    def is_current(self, files: FileSet) -> bool:
        """Whether what is read of these files may be kept."""
        return self._sets.get(files.source.table) is files

    def describe(self, source: FileSource, file: StoredFile) -> Described:
        """Blocks. Threads that ask at once share one reading."""
        described: Described = self._recall(source, file, describe)
        return described

    async def check_unchanged(
        self, source: FileSource, digests: Mapping[StoredFile, str | None]
    ) -> None:
        """Of files that have been read, each with the digest of its footer if it has one.

        A remote one that was replaced has been read by the old footer, which may fit by chance.
        """
        if not source.is_local:
            await together(self.run(_check_unchanged, source, *each) for each in digests.items())

    def shared_pool(self, key: Hashable, make: Callable[[], BufferPool[T]]) -> BufferPool[T]:
        pool = self._pools[key] = self._pools.pop(key) if key in self._pools else make()
        while len(self._pools) > MAX_POOLS:
            self._pools.popitem(last=False)
        return pool

    async def run(self, function: Callable[..., T], *args: object) -> T:
        """In a thread. If this is cancelled, a call that has begun ends by itself."""
        return await asyncio.wrap_future(self._submit(partial(function, *args)))

    async def iterate(self, items: Generator[T, None, None]) -> AsyncGenerator[T, None]:
        """In threads, one item ahead."""
        ahead = self._submit(partial(next, items, None))
        try:
            while (item := await asyncio.wrap_future(ahead)) is not None:
                ahead = self._submit(partial(next, items, None))
                yield item
        finally:
            ahead.add_done_callback(lambda _: items.close())

    async def close(self) -> None:
        self._closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        self.forget()
        if running := [asyncio.wrap_future(future) for future in list(self._running)]:
            await asyncio.wait(running, timeout=_CLOSE_SECONDS)
            for future in running:
                future.cancel() or future.cancelled() or future.exception()

    def _submit(self, call: Callable[[], T]) -> Future[T]:
        if self._closed:
            raise ClosedError("the executor was closed")
        future = self._threads.submit(copy_context().run, pools.tidily, call)
        self._running.add(future)
        future.add_done_callback(self._running.discard)
        return future

    async def _examine(self, source: FileSource, listing: Listing) -> FileSet:
        # A file that is named by itself is meant as it is.
        if not (source.ignore_log or listing.names_one_file):
            names = (file.name for file in listing.files)
            await self.run(refuse_logged_files, source, listing.folder, names, listing.logs)
        sampled = [*listing.files[:1], *await self.run(_other_csv_files, source, listing)]
        work = [self.run(self.describe, source, file) for file in sampled]
        checks = [self.run(self._check_index, source, listing, f) for _, f in listing.indexes]
        done: list[Any] = await together([*work, *checks])
        indexes = dict(zip(dict(listing.indexes), done[len(work) :], strict=True))
        unusable = {column: why for column, why in indexes.items() if isinstance(why, str)}
        for column, why in unusable.items():
            _log.warning("the index on %r of %r is not used: %s", column, source.table, why)
        usable = {column: index for column, index in indexes.items() if column not in unusable}
        samples = done[: len(work)]
        for file in listing.files[1:_MAX_SAMPLES_FOR_TYPES]:
            if not any(map(has_no_type, known_fields(samples))):
                break
            samples.append(await self.run(self.describe, source, file))
        files = FileSet(source, listing, samples, usable, unusable)
        await self.run(lambda: (files.shape, files.estimated_rows))  # slow with many files
        return files

    def _check_index(self, source: FileSource, listing: Listing, file: StoredFile) -> Index | str:
        """The index, or why it cannot be used."""
        try:
            index: Index = self._recall(source, file, Index)
        except DataError as error:
            return error.message
        indexed = index.header.files
        if [f[:3] for f in indexed] != [(f.name, f.size, f.modified_ns) for f in listing.files]:
            return "it is older than its files"
        for then, now in zip(indexed, listing.files, strict=True):
            if not self._has_same_keys(source, index, then, now):
                return "it is older than its files"
        if index.header.cast is not None and not index.header.int96_in_utc:
            for footer in (self.describe(source, each) for each in listing.files):
                own = stored_name(footer.schema, index.header.column)
                if isinstance(footer, ParquetFile) and own in footer.int96_columns:
                    return "it took its INT96 keys for local times"
        return index

    def _has_same_keys(
        self, source: FileSource, index: Index, then: IndexedFile, now: StoredFile
    ) -> bool:
        """Of a file whose name, size and time are as they were."""
        # On a disk a program can put a file's time back. In a store it cannot.
        if now.has_time and not source.is_local:
            return True
        described = self.describe(source, now)
        if not isinstance(described, ParquetFile) or described.digest != then.digest:
            return False
        # Other values can leave the same footer. A copy or a chmod also makes a file look newer.
        if now.has_time and (now.changed_ns < index.file.modified_ns or then.keys_crc is None):
            return True
        return (
            then.keys_crc is not None and described.checksum(index.header.column) == then.keys_crc
        )

    def _recall(
        self, source: FileSource, file: StoredFile, read: Callable[[FileSource, StoredFile], Any]
    ) -> Any:
        key, keeps = (source, file), file.is_settled or source.rows is not None
        mine: Future[Any] = Future()
        with self._lock:
            future = self._kept.setdefault(key, mine) if keeps else mine
            if future is not mine:
                self._kept.move_to_end(key)
        if future is not mine:
            return future.result()
        try:
            found = read(source, file)
        except BaseException as error:
            with self._lock:
                self._kept.pop(key, None)
            mine.set_exception(error)
            raise
        with self._lock:
            mine.set_result(found)
            self._kept_bytes += found.nbytes if self._kept.get(key) is mine else 0
            while self._kept_bytes > MAX_KEPT_BYTES and len(self._kept) > 1:
                _, oldest = self._kept.popitem(last=False)
                self._kept_bytes -= oldest.result().nbytes if oldest.done() else 0
        return found


def _list_anew(source: FileSource, known: Listing | None) -> Listing:
    """`known` itself if nothing has changed."""
    listing = list_files(source)
    return known if known is not None and known == listing else listing


def _check_unchanged(source: FileSource, file: StoredFile, digest: str | None) -> None:
    check_unchanged(source, file)
    if digest and not file.has_time and ParquetFile(source, file).digest != digest:
        raise changed(source, file)


def _is_settled(listing: Listing) -> bool:
    return all(file.is_settled for file in (*listing.files, *dict(listing.indexes).values()))


def _other_csv_files(source: FileSource, listing: Listing) -> list[StoredFile]:
    return [f for f in listing.files[1:] if (source.format or f.format_by_suffix) == "csv"]
