from __future__ import annotations

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass

from asyncexec.nodes.base import Input, Node, Operator, column_names
from asyncexec.nodes.in_batches import offer
from asyncexec.nodes.scope import Scope, collect
from asyncexec.values.batch import Batch


@dataclass(frozen=True)
class Replicate(Operator):
    """Writes the `first` copy of a replicated table, and then the `others`.

    Writers of one row therefore queue at the first copy, and cannot deadlock. With a `number`, the
    columns of `first` past `width` are what it stored, and the others find those by Reuse.
    """

    first: Node
    others: Node
    width: int
    number: int | None = None

    def inputs(self) -> Sequence[Input]:
        return [Input(self.first), Input(self.others, late=True, repeated=True)]

    def column_names(self) -> Sequence[str]:
        return (column_names(self.first) or ())[: self.width]

    def child_titles(self) -> Sequence[str]:
        return ["first" if self.number is None else f"first, #{self.number}", "then"]

    async def exact_batches(self, scope: Scope) -> AsyncGenerator[Batch, None]:
        async with scope.read(self.first) as batches:
            async for batch in batches:
                if self.number is not None and batch.num_rows:
                    stored = batch.arrays[self.width :]
                    rows = Batch(batch.columns[self.width :], stored, batch.num_rows)
                    await collect(scope, [scope.below(self.others, offer(self.number, rows))])
                given = batch.num_rows if self.width else 0
                yield Batch(batch.columns[: self.width], batch.arrays[: self.width], given)
        if self.number is None:
            await collect(scope, [scope.below(self.others)])
