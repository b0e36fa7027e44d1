"""What a relation has a part of on each shard: its size, its rows, and a sequence's position."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from asyncexec.config.reserved_names import OWN_SCHEMA
from asyncexec.errors import ShardUnavailable
from asyncexec.runtime.tasks import together
from asyncexec.server.schema.catalogs.queries import CatalogQuery, system_name
from asyncexec.server.schema.tenants import merges_tenants
from asyncexec.session.context import StatementContext
from asyncexec.session.preflight import ask
from asyncexec.session.tenant_names import is_a_tenant
from asyncexec.sql.relations import table_references
from asyncexec.sql.tree import Tree, strings, walk
from asyncexec.topology.shard import Shard, by_database

SIZES = ("pg_relation_size", "pg_table_size", "pg_indexes_size", "pg_total_relation_size")
ESTIMATES = {"reltuples": "float4", "relpages": "int4"}
DATABASE_SIZE = "pg_database_size"
LAST_VALUE, SEQUENCE_DATA = "pg_sequence_last_value", "pg_get_sequence_data"

# A position starts with what orders it, so that the greatest is the furthest.
_POSITION = """(
    SELECT pg_catalog.json_build_array(
        pg_catalog.sign(seqincrement::numeric) * value, called, value)
    FROM pg_catalog.pg_sequence, LATERAL {} AS own(value, called) WHERE seqrelid = c.oid
      AND value IS NOT NULL)"""
_IF_READABLE = """CASE WHEN relkind = 'S' THEN
    CASE WHEN pg_catalog.has_sequence_privilege(c.oid, 'SELECT, USAGE') THEN {} END END"""
_POSITIONS = {
    LAST_VALUE: f"(SELECT pg_catalog.{LAST_VALUE}(seqrelid), true)",
    SEQUENCE_DATA: f"pg_catalog.{SEQUENCE_DATA}(seqrelid)",
}
_MEASURES = {
    **{name: f"CASE WHEN relkind <> 'S' THEN pg_catalog.{name}(c.oid) END" for name in SIZES},
    **{name: f"CASE WHEN relkind <> 'S' THEN nullif({name}, -1) END" for name in ESTIMATES},
    **{name: _IF_READABLE.format(_POSITION.format(sql)) for name, sql in _POSITIONS.items()},
}
# Of the relations outside the schemas $1 that the texts $2 may name, or of all if there are none.
_RELATIONS = """
SELECT pg_catalog.json_build_array(nspname, relname, c.oid::int8, (
    SELECT relname FROM pg_catalog.pg_class, coalesce(indrelid, c.oid) AS own
    WHERE oid = coalesce(pg_catalog.pg_partition_root(own), own)), {})
FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
LEFT JOIN pg_catalog.pg_index ON indexrelid = c.oid
WHERE c.oid >= 16384 AND relkind IN ('r', 'p', 'm', 'i', 'S') AND nspname !~ '^pg_'
  AND nspname::text NOT IN (SELECT pg_catalog.unnest($1::text[]))
  AND (pg_catalog.cardinality($2::text[]) = 0 OR EXISTS (
      SELECT FROM pg_catalog.unnest($2::text[]) AS given
      WHERE pg_catalog.strpos(pg_catalog.lower(given), pg_catalog.lower(relname)) > 0))"""
_DATABASE = f"SELECT pg_catalog.to_json(pg_catalog.{DATABASE_SIZE}(pg_catalog.current_database()))"


class Measures(NamedTuple):
    """Those of the client's shards together."""

    values: Mapping[str, Mapping[tuple[str, str], Any]] = {}  # by measure, and by shown name
    oids: Mapping[tuple[str, str], int] = {}  # of the relations that the home database has
    database_size: int | None = None


async def measure(
    context: StatementContext, host: Shard, view: Sequence[Shard], query: CatalogQuery
) -> Measures:
    """Only those that the query may read, since each takes a look at every relation."""
    uses = [*_uses(query.tree)]
    wanted = sorted({name for name, _ in uses})
    texts = [text for _, text in uses if text] if all(text for _, text in uses) else []
    sql = _RELATIONS.format(", ".join(_MEASURES[name] for name in wanted))
    groups = by_database(view)

    async def ask_if_up(group: Sequence[Shard], sql: str, *lists: Sequence[str]) -> list[Any]:
        try:
            return await ask(context, group[0], sql, *lists)
        except ShardUnavailable:
            if _POSITIONS.keys() & wanted:  # a dump with too low a position would repeat ids
                raise
            return []

    def hidden(group: Sequence[Shard]) -> list[str]:
        return [*group[0].tenants - {shard.schema for shard in group}, OWN_SCHEMA]

    size, measures = None, Measures()
    if DATABASE_SIZE in query.functions:
        size = sum(sum(found) for found in await together(ask_if_up(g, _DATABASE) for g in groups))
    if wanted:
        answers = await together(ask_if_up(g, sql, hidden(g), texts) for g in groups)
        measures = _combined(context, host, wanted, [*zip(groups, answers, strict=True)])
    return measures._replace(database_size=size)


def _combined(
    context: StatementContext,
    host: Shard,
    wanted: Sequence[str],
    answers: Sequence[tuple[Sequence[Shard], list[Any]]],
) -> Measures:
    replicated = {name.rpartition(".")[2] for name in context.options.replicated}
    merges = merges_tenants(context.shards, context.only)
    values: defaultdict[str, dict[tuple[str, str], Any]] = defaultdict(dict)
    oids: dict[tuple[str, str], int] = {}
    for group, rows in answers:
        tenants = {shard.schema for shard in group if merges and is_a_tenant(shard)}
        hiding = {name for schema, name, *_ in rows if schema in tenants}
        for schema, name, oid, table, *parts in rows:
            if schema == "public" and name in hiding:
                continue
            key = "public" if schema in tenants else schema, name
            if group[0].pool is host.pool and (schema == host.schema or schema not in tenants):
                oids[key] = oid
            for kind, part in zip(wanted, parts, strict=True):
                if part is not None:
                    combine = max if kind in _POSITIONS or table in replicated else sum
                    known = values[kind]
                    known[key] = combine([known[key], part]) if key in known else part
    return Measures(values, oids)


def _uses(query: Tree) -> Iterator[tuple[str, str | None]]:
    """Each measure, with the text that names its relation if that is a constant."""
    if ("pg_catalog", "pg_sequences") in map(system_name, table_references(query)):
        yield LAST_VALUE, None
    for kind, fields in walk(query):
        if kind == "ColumnRef":
            if (name := fields["fields"][-1].get("String", {}).get("sval")) in ESTIMATES:
                yield name, None
        elif kind == "FuncCall" and (name := strings(fields["funcname"])[-1]) in _MEASURES:
            for first in fields.get("args", [])[:1]:
                first = first.get("TypeCast", {}).get("arg", first)
                text = first.get("A_Const", {}).get("sval", {}).get("sval")
                is_a_name = text and not text.isdigit() and '""' not in text
                yield name, text if is_a_name else None
