"""What the shards leave to do becomes nodes, if their kernels agree with PostgreSQL on it."""

from collections.abc import Sequence

from asyncexec.errors import DataError, PlanError, UnsupportedError
from asyncexec.kernels.casts import NUMBERS
from asyncexec.nodes.aggregate import Aggregate
from asyncexec.nodes.arguments import Arg
from asyncexec.nodes.base import Node
from asyncexec.nodes.filter import Filter
from asyncexec.nodes.project import Project
from asyncexec.nodes.sort import Sort
from asyncexec.planner.bound import Param, binding_of, resolved
from asyncexec.planner.context import Context, numbered
from asyncexec.planner.endings import ended, plain_slice, sort_keys, sort_positions
from asyncexec.planner.rules.split_aggregates import SELF_MERGING
from asyncexec.planner.writer import Piece
from asyncexec.sql.deparse import deparse_expression
from asyncexec.sql.tree import Tree, column, strings, transform, walk
from asyncexec.values.types import STRINGS, Kind

_ORDERINGS = frozenset({"<", "<=", ">", ">=", "BETWEEN", "NOT BETWEEN"})
_MERGES_ITSELF = SELF_MERGING | {"sum"}


class _NeedsAServer(Exception):
    pass


async def finish_here(context: Context, piece: Piece, finish: Tree) -> Piece | None:
    if not context.allows("finish_here") or finish["_block"].windowed:
        return None
    try:
        node = _Compiler(context, finish).compile(piece)
        # A run on no rows asks no server, and has each kernel refuse what it cannot do exactly.
        return Piece(node, numbered(await context.try_out(node)))
    except (_NeedsAServer, UnsupportedError, PlanError, DataError):
        return None


class _Compiler:
    def __init__(self, context: Context, finish: Tree) -> None:
        self._context = context
        self._finish = finish
        self._calls: dict[tuple[str, str, bool], str] = {}
        self._args = [
            Arg(n, t) if t.kind in (*NUMBERS, Kind.BOOL, Kind.TEXT) else None
            for n, t in enumerate(context.parameters, 1)
        ]

    def compile(self, piece: Piece) -> Node:
        node, inputs = piece.node, [column.name for column in piece.columns]
        finish = self._finish
        width = len(finish["_block"].names)
        values, positions = sort_positions(finish)
        keys, wanted = sort_keys(finish, positions), plain_slice(finish, self._context.parameters)
        distinct = finish.get("distinctClause")
        if keys is None or wanted is None or (distinct and distinct[0]):
            raise _NeedsAServer
        if any(_may_be_local_text(values[position]) for position in positions):
            raise _NeedsAServer
        columns = {f"c{i}": self._text(value) for i, value in enumerate(values)}
        having = self._text(finish["havingClause"]) if "havingClause" in finish else None
        if finish["_block"].aggregated:
            node = self._aggregate(
                node, [_name(resolved(i, finish)) for i in finish.get("groupClause", ())]
            )
        if having is not None:
            node = Filter(node, having, self._args)
        if (
            finish["_block"].aggregated
            or list(columns.values()) != inputs
            or list(columns) != inputs
        ):
            node = Project(node, columns, self._args)
        if distinct:
            node = Aggregate(node, list(columns))
        if keys:
            node = Sort(node, list(map(str, keys)))
        return ended(node, wanted, width, len(values))

    def _aggregate(self, node: Node, groups: Sequence[str]) -> Node:
        groups = list(dict.fromkeys(groups))
        distinct = {name for _, name, is_distinct in self._calls if is_distinct}
        if not distinct:
            return Aggregate(
                node, groups, {new: (f, name) for (f, name, _), new in self._calls.items()}
            )
        plain = {
            new: (f, name) for (f, name, is_distinct), new in self._calls.items() if not is_distinct
        }
        if len(distinct) > 1 or not all(f in _MERGES_ITSELF for f, _ in plain.values()):
            raise _NeedsAServer
        node = Aggregate(node, list(dict.fromkeys([*groups, *distinct])), plain)
        return Aggregate(
            node,
            groups,
            {new: (f, name if d else new) for (f, name, d), new in self._calls.items()},
        )

    def _text(self, value: Tree) -> str:
        def localise(kind: str, fields: Tree) -> Tree | None:
            if kind == "ColumnRef":
                return column(_name({kind: fields}))
            if "_aggregate_of" in fields:
                if "_merges" not in fields:
                    raise _NeedsAServer
                call = (
                    strings(fields["funcname"])[-1],
                    _name(fields["args"][0]),
                    "agg_distinct" in fields,
                )
                return column(self._calls.setdefault(call, f"a{len(self._calls)}"))
            if kind == "SubLink" or fields.get("_opaque") or _compares_local_text(kind, fields):
                raise _NeedsAServer
            return None

        def write(held: object) -> str:
            if not isinstance(held, Param) or self._args[held.number - 1] is None:
                raise _NeedsAServer
            return f"${held.number}"

        return deparse_expression(transform(value, localise)).fill(write)


def _name(node: Tree) -> str:
    if (binding := binding_of(node)) is None:
        raise _NeedsAServer
    return binding.name


def _may_be_local_text(value: Tree) -> bool:
    """Text that is made here has no collation, where a server would give it the database's."""
    return any(
        ("sval" in fields and kind == "A_Const")
        or kind == "Hole"
        or (kind == "TypeCast" and strings(fields["typeName"]["names"])[-1] in STRINGS)
        or (kind == "A_Expr" and strings(fields["name"]) == ["||"])
        for kind, fields in walk(value, lambda _, fields: "_aggregate_of" not in fields)
    )


def _compares_local_text(kind: str, fields: Tree) -> bool:
    ordering = kind == "A_Expr" and strings(fields["name"])[-1] in _ORDERINGS
    return (
        ordering
        and _may_be_local_text(fields.get("lexpr", {}))
        and _may_be_local_text(fields["rexpr"])
    )
