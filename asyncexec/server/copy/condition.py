"""The WHERE of a COPY FROM, which the planner computes for a batch of rows at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from asyncexec.errors import Error, UnsupportedError
from asyncexec.planner.logical.type_names import type_sql
from asyncexec.server.copy.statement import Copy
from asyncexec.server.wire.binary.converter import crosses_borders
from asyncexec.server.wire.signature import ResultColumn
from asyncexec.session.session import Session
from asyncexec.session.statement import Statement
from asyncexec.sql import quote
from asyncexec.values import types
from asyncexec.values.batch import Vector
from asyncexec.values.text import to_array_literal

_UNDEFINED_COLUMN = "42703"


class Condition(NamedTuple):
    """`statement` gives the positions of the rows that meet it, from an array for each column."""

    session: Session  # another than the client's, which is busy with the COPY
    statement: Statement
    columns: Sequence[ResultColumn]

    @classmethod
    async def of(
        cls,
        copy: Copy,
        columns: Sequence[ResultColumn],
        session: Session,
        only: tuple[str, ...] | None,
    ) -> Condition:
        if crosses_borders(session, only):
            raise _refusal("with tenants on several servers")
        await session.describe(Statement(f"SELECT FROM {copy.table_sql} WHERE {copy.where}", only))
        values = ", ".join(
            f"pg_catalog.unnest(${n}::text[])::{_type(column)} AS {quote.identifier(column.name)}"
            for n, column in enumerate(columns, 2)
        )
        rows = f"SELECT pg_catalog.generate_series(0, $1::int) AS asyncexec_row, {values}"
        name = quote.identifier(copy.table[-1])
        sql = f"SELECT asyncexec_row FROM ({rows}) AS {name} WHERE {copy.where}"
        condition = cls(session.fork(), Statement(sql, only), columns)
        try:
            await condition.session.describe(condition.statement)
        except Error as error:
            if error.sqlstate == _UNDEFINED_COLUMN:
                raise _refusal("on a column that is not copied") from None
            raise
        return condition

    async def filter(self, rows: pa.Table) -> pa.Table:
        literals = [
            to_array_literal([Vector(types.TEXT if a.type == pa.string() else c.held, a)]).decode()
            for c, a in zip(self.columns, (own.chunk(0) for own in rows.columns), strict=True)
        ]
        outcome = await self.session.execute(self.statement, [rows.num_rows - 1, *literals])
        kept = pa.chunked_array([batch.arrays[0] for batch in outcome.batches], pa.int32())
        return rows.take(kept.sort())


def _type(column: ResultColumn) -> str:
    is_rounded = column.held.precision is not None
    return type_sql(column.held) if is_rounded else column.type.sql


def _refusal(case: str) -> Error:
    return UnsupportedError(
        f"COPY … WHERE is not supported {case}",
        sqlstate="0A000",
        hint="Leave the rows out before you send them.",
    )
