"""What the shards say of settings, which is asked once for all the clients of an executor."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from math import inf
from time import monotonic
from weakref import WeakKeyDictionary

from asyncexec.errors import Error, ShardUnavailable
from asyncexec.session import setting
from asyncexec.session.context import StatementContext
from asyncexec.session.executor_state import ExecutorState
from asyncexec.session.preflight import ask, handiest_first
from asyncexec.topology.session_settings import SessionSettings
from asyncexec.topology.shard import by_database

REPORTED = (
    *"application_name client_encoding DateStyle default_transaction_read_only".split(),
    *"in_hot_standby integer_datetimes IntervalStyle is_superuser server_encoding".split(),
    *"server_version session_authorization standard_conforming_strings TimeZone".split(),
)
# A server reports these from version 18 and 16.
LATER_REPORTED = {"search_path": 180000, "scram_iterations": 160000}
TIMEOUTS = ("statement_timeout", "idle_in_transaction_session_timeout", "idle_session_timeout")
_ISOLATION = "default_transaction_isolation"
_ASKED = (*REPORTED, *LATER_REPORTED, *TIMEOUTS, _ISOLATION, "server_version_num")
_SHOW = """SELECT pg_catalog.json_object_agg(
    pg_catalog.lower(name), pg_catalog.current_setting(name, true))
FROM pg_catalog.unnest($1::text[]) AS name"""
# Whatever the shards say: the executor is no standby, and has no name of its own.
_OWN = {"application_name": "", "in_hot_standby": "off", "standard_conforming_strings": "on"}
# Any role may set these, and whether a value is valid does not change.
_PLAIN = frozenset(
    {
        *"timezone datestyle intervalstyle extra_float_digits bytea_output search_path".split(),
        *("client_min_messages", "lock_timeout", "standard_conforming_strings", *TIMEOUTS),
        *(_ISOLATION, "default_transaction_read_only", "default_transaction_deferrable"),
    }
)
_MAX_KEPT = 1024
_MAX_KEPT_CHARS = 1000

_ALL: WeakKeyDictionary[ExecutorState, dict[SessionSettings, Defaults]] = WeakKeyDictionary()


class Defaults:
    """For the sessions that start with the same settings."""

    def __init__(self) -> None:
        self.values: Mapping[str, str] = {}  # by their names in lower case
        self._read_at = -inf
        self._reading = asyncio.Lock()
        self._spellings: dict[object, str | None] = {}
        self._superusers: dict[object, str] = {}

    @classmethod
    async def of(cls, context: StatementContext) -> Defaults:
        self = _ALL.setdefault(context.state, {}).setdefault(context.settings, cls())
        if not self.values:
            async with self._reading:
                self.values = self.values or await self._read(context)
        elif monotonic() - self._read_at > context.options.refresh_interval:
            # The old values will do, rather than keep a client out.
            with suppress(Error, TimeoutError):
                async with asyncio.timeout(context.options.connect_timeout):
                    self.values = await self._read(context)
        return self

    async def checked(self, context: StatementContext, name: str, value: str | None) -> str | None:
        """As a server spells it. Most clients give the same few values."""
        if name not in _PLAIN or len(value or "") > _MAX_KEPT_CHARS:
            return await setting.checked(context, name, value)
        # DateStyle keeps the half that is not given.
        key = name, value, context.settings.get(name) if name == "datestyle" else None
        if key not in self._spellings:
            spelled = await setting.checked(context, name, value)
            if len(self._spellings) >= _MAX_KEPT:
                self._spellings.clear()
            self._spellings[key] = spelled
        return self._spellings[key]

    async def is_superuser(self, context: StatementContext, who: object) -> str:
        """`who` stands for the role that the context has."""
        if who not in self._superusers:
            shown = await _show(context, ["is_superuser"])
            self._superusers[who] = shown["is_superuser"]
        return self._superusers[who]

    async def _read(self, context: StatementContext) -> Mapping[str, str]:
        self._read_at = monotonic()
        self._spellings.clear()
        self._superusers.clear()
        return await _show(context, _ASKED) | _OWN


async def _show(context: StatementContext, names: list[str] | tuple[str, ...]) -> dict[str, str]:
    """On the first shard that is up, whose values the planner has all the others use."""
    failure: Error = ShardUnavailable("there is no shard to connect to", sqlstate="57P03")
    databases = (own[0] for own in by_database(context.shards.by_name.values()))
    for shard in handiest_first(context, databases):
        try:
            [shown] = await ask(context, shard, _SHOW, names)
        except ShardUnavailable as error:
            failure = error
        else:
            return {name: value for name, value in shown.items() if value is not None}
    raise failure
