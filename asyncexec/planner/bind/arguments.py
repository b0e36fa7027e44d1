"""Puts a call's arguments in the place of its function's parameters, in a part of its body."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

from asyncexec.catalog.routines import Parameter, Routine
from asyncexec.planner.bind.namespace import Namespace, use
from asyncexec.planner.bind.needs import is_no_column
from asyncexec.planner.bind.overloads import type_name_of
from asyncexec.planner.logical.expressions import Call, ColumnRef, expression, identity_of
from asyncexec.planner.logical.plan import calls_in, outer_terms, own_calls
from asyncexec.planner.logical.relations import Leaf
from asyncexec.planner.logical.sources import WHOLE_ROW, Binding
from asyncexec.planner.logical.tree import Expr, contains, find, transform
from asyncexec.sql.parse import parse
from asyncexec.sql.tree import Tree, string_nodes, strings

# An implicit cast to one of these may change a key's value.
_INEXACT = frozenset({"float4", "float8", "oid", "name", "bpchar"})


@dataclass(frozen=True)
class Arguments:
    routine: Routine
    value: Callable[[int], Expr | None]  # of an input, bound; None if it is not known
    only_keys: bool = False  # they are to be compared, so a cast that keeps a value is left out
    made_up: Callable[[str, Namespace], Expr | None] | None = None  # what such a name stands for

    def in_place_of(self, kind: str, fields: Tree, space: Namespace) -> Expr | None:
        """None unless the node is a parameter, or a field of one."""
        if kind == "ParamRef":
            return self._input(fields.get("number", 0) - 1, [])
        parts = fields.get("fields") or fields.get("indirection") or ()
        if not all("String" in part for part in parts):
            return None
        if kind == "A_Indirection" and "ParamRef" in fields["arg"]:
            return self._input(fields["arg"]["ParamRef"].get("number", 0) - 1, strings(parts))
        if kind != "ColumnRef":
            return None
        path, names = strings(parts), [parameter.name for parameter in self.routine.inputs]
        if value := self.made_up and self.made_up(path[0], space):
            return value
        found = space.resolve(path)
        if isinstance(found, ColumnRef) and not is_no_column(found):
            return None
        name, *rest = path[1:] if path[1:] and path[0] not in names else path
        return self._input(names.index(name), rest) if name in names else None

    def _input(self, position: int, path: list[str]) -> Expr:
        parameter, value = self.routine.inputs[position], self.value(position)
        if value is None:
            return expression("(SELECT)")  # which equals nothing that is known
        term = identity_of(value)
        if term and path and term[1] == WHOLE_ROW and path[0] in term[0].names:
            source, name, path = term[0], path[0], path[1:]
            value = ColumnRef(use(Binding(source, name)), (source.alias, name))
        elif not (parameter.is_pseudo or self._needs_no_cast(parameter, value)):
            value = expression(f"CAST($1 AS {parameter.type_sql})", value)
        return (
            {"A_Indirection": {"arg": value, "indirection": string_nodes(path)}} if path else value
        )

    def _needs_no_cast(self, parameter: Parameter, value: Expr) -> bool:
        if self.only_keys:
            return parameter.base_type_name not in _INEXACT
        return type_name_of(value) == parameter.type_name


def default_of(routine: Routine, position: int) -> Tree | None:
    first = len(routine.inputs) - routine.optional
    if position < first or not routine.takes_its_inputs or routine.inputs[position].mode == "v":
        return None
    targets = parse(f"SELECT {routine.defaults}", generated=True)[0]["SelectStmt"]["targetList"]
    default: Tree = targets[position - first]["ResTarget"]["val"]
    return default


def can_be_moved(value: Expr, space: Namespace) -> bool:
    """Whether it means the same inside a subquery, however often that computes it."""
    if any(call.volatile for call in calls_in(value)) or not all(map(_stays, own_calls(value))):
        return False
    inner = {leaf.alias for leaf in find(value, Leaf)}
    for column in _outer_columns(value):
        item = space.find_item([column.source.alias])
        is_seen = item is not None and item.source is column.source
        is_sure = column.binding.rivals in ((), (column.source,)) and not column.star
        if not (is_seen and is_sure) or column.source.alias in inner:
            return False
    return True


def with_aliases(value: Expr) -> Expr:
    """So that no column of a subquery that it is moved into can be taken for one of its own."""
    outer = {*_outer_columns(value)}

    def qualify(node: Expr) -> Expr | None:
        if not (isinstance(node, ColumnRef) and node in outer):
            return None
        return replace(node, path=(node.source.alias, node.name))

    return transform(value, qualify)


def aliases_in(values: Collection[Any]) -> set[str]:
    return {column.source.alias for value in values for column in _outer_columns(value)}


def _outer_columns(value: Expr) -> list[ColumnRef]:
    terms = {*outer_terms(value)}
    return [column for column in find(value, ColumnRef) if column.term in terms]


def _stays(call: Call) -> bool:
    """An aggregate stays its query's as long as it uses one of that query's columns."""
    return not (call.window or call.returns_set) and (
        call.aggregate_of is None or contains(call, ColumnRef)
    )
