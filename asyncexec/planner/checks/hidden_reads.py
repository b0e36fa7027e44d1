"""Checks the tables that a statement reaches without naming them in FROM.

Triggers, functions, policies and names in strings are looked up by each shard for itself. A
tenant's path ends in `public`, whose table must not stand in for the tenant's own.
"""

from collections.abc import Collection, Iterable, Sequence
from itertools import chain
from typing import Any

from asyncexec.catalog.catalog import NotRead, Table
from asyncexec.catalog.effects import ReachableCode, other_tenants
from asyncexec.errors import PlanError
from asyncexec.planner.context import Context
from asyncexec.planner.logical.block import Cte
from asyncexec.planner.logical.bound import Reached
from asyncexec.planner.logical.expressions import parsed_nodes
from asyncexec.planner.logical.tree import find
from asyncexec.postgres.metadata_query import answers, question
from asyncexec.runtime.tasks import together
from asyncexec.sql.code import Code, read_code
from asyncexec.sql.tree import strings
from asyncexec.topology.shard import Shard, by_database

# A statement that can name a table in a string has one of these.
_WITH_NAMES = ("val", "regclass", "_size", "_xml", "sequence", "ts_stat")


async def check(context: Context, sql: str) -> Reached:
    """Gives what the plan then assumes to stay as it is."""
    tenants = by_database(shard for shard in context.shards.values() if shard.schema)
    in_strings = _names_in_strings(context, sql) if tenants else set()
    found = await together(_check_tenants(context, shards, in_strings) for shards in tenants)
    return Reached(frozenset(chain(*found)), functions=frozenset(_called_by_policies(context)))


def _names_in_strings(context: Context, sql: str) -> set[str]:
    nodes = parsed_nodes(context.bound.block)
    words = (strings(f.get("funcname") or f.get("typeName", {}).get("names", ())) for _, f in nodes)
    if not any(path and path[-1].endswith(_WITH_NAMES) for path in words):
        return set()
    named = {cte.name.name for cte in find(context.bound.block, Cte)}
    named.update(table.name for table in context.bound.views)
    return read_code(sql).unqualified - named - {s.table.name for s in context.bound.tables}


async def _check_tenants(
    context: Context, shards: Sequence[Shard], in_strings: set[str]
) -> list[Table]:
    catalog, bound = context.catalog, context.bound
    database, tables = catalog.database(shards[0]), [source.table for source in bound.tables]
    calls = {call.name for call in bound.block.calls}
    code = Code(
        written={t.name for t in tables if t.written and any(r.hooks for r in t.holders)},
        read={t.name for t in tables if any(r.view_query for r in t.holders)},
        called=database.function_prints.keys() & (calls | _called_by_policies(context)),
    )
    names = set(in_strings)
    if database.twins and (code.written or code.read or code.called):
        # A view's own tables are printed as they were found when it was made.
        viewed = (r.view_query for table in tables for r in table.holders if r.view_query)
        fixed = Code.of(map(read_code, set(viewed))).unqualified
        reach = await _reach(context, code, shards)
        names |= (reach.code.unqualified - fixed) & database.twins
    reached = []
    for name in sorted(names):
        if not database.knows([name]):
            raise NotRead(name, [shards[0].name])
        try:
            table = catalog.find([name], {shard.name: shard for shard in shards})
            lacking = next(iter(table.missing), None)
            reached.append(table)
        except PlanError:
            lacking = shards[0].name
        if lacking is not None and "public" in database.relations.get(name, ()):
            raise PlanError(
                f'this uses "{name}", which the tenant lacks, and must not use public\'s instead',
                sqlstate="42P01",
                shard=lacking,
                hint="Finish the tenant's migration, or write the schema with that name.",
            )
    return reached


def _called_by_policies(context: Context) -> set[str]:
    tests = {
        test
        for source in context.bound.tables
        for relation in source.table.holders
        for is_for_reads, test in relation.policies
        if is_for_reads or source.table.written
    }
    return Code.of(map(read_code, tests)).called


async def _reach(context: Context, code: Code, shards: Collection[Shard]) -> ReachableCode:
    """In the one database of `shards`."""

    async def ask(sql: str, *lists: Iterable[str]) -> list[Any]:
        async with context.metadata_query(next(iter(shards)), ("jit", "off")) as asking:
            await asking.ask(step := question(sql, *lists))
        return answers(step)

    return await ReachableCode.of(
        code, ask, other_tenants(context.catalog.all_shards.values(), shards)
    )
