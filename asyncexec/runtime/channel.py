"""The queue between background producers and the one node that reads them."""

import asyncio
from collections import deque
from typing import Generic, Self, TypeVar

from asyncexec.runtime.tasks import Signal

T = TypeVar("T")


class Channel(Generic[T]):
    """Holds one item for each producer and hands them out first come, so none can starve another.

    It ends when every producer has left, and raises the first error that one left with.
    """

    def __init__(self) -> None:
        self._offers: deque[tuple[T, asyncio.Future[None]]] = deque()
        self._producers = 0
        self._error: BaseException | None = None
        self._changed = Signal()

    def join(self) -> None:
        self._producers += 1

    def leave(self, error: BaseException | None = None) -> None:
        self._producers -= 1
        self._error = self._error or error
        self._changed.notify()

    async def put(self, item: T) -> None:
        """Wait until the reader has taken `item`."""
        taken = asyncio.get_running_loop().create_future()
        self._offers.append((item, taken))
        self._changed.notify()
        await taken

    @property
    def ready(self) -> int:
        """How many items can be taken without waiting."""
        return len(self._offers)

    def check(self) -> None:
        if self._error is not None:
            raise self._error

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        while True:
            self.check()
            if self._offers:
                item, taken = self._offers.popleft()
                if not taken.done():
                    taken.set_result(None)
                return item
            if not self._producers:
                raise StopAsyncIteration
            await self._changed.wait()
