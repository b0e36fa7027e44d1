"""Trees to SQL text.

libpg_query's deparser loses parentheses and recurses without a guard. So each compound operand is
written by itself and put back in parentheses, and the whole is parsed again and compared.
"""

import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import postgast
from postgast import pg_query_pb2

from asyncexec.errors import Option, Phrase, PlanError, UnsupportedError
from asyncexec.runtime.time_slices import checkpoint, in_thread, paced
from asyncexec.sql import quote
from asyncexec.sql.parse import parse
from asyncexec.sql.tree import (
    Tree,
    column,
    is_node,
    select,
    string_nodes,
    target,
    transform,
    unwrap,
    without,
)

# No user's text can contain it, so a marker in the output is always one of ours.
_MARK = f"m{secrets.token_hex(8)}"
_HOLE = re.compile(rf"{_MARK}h(\d+)")
_ROWS = re.compile(rf"{_MARK}r(\d+)")
_PIECE = re.compile(rf"(?:SELECT {_MARK}s|{_MARK}p|'{_MARK}c)(\d+)(?:c')?")
_PARSER_VERSION = postgast.parse("").version

_MAX_DEPARSED_ROWS = 16
_MAX_INLINE_BYTES = 50_000  # of a tree, which the deparser writes in a few milliseconds
_COMPOUND = frozenset(
    "A_Expr BoolExpr NullTest BooleanTest CollateClause JsonIsPredicate XmlExpr "
    "OperatorChain".split()
)
_TIGHT_PARENTS = (_COMPOUND - {"BoolExpr"}) | {"TypeCast", "SubLink", "A_Indirection"}
# Clauses in which the grammar takes only a simple expression.
_NEED_PARENTHESES = frozenset({"limitCount", "limitOffset", "startOffset", "endOffset"})
_CYCLE_MARKS = ("cycle_mark_value", "cycle_mark_default")
_BPCHAR = string_nodes(["pg_catalog", "bpchar"])
_INFIX = frozenset({"timezone", "overlaps", "is_normalized"})


@dataclass(frozen=True)
class Template:
    """SQL with holes, whose text differs from shard to shard."""

    texts: tuple[str, ...]
    holes: tuple[Any, ...]

    def fill(self, write: Callable[[Any], str]) -> str:
        parts = [self.texts[0]]
        for hole, text in zip(self.holes, self.texts[1:], strict=True):
            checkpoint()
            parts += (write(hole), text)
        return "".join(parts)


class Holes:
    """Names that stand in a tree for the values whose text is given later."""

    def __init__(self) -> None:
        self.values: list[object] = []

    def name(self, value: object) -> str:
        self.values.append(value)
        return f"{_MARK}h{len(self.values) - 1}"


def deparse(statement: Tree, holes: Holes, *, checked: bool = True) -> Template:
    """One that is not `checked` takes half the time, and will do for an estimate."""
    parts = _HOLE.split(_text(statement, checked=checked))
    return Template(
        tuple(parts[::2]), tuple(holes.values[int(number)] for number in paced(parts[1::2]))
    )


def _text(statement: Tree, *, checked: bool = True) -> str:
    long_lists: list[str] = []
    several: list[Tree] = []

    def prepare(kind: str, fields: Tree) -> Tree | None:
        if kind == "SelectStmt" and len(fields.get("valuesLists", ())) > _MAX_DEPARSED_ROWS:
            long_lists.append(_write_rows(fields["valuesLists"]))
            rows = [{"List": {"items": [column(f"{_MARK}r{len(long_lists) - 1}")]}}]
            return {kind: transform(fields | {"valuesLists": rows}, prepare)}
        if kind == "TypeCast" and (word := _spelled_out(fields)):
            return {kind: fields | {"arg": {"A_Const": {"sval": {"sval": word}}}}}
        if kind == "MultiAssignRef":  # each of them must repeat the first one's source
            own = fields.get("source")
            several.append(transform(own, prepare) if own else several[-1])
            return {kind: fields | {"source": several[-1]}}
        return None

    prepared = transform(statement, prepare)
    kind, fields = unwrap(prepared)
    try:
        text = _write_statement(fields, kind)
        faithful = not checked or _reads_as(text, prepared)
    except (PlanError, postgast.PgQueryError):
        faithful = False
    if not faithful:
        raise UnsupportedError(
            "the statement could not be written back as SQL with the same meaning",
            hint=Phrase(
                "Rewrite its most unusual construct, or run it as it is with ", Option.EACH, "."
            ),
        )
    return _ROWS.sub(lambda match: long_lists[int(match[1])], text) if long_lists else text


