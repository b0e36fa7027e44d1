"""The nodes by which a plan reports the keys that it writes, and has them checked."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, fields

from asyncexec.errors import Deadlock, ShardError
from asyncexec.execution.scope import QueryScope, finish_writes
from asyncexec.execution.unique import statements
from asyncexec.execution.unique.check import KeyCheck, some_columns
from asyncexec.execution.unique.keys import Keys, UniqueKey
from asyncexec.execution.unique.state import KeyState
from asyncexec.nodes.base import Input, Node, Operator, column_names
from asyncexec.nodes.planned_scan import PlannedScan
from asyncexec.nodes.scope import Scope
from asyncexec.values.batch import Batch
from asyncexec.values.types import Column, Columns, PgType


@dataclass(frozen=True, kw_only=True)
class KeyedScan(PlannedScan):
    """A write whose RETURNING ends with the columns of `keys`, which it does not pass on."""

    keys: Keys

    @classmethod
    def of(cls, scan: PlannedScan, keys: Keys, hidden: Sequence[PgType]) -> KeyedScan:
        own = scan.known.columns
        more = (Column(f"c{n}", pg_type) for n, pg_type in enumerate(hidden, len(own)))
        given = {field.name: getattr(scan, field.name) for field in fields(scan)}
        given["known"] = scan.known._replace(columns=(*own, *more))
        return cls(**given, keys=keys)

    def column_names(self) -> Sequence[str]:
        return [column.name for column in self.output_columns()]

    def output_columns(self) -> Columns:
        return self.known.columns[: -len(self.keys.columns)]

    async def exact_batches(self, scope: Scope) -> AsyncGenerator[Batch, None]:
        width, whole = len(self.output_columns()), len(self.known.columns)
        async with aclosing(super().exact_batches(scope)) as batches:
            async for batch in batches:
                if batch.num_rows:
                    await KeyCheck.of(scope).add(
                        self.keys, some_columns(batch, range(width, whole))
                    )
                yield some_columns(batch if width else batch.slice(0, 0), range(width))


@dataclass(frozen=True)
class CheckUnique(Operator):
    """Marks a write whose `keys` are looked up on every shard. Holds nothing.

    Its other inputs stand for those lookups, so that the query takes their connections in order.
    """

    child: Node
    keys: Keys

    def inputs(self) -> Sequence[Input]:
        visits = (
            statements.lookups(self.keys, pool, locking=False)[0] for pool in self.keys.by_pool
        )
        return [Input(self.child), *(Input(scan, late=True, repeated=True) for scan in visits)]

    def details(self) -> str:
        return ", ".join(key.first.name for key in self.keys.keys)

    async def exact_batches(self, scope: Scope) -> AsyncGenerator[Batch, None]:
        async with scope.read(self.child) as batches:
            async for batch in batches:
                yield batch


@dataclass(frozen=True)
class KeysChecked(Operator):
    """Runs a whole statement, and then checks the keys that it has written, which it holds.

    It `first` checks some of what earlier statements have left.
    """

    child: Node | None
    state: KeyState
    first: Callable[[UniqueKey], bool] | None = None
    last: bool = False  # of an explicit transaction

    def inputs(self) -> Sequence[Input]:
        return [Input(self.child, late=self.first is not None)] if self.child else []

    def column_names(self) -> Sequence[str] | None:
        return column_names(self.child) if self.child else ()

    async def exact_batches(self, scope: Scope) -> AsyncGenerator[Batch, None]:
        assert isinstance(scope, QueryScope)
        is_alone = not scope.query.connections.transaction.is_explicit
        with KeyCheck(scope, self.state) as check:
            try:
                if self.first is not None:
                    await check.catch_up(self.first)
                if self.child is None:
                    yield Batch((), [], 0)
                else:
                    async with scope.read(self.child) as batches:
                        async for batch in batches:
                            yield batch
                await finish_writes(scope.query)
                await check.finish(last=self.last or is_alone)
            except ShardError as error:
                # One server has no locks on keys to close such a cycle, so it is tried again.
                if error.sqlstate == "40P01" and is_alone and check.state.has_locked:
                    raise Deadlock(error.shard or "") from error
                raise
