"""A function that writes the rows of one primary or foreign key runs where that key's row is.

Unlike one that reads, it cannot be tried beside each shard's rows. So the row is looked for first.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from asyncexec.catalog.ancestry import anchors, is_anchored
from asyncexec.catalog.catalog import Catalog, Table
from asyncexec.planner.bind.footprints import Footprints
from asyncexec.planner.bind.tables import TableLookup
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.bound import Bound
from asyncexec.planner.logical.builders import rows_of, select, table_columns
from asyncexec.planner.logical.conditions import equals, equated
from asyncexec.planner.logical.expressions import Call, ColumnRef, Reach, ShardName
from asyncexec.planner.logical.plan import is_volatile
from asyncexec.planner.logical.relations import Scan
from asyncexec.planner.logical.sources import Level
from asyncexec.planner.logical.tree import Expr, contains, signature, transform, transform_parts


class _Row(NamedTuple):
    """One that a function's rows lie with. If it does not exist, neither do those."""

    table: Table
    key: dict[str, Expr]

    @property
    def identity(self) -> object:
        values = sorted((name, signature(value)) for name, value in self.key.items())
        return next(iter(self.table.holders)), *values


def find_anchor(catalog: Catalog, bound: Bound, lookup: TableLookup, inside: Footprints) -> None:
    """Gives `bound` its `anchor`, if it needs no rows but those that lie with one."""
    reaches = [reach for call in bound.block.calls for reach in call.reaches]
    if not (reaches and bound.reached.writes) or bound.writes or bound.locks:
        return
    if any(source.sharded and not source.is_implied for source in bound.tables):
        return
    first, *others = ({row.identity: row for row in _rows(catalog, reach)} for reach in reaches)
    row = next((row for name, row in first.items() if all(name in own for own in others)), None)
    if row is None:
        return
    # As written, it is needed on every shard, and none of its rows moves meanwhile.
    table = replace(lookup.find(inside.path_of(row.table)), written=True)
    source = lookup.source(table, {"inh": True}, table.name, Level())
    source.used.update(row.key)
    source.relies_on_keys_of += (
        table,
        *(lookup.find(inside.path_of(r.source.table)) for r in reaches),
    )
    scan = Scan(source, source.alias)
    tests = [*map(equals, table_columns(scan, row.key), row.key.values())]
    bound.anchor = select([ShardName(source)], rows_of([scan], tests))
    bound.block = transform(bound.block, _without_reaches)


def _rows(catalog: Catalog, reach: Reach) -> Iterator[_Row]:
    relation, shard = next(iter(reach.source.table.holders.items()))
    table, known = catalog.referenced(relation.schema, relation.name, shard), dict[str, Expr]()
    for column, value in filter(None, map(equated, reach.source.conditions)):
        varies = contains(value, ColumnRef) or contains(value, Block) or is_volatile(value)
        if isinstance(column, ColumnRef) and not varies:
            known[column.name] = value
    if reach.source.table.key in known or reach.source.table.files:
        return  # the key tells its shard, whether or not any row is there
    rows = [
        _Row(
            parent,
            {theirs: known[ours] for ours, theirs in zip(key.columns, key.referenced, strict=True)},
        )
        for key, parent, is_exact in anchors(catalog, table)
        if is_exact and known.keys() >= {*key.columns}
    ]
    primary = [name for name, column in table.columns.items() if column.in_primary_key]
    if primary and known.keys() >= {*primary} and is_anchored(catalog, table):
        rows.append(_Row(table, {name: known[name] for name in primary}))
    for row in rows:  # a policy could hide it
        if not any(held.has_policies or held.has_children for held in row.table.holders):
            yield row


def _without_reaches(node: Expr) -> Expr | None:
    if isinstance(node, Call) and node.reaches:
        return transform_parts(replace(node, reaches=()), _without_reaches)
    return None
