from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from asyncexec.errors import Error, Option, Phrase, PlanError, StaleCatalog
from asyncexec.kernels.conversion import Target
from asyncexec.kernels.records import Shape, converted, has_records, read_shapes, record_texts
from asyncexec.kernels.routing import Router
from asyncexec.nodes.base import Input, Node, Operator
from asyncexec.nodes.scope import Arrays, Scope
from asyncexec.nodes.writes.copy_scan import CopyScan
from asyncexec.nodes.writes.locate import ParentFinder
from asyncexec.nodes.writes.screen import Screen
from asyncexec.postgres.codec import copy_data
from asyncexec.values import types
from asyncexec.values.batch import Batch, Vector
from asyncexec.values.feed import plain_array
from asyncexec.values.types import Columns, Kind

_ROWS_FOR_A_SHARD = 32_768
_MAX_BYTES = 32 << 20


@dataclass(frozen=True)
class Conversion:
    """Turns the rows that are given to `copy` into the table's types.

    The `checks` fail if the plan is stale. A stream waits for them, since it cannot be read again.
    Each of `type_queries` asks a shard what its table's types are made of, if the data needs it.
    """

    targets: Sequence[Target]
    checks: Sequence[Node]
    type_queries: Sequence[Node] = ()

    def inputs(self) -> list[Input]:
        return [
            Input(node, late=True, repeated=True) for node in (*self.checks, *self.type_queries)
        ]

    async def converted(
        self, scope: Scope, max_rows: int
    ) -> AsyncGenerator[tuple[list[Vector], int], None]:
        """The columns of each chunk, and its number of rows."""
        copied = scope.sources.copied
        if copied is None:
            raise PlanError(
                "COPY takes no data here", sqlstate="0A000", hint=Phrase("Use ", Option.COPY, ".")
            )
        if copied.is_stream:
            await scope.collect(list(map(scope.below, self.checks)))
        max_bytes = min(_MAX_BYTES, 4 * scope.memory.batch_bytes)
        shapes: dict[str, Shape] = {}
        async with aclosing(copied.chunks(max_rows, max_bytes)) as chunks:
            async for table in chunks:
                nested = [
                    name
                    for name, kind in ((t.name, t.type.kind) for t in self.targets)
                    if kind is Kind.OTHER and has_records(table.schema.field(name).type)
                ]
                if not shapes.keys() >= {*nested}:
                    shapes |= await self._ask(scope, nested)
                own = {name: shapes[name] for name in nested}
                yield await scope.spill.in_a_thread(self._convert, table, own), table.num_rows

    async def _ask(self, scope: Scope, names: Sequence[str]) -> dict[str, Shape]:
        """Each time anew, since a type's fields can change while its table does not."""
        answers = await scope.collect(list(map(scope.below, self.type_queries)))
        first, *others = (read_shapes(answer.arrays[0][0].as_py()) for answer in answers)
        for name in names:
            if name not in first:
                raise StaleCatalog("a column was dropped while rows were being copied")
            if any(other.get(name) != first[name] for other in others):
                raise PlanError(
                    f'the fields of column "{name}" differ between shards',
                    sqlstate="42804",
                    hint="Finish the migration, or copy to one shard at a time.",
                )
        return {name: first[name] for name in names}

    def _convert(self, table: pa.Table, shapes: Mapping[str, Shape]) -> list[Vector]:
        vectors = []
        for target in self.targets:
            array, field = plain_array(table[target.name]), table.schema.field(target.name)
            try:
                if shape := shapes.get(target.name):
                    texts = record_texts(array, field, shape, in_utc=target.in_utc)
                    vectors.append(Vector(types.TEXT, pa.array(texts, pa.string())))
                else:
                    vectors.append(converted(array, field, target))
            except Error as error:
                raise error.about(f'column "{target.name}" of the rows to copy') from None
        return vectors


@dataclass(frozen=True)
class Load(Operator):
    """Loads the caller's rows by COPY, a chunk at a time on all shards at once.

    Holds the chunk that is being sent, and the next. With no `router` every shard gets every row.
    """

    conversion: Conversion
    scans: Mapping[str, CopyScan]
    router: Router | None
    shard_column: int | None = None
    constants: Node | None = None  # one row, whose values every row gets in its last columns
    finder: ParentFinder | None = None  # of the rows' shards, if they follow their parents
    screen: Screen | None = None

    @property
    def works_in_bulk(self) -> bool:
        return True

    @property
    def waits_for_the_caller(self) -> bool:
        return True

    def inputs(self) -> Sequence[Input]:
        nodes = [*self.scans.values(), *filter(None, [self.constants])]
        own = (Input(node, late=True, repeated=True) for node in nodes)
        return [*own, *self.conversion.inputs(), *(self.finder.inputs() if self.finder else ())]

    def column_names(self) -> Sequence[str]:
        return ()

    def output_columns(self) -> Columns:
        return ()

    async def exact_batches(self, scope: Scope) -> AsyncGenerator[Batch, None]:
        rows = _ROWS_FOR_A_SHARD * (len(self.scans) if self.router else 1)
        sending: list[asyncio.Task[None]] = []
        constants: list[Vector] = []
        try:
            async with aclosing(self.conversion.converted(scope, rows)) as chunks:
                async for vectors, count in chunks:
                    if self.constants and not constants:
                        [row] = await scope.collect([scope.below(self.constants)])
                        constants = list(map(row.vector, range(len(row.columns))))
                    if self.finder:
                        vectors.append(await self.finder.shards_of(scope, vectors, count))
                    if self.screen:
                        named = Batch.of([""] * len(vectors), vectors, count)
                        await self.screen.screened(scope, named, {})
                    encoded = await scope.spill.in_a_thread(self._encode, vectors, constants, count)
                    await asyncio.gather(*sending)
                    sending = [scope.spawn(self._send(scope, encoded))]
            await asyncio.gather(*sending)
        finally:
            await scope.stop(sending)
        yield Batch((), [], 0)

    async def _send(self, scope: Scope, encoded: Mapping[str, Arrays]) -> None:
        scopes = [scope.below(self.scans[shard]) for shard in encoded]
        for below, data in zip(scopes, encoded.values(), strict=True):
            below.inputs = [{None: data}]
        await scope.collect(scopes)

    def _encode(
        self, vectors: Sequence[Vector], constants: Sequence[Vector], rows: int
    ) -> dict[str, Arrays]:
        targets = self.conversion.targets
        stored = [vector for n, vector in enumerate(vectors) if n != self.shard_column]
        stored += (constant.take(np.zeros(rows, np.intp)) for constant in constants)
        typed = all(v.type is t.type for t, v in zip(targets, vectors, strict=False))
        form, write = (
            (b"binary", copy_data.binary)
            if typed and all(map(copy_data.has_binary_form, stored))
            else (b"text", copy_data.text)
        )
        if self.router is None:
            return dict.fromkeys(self.scans, Arrays(rows, (form, write(stored))))
        named = dict(zip((target.name for target in targets), vectors, strict=False))
        keys = self.router.key and named.get(self.router.key.name)
        shards = None if self.shard_column is None else vectors[self.shard_column]
        parts = self.router.split(keys or None, shards, rows)
        return {
            shard: Arrays(len(own), (form, write([v.take(pa.array(own)) for v in stored])))
            for shard, own in parts.items()
        }
