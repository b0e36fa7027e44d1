"""Translates one database's OIDs of types and tables to those of a client's home shard."""

from __future__ import annotations

import asyncio
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Iterable,
    Mapping,
    Sequence,
)
from contextlib import asynccontextmanager, nullcontext, suppress
from time import monotonic
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from asyncexec.errors import Error, PlanError, ShardUnavailable
from asyncexec.postgres.metadata_query import MetadataQuery, answers, question
from asyncexec.postgres.pool.pool import Pool
from asyncexec.postgres.protocol.settings import Settings
from asyncexec.server.wire.types import BUILT_IN, FIRST_ASSIGNED_OID, WireType
from asyncexec.session.session import Session
from asyncexec.topology.shard import Shard
from asyncexec.transactions.internal import metadata_query

T = TypeVar("T")

_PARTS = """CASE
    WHEN t.typtype = 'd' THEN ARRAY[t.typbasetype]
    WHEN t.typtype = 'r' THEN ARRAY(SELECT rngsubtype FROM pg_range WHERE rngtypid = t.oid)
    WHEN t.typtype = 'm' THEN ARRAY(SELECT rngtypid FROM pg_range WHERE rngmultitypid = t.oid)
    WHEN t.typtype = 'c' THEN ARRAY(
        SELECT atttypid FROM pg_attribute
        WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped ORDER BY attnum)
    WHEN t.typlen = -1 AND t.typelem <> 0 THEN ARRAY[t.typelem]
    ELSE '{}' END"""
_TYPES = f"""
WITH RECURSIVE wanted(oid) AS (
    SELECT unnest($1::text[]::oid[])
    UNION SELECT unnest({_PARTS}) FROM wanted JOIN pg_type t USING (oid)
)
SELECT json_build_array(
    t.oid::int8, n.nspname, t.typname, t.typlen, t.typtype, t.typdelim, ({_PARTS})::int8[],
    (SELECT prosrc FROM pg_proc WHERE oid = t.typsend))
FROM wanted JOIN pg_type t USING (oid) JOIN pg_namespace n ON n.oid = t.typnamespace
"""
_TYPES_BY_NAME = """
SELECT to_json(coalesce((
    SELECT t.oid::int8 FROM pg_type t JOIN pg_namespace n ON n.oid = t.typnamespace
    WHERE n.nspname = w.schema::name AND t.typname = w.name::name), 0))
FROM unnest($1::text[], $2::text[]) WITH ORDINALITY w(schema, name, n) ORDER BY w.n
"""
_TABLES = """
SELECT json_build_array(c.oid::int8, n.nspname, c.relname, (
    SELECT json_object_agg(attname, attnum) FROM pg_attribute
    WHERE attrelid = c.oid AND NOT attisdropped))
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE {}
"""
_TABLES_BY_OID = _TABLES.format("c.oid = ANY ($1::text[]::oid[])")
_TABLES_BY_NAME = _TABLES.format(
    "n.nspname = ANY ($1::text[]::name[]) AND c.relname = ANY ($2::text[]::name[])"
)
_NAMED_TYPES = "SELECT pg_catalog.to_json(pg_catalog.unnest($1::text[])::regtype::oid::int8)"
_CATALOG_ONLY = (("search_path", "pg_catalog, pg_temp"), ("jit", "off"))

_MAX_KEPT = 4096
# Few clients use a column's table, so no statement waits longer for a shard that it does not read.
_TABLE_PATIENCE_SECONDS = 1.0


class Table(NamedTuple):
    """A table in the home shard, and its columns' numbers there, by their numbers elsewhere."""

    oid: int
    numbers: Mapping[int, int]


# What was found for a database's OID, and when: by that database, a home shard and a finder.
_Kept = dict[int, tuple[float, Any]]
_KEPT: WeakKeyDictionary[Pool, dict[tuple[str, str], _Kept]] = WeakKeyDictionary()


