"""Keeps the ids that a statement gives explicitly apart from those that sequences give.

Rows that take their ids from a sequence are not checked. So each shard's sequence is moved past an
explicit id. An open transaction may have drawn that id already: it holds a *draw lock*, whose key
says where the sequence stood before, and it is waited for.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from asyncexec.catalog.sequences.passing import passing_sql
from asyncexec.catalog.sequences.sequence import default_sequence
from asyncexec.errors import UnsupportedError
from asyncexec.execution.scope import QueryScope
from asyncexec.execution.unique import statements
from asyncexec.execution.unique.keys import Index, Keys, UniqueKey
from asyncexec.execution.unique.lookup import run
from asyncexec.execution.unique.statements import HASHES, LOCKED_BITS, TEXTS, KeyScan
from asyncexec.postgres.unique_indexes import ROW_NUMBER
from asyncexec.runtime.tasks import together
from asyncexec.sql import quote
from asyncexec.values import types
from asyncexec.values.batch import Batch, Vector
from asyncexec.values.text import to_array_literal

_AN_ID = r"^-?[0-9]{1,18}$"
_LOCK_CLASS = int.from_bytes(b"axid")
# In a draw lock, for a user who may not know where the sequence stands.
_ANYWHERE = -1
_OWN_DRAW = """BEGIN
    PERFORM pg_catalog.set_config('asyncexec.drawn', pg_catalog.currval({})::text, true);
EXCEPTION WHEN object_not_in_prerequisite_state OR insufficient_privilege THEN
    PERFORM pg_catalog.set_config('asyncexec.drawn', '', true);
END"""


class _Lane(NamedTuple):
    """One shard's sequence of a key's column."""

    column: str
    keys: frozenset[UniqueKey]  # that have the column
    passing: KeyScan  # gives an id that it cannot pass; and a NULL if others hold draw locks
    waiting: KeyScan
    own_draw: str  # to be run ahead of that


def taking_draw_locks(sequences: Iterable[str]) -> str:
    """SQL to run ahead of an INSERT whose ids are not checked. A transaction takes each once."""

    def lock(sequence: str) -> str:
        oid = _oid(sequence)
        flag = f"'asyncexec.draws_' || {oid}"
        stood_at = (
            f"CASE WHEN pg_catalog.has_sequence_privilege({oid}, 'SELECT, USAGE') "
            f"THEN pg_catalog.pg_sequence_last_value({oid}) & {LOCKED_BITS} END"
        )
        return (
            f"CASE WHEN pg_catalog.current_setting({flag}, true) IS DISTINCT FROM 'on' "
            f"THEN pg_catalog.set_config({flag}, 'on', true) || "
            f"pg_catalog.pg_advisory_xact_lock_shared({_lock_number(sequence)}, "
            f"coalesce({stood_at}, {_ANYWHERE})::int4)::text END"
        )

    locks = ", ".join(map(lock, sequences))
    return locks and f"SELECT {locks}"


def lanes_of(keys: Keys, chosen: Collection[UniqueKey]) -> list[_Lane]:
    return [lane for lane in keys.kept("lanes", lambda: _lanes(keys)) if lane.keys & {*chosen}]


async def move_past(
    scope: QueryScope, keys: Keys, chosen: Collection[UniqueKey], candidates: Batch
) -> None:
    """For the `chosen` among the keys, before they are looked up."""
    lanes = lanes_of(keys, chosen)
    ids = {
        column: await scope.compute(candidates.num_rows, _ids, keys, candidates, column)
        for column in {lane.column for lane in lanes}
    }
    await together(_pass(scope, keys, lane, candidates, ids[lane.column]) for lane in lanes)


async def _pass(scope: QueryScope, keys: Keys, lane: _Lane, candidates: Batch, ids: str) -> None:
    found = (await run(scope, lane.passing, ids)).arrays[0].to_pylist()
    for value in found:
        if value is not None:
            raise _cannot_pass(keys.table, lane.column, value, lane.passing.shard)
    if found:
        given = await scope.compute(candidates.num_rows, statements.as_argument, candidates)
        await run(scope, lane.waiting, given, lane.own_draw)


def _lanes(keys: Keys) -> list[_Lane]:
    found = {
        (column, index.holder.database, sequence): index
        for key in keys.keys
        if not key.is_local
        for index in key.indexes
        for column in index.equal_columns
        if (sequence := default_sequence(index.holder.defaults.get(column) or ""))
    }
    return [_lane(keys, index, column, sequence) for (column, _, sequence), index in found.items()]


def _lane(keys: Keys, index: Index, column: str, sequence: str) -> _Lane:
    number, shard = _lock_number(sequence), index.holder.shard
    held = f"""SELECT DISTINCT objid::int4 AS stood_at FROM pg_catalog.pg_locks
        WHERE locktype = 'advisory' AND classid = {number} AND objsubid = 2 AND granted
          AND pid IS DISTINCT FROM pg_catalog.pg_backend_pid()"""
    passing = f"({passing_sql(sequence)}) UNION ALL SELECT NULL WHERE EXISTS ({held})"
    # An id that this shard stores is guarded by its index, and one that was drawn here is ours.
    waiting = f"""WITH at_risk AS MATERIALIZED (
    SELECT id, pg_catalog.sign(seqincrement::numeric)::int8 AS sign, seqcache
    FROM (SELECT n - 1, CASE WHEN given ~ '{_AN_ID}' THEN given::int8 END
          FROM pg_catalog.unnest({statements.array_of(keys, column)}::text[])
               WITH ORDINALITY AS listed(given, n)) AS candidate({ROW_NUMBER}, id)
    JOIN pg_catalog.pg_sequence ON seqrelid = {_oid(sequence)}
    WHERE (id::numeric - seqstart) % seqincrement = 0
      AND id::text <> pg_catalog.current_setting('asyncexec.drawn')
      AND {ROW_NUMBER} NOT IN (SELECT n FROM {statements.holders(keys, index)} AS found(n)))
