"""An INSERT goes as it is if its rows are known to stay where it runs; else they are routed."""

from collections.abc import Sequence
from dataclasses import replace

from asyncexec.errors import UnsupportedError
from asyncexec.kernels.routing import Router
from asyncexec.planner.context import Context
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.distribution import Key
from asyncexec.planner.logical.inserts import without_shard_column
from asyncexec.planner.logical.origins import compare_alike
from asyncexec.planner.logical.plan import Subplan, has_subquery, is_volatile, reads_shards
from asyncexec.planner.logical.sources import SHARD
from asyncexec.planner.logical.subqueries import without_unused_ctes
from asyncexec.planner.logical.write_subplans import CheckedInsert, Following
from asyncexec.planner.logical.writes import Insert, insert_of, without_source
from asyncexec.planner.optimizer import Optimizer
from asyncexec.planner.writes.change import with_all_it_reads
from asyncexec.planner.writes.dispatch import dispatch
from asyncexec.planner.writes.distribute import distribute
from asyncexec.planner.writes.drawn_keys import key_default, ordered_id
from asyncexec.planner.writes.following import following, located, shards_of_parents
from asyncexec.planner.writes.new_rows import plan_rows, source_of_rows, with_column_list
from asyncexec.planner.writes.replicated import to_every_copy
from asyncexec.planner.writes.routing import checked_values, router_of
from asyncexec.planner.writes.unique import kept_unique, must_see_rows


async def plan_insert(block: Block, optimizer: Optimizer) -> Subplan:
    context, scan = optimizer.context, insert_of(block).scan
    if scan.table.files is not None:  # which are neither read nor written
        block = block.reading([replace(scan, part="shards")])
    block = await with_column_list(context, block)
    drawn = []
    for find_default in (key_default, ordered_id):
        if default := find_default(context, block):
            drawn.append(default)
            block = default.block
    insert, table = insert_of(block), scan.table
    follows = await following(context, insert)
    names = [*insert.given, SHARD] if follows else insert.given
    router = router_of(context, insert.target, names)
    source = source_of_rows(block)
    if not (drawn or await must_see_rows(context, block)):
        if as_it_is := await _as_it_is(block, source, router, follows, optimizer):
            return await kept_unique(context, as_it_is)
    assert source is not None
    if context.isolated and router and len(table.holders) > 1:
        _refuse_tenants_functions(context, source)
    rows = await plan_rows(block, source, optimizer)
    for default in drawn:
        rows = default.applied(context, rows)
    rows = located(rows, follows) if follows else rows
    rest = await with_all_it_reads(without_unused_ctes(without_source(block)), optimizer)
    return await distribute(context, rest, names, rows, router)


async def _as_it_is(
    block: Block,
    source: Block | None,
    router: Router | None,
    follows: Following | None,
    optimizer: Optimizer,
) -> Subplan | None:
    context, insert = optimizer.context, insert_of(block)
    holders = [*insert.target.table.holders.values()]
    whole = block.with_(without_shard_column(insert)[0])
    if source is None:
        whole = await with_all_it_reads(whole, optimizer)
    elif has_subquery(without_source(block).root):  # only its rows may read other tables
        return None
    runs_on_each = source is None or _runs_on(source, holders)
    if router is None:
        return await to_every_copy(context, whole) if runs_on_each else None
    if len(holders) == 1 and runs_on_each:
        if (checked := checked_values(context, insert, router)) is None:
            return None
        statement = dispatch(context, whole, holders, context.columns, "writes")
        if not any(checked):
            return statement
        keys, names = checked
        return CheckedInsert(
            insert=statement, router=router, keys=keys, shard_names=names, columns=statement.columns
        )
    if follows:
        shards = shards_of_parents(follows, source)
    else:
        shards = await _shards_by_key(context, insert, source, router) if source else ()
    if shards:
        statement = dispatch(context, whole, shards, context.columns, "writes")
        return replace(statement, copies=insert.conflict is None)
    return None


def _refuse_tenants_functions(context: Context, source: Block) -> None:
    """Rows that come from no tenant's table are computed in any one, whichever they are for."""
    for call in () if reads_shards(source) else source.calls:
        if call.name in context.bound.opaque_functions and len(call.fields["funcname"]) == 1:
            raise UnsupportedError(
                f"the function {call.name}() would run in one tenant for the rows of them all",
                sqlstate="0A000",
                hint="Insert each tenant's rows by themselves. If it gives the same in every "
                f'tenant, list "{call.name}" in trusted_functions.',
            )


def _runs_on(source: Block, holders: Sequence[str]) -> bool:
    """Whether each of them would give all the same rows, but for volatile functions."""
    rows = source.distribution
    return rows.is_whole_on(holders) and (
        len(holders) == 1 or rows.repeatable or is_volatile(source)
    )


async def _shards_by_key(
    context: Context, insert: Insert, source: Block, router: Router
) -> Sequence[str]:
    """Those on which it can run as it is, because each row comes from where its key belongs."""
    names, rows = insert.given, source.distribution
    if router.key is None or SHARD in names or context.isolated:
        return ()
    position = names.index(router.key.name)
    if Key(insert.target.table.placement, position, True) not in rows.keys:
        return ()
    given = (await context.describe(source))[position].type
    exact = router.key.modifier < 0 and (router.key.type.name != "name" or given.name == "name")
    fits = exact and compare_alike(given, router.key.type)
    return rows.shards if fits and {*rows.shards} <= {*router.holders.values()} else ()
