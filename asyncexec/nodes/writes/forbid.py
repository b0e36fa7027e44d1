from __future__ import annotations

from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass

from asyncexec.errors import Error
from asyncexec.nodes.base import Input, Node, Operator
from asyncexec.nodes.scope import Scope
from asyncexec.values.batch import Batch
from asyncexec.values.text import to_texts


@dataclass(frozen=True)
class Forbid(Operator):
    """Fails if `child` gives a row. `error` is made from the text of that row's first column."""

    child: Node
    error: Callable[[str], Error]
    subject: str

    def inputs(self) -> Sequence[Input]:
        return [Input(self.child)]

    def details(self) -> str:
        return self.subject

    async def exact_batches(self, scope: Scope) -> AsyncGenerator[Batch, None]:
        async with scope.read(self.child) as batches:
            async for batch in batches:
                if batch.num_rows:
                    raise self.error(to_texts(batch.slice(0, 1).vector(0))[0] or "")
                yield batch
