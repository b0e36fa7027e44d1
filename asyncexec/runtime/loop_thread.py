"""An event loop in a thread of its own, for callers that block."""

from __future__ import annotations

import asyncio
import atexit
import ctypes
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Generic, TypeVar

import uvloop

from asyncexec.errors import ClosedError, PlanError

T = TypeVar("T")

# Longer than any clean-up of a query, all of which have deadlines.
_PATIENCE_SECONDS = 10.0
_CALLS_PATIENCE_SECONDS = 1.0

_running: set[LoopThread] = set()


class _Job(Generic[T]):
    """Its lock is held until it ends. Unlike a condition, a lock survives Ctrl-C anywhere."""

    def __init__(self, work: Callable[[], Awaitable[T]]) -> None:
        self.work = work
        self.task: asyncio.Task[T] | None = None
        self.lock = threading.Lock()
        self.lock.acquire()

    def start(self) -> None:
        self.task = asyncio.create_task(self._run(), name="asyncexec blocking call")
        self.task.add_done_callback(self._end)

    def cancel(self) -> None:
        if self.task is None:  # the caller was interrupted before it had asked for a start
            self.lock.release()
        else:
            self.task.cancel()

    async def _run(self) -> T:
        return await self.work()

    def _end(self, task: asyncio.Task[T]) -> None:
        if not task.cancelled():
            task.exception()  # an interrupted caller will not ask for it
        self.lock.release()


class _Helpers(ThreadPoolExecutor):
    """Python stops every pool when the main thread ends, but others may still be querying."""

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        with suppress(RuntimeError):
            return super().submit(function, *args, **kwargs)
        outcome: Future[T] = Future()
        try:
            outcome.set_result(function(*args, **kwargs))
        except Exception as error:
            outcome.set_exception(error)
        return outcome


class LoopThread:
    """Runs coroutines for any other thread. `clean_up` is the last, even at the process's exit."""

    def __init__(self, clean_up: Callable[[], Awaitable[object]]) -> None:
        self._inherited = False  # through a fork, which the thread did not survive
        self._clean_up = clean_up
        self._loop = uvloop.new_event_loop()
        self._loop.set_default_executor(_Helpers(thread_name_prefix="asyncexec helper"))
        self._stopping = asyncio.Event()
        self._stopped = False
        self._guard = threading.RLock()  # a finalizer may run while it is held
        self._thread = threading.Thread(target=self._main, name="asyncexec", daemon=True)
        _running.add(self)
        self._thread.start()

    def run(self, work: Callable[[], Awaitable[T]]) -> T:
        """If the wait is interrupted, `work` is cancelled, and has ended before this raises."""
        if threading.current_thread() is self._thread:
            raise PlanError("a blocking call from the executor's own thread would never return")
        job = _Job(work)
        try:
            self._submit(job.start)
            job.lock.acquire()
        except BaseException:
            with suppress(ClosedError):
                self._submit(job.cancel)
                if job.task is None or not job.task.done():
                    job.lock.acquire(timeout=_PATIENCE_SECONDS)
            raise
        assert job.task is not None
        if job.task.cancelled():
            raise ClosedError("the executor was closed")
        return job.task.result()

    def start(self, work: Callable[[], Awaitable[Any]]) -> None:
        """Does not wait, so a finalizer may call it."""
        with suppress(ClosedError):
            self._submit(_Job(work).start)

    def stop(self) -> None:
        """Does not wait, so a finalizer may call it."""
        with suppress(ClosedError):
            self._submit(self._stopping.set, last=True)

    def join(self) -> None:
        if not self._inherited and threading.current_thread() is not self._thread:
            self._thread.join(2 * _PATIENCE_SECONDS)

    def _submit(self, callback: Callable[[], None], *, last: bool = False) -> None:
        if self._inherited:
            raise ClosedError("this was opened before the fork, and belongs to the parent process")
        with self._guard:
            if self._stopped:
                raise ClosedError("the executor is closed")
            self._stopped = last
            self._loop.call_soon_threadsafe(callback)

    def _main(self) -> None:
        # Not asyncio.run, whose ending starts a thread, which a process that is exiting may not.
        try:
            self._loop.run_until_complete(self._stopping.wait())
        finally:
            self.stop()
            try:
                self._loop.run_until_complete(self._finish())
            finally:
                self._loop.close()
                _running.discard(self)

    async def _finish(self) -> None:
        try:
            await self._clean_up()
        finally:
            await _wait_for_other_tasks(_CALLS_PATIENCE_SECONDS)  # so each gets its own error
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()
            await _wait_for_other_tasks(_PATIENCE_SECONDS)
            await self._loop.shutdown_asyncgens()


async def _wait_for_other_tasks(seconds: float) -> None:
    if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(tasks, timeout=seconds)


def _stop_all() -> None:
    threads = list(_running)
    for thread in threads:
        thread.stop()
    for thread in threads:
        thread.join()


def _disown_all() -> None:
    for thread in _running:
        thread._inherited = True
        # Never to be collected, even at exit: closing a connection here would end the parent's.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(thread))
    _running.clear()


atexit.register(_stop_all)
os.register_at_fork(after_in_child=_disown_all)
