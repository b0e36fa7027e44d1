"""The SQL that the body of a SQL or PL/pgSQL function may run, and what its variables are given.

The order of the steps and the conditions around them are left out: any step may run at any time.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import postgast

from asyncexec.errors import Error
from asyncexec.sql import quote, tree
from asyncexec.sql.parse import Token, expression_tree, parse, tokens
from asyncexec.sql.tree import Tree, strings, unwrap

_QUERIES = frozenset({"SelectStmt", "InsertStmt", "UpdateStmt", "DeleteStmt", "MergeStmt"})
_STATEMENT, _EXPRESSION = 0, 2  # the parser's modes; the others are for assignments
_PLAIN_TYPES = {"refcursor": "refcursor"}  # to the parser, any other scalar is as good as text
_BEFORE_RECEIVERS = frozenset(b"; begin then else loop >> into for foreach diagnostics".split())
_ENDS_OF_A_TYPE = frozenset({b";", b":=", b"=", b"default", b"not"})
# In the text for EXECUTE, these stand for a name and a value that are computed.
_SOME_NAME, _SOME_VALUE = "?name?", "(SELECT)"
#: Stands before the name of a variable that no column can be taken for.
VARIABLE = "?variable?"
_FORMAT = re.compile(r"%(?:\d+\$)?(.)", re.DOTALL)


class Unreadable(Exception):
    """Its text finishes the sentence "The function …"."""


class Step(NamedTuple):
    statement: Tree
    into: Sequence[str] = ()  # the variables that get its columns, or the one that gets its row


@dataclass
class Body:
    steps: list[Step] = field(default_factory=list)
    assignments: Counter[str] = field(default_factory=Counter)  # by variable, also not by a step
    aliases: dict[str, str] = field(default_factory=dict)
    has_effects: bool = False  # beside those of its steps, such as a notice
    raises: bool = False
    variables_win: bool = False  # over columns of their names
    result: Tree | None = None  # the query whose rows it gives, if it does nothing else
    result_type: str | None = None  # of the variable through which that query's value passes
    types: dict[str, str] = field(default_factory=dict)  # of the variables, as declared

    def add(self, statement: Tree, into: Sequence[str] = ()) -> None:
        kind, fields = unwrap(statement)
        if kind == "CallStmt":  # any argument may be given a value
            call = {"FuncCall": fields["funccall"]}
            for inner, parts in tree.walk(call):
                self.assignments.update(_names(parts) if inner == "ColumnRef" else ())
            statement = _selecting(call)
        elif kind == "ReturnStmt":
            statement = _selecting(fields["returnval"])
        elif kind in ("NotifyStmt", "VariableSetStmt", "VariableShowStmt"):
            if kind == "VariableSetStmt" and fields.get("name", "search_path") == "search_path":
                raise Unreadable("changes its search_path as it runs")
            self.has_effects = True
            return
        elif kind not in _QUERIES or "intoClause" in fields:
            raise Unreadable("runs a command that is no query")
        if any(map(_sets_the_path, tree.walk(statement))):
            raise Unreadable("changes its search_path as it runs")
        self.steps.append(Step(statement, into))


def read_sql(source: str, *, is_parsed: bool) -> Body:
    """One that `is_parsed` is as a server prints it, after RETURN or BEGIN ATOMIC."""
    if is_parsed and source.startswith(("RETURN", "BEGIN")):
        [created] = _parsed(f"CREATE FUNCTION f() RETURNS int {source}")
        inner = created["CreateFunctionStmt"]["sql_body"]
        [listed] = inner["List"]["items"] if "List" in inner else [{"List": {"items": [inner]}}]
        statements = listed.get("List", {}).get("items", ())
    else:
        statements = _parsed(source)
    body = Body()
    for statement in statements:
        body.add(statement)
    if len(statements) == len(body.steps) == 1:
        body.result = body.steps[0].statement.get("SelectStmt")
    return body


def read_plpgsql(source: str, parameters: Sequence[tuple[str, str, bool]], returns: str) -> Body:
    """`parameters` are their names and types, and whether each is an output."""
    body = Body()
    try:
        found = tokens(source)
        words = [token.text.lower() for token in found]
        rows = _with_fields_set(found)
        declared = ", ".join(
            f"{'INOUT' * is_output} {name and quote.identifier(name)} "
            + ("record" if {name, f"${number}"} & rows else _PLAIN_TYPES.get(type_name, "text"))
            for number, (name, type_name, is_output) in enumerate(parameters, 1)
        )
        text = quote.literal(_with_plain_types(source, found, rows, body))
        sql = f"CREATE FUNCTION f({declared}) {returns} LANGUAGE plpgsql AS {text}"
        [parsed] = postgast.parse_plpgsql(sql)
    except (Error, postgast.PgQueryError, ValueError) as error:
        raise Unreadable(f"cannot be parsed ({getattr(error, 'message', error)})") from None
    body.variables_win = b"use_variable" in words
    returned = [_name(t) for word, t in zip(words, found[1:], strict=False) if word == b"return"]
    _PlPgSql(parsed["PLpgSQL_function"], body, returned).read()
    return body


def _with_fields_set(found: Sequence[Token]) -> set[str]:
    """The variables of which a field may be given a value."""
    words, rows = [b";", *(token.text.lower() for token in found), b";"], set[str]()
    receiving = False
    for before, token, word, after in zip(words, found, words[1:], words[2:], strict=False):
        goes_on = receiving and {before, word} & {b".", b",", b"strict"}
        receiving = bool(goes_on) or before in _BEFORE_RECEIVERS
        if receiving and after == b".":
            rows.add(_name(token))
    aliases = zip(found, words[2:], found[3:], strict=False)
    return rows | {
        _name(of) for name, word, of in aliases if word == b"alias" and _name(name) in rows
    }


def _with_plain_types(source: str, found: Sequence[Token], rows: set[str], body: Body) -> str:
    """The parser has no catalog. It need only know which variables are `rows`."""
    words, text = [*(token.text.lower() for token in found), b";"], source.encode()
    parts, copied, at, declaring = [], 0, 0, False
    while at < len(found):
        if words[at] in (b"declare", b"begin") or not declaring:
            declaring = words[at] == b"declare" and words[at - 1] != b"."
            at += 1
            continue
        name, end = _name(found[at]), words.index(b";", at)
        first = at + 1 + (words[at + 1] == b"constant")
        last = next(n for n in range(min(first, end), end + 1) if words[n] in _ENDS_OF_A_TYPE)
        if words[first] == b"alias" and words[end - 1] != b"$0":
            body.aliases[name] = _name(found[end - 1])
        elif first < last and {b"cursor", b"refcursor"}.isdisjoint(words[first:last]):
            is_row = name in rows
            start = found[first].end - len(found[first].text)
            body.types[name] = text[start : found[last - 1].end].decode()
            parts += [text[copied:start], b"record" if is_row else b"text"]
            copied = found[last - 1].end
            given = [n for n in range(last, end) if words[n] in (b":=", b"=", b"default")]
            if is_row and given:  # the parser does not report a record's default
                value = text[found[given[0]].end : found[end - 1].end].decode()
                body.add(_parsed(f"SELECT {value}")[0])
                body.assignments[name] += 1
        at = end + 1
    return b"".join([*parts, text[copied:]]).decode()


class _PlPgSql:
    def __init__(self, function: Tree, body: Body, returned: list[str]) -> None:
        """`returned` are the words that follow its RETURNs, which the parser does not report."""
        self._returned = returned
        self._function = function
        self._datums = [unwrap(datum) for datum in function.get("datums", ())]
        self._body = body

    def read(self) -> None:
        declared = Counter(f["refname"] for _, f in self._datums if "refname" in f)
        # Which of two variables of one name is meant is not followed.
        self._body.assignments.update({name: 2 for name, count in declared.items() if count > 1})
        for kind, fields in _nodes(self._function):
            self._read(kind.removeprefix("PLpgSQL_"), fields)
        if len(self._body.steps) == 1 and self._only_returns():
            self._body.result = self._body.steps[0].statement.get("SelectStmt")

    def _only_returns(self) -> bool:
        """Whether it is a lone RETURN or RETURN QUERY, or a SELECT INTO what it then returns."""
        block = self._function["action"]["PLpgSQL_stmt_block"]
        kinds = [kind.removeprefix("PLpgSQL_stmt_") for kind, _ in _nodes(block) if "stmt" in kind]
        if "exceptions" in block or "body" not in block:
            return False
        first, into = unwrap(block["body"][0])[1], self._body.steps[0].into
        if kinds == ["execsql", "return"]:
            self._body.result_type = declared = self._body.types.get(into[0]) if into else None
            # A cast would cut a string short, where an assignment fails.
            is_plain = declared and not re.search(
                r"%|record|collate|(char|bit).*\(", declared, re.I
            )
            return bool(is_plain) and self._returned == [*into] and not first.get("strict")
        return (
            kinds in (["return_query", "return"], ["return"])
            and first.keys() & {"query", "expr"} != set()
        )

    def _read(self, kind: str, fields: Tree) -> None:
        body, into = self._body, self._receivers(kind, fields)
        body.assignments.update(name.partition(".")[0] for name in into)
        if kind in ("stmt_commit", "stmt_rollback"):
            raise Unreadable("ends its transaction")
        body.raises |= kind in ("stmt_raise", "stmt_assert")
        body.has_effects |= kind == "stmt_raise" and fields.get("elog_level", 21) < 21
        for name, value in fields.items():
            for each in value if isinstance(value, list) else [value]:
                if not (isinstance(each, dict) and "PLpgSQL_expr" in each):
                    continue
                statement = _statement(each["PLpgSQL_expr"])
                if name == "dynquery" or (name == "query" and kind.startswith("stmt_dyn")):
                    body.add(statement)
                    for inner in _executed(statement):
                        body.add(_with_values(inner, fields.get("params", ())))
                else:
                    gives = kind in ("stmt_assign", "stmt_execsql", "stmt_fors", "var")
                    body.add(statement, into if gives and name != "cursor_explicit_expr" else ())

    def _receivers(self, kind: str, fields: Tree) -> list[str]:
        if kind in ("stmt_assign", "stmt_foreach_a"):
            return self._named(*self._datums[fields.get("varno", 0)])
        if kind == "diag_item":
            return self._named(*self._datums[fields.get("target", 0)])
        if "default_val" in fields:
            return [fields["refname"]]
        receiver = fields.get("target") or fields.get("var")
        return self._named(*unwrap(receiver)) if isinstance(receiver, dict) else []

    def _named(self, kind: str, fields: Tree) -> list[str]:
        if kind == "PLpgSQL_row":
            members = (self._datums[each.get("varno", 0)] for each in fields.get("fields", ()))
            return [name for member in members for name in self._named(*member)]
        if kind == "PLpgSQL_recfield":
            [parent] = self._named(*self._datums[fields.get("recparentno", 0)])
            return [f"{parent}.{fields['fieldname']}"]
        return [fields["refname"]]


def _nodes(root: Any) -> Iterator[tuple[str, Tree]]:
    pending = [root]
    while pending:
        value = pending.pop()
        if isinstance(value, list):
            pending += reversed(value)
        elif isinstance(value, dict):
            for name, part in value.items():
                if name.startswith("PLpgSQL_"):
                    yield name, part
            pending += reversed(value.values())


def _statement(expression: Tree) -> Tree:
    text, mode = expression["query"], expression.get("parseMode", _STATEMENT)
    if mode not in (_STATEMENT, _EXPRESSION):
        found, depth = tokens(text), 0
        for token in found:
            depth += (token.text == b"[") - (token.text == b"]")
            if not depth and token.text in (b":=", b"="):
                break
        target, value = text.encode()[: token.end - len(token.text)], text.encode()[token.end :]
        # A subscript is computed too, and the variable does not get the value whole.
        text = (b"ROW(%b\n, (SELECT %b\n))" % (target, value) if b"[" in target else value).decode()
    [statement] = _parsed(text if mode == _STATEMENT else f"SELECT {text}")
    return statement


def _executed(query: Tree) -> list[Tree]:
    """What EXECUTE runs, if its text is fixed but for quoted values and the names of columns."""
    targets = query["SelectStmt"].get("targetList", ())
    text = _text_of(targets[0]["ResTarget"]["val"]) if len(targets) == 1 else None
    try:
        statements = [] if text is None else _parsed(text)
    except Unreadable:
        statements = []
    for kind, fields in tree.walk(statements):
        named = fields.get("relation", fields) if kind in _QUERIES else fields
        names = [named.get("relname"), named.get("schemaname")]
        names += strings(
            [*fields.get("funcname", ()), *fields.get("typeName", {}).get("names", ())]
        )
        if any(name and _SOME_NAME in name for name in names):
            statements = []
    if not statements:
        raise Unreadable("runs SQL that it builds with EXECUTE")
    return statements


def _with_values(statement: Tree, using: Sequence[Tree]) -> Tree:
    """In the text for EXECUTE, `$1` is the first value after USING."""

    def value(kind: str, fields: Tree) -> Tree | None:
        if kind != "ParamRef":
            return None
        for given in using[fields.get("number", 0) - 1 :][:1]:
            [first, *_] = _statement(given["PLpgSQL_expr"])["SelectStmt"]["targetList"]
            inner, parts = unwrap(first["ResTarget"]["val"])
            if inner == "ParamRef":
                return {inner: parts}
            if inner == "ColumnRef":
                return tree.column(VARIABLE, *_names(parts))
        return expression_tree(_SOME_VALUE)

    filled: Tree = tree.transform(statement, value)
    return filled


def _text_of(node: Tree) -> str | None:
    kind, fields = unwrap(node)
    some_name = quote.identifier(_SOME_NAME)
    if kind == "A_Const" and "sval" in fields:
        return str(fields["sval"].get("sval", ""))
    if kind == "A_Expr" and strings(fields["name"]) == ["||"] and "lexpr" in fields:
        left, right = _text_of(fields["lexpr"]), _text_of(fields["rexpr"])
        return None if left is None or right is None else left + right
    name = strings(fields["funcname"])[-1] if kind == "FuncCall" else ""
    if name == "format" and "args" in fields and (template := _text_of(fields["args"][0])):
        fillers = {"I": some_name, "L": _SOME_VALUE, "%": "%"}
        known = fillers.keys() >= {*_FORMAT.findall(template)}
        return _FORMAT.sub(lambda match: fillers[match[1]], template) if known else None
    quoted = {"quote_ident": some_name, "quote_literal": _SOME_VALUE, "quote_nullable": _SOME_VALUE}
    return quoted.get(name)


def _sets_the_path(node: tuple[str, Tree]) -> bool:
    kind, fields = node
    if kind != "FuncCall" or strings(fields["funcname"])[-1] != "set_config":
        return False
    names = (arg.get("TypeCast", {}).get("arg", arg) for arg in fields.get("args", ())[:1])
    return any((_text_of(name) or "").lower() == "search_path" for name in names)


def _parsed(sql: str) -> list[Tree]:
    try:
        return parse(sql)
    except Error as error:
        raise Unreadable(f"cannot be parsed ({error.message})") from None


def _selecting(value: Tree) -> Tree:
    return {"SelectStmt": tree.select(targetList=[tree.target(value)])}


def _names(column: Tree) -> list[str]:
    return strings(part for part in column["fields"] if "String" in part)


def _name(token: Token) -> str:
    text = token.text.decode()
    return text[1:-1].replace('""', '"') if text.startswith('"') else text.lower()
