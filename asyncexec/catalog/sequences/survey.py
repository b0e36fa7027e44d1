"""Finds the families of sequences in the databases, where they stand, and the values in use."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Coroutine, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from asyncexec.catalog.sequences.family import Family
from asyncexec.catalog.sequences.sequence import BARE_DEFAULT, FedColumn, Privileges, Sequence
from asyncexec.config.options import Options
from asyncexec.postgres.connect.server_identity import SERVER_IDENTITY
from asyncexec.postgres.pool.pool import Pool
from asyncexec.runtime.tasks import together
from asyncexec.sql import quote
from asyncexec.topology.shard import Shard, by_database
from asyncexec.topology.shards import Shards

# Gives the rows of a query that selects one JSON value, in the shard's database.
Ask = Callable[[Shard, str], Coroutine[Any, Any, list[Any]]]

# A write looks at so many of a column's furthest values, if an index has them in order.
_SAMPLED_VALUES = 256
_EXPRESSIONS_AT_ONCE = 200
# A serializable transaction that read them would conflict with every writer of the table.
_MAY_READ_FREELY = "pg_catalog.current_setting('transaction_isolation') <> 'serializable'"
_CLASS = "'pg_catalog.pg_class'::pg_catalog.regclass"
_SEQUENCES = f"""
WITH fed(sequence, relation, number, holds_it) AS NOT MATERIALIZED (
    SELECT objid, refobjid, refobjsubid::int2, true FROM pg_catalog.pg_depend
    WHERE (classid, refclassid) = ({_CLASS}, {_CLASS}) AND deptype IN ('a', 'i') AND refobjsubid > 0
    UNION ALL
    SELECT refobjid, adrelid, adnum,
           pg_catalog.pg_get_expr(adbin, 0) ~ {quote.literal(BARE_DEFAULT.pattern)}
    FROM pg_catalog.pg_attrdef d JOIN pg_catalog.pg_depend ON (classid, objid) = (d.tableoid, d.oid)
    WHERE refclassid = {_CLASS} AND deptype = 'n'
    UNION ALL
    SELECT refobjid, attrelid, attnum,
           pg_catalog.pg_get_expr(typdefaultbin, 0) ~ {quote.literal(BARE_DEFAULT.pattern)}
    FROM pg_catalog.pg_type t JOIN pg_catalog.pg_depend ON (classid, objid) = (t.tableoid, t.oid)
    JOIN pg_catalog.pg_attribute ON atttypid = t.oid AND NOT atthasdef
    WHERE refclassid = {_CLASS} AND typdefaultbin IS NOT NULL)
SELECT pg_catalog.json_build_array(
    pg_catalog.concat(pg_catalog.current_database(), ' ', {SERVER_IDENTITY}),
    n.nspname, s.relname, n.nspname = ANY (pg_catalog.current_schemas(false)),
    CASE WHEN may.select OR may.usage THEN (
        SELECT pg_catalog.json_build_array(
            start_value, minimum_value, maximum_value, increment, cycle_option, cache_size)
        FROM pg_catalog.pg_sequence_parameters(s.oid)
    ) ELSE pg_catalog.json_build_array(
        seqstart, seqmin, seqmax, seqincrement, seqcycle, seqcache) END,
    ARRAY[pg_catalog.pg_has_role(s.relowner, 'USAGE'), may.select, may.usage,
          pg_catalog.has_sequence_privilege(s.oid, 'UPDATE')],
    (SELECT pg_catalog.jsonb_agg(DISTINCT pg_catalog.jsonb_build_array(
        (SELECT nspname FROM pg_catalog.pg_namespace WHERE oid = t.relnamespace),
        t.relname, a.attname,
        CASE WHEN holds_it THEN (
            SELECT CASE coalesce(nullif(typbasetype, 0), oid)
                WHEN 21 THEN 16 WHEN 23 THEN 32 WHEN 20 THEN 64 WHEN 1700 THEN 64 END
            FROM pg_catalog.pg_type WHERE oid = a.atttypid) END,
        a.attnum IN (SELECT indkey[0] FROM pg_catalog.pg_index
                     WHERE indrelid = t.oid AND indisvalid AND indpred IS NULL),
        pg_catalog.has_column_privilege(t.oid, a.attnum, 'SELECT')
            AND pg_catalog.has_schema_privilege(t.relnamespace, 'USAGE')
            AND NOT pg_catalog.row_security_active(t.oid),
        CASE WHEN pg_catalog.row_security_active(t.oid) THEN NOT EXISTS (
            SELECT FROM (SELECT t.oid UNION SELECT relid FROM pg_catalog.pg_partition_tree(t.oid)) p
            WHERE pg_catalog.pg_relation_size(p.oid) > 0) ELSE false END))
     FROM fed
     JOIN pg_catalog.pg_attribute own ON (own.attrelid, own.attnum) = (relation, number)
     JOIN pg_catalog.pg_class t
         ON t.oid = coalesce(pg_catalog.pg_partition_root(relation), relation)
     JOIN pg_catalog.pg_attribute a ON (a.attrelid, a.attname) = (t.oid, own.attname)
     WHERE sequence = s.oid AND t.relkind IN ('r', 'p') AND t.relpersistence <> 't'))
