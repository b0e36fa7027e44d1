"""The SQL that reads a database's catalog. Each row is one JSON value."""

from asyncexec.catalog import effects, fingerprints, foreign_keys, routines, views, zone_rules
from asyncexec.catalog.inserts import INSERTS
from asyncexec.config.reserved_names import OWN_SCHEMA
from asyncexec.postgres.connect.server_identity import SERVER_IDENTITY
from asyncexec.sql.facts import Fact

SYSTEM_SCHEMAS = ("pg_catalog", "information_schema")

# A database with this few tables is read whole, so that a new table costs no round trip later.
_FEW_TABLES = 300
_USERS_TABLES = """
FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f') AND n.nspname !~ '^pg_'
  AND n.nspname <> 'information_schema'
"""
DATABASE = f"""
SELECT pg_catalog.json_build_object(
    'row', pg_catalog.to_jsonb(d),
    'search_path', pg_catalog.current_schemas(false),
    'schemas', ARRAY(SELECT nspname FROM pg_catalog.pg_namespace),
    'table_names', ARRAY(
        SELECT DISTINCT c.relname {_USERS_TABLES} AND n.nspname <> '{OWN_SCHEMA}'),
    'twins', ARRAY(
        SELECT relname FROM pg_catalog.pg_class WHERE {fingerprints.RELATION_KINDS} GROUP BY 1
        HAVING count(*) > 1
           AND pg_catalog.bool_or(relnamespace = pg_catalog.to_regnamespace('public'))),
    'settings', (SELECT pg_catalog.json_object_agg(name, pg_catalog.current_setting(name))
                 FROM pg_catalog.unnest($1::text[]) AS name),
    'version', pg_catalog.current_setting('server_version_num')::int / 10000,
    'has_code_of_types', {routines.MAY_BE_OF_TYPES},
    'zone_checksum', {zone_rules.CHECKSUM},
    'address', pg_catalog.concat(
        pg_catalog.inet_server_addr(), ':', pg_catalog.current_setting('port')),
    'identity', pg_catalog.concat_ws(' ', d.oid, {SERVER_IDENTITY}),
    'lock_slots', pg_catalog.current_setting('max_locks_per_transaction')::int8 * (
        pg_catalog.current_setting('max_connections')::int
        + pg_catalog.current_setting('max_prepared_transactions')::int))
FROM pg_catalog.pg_database d WHERE d.datname = pg_catalog.current_database()
"""
COLLATIONS = """
SELECT pg_catalog.to_jsonb(c) FROM pg_catalog.pg_collation c
WHERE c.oid IN (SELECT attcollation FROM pg_catalog.pg_attribute) OR c.collprovider = 'd'
"""
# So that every shard prints a view's constants alike, and in a form that any can read back.
FOR_PRINTING = (
    ("TimeZone", "UTC"),
    ("DateStyle", "ISO"),
    ("IntervalStyle", "postgres"),
    ("extra_float_digits", "3"),
    ("bytea_output", "hex"),
    ("standard_conforming_strings", "on"),
    ("quote_all_identifiers", "off"),
)
# Neither a child by inheritance nor a row older than a NOT VALID constraint need meet NOT NULL.
_COLUMNS = f"""(
SELECT pg_catalog.json_agg(pg_catalog.json_build_array(
        a.attname, a.atttypid::int8, a.atttypmod,
        a.attnotnull AND NOT (c.relhassubclass AND c.relkind = 'r') AND NOT EXISTS (
            SELECT FROM pg_catalog.pg_constraint
            WHERE conrelid = c.oid AND contype = 'n' AND NOT convalidated AND conkey[1] = a.attnum),
        a.attcollation::int8, a.attnum = ANY (k.conkey), t.typname,
        a.attnum IN (SELECT indkey[0] FROM pg_catalog.pg_index
                     WHERE indrelid = c.oid AND indisvalid AND indpred IS NULL),
        CASE WHEN t.typtype = 'e' THEN ARRAY(
            SELECT enumlabel FROM pg_catalog.pg_enum WHERE enumtypid = t.oid
            ORDER BY enumsortorder) END,
        a.attgenerated <> '',
        a.attidentity <> '' OR a.attgenerated = '' AND coalesce(CASE WHEN a.atthasdef THEN (
            SELECT adbin FROM pg_catalog.pg_attrdef WHERE (adrelid, adnum) = (c.oid, a.attnum)
        ) ELSE t.typdefaultbin END::text ~ ':funcformat [03]|SQLVALUE|COERCEVIAIO', false),
        pg_catalog.json_build_array({fingerprints.COLUMNS.hash}, {fingerprints.NOT_NULL})
    ) ORDER BY a.attnum)
FROM pg_catalog.pg_attribute a JOIN pg_catalog.pg_type t ON t.oid = a.atttypid
WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped)"""
_ANCESTORS = """(
WITH RECURSIVE above(oid) AS (
    SELECT inhparent FROM pg_catalog.pg_inherits WHERE inhrelid = c.oid UNION
    SELECT inhparent FROM pg_catalog.pg_inherits JOIN above ON inhrelid = above.oid)
SELECT pg_catalog.json_agg((
    SELECT ARRAY[(SELECT nspname FROM pg_catalog.pg_namespace WHERE oid = relnamespace), relname]
    FROM pg_catalog.pg_class WHERE oid = above.oid)) FROM above)"""
