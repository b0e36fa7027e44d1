"""The rows that a caller gives to `copy`, in whatever form they come."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterable, Mapping

import pyarrow as pa

from asyncexec.errors import DataError, PlanError


class Feed:
    def __init__(self, data: object) -> None:
        self.names: list[str] | None = None  # None if there turns out to be no batch
        self._first: pa.Table | None = None
        self._rest: AsyncIterator[object] | None = None
        self._spent = False
        try:
            if isinstance(data, pa.Table | pa.RecordBatch):
                self._first = pa.table(data)
            elif hasattr(data, "__arrow_c_stream__"):
                reader = pa.RecordBatchReader.from_stream(data)
                self._first, self._rest = reader.schema.empty_table(), _in_threads(reader)
            elif isinstance(data, AsyncIterable):
                self._rest = aiter(data)
            elif isinstance(data, Iterable) and not isinstance(data, str | bytes | Mapping):
                self._rest = _in_threads(data)
            else:
                raise _not_arrow(data)
        except pa.ArrowException as error:
            raise DataError(f"the rows to copy cannot be read as Arrow: {error}") from None

    @property
    def can_be_read_again(self) -> bool:
        return not self._spent

    async def open(self) -> None:
        """Learns the columns, for which it may need the first batch."""
        self._first = self._first if self._first is not None else await self._next()
        self.names = None if self._first is None else self._first.schema.names

    async def chunks(self, max_rows: int, max_bytes: int) -> AsyncGenerator[pa.Table, None]:
        """Small batches are joined, and large ones cut."""
        held: list[pa.Table] = []
        rows = nbytes = 0
        table = self._first
        while table is not None:
            self._spent = self._rest is not None
            if held and (table.schema != held[0].schema or rows >= max_rows or nbytes >= max_bytes):
                for chunk in _cut(pa.concat_tables(held), max_rows, max_bytes):
                    yield chunk
                held, rows, nbytes = [], 0, 0
            held.append(table)
            rows, nbytes = rows + table.num_rows, nbytes + table.nbytes
            table = await self._next()
        for chunk in _cut(pa.concat_tables(held), max_rows, max_bytes) if held else ():
            yield chunk

    async def _next(self) -> pa.Table | None:
        item = _END if self._rest is None else await anext(self._rest, _END)
        if item is _END:
            return None
        if not isinstance(item, pa.Table | pa.RecordBatch):
            raise _not_arrow(item)
        if self.names is not None and sorted(item.schema.names) != sorted(self.names):
            raise DataError(
                f"the batches to copy differ in their columns: {self.names} and {item.schema.names}"
            )
        return pa.table(item)


_END = object()


async def _in_threads(items: Iterable[object]) -> AsyncGenerator[object, None]:
    """A reader may wait for a disk, or for another executor's thread."""
    iterator = iter(items)
    while (item := await asyncio.to_thread(next, iterator, _END)) is not _END:
        yield item


def _cut(table: pa.Table, max_rows: int, max_bytes: int) -> Iterable[pa.Table]:
    step = max(1, min(max_rows, table.num_rows * max_bytes // max(table.nbytes, 1)))
    return (table.slice(start, step) for start in range(0, table.num_rows, step))


def _not_arrow(data: object) -> PlanError:
    return PlanError(
        f"copy takes Arrow data, not {type(data).__name__}",
        hint="Give a table, a DataFrame or batches. For dicts, use pyarrow.Table.from_pylist.",
    )
