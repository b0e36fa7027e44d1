"""A MERGE, or a statement with writes in WITH, goes as it is if no row need leave its shard.

The server then gives it one snapshot, and checks its foreign keys at its end.
"""

from collections.abc import Sequence

from asyncexec.planner.context import Context
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.distribution import Key
from asyncexec.planner.logical.inserts import without_shard_column
from asyncexec.planner.logical.known_values import inserted_keys, is_alike, known_values
from asyncexec.planner.logical.operators import Sort
from asyncexec.planner.logical.plan import Subplan
from asyncexec.planner.logical.sources import SHARD, TableSource
from asyncexec.planner.logical.tree import Expr
from asyncexec.planner.logical.writes import (
    Insert,
    Merge,
    Modify,
    key_changes,
    with_each_write,
    write_of,
    writes_in,
)
from asyncexec.planner.writes.dispatch import dispatch
from asyncexec.planner.writes.keys_at_risk import risks_keys
from asyncexec.planner.writes.known_keys import KnownKeys, known_keys


async def on_one_shard(context: Context, statement: Block) -> Subplan | None:
    writes = writes_in(statement)
    sources = [*statement.tables, *filter(None, (write_of(each).arrivals for each in writes))]
    written = (
        shard for source in sources if source.table.written for shard in source.table.relations
    )
    shard = next((s for s in written if all(_is_whole_on(each, s) for each in sources)), None)
    if shard is None:
        return None
    checks = [_checks(context, write) for write in writes]
    if None in checks or any([await risks_keys(context, write) for write in writes]):
        return None
    whole = with_each_write(statement, _with_column_list)
    found: Subplan = dispatch(context, whole, [shard], context.columns, "writes")
    for check in (check for own in checks for check in own or ()):
        found = check.over(found)
    return found


async def on_each_shard(context: Context, statement: Block) -> Subplan | None:
    """If on the same shards each part reads only rows that lie with those that it gives."""
    writes = writes_in(statement)
    found = [*map(_shards_of, writes)]
    if not statement.has(Modify):
        rows = statement.distribution
        found.append(rows.shards if rows.spread and not statement.has(Sort) else ())
    if not found[0] or any({*shards} != {*found[0]} for shards in found):
        return None
    if any([await risks_keys(context, write) for write in writes]):
        return None
    whole = with_each_write(statement, _with_column_list)
    return dispatch(context, whole, found[0], context.columns, "writes")


def _shards_of(block: Block) -> Sequence[str]:
    """Those that can each run a write for their own rows. None, if they cannot."""
    write, rows = write_of(block), block.row_distribution
    table = write.target.table
    if not rows.spread or write.arrivals or key_changes(block) or "ctid" in write.target.used:
        return ()
    if not isinstance(write, Insert):
        return rows.shards if {*rows.shards} == {*table.holders.values()} else ()
    if write.source is None or table.key is None or table.key not in write.given:
        return ()
    if write.override == "OVERRIDING_USER_VALUE" or not write.routes_by(table.key):
        return ()
    source = write.source.distribution
    keyed = Key(table.placement, write.given.index(table.key), True) in source.keys
    placed = (each for each in write.source.tables if each.table.placement is table.placement)
    alike = all(is_alike(each.table, table) for each in placed) and SHARD not in write.given
    return source.shards if keyed and alike and {*source.shards} <= {*rows.shards} else ()


def _is_whole_on(source: TableSource, shard: str) -> bool:
    table = source.table
    is_alone = len(table.holders) == 1 or (table.replicated and not table.written)
    return is_alone and shard in table.relations and table.files is None


def _checks(context: Context, block: Block) -> list[KnownKeys] | None:
    """That the rows which a write stores belong there. None if that can only be seen in them."""
    write = write_of(block)
    table, changes = write.target.table, key_changes(block)
    keys: list[list[Expr] | None] = []
    if isinstance(write, Insert):
        if SHARD in write.given or (write.width is None and not write.columns):
            return None
        keys.append(inserted_keys(write))
    for when in write.doing("INSERT") if isinstance(write, Merge) else ():
        if when.value_of(SHARD) is not None:
            return None
        is_given = when.override != "OVERRIDING_USER_VALUE"
        keys.append(
            known_values(block, when.value_of(table.key), write.target) if is_given else None
        )
    if len(context.catalog.all_shards) == 1:
        return []
    if context.catalog.locator(table) is None:
        return None if changes else []
    for each in changes:
        is_whole = each.name == table.key and not each.column.path
        keys.append(known_values(block, each.value, write.target) if is_whole else None)
    table_of_keys = write.arrivals or write.target
    checks = [known_keys(context, table_of_keys, own) if own else None for own in keys]
    return [*filter(None, checks)] if all(checks) else None


def _with_column_list(block: Block) -> Block:
    insert = block.find(Insert)
    return block.with_(without_shard_column(insert)[0]) if insert else block
