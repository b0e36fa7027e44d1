"""The settings that change a statement's answer, and the one set of values that all shards use."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache

from asyncexec.postgres.pool.pool import Pool
from asyncexec.postgres.protocol.settings import Settings
from asyncexec.topology.session_settings import SessionSettings

# The parser and the arrays that are sent to servers depend on these.
_FIXED = {"standard_conforming_strings": "on", "array_nulls": "on"}
NAMES = (
    *"TimeZone DateStyle IntervalStyle timezone_abbreviations extra_float_digits".split(),
    *"bytea_output lc_monetary lc_numeric lc_time default_text_search_config".split(),
    *"xmlbinary xmloption transform_null_equals quote_all_identifiers".split(),
    *_FIXED,
)
# Each of these is the same as the first of its kind, which every server has.
_SYNONYMS = {"POSIX": "C", "C.UTF-8": "C", "C.utf8": "C", "Etc/UTC": "UTC"}
# What a plan means depends on these: its names, its privileges, and how its literals are read.
_PLANNING_NAMES = frozenset(
    name.lower()
    for name in (*NAMES, "search_path", "role", "session_authorization", "row_security")
)


@lru_cache(maxsize=1024)
def planning_part(settings: SessionSettings) -> SessionSettings:
    """Equal for sessions that can share a catalog and plans."""
    pairs = {name.lower(): value for name, value in settings.given}
    given = sorted(pair for pair in pairs.items() if pair[0] in _PLANNING_NAMES)
    none = frozenset[str]()
    return replace(
        settings, given=tuple(given), withheld=none, disclosed=none, fills_first_shard=False
    )


class CommonSettings:
    """Chooses the values under which every shard computes.

    The session's own values decide, and else the first shard whose values are known.
    """

    def __init__(self, session: SessionSettings) -> None:
        self.session = session
        self._names = [name for name in NAMES if session.get(name) is None]
        self._defaults: dict[Pool, Mapping[str, str]] = {}
        self.chosen: Mapping[str, str] = {}  # replaced only by different values
        self.awaited_until: float | None = None  # after which no query waits for the first shard

    @property
    def in_utc(self) -> bool:
        zone = self.session.get("TimeZone") or self.chosen.get("TimeZone", "")
        return zone.upper() in ("UTC", "ETC/UTC", "GMT")

    def knows(self, pool: Pool) -> bool:
        return pool in self._defaults

    def learn(self, pool: Pool, values: Mapping[str, str], order: Iterable[Pool]) -> None:
        self._defaults[pool] = {n: _SYNONYMS.get(values[n], values[n]) for n in self._names}
        if first := next(filter(None, map(self._defaults.get, order)), None):
            chosen = {name: _FIXED.get(name, value) for name, value in first.items()}
            if chosen != self.chosen:
                self.chosen = chosen

    def corrections(self, pool: Pool) -> Settings:
        """What the database must be told, which is nothing if it agrees."""
        own = self._defaults.get(pool, {})
        return tuple(pair for pair in self.chosen.items() if own.get(pair[0]) != pair[1])
