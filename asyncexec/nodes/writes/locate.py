"""Finds the shard of each new row by asking which shard has its parent."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asyncexec.errors import DataError, Error, Option, Phrase, UnsupportedError
from asyncexec.nodes.base import Input, Node, Operator
from asyncexec.nodes.scope import Arrays, Scope
from asyncexec.nodes.sent_rows import held_arrays
from asyncexec.runtime.batch_buffer import rebatched
from asyncexec.values import buffers, types
from asyncexec.values.batch import Batch, Indices, Vector
from asyncexec.values.text import to_text_array
from asyncexec.values.types import Columns

_MAX_ROWS = 1 << 17
# In place of a shard's number.
_NO_KEY, _NOT_FOUND, _SEVERAL = -1, -2, -3
_NAME_IT = Phrase("Give a value for _shard, or name one with ", Option.ONLY, ".")


class Parent(NamedTuple):
    """A foreign key of the new rows.

    Each shard's lookup is sent keys as text, and gives the positions, from 1, of those that it has.
    """

    table: str
    names: tuple[str, ...]  # of the key's columns
    columns: tuple[int, ...]  # where the new rows have them
    lookups: Mapping[str, Node]
    among_new: tuple[int, ...] = ()  # where they have what it refers to, if that is their table

    def key_of(self, vectors: Sequence[Vector], row: int) -> str:
        values = _joined(vectors, self.columns)[row].as_py().replace("\0", ", ")
        return f"({', '.join(self.names)})=({values})"


@dataclass(frozen=True)
class ParentFinder:
    """A row that has no parent goes to the `fallback`, which judges it as one server would."""

    table: str
    parents: Sequence[Parent]
    shards: Sequence[str]
    fallback: str | None  # none among tenants
    present: int | None = None  # a column with the shard that has the row, which comes before that

    def inputs(self) -> list[Input]:
        lookups = (node for parent in self.parents for node in parent.lookups.values())
        return [Input(node, late=True, repeated=True) for node in lookups]

    async def shards_of(self, scope: Scope, vectors: Sequence[Vector], rows: int) -> Vector:
        """A value of `_shard` for each row. All the lookups take one round trip."""
        keys = await scope.compute(rows, lambda: [_Keys(vectors, p.columns) for p in self.parents])
        scopes = []
        for parent, own in zip(self.parents, keys, strict=True):
            for lookup in parent.lookups.values() if own.sent.rows else ():
                scopes.append(below := scope.below(lookup))
                below.inputs = [{None: own.sent}]
        answers = iter(await scope.collect(scopes) if scopes else ())
        found = [
            own.owners([next(answers) for _ in self.shards] if own.sent.rows else [])
            for own in keys
        ]
        return await scope.compute(rows, self._decide, vectors, found, rows)

    def _decide(self, vectors: Sequence[Vector], found: Sequence[Indices], rows: int) -> Vector:
        owners: Indices = np.full(rows, _NO_KEY, np.intp)
        for position, own in enumerate(found):
            if (apart := (owners >= 0) & (own >= 0) & (owners != own)).any():
                raise self._apart(vectors, found[: position + 1], int(apart.argmax()))
            owners = np.where(owners >= 0, owners, own.clip(_NO_KEY))
        for parent, own in zip(self.parents, found, strict=True):
            if (unclear := (own == _SEVERAL) & (owners < 0)).any():
                raise self._unclear(parent, vectors, int(unclear.argmax()))
        for parent in self.parents:
            if parent.among_new and (owners < 0).any():
                owners = _with_new_parents(owners, vectors, parent)
        if self.present is not None:
            own = pc.index_in(to_text_array(vectors[self.present]), pa.array(self.shards))
            owners = np.where(owners < 0, buffers.numbers(own, np.int32), owners)
        if (lost := owners < 0).any():
            if self.fallback is None:
                raise self._no_tenant(vectors, found, int(lost.argmax()))
            owners[lost] = self.shards.index(self.fallback)
        return Vector(types.TEXT, pa.array(self.shards, pa.string()).take(owners))

    def _apart(self, vectors: Sequence[Vector], found: Sequence[Indices], row: int) -> Error:
        places = (
            f'{parent.key_of(vectors, row)} is in "{parent.table}" on "{self.shards[own[row]]}"'
            for parent, own in zip(self.parents, found, strict=False)
            if own[row] >= 0
        )
        return UnsupportedError(
            f'a row for "{self.table}" refers to rows on different shards, '
            "and a foreign key cannot span shards",
            sqlstate="0A000",
            detail=f"Key {', and '.join(places)}.",
            hint="Place those tables by the same key, or replicate one of them.",
            table_name=self.table,
        )

    def _unclear(self, parent: Parent, vectors: Sequence[Vector], row: int) -> Error:
        return UnsupportedError(
            f'a row for "{self.table}" cannot be routed: several shards have a row of '
            f'"{parent.table}" for its key {parent.key_of(vectors, row)}',
            sqlstate="0A000",
            hint=_NAME_IT,
            table_name=self.table,
        )

    def _no_tenant(self, vectors: Sequence[Vector], found: Sequence[Indices], row: int) -> Error:
        for parent, own in zip(self.parents, found, strict=True):
            if own[row] == _NOT_FOUND:
                key = parent.key_of(vectors, row)
                return DataError(
                    f'insert or update on table "{self.table}" violates a foreign key constraint',
                    sqlstate="23503",
                    detail=f'Key {key} is not present in table "{parent.table}".',
                    table_name=self.table,
                )
        return UnsupportedError(
            f'a row for "{self.table}" has no parent, so it belongs to no tenant',
            sqlstate="0A000",
            hint=_NAME_IT,
            table_name=self.table,
        )


@dataclass(frozen=True)
class Locate(Operator):
    """The rows of `child`, with their parents' shard as one more column. Holds one chunk."""

    child: Node
    finder: ParentFinder
    position: int  # of that column
    columns: Columns

    def inputs(self) -> Sequence[Input]:
        return [Input(self.child), *self.finder.inputs()]

    def column_names(self) -> Sequence[str]:
        return [column.name for column in self.columns]

    def output_columns(self) -> Columns:
        return self.columns

    def details(self) -> str:
        return f"by {', '.join(dict.fromkeys(parent.table for parent in self.finder.parents))}"

    async def exact_batches(self, scope: Scope) -> AsyncGenerator[Batch, None]:
        async with (
            scope.read(self.child) as batches,
            aclosing(rebatched(batches, _MAX_ROWS, 4 * scope.memory.batch_bytes)) as chunks,
        ):
            async for rows in chunks:
                vectors = [*map(rows.vector, range(len(rows.columns)))]
                shards = await self.finder.shards_of(scope, vectors, rows.num_rows)
                vectors.insert(self.position, shards)
                yield Batch.of(self.column_names(), vectors, rows.num_rows)
        yield Batch.nulls(self.columns)


