"""`executor.copy` is planned as the COPY statement that names its table and its columns."""

from asyncexec.catalog.catalog import Table
from asyncexec.planner import drift
from asyncexec.planner.context import Context
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.builders import select
from asyncexec.planner.logical.operators import NO_ROWS
from asyncexec.planner.logical.plan import Subplan, numbered
from asyncexec.planner.logical.sources import SHARD
from asyncexec.planner.logical.type_names import cast
from asyncexec.planner.logical.unique_subplans import KeptUnique, Screening
from asyncexec.planner.logical.write_subplans import CopyIn, CopySource, Dispatch
from asyncexec.planner.logical.writes import insert_of
from asyncexec.planner.sqlgen.defaults import Defaults, default_value, defaults_to_spell, is_fixed
from asyncexec.planner.writes.copies_differ import varies
from asyncexec.planner.writes.dispatch import dispatch
from asyncexec.planner.writes.distribute import distribute
from asyncexec.planner.writes.drawn_keys import key_default
from asyncexec.planner.writes.following import following, located
from asyncexec.planner.writes.keys_at_risk import keys_at_risk
from asyncexec.planner.writes.new_rows import NewRows
from asyncexec.planner.writes.routing import router_of
from asyncexec.planner.writes.unique import Offer, plain_foresight
from asyncexec.values import types
from asyncexec.values.types import Column


async def plan_copy(context: Context, block: Block) -> Subplan:
    copy = insert_of(block)
    table, names = copy.target, tuple(copy.given)
    drawn = key_default(context, block)
    block = drawn.block if drawn else block.with_(copy.into(names))
    follows = await following(context, insert_of(block))
    routed = (*(insert_of(block).given if drawn else names), *[SHARD] * bool(follows))
    router = router_of(context, table, routed)
    stored = [name for name in names if name != SHARD or name in table.names]
    relations, defaults = table.table.holders, _common_defaults(block)
    risk, foresight = await keys_at_risk(context, block, names), None
    if risk is not None:
        offer = Offer(NO_ROWS, {}, {name: (n, None) for n, name in enumerate(names)})
        foresight = plain_foresight(table.table, risk, risk.keys, offer)
    # COPY cannot say what it stored, take a row with no columns, or make one statement of chunks.
    if (
        not stored
        or drawn
        or defaults is None
        or (risk is not None and foresight is None)
        or (router is None and len(relations) > 1 and varies(block))
        or any(r.inserts.sees_statements and not r.has_rules for r in relations)
    ):
        key = {router.key.name: router.key.type} if router and router.key else {}
        columns = numbered(Column(name, key.get(name, types.TEXT)) for name in names)
        rows = NewRows(CopySource(target=table, names=names, router=router, columns=columns))
        rows = drawn.applied(context, rows) if drawn else rows
        rows = located(rows, follows) if follows else rows
        return await distribute(context, block, routed, rows, router, as_text=True)
    shard_column = None if len(stored) == len(routed) else routed.index(SHARD)
    stored += (name for name, _ in defaults)
    drift.check_converted(table.table, stored, binary=True)
    load = CopyIn(
        target=table,
        names=names,
        router=router,
        stored=(*stored,),
        shard_column=shard_column,
        constants=await _computed(context, table.table, defaults) if defaults else None,
        following=follows,
        columns=(),
    )
    if risk is None:
        return load
    return KeptUnique(input=load, keys=risk.keys, screening=Screening(None, foresight), columns=())


def _common_defaults(block: Block) -> Defaults | None:
    """Those that read the clock, if one value of each will do for every row on every shard."""
    forms = {
        (own, tuple(relation.columns[name].type for name, _ in own))
        for relation, own in defaults_to_spell(block).items()
    }
    (defaults, _), *others = forms
    return None if others or not all(is_fixed(sql) for _, sql in defaults) else defaults


async def _computed(context: Context, table: Table, defaults: Defaults) -> Dispatch:
    shard = next(iter(table.holders.values()))
    block = select(cast(default_value(sql), table.columns[name].type) for name, sql in defaults)
    return dispatch(context, block, [shard], await context.describe(block, on=shard), "reads")
