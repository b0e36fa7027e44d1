from __future__ import annotations

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from asyncexec.nodes.base import Input, Operator
from asyncexec.nodes.foreign_scan import ForeignScan
from asyncexec.nodes.scope import Scope
from asyncexec.values import types
from asyncexec.values.batch import Batch
from asyncexec.values.types import Column

_LABEL = (Column("_shard", types.TEXT),)


@dataclass(frozen=True)
class Labelled(Operator):
    """A scan's rows, with its shard's name before each. Holds nothing."""

    scan: ForeignScan

    def inputs(self) -> Sequence[Input]:
        return [Input(self.scan)]

    def column_names(self) -> Sequence[str] | None:
        names = self.scan.column_names()
        return None if names is None else [_LABEL[0].name, *names]

    def details(self) -> str:
        return self.scan.details()

    async def exact_batches(self, scope: Scope) -> AsyncGenerator[Batch, None]:
        async with scope.read(self.scan) as batches:
            async for batch in batches:
                labels = pa.repeat(self.scan.shard, batch.num_rows)
                yield Batch(_LABEL, [labels], batch.num_rows).beside(batch)
