"""Transactions that write replicated tables take turns, by an advisory lock on each copy."""

import zlib

from asyncexec.nodes.base import Node
from asyncexec.nodes.planned_scan import PlannedScan
from asyncexec.nodes.writes.replicate import InTurn
from asyncexec.planner.bound import (
    written_table,
)
from asyncexec.planner.context import Context
from asyncexec.postgres.errand import Description
from asyncexec.sql.tree import Tree
from asyncexec.values import types
from asyncexec.values.types import Column

_TAKE_A_TURN = "SELECT true FROM pg_catalog.pg_advisory_xact_lock({}, {})"
_LOCK_CLASS = int.from_bytes(b"axec")


def in_turn(context: Context, query: Tree, node: Node) -> Node:
    """For a statement that writes a replicated table, or that locks rows in order to."""
    tables = [written_table(query)] if "_write" in query else context.bound.tables
    clauses = [clause["LockingClause"] for clause in query.get("lockingClause", ())]
    waits_to_write = any(
        clause["waitPolicy"] == "LockWaitBlock" and clause["strength"].endswith("UPDATE")
        for clause in clauses
    )
    only_replicated = bool(tables) and all(source.table.replicated for source in tables)
    if not only_replicated or not ("_write" in query or waits_to_write):
        return node
    holders = tables[0].table.holders
    # A query reads one copy, and so knows only of that.
    if len(holders if "_write" in query else context.catalog.all_shards) < 2:
        return node
    locks = [
        PlannedScan(
            shard,
            # By schema, since two of the copies may be in one database.
            _TAKE_A_TURN.format(_LOCK_CLASS, zlib.crc32(relation.schema.encode()) >> 1),
            known=Description((), (Column("locked", types.BOOL),)),
            settings=context.shards[shard].settings,
            effect="locks",
        )
        for relation, shard in holders.items()
    ]
    return InTurn(node, locks)
