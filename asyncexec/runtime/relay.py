"""Gives an iterable's items to a coroutine on another thread, and iterates in the caller's own.

The iterable may be a cursor that is bound to that thread, or may itself make blocking calls.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, Generic, TypeVar

from asyncexec.errors import ClosedError
from asyncexec.runtime.loop_thread import LoopThread

T = TypeVar("T")
Consumer = Callable[[AsyncIterator[T]], Coroutine[Any, Any, None]]

_ITEMS_AT_ONCE = 256


def relay(thread: LoopThread, items: Iterable[T], consume: Consumer[T]) -> None:
    """If the iterable raises, `consume` is cancelled."""
    far_end, remaining = _FarEnd(consume), iter(items)
    try:
        while thread.run(partial(far_end.put, [*islice(remaining, _ITEMS_AT_ONCE)])):
            pass
    except BaseException:
        with suppress(ClosedError):
            thread.run(far_end.cancel)
        raise


class _FarEnd(Generic[T]):
    def __init__(self, consume: Consumer[T]) -> None:
        self._consume = consume
        self._given: asyncio.Queue[list[T]] = asyncio.Queue()
        self._wants_more: asyncio.Future[None]
        self._task: asyncio.Task[None] | None = None

    async def put(self, items: list[T]) -> bool:
        """Whether more are wanted. No items are the end."""
        self._wants_more = asyncio.get_running_loop().create_future()
        self._given.put_nowait(items)
        self._task = self._task or asyncio.create_task(self._consume(self._items()))
        await asyncio.wait([self._task, self._wants_more], return_when=asyncio.FIRST_COMPLETED)
        if self._task.done():
            self._task.result()
        return not self._task.done()

    async def cancel(self) -> None:
        if self._task is not None:
            self._task.cancel()
            await asyncio.gather(self._task, return_exceptions=True)

    async def _items(self) -> AsyncIterator[T]:
        while items := await self._given.get():
            for item in items:
                yield item
            self._wants_more.set_result(None)
