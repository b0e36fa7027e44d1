"""Runs one utility statement on the shards, and gives it one server's outcome."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import NamedTuple

from asyncexec.errors import (
    Deadlock,
    Error,
    PlanError,
    ShardError,
    UnsupportedError,
    listed,
    read_only,
)
from asyncexec.nodes import Append
from asyncexec.nodes.labelled import Labelled, status_row
from asyncexec.nodes.shard_statement import ShardStatement
from asyncexec.postgres.protocol.settings import Settings
from asyncexec.server.schema.ddl import checks
from asyncexec.server.schema.ddl.code import targets_of_code
from asyncexec.server.schema.ddl.create_as import empty_table, filling
from asyncexec.server.schema.ddl.definitions import Definition
from asyncexec.server.schema.ddl.locks import parts_of_lock
from asyncexec.server.schema.ddl.targets import Fleet, Targets
from asyncexec.server.schema.ddl.unique_keys import NewKeys
from asyncexec.server.schema.tenants import shards_of
from asyncexec.server.schema.timing import in_time
from asyncexec.session.context import StatementContext
from asyncexec.session.portal import Outcome
from asyncexec.session.session import ExecuteOptions, Session
from asyncexec.session.statement import Statement
from asyncexec.session.tenant_names import is_a_tenant
from asyncexec.session.transaction_block import TransactionOptions
from asyncexec.sql.outline import outline
from asyncexec.topology.shard import Shard

_COMMITS_INSIDE = "2D000"
_STATUS = status_row("", "").columns[1:]
_MAX_DEADLOCKS = 10


class Done(NamedTuple):
    """A statement's command tag, and the shards on which its commit waits for a recovery."""

    tag: str
    unfinished: Mapping[str, Error]


@dataclass(frozen=True)
class _DatabaseStatement(ShardStatement):
    """One that a tenant runs for its whole database, and so without its own schema."""

    def settings_on(self, shard: Shard) -> Settings:
        return shard.default_path


