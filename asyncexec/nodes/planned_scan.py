from __future__ import annotations

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass

from asyncexec.nodes.arguments import InputRows, for_each_run, for_server
from asyncexec.nodes.base import Effect, ShardUse
from asyncexec.nodes.foreign_scan import ForeignScan
from asyncexec.nodes.scope import Scope
from asyncexec.postgres.metadata_query import Description
from asyncexec.postgres.protocol.guard import Guard
from asyncexec.postgres.protocol.settings import Settings
from asyncexec.postgres.scan_spec import ScanSpec
from asyncexec.sql.parse import check_parameter
from asyncexec.values.batch import Batch
from asyncexec.values.caching import cached_property
from asyncexec.values.types import Columns


@dataclass(frozen=True, kw_only=True)
class PlannedScan(ForeignScan):
    """A ForeignScan that the planner wrote, so its parameters and columns are `known`."""

    known: Description
    settings: Settings  # what its SQL needs, over the settings of whichever session runs it
    guard: Guard | None = None
    catalog_made_at: float = 0.0
    tables: tuple[str, ...] = ()
    locks_ahead: bool = True  # its tables, if its query has several statements in the database
    frees_locks: bool = False  # as soon as it has ended, if it only reads
    effect: Effect = "reads"
    copies: bool = False  # it only inserts rows that it reads there
    first: str = ""  # SQL that takes locks, before it takes its snapshot
    runs: Sequence[Sequence[object]] = ()  # of a write: the statement's arguments, for each run
    volatile: bool = False  # it calls a function that may write
    reads_unnamed_tables: bool = False  # in a function
    essential: bool = False  # a partial answer cannot do without it
    guards: bool = False  # its rows are no part of the answer
    fused: tuple[str, ...] = ()  # all the shards that it reads
    # For each of those, the inputs without which it has no rows to give.
    needs: tuple[tuple[InputRows, ...], ...] = ()

    def __post_init__(self) -> None:
        """Its text is checked already, and may be too long to look over again."""
        check_parameter(len(self.args))

    @property
    def label(self) -> str:
        return "ForeignScan"

    @cached_property
    def shard_use(self) -> ShardUse:
        return ShardUse(
            self.shard,
            self.effect,
            planned=True,
            volatile=self.volatile,
            needs_snapshot=bool(self.tables or self.reads_unnamed_tables)
            or self.volatile
            or not self.essential,
            tables_to_lock=self.tables if self.locks_ahead else (),
            frees_locks=self.frees_locks,
            essential=self.essential,
            guards=self.guards,
            copies=self.copies,
        )

    def column_names(self) -> Sequence[str]:
        return [column.name for column in self.known.columns]

    def output_columns(self) -> Columns:
        return self.known.columns

    def details(self) -> str:
        return f"on {', '.join(self.fused) or self.shard}"

    async def exact_batches(self, scope: Scope) -> AsyncGenerator[Batch, None]:
        answered = False
        if not scope.describe_only and (not self.needs or self._has_inputs(scope)):
            async with scope.scan(self._spec(scope)) as batches:
                async for batch in batches:
                    answered = True
                    yield batch
        if not answered:
            yield Batch.nulls(self.known.columns)

    def _has_inputs(self, scope: Scope) -> bool:
        return any(all(rows.for_server(scope) for rows in needed) for needed in self.needs)

    def _spec(self, scope: Scope) -> ScanSpec:
        args, *repeats = (
            for_each_run(self.args, self.runs, scope)
            if self.runs
            else [for_server(self.args, scope)]
        )
        return self.spec_with(args, repeats)

    def spec_with(
        self, args: Sequence[object], repeats: Sequence[Sequence[object]] = ()
    ) -> ScanSpec:
        return ScanSpec(
            self.shard,
            self.sql,
            args,
            self.settings,
            repeats=repeats,
            known=self.known,
            not_before=self.catalog_made_at,
            guard=self.guard,
            first=self.first,
            tables=self._tables,
        )

    def _tables(self) -> Sequence[str]:
        return self.tables