class _Keys:
    """The distinct values of one foreign key in some rows. One with a NULL refers to nothing."""

    def __init__(self, vectors: Sequence[Vector], columns: Sequence[int]) -> None:
        encoded = pc.dictionary_encode(_joined(vectors, columns))
        self._codes = buffers.numbers(encoded.indices.fill_null(-1), np.int32)
        parts = pc.split_pattern(encoded.dictionary, "\0")
        texts = [Vector(types.TEXT, pc.list_element(parts, n)) for n in range(len(columns))]
        names = [f"c{n}" for n in range(len(columns))]
        self.sent: Arrays = held_arrays([Batch.of(names, texts, len(parts))])

    def owners(self, answers: Sequence[Batch]) -> Indices:
        """For each row, the number of the shard whose answer has its key."""
        owners = np.full(self.sent.rows + 1, _NOT_FOUND, np.intp)
        owners[-1] = _NO_KEY
        for number, answer in enumerate(answers):
            held = buffers.numbers(answer.arrays[0], np.int64) - 1
            owners[held] = np.where(owners[held] == _NOT_FOUND, number, _SEVERAL)
        return owners.take(self._codes)


def _joined(vectors: Sequence[Vector], columns: Sequence[int]) -> pa.Array:
    """No text of PostgreSQL's has a NUL in it."""
    texts = [to_text_array(vectors[n]) for n in columns]
    if any(pc.any(pc.match_substring(each, "\0")).as_py() for each in texts):
        raise DataError('invalid byte sequence for encoding "UTF8": 0x00', sqlstate="22021")
    return pc.binary_join_element_wise(*texts, "\0")


def _with_new_parents(owners: Indices, vectors: Sequence[Vector], parent: Parent) -> Indices:
    """Rows that refer to each other go together, to the shard that any of them must go to."""
    keys, offered = _joined(vectors, parent.columns), _joined(vectors, parent.among_new)
    above = buffers.numbers(pc.index_in(keys, offered, skip_nulls=True).fill_null(-1), np.int32)
    roots = np.where(above < 0, np.arange(len(owners)), above)
    for _ in range(len(owners).bit_length()):  # each turn doubles the steps taken
        roots = roots[roots]
    of_tree = np.full(len(owners), _NO_KEY, np.intp)
    np.maximum.at(of_tree, roots, owners)
    return np.where(owners >= 0, owners, of_tree[roots])
