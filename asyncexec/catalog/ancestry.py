"""What foreign keys say of where rows lie: each shard enforces its own, so a row is by its parent.

A table is *anchored* if it is placed, or has a foreign key to one that is anchored.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from asyncexec.catalog.catalog import Catalog, Table
from asyncexec.catalog.foreign_keys import ForeignKey
from asyncexec.values.types import INTEGERS, Kind, PgType


class Reference(NamedTuple):
    """A foreign key that a table has on each of its shards, and the table that it refers to."""

    key: ForeignKey
    parent: Table  # on all the shards
    is_exact: bool  # every row that has a value is on one shard with each row that equals it


def references(catalog: Catalog, table: Table) -> Iterator[Reference]:
    """Those to tables of which each of its shards has a part of its own."""
    if table.replicated or not table.relations or len(table.holders) < len(table.relations):
        return
    first, shard = next(iter(table.holders.items()))
    for key in first.foreign_keys.declared:
        if not all(key in relation.foreign_keys.declared for relation in table.holders):
            continue
        parent = catalog.referenced(key.schema or first.schema, key.parent, shard)
        if parent.replicated or len(parent.holders) < len(parent.relations):
            continue
        if all(
            name in parent.relations and parent.relations[name].schema == (key.schema or own.schema)
            for own, name in table.holders.items()
        ):
            yield Reference(key, parent, _is_exact(table, key, parent))


def anchors(catalog: Catalog, table: Table) -> list[Reference]:
    """Its references to anchored tables."""
    return [each for each in references(catalog, table) if is_anchored(catalog, each.parent)]


def is_anchored(catalog: Catalog, table: Table) -> bool:
    pending, seen = [table], set[object]()
    while pending and catalog.options.placements:
        if (table := pending.pop()).placement:
            return True
        if seen.isdisjoint(table.holders):
            seen.update(table.holders)
            pending += (reference.parent for reference in references(catalog, table))
    return False


def with_inherited_key(catalog: Catalog, table: Table, below: tuple[Table, ...] = ()) -> Table:
    """A column that must equal its parent's shard key places the table as well as that does."""
    if table.placement or table.files or not catalog.options.placements:
        return table
    for key, parent, is_exact in references(catalog, table):
        path = (*below, table)
        if not is_exact or any(parent.name == each.name for each in path):
            continue
        # A NULL in any of its columns excuses a row from the key.
        if not all(r.columns[name].not_null for r in table.holders for name in key.columns):
            continue
        parent = with_inherited_key(catalog, parent, path)
        for ours, theirs in zip(key.columns, key.referenced, strict=True):
            if theirs == parent.key and _is_placed_alike(table, ours, parent, theirs):
                placed_by = (parent, *parent.placed_by)
                return replace(table, placement=parent.placement, key=ours, placed_by=placed_by)
    return table


def _is_exact(table: Table, key: ForeignKey, parent: Table) -> bool:
    """No key covers a child by inheritance, or rows in files."""
    if table.files or any(r.has_children for r in (*table.holders, *parent.holders)):
        return False
    return all(key in relation.foreign_keys.valid for relation in table.holders) and all(
        _are_equal_alike(table.columns[ours].type, parent.columns[theirs].type)
        for ours, theirs in zip(key.columns, key.referenced, strict=True)
    )


def _are_equal_alike(a: PgType, b: PgType) -> bool:
    """Whether `=` in a query is the equality by which the key is enforced."""
    if any(each.collation and not each.collation.deterministic for each in (a, b)):
        return False
    if a.kind in INTEGERS:
        return b.kind in INTEGERS
    return a.kind is b.kind and (a.kind is not Kind.OTHER or a.name == b.name)


def _is_placed_alike(table: Table, ours: str, parent: Table, theirs: str) -> bool:
    a, b = table.columns[ours], parent.columns[theirs]
    return not a.generated and (a.type.kind in INTEGERS or a.type.name == b.type.name)
