"""Runs a statement for each row of arguments, with the outcome of running them one by one."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Callable,
    Iterable,
    Mapping,
    Sequence,
    Set,
)
from contextlib import aclosing
from functools import partial
from weakref import WeakKeyDictionary

from asyncexec.errors import Error, PlanError, QueryTimeout, StaleCatalog
from asyncexec.session.atomically import atomically
from asyncexec.session.many.arrays import Bulk
from asyncexec.session.many.bulk import ArrayInsert, Form, bulk_forms
from asyncexec.session.many.pipelining import Pipeliner, Row
from asyncexec.session.session import ExecuteOptions, Session
from asyncexec.session.statement import Statement
from asyncexec.session.transaction_block import TransactionBlock
from asyncexec.values.batch import Batch
from asyncexec.values.feed import Feed

Rows = Iterable[Sequence[object]] | AsyncIterable[Sequence[object]]

_MAX_ROWS = 16_384
_MAX_BYTES = 4 << 20
# Fewer rows would not fare better: a lost connection, a deadlock, a lack of resources, a cancel.
_FINAL = ("0800", "25", "40", "53", "55", "57", "58")
_AFFECTED_TWICE = "21000"

# Calls that share a transaction take turns, since their savepoints must nest.
_turns: WeakKeyDictionary[TransactionBlock, asyncio.Lock] = WeakKeyDictionary()


async def execute_many(
    session: Session, statement: Statement, rows: Rows, options: ExecuteOptions
) -> None:
    """In the session's transaction, or else in one of its own."""
    timeout = session.context(statement.only, options).timeout
    async with atomically(session, statement.only, timeout, options.atomic) as own:
        await _Run(own, statement).all(rows, timeout)


class _Run:
    """Many rows are tried together, under a savepoint. If that fails, each half is tried in turn.

    So the error is that of the first row which fails by itself, as on one server.
    """

    def __init__(self, session: Session, statement: Statement) -> None:
        assert session.block is not None
        self._session, self._block = session, session.block
        self._statement = statement
        self._pipeliner = Pipeliner(session, statement)
        self._forms: list[Form] | None = None

    async def all(self, rows: Rows, timeout: float | None) -> None:
        max_bytes = min(_MAX_BYTES, self._session.options.memory_limit // 16)
        try:
            async with (
                asyncio.timeout(timeout) as limit,
                aclosing(_chunks(rows, max_bytes)) as chunks,
            ):
                async for chunk in chunks:
                    await self._chunk(chunk)
        except BaseException as error:
            if isinstance(error, TimeoutError) and limit.expired():
                late = QueryTimeout(f"executemany timed out after {timeout:g} s", sqlstate="57014")
                raise self._session.fail(late) from None
            self._block.fail(error)
            raise

    async def _chunk(self, rows: Sequence[Row]) -> None:
        if len(rows) == 1:
            await self._session.bind(self._statement, rows[0]).collect(_discard)
            return
        if self._forms is None:
            self._forms = await bulk_forms(self._session, self._statement, len(rows))
        while self._forms:
            form = self._forms[0]
            if (error := await self._try(partial(form.bound_to, rows))) is None:
                return
            # COPY may be stricter than INSERT, and one statement may not update a row twice.
            if isinstance(form, ArrayInsert) and error.sqlstate != _AFFECTED_TWICE:
                await self._halves(rows)
                return
            self._forms.remove(form)
        start = 0
        while start < len(rows):
            plan, end = await self._pipeliner.plan(rows, start)
            if plan is None:
                await self._chunk(rows[start:end])
            elif await self._try(partial(Bulk, plan)):
                await self._halves(rows[start:end])
            start = end

    async def _halves(self, rows: Sequence[Row]) -> None:
        await self._chunk(rows[: len(rows) // 2])
        await self._chunk(rows[len(rows) // 2 :])

    async def _try(self, bulk: Callable[[], Bulk]) -> Error | None:
        """Gives an error that it has undone, and that other statements may not meet."""
        block, feed = self._block, None
        async with _turns.setdefault(block, asyncio.Lock()):
            mark = await block.save(None)
            try:
                query, args, data = bulk()
                if data is not None:
                    await (feed := Feed(data)).open()
                statement = self._statement._replace(query=query)
                await self._session.bind(statement, args, ExecuteOptions(data=feed)).collect(
                    _discard
                )
                return None
            except Error as error:
                may_pass = isinstance(error, StaleCatalog) or not error.code.startswith(_FINAL)
                # A rollback would also undo what other tasks have run in the transaction meanwhile.
                if not (
                    may_pass and block.is_alone_since(mark) and block.transaction.phase.is_open
                ):
                    raise
                await block.roll_back_to(mark)
                return error
            finally:
                block.drop(mark)


async def _discard(_: Batch) -> None:
    """Nobody wants the rows that the statements give."""


async def _chunks(rows: Rows, max_bytes: int) -> AsyncGenerator[list[Row], None]:
    chunk: list[Row] = []
    size = 0

    def is_full_with(row: object) -> bool:
        nonlocal size
        chunk.append(values := row if type(row) is tuple else _as_tuple(row))
        size += sum(map(sys.getsizeof, values))
        if list in map(type, values):
            size += sum(sys.getsizeof(item) for v in values if type(v) is list for item in v)
        return len(chunk) >= _MAX_ROWS or size >= max_bytes

    if isinstance(rows, AsyncIterable):
        async for row in rows:
            if is_full_with(row):
                yield chunk
                chunk, size = [], 0
    else:
        for row in rows:
            if is_full_with(row):
                yield chunk
                chunk, size = [], 0
    if chunk:
        yield chunk


def _as_tuple(row: object) -> Row:
    """A copy, since a generator may fill one list again and again."""
    if isinstance(row, str | bytes | Mapping | Set) or not isinstance(row, Iterable):
        raise PlanError(
            f"each row for executemany is a sequence of arguments, not {type(row).__name__}",
            sqlstate="22023",
        )
    return tuple(row)
