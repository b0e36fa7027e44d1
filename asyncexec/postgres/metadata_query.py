"""Questions that the executor asks a database on its own behalf, each in one round trip."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from asyncexec.postgres.failures import request_failure
from asyncexec.postgres.local_transaction import LocalTransaction
from asyncexec.postgres.pool.pool import Pool
from asyncexec.postgres.protocol import describe, messages
from asyncexec.postgres.protocol.pipeline import DescribeStep, Step
from asyncexec.postgres.protocol.settings import Settings, set_locally
from asyncexec.postgres.retries import Retries
from asyncexec.values import arrays
from asyncexec.values.types import STRINGS, Column, Columns, PgType, array_of


@dataclass(frozen=True, eq=False)
class Origin:
    """A description as its shard gave it, in that database's OIDs."""

    shard: str
    sql: str
    parameter_oids: tuple[int, ...]
    fields: tuple[messages.Field, ...]


class Description(NamedTuple):
    """The types that a statement takes and gives."""

    parameters: tuple[PgType, ...]
    columns: Columns
    origin: Origin | None = None


def question(sql: str, *lists: Iterable[str]) -> Step:
    """Its parameters are arrays of text."""
    return Step(messages.command(sql, [arrays.literal(list(texts)).encode() for texts in lists]))


def answers(step: Step) -> list[Any]:
    """The rows of a question that selects one JSON value."""
    return [json.loads(row[0]) for row in step.rows]


class MetadataQuery:
    """Asks one database, and asks again if the connection fails."""

    def __init__(
        self,
        retries: Retries,
        transaction: LocalTransaction,
        pool: Pool,
        shard: str,
        settings: Settings,
    ) -> None:
        self.encoding = transaction.connection.backend.encoding
        self._retries = retries
        self._pool = pool
        self._shard = shard
        self._settings = settings

    async def ask(self, *steps: Step, sql: str | None = None) -> None:
        while True:
            transaction = await self._retries.connect()
            settings = [Step(set_locally(self._settings))] if self._settings else []
            for step in steps:
                step.rows.clear()
            request = await transaction.send([*settings, *steps], undone=transaction.keeps_effects)
            try:
                await request.done
            finally:
                again = request.ignored and request.lost is None
                transaction.abandon(request)
            if not again:
                if (failure := request_failure(request, self._shard, sql)) is None:
                    return
                await self._retries.after(failure, transaction)

    async def learn_types(self, oids: Iterable[int]) -> None:
        if look_up := describe.ask_types(self._pool.types, oids):
            await self.ask(look_up)
            self._pool.types.learn(look_up.rows)

    async def describe(self, sql: str, width: int = 0) -> Description:
        """Given its `width` in columns, a query with no parameters is described with collations."""
        described = DescribeStep(b"", sql, ())
        collations = describe.ask_collations(sql, width, range(width)) if width else None
        await self.ask(described, *filter(None, [collations]), sql=sql)
        fields, types = described.fields or (), self._pool.types
        await self.learn_types([*described.parameter_oids, *(field.type_oid for field in fields)])
        found = describe.read_collations(collations, self.encoding) if collations else {}
        columns = []
        for position, field in enumerate(fields):
            pg_type = types.resolve(field.type_oid, field.typmod)
            if position in found and (base := pg_type.element or pg_type).kind in STRINGS:
                base = replace(base, collation=found[position])
                pg_type = base if pg_type.element is None else array_of(base)
            columns.append(Column(field.name, pg_type))
        origin = Origin(self._shard, sql, described.parameter_oids, fields)
        return Description(tuple(map(types.resolve, origin.parameter_oids)), tuple(columns), origin)
