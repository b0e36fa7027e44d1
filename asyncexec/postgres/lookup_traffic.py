"""The timers and the writes of all an executor's lookups, since each would cost more than one."""

import asyncio
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

T = TypeVar("T")

# One that is still running at two sweeps in a row is given up.
SWEEP_SECONDS = 0.25
# Likewise one that still waits for a connection. A scan then opens another, if it may.
_QUEUE_SECONDS = 0.005


class Run(Protocol):
    @property
    def may_wait(self) -> bool: ...

    def begin(self) -> bool: ...

    def give_up(self) -> None: ...


class _Sweep(dict[Run, bool]):
    """Gives up those that it has seen before. Between two looks, the loop has read its sockets."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._is_due = False

    def add(self, run: Run) -> None:
        self[run] = False
        if not self._is_due:
            self._plan()

    def _plan(self) -> None:
        self._is_due = bool(self)
        if self:
            asyncio.get_running_loop().call_later(self._seconds, self._look)

    def _look(self) -> None:
        for run, was_seen in [*self.items()]:
            self[run] = True
            if was_seen:
                run.give_up()
        self._plan()


class Traffic:
    def __init__(self) -> None:
        self._running, self._waiting = _Sweep(SWEEP_SECONDS), _Sweep(_QUEUE_SECONDS)
        self._deferred: list[tuple[Callable[[Any], None], object]] = []
        self.watch, self.queue = self._running.add, self._waiting.add

    def forget(self, run: Run) -> None:
        if self._running.pop(run, None) is None:
            del self._waiting[run]

    def defer(self, write: Callable[[T], None], data: T) -> None:
        """Each write wakes a process that takes this core and its caches, so they go together."""
        if not self._deferred:
            asyncio.get_running_loop().call_soon(self._flush)
        self._deferred.append((write, data))

    def _flush(self) -> None:
        for run in [*self._waiting]:
            if run.begin():
                del self._waiting[run]
            elif not run.may_wait:
                run.give_up()
        deferred, self._deferred = self._deferred, []
        for write, data in deferred:
            write(data)
