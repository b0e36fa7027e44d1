"""Follows the settings under which a session's values are printed."""

from weakref import WeakKeyDictionary

from asyncexec.postgres.protocol.settings import Settings
from asyncexec.server.wire.directory import Directory
from asyncexec.session.executor_state import ExecutorState
from asyncexec.topology.common_settings import CommonSettings
from asyncexec.topology.session_settings import SessionSettings
from asyncexec.topology.shard import Shard
from asyncexec.values.printing.style import SETTINGS, Style

_SHOW = "SELECT pg_catalog.to_json(pg_catalog.current_setting(pg_catalog.unnest($1::text[])))"
_MAX_KEPT = 1024
_SPELLED: WeakKeyDictionary[ExecutorState, dict[Settings, Style]] = WeakKeyDictionary()


class Styles:
    """The session's own values decide, and else those that the planner has all shards use."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._style = Style()
        # What it was found from.
        self._settings: SessionSettings | None = None
        self._common: CommonSettings | None = None
        self._chosen: object = None

    def current(self) -> Style | None:
        """None if it takes `find`."""
        common = self._common
        if self._directory.session.settings is self._settings and common:
            return self._style if common.chosen is self._chosen else None
        return None

    async def find(self, shard: Shard) -> Style:
        """Only a server can read a value as it was given, so `shard` or another may be asked."""
        session = self._directory.session
        settings = session.settings
        common = session.state.planner_for(settings).catalog.common_settings
        chosen = common.chosen
        values = tuple((name, settings.get(name) or chosen.get(name)) for name in SETTINGS)
        if chosen.keys() >= {*SETTINGS}:
            style = Style.of(chosen)
        elif (known := (kept := _SPELLED.setdefault(session.state, {})).get(values)) is not None:
            style = known
        else:
            shards = session.state.shards
            shard = min([shard, *shards.by_name.values()], key=shards.health.doubts)
            shown = await self._directory.ask(shard, _SHOW, SETTINGS, settings=values)
            if len(kept) >= _MAX_KEPT:
                kept.clear()
            style = kept[values] = Style.of(dict(zip(SETTINGS, shown, strict=True)))
        self._style, self._settings, self._common, self._chosen = style, settings, common, chosen
        return style