_LOCKS = """(
WITH RECURSIVE part(oid) AS (
    SELECT c.oid UNION
    SELECT inhrelid FROM pg_catalog.pg_inherits JOIN part ON inhparent = part.oid)
SELECT ARRAY[count(*), sum((SELECT count(*) FROM pg_catalog.pg_index WHERE indrelid = part.oid))]
FROM part)"""
# Those of its children too, each with the columns that it compares plainly.
_UNIQUE_KEYS = f"""(
SELECT pg_catalog.json_object_agg(
    (SELECT relname FROM pg_catalog.pg_class WHERE oid = indexrelid), ARRAY(
    SELECT attname FROM pg_catalog.generate_series(0, indnkeyatts - 1) AS n
    JOIN pg_catalog.pg_attribute ON (attrelid, attnum) = (indrelid, indkey[n])
    WHERE NOT indisexclusion))
FROM pg_catalog.pg_index WHERE (indisunique OR indisexclusion) AND indrelid = ANY (
    c.oid || CASE WHEN c.relhassubclass THEN {fingerprints.CHILDREN.format("c.oid")} END))"""
# The query of a tenant's view leaves out that tenant's schema, and names every other.
_QUERY = f"""CASE WHEN r.oid IS NOT NULL AND n.nspname NOT IN {SYSTEM_SCHEMAS} THEN
    CASE WHEN pg_catalog.set_config('search_path', CASE WHEN n.nspname = ANY ($2::text[])
              THEN pg_catalog.quote_ident(n.nspname) ELSE '' END, true) IS NOT NULL
    THEN pg_catalog.pg_get_viewdef(c.oid) END
END"""

# Those of the user's with a subquery or a call, each with whether it applies to a SELECT.
_POLICIES = """(
SELECT pg_catalog.json_agg(pg_catalog.json_build_array(polcmd IN ('r', '*') AND filters,
    CASE WHEN pg_catalog.set_config('search_path', '', true) IS NOT NULL
    THEN pg_catalog.pg_get_expr(test, c.oid) END))
FROM pg_catalog.pg_policy,
    LATERAL (VALUES (polqual, true), (polwithcheck, false)) AS t(test, filters)
WHERE polrelid = c.oid AND test::text ~ '[{](SUBLINK |FUNCEXPR :funcid [0-9]{5})'
  AND pg_catalog.row_security_active(c.oid)
  AND EXISTS (SELECT FROM pg_catalog.unnest(polroles) AS role
              WHERE CASE role WHEN 0 THEN true ELSE pg_catalog.pg_has_role(role, 'USAGE') END))"""


def facts_of_relations(*, writable: bool) -> dict[Fact, str]:
    return fingerprints.OF_RELATIONS | (fingerprints.OF_WRITTEN_RELATIONS if writable else {})


def relations(*, writable: bool, with_parents: bool) -> str:
    """Of the names in $1. $2 has the tenants' schemas.

    The fingerprints come first: what is printed later can be newer than they are, but not older.
    """
    once = {fingerprints.QUERY: fingerprints.of_a_query("v.version")}  # it is costly to plan
    sums = ", ".join(
        f"CASE WHEN {needed} THEN {once.get(fact, fact).of('own.oid')} ELSE 0 END"
        for fact, needed in facts_of_relations(writable=writable).items()
    )
    return f"""
SELECT pg_catalog.json_build_object(
    'fingerprints', (
        SELECT pg_catalog.json_build_array({sums})
        FROM (SELECT c.oid, c.relkind, c.relhastriggers, c.relhassubclass, c.relhasrules,
                     c.relrowsecurity) AS own),
    'oid', c.oid::int8,
    'schema', n.nspname, 'name', c.relname, 'kind', c.relkind, 'rows', c.reltuples,
    'columns', {_COLUMNS}, 'ancestors', {_ANCESTORS}, 'locks', {_LOCKS},
    'query', {_QUERY},
    'view_version', CASE WHEN c.relkind = 'v' THEN v.version END,
    'has_subclass', c.relhassubclass,
    'foreign_keys', {foreign_keys.OF_A_RELATION if with_parents else "NULL"},
    'has_rules', c.relhasrules
        AND c.oid IN (SELECT ev_class FROM pg_catalog.pg_rewrite WHERE ev_type <> '1'),
    'has_policies', c.relrowsecurity,
    'viewer', CASE WHEN c.relrowsecurity THEN
        CASE WHEN pg_catalog.row_security_active(c.oid) THEN CURRENT_USER END END,
    'policies', CASE WHEN c.relrowsecurity THEN {_POLICIES} END,
    'unique_keys', {_UNIQUE_KEYS if writable and with_parents else "NULL"},
    'inserts', {INSERTS if writable else "NULL"}, 'hooks', {effects.HOOKS if writable else "NULL"})
FROM pg_catalog.pg_class c
JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
LEFT JOIN pg_catalog.pg_constraint k ON k.conrelid = c.oid
    AND k.contype = 'p' AND NOT k.condeferrable
LEFT JOIN pg_catalog.pg_rewrite r ON r.ev_class = c.oid AND r.ev_type = '1'
CROSS JOIN LATERAL (
    SELECT CASE WHEN r.oid IS NOT NULL THEN {views.VERSION} END OFFSET 0) AS v(version)
WHERE {fingerprints.RELATION_KINDS} AND c.relname IN (
    SELECT pg_catalog.unnest($1::name[]) UNION
    {f"{foreign_keys.WITH_PARENTS} UNION" if with_parents else ""}
    SELECT c.relname {_USERS_TABLES} AND (SELECT count(*) <= {_FEW_TABLES} {_USERS_TABLES}))
"""


