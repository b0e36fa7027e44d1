"""Filters a large replicated table on one shard, and sends the others its few wanted rows.

Each would otherwise search its own copy for the same rows. That takes no longer on shards that have
a machine each, so it is done only where they share one.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from asyncexec.planner.context import Context
from asyncexec.planner.estimates.dimensions import (
    Dimension,
    dimensions_of,
    inner_blocks,
    with_inner_blocks,
)
from asyncexec.planner.estimates.questions import about, ask, plan
from asyncexec.planner.exchanges import routed
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.builders import select_subplan
from asyncexec.planner.logical.expressions import TRUE, column_of, substitute, terms_in
from asyncexec.planner.logical.qualify import qualified
from asyncexec.planner.logical.sources import INPUT, Source, Term
from asyncexec.planner.logical.subqueries import SubqueryScan
from asyncexec.planner.logical.tree import Expr, replace_nodes, signature
from asyncexec.planner.logical.type_names import can_be_sent
from asyncexec.planner.switches import Feature

# In PostgreSQL's units. A cheaper search, such as one by an index, is not worth a round trip.
MIN_COST = 400
# What sending each shard one value costs.
VALUE_COST = 0.25
# Of a value that is sent, with its working copies. A wrong estimate may send the whole table.
_VALUE_BYTES = 64


async def with_copies_filtered(context: Context, block: Block, shards: Sequence[str]) -> Block:
    """For a block that each of `shards` is about to run."""
    found = [each for inner in with_inner_blocks(block) for each in dimensions_of(inner)]
    if not found or not _may_send(context, shards):
        return block
    whole = about(context, block)
    searches = {each.scan.source: about(context, each.select()) for each in found}
    await ask(context, [whole, *searches.values()])
    read_whole = {*_tables_read_whole(plan(context, whole))}
    widths: dict[Source, float] = {}
    for source, search in searches.items():
        cost, rows = (plan(context, search)[figure] for figure in ("Total Cost", "Plan Rows"))
        if cost >= MIN_COST and any(each.name in read_whole for each in source.table.holders):
            widths[source] = cost / (max(rows, 1) * VALUE_COST)
    return await _filtered(context, block, widths)


def _may_send(context: Context, shards: Sequence[str]) -> bool:
    if context.isolated or context.bound.writes or context.bound.locks:
        return False
    dsns = (context.shards[name].pool.dsn for name in shards)
    machines = {frozenset(host.ip or host.name for host in dsn.hosts) for dsn in dsns}
    allowed = context.allows(Feature.FILTER_COPIES_ONCE) and context.may_exchange_rows
    return allowed and 2 * len(machines) <= len(shards)


def _tables_read_whole(step: dict[str, Any]) -> Iterator[str]:
    """In a shard's plan. There is little to save of one in which it only looks rows up."""
    if "Relation Name" in step and not {"Index Cond", "Recheck Cond"} & step.keys():
        yield step["Relation Name"]
    for child in step.get("Plans", ()):
        yield from _tables_read_whole(child)


async def _filtered(context: Context, block: Block, widths: dict[Source, float]) -> Block:
    """`widths` says how many columns of each table are worth sending."""
    changed = [(inner, await _filtered(context, inner, widths)) for inner in inner_blocks(block)]
    block = replace_nodes(block, [(old, new) for old, new in changed if new is not old])
    if block.sources.isdisjoint(widths) or (clear := qualified(block)) is None:
        return block
    for each in dimensions_of(clear):
        source = each.scan.source
        rest = replace_nodes(clear, [(part, TRUE) for part in each.conditions])
        names = sorted(name for own, name in terms_in(rest) if own is source)
        if 0 < len(names) <= widths.get(source, 0) and _can_stand_in(context, rest, each, names):
            rest = rest.where([part for part in rest.conditions if part is not TRUE])
            block = clear = replace_nodes(rest, [(each.scan, await _sent(context, each, names))])
    return block


def _can_stand_in(context: Context, block: Block, dimension: Dimension, names: list[str]) -> bool:
    """Whether those columns of its rows can be sent in the table's place."""
    source = dimension.scan.source
    if not {*names} <= source.real_names.keys():
        return False
    columns = {name: source.table.columns[source.real_names[name]] for name in names}
    # A GROUP BY of a table's key lets its other columns be selected, which no subquery's does.
    grouped = (name for own, name in terms_in(block.group_keys) if own is source)
    if any(columns[name].in_primary_key for name in grouped):
        return False
    fits = dimension.table_rows * len(names) * _VALUE_BYTES <= context.options.memory_limit
    return fits and all(can_be_sent(column.type) for column in columns.values())


async def _sent(context: Context, dimension: Dimension, names: list[str]) -> SubqueryScan:
    """Equal ones are read once for the whole statement."""
    scan, rows, known = dimension.scan, dimension.select(names), context.sharing.subqueries
    source = scan.source
    anonymous: dict[Term, Expr] = {
        (source, name): column_of((INPUT, real)) for name, real in source.real_names.items()
    }
    wanted = substitute([rows.outputs, dimension.conditions], anonymous)
    if (key := (*scan.table.holders, source.only, signature(wanted))) not in known:
        found = await routed(context, rows, scan.distribution.shards)
        known.setdefault(key, context.sharing.share(found))
    body = select_subplan(known[key], names, context.aliases.new("copy"), sent=True)
    return SubqueryScan(source, scan.alias, body)
