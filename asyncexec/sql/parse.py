"""Parse trees as plain data: each node is `{"Kind": {field: value}}`, with defaults left out."""

import json
from typing import Any, NamedTuple

import postgast
from postgast import pg_query_pb2
from postgast.errors import check_error
from postgast.native import lib

from asyncexec.errors import PlanError

Tree = dict[str, Any]

# The parser recurses in C with no guard. This much text cannot nest deeply enough to crash it.
MAX_PARSED_CHARS = 20_000

_COMMENTS = (pg_query_pb2.SQL_COMMENT, pg_query_pb2.C_COMMENT)


class Token(NamedTuple):
    text: bytes
    end: int  # in bytes


def check_text(sql: object) -> str:
    if not isinstance(sql, str):
        raise PlanError(f"SQL must be text, not {type(sql).__name__}")
    # The server and the parser would both take a NUL for the end of the statement.
    if "\0" in sql:
        raise PlanError("SQL cannot contain a NUL character", sqlstate="22021")
    if not sql.isascii():
        try:
            sql.encode()
        except UnicodeEncodeError:
            raise PlanError("SQL must be valid Unicode", sqlstate="22021") from None
    return sql


def parse(sql: str) -> list[Tree]:
    """The statements in `sql`."""
    if len(check_text(sql)) > MAX_PARSED_CHARS:
        raise PlanError(
            f"this SQL can have at most {MAX_PARSED_CHARS} characters", sqlstate="54000"
        )
    # JSON, because protobuf refuses a tree of a hundred levels.
    result = lib.pg_query_parse(sql.encode())
    try:
        check_error(result)
        return [raw["stmt"] for raw in json.loads(result.parse_tree)["stmts"]]
    except postgast.PgQueryError as error:
        raise _syntax_error(error, sql) from None
    except RecursionError:
        raise PlanError("this SQL is nested too deeply", sqlstate="54001") from None
    finally:
        lib.pg_query_free_parse_result(result)


def tokens(sql: str) -> list[Token]:
    """Without the comments."""
    try:
        scanned = postgast.scan(sql).tokens
    except postgast.PgQueryError as error:
        raise _syntax_error(error, sql) from None
    text = sql.encode()
    return [Token(text[t.start : t.end], t.end) for t in scanned if t.token not in _COMMENTS]


def unwrap(node: Tree) -> tuple[str, Tree]:
    return next(iter(node.items()))


def strings(nodes: list[Tree]) -> list[str]:
    return [node["String"]["sval"] for node in nodes]


def _syntax_error(error: postgast.PgQueryError, sql: str) -> PlanError:
    return PlanError(error.message, sqlstate="42601", sql=sql, position=error.cursorpos or None)
