"""Blocking input and output that Ctrl-C need not wait for."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

T = TypeVar("T")


class DaemonThread:
    """Runs calls in order, until one fails.

    Python would wait at exit for a pool's thread stuck on a full pipe.
    """

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], object]] | None] = SimpleQueue()
        self._outcomes: deque[asyncio.Future[Any]] = deque()
        Thread(target=self._serve, name="asyncexec output", daemon=True).start()

    def start(self, function: Callable[..., T], *args: object) -> asyncio.Future[T]:
        outcome: Future[T] = Future()
        self._calls.put((outcome, lambda: function(*args)))
        self._outcomes.append(asyncio.wrap_future(outcome))
        return self._outcomes[-1]

    async def catch_up(self, *, leaving: int = 0) -> None:
        """Waits for all but the last `leaving` calls, and raises what they raised."""
        while len(self._outcomes) > leaving:
            await self._outcomes[0]
            self._outcomes.popleft()

    def close(self) -> None:
        for outcome in self._outcomes:
            outcome.cancel()
        self._calls.put(None)

    def _serve(self) -> None:
        for outcome, call in iter(self._calls.get, None):
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(call())
                except BaseException as error:
                    outcome.set_exception(error)
                    return


async def in_a_daemon_thread(function: Callable[..., T], *args: object) -> T:
    with closing(DaemonThread()) as thread:
        return await thread.start(function, *args)
