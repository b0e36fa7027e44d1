"""A write that sets the shard key or a followed foreign key. Rows that belong elsewhere move.

A move is a DELETE that returns the new row, and an INSERT of that. Rows that stay are updated.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial, reduce

from asyncexec.catalog.ancestry import Reference
from asyncexec.catalog.catalog import Table
from asyncexec.catalog.effects import read_hooks
from asyncexec.errors import Deadlock, Error, PlanError, ShardError, UnsupportedError
from asyncexec.kernels.routing import Router
from asyncexec.planner.context import Context
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.builders import (
    rows_of,
    select,
    select_from,
    subplan_scan,
    table_columns,
)
from asyncexec.planner.logical.expressions import TRUE, ShardName, columns_of, expression, kind_of
from asyncexec.planner.logical.operators import Limit, Lock, Project
from asyncexec.planner.logical.plan import Subplan, is_volatile, numbered, sources_in, tables_in
from asyncexec.planner.logical.relations import Scan
from asyncexec.planner.logical.sources import TableSource
from asyncexec.planner.logical.step_subplans import (
    Conditional,
    DeferredChecks,
    Forbidden,
    Obstacles,
    Strayed,
    Translated,
)
from asyncexec.planner.logical.subplans import Offered
from asyncexec.planner.logical.subqueries import without_unused_ctes
from asyncexec.planner.logical.tree import Expr, contains
from asyncexec.planner.logical.type_names import cast
from asyncexec.planner.logical.write_subplans import Located
from asyncexec.planner.logical.writes import (
    Assignment,
    Delete,
    Insert,
    Update,
    is_default,
    key_changes,
    write_of,
)
from asyncexec.planner.optimizer import Optimizer
from asyncexec.planner.writes import returning
from asyncexec.planner.writes.change import in_place, with_all_it_reads
from asyncexec.planner.writes.dispatch import dispatch
from asyncexec.planner.writes.following import along, changed_references
from asyncexec.planner.writes.known_keys import known_keys
from asyncexec.planner.writes.locked_rows import found_again, lock_of, locked_rows
from asyncexec.planner.writes.move_locks import Destination
from asyncexec.planner.writes.new_rows import with_interval_fields
from asyncexec.planner.writes.routing import router_of
from asyncexec.planner.writes.steps import PlanWrite, Steps, all_of, for_part
from asyncexec.sql.tree import integer
from asyncexec.values import types
from asyncexec.values.types import Column

_TEXT = (Column("c0", types.TEXT),)
_BOOLEAN = (Column("c0", types.BOOL),)
_NOT_PLAIN = "only a plain UPDATE of whole columns moves rows"
_NO_METHOD = "its placement has no method to tell where the new key belongs"


async def plan_key_change(block: Block, optimizer: Optimizer, plan_as_usual: PlanWrite) -> Subplan:
    context, write = optimizer.context, write_of(block)
    table, key = write.target.table, key_changes(block)[0]
    is_update = isinstance(write, Update) and not table.columns[table.key or ""].generated
    is_plain = is_update and _is_plain(key) and not is_default(key.value)
    if context.catalog.locator(table) is None:
        if not is_plain or is_volatile(block.without(Project)):
            raise _refusal(table, _NO_METHOD)
        return await _if_unchanged(await with_all_it_reads(block, optimizer), optimizer)
    if is_plain and all(map(_is_plain, write.changes)):
        # What keeps its rows from being sent matters only if one of them is to move.
        with suppress(PlanError, UnsupportedError):
            return await _moving(await with_all_it_reads(block, optimizer), optimizer)
    return await _if_none_strays(block, optimizer, plan_as_usual)


async def plan_parent_change(block: Block, optimizer: Optimizer) -> Subplan | None:
    """None unless it is an UPDATE whose rows can follow new parents to other shards.

    Any other is made as usual, and fails by its foreign key if a parent is elsewhere.
    """
    write = write_of(block)
    if not (isinstance(write, Update) and (by := changed_references(optimizer.context, block))):
        return None
    keys = [c for c in write.changes if any(c.name in each.key.columns for each in by)]
    if is_volatile(keys) or any(is_default(key.value) for key in keys):
        return None
    hooks = (read_hooks(relation.hooks) for relation in write.target.table.holders)
    if any(each.has_triggers or each.is_rewritten for each in hooks):
        return None
    if all(map(_is_plain, write.changes)):
        with suppress(PlanError, UnsupportedError):
            _check_returning(whole := await with_all_it_reads(block, optimizer))
            return await _by_parents(whole, optimizer, by)
    return None


def _check_returning(block: Block) -> None:
    read = tables_in(returning.with_rows_named(block))
    if any(source.table.name == write_of(block).target.table.name for source in read):
        raise UnsupportedError("RETURNING would see the rows that have moved")


async def _moving(block: Block, optimizer: Optimizer) -> Subplan:
    context, write = optimizer.context, write_of(block)
    assert write.arrivals is not None
    _check_returning(block)
    if known := known_keys(context, write.arrivals, [key_changes(block)[0].value]):
        if [*write.target.table.holders.values()] == [known.holder]:
            return known.over(await in_place(context, block, [known.holder]))
        if not (is_volatile([block.rows, block.ctes]) or contains(block, Lock)):
            return known.over(await _to_one_shard(block, optimizer, known.holder))
    return await _by_keys(block, optimizer)


async def _to_one_shard(block: Block, optimizer: Optimizer, owner: str) -> Subplan:
    """The key's `owner` updates its rows, and the others are asked meanwhile if they have any."""
    context, steps = optimizer.context, Steps(optimizer.context)
    holders = write_of(block).target.table.holders.values()
    others = [shard for shard in holders if shard != owner]
    parts = []
    if owner in holders:
        parts.append(context.sharing.offer(await in_place(context, block, [owner])))
    taken, put = await _move(block, optimizer, others, _any_row(context, block, others))
    steps.run(*parts, taken, counted=True)
    return steps.then(all_of([*parts, steps.add(put)], context.columns))


