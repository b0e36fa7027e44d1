from __future__ import annotations

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass

from asyncexec.errors import ResourceError
from asyncexec.nodes.base import Input, Node, Operator
from asyncexec.nodes.planned_scan import PlannedScan
from asyncexec.nodes.scope import Reader, Scope
from asyncexec.runtime.channel import Channel
from asyncexec.values.batch import Batch
from asyncexec.values.text import to_array_literal

MAX_INPUT_ROWS = 5_000_000
MAX_INPUT_BYTES = 256 << 20


@dataclass(frozen=True)
class Evaluate(Operator):
    """Sends the rows of `children` to one server as arrays, and gives the rows of `scan` over them.

    Starts the children at once and holds all their rows, up to the limits above.
    """

    children: Sequence[Node]
    scan: PlannedScan
    reason: str

    def inputs(self) -> Sequence[Input]:
        return [*map(Input, self.children), Input(self.scan, late=True)]

    def column_names(self) -> Sequence[str]:
        return self.scan.column_names()

    def details(self) -> str:
        return f"on {self.scan.shard}, because {self.reason}"

    async def exact_batches(self, scope: Scope) -> AsyncGenerator[Batch, None]:
        scan = await with_inputs(scope, self.scan, await self._gather(scope))
        async with Reader(scan) as batches:
            async for batch in batches:
                yield batch

    async def _gather(self, scope: Scope) -> list[list[Batch]]:
        arriving: Channel[tuple[int, Batch]] = Channel()
        producers = [scope.below(child).pump(arriving, i) for i, child in enumerate(self.children)]
        gathered: list[list[Batch]] = [[] for _ in self.children]
        rows = size = 0
        try:
            async for position, batch in arriving:
                gathered[position].append(batch)
                rows += batch.num_rows
                size += sum(array.nbytes for array in batch.arrays)
                if rows > MAX_INPUT_ROWS or size > MAX_INPUT_BYTES:
                    raise ResourceError(
                        f"this query needs a server to finish it ({self.reason}), and more than "
                        f"{MAX_INPUT_ROWS:,} rows or {MAX_INPUT_BYTES >> 20} MiB would be sent",
                        sqlstate="54000",
                        hint="Narrow the query: filter or aggregate each table first, select "
                        "fewer columns, or join and partition by _shard or a placement's key.",
                    )
        finally:
            await scope.stop(producers)
        return gathered


async def with_inputs(scope: Scope, scan: PlannedScan, tables: Sequence[Sequence[Batch]]) -> Scope:
    """The scope in which `scan` finds `tables` behind its InputColumn and InputRows arguments."""
    counts = [sum(batch.num_rows for batch in batches) for batches in tables]

    def write(batches: Sequence[Batch]) -> list[bytes]:
        width = len(batches[0].columns)
        return [to_array_literal([batch.vector(i) for batch in batches]) for i in range(width)]

    below = scope.below(scan)
    below.inputs = [
        (count, await scope.compute(count, write, batches))
        for count, batches in zip(counts, tables, strict=True)
    ]
    return below
