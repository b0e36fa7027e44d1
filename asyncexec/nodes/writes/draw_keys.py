from __future__ import annotations

import random
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass

import pyarrow.compute as pc

from asyncexec.nodes.base import Input, Node, Operator
from asyncexec.nodes.reuse import offer
from asyncexec.nodes.scope import Scope
from asyncexec.values.batch import Batch
from asyncexec.values.types import Columns


@dataclass(frozen=True)
class DrawKeys(Operator):
    """Gives each new row a value of its shard key's default, in the column at `position`.

    Each of `draws` gives a value for each row of its share, which it finds by Reuse under `number`.
    With `where_marked`, only the rows whose last column ends in t get one. Holds one batch.
    """

    child: Node
    number: int
    draws: Sequence[Node]
    position: int
    where_marked: bool
    columns: Columns

    def inputs(self) -> Sequence[Input]:
        return [Input(self.child), *(Input(draw, late=True, repeated=True) for draw in self.draws)]

    def column_names(self) -> Sequence[str]:
        return [column.name for column in self.columns]

    def output_columns(self) -> Columns:
        return self.columns

    def details(self) -> str:
        return f"c{self.position}"

    async def exact_batches(self, scope: Scope) -> AsyncGenerator[Batch, None]:
        async with scope.read(self.child) as batches:
            async for batch in batches:
                if batch.num_rows:
                    yield await self._with_keys(scope, batch)
        yield Batch.nulls(self.columns)

    async def _with_keys(self, scope: Scope, rows: Batch) -> Batch:
        at, arrays = self.position, rows.arrays
        marked = pc.ends_with(arrays[-1], "t") if self.where_marked else None
        wanted = rows.num_rows if marked is None else pc.sum(marked).as_py()
        draws = random.sample(self.draws, max(min(len(self.draws), wanted), 1))
        shares = (Batch((), [], len(range(n, wanted, len(draws)))) for n in range(len(draws)))
        offers = (offer(self.number, share) for share in shares)
        keys = Batch.concat(await scope.collect([*map(scope.below, draws, offers)])).arrays[0]
        if marked is not None:
            keys = pc.replace_with_mask(arrays[at], marked, keys)
        return Batch(self.columns, [*arrays[:at], keys, *arrays[at + 1 :]], rows.num_rows)
