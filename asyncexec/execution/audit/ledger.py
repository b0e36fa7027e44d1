"""The placed and replicated tables of each database, and how much a transaction has written."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from asyncexec.config.options import Options
from asyncexec.errors import Phrase, ShardError
from asyncexec.execution.audit.asking import PLANNED_ONCE, Asker, question
from asyncexec.nodes.planned_scan import PlannedScan
from asyncexec.postgres.own_rows import OWN_XID, is_own
from asyncexec.postgres.pool.pool import Pool
from asyncexec.runtime.tasks import together
from asyncexec.sql import quote
from asyncexec.topology.shard import Shard
from asyncexec.transactions import key_reader

# The relations that the declared names $1, with the keys $2, mean to the shards of this database:
# the tenants $3, and a shard with no schema if the flags $4 have 'plain'. A tenant uses the
# table in public if no tenant has its own, or if it is replicated, which its empty key tells.
_ROOTS = r"""roots AS (
    SELECT d.declared, d.key, c.oid, n.nspname, c.relname
    FROM ROWS FROM (pg_catalog.unnest($1::text[]), pg_catalog.unnest($2::text[]))
        AS d(declared, key)
    JOIN pg_catalog.pg_class c ON c.relname = ANY (ARRAY[
        d.declared, pg_catalog.substring(d.declared, '[.](.*)')]::name[])
    JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind IN ('r', 'p') AND c.relpersistence <> 't' AND CASE
        WHEN c.relname::text <> d.declared THEN n.nspname || '.' || c.relname = d.declared
        WHEN n.nspname::text IN (SELECT pg_catalog.unnest($3::text[])) THEN true
        WHEN 'plain' = ANY ($4::text[]) THEN pg_catalog.pg_table_is_visible(c.oid)
            OR n.nspname = 'public'
                AND pg_catalog.to_regclass(pg_catalog.quote_ident(c.relname)) IS NULL
        WHEN n.nspname = 'public' THEN (
            SELECT pg_catalog.count(*) FROM pg_catalog.pg_class o
            JOIN pg_catalog.pg_namespace t ON t.oid = o.relnamespace
            WHERE o.relname = c.relname
              AND t.nspname::text IN (SELECT pg_catalog.unnest($3::text[]))
        ) < CASE WHEN d.key = '' THEN pg_catalog.cardinality($3::text[]) ELSE 1 END
    END)"""
_COUNTING = "pg_catalog.current_setting('track_counts')::bool"
# The counters may still include earlier transactions, so only their growth tells anything.
_LEDGER = f"""
WITH RECURSIVE {_ROOTS}, anchored(oid) AS (
    SELECT oid FROM roots WHERE key <> '' UNION
    SELECT conrelid FROM anchored JOIN pg_catalog.pg_trigger ON tgrelid = anchored.oid
    JOIN pg_catalog.pg_constraint k ON k.oid = tgconstraint AND confrelid = anchored.oid
), family AS (
    SELECT oid AS member, ARRAY[relname] AS names, * FROM roots
    UNION ALL
    SELECT oid, ARRAY[relname], '', NULL, oid,
        (SELECT nspname FROM pg_catalog.pg_namespace n WHERE n.oid = relnamespace), relname
    FROM anchored JOIN pg_catalog.pg_class USING (oid)
    WHERE NOT relispartition AND oid NOT IN (SELECT oid FROM roots)
    UNION ALL
    SELECT inhrelid, names || (SELECT relname FROM pg_catalog.pg_class WHERE oid = inhrelid),
        declared, key, oid, nspname, relname
    FROM family JOIN pg_catalog.pg_inherits ON inhparent = member)