class Directory:
    """Types and tables are matched by name. The clients of an executor share what was found."""

    def __init__(self, session: Session, home: Shard) -> None:
        self.session = session
        self.home = home

    async def types(self, shard: Shard, oids: Iterable[int]) -> Mapping[int, WireType | None]:
        """None for one that the home shard lacks, or lacks a part of."""
        if wanted := set(oids) - BUILT_IN.keys():
            return {**BUILT_IN, **await self._kept(shard, wanted, self._find_types)}
        return BUILT_IN

    async def tables(self, shard: Shard, oids: Iterable[int]) -> Mapping[int, Table | None]:
        wanted = set(oids) - {0}
        return await self._kept(shard, wanted, self._find_tables) if wanted else {}

    async def named(self, names: Sequence[str]) -> list[int]:
        """The OIDs of types as SQL writes them."""
        return await self.ask(self.home, _NAMED_TYPES, names, settings=self.settings_on(self.home))

    async def known(self, oids: Sequence[int]) -> list[WireType]:
        """Those that a client names."""
        found = await self.types(self.home, oids)
        for oid in oids:
            if found[oid] is None:
                raise PlanError(f"type with OID {oid} does not exist", sqlstate="42704")
        return list(filter(None, map(found.get, oids)))

    def settings_on(self, shard: Shard) -> Settings:
        """Those under which the session's statements run there."""
        session = self.session
        common = session.state.planner_for(session.settings).catalog.common_settings
        return session.settings.under((*common.corrections(shard.pool), *shard.own_path))

    async def ask(
        self, shard: Shard, sql: str, *lists: Iterable[str], settings: Settings = _CATALOG_ONLY
    ) -> list[Any]:
        step = question(sql, *lists)
        async with self.asking(shard, settings) as asking:
            await asking.ask(step)
        return answers(step)

    @asynccontextmanager
    async def asking(self, shard: Shard, settings: Settings) -> AsyncIterator[MetadataQuery]:
        """Inside the session's transaction, which sees the types that it has made itself."""
        block, tasks = self.session.block, self.session.state.shards.tasks
        with block.transaction.lending() if block else nullcontext():
            async with metadata_query(shard.pool, shard.name, settings, tasks) as asking:
                yield asking

    async def _kept(
        self,
        shard: Shard,
        oids: Collection[int],
        find: Callable[[Shard, Collection[int]], Awaitable[dict[int, T]]],
    ) -> dict[int, T | None]:
        """An answer lasts as long as the planner's catalog, or while no other can be had."""
        session, now = self.session, monotonic()
        kept = _KEPT.setdefault(shard.pool, {}).setdefault((self.home.name, find.__name__), {})
        since = (session.block or session.state).planner_for(session.settings).catalog.made_at
        entries = {oid: kept[oid] for oid in oids if oid in kept}
        if due := [oid for oid in oids if oid not in entries or entries[oid][0] < since]:
            try:
                found = await find(shard, due)
            except ShardUnavailable as error:
                if len(entries) < len(oids):
                    error.hint = f'A client is given the types of the shard "{self.home.name}".'
                    raise
            else:
                entries |= {oid: (now, found.get(oid)) for oid in due}
                if len(kept) > _MAX_KEPT:
                    kept.clear()
                kept |= entries
        return {oid: value for oid, (_, value) in entries.items()}

    async def _find_types(self, shard: Shard, oids: Collection[int]) -> dict[int, WireType | None]:
        rows = {row[0]: row[1:] for row in await self.ask(shard, _TYPES, map(str, oids))}
        tenants, at_home = self._tenants(), {oid: oid for oid in rows}
        if shard != self.home and (own := [oid for oid in rows if oid >= FIRST_ASSIGNED_OID]):
            schemas = (self._at_home(rows[oid][0], tenants) for oid in own)
            there = await self.ask(self.home, _TYPES_BY_NAME, schemas, (rows[n][1] for n in own))
            at_home.update(zip(own, there, strict=True))
        found: dict[int, WireType | None] = dict(BUILT_IN)

        def define(oid: int) -> WireType | None:
            if oid not in found and at_home.get(oid):
                schema, name, length, category, delimiter, inner, send = rows[oid]
                parts = tuple(filter(None, map(define, inner)))
                if len(parts) == len(inner):
                    form = (send or "").removesuffix("send").removesuffix("_")
                    if category == "d":
                        form, parts = parts[0].form, parts[0].parts
                    schema = None if schema in tenants else schema
                    found[oid] = WireType(
                        at_home[oid], schema, name, length, form, parts, delimiter
                    )
            return found.get(oid)

        return {oid: define(oid) for oid in oids}

    async def _find_tables(self, shard: Shard, oids: Collection[int]) -> dict[int, Table]:
        here = await self._ask_briefly(shard, _TABLES_BY_OID, map(str, oids))
        tenants = self._tenants()
        names = [(self._at_home(schema, tenants), name) for _, schema, name, _ in here]
        there = await self._ask_briefly(self.home, _TABLES_BY_NAME, *zip(*names, strict=True))
        by_name = {(schema, name): (oid, columns) for oid, schema, name, columns in there}
        found = {}
        for (oid, _, _, ours), name in zip(here, names, strict=True):
            if name in by_name:
                at_home, theirs = by_name[name]
                found[oid] = Table(at_home, {ours[c]: theirs[c] for c in ours or () if c in theirs})
        return found

    async def _ask_briefly(self, shard: Shard, sql: str, *lists: Iterable[str]) -> list[Any]:
        """No rows if it fails. A transaction's own connection is never given up on."""
        block = self.session.block
        is_held = block is not None and shard.pool in block.transaction.leases.by_pool
        if lists and (is_held or not self.session.state.shards.health.doubts(shard)):
            with suppress(Error, TimeoutError):
                async with asyncio.timeout(None if is_held else _TABLE_PATIENCE_SECONDS):
                    return await self.ask(shard, sql, *lists)
        return []

    def _tenants(self) -> set[str | None]:
        return {shard.schema for shard in self.session.state.shards.by_name.values()}

    def _at_home(self, schema: str, tenants: Collection[str | None]) -> str:
        return (self.home.schema or "public") if schema in tenants else schema