FROM pg_catalog.pg_sequence JOIN pg_catalog.pg_class s ON s.oid = seqrelid
JOIN pg_catalog.pg_namespace n ON n.oid = s.relnamespace,
LATERAL (SELECT pg_catalog.has_sequence_privilege(seqrelid, 'SELECT'),
                pg_catalog.has_sequence_privilege(seqrelid, 'USAGE')) AS may("select", usage)
WHERE s.relpersistence <> 't' AND pg_catalog.has_schema_privilege(n.oid, 'USAGE') AND NOT EXISTS (
    SELECT FROM pg_catalog.pg_depend WHERE (classid, objid, deptype) = (s.tableoid, s.oid, 'e'))"""
_NAMED = """ AND s.oid = ANY (ARRAY(
    SELECT oid FROM pg_catalog.pg_class WHERE relname = ANY (ARRAY[{}]::name[]) UNION
    SELECT sequence FROM fed JOIN pg_catalog.pg_class t ON t.oid = relation
    WHERE t.relname = ANY (ARRAY[{}]::name[])))"""


class Wanted(NamedTuple):
    """Sequences by their names, and by those of the tables that they fill. None has a schema."""

    names: frozenset[str] = frozenset()
    tables: frozenset[str] = frozenset()

    def has(self, sequence: Sequence) -> bool:
        fills = any(column.table in self.tables for column in sequence.columns)
        return fills or sequence.name in self.names


def has_own_keys(shards: Shards, options: Options, *, placed: bool) -> bool:
    """Whether equal ids in two shards' tables are meant to be different things."""
    if options.isolated is None:
        return shards.are_tenants and not placed
    return bool(options.isolated)


async def find_families(
    shards: Shards, options: Options, ask: Ask, wanted: Wanted | None = None
) -> list[Family]:
    """Those that must not overlap, with their definitions only."""
    sql = _SEQUENCES + (_NAMED.format(*map(quote.literals, wanted)) if wanted else "")
    groups = by_database(shards.by_name.values())
    found = await together(ask(group[0], sql) for group in groups)
    marks: dict[Sequence, list[Hashable]] = {}
    for group, rows in zip(groups, found, strict=True):
        tenants = {shard.schema: shard for shard in group}
        for database, schema, name, on_path, definition, privileges, columns in rows:
            shard = tenants.get(schema, group[0])
            fed = [FedColumn(*column) for column in columns or ()]
            sequence = Sequence(
                shard, database, schema, name, Privileges(*privileges), fed, *definition
            )
            # Tenants' schemas stand for one another, and for that of a whole database.
            own = schema in tenants or (on_path and None in tenants)
            home = {schema: None} if own else {}
            marks[sequence] = [(home.get(schema, schema), name)]
            marks[sequence] += ((home.get(c.schema, c.schema), c.table, c.name) for c in fed)
    families = (_family(members, shards, options) for members in _connected(marks))
    return sorted(filter(None, families), key=lambda family: _rank(family.members[0]))


async def read_positions(families: Iterable[Family], ask: Ask) -> None:
    asked = {m: m.next_sql for family in families for m in family.members}
    for member, value in (await _evaluate(asked, ask)).items():
        member.next = value


