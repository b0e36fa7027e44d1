"""What one database holds: its tables, views and functions."""

import asyncio
import sys
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from asyncexec.catalog.shards import Shard
from asyncexec.postgres.errand import Errand, answers, errand, question
from asyncexec.postgres.oids import TypeNames
from asyncexec.postgres.orders import describe_collation
from asyncexec.runtime.tasks import Tasks
from asyncexec.sql.quote import identifier
from asyncexec.values.types import STRINGS, Collation, PgType

SYSTEM_SCHEMAS = ("pg_catalog", "information_schema")

# A database with this few tables is read whole, so that a new table costs no round trip later.
_FEW_TABLES = 300
_USERS_TABLES = """
FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f') AND n.nspname !~ '^pg_'
  AND n.nspname <> 'information_schema'
"""
_SETTING = f"""
SELECT pg_catalog.json_build_array(
    pg_catalog.current_schemas(false), pg_catalog.to_jsonb(d),
    ARRAY(SELECT DISTINCT c.relname {_USERS_TABLES}))
FROM pg_catalog.pg_database d WHERE d.datname = pg_catalog.current_database()
"""
_COLLATIONS = """
SELECT pg_catalog.to_jsonb(c) FROM pg_catalog.pg_collation c
WHERE c.oid IN (SELECT attcollation FROM pg_catalog.pg_attribute)
"""
# The query of a tenant's view leaves out that tenant's schema, and names every other.
_RELATIONS = f"""
SELECT pg_catalog.json_build_array(
    n.nspname, c.relname, c.reltuples,
    (SELECT pg_catalog.json_agg(pg_catalog.json_build_array(
                a.attname, a.atttypid::int8, a.atttypmod, a.attnotnull, a.attcollation::int8,
                a.attnum = ANY (k.conkey), t.typname,
                a.attnum IN (SELECT indkey[0] FROM pg_catalog.pg_index
                             WHERE indrelid = c.oid AND indisvalid AND indpred IS NULL),
                CASE WHEN t.typtype = 'e' THEN ARRAY(
                    SELECT enumlabel FROM pg_catalog.pg_enum WHERE enumtypid = t.oid
                    ORDER BY enumsortorder) END
            ) ORDER BY a.attnum)
     FROM pg_catalog.pg_attribute a JOIN pg_catalog.pg_type t ON t.oid = a.atttypid
     WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped),
    CASE WHEN r.oid IS NOT NULL AND n.nspname NOT IN {SYSTEM_SCHEMAS} THEN
        CASE WHEN pg_catalog.set_config('search_path', CASE WHEN n.nspname = ANY ($2::text[])
                  THEN pg_catalog.quote_ident(n.nspname) ELSE '' END, true) IS NOT NULL
        THEN pg_catalog.pg_get_viewdef(c.oid) END
    END,
    r.xmin::text, c.relhassubclass AND c.relkind = 'r')
FROM pg_catalog.pg_class c
JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
LEFT JOIN pg_catalog.pg_constraint k ON k.conrelid = c.oid
    AND k.contype = 'p' AND NOT k.condeferrable
LEFT JOIN pg_catalog.pg_rewrite r ON r.ev_class = c.oid AND r.ev_type = '1' AND c.relkind = 'v'
WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f', 'S') AND c.relpersistence <> 't' AND (
    c.relname = ANY ($1::name[])
    OR n.nspname NOT IN {SYSTEM_SCHEMAS} AND (SELECT count(*) <= {_FEW_TABLES} {_USERS_TABLES}))
"""
# Built-in functions are listed only if there is something to know of them.
_FUNCTIONS = f"""
SELECT pg_catalog.json_build_array(
    name, array_agg(DISTINCT nspname), aggregate, volatile, returns_set, opaque)
FROM (
    SELECT p.proname, n.nspname, p.prokind = 'a', p.provolatile = 'v', p.proretset,
           p.provolatile <> 'i' AND n.nspname NOT IN {SYSTEM_SCHEMAS} AND NOT EXISTS (
               SELECT FROM pg_catalog.pg_depend
               WHERE classid = 'pg_catalog.pg_proc'::regclass AND objid = p.oid AND deptype = 'e')
    FROM pg_catalog.pg_proc p JOIN pg_catalog.pg_namespace n ON n.oid = p.pronamespace
    WHERE n.nspname <> 'pg_catalog' OR p.prokind = 'a' OR p.provolatile = 'v' OR p.proretset
    UNION ALL
    SELECT o.oprname, n.nspname, false, false, false, false
    FROM pg_catalog.pg_operator o JOIN pg_catalog.pg_namespace n ON n.oid = o.oprnamespace
    WHERE n.nspname <> 'pg_catalog'
) AS f(name, nspname, aggregate, volatile, returns_set, opaque)
GROUP BY name, aggregate, volatile, returns_set, opaque
"""
_FUNCTION_NAMES = "SELECT pg_catalog.json_agg(DISTINCT proname) FROM pg_catalog.pg_proc"
_ENUMS = "SELECT DISTINCT typname FROM pg_catalog.pg_type WHERE typtype = 'e'"


