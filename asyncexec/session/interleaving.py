"""Interleaves sequences: for `setup`, and for a statement that is about to draw from them.

ALTER SEQUENCE waits for the transactions that have drawn, and keeps others from drawing until it
commits. So a family is locked on all its shards, read again, and only then changed.
"""

from __future__ import annotations

import asyncio
import logging
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import groupby
from time import monotonic
from typing import Any, NamedTuple

from asyncexec.catalog.sequences import survey
from asyncexec.catalog.sequences.family import Family
from asyncexec.catalog.sequences.lanes import interleaving
from asyncexec.catalog.sequences.survey import Ask, Wanted
from asyncexec.config.options import Options
from asyncexec.errors import Error, Option, Phrase, PlanError, ShardError
from asyncexec.postgres.autocommit import Autocommit
from asyncexec.postgres.commands import COMMIT
from asyncexec.postgres.metadata_query import answers, question
from asyncexec.postgres.pool.pool import Pool
from asyncexec.postgres.protocol import messages
from asyncexec.postgres.protocol.pipeline import Step
from asyncexec.postgres.protocol.settings import Settings, set_locally
from asyncexec.runtime.tasks import together
from asyncexec.sql import quote
from asyncexec.topology.session_settings import SessionSettings
from asyncexec.topology.shard import Shard
from asyncexec.topology.shards import Shards
from asyncexec.transactions.internal import from_the_reserve, metadata_query
from asyncexec.transactions.setup import Change

_log = logging.getLogger("asyncexec.sequences")

# Writers queue behind a lock that is waited for, and one of them may hold the next that is needed.
_LOCK_TIMEOUT = ("lock_timeout", "250ms")
_PATIENCE_SECONDS = 10.0
_LOCK_FAILURES = ("55P03", "40P01")
_BEGIN = messages.command("BEGIN ISOLATION LEVEL READ COMMITTED READ WRITE")
# Drawing a shard key, or passing an explicit value, needs what an identity's own draws do not.
_MAY_NOT_USE = """
SELECT DISTINCT pg_catalog.jsonb_build_array(n.nspname, s.relname, pg_catalog.quote_ident(rolname))
FROM pg_catalog.pg_depend d
JOIN pg_catalog.pg_class s ON (d.classid, d.objid, s.relkind) = (s.tableoid, s.oid, 'S')
JOIN pg_catalog.pg_namespace n ON n.oid = s.relnamespace
JOIN pg_catalog.pg_class t ON (d.refclassid, d.refobjid) = (t.tableoid, t.oid),
    pg_catalog.aclexplode(t.relacl) AS granted
JOIN pg_catalog.pg_roles r ON r.oid = grantee
WHERE deptype = 'i' AND privilege_type = 'INSERT' AND pg_catalog.pg_has_role(s.relowner, 'USAGE')
  AND CASE WHEN s.relkind = 'S'
      THEN NOT pg_catalog.has_sequence_privilege(r.oid, s.oid, 'USAGE') END ORDER BY 1"""


class Channel(NamedTuple):
    """Runs statements in a transaction of each database."""

    ask: Ask
    run: Callable[[Shard, str], Awaitable[None]]


