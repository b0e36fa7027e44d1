"""Binds one statement."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from asyncexec.catalog.catalog import Catalog, Table
from asyncexec.planner import tenants
from asyncexec.planner.bind.calls import Calls
from asyncexec.planner.bind.footprints import Footprints
from asyncexec.planner.bind.keyed_writers import find_anchor
from asyncexec.planner.bind.links import link_tables
from asyncexec.planner.bind.queries import Binder
from asyncexec.planner.bind.tables import TableLookup
from asyncexec.planner.bind.writes import bind_write, note_inserted_keys
from asyncexec.planner.isolation.rewrite import isolate_joins
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.bound import Bound
from asyncexec.planner.logical.expressions import ColumnRef
from asyncexec.planner.logical.operators import Lock
from asyncexec.planner.logical.relations import FunctionScan, Leaf
from asyncexec.planner.logical.sources import SHARD, Aliases, Level
from asyncexec.planner.logical.tree import contains, find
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
    moves_calls: bool = False,
    caller: Footprints | None = None,
) -> Bound:
    """`tables` are those of an earlier binding, in order, each on the shards to be read.

    `hosts` are those of `shards` that the plan works with. With `moves_calls`, a function that
    reads a sharded table becomes a subquery. A statement inside a function has a `caller`.
    """

    def bind_inner(inner: Tree, footprints: Footprints) -> Bound:
        return bind(inner, catalog, shards, left_out=left_out, caller=footprints)

    bound, footprints = Bound(), caller or Footprints(catalog, shards, left_out, bind_inner)
    calls = Calls(catalog, shards, bound, left_out, footprints, statement)
    calls.in_a_function = caller is not None
    look_into = None if caller else footprints.bound
    lookup = TableLookup(catalog, shards, bound, calls, tables, left_out, look_into)
    binder = Binder(lookup, calls, (*(shards if hosts is None else hosts),), bind_write)
    binder.user_calls.moves = moves_calls
    binder.mentions_shard = any(fields.get("sval") == SHARD for _, fields in tree.walk(statement))
    bound.block = binder.statement(*unwrap(statement), {})
    note_inserted_keys(bound.block)
    bound.names_one_shard = caller is None and _names_one_shard(bound, shards)
    for source in bound.tables if bound.names_one_shard else ():
        if source.is_implied:  # its function runs there, wherever its rows lie
            source.table = replace(source.table, unread=[*shards])
    bound.locks = contains(bound.block, Lock)
    may_write = caller is None and catalog.options.writable and not tenants.are_kept_apart(catalog)
    if may_write and _runs_on_every_copy(bound):
        table = bound.reached.copies_written[0]
        bound.copies = lookup.source(table, {"inh": True}, table.name, Level())
    if may_write and moves_calls:
        find_anchor(catalog, bound, lookup, footprints)
    if catalog.options.isolated == "joins":
        isolate_joins(catalog, bound, pruned=hosts is not None)
    _rename_namesakes(bound.block)
    link_tables(catalog, bound)
    if catalog.options.runs_per_tenant:
        tenants.mark_outermost_blocks(bound)
    lookup.search_path.settle(bound)
    return bound


def _names_one_shard(bound: Bound, shards: Mapping[str, Shard]) -> bool:
    sharded = [source for source in bound.tables if source.sharded and not source.is_implied]
    if len(shards) == 1 or not all(s.table.named_shard or SHARD in s.used for s in sharded):
        return len(shards) == 1
    if len({shard for source in sharded for shard in source.table.holders.values()}) != 1:
        return False
    # To select `_shard` beside a condition on the key names no shard.
    tests = [leaf.source.conditions for leaf in find(bound.block, Leaf)]
    is_chosen = any(column.name == SHARD for column in find(tests, ColumnRef))
    return is_chosen or all(source.table.named_shard for source in sharded)


def _runs_on_every_copy(bound: Bound) -> bool:
    """Whether it is a query whose functions write replicated tables, and that needs no other."""
    if not bound.reached.copies_written or bound.reached.advisory_calls or bound.block.names == ():
        return False
    return not (bound.uses_shards_rows or bound.writes or bound.locks)


def _rename_namesakes(block: Block) -> None:
    """Gives each source an alias that will be its own wherever the rules move it."""
    found = sorted(find(block, Leaf), key=lambda leaf: leaf.source.level.depth)
    uses = Counter(leaf.alias for leaf in found)
    aliases = Aliases(uses)
    for leaf in found:
        # A function's alias may be its column's name too.
        if uses[leaf.alias] > 1 and not isinstance(leaf, FunctionScan):
            leaf.source.renamed = aliases.new(leaf.alias)
