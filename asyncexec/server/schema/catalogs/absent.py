"""Tables that the home database lacks: those of other shards, and those that are files."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from asyncexec.config.reserved_names import OWN_SCHEMA
from asyncexec.planner.logical.type_names import type_sql
from asyncexec.server.schema.tenants import is_a_tenants_schema
from asyncexec.session.context import StatementContext
from asyncexec.session.preflight import ask
from asyncexec.session.tenant_names import is_a_tenant
from asyncexec.topology.shard import Shard
from asyncexec.values.types import STRINGS, Kind, PgType

Row = dict[str, Any]

DEFAULT_COLLATION = 100
_HEAP = 2

_COLUMNS = """ARRAY(
    SELECT pg_catalog.to_jsonb(a) - ARRAY['attacl', 'attmissingval']
        || pg_catalog.jsonb_build_object(
            'type', (SELECT CASE WHEN typnamespace = 11 OR place IS NOT NULL THEN ''
                                 ELSE typnamespace::pg_catalog.regnamespace || '.' END
                            || pg_catalog.quote_ident(typname)
                     FROM pg_catalog.pg_type t LEFT JOIN schemas n ON n.oid = typnamespace
                     WHERE t.oid = atttypid),
            'default', (SELECT pg_catalog.pg_get_expr(adbin, adrelid) FROM pg_catalog.pg_attrdef
                        WHERE (adrelid, adnum) = (attrelid, attnum)),
            'comment', pg_catalog.col_description(attrelid, attnum))
    FROM pg_catalog.pg_attribute a WHERE attrelid = {} AND attnum > 0 AND NOT attisdropped)"""
# $1 are the tenants to look at, and $2 all the schemas that are not the client's or not shown under
# their own names. $3 has the schema in which tenants' tables are shown, if any, and $4 the tables
# that are known. Each catalog row comes with what the catalog's functions say of it.
_TABLES = f"""
WITH known AS (SELECT one::jsonb ->> 0 AS schema, one::jsonb ->> 1 AS name
               FROM pg_catalog.unnest($4::text[]) AS one),
schemas AS MATERIALIZED (
    SELECT oid, nspname, place, CASE WHEN place IS NULL THEN nspname::text
                                     ELSE coalesce(($3::text[])[1], nspname) END AS shown
    FROM pg_catalog.pg_namespace
    LEFT JOIN pg_catalog.unnest($1::text[]) WITH ORDINALITY AS t(name, place)
        ON name = nspname::text
    WHERE nspname !~ '^pg_' AND nspname <> 'information_schema'
      AND (place IS NOT NULL OR nspname::text NOT IN (SELECT pg_catalog.unnest($2::text[])))),
absent AS MATERIALIZED (
    SELECT DISTINCT ON (shown, relname) c.oid, shown
    FROM pg_catalog.pg_class c JOIN schemas n ON n.oid = relnamespace
    WHERE relkind IN ('r', 'p', 'v', 'm', 'f')
      AND (shown, relname::text) NOT IN (SELECT schema, name FROM known)
    ORDER BY shown, relname, place)
