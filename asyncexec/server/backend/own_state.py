"""Writes into a query what a PostgreSQL backend knows of itself, and a shard's would get wrong."""

import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime

from asyncexec.errors import PlanError
from asyncexec.server.backend.named import Portals, Statements
from asyncexec.session.functions.calls import nodes
from asyncexec.sql import quote
from asyncexec.sql.parse import Token, parse, raw_statements, tokens
from asyncexec.sql.tree import Tree, strings

_PID = "pg_backend_pid"
_DATABASE, _CATALOG = "current_database", "current_catalog"
_VIEWS = {
    "pg_prepared_statements": "name text, statement text, prepare_time timestamptz, "
    "parameter_types regtype[], from_sql bool, generic_plans int8, custom_plans int8",
    "pg_cursors": "name text, statement text, is_holdable bool, is_binary bool, "
    "is_scrollable bool, creation_time timestamptz",
}
# In a query of these, the process that is meant is the shard's.
_SHARDS_PROCESSES = ("pg_stat_", "pg_locks")
# With these, the database that is meant is the shard's, or else the schema's overlay names it.
_SHARDS_DATABASES = re.compile(r"\b(?:pg_(?!catalog\b)|information_schema|_shard\b|has_database_)")


class OwnState:
    """The process id, the database's name, the statements and the cursors of one client."""

    def __init__(
        self, process_id: int, database: str, statements: Statements, portals: Portals
    ) -> None:
        self._database = database
        self._process_id = process_id
        self._statements = statements
        self._portals = portals

    def written_into(self, sql: str) -> str:
        lowered = sql.lower()
        if not any(name in lowered for name in (_PID, _DATABASE, _CATALOG, *_VIEWS)):
            return sql
        try:
            parse(sql)
        except PlanError:
            return sql  # planning reports it
        text, words = sql.encode(), tokens(sql)
        edits = self._edits(raw_statements(sql), words)
        for start, last_word, written in sorted(edits, reverse=True):
            end = next(w.end for w in words if w.end > start and last_word in w.text.lower())
            text = text[:start] + written.encode() + text[end:]
        return text.decode()

    def _edits(self, root: list[Tree], words: Sequence[Token]) -> Iterator[tuple[int, bytes, str]]:
        """Where each starts, the word with which it ends, and what is to stand there."""
        tables = [*nodes(root, "RangeVar")]
        for table in tables:
            name = table["relname"]
            if name in _VIEWS and table.get("schemaname", "pg_catalog") == "pg_catalog":
                rows = self._cursors() if name == "pg_cursors" else self._prepared()
                alias = "" if "alias" in table else f" AS {name}"
                yield table["location"], name.encode(), f"({_query_of(name, rows)}){alias}"
        values = {}
        if not any(table["relname"].startswith(_SHARDS_PROCESSES) for table in tables):
            values[_PID] = str(self._process_id)
        names = (word.text.decode().lower().strip('"') for word in words)
        if tables and not any(map(_SHARDS_DATABASES.match, names)):
            database = f"{quote.literal(self._database)}::pg_catalog.name"
            values |= dict.fromkeys((_DATABASE, _CATALOG), database)
        in_from = {at for item in nodes(root, "RangeFunction") for at, _, _ in _calls(item)}
        for start, last_word, name in _calls(root):
            if name in values and start not in in_from:
                yield start, last_word, f"(SELECT {values[name]} AS {quote.identifier(name)})"

    def _prepared(self) -> Iterator[Sequence[object]]:
        for name, one in self._statements.by_name.items():
            if name and one.signature:
                oids = ",".join(str(parameter.oid) for parameter in one.signature.parameters)
                yield name, one.sql, _moment(one.made_at), f"{{{oids}}}", one.is_from_sql, 0, 0

    def _cursors(self) -> Iterator[Sequence[object]]:
        for name, one in self._portals.by_name.items():
            if name:
                scrolls = one.window is not None and one.window.scrolls is not False
                flags = one.is_held, any(one.formats), scrolls
                yield name, one.prepared.sql, *flags, _moment(one.made_at)


def _calls(root: object) -> Iterator[tuple[int, bytes, str]]:
    """Those of built-in functions with no arguments: each one's start, last word and name."""
    for call in nodes(root, "FuncCall"):
        *schema, name = strings(call["funcname"])
        if schema in ([], ["pg_catalog"]) and "args" not in call:
            yield call["location"], b")", name
    for value in nodes(root, "SQLValueFunction"):
        if value["op"] == "SVFOP_CURRENT_CATALOG":
            yield value["location"], _CATALOG.encode(), _CATALOG


def _query_of(view: str, rows: Iterable[Sequence[object]]) -> str:
    columns = [column.split() for column in _VIEWS[view].split(", ")]
    listed = [f"({', '.join(quote.literal(str(value)) for value in row)})" for row in rows]
    values = ", ".join(listed) or f"({', '.join(['NULL'] * len(columns))})"
    casts = (f"column{n}::pg_catalog.{of} AS {name}" for n, (name, of) in enumerate(columns, 1))
    return f"SELECT {', '.join(casts)} FROM (VALUES {values}) AS own WHERE {bool(listed)}"


def _moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()
