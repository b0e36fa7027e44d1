"""Guesses a placement for `init`, from the foreign keys and from some rows of each shard."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

from asyncexec.cli.inspection import Inspector, Layout, Table, holders, table_names
from asyncexec.cli.lineage import Edge, followers
from asyncexec.config.placement.encodings import UTF8
from asyncexec.config.placement.keys import NotAKey, read_key
from asyncexec.config.placement.placements import Placement
from asyncexec.topology.shard import Shard

_SAMPLED_ROWS = 1000
_PRIMARY_KEY = re.compile(r'PRIMARY KEY \((\w+|"[^"]+")\)')
_NAMES_A_TENANT = re.compile(
    r'"?(tenant|org|organi[sz]ation|account|company|workspace)(_?id)?"?', re.I
)


class Proposal(NamedTuple):
    """Its names are as in SQL."""

    keys: dict[str, str]
    method: str | None  # None if the rows follow none that can be guessed


async def propose(
    inspector: Inspector,
    layouts: Mapping[str, Layout],
    edges: Collection[Edge],
    replicated: Collection[str],
) -> Proposal | None:
    """For the table that most others lead to."""
    tables = {
        name: next(iter(copies.values()))
        for name in table_names(layouts)
        if name not in replicated and len(copies := holders(name, layouts)) > 1
        if all(copy.kind == "table" for copy in copies.values())
    }
    edges = [edge for edge in edges if edge.child in tables and edge.parent in tables]
    roots = sorted(tables, key=lambda name: -len(followers(edges, [name], ())))
    for root in roots:
        if any(edge.child == root != edge.parent for edge in edges):
            continue
        for column in _candidates(root, tables[root], edges):
            samples = await _samples(inspector, layouts, root, column)
            values = [*chain(*samples.values())]
            if samples and len(values) == len({*values}):  # no value is on two shards
                method = await _method(inspector, root, column, samples)
                return Proposal(_keys(root, column, tables, edges), method)
    return None


def _candidates(name: str, table: Table, edges: Collection[Edge]) -> Iterator[str]:
    yield from filter(_NAMES_A_TENANT.fullmatch, table.columns)
    if any(edge.parent == name != edge.child for edge in edges):
        keys = (_PRIMARY_KEY.match(part.name) for part in table.parts if part.kind == "constraint")
        yield from (key[1] for key in keys if key)


def _keys(
    root: str, column: str, tables: Mapping[str, Table], edges: Collection[Edge]
) -> dict[str, str]:
    """With each table that has the key too: by a foreign key, or under the usual name for it."""
    keys = {root: column}
    for _ in tables:
        for edge in edges:
            held = dict(zip(edge.referenced, edge.columns, strict=True))
            own = held.get(keys.get(edge.parent, ""))
            if own and edge.child not in keys and tables[edge.child].is_required(own):
                keys[edge.child] = own
    names = Counter(name for table, name in keys.items() if table != root)
    usual = (
        column
        if _NAMES_A_TENANT.fullmatch(column)
        else max(names, key=names.__getitem__, default="")
    )
    return keys | {
        n: usual for n, table in tables.items() if n not in keys and table.is_required(usual)
    }


async def _samples(
    inspector: Inspector, layouts: Mapping[str, Layout], table: str, column: str
) -> dict[str, list[str]]:
    async def on(shard: Shard) -> list[str]:
        rows = f"SELECT {column} FROM {table} WHERE {column} IS NOT NULL LIMIT {_SAMPLED_ROWS}"
        return [
            value for [value] in await inspector.ask(shard, f"SELECT DISTINCT * FROM ({rows}) t")
        ]

    return await inspector.on_each(on, map(inspector.shards.__getitem__, holders(table, layouts)))


async def _method(
    inspector: Inspector, table: str, column: str, samples: Mapping[str, list[str]]
) -> str | None:
    shards = [*inspector.shards]
    key_type = await inspector.type_of(inspector.shards[next(iter(samples))], table, column)
    for method in ("hash", "modulo"):
        locator = Placement({}, method).locator(key_type, shards, shards, lambda _: UTF8)
        with suppress(NotAKey):
            if all(
                locator.shard_for(read_key(value, key_type)) == shard
                for shard, values in samples.items()
                for value in values
            ):
                return method
    return None