class Migration:
    """Its steps are statements of the session, so they share its transaction and its timeout."""

    def __init__(
        self, session: Session, only: tuple[str, ...] | None, options: ExecuteOptions
    ) -> None:
        self._session = session
        self._only = only
        self._options = options

    @property
    def _context(self) -> StatementContext:
        return self._session.context(self._only, self._options)

    async def run(self, definition: Definition, args: Sequence[object]) -> Done:
        definition.refuse()
        self._check_allowed(definition)
        if self._session.block is None and not definition.commits_by_itself:
            try:
                return await self._run_in_own_transaction(definition, args)
            except ShardError as error:
                if error.sqlstate != _COMMITS_INSIDE:
                    raise
        return Done(await self._run(definition, args), {})

    async def _run_in_own_transaction(self, definition: Definition, args: Sequence[object]) -> Done:
        """It takes its locks on all shards at once, so it may deadlock where it should queue."""
        session, tries = self._session, 0
        while True:
            session.begin(TransactionOptions(), self._only)
            try:
                tag = await self._run(definition, args)
            except BaseException as error:
                await session.rollback()
                if not isinstance(error, Deadlock) or (tries := tries + 1) == _MAX_DEADLOCKS:
                    raise
            else:
                return Done(tag, await session.commit())

    def _check_allowed(self, definition: Definition) -> None:
        context, command = self._context, outline(definition.sql).command
        if definition.kind == "LockStmt" and context.block is None:
            raise PlanError("LOCK TABLE can only be used in transaction blocks", sqlstate="25P01")
        # A shard judges these, since they may only read.
        if definition.kind in ("LockStmt", "DoStmt", "CallStmt"):
            return
        if not context.options.writable:
            raise read_only(f"{command} changes the database")
        if context.is_read_only and definition.kind not in ("VacuumStmt", "CheckPointStmt"):
            raise PlanError(
                f"cannot execute {command} in a read-only transaction", sqlstate="25006"
            )

    async def _run(self, definition: Definition, args: Sequence[object]) -> str:
        """Gives the command tag."""
        async with in_time(context := self._context):
            shards = await shards_of(context, since=monotonic())
            fleet = await Fleet.read(context, shards, definition.subjects)
            if definition.kind == "LockStmt":
                if (parts := parts_of_lock(context, definition, fleet)) != [definition]:
                    for part in parts:
                        await self._run(part, args)
                    return "LOCK TABLE"
            targets = fleet.targets(definition)
            if definition.kind in ("DoStmt", "CallStmt"):
                targets = await targets_of_code(context, definition, fleet, targets)
            checks.check_files(context, definition, targets)
            checks.check_names(context, definition)
            keys = await NewKeys.before(context, definition, targets)
        if definition.query is not None:
            return await self._create_as(definition, targets, args)
        if definition.kind == "LockStmt" and len(targets.shards) > 1:
            # Those who want the same lock queue at the first shard, and so cannot deadlock.
            await self._execute(targets._replace(shards=targets.shards[:1]), args)
        try:
            tags = await self._execute(targets, args)
        except Error as error:
            if len(targets.shards) > 1 and context.options.placements:
                checks.advise_on_parents(context, definition, error)
            raise
        if keys is not None:
            await self._check_keys(keys, targets)
        async with in_time(context):
            await checks.check_foreign_keys(context, definition, targets)
        if definition.kind == "CreateTableAsStmt" and tags[0].startswith("SELECT"):
            return await checks.materialized(self._session, self._only, definition, tags)
        return tags[0]

    async def _create_as(
        self, definition: Definition, targets: Targets, args: Sequence[object]
    ) -> str:
        """The shards make an empty table, and the planner fills it."""
        sql = await empty_table(self._session, self._only, definition)
        [tag, *_] = await self._execute(targets._replace(sql=sql), ())
        if targets.exists or definition.fields["into"].get("skipData"):
            return tag
        statement = Statement(filling(definition), self._only)
        outcome = await self._session.execute(statement, args, self._options)
        return f"SELECT {outcome.changed_rows}"

    async def _check_keys(self, keys: NewKeys, targets: Targets) -> None:
        """Outside a transaction, an index that fails the check is there already."""
        for key in await keys.after(self._context):
            outcome = await self._session.execute(
                Statement(key.query, self._only), (), self._options
            )
            if failure := key.failure(outcome.batches):
                if self._session.block is None:
                    await self._execute(targets._replace(sql=key.removal), ())
                raise failure

    async def _execute(self, targets: Targets, args: Sequence[object]) -> list[str]:
        """Gives each shard's tag."""
        session, sql = self._session, targets.sql
        names, block = tuple(shard.name for shard in targets.shards), session.block
        if block is not None and targets.shared and any(map(is_a_tenant, targets.shards)):
            plan = Append([Labelled([_DatabaseStatement(name, sql, args)]) for name in names])
            outcome = await session.execute(Statement(plan, names), (), self._options)
            block.changed_the_catalog()
        else:
            options = self._options._replace(atomic=None if block else False)
            outcome = await session.execute(Statement(sql, names, each=True), args, options)
        for failure in outcome.failures.values():
            done = listed([name for name in names if name not in outcome.failures])
            failure.detail = f"{failure.detail or ''} It has been done on {done}.".lstrip()
            raise failure
        return _tags(outcome) or [outline(sql).command.replace("LOCK", "LOCK TABLE")]


def _tags(outcome: Outcome) -> list[str]:
    # A read-only executor counts no rows, and keeps no tags.
    if outcome.changed_rows is None and outcome.columns[1:] not in ((), _STATUS):
        raise UnsupportedError(
            "a procedure with output parameters cannot be called, since each shard gives its own",
            sqlstate="0A000",
            hint="Make it a function, and select it.",
        )
    found = (batch.arrays[1].to_pylist() for batch in outcome.batches if batch.columns)
    return [tag for tags in found for tag in tags if tag]
