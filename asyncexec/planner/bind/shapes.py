"""What more is known of a function whose body is one query."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from asyncexec.catalog.routines import Routine
from asyncexec.config.placement.placements import Placement
from asyncexec.planner.bind.needs import Need, is_no_column
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.expressions import (
    ColumnRef,
    Param,
    has_kind,
    identity_of,
    parsed_nodes,
)
from asyncexec.planner.logical.locality import Lineage
from asyncexec.planner.logical.operators import Limit
from asyncexec.planner.logical.plan import returns_set
from asyncexec.planner.logical.sources import TableSource
from asyncexec.planner.logical.tree import contains, find
from asyncexec.sql.function_bodies import Body, Step
from asyncexec.sql.tree import Tree, strings


class Shape(NamedTuple):
    """Of a function that is one query, which can stand in its place."""

    query: Tree
    types: tuple[str | None, ...]  # of its columns, where they are a table's
    has_one_row: bool
    passes_through: str | None  # a type to which its value is converted first


def shape_of(routine: Routine, body: Body, step: Step, block: Block) -> Shape | None:
    """None unless the query means the same in its caller."""
    # Such an aggregate would belong to the caller's query.
    strays = any(
        call.aggregate_of
        and not contains(call, ColumnRef)
        and (contains(call, Param) or has_kind(call, "ColumnRef"))
        for call in block.calls
    )
    if strays or block.names is None or not (_uses_only_inputs(routine, body, block)):
        return None
    lineage, outputs = Lineage(block), block.outputs or [None] * len(block.names)
    stored = (lineage.stored(identity_of(value)) for value in outputs)
    types = tuple(each and _type_name(*each) for each in stored)
    alone = block.is_select and not (block.items or block.grouped or block.conditions)
    one_row = (alone or (block.aggregated and not block.grouped)) and not returns_set(block)
    return Shape(step.statement["SelectStmt"], types, one_row, body.result_type)


def _uses_only_inputs(routine: Routine, body: Body, query: Block) -> bool:
    """Any other variable would be taken for a column of the caller."""
    inputs = routine.inputs
    names = {parameter.name for parameter in inputs} - body.types.keys()
    paths = (fields["fields"] for kind, fields in parsed_nodes(query) if kind == "ColumnRef")
    free = (strings(part for part in path if "String" in part) for path in paths)
    doubtful = (column.path for column in find(query, ColumnRef) if is_no_column(column))
    variables = {*body.types, *body.aliases, *(each.name for each in routine.parameters)} - names
    is_numbered_alike = routine.language == "sql" or [*routine.parameters[: len(inputs)]] == inputs
    return (
        is_numbered_alike
        and all(param.number <= len(inputs) for param in find(query, Param))
        and all(names.intersection(path[: 1 + (path[:1] == [routine.name])]) for path in free)
        and variables.isdisjoint(path[0] for path in doubtful)
    )


def keys_given(routine: Routine, query: Block, needs: Collection[Need]) -> Placement | None:
    """If it gives shard keys, each found beside its own rows, as `my_tenant()` may."""
    stored = Lineage(query).stored(identity_of(query.outputs[0])) if query.outputs else None
    if stored is None or query.outputs[1:] or any(call.reaches for call in query.calls):
        return None
    source, name = stored
    table, limit = source.table, query.find(Limit)
    if not routine.returns_set:  # one row at most may match, of all the shards' rows
        primary = {name for name, column in table.columns.items() if column.in_primary_key}
        is_unique = primary and all(primary <= dict(need.equal).keys() for need in needs)
        if not is_unique or [*query.tables] != [source] or (limit and limit.offset):
            return None
    rows = query.distribution if routine.returns_set else query.body_distribution
    return table.placement if rows.spread and source.real_names.get(name) == table.key else None


def _type_name(source: TableSource, name: str) -> str | None:
    column = source.table.columns.get(source.real_names.get(name, ""))
    return column.declared_type[0] if column else None
