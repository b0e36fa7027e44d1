"""Gives one write to the planner of its kind."""

from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.plan import Subplan
from asyncexec.planner.logical.writes import Copy, Insert, Merge, key_changes, write_of
from asyncexec.planner.optimizer import Optimizer
from asyncexec.planner.writes.change import plan_change
from asyncexec.planner.writes.copy import plan_copy
from asyncexec.planner.writes.insert import plan_insert
from asyncexec.planner.writes.merge import plan_merge
from asyncexec.planner.writes.move import plan_key_change, plan_parent_change


async def plan_write(block: Block, optimizer: Optimizer) -> Subplan:
    """For one that has no other in its WITH."""
    if block.has(Merge):
        return await plan_merge(block, optimizer, plan_write)
    if len(optimizer.context.catalog.all_shards) > 1 and key_changes(block):
        return await plan_key_change(block, optimizer, _plan_by_kind)
    return await plan_parent_change(block, optimizer) or await _plan_by_kind(block, optimizer)


async def _plan_by_kind(block: Block, optimizer: Optimizer) -> Subplan:
    match write_of(block):
        case Copy():
            return await plan_copy(optimizer.context, block)
        case Insert():
            return await plan_insert(block, optimizer)
    return await plan_change(block, optimizer)