class Interleaver:
    """Acts with the privileges of the role that `settings` choose."""

    def __init__(self, shards: Shards, options: Options, settings: SessionSettings) -> None:
        self._shards = shards
        self._options = options
        self._settings = settings

    async def set_up(self, *, dry_run: bool) -> list[Change]:
        """Every family, each in a transaction of its own."""
        families = await self.find(None, self.ask)
        await survey.read_state(families, self.ask, thorough=True)
        changes = []
        for family in families:
            planned = _changes(family)
            changes += planned if dry_run or not planned else await self.interleave(family)
        if changes and not dry_run:
            families = await self.find(None, self.ask)
            await survey.read_positions(families, self.ask)
        for warning in (warning for family in families for warning in family.shortages()):
            _log.warning("%s", warning)
        grants = await self._grants([family for family in families if not family.is_copied])
        for shard, own in groupby(() if dry_run else grants, lambda change: change.shard):
            async with self._transaction([self._shards.by_name[shard]]) as channel:
                await channel.run(self._shards.by_name[shard], _script(one.sql for one in own))
        return changes + grants

    async def find(self, wanted: Wanted | None, ask: Ask) -> list[Family]:
        """Those that several databases or tenants have."""
        families = await survey.find_families(self._shards, self._options, ask, wanted)
        return [family for family in families if family.members[1:] or family.is_copied]

    async def interleave(self, family: Family) -> list[Change]:
        """On connections of its own, so that it holds its locks only briefly."""
        give_up_at = monotonic() + _PATIENCE_SECONDS
        while True:
            try:
                async with self._transaction(m.shard for m in family.members) as channel:
                    return await self.interleave_in(family, channel)
            except ShardError as error:
                if error.sqlstate not in _LOCK_FAILURES:
                    raise
                if not await self._still_needed(family, self.ask):
                    return []
                if monotonic() > give_up_at:
                    reason = f'an open transaction on "{error.shard}" is using it'
                    raise needs_setup(family, reason, sqlstate="55P03") from None
            await asyncio.sleep(random.uniform(0.02, 0.2))

    async def interleave_in(self, family: Family, channel: Channel) -> list[Change]:
        if not all(member.privileges.owns for member in family.members):
            raise needs_setup(family, "only its owner can change that")
        for _, group in groupby(family.members, lambda member: member.shard.pool):
            own = [*group]
            locks = (f"ALTER SEQUENCE {m.sql} {'CYCLE' if m.cycles else 'NO CYCLE'}" for m in own)
            await channel.run(own[0].shard, _script(locks))
        changes = await self._still_needed(family, channel.ask)
        for shard, same in groupby(changes, lambda change: change.shard):
            await channel.run(self._shards.by_name[shard], _script(one.sql for one in same))
        return changes

    async def ask(self, shard: Shard, sql: str) -> list[Any]:
        step, settings = question(sql), self._in_force(shard)
        async with metadata_query(shard.pool, shard.name, settings, self._shards.tasks) as asking:
            await asking.ask(step)
        return answers(step)

    async def _still_needed(self, family: Family, ask_any: Ask) -> list[Change]:
        """Another executor may have been first."""
        pools = {member.shard.pool for member in family.members}

        async def ask(shard: Shard, sql: str) -> list[Any]:
            return await ask_any(shard, sql) if shard.pool in pools else []

        known = {member.sql for member in family.members}
        found = await self.find(Wanted(frozenset(m.name for m in family.members)), ask)
        same = [one for one in found if any(member.sql in known for member in one.members)]
        await survey.read_state(same, ask, thorough=True)
        return [change for one in same for change in _changes(one)]

    def _in_force(self, shard: Shard, *more: tuple[str, str]) -> Settings:
        return self._settings.under((*shard.default_path, ("jit", "off"), *more))

    async def _grants(self, families: list[Family]) -> list[Change]:
        members = {(m.shard.pool, m.schema, m.name): m for f in families for m in f.members}
        shards = [*{member.shard.pool: member.shard for member in members.values()}.values()]
        found = await together(self.ask(shard, _MAY_NOT_USE) for shard in shards)
        return [
            Change(shard.name, f"GRANT USAGE ON SEQUENCE {member.sql} TO {role}")
            for shard, rows in zip(shards, found, strict=True)
            for schema, name, role in rows
            if (member := members.get((shard.pool, schema, name)))
        ]

    @asynccontextmanager
    async def _transaction(self, shards: Iterable[Shard]) -> AsyncIterator[Channel]:
        """Each database commits by itself. If only some do, the next look finds what is left."""
        connections: dict[Pool, Autocommit] = {}

        async def ask(shard: Shard, sql: str) -> list[Any]:
            await connections[shard.pool].send([step := question(sql)])
            return answers(step)

        async def run(shard: Shard, sql: str) -> None:
            await connections[shard.pool].send([Step(messages.command(sql))])

        async with AsyncExitStack() as stack:
            for shard in shards:
                if shard.pool not in connections:
                    taking = from_the_reserve(shard.pool, shard.name, self._shards.tasks)
                    connections[shard.pool] = connection = await stack.enter_async_context(taking)
                    settings = set_locally(self._in_force(shard, _LOCK_TIMEOUT))
                    await connection.begin([Step(_BEGIN), Step(settings)])
            yield Channel(ask, run)
            await together(one.send([Step(COMMIT)]) for one in connections.values())


def needs_setup(family: Family, reason: str, sqlstate: str = "55000") -> Error:
    fault = family.fault(keys_too=True) if family.members[1:] else None
    return PlanError(
        f'the sequence "{family.name}" {fault or "may give the same values on another shard"}, '
        f"and {reason}",
        sqlstate=sqlstate,
        hint=Phrase("Run ", Option.SETUP, " as its owner, with every shard up."),
    )


def _changes(family: Family) -> list[Change]:
    return [Change(member.shard.name, sql) for member, sql in interleaving(family).items()]


def _script(statements: Iterable[str]) -> str:
    return f"DO {quote.literal('BEGIN ' + ''.join(f'{sql}; ' for sql in statements) + 'END')}"
