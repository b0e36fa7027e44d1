"""Tells queries and writes from the statements that the planner does not take."""

from typing import NamedTuple

from asyncexec.errors import Option, Phrase, PlanError, UnsupportedError, read_only
from asyncexec.sql.parse import parse
from asyncexec.sql.tree import Tree, unwrap, walk

_WRITES = frozenset({"InsertStmt", "UpdateStmt", "DeleteStmt", "MergeStmt", "CopyStmt"})
_OTHERWISE = Phrase(
    Option.EACH,
    " runs any statement on every shard",
    Phrase(", and ", Option.FOREIGN_SCAN, " runs it on one"),
    ".",
)


class Parsed(NamedTuple):
    statement: Tree
    explain: bool = False
    analyze: bool = False
    writes: bool = False  # or locks rows


def read_statement(sql: str, *, writable: bool) -> Parsed:
    statements = parse(sql)
    if len(statements) != 1:
        problem = (
            f"there are {len(statements)} statements; run one at a time"
            if statements
            else "the SQL is empty"
        )
        raise PlanError(problem, sqlstate="42601", sql=sql)
    kind, fields = unwrap(statements[0])
    explain, analyze = kind == "ExplainStmt", False
    if explain:
        analyze = _analyzes(fields.get("options", []))
        kind, fields = unwrap(fields["query"])
    inner = {k for k, _ in walk(fields)}
    creates = any("intoClause" in f for _, f in walk({kind: fields}))
    if kind == "SelectStmt" and not (creates or inner & {*_WRITES, "LockingClause"}):
        return Parsed({kind: fields}, explain, analyze)
    if not writable and kind != "VariableShowStmt":
        raise read_only("this statement is not a plain query")
    if kind == "TransactionStmt":
        raise _refusal("the executor manages transactions", Phrase("Use ", Option.TRANSACTION, "."))
    loads = (
        fields.get("is_from")
        and "attlist" in fields
        and not fields.keys() & {"filename", "options"}
    )
    if creates or kind not in {"SelectStmt", *_WRITES} or (kind == "CopyStmt" and not loads):
        raise _refusal(
            "only SELECT, INSERT, UPDATE, DELETE and MERGE can be planned over the shards"
        )
    if "CurrentOfExpr" in inner:
        raise UnsupportedError("there are no cursors for WHERE CURRENT OF", sqlstate="0A000")
    return Parsed({kind: fields}, explain, analyze, writes=True)


def _refusal(message: str, hint: str | Phrase = _OTHERWISE) -> UnsupportedError:
    return UnsupportedError(message, sqlstate="0A000", hint=hint)


def _analyzes(options: list[Tree]) -> bool:
    analyze = False
    for option in (node["DefElem"] for node in options):
        value = (
            str(next(iter(unwrap(option["arg"])[1].values()), 0)).lower()
            if "arg" in option
            else "on"
        )
        if option["defname"] == "analyze":
            analyze = value not in ("false", "off", "0")
        elif option["defname"] == "format" and value != "text":
            raise UnsupportedError("EXPLAIN gives only text", hint="result.stats has the figures.")
    return analyze
