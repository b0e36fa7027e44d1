"""The statements with which a table's keys are locked, looked up and hashed in one database."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from asyncexec.execution.unique.keys import Index, Keys, UniqueKey
from asyncexec.nodes.arguments import Untyped
from asyncexec.nodes.base import Effect, ShardUse
from asyncexec.nodes.planned_scan import PlannedScan
from asyncexec.nodes.scope import Scope
from asyncexec.postgres import unique_indexes as sql
from asyncexec.postgres.metadata_query import Description
from asyncexec.postgres.own_rows import OWN_XID, is_own
from asyncexec.postgres.pool.pool import Pool
from asyncexec.postgres.scan_spec import ScanSpec
from asyncexec.postgres.unique_indexes import ROW_NUMBER
from asyncexec.sql import quote
from asyncexec.sql.lifted import Lifted
from asyncexec.topology.shard import Shard
from asyncexec.values import arrays, types
from asyncexec.values.batch import Batch
from asyncexec.values.caching import cached_property
from asyncexec.values.text import to_array_literal
from asyncexec.values.types import Column, PgType

# A value's lock has this much of its hash.
LOCKED_BITS = 0x7FFFFFFF
TEXTS = types.array_of(types.TEXT)
HASHES = types.array_of(types.INT8)

_FEW_CANDIDATES = 16
_GATE_CLASS = int.from_bytes(b"axuq")
_MAX_INDEXES_IN_A_STATEMENT = 100
# In place of an index's position, in a row of a lookup.
SNAPSHOT, FILTERED = -1, -2


@dataclass(frozen=True, kw_only=True)
class KeyScan(PlannedScan):
    """A statement of the check's.

    Its scope's `args` are its own, and then any SQL to run first, and the arguments of that.
    """

    on: Shard

    @cached_property
    def shard_use(self) -> ShardUse:
        return ShardUse(self.shard, self.effect, True, volatile=False, guards=True, beyond=self.on)

    @property
    def label(self) -> str:
        return "KeyLookup"

    def notes(self) -> Sequence[str]:
        return ()

    def _spec(self, scope: Scope) -> ScanSpec:
        spec = super()._spec(scope)
        if ahead := [*map(str, scope.args[len(self.args) :])]:
            spec.first, spec.first_args = ahead[0], [text.encode() for text in ahead[1:]]
        return spec


def scan(
    shard: Shard,
    text: str,
    takes: Sequence[PgType],
    gives: Sequence[PgType],
    *,
    effect: Effect = "locks",
) -> KeyScan:
    # A policy is to fail it, and never to hide a row. Only a peek takes its settings back.
    strict = (("row_security", "off"),) * (effect == "peeks")
    return KeyScan(
        shard.name,
        text,
        [*map(Untyped, range(len(takes)))],
        known=Description((*takes,), tuple(Column(f"c{n}", t) for n, t in enumerate(gives))),
        settings=(*shard.default_path, ("jit", "off"), *strict),
        effect=effect,
        on=shard,
    )


def as_argument(candidates: Batch) -> str:
    """An array that has the text of an array for each column."""
    vectors = map(candidates.vector, range(len(candidates.columns)))
    text = arrays.literal([to_array_literal([vector]).decode() for vector in vectors])
    # A kept plan may be from when the table was too small for its index to pay.
    return Lifted(text) if candidates.num_rows > _FEW_CANDIDATES else text


def keys_of(keys: Keys, index: Index) -> str:
    """A subquery: those of the candidates in $1."""
    typed = ", ".join(
        f"pg_catalog.unnest({array_of(keys, name)}::text[])::{kind} AS {quote.identifier(name)}"
        for name, kind in index.columns
    )
    return sql.keys(sql.candidates(typed), index.values, index.predicate)


def can_conflict(index: Index) -> str:
    """Of a key."""
    no_nulls = f"pg_catalog.num_nulls({', '.join(parts_of(index))}) = 0"
    return "true" if index.nulls_are_equal else no_nulls


def parts_of(index: Index) -> list[str]:
    return [f"k{n}" for n, _ in enumerate(index.titles, 1)]


def hash_of(key: UniqueKey, index: Index) -> str:
    return f"pg_catalog.hash_record_extended(ROW({index.hashed}), {key.seed})"


def lookups(keys: Keys, pool: Pool, *, locking: bool, effect: Effect = "locks") -> list[KeyScan]:
    """Each row is an index's position in `keys.by_pool`, a candidate's number, whether this
    transaction wrote the row that has its key, and that row's version.

    One more gives the transaction's SNAPSHOT, if that may be old. Another says that the rows were
    FILTERED by a policy which the plan did not know of.
    """

    def make() -> list[KeyScan]:
        own = [index for _, index in keys.by_pool[pool]]
        parts = [
            f"SELECT {position}, n, {is_own('inserter')}, "
            "pg_catalog.concat_ws(' ', relation, tid, inserter, deleter) "
            f"FROM {holders(keys, index, locking=locking)} "
            "AS found(n, relation, tid, inserter, deleter)"
            for position, index in enumerate(own)
        ]
        direct = dict.fromkeys(index.holder.regclass() for index in own if index.holder.readable)
        filtered = " OR ".join(f"pg_catalog.row_security_active({table})" for table in direct)
        snapshot = (
            f"SELECT {FILTERED}, 0, false, '' WHERE {filtered or 'false'} UNION ALL "
            f"SELECT {SNAPSHOT}, 0, false, pg_catalog.concat_ws(' ', "
            f"pg_catalog.pg_current_snapshot(), {OWN_XID}) WHERE {_may_be_stale(keys, pool)}"
        )
        step, gives = _MAX_INDEXES_IN_A_STATEMENT, (types.INT4, types.INT4, types.BOOL, types.TEXT)
        texts = (
            " UNION ALL ".join([*parts[n : n + step], snapshot]) for n in range(0, len(own), step)
        )
        shard = keys.shard(pool)
        return [scan(shard, t, [TEXTS], gives, effect=effect) for t in texts]

    return keys.kept(("lookups", pool, locking, effect), make)


def locking_values(keys: Keys, pool: Pool) -> str:
    """Locks the keys of the candidates in $1, in one order, while nobody has the table's gate.

    Whoever takes the gate before the second passing is waited for. Whoever takes it later sees
    the locks.
    """

    def make() -> str:
        table = _lock_number(keys, pool)
        passing = (
            f"pg_catalog.pg_advisory_lock_shared({_GATE_CLASS}, {table}), "
            f"pg_catalog.pg_advisory_unlock_shared({_GATE_CLASS}, {table})"
        )
        return (
            f"SELECT {passing}, (SELECT pg_catalog.count(pg_catalog.pg_advisory_xact_lock("
            f"{table}, hash)) FROM ({_locked_hashes(keys, pool)} ORDER BY 1) AS own), {passing}"
        )

    return keys.kept(("locking", pool), make)


def awaiting_values(keys: Keys, pool: Pool) -> str:
    """Waits for those who have locked keys of the candidates in $1, which are among those in $2."""
    table = _lock_number(keys, pool)
    return (
        f"SELECT pg_catalog.count(pg_catalog.pg_advisory_xact_lock({table}, hash))"
        f" FROM ({_locked_hashes(keys, pool)}) AS own WHERE hash = ANY ($2::int4[])"
    )


def taking_the_gate(keys: Keys, pool: Pool) -> str:
    return f"SELECT pg_catalog.pg_advisory_xact_lock({_GATE_CLASS}, {_lock_number(keys, pool)})"


def survey(keys: Keys, pool: Pool) -> KeyScan:
    """One row: the values that others have locked, the table's bytes, and whether the
    transaction's snapshot may be old."""
    text = f"""SELECT (
    SELECT coalesce(pg_catalog.string_agg(objid::text, ' '), '') FROM pg_catalog.pg_locks
    WHERE locktype = 'advisory' AND classid = {_lock_number(keys, pool)}
      AND objsubid = 2 AND granted AND pid IS DISTINCT FROM pg_catalog.pg_backend_pid()),
    (SELECT coalesce(pg_catalog.sum(pg_catalog.pg_relation_size(oid)), 0)::int8
     FROM ({_relations(keys, pool)}) AS own(oid)), {_may_be_stale(keys, pool)}"""
    return scan(keys.shard(pool), text, (), (types.TEXT, types.INT8, types.BOOL))


