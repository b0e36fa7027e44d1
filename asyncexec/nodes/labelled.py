from __future__ import annotations

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from asyncexec.nodes.base import Input, Operator
from asyncexec.nodes.foreign_scan import ForeignScan
from asyncexec.nodes.scope import Reader, Scope
from asyncexec.values import types
from asyncexec.values.batch import Batch
from asyncexec.values.types import Column

_LABEL = (Column("_shard", types.TEXT),)


@dataclass(frozen=True)
class Labelled(Operator):
    """A scan's rows, with its shard's name before each. Holds nothing.

    The statements `before` it run first, in turn. If it gives no columns, one row has its status.
    """

    scan: ForeignScan
    before: Sequence[ForeignScan] = ()

    def inputs(self) -> Sequence[Input]:
        return [Input(scan, late=n > 0) for n, scan in enumerate([*self.before, self.scan])]

    def column_names(self) -> Sequence[str] | None:
        names = self.scan.column_names()
        return None if names is None else [_LABEL[0].name, *names]

    def details(self) -> str:
        return self.scan.details()

    async def exact_batches(self, scope: Scope) -> AsyncGenerator[Batch, None]:
        for statement in self.before:
            async with scope.read(statement) as batches:
                async for _ in batches:
                    pass
        below, has_status = scope.below(self.scan), False
        async with Reader(below) as batches:
            async for batch in batches:
                if not (has_status := self.scan.may_write and not batch.columns):
                    labels = pa.repeat(self.scan.shard, batch.num_rows)
                    yield Batch(_LABEL, [labels], batch.num_rows).beside(batch)
        if has_status and below.site.stats.scan is not None:
            scope.query.reports_status = True
            yield status_row(self.scan.shard, below.site.stats.scan.status)


def status_row(shard: str, status: str) -> Batch:
    return Batch(
        (*_LABEL, Column("status", types.TEXT)), [pa.array([shard]), pa.array([status])], 1
    )
