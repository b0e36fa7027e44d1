"""Finds the foreign keys along which a statement's tables can be joined where they lie.

A row is on its parent's shard. So if no other shard has the parent's key, all the rows that have
that key, in the parent and in any of its children, are on one shard.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from asyncexec.catalog.ancestry import anchors, is_anchored
from asyncexec.catalog.catalog import Catalog, Table
from asyncexec.planner.logical.bound import Bound
from asyncexec.planner.logical.sources import TableSource


class _Use(NamedTuple):
    """Columns of a table that hold a parent's key, in the order of that key's names."""

    source: TableSource
    columns: tuple[str, ...]
    through: tuple[Table, ...]  # whose foreign keys say so


def link_tables(catalog: Catalog, bound: Bound) -> None:
    """Gives each source its `links`. Tenants keep keys of their own, so they have none."""
    sources = [s for s in bound.tables if s.sharded and s.table.files is None]
    if len(sources) < 2 or not catalog.options.placements or catalog.options.isolated:
        return
    uses: defaultdict[object, list[_Use]] = defaultdict(list)
    for source in sources:
        own = {name: name for name in source.table.columns}
        for parent, held, through in _keys_held(catalog, source.table, own, ()):
            names = (*sorted(held),)
            if (family := (next(iter(parent.holders)), names)) not in uses:
                uses[family] += (
                    _Use(each, names, ())
                    for each in sources
                    if each.table.holders.keys() <= parent.holders.keys()
                )
            uses[family].append(_Use(source, tuple(map(held.__getitem__, names)), through))
    uses |= _by_primary_keys(catalog, sources)
    for shared, found in uses.items():
        for source, columns, through in found if len({use.source for use in found}) > 1 else ():
            visible = {real: name for name, real in source.real_names.items()}
            if visible.keys() >= {*columns}:
                source.links.append((shared, tuple(map(visible.__getitem__, columns))))
                source.relies_on_keys_of += (source.table, *through)


def _by_primary_keys(catalog: Catalog, sources: Sequence[TableSource]) -> dict[object, list[_Use]]:
    """A function that is given a row's primary key finds that row where its caller did."""
    uses: dict[object, list[_Use]] = {}
    for implied in (source.table for source in sources if source.is_implied):
        for relation, shard in [*implied.holders.items()][:1]:
            table = catalog.referenced(relation.schema, relation.name, shard)
            names = (*(name for name, column in table.columns.items() if column.in_primary_key),)
            is_unique = names and all(
                not held.has_children
                and {n for n, column in held.columns.items() if column.in_primary_key} == {*names}
                for held in table.holders
            )
            if is_unique and is_anchored(catalog, table):
                same = (s for s in sources if s.table.holders.keys() <= table.holders.keys())
                uses[next(iter(table.holders))] = [_Use(each, names, ()) for each in same]
    return uses


def _keys_held(
    catalog: Catalog, table: Table, known: Mapping[str, str], below: tuple[Table, ...]
) -> Iterator[tuple[Table, dict[str, str], tuple[Table, ...]]]:
    """`known` maps some columns of `table` to those of the statement's table that equal them."""
    through = (*below, table)
    for key, parent, is_exact in anchors(catalog, table):
        # Else a NULL in the rest of a lower key would excuse a row from that.
        whole = not below or {*key.columns} == known.keys()
        if is_exact and whole:
            held = dict(zip(key.referenced, map(known.__getitem__, key.columns), strict=True))
            yield parent, held, through
            if all(parent.name != each.name for each in through):
                yield from _keys_held(catalog, parent, held, through)
