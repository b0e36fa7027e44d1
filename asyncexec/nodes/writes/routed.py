from __future__ import annotations

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass

from asyncexec.kernels.routing import Router
from asyncexec.nodes.arguments import Arg
from asyncexec.nodes.base import Input, Node, Operator
from asyncexec.nodes.scope import Scope
from asyncexec.values.batch import Batch

Given = Arg | str | None


@dataclass(frozen=True)
class Routed(Operator):
    """An INSERT of VALUES that goes to `holder` as it is, once each row is seen to belong there."""

    child: Node
    router: Router
    holder: str
    keys: Sequence[Given]
    names: Sequence[Given]

    def inputs(self) -> Sequence[Input]:
        return [Input(self.child)]

    def details(self) -> str:
        return f"to {self.holder}"

    def check(self, args: Sequence[object]) -> None:
        """Raises unless each row belongs there, given the statement's arguments."""
        keys, names = (
            [given.text_among(args) if isinstance(given, Arg) else given for given in column]
            for column in (self.keys, self.names)
        )
        for row, key in enumerate(keys):
            self.router.check_key(key, self.holder, names[row] if names else None)
        for name in names:
            self.router.check_name(name, self.holder)

    async def exact_batches(self, scope: Scope) -> AsyncGenerator[Batch, None]:
        self.check(scope.args)
        async with scope.read(self.child) as batches:
            async for batch in batches:
                yield batch
