"""How an audit talks to the databases: in the transaction that it checks, where that has one."""

from __future__ import annotations

import json
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any

from asyncexec.execution.plan_state import PlanState
from asyncexec.execution.query import Query
from asyncexec.execution.query_state import QueryState
from asyncexec.execution.scope import QueryScope
from asyncexec.nodes.base import Input
from asyncexec.nodes.planned_scan import PlannedScan
from asyncexec.nodes.scope import Scope
from asyncexec.postgres.metadata_query import Description
from asyncexec.postgres.pool.pool import Pool
from asyncexec.postgres.protocol.settings import Settings
from asyncexec.postgres.scan_spec import ScanSpec
from asyncexec.topology.shard import Shard
from asyncexec.values import types
from asyncexec.values.batch import Batch
from asyncexec.values.types import Column

# So that every copy prints a value alike, and in a form that any session reads back.
_FOR_QUESTIONS = (
    ("TimeZone", "UTC"),
    ("DateStyle", "ISO"),
    ("IntervalStyle", "iso_8601"),
    ("extra_float_digits", "3"),
    ("bytea_output", "hex"),
    ("jit", "off"),
)
# A server would plan a question about its catalog each time, which takes longer than answering it.
PLANNED_ONCE = (("plan_cache_mode", "force_generic_plan"),)
_TEXTS = types.array_of(types.TEXT)
_ANSWER = (Column("answer", types.TEXT),)


@dataclass(frozen=True, kw_only=True)
class UntypedScan(PlannedScan):
    """A scan of the audit's whose types the server is asked for."""

    def _spec(self, scope: Scope) -> ScanSpec:
        return replace(super()._spec(scope), known=None)


def question(shard: Shard, sql: str, *lists: Iterable[str], more: Settings = ()) -> PlannedScan:
    """Its parameters are arrays of text, and its rows are JSON. It leaves no setting behind."""
    return PlannedScan(
        shard.name,
        sql,
        tuple(map(list, lists)),
        known=Description((_TEXTS,) * len(lists), _ANSWER),
        settings=(("search_path", None), *_FOR_QUESTIONS, *more),
        effect="peeks",
    )


async def answers(batches: AsyncGenerator[Batch, None]) -> list[Any]:
    async with aclosing(batches):
        return [json.loads(text) async for b in batches for text in b.arrays[0].to_pylist()]


async def batches_of(scope: Scope) -> AsyncGenerator[Batch, None]:
    async with scope.run() as batches:
        async for batch in batches:
            yield batch


class Asker:
    """Runs the audit's own statements.

    `written` has a shard of each database in which the query may have written.
    """

    def __init__(
        self, query: QueryState, written: Mapping[Pool, Shard], shards: Mapping[str, Shard]
    ) -> None:
        self.written = written
        self._query = query
        self._shards = shards
        self._any = {shard.pool: shard for shard in reversed([*shards.values()])} | {**written}

    def shard(self, pool: Pool) -> Shard:
        return self._any[pool]

    async def ask(self, pool: Pool, sql: str, *lists: Iterable[str]) -> list[Any]:
        return await answers(self.run(question(self.shard(pool), sql, *lists, more=PLANNED_ONCE)))

    async def ask_about_keys(self, pool: Pool, sql: str, keys: Iterable[str]) -> list[Any]:
        """Its best plan depends on how many they are."""
        return await answers(self.run(question(self.shard(pool), sql, keys)))

    async def ask_as_committed(self, pool: Pool, sql: str) -> list[Any]:
        """On another connection, which does not wait for a lock that the audited one holds."""
        scan = question(self.shard(pool), sql, more=(("lock_timeout", "100"),))
        return await answers(self._run_apart(scan, lent=False))

    async def write(
        self, shard: Shard, sql: str, *lists: Sequence[str | None], settings: Settings = ()
    ) -> None:
        known = Description((_TEXTS,) * len(lists), ())
        scan = PlannedScan(shard.name, sql, lists, known=known, settings=settings, effect="repeats")
        await self.finish(scan)

    async def finish(self, scan: PlannedScan) -> None:
        async for _ in self.run(scan):
            pass

    def run(self, scan: PlannedScan) -> AsyncGenerator[Batch, None]:
        if self._shards[scan.shard].pool not in self.written:
            return self._run_apart(scan, lent=True)
        state = PlanState.in_role(Input(scan, compared=True, caught=True))
        return batches_of(QueryScope(self._query, state))

    async def _run_apart(self, scan: PlannedScan, *, lent: bool) -> AsyncGenerator[Batch, None]:
        transaction = self._query.connections.transaction
        held = lent and transaction.leases.lend(self._shards[scan.shard].pool)
        environment = replace(self._query.environment, shards=self._shards)
        query = Query(scan, environment, transaction=transaction if held else None).start()
        try:
            async for batch in query.output:
                yield batch
        finally:
            await query.close()
