"""`each`: a statement or a script, as it is, on every shard."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from asyncexec.calls.manner import Manner
from asyncexec.catalog.shards import Shard
from asyncexec.errors import ClosedError, Error, PlanError, QueryTimeout, for_the_log
from asyncexec.nodes import Append, ForeignScan, Node, Scope
from asyncexec.nodes.base import Operator
from asyncexec.nodes.labelled import Labelled, status_row
from asyncexec.nodes.query import Deadline, Query
from asyncexec.postgres.outside import outside
from asyncexec.runtime.memory import result_too_large
from asyncexec.runtime.stats import NodeStats
from asyncexec.runtime.tasks import together
from asyncexec.sql.outline import outline
from asyncexec.sql.parse import check_text
from asyncexec.values.batch import Batch, unify_columns

NewQuery = Callable[[Node, bool], Query]  # of a plan, and whether it is partial

# These leave nothing that anyone would want undone.
_MAINTENANCE = frozenset({"ANALYZE", "ANALYSE", "CHECKPOINT", "CLUSTER", "REINDEX", "VACUUM"})
_ROW_CHANGES = frozenset({"INSERT", "UPDATE", "DELETE", "MERGE", "WITH", "SET", "LOCK", "NOTIFY"})
# It cannot run in a transaction; and it is a procedure that commits.
_NEEDS_NO_TRANSACTION = ("25001", "2D000")

_log = logging.getLogger("asyncexec.queries")


class Each:
    def __init__(self, manner: Manner, sql: str, args: Sequence[object]) -> None:
        self._manner = manner
        self._statements = outline(check_text(sql)).statements
        self._args = args

    @property
    def migrates(self) -> bool:
        shapes = map(outline, self._statements)
        changes = any(shape.may_write and shape.command not in _ROW_CHANGES for shape in shapes)
        return changes and self._manner.shared.shards.options.writable

    def plan(self, shards: Iterable[str]) -> Append:
        *before, last = self._statements
        for shape in map(outline, self._statements):
            if not shape.command:
                raise PlanError("the SQL is empty", sqlstate="42601")
            if shape.controls_session:
                raise PlanError(
                    f"each cannot run {shape.command}: the executor manages the session",
                    sqlstate="0A000",
                    hint="A script is one transaction already. To load rows, use copy().",
                )
        if before and self._args:
            raise PlanError("a script of several statements takes no arguments", sqlstate="42601")
        return Append(
            [
                Labelled(
                    ForeignScan(name, last, self._args), [ForeignScan(name, s) for s in before]
                )
                for name in shards
            ]
        )

    async def start(
        self,
        plan: Node,
        shards: Mapping[str, Shard],
        new_query: NewQuery,
        deadline: Deadline | None,
    ) -> Query:
        manner, options = self._manner, self._manner.shared.shards.options
        shapes = list(map(outline, self._statements))
        writes = options.writable and any(shape.may_write for shape in shapes)
        reports = manner.atomic is False or (
            writes and manner.atomic is None and not options.atomic
        )
        maintains = all(shape.command in _MAINTENANCE for shape in shapes)
        migrates = self.migrates
        if options.writable and manner.work is None and (reports or maintains):
            assert isinstance(plan, Append)
            apart = _Apart(manner, shards, new_query, deadline)
            try:
                await together(apart.run(child) for child in plan.children)
            finally:
                if migrates:
                    self._follow_the_catalog()
            return apart.replay(reports=reports or manner.partial)
        if writes and manner.partial:
            raise PlanError(
                "a write cannot be partial", hint="atomic=False lets shards fail alone."
            )
        query = new_query(plan, manner.partial)
        if migrates:
            query.listeners.append(self._follow_the_catalog)
        return query

    def _follow_the_catalog(self, _: object = None) -> None:
        if self._manner.work is None:
            self._manner.shared.follow_the_catalog()
        else:
            self._manner.work.changed_the_catalog()


class _Apart:
    """Each shard runs and commits by itself, so none holds its locks while another works."""

    def __init__(
        self,
        manner: Manner,
        shards: Mapping[str, Shard],
        new_query: NewQuery,
        deadline: Deadline | None,
    ) -> None:
        self._shards = shards
        self._options = manner.shared.shards.options
        self._tasks = manner.shared.shards.tasks
        self._new_query = new_query
        self._deadline = deadline
        self._turns = {s.pool: asyncio.Semaphore(self._options.pool_size) for s in shards.values()}
        self._batches: dict[str, list[Batch]] = {}
        self._failures: dict[str, Error] = {}
        self._stats: list[NodeStats] = []
        self._affected_rows = self._nbytes = 0
        self._reports_status = False

    async def run(self, node: Node) -> None:
        assert isinstance(node, Labelled)
        shard = self._shards[node.scan.shard]
        try:
            async with self._turns[shard.pool]:
                self._batches[shard.name] = batches = await self._run(node, shard)
        except ClosedError:
            raise
        except Error as error:
            _log.warning("shard %r failed: %s", shard.name, for_the_log(error))
            error.shard = error.shard or shard.name
            self._failures[shard.name] = error
        else:
            self._nbytes += sum(batch.nbytes for batch in batches)
            if self._nbytes > self._options.memory_limit:
                raise result_too_large(self._options.memory_limit)

    def replay(self, *, reports: bool) -> Query:
        """A query that gives what the shards did. Unless it `reports` failures, it raises one."""
        failures = {name: self._failures[name] for name in self._shards if name in self._failures}
        if failures and not (reports and self._batches):
            raise next(iter(failures.values()))
        batches = [batch for name in self._shards for batch in self._batches.get(name, ())]
        if self._deadline is not None:
            self._deadline.lift()  # a shard that ran out of time has been reported
        query = self._new_query(_Replay(batches), False)
        query.excused.update(failures)
        query.stats.plan.children += self._stats
        query.affected_rows, query.reports_status = self._affected_rows, self._reports_status
        return query

    async def _run(self, node: Labelled, shard: Shard) -> list[Batch]:
        """In a transaction of its own; or in none, if the server says that it must."""
        if self._deadline is not None and not self._deadline.remaining:
            raise QueryTimeout("the time ran out before its turn", sqlstate="57014")
        query = self._new_query(node, False)
        self._stats.append(query.stats.plan)
        try:
            batches = await query.collect()
        except Error as error:
            if error.sqlstate not in _NEEDS_NO_TRANSACTION or node.scan.args:
                raise
            self._reports_status = True
            script = [scan.sql for scan in (*node.before, node.scan)]
            return [status_row(shard.name, await self._run_outside(script, shard))]
        self._reports_status |= query.reports_status
        self._affected_rows += query.affected_rows or 0
        return batches

    async def _run_outside(self, script: Sequence[str], shard: Shard) -> str:
        settings = tuple(setting for setting in shard.settings if setting[1] is not None)
        try:
            async with (
                asyncio.timeout(self._deadline.remaining if self._deadline else None),
                outside(shard.pool, shard.name, self._tasks) as connection,
            ):
                return (await connection.run(script, settings)).decode()
        except TimeoutError as error:
            if isinstance(error, Error):
                raise
            raise QueryTimeout("the time ran out, and it was cancelled", sqlstate="57014") from None


@dataclass(frozen=True)
class _Replay(Operator):
    given: Sequence[Batch]

    @property
    def label(self) -> str:
        return "Append"

    async def exact_batches(self, scope: Scope) -> AsyncGenerator[Batch, None]:
        columns = self.given[0].columns if self.given else ()
        for batch in self.given:
            columns = unify_columns(columns, batch.columns, "the shards' results")
            yield Batch(columns, batch.arrays, batch.num_rows)
