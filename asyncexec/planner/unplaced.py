"""Keeps a table that the configuration does not name on one shard, though all of them have it.

A migration creates such a table everywhere, so that any shard can run SQL that names it. A query
reads all its parts, so it is right wherever the rows are, and nothing records the choice.
"""

from collections.abc import Mapping, Sequence

from asyncexec.catalog.ancestry import is_anchored
from asyncexec.catalog.catalog import Catalog, Table
from asyncexec.errors import Option, Phrase, PlanError
from asyncexec.planner.logical.bound import Bound
from asyncexec.planner.logical.sources import SHARD, TableSource
from asyncexec.planner.logical.writes import Insert, Merge
from asyncexec.planner.pruning import Kept
from asyncexec.planner.tenants import are_kept_apart
from asyncexec.postgres.metadata_query import question
from asyncexec.runtime.tasks import together
from asyncexec.sql import quote
from asyncexec.topology.session_settings import SessionSettings
from asyncexec.topology.shard import Shard
from asyncexec.transactions.internal import metadata_query

# This needs no privilege, and most such tables have never had a row there.
_HAS_PAGES = """SELECT FROM pg_catalog.to_regclass(($1::text[])[1]) AS t, LATERAL (
    SELECT t::oid UNION SELECT relid FROM pg_catalog.pg_partition_tree(t)) AS part(id)
WHERE pg_catalog.pg_relation_size(id) > 0 LIMIT 1"""


def is_unplaced(catalog: Catalog, table: Table) -> bool:
    """Whether several shards may have it, and nothing says which is to take a row."""
    if table.replicated or table.named_shard or len(table.holders) + len(table.unread) < 2:
        return False
    if table.name in catalog.declared_names:  # it may be that one, off the session's path
        return False
    is_a_view = any(relation.view_query for relation in table.holders)
    return not (is_a_view or are_kept_apart(catalog) or is_anchored(catalog, table))


def first_shards(catalog: Catalog, bound: Bound, shards: Mapping[str, Shard]) -> Sequence[Kept]:
    """For each table, the one shard to keep if it is unplaced and gets rows. Empty if none is."""
    if len(shards) < len(catalog.all_shards):
        return ()
    targets = [
        write.target
        for write in bound.writes
        if isinstance(write, Insert)
        and not any(
            write.routes_by(column.name) for column in write.columns if column.name == SHARD
        )
        and is_unplaced(catalog, write.target.table)
    ]
    targets += (
        write.arrivals
        for write in bound.writes
        if isinstance(write, Merge) and write.arrivals and is_unplaced(catalog, write.target.table)
        if all(when.value_of(SHARD) is None for when in write.whens)
    )

    def first(source: TableSource) -> Kept:
        return frozenset([n for n in catalog.all_shards if n not in source.table.missing][:1])

    return [first(s) if s in targets else None for s in bound.tables] if targets else ()


async def other_shard_with_rows(
    catalog: Catalog, table: Table, settings: SessionSettings
) -> str | None:
    """One that has some of its rows, other than the first. All of them must have been read."""

    async def has_rows(name: str) -> bool:
        shard, relation = catalog.all_shards[name], table.relations[name]
        full_name = quote.qualified(relation.schema, relation.name)
        in_force = settings.under(shard.default_path)
        async with metadata_query(shard.pool, name, in_force, catalog.shards.tasks) as asking:
            await asking.ask(step := question(_HAS_PAGES, [full_name]))
            if step.rows:
                await asking.ask(step := question(f"SELECT FROM {full_name} LIMIT 1"))
        return bool(step.rows)

    holders = {*table.holders.values()}
    others = [name for name in catalog.all_shards if name in holders][1:]
    found = await together(map(has_rows, others))
    return next((name for name, has in zip(others, found, strict=True) if has), None)


async def check_is_on_one_shard(catalog: Catalog, table: Table, settings: SessionSettings) -> None:
    """Else something has spread it, by a rule that the first shard's new rows would break."""
    if other := await other_shard_with_rows(catalog, table, settings):
        raise PlanError(
            f'the rows for "{table.name}" cannot be routed: it has no placement, '
            f'and already has rows on "{other}"',
            sqlstate="0A000",
            hint=Phrase(
                "Give it a placement, or list it in `replicated`. Or name a shard: with ",
                Option.ONLY,
                f", or as shard.{table.name}.",
            ),
        )
