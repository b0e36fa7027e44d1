"""The executor for code that blocks: scripts, threads, forking servers and notebooks.

Each executor has a thread that runs its event loop, so it does not matter whether the caller's
thread has one.
"""

from __future__ import annotations

import asyncio
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from functools import partial, wraps
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, Self, TypeVar

import pyarrow as pa

from asyncexec import executor as asynchronous
from asyncexec import result
from asyncexec.config.arguments import ShardsArgument
from asyncexec.config.options import Isolation
from asyncexec.errors import ClosedError, Error, PlanError
from asyncexec.runtime.loop_thread import LoopThread
from asyncexec.runtime.relay import relay
from asyncexec.runtime.stats import ExecutorStats, QueryStats
from asyncexec.session.executor_state import ExecutorState
from asyncexec.session.session import Session
from asyncexec.topology.session_settings import SessionSettings
from asyncexec.values.batch import Batch

__all__ = ["Executor", "Stream", "Transaction", "connect"]

P = ParamSpec("P")
T = TypeVar("T")


def connect(shards: ShardsArgument | None = None, **options: Any) -> Executor:
    """As `asyncexec.connect`. Use it in a `with`, close it, or just let it go."""
    return Executor.of(asynchronous.connect(shards, **options))


class _Bound(NamedTuple):
    """An asynchronous object, and the thread on which it lives."""

    thread: LoopThread
    inner: Any


class _Home:
    """The asynchronous executor of this process. A forked child makes its own."""

    def __init__(self, executor: asynchronous.Executor) -> None:
        self._executor = executor
        self._process = os.getpid()
        self._locks: dict[int, threading.Lock] = {}  # by process, since a fork may copy one held
        self._bound: _Bound | None = None
        self._closed = False
        try:
            self.executor()
        except BaseException:
            self.close()
            raise

    def executor(self) -> asynchronous.Executor:
        """Starts the thread only to discover, so a server that is about to fork may have none."""
        if self._executor.session.state.undiscovered:
            self.bound()
        return self._executor

    def bound(self) -> _Bound:
        with self._lock():
            if self._closed:
                raise ClosedError("the executor is closed")
            if self._process != os.getpid():
                # Not from the arguments again: the directory or the environment may have changed.
                session = self._executor.session
                state = ExecutorState(session.state.specs, session.options)
                self._executor = asynchronous.Executor(Session(state, session.settings))
                self._process, self._bound = os.getpid(), None
            if self._bound is None:
                self._bound = _Bound(LoopThread(self._executor.close), self._executor)
                weakref.finalize(self, self._bound.thread.stop)
            bound = self._bound
        if bound.inner.session.state.undiscovered:
            bound.thread.run(bound.inner.refresh)
        return bound

    def close(self) -> None:
        with self._lock():
            self._closed = True
        if self._bound is not None:
            self._bound.thread.stop()
            self._bound.thread.join()

    def _lock(self) -> threading.Lock:
        return self._locks.setdefault(os.getpid(), threading.Lock())


def _blocking(
    method: Callable[Concatenate[Any, P], Awaitable[T]],
) -> Callable[Concatenate[Any, P], T]:
    """The method of the same name on the inner object, waited for."""

    @wraps(method)
    def call(self: _Calls, /, *args: P.args, **kwargs: P.kwargs) -> T:
        thread, inner = self._bound()
        own: Callable[P, Awaitable[T]] = getattr(inner, method.__name__)
        return thread.run(partial(own, *args, **kwargs))

    return call


def _opening(
    method: Callable[Concatenate[Any, P], object], wrapper: Callable[[_Bound, object], T]
) -> Callable[Concatenate[Any, P], T]:
    """Likewise for a method that gives something to enter."""

    @wraps(method)
    def call(self: _Calls, /, *args: P.args, **kwargs: P.kwargs) -> T:
        thread, inner = self._bound()
        return wrapper(_Bound(thread, getattr(inner, method.__name__)(*args, **kwargs)), self)

    return call


