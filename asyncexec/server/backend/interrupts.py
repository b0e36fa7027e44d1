"""Stops the statement in hand, for a cancel request or `statement_timeout`."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any, Self

from asyncexec.errors import Error, QueryTimeout
from asyncexec.session.session import Session
from asyncexec.transactions.phases import Phase

_FAILED_TRANSACTION = "25P02"


class Interrupts:
    """A `with` block that can be made to raise 57014, but never after something has committed.

    It cancels the client's task, as `asyncio.timeout` does.
    """

    #: It is asked first, and gives True if it has dealt with the error.
    handler: Callable[[Error], bool] | None = None
    _task: asyncio.Task[Any] | None = None
    _cancelled: asyncio.Task[Any] | None = None
    _error: Error | None = None
    _timer: asyncio.TimerHandle | None = None

    def __init__(self, session: Session) -> None:
        self._session = session

    def within(self, seconds: float | None) -> Self:
        if seconds:
            self._timer = asyncio.get_running_loop().call_later(
                seconds, self.interrupt, "statement timeout"
            )
        return self

    def interrupt(self, cause: str) -> None:
        if (task := self._task) is None:
            return
        self._error = error = QueryTimeout(f"canceling statement due to {cause}", sqlstate="57014")
        handler, block = self.handler, self._session.block
        self.disarm()
        if block is not None and not block.transaction.phase.is_open:
            if block.transaction.phase is Phase.COMMIT:
                block.transaction.interrupt(error)
        elif not (handler and handler(error)):
            self._cancelled = task
            task.cancel()

    def disarm(self) -> None:
        """For the rest of the block."""
        self._task = self.handler = None
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def __enter__(self) -> None:
        self._task = asyncio.current_task()

    def __exit__(self, _: object, failure: BaseException | None, __: object) -> None:
        self.disarm()
        if (error := self._error) is None:
            return
        task, self._error, self._cancelled = self._cancelled, None, None
        if task is not None and not task.uncancel() and isinstance(failure, asyncio.CancelledError):
            raise error from None
        if isinstance(failure, Error) and failure.sqlstate == _FAILED_TRANSACTION:
            raise error from None  # a commit that was stopped before it began says so
