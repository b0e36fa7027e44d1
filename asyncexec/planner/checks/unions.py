"""Relations whose rows on all the shards, taken together, are not what one server would have."""

from collections.abc import Collection, Mapping, Sequence

from asyncexec.catalog.catalog import Catalog
from asyncexec.errors import UnsupportedError
from asyncexec.planner.bind.binder import bind
from asyncexec.planner.logical.bound import Bound
from asyncexec.planner.logical.sources import SHARD, TableSource
from asyncexec.planner.pruning import Kept
from asyncexec.sql.parse import parse
from asyncexec.topology.shard import Shard

# These tell of a server's work and not of the schema, so no shard can speak for the others.
ACTIVITY = ("pg_stat_", "pg_statio_", "pg_locks", "pg_prepared_xacts", "pg_replication_")


def system_shards(
    catalog: Catalog, bound: Bound, shards: Mapping[str, Shard], left_out: Collection[str]
) -> Sequence[Kept]:
    """For each table, the one shard to read if it is a system catalog. Empty if none is.

    The first shard describes the schema, unless the statement asks for `_shard`.
    """
    system = [s for s in bound.tables if s.table.is_system and _spans_databases(s, shards)]
    plain = [source for source in system if SHARD not in source.used]
    if not plain or catalog.options.runs_per_tenant:
        return ()
    others = (s for s in bound.tables if s not in plain and s.sharded)
    meets_other_oids = any(s in system or "tableoid" in s.used for s in others)
    for source in plain:
        if meets_other_oids or source.table.name.startswith(ACTIVITY):
            name = source.table.name
            raise UnsupportedError(
                f'each shard has its own "{name}", and this statement does not say which is meant',
                sqlstate="0A000",
                hint=f"Select, group or join by its _shard, or name a shard, as in "
                f"{next(iter(shards))}.{name}.",
            )
    first = frozenset([name for name in shards if name not in left_out][:1])
    return [first if source in plain else None for source in bound.tables]


def check_materialized_views(
    catalog: Catalog, bound: Bound, shards: Mapping[str, Shard], left_out: Collection[str]
) -> None:
    """Each shard has computed its own from its own rows, which is right only for some queries."""
    for source in () if catalog.options.runs_per_tenant else bound.tables:
        table = source.table
        if len(table.holders) < 2 or table.replicated or table.placement or SHARD in source.used:
            continue
        texts = {relation.materialized_query for relation in table.holders}
        for text in filter(None, texts):
            inner = bind(parse(text, generated=True)[0], catalog, shards, left_out=left_out)
            if len(texts) > 1 and not (inner.tables or inner.opaque_functions):
                continue  # each shard has written its own rows out
            check_materialized_views(catalog, inner, shards, left_out)
            if not inner.block.distribution.spread or inner.opaque_functions:
                raise UnsupportedError(
                    f'each shard has computed the materialized view "{table.name}" from its own '
                    "rows, and together they are not what one server would have",
                    sqlstate="0A000",
                    hint="Use its _shard to read each shard's rows, or query its tables. "
                    "If every shard has the same rows, list it in `replicated`.",
                )


def spread_sequences(bound: Bound) -> frozenset[str]:
    """Those of which the statement reads several shards' rows, and does not ask whose they are."""
    return frozenset(
        source.table.name
        for source in bound.tables
        if len(source.table.holders) > 1 and SHARD not in source.used and not source.is_implied
        if all(relation.is_a_sequence for relation in source.table.holders)
    )


def _spans_databases(source: TableSource, shards: Mapping[str, Shard]) -> bool:
    table = source.table
    return source.sharded and len({shards[s].pool for s in (*table.relations, *table.unread)}) > 1
