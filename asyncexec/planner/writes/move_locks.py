"""Keeps a statement from missing a row that moves between two of its shards meanwhile.

It could look on the new shard too early and on the old one too late, and lose its update. So a
statement that writes or locks on several shards shares an advisory lock on each, before it takes
its snapshot there. A move takes that lock alone, on the shards to which its rows go.
"""

import zlib
from collections.abc import Iterable

from asyncexec.catalog.catalog import Table
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.operators import Lock
from asyncexec.planner.logical.sources import TableSource
from asyncexec.planner.logical.writes import Insert, Modify, write_of, writes_in
from asyncexec.planner.writes.read_first import locked_tables

_LOCK_CLASS = int.from_bytes(b"axmv")


class Destination(TableSource):
    """A table, as an INSERT gives it the rows that have left other shards."""


def move_locks(block: Block) -> str:
    """The SQL to run ahead of a statement that writes or locks rows, if any."""
    write, lock = block.find(Modify), block.find(Lock)
    if write and isinstance(write.target, Destination):
        return _taking("pg_advisory_xact_lock", [write.target.table])
    if writes := [*map(write_of, writes_in(block))]:
        sources = [each.target for each in writes if not isinstance(each, Insert)]
    elif lock:
        waits = any(clause.wait_policy == "LockWaitBlock" for clause in lock.clauses)
        sources = locked_tables(block) if waits else []
    else:
        sources = [source for source in block.tables if source.table.written]
    tables = (source.table for source in sources)
    return _taking("pg_advisory_xact_lock_shared", filter(_may_miss_a_move, tables))


def _may_miss_a_move(table: Table) -> bool:
    if len(table.holders) < 2 or table.replicated:
        return False
    if table.placement:
        return bool(table.placement.method)
    return any(relation.foreign_keys.declared for relation in table.holders)


def _taking(function: str, tables: Iterable[Table]) -> str:
    """A partition takes the locks of the tables that it is part of too."""
    names = {
        name
        for table in tables
        for name in (table.name, *(path[-1] for held in table.holders for path in held.ancestors))
    }
    keys = sorted(zlib.crc32(name.encode()) >> 1 for name in names)
    calls = ", ".join(f"pg_catalog.{function}({_LOCK_CLASS}, {key})" for key in keys)
    return calls and f"SELECT {calls}"
