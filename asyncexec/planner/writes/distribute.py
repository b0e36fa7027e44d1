"""The statements by which rows that were computed first reach their shards."""

from collections.abc import Sequence
from functools import partial

from asyncexec.kernels.routing import Router
from asyncexec.nodes.writes.distribute import EXTENTS
from asyncexec.planner import drift
from asyncexec.planner.context import Context
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.builders import rows_of, select, subplan_scan, subquery_scan
from asyncexec.planner.logical.expressions import DefaultOf, Verbatim, columns_of, expression
from asyncexec.planner.logical.inserts import column_types
from asyncexec.planner.logical.plan import Subplan, calls_in, numbered, tables_in
from asyncexec.planner.logical.relations import Leaf
from asyncexec.planner.logical.sources import SHARD, Source, column_names
from asyncexec.planner.logical.subqueries import SubqueryScan
from asyncexec.planner.logical.tree import Expr
from asyncexec.planner.logical.type_names import cast
from asyncexec.planner.logical.unique_subplans import KeptUnique
from asyncexec.planner.logical.write_subplans import Dispatch, Replication, RoutedInsert, Staged
from asyncexec.planner.logical.writes import Insert, OnConflict, insert_of
from asyncexec.planner.physical import staging
from asyncexec.planner.writes.dispatch import dispatch
from asyncexec.planner.writes.keys_at_risk import keys_at_risk
from asyncexec.planner.writes.new_rows import NewRows
from asyncexec.planner.writes.replicated import to_every_copy
from asyncexec.planner.writes.unique import Offer, returning_keys, screening
from asyncexec.sql.deparse import Template
from asyncexec.sql.tree import integer
from asyncexec.values.types import Columns


async def distribute(
    context: Context,
    block: Block,
    names: Sequence[str],
    rows: NewRows,
    router: Router | None,
    *,
    as_text: bool = False,
) -> Subplan:
    """`rows` have a column for each of `names`, and the write has no rows of its own."""
    write, columns = insert_of(block), rows.subplan.columns
    table, holders = write.target, (*write.target.table.holders.values(),)
    drift.check_converted(table.table, names, binary=False)
    shard_column = names.index(SHARD) if SHARD in names and SHARD not in table.names else None
    given = [n for n in range(len(names)) if n not in rows.default and n != shard_column]
    listed = write.columns or write.into(names).columns

    risk = await keys_at_risk(context, block, [names[n] for n in given if n not in rows.fresh])

    def values_of(item: Leaf) -> list[Expr]:
        values: list[Expr] = [*columns_of(item.source)[: len(columns)]]
        if as_text:
            values = list(map(cast, values, column_types(table, names)))
        for place, n in enumerate(rows.partly_default, 1):
            default = cast(DefaultOf(names[n]), columns[n].type)
            choice = "CASE pg_catalog.substr($1, $2, 1) WHEN 't' THEN $3 ELSE $4 END"
            values[n] = expression(choice, values[-1], integer(place), default, values[n])
        return [values[n] for n in given]

    def insert_of_rows(item: Leaf, conflict: OnConflict | None) -> Insert:
        return Insert(
            tuple(listed[n] for n in given),
            select(values_of(item), rows_of([item])),
            conflict,
            write.override,
            returning_options=write.returning_options,
        )

    chunk, staged, screen = context.sharing.offer(rows.subplan), None, None
    new = subplan_scan(chunk, context.aliases.new("new"), sent=True)
    if risk is not None:
        offer = Offer(
            rows_of([new]),
            {names[n]: value for n, value in zip(given, values_of(new), strict=True)},
            {
                names[n]: (n, None if as_text else columns[n].type)
                for n in given
                if n not in rows.partly_default
            },
            frozenset(column.name for column in listed if column.path),
        )
        screen = screening(context, block, risk, offer, partial(insert_of_rows, new))

    async def inserting(item: Leaf) -> Dispatch | Replication:
        whole = block.with_(insert_of_rows(item, write.conflict))
        if router is None:
            return await to_every_copy(context, whole)
        statement = dispatch(context, whole, holders, context.columns, "writes")
        is_told = screen is not None and screen.unreturned is not None
        return statement if risk is None or is_told else returning_keys(statement, risk.keys)

    direct = await inserting(new)
    if _needs_one_statement(block):
        extents = context.sharing.offer(None, EXTENTS)
        staged = Staged(extents, await inserting(_staged_rows(context, extents, columns)))
    routed = RoutedInsert(
        input=rows.subplan,
        chunk=chunk,
        insert=direct,
        router=router,
        holders=holders,
        key_column=names.index(router.key.name) if router and router.key else None,
        shard_column=shard_column,
        staged=staged,
        columns=numbered(context.columns),
    )
    if risk is None:
        return routed
    return KeptUnique(input=routed, keys=risk.keys, screening=screen, columns=routed.columns)


def _needs_one_statement(block: Block) -> bool:
    """Whether a shard could tell that its rows came in several."""
    insert, rest = insert_of(block), [block.clauses, block.ctes]
    return (
        (insert.conflict is not None and insert.conflict.action == "ONCONFLICT_UPDATE")
        or any(r.inserts.sees_statements or r.has_rules for r in insert.target.table.holders)
        # A later one would see the rows of the first.
        or bool(tables_in(rest))
        or any(call.opaque for call in calls_in(rest))
    )


def _staged_rows(context: Context, extents: Subplan, columns: Columns) -> SubqueryScan:
    scan = subplan_scan(extents, context.aliases.new("extent"), sent=True)
    start, length, rows = columns_of(scan.source)
    read = expression(staging.READ, Verbatim(Template((staging.OBJECT,), ())), start, length)
    chunk = Source(context.aliases.new("chunk"), ["arrays", "count"])
    chunks = subquery_scan(select([read, rows], rows_of([scan])), chunk)
    arrays, count = columns_of(chunk)
    values = [
        cast(expression("pg_catalog.unnest(($1)[$2]::text[])", arrays, integer(n)), column.type)
        for n, column in enumerate(columns, 1)
    ] or [expression("pg_catalog.generate_series(1, $1)", count)]
    new = Source(context.aliases.new("new"), column_names(len(values)))
    return subquery_scan(select(values, rows_of([chunks])), new)
