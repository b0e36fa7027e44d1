"""The nodes of `executor.copy`."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass

import pyarrow as pa

from asyncexec.errors import Error, PlanError, ShardError, StaleCatalog
from asyncexec.kernels.conversion import NeedsParsing, Target
from asyncexec.nodes.base import Input, Node, Operator
from asyncexec.nodes.planned_scan import PlannedScan
from asyncexec.nodes.scope import Arrays, Scope, collect
from asyncexec.nodes.writes.router import Router
from asyncexec.postgres import copy_data
from asyncexec.values import types
from asyncexec.values.batch import BATCH_ROWS, Batch, Vector
from asyncexec.values.feed import plain_array
from asyncexec.values.ingest import stored_type
from asyncexec.values.text import to_text_array
from asyncexec.values.types import Kind

_ROWS_FOR_A_SHARD = 32_768
_MAX_BYTES = 32 << 20
# What a server makes of binary data of another type than its column's.
_MISFITS = ("22P03", "08P01")


@dataclass(frozen=True, kw_only=True)
class CopyScan(PlannedScan):
    """Its input is the name of a format, and the data."""

    def _statement(self, scope: Scope) -> tuple[str, bytes]:
        form, data = scope.inputs[-1][None].columns
        return f"{self.sql} (FORMAT {form.decode()})", data


@dataclass(frozen=True)
class Load(Operator):
    """Loads the caller's rows by COPY, a chunk at a time on all shards at once.

    Holds the chunk that is being sent, and the next. With no `router` every shard gets every row.
    """

    targets: Sequence[Target]
    scans: Mapping[str, CopyScan]
    # Each gives a row if a column has changed its type, which binary data might survive.
    checks: Mapping[str, Node]
    router: Router | None
    shard_column: int | None = None

    @property
    def waits_for_the_caller(self) -> bool:
        return True

    def inputs(self) -> Sequence[Input]:
        nodes = (*self.scans.values(), *self.checks.values())
        return [Input(node, late=True, repeated=True, caught=True) for node in nodes]

    def column_names(self) -> Sequence[str]:
        return ()

    async def exact_batches(self, scope: Scope) -> AsyncGenerator[Batch, None]:
        rows = _ROWS_FOR_A_SHARD * (len(self.scans) if self.router else 1)
        sending: list[asyncio.Task[None]] = []
        loaded: dict[str, None] = {}
        try:
            async with aclosing(_chunks(scope, rows)) as chunks:
                async for table in chunks:
                    encoded = await asyncio.to_thread(self._encode, table)
                    await asyncio.gather(*sending)
                    sending = [scope.spawn(self._send(scope, encoded))]
                    loaded |= dict.fromkeys(encoded)
            await asyncio.gather(*sending)
        finally:
            await scope.stop(sending)
        changes = await collect(scope, [scope.below(self.checks[shard]) for shard in loaded])
        if any(batch.num_rows for batch in changes):
            raise StaleCatalog("a column changed its type while rows were being copied")
        yield Batch((), [], 0)

    async def _send(self, scope: Scope, encoded: Mapping[str, Arrays]) -> None:
        scopes = [scope.below(self.scans[shard]) for shard in encoded]
        for below, data in zip(scopes, encoded.values(), strict=True):
            below.inputs = [{None: data}]
        try:
            await collect(scope, scopes)
        except ShardError as error:
            if error.sqlstate in _MISFITS:
                raise StaleCatalog("a column has changed its type") from error
            raise

    def _encode(self, table: pa.Table) -> dict[str, Arrays]:
        vectors = _converted(table, self.targets)
        stored = [vector for n, vector in enumerate(vectors) if n != self.shard_column]
        typed = all(v.type is t.type for t, v in zip(self.targets, vectors, strict=True))
        form, write = (
            (b"binary", copy_data.binary)
            if typed and all(map(copy_data.has_binary_form, stored))
            else (b"text", copy_data.text)
        )
        if self.router is None:
            return dict.fromkeys(self.scans, Arrays(table.num_rows, (form, write(stored))))
        named = dict(zip((target.name for target in self.targets), vectors, strict=True))
        keys = self.router.key and named.get(self.router.key.name)
        shards = None if self.shard_column is None else vectors[self.shard_column]
        parts = self.router.split(keys or None, shards, table.num_rows)
        return {
            shard: Arrays(len(own), (form, write([v.take(pa.array(own)) for v in stored])))
            for shard, own in parts.items()
        }


@dataclass(frozen=True)
class CopiedText(Operator):
    """The caller's rows, as PostgreSQL's text for the `targets`. Holds one batch."""

    targets: Sequence[Target]

    @property
    def waits_for_the_caller(self) -> bool:
        return True

    def column_names(self) -> Sequence[str]:
        return [f"c{position}" for position in range(len(self.targets))]

    async def exact_batches(self, scope: Scope) -> AsyncGenerator[Batch, None]:
        def as_text(table: pa.Table) -> Batch:
            texts = [Vector(types.TEXT, to_text_array(v)) for v in _converted(table, self.targets)]
            return Batch.of(self.column_names(), texts, table.num_rows)

        async with aclosing(_chunks(scope, BATCH_ROWS)) as chunks:
            async for table in chunks:
                yield await scope.compute(table.num_rows, as_text, table)


async def _chunks(scope: Scope, max_rows: int) -> AsyncGenerator[pa.Table, None]:
    copied = scope.query.environment.copied
    if copied is None:
        raise PlanError("COPY takes no data here", sqlstate="0A000", hint="Use executor.copy().")
    max_bytes = min(_MAX_BYTES, 4 * scope.query.memory.batch_bytes)
    async with aclosing(copied.chunks(max_rows, max_bytes)) as chunks:
        async for table in chunks:
            yield table


def _converted(table: pa.Table, targets: Sequence[Target]) -> list[Vector]:
    """A column that only a server can read stays text."""
    vectors = []
    for target in targets:
        array = plain_array(table[target.name])
        source = stored_type(table.schema.field(target.name).with_type(array.type))
        if target.type.kind in (Kind.JSON, Kind.JSONB) and source.element is not None:
            source = types.JSON
        try:
            vectors.append(Vector(target.type, target.convert(array, source)))
        except NeedsParsing as needed:
            is_text_anyway = target.type.kind in (Kind.JSON, Kind.JSONB, Kind.ENUM)
            vectors.append(Vector(target.type if is_text_anyway else types.TEXT, needed.texts))
        except Error as error:
            raise error.about(f'column "{target.name}" of the rows to copy') from None
    return vectors