SELECT pg_catalog.pg_advisory_lock({number}, stood_at)::text = ''
    AND pg_catalog.pg_advisory_unlock({number}, stood_at)
FROM ({held}) AS held WHERE EXISTS (
    SELECT FROM at_risk WHERE stood_at = {_ANYWHERE} OR seqcache > 1
        OR (sign * (id - stood_at) - 1) & {LOCKED_BITS} < {LOCKED_BITS // 2})"""
    own_draw = _OWN_DRAW.format(_oid(sequence))
    return _Lane(
        column,
        frozenset(key for key in keys.keys if column in key.first.equal_columns),
        statements.scan(shard, passing, [HASHES], [types.INT8]),
        statements.scan(shard, waiting, [TEXTS], [types.BOOL]),
        f"DO {quote.literal(own_draw)}",
    )


def _oid(sequence: str) -> str:
    return f"pg_catalog.to_regclass({quote.literal(sequence)})::oid"


def _lock_number(sequence: str) -> str:
    return f"(({_oid(sequence)}::int8 # {_LOCK_CLASS}) & {LOCKED_BITS})::int4"


def _ids(keys: Keys, candidates: Batch, column: str) -> str:
    texts = candidates.arrays[keys.columns.index(column)]
    ids = texts.filter(pc.match_substring_regex(texts, _AN_ID)).cast(pa.int64())
    return to_array_literal([Vector(types.INT8, ids)]).decode()


def _cannot_pass(table: str, column: str, value: int, shard: str) -> UnsupportedError:
    return UnsupportedError(
        f'the sequence of "{table}.{column}" could give {value} to another row later, and cannot '
        "be moved past it",
        sqlstate="0A000",
        shard=shard,
        detail="The user lacks a privilege on the sequence, or that would use up most of it.",
        hint="Leave the column to its default, or grant USAGE and UPDATE on the sequence. If such "
        f'values never repeat, list "{table}.{column}" in the placement\'s "unique".',
    )
