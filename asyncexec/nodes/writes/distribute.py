from __future__ import annotations

from collections import defaultdict
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

import numpy as np

from asyncexec.nodes.base import Input, Node, Operator
from asyncexec.nodes.in_batches import offer, rebatched
from asyncexec.nodes.scope import Scope, collect
from asyncexec.nodes.writes.router import Router
from asyncexec.runtime.kept import KeptRows
from asyncexec.values import buffers
from asyncexec.values.batch import Batch, Indices, Vector
from asyncexec.values.text import to_texts
from asyncexec.values.types import Columns

MAX_ROWS = 1 << 18
MAX_BYTES = 8 << 20

# A holder, or None for a replicated table; and which of a VALUES list's columns are DEFAULT.
Destination = tuple[str | None, int]


@dataclass(frozen=True)
class Distribute(Operator):
    """Inserts the rows of `source`, each by its destination's statement, which finds them by Reuse.

    All of `source` is read and routed first, to the temporary file if need be, so that it never
    sees its own rows. What RETURNING gives is in the order of the source, unless rows were skipped.
    """

    source: Node
    number: int
    statements: Mapping[Destination, Node]
    returning: Columns
    router: Router | None
    key_column: int | None = None
    shard_column: int | None = None
    defaults_column: int | None = None

    def inputs(self) -> Sequence[Input]:
        each = (Input(node, late=True, repeated=True) for node in self.statements.values())
        return [Input(self.source), *each]

    def column_names(self) -> Sequence[str]:
        return [column.name for column in self.returning]

    def details(self) -> str:
        columns = [c for c in (self.key_column, self.shard_column) if c is not None]
        return f"by {', '.join(f'c{c}' for c in columns)}" if columns else ""

    def child_titles(self) -> Sequence[str]:
        return [f"#{self.number}"]

    async def exact_batches(self, scope: Scope) -> AsyncGenerator[Batch, None]:
        kept = KeptRows(scope.query.space, scope.site.stats)
        try:
            async with scope.read(self.source) as batches:
                async for batch in batches:
                    await scope.compute(batch.num_rows, self._split, batch)
                    await kept.put(batch)
            kept.end()
            max_bytes = min(MAX_BYTES, 4 * scope.query.memory.batch_bytes)
            async with aclosing(rebatched(kept.read(), MAX_ROWS, max_bytes)) as chunks:
                async for rows in chunks:
                    yield await self._insert(scope, rows)
        finally:
            kept.discard()
        yield Batch.nulls(self.returning)

    async def _insert(self, scope: Scope, rows: Batch) -> Batch:
        found: list[Batch] = []
        places: list[Indices] = []
        for parts in await scope.compute(rows.num_rows, self._rounds, rows):
            places += parts.values()
            found += await collect(
                scope,
                [
                    scope.below(self.statements[destination], offer(self.number, rows.take(own)))
                    for destination, own in parts.items()
                ],
            )
        returned = Batch.concat(found)
        if len(found) > 1 and [b.num_rows for b in found] == list(map(len, places)):
            return returned.take(np.argsort(np.concatenate(places)))
        return returned

    def _rounds(self, rows: Batch) -> list[dict[Destination, Indices]]:
        """Rows with one key may conflict or refer to each other, so they keep their order."""
        parts = self._split(rows)
        if self.defaults_column is None:
            return [parts]
        keys = None if self.key_column is None else to_texts(rows.vector(self.key_column))
        destinations = {row: where for where, own in parts.items() for row in own.tolist()}
        rounds: defaultdict[int, dict[Destination, list[int]]] = defaultdict(dict)
        latest: dict[object, tuple[int, Destination]] = {}
        for row, where in sorted(destinations.items()):
            kin = keys[row] if keys else where[0]
            number, previous = latest.get(kin, (0, where))
            number += previous != where
            latest[kin] = number, where
            rounds[number].setdefault(where, []).append(row)
        return [{where: np.array(own) for where, own in one.items()} for one in rounds.values()]

    def _split(self, rows: Batch) -> dict[Destination, Indices]:
        def column(position: int | None) -> Vector | None:
            return None if position is None else rows.vector(position)

        parts: Mapping[Any, Indices] = {None: np.arange(rows.num_rows)}
        if self.router is not None:
            parts = self.router.split(
                column(self.key_column), column(self.shard_column), rows.num_rows
            )
        if self.defaults_column is None:
            return {(holder, 0): own for holder, own in parts.items()}
        forms = buffers.numbers(rows.arrays[self.defaults_column], np.int32)
        return {
            (holder, form): own[forms[own] == form]
            for holder, own in parts.items()
            for form in np.unique(forms[own]).tolist()
        }
