"""A client's session: it prepares, describes and executes statements."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import replace
from enum import Enum
from typing import NamedTuple

from asyncexec.config import checks
from asyncexec.config.options import Isolation, Options
from asyncexec.errors import (
    ClosedError,
    Error,
    PlanError,
    QueryTimeout,
    UnsupportedError,
)
from asyncexec.execution.drawn import Drawn
from asyncexec.execution.notices import Notices
from asyncexec.nodes import Node
from asyncexec.planner.workers.request import PartitionRequest
from asyncexec.postgres.metadata_query import Description
from asyncexec.postgres.protocol.settings import Settings
from asyncexec.runtime.stats import NodeStats, QueryStats
from asyncexec.session import crossing_keys, setting
from asyncexec.session.commands import Command, CommandKind, Show, read_command
from asyncexec.session.constraints import set_constraints
from asyncexec.session.context import StatementContext
from asyncexec.session.executor_state import ExecutorState
from asyncexec.session.planning import Planning
from asyncexec.session.portal import Outcome, Portal
from asyncexec.session.restating import withhold_sql
from asyncexec.session.statement import Statement
from asyncexec.session.transaction_block import TransactionBlock, TransactionOptions
from asyncexec.topology.session_settings import SessionSettings
from asyncexec.values.feed import Feed


class TransactionStatus(Enum):
    """The values are those of the protocol's ReadyForQuery."""

    IDLE = "I"
    IN_TRANSACTION = "T"
    FAILED = "E"


class ExecuteOptions(NamedTuple):
    timeout: float | None = None
    partial: bool = False
    atomic: bool | None = None
    first_row_only: bool = False
    data: Feed | None = None  # the rows of a COPY
    discloses: frozenset[str] = frozenset()  # withheld settings, which this statement may read
    fetch_size: int | None = None  # unless the executor has one


_DEFAULTS = ExecuteOptions()
_NOT_RESET_WITH_ALL = frozenset({"role", "session_authorization"})


