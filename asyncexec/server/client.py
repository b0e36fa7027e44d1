"""One client, from its first byte to its last."""

from __future__ import annotations

import asyncio
import hmac
import logging
import secrets
from collections.abc import Awaitable, Callable
from functools import partial
from time import monotonic
from typing import NamedTuple

import pyarrow as pa

from asyncexec.config.server import ServerOptions
from asyncexec.errors import Error
from asyncexec.server import login, replies
from asyncexec.server.accounts import Accounts
from asyncexec.server.activity import Activity, shown
from asyncexec.server.backend.backend import Backend
from asyncexec.server.connection import Connection, shutting_down
from asyncexec.server.stream import ClientStream, Hangup

_log = logging.getLogger("asyncexec.server")

# What a client sent just before it left, such as a COMMIT, has this long to end by itself.
_GRACE_SECONDS = 0.5
_DRAIN_CHECK_SECONDS = 0.1


class Services(NamedTuple):
    """What a server does for each of its clients."""

    options: ServerOptions
    tls: login.Tls | None
    accounts: Accounts
    admit: Callable[[Client], None]  # or raises, if there are too many
    cancel: Callable[[login.CancelRequest], Awaitable[None]]
    activity: Callable[[str], Awaitable[pa.Table]]  # of one user's clients


class Client:
    def __init__(self, stream: ClientStream, process_id: int, services: Services) -> None:
        self.process_id = process_id
        self.user = ""
        self._stream = stream
        self._services = services
        self._secret = secrets.token_bytes(4)
        self._backend: Backend | None = None
        self._connection: Connection | None = None
        self._farewell: Error | None = None
        self._is_leaving = False
        self._timer = asyncio.get_running_loop().call_later(
            services.options.login_timeout, self._took_too_long
        )
        stream.on_lost = self._vanished
        self.task = asyncio.create_task(self._attend(), name="asyncexec client")
        self.task.add_done_callback(self._ended)

    @property
    def activity(self) -> Activity | None:
        if (connection := self._connection) is None or self._backend is None:
            return None
        seconds, sql = round(monotonic() - connection.since, 3), shown(self._backend.sql)
        state = connection.state.value
        return Activity(self.process_id, self.user, self._stream.peer, state, seconds, sql)

    def cancel(self, secret: bytes) -> None:
        if self._connection is not None and hmac.compare_digest(secret, self._secret):
            self._connection.cancel()

    def drain(self) -> None:
        """It may finish its statement, and its transaction."""
        if self._connection is None or self._connection.is_at_rest:
            self.stop(shutting_down())
        elif not self._is_leaving:
            self._connection.drain()
            # Nothing wakes its connection when a relayed lookup ends, or its last rows leave.
            asyncio.get_running_loop().call_later(_DRAIN_CHECK_SECONDS, self.drain)

    def stop(self, farewell: Error | None) -> None:
        # Only once: a second cancellation would interrupt the clean-up that the first began.
        if not self._is_leaving:
            self._is_leaving, self._farewell = True, farewell
            self.task.cancel()

    async def _attend(self) -> None:
        began = monotonic()
        try:
            if connection := await self._log_in():
                await connection.run()
        except Hangup as hangup:
            self._farewell = hangup.error
        except Error as error:
            self._farewell = error
        finally:
            self._is_leaving = True
            self._log_end(monotonic() - began)
            if self._backend is not None:
                await self._backend.close()

    async def _log_in(self) -> Connection | None:
        stream, (options, tls, accounts, admit, cancel, activity) = self._stream, self._services
        startup = await login.read_startup(stream, tls)
        if isinstance(startup, login.CancelRequest):
            await cancel(startup)
            return None
        self.user = startup.user
        if not (startup.is_encrypted or options.is_on_loopback):
            hint = "Connect with sslmode=verify-full."
            raise Error("this server takes only connections with TLS", sqlstate="28000", hint=hint)
        admit(self)
        await login.authenticate(stream, startup, accounts.credentials, tls)
        # From here on it is the shards that are waited for, and they have timeouts of their own.
        self._timer.cancel()
        stream.max_message_bytes = options.max_message_size
        executor = await accounts.executor_of(self.user)
        self._backend = Backend(executor, stream, options, self.process_id)
        self._backend.activity = partial(activity, self.user)
        await self._backend.start(self.user, startup.parameters)
        stream.send(replies.backend_key(self.process_id, self._secret))
        tls_note = " with TLS" * startup.is_encrypted
        _log.info("client %d: %r from %s%s", self.process_id, self.user, stream.peer, tls_note)
        self._connection = Connection(stream, self._backend, options, self.process_id)
        return self._connection

    def _log_end(self, seconds: float) -> None:
        cause = f": {self._farewell.message!r}" if self._farewell else ""
        if self._connection is not None:
            _log.info("client %d: left after %.1f s%s", self.process_id, seconds, cause)
        elif cause:
            _log.warning("client %d: refused, from %s%s", self.process_id, self._stream.peer, cause)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._timer.cancel()
        if not task.cancelled() and (fault := task.exception()):
            _log.error("client %d: a fault in asyncexec", self.process_id, exc_info=fault)
        if self._farewell is not None:
            self._stream.send(replies.error_response(self._farewell, "FATAL"))
        self._stream.close()

    def _took_too_long(self) -> None:
        seconds = self._services.options.login_timeout
        self.stop(Error(f"the client did not log in within {seconds:g} s", sqlstate="57014"))

    def _vanished(self) -> None:
        self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(_GRACE_SECONDS, self.stop, None)