class _Block(Generic[T]):
    """An `async with` block, entered and left from another thread."""

    def __init__(self, bound: _Bound, owner: object) -> None:
        self._thread = bound.thread
        self._manager: AbstractAsyncContextManager[T] = bound.inner
        self._owner = owner  # an executor closes once nothing refers to it
        self._entered: T | None = None
        self._disarm: Callable[[], object] = lambda: None

    def __enter__(self) -> Self:
        if self._entered is not None:
            raise PlanError(f"a {type(self).__name__.lower()} can be entered only once")
        try:
            self._thread.run(self._enter)
        except BaseException as error:
            if self._entered is not None:  # Ctrl-C came just too late to stop it
                self.__exit__(type(error), error, error.__traceback__)
            raise
        return self

    def __exit__(self, *error: Any) -> None:
        self._disarm()
        try:
            self._thread.run(partial(self._manager.__aexit__, *error))
        except ClosedError:
            if error[0] is None:
                raise

    async def _enter(self) -> None:
        self._entered = await self._manager.__aenter__()
        leave = partial(self._manager.__aexit__, GeneratorExit, GeneratorExit(), None)
        # One that is dropped while open is left as if by an exception.
        self._disarm = weakref.finalize(self, self._thread.start, leave).detach


class Stream(_Block[result.Stream]):
    """A query's rows as `pyarrow.RecordBatch`es: an iterator, and a source for Arrow's readers.

    The query starts on entering or on first use, and stops on leaving, on `close`, or when the
    stream is dropped. Outside a block, a write commits on `close` or with its last row.
    """

    def __init__(self, bound: _Bound, owner: object) -> None:
        super().__init__(bound, owner)
        self._peeked: list[pa.RecordBatch] = []
        self._schema: pa.Schema | None = None
        self._claimed = threading.Lock()
        self._closed = self._in_block = False

    def __enter__(self) -> Self:
        self._in_block = True
        self._started()
        return self

    def __exit__(self, *error: Any) -> None:
        self._closed = True
        self._peeked.clear()
        if self._entered is not None:
            # If the executor has stopped it already, only a write has lost anything.
            with (
                nullcontext()
                if self._entered.cursor.portal.has_own_transaction
                else suppress(ClosedError)
            ):
                super().__exit__(*error)

    def close(self) -> None:
        self.__exit__(None, None, None)

    @property
    def columns(self) -> list[str]:
        return self._started().columns

    @property
    def failures(self) -> dict[str, Error]:
        return self._started().failures

    @property
    def stats(self) -> QueryStats:
        return self._started().stats

    @property
    def schema(self) -> pa.Schema:
        """Waits for the first batch, which stays to be read."""
        if self._schema is None:
            with suppress(StopIteration):
                self._peeked.append(next(self))
        if self._schema is None:
            stream = self._started()  # it has ended without a row
            self._schema = stream.exporter(Batch.nulls(stream.cursor.columns)).schema
        return self._schema

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> pa.RecordBatch:
        if self._peeked:
            return self._peeked.pop()
        stream = self._started()
        try:
            batch = self._thread.run(partial(anext, stream, None))
        except BaseException as error:
            self.__exit__(type(error), error, error.__traceback__)
            raise
        if batch is None:
            if stream.cursor.portal.has_own_transaction and not self._in_block:
                super().__exit__(None, None, None)
            raise StopIteration
        if self._schema is None:
            self._schema = batch.schema
        return batch

    def __arrow_c_schema__(self) -> object:
        return self.schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        reader = pa.RecordBatchReader.from_batches(self.schema, self._read_once())
        return reader.__arrow_c_stream__(requested_schema)

    def _read_once(self) -> Iterator[pa.RecordBatch]:
        # A second reader would take what is left for all there is.
        if not self._claimed.acquire(blocking=False):
            raise PlanError("a stream can be read only once; use run() to read rows twice")
        yield from self

    def _started(self) -> result.Stream:
        if self._entered is None:
            if self._closed:
                raise ClosedError("the stream is closed")
            super().__enter__()
        assert self._entered is not None
        return self._entered


class _Calls:
    """What an executor and a transaction have in common."""

    def _bound(self) -> _Bound:
        raise NotImplementedError

    run = _blocking(asynchronous.Executor.run)
    each = _blocking(asynchronous.Executor.each)
    explain = _blocking(asynchronous.Executor.explain)
    fetch = _blocking(asynchronous.Executor.fetch)
    fetchrow = _blocking(asynchronous.Executor.fetchrow)
    fetchval = _blocking(asynchronous.Executor.fetchval)
    copy = _blocking(asynchronous.Executor.copy)
    stream = _opening(asynchronous.Executor.stream, Stream)

    def executemany(
        self,
        sql: str,
        rows: Iterable[Sequence[object]],
        /,
        *,
        timeout: float | None = None,
        atomic: bool | None = None,
    ) -> None:
        """Run a statement once for each row of arguments, in order. All are kept, or none."""
        thread, inner = self._bound()
        run = partial(inner.executemany, sql, timeout=timeout, atomic=atomic)
        if isinstance(rows, Sequence | Mapping) or not isinstance(rows, Iterable):
            thread.run(partial(run, rows))
        else:  # a generator may fill one list again and again
            relay(thread, (tuple(row) if type(row) is list else row for row in rows), run)