class Session:
    """Owns a client's settings and its transaction, as a connection to one PostgreSQL does.

    It holds no connection while it is idle, so a new one costs nothing. Any number of tasks may
    run statements on it at once. Those that are bound after BEGIN belong to the transaction.
    With `partitions`, its plans are for other processes to run, each for a part of the rows.
    An executor's own is `shared` by callers that know nothing of each other, so no SQL changes it.
    """

    def __init__(
        self,
        state: ExecutorState,
        settings: SessionSettings | None = None,
        partitions: PartitionRequest | None = None,
        *,
        shared: bool = True,
    ) -> None:
        self.state = state
        self.shared = shared
        self.closed = False
        self.notices: Notices | None = None  # without which the shards' are dropped
        self.drawn: Drawn | None = None  # without which `lastval` needs a transaction
        self.block: TransactionBlock | None = None
        self.first_settings = self._settings = (
            settings or state.settings
        )  # to which RESET goes back
        self._partitions = partitions

    def fork(
        self,
        settings: Mapping[str, object] | None = None,
        *,
        isolated: Isolation | None = None,
        shared: bool = False,
    ) -> Session:
        """An idle session on the same pools, with this one's settings and then `settings`."""
        own = self.settings
        if settings is not None or isolated is not None:
            given = Options.parse({"settings": settings, "isolated": isolated})
            own = own.updated(given.settings)
            if isolated is not None:
                own = replace(own, isolated=None if isolated == self.options.isolated else isolated)
        return Session(self.state, own, shared=shared)

    def keep_settings(self) -> None:
        """RESET goes back to those that it has now."""
        self.first_settings = self._settings

    @property
    def options(self) -> Options:
        return self.state.shards.options

    @property
    def settings(self) -> SessionSettings:
        return self._settings if self.block is None else self.block.settings

    @property
    def surviving_settings(self) -> SessionSettings:
        """A failure undoes those since the last savepoint, even before the rollback."""
        if (block := self.block) is None or not block.has_failed:
            return self.settings
        return block.marks[-1].settings if block.marks else self._settings

    @property
    def status(self) -> TransactionStatus:
        if self.block is None:
            return TransactionStatus.IDLE
        failed = self.block.has_failed
        return TransactionStatus.FAILED if failed else TransactionStatus.IN_TRANSACTION

    def prepare(
        self, query: str | Node, only: tuple[str, ...] | None = None
    ) -> Statement | Command:
        """Tells a command from a query, which is for the shards `only`, or else for all.

        No shard is asked. A query's mistakes are found when it is described or executed.
        """
        command = read_command(query) if isinstance(query, str) else None
        if not isinstance(command, Show):
            return command or Statement(query, only)
        # By itself, any plain query runs in a read-only transaction.
        if command.name == setting.READ_ONLY and self.block is None:
            writes = self.options.writable and not self._defaults(TransactionOptions()).readonly
            return Statement(command.query("off" if writes else "on"), only)
        return Statement(command.query(), only)

    async def describe(self, statement: Statement | Command) -> Description:
        """The types of its parameters and its columns. It is planned, but not run."""
        if isinstance(statement, Command):
            return Description((), ())
        return await self.bind(statement).describe()

    def bind(
        self, statement: Statement, args: Sequence[object] = (), options: ExecuteOptions = _DEFAULTS
    ) -> Portal:
        """For a client that wants its plan, or a `Cursor` over its rows."""
        planning = Planning(self.context(statement.only, options), statement, args)
        return Portal(planning, options.data, first_row_only=options.first_row_only)

    def execute(
        self,
        statement: Statement | Command,
        args: Sequence[object] = (),
        options: ExecuteOptions = _DEFAULTS,
    ) -> Awaitable[Outcome]:
        """Runs it to its end, and gives all its rows."""
        if isinstance(statement, Statement):
            return self.bind(statement, args, options).collect()
        return self.obey(statement, args, options)

    async def obey(
        self,
        command: Command,
        args: Sequence[object] = (),
        options: ExecuteOptions = _DEFAULTS,
        only: tuple[str, ...] | None = None,
    ) -> Outcome:
        """Whatever it has to ask, it asks of the shards `only`."""
        context, failures = self.context(only, options), dict[str, Error]()
        if command.unsupported or command.kind is CommandKind.TWO_PHASE:
            raise self.fail(command.refusal())
        if args:
            message = f"the statement takes 0 parameter(s), but {len(args)} were given"
            raise self.fail(PlanError(message, sqlstate="08P01"))
        if command.kind.delimits:
            failures |= await self._delimit(command)
        else:
            try:
                async with asyncio.timeout(context.timeout):
                    await self._change(command, context)
            except Error as error:
                withhold_sql(error)
                self.fail(error)
                raise
            except TimeoutError:
                message = f"{command.kind.value} timed out after {context.timeout:g} s"
                raise self.fail(QueryTimeout(message, sqlstate="57014")) from None
        return Outcome((), (), 0, failures, QueryStats(NodeStats(command.kind.tag)))

    def begin(self, options: TransactionOptions, only: tuple[str, ...] | None = None) -> None:
        """`only` are all the shards that it will use, if that is known."""
        self._check_open()
        if self.block is not None:
            raise PlanError("a transaction is open already", sqlstate="25001")
        self.block = TransactionBlock(self.state, self.settings, self._defaults(options), only)

    async def commit(self) -> Mapping[str, Error]:
        """Gives the shards on which the writes wait for a recovery. A failed transaction raises."""
        return await self._end(commit=True)

    async def rollback(self) -> None:
        await self._end(commit=False)

    def fail(self, error: Error) -> Error:
        """For a statement that has been refused, so that no COMMIT keeps the rest."""
        if self.block is not None:
            self.block.fail(error)
        return error

    async def close(self) -> None:
        """Rolls back its transaction. The pools are the executor's, and stay open."""
        self.closed = True
        if self.block is not None:
            await self.rollback()

    def context(
        self, only: tuple[str, ...] | None = None, options: ExecuteOptions = _DEFAULTS
    ) -> StatementContext:
        self._check_open()
        block, settings, (timeout, partial, atomic) = self.block, self.settings, options[:3]
        if options.discloses:
            settings = replace(settings, disclosed=options.discloses)
        if atomic is not None and not checks.flag("atomic", atomic) and block is not None:
            raise PlanError(
                "in a transaction, give `atomic` to transaction(), which commits it all"
            )
        if timeout is None:
            timeout = block.timeout if block else self.options.timeout
        else:
            timeout = checks.seconds("timeout", timeout)
        if partial is not False:
            checks.flag("partial", partial)
        return StatementContext(
            self.state,
            settings,
            block,
            only,
            timeout,
            partial,
            atomic,
            self._partitions,
            None if self.shared and block is None else self.change_setting,
            self.notices,
            options.fetch_size,
            self.drawn,
        )

    def _defaults(self, options: TransactionOptions) -> TransactionOptions:
        """With what SET SESSION CHARACTERISTICS has chosen."""
        if level := self.settings.get(name := "default_transaction_isolation"):
            level = options.isolation or setting.read_isolation(name, level)
            options = replace(options, isolation=level)
        if flag := self.settings.get(name := "default_transaction_read_only"):
            options = replace(options, readonly=options.readonly or setting.read_flag(name, flag))
        return options

    async def _delimit(self, command: Command) -> Mapping[str, Error]:
        if command.kind is CommandKind.BEGIN:
            self.begin(TransactionOptions())
            try:
                await self.set_modes(command.settings)
            except BaseException:
                await self.rollback()
                raise
            return {}
        block = self._open_block("no transaction is open")
        options = replace(block.options, readonly=block.is_read_only)
        failures = await self._end(commit=command.kind is CommandKind.COMMIT)
        if command.chain:
            self.block = TransactionBlock(self.state, self.settings, options, block.only)
        return failures

    async def _change(self, command: Command, context: StatementContext) -> None:
        """Outside a transaction, what would hold only for one has no effect, as in PostgreSQL."""
        kind, block = command.kind, self.block
        if block is not None and kind is not CommandKind.ROLLBACK_TO:
            block.check_open()
        if kind in (CommandKind.SAVEPOINT, CommandKind.RELEASE, CommandKind.ROLLBACK_TO):
            block = self._open_block(f"{kind.value} can only be used in transaction blocks")
            if kind is CommandKind.SAVEPOINT:
                await block.save(command.savepoint)
            elif kind is CommandKind.RELEASE:
                block.release(block.find(command.savepoint))
            else:
                await block.roll_back_to(block.find(command.savepoint))
        elif block is None and self.shared:
            raise command.refusal()
        elif kind is CommandKind.SET_CONSTRAINTS:
            if block is not None:
                await set_constraints(context, command)
        elif kind is CommandKind.RESET_ALL:
            for name in {name.lower() for name, _ in self.settings.given} - _NOT_RESET_WITH_ALL:
                self.change_setting(name, None, False)
        elif any(name in setting.MODES for name, _ in command.settings):
            await self.set_modes(command.settings)
        else:
            for name, value in command.settings:
                value = await setting.checked(context, name, value)
                if setting.can_be_kept(context, name):
                    self.change_setting(name, value, command.local)

    async def set_modes(self, modes: Settings) -> None:
        """Those of its transaction, if it has one."""
        if (block := self.block) is None:
            return
        for name, value in modes:
            if value is None:
                raise UnsupportedError(f'parameter "{name}" cannot be reset', sqlstate="0A000")
            if name == "transaction_isolation":
                await block.set_isolation(setting.read_isolation(name, value))
            elif name == setting.READ_ONLY:
                block.set_read_only(setting.read_flag(name, value))
            elif name in self.settings.withheld:
                self.change_setting(name, "on" if setting.read_flag(name, value) else "off", True)
            elif setting.read_flag(name, value):
                raise UnsupportedError("a transaction cannot be DEFERRABLE", sqlstate="0A000")

    def change_setting(self, name: str, value: str | None, local: bool) -> None:
        """To a value that has been checked. None resets it."""
        value = self.first_settings.get(name) if value is None else value
        if name == setting.READ_ONLY:
            if self.block is not None and value is not None:
                self.block.set_read_only(setting.read_flag(name, value))
        elif self.block is not None:
            self.block.change_setting(name, value, local=local)
        elif not local:
            self._settings = self._settings.updated(((name, value),))

    async def _end(self, *, commit: bool) -> Mapping[str, Error]:
        block = self._open_block("no transaction is open")
        try:
            await block.end(commit=commit)
            if commit:
                self._settings = block.lasting_settings
        except Error as error:
            if not crossing_keys.is_violation(error):
                raise
            outside = self.context()._replace(block=None)
            raise await crossing_keys.explain(outside, error, sees_all=False) from None
        finally:
            # Only now, so that a statement which comes meanwhile cannot commit by itself.
            if self.block is block:
                self.block = None
        return block.transaction.unfinished

    def _open_block(self, complaint: str) -> TransactionBlock:
        if self.block is None:
            raise PlanError(complaint, sqlstate="25P01")
        return self.block

    def _check_open(self) -> None:
        if self.closed:
            raise ClosedError("the session is closed")
