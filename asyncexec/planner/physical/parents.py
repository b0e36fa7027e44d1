"""The nodes that look up the parents of new rows."""

from collections.abc import Mapping, Sequence

from asyncexec.catalog.ancestry import Reference
from asyncexec.execution.unique.keys import Index
from asyncexec.nodes.arguments import InputColumn
from asyncexec.nodes.base import Node
from asyncexec.nodes.planned_scan import PlannedScan
from asyncexec.nodes.writes.locate import Locate, Parent, ParentFinder
from asyncexec.planner.logical.write_subplans import Following, Located
from asyncexec.planner.physical.planner import PhysicalPlanner
from asyncexec.planner.tenants import are_kept_apart
from asyncexec.postgres.metadata_query import Description
from asyncexec.sql import quote
from asyncexec.values import types
from asyncexec.values.types import Column, PgType

_POSITIONS = (Column("position", types.INT8),)


def build_located(planner: PhysicalPlanner, located: Located) -> Node:
    finder = parent_finder(planner, located.by, [c.type for c in located.input.columns])
    return Locate(planner.build(located.input), finder, len(located.by.names), located.columns)


def parent_finder(
    planner: PhysicalPlanner, plan: Following, given: Sequence[PgType]
) -> ParentFinder:
    """`given` are the types in which the rows come."""
    table, names = plan.target.table, plan.names
    shards, parents = [*table.holders.values()], []
    for reference, hidden in zip(plan.references, plan.hidden, strict=True):
        key = reference.key
        columns = tuple(map(names.index, key.columns))
        sent = [given[n] for n in columns]
        lookups = {s: _lookup(planner, plan, reference, sent, s, hidden.get(s)) for s in shards}
        is_own = table.holders.keys() <= reference.parent.holders.keys()
        among_new = key.referenced if is_own and {*key.referenced} <= {*names} else ()
        parents.append(
            Parent(key.parent, key.columns, columns, lookups, tuple(map(names.index, among_new)))
        )
    fallback = None if are_kept_apart(planner.context.catalog) else shards[0]
    return ParentFinder(table.name, parents, shards, fallback, plan.present)


def _lookup(
    planner: PhysicalPlanner,
    plan: Following,
    reference: Reference,
    sent: Sequence[PgType],
    name: str,
    hidden: Index | None,
) -> Node:
    context, key, parent = planner.context, reference.key, reference.parent.relations[name]
    shard, columns = context.shards[name], plan.target.table.columns
    values = {
        theirs: f"k.c{n}::{context.types.name(pg_type, shard)}"
        f"::{context.types.name(columns[ours].type, shard)}"
        for n, (ours, theirs, pg_type) in enumerate(
            zip(key.columns, key.referenced, sent, strict=True)
        )
    }
    tests = (f"p.{quote.identifier(theirs)} = {value}" for theirs, value in values.items())
    numbers = range(len(sent))
    arrays = ", ".join(f"pg_catalog.unnest(${n + 1}::text[])" for n in numbers)
    table = "ONLY " * parent.has_children + quote.qualified(parent.schema, parent.name)
    exists = f"EXISTS (SELECT FROM {table} p WHERE {' AND '.join(tests)})"
    rows = f"ROWS FROM ({arrays}) WITH ORDINALITY k({', '.join(f'c{n}' for n in numbers)}, n)"
    settings = context.catalog.overrides(shard)
    if hidden:
        exists = f"CASE WHEN {exists} THEN true {_among_hidden(hidden, values, rows)} END"
        settings = (*settings, ("jit", "off"))  # compiling the finder's queries takes seconds
    return PlannedScan(
        name,
        f"SELECT n FROM {rows} WHERE {exists}",
        tuple(InputColumn(0, n, None) for n in numbers),
        known=Description((types.array_of(types.TEXT),) * len(sent), _POSITIONS),
        settings=settings,
        guard=planner.scans.assumptions.guard([shard]),
        catalog_made_at=context.catalog.made_at,
        tables=(table,),
    )


def _among_hidden(index: Index, values: Mapping[str, str], rows: str) -> str:
    """A foreign key ignores policies. The finder answers only those who may write its table."""
    holder = index.holder
    arrays = (f"ARRAY(SELECT {values[name]}::text FROM {rows})::text" for name, _ in index.columns)
    call = f"{holder.finder}(ARRAY[{', '.join(arrays)}], {holder.regclass(index.name)}, false)"
    return (
        f"WHEN pg_catalog.has_any_column_privilege({holder.regclass()}, 'INSERT, UPDATE') THEN "
        f"n - 1 IN (SELECT found.c0 FROM {call} AS found)"
    )
