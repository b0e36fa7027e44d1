"""Writes a call as a subquery, so that the planner can bring it the rows that it reads.

All here are parse trees, whose parameters are the function's.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence

from asyncexec.catalog.routines import Parameter, Routine
from asyncexec.planner.bind.needs import Need
from asyncexec.planner.bind.shapes import Shape
from asyncexec.planner.logical.conditions import conjunction, equals
from asyncexec.planner.logical.expressions import expression
from asyncexec.sql import names, quote, tree
from asyncexec.sql.parse import parse
from asyncexec.sql.tree import Tree, column, integer, string_nodes, strings, target

_RESULT = "result of a function"


def can_stand_in(routine: Routine, shape: Shape, *, in_from: bool) -> bool:
    """Whether the caller, running its query, would get what the function gives."""
    as_the_caller = routine.may_be_called and not (routine.runs_as_another or routine.has_settings)
    columns = _columns(routine) if in_from else [routine.result] * (not routine.outputs[1:])
    typed = all(each and not each.is_pseudo for each in (*routine.inputs, *columns))
    fits = len(columns) == len(shape.types) and (in_from or not routine.fields)
    is_plain = routine.kind == "f" and not routine.has_rival and routine.returns_set == in_from
    return as_the_caller and typed and fits and is_plain


def as_a_value(routine: Routine, shape: Shape, query: Tree) -> Tree:
    assert routine.result is not None
    value = _subquery("EXPR_SUBLINK", query if shape.has_one_row else _first_row(query))
    found = shape.types[0]
    if shape.passes_through:
        value, found = expression(f"CAST($1 AS {shape.passes_through})", value), None
    value = _converted(value, found, routine.result)
    if (given := _all_given(routine)) is None:
        return value
    return expression("CASE WHEN $1 THEN $2 END", given, value)


def as_rows(routine: Routine, shape: Shape, query: Tree, alias: str) -> Tree:
    """The fields of a SelectStmt. `alias` is the name of a column that has none."""
    inner = [f"c{position}" for position in range(len(shape.types))]
    targets = [
        target(_converted(column(_RESULT, name), found, wanted), wanted.name or alias)
        for name, found, wanted in zip(inner, shape.types, _columns(routine), strict=True)
    ]
    named = {"aliasname": _RESULT, "colnames": string_nodes(inner)}
    rows = {"RangeSubselect": {"subquery": {"SelectStmt": query}, "alias": named}}
    return tree.select(targetList=targets, fromClause=[rows], whereClause=_all_given(routine))


def with_other_aliases(query: Tree, taken: Collection[str], routine: Routine) -> Tree | None:
    """So that none hides one of the caller's. None if that cannot be done."""
    parameters = {routine.name, *(parameter.name for parameter in routine.inputs)}
    own = {alias for kind, fields in tree.walk(query) if (alias := _alias_of(kind, fields))}
    clashing = own.intersection(taken)
    for kind, fields in tree.walk(query):
        path = strings(p for p in fields["fields"] if "String" in p) if kind == "ColumnRef" else []
        is_star = kind == "ColumnRef" and names.is_star({kind: fields})
        if path and is_star and path[0] in parameters - own:
            return None
        if not clashing.isdisjoint(path if len(path) + is_star != 2 else ()):
            return None
        if kind == "RangeFunction" and "alias" not in fields and taken:
            return None
    if clashing & parameters or "lockedRels" in repr(query):
        return None

    def new(alias: str) -> str:
        longer = (f"{alias[:40]}_{number}" for number in range(2, len(taken) + len(own) + 3))
        return next(name for name in longer if name not in taken and name not in own)

    def rename(kind: str, fields: Tree) -> Tree | None:
        if (alias := _alias_of(kind, fields)) in clashing:
            named = fields.get("alias", {}) | {"aliasname": new(alias)}
            return {kind: tree.transform(fields | {"alias": named}, rename)}
        if kind == "ColumnRef" and len(path := fields["fields"]) == 2:
            [first] = strings(path[:1])
            return (
                {kind: {"fields": [*string_nodes([new(first)]), path[1]]}}
                if first in clashing
                else None
            )
        return None

    renamed: Tree = tree.transform(query, rename)
    return renamed


def beside_its_rows(needs: Sequence[Need], alias: str, calls: Sequence[str], anywhere: str) -> Tree:
    """Calls the function on the shard that has the rows which it needs.

    If no shard has any, then any shard gives the same. `calls` are names that stand for the call
    beside a row of each need's table, and `anywhere` for the call in that last case.
    """
    cases = []
    for need, call in zip(needs, calls, strict=True):
        table = ".".join(map(quote.identifier, need.path))
        rows = parse(f"SELECT FROM {table} AS {quote.identifier(alias)}")[0]["SelectStmt"]
        tests = [equals(column(alias, name), json.loads(value)) for name, value in need.equal]
        rows |= {"whereClause": conjunction(tests)} if tests else {}
        result = _subquery(
            "EXPR_SUBLINK", _first_row(rows | {"targetList": [target(column(call), "result")]})
        )
        cases.append({"CaseWhen": {"expr": _subquery("EXISTS_SUBLINK", rows), "result": result}})
    # To estimate a condition, a server calls the stable functions in it, but not in its subqueries.
    alone = tree.select(targetList=[target(column(anywhere), "result")])
    return {"CaseExpr": {"args": cases, "defresult": _subquery("EXPR_SUBLINK", alone)}}


def _alias_of(kind: str, fields: Tree) -> str:
    is_item = kind.startswith("Range") or kind == "JoinExpr"
    return str(fields.get("alias", {}).get("aliasname") or fields.get("relname", "")) * is_item


def _columns(routine: Routine) -> list[Parameter]:
    return routine.outputs or [*filter(None, [routine.result])]


def _all_given(routine: Routine) -> Tree | None:
    """What must hold for a strict function to be run."""
    inputs = [{"ParamRef": {"number": number + 1}} for number in range(len(routine.inputs))]
    if not (routine.is_strict and inputs):
        return None
    count = {"FuncCall": expression("pg_catalog.num_nulls()")["FuncCall"] | {"args": inputs}}
    return equals(count, integer(0))


def _converted(value: Tree, found: str | None, wanted: Parameter) -> Tree:
    """A column keeps its modifier, which a function's result does not have."""
    is_same = found == wanted.type_name and found not in ("numeric", "varchar", "bpchar")
    return value if is_same else expression(f"CAST($1 AS {wanted.type_sql})", value)


def _first_row(query: Tree) -> Tree:
    if "limitCount" not in query:
        return query | {"limitCount": integer(1), "limitOption": "LIMIT_OPTION_COUNT"}
    if query["limitCount"] == integer(1) and query["limitOption"] == "LIMIT_OPTION_COUNT":
        return query
    rows = {"RangeSubselect": {"subquery": {"SelectStmt": query}, "alias": {"aliasname": _RESULT}}}
    everything = target({"ColumnRef": {"fields": [{"A_Star": {}}]}})
    return _first_row(tree.select(targetList=[everything], fromClause=[rows]))


def _subquery(form: str, query: Tree) -> Tree:
    return {"SubLink": {"subLinkType": form, "subselect": {"SelectStmt": query}}}
