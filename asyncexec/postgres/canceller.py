"""Stops the statements of one connection that nobody wants any more."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import perf_counter

from asyncexec.postgres.connect.connection import Connection
from asyncexec.postgres.protocol.pipeline import PipelinedRequest
from asyncexec.runtime.tasks import Tasks

# A cancel needs a new connection, so a statement that is about to end by itself is left to.
_GRACE_SECONDS = 0.005
_GRACE_ROUND_TRIPS = 2
_MAX_INTERVAL_SECONDS = 0.25


class Canceller:
    """`requests` are those under way, which their transaction keeps up to date.

    Once a cancel has been sent, `on_end` is told whether it can still strike anything.
    """

    def __init__(
        self, connection: Connection, requests: Sequence[PipelinedRequest], tasks: Tasks
    ) -> None:
        self.abandoned: set[PipelinedRequest] = set()
        self.task: asyncio.Task[None] | None = None
        self._connection = connection
        self._requests = requests
        self._tasks = tasks
        self._timer: asyncio.TimerHandle | None = None

    def watch(self, on_end: Callable[[bool], None]) -> None:
        """Cancels the running statement if it is abandoned, once it has had its grace."""
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if self.task is not None or not self._requests or self._requests[0] not in self.abandoned:
            return
        grace = _GRACE_SECONDS + _GRACE_ROUND_TRIPS * self._connection.wire.round_trip_seconds
        remaining = self._requests[0].started_at + grace - perf_counter()
        if remaining > 0.001:
            self._timer = asyncio.get_running_loop().call_later(remaining, self.watch, on_end)
            return
        # The cancel may strike any request in the queue, so none of their rows can count.
        for request in self._requests:
            request.ignored = True
        self.task = self._tasks.spawn(self._cancel(grace), "cancel")
        self.task.add_done_callback(lambda task: on_end(task.cancelled() or bool(task.exception())))

    async def _cancel(self, interval: float) -> None:
        # A cancel that arrives before its statement is lost, so repeat it.
        while self._requests:
            await self._connection.backend.cancel()
            with suppress(TimeoutError):
                async with asyncio.timeout(interval):
                    while self._requests:
                        await self._connection.wire.progressed.wait()
            interval = max(interval, min(2 * interval, _MAX_INTERVAL_SECONDS))
