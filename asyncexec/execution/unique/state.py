"""What a transaction has locked of unique keys, and which it has yet to check."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from asyncexec.execution.environment import Environment
from asyncexec.execution.unique.keys import Keys, UniqueKey
from asyncexec.execution.unique.lookup import Locking
from asyncexec.values.batch import Batch

# A server has room for this many locks for each connection, unless it is told otherwise.
MAX_VALUE_LOCKS = 64
_MAX_PENDING_BYTES = 8 << 20
_BYTES_OF_AN_ENTRY = 1024


class Pending(NamedTuple):
    """Keys that are checked later: those of these candidates, or else all that were written."""

    keys: Keys
    candidates: Batch | None
    chosen: frozenset[UniqueKey]  # among the `keys`


@dataclass
class KeyState:
    """No field is changed in place, so a shallow copy will do for a savepoint."""

    value_locks: int = 0
    gates: frozenset[str] = frozenset()  # by table
    # By SET CONSTRAINTS: whether each is deferred. None stands for ALL.
    modes: Mapping[str | None, bool] = field(default_factory=dict)
    pending: tuple[Pending, ...] = ()
    pending_bytes: int = 0
    environment: Environment | None = None  # of its latest statement

    @property
    def has_locked(self) -> bool:
        return bool(self.value_locks or self.gates)

    def set_constraints(self, names: Collection[str], *, deferred: bool) -> None:
        self.modes = {**self.modes, **dict.fromkeys(names, deferred)} if names else {None: deferred}

    def is_deferred(self, key: UniqueKey) -> bool:
        named = (mode for name, mode in self.modes.items() if name in key.names)
        return key.first.deferrable and next(named, self.modes.get(None, key.first.deferred))

    def lock(self, keys: Keys, rows: int, *, can_wait: bool = False) -> Locking:
        """How so many rows' keys are to be locked. Those that `can_wait` do so for the commit."""
        wanted = self.value_locks + rows * len(keys.keys)
        if keys.table not in self.gates and wanted <= MAX_VALUE_LOCKS:
            self.value_locks = wanted
            return Locking.VALUES
        if keys.table not in self.gates and can_wait:
            return Locking.NOTHING
        self.gates |= {keys.table}
        return Locking.GATE

    def has_room(self, nbytes: int, memory_limit: int) -> bool:
        return self.pending_bytes + nbytes <= min(_MAX_PENDING_BYTES, memory_limit // 8)

    def postpone(self, keys: Keys, chosen: Collection[UniqueKey], candidates: Batch | None) -> None:
        entry = Pending(keys, candidates, frozenset(chosen))
        if candidates is not None or entry not in self.pending:
            self.pending += (entry,)
            self.pending_bytes += _size(entry)

    def take(self, is_due: Callable[[UniqueKey], bool]) -> list[Pending]:
        due, left = [], []
        for entry in self.pending:
            now = frozenset(filter(is_due, entry.chosen))
            due += [entry._replace(chosen=now)] if now else []
            left += [entry._replace(chosen=entry.chosen - now)] if now != entry.chosen else []
        self.pending, self.pending_bytes = tuple(left), sum(map(_size, left))
        return due


def _size(entry: Pending) -> int:
    return _BYTES_OF_AN_ENTRY + (entry.candidates.nbytes if entry.candidates else 0)
