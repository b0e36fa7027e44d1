"""Finds the settings that a query has changed, so that every database can be given them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from asyncexec.catalog.catalog import Catalog
from asyncexec.execution.query import Query
from asyncexec.runtime.tasks import together
from asyncexec.session.context import StatementContext
from asyncexec.session.functions.calls import Calls, calls_in, constant
from asyncexec.session.preflight import ask_as_it_stands, reach_of
from asyncexec.session.setting import READ_ONLY, can_be_kept, checked, read_flag
from asyncexec.sql.code import ANY_SETTING, Code, read_code
from asyncexec.topology.shard import Shard, by_database
from asyncexec.values.printing import style

_WORD = re.compile(r"[^\W\d][\w$.]*")
_PRINTING = frozenset(map(str.lower, style.SETTINGS))
_UNSET = {"role": "none"}
_MAX_GUESSES = 1000
_MAX_KEPT_CALLS = 256
# A built-in setting that nobody has changed may still differ between the servers.
_READ = """SELECT pg_catalog.json_build_array(wanted, pg_catalog.current_setting(wanted, true))
FROM pg_catalog.unnest($1::text[]) AS wanted WHERE wanted LIKE '%.%'
    OR wanted = 'role'
    OR wanted IN (SELECT pg_catalog.lower(name) FROM pg_catalog.pg_show_all_settings()
                  WHERE source = 'session')"""

_NO_CODE = Code()

# The code behind some functions.
_named: WeakKeyDictionary[Catalog, dict[object, Code]] = WeakKeyDictionary()


async def follow(context: StatementContext, query: Query, sql: str, args: Sequence[object]) -> None:
    """After a query that has ended. If it only sets constants, no database need be asked."""
    assert context.change_setting is not None
    uses = (state.use for state in query.root.walk() if state.stats.scan is not None)
    ran_on = {use.shard: None for use in uses if use is not None and use.volatile}
    shards = [context.shards.by_name[name] for name in ran_on if name in context.shards.by_name]
    if not shards:
        return
    calls = calls_in(sql)
    if calls is not None and (constants := _constants(calls, args)) is not None:
        for name, value, local in constants:
            if name == READ_ONLY:
                context.change_setting(name, value, local)
            elif can_be_kept(context, name):
                # A front end reads these, and needs them as a server spells them.
                is_read = name in context.settings.withheld or name in _PRINTING
                spelled = await checked(context, name, value) if is_read else value
                context.change_setting(name, spelled, local)
            elif context.settings.withheld:  # its client would count on the change
                await checked(context, name, value)
    elif context.block is not None:
        own = read_code(sql)
        called = await _called_code(context, own, shards[0])
        names = own.settings | called.settings
        lasting = own.lasting_settings | called.lasting_settings
        if ANY_SETTING in names:
            guesses = dict.fromkeys(_WORD.findall(f"{args!r} {sql}".lower()))
            names = names - {ANY_SETTING} | {*[*guesses][:_MAX_GUESSES]}
        lasting = names if ANY_SETTING in lasting else lasting
        for name, value in (await _changed(context, shards, names)).items():
            context.change_setting(name, value, name not in lasting)


async def needs_a_transaction(
    context: StatementContext, sql: str, args: Sequence[object], shard: Shard
) -> bool:
    """Whether a query may leave a setting, whose value `follow` could not read after a commit."""
    if (calls := calls_in(sql)) is not None and _constants(calls, args) is not None:
        return False
    own = read_code(sql)
    return bool(own.lasting_settings or (await _called_code(context, own, shard)).lasting_settings)


def _constants(calls: Calls, args: Sequence[object]) -> list[tuple[str, str | None, bool]] | None:
    """The arguments of each call, if the statement is nothing but such calls."""
    fields, found = calls.statement.get("SelectStmt", {}), calls.by_name.get("set_config", [])
    targets = [
        target["ResTarget"]["val"].get("FuncCall") for target in fields.get("targetList", ())
    ]
    if not found or targets != found or fields.keys() - {"targetList", "limitOption", "op"}:
        return None
    constants = []
    for call in found:
        try:
            name, value, local = (constant(argument, args) for argument in call["args"])
        except LookupError:
            return None
        if not isinstance(name, str) or not isinstance(value, str | None):
            return None
        is_local = read_flag("is_local", local.strip()) if isinstance(local, str) else bool(local)
        constants.append((name.lower(), value, is_local))
    return constants


async def _called_code(context: StatementContext, code: Code, shard: Shard) -> Code:
    catalog = context.planner.catalog
    known = catalog.database(shard).functions
    called = {n for n in code.called if any(f.opaque and f.volatile for f in known.get(n, ()))}
    if not called:
        return _NO_CODE
    kept, key = _named.setdefault(catalog, {}), (shard, frozenset(called))
    if (found := kept.get(key)) is None:
        reach = await reach_of(context, Code(called=called, schemas=code.schemas), [shard])
        if len(kept) >= _MAX_KEPT_CALLS:
            kept.clear()
        kept[key] = found = reach.code
    return found


async def _changed(
    context: StatementContext, shards: Sequence[Shard], names: set[str]
) -> dict[str, str]:
    """If databases differ, the last one counts, as the last row would."""
    if any(shard.schema for shard in shards):
        names = names - {"search_path"}  # each tenant keeps its own
    if not (wanted := sorted(name for name in names if can_be_kept(context, name))):
        return {}
    answers = await together(
        ask_as_it_stands(context, own[0], _READ, wanted) for own in by_database(shards)
    )
    return {
        name: value
        for rows in answers
        for name, value in rows
        if value is not None and value != (context.settings.get(name) or _UNSET.get(name, ""))
    }