SELECT pg_catalog.json_build_array(
    {_COUNTING},
    EXISTS (SELECT FROM pg_catalog.pg_trigger WHERE tgdeferrable AND NOT tgisinternal),
    (SELECT pg_catalog.json_agg(pg_catalog.json_build_array(
        c.oid::int8, f.declared, f.nspname, f.names,
        CASE WHEN pg_catalog.has_table_privilege(c.oid, 'SELECT') THEN (
            SELECT nspname FROM pg_catalog.pg_namespace WHERE oid = c.relnamespace) END,
        c.relfilenode::int8,
        (SELECT pg_catalog.string_agg(
             attnum || CASE WHEN f.key = '' THEN attmissingval::text ELSE '' END, ' '
             ORDER BY attnum)
         FROM pg_catalog.pg_attribute WHERE attrelid = c.oid AND attname = f.key
             OR attrelid = c.oid AND f.key = '' AND atthasmissing),
        pg_catalog.row_security_active(f.oid) OR pg_catalog.row_security_active(c.oid),
        CASE WHEN f.key <> ''
            AND (c.relrowsecurity OR NOT pg_catalog.has_table_privilege(c.oid, 'SELECT')
                 OR pg_catalog.row_security_active(f.oid))
        THEN (SELECT ARRAY[name, pg_catalog.format_type(atttypid, atttypmod)]
              FROM pg_catalog.pg_attribute, {key_reader.reader("f.relname", "f.key")} AS r(name)
              WHERE attrelid = c.oid AND attname = f.key) END,
        ARRAY(SELECT indexrelid::int8 FROM pg_catalog.pg_index
              WHERE indrelid = c.oid AND f.key IS DISTINCT FROM ''
                AND (indisexclusion OR indisunique AND NOT EXISTS (
                  SELECT FROM pg_catalog.pg_attribute WHERE (attrelid, attname) = (c.oid, f.key)
                     AND attnum = ANY ((indkey::int2[])[0 : indnkeyatts - 1])))),
        (SELECT coalesce(pg_catalog.json_agg(columns), '[]') FROM (
            SELECT ARRAY[f.key] WHERE f.key <> '' UNION ALL
            SELECT ARRAY(SELECT attname::text FROM pg_catalog.pg_attribute
                         WHERE attrelid = conrelid AND attnum = ANY (conkey))
            FROM pg_catalog.pg_constraint
            WHERE conrelid = f.oid AND convalidated AND confrelid <> conrelid
              AND confrelid IN (TABLE anchored)) AS ties(columns)),
        pg_catalog.pg_table_is_visible(f.oid),
        s.counts, s.altered, s.held) ORDER BY pg_catalog.cardinality(f.names) DESC)
     FROM family f JOIN pg_catalog.pg_class c ON c.oid = f.member AND c.relkind = 'r', LATERAL (
        SELECT ARRAY[pg_catalog.pg_stat_get_xact_tuples_inserted(c.oid),
                     pg_catalog.pg_stat_get_xact_tuples_updated(c.oid),
                     pg_catalog.pg_stat_get_xact_tuples_deleted(c.oid)],
            {is_own("c.xmin")},
            CASE WHEN {OWN_XID} IS NOT NULL AND ('locks' = ANY ($4::text[]) OR NOT {_COUNTING})
            THEN c.oid IN (SELECT relation FROM pg_catalog.pg_locks WHERE relation IS NOT NULL
                           AND pid = pg_catalog.pg_backend_pid() AND mode LIKE '%Exclusive%')
            ELSE false END
        OFFSET 0) AS s(counts, altered, held)
     WHERE 'everything' = ANY ($4::text[]) OR 0 < ANY (s.counts) OR s.altered OR s.held))::text"""
_CENSUS = f"""
WITH {_ROOTS}
SELECT pg_catalog.json_build_array(declared, nspname, relname, (
    SELECT pg_catalog.json_agg(pg_catalog.json_build_array(
        attname, pg_catalog.format_type(atttypid, atttypmod),
        (SELECT typname FROM pg_catalog.pg_type WHERE oid = atttypid) || ' ' || atttypmod,
        attgenerated <> '', attidentity = 'a',
        EXISTS (SELECT FROM pg_catalog.pg_index
                WHERE indrelid = attrelid AND indisprimary AND attnum = ANY (indkey)),
        EXISTS (SELECT FROM pg_catalog.pg_index WHERE indrelid = attrelid AND indkey[0] = attnum),
        {is_own("a.xmin")}))
    FROM pg_catalog.pg_attribute a WHERE attrelid = roots.oid AND attnum > 0 AND NOT attisdropped)
)::text FROM roots"""


class Counts(NamedTuple):
    """How many rows were written; infinite if the server does not count."""

    inserted: float = 0
    updated: float = 0
    deleted: float = 0

    @property
    def versions(self) -> float:
        return self.inserted + self.updated


class Entry(NamedTuple):
    """A relation that holds rows: a declared table, one that follows it, or a part of either."""

    oid: int
    declared: str  # the table's name in the configuration; empty if it only follows one
    schema: str  # of that table
    names: Sequence[str]  # from that table's down to its own
    own_schema: str | None  # if the user may read it by itself
    file: int
    shape: str | None  # which column is the key; else what old rows hold in added columns
    filtered: bool  # a policy may hide rows of it from the user
    reader: Sequence[str] | None  # a function that reads its keys as its owner, and their type
    unique_indexes: Sequence[int]  # that may lack the shard key
    ties: Sequence[Sequence[str]]  # rows lie on one shard if they are equal in one of these
    is_visible: bool  # its table is on the search path
    counts: Counts
    altered: bool  # by this transaction
    held: bool  # this transaction has locked it for writing; known only where it was asked

    @property
    def source(self) -> str:
        """For a FROM clause. It may have the rows of other parts of its table too."""
        if self.own_schema is None:
            return quote.qualified(self.schema, self.names[0])
        return f"ONLY {quote.qualified(self.own_schema, self.names[-1])}"


class Change(NamedTuple):
    """What was written in one relation between two readings of a ledger."""

    pool: Pool
    entry: Entry
    counts: Counts
    reshaped: bool  # so that any of its rows may be new
    rewritten: bool
    new_indexes: frozenset[int] = frozenset()  # among its `unique_indexes`

    def hides_rows(self, seen: int) -> bool:
        """Whether a policy keeps the user from reading back what was written, if so many show."""
        counts = self.counts
        least = max(counts.inserted, min(counts.updated, 1)) - counts.deleted
        return self.entry.filtered and seen < least


def unreadable(table: str, shard: str, hint: Phrase | None = None) -> ShardError:
    return ShardError(
        f'row-level security hides rows that this wrote in "{table}", so it cannot be checked '
        "that they lie where they should",
        sqlstate="42501",
        shard=shard,
        detail="The transaction is rolled back.",
        hint=hint
        or "Let the user's policy show them, or write them with INSERT, which routes them.",
    )


class Ledger(NamedTuple):
    """One reading of a database's counters for the transaction."""

    entries: Mapping[int, Entry] = {}
    counting: bool = True
    defers: bool = False  # the database has triggers that may wait for the commit

    @classmethod
    def read(cls, answer: Sequence[Any]) -> Ledger:
        counting, defers, rows = answer
        entries = (Entry(*row)._replace(counts=Counts(*row[-3])) for row in rows or ())
        return cls({entry.oid: entry for entry in entries}, counting, defers)

    def with_indexes_of(self, earlier: Ledger) -> Ledger:
        entries = {
            oid: entry._replace(unique_indexes=earlier.entries.get(oid, entry).unique_indexes)
            for oid, entry in self.entries.items()
        }
        return self._replace(entries=entries)

    def changes(self, before: Ledger, pool: Pool, *, complete: bool) -> Iterator[Change]:
        """If both are `complete`, they list the relations that were not written too."""
        for oid, entry in self.entries.items():
            old = before.entries.get(oid)
            if self.counting:
                pairs = zip(entry.counts, old.counts if old else Counts(), strict=True)
                counts = Counts(*(max(now - then, 0) for now, then in pairs))
            else:
                counts = Counts(*[math.inf] * 3) if entry.held else Counts()
            rewritten = entry.altered and (old is None or old.file != entry.file)
            # Giving the key's name to another column does not alter the table's own row.
            may_differ = entry.altered or (complete and bool(entry.ties))
            reshaped = rewritten or (may_differ and old is not None and old.shape != entry.shape)
            reshaped |= complete and old is None and bool(before.entries) and len(entry.names) > 1
            known = old.unique_indexes if old else ()
            new_indexes = frozenset(entry.unique_indexes if complete else ()).difference(known)
            if reshaped or any(counts) or new_indexes:
                yield Change(pool, entry, counts, reshaped, rewritten, new_indexes)
        tables = {(entry.declared, entry.schema) for entry in self.entries.values()}
        for oid in before.entries.keys() - self.entries.keys():
            gone = before.entries[oid]
            if len(gone.names) > 1 and (gone.declared, gone.schema) in tables:
                yield Change(pool, gone._replace(shape=None), Counts(), True, True)


