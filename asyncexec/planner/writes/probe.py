"""A write as a SELECT from its table, with RETURNING as the outputs and three clauses of ours:

`assignments` is an UPDATE's SET, `source` an INSERT's rows and `conflict` its ON CONFLICT.
"""

from collections.abc import Sequence
from typing import NamedTuple

from asyncexec.errors import UnsupportedError
from asyncexec.planner.bound import SHARD, Binding, TableSource
from asyncexec.planner.namespace import bound_column
from asyncexec.sql.tree import Tree, conjunction, select, string_nodes, strings, walk, without
from asyncexec.values.types import STRINGS

KINDS = frozenset({"InsertStmt", "UpdateStmt", "DeleteStmt", "CopyStmt"})
CLAUSES = ("assignments", "conflict")


class Write(NamedTuple):
    """In the `_write` note of the SELECT."""

    kind: str
    columns: Sequence[Tree] = ()  # of an INSERT, as written
    override: str = "OVERRIDING_NOT_SET"
    returning_options: Sequence[Tree] = ()
    converted: Sequence[str] = ()  # the columns to whose types the plan has cast their values


def probe_of(kind: str, fields: Tree) -> Tree:
    if any(each == "CurrentOfExpr" for each, _ in walk(fields)):
        raise UnsupportedError("there are no cursors for WHERE CURRENT OF", sqlstate="0A000")
    returning = fields.get("returningClause", {})
    write = Write(kind, fields.get("cols", ()), returning_options=returning.get("options", ()))
    if kind == "CopyStmt":
        columns = [{"ResTarget": {"name": name}} for name in strings(fields.get("attlist", ()))]
        write = Write(kind, columns, "OVERRIDING_SYSTEM_VALUE")
    conflict = fields.get("onConflictClause", {})
    if "targetList" in conflict:
        conflict = conflict | {"targetList": _one_by_one(conflict["targetList"])}
    others = fields.get("fromClause") or fields.get("usingClause", ())
    return select(
        withClause=fields.get("withClause"),
        fromClause=[{"RangeVar": fields["relation"] | {"_written": True}}, *others],
        whereClause=None if kind == "CopyStmt" else fields.get("whereClause"),
        targetList=returning.get("exprs"),
        assignments=_one_by_one(fields.get("targetList", ())),
        source=fields.get("selectStmt"),
        conflict=conflict,
        _write=write._replace(override=fields.get("override", write.override)),
    )


def inserted_names(write: Write, table: TableSource) -> list[str]:
    """With no list of columns, more than may be given values."""
    return [node["ResTarget"]["name"] for node in write.columns] or list(table.table.columns)


def value_rows(probe: Tree) -> list[list[Tree]] | None:
    """Those of an INSERT of a plain VALUES list, whose items each take their column's type."""
    source = probe.get("source", {}).get("SelectStmt", {})
    plain = {name for name in source if name[0] != "_"} == {"valuesLists", "op", "limitOption"}
    return [row["List"]["items"] for row in source["valuesLists"]] if plain else None


def routing_condition(probe: Tree, table: TableSource) -> Tree | None:
    """What is true of every row that an INSERT makes, so that the other shards are pruned."""
    rows, parts = value_rows(probe), []
    for position, name in enumerate(inserted_names(probe["_write"], table) if rows else ()):
        if rows and all(position < len(row) for row in rows) and routes_as_written(table, name):
            column = bound_column(Binding(table, name), table.alias, name)
            items = {"List": {"items": [row[position] for row in rows]}}
            test = {
                "kind": "AEXPR_IN",
                "name": string_nodes(["="]),
                "lexpr": column,
                "rexpr": items,
            }
            parts.append({"A_Expr": test})
    return conjunction(parts)


def routes_as_written(table: TableSource, name: str) -> bool:
    """Not a key that its column would round."""
    attribute = table.table.columns.get(name)
    if attribute is None or name != table.table.key:
        return name == SHARD and attribute is None
    exact = attribute.declared_type[1] < 0 and attribute.type.precision is None
    return exact or attribute.type.kind in STRINGS


def excluded_column(fields: Tree) -> list[Tree] | None:
    """What follows `excluded.` in a ColumnRef. It is ON CONFLICT's new row, which is not bound."""
    path = fields.get("fields", ())
    is_new_row = "_binding" not in fields and path[:1] == string_nodes(["excluded"])
    return path[1:] if is_new_row else None


def takes_the_new_value(assignment: Tree) -> bool:
    """Whether it is `a = excluded.a`."""
    column = excluded_column(assignment["val"].get("ColumnRef", {}))
    return column == string_nodes([assignment["name"]])


def _one_by_one(assignments: Sequence[Tree]) -> list[Tree]:
    """The parser repeats the right side of `(a, b) = …` for each column. Here it stands once."""
    found = []
    for fields in (node["ResTarget"] for node in assignments):
        if several := fields["val"].get("MultiAssignRef"):
            row = several["source"].get("RowExpr", {}).get("args", ())
            if len(row) == several["ncolumns"]:
                fields = fields | {"val": row[several["colno"] - 1]}
            elif several["colno"] > 1:
                fields = fields | {"val": {"MultiAssignRef": without(several, "source")}}
        found.append({"ResTarget": fields})
    return found