def hashes(key: UniqueKey, index: Index, *, own: bool, effect: Effect = "peeks") -> KeyScan:
    """Of every key in its table, or of those that this transaction has written."""
    text = f"SELECT {hash_of(key, index)} FROM {_stored(index, own)} WHERE {can_conflict(index)}"
    return scan(index.holder.shard, text, (), [types.INT8], effect=effect)


def rows_with_hashes(key: UniqueKey, index: Index, *, own: bool) -> KeyScan:
    """As candidates."""
    names = [f"{quote.identifier(name)}::text" for name in sorted(key.columns)]
    listed = [f"c{n}" for n in range(len(names))]
    more = "".join(f", {name} AS {alias}" for name, alias in zip(names, listed, strict=True))
    text = (
        f"SELECT {', '.join(listed)} FROM {_stored(index, own, more)} WHERE {can_conflict(index)} "
        f"AND {hash_of(key, index)} IN (SELECT pg_catalog.unnest($1::int8[]))"
    )
    return scan(index.holder.shard, text, [HASHES], [types.TEXT] * len(names), effect="peeks")


def twins(keys: Keys) -> KeyScan:
    """For each key's position, each candidate's number and that of the first with an equal key."""

    def make() -> KeyScan:
        shard = keys.keys[0].first.holder.shard
        parts = [
            f"SELECT {position}, {ROW_NUMBER}, pg_catalog.min({ROW_NUMBER}) OVER (PARTITION BY "
            f"{', '.join(parts_of(index))}) FROM {keys_of(keys, index)} AS k "
            f"WHERE {can_conflict(index)}"
            for position, key in enumerate(keys.keys)
            for index in [next((i for i in key.indexes if i.holder.shard is shard), key.first)]
            if not index.excludes
        ]
        text = " UNION ALL ".join(parts) or "SELECT 0, 0, 0 WHERE $1::text[] IS NULL"
        return scan(shard, text, [TEXTS], [types.INT4] * 3, effect="peeks")

    return keys.kept("twins", make)


