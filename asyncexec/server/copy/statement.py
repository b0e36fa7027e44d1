"""Reads a COPY statement, and checks its options as PostgreSQL does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from asyncexec.errors import Error, PlanError, UnsupportedError
from asyncexec.server.copy.lines.dialect import Dialect
from asyncexec.server.wire.encodings import codec_of
from asyncexec.sql import quote
from asyncexec.sql.parse import parse, tokens
from asyncexec.sql.tree import Tree, strings, unwrap, walk

Names = tuple[str, ...] | bool  # True is *, and False is none
_Value = str | Names

_FLAGS = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}
_FORCES = ("force_quote", "force_not_null", "force_null")
_OF_CSV = ("quote", "escape", *_FORCES)
_REFUSED = ("default", "reject_limit")
_OTHERS = ("format", "delimiter", "null", "header", "encoding", "freeze", "on_error")
_KNOWN = frozenset({*_OF_CSV, *_REFUSED, *_OTHERS, "log_verbosity"})


class Copy(NamedTuple):
    """COPY FROM STDIN or COPY TO STDOUT."""

    is_load: bool
    writes: bool  # as a load does, or a query with RETURNING
    table: Sequence[str]  # the parts of its name; none for a query
    columns: Sequence[str]
    query: str
    where: str
    dialect: Dialect
    codec: str  # of the data, by Python's name
    header: bool
    header_must_match: bool
    force_quote: Names
    force_not_null: Names
    force_null: Names

    @property
    def table_sql(self) -> str:
        return ".".join(map(quote.identifier, self.table))

    def forced(self, option: str, names: Sequence[str]) -> list[bool]:
        """For each column, whether a FORCE option names it."""
        chosen: Names = getattr(self, option)
        if isinstance(chosen, bool):
            return [chosen] * len(names)
        for name in chosen:
            if name not in names:
                message = f'{option.upper()} column "{name}" not referenced by COPY'
                raise PlanError(message, sqlstate="42P10")
        return [name in chosen for name in names]


def read_copy(sql: str) -> Copy:
    if len(statements := parse(sql)) != 1:
        message = "cannot insert multiple commands into a prepared statement"
        raise PlanError(message, sqlstate="42601")
    _, fields = unwrap(statements[0])
    if "filename" in fields or fields.get("is_program"):
        raise _unsupported(
            "COPY cannot use a file or a program of the server's",
            hint="Use STDIN or STDOUT, as psql's \\copy does.",
        )
    if any(kind == "SubLink" for kind, _ in walk(fields.get("whereClause", {}))):
        raise _unsupported("cannot use subquery in COPY FROM WHERE condition")
    kind, inner = unwrap(fields["query"]) if "query" in fields else ("SelectStmt", {})
    if kind != "SelectStmt" and "returningClause" not in inner:
        raise _unsupported("COPY query must have a RETURNING clause")
    is_load, options = bool(fields.get("is_from")), _options(fields.get("options", ()))
    dialect = _dialect(options)
    for name in _FORCES:
        if name in options and is_load == (name == "force_quote"):
            raise _unsupported(f"COPY {name.upper()} cannot be used in this direction")
    must_match = is_load and str(options.get("header")).lower() == "match"
    header = must_match or _flag(options, "header")
    if header and dialect.binary:
        raise _unsupported("cannot specify HEADER in BINARY mode")
    _flag(options, "freeze")  # which only saves a later vacuum
    relation, (query, where) = fields.get("relation", {}), _parts(sql, fields)
    return Copy(
        is_load,
        is_load or any("relation" in own for _, own in walk(fields.get("query", {}))),
        [relation[part] for part in ("catalogname", "schemaname", "relname") if part in relation],
        strings(fields.get("attlist", ())),
        query,
        where,
        dialect,
        codec_of(_text(options, "encoding", "UTF8")),
        header,
        must_match,
        *(_names(options, name) for name in _FORCES),
    )


def _parts(sql: str, fields: Tree) -> tuple[str, str]:
    """The text of its query, and that of its condition."""
    text, depth, opened = sql.encode(), 0, 0
    scanned = [token for token in tokens(sql) if token.text != b";"]
    for word, end in scanned:
        depth += (word == b"(") - (word == b")")
        if word == b"(":
            opened = opened or end
        elif word == b")" and not depth and "query" in fields:
            return text[opened : end - 1].decode(), ""
        elif word.lower() == b"where" and not depth and "whereClause" in fields:
            return "", text[end : scanned[-1].end].decode()
    return "", ""


def _options(nodes: Sequence[Tree]) -> dict[str, _Value | None]:
    options: dict[str, _Value | None] = {}
    for option in (node["DefElem"] for node in nodes):
        name = option["defname"]
        if name in options:
            raise PlanError("conflicting or redundant options", sqlstate="42601")
        if name not in _KNOWN:
            raise PlanError(f'option "{name}" not recognized', sqlstate="42601")
        options[name] = _value(*unwrap(option["arg"])) if "arg" in option else None
        if name in _REFUSED or (name == "on_error" and _text(options, name, "").lower() != "stop"):
            raise _unsupported(f"COPY's option {name.upper()} is not supported")
    return options


def _value(kind: str, fields: Tree) -> _Value:
    match kind:
        case "A_Star":
            return True
        case "List":
            return tuple(strings(fields["items"]))
    return str(next(iter(fields.values()), "" if kind == "String" else 0))


def _dialect(options: dict[str, _Value | None]) -> Dialect:
    form = _text(options, "format", "text")
    if form not in ("text", "csv", "binary"):
        raise _invalid(f'COPY format "{form}" not recognized')
    is_csv = form == "csv"
    for name in options:
        if form == "binary" and name in ("delimiter", "null"):
            raise PlanError(f"cannot specify {name.upper()} in BINARY mode", sqlstate="42601")
        if not is_csv and name in _OF_CSV:
            raise _unsupported(f"COPY {name.upper()} requires CSV mode")
    delimiter = _character(options, "delimiter", "," if is_csv else "\t")
    mark = _character(options, "quote", '"')
    escape = _character(options, "escape", mark.decode())
    null = _text(options, "null", "" if is_csv else "\\N").encode()
    if {*b"\r\n"} & {*delimiter, *null}:
        raise _invalid("COPY delimiter and null cannot use newline or carriage return")
    if not is_csv and delimiter in b"\\.abcdefghijklmnopqrstuvwxyz0123456789":
        raise _invalid(f'COPY delimiter cannot be "{delimiter.decode()}"')
    if is_csv and delimiter == mark:
        raise _invalid("COPY delimiter and quote must be different")
    if delimiter in null or (is_csv and mark in null):
        raise _invalid("COPY delimiter and quote must not appear in the NULL specification")
    return Dialect(form == "binary", is_csv, delimiter[0], mark[0], escape[0], null)


def _text(options: dict[str, _Value | None], name: str, default: str) -> str:
    if not isinstance(value := options.get(name, default), str):
        raise PlanError(f"{name} requires a parameter", sqlstate="42601")
    return value


def _character(options: dict[str, _Value | None], name: str, default: str) -> bytes:
    if len(value := _text(options, name, default).encode()) != 1:
        raise _unsupported(f"COPY {name} must be a single one-byte character")
    return value


def _flag(options: dict[str, _Value | None], name: str) -> bool:
    value = options.get(name, "false")
    if (flag := True if value is None else _FLAGS.get(str(value).lower())) is None:
        raise PlanError(f"{name} requires a Boolean value", sqlstate="42601")
    return flag


def _names(options: dict[str, _Value | None], name: str) -> Names:
    if not isinstance(value := options.get(name, False), tuple | bool):
        raise _invalid(f'argument to option "{name}" must be a list of column names')
    return value


def _invalid(message: str) -> Error:
    return PlanError(message, sqlstate="22023")


def _unsupported(message: str, hint: str | None = None) -> Error:
    return UnsupportedError(message, sqlstate="0A000", hint=hint)
