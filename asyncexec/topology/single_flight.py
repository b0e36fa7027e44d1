"""Reads of metadata that many calls may wait for, and that none must wait for needlessly."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Hashable, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from asyncexec.errors import ClosedError, Error, ShardError
from asyncexec.runtime.tasks import Signal, Tasks

# When any one answer will do, so many are asked at once, and as many more while none comes.
_WAVE = 16
_WAVE_SECONDS = 0.05


@dataclass
class Reachability:
    """Which shards one call has found down, or has waited for in vain, while it is planned."""

    down: dict[str, Error] = field(default_factory=dict)  # it does not try these again
    awaited: list[str] = field(default_factory=list)  # for the message of a timeout

    def note_failure(self, names: Sequence[str], error: Error) -> None:
        for name in names:
            self.down.setdefault(name, _as_from(name, error))


class Fetch(NamedTuple):
    """A read of metadata that several calls may want at once."""

    subject: Hashable
    edition: Hashable  # those with the same subject and edition share a run
    names: Sequence[str]  # of the shards that its failure takes out
    run: Callable[[], Coroutine[Any, Any, None]]


@dataclass(eq=False)
class _Run:
    fetch: Fetch
    task: asyncio.Task[None]
    waiters: int = 0
    expiry: asyncio.TimerHandle | None = None


class SingleFlight:
    """Runs each fetch once for all the calls that wait for it.

    A run outlives its callers, whose successors may want it, by `unwanted_seconds` at most.
    """

    stopped = True  # to an executor, which closes it with its queries, it is no running query

    def __init__(self, tasks: Tasks, unwanted_seconds: float) -> None:
        self._tasks = tasks
        self._unwanted_seconds = unwanted_seconds
        self._runs: dict[Hashable, list[_Run]] = {}  # by subject
        self._closed = False

    def start(self, fetch: Fetch) -> None:
        self._expire_if_unwanted(self._run_of(fetch))

    async def wait(
        self,
        fetches: Sequence[Fetch],
        reachability: Reachability,
        *,
        any_one: bool = False,
        give_up_on_failure: bool = False,
    ) -> None:
        """Until all have ended, or `any_one` has succeeded. `reachability` gets the failures."""
        waves = -(-len(fetches) // _WAVE) if any_one else 1
        # Neighbours tend to share a host, so each wave is drawn from the whole list.
        unasked = [fetches[first::waves] for first in reversed(range(waves))]
        joined: dict[asyncio.Task[None], tuple[Fetch, _Run]] = {}
        ended: list[asyncio.Task[None]] = []
        changed = Signal()

        def on_end(task: asyncio.Task[None]) -> None:
            ended.append(task)
            changed.notify()

        try:
            while unasked or joined:
                for fetch in unasked.pop() if unasked else ():
                    run = self._run_of(fetch)
                    run.waiters += 1
                    run.task.add_done_callback(on_end)
                    joined[run.task] = fetch, run
                if joined and not ended:
                    await asyncio.wait([changed.wait()], timeout=_WAVE_SECONDS if unasked else None)
                enough = False
                while ended:
                    fetch, run = joined.pop(ended.pop())
                    succeeded = _succeeded(run.task, fetch, reachability)
                    enough |= any_one if succeeded else give_up_on_failure
                if enough:
                    return
        except asyncio.CancelledError:
            reachability.awaited += (name for fetch, _ in joined.values() for name in fetch.names)
            raise
        finally:
            for _, run in joined.values():
                run.task.remove_done_callback(on_end)
                run.waiters -= 1
                self._expire_if_unwanted(run)

    def abort(self, error: Error) -> None:
        self._closed = True
        self._tasks.cancel([run.task for runs in self._runs.values() for run in runs])

    def _run_of(self, fetch: Fetch) -> _Run:
        if self._closed:
            raise ClosedError("the executor was closed")
        runs = self._runs.get(fetch.subject, [])
        for run in runs:
            if run.fetch.edition == fetch.edition and not run.task.done():
                return run
        # A silent server would collect one for each refresh. The oldest may be nearly connected.
        for run in runs[1:]:
            self._expire(run)
        new = _Run(fetch, self._tasks.spawn(fetch.run(), "fetch"))
        self._runs.setdefault(fetch.subject, []).append(new)
        new.task.add_done_callback(lambda _: self._forget(new))
        return new

    def _expire_if_unwanted(self, run: _Run) -> None:
        if not run.waiters and not run.task.done() and run.expiry is None:
            loop = asyncio.get_running_loop()
            run.expiry = loop.call_later(self._unwanted_seconds, self._expire, run)

    def _expire(self, run: _Run) -> None:
        _stop_timer(run)
        if not run.waiters:
            self._forget(run)  # stopping takes a while, and nobody must join it meanwhile
            self._tasks.cancel([run.task])

    def _forget(self, run: _Run) -> None:
        _stop_timer(run)
        if run in (runs := self._runs.get(run.fetch.subject, [])):
            runs.remove(run)
            if not runs:
                del self._runs[run.fetch.subject]


def _stop_timer(run: _Run) -> None:
    if run.expiry is not None:
        run.expiry.cancel()
        run.expiry = None


def _succeeded(task: asyncio.Task[None], fetch: Fetch, reachability: Reachability) -> bool:
    if task.cancelled():
        raise ClosedError("the executor was closed")
    error = task.exception()
    if isinstance(error, ShardError):
        reachability.note_failure(fetch.names, error)
    elif error is not None:
        raise error
    return error is None


def _as_from(shard: str, error: Error) -> Error:
    own = copy(error)
    own.shard = shard
    return own
