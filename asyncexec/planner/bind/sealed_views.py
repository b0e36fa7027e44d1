"""Reads a view whose query cannot stand in its place, as when the user may not read its tables.

Each shard then runs the view itself, with its owner's privileges and policies. Its query tells
whether their rows are the whole view's as they are, or how they combine to give those.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from asyncexec.catalog import views
from asyncexec.catalog.catalog import Table
from asyncexec.catalog.views import Trait
from asyncexec.errors import Error, Option, Phrase, PlanError, UnsupportedError
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.bound import Bound, Reached
from asyncexec.planner.logical.expressions import Call, fields_of, parsed
from asyncexec.planner.logical.locality import Lineage
from asyncexec.planner.logical.operators import Aggregate, Distinct, Limit
from asyncexec.planner.logical.order_limit import sort_positions
from asyncexec.planner.logical.plan import calls_in, is_volatile, returns_set
from asyncexec.planner.logical.tree import Expr, signature
from asyncexec.sql import quote
from asyncexec.sql.parse import parse
from asyncexec.sql.tree import Tree, integer, strings

_COMBINED_BY = {"count": "sum", "every": "bool_and"} | {
    name: name for name in "sum min max bool_and bool_or bit_and bit_or".split()
}
_OVER_VIEWS = (
    "define it over views that this user may read and that each shard can answer: one of each "
    "table's rows for a join, or one with sum and count for an average."
)
_REMEDIES = {
    Trait.USER_IS_DENIED: "Grant this user SELECT on the view.",
    Trait.OWNER_IS_DENIED: "Grant its owner SELECT on its tables.",
    Trait.OWNERS_POLICIES_READ: "Give it an owner to whom those policies do not apply.",
    Trait.POLICIES_DIFFER: f"Give it security_invoker, or {_OVER_VIEWS}",
    Trait.HIDES_ITS_TABLES: f"Grant this user SELECT on the columns that it uses, or {_OVER_VIEWS}",
}


class Parts(NamedTuple):
    """The shards' own versions of a view."""

    table: Table  # on the shards that are to be read, and placed as its rows are
    finish: Tree | None  # a query that gives the view's rows from `table`, unless those are they
    reached: Reached


def traits_of(view: Table) -> set[Trait]:
    return set().union(*(views.traits(relation.view_version) for relation in view.holders))


def parts_of(view: Table, inner: Bound, *, within_tenants: bool) -> Parts | None:
    """`inner` is its query, with every view in it expanded. None if the parts do not tell all."""
    block, every = inner.block, [view, *inner.views]
    tables = frozenset(source.table for source in inner.tables)
    traits = [*map(traits_of, every)]
    as_the_user = tables if not all(map(views.obstacle, traits)) else frozenset()
    reached = inner.reached | Reached(tables, frozenset(every), as_the_user=as_the_user)
    unread = {name for table in tables if table.is_sharded for name in table.unread}
    rows = block.distribution if block.is_set_operation else block.row_distribution
    lineage, shards = Lineage(block), rows.shards or (*view.relations,)
    if (
        inner.obstacles
        or inner.concerns
        or any(Trait.OWNERS_POLICIES_READ in each for each in traits)
        or any(lineage.out_of_reach(block, shards, within_tenants=within_tenants))
    ):
        return None
    if block.distribution.whole:
        is_copied = not any(table.is_sharded for table in tables)
        own = view.on(shards if is_copied else shards[:1])
        return Parts(replace(own, replicated=is_copied, unread=()), None, reached)
    if not rows.spread:
        return None
    own = _placed(view.on({*rows.shards, *unread}), block, tables)
    if block.distribution.spread:
        return Parts(own, None, reached)
    finish = _finish(block, view)
    return Parts(own, finish, reached) if finish else None


def refusal(view: Table) -> Error:
    traits, shard = traits_of(view), next(iter(view.relations))
    is_denied = not traits.isdisjoint((Trait.USER_IS_DENIED, Trait.OWNER_IS_DENIED))
    return (PlanError if is_denied else UnsupportedError)(
        f'the view "{view.name}" combines rows of different shards, and cannot be expanded: '
        f"{views.obstacle(traits)}",
        sqlstate="42501" if is_denied else "0A000",
        hint=Phrase(
            next(remedy for trait, remedy in _REMEDIES.items() if trait in traits),
            f" For one shard's own rows, write {shard}.{view.name}",
            Phrase(" or use ", Option.EACH),
            ".",
        ),
    )


