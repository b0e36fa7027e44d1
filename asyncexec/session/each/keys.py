"""Unique keys, under statements of `each` that cannot run in a transaction."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial

import pyarrow as pa

from asyncexec.catalog.effects import ReachableCode
from asyncexec.errors import ShardError, ShardUnavailable
from asyncexec.execution.audit.audit import Audit
from asyncexec.execution.audit.ledger import Ledger
from asyncexec.execution.query import Query
from asyncexec.execution.unique.keys import TableName, keys_span_shards
from asyncexec.nodes import LocalScan, Node
from asyncexec.nodes.writes.effects import Cause
from asyncexec.postgres.pool.pool import Pool
from asyncexec.runtime.tasks import together
from asyncexec.session.context import StatementContext
from asyncexec.session.preflight import ask
from asyncexec.sql import quote
from asyncexec.sql.code import Code
from asyncexec.sql.parse import parse
from asyncexec.topology.shard import Shard
from asyncexec.transactions.internal import autocommit


def builds_a_key_concurrently(sql: str) -> bool:
    if "concurrently" not in sql.lower():
        return False
    index = parse(sql)[0].get("IndexStmt", {})
    return bool(index.get("unique") and index.get("concurrent"))


class ConcurrentKeys:
    """Checks the unique indexes that the shards have built, and drops one that does not hold.

    Writers check a key from when their own shard has its index, so none is missed meanwhile.
    """

    def __init__(self, context: StatementContext, new_query: Callable[[Node, bool], Query]) -> None:
        self._context = context
        self._new_query = new_query
        self._ledgers: dict[Pool, Ledger] = {}

    async def begin(self, shards: Collection[Shard]) -> None:
        if keys_span_shards(self._context.planner.catalog):
            self._ledgers = (await self._audit(shards)).first_ledgers

    async def check(self, shards: Collection[Shard]) -> None:
        """On those that have built them."""
        try:
            if self._ledgers and shards:
                await self._audit(shards)
        except ShardError as error:
            if error.constraint_name and error.schema_name:
                dropping = partial(self._drop, error.schema_name, error.constraint_name)
                await together(map(dropping, shards))
            raise

    async def _audit(self, shards: Collection[Shard]) -> Audit:
        audit = Audit(self._context.planner.catalog)
        nothing = LocalScan(pa.table({})), Cause(Code(), migrates=True)
        await self._new_query(audit.of([nothing], shards, earlier=self._ledgers), False).collect()
        return audit

    async def _drop(self, schema: str, name: str, shard: Shard) -> None:
        is_a_tenants = any(schema == each.schema for each in self._context.shards.by_name.values())
        index = quote.qualified(shard.schema if is_a_tenants and shard.schema else schema, name)
        settings = tuple(pair for pair in self._context.settings.under(()) if pair[1] is not None)
        with suppress(ShardUnavailable):
            async with autocommit(shard.pool, shard.name, self._context.shards.tasks) as connection:
                await connection.run([f"DROP INDEX CONCURRENTLY IF EXISTS {index}"], settings)


async def keys_within_reach(
    context: StatementContext, reach: ReachableCode, shard: Shard
) -> set[str]:
    """The placed tables in which the code may write a key that other shards would be asked for."""
    if not keys_span_shards(context.planner.catalog):
        return set()
    options, written, found = context.options, reach.with_ancestors(reach.code.written), set()
    for declared, column in (pair for each in options.placements for pair in each.keys.items()):
        schema, _, table = declared.rpartition(".")
        if table in written:
            family = await TableName(table, schema or None).describe(partial(ask, context), [shard])
            if any(
                reach.may_write_key(reach.family(table), key.inputs, key.fresh_columns())
                for key in family.keys([{column}], options)
                if not key.is_local
            ):
                found.add(table)
    return found
