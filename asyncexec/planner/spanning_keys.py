"""Tells from the catalog alone whether a table may have unique keys that lack its shard key."""

from collections.abc import Collection

from asyncexec.catalog.ancestry import is_anchored
from asyncexec.catalog.catalog import Catalog, Table
from asyncexec.catalog.sequences.sequence import default_sequence
from asyncexec.execution.unique.keys import keys_span_shards
from asyncexec.planner.logical.writes import Insert, Merge, Modify, is_default


def has_spanning_keys(catalog: Catalog, table: Table) -> bool:
    """Whether any unique index of it may lack the shard key, and must hold all the same."""
    return (
        any(table.key not in own for r in table.holders for own in r.unique_keys.values())
        and keys_span_shards(catalog)
        and is_anchored(catalog, table)
    )


def unchecked_draws(
    catalog: Catalog, table: Table, shard: str, given: Collection[str]
) -> list[str]:
    """The sequences to which new rows leave such a key, and so to no check."""
    if not has_spanning_keys(catalog, table):
        return []
    relation = table.relations[shard]
    keys = (own for own in relation.unique_keys.values() if table.key not in own)
    columns = sorted({name for own in keys for name in own} - {*given})
    defaults = filter(None, map(relation.inserts.defaults.get, columns))
    return [*filter(None, (default_sequence(default.sql) for default in defaults))]


def may_update_elsewhere(catalog: Catalog, insert: Insert) -> bool:
    """Whether its ON CONFLICT may update a row on another shard than a new row's own."""
    table, conflict = insert.target.table, insert.conflict
    if conflict is None or not conflict.assignments or table.key in conflict.inferred:
        return False
    name = (conflict.infer or {}).get("conname")
    is_local = name and all(table.key in r.unique_keys.get(name, ()) for r in table.holders)
    return not is_local and has_spanning_keys(catalog, table)


def given_columns(write: Modify) -> list[str]:
    """Those in which it gives some new row a value of its own."""
    if isinstance(write, Merge):
        inserted = (each for when in write.doing("INSERT") for each in when.assignments)
        return [each.name for each in inserted if not is_default(each.value)]
    if not isinstance(write, Insert):
        return []
    rows = write.value_rows
    return [
        name
        for n, name in enumerate(write.given)
        if rows is None or not all(is_default(row[n]) for row in rows)
    ]


def adds_rows(write: Modify) -> bool:
    return isinstance(write, Insert) or (isinstance(write, Merge) and bool(write.doing("INSERT")))
