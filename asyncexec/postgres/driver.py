"""All that touches asyncpg's internals: taking over a transport, and sending a cancel.

tests/test_driver.py fails if they change.
"""

import asyncio
from contextlib import suppress
from time import perf_counter
from typing import Any

import asyncpg
from asyncpg import connect_utils

from asyncexec.postgres.wire import Wire

ServerRefusal = asyncpg.PostgresError


class _Handover(asyncpg.Connection):
    """Remembers what asyncpg hands to a `connection_class`."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.protocol, self.transport, _, self.address, _, self.parameters = args


class Backend:
    """A server process. asyncpg opened the connection to it, and `wire` now reads it."""

    def __init__(self, connection: _Handover, connect_seconds: float, timeout: float) -> None:
        self._connection = connection
        self._timeout = timeout
        self.wire = Wire(connection.transport, connection.protocol.connection_lost, connect_seconds)
        self.encoding: str = getattr(connection.get_settings(), "server_encoding", "")
        connection.transport.set_protocol(self.wire)

    @classmethod
    async def open(cls, dsn: str, timeout: float) -> "Backend":
        started = perf_counter()
        connection = await asyncpg.connect(
            dsn, timeout=timeout, connection_class=_Handover, statement_cache_size=0
        )
        return cls(connection, perf_counter() - started, timeout)

    async def cancel(self) -> None:
        """Ask the server to interrupt whatever is running, and wait until it has passed that on."""
        connection = self._connection
        with suppress(ConnectionResetError):  # some servers answer by resetting
            async with asyncio.timeout(self._timeout):
                await connect_utils._cancel(  # type: ignore[attr-defined]
                    loop=asyncio.get_running_loop(),
                    addr=connection.address,
                    params=connection.parameters,
                    backend_pid=connection.protocol.backend_pid,
                    backend_secret=connection.protocol.backend_secret,
                )

    def close(self, reason: str = "the connection was closed") -> None:
        if self.wire.lost is None and not self._connection.transport.is_closing():
            self._connection.terminate()
        self.wire.abort(ConnectionAbortedError(reason))
