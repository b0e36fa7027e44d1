"""The ways to run a statement, which an executor and its transactions share."""

from __future__ import annotations

from collections.abc import AsyncIterable, Awaitable, Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from asyncexec.config import checks
from asyncexec.errors import PlanError, UnsupportedError
from asyncexec.nodes.base import Node
from asyncexec.nodes.local_scan import LocalScan
from asyncexec.result import Result, Row, Stream
from asyncexec.session.commands import Command
from asyncexec.session.many.runner import Rows, execute_many
from asyncexec.session.portal import Outcome, Portal
from asyncexec.session.session import ExecuteOptions, Session
from asyncexec.session.staged_script import execute_script
from asyncexec.session.statement import Sql, Statement, as_query
from asyncexec.sql import quote
from asyncexec.topology.shard import find_shard
from asyncexec.values.feed import Feed


class Queries:
    """A client of `session`, whose statements are for the shards of `restriction`, or for all."""

    def __init__(self, session: Session, restriction: tuple[str, ...] | None = None) -> None:
        self.session = session
        self.restriction = restriction

    @property
    def shards(self) -> list[str]:
        only = self.restriction
        return list(self.session.state.shards.by_name if only is None else only)

    async def run(
        self,
        query: Node | Sql,
        /,
        *args: object,
        timeout: float | None = None,
        partial: bool = False,
        atomic: bool | None = None,
    ) -> Result:
        """All the rows of a plan or of SQL, in which `args` are $1, $2, …

        With `atomic=False`, a write to several databases commits each by itself.
        """
        return Result(await self._execute(query, args, ExecuteOptions(timeout, partial, atomic)))

    def stream(
        self,
        query: Node | Sql,
        /,
        *args: object,
        timeout: float | None = None,
        partial: bool = False,
        atomic: bool | None = None,
        numeric: pa.DataType | None = None,
    ) -> Stream:
        """The rows as they come. `numeric` is the type for numerics with no scale, else text."""
        return Stream(self._bind(query, args, ExecuteOptions(timeout, partial, atomic)), numeric)

    async def explain(
        self,
        query: Node | Sql,
        /,
        *args: object,
        analyze: bool = False,
        timeout: float | None = None,
        partial: bool = False,
    ) -> str:
        """The plan as text. With `analyze` the query is run, and its rows are thrown away."""
        portal = self._bind(query, args, ExecuteOptions(timeout, partial))
        return await portal.explain(analyze=checks.flag("analyze", analyze))

    async def each(
        self,
        sql: Sql,
        /,
        *args: object,
        timeout: float | None = None,
        partial: bool = False,
        atomic: bool | None = None,
    ) -> Result:
        """Run a statement or a script as it is on every shard. The first column is `_shard`.

        With `atomic=False` each shard commits by itself, and those that fail are in `failures`.
        """
        if isinstance(sql, Node):
            raise PlanError(f"each takes SQL, not {type(sql).__name__}")
        self._check_usable()
        text, values = as_query(sql, args)
        script = Statement(text, self.restriction, each=True)
        options = ExecuteOptions(timeout, partial, atomic)
        return Result(await execute_script(self.session, script, values, options))

    async def fetch(
        self, query: Node | Sql, /, *args: object, timeout: float | None = None
    ) -> list[Row]:
        return Result(await self._execute(query, args, ExecuteOptions(timeout))).rows()

    async def fetchrow(
        self, query: Node | Sql, /, *args: object, timeout: float | None = None
    ) -> Row | None:
        result = Result(
            await self._execute(query, args, ExecuteOptions(timeout, first_row_only=True))
        )
        return next(iter(result.rows()), None)

    async def fetchval(
        self, query: Node | Sql, /, *args: object, column: int = 0, timeout: float | None = None
    ) -> Any:
        row = await self.fetchrow(query, *args, timeout=timeout)
        return None if row is None else row[column]

    async def executemany(
        self, sql: str, rows: Rows, /, *, timeout: float | None = None, atomic: bool | None = None
    ) -> None:
        """Run a statement once for each row of arguments, in order. All are kept, or none.

        `rows` is any iterable or async iterable. `timeout` is for them all.
        """
        self._check_usable()
        if isinstance(rows, str | bytes | Mapping) or not isinstance(
            rows, Iterable | AsyncIterable
        ):
            raise PlanError(f"executemany takes an iterable of rows, not {type(rows).__name__}")
        if not isinstance(sql, str):
            raise PlanError(f"executemany takes SQL as text, not {type(sql).__name__}")
        statement, _ = self._prepare(sql, ())
        if isinstance(statement, Command):
            message = f"{statement.kind.value} takes no arguments"
            raise self.session.fail(UnsupportedError(message, sqlstate="0A000", hint="Use run()."))
        await execute_many(self.session, statement, rows, ExecuteOptions(timeout, atomic=atomic))

    async def copy(
        self,
        table: str | Sequence[str],
        data: object,
        /,
        *,
        timeout: float | None = None,
        atomic: bool | None = None,
    ) -> Result:
        """Load Arrow data by binary COPY, each row on its shard. Columns are matched by name.

        `table` is a name as the catalog has it, which a shard or a schema and a dot may precede.
        """
        feed = Feed(data)
        parts = table.split(".") if isinstance(table, str) else table
        if not isinstance(parts, Sequence) or not parts or not all(map(_is_a_name, parts)):
            raise PlanError(f"copy takes the name of a table, not {table!r}")
        path = ".".join(map(quote.identifier, parts))
        await feed.open()
        if feed.names is None:
            return await self.run(LocalScan(pa.table({})), timeout=timeout, atomic=atomic)
        if not feed.names or not all(feed.names):
            raise PlanError("the rows to copy must have columns, each with a name")
        sql = f"COPY {path} ({', '.join(map(quote.identifier, feed.names))}) FROM STDIN"
        return Result(
            await self._execute(sql, (), ExecuteOptions(timeout, atomic=atomic, data=feed))
        )

    def _narrowed(self, names: Sequence[str]) -> tuple[str, ...]:
        # With discovery a name may be new, which its first query will find out.
        if self.restriction is not None or not self.session.options.discover:
            for name in names:
                find_shard(dict.fromkeys(self.shards), name)
        return tuple(dict.fromkeys(names))

    def _execute(
        self, query: object, args: Sequence[object], options: ExecuteOptions
    ) -> Awaitable[Outcome]:
        statement, args = self._prepare(query, args)
        if isinstance(statement, Command):
            return self.session.obey(statement, args, options, self.restriction)
        return self.session.execute(statement, args, options)

    def _bind(self, query: object, args: Sequence[object], options: ExecuteOptions) -> Portal:
        statement, args = self._prepare(query, args)
        if isinstance(statement, Command):
            message = f"{statement.kind.value} has no plan and no rows"
            raise self.session.fail(UnsupportedError(message, sqlstate="0A000", hint="Use run()."))
        return self.session.bind(statement, args, options)

    def _prepare(
        self, query: object, args: Sequence[object]
    ) -> tuple[Statement | Command, Sequence[object]]:
        """Tasks share the session, so no SQL of theirs may begin or end its transaction."""
        self._check_usable()
        query, args = as_query(query, args)
        statement = self.session.prepare(query, self.restriction)
        if isinstance(statement, Command) and statement.kind.delimits:
            raise self.session.fail(statement.refusal())
        return statement, args

    def _check_usable(self) -> None:
        """Raises if a statement would not run where its caller expects."""


def _is_a_name(part: object) -> bool:
    return isinstance(part, str) and part != ""
