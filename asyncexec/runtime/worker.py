"""A thread of a query's own."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from time import perf_counter
from typing import Any, TypeVar

from asyncexec.values import pools

T = TypeVar("T")

# Giving pages back takes longer in a larger process, so the pause follows what it took.
_MIN_SECONDS_BETWEEN_TRIMS = 0.05
_WORK_PER_TRIM = 20


class Worker:
    """Runs calls one at a time, in a thread that starts with the first.

    Allocators keep freed memory for the thread that used it. Work that went round a pool of
    threads would leave its working copies resident in each of them.
    """

    def __init__(self, name: str, *, trims: bool = False) -> None:
        self._name = name
        self._trims = trims
        self._trim_at = 0.0
        self._executor: ThreadPoolExecutor | None = None
        self._unfinished: set[asyncio.Future[Any]] = set()

    def run(self, function: Callable[..., T], *args: object) -> asyncio.Future[T]:
        """Cancelling the future leaves the call to finish, and `close` waits for it."""
        if self._executor is None:
            self._executor = ThreadPoolExecutor(1, f"asyncexec {self._name}")
            self._trim_at = perf_counter() + _MIN_SECONDS_BETWEEN_TRIMS
        call = self._executor.submit(copy_context().run, self._call, function, args)
        running: asyncio.Future[T] = asyncio.wrap_future(call)
        self._unfinished.add(running)
        outcome = asyncio.shield(running)
        for future in (running, outcome):
            future.add_done_callback(self._forget)
        return outcome

    async def close(self) -> None:
        if self._executor is not None:
            self._executor.shutdown(wait=False)
            self._executor = None
        if self._unfinished:
            await asyncio.wait(self._unfinished)

    def _call(self, function: Callable[..., T], args: tuple[object, ...]) -> T:
        result = function(*args)
        if self._trims and (started := perf_counter()) >= self._trim_at:
            pools.give_back_unused()
            took = perf_counter() - started
            self._trim_at = started + max(_MIN_SECONDS_BETWEEN_TRIMS, _WORK_PER_TRIM * took)
        return result

    def _forget(self, future: asyncio.Future[Any]) -> None:
        self._unfinished.discard(future)
        if not future.cancelled():
            future.exception()  # an outcome that nobody came to need is not a lost error
