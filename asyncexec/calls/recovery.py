"""Finishes the two-phase commits that a crash has left prepared. It is safe beside live writers.

A prepared transaction is touched only once its decider's transaction has ended, and is then told
what its own writer would tell it.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Literal, NamedTuple, TypeVar

from asyncexec.catalog.shards import Shard, Shards
from asyncexec.errors import ShardError
from asyncexec.postgres import decisions
from asyncexec.postgres.decisions import Decision
from asyncexec.postgres.outside import Outside, outside
from asyncexec.postgres.pool import Pool
from asyncexec.runtime.tasks import together

T = TypeVar("T")

# The backend of a client that has just died takes a moment to notice.
_PATIENCE_SECONDS = 3.0
_POLL_SECONDS = 0.02
_PREPARED = """SELECT gid FROM pg_catalog.pg_prepared_xacts
WHERE database = pg_catalog.current_database() ORDER BY prepared"""
_DECIDED = (
    f"SELECT name, pg_catalog.array_to_string(participants, ' ') FROM {decisions.SCHEMA}.decisions"
)


class Recovered(NamedTuple):
    """One prepared transaction.

    It is left "running" if its writer has yet to decide, and "unknown" if the database that decides
    is none of the executor's, or is down.
    """

    shard: str
    transaction: str
    outcome: Literal["committed", "rolled back", "running", "unknown"]


@dataclass(eq=False)
class _Database:
    shard: Shard
    digests: set[str] = field(default_factory=set)  # of all its shards' names
    identity: str | None = None
    decided: dict[str, list[str]] = field(default_factory=dict)  # with their participants
    prepared: dict[str, Decision] = field(default_factory=dict)
    failure: ShardError | None = None


async def recover(shards: Shards) -> list[Recovered]:
    """If a database cannot be reached, the rest is done before its error is raised."""
    by_pool: dict[Pool, _Database] = {}
    for shard in shards.by_name.values():
        by_pool.setdefault(shard.pool, _Database(shard)).digests.add(
            decisions.shard_digest(shard.name)
        )
    return await _Recovery(shards, list(by_pool.values())).run()


class _Recovery:
    def __init__(self, shards: Shards, databases: Sequence[_Database]) -> None:
        self._tasks = shards.tasks
        self._databases = databases
        self._until = monotonic() + _PATIENCE_SECONDS

    async def run(self) -> list[Recovered]:
        # In this order: a decision that is seen has had all its participants prepared.
        await together(self._on(database, self._read_decisions) for database in self._databases)
        await together(self._on(database, self._read_prepared) for database in self._databases)
        found = [r for own in await together(map(self._settle, self._databases)) for r in own]
        for failure in filter(None, (database.failure for database in self._databases)):
            raise failure
        await together(self._on(database, self._forget) for database in self._databases)
        return found

    async def _on(
        self, database: _Database, ask: Callable[[_Database, Outside], Awaitable[T]]
    ) -> T | None:
        try:
            if database.failure is None:
                async with outside(database.shard.pool, database.shard.name, self._tasks) as there:
                    return await ask(database, there)
        except ShardError as error:
            database.failure = error
        return None

    async def _read_decisions(self, database: _Database, there: Outside) -> None:
        facts = decisions.read_facts((await there.rows(decisions.FACTS))[0])
        database.identity = facts.database
        if facts.has_decisions:
            database.decided = {name: others.split() for name, others in await there.rows(_DECIDED)}

    async def _read_prepared(self, database: _Database, there: Outside) -> None:
        names = (name for (name,) in await there.rows(_PREPARED))
        database.prepared = {name: found for name in names if (found := Decision.of(name))}

    async def _settle(self, database: _Database) -> list[Recovered]:
        found = []
        for name, decision in list(database.prepared.items()):
            outcome = await self._outcome(decision)
            if outcome in ("committed", "rolled back"):

                async def finish(
                    _: _Database,
                    there: Outside,
                    name: str = name,
                    commit: bool = outcome == "committed",
                ) -> bool:
                    return await decisions.finish(there, name, commit=commit)

                by_us = await self._on(database, finish)
                if by_us is not None:
                    del database.prepared[name]
                if not by_us:
                    continue
            found.append(Recovered(database.shard.name, name, outcome))
        return found

    async def _outcome(
        self, decision: Decision
    ) -> Literal["committed", "rolled back", "running", "unknown"]:
        """Shards that began as copies of one server share an identity, so each of them is asked."""
        alike = [d for d in self._databases if d.identity == decision.database]
        named = [d for d in alike if decision.shard_digest in d.digests]
        complete = bool(named) or (bool(alike) and all(d.identity for d in self._databases))

        async def ask(_: _Database, there: Outside) -> bool | None:
            return await decision.is_committed(there)

        while True:
            answers = [await self._on(database, ask) for database in alike]
            if any(answers):
                return "committed"
            if not complete or any(database.failure for database in alike):
                return "unknown"
            if None not in answers:
                return "rolled back"
            if monotonic() > self._until:
                return "running"
            await asyncio.sleep(_POLL_SECONDS)

    async def _forget(self, database: _Database, there: Outside) -> None:
        """The decisions that nothing prepared can need, if all their participants are ours."""
        ours = {other.identity for other in self._databases}
        needed = {d.name for other in self._databases for d in other.prepared.values()}
        for name, participants in database.decided.items():
            if name not in needed and ours.issuperset(participants):
                await there.rows(decisions.FORGET, name)
