"""Finds the places in a statement where a parameter means just what a literal does.

It looks only into the constructs that are listed here. So it leaves out ordinals, type modifiers,
the arguments by which the planner knows a function, and all that must match another expression.
"""

from collections.abc import Iterator
from typing import NamedTuple

from asyncexec.planner.logical.conditions import conjuncts
from asyncexec.planner.logical.expressions import fields_of
from asyncexec.sql.tree import Tree, is_node, strings, unwrap, walk

STATEMENTS = frozenset({"SelectStmt", "InsertStmt", "UpdateStmt", "DeleteStmt", "MergeStmt"})

# A divisor and a regular expression are left, since the planner reads them.
_OPERATORS = frozenset("= <> < <= > >= + - * || ~~ !~~ ~~* !~~* @> <@ BETWEEN".split()) | {
    "NOT BETWEEN"
}
_FUNCTIONS = frozenset({"lower", "upper"})
_COMMON = ("withClause", "whereClause", "fromClause")
_OPEN_FIELDS = {
    "SelectStmt": (*_COMMON, "valuesLists", "limitCount", "limitOffset"),
    "InsertStmt": (*_COMMON, "selectStmt", "onConflictClause"),
    "UpdateStmt": (*_COMMON, "targetList"),
    "DeleteStmt": (*_COMMON, "usingClause"),
    "MergeStmt": ("withClause", "sourceRelation", "joinCondition", "mergeWhenClauses"),
    "MergeWhenClause": ("condition", "targetList", "values"),
    "withClause": ("ctes",),
    "onConflictClause": ("targetList", "whereClause"),
    "CommonTableExpr": ("ctequery",),
    "JoinExpr": ("larg", "rarg", "quals"),
    "RangeSubselect": ("subquery",),
    "SubLink": ("testexpr", "subselect"),
    "ResTarget": ("val",),
    "List": ("items",),
    "BoolExpr": ("args",),
    "CoalesceExpr": ("args",),
    "CaseExpr": ("args", "defresult"),
    "CaseWhen": ("expr", "result"),
    "A_ArrayExpr": ("elements",),
}


class Positions(NamedTuple):
    """Each is the byte at which a literal starts."""

    operands: set[int]
    row_counts: set[int]  # of LIMIT and OFFSET, which take their parameters as bigint
    # Of a statement on one table alone: the column that each literal is equated with.
    equated: dict[int, str]
    fixed_columns: set[str]  # likewise, all that are equated with a literal or a parameter
    inserted: set[int]  # those that stand by themselves in the VALUES of a plain INSERT


def find_positions(statement: Tree) -> Positions:
    """In the parser's own tree."""
    found = Positions(set(), set(), {}, set(), set())
    kind, fields = unwrap(statement)
    if kind not in STATEMENTS:
        return found
    pending = [(kind, fields, "")]
    while pending:
        inner_kind, inner, name = pending.pop()
        if inner_kind == "A_Const":
            is_count = name in ("limitCount", "limitOffset")
            (found.row_counts if is_count else found.operands).add(inner.get("location", 0))
        else:
            pending += _children(inner_kind, inner)
    if sum(each == "RangeVar" for each, _ in walk(fields)) + ("relation" in fields) == 1:
        _note_direct_uses(fields, found)
    return found


def _children(kind: str, fields: Tree) -> Iterator[tuple[str, Tree, str]]:
    """Each with the name of the field that holds it."""
    for name in _open_fields(kind, fields):
        value = fields.get(name, [])
        for child in value if isinstance(value, list) else [value]:
            if is_node(child):
                # A cast would give its name to a column that has none.
                output = child.get("ResTarget", {})
                if "name" in output or "A_Const" not in output.get("val", ()):
                    yield *unwrap(child), name
            else:
                yield kind if name in ("larg", "rarg") else name, child, name


def _open_fields(kind: str, fields: Tree) -> tuple[str, ...]:
    if kind == "A_Expr":
        # Such a string is read once for each bound, as its type, whereas a parameter has only one.
        if "BETWEEN" in fields["kind"] and "sval" in fields["lexpr"].get("A_Const", ()):
            return ("rexpr",)
        return ("lexpr", "rexpr") if ".".join(strings(fields["name"])) in _OPERATORS else ()
    if kind == "FuncCall":
        return ("args",) if ".".join(strings(fields["funcname"])) in _FUNCTIONS else ()
    if kind == "TypeCast":
        return () if "typmods" in fields["typeName"] else ("arg",)
    if kind == "SelectStmt":
        return (*_OPEN_FIELDS[kind], "larg", "rarg", *_unmatched_clauses(fields))
    return _OPEN_FIELDS.get(kind, ())


def _unmatched_clauses(query: Tree) -> tuple[str, ...]:
    """Those in which no expression with a literal can be the same as a key."""
    groups = [*query.get("groupClause", ()), *query.get("distinctClause", ())]
    keys = [*groups, *(item["SortBy"]["node"] for item in query.get("sortClause", ()))]
    if _has_a_literal(
        [key for key in keys if "A_Const" not in key] + query.get("windowClause", [])
    ):
        return ()
    if not groups:
        return "targetList", "havingClause"
    return () if _has_a_literal(query.get("targetList")) else ("havingClause",)


def _has_a_literal(root: object) -> bool:
    return any(kind == "A_Const" for kind, _ in walk(root))


def _note_direct_uses(statement: Tree, found: Positions) -> None:
    if "relation" in statement:
        rows = statement.get("selectStmt", {}).get("SelectStmt", {}).get("valuesLists", ())
        for item in (item for row in rows for item in row["List"]["items"]):
            if constant := _uncast(item).get("A_Const"):
                found.inserted.add(constant["location"])
    items = statement.get("fromClause") or statement.get("usingClause", ())
    tables = [item.get("RangeVar") for item in items] + [statement.get("relation")] * (not items)
    if len(tables) != 1 or tables[0] is None or "colnames" in tables[0].get("alias", ()):
        return
    for condition in conjuncts(statement.get("whereClause")):
        test = fields_of(condition, "A_Expr")
        if test.get("kind") != "AEXPR_OP" or strings(test["name"]) != ["="] or "lexpr" not in test:
            continue
        for column, value in ((test["lexpr"], test["rexpr"]), (test["rexpr"], test["lexpr"])):
            last, value = column.get("ColumnRef", {}).get("fields", [{}])[-1], _uncast(value)
            if "String" in last and value.keys() & {"A_Const", "ParamRef"}:
                found.fixed_columns.add(name := last["String"]["sval"])
                if "A_Const" in value:
                    found.equated[value["A_Const"]["location"]] = name


def _uncast(node: Tree) -> Tree:
    """A string is read as the type that it is cast to, whereas casting a number can fail."""
    inner: Tree = node.get("TypeCast", {}).get("arg", {})
    return inner if "sval" in inner.get("A_Const", ()) else node
