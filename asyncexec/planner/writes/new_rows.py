"""The rows of an INSERT, as a block of their own whose values are typed as the INSERT would."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from asyncexec.catalog.catalog import Table
from asyncexec.planner.context import Context
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.builders import (
    rows_of,
    select,
    select_all,
    select_from,
    subquery_scan,
    values_block,
)
from asyncexec.planner.logical.expressions import NULL, columns_of, expression, fields_of, is_star
from asyncexec.planner.logical.inserts import (
    column_types,
    with_outputs_changed,
    with_typed_literals,
)
from asyncexec.planner.logical.plan import Subplan, returns_set
from asyncexec.planner.logical.sources import Source, column_names
from asyncexec.planner.logical.subqueries import SubqueryScan, with_ctes
from asyncexec.planner.logical.tree import Expr
from asyncexec.planner.logical.type_names import can_be_sent, cast
from asyncexec.planner.logical.writes import insert_of, is_default
from asyncexec.planner.optimizer import Optimizer
from asyncexec.sql.tree import integer
from asyncexec.values import types
from asyncexec.values.types import FLOATS, INTEGERS, NUMERICS, STRINGS, Kind, PgType

_NUMBERS = (*INTEGERS, *NUMERICS, *FLOATS)


class NewRows(NamedTuple):
    """`subplan` has a column for each that the INSERT gives a value, even if that is DEFAULT.

    If some are `partly_default`, one more column has a character for each of those: t for DEFAULT.
    The shard key's is the last.
    """

    subplan: Subplan
    default: Sequence[int] = ()  # in every row
    partly_default: Sequence[int] = ()
    fresh: Sequence[int] = ()  # drawn from a lane, so no other shard has them


async def with_column_list(context: Context, block: Block) -> Block:
    """For rows of which only a server knows how many columns they fill."""
    insert = insert_of(block)
    if insert.columns or insert.source is None or insert.width is not None:
        return block
    rows = select_all(SubqueryScan(Source("given"), "given", insert.source), block.ctes)
    return block.with_(insert.into(insert.fillable[: len(await context.describe(rows))]))


def source_of_rows(block: Block) -> Block | None:
    """With the common table expressions of the INSERT that it needs."""
    insert = insert_of(block)
    if (source := insert.source) is None or block.ctes is None:
        return source
    names = [cte.name.name for cte in block.ctes.followed_by(source.ctes).definitions]
    if len({*names}) < len(names):
        source = _selected_from(source, len(insert.given), {})
    return with_ctes(source, block.ctes)


async def plan_rows(block: Block, source: Block, optimizer: Optimizer) -> NewRows:
    context, insert = optimizer.context, insert_of(block)
    table, names, rows = insert.target.table, insert.given, insert.value_rows
    wanted = await _wanted_types(context, block)
    if rows is None:
        key = names.index(table.key) if table.key in names else None
        stars = await _widths_of_stars(context, source)
        source = with_outputs_changed(
            source,
            len(names),
            lambda n, value: with_interval_fields(value, table, names[n]),
            stars,
        )
        source = await _with_server_casts(
            context, with_typed_literals(source, wanted, stars), wanted, key
        )
        return NewRows(await optimizer.plan(source))
    counts = [sum(map(is_default, column)) for column in zip(*rows, strict=True)]
    always = [n for n, count in enumerate(counts) if count == len(rows)]
    partly = [n for n, count in enumerate(counts) if 0 < count < len(rows)]
    partly.sort(key=lambda n: names[n] == table.key)

    def typed(row: Sequence[Expr]) -> Iterator[Expr]:
        for value, name, pg_type in zip(row, names, wanted, strict=True):
            yield cast(
                NULL if is_default(value) else with_interval_fields(value, table, name), pg_type
            )
        if flags := "".join("ft"[is_default(row[n])] for n in partly):
            yield cast({"A_Const": {"sval": {"sval": flags}}}, types.TEXT)

    # Only an INSERT's VALUES may call a function that gives a set.
    calls_a_set = len(rows) == 1 and returns_set(rows)
    values = select(typed(rows[0])) if calls_a_set else values_block(map(typed, rows))
    return NewRows(await optimizer.plan(replace(values, ctes=source.ctes)), always, partly)


async def _wanted_types(context: Context, block: Block) -> list[PgType]:
    """Of each column that an INSERT gives a value, or of the field or element that it names."""
    insert = insert_of(block)
    names = insert.given
    wanted = column_types(insert.target, names)
    parts = {
        n: {"A_Indirection": {"arg": cast(NULL, wanted[n]), "indirection": [*column.path]}}
        for n, column in enumerate(insert.columns)
        if column.path
    }
    if parts:
        found = await context.describe(replace(select(parts.values()), ctes=block.ctes))
        for n, (_, pg_type) in zip(parts, found, strict=True):
            wanted[n] = pg_type
    # The column rounds them, to the scale that it has by then.
    return [
        types.NUMERIC
        if pg_type.kind is Kind.DECIMAL and name != insert.target.table.key
        else pg_type
        for name, pg_type in zip(names, wanted, strict=True)
    ]


async def _widths_of_stars(context: Context, block: Block) -> list[int]:
    """Those whose columns only a server knows, but for the last, which has the rest."""
    stars = [*filter(is_star, block.outputs)][:-1]
    alone = (replace(select_from(block, [star]), names=None) for star in stars)
    return [len(await context.describe(each)) for each in alone]


def _selected_from(block: Block, width: int, casts: Mapping[int, PgType]) -> Block:
    """The same rows, from a subquery."""
    given = Source("given", column_names(width))
    values = (
        cast(value, casts[n]) if n in casts else value for n, value in enumerate(columns_of(given))
    )
    return select(values, rows_of([subquery_scan(block, given)]))


async def _with_server_casts(
    context: Context, block: Block, wanted: Sequence[PgType], key: int | None
) -> Block:
    """For a key that only a server can convert, and an anonymous record, which cannot be sent."""
    given = [column.type for column in await context.describe(block)]
    casts = {
        n: ours
        for n, (theirs, ours) in enumerate(zip(given, wanted, strict=True))
        if not can_be_sent(theirs) or (n == key and not _converts_here(theirs.kind, ours.kind))
    }
    return _selected_from(block, len(wanted), casts) if casts else block


def _converts_here(source: Kind, key: Kind) -> bool:
    """Whether the router is sure to make of it what the column will."""
    if key in STRINGS:
        return source in (*STRINGS, *INTEGERS, *NUMERICS, Kind.BOOL, Kind.UUID)
    return source is key or (source in _NUMBERS and key in _NUMBERS)


def with_interval_fields(value: Expr, table: Table, name: str) -> Expr:
    """A bare literal is read by its column's fields: in `interval hour`, '5' is five hours."""
    column = table.columns.get(name)
    if column and column.type.kind is Kind.INTERVAL and "sval" in fields_of(value, "A_Const"):
        return expression("pg_catalog.interval_in($1, 0, $2)", value, integer(column.modifier))
    return value
