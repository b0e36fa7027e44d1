"""A MERGE, or a statement with writes in WITH, goes as it is if one shard has all its rows."""

from asyncexec.planner.context import Context
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.inserts import without_shard_column
from asyncexec.planner.logical.known_values import inserted_keys, known_values
from asyncexec.planner.logical.plan import Subplan
from asyncexec.planner.logical.sources import SHARD, TableSource
from asyncexec.planner.logical.tree import Expr
from asyncexec.planner.logical.writes import (
    Insert,
    Merge,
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
