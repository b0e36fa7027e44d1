from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from asyncexec.nodes.base import Input, Node, Operator, column_names, output_columns
from asyncexec.nodes.scope import Offers, Scope
from asyncexec.runtime.kept import KeptRows
from asyncexec.values.batch import Batch
from asyncexec.values.types import Columns


class Stage(NamedTuple):
    """Nodes that run at once, by the numbers under which their rows are then offered."""

    nodes: dict[int, Node]
    counted: bool  # the rows that they write are a part of the statement's `rowcount`


@dataclass(frozen=True)
class InOrder(Operator):
    """Runs each of `stages` once and to its end, and then gives the rows of `body`.

    Reuse can read what the earlier ones gave. That is kept, in a file if memory is short.
    """

    stages: Sequence[Stage]
    body: Node

    def inputs(self) -> Sequence[Input]:
        groups = [*(stage.nodes.values() for stage in self.stages), [self.body]]
        return [Input(node, late=n > 0) for n, group in enumerate(groups) for node in group]

    def column_names(self) -> Sequence[str] | None:
        return column_names(self.body)

    def output_columns(self) -> Columns:
        return output_columns(self.body)

    def child_titles(self) -> Sequence[str]:
        return [*(f"#{number}" for stage in self.stages for number in stage.nodes), "then"]

    async def exact_batches(self, scope: Scope) -> AsyncGenerator[Batch, None]:
        kept: dict[int, KeptRows] = {}
        offered: Offers = {}
        try:
            for stage in () if scope.describe_only else self.stages:
                kept |= {number: KeptRows(scope.spill, scope.stats) for number in stage.nodes}
                runs = [(scope.below(node, offered), kept[n]) for n, node in stage.nodes.items()]
                for below, _ in runs:
                    below.counted &= stage.counted
                await _keep_all(scope, runs)
                offered = {number: rows.read for number, rows in kept.items()}
            async with scope.below(self.body, offered).run() as batches:
                async for batch in batches:
                    yield batch
        finally:
            for rows in kept.values():
                rows.discard()


async def _keep_all(scope: Scope, runs: Sequence[tuple[Scope, KeptRows]]) -> None:
    async def keep(below: Scope, rows: KeptRows) -> None:
        async with below.run() as batches:
            async for batch in batches:
                await rows.put(batch)
        rows.end()

    if len(runs) == 1:
        return await keep(*runs[0])
    tasks = [scope.spawn(keep(*run)) for run in runs]
    try:
        await asyncio.gather(*tasks)
    finally:
        await scope.stop(tasks)
