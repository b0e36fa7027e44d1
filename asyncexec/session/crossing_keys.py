"""Tells a foreign key whose parent is missing from one whose parent is on another shard.

A shard reports both as 23503. One server would have taken the second, so that is a refusal.
"""

import asyncio
from contextlib import suppress

from asyncexec.catalog.ancestry import anchors
from asyncexec.catalog.foreign_keys import ForeignKey
from asyncexec.errors import Error, ShardError, UnsupportedError
from asyncexec.planner.tenants import are_kept_apart
from asyncexec.runtime.tasks import together
from asyncexec.session.context import StatementContext
from asyncexec.session.preflight import ask
from asyncexec.sql import quote
from asyncexec.topology.shard import Shard

_VIOLATION = "23503"
_PATIENCE_SECONDS = 2.0
_MAY_BE_APART = (
    "A foreign key cannot span shards. If the row that it refers to exists, it is on another "
    "shard. Insert a parent before the rows that follow it, even if the key is deferred."
)


def is_violation(error: BaseException) -> bool:
    return isinstance(error, ShardError) and error.sqlstate == _VIOLATION


async def explain(context: StatementContext, error: Error, *, sees_all: bool = True) -> Error:
    """The error to raise instead. `sees_all` is false once its transaction's rows are gone."""
    catalog, name = context.planner.catalog, error.table_name
    shard = catalog.all_shards.get(error.shard or "")
    if not (shard and name and error.schema_name and catalog.options.placements):
        return error
    if catalog.options.isolated or (are_kept_apart(catalog) and len(context.view()) == 1):
        return error  # another tenant's row is not the one that is meant
    table = catalog.referenced(error.schema_name, name, shard.name).on([shard.name])
    for key, parent, _ in anchors(catalog, table):
        referenced = dict(zip(key.columns, key.referenced, strict=True))
        if (
            table.placement is parent.placement
            and referenced.get(table.key or "", "") == parent.key
        ):
            continue  # the placement keeps the two together
        # The detail is in the server's language, but for this part. It may withhold the values.
        _, found, rest = (error.detail or "").partition(f"({', '.join(key.columns)})=(")
        if not found and ")=(" in (error.detail or ""):
            continue
        text = rest.rpartition(")")[0]
        values = text.split(", ") if len(key.columns) > 1 else [text]
        others = [each for each in catalog.all_shards.values() if each is not shard]
        holders: list[bool | None] = [None]
        if found and len(values) == len(key.columns):
            schema = parent.relations[shard.name].schema
            holders = await together(_has(context, each, schema, key, values) for each in others)
        if any(holders):
            return UnsupportedError(
                f'a row of "{name}" on "{shard.name}" would refer to a row of "{key.parent}" on '
                f'"{others[holders.index(True)].name}", and a foreign key cannot span shards',
                sqlstate="0A000",
                detail=f"Key {found}{text}) is on the other shard.",
                hint="Place both tables by the same key, or replicate the one that is referred to. "
                "To give a row a parent on another shard, delete it and insert it again.",
                constraint_name=error.constraint_name,
                table_name=name,
                schema_name=error.schema_name,
            )
        if None in holders or not sees_all:
            error.hint = _MAY_BE_APART
    return error


async def _has(
    context: StatementContext, shard: Shard, schema: str, key: ForeignKey, values: list[str]
) -> bool | None:
    """None if the shard does not say."""
    table = quote.qualified(key.schema or shard.schema or schema, key.parent)
    pairs = zip(key.referenced, values, strict=True)
    tests = " AND ".join(f"{quote.identifier(name)} = {quote.literal(v)}" for name, v in pairs)
    with suppress(Error, TimeoutError):
        async with asyncio.timeout(_PATIENCE_SECONDS):
            sql = f"SELECT 'true' FROM {table} WHERE {tests} LIMIT 1"
            return bool(await ask(context, shard, sql, own_path=True))
    return None
