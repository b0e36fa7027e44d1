from __future__ import annotations

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from asyncexec.kernels.routing import Router
from asyncexec.nodes.base import Input, Node, Operator
from asyncexec.nodes.scope import Scope
from asyncexec.values.batch import Batch


@dataclass(frozen=True)
class Strays(Operator):
    """The rows whose key belongs on another shard than theirs; if `inverted`, the others.

    A row's last three columns are its shard, its key, and whether that key may be new.
    Holds nothing.
    """

    child: Node
    router: Router
    inverted: bool = False

    def inputs(self) -> Sequence[Input]:
        return [Input(self.child)]

    def details(self) -> str:
        return "left out" * self.inverted

    async def exact_batches(self, scope: Scope) -> AsyncGenerator[Batch, None]:
        async with scope.read(self.child) as batches:
            async for batch in batches:
                yield await scope.compute(batch.num_rows, self._chosen, batch)

    def _chosen(self, rows: Batch) -> Batch:
        strays, width = np.zeros(rows.num_rows, np.bool_), len(rows.columns)
        places = np.flatnonzero(rows.arrays[-1].to_numpy(zero_copy_only=False))
        if len(places):
            changed = rows.take(places)
            owners = self.router.split(changed.vector(width - 2), None, len(places))
            for owner, own in owners.items():
                elsewhere = pc.not_equal(changed.arrays[-3].take(own), owner)
                strays[places[own]] = elsewhere.to_numpy(zero_copy_only=False)
        return rows.take(np.flatnonzero(strays != self.inverted))