def _reads_as(text: str, statement: Tree) -> bool:
    read, meant = parse(text, generated=True), _essence([statement])
    return bool(read == meant or _essence(read) == meant)


def _write_rows(rows: list[Tree]) -> str:
    """But for the first and last parentheses.

    The deparser and its check cost a hundred times more for each of these simple values.
    """
    casts: dict[str, list[str]] = {}

    def checked(node: Tree) -> str:
        statement = {"SelectStmt": select(targetList=[target(node)])}
        return _text(statement).removeprefix("SELECT ")

    def write(node: Tree) -> str:
        kind, fields = unwrap(node)
        if kind == "SetToDefault":
            return "DEFAULT"
        if kind == "A_Const" and "bsval" not in fields:
            return _write_literal(node)
        if kind == "ColumnRef":
            name = fields["fields"][0].get("String", {}).get("sval", "")
            return name if _HOLE.fullmatch(name) else checked(node)
        if kind != "TypeCast":
            return checked(node)
        if (key := repr(fields["typeName"])) not in casts:
            empty = {"arg": {"A_Const": {"isnull": True}}}
            casts[key] = checked({kind: fields | empty}).split("NULL", 1)
        return f"({write(fields['arg'])})".join(casts[key])

    return "), (".join(", ".join(map(write, row["List"]["items"])) for row in paced(rows))


def _spelled_out(cast: Tree) -> str | None:
    """The deparser would drop the cast of `'t'::boolean`."""
    is_boolean = cast["typeName"]["names"] == string_nodes(["pg_catalog", "bool"])
    text = cast["arg"].get("A_Const", {}).get("sval", {}).get("sval")
    return {"t": "true", "f": "false"}.get(text) if is_boolean else None


def _write_statement(query: Tree, statement_kind: str = "SelectStmt") -> str:
    pieces: list[str] = []

    def stand_in(text: str, kind: str = "p") -> Tree:
        pieces.append(text)
        return column(f"{_MARK}{kind}{len(pieces) - 1}")

    def as_constant(node: Tree) -> Tree:
        if (cast := node.get("TypeCast")) is None:
            return node
        empty = _write_expression({"TypeCast": cast | {"arg": {"A_Const": {"isnull": True}}}})
        name = empty.removeprefix("NULL::").removesuffix(" NULL")
        before, after = ("interval", name[8:]) if name.startswith("interval ") else (name, "")
        pieces.append(f"{before} {_write_literal(cast['arg'])}{after}")
        return {"A_Const": {"sval": {"sval": f"{_MARK}c{len(pieces) - 1}c"}}}

    def simplify(value: Any, parent: str) -> Any:
        if isinstance(value, list):
            return [simplify(item, parent) for item in paced(value)]
        if not isinstance(value, dict) or "String" in value:
            return value
        if value.get("names") == _BPCHAR and "typmods" not in value:
            pieces.append("pg_catalog.bpchar")  # the deparser's `char` would have a length of 1
            return value | {"names": string_nodes([f"{_MARK}p{len(pieces) - 1}"])}
        if "branches" in value:
            body = stand_in(_write_branches(value["branches"]), "s")
            value = without(value, "branches") | {"targetList": [target(body)]}
        if "cycle_mark_column" in value:  # the grammar takes `date '…'` there, and no cast
            value = value | {name: as_constant(value[name]) for name in _CYCLE_MARKS}
        if not is_node(value):
            return {
                name: v
                if type(v) is str
                else simplify(v, "TypeCast" if name in _NEED_PARENTHESES else parent)
                for name, v in value.items()
            }
        kind, fields = unwrap(value)
        if kind == "ColumnRef":
            return value
        if kind == "Literals":
            return stand_in(", ".join(map(_write_literal, paced(fields["items"]))))
        if kind == "OperatorChain":
            return stand_in(_write_chain(fields))
        if _needs_parentheses(parent, kind, fields):
            return stand_in(f"({_write_expression(value)})")
        if kind == "SelectStmt":
            return {kind: select(targetList=[target(stand_in(_write_statement(fields), "s"))])}
        special = kind == "FuncCall" and fields.get("funcformat") == "COERCE_SQL_SYNTAX"
        return {kind: simplify(fields, parent if kind == "List" else "A_Expr" if special else kind)}

    result = pg_query_pb2.ParseResult(version=_PARSER_VERSION)
    _fill(result.stmts.add().stmt, {statement_kind: simplify(query, statement_kind)})
    is_long = result.ByteSize() > _MAX_INLINE_BYTES
    text: str = in_thread(postgast.deparse, result) if is_long else postgast.deparse(result)
    return _PIECE.sub(lambda match: pieces[int(match[1])], text)


