"""Makes the subplans that servers run, once it is sure that they may be sent what they read."""

from collections.abc import Sequence
from dataclasses import replace

from asyncexec.errors import PlanError, UnsupportedError
from asyncexec.kernels.sorting import SortKey, sort_order
from asyncexec.nodes.sent_rows import BY_NAME
from asyncexec.planner import tenants
from asyncexec.planner.context import Context
from asyncexec.planner.deliveries import deliveries
from asyncexec.planner.fuse_schemas import fuse_schemas
from asyncexec.planner.local.expressions import NeedsAServer
from asyncexec.planner.logical.aggregates import for_a_server
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.plan import Subplan, numbered
from asyncexec.planner.logical.subplans import Evaluation, Exchange, Merge, Offered, Remote
from asyncexec.planner.logical.type_names import can_be_sent, check_can_be_sent
from asyncexec.topology.shard import Shard
from asyncexec.values.batch import Batch

SENT_REASON = "its subqueries span shards"


async def exchange(
    context: Context, block: Block, shards: Sequence[str], order: Sequence[SortKey] = ()
) -> Exchange:
    """Each of `shards` runs the block. If it gives its rows in an `order`, they are merged.

    Raises Unmergeable if nothing can compare them.
    """
    columns = numbered(await context.describe(block, on=shards[0]))
    routes, needed = deliveries(context, block, shards)
    statements = fuse_schemas(context, block, shards, columns, order, routes)
    found = Exchange(
        block=block,
        shards=(*shards,),
        columns=columns,
        statements=statements,
        merge=Merge((*order,)) if order else None,
        routes=routes,
        required=needed,
    )
    check_sending(context, found)
    if order and len(statements) > 1:
        return replace(found, merge=merge_of(context, found, order))
    return found


async def routed(context: Context, block: Block, hosts: Sequence[str]) -> Exchange:
    """One of `hosts` runs the block."""
    shard = context.home.name if context.home.name in hosts else hosts[0]
    known = context.is_the_statement(block) and shard == context.home.name
    columns = context.columns if known else await context.describe(block, on=shard)
    found = Exchange(
        block=block, shards=(shard,), statements=((shard,),), columns=numbered(columns)
    )
    check_sending(context, found)
    return found


async def evaluation(context: Context, original: Block, residual: Block, reason: str) -> Evaluation:
    """`residual` is what the rules have left of `original`."""
    context.require_sending(reason)
    known = original is context.bound.block
    columns = context.columns if known else await context.describe(for_a_server(original))
    evaluator = context.evaluator(reason)
    tenants.require_a_tenant(context.bound, residual, evaluator.name)
    found = Evaluation(
        block=for_a_server(residual),
        shards=(evaluator.name,),
        columns=numbered(columns),
        reason=reason,
    )
    _check_types(context, found, [evaluator])
    context.borders.check_evaluator(found.inputs, evaluator, reason)
    return found


class Unmergeable(Exception):
    pass


def merge_of(context: Context, parts: Subplan, order: Sequence[SortKey]) -> Merge:
    """By the kernels if they can compare the keys, and else with the evaluator's help."""
    empty = Batch.nulls(parts.columns)
    key_types = [empty.named(key.column).type for key in order]
    for key, pg_type in zip(order, key_types, strict=True):
        try:
            sort_order(empty, [key])
        except (PlanError, UnsupportedError):
            in_collation = f" in collation {pg_type.collation}" if pg_type.collation else ""
            reason = f"only a server can order {pg_type}{in_collation}"
            break
    else:
        return Merge((*order,))
    # A table's name is ordered by its number, which means nothing on another shard.
    if not all(can_be_sent(t) and t.name != "regclass" for t in key_types):
        raise Unmergeable
    context.borders.check_evaluator([parts], context.evaluator(reason), reason)
    return Merge((*order,), reason)


def check_recipients(context: Context, remote: Remote) -> None:
    """Whether its shards may see the rows that it sends them, and can hold their types."""
    shards = [context.shards[name] for name in remote.shards] if remote.inputs else []
    _check_types(context, remote, shards)
    routes = remote.routes if isinstance(remote, Exchange) else {}
    homeward = {
        rows
        for rows, route in routes.items()
        if isinstance(rows, Offered) and rows.goes_home and route.locator is BY_NAME
    }
    for shard in shards:
        context.borders.check_shard([rows for rows in remote.inputs if rows not in homeward], shard)


def check_sending(context: Context, remote: Remote) -> None:
    if remote.inputs:
        check_recipients(context, remote)
        context.require_sending(SENT_REASON)
        if not context.may_send_rows:
            raise NeedsAServer


def _check_types(context: Context, remote: Remote, shards: Sequence[Shard]) -> None:
    for pg_type in {column.type for subplan in remote.inputs for column in subplan.columns}:
        check_can_be_sent(pg_type)
        for shard in shards:
            context.types.carried(pg_type, shard)
