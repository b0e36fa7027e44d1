from __future__ import annotations

from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass

from asyncexec.errors import Error, ShardError
from asyncexec.nodes.base import Input, Node, Operator
from asyncexec.nodes.scope import Scope
from asyncexec.values.batch import Batch


@dataclass(frozen=True)
class Translate(Operator):
    """Raises another `error` for a server's `sqlstate`, which the plan itself may have caused."""

    child: Node
    sqlstate: str
    error: Callable[[ShardError], Error]

    def inputs(self) -> Sequence[Input]:
        return [Input(self.child, caught=True)]

    def details(self) -> str:
        return self.sqlstate

    async def exact_batches(self, scope: Scope) -> AsyncGenerator[Batch, None]:
        try:
            async with scope.read(self.child) as batches:
                async for batch in batches:
                    yield batch
        except ShardError as error:
            if error.sqlstate != self.sqlstate:
                raise
            raise self.error(error) from None
