"""A table whose rows are read first, and sent to wherever the rest of a statement runs."""

from collections.abc import Sequence

from asyncexec.errors import UnsupportedError
from asyncexec.planner.bound import Binding, TableSource
from asyncexec.planner.context import Context
from asyncexec.planner.namespace import bound_column
from asyncexec.planner.pieces import Plan, new_query, piece_query
from asyncexec.planner.type_names import can_be_sent
from asyncexec.sql.tree import Tree, transform, walk


async def sent_query(context: Context, query: Tree, names: Sequence[str], plan: Plan) -> Tree:
    """A query that any shard can run, and that gives the same rows."""
    piece = await plan(query)
    for column in piece.columns:
        if not can_be_sent(column.type):
            raise UnsupportedError(f"a value of type {column.type} cannot be sent to a server")
    return piece_query(context.sharing.share(piece), names, context.new_alias("sent"), sent=True)


async def with_tables_sent(
    context: Context, query: Tree, holes: Sequence[tuple[Tree, Sequence[Tree]]], plan: Plan
) -> Tree:
    """`holes` are the fields of some of its tables, each with conditions that may narrow it."""
    sent: dict[TableSource, Tree] = {}
    for hole, filters in holes:
        source, alias = hole["_value"], hole["_alias"]
        names = [name for name in source.names if name in source.used]
        names += sorted(source.used - {*names})
        values = [bound_column(Binding(source, name), alias, name) for name in names]
        rows = await sent_query(context, new_query(values, [{"Hole": hole}], filters), names, plan)
        fields = {"subquery": {"SelectStmt": rows}, "alias": {"aliasname": alias}}
        sent[source] = {"RangeSubselect": fields | {"_source": source}}

    def replace(kind: str, fields: Tree) -> Tree | None:
        return sent.get(fields["_value"]) if isinstance(fields.get("_value"), TableSource) else None

    return with_bodies_noted(transform(query, replace))


def with_bodies_noted(query: Tree) -> Tree:
    """After a rewriting: each common table expression is told of its new body."""
    for kind, fields in walk(query):
        if kind == "CommonTableExpr":
            fields["_cte"].body = fields["ctequery"]["SelectStmt"]
    return query
