"""Keeps a statement from missing a row that moves between two of its shards meanwhile.

It could look on the new shard too early and on the old one too late, and lose its update. So a
statement that writes or locks on several shards shares an advisory lock on each, before it takes
its snapshot there. A move takes that lock alone, on the shards to which its rows go.
"""

import zlib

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
        return f"SELECT pg_catalog.pg_advisory_xact_lock({_key(write.target.table)})"
    if writes := [*map(write_of, writes_in(block))]:
        sources = [each.target for each in writes if not isinstance(each, Insert)]
    elif lock:
        waits = any(clause.wait_policy == "LockWaitBlock" for clause in lock.clauses)
        sources = locked_tables(block) if waits else []
    else:
        sources = [source for source in block.tables if source.table.written]
    tables = (source.table for source in sources)
    keys = {_key(t) for t in tables if t.placement and t.placement.method and len(t.holders) > 1}
    calls = ", ".join(f"pg_catalog.pg_advisory_xact_lock_shared({key})" for key in sorted(keys))
    return calls and f"SELECT {calls}"


def _key(table: Table) -> str:
    """A partition has that of its table, which is the one that its placement names."""
    names = {table.name, *(path[-1] for held in table.holders for path in held.ancestors)}
    placed = (key.rpartition(".")[2] for key in (table.placement.keys if table.placement else ()))
    name = min(names.intersection(placed), default=table.name)
    return f"{_LOCK_CLASS}, {zlib.crc32(name.encode()) >> 1}"
