"""Tells a query from the statements that the planner does not take."""

from typing import NamedTuple

from asyncexec.errors import PlanError, UnsupportedError
from asyncexec.sql.parse import parse
from asyncexec.sql.tree import Tree, unwrap, walk

_WRITES = frozenset({"InsertStmt", "UpdateStmt", "DeleteStmt", "MergeStmt", "LockingClause"})


class Parsed(NamedTuple):
    query: Tree
    explain: bool = False
    analyze: bool = False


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
    nested = (k in _WRITES or "intoClause" in f for k, f in walk({kind: fields}))
    if kind == "SelectStmt" and not any(nested):
        return Parsed(fields, explain, analyze)
    if writable or kind == "VariableShowStmt":
        raise UnsupportedError(
            "only a query can be planned over the shards",
            sqlstate="0A000",
            hint="each() runs any statement on every shard, and a ForeignScan runs it on one.",
        )
    raise PlanError(
        "this statement is not a plain query, and the executor is read-only",
        sqlstate="25006",
        hint="Connect with writable=True, and run it with each() or a ForeignScan.",
    )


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
