from __future__ import annotations

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass

from asyncexec.errors import UnsupportedError
from asyncexec.nodes.base import Input, Node, Operator
from asyncexec.nodes.scope import Scope
from asyncexec.values.batch import Batch
from asyncexec.values.types import Columns


@dataclass(frozen=True)
class SideBySide(Operator):
    """Each row that an INSERT has `returned`, and then the row that it was `given`.

    Holds one batch.
    """

    returned: Node
    given: Node
    columns: Columns

    def inputs(self) -> Sequence[Input]:
        return [Input(self.returned), Input(self.given)]

    def column_names(self) -> Sequence[str]:
        return [column.name for column in self.columns]

    def output_columns(self) -> Columns:
        return self.columns

    async def exact_batches(self, scope: Scope) -> AsyncGenerator[Batch, None]:
        async with scope.read(self.returned) as returned, scope.read(self.given) as given:
            left = Batch.nulls(())
            async for right in given:
                while right.num_rows:
                    while not left.num_rows:
                        if (following := await anext(returned, None)) is None:
                            raise _skipped()
                        left = following
                    count = min(left.num_rows, right.num_rows)
                    arrays = [*left.slice(0, count).arrays, *right.slice(0, count).arrays]
                    yield Batch(self.columns, arrays, count)
                    left, right = left.slice(count), right.slice(count)
        yield Batch.nulls(self.columns)


def _skipped() -> UnsupportedError:
    return UnsupportedError(
        "a trigger has skipped some new rows, so RETURNING cannot tell which source rows the "
        "others came from",
        sqlstate="0A000",
        hint="Return only columns of the table that is written.",
    )
