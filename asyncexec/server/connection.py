"""Reads a client's messages once it has logged in, and gives each to its backend."""

import logging
from collections.abc import Awaitable
from enum import Enum
from time import monotonic

from asyncexec.config.server import ServerOptions
from asyncexec.errors import Error, UnsupportedError
from asyncexec.server import requests
from asyncexec.server.activity import shown
from asyncexec.server.backend.backend import Backend
from asyncexec.server.relay import Relay
from asyncexec.server.requests import ProtocolViolation
from asyncexec.server.stream import ClientStream, Hangup

_log = logging.getLogger("asyncexec.server")

# After each of these the client waits for ReadyForQuery.
_LAST = frozenset({requests.QUERY, requests.SYNC, requests.FUNCTION_CALL})
# A client goes on sending these after its COPY has failed.
_IGNORED = frozenset({requests.COPY_DATA, requests.COPY_DONE, requests.COPY_FAIL})


class State(Enum):
    """The values are those of `pg_stat_activity`."""

    IDLE = "idle"
    HOLDING = "idle in transaction"
    ACTIVE = "active"


class Connection:
    def __init__(
        self, stream: ClientStream, backend: Backend, options: ServerOptions, process_id: int
    ) -> None:
        self.state, self.since = State.ACTIVE, monotonic()
        self._is_draining = False
        self._stream = stream
        self._backend = backend
        self._relay = Relay(backend, stream)
        self._options = options
        self._process_id = process_id

    @property
    def is_at_rest(self) -> bool:
        """Whether ending it now would lose nothing."""
        return self.state is State.IDLE and not (self._relay.is_busy or self._stream.has_unsent)

    def drain(self) -> None:
        """It is to end as soon as it is at rest."""
        self._is_draining = True
        self._stream.relay = None

    def cancel(self) -> None:
        if self.state is State.ACTIVE:
            self._backend.cancel()
        else:
            self._relay.cancel()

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
                await backend.fail(failure if isinstance(failure, Error) else _internal(failure))
                if skips := not is_ready:
                    stream.flush()
            if is_ready:
                backend.ready()
                stream.flush()
            self._log_if_slow()
            await stream.drain()

    async def _next(self, is_ready: bool) -> tuple[int, bytes]:
        timeout = self._backend.idle_timeout
        if self._backend.holds_resources:
            self.state = State.HOLDING
            timeout = min(filter(None, (timeout, self._options.stall_timeout)))
        elif not is_ready:  # asyncpg prepares a statement with no Sync, and may then rest for good
            self.state, timeout = State.ACTIVE if self._stream.has_input else State.IDLE, None
        else:
            self.state = State.IDLE
            if self._is_draining:
                if self.is_at_rest:
                    raise Hangup(shutting_down())
            elif timeout is None and self._relay.may_help:
                self._stream.relay = self._relay.take
        self.since = monotonic()
        try:
            message = await self._stream.receive(timeout)
        except TimeoutError:
            is_idle = self.state is State.IDLE
            what, code = ("session", "57P05") if is_idle else ("in-transaction", "25P03")
            text = f"terminating connection due to idle-{what} timeout"
            raise Hangup(Error(text, sqlstate=code)) from None
        finally:
            self._stream.relay = None
        self.state, self.since = State.ACTIVE, monotonic()
        return message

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

    def _log_if_slow(self) -> None:
        if (seconds := monotonic() - self.since) >= self._options.slow_statement:
            sql = shown(self._backend.sql)
            _log.warning("client %d: took %.3f s: %r", self._process_id, seconds, sql)


def shutting_down() -> Error:
    return Error("terminating connection due to administrator command", sqlstate="57P01")


def _internal(failure: Exception) -> Error:
    _log.error("a fault in asyncexec", exc_info=failure)
    return Error(f"internal error: {type(failure).__name__}", hint="The server's log has more.")
