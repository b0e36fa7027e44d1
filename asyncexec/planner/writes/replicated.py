"""A write to a replicated table leaves the same values in every database.

Where each would compute its own, only the first does, and the others are sent what it stored.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from asyncexec.errors import UnsupportedError
from asyncexec.planner.context import Context
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.builders import rows_of, select, subplan_scan, table_columns
from asyncexec.planner.logical.conditions import equals
from asyncexec.planner.logical.expressions import columns_of
from asyncexec.planner.logical.operators import Project
from asyncexec.planner.logical.plan import Subplan, numbered
from asyncexec.planner.logical.relations import Scan, SubplanScan
from asyncexec.planner.logical.tree import Expr
from asyncexec.planner.logical.write_subplans import Dispatch, Replication
from asyncexec.planner.logical.writes import (
    Assignment,
    Delete,
    Insert,
    Modify,
    Update,
    WrittenColumn,
    write_of,
)
from asyncexec.planner.writes.copies_differ import may_vary, varies
from asyncexec.planner.writes.dispatch import dispatch
from asyncexec.sql.tree import column


async def to_every_copy(context: Context, block: Block) -> Dispatch | Replication:
    """For a write that any of them can run."""
    write = write_of(block)
    first, *others = write.target.table.holders.values()
    if others and (varies(block) or (may_vary(block) and _can_be_matched(write))):
        return await _by_stored_values(context, block, first, others)
    leading = dispatch(context, block, [first], context.columns, "writes")
    if not others:
        return leading
    following = dispatch(context, block.without(Project), others, (), "repeats")
    return Replication(leading=leading, following=following, columns=leading.columns)


def called_on_every_copy(context: Context, block: Block) -> Subplan:
    """For a query whose functions write replicated tables. The audit then compares the copies."""
    assert context.bound.copies is not None
    first, *others = context.bound.copies.table.holders.values()
    leading = dispatch(context, block, [first], context.columns, "writes")
    if not others:
        return leading
    following = dispatch(context, block, others, context.columns, "repeats")
    return Replication(leading=leading, following=following, columns=leading.columns)


def _assigned(write: Modify) -> list[str]:
    return list(dict.fromkeys(assignment.name for assignment in write.changes))


def _can_be_matched(write: Modify) -> bool:
    """Whether the other copies can find their rows by what the first one stored."""
    inferred = write.conflict.inferred if isinstance(write, Insert) and write.conflict else set()
    columns = write.target.table.columns
    identifying = inferred or {name for name, one in columns.items() if one.in_primary_key}
    kept = {each.name for each in write.changes if inferred and each.takes_the_new_value}
    if identifying & ({*_assigned(write)} - kept):
        return False
    return bool(identifying) or isinstance(write, Insert)


async def _by_stored_values(
    context: Context, block: Block, first: str, others: Sequence[str]
) -> Replication:
    write = write_of(block)
    table = write.target.table
    if not _can_be_matched(write):
        raise UnsupportedError(
            f'each copy of the replicated table "{table.name}" would compute its own values, '
            "and there is no primary key that this statement leaves alone to match their rows by",
            sqlstate="0A000",
            hint="Pass the values as parameters.",
        )
    key = [name for name, attribute in table.columns.items() if attribute.in_primary_key]
    if isinstance(write, Insert):
        stored = [name for name, attribute in table.columns.items() if not attribute.generated]
    else:
        stored = [*key, *_assigned(write)]
    alone = Scan(replace(write.target, used={*stored}), write.scan.alias)
    kept = await context.describe(select(table_columns(alone, stored), rows_of([alone])), on=first)
    returning = block.find(Project) or Project(())
    more = replace(returning, values=(*returning.values, *table_columns(write.scan, stored)))
    extended = replace(block.with_(more), names=None)
    leading = dispatch(context, extended, [first], (*context.columns, *kept), "writes")
    offered = context.sharing.offer(None, numbered(kept))
    sent = subplan_scan(offered, context.aliases.new("stored"), sent=True)
    follower = _follower(write, sent, dict(zip(stored, columns_of(sent.source), strict=True)), key)
    return Replication(
        leading=leading,
        following=dispatch(context, Block(follower, ()), others, (), "repeats"),
        stored=offered,
        # A row may refer to a later one, and a trigger may count the statements.
        at_once=any(relation.inserts.sees_statements for relation in table.holders),
        columns=numbered(context.columns),
    )


def _follower(
    write: Modify, sent: SubplanScan, values: Mapping[str, Expr], key: Sequence[str]
) -> Modify:
    def assignments(value_of: Callable[[str], Expr]) -> tuple[Assignment, ...]:
        return tuple(Assignment(WrittenColumn(name), value_of(name)) for name in _assigned(write))

    if not isinstance(write, Insert):
        same = [equals(own, values[own.name]) for own in table_columns(write.scan, key)]
        rows = rows_of([write.scan, sent], same)
        if isinstance(write, Delete):
            return Delete(input=rows)
        return Update(assignments(values.__getitem__), input=rows)
    conflict = None
    if write.conflict and write.changes:
        changes = assignments(partial(column, "excluded"))
        conflict = replace(write.conflict, assignments=changes, condition=None)
    source = select(values.values(), rows_of([sent]))
    insert = Insert((), source, conflict, "OVERRIDING_SYSTEM_VALUE", input=rows_of([write.scan]))
    return insert.into(values)
