"""The rows of a statement, wherever they come from."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from time import monotonic
from types import MappingProxyType

import pyarrow as pa

from asyncexec.errors import Error
from asyncexec.execution.output import Outlet
from asyncexec.execution.requirements import requirements_of
from asyncexec.nodes import Node
from asyncexec.postgres.metadata_query import Description
from asyncexec.server.backend.interrupts import Interrupts
from asyncexec.session.cursor import Cursor
from asyncexec.session.portal import Portal
from asyncexec.values.batch import Batch
from asyncexec.values.types import Columns

_WRITE_TAGS = {
    "InsertStmt": "INSERT 0",
    "UpdateStmt": "UPDATE",
    "DeleteStmt": "DELETE",
    "MergeStmt": "MERGE",
}
# A lone write's COMMIT travels with it. So stopping a short one would lose only its result.
_SHORT_WRITE_SECONDS = 0.05


class Answer:
    """Either `pour` all its rows, or `fetch` them. Then `close` it."""

    has_rows = True  # a write with no RETURNING has none, unlike a query with no columns
    is_binary = False  # unless the client chooses
    unfinished: Mapping[str, Error] = MappingProxyType({})  # shards on which its commit is

    @property
    def description(self) -> Description:
        """It may change until the first rows have come."""
        raise NotImplementedError

    def tag(self, rows_sent: int) -> str:
        raise NotImplementedError

    async def fetch(self) -> Batch | None:
        raise NotImplementedError

    async def pour(self, outlet: Outlet) -> None:
        while (batch := await self.fetch()) is not None:
            await outlet(batch)

    async def close(self) -> None:
        pass


class HeldAnswer(Answer):
    """A few rows that are at hand. The `tag` may have `{}` for their number."""

    def __init__(self, description: Description, batches: Iterable[Batch], tag: str) -> None:
        self._description = description
        self._batches = (batch for batch in [*batches] if batch.num_rows)
        self._tag = tag

    @classmethod
    def of_texts(cls, columns: Columns, texts: Sequence[str], tag: str) -> HeldAnswer:
        batch = Batch(columns, [pa.array(texts, columns[0].type.storage)], len(texts))
        return cls(Description((), columns), [batch], tag)

    @property
    def description(self) -> Description:
        return self._description

    def tag(self, rows_sent: int) -> str:
        return self._tag.format(rows_sent)

    async def fetch(self) -> Batch | None:
        return next(self._batches, None)


class QueryAnswer(Answer):
    """A statement that has been planned, and starts when its rows are first wanted."""

    _cursor: Cursor | None = None
    _changed_rows: int | None = None
    _is_closed = False

    def __init__(
        self,
        portal: Portal,
        plan: Node,
        description: Description | None,
        interrupts: Interrupts | None,
        *,
        is_short: bool,
    ) -> None:
        """With `interrupts` it has no transaction. Of a short one, only the first row is wanted."""
        planned = portal.planned
        self.command = "SELECT"
        self.may_write = False
        if planned is not None:
            self.command = _WRITE_TAGS.get(next(iter(planned.parsed.statement)), self.command)
            self.may_write = planned.may_write or planned.parsed.writes
            self.has_rows = self.command == "SELECT" or bool(planned.columns)
        self.portal = portal
        self._description = description
        self._interrupts = interrupts
        # A cursor costs two tasks, and a write a round trip. It is for reads that hold much.
        self._is_collected = is_short or self.may_write or requirements_of(plan).is_lone_read

    @property
    def description(self) -> Description:
        description = self._description or self.portal.description
        assert description is not None
        return description

    def tag(self, rows_sent: int) -> str:
        if self.command == "SHOW":
            return self.command
        return f"{self.command} {rows_sent if self.has_rows else self._changed_rows or 0}"

    async def fetch(self) -> Batch | None:
        if self._is_closed:
            return None
        if self._cursor is None:
            self._cursor = Cursor(self.portal)
            await self._cursor.open()
        if (batch := await self._cursor.fetch()) is None:
            await self._cursor.close(commit=True)
        return batch

    async def pour(self, outlet: Outlet) -> None:
        if not self._is_collected:
            await super().pour(outlet)
            return
        commits = self._interrupts if self.may_write else None
        if commits:
            commits.handler = partial(self._stop_the_write, monotonic() + _SHORT_WRITE_SECONDS)
        outcome = await self.portal.collect(outlet)
        if commits:
            commits.disarm()
        self._changed_rows, self.unfinished = outcome.changed_rows, outcome.failures
        for batch in outcome.batches:
            await outlet(batch)

    async def close(self) -> None:
        self._is_closed = True
        if self._cursor is not None:
            await self._cursor.close(commit=False)

    def _stop_the_write(self, not_before: float, error: Error) -> bool:
        """Only its query can tell whether it is too late to stop the commit."""
        query = self.portal.query
        if query is None or (query.ended and query.error is not None):
            return False
        self._abort_at(not_before, error)
        return True

    def _abort_at(self, moment: float, error: Error) -> None:
        if self._is_closed or (query := self.portal.query) is None:
            return
        if (seconds := moment - monotonic()) <= 0 and not query.ended:
            query.abort(error)
        else:  # one that has ended may be tried again
            delay = seconds if seconds > 0 else _SHORT_WRITE_SECONDS
            asyncio.get_running_loop().call_later(delay, self._abort_at, moment, error)
