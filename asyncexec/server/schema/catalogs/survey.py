"""Finds what a client should see that its home database lacks, and what it should not see there."""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from asyncexec.config.reserved_names import OWN_SCHEMA
from asyncexec.errors import Error, ShardUnavailable
from asyncexec.postgres.pool.pool import Pool
from asyncexec.runtime.tasks import together
from asyncexec.server.schema.catalogs.absent import (
    AbsentTable,
    Row,
    describe_absent_tables,
    file_table,
)
from asyncexec.server.schema.catalogs.measures import Measures, measure
from asyncexec.server.schema.catalogs.queries import CatalogQuery
from asyncexec.server.schema.tenants import is_a_tenants_schema, merges_tenants, shards_of
from asyncexec.session.context import StatementContext
from asyncexec.session.preflight import ask
from asyncexec.session.tenant_names import is_a_tenant
from asyncexec.topology.shard import Shard, by_database

# With more shards than this, the others are asked only as often as the planner's catalog is read.
_MAX_ASKED_EACH_TIME = 32
_PATIENCE_IN_DOUBT_SECONDS = 0.25

# Leaves out the schemas $1. Says last whether one of the functions $2 may be the user's own code.
_HOME = """
WITH shown AS (
    SELECT oid, nspname FROM pg_catalog.pg_namespace
    WHERE nspname::text NOT IN (SELECT pg_catalog.unnest($1::text[])))
SELECT pg_catalog.json_build_array(
    (SELECT pg_catalog.json_object_agg(nspname, oid::int8) FROM shown),
    ARRAY(SELECT pg_catalog.json_build_array(nspname, relname, c.oid::int8)
          FROM pg_catalog.pg_class c JOIN shown n ON n.oid = relnamespace
          WHERE c.oid >= 16384 AND relkind IN ('r', 'p', 'v', 'm', 'f')),
    pg_catalog.current_schemas(false), pg_catalog.current_database(),
    EXISTS (SELECT FROM pg_catalog.pg_proc p
            WHERE proname = ANY ($2::text[]::name[]) AND oid >= 16384 AND provolatile <> 'i'
              AND NOT EXISTS (SELECT FROM pg_catalog.pg_depend
                              WHERE (classid, objid, deptype) = (p.tableoid, p.oid, 'e'))))"""
# The types $1, and the OIDs of the roles $2. The empty name stands for the user.
_OIDS = """
SELECT pg_catalog.json_build_array(
    (SELECT pg_catalog.json_object_agg(name, pg_catalog.json_build_object(
        'atttypid', t.oid::int8, 'attlen', typlen, 'attstorage', typstorage))
     FROM pg_catalog.unnest($1::text[]) AS name JOIN pg_catalog.pg_type t ON t.oid = coalesce(
        (SELECT oid FROM pg_catalog.pg_type
         WHERE typname = (pg_catalog.parse_ident(name, false))[2]::name AND name =
             typnamespace::pg_catalog.regnamespace || '.' || pg_catalog.quote_ident(typname)),
        CASE WHEN name !~ '[.]' THEN pg_catalog.to_regtype(name) END)),
    (SELECT pg_catalog.json_object_agg(name, oid::int8) FROM pg_catalog.unnest($2::text[]) AS name
     JOIN pg_catalog.pg_roles ON rolname = coalesce(nullif(name, ''), CURRENT_USER)))"""


class Survey(NamedTuple):
    """The fleet as one client should see it, in terms of its home database."""

    host: Shard  # of that database; the client's tables are shown as this one has them
    database: str  # its real name
    schemas: Mapping[str, int]  # those that are shown, by their OIDs there
    path: Sequence[str]  # the search path, as it is shown
    merged: tuple[str, int] | None  # a tenant's schema, whose objects are shown in `public`
    type_schema: int | None  # another tenant's, whose types the client is told of
    has_own_tables: bool  # False if the client has left all the database's shards
    tables: Mapping[tuple[str, str], int]  # its own, by the names that are shown
    absent: Sequence[AbsentTable]
    types: Mapping[str, Row]  # of those tables' columns, as the fields of pg_attribute
    role_oids: Mapping[str, int]  # of their owners
    measures: Measures


class _Answer(NamedTuple):
    """What a database last said of the tables that a home lacks."""

    asked: object
    catalog_made_at: float
    tables: list[AbsentTable]


_answers: WeakKeyDictionary[Pool, _Answer] = WeakKeyDictionary()