class Transaction(_Block[Any], _Calls):
    """`asyncexec.Transaction` without `await`, for a `with`."""

    def __enter__(self) -> Self:
        inner = self._bound().inner
        inner.extent.note_caller(_caller(), inner.restriction)
        return super().__enter__()

    def transaction(self, *, timeout: float | None = None, readonly: bool = False) -> Transaction:
        """A savepoint, for a `with`. An exception undoes only what was done inside it."""
        inner = self._bound().inner.transaction(timeout=timeout, readonly=readonly)
        return Transaction(_Bound(self._thread, inner), self)

    @property
    def shards(self) -> list[str]:
        names: list[str] = self._bound().inner.shards
        return names

    def only(self, *names: str) -> Transaction:
        """The same transaction, with its statements restricted to some shards."""
        return Transaction(_Bound(self._thread, self._bound().inner.only(*names)), self)

    def _bound(self) -> _Bound:
        return _Bound(self._thread, self._manager)


def _caller() -> object:
    """Tasks that block their loop still take turns on its thread."""
    with suppress(RuntimeError):
        return asyncio.current_task() or threading.current_thread()
    return threading.current_thread()


class _View(NamedTuple):
    """How `only` and `using` have changed an executor. It outlasts a fork of the process."""

    only: tuple[str, ...] | None
    settings: SessionSettings

    def of(self, root: asynchronous.Executor) -> asynchronous.Executor:
        session = Session(root.session.state, self.settings)
        return asynchronous.Executor(session, self.only, is_view=True)


class Executor(_Calls):
    """`asyncexec.Executor` without `await`. Any number of threads may use one at once."""

    def __init__(self, home: _Home, view: _View | None) -> None:
        self._home = home
        self._view = view
        self._viewed: _Bound | None = None

    @classmethod
    def of(cls, executor: asynchronous.Executor) -> Executor:
        """Takes over one that has not been used."""
        return cls(_Home(executor), None)

    @property
    def inner(self) -> asynchronous.Executor:
        """The asynchronous executor, to be looked at. Only its own thread may run it."""
        root = self._home.executor()
        return root if self._view is None else self._view.of(root)

    plan = _blocking(asynchronous.Executor.plan)
    refresh = _blocking(asynchronous.Executor.refresh)
    setup = _blocking(asynchronous.Executor.setup)
    recover = _blocking(asynchronous.Executor.recover)
    transaction = _opening(asynchronous.Executor.transaction, Transaction)

    @property
    def shards(self) -> list[str]:
        return self.inner.shards

    def only(self, *names: str) -> Executor:
        """This executor, restricted to some shards. It shares connections and needs no close."""
        return self._like(self.inner.only(*names))

    def using(
        self, *, settings: Mapping[str, object] | None = None, isolated: Isolation | None = None
    ) -> Executor:
        """This executor, with more server `settings`, or another value of `isolated`."""
        return self._like(self.inner.using(settings=settings, isolated=isolated))

    def stats(self) -> ExecutorStats:
        """Each pool's use and waits, at this moment."""
        thread, inner = self._bound()

        async def read() -> Any:
            return inner.stats()

        stats: ExecutorStats = thread.run(read)
        return stats

    def close(self) -> None:
        """Stop every query, close every connection and end the thread."""
        if self._view is None:
            self._home.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<sync.Executor shards={self.shards}>"

    def _bound(self) -> _Bound:
        bound = self._home.bound()
        if self._view is None:
            return bound
        if self._viewed is None or self._viewed.thread is not bound.thread:
            self._viewed = _Bound(bound.thread, self._view.of(bound.inner))
        return self._viewed

    def _like(self, view: asynchronous.Executor) -> Executor:
        return Executor(self._home, _View(view.restriction, view.session.settings))
