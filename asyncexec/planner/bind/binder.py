"""Binds one statement."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from asyncexec.catalog.catalog import Catalog, Table
from asyncexec.planner import tenants
from asyncexec.planner.bind.calls import Calls
from asyncexec.planner.bind.links import link_tables
from asyncexec.planner.bind.queries import Binder
from asyncexec.planner.bind.tables import TableLookup
from asyncexec.planner.bind.writes import bind_write, note_inserted_keys
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.bound import Bound
from asyncexec.planner.logical.operators import Lock
from asyncexec.planner.logical.relations import FunctionScan, Leaf
from asyncexec.planner.logical.sources import SHARD, Aliases
from asyncexec.planner.logical.tree import contains, find
from asyncexec.planner.logical.writes import writes_in
from asyncexec.sql import tree
from asyncexec.sql.tree import Tree, unwrap
from asyncexec.topology.shard import Shard


def bind(
    statement: Tree,
    catalog: Catalog,
    shards: Mapping[str, Shard],
    tables: Sequence[Table] = (),
    *,
    hosts: Iterable[str] | None = None,
    left_out: Collection[str] = (),
) -> Bound:
    """`tables` are those of an earlier binding, in order, each on the shards to be read.

    `hosts` are those of `shards` that the plan works with.
    """
    bound = Bound()
    calls = Calls(catalog, shards, bound, left_out)
    lookup = TableLookup(catalog, shards, bound, calls, tables, left_out)
    binder = Binder(lookup, calls, (*(shards if hosts is None else hosts),), bind_write)
    binder.mentions_shard = any(fields.get("sval") == SHARD for _, fields in tree.walk(statement))
    bound.block = binder.statement(*unwrap(statement), {})
    if (writes := writes_in(bound.block)) != [bound.block]:
        for write in writes:
            note_inserted_keys(write)
    bound.locks = contains(bound.block, Lock)
    _rename_namesakes(bound.block)
    link_tables(catalog, bound)
    if catalog.options.runs_per_tenant:
        tenants.mark_outermost_blocks(bound)
    lookup.search_path.settle(bound)
    return bound


def _rename_namesakes(block: Block) -> None:
    """Gives each source an alias that will be its own wherever the rules move it."""
    found = sorted(find(block, Leaf), key=lambda leaf: leaf.source.level.depth)
    uses = Counter(leaf.alias for leaf in found)
    aliases = Aliases(uses)
    for leaf in found:
        # A function's alias may be its column's name too.
        if uses[leaf.alias] > 1 and not isinstance(leaf, FunctionScan):
            leaf.source.renamed = aliases.new(leaf.alias)
