"""Blocking input and output that Ctrl-C need not wait for."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

T = TypeVar("T")


class DaemonThread:
    """Runs calls in order. Python would wait at exit for a pool's thread stuck on a full pipe."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], object]] | None] = SimpleQueue()
        Thread(target=self._serve, name="asyncexec output", daemon=True).start()

    def run(self, function: Callable[..., T], *args: object) -> asyncio.Future[T]:
        outcome: Future[T] = Future()
        self._calls.put((outcome, lambda: function(*args)))
        return asyncio.wrap_future(outcome)

    def close(self) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        for outcome, call in iter(self._calls.get, None):
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(call())
                except BaseException as error:
                    outcome.set_exception(error)


async def in_a_daemon_thread(function: Callable[..., T], *args: object) -> T:
    thread = DaemonThread()
    try:
        return await thread.run(function, *args)
    finally:
        thread.close()
