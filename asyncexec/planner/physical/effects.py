"""Finds the planned writes that may set off others, which the planner cannot route."""

from collections.abc import Collection, Iterable

from asyncexec.catalog.catalog import Catalog, Table
from asyncexec.catalog.effects import Hooks, read_hooks
from asyncexec.execution.audit.audit import is_needed
from asyncexec.nodes.base import Node
from asyncexec.nodes.writes.effects import Cause, Effects
from asyncexec.planner.context import Context
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.writes import Insert, key_changes, write_of
from asyncexec.sql.code import Code


def with_effects_noted(context: Context, block: Block, node: Node) -> Node:
    """`block` is one of the statement's writes."""
    write = write_of(block)
    catalog, table = context.catalog, write.target.table
    if not is_needed(catalog.shards):
        return node
    equal = write.conflict.inferred if isinstance(write, Insert) and write.conflict else ()
    assigned = {a.name for a in write.changes if not (a.name in equal and a.takes_the_new_value)}
    if not isinstance(write, Insert) and not _passes_its_key_on(block):
        assigned -= {table.key}  # the plan itself sees to where the rows lie
    called = {call.name for call in context.bound.block.calls if call.opaque and call.volatile}
    distinct = {repr(relation.hooks): relation.hooks for relation in table.holders}
    if called or any(
        _may_do_more(catalog, table, hooks, assigned, deletes=write.deletes)
        for hooks in map(read_hooks, distinct.values())
    ):
        code = Code(written={table.name}, assigned=assigned, called=called)
        return Effects(node, Cause(code, planned=True, reaches_copies=table.replicated))
    return node


def _passes_its_key_on(block: Block) -> bool:
    """Whether it may change the shard key, and a foreign key may cascade that."""
    table = write_of(block).target.table
    actions = (action for held in table.holders for action in read_hooks(held.hooks).actions)
    return bool(key_changes(block)) and any(
        a.on_update and table.key in a.referenced for a in actions
    )


def _may_do_more(
    catalog: Catalog, table: Table, hooks: Hooks, assigned: Collection[str], *, deletes: bool
) -> bool:
    """A trigger that only sets other columns of its row, such as `updated_at`, does not."""
    code = hooks.code
    if hooks.is_rewritten or code.dynamic or code.written or code.altered or code.created:
        return True
    if table.replicated and hooks.has_triggers:
        return True
    if (
        code.replaces_row
        or table.key in code.assigned
        or _any_is_users(catalog, table, code.called)
    ):
        return True
    generated = {name for name, column in table.columns.items() if column.generated}
    changed = {*assigned, *code.assigned, *generated} if assigned else set()
    return any(
        (deletes and action.on_delete) or (action.on_update and changed & {*action.referenced})
        for action in hooks.actions
    )


def _any_is_users(catalog: Catalog, table: Table, functions: Iterable[str]) -> bool:
    databases = {catalog.database(catalog.all_shards[name]) for name in table.relations}
    return any(f.opaque for name in functions for d in databases for f in d.functions.get(name, ()))
