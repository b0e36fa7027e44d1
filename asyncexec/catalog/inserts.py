"""What a table does with new rows: its defaults, and whether it can tell statements apart."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

# Of the row `c` of pg_class. With no relation given, pg_get_expr waits for no lock.
INSERTS = """pg_catalog.json_build_array(
    (SELECT pg_catalog.json_object_agg(a.attname, pg_catalog.json_build_array(
        CASE WHEN pg_catalog.set_config('search_path', '', true) IS NULL THEN NULL
             WHEN a.attidentity = ''
             THEN pg_catalog.pg_get_expr(coalesce(d.adbin, t.typdefaultbin), 0)
             ELSE (SELECT pg_catalog.format('nextval(%L)', objid::pg_catalog.regclass)
                   FROM pg_catalog.pg_depend
                   WHERE classid = c.tableoid AND deptype = 'i' AND refclassid = c.tableoid
                     AND refobjid = c.oid AND refobjsubid = a.attnum) END,
        pg_catalog.has_column_privilege(c.oid, a.attnum, 'INSERT'), a.attidentity <> ''))
     FROM pg_catalog.pg_attribute a
     JOIN pg_catalog.pg_type t ON t.oid = a.atttypid
     LEFT JOIN pg_catalog.pg_attrdef d ON (d.adrelid, d.adnum) = (c.oid, a.attnum)
     WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped AND a.attgenerated = ''
       AND (a.atthasdef OR a.attidentity <> '' OR t.typdefaultbin IS NOT NULL)),
    c.relkind = 'v' OR (c.relhastriggers OR c.relkind = 'p') AND EXISTS (
        WITH RECURSIVE part(oid) AS (
            SELECT c.oid UNION ALL
            SELECT inhrelid FROM pg_catalog.pg_inherits JOIN part ON inhparent = part.oid)
        SELECT FROM part JOIN pg_catalog.pg_trigger g ON g.tgrelid = part.oid
        -- On INSERT, but not BEFORE each row, and not a foreign key to another table.
        WHERE g.tgtype & 4 = 4 AND g.tgtype & 3 <> 3 AND NOT g.tginitdeferred AND (
            NOT g.tgisinternal OR g.tgconstrrelid = 0 OR g.tgconstrrelid IN (TABLE part)
            OR g.tgconstrrelid = pg_catalog.pg_partition_root(c.oid))),
    CASE WHEN c.relchecks > 0 THEN ARRAY(
        SELECT CASE WHEN pg_catalog.set_config('search_path', '', true) IS NOT NULL
            THEN pg_catalog.pg_get_expr(conbin, conrelid) END
        FROM pg_catalog.pg_constraint k WHERE conrelid = c.oid AND contype = 'c' AND EXISTS (
            SELECT FROM pg_catalog.pg_depend WHERE (classid, objid) = (k.tableoid, k.oid)
                AND refclassid = 'pg_catalog.pg_proc'::pg_catalog.regclass)) END)"""


class Default(NamedTuple):
    """A column's default, or else its domain's."""

    sql: str  # with the schema of every name that is not built in
    may_insert: bool  # the user may name the column in an INSERT
    is_identity: bool


class Inserts(NamedTuple):
    """What a table does with new rows.

    `sees_statements` says that a trigger or a constraint acts at a statement's start or end.
    """

    defaults: Mapping[str, Default] = MappingProxyType({})
    sees_statements: bool = False
    checks: Sequence[str] = ()  # those that call a function which is not built in


def read_inserts(row: list[Any]) -> Inserts:
    """From the value of `INSERTS`."""
    defaults, sees_statements, checks = row
    found = {name: Default(*default) for name, default in (defaults or {}).items() if default[0]}
    return Inserts(found, sees_statements, checks or ())
