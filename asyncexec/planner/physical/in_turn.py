"""Transactions that write replicated tables take turns, by an advisory lock on each copy."""

from asyncexec.nodes.base import Node
from asyncexec.nodes.writes.in_turn import InTurn, turn_at
from asyncexec.planner.context import Context
from asyncexec.planner.logical.operators import Lock


def in_turn(context: Context, node: Node) -> Node:
    """For a statement that writes a replicated table, or that locks rows in order to."""
    writes, lock = context.bound.writes, context.bound.block.find(Lock)
    copied = [each.target for each in writes if each.target.table.replicated]
    tables = copied if writes else context.bound.tables
    waits_to_write = any(
        clause.wait_policy == "LockWaitBlock" and clause.strength.endswith("UPDATE")
        for clause in (lock.clauses if lock else ())
    )
    only_replicated = bool(tables) and all(source.table.replicated for source in tables)
    if not only_replicated or not (writes or waits_to_write):
        return node
    holders = tables[0].table.holders
    # A query reads one copy, and so knows only of that.
    if len(holders if writes else context.catalog.all_shards) < 2:
        return node
    return InTurn(node, [turn_at(context.shards[s], r.schema) for r, s in holders.items()])
