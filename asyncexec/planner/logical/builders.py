"""Making the blocks that the rules need."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from asyncexec.planner.logical.block import Block, With, stacked
from asyncexec.planner.logical.conditions import conjunction
from asyncexec.planner.logical.expressions import (
    Call,
    ColumnRef,
    Ordering,
    OutputRef,
    columns_of,
    expression,
    input_column,
)
from asyncexec.planner.logical.operators import (
    NO_ROWS,
    Aggregate,
    Distinct,
    Filter,
    Limit,
    Lock,
    Operator,
    Project,
    Sort,
    Values,
    Window,
)
from asyncexec.planner.logical.plan import Plan, Subplan, returns_set
from asyncexec.planner.logical.relations import From, FromItem, Scan, SubplanScan
from asyncexec.planner.logical.sources import Binding, Level, Source, column_names
from asyncexec.planner.logical.subqueries import (
    Form,
    LinkOrigin,
    SubLink,
    SubqueryScan,
    without_unused_ctes,
)
from asyncexec.planner.logical.tree import Expr, transform, transform_parts
from asyncexec.sql.tree import Tree, integer

STAR: Tree = {"ColumnRef": {"fields": [{"A_Star": {}}]}}
ORDERING_REASON = "only a server can order its rows"
_UNCLAIMED = Level()


def rows_of(
    items: Iterable[FromItem] = (), conditions: Sequence[Expr] = (), *, ordered: bool = False
) -> Plan:
    """A FROM and its WHERE."""
    rows, condition = From(tuple(items), ordered), conjunction(conditions)
    return rows if condition is None else Filter(condition, input=rows)


def select(values: Iterable[Expr], rows: Plan = NO_ROWS, *operators: Operator | None) -> Block:
    """Its outputs are called c0, c1, …. With an Aggregate, the aggregates in them are its own."""
    level, outputs = Level(), tuple(values)

    def claim(node: Expr) -> Expr | None:
        if isinstance(node, Call) and node.aggregate_of:
            return replace(node, aggregate_of=level)
        return node if isinstance(node, Block) else None

    if any(isinstance(op, Aggregate) for op in operators):
        outputs = transform(outputs, claim)
    root = stacked(rows, [Project(outputs), *operators])
    return Block(root, tuple(column_names(len(outputs))), level)


def select_from(block: Block, values: Iterable[Expr], *operators: Operator | None) -> Block:
    """`values`, from the FROM and WHERE of `block`."""
    selected = select(values, block.rows, *operators)
    return without_unused_ctes(replace(selected, ctes=block.ctes)) if block.ctes else selected


def select_all(item: FromItem, ctes: With | None = None) -> Block:
    """For an item whose columns only a server knows."""
    return Block(Project((STAR,), input=From((item,))), None, ctes=ctes)


def values_block(rows: Iterable[Iterable[Expr]]) -> Block:
    leaf = Values(tuple(map(tuple, rows)))
    return Block(leaf, tuple(f"column{n + 1}" for n in range(len(leaf.rows[0]))))


def aggregate(sql: str, *operands: Expr, of: Level = _UNCLAIMED) -> Call:
    """A call of an aggregate. Unless it is `of` a block, `select` gives it one."""
    return Call("FuncCall", expression(sql, *operands)["FuncCall"], aggregate_of=of)


def group_by(positions: Iterable[int]) -> Aggregate:
    return Aggregate(tuple(map(OutputRef, positions)))


def order_by(keys: Iterable[Ordering], values: Iterable[Expr]) -> Sort | None:
    """The same order, by other expressions."""
    moved = tuple(key.by(value) for key, value in zip(keys, values, strict=True))
    return Sort(moved) if moved else None


def subquery_scan(block: Block, source: Source, alias: str | None = None) -> SubqueryScan:
    lateral = bool(block.outer_terms)
    return SubqueryScan(source, alias or source.unique_alias, block, (*source.names,), lateral)


def subplan_scan(subplan: Subplan, alias: str, *, sent: bool = False) -> SubplanScan:
    return SubplanScan(Source(alias, column_names(len(subplan.columns))), alias, subplan, sent)


def select_subplan(
    subplan: Subplan, names: Sequence[str], alias: str, *, sent: bool = False
) -> Block:
    scan = subplan_scan(subplan, alias, sent=sent)
    return Block(Project((*columns_of(scan.source),), (*names,), input=From((scan,))), (*names,))


def first_columns(subplan: Subplan, names: Sequence[str]) -> Block:
    """A block that is stacked on `subplan`, and only names its first columns."""
    values = tuple(map(input_column, range(len(names))))
    return Block(Project(values, (*names,), input=subplan), (*names,))


def finishing(block: Block, *operators: Operator | None) -> Block:
    """What is left of `block` over rows whose first columns are its outputs."""
    outputs = [*map(input_column, range(len(block.outputs)))]
    return block.over(NO_ROWS).without(Window).named(outputs).with_(*operators)


def table_columns(scan: Scan, names: Iterable[str]) -> list[ColumnRef]:
    """Under the alias that the table has in this scan."""
    return [ColumnRef(Binding(scan.source, name), (scan.alias, name)) for name in names]


def exists(block: Block, origin: LinkOrigin) -> SubLink:
    return SubLink(Form.EXISTS, block, origin=origin)


def without_locks(block: Block) -> Block:
    def unlock(node: Expr) -> Expr | None:
        return without_locks(node) if isinstance(node, Block) else None

    return transform_parts(block.without(Lock), unlock)


def at_most(block: Block, rows: int) -> Block:
    """For a use to which further rows make no difference."""
    limit = block.find(Limit) or Limit(None)
    return block if block.counted else block.with_(replace(limit, count=integer(rows)))


def for_exists(block: Block) -> Block:
    """As PostgreSQL runs it: for one row, and without computing its outputs."""
    limit = block.find(Limit)
    plain = block.is_select and not (block.aggregated or block.windowed)
    if plain and (limit is None or limit.offset is None) and not returns_set(block):
        block = replace(block.without(Sort, Distinct).with_(Project(())), names=())
    return at_most(block, 1)


def as_needed(block: Block, form: Form | None) -> Block:
    """With no more rows than a subquery of this form looks at. A second value raises its error."""
    if form is Form.EXISTS:
        return for_exists(block)
    return at_most(block, 2) if form is Form.VALUE else block


def one_row_for_exists(block: Block, applies: Callable[[Block], bool] = lambda _: True) -> Block:
    """`for_exists`, for each outermost EXISTS to whose subquery it `applies`."""

    def narrow(node: Expr) -> Expr | None:
        if isinstance(node, SubLink) and node.form is Form.EXISTS and applies(node.block):
            return replace(node, block=for_exists(node.block))
        return None

    return transform(block, narrow)
