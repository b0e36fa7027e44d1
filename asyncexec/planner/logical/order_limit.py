"""ORDER BY and LIMIT, in the forms that the executor's own nodes can take."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from asyncexec.kernels.sorting import SortKey
from asyncexec.nodes.arguments import Arg
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.expressions import Ordering, OutputRef, Outputs, Param, fields_of
from asyncexec.planner.logical.operators import Limit
from asyncexec.planner.logical.tree import Expr
from asyncexec.sql.tree import strings
from asyncexec.values.types import INT64_RANGE, INTEGERS, PgType

_DESCENDING = {"SORTBY_DEFAULT": False, "SORTBY_ASC": False, "SORTBY_DESC": True}
_HOLDING = {"int2": ("int2", "int4", "int8"), "int4": ("int4", "int8"), "int8": ("int8",)}


class Slice(NamedTuple):
    rows: int | Arg | None
    offset: int | Arg

    @property
    def end(self) -> int | Arg | None:
        """How many rows it looks at, if one number or one argument tells."""
        if isinstance(self.rows, int) and isinstance(self.offset, int):
            return min(self.rows + self.offset, INT64_RANGE[1])
        return None if self.offset else self.rows


class _Computed(Exception):
    pass


def sort_positions(block: Block, more: Sequence[Expr] = ()) -> tuple[list[Expr], list[int]]:
    """The outputs and any other expression that is sorted by, and each key's place among them.

    `more` are further keys.
    """
    outputs, keys = Outputs(block.outputs), (*(item.value for item in block.order), *more)
    positions = [k.position if isinstance(k, OutputRef) else outputs.position(k) for k in keys]
    return outputs.values, positions


def sort_keys(block: Block, positions: Iterable[int]) -> tuple[SortKey, ...] | None:
    """None if a key has an operator of its own."""
    keys = [sort_key(item, f"c{at}") for item, at in zip(block.order, positions, strict=True)]
    return None if None in keys else tuple(filter(None, keys))


def sort_key(item: Ordering, column: str) -> SortKey | None:
    """None if it has an operator of its own."""
    by_operator = {"<": False, ">": True}.get(".".join(item.operator))
    descending = _DESCENDING.get(item.direction, by_operator)
    if descending is None:
        return None
    nulls = item.nulls.removeprefix("SORTBY_NULLS_")
    return SortKey(column, descending, descending if nulls == "DEFAULT" else nulls == "FIRST")


def plain_slice(limit: Limit | None, parameters: Sequence[PgType]) -> Slice | None:
    """None unless LIMIT and OFFSET are each absent, a whole number or a parameter."""

    def read(node: Expr | None) -> int | Arg | None:
        node = node and _without_idle_cast(node, parameters)
        constant = fields_of(node, "A_Const")
        if node is None or constant.get("isnull"):
            return None
        if isinstance(node, Param) and (pg_type := parameters[node.number - 1]).kind in INTEGERS:
            return Arg(node.number, pg_type)
        if "ival" in constant:
            text = str(constant["ival"].get("ival", 0))
        else:
            text = constant.get("fval", {}).get("fval", "")
        if not text.isdigit() or int(text) > INT64_RANGE[1]:
            raise _Computed
        return int(text)

    if limit is None:
        return Slice(None, 0)
    try:
        return None if limit.with_ties else Slice(read(limit.count), read(limit.offset) or 0)
    except _Computed:
        return None


def _without_idle_cast(node: Expr, parameters: Sequence[PgType]) -> Expr:
    """Without those that widen an integer. SQLAlchemy writes every limit as `$1::integer`."""
    cast = fields_of(node, "TypeCast")
    if not cast or "arrayBounds" in cast["typeName"]:
        return node
    inner = _without_idle_cast(cast["arg"], parameters)
    if isinstance(inner, Param):
        own = parameters[inner.number - 1].kind.value
    else:
        own = "int4" if "ival" in fields_of(inner, "A_Const") else ""
    return inner if strings(cast["typeName"]["names"])[-1] in _HOLDING.get(own, ()) else node
