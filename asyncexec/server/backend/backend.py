"""The protocol's messages, as one client's backend obeys them."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import aclosing, suppress
from time import monotonic

from asyncexec.config.server import ServerOptions
from asyncexec.errors import Error, PlanError
from asyncexec.executor import Executor
from asyncexec.server import replies, requests
from asyncexec.server.backend.actions import (
    EMPTY,
    MAY_WRITE,
    Query,
    commits_by_itself,
    gives_rows,
    read_action,
    statements_of,
)
from asyncexec.server.backend.answers import Answer, QueryAnswer
from asyncexec.server.backend.defaults import Defaults
from asyncexec.server.backend.interrupts import Interrupts
from asyncexec.server.backend.named import ClientPortal, Prepared
from asyncexec.server.backend.queries import AT_ONCE, FIRST_ROW, IN_TURNS
from asyncexec.server.backend.reply import Reply, row_description
from asyncexec.server.backend.runner import Report, Runner
from asyncexec.server.backend.settings import ClientSettings
from asyncexec.server.backend.window import ALL
from asyncexec.server.stream import ClientStream
from asyncexec.server.wire import Declared, Signature
from asyncexec.session.portal import Portal
from asyncexec.session.restating import restate

_WRONG_COUNT = "08P01"


class Backend:
    """Each message has a method, which sends its replies or raises an `Error`.

    It looks at the kind of the next message, if that has come. What is about to be executed need
    not be described first, and a statement that a Sync follows can commit by itself.
    """

    #: What `SHOW asyncexec.activity` gives.
    activity: Report | None = None
    #: It is told of each plain query that ran by itself, with the bytes and seconds that it took.
    on_answer: Callable[[Portal, Signature, int, float], None] | None = None
    runner: Runner  # once it has started
    _has_started = False
    _undescribed: ClientPortal | None = None  # its Describe is answered with the next Execute

    def __init__(
        self, executor: Executor, stream: ClientStream, options: ServerOptions, process_id: int
    ) -> None:
        #: The statement that runs, or that ran last.
        self.sql = ""
        self._executor = executor
        self._stream = stream
        self._options = options
        self._process_id = process_id

    @property
    def holds_resources(self) -> bool:
        """Whether it has a transaction, and so may keep shards' connections."""
        return self.runner.session.block is not None

    @property
    def idle_timeout(self) -> float | None:
        """How long the client may now be silent, if it has chosen that."""
        settings = self.runner.settings
        return (
            settings.idle_in_transaction_timeout if self.holds_resources else settings.idle_timeout
        )

    async def start(self, user: str, parameters: Mapping[str, str]) -> None:
        settings = ClientSettings(
            self._executor, await Defaults.of(self._executor.session.context())
        )
        await settings.start(parameters)
        database, limit = parameters.get("database") or user, self._options.max_prepared_statements
        self.runner = Runner(settings, self._stream, database, self._process_id, limit)
        self._has_started = True
        if self.activity is not None:
            self.runner.reports["asyncexec.activity"] = self.activity
        self._report_settings()

    async def query(self, script: str) -> None:
        runner, self.sql = self.runner, script
        runner.statements.drop("")
        if runner.portals.by_name:
            await runner.portals.close("")
        statements = await statements_of(script)
        for offset, sql in statements:
            try:
                with self._timed():
                    is_last = offset == statements[-1][0]
                    tag = await self._run_simple(sql, is_lone=len(statements) == 1)
                    if is_last:  # a commit that fails takes the place of the tag
                        await self._end_implicit()
            except Error as error:
                raise _located(error, sql, offset, script) from None
            await self._complete(tag)
            if not is_last:  # a long script may have no statement that waits
                await asyncio.sleep(0)
                await self._stream.drain()

    async def parse(self, request: requests.Parse) -> None:
        runner, self.sql = self.runner, request.sql
        if not request.name:
            runner.statements.drop("")
        if len(await statements_of(request.sql)) > 1:
            message = "cannot insert multiple commands into a prepared statement"
            raise PlanError(message, sqlstate="42601")
        with self._timed():
            prepared = await runner.prepare(request.sql, request.parameter_oids)
            if request.name or await self._next_kind() != requests.BIND:
                await runner.describe(prepared, for_good=True)
        runner.statements.add(request.name, prepared)
        self._stream.send(replies.PARSE_COMPLETE)

    async def bind(self, request: requests.Bind) -> None:
        runner = self.runner
        args: Sequence[object] = ()
        prepared = runner.statements[request.statement]
        self.sql = prepared.sql
        runner.transaction.check_allows(prepared.action)
        waits = await self._next_kind() not in (requests.DESCRIBE, requests.EXECUTE)
        with self._timed():
            if not request.portal:
                await runner.portals.close("")
            if waits or request.values or "$" in prepared.sql or len(request.result_formats) > 1:
                signature, only = (
                    await runner.describe(prepared, for_good=False),
                    runner.settings.only,
                )
                args = await runner.codec.arguments(
                    signature, request.values, request.in_binary, only
                )
                await runner.codec.check_texts(
                    signature, request.values, request.in_binary, only, thorough=waits
                )
                signature.formats(request.result_formats)
            size = len(prepared.sql) + sum(map(len, filter(None, request.values)))
            portal = runner.cursors.add(
                request.portal, prepared, args, request.result_formats, size
            )
            if waits and runner.transaction.is_explicit:
                await self._take_snapshot(portal)
        self._stream.send(replies.BIND_COMPLETE)

    async def describe(self, target: requests.Target) -> None:
        runner = self.runner
        if target.is_portal:
            portal = runner.portals.find(target.name, "portal")
            if not gives_rows(portal.prepared.action):
                self._stream.send(replies.NO_DATA)
            elif await self._next_kind() == requests.EXECUTE:
                self._undescribed = portal
            else:
                await self._describe_portal(portal)
            return
        prepared = runner.statements[target.name]
        if prepared.has_rows:
            runner.transaction.check_allows(prepared.action)
        with self._timed():
            signature = await runner.describe(prepared, for_good=True)
        self._stream.send(signature.parameter_description)
        self._stream.send(row_description(signature, (), prepared.has_rows))

    async def execute(self, request: requests.Execute) -> None:
        runner, undescribed, self._undescribed = self.runner, self._undescribed, None
        if undescribed and undescribed is not runner.portals.by_name.get(request.portal):
            await self._describe_portal(undescribed)
            undescribed = None
        portal = runner.portals.find(request.portal, "portal")
        self.sql = portal.prepared.sql
        runner.transaction.check_allows(portal.prepared.action)
        if portal.has_failed:
            raise PlanError(f'portal "{request.portal}" cannot be run', sqlstate="55000")
        if runner.session.block is None and not commits_by_itself(portal.prepared.action):
            if request.max_rows > 1 or await self._next_kind() != requests.SYNC:
                runner.transaction.begin(runner.settings.only)
        portal.is_spent = portal.prepared.action is not EMPTY
        with self._timed():
            if len(runner.portals.by_name) > 1:
                await self._take_snapshots_before(portal.prepared)
            tag = await self._execute(portal, request.max_rows, describes=undescribed is not None)
        await self._complete(tag)

    async def discard(self, target: requests.Target) -> None:
        if target.is_portal:
            await self.runner.portals.close(target.name)
        else:
            self.runner.statements.drop(target.name)
        self._stream.send(replies.CLOSE_COMPLETE)

    async def sync(self) -> None:
        """Ends the implicit transaction."""
        with self.runner.interrupts:
            await self._end_implicit()
        if self.runner.settings.is_behind:
            await self.runner.settings.catch_up()

    async def fail(self, error: Error) -> None:
        """Reports what a message's method has raised, and does what follows from an error."""
        runner, self._undescribed = self.runner, None
        runner.notifier.end_statement()
        restate(error, self.sql)
        self._stream.send(replies.error_response(error))
        with suppress(Error):  # a rollback that fails has dropped its connection, and so its work
            await runner.transaction.fail(error)
        with suppress(Error):
            await runner.settings.catch_up()

    def ready(self) -> None:
        """Reports the settings that have changed, and sends ReadyForQuery."""
        self._report_settings()
        self._stream.send(replies.READY[self.runner.transaction.status])

    def cancel(self) -> None:
        """Makes the message in hand fail with 57014, unless it is too late."""
        self.runner.interrupts.interrupt("user request")

    async def close(self) -> None:
        if self._has_started:
            await self.runner.close()

    async def _run_simple(self, sql: str, *, is_lone: bool) -> bytes:
        runner, prepared = self.runner, Prepared(sql, read_action(sql), Declared(sql))
        if prepared.action is not EMPTY:
            runner.transaction.check_allows(prepared.action)
        if not is_lone:
            runner.transaction.begin(runner.settings.only)
        if runner.portals.by_name:
            await self._take_snapshots_before(prepared)
        answer = await runner.run(prepared, ())
        if not isinstance(answer, Answer):
            return _completion(answer)
        reply = self._reply(answer, (answer.is_binary,), 0, answer.has_rows)
        await self._pour(prepared, answer, reply)
        return _completion(answer.tag(reply.count))

    async def _execute(self, portal: ClientPortal, max_rows: int, *, describes: bool) -> bytes:
        """Gives the message that ends it."""
        runner, prepared = self.runner, portal.prepared
        # Its portal ends with the Sync that follows, so nobody can ask for a second row.
        is_short = max_rows == 1 and runner.session.block is None
        is_new = portal.answer is None
        reading = FIRST_ROW if is_short else IN_TURNS if max_rows else AT_ONCE
        answer = portal.answer or await runner.run(prepared, portal.args, reading)
        if not isinstance(answer, Answer):
            if describes:
                self._stream.send(replies.NO_DATA)
            return _completion(answer)
        portal.answer, reply = answer, self._reply(answer, portal.formats, max_rows, describes)
        if is_new and (is_short or not (max_rows and answer.has_rows)):
            await self._pour(prepared, answer, reply)
        else:
            window = await runner.cursors.window_of(portal)
            async with aclosing(window.travel("forward", max_rows or ALL)) as batches:
                async for batch in batches:
                    await reply.add(batch)
            await reply.end()
        if describes and isinstance(prepared.action, Query):
            prepared.fix(answer.description)
        portal.is_spent = not answer.has_rows
        if max_rows and reply.count == max_rows:
            return replies.PORTAL_SUSPENDED
        return _completion(answer.tag(reply.count))

    def _reply(self, answer: Answer, formats: Sequence[bool], limit: int, describes: bool) -> Reply:
        codec, only = self.runner.codec, self.runner.settings.only
        return Reply(self._stream, codec, answer, formats, only, limit or ALL, describes=describes)

    async def _pour(self, prepared: Prepared, answer: Answer, reply: Reply) -> None:
        began, runner, action = monotonic(), self.runner, prepared.action
        try:
            await answer.pour(reply.add)
        finally:
            await answer.close()
        await reply.end()
        if answer.unfinished:
            runner.notifier.warn_of_unfinished(answer.unfinished)
        is_plain = isinstance(action, Query) and not (action.catalog or action.is_personal)
        if is_plain and isinstance(answer, QueryAnswer) and runner.session.block is None:
            if self.on_answer is not None and not answer.may_write:
                signature = await runner.codec.signature(answer.description)
                self.on_answer(answer.portal, signature, reply.nbytes, monotonic() - began)

    async def _describe_portal(self, portal: ClientPortal) -> None:
        runner, prepared = self.runner, portal.prepared
        runner.transaction.check_allows(prepared.action)
        with self._timed():
            if portal.answer is None:
                signature = await runner.describe(prepared, for_good=True)
            else:
                signature = await runner.codec.signature(portal.answer.description)
        has_rows = (portal.answer or prepared).has_rows
        self._stream.send(row_description(signature, portal.formats, has_rows))

    async def _take_snapshot(self, portal: ClientPortal) -> None:
        """A query sees the rows as they were when it was bound, whatever runs before it is read."""
        action = portal.prepared.action
        if isinstance(action, Query) and not (action.may_write or action.is_personal):
            answer = await self.runner.run(portal.prepared, portal.args, IN_TURNS)
            if isinstance(answer, QueryAnswer) and not answer.may_write:
                portal.answer = answer
                await (await self.runner.cursors.window_of(portal)).start()

    async def _take_snapshots_before(self, prepared: Prepared) -> None:
        runner = self.runner
        if runner.session.block is not None and isinstance(prepared.action, MAY_WRITE):
            for portal in [*runner.portals.by_name.values()]:
                if portal.answer is None and not (portal.is_spent or portal.prepared is prepared):
                    await self._take_snapshot(portal)

    async def _end_implicit(self) -> None:
        runner = self.runner
        if runner.session.block is not None or runner.portals.by_name:
            await runner.transaction.end_implicit()

    async def _complete(self, message: bytes) -> None:
        runner = self.runner
        runner.notifier.end_statement()
        self._stream.send(message)
        if runner.settings.is_behind:
            await runner.settings.catch_up()

    async def _next_kind(self) -> int | None:
        return await self._stream.next_kind() if self._stream.has_input else None

    def _timed(self) -> Interrupts:
        return self.runner.interrupts.within(self.runner.settings.statement_timeout)

    def _report_settings(self) -> None:
        for message in self.runner.settings.changes():
            self._stream.send(message)


def _completion(tag: str | None) -> bytes:
    return replies.EMPTY_QUERY if tag is None else replies.command_complete(tag)


def _located(error: Error, sql: str, offset: int, script: str) -> Error:
    """For one of a script's statements."""
    if isinstance(error, PlanError) and error.sqlstate == _WRONG_COUNT:
        return PlanError("there is no parameter $1", sqlstate="42P02")
    restate(error, sql)
    error.sql, error.position = script, error.position and error.position + offset
    return error
