"""Locks the rows that a write would change, so that a later statement can change exactly those."""

from collections.abc import Sequence

from asyncexec.planner.context import Context
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.builders import rows_of, select_from, subplan_scan
from asyncexec.planner.logical.conditions import equals
from asyncexec.planner.logical.expressions import ColumnRef, columns_of
from asyncexec.planner.logical.operators import Lock, LockClause
from asyncexec.planner.logical.plan import Plan, Subplan
from asyncexec.planner.logical.relations import Scan
from asyncexec.planner.logical.tree import Expr
from asyncexec.planner.logical.write_subplans import Dispatch
from asyncexec.planner.logical.writes import write_of
from asyncexec.planner.writes.dispatch import dispatch
from asyncexec.planner.writes.returning import row_id


def lock_of(block: Block) -> Lock:
    """The lock that a write takes on its rows."""
    write = write_of(block)
    strength = "LCS_FORUPDATE" if write.deletes else "LCS_FORNOKEYUPDATE"
    return Lock((LockClause(strength, "LockWaitBlock", (write.scan.alias,)),))


async def locked_rows(context: Context, block: Block, values: Sequence[Expr]) -> Dispatch:
    """Each one's `row_id`, and then `values`. The write must have all that it reads."""
    write = write_of(block)
    holders = [*write.target.table.holders.values()]
    query = select_from(block, [*row_id(write.scan), *values], lock_of(block))
    columns = await context.describe(query.without(Lock), holders[0])
    return dispatch(context, query, holders, columns, "locks")


def found_again(context: Context, scan: Scan, locked: Subplan) -> tuple[Plan, list[ColumnRef]]:
    """A FROM and WHERE that find those rows in their table, and their values."""
    sent = subplan_scan(locked, context.aliases.new("locked"), sent=True)
    own, columns = row_id(scan), columns_of(sent.source)
    return rows_of([scan, sent], [*map(equals, own, columns)]), columns[len(own) :]
