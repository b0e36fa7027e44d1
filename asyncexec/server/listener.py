"""Accepts clients, and sees each from its first byte to its last."""

from __future__ import annotations

import asyncio
import hmac
import logging
import secrets
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, Self
from urllib.parse import quote

from asyncexec.config.server import ServerOptions
from asyncexec.errors import Error
from asyncexec.executor import Executor
from asyncexec.server import login, replies
from asyncexec.server.accounts import OWNER, Accounts, Credentials
from asyncexec.server.backend.backend import Backend
from asyncexec.server.connection import Connection, shutting_down
from asyncexec.server.stream import ClientStream, Hangup

_log = logging.getLogger("asyncexec.server")


def serve(executor: Executor, **options: Any) -> Server:
    """A server for `executor`, to be entered with `async with`. docs/server.md has the options."""
    return Server(executor, ServerOptions.parse(options))


@dataclass(eq=False)
class Client:
    stream: ClientStream
    secret: bytes = field(default_factory=lambda: secrets.token_bytes(4))
    backend: Backend | None = None
    connection: Connection | None = None


class Server:
    def __init__(self, executor: Executor, options: ServerOptions) -> None:
        self._options = options
        self._tls = login.load_tls(options)
        self._credentials = Credentials(options.users)
        self._accounts = Accounts(executor, options.users)
        self._clients: dict[int, Client] = {}
        self._tasks: dict[Client, asyncio.Task[None]] = {}
        self._count = 0

    @property
    def dsn(self) -> str:
        password = self._credentials.password
        who = f"{OWNER}:{quote(password)}@" if password else ""
        return f"postgresql://{who}{self._options.host}:{self.port}/{OWNER}"

    async def __aenter__(self) -> Self:
        options = self._options
        self._listener = await asyncio.get_running_loop().create_server(
            lambda: ClientStream(
                self._accept, login.MAX_LOGIN_MESSAGE_BYTES, options.stall_timeout
            ),
            options.host,
            options.port,
        )
        self.port: int = self._listener.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_: object) -> None:
        self._listener.close()
        for task in self._tasks.values():
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks.values())
        await self._accounts.close()

    def _accept(self, stream: ClientStream) -> None:
        client = Client(stream)
        self._tasks[client] = asyncio.create_task(self._attend(client), name="asyncexec client")
        self._tasks[client].add_done_callback(lambda _: self._tasks.pop(client))
        self._tasks[client].add_done_callback(lambda _: stream.close())

    async def _attend(self, client: Client) -> None:
        stream, options, began = client.stream, self._options, monotonic()
        self._count += 1
        number = self._count
        try:
            startup = await login.read_startup(stream, self._tls)
            if isinstance(startup, login.CancelRequest):
                target = self._clients.get(startup.process_id)
                if target and target.backend and hmac.compare_digest(target.secret, startup.secret):
                    target.backend.cancel()
                return
            await login.authenticate(stream, startup, self._credentials, self._tls)
            stream.max_message_bytes = options.max_message_size
            executor = await self._accounts.executor_of(startup.user)
            client.backend = Backend(executor, stream, options, number)
            await client.backend.start(startup.user, startup.parameters)
            stream.send(replies.backend_key(number, client.secret))
            self._clients[number] = client
            stream.on_lost = client.backend.cancel
            await Connection(stream, client.backend, options.stall_timeout).run()
        except Hangup as hangup:
            if hangup.error:
                stream.send(replies.error_response(hangup.error, "FATAL"))
        except Error as error:
            stream.send(replies.error_response(error, "FATAL"))
        except asyncio.CancelledError:
            stream.send(replies.error_response(shutting_down(), "FATAL"))
        finally:
            _log.info("client %d left after %.1f s", number, monotonic() - began)
            self._clients.pop(number, None)
            if client.backend:
                await client.backend.close()
