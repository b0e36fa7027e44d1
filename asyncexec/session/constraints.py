"""SET CONSTRAINTS, on every database of a transaction."""

from __future__ import annotations

from collections.abc import Sequence

from asyncexec.errors import PlanError
from asyncexec.execution.audit.deferred import FIRE_DEFERRED
from asyncexec.execution.unique.keys import UniqueKey
from asyncexec.execution.unique.nodes import KeysChecked
from asyncexec.nodes import Append, ForeignScan
from asyncexec.postgres.protocol import messages
from asyncexec.runtime.tasks import together
from asyncexec.session.commands import Command
from asyncexec.session.context import StatementContext
from asyncexec.session.planning import Planning
from asyncexec.session.portal import Portal
from asyncexec.session.preflight import ask
from asyncexec.session.statement import Statement
from asyncexec.session.transaction_block import TransactionBlock
from asyncexec.sql import quote
from asyncexec.topology.shard import Shard, by_database
from asyncexec.values import arrays

_FIND = """SELECT pg_catalog.json_build_array(
    conname, nspname, nspname = ANY (pg_catalog.current_schemas(true)))
FROM pg_catalog.pg_constraint JOIN pg_catalog.pg_namespace n ON n.oid = connamespace
WHERE conname = ANY ($1::text[]::name[])"""


async def set_constraints(context: StatementContext, command: Command) -> None:
    """ALL reaches a database with its next statement, unless it has checks to make there now."""
    block, mode = context.block, "DEFERRED" if command.deferred else "IMMEDIATE"
    assert block is not None
    await block.make_way(writes=True)
    if command.constraints:
        scans = [
            ForeignScan(shard, _audited(f"SET CONSTRAINTS {', '.join(names)} {mode}", block))
            for shard, names in (await _holders(context, command.constraints)).items()
        ]
        await _run(context, scans)
    else:
        sql = f"SET CONSTRAINTS ALL {mode}"
        if not command.deferred:
            await _check_what_is_pending(context._replace(only=None), block, sql)
        block.replay.direct("constraints", messages.command(sql))
    keys = block.audit.keys
    keys.set_constraints([path[-1] for path in command.constraints], deferred=command.deferred)

    def is_due(key: UniqueKey) -> bool:
        return key.first.deferrable and not keys.is_deferred(key)

    if any(is_due(key) for pending in keys.pending for key in pending.chosen):
        statement = Statement(KeysChecked(None, keys, is_due), context.only)
        await Portal(Planning(context, statement, ())).collect()


async def _check_what_is_pending(
    context: StatementContext, block: TransactionBlock, sql: str
) -> None:
    written, scans, tenants = block.written_pools, [], list[str]()
    for own in by_database(shard for shard in context.view().values() if shard.pool in written):
        schemas = [shard.schema for shard in own if shard.schema]
        scans.append(ForeignScan(own[0].name, FIRE_DEFERRED if schemas else _audited(sql, block)))
        tenants += schemas
    settings = context.settings.updated((("asyncexec.tenants", arrays.literal(tenants)),))
    await _run(context._replace(settings=settings), scans)


def _audited(sql: str, block: TransactionBlock) -> str:
    """It may fire triggers, and the audit takes dynamic SQL for code that can write anything."""
    dynamic = f"BEGIN EXECUTE {quote.literal(sql)}; END"
    return f"DO {quote.literal(dynamic)}" if block.audit.defers else sql


async def _run(context: StatementContext, scans: Sequence[ForeignScan]) -> None:
    if scans:
        await Portal(Planning(context, Statement(Append(scans), context.only), ())).collect()


async def _holders(
    context: StatementContext, paths: Sequence[tuple[str, ...]]
) -> dict[str, list[str]]:
    """For each shard that has any of the constraints, their names as SQL."""
    groups, holders = by_database(context.view().values()), dict[str, list[str]]()
    names = [path[-1] for path in paths]
    found = await together(ask(context, own[0], _FIND, names) for own in groups)
    for path in paths:
        shards = [
            shard
            for own, rows in zip(groups, found, strict=True)
            for shard in own
            if any(name == path[-1] and _sees(shard, path, *where) for name, *where in rows)
        ]
        if not shards:
            raise PlanError(f'constraint "{path[-1]}" does not exist', sqlstate="42704")
        for shard in shards:
            holders.setdefault(shard.name, []).append(".".join(map(quote.identifier, path)))
    return holders


def _sees(shard: Shard, path: tuple[str, ...], schema: str, on_the_path: bool) -> bool:
    if len(path) > 1:
        return schema == path[0] and (schema == shard.schema or schema not in shard.tenants)
    return schema in (shard.schema, "public") if shard.schema else on_the_path
