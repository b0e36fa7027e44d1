"""Tells from the catalog alone whether a table may have unique keys that lack its shard key."""

from asyncexec.catalog.ancestry import is_anchored
from asyncexec.catalog.catalog import Catalog, Table
from asyncexec.execution.unique.keys import keys_span_shards
from asyncexec.planner.logical.writes import Insert


def has_spanning_keys(catalog: Catalog, table: Table) -> bool:
    """Whether any unique index of it may lack the shard key, and must hold all the same."""
    return (
        any(table.key not in own for r in table.holders for own in r.unique_keys.values())
        and keys_span_shards(catalog)
        and is_anchored(catalog, table)
    )


def may_update_elsewhere(catalog: Catalog, insert: Insert) -> bool:
    """Whether its ON CONFLICT may update a row on another shard than a new row's own."""
    table, conflict = insert.target.table, insert.conflict
    if conflict is None or not conflict.assignments or table.key in conflict.inferred:
        return False
    name = (conflict.infer or {}).get("conname")
    is_local = name and all(table.key in r.unique_keys.get(name, ()) for r in table.holders)
    return not is_local and has_spanning_keys(catalog, table)