def array_of(keys: Keys, column: str) -> str:
    return f"($1::text[])[{keys.columns.index(column) + 1}]"


def holders(keys: Keys, index: Index, *, locking: bool = False) -> str:
    """For a FROM clause: the rows that have the keys of the candidates in $1."""
    holder = index.holder
    if not holder.readable:
        own = ", ".join(array_of(keys, name) for name, _ in index.columns)
        return f"{holder.finder}(ARRAY[{own}], {holder.regclass(index.name)}, {locking})"
    lock = "FOR NO KEY UPDATE" * locking
    return (
        f"({sql.holders(keys_of(keys, index), holder.source, index.match, index.predicate, lock)})"
    )


def _stored(index: Index, own: bool, more: str = "") -> str:
    condition = f"{index.predicate} AND {is_own('xmin')}" if own else index.predicate
    return f"(SELECT {index.values}{more} FROM {index.holder.source} WHERE {condition}) AS stored"


def _locked_hashes(keys: Keys, pool: Pool) -> str:
    firsts = dict(reversed(keys.by_pool[pool]))
    parts = (
        f"SELECT DISTINCT ({hash_of(keys.keys[number], index)} & {LOCKED_BITS})::int4 AS hash "
        f"FROM {keys_of(keys, index)} AS k WHERE {can_conflict(index)}"
        for number, index in firsts.items()
    )
    return " UNION ALL ".join(parts)


def _lock_number(keys: Keys, pool: Pool) -> int:
    """A transaction must not wait for itself where it has two connections to one database."""
    holder = keys.by_pool[pool][0][1].holder
    alike = sum(own[0][1].holder.database == holder.database for own in keys.by_pool.values())
    return zlib.crc32(f"{keys.table} {holder.schema * (alike > 1)}".encode()) & LOCKED_BITS


def _relations(keys: Keys, pool: Pool) -> str:
    tables = ", ".join(dict.fromkeys(index.holder.regclass() for _, index in keys.by_pool[pool]))
    return (
        f"SELECT coalesce(relid, whole) FROM pg_catalog.unnest(ARRAY[{tables}]) AS whole "
        "LEFT JOIN pg_catalog.pg_partition_tree(whole) ON true"
    )


def _may_be_stale(keys: Keys, pool: Pool) -> str:
    """No other connection could look at a table that this transaction keeps from readers."""
    return f"""CASE WHEN pg_catalog.current_setting('transaction_isolation') ~ 'committed'
    THEN false ELSE NOT EXISTS (
        SELECT FROM pg_catalog.pg_locks WHERE pid = pg_catalog.pg_backend_pid()
           AND mode = 'AccessExclusiveLock' AND relation IN ({_relations(keys, pool)})) END"""
