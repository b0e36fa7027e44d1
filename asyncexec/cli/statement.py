"""A statement to run, and the lossless batches that it gives."""

from __future__ import annotations

import os
import re
import sys
from argparse import Namespace
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

from asyncexec.cli.exits import UsageError
from asyncexec.cli.threads import in_a_daemon_thread
from asyncexec.executor import Executor
from asyncexec.nodes import Node
from asyncexec.nodes.planned_scan import PlannedScan
from asyncexec.nodes.query import Query
from asyncexec.queries import Queries
from asyncexec.result import Stream
from asyncexec.values.batch import Batch
from asyncexec.values.printing.style import SETTINGS, Style

_SHOW_STYLE = "SELECT " + ", ".join(f"pg_catalog.current_setting('{name}')" for name in SETTINGS)


@dataclass(frozen=True)
class Statement:
    sql: str | Node
    args: Sequence[object] = ()
    each: bool = False
    partial: bool = False


async def read_statement(arguments: Namespace) -> Statement:
    sql, path = arguments.sql, arguments.from_file
    if sql and _names_a_file(sql):
        path = sql
    if path is not None or sql in (None, "-"):
        if path is None and sql is None and sys.stdin.isatty():
            raise UsageError("no SQL is given", hint="Give it as an argument, or --from-file PATH.")
        sql = await in_a_daemon_thread(read_sql, path or "-")
    if not sql.strip():
        raise UsageError("the SQL is empty")
    if re.match(r"\s*([\w.-]+=)?(postgres[\w+]*://|host=)", sql):
        raise UsageError("a DSN stands where the SQL should", hint="Put --shard before each DSN.")
    return Statement(sql, arguments.param, arguments.each, arguments.partial)


def _names_a_file(text: str) -> bool:
    return text.lower().endswith(".sql") and (len(text.split()) == 1 or os.path.exists(text))


def read_sql(path: str) -> str:
    name, source = ("standard input", sys.stdin.fileno()) if path == "-" else (path, path)
    try:
        # Not through sys.stdin, whose lock this thread might hold as the process ends.
        with open(source, "rb", buffering=0, closefd=path != "-") as file:
            return file.readall().decode("utf-8-sig")
    except OSError as error:
        raise UsageError(f"could not read {name}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{name} is not saved as UTF-8") from None


class Run:
    """A stream whose batches keep PostgreSQL's values. The one user of a stream's insides."""

    def __init__(self, executor: Queries, statement: Statement) -> None:
        self.stream: Stream = executor.stream(
            statement.sql, *statement.args, partial=statement.partial
        )
        self._running = executor._shared.queries
        self._insides = cast(Any, self.stream)
        self._insides._export = lambda batch: batch
        self._insides._call.on_each_shard = self._each = statement.each

    @property
    def query(self) -> Query | None:
        """None while it is being planned."""
        query: Query | None = self._insides._query
        # A stream is given a write's query only once that has ended.
        return query or next(
            (q for q in self._running if isinstance(q, Query) and not q.stopped), None
        )

    @property
    def has_columns(self) -> bool:
        """Of its own, apart from the `_shard` that running on each shard adds."""
        return self.query is not None and len(self.query.columns or ()) > self._each

    @property
    def rowcount(self) -> int:
        """The rows returned; or for a write that returns no columns, the rows changed."""
        query = self.query
        assert query is not None
        changed = None if self.has_columns else query.affected_rows
        return query.stats.rows if changed is None else changed

    def companions(self) -> dict[str, int]:
        """For each shard whose statements also read other schemas of its database, how many."""
        read: defaultdict[str, set[str]] = defaultdict(set)
        for site in self.query.root.walk() if self.query else ():
            if isinstance(site.node, PlannedScan):
                read[site.node.shard].update(site.node.fused)
        return {shard: others for shard, names in read.items() if (others := len(names - {shard}))}

    async def plan(self) -> Node:
        plan: Node = await self._insides._call.plan()
        return plan

    async def batches(self) -> AsyncIterator[Batch]:
        """Inside `async with run.stream`. At least one, which tells the columns."""
        any_rows = False
        async for batch in self._insides:
            any_rows = True
            yield batch
        if not any_rows and self.query is not None:
            yield Batch.nulls(self.query.columns or ())


class Styles:
    """Finds the settings under which the shards would print a statement's values."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._shards = executor._shared.shards
        self._asked: Style | None = None

    async def prepare(self, statement: Statement) -> None:
        """Planning learns the servers' own values. Only a server can read those that are given."""
        given = {name.lower() for name, _ in self._shards.options.settings}
        must_ask = statement.each or any(name.lower() in given for name in SETTINGS)
        if must_ask and self._asked is None and (names := self._executor.shards):
            if statement.each:  # which needs no catalog, and may be about to make a declared table
                rows = (await self._executor.each(_SHOW_STYLE, partial=True)).rows()
                values = min(rows, key=lambda row: row[0] != names[0])[1:]
            else:
                (values,) = await self._executor.fetch(_SHOW_STYLE)
            self._asked = Style.of(dict(zip(SETTINGS, values, strict=True)))

    @property
    def current(self) -> Style:
        chosen = self._shards.conventions.chosen
        return self._asked or (Style.of(chosen) if chosen.keys() >= {*SETTINGS} else Style())
