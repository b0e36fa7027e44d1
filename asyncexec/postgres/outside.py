"""Statements that cannot run inside a transaction, on a database's primary."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from asyncexec.errors import UnsupportedError
from asyncexec.postgres import messages
from asyncexec.postgres.failures import flight_failure
from asyncexec.postgres.flight import Step
from asyncexec.postgres.leases import Leases
from asyncexec.postgres.pool import Pool
from asyncexec.postgres.retries import Retries
from asyncexec.postgres.settings import Settings, set_for_the_session
from asyncexec.postgres.transaction import Transaction
from asyncexec.runtime.tasks import Tasks
from asyncexec.sql.outline import outline


class Outside:
    """A connection on which no transaction has begun. Each statement sees what is there by then."""

    def __init__(self, transaction: Transaction, shard: str) -> None:
        self._transaction = transaction
        self._shard = shard

    async def rows(self, sql: str, *values: str) -> list[list[Any]]:
        step = Step(messages.command(sql, [value.encode() for value in values]))
        await self._send(step, sql)
        return step.rows

    async def run(self, script: Sequence[str], settings: Settings) -> bytes:
        """A user's statements, each of which commits by itself. Gives the last command tag."""
        connection, sql = self._transaction.connection, script[0]
        await self._send(Step(messages.command("")), sql)  # after which a pooler is known of
        sets = any(outline(statement).command == "SET" for statement in script)
        if (settings or sets) and not connection.is_direct:
            raise UnsupportedError(
                "through a pooler, only a transaction can be given a schema or settings",
                shard=self._shard,
                sql=sql,
                hint="Connect to the server itself for this statement.",
            )
        try:
            if settings:
                await self._send(Step(set_for_the_session(settings)), sql)
            for sql in script:
                await self._send(step := Step(messages.command(sql)), sql)
        finally:
            self._transaction.reset_later = connection.is_direct
        return step.tag or b""

    async def _send(self, step: Step, sql: str) -> None:
        flight = self._transaction.send_as_it_is([step])
        try:
            await flight.done
        finally:
            self._transaction.abandon(flight)
        if failure := flight_failure(flight, self._shard, sql):
            raise failure


@asynccontextmanager
async def outside(pool: Pool, shard: str, tasks: Tasks) -> AsyncIterator[Outside]:
    leases = Leases.for_one_statement(pool, shard, tasks, writes=True)
    lease = leases.claim(pool, shard)
    try:
        yield Outside(await Retries(leases, lease, shard, None).connect(), shard)
    finally:
        lease.drop()
        await leases.close()