FUNCTION_FINGERPRINTS = f"""
SELECT pg_catalog.json_build_array(proname, pg_catalog.json_object_agg(schema, fingerprint))
FROM (
    SELECT proname, (SELECT nspname FROM pg_catalog.pg_namespace n WHERE n.oid = pronamespace),
           pg_catalog.sum({fingerprints.FUNCTIONS.hash})
    FROM pg_catalog.pg_proc WHERE pronamespace <> 11 GROUP BY proname, pronamespace
) AS f(proname, schema, fingerprint)
GROUP BY proname
"""
# With the names of the types that each is made of.
TYPE_FINGERPRINTS = f"""
SELECT pg_catalog.json_build_array(
    typname, pg_catalog.json_object_agg(schema, fingerprint), pg_catalog.jsonb_agg(DISTINCT parts))
FROM (
    SELECT typname, (SELECT nspname FROM pg_catalog.pg_namespace n WHERE n.oid = t.typnamespace),
        {fingerprints.TYPES.hash}, pg_catalog.to_jsonb(ARRAY(
            SELECT typname FROM pg_catalog.pg_type WHERE oid >= 16384 AND oid = ANY (
                ARRAY[t.typelem, t.typbasetype] || ARRAY(
                    SELECT atttypid FROM pg_catalog.pg_attribute WHERE attrelid = t.typrelid))))
    FROM pg_catalog.pg_type t WHERE {fingerprints.USERS_TYPES}
) AS f(typname, schema, fingerprint, parts)
GROUP BY typname
"""
# Built-in functions are listed only if there is something to know of them.
FUNCTIONS = f"""
SELECT pg_catalog.json_build_array(
    name, array_agg(DISTINCT nspname), aggregate, volatile, returns_set, opaque, may_use_path,
    is_users)
FROM (
    SELECT p.proname, n.nspname, p.prokind = 'a', p.provolatile = 'v', p.proretset,
           p.provolatile <> 'i' AND n.nspname NOT IN {SYSTEM_SCHEMAS} AND e.objid IS NULL,
           n.nspname NOT IN {SYSTEM_SCHEMAS} AND (p.provolatile <> 'i' OR e.objid IS NULL),
           n.nspname NOT IN {SYSTEM_SCHEMAS} AND e.objid IS NULL
    FROM pg_catalog.pg_proc p JOIN pg_catalog.pg_namespace n ON n.oid = p.pronamespace
    LEFT JOIN pg_catalog.pg_depend e
        ON e.classid = 'pg_catalog.pg_proc'::regclass AND e.objid = p.oid AND e.deptype = 'e'
    WHERE n.nspname <> 'pg_catalog' OR p.prokind = 'a' OR p.provolatile = 'v' OR p.proretset
    UNION ALL
    -- Only the types would tell a user's `=` from the built-in one, so it is not held against all.
    SELECT o.oprname, n.nspname, false, false, false, is_users AND is_new AND EXISTS (
        SELECT FROM pg_catalog.pg_proc WHERE oid = o.oprcode AND provolatile <> 'i' AND oid >= 16384
    ), is_users, is_users AND is_new
    FROM pg_catalog.pg_operator o JOIN pg_catalog.pg_namespace n ON n.oid = o.oprnamespace,
        LATERAL (SELECT NOT EXISTS (
            SELECT FROM pg_catalog.pg_depend
            WHERE (classid, objid) = (o.tableoid, o.oid) AND deptype = 'e'
        ), NOT EXISTS (
            SELECT FROM pg_catalog.pg_operator WHERE oprname = o.oprname AND oprnamespace = 11
        )) AS e(is_users, is_new)
    WHERE n.nspname <> 'pg_catalog'
) AS f(name, nspname, aggregate, volatile, returns_set, opaque, may_use_path, is_users)
GROUP BY name, aggregate, volatile, returns_set, opaque, may_use_path, is_users
"""
FUNCTION_NAMES = "SELECT pg_catalog.json_agg(DISTINCT proname) FROM pg_catalog.pg_proc"
ENUMS = "SELECT DISTINCT typname FROM pg_catalog.pg_type WHERE typtype = 'e'"
