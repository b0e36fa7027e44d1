"""The columns of a database's system catalogs, and the queries of its system views."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

from asyncexec.postgres.pool.pool import Pool
from asyncexec.server.schema.catalogs.queries import system_name
from asyncexec.session.context import StatementContext
from asyncexec.session.preflight import ask
from asyncexec.sql.parse import parse
from asyncexec.sql.relations import table_references
from asyncexec.sql.tree import Tree
from asyncexec.topology.shard import Shard

Name = tuple[str, str]

# A view reads with its owner's privileges, so only one whose tables all may read can be expanded.
_RELATIONS = """
SELECT pg_catalog.json_build_array(
    nspname || '.' || relname,
    ARRAY(SELECT attname FROM pg_catalog.pg_attribute WHERE attrelid = c.oid AND attnum > 0
          ORDER BY attnum),
    CASE WHEN relkind = 'v' AND NOT EXISTS (
        SELECT FROM pg_catalog.pg_rewrite,
            pg_catalog.regexp_matches(ev_action::text, ':relid ([1-9][0-9]*)', 'g') AS m
        WHERE ev_class = c.oid
          AND NOT pg_catalog.has_table_privilege('public', m[1]::oid, 'SELECT'))
    THEN pg_catalog.pg_get_viewdef(c.oid) END)
FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
WHERE nspname IN ('pg_catalog', 'information_schema')
  AND nspname || '.' || relname = ANY ($1::text[])
"""


class SystemRelation(NamedTuple):
    columns: list[str]
    query: Tree | None  # of a view that can be expanded


_known: WeakKeyDictionary[Pool, dict[Name, SystemRelation]] = WeakKeyDictionary()


async def system_relations(
    context: StatementContext, shard: Shard, query: Tree
) -> Mapping[Name, SystemRelation]:
    """At least those that `query` reads, through any views. They change only with the server."""
    known = _known.setdefault(shard.pool, {})
    wanted, seen = _read_by(query), set[Name]()
    while wanted:
        if unknown := [".".join(name) for name in wanted - known.keys()]:
            for name, columns, text in await ask(context, shard, _RELATIONS, unknown):
                tree = parse(text, generated=True)[0] if text else None
                known[tuple(name.split("."))] = SystemRelation(columns, tree)
        seen |= wanted
        wanted = _read_by([known[name].query for name in wanted if name in known]) - seen
    return known


def _read_by(tree: object) -> set[Name]:
    return {*filter(None, map(system_name, table_references(tree)))}
