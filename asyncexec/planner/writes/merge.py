"""MERGE across shards.

A source row has no match only if no shard has one. So the rows to insert are found first, by a
query, and are then routed as any others. The shards run the clauses that change their own rows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from asyncexec.errors import DataError, Error, UnsupportedError
from asyncexec.planner.context import Context
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.builders import (
    aggregate,
    rows_of,
    select,
    select_all,
    select_from,
    table_columns,
)
from asyncexec.planner.logical.distribution import Key
from asyncexec.planner.logical.expressions import (
    NULL,
    TRUE,
    ColumnRef,
    expression,
    identity_of,
)
from asyncexec.planner.logical.known_values import is_alike
from asyncexec.planner.logical.operators import Aggregate, Limit, Lock
from asyncexec.planner.logical.plan import Subplan, is_volatile, sources_in
from asyncexec.planner.logical.relations import FromItem, Leaf, Scan
from asyncexec.planner.logical.sources import SHARD, CteName, TableSource
from asyncexec.planner.logical.step_subplans import Forbidden
from asyncexec.planner.logical.subqueries import (
    Form,
    SubLink,
    SubqueryScan,
    with_ctes,
    without_unused_ctes,
)
from asyncexec.planner.logical.tree import Expr, contains
from asyncexec.planner.logical.type_names import cast
from asyncexec.planner.logical.writes import (
    Delete,
    Insert,
    Match,
    Merge,
    Modify,
    Update,
    When,
    is_default,
    key_changes,
)
from asyncexec.planner.optimizer import Optimizer
from asyncexec.planner.sent_tables import sent_block
from asyncexec.planner.writes import returning
from asyncexec.planner.writes.as_it_is import on_one_shard
from asyncexec.planner.writes.change import in_place, plan_change, with_all_it_reads
from asyncexec.planner.writes.copies_differ import may_vary, varies
from asyncexec.planner.writes.dispatch import dispatch
from asyncexec.planner.writes.following import changed_references
from asyncexec.planner.writes.keys_at_risk import risks_keys
from asyncexec.planner.writes.new_rows import with_interval_fields
from asyncexec.planner.writes.part_order import Part
from asyncexec.planner.writes.parts import Parts
from asyncexec.planner.writes.steps import PlanWrite, Steps, all_of
from asyncexec.sql.tree import integer
from asyncexec.values import types
from asyncexec.values.types import Column

_FALSE = expression("false")


async def plan_merge(block: Block, optimizer: Optimizer, plan_write: PlanWrite) -> Subplan:
    context, merge = optimizer.context, _merge_of(block)
    if whole := await on_one_shard(context, block):
        return whole
    if _inserts_where_it_reads(context, block) and not await risks_keys(context, block):
        return await in_place(context, block, [*merge.target.table.holders.values()])
    if all(when.command == "NOTHING" for when in merge.whens):
        block = await with_all_it_reads(block, optimizer)
        return await in_place(context, block, [*merge.target.table.holders.values()][:1])
    if not merge.doing("INSERT") and await _shards_can_merge(context, block):
        return await plan_change(block, optimizer)

    block, steps = await _with_source_computed_once(block, optimizer), Steps(context)
    inserts = [
        await _insert(block, when, optimizer, steps) for when in _merge_of(block).doing("INSERT")
    ]
    merge = _merge_of(block)
    own = tuple(when for when in merge.whens if when.match is not Match.SOURCE_ONLY)
    changing, parts = block.with_(replace(merge, whens=own)), list[Subplan]()
    acts = any(when.command != "NOTHING" for when in own)
    if acts and not await _shards_can_merge(context, changing):
        parts += await _clause_by_clause(changing, optimizer, steps, plan_write)
    elif acts:
        parts.append(steps.add(await plan_change(changing, optimizer), counted=True))
    parts += (steps.add(insert, counted=True) for insert in inserts)
    return steps.then(all_of(parts, context.columns))


def _merge_of(block: Block) -> Merge:
    merge = block.find(Merge)
    assert merge is not None
    return merge


def _inserts_where_it_reads(context: Context, block: Block) -> bool:
    """Whether each source row lies with its matches, and with the new row that it would give."""
    merge, rows = _merge_of(block), block.row_distribution
    table, source = merge.target.table, block.items[1].distribution
    if merge.arrivals is None or context.isolated or _may_move(context, block) or not rows.spread:
        return False
    everywhere = [table.holders.values(), merge.arrivals.table.holders.values(), source.shards]
    if not source.spread or any({*shards} != {*rows.shards} for shards in everywhere):
        return False

    def stays(when: When) -> bool:
        term = identity_of(when.value_of(table.key))
        if term is None or not isinstance(origin := term[0], TableSource):
            return False
        if Key(table.placement, term, True) not in source.keys or when.value_of(SHARD):
            return False
        return is_alike(origin.table, table) and when.override != "OVERRIDING_USER_VALUE"

    return all(map(stays, merge.doing("INSERT")))


async def _shards_can_merge(context: Context, block: Block) -> bool:
    """Whether a MERGE that inserts nothing needs no more care than to be sent its source."""
    if _merge_of(block).target.table.replicated:
        return not (varies(block) or may_vary(block))
    return not (_may_move(context, block) or await risks_keys(context, block))


def _may_move(context: Context, block: Block) -> bool:
    return bool(key_changes(block) or changed_references(context, block))


async def _with_source_computed_once(block: Block, optimizer: Optimizer) -> Block:
    """If it could give other rows the next time."""
    target, source = block.items
    alone = with_ctes(select_all(source), block.ctes)
    if not (is_volatile(alone) or contains(alone, Lock)):
        return block
    if not isinstance(source, Leaf):
        raise UnsupportedError(
            "the source of this MERGE is a join that is volatile or locks rows",
            sqlstate="0A000",
            hint="Put the join in a subquery.",
        )
    names = [column.name for column in await optimizer.context.describe(alone)]
    rows = await sent_block(optimizer, alone, names)
    once = SubqueryScan(source.source, source.alias, rows)
    return without_unused_ctes(block.reading([target, once]))


def _chosen(merge: Merge, when: When) -> Iterator[Expr]:
    """The conditions under which a row of its kind takes this clause."""
    for earlier in merge.whens[: merge.whens.index(when)]:
        if earlier.match is when.match:
            yield expression("$1 IS NOT TRUE", earlier.condition or TRUE)
    yield from filter(None, [when.condition])


def _without_match(block: Block, other: FromItem) -> Expr:
    matches = select([], rows_of([other], block.conditions))
    return expression("NOT $1", SubLink(Form.EXISTS, matches))


async def _insert(block: Block, when: When, optimizer: Optimizer, steps: Steps) -> Subplan:
    """`steps` find its rows."""
    merge, (target, source) = _merge_of(block), block.items
    assert merge.arrivals is not None
    table, given = merge.arrivals.table, [a for a in when.assignments if not is_default(a.value)]
    values = [
        cast(with_interval_fields(each.value, table, each.name), table.columns[each.name].type)
        if each.name in table.columns and not each.column.path
        else each.value
        for each in given
    ]
    outputs = returning.with_action(returning.with_rows_named(block), "INSERT")
    old = returning.columns_from(outputs, {returning.OLD})
    outputs = await _with_nulls(optimizer.context, outputs, old, target, block)
    carried = returning.columns_from(outputs, sources_in(source))
    unmatched = rows_of([source], [_without_match(block, target), *_chosen(merge, when)])
    query = with_ctes(select([*values, *carried], unmatched), block.ctes)
    rows = steps.add(await optimizer.plan(query))

    into = rows_of([Scan(merge.arrivals, merge.target.alias)])
    insert = Insert(tuple(each.column for each in given), override=when.override, input=into)
    outputs = returning.of_table(outputs, merge.target, merge.arrivals)
    new = returning.with_outputs(Block(insert, (), ctes=block.ctes), outputs)
    return await returning.plan_insert_returning(optimizer, without_unused_ctes(new), rows, carried)


async def _with_nulls(
    context: Context,
    outputs: Sequence[Expr],
    absent: Sequence[ColumnRef],
    item: FromItem,
    block: Block,
) -> Sequence[Expr]:
    """For the columns of an `item` that has no row."""
    if not absent:
        return outputs
    values = returning.of_table(absent, returning.OLD, _merge_of(block).target)
    columns = await context.describe(with_ctes(select(values, rows_of([item])), block.ctes))
    return returning.with_columns_replaced(outputs, absent, [cast(NULL, t) for _, t in columns])


async def _clause_by_clause(
    block: Block, optimizer: Optimizer, steps: Steps, plan_write: PlanWrite
) -> list[Subplan]:
    """As plain writes, which can move rows, and can give every copy the same values."""
    context, merge, (target, source) = optimizer.context, _merge_of(block), block.items
    acting = [when for when in merge.whens if when.command != "NOTHING"]
    if matched := [when for when in acting if when.match is Match.BOTH]:
        steps.add(await _matched_twice(block, matched, optimizer))
    parts = []
    for when in acting:
        write: Modify = Update(when.assignments) if when.command == "UPDATE" else Delete()
        outputs = returning.with_action(block.outputs, when.command)
        rows = rows_of(block.items, [*block.conditions, *_chosen(merge, when)])
        if when.match is Match.TARGET_ONLY:
            rows = rows_of([target], [_without_match(block, source), *_chosen(merge, when)])
            absent = returning.columns_from(outputs, sources_in(source))
            outputs = await _with_nulls(context, outputs, absent, source, block)
        options = merge.returning_options
        write = replace(write, input=rows, returning_options=options, arrivals=merge.arrivals)
        plain = returning.with_outputs(Block(write, (), ctes=block.ctes), outputs)
        parts.append(Part(CteName("", None), without_unused_ctes(plain), counted=True))
    made = Parts(optimizer, steps, plan_write)
    await made.run(parts)
    own = range(len(context.columns))
    return [await returning.only_columns(optimizer, made.rows[p.name].subplan, own) for p in parts]


async def _matched_twice(block: Block, acting: Sequence[When], optimizer: Optimizer) -> Subplan:
    """Fails if two source rows would each change one row of the target."""
    merge = _merge_of(block)
    chosen = [
        {"BoolExpr": {"boolop": "AND_EXPR", "args": [TRUE, TRUE, *_chosen(merge, w)]}}
        for w in acting
    ]
    either = {"BoolExpr": {"boolop": "OR_EXPR", "args": [_FALSE, *chosen]}}
    matching = returning.with_outputs(block, []).with_(Delete()).where([*block.conditions, either])
    matching = await with_all_it_reads(without_unused_ctes(matching), optimizer)
    merge.target.used.update(row := ("tableoid", "ctid"))
    twice = expression("$1 > 1", aggregate("pg_catalog.count(*)"))
    groups = Aggregate((*table_columns(merge.scan, row),), twice)
    query = select_from(matching, [TRUE], groups, Limit(integer(1)))
    holders = [*merge.target.table.holders.values()]
    shards = holders[:1] if merge.target.table.replicated else holders
    found = dispatch(optimizer.context, query, shards, (Column("c0", types.BOOL),), "reads")
    return Forbidden(input=found, error=_twice, subject="a second match", columns=found.columns)


def _twice(_: str) -> Error:
    return DataError(
        "MERGE command cannot affect row a second time",
        sqlstate="21000",
        hint="Ensure that not more than one source row matches any one target row.",
    )