class Attribute(NamedTuple):
    type: PgType
    declared_type: tuple[str, int]  # its name and modifier, which may be a domain's
    not_null: bool
    in_primary_key: bool
    leads_an_index: bool


@dataclass(frozen=True, eq=False)
class Relation:
    """One physical table or view."""

    schema: str
    name: str
    columns: dict[str, Attribute]
    estimated_rows: float
    view_query: str | None
    view_version: str | None
    has_children: bool  # by inheritance, so its primary key does not cover all its rows


class Function(NamedTuple):
    """Some overloads of a name, or an operator."""

    schemas: Sequence[str]
    aggregate: bool
    volatile: bool
    returns_set: bool
    opaque: bool  # a user's, which may read a table


class Database:
    def __init__(self) -> None:
        self.search_path: Sequence[str] = ()
        self.table_names: frozenset[str] = frozenset()
        self.relations: defaultdict[str, dict[str, Relation]] = defaultdict(dict)  # name, schema
        self.functions: defaultdict[str, list[Function]] = defaultdict(list)
        self.function_names: frozenset[str] = frozenset()
        self.enum_names: frozenset[str] = frozenset()
        self._asked: set[str] = set()
        self._read = False
        self._lock = asyncio.Lock()

    def knows(self, names: Collection[str]) -> bool:
        return self._read and all(name in self._asked for name in names)

    async def read(
        self, names: Collection[str], shard: Shard, tenant_schemas: Collection[str], tasks: Tasks
    ) -> None:
        """Learn of the relations with these names, in every schema."""
        async with self._lock:
            if self.knows(names):
                return
            settings = (*shard.database_settings, ("jit", "off"))
            async with errand(shard.pool, shard.name, settings, tasks) as asking:
                await self._ask(asking, names, tenant_schemas, shard.pool.types)

    async def _ask(
        self, asking: Errand, names: Collection[str], schemas: Collection[str], types: TypeNames
    ) -> None:
        setting, collations = question(_SETTING), question(_COLLATIONS)
        functions, enums = question(_FUNCTIONS), question(_ENUMS)
        function_names = question(_FUNCTION_NAMES)
        relations = question(_RELATIONS, names, schemas)  # last, since it changes the path
        await asking.ask(
            setting,
            collations,
            *([] if self._read else [functions, function_names, enums]),
            relations,
        )
        found = answers(relations)
        await asking.learn_types({column[1] for row in found for column in row[3] or ()})

        [(self.search_path, database, table_names)] = answers(setting)
        self.table_names = frozenset(table_names)
        by_oid = {
            int(row["oid"]): describe_collation(
                identifier(row["collname"]), row, database, asking.encoding
            )
            for row in answers(collations)
        }
        for schema, name, rows, columns, query, version, inherited in found:
            attributes = {row[0]: _attribute(row[1:], types, by_oid) for row in columns or ()}
            relation = Relation(schema, name, attributes, max(rows, 0), query, version, inherited)
            self.relations[name].setdefault(schema, relation)
            if schema not in SYSTEM_SCHEMAS:
                self._asked.add(name)
        self._asked.update(names)
        if not self._read:
            for name, *traits in answers(functions):
                self.functions[name].append(Function(*traits))
            self.function_names = frozenset(map(sys.intern, answers(function_names)[0]))
            self.enum_names = frozenset(name for (name,) in enums.rows)
        self._read = True


def _attribute(row: list[Any], types: TypeNames, collations: dict[int, Collation]) -> Attribute:
    oid, typmod, not_null, collation, in_key, type_name, indexed, labels = row
    pg_type = types.resolve(oid, typmod)
    if pg_type.kind in STRINGS:
        pg_type = replace(pg_type, collation=collations.get(collation, pg_type.collation))
    if labels:
        pg_type = replace(pg_type, labels=tuple(labels))
    return Attribute(pg_type, (type_name, typmod), not_null, bool(in_key), bool(indexed))
