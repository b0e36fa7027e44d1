"""Reads a client's messages once it has logged in, and gives each to its backend."""

import logging
from collections.abc import Awaitable

from asyncexec.errors import Error, UnsupportedError
from asyncexec.server import requests
from asyncexec.server.backend.backend import Backend
from asyncexec.server.requests import ProtocolViolation
from asyncexec.server.stream import ClientStream, Hangup

_log = logging.getLogger("asyncexec.server")

# After each of these the client waits for ReadyForQuery.
_LAST = frozenset({requests.QUERY, requests.SYNC, requests.FUNCTION_CALL})
# A client goes on sending these after its COPY has failed.
_IGNORED = frozenset({requests.COPY_DATA, requests.COPY_DONE, requests.COPY_FAIL})


class Connection:
    def __init__(self, stream: ClientStream, backend: Backend, stall_timeout: float) -> None:
        #: Whether it waits for a new request, and has no transaction or other work under way.
        self.is_at_rest = False
        self.is_draining = False  # it is to end as soon as it is at rest
        self._stream = stream
        self._backend = backend
        self._stall_timeout = stall_timeout

    async def run(self) -> None:
        """Returns when the client says goodbye, and else raises `Hangup`."""
        stream, backend = self._stream, self._backend
        is_ready, skips = True, False
        backend.ready()
        while True:
            kind, body = await self._next(is_ready)
            if kind == requests.TERMINATE:
                return
            # After an error, the rest of a pipeline is passed over.
            if kind in _IGNORED or (skips and kind != requests.SYNC):
                continue
            is_ready, skips = kind in _LAST, False
            try:
                await self._obey(kind, body)
            except Hangup:
                raise
            except Exception as failure:
                error = failure if isinstance(failure, Error) else _internal(failure)
                await backend.fail(error)
                stream.flush()
                skips = not is_ready
            if is_ready:
                backend.ready()
            await stream.drain()

    async def _next(self, is_ready: bool) -> tuple[int, bytes]:
        self.is_at_rest = is_ready and not self._backend.holds_resources
        if self.is_at_rest and self.is_draining:
            raise Hangup(shutting_down())
        timeout = None if self.is_at_rest else self._backend.idle_timeout or self._stall_timeout
        try:
            return await self._stream.receive(timeout)
        except TimeoutError:
            message = "terminating connection due to idle-in-transaction timeout"
            raise Hangup(Error(message, sqlstate="25P03")) from None
        finally:
            self.is_at_rest = False

    def _obey(self, kind: int, body: bytes) -> Awaitable[None]:
        backend = self._backend
        match kind:
            case requests.QUERY:
                return backend.query(requests.read_text(body))
            case requests.BIND:
                return backend.bind(requests.read_bind(body))
            case requests.EXECUTE:
                return backend.execute(requests.read_execute(body))
            case requests.SYNC:
                return backend.sync()
            case requests.DESCRIBE:
                return backend.describe(requests.read_target(body))
            case requests.PARSE:
                return backend.parse(requests.read_parse(body))
            case requests.CLOSE:
                return backend.discard(requests.read_target(body))
            case requests.FLUSH:
                self._stream.flush()
                return self._stream.drain()
            case requests.FUNCTION_CALL:
                raise UnsupportedError("a function can be called only in SQL", sqlstate="0A000")
        raise Hangup(ProtocolViolation(f"invalid frontend message type {kind}"))


def shutting_down() -> Error:
    return Error("terminating connection due to administrator command", sqlstate="57P01")


def _internal(failure: Exception) -> Error:
    _log.error("a fault in asyncexec", exc_info=failure)
    return Error(f"internal error: {type(failure).__name__}", hint="The server's log has more.")
