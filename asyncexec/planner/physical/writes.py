"""The nodes of the subplans that write or lock rows."""

from dataclasses import replace

from asyncexec.nodes.base import Node
from asyncexec.nodes.planned_scan import PlannedScan
from asyncexec.nodes.writes.distribute import Distribute, Staging, Store
from asyncexec.nodes.writes.draw_keys import DrawKeys
from asyncexec.nodes.writes.lock_rows import LockRows
from asyncexec.nodes.writes.replicate import Replicate
from asyncexec.nodes.writes.routed import Routed
from asyncexec.planner.context import Context
from asyncexec.planner.logical.block import Block, SetOp
from asyncexec.planner.logical.plan import returns_set, tables_in
from asyncexec.planner.logical.relations import FunctionScan
from asyncexec.planner.logical.tree import contains
from asyncexec.planner.logical.write_subplans import (
    CheckedInsert,
    Dispatch,
    DrawnKeys,
    FirstLocked,
    Replication,
    RoutedInsert,
)
from asyncexec.planner.logical.writes import Insert, Modify, write_of, writes_in
from asyncexec.planner.physical.planner import PhysicalPlanner
from asyncexec.planner.physical.remote import Statements
from asyncexec.planner.physical.staging import store_on


def build_replication(planner: PhysicalPlanner, copies: Replication) -> Node:
    # What both are sent is shared, and the first has waited for all of it.
    leading, following = planner.build(copies.leading), planner.build(copies.following)
    number = copies.stored.number if copies.stored else None
    return Replicate(leading, following, len(copies.columns), number, at_once=copies.at_once)


def build_checked_insert(planner: PhysicalPlanner, checked: CheckedInsert) -> Node:
    [holder] = checked.insert.shards
    return Routed(
        planner.build(checked.insert), checked.router, holder, checked.keys, checked.shard_names
    )


def build_drawn_keys(planner: PhysicalPlanner, keys: DrawnKeys) -> Node:
    found = (Statements.of(planner, draw) for draw in keys.draws)
    # As volatile, what a default writes is committed.
    draws = [one.supplied(replace(one.scans[0], volatile=True)) for one in found]
    rows = planner.build(keys.input)
    return DrawKeys(rows, keys.count.number, draws, keys.position, keys.where_marked, keys.columns)


def build_routed_insert(planner: PhysicalPlanner, insert: RoutedInsert) -> Node:
    def by_holder(statement: Dispatch | Replication) -> dict[str | None, Node]:
        if insert.router is None or isinstance(statement, Replication):
            return {None: planner.build(statement)}
        found = Statements.of(planner, statement)
        return {scan.shard: found.supplied(scan) for scan in found.scans}

    rows, direct, staging = planner.build(insert.input), by_holder(insert.insert), None
    if staged := insert.staged:
        staging = Staging(
            staged.extents.number, by_holder(staged.insert), _stores(planner.context, insert)
        )
    return Distribute(
        rows,
        insert.chunk.number,
        direct,
        insert.columns,
        insert.router,
        insert.key_column,
        insert.shard_column,
        staging,
    )


def build_first_locked(planner: PhysicalPlanner, first: FirstLocked) -> Node:
    peek, locks = planner.build(first.peek), Statements.of(planner, first.lock)
    by_shard = {scan.shard: scan for scan in locks.scans}
    return locks.supplied(LockRows(peek, by_shard, first.bound, first.columns, first.compared))


def can_commit_at_once(block: Block, node: Node) -> bool:
    """With its one statement, whose result is then too small to fail after the commit."""
    while isinstance(node, Routed):
        node = node.child
    if not (isinstance(node, PlannedScan) and (writes := writes_in(block))):
        return False
    if block.has(Modify) and not block.outputs:
        return True
    if block.has(Modify):
        return _inserts_values(block)
    few = {write_of(each).target for each in writes if _inserts_values(each)}
    gives_sets = returns_set(block) or contains(block, FunctionScan) or contains(block, SetOp)
    return few.issuperset(tables_in(block.root)) and not gives_sets


def _inserts_values(block: Block) -> bool:
    insert = block.find(Insert)
    return insert is not None and insert.value_rows is not None


def _stores(context: Context, insert: RoutedInsert) -> dict[str | None, list[Store]]:
    shards = [context.shards[name] for name in insert.holders]
    by_pool = {shard.pool: shard for shard in reversed(shards)}
    stores = {pool: store_on(shard) for pool, shard in by_pool.items()}
    if insert.router is None:
        return {None: list(stores.values())}
    return {shard.name: [stores[shard.pool]] for shard in shards}
