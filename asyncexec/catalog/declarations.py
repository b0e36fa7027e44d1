"""Refuses a statement where `placements`, `replicated` or the shards do not fit the databases."""

import re
from collections.abc import Collection, Iterable
from difflib import get_close_matches

from asyncexec.catalog.catalog import Catalog, Table
from asyncexec.errors import (
    ConfigurationError,
    Option,
    Phrase,
    ShardError,
    UnsupportedError,
    suggest,
)
from asyncexec.topology.shard import Shard

_LIKENESS = 0.8


def check_spelling(catalog: Catalog, used: Collection[str]) -> None:
    """A declared table may be yet to come. But one of almost its name must not go undeclared.

    Copies that pass for shards give wrong answers also to a statement that has not `used` them, by
    a policy or a trigger.
    """
    databases = catalog.all_databases()
    present = {name for database in databases for name in database.table_names}
    declared = {name.rpartition(".")[2] for name in catalog.declared_names}
    for name in catalog.declared_names if databases else ():
        bare = name.rpartition(".")[2]
        if name in present or bare in present:
            continue
        suspects = present if name in catalog.options.replicated else present.intersection(used)
        candidates = {
            other.lower(): other for other in suspects - declared if not _are_kin(bare, other)
        }
        for close in get_close_matches(bare.lower(), candidates, 1, _LIKENESS):
            owner = "replicated" if name in catalog.options.replicated else "a placement"
            raise ConfigurationError(
                f'{owner} names the table "{name}", which no shard has; '
                f'did you mean "{candidates[close]}"?',
                hint="If it is yet to be created, name it once it has been.",
            )


def _are_kin(name: str, other: str) -> bool:
    """As are `events`, `events_v2` and `events_2031`, which no slip of the hand explains."""
    stems = (re.sub(r"_?v?\d+", "", each) for each in (name, other))
    return len(set(stems)) == 1 or name.startswith(f"{other}_") or other.startswith(f"{name}_")


def check_table(catalog: Catalog, table: Table) -> None:
    if table.key and table.relations and not table.unread and table.key not in table.columns:
        raise ConfigurationError(
            f'a placement names the column "{table.key}", which "{table.name}" does not have'
            + suggest(table.key, table.columns)
        )
    if table.replicated or table.named_shard:
        return
    for parent, shard in table.holders.items():
        for name in catalog.declared_names if parent.has_subclass else ():
            part = catalog.declared(name, catalog.all_shards[shard])
            if any((parent.schema, parent.name) in r.ancestors for r in part.holders):
                if part.replicated or (table.written and table.placement is not part.placement):
                    how = "replicated" if part.replicated else "placed"
                    raise UnsupportedError(
                        f'"{name}" is {how}, and "{table.name}", which has its rows too, is not',
                        sqlstate="0A000",
                        hint=f'Declare "{table.name}" instead, which covers all its parts.',
                    )


def find_absences(catalog: Catalog, table: Table) -> dict[str, ShardError]:
    """An error for each shard that lacks a table which its placement puts there."""
    placement = table.placement
    if placement is None or table.is_a_part or table.placed_by:
        return {}
    holders = placement.shard_names(catalog.shards.configured)
    return {
        shard: ShardError(
            f'relation "{table.name}" does not exist, though its placement puts rows there',
            sqlstate="42P01",
            shard=shard,
            hint=Phrase(
                "Finish the migration, or leave the shard out with ",
                Option.ONLY,
                " or ",
                Option.PARTIAL,
                ".",
            ),
        )
        for shard in table.missing
        if shard in holders
    }


def check_distinct(catalog: Catalog, shards: Iterable[Shard], *, each: bool = False) -> None:
    """Two that have been read must not be one database under two spellings of its DSN.

    Planned SQL visits shards with the very same DSN once, and `each` does not.
    """
    seen: dict[object, Shard] = {}
    for shard in shards:
        database, dsn = catalog.database(shard), shard.pool.dsn
        session = dsn.user, dict(dsn.options).get("options"), *catalog.search_path(shard)
        first = seen.setdefault((database.identity or shard.pool, *session), shard)
        if first is not shard and (each if first.pool is shard.pool else database.identity):
            raise ConfigurationError(
                f'the shards "{first.name}" and "{shard.name}" are the same database, '
                "so its rows would be counted and written twice",
                hint="List it once.",
            )
