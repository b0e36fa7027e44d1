"""Scans of schemas in one database become a few statements, each a UNION ALL."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from asyncexec.catalog.shards import Shard
from asyncexec.kernels.sorting import SortKey
from asyncexec.nodes.base import Node
from asyncexec.planner.context import Context, numbered
from asyncexec.planner.type_names import can_be_sent, is_users, type_sql
from asyncexec.planner.writer import Writer
from asyncexec.sql.deparse import deparse
from asyncexec.sql.tree import Tree
from asyncexec.values.types import Column, Columns

# The server takes more than linear time to plan a UNION ALL.
_MAX_BRANCHES = 128
_MAX_CHARS = 1 << 20


async def scan_each(
    context: Context, query: Tree, names: Sequence[str], order: Sequence[SortKey] = ()
) -> tuple[list[Node], Columns]:
    """Scans that together run `query` on each shard, each giving its rows in `order`."""
    template = deparse(query)
    columns = numbered(await context.describe(query, template, names[0]))
    fusing = (
        context.allows("fuse_schemas")
        and not context.bound.needs_search_path
        and _can_fuse(columns, order)
    )
    groups: defaultdict[object, list[Shard]] = defaultdict(list)
    for shard in map(context.shards.__getitem__, names):
        groups[shard.pool if fusing and shard.schema else shard.name].append(shard)
    step = max(1, min(_MAX_BRANCHES, _MAX_CHARS // sum(map(len, template.texts))))
    scans: list[Node] = []
    for group in groups.values():
        for shards in (group[start : start + step] for start in range(0, len(group), step)):
            writer = Writer(context, "run")
            branches = [writer.write(template, shard) for shard in shards]
            if len(shards) == 1:
                scans.append(context.scan(branches[0], writer, shards[0], columns))
            else:
                scan = context.scan(_union(branches, columns, order), writer, shards[0], columns)
                scans.append(replace(scan, fused=tuple(shard.name for shard in shards)))
    return scans, columns


def _can_fuse(columns: Columns, order: Sequence[SortKey]) -> bool:
    sorted_by = {key.column for key in order}
    for name, pg_type in columns:
        collation = (pg_type.element or pg_type).collation
        own = is_users(pg_type) or (collation is not None and collation.name != '"default"')
        if not can_be_sent(pg_type) or (own and name in sorted_by):
            return False
    return bool(columns)


def _union(branches: list[str], columns: Columns, order: Sequence[SortKey]) -> str:
    names = ", ".join(column.name for column in columns)
    if (shared := ", ".join(map(_shared_form, columns))) != names:
        branches = [f"SELECT {shared} FROM ({branch}) AS t({names})" for branch in branches]
    union = " UNION ALL ".join(f"({branch})" for branch in branches)
    if not order:
        return union
    return f"SELECT * FROM ({union}) AS t({names}) ORDER BY {', '.join(map(str, order))}"


def _shared_form(column: Column) -> str:
    """Each tenant may have its own copy of a type or a collation."""
    name, pg_type = column
    collation = (pg_type.element or pg_type).collation
    if is_users(pg_type):
        return f"{name}::text" + ("[]" if pg_type.element else "")
    if pg_type.element or pg_type.precision:  # it may be a domain's
        name += f"::{type_sql(pg_type)}"
    return f'{name} COLLATE "C"' if collation and collation.name != '"default"' else name
