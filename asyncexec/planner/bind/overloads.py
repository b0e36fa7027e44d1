"""Which of a name's overloads a call may mean, and which argument each input then gets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from asyncexec.catalog.routines import Routine
from asyncexec.planner.logical.expressions import Param, fields_of, identity_of, is_untyped, parsed
from asyncexec.planner.logical.sources import WHOLE_ROW, TableSource
from asyncexec.planner.logical.tree import Expr
from asyncexec.sql.tree import Tree, strings

_UNTYPED = "unknown"


def candidates(routines: Sequence[Routine], call: Tree) -> list[Routine]:
    """`call` is the bound fields of a FuncCall. Where types would tell, all that fit are kept."""
    fitting = {r: given for r in routines if (given := arguments_for(r, call)) is not None}
    exact = [
        routine
        for routine, given in fitting.items()
        if all(
            type_name_of(value) in (_UNTYPED, routine.inputs[position].type_name)
            for position, value in given.items()
        )
    ]
    # A bare string is taken for text, if that is on offer.
    as_text = [
        routine
        for routine in exact
        if all(
            routine.inputs[position].type_name == "text"
            for position, value in fitting[routine].items()
            if type_name_of(value) == _UNTYPED
        )
    ]
    return as_text or exact or [*fitting] or [r for r in routines if not r.has_rival]


def arguments_for(routine: Routine, call: Tree) -> dict[int, Any] | None:
    """By the positions of its inputs; None if they do not fit.

    An input is left out if it takes its default, or gathers several arguments.
    """
    inputs, args = routine.inputs, call.get("args", ())
    if not routine.takes_its_inputs:
        return {}
    names = [parameter.name for parameter in inputs]
    gathers = bool(inputs) and inputs[-1].mode == "v" and not call.get("func_variadic")
    given = {}
    for position, arg in enumerate(args):
        if named := fields_of(arg, "NamedArgExpr"):
            if named["name"] not in names:
                return None
            position, arg = names.index(named["name"]), named["arg"]
        given[min(position, len(inputs) - 1) if gathers else position] = arg
    required = range(len(inputs) - routine.optional)
    if not {*required} <= given.keys() <= {*range(len(inputs))}:
        return None
    if gathers:
        given.pop(len(inputs) - 1, None)
    return given


def type_name_of(value: Expr) -> str | None:
    """Where that is plain to see."""
    kind, fields = parsed(value)
    if (term := identity_of(value)) and isinstance(source := term[0], TableSource):
        column = source.table.columns.get(source.real_names.get(term[1], ""))
        whole = source.table.name if term[1] == WHOLE_ROW else None
        return column.declared_type[0] if column else whole
    if kind == "TypeCast" and "arrayBounds" not in fields["typeName"]:
        return strings(fields["typeName"]["names"])[-1]
    if kind == "A_Const" and "ival" in fields:
        return "int4"
    return _UNTYPED if is_untyped(value) or isinstance(value, Param) else None
