"""Accepts clients, keeps them within their limit, and sees them off."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import pyarrow as pa

from asyncexec.config.server import ServerOptions
from asyncexec.errors import ClosedError, Error
from asyncexec.executor import Executor
from asyncexec.server import login, sockets
from asyncexec.server.accounts import Accounts, Credentials
from asyncexec.server.activity import Activity, as_table
from asyncexec.server.client import Client, Services
from asyncexec.server.connection import shutting_down
from asyncexec.server.peers import Peers
from asyncexec.server.stream import ClientStream

# Connections that have not yet said what they want. A cancel must get in when the server is full.
MAX_NEWCOMERS = 1000
# Above any real one, which pg_terminate_backend(pg_backend_pid()) would end on a shard.
_PROCESS_IDS = (5_000_000, 2**31 - 1)


def serve(executor: Executor, **options: Any) -> Server:
    """A server for `executor`, to be entered with `async with`. docs/server.md has the options."""
    return Server(executor, ServerOptions.parse(options))


class Share(NamedTuple):
    """A worker's part in a server that has several."""

    socket: socket.socket
    credentials: Credentials
    peers: Peers


class Server:
    """It writes only if its executor does. Leaving its block disconnects every client."""

    def __init__(
        self, executor: Executor, options: ServerOptions, share: Share | None = None
    ) -> None:
        self._executor = executor
        self._options = options
        self._share = share
        self._peers = share.peers if share else Peers()
        credentials = share.credentials if share else Credentials(options.users)
        self._accounts = Accounts(executor, options.users, credentials)
        self._services = Services(
            options,
            login.load_tls(options),
            self._accounts,
            self._admit,
            self._cancel,
            self._activity_of,
        )
        self._clients: dict[int, Client] = {}
        self._newcomers: dict[Client, None] = {}
        self._listeners: list[asyncio.Server] = []
        self._address: tuple[str, int] | None = None
        self._process_ids = _process_ids(self._peers)

    @property
    def port(self) -> int:
        return self._bound[1]

    @property
    def dsn(self) -> str:
        """With a user and a password, unless users are configured."""
        return self._accounts.credentials.dsn(sockets.spelled(*self._bound))

    def activity(self) -> list[Activity]:
        """What each client is doing."""
        return [*filter(None, (client.activity for client in self._clients.values()))]

    async def drain(self) -> None:
        """Takes no more clients, and waits up to `drain_timeout` for their transactions to end."""
        self._listeners[0].close()
        for client in self._clients.values():
            client.drain()
        await self._departures(self._options.drain_timeout)

    async def __aenter__(self) -> Self:
        if self._address is not None:
            raise ClosedError("a server can be entered only once")
        self._executor.session.state.check_usable()
        listening = self._share.socket if self._share else sockets.listen(self._options)[0]
        self._address = listening.getsockname()[:2]
        loop = asyncio.get_running_loop()
        self._listeners.append(
            await loop.create_server(self._new_stream, sock=listening, backlog=sockets.BACKLOG)
        )
        if self._peers.others:
            self._listeners.append(await self._peers.listen(self._answer))
        return self

    async def __aexit__(self, *_: object) -> None:
        for listener in self._listeners:
            listener.close()
        try:
            while self._clients:
                for client in self._clients.values():
                    client.stop(shutting_down())
                await self._departures(None)
        finally:
            await self._accounts.close()

    @property
    def _bound(self) -> tuple[str, int]:
        if self._address is None:
            raise ClosedError("enter the server first: `async with serve(executor) as server:`")
        return self._address

    async def _departures(self, timeout: float | None) -> None:
        if self._clients:
            await asyncio.wait([client.task for client in self._clients.values()], timeout=timeout)

    def _new_stream(self) -> ClientStream:
        stall_timeout = self._options.stall_timeout
        return ClientStream(self._accept, login.MAX_LOGIN_MESSAGE_BYTES, stall_timeout)

    def _accept(self, stream: ClientStream) -> None:
        if not self._listeners[0].is_serving():
            stream.close()
            return
        if len(self._newcomers) >= MAX_NEWCOMERS:  # the one that has dawdled longest makes room
            next(iter(self._newcomers)).stop(_too_many())
        process_id = next(number for number in self._process_ids if number not in self._clients)
        client = self._clients[process_id] = Client(stream, process_id, self._services)
        self._newcomers[client] = None
        client.task.add_done_callback(lambda _: self._forget(client))

    def _admit(self, client: Client) -> None:
        if len(self._clients) - len(self._newcomers) >= self._options.max_clients:
            raise _too_many()
        del self._newcomers[client]

    def _forget(self, client: Client) -> None:
        del self._clients[client.process_id]
        self._newcomers.pop(client, None)

    async def _cancel(self, request: login.CancelRequest) -> None:
        question = "cancel", request.process_id, request.secret.hex()
        if (worker := request.process_id % len(self._peers.paths)) == self._peers.number:
            self._answer(*question)
        else:
            await self._peers.ask(worker, *question)

    async def _activity_of(self, user: str) -> pa.Table:
        found = self.activity()
        for worker in self._peers.others:
            found += map(Activity._make, await self._peers.ask(worker, "activity") or ())
        return as_table([one for one in found if one.user == user])

    def _answer(self, question: str, process_id: int = 0, secret: str = "") -> object:
        if question == "activity":
            return self.activity()
        if client := self._clients.get(process_id):
            client.cancel(bytes.fromhex(secret))
        return None


def _process_ids(peers: Peers) -> Iterator[int]:
    """Their remainder tells which worker has the client."""
    step = len(peers.paths)
    while True:
        yield from range(_PROCESS_IDS[0] * step + peers.number, _PROCESS_IDS[1], step)


def _too_many() -> Error:
    return Error("sorry, too many clients already", sqlstate="53300")
