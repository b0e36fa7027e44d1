from __future__ import annotations

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass

from asyncexec.nodes.base import Input, Node, Operator, column_names, output_columns
from asyncexec.nodes.scope import Scope
from asyncexec.values.batch import Batch
from asyncexec.values.types import Columns


@dataclass(frozen=True)
class OnlyIf(Operator):
    """Runs `child` only if `test` gives a row. Holds nothing."""

    test: Node
    child: Node

    def inputs(self) -> Sequence[Input]:
        return [Input(self.test), Input(self.child, late=True)]

    def column_names(self) -> Sequence[str] | None:
        return column_names(self.child)

    def output_columns(self) -> Columns:
        return output_columns(self.child)

    def child_titles(self) -> Sequence[str]:
        return ["if", "then"]

    async def exact_batches(self, scope: Scope) -> AsyncGenerator[Batch, None]:
        async with scope.read(self.test) as batches:
            found = sum([batch.num_rows async for batch in batches])
        if not found:
            yield Batch.nulls(self.output_columns())
            return
        async with scope.read(self.child) as batches:
            async for batch in batches:
                yield batch
