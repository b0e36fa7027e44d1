"""Writes a client's catalog query again, over the overlay."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from asyncexec.server.schema.catalogs.measures import SEQUENCE_DATA
from asyncexec.server.schema.catalogs.overlay import FUNCTIONS, OF_A_REGCLASS, Overlay
from asyncexec.server.schema.catalogs.queries import system_name
from asyncexec.server.schema.catalogs.system import Name, SystemRelation
from asyncexec.sql.deparse import Holes, deparse
from asyncexec.sql.names import target_name
from asyncexec.sql.parse import parse
from asyncexec.sql.quote import identifier
from asyncexec.sql.relations import table_references
from asyncexec.sql.tree import Tree, column, select, strings, target, transform, unwrap, walk

_VALUE_FUNCTIONS = {
    "SVFOP_CURRENT_CATALOG": "current_database",
    "SVFOP_CURRENT_SCHEMA": "current_schema",
}
_REGCLASS = {"names": [{"String": {"sval": "regclass"}}], "typemod": -1}
_GIVE_TEXT = frozenset({"format", "concat", "concat_ws", "quote_ident", "text", "varchar"})


class Rewriter:
    """Puts a subquery in place of each catalog that differs, and of each view of one."""

    def __init__(self, overlay: Overlay, relations: Mapping[Name, SystemRelation]) -> None:
        self.overlay = overlay
        self.relations = relations

    def statement(self, tree: Tree) -> str | None:
        """None if the query is right as it is."""
        return _Statement(self, tree).rewritten()


class _Statement:
    """The client's query, or a view's. What is put in is text, in the holes of its tree."""

    def __init__(self, rewriter: Rewriter, tree: Tree) -> None:
        self._rewriter = rewriter
        self._overlay = rewriter.overlay
        self._tree = tree
        self._holes = Holes()
        self._words = {fields.get("sval", "") for kind, fields in walk(tree) if kind == "String"}
        self._references = {id(fields) for fields in table_references(tree)}
        names = {*filter(None, map(system_name, table_references(tree)))}
        self._sources = {name: sql for name in names if (sql := self._source(name))}

    def rewritten(self) -> str | None:
        tree = transform(self._tree, self._replace)
        return None if tree == self._tree else self._text(tree)

    def _source(self, name: Name) -> str | None:
        if (relation := self._rewriter.relations.get(name)) is None:
            return None
        if name[0] == "pg_catalog":
            if sql := self._overlay.catalog(name[1], relation.columns, self._words):
                return sql
        if relation.query and (sql := self._rewriter.statement(relation.query)):
            return f"SELECT * FROM ({sql}) AS own ({', '.join(map(identifier, relation.columns))})"
        return None

    def _replace(self, kind: str, fields: Tree) -> Tree | None:
        if kind == "RangeVar" and id(fields) in self._references:
            name = system_name(fields)
            if name and (sql := self._sources.get(name)):
                alias = fields.get("alias", {"aliasname": name[1]})
                hole = self._holes.name(f"({sql})")
                return {kind: {"relname": hole, "inh": True, "relpersistence": "p", "alias": alias}}
        elif kind == "ColumnRef" and len(path := fields["fields"]) == 3:
            if tuple(strings(path[:2])) in self._sources:
                return {kind: {"fields": path[1:]}}
        elif kind == "ResTarget" and "name" not in fields and "val" in fields:
            value = transform(fields["val"], self._replace)
            return target(value, None if value == fields["val"] else target_name(fields))
        elif kind == "RangeFunction":
            return self._function_in_from(fields)
        elif kind == "FuncCall":
            return self._call(fields)
        elif kind == "SQLValueFunction" and fields["op"] in _VALUE_FUNCTIONS:
            return self._hole(self._overlay.call(_VALUE_FUNCTIONS[fields["op"]], (), ""))
        elif kind == "TypeCast" and _is_regclass(fields["typeName"]):
            return self._regclass(fields)
        elif kind == "TypeCast" and _gives_text({kind: fields}):
            if (inner := fields["arg"].get("TypeCast")) and _is_regclass(inner["typeName"]):
                return self._cast(fields, self._overlay.name_of)
        return None

    def _call(self, fields: Tree) -> Tree | None:
        *schema, name = strings(fields["funcname"])
        if schema not in ([], ["pg_catalog"]) or name not in FUNCTIONS:
            return None
        args = fields.get("args", [])
        if name in OF_A_REGCLASS and args:  # it may name a table that the home lacks
            args = [{"TypeCast": {"arg": args[0], "typeName": _REGCLASS}}, *args[1:]]
        args = transform(args, self._replace)
        if name == "pg_get_expr":
            is_text = self._overlay.prints_defaults and args and _column_name(args[0]) == "adbin"
            return args[0] if is_text else None
        texts = [self._expression(arg) for arg in args]
        original = f"pg_catalog.{identifier(name)}({', '.join(texts)})"
        sql = self._overlay.call(name, texts, original)
        return None if sql == original else self._hole(sql)

    def _function_in_from(self, fields: Tree) -> Tree | None:
        """A hole is no function, so a call that has become one is selected by a subquery."""
        if len(fields["functions"]) > 1 or fields.get("ordinality"):
            return None
        call = fields["functions"][0]["List"]["items"][0]
        value, name = transform(call, self._replace), target_name({"val": call})
        alias, args = fields.get("alias", {"aliasname": name}), unwrap(call)[1].get("args", [])
        if name == SEQUENCE_DATA and len(args) == 1:
            if (sql := self._overlay.sequence_data(self._expression(args[0]))) is None:
                return None
            [query] = parse(sql, generated=True)
        elif "ColumnRef" in value and name is not None:
            query = {"SelectStmt": select(targetList=[target(value, alias["aliasname"])])}
        else:
            return None
        return {"RangeSubselect": {"lateral": True, "subquery": query, "alias": alias}}

    def _regclass(self, fields: Tree) -> Tree | None:
        arg = fields["arg"]
        if (text := arg.get("A_Const", {}).get("sval", {}).get("sval")) is not None:
            own = {"A_Const": {"sval": {"sval": self._overlay.relation_named(text)}}}
            return {"TypeCast": fields | {"arg": own}}
        return self._cast(fields, self._overlay.relation_named_by) if _gives_text(arg) else None

    def _cast(self, fields: Tree, change: Callable[[str], str | None]) -> Tree:
        arg = transform(fields["arg"], self._replace)
        return {"TypeCast": fields | {"arg": self._hole(change(self._expression(arg))) or arg}}

    def _hole(self, sql: str | None) -> Tree | None:
        return None if sql is None else column(self._holes.name(f"({sql})"))

    def _expression(self, tree: Tree) -> str:
        return self._text({"SelectStmt": select(targetList=[target(tree)])}).removeprefix("SELECT ")

    def _text(self, tree: Tree) -> str:
        return deparse(tree, self._holes).fill(str)


def _column_name(value: Tree) -> str | None:
    path = value.get("ColumnRef", {}).get("fields", [{}])
    name: str | None = path[-1].get("String", {}).get("sval")
    return name


def _is_regclass(type_name: Tree) -> bool:
    return strings(type_name["names"])[-1] == "regclass" and "arrayBounds" not in type_name


def _gives_text(value: Tree) -> bool:
    """As opposed to an OID, whose cast cannot fail."""
    kind, fields = unwrap(value)
    if kind == "A_Expr":
        return strings(fields["name"])[-1] == "||"
    if kind == "TypeCast":
        return strings(fields["typeName"]["names"])[-1] in _GIVE_TEXT
    return kind == "FuncCall" and strings(fields["funcname"])[-1] in _GIVE_TEXT
