"""Decides whether a statement that has failed, and given no row, should start again."""

from collections.abc import Callable

from asyncexec.errors import (
    ConfigurationError,
    DataError,
    Error,
    PlanError,
    ResourceError,
    ShardError,
    ShardUnavailable,
    StaleCatalog,
    UnsupportedError,
)
from asyncexec.kernels.routing import NoSuchHolder
from asyncexec.planner.planner import Planner
from asyncexec.planner.planning import Planned
from asyncexec.planner.shard_resolver import Attempt
from asyncexec.postgres.protocol.guard import GuardFailed, TableRewritten
from asyncexec.postgres.retries import SnapshotLost
from asyncexec.topology.health import ShardUnresponsive
from asyncexec.topology.shard import UnknownShard
from asyncexec.topology.shards import Shards

NO_SUCH_DATABASE = "3D000"
# What a statement can raise once a table, a schema or a database has changed under its plan.
_STALE_STATES = ("42", "0A000", NO_SUCH_DATABASE, "3F000")
# A function, a type or a schema is missing.
_UNDEFINED_STATES = ("42883", "42704", "3F000")
_DATABASE_IS_INVALID = "55000"
_OUT_OF_LOCK_SLOTS = "53200"
_MAX_LOCK_SHARERS = 64
_REFUSALS = (ConfigurationError, DataError, PlanError, UnsupportedError)
_UNTRANSLATABLE = "22P05"
# A value that cannot be computed, a subquery with two rows, and too many rows to send.
_AVOIDABLE_STATES = ("22", "21000", "54000")
# A migration that rolls through the shards can overtake one statement several times.
_MAX_REFRESHES = 12
_MAX_RESTARTS = 2


