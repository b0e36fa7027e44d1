"""Reads a portal's rows a batch at a time."""

from asyncexec.errors import Error, PlanError
from asyncexec.execution.query import Query
from asyncexec.nodes.base import column_names
from asyncexec.runtime.stats import QueryStats
from asyncexec.session.portal import Portal
from asyncexec.values.batch import Batch
from asyncexec.values.types import Columns


class Cursor:
    """`open` it, `fetch` batches and `close` it. Other statements may run meanwhile.

    Until it has given a row, a failure may start the statement again.
    """

    def __init__(self, portal: Portal) -> None:
        self.portal = portal
        self._query: Query | None = None
        self._gave_rows = self._exhausted = self._closed = False

    async def open(self) -> None:
        """Returns once the names of the columns are known, unless a user's node gives them."""
        if self._query is not None:
            raise PlanError("a stream can be entered only once")
        try:
            self._query = query = await self.portal.start()
            if column_names(query.root.node) is None and not query.runs_user_code:
                await query.wait_for_columns()
        except BaseException:
            await self.close(commit=False)
            raise

    async def fetch(self) -> Batch | None:
        """The next rows; None after the last."""
        while not self._exhausted:
            query = self._opened
            try:
                batch = await anext(query.output, None)
                if batch is None:
                    await self.portal.confirm(query)
                    self._exhausted = True
                elif batch.num_rows:
                    self._gave_rows = True
                    return batch
            except Exception as error:
                if self._gave_rows or not isinstance(error, Error):
                    await self.abandon(error)
                    raise
                await query.close()
                await self.portal.restart_after(error)
                self._query = await self.portal.start()
                if self._closed:  # by another task, meanwhile
                    await self.close(commit=False)
        await self._opened.close()
        return None

    async def abandon(self, error: BaseException) -> None:
        """For a reader that cannot use its rows. Its transaction fails, as if it had."""
        await self._opened.close()
        self.portal.fail(error)

    async def close(self, *, commit: bool) -> None:
        """Stops it. With `commit`, what it wrote is kept if it had run to its end."""
        self._closed, query = True, self._query
        whole = query is not None and query.ended and query.error is None
        try:
            if query is not None:
                await query.close()
        except BaseException:
            whole = False
            raise
        finally:
            await self.portal.end(commit=commit and whole)

    @property
    def has_opened(self) -> bool:
        return self._query is not None

    @property
    def columns(self) -> Columns:
        """Known with the first batch, or with the end."""
        return self._opened.columns or ()

    @property
    def column_names(self) -> list[str]:
        query = self._opened
        if query.columns is None:
            return list(column_names(query.root.node) or ())
        return [column.name for column in query.columns]

    @property
    def failures(self) -> dict[str, Error]:
        query = self._opened
        return self.portal.restated({**self.portal.failures, **query.failures, **query.excused})

    @property
    def stats(self) -> QueryStats:
        return self._opened.stats

    @property
    def _opened(self) -> Query:
        if self._query is None:
            raise PlanError("enter the stream first: `async with executor.stream(…) as batches:`")
        return self._query
