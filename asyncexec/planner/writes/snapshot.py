"""Keeps each part of a statement from seeing what the parts before it have written.

What it reads of their tables is read before any of them runs. It does not change a row version
that one of them has made.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import TypeVar

from asyncexec.catalog.catalog import Table
from asyncexec.catalog.effects import read_hooks
from asyncexec.errors import UnsupportedError
from asyncexec.planner.context import Context
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.builders import (
    as_needed,
    rows_of,
    select,
    select_subplan,
    subplan_scan,
    table_columns,
)
from asyncexec.planner.logical.conditions import equals
from asyncexec.planner.logical.expressions import ColumnRef, columns_of, expression
from asyncexec.planner.logical.implications import Filters, take_filters
from asyncexec.planner.logical.plan import Subplan
from asyncexec.planner.logical.relations import Join, Scan
from asyncexec.planner.logical.sources import SHARD, Source
from asyncexec.planner.logical.subqueries import (
    Form,
    SubLink,
    SubqueryScan,
    has_untyped_output,
    relinked,
)
from asyncexec.planner.logical.tree import (
    Expr,
    find,
    replace_nodes,
    transform,
    transform_parts,
    walk,
)
from asyncexec.planner.logical.writes import Delete, Insert, Merge, Modify, write_of
from asyncexec.planner.optimizer import Optimizer
from asyncexec.planner.writes.part_order import HINT
from asyncexec.planner.writes.read_first import locked_tables, reads_a_written_row
from asyncexec.planner.writes.steps import Steps

T = TypeVar("T")


async def read_beforehand(
    block: Block, earlier: Sequence[Modify], optimizer: Optimizer, steps: Steps
) -> Block:
    """The same part, once `steps` have read whatever the `earlier` writes may change for it."""
    write, aliases = block.find(Modify), optimizer.context.aliases
    _check_functions(optimizer.context, block, earlier)
    changed = {s for s in block.tables if any(_may_change(each, s.table) for each in earlier)}
    changed -= {write.target} if write else set()
    if not changed:
        return block

    async def kept(query: Block, names: Sequence[str]) -> Block:
        return select_subplan(steps.add(await optimizer.plan(query)), names, aliases.new("before"))

    def runs_alone(node: Expr) -> bool:
        if not isinstance(node, Block) or node.names is None or changed.isdisjoint(node.tables):
            return False
        is_values = isinstance(write, Insert) and node is write.source and bool(write.value_rows)
        takes_types = node is not block and (is_values or has_untyped_output(node))
        stands_apart = not (node.has(Modify) or takes_types or reads_a_written_row(node))
        return stands_apart and node.is_closed

    found = [*walk(block, lambda node: not runs_alone(node))]
    forms = {node.block: node.form for node in found if isinstance(node, SubLink)}
    queries = []
    for inner in (node for node in found if isinstance(node, Block) and runs_alone(node)):
        needed = as_needed(inner, forms.get(inner))
        queries.append((inner, await kept(needed, needed.names or ())))
    block = relinked(replace_nodes(block, queries))

    filters: Filters = defaultdict(list)
    for inner in find(block, Block):
        filters |= take_filters(inner)[1]
        changed.difference_update(locked_tables(inner))  # whose rows a copy could not lock
    tables, copies = [], dict[Source, Source]()
    for scan in (scan for scan in find(block, Scan) if scan.source in changed):
        source = scan.source
        names = [name for name in source.names if name in source.used]
        names += sorted(source.used - {*names})
        narrowing = [each for each in filters[source] if not reads_a_written_row(each)]
        rows = select(table_columns(scan, names), rows_of([scan], narrowing))
        copies[source] = copy = Source(source.alias, names, source.level, source.renamed)
        copy.used, copy.pinned = source.used, source.pinned
        tables.append((scan, SubqueryScan(copy, scan.alias, await kept(rows, names))))
    return relinked(_rebound(replace_nodes(block, tables), copies))


def _rebound(root: T, sources: Mapping[Source, Source]) -> T:
    def rebind(node: Expr) -> Expr | None:
        if isinstance(node, Join):
            equalities = _rebound(node.using_equalities, sources)
            return replace(transform_parts(node, rebind), using_equalities=equalities)
        if not isinstance(node, ColumnRef):
            return None
        own, *rivals = (sources.get(each, each) for each in (node.source, *node.binding.rivals))
        return replace(node, binding=node.binding._replace(source=own, rivals=(*rivals,)))

    return transform(root, rebind) if sources else root


def would_meet(earlier: Modify, later: Modify) -> bool:
    """Whether `later` could change row versions that `earlier` has made."""
    if isinstance(later, Insert) or not _overlap(earlier.target.table, later.target.table):
        return False
    if isinstance(earlier, Merge) or isinstance(later, Merge):
        raise _refusal(f'a MERGE and another part of it both write "{later.target.table.name}"')
    return not isinstance(earlier, Delete)


def version_of(write: Modify) -> list[ColumnRef]:
    """The columns that tell the row versions which it makes from all the others."""
    table = write.target.table
    names = [SHARD, "tableoid", "ctid"]
    if table.replicated:  # whose copies number their rows differently
        names = sorted(name for name, column in table.columns.items() if column.in_primary_key)
    if not names:
        raise _refusal(f'two parts of it write "{table.name}", which has no primary key')
    write.target.used.update(names)
    return table_columns(write.scan, names)


def passing_over(context: Context, block: Block, written: Subplan) -> Block:
    """A write that leaves alone the versions which are in the last columns of `written`."""
    own = version_of(write_of(block))
    sent = subplan_scan(written, context.aliases.new("written"), sent=True)
    same = [*map(equals, own, columns_of(sent.source)[-len(own) :])]
    found = SubLink(Form.EXISTS, select([], rows_of([sent], same)))
    return block.where([*block.conditions, expression("NOT $1", found)])


def check_triggers(earlier: Modify, later: Modify) -> None:
    """On one server, AFTER triggers fire when all the parts have run."""
    name = later.target.table.name
    for hooks in (read_hooks(relation.hooks) for relation in earlier.target.table.holders):
        if hooks.has_triggers and name in hooks.code.read | hooks.code.written:
            raise _refusal(
                f'a trigger of "{earlier.target.table.name}" uses "{name}", '
                "and would fire before another part has written that"
            )


def _check_functions(context: Context, block: Block, earlier: Sequence[Modify]) -> None:
    """What one reads cannot be read beforehand. A volatile one sees new rows on one server too."""
    calls = (call for call in block.calls if call.reads_tables and not call.volatile)
    for call, table, write in product(calls, context.bound.reached.tables, earlier):
        if _may_change(write, table):
            raise _refusal(f'{call.name}() could see what another part writes in "{table.name}"')


def _may_change(write: Modify, table: Table) -> bool:
    if _overlap(write.target.table, table) or any(held.view_query for held in table.holders):
        return True
    return any(
        hooks.is_rewritten
        or (hooks.actions and (write.deletes or write.changes))
        or hooks.code.written
        or hooks.code.dynamic
        for hooks in (read_hooks(relation.hooks) for relation in write.target.table.holders)
    )


def _overlap(a: Table, b: Table) -> bool:
    def wholes(table: Table) -> set[str]:
        return {table.name, *(path[-1] for held in table.holders for path in held.ancestors)}

    return a.name in wholes(b) or b.name in wholes(a)


def _refusal(reason: str) -> UnsupportedError:
    message = f"this statement cannot run across shards: {reason}"
    return UnsupportedError(message, sqlstate="0A000", hint=HINT)
