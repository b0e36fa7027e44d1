"""Checks that run between a statement's Bind and its Execute, and so cost no round trip.

Bind takes the statement's locks. No migration of its tables can commit from then on, so what a
guard sees in the catalog holds for the statement. A guard that fails ends the request.

Reading the catalog would cost a small query a quarter of its time, so most of it is left to the
server's own invalidation. A guard that has just passed is *primed*: prepared under a time zone in
which its checks of tables fold to false. Any change to those tables makes the server parse it again
under the session's own zone, and the checks are back.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from time import monotonic

from asyncexec.errors import Error, StaleCatalog
from asyncexec.postgres.protocol import messages
from asyncexec.postgres.protocol.kept_statements import KeptStatements
from asyncexec.postgres.protocol.pipeline import Step
from asyncexec.postgres.protocol.statement import PreparedStatement, name_for
from asyncexec.sql.quote import literal
from asyncexec.values.caching import cached_property

# concat keeps the cast from being computed ahead of time. Its text is for the server's log.
_FAIL = "SELECT pg_catalog.concat('asyncexec stopped a statement after a migration')::int"
_PRIMING_ZONE = "<+1337>-13:37"
_IS_NOT_PRIMED = "'2000-01-01'::timestamptz <> '2000-01-01 00:00+13:37'::timestamptz"
# ANALYZE brings the checks back too, and nothing tells the client.
_PRIMED_SECONDS = 10.0
_KEEPS_SNAPSHOTS = "pg_catalog.current_setting('transaction_isolation') <> 'read committed'"
# The snapshot has a table's old file, or no row for it, and the server's cache has the new one.
_REWRITTEN = """EXISTS (
WITH RECURSIVE used(oid) AS (
    SELECT pg_catalog.to_regclass(name)::oid FROM pg_catalog.unnest(ARRAY[{}]) AS name UNION
    SELECT part FROM used, LATERAL (
        SELECT inhrelid FROM pg_catalog.pg_inherits WHERE inhparent = used.oid UNION ALL
        SELECT refobjid FROM pg_catalog.pg_rewrite r
        JOIN pg_catalog.pg_depend ON (classid, objid) = (r.tableoid, r.oid)
        WHERE ev_class = used.oid AND refclassid = 'pg_catalog.pg_class'::regclass) AS p(part))
SELECT FROM used WHERE oid IS NOT NULL AND (
    SELECT relfilenode IN (0, pg_catalog.pg_relation_filenode(used.oid))
    FROM pg_catalog.pg_class c WHERE c.oid = used.oid) IS NOT TRUE)"""


class GuardFailed(StaleCatalog):
    """The statement did not run, because a migration has overtaken its plan."""

    def __init__(self) -> None:
        super().__init__("a migration has changed what this statement was planned for")
        self.sqlstate, self.hint = "40001", "Run it again."


class TableRewritten(GuardFailed):
    """A table was rewritten after the query's snapshot was taken, and would look empty to it."""


@dataclass(frozen=True)
class Guard:
    """A check that a statement's plan is still right for its tables.

    It fails if any of its `conditions` or its `table_conditions` holds.

    The latter can come to hold only by a change to a table that they name as a regclass, as long as
    `may_prime` holds. `superseded` are for a user's transaction, whose snapshot may show an old
    catalog. `lock` is parsed first, for a statement that takes no lock when it is bound.
    """

    conditions: Sequence[str]
    table_conditions: Sequence[str] = ()
    may_prime: str = "true"
    superseded: Sequence[str] = ()
    lock: str | None = None
    failure: Callable[[], Error] = GuardFailed

    def extended(self, conditions: Iterable[str]) -> Guard:
        return replace(self, conditions=[*self.conditions, *conditions])

    @classmethod
    def against_rewrites(cls, tables: Collection[str]) -> Guard:
        return _against_rewrites(tuple(tables))

    @property
    def question(self) -> str:
        """It gives a row where the guard would fail."""
        return f"SELECT WHERE {' OR '.join([*self.conditions, *self.table_conditions])}"

    @cached_property
    def sql(self) -> str:
        of_tables = f"{_IS_NOT_PRIMED} AND ({' OR '.join(self.table_conditions)})"
        parts = [*self.conditions, *[of_tables] * bool(self.table_conditions)]
        return f"{_FAIL} WHERE {' OR '.join(parts)}"

    @cached_property
    def in_a_transaction(self) -> Guard:
        old = f"{_KEEPS_SNAPSHOTS} AND ({' OR '.join(self.superseded)})"
        return self.extended([old]) if self.superseded else self

    @cached_property
    def name(self) -> bytes:
        return name_for(self.sql)

    @cached_property
    def _lock(self) -> bytes:
        return messages.parse(b"", self.lock) if self.lock else b""

    @cached_property
    def _execution(self) -> bytes:
        return self._lock + messages.beside(self.name)

    @cached_property
    def _only_execution(self) -> bytes:
        return self._lock + messages.beside(self.name, closes=False)

    def ready_on(self, guards: KeptStatements, *, alone: bool) -> bytes | None:
        """The messages that run it, unless it must first be prepared or primed."""
        if (kept := guards.recall(self.name)) is None:
            return None
        if not alone:
            return self._execution
        is_due = self.table_conditions and monotonic() - kept.prepared_at > _PRIMED_SECONDS
        return None if is_due else self._only_execution

    def steps(self, guards: KeptStatements | None, *, alone: bool) -> list[Step]:
        """Only a read that is `alone` in its transaction sees the latest catalog, and may prime.

        `guards` are those prepared on its connection, or None if it may keep none.
        """
        if guards is None:
            return [GuardStep(self, self._lock + messages.command_beside(self.sql))]
        if execution := self.ready_on(guards, alone=alone):
            return [GuardStep(self, execution)]
        guards.forget(self.name)  # until it has passed
        prepare = messages.close_statement(self.name) + messages.parse(self.name, self.sql)
        statement = PreparedStatement.assumed(self.name, self.sql)
        if not (alone and self.table_conditions):
            return [GuardStep(self, prepare + self._execution, statement)]
        zone = f"SELECT pg_catalog.set_config('TimeZone', '{_PRIMING_ZONE}', true)"
        return [
            Step(messages.command_beside("SAVEPOINT priming")),
            Step(messages.command_beside(f"{zone} WHERE {self.may_prime}")),
            GuardStep(self, prepare + messages.command_beside("ROLLBACK TO priming")),
            GuardStep(self, messages.command_beside(self.sql), statement),
        ]


class GuardStep(Step):
    """A step of a guard, whose failure is the guard's and not the statement's."""

    __slots__ = ("guard", "prepares")

    def __init__(
        self, guard: Guard, payload: bytes, prepares: PreparedStatement | None = None
    ) -> None:
        super().__init__(payload)
        self.guard = guard
        self.prepares = prepares


@lru_cache(maxsize=256)
def _against_rewrites(tables: tuple[str, ...]) -> Guard:
    names = ", ".join(literal(name.removeprefix("ONLY ")) for name in tables)
    return Guard([_REWRITTEN.format(names)], failure=TableRewritten)
