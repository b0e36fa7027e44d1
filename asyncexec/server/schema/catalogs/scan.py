"""Plans a catalog query as one scan of the home database."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from asyncexec.errors import PlanError, ShardError, ShardUnavailable, UnsupportedError
from asyncexec.nodes.planned_scan import PlannedScan
from asyncexec.postgres.metadata_query import Description
from asyncexec.postgres.protocol.settings import Settings
from asyncexec.server.schema.catalogs.overlay import Overlay
from asyncexec.server.schema.catalogs.queries import CatalogQuery
from asyncexec.server.schema.catalogs.rewrite import Rewriter
from asyncexec.server.schema.catalogs.survey import survey
from asyncexec.server.schema.catalogs.system import system_relations
from asyncexec.session.context import StatementContext
from asyncexec.topology.shard import Shard
from asyncexec.transactions.internal import metadata_query

# The overlay's estimates are high enough to set off the compiler, which is slower than the query.
_NO_JIT = ("jit", "off")
_NO_PATH = (("search_path", ""),)


class CatalogScan(NamedTuple):
    """The SQL that answers a catalog query, and where."""

    shard: Shard
    sql: str
    settings: Settings
    description: Description

    def node(self, args: Sequence[object]) -> PlannedScan:
        if len(args) != (wanted := len(self.description.parameters)):
            message = f"the statement takes {wanted} parameter(s), but {len(args)} were given"
            raise PlanError(message, sqlstate="08P01")
        return PlannedScan(
            self.shard.name,
            self.sql,
            args,
            known=self.description,
            settings=self.settings,
            catalog_made_at=float("inf"),  # a kept statement has the OIDs of its regclass literals
        )


async def plan_catalog_scan(
    context: StatementContext, query: CatalogQuery, home: Shard, database: str
) -> CatalogScan | None:
    """None if it calls a function of the user's, which may read any table."""
    found = await survey(context, home, query)
    if found is None:
        return None
    host = found.host
    # pg_dump empties the path, so that every name is printed with its schema.
    is_emptied = context.settings.get("search_path") in ("", '""') and not found.merged
    path = _NO_PATH if is_emptied else host.own_path
    relations = await system_relations(context, host, query.tree)
    try:
        sql = Rewriter(Overlay(found, database), relations).statement(query.tree)
        if sql is not None:
            return await _described(context, host, sql, (*path, _NO_JIT))
    except (ShardError, UnsupportedError) as error:
        if isinstance(error, ShardUnavailable) or not error.code.startswith(("42", "0A", "22")):
            raise
    # The client's own text gives its mistakes their positions. It may also rely on what a
    # subquery lacks, such as a catalog's primary key, and then sees the home database as it is.
    return await _described(context, host, query.sql, path)


async def _described(
    context: StatementContext, shard: Shard, sql: str, settings: Settings
) -> CatalogScan:
    in_force, tasks = context.settings.under(settings), context.shards.tasks
    with context.lending():
        async with metadata_query(shard.pool, shard.name, in_force, tasks) as asking:
            return CatalogScan(shard, sql, settings, await asking.describe(sql))