async def read_values(families: Collection[Family], ask: Ask, *, thorough: bool) -> None:
    """Of the families' columns, after their positions. Else it takes only what is cheap to see."""
    asked = {
        member: " || ".join(parts)
        for family in families
        for member in family.members
        if (parts := [*_values_sql(family, member, thorough=thorough)])
    }
    for member, values in (await _evaluate(asked, ask)).items():
        member.in_use = values or []


async def read_state(families: Collection[Family], ask: Ask, *, thorough: bool) -> None:
    """Beside writers, whose newest rows are beyond the positions that were read before them."""
    await read_positions(families, ask)
    await read_values(families, ask, thorough=thorough)
    await read_positions([family for family in families if family.behind()], ask)


def _values_sql(family: Family, member: Sequence, *, thorough: bool) -> Iterator[str]:
    members, ascends = family.members, family.sign > 0
    places = [m.start if m.next is None else m.next for m in members]
    low = min(places) if ascends else min(m.minimum for m in members)
    high = max(m.maximum for m in members) if ascends else max(places)
    for column in member.columns:
        if column.bits is None or not column.is_readable or member.cycles:
            continue
        table, name = quote.qualified(column.schema, column.table), quote.identifier(column.name)
        rows = f"FROM {table} WHERE {name} BETWEEN {low} AND {high}"
        if thorough:
            lanes = f" GROUP BY {name} % {family.stride}" if family.lanes() else ""
            value = f"pg_catalog.{'max' if ascends else 'min'}({name})::int8"
            yield f"pg_catalog.array_remove(ARRAY(SELECT {value} {rows}{lanes}), NULL)"
        elif column.is_indexed:
            order = f"ORDER BY {name} {'DESC' * ascends} LIMIT {_SAMPLED_VALUES}"
            yield f"ARRAY(SELECT {name}::int8 AS value {rows} AND {_MAY_READ_FREELY} {order})"


async def _evaluate(expressions: dict[Sequence, str], ask: Ask) -> dict[Sequence, Any]:
    """Each in its sequence's database."""
    members, by_pool = [*expressions], defaultdict[Pool, list[int]](list)
    for number, member in enumerate(members):
        by_pool[member.shard.pool].append(number)

    async def in_one(numbers: list[int]) -> list[Any]:
        rows = []
        for start in range(0, len(numbers), _EXPRESSIONS_AT_ONCE):
            parts = (
                f"SELECT pg_catalog.json_build_array({number}, {expressions[members[number]]})"
                for number in numbers[start : start + _EXPRESSIONS_AT_ONCE]
            )
            rows += await ask(members[numbers[0]].shard, " UNION ALL ".join(parts))
        return rows

    answers = await together(map(in_one, by_pool.values()))
    return {members[number]: value for rows in answers for number, value in rows}


def _connected(marks: dict[Sequence, list[Hashable]]) -> Iterator[list[Sequence]]:
    """Two belong together if they have one name, or fill one column."""
    marked = defaultdict[Hashable, list[Sequence]](list)
    for sequence, own in marks.items():
        for mark in own:
            marked[mark].append(sequence)
    while marks:
        group = [next(iter(marks))]
        for sequence in group:
            for mark in marks.pop(sequence, ()):
                group += marked.pop(mark, ())
        yield [*dict.fromkeys(group)]


def _family(found: list[Sequence], shards: Shards, options: Options) -> Family | None:
    """`found` are in the order of the shards."""
    columns = [column for member in found for column in member.columns]
    keys = {table: key for one in options.placements for table, key in one.keys.items()}

    def key_of(column: FedColumn) -> str | None:
        return keys.get(f"{column.schema}.{column.table}", keys.get(column.table))

    if columns and all(
        c.table in options.replicated or f"{c.schema}.{c.table}" in options.replicated
        for c in columns
    ):
        order = {name: number for number, name in enumerate(shards.by_name)}
        return Family([min(found, key=lambda member: order[member.shard.name])], is_copied=True)
    if has_own_keys(shards, options, placed=bool(keys)):
        return None
    # Tenants that log in as roles of their own see one database by several pools.
    seen = {_rank(member): member for member in sorted(found, key=lambda m: m.privileges)}
    fills_a_key = bool(columns) and all(key_of(column) == column.name for column in columns)
    return Family([seen[rank] for rank in sorted(seen)], fills_a_key=fills_a_key)


def _rank(sequence: Sequence) -> tuple[str, str, str]:
    return sequence.database, sequence.schema, sequence.name