async def _by_keys(block: Block, optimizer: Optimizer) -> Subplan:
    """The new keys say which rows stay."""
    context, target, key = optimizer.context, write_of(block).target, key_changes(block)[0]

    async def split(locked: Subplan, _: Steps) -> tuple[Subplan, Subplan]:
        leaving = Strayed(input=locked, router=_router(context, target), columns=locked.columns)
        return leaving, replace(leaving, inverted=True)

    is_new = TRUE if is_volatile(key) else _differs(block, key)
    tested: list[Expr] = [ShardName(target), _typed(target, key), is_new]
    return await _row_by_row(block, optimizer, tested, split, {key: -2})


async def _by_parents(block: Block, optimizer: Optimizer, by: Sequence[Reference]) -> Subplan:
    """Parents are looked up only for rows whose foreign keys change. One that has none stays."""
    context, write = optimizer.context, write_of(block)
    target, arrivals = write.target, write.arrivals
    assert arrivals is not None
    names = [*dict.fromkeys(name for each in by for name in each.key.columns)]
    changes = {each.name: each for each in write.changes if each.name in names}
    is_new = reduce(partial(expression, "$1 OR $2"), (_differs(block, c) for c in changes.values()))
    target.used.update(names)
    keys = [
        _typed(target, changes[own.name]) if own.name in changes else own
        for own in table_columns(write.scan, names)
    ]

    async def split(locked: Subplan, steps: Steps) -> tuple[Subplan, Subplan]:
        others = [""] * (len(locked.columns) - len(names))
        parents = (await along(context, arrivals, [*others, *names], by))._replace(present=0)
        columns = numbered((*locked.columns, *_TEXT))
        located = steps.add(Located(input=locked, by=parents, columns=columns))

        async def where(test: str) -> Subplan:
            scan = subplan_scan(located, context.aliases.new("located"))
            own = columns_of(scan.source)
            rows = rows_of([scan], [expression(test, own[0], own[-1])])
            return await optimizer.plan(select(own, rows))

        return await where("$1 <> $2"), await where("$1 = $2")

    tested = [expression("CASE WHEN $1 THEN $2 END", is_new, key) for key in keys]
    return await _row_by_row(block, optimizer, tested, split, {})


