"""Moves sequences past the ids that a statement has given explicitly.

Rows that take their ids from a sequence are not checked, so none may reach such an id later.
"""

from __future__ import annotations

from collections import defaultdict
from contextlib import aclosing

import pyarrow as pa
import pyarrow.compute as pc

from asyncexec.catalog.sequences.passing import passing_sql
from asyncexec.catalog.sequences.sequence import default_sequence
from asyncexec.errors import UnsupportedError
from asyncexec.execution.scope import QueryScope
from asyncexec.execution.unique import statements
from asyncexec.execution.unique.keys import Keys
from asyncexec.execution.unique.lookup import run
from asyncexec.execution.unique.statements import HASHES, KeyScan
from asyncexec.runtime.batch_buffer import rebatched
from asyncexec.runtime.kept import KeptRows
from asyncexec.runtime.tasks import together
from asyncexec.values import types
from asyncexec.values.batch import BATCH_ROWS, Batch, Vector
from asyncexec.values.text import to_array_literal

_AN_ID = r"^-?[0-9]{1,18}$"


async def move_past(scope: QueryScope, keys: Keys, candidates: KeptRows) -> None:
    for column, scans in keys.kept("sequences", lambda: _scans(keys)).items():
        position = keys.columns.index(column)
        chunks = rebatched(candidates.read(), BATCH_ROWS, scope.memory.batch_bytes)
        async with aclosing(chunks):
            async for chunk in chunks:
                given = await scope.compute(chunk.num_rows, _ids, chunk, position)
                answers = await together(run(scope, scan, given) for scan in scans)
                for scan, stuck in zip(scans, answers, strict=True):
                    if stuck.num_rows:
                        raise _cannot_pass(
                            keys.table, column, stuck.arrays[0][0].as_py(), scan.shard
                        )


def _scans(keys: Keys) -> dict[str, list[KeyScan]]:
    found: defaultdict[str, dict[object, KeyScan]] = defaultdict(dict)
    for index in (index for key in keys.keys for index in key.indexes):
        holder = index.holder
        for column in index.equal_columns:
            if sequence := default_sequence(holder.defaults.get(column) or ""):
                scan = statements.scan(holder.shard, passing_sql(sequence), [HASHES], [types.INT8])
                found[column][holder.database, sequence] = scan
    return {column: [*scans.values()] for column, scans in found.items()}


def _ids(candidates: Batch, position: int) -> str:
    texts = candidates.arrays[position]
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
