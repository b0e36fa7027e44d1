"""Describes and starts the statements that the shards run."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from asyncexec.errors import PlanError, ShardUnavailable, UnsupportedError
from asyncexec.execution.requirements import requirements_of
from asyncexec.planner.planning import Planned
from asyncexec.postgres.metadata_query import Description
from asyncexec.server.backend import read_only
from asyncexec.server.backend.actions import Query, read_query
from asyncexec.server.backend.answers import Answer, HeldAnswer, QueryAnswer
from asyncexec.server.backend.explain import ExplainOptions
from asyncexec.server.backend.interrupts import Interrupts
from asyncexec.server.backend.locks import SessionLocks
from asyncexec.server.backend.named import USERS_TYPES
from asyncexec.server.backend.notices import expect_statement_triggers
from asyncexec.server.backend.own_state import OwnState
from asyncexec.server.backend.settings import APPLICATION, ClientSettings, Only
from asyncexec.server.backend.transaction import Transaction
from asyncexec.server.schema import Schema, with_furthest_rows
from asyncexec.session.functions import set_config
from asyncexec.session.functions.calls import calls_in
from asyncexec.session.planning import Planning
from asyncexec.session.portal import Portal
from asyncexec.session.session import ExecuteOptions
from asyncexec.session.setting import READ_ONLY
from asyncexec.session.statement import Statement
from asyncexec.topology.shard import Shard

Check = Callable[[Planned], None]

# How the rows of a statement will be read.
AT_ONCE = ExecuteOptions()
FIRST_ROW = ExecuteOptions(first_row_only=True)
# Other statements then share a cursor's connection, without waiting for the rest of its rows.
IN_TURNS = ExecuteOptions(fetch_size=1000)


class _Describing(Planning):
    """Nothing runs, so a call such as `lastval()` needs no value yet, and a lock no place."""

    def settle_session_calls(self) -> None:
        return None


class _Trial(Portal):
    """One whose failure leaves the transaction as it is, so that another can be tried."""

    def fail(self, error: BaseException) -> None:
        pass


class Queries:
    """Gives each to the planner, or to the schema, as the client's settings and locks require."""

    def __init__(
        self,
        settings: ClientSettings,
        transaction: Transaction,
        schema: Schema,
        own_state: OwnState,
        interrupts: Interrupts,
    ) -> None:
        self.locks = SessionLocks(settings.session)
        self._session = settings.session
        self._settings = settings
        self._transaction = transaction
        self._schema = schema
        self._own_state = own_state
        self._interrupts = interrupts

    async def describe(self, query: Query, *, verified: bool) -> tuple[Description, bool]:
        """With whether it has rows. If it is `verified`, no migration has outdated that."""
        query, only = self._personalised(query), self._settings.only
        if query.catalog is not None:
            return await self._schema.describe(query.catalog, only), True
        sql, only = await self._statement(query)
        try:
            return await self._describe(sql, only, verified)
        except (ShardUnavailable, UnsupportedError, PlanError) as error:
            # Its arguments may yet leave it one shard, on which it can run.
            shards = self._session.state.view(only).values()
            is_a_mistake = isinstance(error, PlanError) and error.sqlstate is not None
            if is_a_mistake or "$" not in sql or len(shards) < 2:
                raise
            failed, doubts = error.shard, self._session.state.shards.health.doubts
        best = min(shards, key=lambda shard: (shard.name == failed, doubts(shard)))
        return await self._describe(sql, (best.name,), verified)

    async def start(
        self, query: Query, args: Sequence[object], check: Check | None, options: ExecuteOptions
    ) -> Answer:
        session = self._session
        if query.is_personal:
            query = self._personalised(query)
            if (calls := calls_in(query.sql)) is not None:
                if answer := await self.locks.answer(calls, query.sql, args):
                    return answer
        portal, description = await self._bind(query, args, options)
        portal.check = check
        plan = await portal.look_ahead()
        if (planned := portal.planned) and planned.spread_sequences:
            if sql := with_furthest_rows(query.sql, planned.spread_sequences):
                return await self.start(query._replace(sql=sql), args, check, options)
        if session.block is None and await self._needs_a_transaction(portal, query, args):
            self._transaction.begin(self._settings.only)
            return await self.start(query, args, check, options)
        if planned and planned.parsed.writes:
            if len(shards := _shards_of(planned)) > 1:
                await expect_statement_triggers(session.context(), shards[0])
        interrupts = self._interrupts if session.block is None else None
        return QueryAnswer(portal, plan, description, interrupts, is_short=options.first_row_only)

    async def start_part(self, sql: str) -> Answer:
        """A query that is part of another statement, such as COPY."""
        if not isinstance(query := read_query(sql), Query):
            raise UnsupportedError("SELECT INTO is not allowed here", sqlstate="0A000")
        return await self.start(query, (), None, AT_ONCE)

    async def explain(
        self, query: Query, args: Sequence[object], options: ExplainOptions
    ) -> Answer:
        if options.analyze:  # it may write
            self._transaction.begin(self._settings.only)
        portal, _ = await self._bind(self._personalised(query), args, AT_ONCE)
        rendered = await portal.explain(analyze=options.analyze, render=options.render)
        return HeldAnswer.of_texts(options.columns, options.rows(rendered), "EXPLAIN")

    async def _describe(self, sql: str, only: Only, verified: bool) -> tuple[Description, bool]:
        portal = _Trial(_Describing(self._session.context(only), Statement(sql, only), ()))
        description = await portal.describe(verified=verified)
        is_query = portal.planned is not None and "SelectStmt" in portal.planned.parsed.statement
        return description, is_query or bool(description.columns)

    async def _bind(
        self, query: Query, args: Sequence[object], options: ExecuteOptions
    ) -> tuple[Portal, Description | None]:
        session, only = self._session, self._settings.only
        if session.block is not None:
            await session.block.reach(only)
        if query.is_personal and not session.options.writable:
            read_only.check_query(query.sql, args)
        if query.is_personal or query.may_write:
            options = options._replace(discloses=self._read_settings(query, args))
        if query.catalog is not None:
            return await self._schema.bind(query.catalog, only, args, options)
        return session.bind(Statement(*await self._statement(query)), args, options), None

    async def _statement(self, query: Query) -> tuple[str, Only]:
        """What the planner is given, and for which shards."""
        only = self._settings.only
        sql = self._schema.localise(query.sql, only)
        return sql, await self._schema.shards_to_lock(sql, only) if query.may_lock else only

    def _personalised(self, query: Query) -> Query:
        sql = self._own_state.written_into(query.sql) if query.is_personal else query.sql
        if sql != query.sql and isinstance(written := read_query(sql), Query):
            return written._replace(is_personal=True)
        return query

    def _read_settings(self, query: Query, args: Sequence[object]) -> frozenset[str]:
        """Those that it may read, of the ones that shards are otherwise spared."""
        settings = self._session.settings
        # A trigger that audits may read this one.
        read = {APPLICATION} if query.may_write and settings.get(APPLICATION) else set()
        if query.is_personal:
            text = " ".join([query.sql, *(arg for arg in args if isinstance(arg, str))]).lower()
            reads_all = "pg_settings" in text or "pg_show_all_settings" in text
            read |= {name for name in settings.withheld if reads_all or name in text}
        return frozenset(name for name in read if settings.get(name) is not None)

    async def _needs_a_transaction(
        self, portal: Portal, query: Query, args: Sequence[object]
    ) -> bool:
        """For a lone statement, which would else commit by itself."""
        session, planned = self._session, portal.planned
        level = session.settings.get("default_transaction_isolation")
        if level not in (None, "read committed"):
            return True
        if query.is_personal and READ_ONLY in query.sql.lower():
            return True  # by itself, any plain query runs in a read-only transaction
        if planned is None:
            return False
        if (planned.may_write or planned.parsed.writes) and _may_fail_to_be_sent(planned):
            return True  # that must be known before the commit
        if not planned.may_write:
            return False
        if (context := session.context()).is_read_only:
            return True
        shards = _shards_of(planned)
        return bool(shards) and await set_config.needs_a_transaction(
            context, query.sql, args, shards[0]
        )


def _may_fail_to_be_sent(planned: Planned) -> bool:
    """Its columns' types have to be looked up, or their values converted."""
    return any((of.element or of).kind in USERS_TYPES for _, of in planned.columns)


def _shards_of(planned: Planned) -> list[Shard]:
    """Those on which it starts."""
    names = requirements_of(planned.plan).first_shards
    return [planned.shards[name] for name in names if name in planned.shards]
