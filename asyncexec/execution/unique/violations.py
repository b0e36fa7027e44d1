"""Tells from a lookup whether two shards hold one key, and says so as PostgreSQL does."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from asyncexec.errors import ShardError
from asyncexec.execution.scope import QueryScope
from asyncexec.execution.unique import statements
from asyncexec.execution.unique.keys import Index, Keys
from asyncexec.execution.unique.lookup import Found, run
from asyncexec.execution.unique.statements import TEXTS
from asyncexec.values import types
from asyncexec.values.batch import Batch

_NAMES = """SELECT nspname::text, relname::text, coalesce((
    SELECT relname FROM pg_catalog.pg_partition_tree({index}) JOIN pg_catalog.pg_index
        ON indexrelid = relid AND indrelid = c.oid
    JOIN pg_catalog.pg_class x ON x.oid = relid), '')::text
FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
WHERE c.oid = {table}"""


class Clash(NamedTuple):
    """Two rows of a `Found`, on different shards."""

    new: int
    old: int


def first_clash(found: Found, *, own: bool) -> Clash | None:
    """With `own`, duplicates that this transaction has no part in are left alone."""
    if len(found.position) < 2:
        return None
    numbers: dict[object, int] = {}
    places = np.array([numbers.setdefault(i.holder.place, len(numbers)) for _, i in found.indexes])
    place, key = places[found.position], found.key
    group = found.candidate.astype(np.int64) * (key.max() + 1) + key
    order = np.lexsort((~found.own, group))
    group, starts = group[order], np.ones(len(order), bool)
    starts[1:] = group[1:] != group[:-1]
    leaders = order[np.maximum.accumulate(np.where(starts, np.arange(len(order)), 0))]
    clashes = (place[order] != place[leaders]) & (found.own[leaders] | (not own))
    at = int(clashes.argmax())
    return Clash(int(leaders[at]), int(order[at])) if clashes[at] else None


async def violation(
    scope: QueryScope, keys: Keys, candidates: Batch, found: Found, clash: Clash, *, is_new: bool
) -> ShardError:
    """The index `is_new` if a migration has just made it."""
    index, other = found.index_at(clash.new), found.index_at(clash.old)
    holder = index.holder
    relation = int(found.versions[clash.new].as_py().split()[0])
    text = _NAMES.format(
        index=holder.regclass(index.name) if index.parts else "NULL", table=relation
    )
    names = await run(
        scope, statements.scan(holder.shard, text, (), [types.TEXT] * 3, effect="peeks")
    )
    schema, table, name = (array[0].as_py() for array in names.arrays)
    name, key = name or index.name, None
    if holder.readable:
        given = statements.as_argument(candidates.slice(int(found.candidate[clash.new]), 1))
        key = await _printed(scope, index, statements.keys_of(keys, index), given)
    if not index.excludes:
        message = "could not create unique index" if is_new else _DUPLICATE
        detail = key and f"Key {key} {'is duplicated' if is_new else 'already exists'}."
    else:
        message = "could not create exclusion constraint" if is_new else _CONFLICT
        relation, tid = found.versions[clash.old].as_py().split()[:2]
        row = f"FROM {other.holder.source} WHERE tableoid = {relation} AND ctid = '{tid}'"
        old = key and await _printed(scope, other, f"(SELECT {other.values} {row})")
        existing = "key" if is_new else "existing key"
        detail = (
            f"Key {key} conflicts with {existing} {old}."
            if old
            else "Key conflicts with existing key."
        )
    return ShardError(
        f'{message} "{name}"',
        sqlstate="23P01" if index.excludes else "23505",
        shard=holder.shard.name,
        detail=detail,
        schema_name=schema,
        table_name=table,
        constraint_name=name,
    )


_DUPLICATE = "duplicate key value violates unique constraint"
_CONFLICT = "conflicting key value violates exclusion constraint"


async def _printed(scope: QueryScope, index: Index, key: str, *args: str) -> str | None:
    parts = ", ".join(
        f"CASE pg_catalog.num_nulls({part}) WHEN 0 THEN pg_catalog.concat({part}) ELSE 'null' END"
        for part in statements.parts_of(index)
    )
    text = f"SELECT pg_catalog.concat_ws(', ', {parts}) FROM {key} AS k"
    scan = statements.scan(
        index.holder.shard, text, [TEXTS] * len(args), [types.TEXT], effect="peeks"
    )
    rows = await run(scope, scan, *args)
    return f"({', '.join(index.titles)})=({rows.arrays[0][0].as_py()})" if rows.num_rows else None
