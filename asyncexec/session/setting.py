"""Checks the values that SET gives, before any statement has to run under them."""

from __future__ import annotations

import re
from functools import lru_cache

from asyncexec.errors import PlanError, UnsupportedError
from asyncexec.planner.shard_resolver import Attempt
from asyncexec.postgres.mode import ISOLATION_LEVELS
from asyncexec.session.context import StatementContext
from asyncexec.session.preflight import ask, handiest_first
from asyncexec.topology.session_settings import ISOLATED, ISOLATED_VALUES
from asyncexec.topology.shard import UnknownShard

SHARDS = "asyncexec.shards"
READ_ONLY = "transaction_read_only"
MODES = ("transaction_isolation", READ_ONLY, "transaction_deferrable")
# The executor's own reading and writing of SQL depend on these.
_FIXED = {"client_encoding": "UTF8", "standard_conforming_strings": "on", "array_nulls": "on"}
# Set again for each statement, it would have random() repeat itself.
_SEED = "seed"
# A server takes any value for a name of this form, unless an extension has defined it.
_CUSTOM_NAME = re.compile(r"[^\W\d][\w$]*(\.[^\W\d][\w$]*)+")
_SHARD_NAME = re.compile(r'\s*(?:"((?:[^"]|"")+)"|([^",]*[^",\s]))\s*(?:,(?!\s*$)|$)')
_TRY = "SELECT pg_catalog.to_json(pg_catalog.set_config(($1::text[])[1], ($2::text[])[1], true))"
_FLAGS = {"on": True, "off": False, "of": False, "1": True, "0": False} | {
    word[:end]: word in ("true", "yes")
    for word in ("true", "false", "yes", "no")
    for end in range(1, len(word) + 1)
}


def can_be_kept(context: StatementContext, name: str) -> bool:
    """Whether a session may give it to each of its statements, or to its front end."""
    managed = name in (*MODES, *_FIXED, _SEED) or name.startswith("asyncexec.")
    return not managed or name in context.settings.withheld


async def checked(context: StatementContext, name: str, value: str | None) -> str | None:
    """As a server spells it. A setting of the application's own costs no round trip."""
    if name in context.settings.withheld and name.startswith("asyncexec.") and value:
        return await _checked_own(context, name, value)
    if not _CUSTOM_NAME.fullmatch(name):
        spelled = await _tried(context, name, value)
        value = value if value is None else spelled
    if value is not None and not can_be_kept(context, name) and value != _FIXED.get(name):
        raise UnsupportedError(f'the setting "{name}" is managed by the executor', sqlstate="0A000")
    return value


def read_flag(name: str, value: str) -> bool:
    if value.lower() not in _FLAGS:
        raise PlanError(f'parameter "{name}" requires a Boolean value', sqlstate="22023")
    return _FLAGS[value.lower()]


def read_isolation(name: str, value: str) -> str:
    # PostgreSQL, too, takes the one for the other.
    level = value.lower().replace("uncommitted", "committed").replace(" ", "_")
    if level not in ISOLATION_LEVELS or "_" in value:
        raise PlanError(f'invalid value for parameter "{name}": "{value}"', sqlstate="22023")
    return level


@lru_cache(maxsize=256)
def read_shards(value: str) -> tuple[str, ...]:
    """The names in a list with commas. One that has a comma itself is in double quotes."""
    names, at = [], 0
    while value[at:].strip():
        if not (found := _SHARD_NAME.match(value, at)):
            raise PlanError(f'invalid value for parameter "{SHARDS}": "{value}"', sqlstate="22023")
        names.append(found[2] or found[1].replace('""', '"'))
        at = found.end()
    return tuple(dict.fromkeys(names))


async def _checked_own(context: StatementContext, name: str, value: str) -> str:
    if name == ISOLATED and value.lower() not in ISOLATED_VALUES:
        return "on" if read_flag(name, value) else "off"
    if name == SHARDS:
        attempt = Attempt(settings=context.settings)
        try:
            await context.planner.find_shards(read_shards(value), attempt)
        except UnknownShard as error:
            raise PlanError(error.summary, sqlstate="22023") from None
    return value.lower() if name == ISOLATED else value


async def _tried(context: StatementContext, name: str, value: str | None) -> str | None:
    if not (shards := handiest_first(context, context.view().values())):
        return value
    [spelled] = await ask(context, shards[0], _TRY, [name], [] if value is None else [value])
    return str(spelled)
