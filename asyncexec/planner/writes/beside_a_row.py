"""Plans a query whose functions write, and must run on the shard that has one row."""

from asyncexec.planner.context import Context
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.plan import Subplan
from asyncexec.planner.logical.step_subplans import Switched
from asyncexec.planner.writes.dispatch import dispatch
from asyncexec.values import types
from asyncexec.values.types import Column


def beside_its_anchor(context: Context, block: Block, anchor: Block) -> Subplan:
    holders = [*anchor.tables[0].table.holders.values()]
    test = dispatch(context, anchor, holders, (Column("", types.TEXT),), "locks")
    calls = {s: dispatch(context, block, [s], context.columns, "writes") for s in holders}
    return Switched(test=test, by_shard=calls, columns=calls[holders[0]].columns)