async def _row_by_row(
    block: Block,
    optimizer: Optimizer,
    tested: Sequence[Expr],
    split: Callable[[Subplan, Steps], Awaitable[tuple[Subplan, Subplan]]],
    among_tested: Mapping[Assignment, int],
) -> Subplan:
    """The shards lock the rows and compute their values, once. `tested` are the last of those.

    `split` gives the rows that leave, and those that stay.
    """
    context, write, steps = optimizer.context, write_of(block), Steps(optimizer.context)
    assert isinstance(write, Update)
    target, holders = write.target, [*write.target.table.holders.values()]
    computed = [c for c in write.changes if not (is_default(c.value) or c in among_tested)]
    carried = returning.columns_from(block.outputs, sources_in(block.leaf) - {target})
    values = [*carried, *(_typed(target, each) for each in computed), *tested]
    locked = steps.add(await locked_rows(context, block, values))

    def update_of(rows: Subplan) -> Block:
        found, own = found_again(context, write.scan, rows)
        new = dict(zip(computed, own[len(carried) :], strict=False))
        new |= {each: own[position] for each, position in among_tested.items()}
        changes = tuple(replace(each, value=new.get(each, each.value)) for each in write.changes)
        update = Block(replace(write, assignments=changes, input=found), (), ctes=block.ctes)
        outputs = returning.with_columns_replaced(block.outputs, carried, own[: len(carried)])
        outputs = returning.of_table(outputs, target, target)
        return without_unused_ctes(returning.with_outputs(update, outputs))

    leaving, others = await split(locked, steps)
    taken, put = await _move(update_of(leaving), optimizer, holders, leaving)
    staying = await in_place(context, update_of(others), holders)
    steps.run(taken, counted=True)
    parts = [steps.add(staying, counted=True), steps.add(put)]
    return steps.then(all_of(parts, context.columns))


async def _move(
    block: Block, optimizer: Optimizer, shards: Sequence[str], test: Subplan
) -> tuple[Offered, Subplan]:
    """What takes an UPDATE's rows from `shards` if `test` gives a row, and what inserts them."""
    context, write = optimizer.context, write_of(block)
    assert write.arrivals is not None
    target, arrivals = write.target, Destination(**vars(write.arrivals))
    changes = {each.name: each for each in write.changes}
    stored = [name for name, column in arrivals.table.columns.items() if not column.generated]
    names = [name for name in stored if name not in changes or not is_default(changes[name].value)]
    row = [
        _typed(target, changes[own.name]) if own.name in changes else own
        for own in table_columns(write.scan, names)
    ]
    outputs = returning.with_rows_named(block)
    carried = returning.columns_from(outputs, {returning.OLD, *sources_in(block.leaf)} - {target})
    delete = returning.with_outputs(
        block.with_(Delete()), [*row, *returning.of_table(carried, returning.OLD, target)]
    )
    target.used.update(stored)
    columns = await returning.returned_columns(context, delete)
    first, tables = Steps(context), (target.table, arrivals.table)
    obstacles = Obstacles(ends=tables, assigned=(*changes,), columns=_TEXT)
    first.add(_forbidden(obstacles, partial(_refusal, target.table)))
    deleted: Subplan = first.add(dispatch(context, delete, shards, columns, "writes"), counted=True)
    first.add(DeferredChecks(table=target.table, shards=(*shards,), columns=()))
    deleted = first.then(deleted)
    refuse = partial(_referred_to, target.table)
    deleted = Translated(input=deleted, sqlstate="23503", error=refuse, columns=deleted.columns)
    taken = context.sharing.offer(Conditional(test=test, input=deleted, columns=deleted.columns))

    insert = Insert(
        override="OVERRIDING_SYSTEM_VALUE", input=rows_of([Scan(arrivals, target.alias)])
    )
    new = Block(insert.into(names), (), ctes=block.ctes)
    new = returning.with_outputs(new, returning.of_table(outputs, target, arrivals))
    put = await returning.plan_insert_returning(optimizer, without_unused_ctes(new), taken, carried)
    return taken, Translated(input=put, sqlstate="40P01", error=_gave_way, columns=put.columns)


