"""What would make a row's move to another shard, a DELETE and an INSERT, differ from an UPDATE."""

from collections.abc import Iterable

from asyncexec.catalog.database import Relation
from asyncexec.sql import quote

_FAMILY = """
WITH RECURSIVE own(oid) AS (SELECT {table}::pg_catalog.regclass::pg_catalog.oid),
family(oid) AS (
    TABLE own UNION
    SELECT inhrelid FROM pg_catalog.pg_inherits JOIN family ON inhparent = family.oid)"""
# A foreign key with no action fails the DELETE by itself, if a row refers to one that moves.
# A trigger's type has a bit for each of INSERT, DELETE and UPDATE. Policies are alike for all three
# if each is FOR ALL, with one test.
_OBSTACLES = f"""{_FAMILY}
SELECT pg_catalog.format('the foreign key "%s" would act on its deletion', conname)
FROM pg_catalog.pg_constraint WHERE confrelid IN (TABLE family) AND contype = 'f'
  AND confdeltype NOT IN ('a', 'r')
UNION ALL
SELECT pg_catalog.format('its table has the trigger "%s"', tgname) FROM pg_catalog.pg_trigger
WHERE tgrelid IN (TABLE family) AND NOT tgisinternal AND tgenabled <> 'D' AND tgtype & 28 <> 0
UNION ALL
SELECT pg_catalog.format('its table has the rule "%s"', rulename) FROM pg_catalog.pg_rewrite
WHERE ev_class = (TABLE own)
UNION ALL
SELECT pg_catalog.format('the policy "%s" tells an update from a move', polname)
FROM pg_catalog.pg_policy
WHERE polrelid = (TABLE own) AND pg_catalog.row_security_active(polrelid) AND (
    polcmd <> '*' OR polqual IS NULL
    OR pg_catalog.pg_get_expr(polqual, polrelid) <> pg_catalog.pg_get_expr(polwithcheck, polrelid))
UNION ALL
SELECT 'other tables inherit from its table' FROM pg_catalog.pg_class
WHERE oid = (TABLE own) AND relkind = 'r' AND (SELECT pg_catalog.count(*) > 1 FROM family)
UNION ALL
SELECT pg_catalog.format('that needs the %s privilege on its table', privilege)
FROM own, pg_catalog.unnest(ARRAY['SELECT', 'INSERT', 'DELETE']) AS privilege
WHERE NOT pg_catalog.has_table_privilege(oid, privilege)
UNION ALL
SELECT pg_catalog.format('that needs the UPDATE privilege on "%s"', name)
FROM own, pg_catalog.unnest(ARRAY[{{assigned}}]) AS name
WHERE NOT pg_catalog.has_column_privilege(oid, name, 'UPDATE')
LIMIT 1"""
# The exception puts each constraint's mode back, and its checks too.
_DEFERRED_CHECKS = f"""DECLARE name text; BEGIN
FOR name IN {_FAMILY}
    SELECT pg_catalog.format('%s.%I', connamespace::pg_catalog.regnamespace, conname)
    FROM pg_catalog.pg_constraint WHERE confrelid IN (TABLE family) AND condeferrable
LOOP
    EXECUTE 'SET CONSTRAINTS ' || name || ' IMMEDIATE';
END LOOP;
RAISE EXCEPTION '';
EXCEPTION WHEN raise_exception THEN END"""


def obstacles_sql(relation: Relation, assigned: Iterable[str]) -> str:
    """It gives a reason if there is one. A move asks as it runs, so no plan assumes the answer."""
    return _about(relation, _OBSTACLES, assigned=quote.literals(assigned))


def deferred_checks_sql(relation: Relation) -> str:
    """It fails now if a deferred foreign key to the table would fail the commit."""
    return f"DO {quote.literal(_about(relation, _DEFERRED_CHECKS))}"


def _about(relation: Relation, sql: str, **more: str) -> str:
    table = quote.literal(quote.qualified(relation.schema, relation.name))
    return " ".join(sql.split()).format(table=table, **more)
