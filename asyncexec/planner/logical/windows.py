"""The window of a call, with any named one that it builds on written out."""

from collections.abc import Sequence
from typing import NamedTuple

from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.expressions import Call, Ordering, expression
from asyncexec.planner.logical.operators import Window
from asyncexec.planner.logical.tree import Expr
from asyncexec.sql.tree import Tree, string_nodes, strings, without

_HAS_FRAME = 0x1  # in frameOptions


class WindowSpec(NamedTuple):
    partition: tuple[Expr, ...]
    order: tuple[Ordering, ...]
    frame: Tree  # the parser's fields, among which are those of the frame


def window_of(call: Call, block: Block) -> WindowSpec:
    """For a statement that a server has accepted."""
    assert call.window is not None
    window = spelt_out(call.window, block)
    order = (item["SortBy"] for item in window.get("orderClause", ()))
    return WindowSpec((*window.get("partitionClause", ()),), (*map(_ordering, order),), window)


def spelt_out(window: Tree, block: Block) -> Tree:
    """With no reference to a named one. A name that is wrong stays, for a server to refuse."""
    operator = block.find(Window)
    definitions = [each["WindowDef"] for each in operator.definitions] if operator else []
    for base in reversed(definitions):
        if window.get("name") == base["name"]:
            window = without(base, "name")
        elif window.get("refname") == base["name"]:
            inherited = {"refname", "partitionClause", "orderClause"} & base.keys()
            if inherited & window.keys() - {"refname"} or base["frameOptions"] & _HAS_FRAME:
                break
            window = without(window, "refname") | {part: base[part] for part in inherited}
    return window


def over(function: str, partition: Sequence[Expr], order: Sequence[Ordering]) -> Call:
    """A call of a window function that has no arguments."""
    fields = expression(f"{function}() OVER ()")["FuncCall"]
    clauses = {"partitionClause": [*partition], "orderClause": [*map(_sort_by, order)]}
    window = fields["over"] | {name: items for name, items in clauses.items() if items}
    return Call("FuncCall", fields | {"over": window})


def function_of(call: Call) -> str:
    """Its name, without the schema of PostgreSQL's own functions."""
    return ".".join(strings(call.fields.get("funcname", ()))).removeprefix("pg_catalog.")


def _sort_by(item: Ordering) -> Tree:
    fields = {"node": item.value, "sortby_dir": item.direction, "sortby_nulls": item.nulls}
    return {"SortBy": fields | ({"useOp": string_nodes(item.operator)} if item.operator else {})}


def _ordering(item: Tree) -> Ordering:
    operator = (*strings(item.get("useOp", ())),)
    return Ordering(item["node"], item["sortby_dir"], item["sortby_nulls"], operator)
