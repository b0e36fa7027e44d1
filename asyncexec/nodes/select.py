from __future__ import annotations

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from asyncexec.errors import PlanError, listed
from asyncexec.nodes.base import Input, Node, Operator, output_columns
from asyncexec.nodes.scope import Scope
from asyncexec.postgres.protocol.guard import GuardFailed
from asyncexec.values.batch import Batch
from asyncexec.values.types import Column, Columns


@dataclass(frozen=True)
class Select(Operator):
    """The root of a planned statement: the child's rows, under the statement's column names.

    `guard` runs beside the child, and gives a row if a table or a tenant has appeared.
    No row is passed on before it has ended.

    A partial answer `relies_on` the shards that were chosen to read what is not their own, such as
    a replicated table. Leaving one out would lose other shards' rows, so its failure is raised.
    """

    child: Node
    names: Sequence[str]
    parameter_count: int = 0
    pruned: Sequence[str] = ()
    guard: Node | None = None
    args: Sequence[object] | None = None  # those that it was planned for, if any
    left_out: Sequence[str] = ()  # the shards that were down when it was planned
    relies_on: Sequence[str] = ()
    writes: bool = False  # or locks rows
    commits_at_once: bool = False  # its one statement is sent with the COMMIT
    command: str = "Select"
    subject: str = ""  # the table that it writes
    origin: tuple[str, tuple[str, ...] | None] | None = None  # its SQL, and what `only` named
    partitions: int = 1  # if there are more, its last parameter says which one's rows it gives

    _latest: ClassVar[tuple[Columns | None, Columns]] = (None, ())

    @property
    def label(self) -> str:
        return self.command

    def inputs(self) -> Sequence[Input]:
        return [Input(node) for node in (self.child, self.guard) if node is not None]

    def column_names(self) -> Sequence[str]:
        return self.names

    def output_columns(self) -> Columns:
        return self._named(output_columns(self.child))

    def details(self) -> str:
        notes = {"pruned": self.pruned, "without": self.left_out}
        parts = (f"{what} {listed(shards)}" for what, shards in notes.items() if shards)
        return "; ".join(filter(None, [self.subject, ", ".join(self.names), *parts]))

    async def exact_batches(self, scope: Scope) -> AsyncGenerator[Batch, None]:
        child = scope.below(self.child)
        child.rows_wanted = scope.rows_wanted
        if self.args is not None:
            child.args = self.args
        if len(child.args) != self.parameter_count:
            raise PlanError(
                f"the statement takes {self.parameter_count} parameter(s), "
                f"but {len(child.args)} were given",
                sqlstate="08P01",
            )
        guard = unread = scope.below(self.guard).prefetch() if self.guard else None
        try:
            async with child.run() as batches:
                async for batch in batches:
                    if self.relies_on:
                        self._check_failures(scope)
                    if unread is not None and any([changes.num_rows async for changes in unread]):
                        raise GuardFailed
                    unread = None
                    yield Batch(self._named(batch.columns), batch.arrays, batch.num_rows)
            if self.relies_on:
                self._check_failures(scope)
        finally:
            if guard is not None:
                await scope.stop([guard.task])

    def _named(self, columns: Columns) -> Columns:
        """The latest are kept, since nearly all batches of all runs have the very same."""
        given, named = self._latest
        if columns is not given:
            named = tuple(Column(n, c.type) for n, c in zip(self.names, columns, strict=True))
            self._set(_latest=(columns, named))
        return named

    def _check_failures(self, scope: Scope) -> None:
        for shard in self.relies_on:
            if failure := scope.failures.get(shard):
                raise failure
