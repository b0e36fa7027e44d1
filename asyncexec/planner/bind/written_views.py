"""A view that spans shards can be written if each of its rows is made of one shard's rows.

The shards then write their own views, with their defaults, CHECK OPTION and triggers. What that
does to the tables is audited, as a rule's writes are.
"""

from dataclasses import replace

from asyncexec.catalog.catalog import Table
from asyncexec.planner import drift
from asyncexec.planner.bind.tables import TableLookup
from asyncexec.sql.parse import parse
from asyncexec.sql.tree import Tree


def in_parts(tables: TableLookup, view: Table, kind: str, write: Tree) -> Table | None:
    """None unless it is such a view, and the write can be left to its shards."""
    # A shard could miss the row that these would act on.
    if kind in ("MergeStmt", "CopyStmt") or "onConflictClause" in write or not tables.expands(view):
        return None
    query = parse(drift.view_query(view), generated=True)[0]["SelectStmt"]
    parts = tables.shards_own(view, query)
    if parts is None or parts.finish or parts.table.replicated:
        return None
    listed = [node["ResTarget"]["name"] for node in write.get("cols", ())]
    if kind == "InsertStmt" and parts.table.key in (listed or view.columns):
        return parts.table
    # No row moves through a view, so its key is a column like any other.
    return replace(parts.table, placement=None, key=None, is_a_part=True)