SELECT pg_catalog.json_build_array(
    shown, relname, pg_catalog.pg_get_userbyid(relowner),
    pg_catalog.to_jsonb(c) - ARRAY['relacl', 'relpartbound'],
    ARRAY(SELECT name FROM pg_catalog.unnest(
              '{{SELECT,INSERT,UPDATE,DELETE,TRUNCATE,REFERENCES,TRIGGER}}'::text[]) AS name
          WHERE pg_catalog.has_table_privilege(c.oid, name)),
    {_COLUMNS.format("c.oid")},
    ARRAY(SELECT pg_catalog.to_jsonb(i) - ARRAY['indexprs', 'indpred']
                 || pg_catalog.jsonb_build_object(
            'class', pg_catalog.to_jsonb(ic), 'columns', {_COLUMNS.format("ic.oid")},
            'definitions', ARRAY(
                SELECT pg_catalog.pg_get_indexdef(indexrelid, n, true)
                FROM pg_catalog.generate_series(0, indnatts) AS n))
          FROM pg_catalog.pg_index i JOIN pg_catalog.pg_class ic ON ic.oid = indexrelid
          WHERE indrelid = c.oid),
    ARRAY(SELECT pg_catalog.to_jsonb(k) - 'conbin' || pg_catalog.jsonb_build_object(
            'definition', pg_catalog.pg_get_constraintdef(k.oid, true),
            'references', (SELECT ARRAY[n.shown, f.relname::text] FROM pg_catalog.pg_class f
                           JOIN schemas n ON n.oid = f.relnamespace WHERE f.oid = confrelid))
          FROM pg_catalog.pg_constraint k WHERE conrelid = c.oid),
    pg_catalog.obj_description(c.oid, 'pg_class'),
    CASE WHEN relkind IN ('v', 'm') THEN pg_catalog.pg_get_viewdef(c.oid, true) END)
FROM absent JOIN pg_catalog.pg_class c ON c.oid = absent.oid"""


class AbsentTable(NamedTuple):
    """Its rows of the catalogs, whose OIDs are not yet those of the home database."""

    schema: str
    name: str
    owner: str
    relation: Row
    privileges: Sequence[str]  # of the user
    columns: Sequence[Row]
    indexes: Sequence[Row] = ()
    constraints: Sequence[Row] = ()
    comment: str | None = None
    query: str | None = None

    @property
    def types(self) -> list[str]:
        lists = [self.columns, *(index["columns"] for index in self.indexes)]
        return [column["type"] for columns in lists for column in columns]


async def describe_absent_tables(
    context: StatementContext,
    group: Sequence[Shard],
    present: Collection[tuple[str, str]],
    *,
    merges: bool,
) -> list[AbsentTable]:
    """Those that the shards of one database have, other than the ones that are `present`."""
    first = group[0]
    tenants = [shard.schema or "" for shard in group if is_a_tenant(shard)]
    lists = tenants, [*first.tenants, OWN_SCHEMA], ["public"] * merges, [*map(json.dumps, present)]
    found = (AbsentTable(*row) for row in await ask(context, first, _TABLES, *lists, own_path=True))
    return [
        table
        for table in found
        if table.schema in tenants or not is_a_tenants_schema(context.shards, first, table.schema)
    ]


def file_table(schema: str, name: str, columns: Mapping[str, PgType]) -> AbsentTable:
    relation = dict.fromkeys(("relhasindex", "relisshared", "relispartition"), False) | {
        "relname": name,
        "relkind": "r",
        "relam": _HEAP,
        "relpersistence": "p",
        "relreplident": "d",
        "relispopulated": True,
        "relnatts": len(columns),
        "relchecks": 0,
        "relpages": 0,
        "reltuples": -1,
    }
    rows = [_file_column(n, *column) for n, column in enumerate(columns.items(), 1)]
    return AbsentTable(schema, name, "", relation, ["SELECT"], rows)


def _file_column(number: int, name: str, pg_type: PgType) -> Row:
    item = pg_type.element or pg_type
    modifier = -1 if item.precision is None else ((item.precision << 16) | (item.scale or 0)) + 4
    return dict.fromkeys(("attnotnull", "atthasdef", "attisdropped"), False) | {
        "attname": name,
        "attnum": number,
        "type": "text" if item.kind is Kind.ARROW else type_sql(pg_type),
        "atttypmod": modifier,
        "attndims": int(pg_type.element is not None),
        "attstattarget": -1,
        "attcompression": "",
        "attidentity": "",
        "attgenerated": "",
        "attislocal": True,
        "attinhcount": 0,
        "attcollation": DEFAULT_COLLATION if item.kind in STRINGS else 0,
    }
