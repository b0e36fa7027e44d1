"""Writes into a query what a PostgreSQL backend knows of itself, and a shard's would get wrong."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime

from asyncexec.errors import PlanError
from asyncexec.server.backend.named import Portals, Statements
from asyncexec.session.functions.calls import nodes
from asyncexec.sql import quote
from asyncexec.sql.parse import parse, raw_statements, tokens
from asyncexec.sql.tree import Tree, strings

_PID = "pg_backend_pid"
_VIEWS = {
    "pg_prepared_statements": "name text, statement text, prepare_time timestamptz, "
    "parameter_types regtype[], from_sql bool, generic_plans int8, custom_plans int8",
    "pg_cursors": "name text, statement text, is_holdable bool, is_binary bool, "
    "is_scrollable bool, creation_time timestamptz",
}
# In a query of these, the process that is meant is the shard's.
_SHARDS_PROCESSES = ("pg_stat_", "pg_locks")


class OwnState:
    """The process id, the prepared statements and the cursors of one client."""

    def __init__(self, process_id: int, statements: Statements, portals: Portals) -> None:
        self._process_id = process_id
        self._statements = statements
        self._portals = portals

    def written_into(self, sql: str) -> str:
        lowered = sql.lower()
        if not any(name in lowered for name in (_PID, *_VIEWS)):
            return sql
        try:
            parse(sql)
        except PlanError:
            return sql  # planning reports it
        text, words = sql.encode(), tokens(sql)
        for start, last_word, written in sorted(self._edits(raw_statements(sql)), reverse=True):
            end = next(w.end for w in words if w.end > start and last_word in w.text.lower())
            text = text[:start] + written.encode() + text[end:]
        return text.decode()

    def _edits(self, root: list[Tree]) -> Iterator[tuple[int, bytes, str]]:
        """Where each starts, the word with which it ends, and what is to stand there."""
        tables = [*nodes(root, "RangeVar")]
        for table in tables:
            name = table["relname"]
            if name in _VIEWS and table.get("schemaname", "pg_catalog") == "pg_catalog":
                rows = self._cursors() if name == "pg_cursors" else self._prepared()
                alias = "" if "alias" in table else f" AS {name}"
                yield table["location"], name.encode(), f"({_query_of(name, rows)}){alias}"
        if any(table["relname"].startswith(_SHARDS_PROCESSES) for table in tables):
            return
        in_from = [
            call for item in nodes(root, "RangeFunction") for call in nodes(item, "FuncCall")
        ]
        for call in nodes(root, "FuncCall"):
            is_built_in = strings(call["funcname"]) in ([_PID], ["pg_catalog", _PID])
            if is_built_in and "args" not in call and call not in in_from:
                yield call["location"], b")", f"(SELECT {self._process_id} AS {_PID})"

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


def _query_of(view: str, rows: Iterable[Sequence[object]]) -> str:
    columns = [column.split() for column in _VIEWS[view].split(", ")]
    listed = [f"({', '.join(quote.literal(str(value)) for value in row)})" for row in rows]
    values = ", ".join(listed) or f"({', '.join(['NULL'] * len(columns))})"
    casts = (f"column{n}::pg_catalog.{of} AS {name}" for n, (name, of) in enumerate(columns, 1))
    return f"SELECT {', '.join(casts)} FROM (VALUES {values}) AS own WHERE {bool(listed)}"


def _moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()
