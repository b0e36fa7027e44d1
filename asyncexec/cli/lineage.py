"""Which tables follow which, by the foreign keys that the shards have."""

import json
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from asyncexec.cli.inspection import Inspector, Layout, as_in_sql, table_names
from asyncexec.topology.shard import Shard

_NAMES = """pg_catalog.to_json(ARRAY(
    SELECT pg_catalog.quote_ident(attname)
    FROM pg_catalog.unnest({0}key) WITH ORDINALITY AS k(number, place)
    JOIN pg_catalog.pg_attribute ON (attrelid, attnum) = ({0}relid, number) ORDER BY place))"""
_FOREIGN_KEYS = f"""
SELECT conrelid::pg_catalog.regclass, {_NAMES.format("con")},
       confrelid::pg_catalog.regclass, {_NAMES.format("conf")}, convalidated
FROM pg_catalog.pg_constraint WHERE contype = 'f' AND conparentid = 0 AND conrelid IN (
    SELECT pg_catalog.to_regclass(name) FROM pg_catalog.unnest($1::text[]) AS name)
ORDER BY conname"""


class Edge(NamedTuple):
    """A foreign key. Its names are as in SQL."""

    child: str
    columns: tuple[str, ...]
    parent: str
    referenced: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.child} ({', '.join(self.columns)}) to {self.parent}"


async def read_edges(inspector: Inspector, layouts: Mapping[str, Layout]) -> dict[Edge, list[str]]:
    """Each key that any shard has, with the shards on which it is NOT VALID."""

    async def on(shard: Shard) -> list[list[str]]:
        return await inspector.ask(shard, _FOREIGN_KEYS, layouts[shard.name])

    edges: dict[Edge, list[str]] = {}
    found = await inspector.on_each(on, map(inspector.shards.__getitem__, layouts))
    for shard, rows in found.items():
        for child, columns, parent, referenced, valid in rows:
            edge = Edge(child, (*json.loads(columns),), parent, (*json.loads(referenced),))
            edges.setdefault(edge, []).extend([shard] * (valid != "t"))
    return edges


def declared(inspector: Inspector, layouts: Mapping[str, Layout]) -> tuple[set[str], set[str]]:
    """The tables that are placed, and those that are replicated."""
    options, known = inspector.options, table_names(layouts)
    placed = {as_in_sql(name, known) for each in options.placements for name in each.keys}
    return placed, {as_in_sql(name, known) for name in options.replicated}


def followers(
    edges: Iterable[Edge], placed: Collection[str], replicated: Collection[str]
) -> dict[str, list[str]]:
    """The tables that lead to a `placed` one, each with its parents that do."""
    others = [e for e in edges if e.child not in (*placed, *replicated, e.parent)]
    reached = {*placed}
    while new := {edge.child for edge in others if edge.parent in reached} - reached:
        reached |= new
    return {
        child: sorted({e.parent for e in others if e.child == child and e.parent in reached})
        for child in sorted(reached - {*placed})
    }
