"""Does what a statement asks for."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

import pyarrow as pa

from asyncexec.errors import PlanError, UnsupportedError
from asyncexec.execution.drawn import Drawn
from asyncexec.postgres.metadata_query import Description
from asyncexec.server.backend import actions, read_only
from asyncexec.server.backend.actions import Action, Query, read_action
from asyncexec.server.backend.answers import Answer, HeldAnswer, QueryAnswer
from asyncexec.server.backend.arguments import values_of
from asyncexec.server.backend.cursors import Cursors
from asyncexec.server.backend.interrupts import Interrupts
from asyncexec.server.backend.named import Portals, Prepared, Statements
from asyncexec.server.backend.notices import Notifier
from asyncexec.server.backend.own_state import OwnState
from asyncexec.server.backend.queries import AT_ONCE, Queries
from asyncexec.server.backend.settings import ClientSettings
from asyncexec.server.backend.transaction import Transaction
from asyncexec.server.copy import dump, load, query_of, read_copy
from asyncexec.server.schema import Definition, Schema
from asyncexec.server.stream import ClientStream
from asyncexec.server.wire import Codec, Signature
from asyncexec.session import setting
from asyncexec.session.commands import Command, CommandKind, Show
from asyncexec.session.session import ExecuteOptions
from asyncexec.values import types
from asyncexec.values.ingest import Ingester
from asyncexec.values.types import Column

Report = Callable[[], Awaitable[pa.Table]]

_NO_ROWS = Description((), ())
_SETTING_KINDS = ("SET", "RESET", "SET CONSTRAINTS")


class Runner:
    """Holds all that a client has, apart from the protocol."""

    def __init__(
        self,
        settings: ClientSettings,
        stream: ClientStream,
        database: str,
        process_id: int,
        max_prepared_statements: int,
    ) -> None:
        self.settings = settings
        self.session = session = settings.session
        self._drawn = session.drawn = Drawn()
        #: What SHOW gives for these names.
        self.reports: dict[str, Report] = {}
        self.statements, self.portals = Statements(max_prepared_statements), Portals()
        self.interrupts, self.notifier = Interrupts(session), Notifier(session, stream)
        self.transaction = Transaction(session, self.portals, self.notifier, self.interrupts)
        self._schema = Schema(session, database, settings.only)
        self.codec = Codec(session, self._schema.home)
        own_state = OwnState(process_id, database, self.statements, self.portals)
        self.queries = Queries(settings, self.transaction, self._schema, own_state, self.interrupts)
        self.cursors = Cursors(settings, self.portals, self.transaction, self.queries)
        self._stream = stream

    async def prepare(self, sql: str, parameter_oids: Sequence[int]) -> Prepared:
        if (action := read_action(sql)) is not actions.EMPTY:
            self.transaction.check_allows(action)
        declared = await self.codec.declare(sql, parameter_oids)
        if declared.sql is not sql:
            action = read_action(declared.sql)
        return Prepared(sql, action, declared, parameter_oids)

    async def describe(self, prepared: Prepared, *, for_good: bool) -> Signature:
        """`for_good` fixes a query's columns, and so first asks whether they have changed."""
        if prepared.signature is None or (for_good and prepared.columns is None):
            description, prepared.has_rows = await self._describe(prepared.action, for_good)
            prepared.signature = await self.codec.signature(description, prepared.declared)
            if for_good and isinstance(prepared.action, Query):
                prepared.fix(description)
        return prepared.signature

    async def run(
        self, prepared: Prepared, args: Sequence[object], reading: ExecuteOptions = AT_ONCE
    ) -> Answer | str | None:
        """Gives its rows, or else its tag, which the empty query has not."""
        action, only = prepared.action, self.settings.only
        self.queries.locks.check_held()
        match action:
            case Query():
                return await self.queries.start(action, args, prepared.check, reading)
            case Command():
                return await self._obey(action)
            case Show():
                return await self._show(action)
            case actions.Execute():
                return await self.run(*await self._arguments(action), reading)
            case actions.Fetch():
                return await self.cursors.fetch(action)
            case actions.Explain(subject, options):
                if isinstance(subject, actions.Execute):
                    executed, args = await self._arguments(subject)
                    subject = _query_of(executed)
                return await self.queries.explain(subject, args, options)
            case actions.Prepare():
                await self._prepare(action, prepared.sql)
                return "PREPARE"
            case actions.Deallocate(None):
                self.statements.drop_named()
                return "DEALLOCATE ALL"
            case actions.Deallocate(str(name)):
                self.statements.deallocate(name)
                return "DEALLOCATE"
            case actions.Declare():
                await self.cursors.declare(action, prepared.sql, args)
                return "DECLARE CURSOR"
            case actions.Close(None):
                await self.portals.close_those(lambda portal: portal.prepared is not prepared)
                return "CLOSE CURSOR ALL"
            case actions.Close(str(name)):
                self.portals.find(name, "cursor")
                await self.portals.close(name)
                return "CLOSE CURSOR"
            case actions.DiscardAll():
                await self._discard_all()
                return "DISCARD ALL"
            case actions.DISCARD_SEQUENCES:
                self._drawn.forget()
            case actions.Copy(sql):
                return f"COPY {await self._copy(sql)}"
            case Definition():
                if action.kind == "DoStmt" and not self.session.options.writable:
                    read_only.check_block(action.sql)
                if action.kind in ("DoStmt", "CallStmt"):
                    self._drawn.forget()
                await self._reach()
                done = await self._schema.define(action, only, args)
                self.notifier.warn_of_unfinished(done.unfinished)
                return done.tag
            case actions.Refused(message, hint):
                raise UnsupportedError(message, sqlstate="0A000", hint=hint)
        assert isinstance(action, actions.Nothing)
        return action.tag

    async def close(self) -> None:
        self.notifier.close()
        try:
            await self.portals.close_those(lambda _: True)
        finally:
            await self.session.close()
            await self.queries.locks.free_all()

    async def _describe(self, action: Action, verified: bool) -> tuple[Description, bool]:
        """With whether it has rows."""
        match action:
            case Query():
                return await self.queries.describe(action, verified=verified)
            case Show(name) if name in self.reports or self.settings.shown(name) is not None:
                return (await self._show(action)).description, True
            case Show():
                return await self.queries.describe(Query(action.query()), verified=False)
            case actions.Execute(name) if name in self.statements.by_name:
                query = _query_of(self.statements[name])
                description, has_rows = await self.queries.describe(query, verified=verified)
                return _without_parameters(description), has_rows
            case actions.Fetch(name, only_moves=False) if name in self.portals.by_name:
                portal = self.portals.by_name[name]
                answer = (await self.cursors.window_of(portal)).answer
                return _without_parameters(answer.description), True
            case actions.Explain(subject, options):
                description, _ = await self._describe(subject, False)
                return Description(description.parameters, options.columns), True
            case actions.Declare(_, query):
                description, _ = await self._describe(query, False)
                return _without_columns(description), False
            case Definition():
                return await self._schema.describe(action, self.settings.only), False
        return _NO_ROWS, False

    async def _reach(self) -> None:
        if self.session.block is not None:
            await self.session.block.reach(self.settings.only)

    async def _copy(self, sql: str) -> int:
        only = self.settings.only
        copy = read_copy(self._schema.localise(sql, only))
        if copy.writes:  # so that a cancel cannot meet a commit that it does not know of
            self.transaction.begin(only)
        await self._reach()
        if copy.is_load:
            return await load(copy, self.codec, self._stream, only)
        answer = await self.queries.start_part(await query_of(copy, self.codec, only))
        try:
            return await dump(copy, answer, self.codec, self._stream, only)
        finally:
            await answer.close()

    async def _obey(self, command: Command) -> str:
        if command.kind is CommandKind.TWO_PHASE:
            raise UnsupportedError(
                "prepared transactions are not supported",
                sqlstate="0A000",
                hint="COMMIT is atomic across the shards by itself.",
            )
        if command.kind.tag not in _SETTING_KINDS:
            return await self.transaction.obey(command, self.settings.only)
        if self.session.block is None:
            is_mode = any(name in setting.MODES for name, _ in command.settings)
            if is_mode or command.local or command.kind is CommandKind.SET_CONSTRAINTS:
                what = "SET LOCAL" if command.local else command.tag + " TRANSACTION" * is_mode
                self.notifier.warn(f"{what} can only be used in transaction blocks", "25P01")
        await self.settings.obey(command)
        return command.tag

    async def _show(self, show: Show) -> Answer:
        if show.name in self.reports:
            batches = [*Ingester(show.name).split(await self.reports[show.name]())]
            return HeldAnswer(Description((), batches[0].columns), batches, "SHOW")
        if (value := self.settings.shown(show.name)) is not None:
            return HeldAnswer.of_texts((Column(show.title, types.TEXT),), [value], "SHOW")
        answer = await self.queries.start(Query(show.query(), is_personal=True), (), None, AT_ONCE)
        if isinstance(answer, QueryAnswer):
            answer.command = "SHOW"
        return answer

    async def _prepare(self, action: actions.Prepare, text: str) -> None:
        prepared = await self.prepare(action.sql, await self.codec.oids_of(action.types))
        _query_of(prepared)
        await self.describe(prepared, for_good=True)
        prepared.sql, prepared.is_from_sql = text, True
        self.statements.add(action.name, prepared)

    async def _arguments(self, execute: actions.Execute) -> tuple[Prepared, Sequence[object]]:
        prepared = self.statements[execute.name]
        _query_of(prepared)
        signature = await self.describe(prepared, for_good=True)
        values = await values_of(execute, signature.parameters, self._compute)
        return prepared, await self.codec.arguments(signature, values, [False] * len(values))

    async def _compute(self, sql: str) -> Answer:
        self.transaction.begin(self.settings.only)  # which what it writes must share
        return await self.queries.start_part(sql)

    async def _discard_all(self) -> None:
        if self.session.block is not None:
            raise PlanError("DISCARD ALL cannot run inside a transaction block", sqlstate="25001")
        await self.portals.close_those(lambda _: True)
        await self.settings.discard()
        self._drawn.forget()
        self.statements.drop_named()
        await self.queries.locks.free_all()


def _query_of(prepared: Prepared) -> Query:
    if not isinstance(prepared.action, Query):
        raise UnsupportedError("only queries and writes can be prepared in SQL", sqlstate="0A000")
    return prepared.action


def _without_parameters(description: Description) -> Description:
    origin = description.origin and replace(description.origin, parameter_oids=())
    return Description((), description.columns, origin)


def _without_columns(description: Description) -> Description:
    origin = description.origin and replace(description.origin, fields=())
    return Description(description.parameters, (), origin)
