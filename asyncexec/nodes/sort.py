from __future__ import annotations

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass

from asyncexec.errors import PlanError
from asyncexec.kernels.sorting import parse_order, sort_order
from asyncexec.nodes.base import Input, Node, Operator, check, check_each
from asyncexec.nodes.scope import Scope
from asyncexec.values.batch import BATCH_ROWS, Batch, Indices


@dataclass(frozen=True)
class Sort(Operator):
    """The child's rows by `order_by`, or only the first `limit` of them.

    Holds all its input. With a `limit`, or directly under a Limit, it holds about twice that many
    rows and one batch.
    """

    child: Node
    order_by: Sequence[str]
    limit: int | None = None

    def __post_init__(self) -> None:
        check(self.child, Node, "Sort's child")
        self._set(order_by=check_each(self.order_by, str, "Sort's order_by"))
        parse_order(self.order_by)
        if self.limit is not None and check(self.limit, int, "Sort's limit") < 0:
            raise PlanError("Sort's limit must not be negative", sqlstate="2201W")

    def inputs(self) -> Sequence[Input]:
        return [Input(self.child, compared=True)]

    def details(self) -> str:
        return (
            "by " + ", ".join(self.order_by) + ("" if self.limit is None else f", top {self.limit}")
        )

    async def exact_batches(self, scope: Scope) -> AsyncGenerator[Batch, None]:
        keys = parse_order(self.order_by)
        limit = min((n for n in (self.limit, scope.rows_wanted) if n is not None), default=None)

        def sort(batches: list[Batch]) -> tuple[Batch, Indices]:
            rows = Batch.concat(batches)
            return rows, sort_order(rows, keys)[:limit]

        held: list[Batch] = []
        held_rows = 0
        async with scope.read(self.child) as batches:
            async for batch in batches:
                if not held:
                    sort([batch.slice(0, 0)])  # refuse a key now, not after reading everything
                held.append(batch)
                held_rows += batch.num_rows
                if limit is not None and held_rows >= max(2 * limit, BATCH_ROWS // 2):
                    rows, order = await scope.compute(held_rows, sort, held)
                    held, held_rows = [await scope.compute(limit, rows.take, order)], len(order)
        if not held:
            return
        rows, order = await scope.compute(held_rows, sort, held)
        held.clear()
        for start in range(0, len(order) or 1, BATCH_ROWS):
            piece = order[start : start + BATCH_ROWS]
            yield await scope.compute(len(piece), rows.take, piece)
