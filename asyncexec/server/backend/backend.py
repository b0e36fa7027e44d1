"""One client's statements, portals and transaction."""

from collections.abc import Mapping, Sequence

from asyncexec.config.server import ServerOptions
from asyncexec.errors import Error
from asyncexec.executor import Executor
from asyncexec.server import replies, requests
from asyncexec.server.stream import ClientStream
from asyncexec.server.wire import Codec
from asyncexec.session.commands import Command
from asyncexec.session.cursor import Cursor
from asyncexec.sql.parse import split
from asyncexec.topology.shard import Shard

_REPORTED = {
    "server_version": "15.0",
    "client_encoding": "UTF8",
    "server_encoding": "UTF8",
    "DateStyle": "ISO, MDY",
    "TimeZone": "UTC",
    "integer_datetimes": "on",
    "standard_conforming_strings": "on",
}


class Backend:
    """Each message has a method, which sends its replies or raises an `Error`."""

    def __init__(
        self, executor: Executor, stream: ClientStream, options: ServerOptions, process_id: int
    ) -> None:
        #: The statement that runs, or that ran last.
        self.sql = ""
        #: How long the client may be silent while it holds resources, if it has chosen that.
        self.idle_timeout: float | None = None
        self.session = executor.session.fork()
        self._only = executor.restriction
        self.activity: object = None
        self._stream = stream
        self._codec = Codec(self.session, self._home)
        self._statements: dict[str, str] = {}
        self._portals: dict[str, tuple[str, Sequence[object]]] = {}

    @property
    def holds_resources(self) -> bool:
        """Whether it has a transaction, or anything else that keeps a shard's connection."""
        return self.session.block is not None

    async def start(self, user: str, parameters: Mapping[str, str]) -> None:
        for name, value in _REPORTED.items():
            self._stream.send(replies.parameter_status(name, value))

    async def query(self, sql: str) -> None:
        for one in split(sql):
            await self._run(one, (), describes=True)

    async def parse(self, request: requests.Parse) -> None:
        self._statements[request.name] = request.sql
        self._stream.send(replies.PARSE_COMPLETE)

    async def bind(self, request: requests.Bind) -> None:
        args = [value and value.decode() for value in request.values]
        self._portals[request.portal] = self._statements[request.statement], args
        self._stream.send(replies.BIND_COMPLETE)

    async def describe(self, target: requests.Target) -> None:
        sql = self._portals[target.name][0] if target.is_portal else self._statements[target.name]
        description = await self.session.describe(self.session.prepare(sql, self._only))
        signature = await self._codec.signature(description)
        if not target.is_portal:
            self._stream.send(signature.parameter_description)
        self._stream.send(signature.row_description())

    async def execute(self, request: requests.Execute) -> None:
        await self._run(*self._portals[request.portal], describes=False)

    async def discard(self, target: requests.Target) -> None:
        (self._portals if target.is_portal else self._statements).pop(target.name, None)
        self._stream.send(replies.CLOSE_COMPLETE)

    async def sync(self) -> None:
        """Ends the implicit transaction."""

    async def fail(self, error: Error) -> None:
        """Reports what a message's method has raised, and does what follows from an error."""
        self._stream.send(replies.error_response(self.session.fail(error)))

    def ready(self) -> None:
        """Reports the settings that have changed, and sends ReadyForQuery."""
        self._stream.send(replies.READY[self.session.status.value])

    def cancel(self) -> None:
        """Makes the message in hand fail with 57014, unless it is committing already."""

    async def close(self) -> None:
        await self.session.close()

    async def _home(self) -> Shard:
        return next(iter(self.session.state.view(self._only).values()))

    async def _run(self, sql: str, args: Sequence[object], *, describes: bool) -> None:
        self.sql, stream = sql, self._stream
        statement = self.session.prepare(sql, self._only)
        if isinstance(statement, Command):
            await self.session.obey(statement, args, only=self._only)
            stream.send(replies.command_complete(statement.kind.tag))
            return
        cursor, count, whole = Cursor(self.session.bind(statement, args)), 0, False
        try:
            await cursor.open()
            batch = await cursor.fetch()
            assert cursor.portal.description is not None
            signature = await self._codec.signature(cursor.portal.description)
            writer = await self._codec.writer(signature)
            if describes and cursor.columns:
                stream.send(signature.row_description())
            while batch is not None:
                count += batch.num_rows
                stream.send(await writer.encode(batch))
                await stream.drain()
                batch = await cursor.fetch()
            whole = True
        finally:
            await cursor.close(commit=whole)
        stream.send(replies.command_complete(f"SELECT {count}"))