class ReplanPolicy:
    """Judges one statement's errors, and changes `attempt` so that the next try can do better.

    `forget` drops the statement's plans.
    """

    def __init__(
        self, shards: Shards, planner: Planner, attempt: Attempt, forget: Callable[[], None]
    ) -> None:
        self._shards = shards
        self._planner = planner
        self._attempt = attempt
        self._forget = forget
        self._restarts = 0
        self._cured: list[object] = []  # the errors after which it was refreshed
        self._doubted: Error | None = None

    def for_a_plan(self, error: Error, *, repeatable: bool) -> None:
        """Returns if starting again may help; else raises."""
        if not (self._finds_the_shard(error, None) or (repeatable and self._may_restart(error))):
            raise error

    def for_sql(self, error: Error, planned: Planned | None, *, undone: bool) -> None:
        """Likewise. `planned` is None if it was planning that failed.

        `undone` says that a write which fails leaves nothing behind.
        """
        if isinstance(error, UnknownShard):
            cured = self._finds_the_shard(error, planned)
        elif self._doubted is not None and isinstance(error, ResourceError):
            raise self._doubted from None
        elif planned and (planned.may_write or planned.parsed.writes):
            # In any case for the next run. A function that writes may have committed.
            certain = planned.parsed.writes or isinstance(error, GuardFailed)
            cured = self._is_stale(error, planned) and undone and certain
        else:
            cures = (
                self._is_stale,
                self._can_take_fewer_locks,
                self._can_work_around,
                self._may_be_premature,
            )
            cured = any(cure(error, planned) for cure in cures)
        if not cured:
            raise error

    def _finds_the_shard(self, error: Error, planned: Planned | None) -> bool:
        discovers = isinstance(error, UnknownShard) and bool(self._shards.options.discover)
        return discovers and self._refresh_for(error, planned)

    def _may_restart(self, error: Error) -> bool:
        """Only a snapshot is lost, so the shard stays in."""
        lost = isinstance(error, SnapshotLost | TableRewritten)
        self._restarts += lost
        return lost and self._restarts <= _MAX_RESTARTS

    def _is_stale(self, error: Error, planned: Planned | None) -> bool:
        attempt = self._attempt
        is_syntax = error.position is not None and error.shard is None
        stale = (
            isinstance(error, StaleCatalog | NoSuchHolder)
            or (error.sqlstate or "").startswith(_STALE_STATES)
            or (isinstance(error, ShardUnavailable) and error.sqlstate == _DATABASE_IS_INVALID)
            # An old catalog may refuse what a new one would allow.
            or (planned is None and isinstance(error, _REFUSALS) and not attempt.names_are_fresh)
        )
        if is_syntax or not stale:
            return False
        attempt.must_lock_ahead |= isinstance(error, TableRewritten)
        attempt.reads_every_shard |= error.sqlstate in _UNDEFINED_STATES
        return self._refresh_for(error, planned)

    def _refresh_for(self, error: Error, planned: Planned | None) -> bool:
        """Unless that has failed to cure the same error before.

        A migration that drops one tenant after another raises a new one of the same code each time.
        """
        planner, attempt = self._planner, self._attempt
        fault = (error.code, error.summary)
        repeated = fault in self._cured and not isinstance(error, StaleCatalog)
        if repeated or len(self._cured) >= _MAX_REFRESHES:
            return False
        self._forget()
        attempt.shards_are_listed = False
        attempt.files.clear()
        if not self._cured and planned and planned.catalog_made_at < planner.catalog.made_at:
            self._cured.append(None)  # under load, the first to notice refreshes for the rest
            return True
        self._cured.append(fault)
        planner.refresh(keep_plans=True)
        attempt.names_are_fresh = True
        return True

    def _can_take_fewer_locks(self, error: Error, planned: Planned | None) -> bool:
        shard, sharers = self._shards.by_name.get(error.shard or ""), self._shards.lock_sharers
        if error.sqlstate != _OUT_OF_LOCK_SLOTS or shard is None or self._restarts >= _MAX_RESTARTS:
            return False
        self._restarts += 1
        self._attempt.must_lock_ahead = False
        sharers[shard.pool] = min(4 * sharers[shard.pool], _MAX_LOCK_SHARERS)
        self._forget()
        return True

    def _can_work_around(self, error: Error, planned: Planned | None) -> bool:
        """By planning without the shard. The planner raises the error again if it cannot."""
        shards, attempt = self._shards, self._attempt
        shard = shards.by_name.get(error.shard or "")
        if shard is None or shard.name in attempt.down:
            return False
        if error.sqlstate == _UNTRANSLATABLE and attempt.sends_rows_to_shards:
            attempt.sends_rows_to_shards = False  # its encoding lacks another shard's character
            return True
        if isinstance(error, ShardUnresponsive) or self._may_restart(error):
            return True
        if isinstance(error, ShardUnavailable):
            shards.health.distrust(shard.pool)
            lost = [name for name, other in shards.by_name.items() if other.pool is shard.pool]
            attempt.note_failure(lost, error)
            return True
        relied_on = attempt.partial and planned and shard.name in planned.plan.relies_on
        if relied_on and isinstance(error, ShardError):
            attempt.note_failure([shard.name], error)
            return len(attempt.down) <= _MAX_REFRESHES  # the fault may be the statement's
        return False

    def _may_be_premature(self, error: Error, planned: Planned | None) -> bool:
        """What was computed early may fail on a row that PostgreSQL would never reach."""
        if planned and planned.speculative and (error.sqlstate or "").startswith(_AVOIDABLE_STATES):
            self._doubted, self._attempt.gathers_everything = error, True
            return True
        return False


def may_be_from_a_stale_plan(error: Error, planned: Planned) -> bool:
    """Whether it can come before a guard does: an argument or a row is read as a former type."""
    if isinstance(error, ShardError):
        binds = ("22", *_STALE_STATES) if planned.may_write else ("22",)
        return (error.sqlstate or "").startswith(binds)
    return isinstance(error, _REFUSALS) and not isinstance(error, StaleCatalog)