async def _if_unchanged(block: Block, optimizer: Optimizer) -> Subplan:
    """With no method, no other key is known to belong on a row's shard."""
    context, steps = optimizer.context, Steps(optimizer.context)
    table, differs = write_of(block).target.table, _differs(block, key_changes(block)[0])
    holders = [*table.holders.values()]
    changed = _any_row(context, block.where([*block.conditions, differs]), holders)
    steps.add(_forbidden(changed, lambda _: _refusal(table, _NO_METHOD)))
    same = block.where([*block.conditions, expression("NOT $1", differs)])
    return steps.then(await in_place(context, same, holders))


async def _if_none_strays(block: Block, optimizer: Optimizer, plan: PlanWrite) -> Subplan:
    """It is made as usual, and fails if it has left a row on the wrong shard."""
    context, write, steps = optimizer.context, write_of(block), Steps(optimizer.context)
    target, width = write.target, len(context.columns)
    target.used.add(key := target.table.key or "")
    more: list[Expr] = [ShardName(target), *table_columns(write.scan, [key]), TRUE]
    added = await returning.returned_columns(context, returning.with_outputs(block, more))
    extended = returning.with_more_outputs(block, more)
    part = for_part(optimizer, extended, (*context.columns, *added))
    made = await plan(extended, part)
    keys = (each for held in target.table.holders for each in held.foreign_keys.declared)
    if isinstance(write, Update) and any(key in each.columns for each in keys):
        # The new key's parent is on the shard to which the row would have had to move.
        refuse = partial(_without_parent, target.table)
        made = Translated(input=made, sqlstate="23503", error=refuse, columns=made.columns)
    written = steps.add(made, counted=True)
    strays = Strayed(input=written, router=_router(context, target), columns=written.columns)
    steps.add(_forbidden(strays, lambda _: _refusal(target.table, _NOT_PLAIN)))
    return steps.then(await returning.only_columns(optimizer, written, range(width)))


def _any_row(context: Context, block: Block, shards: Sequence[str]) -> Subplan:
    """Whether the write has one on these shards. Only a lock applies the policies for UPDATE."""
    lock = any(relation.has_policies for relation in write_of(block).target.table.holders)
    query = select_from(block, [TRUE], lock_of(block) if lock else None, Limit(integer(1)))
    return dispatch(context, query, shards, _BOOLEAN, "locks")


def _is_plain(assignment: Assignment) -> bool:
    """Whether it gives its whole column a value of its own."""
    return not assignment.column.path and kind_of(assignment.value) != "MultiAssignRef"


def _typed(target: TableSource, assignment: Assignment) -> Expr:
    column = target.table.columns[assignment.name]
    return cast(with_interval_fields(assignment.value, target.table, assignment.name), column.type)


def _differs(block: Block, key: Assignment) -> Expr:
    write = write_of(block)
    write.target.used.add(key.name)
    [old] = table_columns(write.scan, [key.name])
    return expression("$1 IS DISTINCT FROM $2", old, _typed(write.target, key))


def _router(context: Context, target: TableSource) -> Router:
    """It names a key's shard even if the statement leaves that out."""
    router = router_of(context, target, [target.table.key or ""])
    assert router is not None
    return replace(router, holders={name: name for name in router.known})


def _forbidden(rows: Subplan, error: Callable[[str], Error]) -> Subplan:
    return Forbidden(input=rows, error=error, subject="a move", columns=rows.columns)


def _gave_way(error: ShardError) -> Error:
    """Moves wait for locks that the user's statement would not take, so it may start again."""
    return Deadlock(error.shard or "")


def _referred_to(table: Table, error: ShardError) -> Error:
    return _refusal(table, f'rows refer to it by the foreign key "{error.constraint_name}"')


def _without_parent(table: Table, error: ShardError) -> Error:
    return _refusal(table, f"{_NOT_PLAIN}, and on its own shard {error.summary}")


def _refusal(table: Table, reason: str) -> UnsupportedError:
    key = f'"{table.key}"' if table.key else "parent"
    return UnsupportedError(
        f'a row of "{table.name}" cannot move to the shard of its new {key}: {reason}',
        sqlstate="0A000",
        hint="Insert the row under its new key, with those that refer to it, and then delete "
        "the old ones, in one transaction.",
    )
