"""With `isolated=True` every tenant sees all of a table that is only files."""

from asyncexec.errors import UnsupportedError
from asyncexec.planner.bound import Binding, TableSource, file_items, tables_in
from asyncexec.planner.context import Context
from asyncexec.planner.namespace import bound_column
from asyncexec.planner.pieces import Plan, new_query, piece_query
from asyncexec.sql.tree import Tree, transform


async def sent_to_tenants(
    context: Context, query: Tree, to_split: TableSource | None, plan: Plan
) -> Tree | None:
    """The query with those tables' rows sent. None if it reads only the table `to_split`."""
    if to_split is not None and list(tables_in(query)) == [to_split]:
        return None
    sent: dict[TableSource, Tree] = {}
    for hole in file_items(query):
        source, alias = hole["_value"], hole["_alias"]
        if source.table.relations:
            raise UnsupportedError(
                f'with isolated=True, the files of "{source.table.name}" are in no tenant, '
                "so only a query of that table alone can read them",
                hint=f"Name a tenant, as in tenant.{source.table.name}, to read its own rows; "
                "or connect with isolated=False.",
            )
        names = [name for name in source.names if name in source.used]
        values = [bound_column(Binding(source, name), alias, name) for name in names]
        piece = await plan(new_query(values, [{"Hole": hole}]))
        rows = piece_query(piece, names, context.new_alias("files"), sent=True)
        fields = {"subquery": {"SelectStmt": rows}, "alias": {"aliasname": alias}}
        sent[source] = {"RangeSubselect": fields | {"_source": source}}

    def replace(kind: str, fields: Tree) -> Tree | None:
        return sent.get(fields["_value"]) if isinstance(fields.get("_value"), TableSource) else None

    replaced: Tree = transform(query, replace)
    return replaced