def _needs_parentheses(parent: str, kind: str, fields: Tree) -> bool:
    if parent == "BoolExpr":
        return kind == "BoolExpr"
    if parent not in _TIGHT_PARENTS:
        return False
    if kind == "A_Const":
        number = fields.get("ival", {}).get("ival") or fields.get("fval", {}).get("fval", "")
        return parent == "A_Indirection" or (parent != "A_Expr" and str(number).startswith("-"))
    if parent == "A_Indirection":
        return kind not in ("String", "A_Indices", "A_Star")
    special = fields.get("funcformat") == "COERCE_SQL_SYNTAX" and parent != "A_Expr"
    operator_like = kind == "FuncCall" and fields["funcname"][-1]["String"]["sval"] in _INFIX
    return kind in _COMPOUND or "testexpr" in fields or special or operator_like


def _write_expression(node: Tree) -> str:
    return _write_statement(select(targetList=[target(node)])).removeprefix("SELECT ")


def _write_literal(node: Tree) -> str:
    fields = node["A_Const"]
    if "ival" in fields:
        return str(fields["ival"].get("ival", 0))
    if "sval" in fields:
        return quote.literal(fields["sval"].get("sval", ""))
    if "fval" in fields:
        return str(fields["fval"]["fval"])
    if "boolval" in fields:
        return "true" if fields["boolval"].get("boolval") else "false"
    if "isnull" in fields:
        return "NULL"
    return _write_expression(node)


def _write_chain(links: Tree) -> str:
    first, *rest = (f"({_write_expression(operand)})" for operand in links["operands"])
    steps = (
        f" {operator} {text})" for operator, text in zip(links["operators"], rest, strict=True)
    )
    return "(" * len(rest) + first + "".join(steps)


def _write_branches(branches: list[Tree]) -> str:
    parts: list[str] = []
    loose = False  # whether INTERSECT would bind more tightly than what is written so far
    for branch in branches:
        if operator := branch.get("joined_by"):
            if operator.startswith("INTERSECT") and loose:
                parts = ["(", *parts, ")"]
            loose = not operator.startswith("INTERSECT")
            parts.append(f" {operator} ")
        parts.append(f"({_write_statement(branch['query']['SelectStmt'])})")
    return "".join(parts)


@cache
def _fields_by_json_name(descriptor: Any) -> dict[str, Any]:
    return {field.json_name: field for field in descriptor.fields}


def _fill(message: Any, fields: Tree) -> None:
    message.SetInParent()
    known = _fields_by_json_name(message.DESCRIPTOR)
    for name, value in fields.items():
        field = known[name]
        if field.message_type is None:
            if field.enum_type is not None:
                value = field.enum_type.values_by_name[value].number
            setattr(message, field.name, value)
        elif isinstance(value, list):
            for item in paced(value):
                _fill(getattr(message, field.name).add(), item)
        else:
            _fill(getattr(message, field.name), value)


def _essence(value: Any) -> Any:
    """What must survive being written and read, in a form that the parser's regrouping spares."""
    if isinstance(value, list):
        return [_essence(item) for item in paced(value)]
    if not isinstance(value, dict) or "ColumnRef" in value or "String" in value:
        return value
    if "Literals" in value:
        return [*value["Literals"]["items"]]
    essence: Tree = {
        name: v if type(v) is str else _essence(v) for name, v in value.items() if v != []
    }
    if essence.get("boolop") in ("AND_EXPR", "OR_EXPR"):
        first = essence["args"][0].get("BoolExpr", {})
        if first.get("boolop") == essence["boolop"]:
            essence["args"][:1] = first["args"]
    if "branches" in essence:
        first = essence["branches"][0]["query"]["SelectStmt"]
        if first.keys() == {"branches", "op", "limitOption"}:
            essence["branches"][:1] = first["branches"]
    return essence
