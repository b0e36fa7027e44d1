from __future__ import annotations

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass

from asyncexec.errors import PlanError
from asyncexec.nodes.base import Input, Node, Operator, check
from asyncexec.nodes.scope import Reader, Scope
from asyncexec.values.batch import Batch


@dataclass(frozen=True)
class Limit(Operator):
    """The child's first `count` rows after `offset`; all of them if `count` is None.

    Holds nothing, and closes the child before it gives its last batch.
    """

    child: Node
    count: int | None
    offset: int = 0

    def __post_init__(self) -> None:
        check(self.child, Node, "Limit's child")
        if self.count is not None and check(self.count, int, "Limit's count") < 0:
            raise PlanError("Limit's count must not be negative", sqlstate="2201W")
        if check(self.offset, int, "Limit's offset") < 0:
            raise PlanError("Limit's offset must not be negative", sqlstate="2201X")

    def inputs(self) -> Sequence[Input]:
        return [Input(self.child, optional=self.count is not None)]

    def details(self) -> str:
        count = "all" if self.count is None else str(self.count)
        return f"{count} offset {self.offset}" if self.offset else count

    async def exact_batches(self, scope: Scope) -> AsyncGenerator[Batch, None]:
        to_skip, to_give = self.offset, self.count
        child = scope.below(self.child)
        child.describe_only |= to_give == 0
        child.rows_wanted = None if to_give is None else to_skip + to_give
        async with Reader(child) as batches:
            async for batch in batches:
                kept = batch.slice(to_skip, to_give)
                to_skip = max(to_skip - batch.num_rows, 0)
                if to_give is not None:
                    to_give -= kept.num_rows
                    if not to_give:
                        break
                yield kept
            else:
                return
        yield kept
