"""RETURNING, for a write that is made by other statements than the user's."""

from collections.abc import Sequence
from dataclasses import replace

from asyncexec.errors import UnsupportedError
from asyncexec.planner.context import Context
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.builders import rows_of, select, subplan_scan, table_columns
from asyncexec.planner.logical.expressions import (
    ColumnRef,
    ShardName,
    columns_of,
    expression,
    fields_of,
    is_star,
    kind_of,
)
from asyncexec.planner.logical.operators import Limit, Project
from asyncexec.planner.logical.plan import Subplan, numbered
from asyncexec.planner.logical.relations import Scan
from asyncexec.planner.logical.sources import Binding, Source, TableSource
from asyncexec.planner.logical.step_subplans import Paired
from asyncexec.planner.logical.subqueries import with_ctes
from asyncexec.planner.logical.tree import Expr, find, signature, transform, walk
from asyncexec.planner.logical.writes import Insert, write_of
from asyncexec.planner.optimizer import Optimizer
from asyncexec.planner.writes.insert import plan_insert
from asyncexec.planner.writes.steps import for_part
from asyncexec.sql.tree import Tree, integer, strings
from asyncexec.values.types import Columns

# In RETURNING, once `with_rows_named`: the row as it was before the write.
OLD = Source("_old")


def row_id(scan: Scan) -> list[Expr]:
    """What tells one version of a row from all others, on all shards."""
    scan.source.used.update(("tableoid", "ctid"))
    return [ShardName(scan.source), *table_columns(scan, ("tableoid", "ctid"))]


def with_outputs(block: Block, values: Sequence[Expr]) -> Block:
    """The write with another RETURNING."""
    if not values:
        return replace(block.without(Project), names=())
    return replace(block.with_(Project((*values,))), names=select(values).names)


def with_more_outputs(block: Block, more: Sequence[Expr]) -> Block:
    if block.names is not None:
        return with_outputs(block, [*block.outputs, *more])
    return block.with_(Project((*block.outputs, *more)))


def with_action(outputs: Sequence[Expr], command: str) -> Sequence[Expr]:
    """With the value of `merge_action()`."""
    text: Tree = {"A_Const": {"sval": {"sval": command}}}
    value = expression("$1::text", text)
    return transform(outputs, lambda node: value if kind_of(node) == "MergeSupportFunc" else None)


def with_rows_named(block: Block) -> Sequence[Expr]:
    """A write's outputs, in which `new.a` is the table's column, and `old.a` one of OLD."""
    write = write_of(block)
    rows = {write.row_name("old"): OLD, write.row_name("new"): write.target}

    def bind(node: Expr) -> Expr | None:
        if not (path := fields_of(node, "ColumnRef").get("fields")) or is_star(node):
            return None
        row, *rest = strings(path)
        if row not in rows or len(rest) != 1:
            return None
        write.target.used.update(rest)
        return ColumnRef(Binding(rows[row], rest[0]), (write.target.alias, rest[0]))

    outputs = transform(block.outputs, bind)
    if any(kind_of(node) == "ColumnRef" for node in walk(outputs)) or any(map(is_star, outputs)):
        raise UnsupportedError(
            "this RETURNING has a whole row whose columns are not known",
            sqlstate="0A000",
            hint="List its columns.",
        )
    return outputs


def columns_from(outputs: Sequence[Expr], sources: set[Source]) -> list[ColumnRef]:
    """Each column of `sources` that they use, once."""
    used = (column for column in find(outputs, ColumnRef) if column.source in sources)
    return [*{_name_of(column): column for column in used}.values()]


def with_columns_replaced(
    outputs: Sequence[Expr], columns: Sequence[ColumnRef], values: Sequence[Expr]
) -> Sequence[Expr]:
    by_name = dict(zip(map(_name_of, columns), values, strict=True))
    return transform(outputs, lambda n: by_name.get(_name_of(n)) if type(n) is ColumnRef else None)


def of_table(outputs: Sequence[Expr], old: Source, new: TableSource) -> Sequence[Expr]:
    """With the columns of `old` taken from `new`, by names that nothing else in FROM can have."""
    columns = columns_from(outputs, {old})
    new.used.update(column.name for column in columns)
    values = table_columns(Scan(new, new.alias), (column.name for column in columns))
    return with_columns_replaced(outputs, columns, values)


async def returned_columns(context: Context, block: Block) -> Columns:
    """Of a write that is a part of a statement."""
    if not block.outputs:
        return ()
    write, outputs = write_of(block), block.outputs
    if block.names is not None:
        outputs = (*of_table(with_action(with_rows_named(block), ""), OLD, write.target),)
    project = block.named(outputs).find(Project) if block.names else block.find(Project)
    assert project is not None
    query = Block(replace(project, input=rows_of(block.items)), block.names, ctes=block.ctes)
    return await context.describe(query, on=next(iter(write.target.table.holders.values())))


async def plan_insert_returning(
    optimizer: Optimizer,
    block: Block,
    rows: Subplan,
    carried: Sequence[ColumnRef],
) -> Subplan:
    """`block` is an INSERT with no rows of its own, whose outputs may use the `carried` columns.

    `rows` have a value for each column that it lists, and then those. They are read twice.
    """
    context, insert = optimizer.context, write_of(block)
    assert isinstance(insert, Insert)
    given = subplan_scan(rows, context.aliases.new("given"))
    source = select(columns_of(given.source)[: len(insert.columns)], rows_of([given]))
    block = block.with_(replace(insert, source=source))
    if not carried:
        return await plan_insert(block, for_part(optimizer, block, context.columns))

    own = columns_from(block.outputs, {insert.target}) or table_columns(insert.scan, ["tableoid"])
    insert.target.used.update(column.name for column in own)
    plain = with_outputs(block, own)
    columns = await returned_columns(context, plain)
    returned = await plan_insert(plain, for_part(optimizer, plain, columns))
    paired = Paired(input=returned, given=rows, columns=numbered((*columns, *rows.columns)))
    scan = subplan_scan(context.sharing.share(paired), context.aliases.new("new"))
    values = columns_of(scan.source)
    del values[len(own) : len(own) + len(insert.columns)]
    outputs = with_columns_replaced(block.outputs, [*own, *carried], values)
    return await optimizer.plan(with_ctes(select(outputs, rows_of([scan])), block.ctes))


async def only_columns(optimizer: Optimizer, rows: Subplan, wanted: range) -> Subplan:
    """Without those that were added to a RETURNING. With none left, it has no rows either."""
    if len(wanted) == len(rows.columns):
        return rows
    scan = subplan_scan(rows, optimizer.context.aliases.new("written"))
    values, nothing = columns_of(scan.source), None if wanted else Limit(integer(0))
    return await optimizer.plan(select((values[n] for n in wanted), rows_of([scan]), nothing))


def _name_of(column: ColumnRef) -> object:
    return column.source, column.name, signature(column) if column.binding.rivals else None
