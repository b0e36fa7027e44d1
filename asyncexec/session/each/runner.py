"""`each`: a statement or a script, as it is, on every shard."""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Iterable, Mapping, Sequence

from asyncexec.catalog.declarations import check_distinct
from asyncexec.errors import Error, Option, Phrase, PlanError, QueryTimeout
from asyncexec.execution.audit.audit import is_needed
from asyncexec.execution.query import Query
from asyncexec.nodes import Append, Node
from asyncexec.nodes.labelled import Labelled
from asyncexec.nodes.shard_statement import ShardStatement
from asyncexec.runtime.deadline import Deadline
from asyncexec.session import drawing
from asyncexec.session.auditing import audit_for, cause_of
from asyncexec.session.context import StatementContext
from asyncexec.session.each.non_atomic import NewQuery, NonAtomicRun
from asyncexec.session.each.script import Script
from asyncexec.session.preflight import calls_a_writer, catalog_of
from asyncexec.sql.outline import outline
from asyncexec.sql.parse import check_text
from asyncexec.topology.shard import Shard

# These leave nothing that anyone would want undone.
_MAINTENANCE = frozenset({"ANALYZE", "ANALYSE", "CHECKPOINT", "CLUSTER", "REINDEX", "VACUUM"})


class Each:
    """Checks a script, and starts it on the shards: as one transaction, or as one for each."""

    def __init__(self, context: StatementContext, sql: str, args: Sequence[object]) -> None:
        self._context = context
        self._statements = outline(check_text(sql)).statements
        self._args = args
        options, shapes = context.options, list(map(outline, self._statements))
        self._writes = options.writable and any(shape.may_write for shape in shapes)
        self._reports = context.atomic is False or (
            self._writes and context.atomic is None and not options.atomic
        )
        self._maintains = all(shape.command in _MAINTENANCE for shape in shapes)

    @property
    def is_non_atomic(self) -> bool:
        """Whether each shard runs and commits by itself, outside any common transaction."""
        is_free = self._context.options.writable and self._context.block is None
        return is_free and (self._reports or self._maintains)

    def plan(self, shards: Iterable[str]) -> Append:
        """As it is before the shards have been asked what its names mean."""
        for shape in map(outline, self._statements):
            if not shape.command:
                raise PlanError("the SQL is empty", sqlstate="42601")
            if shape.controls_session:
                raise PlanError(
                    f"each cannot run {shape.command}: the executor manages the session",
                    sqlstate="0A000",
                    hint=Phrase(
                        "A script is one transaction already. To load rows, use ", Option.COPY, "."
                    ),
                )
        if len(self._statements) > 1 and self._args:
            raise PlanError("a script of several statements takes no arguments", sqlstate="42601")
        return Append(
            [
                Labelled([ShardStatement(name, sql, self._args) for sql in self._statements])
                for name in shards
            ]
        )

    async def start(
        self, shards: Mapping[str, Shard], new_query: NewQuery, deadline: Deadline | None
    ) -> Query:
        context, options = self._context, self._context.options
        writes, is_non_atomic = self._writes, self.is_non_atomic
        if writes and context.partial and not is_non_atomic:
            raise PlanError(
                "a write cannot be partial",
                hint=Phrase(Option.NOT_ATOMIC, " lets shards fail alone."),
            )
        cause = cause_of(self._statements)
        migrates = options.writable and cause.migrates
        try:
            async with asyncio.timeout(deadline.remaining if deadline else None):
                patience = None
                if is_non_atomic or context.partial:
                    patience = deadline.remaining / 3 if deadline else options.connect_timeout
                if writes:
                    await self._check_distinct(shards.values(), patience)
                script = await Script.of(self._statements, self._args, shards, context, patience)
                audits = is_needed(context.shards) and not self._maintains
                if audits and not writes:
                    audits = await calls_a_writer(context, cause.code, [*shards.values()])
                if options.writable and (writes or audits or cause.code.sequences):
                    await drawing.prepare_script(context, self._statements, [*shards.values()])
        except TimeoutError as error:
            if isinstance(error, Error):
                raise
            raise QueryTimeout("the time ran out before it began", sqlstate="57014") from None
        if is_non_atomic:
            non_atomic = NonAtomicRun(context, script, shards, new_query, deadline, audits=audits)
            try:
                await non_atomic.run()
            finally:
                if migrates:
                    self._follow_the_catalog()
            return non_atomic.replay(reports=self._reports or context.partial)
        steps = script.steps(shards)
        plan: Node = steps[0][0]
        if audits or len(steps) > 1:
            plan = audit_for(context).of(steps, shards.values() if audits else ())
        query = new_query(plan, context.partial)
        if migrates or "setval" in cause.code.called:
            query.on_end(self._follow_the_catalog)
        return query

    async def _check_distinct(self, shards: Collection[Shard], patience: float | None) -> None:
        """Once, or each statement of a migration would have every catalog read again."""
        context = self._context
        if context.state.distinct_shards.issuperset(shards):
            return
        several = len({shard.pool for shard in shards}) > 1
        catalog = await catalog_of(context, shards if several else (), patience)
        check_distinct(catalog, shards, each=True)
        if several and all(catalog.database(shard).knows(()) for shard in shards):
            context.state.distinct_shards = frozenset(shards)

    def _follow_the_catalog(self, _: object = None) -> None:
        if self._context.block is None:
            self._context.state.follow_the_catalog()
        else:
            self._context.block.changed_the_catalog()
