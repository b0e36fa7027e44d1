"""Each part of the rows runs FROM and WHERE, and gives the columns that the rest uses."""

from dataclasses import replace
from functools import partial

from asyncexec.errors import Option, Phrase, UnsupportedError
from asyncexec.planner import tenants
from asyncexec.planner.context import Context
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.builders import select_from
from asyncexec.planner.logical.distribution import Distribution
from asyncexec.planner.logical.expressions import Call, ColumnRef, Outputs, input_column, kind_of
from asyncexec.planner.logical.grouping import by_position, rewritten_after_grouping
from asyncexec.planner.logical.operators import NO_ROWS, Aggregate, resolved
from asyncexec.planner.logical.plan import Plan, calls_in, computed_beside, own_calls, reads_shards
from asyncexec.planner.logical.subqueries import SubLink
from asyncexec.planner.logical.tree import Expr, find, signature, transform, transform_parts, walk
from asyncexec.planner.optimizer import Split

_VALUES = frozenset(
    "A_Expr BoolExpr CaseExpr CoalesceExpr FuncCall SQLValueFunction TypeCast".split()
)


async def gather_rows(context: Context, block: Block, rows: Distribution) -> Split | None:
    own = block.sources
    if block.names is None or block.is_set_operation:
        return None
    columns = find(block.clauses, ColumnRef)
    if any(c.source not in own and not own.isdisjoint(c.binding.rivals) for c in columns):
        return None
    outputs = Outputs()
    grouping = block.find(Aggregate)
    grouped = {signature(resolved(key, block.outputs)) for key in grouping.keys} if grouping else ()

    def reads_tables(node: Expr) -> bool:
        return context.isolated and (reads_shards(node) or tenants.reads_tenants(node))

    def in_a_tenant(node: Expr) -> bool:
        """Whether the row's own tenant or shard must compute it, and can."""
        if kind_of(node) not in _VALUES and not isinstance(node, SubLink):
            return False
        by_tenant = any(isinstance(n, Call | SubLink) and n.by_tenant for n in walk(node))
        by_tenant |= any(call.reaches and not call.writes for call in calls_in(node))
        if not (by_tenant or reads_tables(node)) or any(c.spans_rows for c in own_calls(node)):
            return False
        return context.isolated or computed_beside(rows, node).on_shards

    def rewrite(node: Expr, per_row: bool = grouping is None) -> Expr | None:
        if isinstance(node, ColumnRef) and node.source in own:
            return input_column(outputs.position(node))
        if not (context.bound.tenants or context.bound.opaque_functions) or isinstance(node, Plan):
            return None
        if isinstance(node, Call) and node.aggregate_of is block.level:
            return transform_parts(node, partial(rewrite, per_row=True))
        # Whole, so that a CASE still guards it.
        if (per_row or signature(node) in grouped) and in_a_tenant(node):
            return input_column(outputs.position(node))
        if isinstance(node, SubLink) and reads_tables(node):
            raise UnsupportedError(
                Phrase(
                    "with ",
                    Option.ISOLATED,
                    ", a subquery that reads a tenant's tables cannot be applied to groups or "
                    "windows, which span tenants",
                ),
                hint="Move it inside an aggregate, or into a subquery in FROM.",
            )
        return None

    def regroup(keys: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return transform(transform(keys, by_position), rewrite)

    named = block.named().over(NO_ROWS)
    finish = named.with_(*rewritten_after_grouping(named, rewrite, regroup))
    part = select_from(block, outputs.values)
    return Split(part, replace(finish, reason=_reason(block)))


def _reason(block: Block) -> str:
    if block.aggregated:
        return "an aggregate needs all the rows of its group"
    if block.windowed:
        return "a window spans shards"
    return "its DISTINCT, ORDER BY, LIMIT or subqueries span shards"
