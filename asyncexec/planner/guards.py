"""Notices the changes that make no statement fail: a new view, or a table on one more shard."""

from collections import defaultdict
from collections.abc import Mapping

from asyncexec.catalog import views
from asyncexec.catalog.shards import Shard
from asyncexec.nodes.append import Append
from asyncexec.nodes.base import Node
from asyncexec.nodes.planned_scan import PlannedScan
from asyncexec.planner.context import Context
from asyncexec.postgres.errand import Description
from asyncexec.values import types
from asyncexec.values.types import Column

_CHANGES = """SELECT true
FROM unnest($1::text[], $2::text[], $3::text[]) AS g(schema, name, version)
WHERE version IS DISTINCT FROM (
  SELECT {version} FROM pg_catalog.pg_class c
  LEFT JOIN pg_catalog.pg_rewrite r ON r.ev_class = c.oid AND r.ev_type = '1'
  WHERE c.relname = g.name::name AND c.relkind IN ('r', 'p', 'v', 'm', 'f')
    AND c.relpersistence <> 't'
    AND c.relnamespace = (
      SELECT oid FROM pg_catalog.pg_namespace WHERE nspname = g.schema::name))"""
_NEW_TABLES = _CHANGES.format(version="coalesce(r.xmin::text, '')")
_CHANGED_VIEWS = _CHANGES.format(version=f"coalesce({views.VERSION}, '')")
_KNOWN = Description((types.array_of(types.TEXT),) * 3, (Column("changed", types.BOOL),))


def guard(context: Context, shards: Mapping[str, Shard]) -> Node | None:
    """`shards` also has those that the plan does not read, because they lack its tables."""
    expected: defaultdict[str, dict[tuple[str, str], str | None]] = defaultdict(dict)
    first_of_pool = {shard.pool: name for name, shard in reversed([*shards.items()])}
    first_of_pool |= {shard.pool: name for name, shard in reversed([*context.shards.items()])}
    for view in context.bound.views:
        # A shard that the plan has no other use for must not be able to fail it.
        if name := next((name for name in context.shards if name in view.relations), None):
            relation = view.relations[name]
            watcher = first_of_pool[shards[name].pool]
            expected[watcher][relation.schema, view.name] = relation.view_version
    for table in (source.table for source in context.bound.tables if source.sharded):
        for name, path in table.missing.items():
            expected[first_of_pool[shards[name].pool]] |= {(s, table.name): None for s in path}
    scans = [
        PlannedScan(
            name,
            _CHANGED_VIEWS if any(versions.values()) else _NEW_TABLES,
            (*map(list, zip(*versions, strict=True)), list(versions.values())),
            known=_KNOWN,
            settings=context.catalog.pinned(shards[name]).database_settings,
            guards=True,
        )
        for name, versions in expected.items()
    ]
    return Append(scans) if len(scans) > 1 else next(iter(scans), None)
