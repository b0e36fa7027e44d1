"""UPDATE and DELETE go as they are to the shards that can hold their rows."""

from collections.abc import Sequence

from asyncexec.errors import PlanError, UnsupportedError
from asyncexec.planner.context import Context
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.distribution import Distribution
from asyncexec.planner.logical.plan import Subplan
from asyncexec.planner.logical.writes import write_of
from asyncexec.planner.optimizer import Optimizer
from asyncexec.planner.writes import refusals
from asyncexec.planner.writes.dispatch import dispatch
from asyncexec.planner.writes.read_first import read_first, within_each_tenant
from asyncexec.planner.writes.replicated import to_every_copy
from asyncexec.planner.writes.unique import kept_unique


async def plan_change(block: Block, optimizer: Optimizer) -> Subplan:
    context, block = optimizer.context, await with_all_it_reads(block, optimizer)
    table = write_of(block).target.table
    if table.replicated:
        return await to_every_copy(context, block)
    return await in_place(context, block, [*table.holders.values()])


async def in_place(context: Context, block: Block, shards: Sequence[str]) -> Subplan:
    """Each of `shards` runs a write that has all it reads, and whose rows stay where they are."""
    return await kept_unique(context, dispatch(context, block, shards, context.columns, "writes"))


async def with_all_it_reads(block: Block, optimizer: Optimizer) -> Block:
    """The same write, in a form that each shard with its table can run by itself."""
    source = write_of(block).target
    table, holders = source.table, list(source.table.holders.values())
    if optimizer.context.isolated and source.sharded and len(table.relations) == len(holders):
        alone = await within_each_tenant(block, optimizer)
        refusals.check_ctids(block, alone)
        for other in (other.table for other in alone.tables):
            if lacking := [shard for shard in holders if shard not in other.relations]:
                raise PlanError(
                    f'relation "{other.name}" does not exist', sqlstate="42P01", shard=lacking[0]
                )
        return alone

    def fits(rows: Distribution) -> bool:
        if len(holders) > 1 and not table.replicated:
            return rows.spread and {*holders} <= {*rows.shards}
        return rows.is_whole_on(holders)

    alone = await read_first(block, optimizer, [source], fits)
    refusals.check_ctids(block, alone)
    if not fits(alone.row_distribution):
        raise UnsupportedError(
            f'this statement cannot be run on each shard of "{table.name}" by itself',
            sqlstate="0A000",
            hint="Move what it reads into a common table expression with no volatile function.",
        )
    return alone
