"""Sends advisory locks to one database, on which all executors agree without having met.

It is the oldest, by what the servers say of themselves. So the shards' names, their order and the
way to them do not matter, and a database that is added later seldom takes its place.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from weakref import WeakKeyDictionary

from asyncexec.errors import Option, Phrase, UnsupportedError
from asyncexec.planner.tenants import are_kept_apart
from asyncexec.postgres.pool.pool import Pool
from asyncexec.runtime.tasks import together
from asyncexec.session.context import StatementContext
from asyncexec.session.functions.calls import Calls
from asyncexec.session.preflight import ask_as_it_stands, catalog_of
from asyncexec.topology.shard import Shard, by_database
from asyncexec.topology.single_flight import Reachability

_FOR_THE_SESSION = frozenset(
    f"pg_{tries}advisory_lock{shared}" for tries in ("", "try_") for shared in ("", "_shared")
)
_FUNCTIONS = frozenset(
    {
        *_FOR_THE_SESSION,
        *(name.replace("_lock", "_xact_lock") for name in _FOR_THE_SESSION),
        *(f"pg_advisory_unlock{which}" for which in ("", "_shared", "_all")),
    }
)
# The first two outlast a failover. The others only tell clones apart.
_ASK_AGE = """SELECT pg_catalog.json_build_array(system_identifier, d.oid::int8, d.datname,
    pg_catalog.current_setting('port'), pg_catalog.concat(pg_catalog.inet_server_addr()))
FROM pg_catalog.pg_control_system(), pg_catalog.pg_database d
WHERE d.datname = pg_catalog.current_database()"""

_ages: WeakKeyDictionary[Pool, tuple[object, ...]] = WeakKeyDictionary()


async def placed(context: StatementContext, calls: Calls) -> StatementContext:
    """The context in which the statement is to be planned, so that it takes its locks there."""
    if _FUNCTIONS.isdisjoint(calls.by_name):
        return context
    _note_locks(context, calls.by_name)
    if (calls.tables and not _may_gather(context, calls)) or calls.writes:
        return context
    if (home := await _home(context)) is None:
        return context
    if calls.tables:
        return context._replace(settings=replace(context.settings, locks_on=home.name))
    if len(context.only or context.shards.by_name) > 1 and await _may_read(context, calls, home):
        return context  # which the planner refuses, and would not for one shard
    return context._replace(only=(home.name,))


async def at_home(context: StatementContext, functions: Iterable[str]) -> StatementContext:
    """For a query that needs no shard's rows, and calls these inside functions of the user's."""
    _note_locks(context, functions)
    home = await _home(context)
    return context._replace(only=(home.name if home else next(iter(context.view())),))


def _note_locks(context: StatementContext, functions: Iterable[str]) -> None:
    if context.block is not None:
        context.block.takes_advisory_locks = True
    elif held := _FOR_THE_SESSION.intersection(functions):
        raise UnsupportedError(
            f"{min(held)}() cannot be called outside a transaction, since the lock would stay "
            "with a pooled connection",
            sqlstate="0A000",
            hint=Phrase("Call it in ", Option.TRANSACTION, ", which holds it until it ends."),
        )


def _may_gather(context: StatementContext, calls: Calls) -> bool:
    """Whether its rows may leave their shards. One that names a shard wants work done there."""
    catalog, shards = context.planner.catalog, context.shards.by_name
    named = any(t.get("catalogname", t.get("schemaname")) in shards for t in calls.tables)
    return not (named or are_kept_apart(catalog) or catalog.options.evaluator is False)


async def _home(context: StatementContext) -> Shard | None:
    """None if there is only one database."""
    shards, reachability = context.shards, Reachability()
    await shards.discover(context.planner.catalog.made_at, reachability)
    for name in shards.blind_searches:
        if name in reachability.down:
            raise reachability.down[name]
    groups = by_database(shards.by_name.values())
    if len(groups) < 2:
        return None
    await together(_learn_age(context, own[0]) for own in groups if own[0].pool not in _ages)
    oldest = min(groups, key=lambda own: _ages[own[0].pool])
    return next((shard for shard in oldest if shard.name in (context.only or ())), oldest[0])


async def _learn_age(context: StatementContext, shard: Shard) -> None:
    [age] = await ask_as_it_stands(context, shard, _ASK_AGE)
    _ages[shard.pool] = tuple(age)


async def _may_read(context: StatementContext, calls: Calls, shard: Shard) -> bool:
    """Whether it calls a function that may read a table."""
    known = (await catalog_of(context, [shard])).database(shard).functions
    names = calls.names - context.options.trusted_functions
    return any(function.opaque for name in names for function in known.get(name, ()))
