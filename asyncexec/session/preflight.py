"""What the databases are asked about a statement that the planner does not see, before it runs."""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from asyncexec.catalog.catalog import Catalog
from asyncexec.catalog.database import Database
from asyncexec.catalog.effects import ReachableCode, other_tenants
from asyncexec.errors import ShardUnavailable
from asyncexec.postgres.metadata_query import answers, question
from asyncexec.postgres.protocol.settings import Settings
from asyncexec.runtime.tasks import together
from asyncexec.session.context import StatementContext
from asyncexec.sql.code import Code, read_code
from asyncexec.topology.shard import Shard, by_database
from asyncexec.topology.single_flight import Reachability
from asyncexec.transactions.internal import metadata_query


async def ask(
    context: StatementContext, shard: Shard, sql: str, *lists: Iterable[str], own_path: bool = False
) -> list[Any]:
    """In the user's transaction, if that has reached the database."""
    path = shard.own_path if own_path else shard.default_path
    settings = context.settings.under((*path, ("jit", "off")))
    return await ask_as_it_stands(context, shard, sql, *lists, settings=settings)


async def ask_as_it_stands(
    context: StatementContext,
    shard: Shard,
    sql: str,
    *lists: Iterable[str],
    settings: Settings = (),
) -> list[Any]:
    """Likewise, under the settings that the transaction's last statement has left there."""
    step = question(sql, *lists)
    with context.lending():
        async with metadata_query(shard.pool, shard.name, settings, context.shards.tasks) as asking:
            await asking.ask(step)
    return answers(step)


def handiest_first(context: StatementContext, shards: Iterable[Shard]) -> list[Shard]:
    """For a question that any can answer. Those that its transaction has reached need no wait."""
    joined = context.block.transaction.leases.by_pool if context.block else {}
    doubts = context.shards.health.doubts
    return sorted(shards, key=lambda shard: (shard.pool not in joined, doubts(shard)))


async def reach_of(context: StatementContext, code: Code, shards: Sequence[Shard]) -> ReachableCode:
    """On some shards of one database."""
    strangers = other_tenants(context.shards.by_name.values(), shards)
    return await ReachableCode.of(code, partial(ask, context, shards[0]), strangers)


async def catalog_of(
    context: StatementContext, shards: Collection[Shard], patience: float | None = None
) -> Catalog:
    """Once it has read those of them that are up, and answer within `patience` seconds."""
    catalog, reachability = (
        context.planner.catalog,
        Reachability(),
    )
    with suppress(TimeoutError), context.lending():
        async with asyncio.timeout(patience):
            while fetches := catalog.due_fetches((), shards, reachability):
                await catalog.shards.single_flight.wait(fetches, reachability)
    return catalog


async def calls_a_writer(context: StatementContext, code: Code, shards: Sequence[Shard]) -> bool:
    """Whether a query calls a function of the user's that may write a table."""
    if not (code.called or code.read):
        return False
    # A partial answer must not wait for a shard that is silent.
    catalog = await catalog_of(context, () if context.partial else shards)

    async def may_write(own: Sequence[Shard]) -> bool:
        database = catalog.database(own[0])
        called = code.called | _called_by_views(database, code.read)
        known = (f for name in called for f in database.functions.get(name, ()))
        suspect = called - database.function_names or any(f.opaque and f.volatile for f in known)
        if not (database.knows(()) and suspect):
            return False
        with suppress(ShardUnavailable):
            return (
                await reach_of(context, Code(called=called, schemas=code.schemas), own)
            ).may_write
        return not context.partial

    return any(await together(map(may_write, by_database(shards))))


def _called_by_views(database: Database, names: Iterable[str]) -> set[str]:
    code, seen = Code(read={*names}), set[str]()
    while new := code.read - seen:
        seen |= new
        views = {r.view_query for name in new for r in database.relations.get(name, {}).values()}
        code.add(Code.of(map(read_code, filter(None, views))))
    return code.called