async def survey(context: StatementContext, home: Shard, query: CatalogQuery) -> Survey | None:
    """None if the query calls a function of the user's. Only the home database has to be up."""
    if context.planner.expired:
        context.planner.refresh()
    shards, view = context.shards, await shards_of(context)
    beside = [shard for shard in view if shard.pool is home.pool]
    host = home if home in beside or not beside else beside[0]
    others = host.tenants - {host.schema, home.schema}
    [(oids, found, path, database, calls_users_code)] = await ask(
        context, host, _HOME, [*others, OWN_SCHEMA], query.functions, own_path=True
    )
    if calls_users_code:
        return None
    own = host.schema if beside and is_a_tenant(host) else None
    schemas = {
        name: oid
        for name, oid in oids.items()
        if name == own or not is_a_tenants_schema(shards, host, name)
    }
    merges = merges_tenants(shards, context.only) and "public" in schemas
    merged = (own, schemas.pop(own)) if merges and own and own in schemas else None
    tables = {(s, name): oid for s, name, oid in found if beside and s in schemas}
    tables |= {("public", name): oid for s, name, oid in found if merged and s == own}
    path = [name for name in path if name in schemas]
    if not beside and not merges and (lone := view[0].schema):
        path = [lone, "public"]
    asked = [group for group in by_database(view) if group != [host] and query.may_see_tables]
    answers = await together(
        _absent_tables(
            context, group, tables, merges=merges, each_time=len(view) <= _MAX_ASKED_EACH_TIME
        )
        for group in asked
    )
    absent: dict[tuple[str, str], AbsentTable] = {}
    for table in (table for answer in answers for table in answer):
        absent.setdefault((table.schema, table.name), table)
    if query.may_see_tables:
        absent |= await _file_tables(context, {*tables, *absent}, path)
    shown = [absent[name] for name in sorted(absent.keys() - tables.keys())]
    types: Any = {}
    roles: Any = {}
    if shown:
        wanted = {name for table in shown for name in table.types}, {"", *(t.owner for t in shown)}
        [(types, roles)] = await ask(context, host, _OIDS, *wanted, own_path=True)
    type_schema = oids.get(home.schema) if is_a_tenant(home) and home.schema != own else None
    return Survey(
        host,
        database,
        schemas,
        path,
        merged,
        type_schema,
        bool(beside),
        tables,
        shown,
        types or {},
        roles,
        Measures() if view == [host] else await measure(context, host, view, query),
    )


async def _absent_tables(
    context: StatementContext,
    group: Sequence[Shard],
    present: Collection[tuple[str, str]],
    *,
    merges: bool,
    each_time: bool,
) -> list[AbsentTable]:
    """Those of one database's shards. If it does not answer, they are what it last said."""
    shards, first = context.shards, group[0]
    asked, made_at = (context.only, context.settings.get("role")), context.planner.catalog.made_at
    last = _answers.get(first.pool)
    last = last if last and last.asked == asked else None
    if last and last.catalog_made_at == made_at and not each_time:
        return last.tables
    doubted = shards.health.doubts(first)
    try:
        async with asyncio.timeout(
            _PATIENCE_IN_DOUBT_SECONDS if doubted else context.options.connect_timeout
        ):
            tables = await describe_absent_tables(context, group, present, merges=merges)
    except (ShardUnavailable, TimeoutError):
        shards.health.distrust(first.pool)
        return last.tables if last else []
    if context.block is None:  # a transaction may see tables that nobody else does
        _answers[first.pool] = _Answer(asked, made_at, tables)
    return tables


async def _file_tables(
    context: StatementContext, taken: Collection[tuple[str, str]], path: Sequence[str]
) -> dict[tuple[str, str], AbsentTable]:
    """Files that have a table's name are its archive. Those that cannot be read have no columns."""
    listed = context.planner.catalog.files

    async def describe(key: str, schema: str, name: str) -> AbsentTable:
        with suppress(Error):
            listed[key] = listed.get(key) or await context.shards.store.look(key)
        return file_table(schema, name, listed[key].columns if key in listed else {})

    wanted = []
    for key in (key for key, source in context.options.files.items() if source.is_granted):
        schema, _, name = key.rpartition(".")
        if not any((one, name) in taken for one in ([schema] if schema else ["public", *path])):
            wanted.append((key, schema or "public", name))
    return {(t.schema, t.name): t for t in await together(describe(*one) for one in wanted)}
