"""Lets a query lock a join of tables that the configuration does not name.

The planner must allow that such tables have rows on any shard, and cannot lock a join of those.
Through the server they fill only the first shard, where the whole query can then run.
"""

from __future__ import annotations

from asyncexec.catalog.catalog import NotListed, NotRead
from asyncexec.errors import PlanError
from asyncexec.planner.tenants import are_kept_apart
from asyncexec.planner.unplaced import is_unplaced
from asyncexec.runtime.tasks import together
from asyncexec.session.context import StatementContext
from asyncexec.session.preflight import ask
from asyncexec.sql.parse import parse
from asyncexec.sql.quote import qualified
from asyncexec.sql.relations import table_references
from asyncexec.sql.tree import strings, walk
from asyncexec.topology.single_flight import Reachability


async def shard_with_all_rows(context: StatementContext, sql: str) -> str | None:
    """The first, if `sql` locks a join and no other has a row that it could read."""
    catalog, shards = context.planner.catalog, context.planner.catalog.all_shards
    health = context.shards.health
    try:
        [statement] = parse(sql)
    except (PlanError, ValueError):
        return None  # the planner reports the mistake
    references, nodes = [*table_references(statement)], [*walk(statement)]
    locks = any(kind == "LockingClause" for kind, _ in nodes)
    if not locks or len(references) < 2 or len(shards) < 2 or context.only:
        return None
    names, reachability = {one["relname"] for one in references}, Reachability()
    # A query that is routed must not wait for shards that it does not need.
    is_placed = any(not names.isdisjoint(one.keys) for one in context.options.placements)
    if is_placed or are_kept_apart(catalog) or any(map(health.doubts, shards.values())):
        return None
    with context.lending():
        while fetches := catalog.due_fetches(names, shards.values(), reachability):
            await context.shards.single_flight.wait(fetches, reachability)
    paths = ([*filter(None, [one.get("schemaname")]), one["relname"]] for one in references)
    try:
        tables = [catalog.find(path, shards) for path in paths]
    except (PlanError, NotRead, NotListed):
        return None
    first, *others = shards
    own = [table for table in tables if not table.replicated]
    if not own or not all(is_unplaced(catalog, table) for table in own):
        return None
    if any(table.unread or table.files or first not in table.relations for table in tables):
        return None
    # A function, a view or a policy might read other tables, of which it would miss rows.
    calls = (strings(fields["funcname"]) for kind, fields in nodes if kind == "FuncCall")
    functions = [catalog.functions(path, [shards[first]]) for path in calls]
    if not all(functions) or any(one.opaque for found in functions for one in found):
        return None
    if any(held.has_policies or held.view_query for table in tables for held in table.holders):
        return None

    async def has_rows(shard: str) -> bool:
        held = [table.relations[shard] for table in own if shard in table.relations]
        tests = [f"EXISTS (SELECT FROM {qualified(one.schema, one.name)})" for one in held]
        question = f"SELECT pg_catalog.to_json({' OR '.join(tests)})"
        return bool(tests and (await ask(context, shards[shard], question))[0])

    return None if any(await together(map(has_rows, others))) else first
