"""`each` with `atomic=False`: each shard runs and commits by itself."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import dataclass

from asyncexec.errors import (
    ClosedError,
    Error,
    Option,
    Phrase,
    QueryTimeout,
    UnknownOutcome,
    UnsupportedError,
    for_the_log,
)
from asyncexec.execution.audit.audit import NeedsEveryCopy
from asyncexec.execution.query import Query
from asyncexec.nodes import Node, Scope
from asyncexec.nodes.base import Operator
from asyncexec.nodes.labelled import Labelled, status_row
from asyncexec.runtime.deadline import Deadline
from asyncexec.runtime.memory import result_too_large
from asyncexec.runtime.stats import NodeStats
from asyncexec.runtime.tasks import together
from asyncexec.session.auditing import audit_for
from asyncexec.session.context import StatementContext
from asyncexec.session.each.keys import ConcurrentKeys, builds_a_key_concurrently, keys_within_reach
from asyncexec.session.each.script import Script
from asyncexec.session.preflight import reach_of
from asyncexec.sql.code import Code, read_code
from asyncexec.sql.outline import outline
from asyncexec.sql.parse import parse
from asyncexec.sql.tree import walk
from asyncexec.topology.shard import Shard
from asyncexec.transactions.internal import autocommit
from asyncexec.values.batch import Batch, unify_columns

NewQuery = Callable[[Node, bool], Query]  # of a plan, and whether it is partial

# It cannot run in a transaction; and it is a procedure that commits.
_NEEDS_NO_TRANSACTION = ("25001", "2D000")
_FORMATS = frozenset({"timezone", "datestyle", "intervalstyle", "extra_float_digits"})

_log = logging.getLogger("asyncexec.queries")


class NonAtomicRun:
    """Runs a script shard by shard, and keeps each one's rows or error.

    No shard holds its locks while another works, unless they write a replicated table.
    """

    def __init__(
        self,
        context: StatementContext,
        script: Script,
        shards: Mapping[str, Shard],
        new_query: NewQuery,
        deadline: Deadline | None,
        *,
        audits: bool,
    ) -> None:
        self._context = context
        self._script = script
        self._shards = shards
        self._options = context.options
        self._new_query = new_query
        self._deadline = deadline
        self._audits = audits
        self._turns = {s.pool: asyncio.Semaphore(self._options.pool_size) for s in shards.values()}
        self._batches: dict[str, list[Batch]] = {}
        self._failures: dict[str, Error] = {}
        self._copies: set[str] = set()  # the shards that were rolled back, to run together
        self._stats: list[NodeStats] = []
        self._affected_rows = self._nbytes = 0
        self._reports_status = False

    async def run(self) -> None:
        script = self._script
        if script.has_shared_statements and len(script.statements) > 1:
            raise UnsupportedError(
                "this script writes a table that tenants share, so they cannot run it one by one",
                sqlstate="0A000",
                hint=Phrase(
                    "Give that statement an ",
                    Option.EACH,
                    " of its own, or leave out ",
                    Option.NOT_ATOMIC,
                    ".",
                ),
            )
        builds = ConcurrentKeys(self._context, self._new_query)
        if is_watched := self._audits and any(map(builds_a_key_concurrently, script.statements)):
            await builds.begin(self._shards.values())
        await together(self._run_in_turn(name) for name in self._shards if script.on(name))
        if is_watched:
            await builds.check([s for s in self._shards.values() if s.name not in self._failures])
        if self._copies:
            await self._attempt(
                [name for name in self._shards if name in self._copies], alone=False
            )

    def replay(self, *, reports: bool) -> Query:
        """A query that gives what the shards did. Unless it `reports` failures, it raises one."""
        failures = {name: self._failures[name] for name in self._shards if name in self._failures}
        if failures and not (reports and self._batches):
            raise max(failures.values(), key=lambda error: isinstance(error, UnknownOutcome))
        batches = [batch for name in self._shards for batch in self._batches.get(name, ())]
        if self._deadline is not None:
            self._deadline.lift()  # a shard that ran out of time has been reported
        query = self._new_query(_Replay(batches), False)
        query.excused.update(failures)
        query.stats.plan.children += self._stats
        query.scans.affected_rows = self._affected_rows
        query.scans.reports_status = self._reports_status
        return query

    async def _run_in_turn(self, name: str) -> None:
        async with self._turns[self._shards[name].pool]:
            await self._attempt([name], alone=len(self._shards) > 1)

    async def _attempt(self, names: Sequence[str], *, alone: bool) -> None:
        try:
            self._batches[names[0]] = batches = await self._run(names, alone=alone)
        except ClosedError:
            raise
        except NeedsEveryCopy:
            self._copies.update(names)
        except Error as error:
            _log.warning("shard %r failed: %s", error.shard or names[0], for_the_log(error))
            error.shard = error.shard or names[0]
            self._failures |= dict.fromkeys(names, error)
        else:
            self._nbytes += sum(batch.nbytes for batch in batches)
            if self._nbytes > self._options.memory_limit:
                raise result_too_large(self._options.memory_limit)

    async def _run(self, names: Sequence[str], *, alone: bool) -> list[Batch]:
        """In a transaction on each; or in none, if the server says that it must."""
        if self._deadline is not None and not self._deadline.remaining:
            raise QueryTimeout("the time ran out before its turn", sqlstate="57014")
        whole = self._script.on(names[0])
        assert whole is not None
        plan: Node = whole
        if self._audits:
            shards = [self._shards[name] for name in names]
            plan = audit_for(self._context).of(self._script.steps(names), shards, alone=alone)
        query = self._new_query(plan, False)
        self._stats.append(query.stats.plan)
        try:
            batches = await query.collect()
        except Error as error:
            if error.sqlstate not in _NEEDS_NO_TRANSACTION or whole.scans[-1].args:
                raise
            self._reports_status = True
            return [status_row(name, await self._run_in_autocommit(name)) for name in names]
        self._reports_status |= query.reports_status
        self._affected_rows += query.affected_rows or 0
        return batches

    async def _run_in_autocommit(self, name: str) -> str:
        shard, whole = self._shards[name], self._script.on(name)
        assert isinstance(whole, Labelled)
        strictest = max(whole.scans, key=lambda scan: scan.lacks is not None)
        settings = tuple(
            p
            for p in self._context.settings.under(strictest.settings_on(shard))
            if p[1] is not None
        )
        script, connection = [scan.sql for scan in whole.scans], None
        if not any(map(_may_depend_on_formats, script)):  # and a pooler could not be given them
            settings = tuple(pair for pair in settings if pair[0].lower() not in _FORMATS)
        try:
            async with asyncio.timeout(self._deadline.remaining if self._deadline else None):
                if self._audits:
                    await self._refuse_what_needs_an_audit(script, shard)
                tasks = self._context.shards.tasks
                async with autocommit(shard.pool, shard.name, tasks) as connection:
                    return (await connection.run(script, settings)).decode()
        except TimeoutError as error:
            if isinstance(error, Error):
                raise
            late = QueryTimeout("the time ran out, and it was cancelled", sqlstate="57014")
            raise (connection and connection.doubt_after(late)) or late from None

    async def _refuse_what_needs_an_audit(self, script: Sequence[str], shard: Shard) -> None:
        reach = await reach_of(self._context, Code.of(map(read_code, script)), [shard])
        keys = {_bare(t): key for p in self._options.placements for t, key in p.keys.items()}
        written = reach.with_ancestors(reach.code.written)
        refilled = () if all(map(_only_detaches, script)) else reach.code.refilled
        at_risk = {
            *({*keys, *self._script.replicated} & reach.with_ancestors(refilled)),
            *(written & {*self._script.replicated}),
            *(t for t in written & keys.keys() if reach.may_place_rows(reach.family(t), keys[t])),
        }
        at_risk |= await keys_within_reach(self._context, reach, shard)
        if at_risk or reach.code.dynamic:
            raise UnsupportedError(
                "this commits as it goes, so what it writes "
                + (f'in "{min(at_risk)}"' if at_risk else "by EXECUTE")
                + " could not be checked and undone",
                sqlstate="0A000",
                hint=Phrase(
                    "Run the statements that write placed or replicated tables by an ",
                    Option.EACH,
                    " of their own, which can be one transaction.",
                ),
            )


def _may_depend_on_formats(sql: str) -> bool:
    """Drivers set those as they connect. Without a literal, an index cannot depend on them."""
    if outline(sql).command in ("VACUUM", "REINDEX", "CLUSTER"):
        return False
    statement = parse(sql)[0]
    is_an_index = "IndexStmt" in statement or "DropStmt" in statement
    return not is_an_index or any(
        kind == "A_Const" and "sval" in fields for kind, fields in walk(statement)
    )


def _only_detaches(sql: str) -> bool:
    """A partition leaves its table, which brings no row to any shard."""
    return any(fields.get("subtype") == "AT_DetachPartition" for _, fields in walk(parse(sql)))


def _bare(declared: str) -> str:
    return declared.rpartition(".")[2]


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
