"""Finds the unique keys that a write could repeat on another shard."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from asyncexec.catalog.ancestry import Reference, anchors
from asyncexec.catalog.catalog import Catalog, Table
from asyncexec.catalog.effects import read_hooks
from asyncexec.errors import Error
from asyncexec.execution.unique.keys import (
    RANDOM_UUID,
    Family,
    Index,
    Keys,
    TableName,
    UniqueKey,
)
from asyncexec.planner.context import Context
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.expressions import Call, ColumnRef
from asyncexec.planner.logical.operators import Project
from asyncexec.planner.logical.tree import Expr
from asyncexec.planner.logical.writes import Insert, Modify, OnConflict, write_of
from asyncexec.planner.spanning_keys import adds_rows, given_columns, has_spanning_keys
from asyncexec.postgres.metadata_query import answers, question
from asyncexec.postgres.protocol import messages
from asyncexec.postgres.protocol.pipeline import Step
from asyncexec.postgres.protocol.settings import set_locally
from asyncexec.topology.shard import Shard

# By a table's name and the shards that were asked. A migration makes a new catalog.
_described = WeakKeyDictionary[Catalog, dict[tuple[TableName, frozenset[str]], Family]]()


class AtRisk(NamedTuple):
    """Of one write. `arbiters` are those on which its ON CONFLICT acts, if any is at risk."""

    keys: Keys
    arbiters: Keys | None
    assigned: frozenset[str]  # the columns that it may change in rows that are there already
    computed: frozenset[str]  # those whose values only the shard that stores a row can tell

    @property
    def is_readable(self) -> bool:
        return all(index.holder.readable for key in self.keys.keys for index in key.indexes)


async def keys_at_risk(context: Context, block: Block, given: Collection[str]) -> AtRisk | None:
    """`given` are the columns in which an INSERT gives some row a value of its own."""
    write, catalog = write_of(block), context.catalog
    table = write.target.table
    inserts = adds_rows(write)
    if not ((inserts or write.changes) and has_spanning_keys(catalog, table)):
        return None
    if any(relation.has_rules for relation in table.holders):
        return None  # the audit finds what a rule writes
    computed = _computed_columns(table)
    assigned = {each.name for each in write.changes if not _is_itself(write, each.name, each.value)}
    changed = assigned | computed if write.changes else set()
    ties = [{*each.key.columns} for each in anchors(catalog, table) if each.is_exact]
    ties += [{table.key}] if table.key else []
    ancestors = {name for relation in table.holders for _, name in relation.ancestors}

    def is_new(key: UniqueKey) -> bool:
        return (
            inserts
            and key.fresh_columns() <= {*given, *computed}
            and not (_random_columns(write) - computed).intersection(key.first.equal_columns)
        )

    async def on(shards: Iterable[Shard]) -> tuple[list[UniqueKey], list[UniqueKey]]:
        family = await _describe(context, table, [*shards])
        every = [
            key
            for key in family.keys(ties, context.options)
            if key.covers(table.name, ancestors) and {*key.columns} <= table.columns.keys()
        ]
        touched = (key for key in every if is_new(key) or not changed.isdisjoint(key.inputs))
        return every, [key for key in touched if not key.is_local]

    # Most writes need not wait for any other shard.
    if not (await on(context.shards[name] for name in table.holders.values()))[1]:
        return None
    every, keys = await on(catalog.all_shards.values())
    if not (keys := [key for key in keys if len(key.indexes) > 1]):
        return None
    arbiters: list[UniqueKey] = []
    if isinstance(write, Insert) and write.conflict:
        arbiters = await _arbiters(context, block, write.conflict, [*filter(is_new, every)])
        arbiters *= any(not key.is_local for key in arbiters)
        for key in arbiters:  # the new row has the old one's key
            alike = key.first.equal_columns if key.columns[1:] else key.columns
            assigned -= {a.name for a in write.changes if a.takes_the_new_value and a.name in alike}
    try:
        for key in (*keys, *arbiters):
            key.refuse_if_unchecked()
    except Error:
        del _described[catalog]  # `setup` may be run next
        raise
    return AtRisk(
        Keys(keys), Keys(arbiters) if arbiters else None, frozenset(assigned), frozenset(computed)
    )


async def risks_keys(context: Context, block: Block) -> bool:
    """If so, the write must be an INSERT or an UPDATE that goes to its shards by itself."""
    return await keys_at_risk(context, block, given_columns(write_of(block))) is not None


async def hidden_indexes(context: Context, reference: Reference) -> dict[str, Index]:
    """The parent's key, on each shard where policies hide rows and `setup` has made a finder."""
    parent, columns = reference.parent, sorted(reference.key.referenced)
    if not any(relation.has_policies for relation in parent.holders):
        return {}
    family = await _describe(context, parent, [*context.catalog.all_shards.values()])
    return {
        index.holder.shard.name: index
        for index in family.indexes
        if index.holder.finder and not (index.holder.readable or index.excludes)
        if index.holder.path[-1] == reference.key.parent and index.predicate == "true"
        if sorted(index.equal_columns) == columns and len(index.titles) == len(columns)
    }


def _computed_columns(table: Table) -> set[str]:
    found = {name for name, column in table.columns.items() if column.generated}
    for hooks in {repr(relation.hooks): relation.hooks for relation in table.holders}.values():
        code = read_hooks(hooks).code
        found.update(table.columns if code.replaces_row or code.dynamic else code.computed)
    return found


def _is_itself(write: Modify, name: str, value: Expr) -> bool:
    return isinstance(value, ColumnRef) and value.source is write.target and value.name == name


def _random_columns(write: Modify) -> set[str]:
    """Those to which each row of VALUES gives a new random UUID."""
    if not isinstance(write, Insert) or not (rows := write.value_rows):
        return set()
    return {
        name
        for name, values in zip(write.given, zip(*rows, strict=True), strict=False)
        if all(isinstance(v, Call) and RANDOM_UUID.fullmatch(f"{v.name}()") for v in values)
    }


async def _describe(context: Context, table: Table, shards: list[Shard]) -> Family:
    catalog = context.catalog
    relation, holder = next(iter(table.holders.items()))
    shard = context.shards[holder]
    name = TableName.of(relation.name, relation.schema, shard, catalog.database(shard).search_path)
    known, subject = _described.setdefault(catalog, {}), (name, frozenset(s.name for s in shards))
    if subject not in known:
        known[subject] = await name.describe(partial(_ask, context), shards)
    return known[subject]


async def _ask(context: Context, shard: Shard, sql: str, *lists: Iterable[str]) -> list[Any]:
    async with context.metadata_query(shard) as asking:
        await asking.ask(
            Step(set_locally((*shard.default_path, ("jit", "off")))), step := question(sql, *lists)
        )
    return answers(step)


async def _arbiters(
    context: Context, block: Block, conflict: OnConflict, keys: list[UniqueKey]
) -> list[UniqueKey]:
    """The server infers them, and EXPLAIN tells which."""
    if conflict.infer is None:
        return [key for key in keys if not key.first.deferrable]
    bare = Insert(conflict=OnConflict("ONCONFLICT_NOTHING", conflict.infer))
    template = context.template(block.without(Project).with_(bare))
    sql = context.renderer("describe").render(template, context.home)
    async with context.metadata_query(context.home) as asking:
        await asking.ask(step := Step(messages.command(f"EXPLAIN (FORMAT JSON) {sql}")))
    [explained] = json.loads(step.rows[0][0] or "")
    names = explained["Plan"].get("Conflict Arbiter Indexes", ())
    return [key for key in keys if not key.names.isdisjoint(names) and not key.first.deferrable]
