"""A session's server settings, which are applied to each statement as it is sent."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from asyncexec.config.options import Isolation
from asyncexec.postgres.protocol.settings import Settings
from asyncexec.values.caching import cached_property

ISOLATED = "asyncexec.isolated"
ISOLATED_VALUES: dict[str | None, Any] = {"on": True, "off": False, "joins": "joins"}


@dataclass(frozen=True)
class SessionSettings:
    """The values that a session has given to server settings.

    Neither a shard nor a plan holds these, so sessions that differ can share both.
    """

    given: Settings = ()
    isolated: Isolation | None = None  # in place of the executor's option
    # For a query that takes advisory locks: the shard that is to compute all but its scans.
    locks_on: str | None = None
    # The names of those that the session's front end obeys itself, so that no shard is sent them.
    withheld: frozenset[str] = frozenset()
    disclosed: frozenset[str] = frozenset()  # of those, to one statement that may read them
    # A table that the configuration does not name takes its new rows on its first shard.
    fills_first_shard: bool = False

    def get(self, name: str) -> str | None:
        return self._by_name.get(name.lower())

    def updated(self, changes: Settings) -> SessionSettings:
        """A value of None takes the setting away."""
        changed = {name.lower() for name, _ in changes}
        kept = (pair for pair in self.given if pair[0].lower() not in changed)
        new = replace(self, given=(*kept, *(pair for pair in changes if pair[1] is not None)))
        if ISOLATED in changed:
            return replace(new, isolated=ISOLATED_VALUES.get(new.get(ISOLATED)))
        return new

    def under(self, overrides: Settings) -> Settings:
        """All that a statement runs under. An override of None asks for the session's value."""
        if not self.sent:
            return overrides
        own = (pair for pair in overrides if pair[1] is not None or self.get(pair[0]) is None)
        return (*self._in_order, *own)

    @cached_property
    def sent(self) -> Settings:
        unsent = self.withheld - self.disclosed
        return tuple(pair for pair in self.given if pair[0].lower() not in unsent)

    @cached_property
    def _in_order(self) -> Settings:
        """A transaction's last statement has left its role, which may not set what came before."""
        names = [name.lower() for name, _ in self.sent]
        earlier = names[: names.index("role")] if "role" in names else ()
        privileged = any("." not in name for name in earlier)
        return (("role", None), *self.sent) if privileged else self.sent

    @cached_property
    def _by_name(self) -> dict[str, str | None]:
        return {name.lower(): value for name, value in self.given}
