"""One client's view of the schema."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache

from asyncexec.errors import Error, PlanError
from asyncexec.postgres.metadata_query import Description
from asyncexec.server.schema.catalogs.queries import HINT, CatalogQuery, read_catalog_query
from asyncexec.server.schema.catalogs.scan import CatalogScan, plan_catalog_scan
from asyncexec.server.schema.ddl.definitions import Definition, read_definition
from asyncexec.server.schema.ddl.migration import Done, Migration
from asyncexec.server.schema.tenants import merges_tenants, shards_of, without_public
from asyncexec.server.schema.timing import in_time
from asyncexec.server.schema.unplaced import shard_with_all_rows
from asyncexec.session.context import StatementContext
from asyncexec.session.portal import Portal
from asyncexec.session.session import ExecuteOptions, Session
from asyncexec.session.statement import Statement
from asyncexec.sql.parse import parse
from asyncexec.topology.shard import Shard

Only = tuple[str, ...] | None

_DEFAULTS = ExecuteOptions()
_MAX_KEPT_CHARS = 20_000
_PLANNED_WRITES = frozenset({"insert", "update", "delete", "merge "})
_QUERY = re.compile(r"(?:select|with|values|table)\b")


def recognise(sql: str) -> Definition | CatalogQuery | None:
    """None for a statement that is the planner's. Most of those are told without a parse."""
    text = sql.lstrip().lower()
    if text[:6] in _PLANNED_WRITES:
        return None
    if _QUERY.match(text) and "into" not in text and not HINT.search(text):
        return None
    return (_kept if len(sql) <= _MAX_KEPT_CHARS else _recognise)(sql)


def _recognise(sql: str) -> Definition | CatalogQuery | None:
    try:
        [statement] = parse(sql)
    except (PlanError, ValueError):
        return None  # the planner reports the mistake
    return read_definition(sql, statement) or read_catalog_query(sql, statement)


_kept = lru_cache(maxsize=512)(_recognise)


class Schema:
    """Runs a session's DDL on the shards, and its catalog queries on its home shard.

    `database` is the name by which the client knows the fleet. `only` are the shards that it
    connected to, of which the first is its home for good, since it may keep OIDs.
    """

    def __init__(self, session: Session, database: str, only: Only) -> None:
        self._session = session
        self._database = database
        self._first_only = only
        self._home: Shard | None = None

    async def home(self) -> Shard:
        """The shard whose OIDs are the truth, whether it is up or not."""
        if self._home is None:
            context = self._session.context(self._first_only, _DEFAULTS)
            self._home = (await shards_of(context, first_will_do=True))[0]
        return self._home

    def localise(self, sql: str, only: Only) -> str:
        """A planned statement, in which `public.users` means what the catalogs show there."""
        if "public" not in sql and "PUBLIC" not in sql:
            return sql
        state = self._session.state
        return without_public(sql) if merges_tenants(state.shards, only) else sql

    async def shards_to_lock(self, sql: str, only: Only) -> Only:
        """For a planned query that may lock rows. That is `only`, unless one shard has them all."""
        with self._statement(only, _DEFAULTS) as context:
            async with in_time(context):
                shard = await shard_with_all_rows(context, sql)
        return only if shard is None else (shard,)

    async def define(
        self,
        definition: Definition,
        only: Only,
        args: Sequence[object] = (),
        options: ExecuteOptions = _DEFAULTS,
    ) -> Done:
        """Outside a transaction, it has one of its own."""
        with self._statement(only, options):
            return await Migration(self._session, only, options).run(definition, args)

    async def describe(self, query: CatalogQuery | Definition, only: Only) -> Description:
        if isinstance(query, Definition):
            if query.query is None:
                return Description((), ())
            source = await self._session.describe(Statement(query.query, only))
            origin = source.origin and replace(source.origin, fields=())
            return Description(source.parameters, (), origin)
        if scan := await self._plan(query, only, _DEFAULTS):
            return scan.description
        return await self._session.describe(Statement(query.sql, only))

    async def bind(
        self,
        query: CatalogQuery,
        only: Only,
        args: Sequence[object] = (),
        options: ExecuteOptions = _DEFAULTS,
    ) -> tuple[Portal, Description | None]:
        """The description is None if the portal has a plan, which has its own."""
        if scan := await self._plan(query, only, options):
            return self._session.bind(Statement(scan.node(args)), (), options), scan.description
        return self._session.bind(Statement(query.sql, only), args, options), None

    async def _plan(
        self, query: CatalogQuery, only: Only, options: ExecuteOptions
    ) -> CatalogScan | None:
        with self._statement(only, options) as context:
            async with in_time(context):
                return await plan_catalog_scan(context, query, await self.home(), self._database)

    @contextmanager
    def _statement(self, only: Only, options: ExecuteOptions) -> Iterator[StatementContext]:
        """What fails in it fails the transaction."""
        context = self._session.context(only, options)
        context.state.check_usable()
        if context.block is not None:
            context.block.check_open()
        try:
            yield context
        except Error as error:
            self._session.fail(error)
            raise
