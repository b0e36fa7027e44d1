"""The workload's `db`, over asyncpg or over an executor. It notes each statement's outcome."""

import re
from contextlib import asynccontextmanager, contextmanager
from datetime import datetime

import asyncpg
import pyarrow as pa

import asyncexec

ERRORS = (asyncpg.PostgresError, asyncexec.Error)
FIELDS = "sqlstate message hint table_name column_name constraint_name data_type_name".split()


def is_id(column):
    return column == "id" or column.endswith("_id")


def comparable(column, value):
    """Ids and readings of the clock differ between any two runs."""
    if value is not None and (is_id(column) or isinstance(value, datetime)):
        return "…"
    return str(value)


class Client:
    """What the workload calls. `outcomes` gets each statement, with its rows or its error."""

    def __init__(self, outcomes):
        self.outcomes = outcomes

    async def fetch(self, sql, *args):
        with self._noting(sql) as outcome:
            count, rows = await self._run(sql, args)
            outcome += [count, *([comparable(*field) for field in row.items()] for row in rows)]
        return [tuple(row.values()) for row in rows]

    run = fetch

    async def fetchval(self, sql, *args):
        return (await self.fetch(sql, *args))[0][0]

    async def executemany(self, sql, rows):
        with self._noting(sql):
            await self._target.executemany(sql, rows)

    async def copy(self, table, columns, rows):
        with self._noting(f"COPY {table}") as outcome:
            outcome.append(await self._copy(table, columns, rows))

    @contextmanager
    def failing(self, sqlstate):
        """The block must raise this error."""
        try:
            yield
        except ERRORS as error:
            if error.sqlstate != sqlstate:
                raise
        else:
            raise AssertionError(f"expected SQLSTATE {sqlstate}")

    @contextmanager
    def _noting(self, sql):
        outcome = []
        self.outcomes.append((sql, outcome))
        try:
            yield outcome
        except ERRORS as error:
            outcome += [getattr(error, field) for field in FIELDS]
            # A detail may quote ids and times.
            outcome.append(re.sub(r"\d+", "0", error.detail or ""))
            raise


class AsyncpgClient(Client):
    @classmethod
    @asynccontextmanager
    async def connect(cls, dsn, outcomes):
        client = cls(outcomes)
        client._dsn, client._target = dsn, await asyncpg.connect(dsn)
        try:
            yield client
        finally:
            await client._target.close()

    def transaction(self):
        return self._target.transaction()

    def another(self):
        return self.connect(self._dsn, self.outcomes)

    async def _run(self, sql, args):
        statement = await self._target.prepare(sql)
        rows = await statement.fetch(*args)
        count = statement.get_statusmsg().split()[-1]
        return int(count) if count.isdigit() else 0, rows

    async def _copy(self, table, columns, rows):
        status = await self._target.copy_records_to_table(table, columns=columns, records=rows)
        return int(status.split()[-1])


class ExecutorClient(Client):
    def __init__(self, executor, outcomes):
        super().__init__(outcomes)
        self._executor = self._target = executor

    @asynccontextmanager
    async def transaction(self):
        outer = self._target
        try:
            async with outer.transaction() as self._target:
                yield
        finally:
            self._target = outer

    @asynccontextmanager
    async def another(self):
        yield ExecutorClient(self._executor, self.outcomes)

    async def _run(self, sql, args):
        result = await self._target.run(sql, *args)
        return result.rowcount, [
            dict(zip(result.columns, row, strict=True)) for row in result.rows()
        ]

    async def _copy(self, table, columns, rows):
        data = pa.table(list(zip(*rows, strict=True)), names=columns)
        return (await self._target.copy(table, data)).rowcount