def _placed(view: Table, block: Block, tables: frozenset[Table]) -> Table:
    placements = {table.placement for table in tables}
    keys = (k for k in block.body_distribution.keys if k.family in placements)
    if not (key := min(keys, key=lambda key: str(key.column), default=None)):
        return view
    assert isinstance(key.column, int)
    placement = next(each for each in placements if each is key.family)
    return replace(view, placement=placement, key=[*view.columns][key.column], is_a_part=True)


def _finish(block: Block, view: Table) -> Tree | None:
    """What the block does across rows, done again to the rows that each shard gives."""
    names, limit = [*map(quote.identifier, view.columns)], block.find(Limit)
    if block.names is None or len(block.outputs) != len(names) or (limit and limit.offset):
        return None
    values, distinct, grouping = names, block.find(Distinct), ""
    if block.body_distribution.spread:
        distinct = None
    elif block.windowed or returns_set(block.outputs) or is_volatile(block.outputs):
        return None
    elif block.aggregated:
        combined = [*_combined(block, view)]
        if limit or distinct or len(combined) < len(names) or not _shows_its_groups(block):
            return None
        values = [f"{value} AS {name}" for value, name in zip(combined, names, strict=True)]
        keys = [str(n) for n, value in enumerate(block.outputs, 1) if not _aggregates(value)]
        grouping = f"GROUP BY {', '.join(keys)}" if keys else ""
    elif distinct is None or distinct.on:
        return None
    sql = f"SELECT {'DISTINCT' * bool(distinct)} {', '.join(values)} FROM parts {grouping}"
    return _in_order(parse(sql, generated=True)[0]["SelectStmt"], block, limit)


def _in_order(query: Tree, block: Block, limit: Limit | None) -> Tree | None:
    values, positions = sort_positions(block)
    if len(values) > len(block.outputs) or any(key.operator for key in block.order):
        return None if limit else query
    order = [
        {
            "SortBy": {
                "node": integer(at + 1),
                "sortby_dir": key.direction,
                "sortby_nulls": key.nulls,
            }
        }
        for key, at in zip(block.order, positions, strict=True)
    ]
    query |= {"sortClause": order} if order else {}
    if limit is None:
        return query
    option = "LIMIT_OPTION_WITH_TIES" if limit.with_ties else "LIMIT_OPTION_COUNT"
    is_fixed = fields_of(fields_of(limit.count, "TypeCast").get("arg", limit.count), "A_Const")
    return query | {"limitCount": limit.count, "limitOption": option} if is_fixed else None


def _shows_its_groups(block: Block) -> bool:
    aggregate, shown = block.find(Aggregate), {*map(signature, block.outputs)}
    assert aggregate is not None
    is_plain = aggregate.having is None and not aggregate.has_sets
    return is_plain and all(signature(key) in shown for key in block.group_keys)


def _combined(block: Block, view: Table) -> Iterator[str]:
    """For each output, as far as that can be made of the shards' values."""
    for value, (name, column) in zip(block.outputs, view.columns.items(), strict=True):
        if not _aggregates(value):
            yield quote.identifier(name)
        elif function := _combiner(value):
            call = f"pg_catalog.{function}({quote.identifier(name)})"
            yield f"{call}::{column.type.name}" if function == "sum" else call


def _combiner(value: Expr) -> str | None:
    kind, fields = parsed(value)
    if kind == "CoalesceExpr" and len(fields["args"]) == 2:
        total, otherwise = fields["args"]
        is_zero = fields_of(otherwise, "TypeCast").get("arg", otherwise) == integer(0)
        return "sum" if is_zero and _combiner(total) == "sum" else None
    if kind == "TypeCast" and getattr(fields["arg"], "name", "") == "count":
        is_whole = strings(fields["typeName"]["names"])[-1] in ("int4", "int8")
        return _combiner(fields["arg"]) if is_whole else None
    if (
        not isinstance(value, Call)
        or not value.aggregate_of
        or len(fields.get("funcname", ())) != 1
    ):
        return None
    function = _COMBINED_BY.get(value.name)
    return None if function == "sum" and fields.get("agg_distinct") else function


def _aggregates(value: Expr) -> bool:
    return any(call.aggregate_of for call in calls_in(value))
