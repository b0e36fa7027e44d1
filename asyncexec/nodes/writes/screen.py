"""How rows that are about to be inserted are shown to whoever keeps their keys unique."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from asyncexec.nodes.base import Input
from asyncexec.nodes.scope import Scope
from asyncexec.values.batch import Batch, Indices

Parts = Mapping[str | None, Indices]  # the positions of each holder's rows


class Screen(Protocol):
    def inputs(self) -> Sequence[Input]: ...

    async def screened(self, scope: Scope, rows: Batch, parts: Parts) -> Parts:
        """Where the rows are to go instead. Some may go nowhere."""
