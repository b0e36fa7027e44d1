from __future__ import annotations

from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass

from asyncexec.errors import Option, Phrase, UnsupportedError
from asyncexec.nodes.base import Input, Node, Operator, column_names, output_columns
from asyncexec.nodes.scope import Scope
from asyncexec.values.batch import Batch
from asyncexec.values.types import Columns


@dataclass(frozen=True)
class Switch(Operator):
    """Runs the one of `children` whose shard `test` names, or else the first. Holds nothing."""

    test: Node
    children: Mapping[str, Node]

    def inputs(self) -> Sequence[Input]:
        return [Input(self.test), *(Input(child, late=True) for child in self.children.values())]

    def column_names(self) -> Sequence[str] | None:
        return column_names(self._first)

    def output_columns(self) -> Columns:
        return output_columns(self._first)

    def child_titles(self) -> Sequence[str]:
        return ["find", *(f"if on {shard}" for shard in self.children)]

    async def exact_batches(self, scope: Scope) -> AsyncGenerator[Batch, None]:
        async with scope.read(self.test) as batches:
            found = {name async for batch in batches for name in batch.arrays[0].to_pylist()}
        if len(found) > 1:
            raise UnsupportedError(
                "several shards have the row whose key a function is given",
                sqlstate="0A000",
                hint=Phrase("Name one with ", Option.ONLY, "."),
            )
        async with scope.read(self.children[found.pop()] if found else self._first) as batches:
            async for batch in batches:
                yield batch

    @property
    def _first(self) -> Node:
        return next(iter(self.children.values()))