class Field(NamedTuple):
    """A column of a declared table, on one shard."""

    type: str  # as SQL on its own database
    signature: str  # of the type, the same for every tenant
    generated: bool
    identity: bool  # ALWAYS
    in_primary_key: bool
    leads_an_index: bool
    altered: bool  # by this transaction


class HeldTable(NamedTuple):
    """A declared table as one shard has it."""

    declared: str
    pool: Pool
    schema: str
    name: str
    shard: str
    columns: Mapping[str, Field]

    @property
    def sql(self) -> str:
        return quote.qualified(self.schema, self.name)


class Layout:
    """Which shards each database has, and which tables the configuration declares."""

    def __init__(self, shards: Mapping[str, Shard], options: Options) -> None:
        self.shards = shards
        self.placements = {name: p for p in options.placements for name in p.keys}
        self._keys = dict.fromkeys(sorted(options.replicated), "")
        self._keys |= {name: p.keys[name] for name, p in self.placements.items()}
        self._by_schema: defaultdict[Pool, dict[str | None, list[str]]] = defaultdict(dict)
        for shard in shards.values():
            self._by_schema[shard.pool].setdefault(shard.schema, []).append(shard.name)

    @property
    def pools(self) -> Collection[Pool]:
        return self._by_schema.keys()

    def tenants(self, pool: Pool) -> list[str]:
        return [schema for schema in self._by_schema[pool] if schema is not None]

    def holders(self, pool: Pool, schema: str) -> list[str]:
        """The shards that see a table of this schema."""
        own = self._by_schema[pool]
        return own.get(schema) or own.get(None) or [n for names in own.values() for n in names]

    def ledger(self, shard: Shard, *flags: str) -> PlannedScan:
        """Of what has been written or altered; or of `everything`. `locks` asks for `held`."""
        arguments = self._arguments(shard.pool, self._keys, flags)
        return question(shard, _LEDGER, *arguments, more=PLANNED_ONCE)

    async def census(
        self, asker: Asker, names: Collection[str], pools: Collection[Pool]
    ) -> list[HeldTable]:
        """In the order of the shards."""
        answers = await together(asker.ask(p, _CENSUS, *self._arguments(p, names)) for p in pools)
        found = [
            HeldTable(
                *(declared, pool, schema, name, self.holders(pool, schema)[0]),
                {column: Field(*rest) for column, *rest in columns or ()},
            )
            for pool, rows in zip(pools, answers, strict=True)
            for declared, schema, name, columns in rows
        ]
        order = {name: position for position, name in enumerate(self.shards)}
        return sorted(found, key=lambda holding: order[holding.shard])

    def _arguments(
        self, pool: Pool, names: Collection[str], flags: Sequence[str] = ()
    ) -> list[list[str]]:
        plain = ["plain"] * (None in self._by_schema[pool])
        return [[*names], [self._keys[n] for n in names], self.tenants(pool), [*flags, *plain]]
