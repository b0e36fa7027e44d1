"""Fingerprints of what the catalog says, by which a server can tell that a plan is out of date.

Each is a sum of hashes over some rows of a system catalog. Sums add up, so one number stands for a
thousand tenants. They hash what a plan can depend on, and not a row's version, so VACUUM, TRUNCATE
or a plain index changes none.
"""

from __future__ import annotations

from asyncexec.catalog import views
from asyncexec.sql.facts import Fact, hash_of

RELATION_KINDS = "relkind IN ('r', 'p', 'v', 'm', 'f', 'S') AND relpersistence <> 't'"


def _unquoted(text: str) -> str:
    """So that `quote_all_identifiers` makes no difference."""
    return f"pg_catalog.replace({text}::text, '\"', '')"


_TRAITS = ("relkind", "relispartition", "relhassubclass", "relrowsecurity")
_TRIGGER = hash_of(
    "tgtype, tgfoid, tgnargs, tgattr, tgdeferrable, tginitdeferred, tgconstrrelid",
    "pg_catalog.md5(tgargs), tgqual::text",
    "(SELECT xmin FROM pg_catalog.pg_proc WHERE oid = tgfoid)",
)

# Of names, in every schema: which relations have them.
NAMESAKES = Fact(
    "pg_catalog.pg_class",
    f"relname IN ({{}}) AND {RELATION_KINDS}",
    hash_of("relname", _unquoted("relnamespace::pg_catalog.regnamespace"), *_TRAITS),
)
# The rest are of relations, unless they say otherwise.
NAMESAKE = NAMESAKES._replace(where="oid IN ({})")  # its share of the above
KIND = Fact("pg_catalog.pg_class", "oid IN ({})", hash_of(*_TRAITS))
COLUMNS = Fact(
    "pg_catalog.pg_attribute",
    "attrelid IN ({}) AND attnum > 0 AND NOT attisdropped",
    hash_of("attnum, attname, atttypid, atttypmod, attcollation, attgenerated, attidentity"),
)
NAMED_COLUMNS = COLUMNS._replace(where="attrelid IN ({}) AND attname IN ({}) AND attnum > 0")
NOT_NULL = "attnum * attnotnull::int"  # to be added to a column's hash
# Primary keys, and from PostgreSQL 18 a NOT NULL that older rows need not meet.
KEYS = Fact(
    "pg_catalog.pg_constraint",
    "conrelid IN ({}) AND (contype = 'p' OR contype = 'n' AND NOT convalidated)",
    hash_of("contype, conkey, condeferrable"),
)
PARENTS = Fact("pg_catalog.pg_inherits", "inhrelid IN ({})", hash_of("inhparent"))
POLICIES = Fact("pg_catalog.pg_policy", "polrelid IN ({})", hash_of("oid, xmin"))


_IDENTITY = "(pg_catalog.pg_identify_object(refclassid, refobjid, refobjsubid)).identity"


def of_a_query(version: str) -> Fact:
    """A view's query is printed with the present names of what it uses."""
    return Fact(
        "pg_catalog.pg_class c JOIN pg_catalog.pg_rewrite r ON r.ev_class = c.oid",
        "c.oid IN ({}) AND r.ev_type = '1'",
        hash_of(
            version,
            Fact(
                "pg_catalog.pg_depend",
                "(classid, objid) = (r.tableoid, r.oid)",
                hash_of(
                    "refobjid, refobjsubid",
                    _unquoted(_IDENTITY),
                ),
            ).of(),
        ),
    )


QUERY = of_a_query(views.VERSION)
DEFAULTS = Fact("pg_catalog.pg_attrdef", "adrelid IN ({})", hash_of("adnum, oid"))
# Foreign keys and deferrable constraints are triggers too.
TRIGGERS = Fact("pg_catalog.pg_trigger", "tgrelid IN ({})", _TRIGGER)
CHILDREN = """ARRAY(WITH RECURSIVE child(oid) AS (
    SELECT inhrelid FROM pg_catalog.pg_inherits WHERE inhparent IN ({}) UNION ALL
    SELECT inhrelid FROM pg_catalog.pg_inherits JOIN child ON inhparent = child.oid
) TABLE child)"""
CHILDRENS_TRIGGERS = TRIGGERS._replace(where=f"tgrelid = ANY ({CHILDREN})")
_IS_UNIQUE = "(indisunique OR indisexclusion) AND indisready"
UNIQUE = Fact("pg_catalog.pg_index", f"indrelid IN ({{}}) AND {_IS_UNIQUE}", hash_of("indexrelid"))
CHILDRENS_UNIQUE = UNIQUE._replace(where=f"indrelid = ANY ({CHILDREN}) AND {_IS_UNIQUE}")
RULES = Fact("pg_catalog.pg_rewrite", "ev_class IN ({})", hash_of("oid, ev_type"))
# The user's functions in its defaults, constraints and triggers' conditions.
CALLS = Fact(
    """(SELECT tableoid, oid, adrelid FROM pg_catalog.pg_attrdef UNION ALL
        SELECT tableoid, oid, conrelid FROM pg_catalog.pg_constraint UNION ALL
        SELECT tableoid, oid, tgrelid FROM pg_catalog.pg_trigger WHERE tgqual IS NOT NULL
    ) AS o(class, id, relation)
    JOIN pg_catalog.pg_depend d ON (d.classid, d.objid) = (o.class, o.id)
    JOIN pg_catalog.pg_proc p ON (d.refclassid, d.refobjid) = (p.tableoid, p.oid)""",
    "o.relation IN ({})",
    hash_of("p.oid, p.xmin"),
)
# Of names: the user's types that have them, but not tables' rows or arrays of those.
USERS_TYPES = """t.oid >= 16384 AND NOT EXISTS (
    SELECT FROM pg_catalog.pg_class WHERE relkind <> 'c' AND oid = CASE t.typelem
        WHEN 0 THEN t.typrelid ELSE (SELECT typrelid FROM pg_catalog.pg_type WHERE oid = t.typelem)
    END)"""
TYPES = Fact(
    "pg_catalog.pg_type t",
    f"typname IN ({{}}) AND {USERS_TYPES}",
    hash_of(
        "t.oid, t.xmin",
        Fact("pg_catalog.pg_enum", "enumtypid = t.oid", hash_of("oid, enumlabel")).of(),
        COLUMNS.of("t.typrelid"),
    ),
)
TYPES_IN_SCHEMAS = TYPES._replace(where=f"{TYPES.where} AND typnamespace IN ({{}})")
# Of names: the functions that have them and are not built in.
FUNCTIONS = Fact(
    "pg_catalog.pg_proc",
    "proname IN ({}) AND pronamespace <> 11",
    hash_of("oid, xmin"),
)
FUNCTIONS_IN_SCHEMAS = FUNCTIONS._replace(where=f"{FUNCTIONS.where} AND pronamespace IN ({{}})")
# Of a function's name with its schema.
RIVAL = Fact("", "pg_catalog.to_regproc({}) IS NOT NULL", "")
# Of names.
SCHEMAS = Fact("pg_catalog.pg_namespace", "nspname IN ({})", "1")
# Of LIKE patterns.

# A snapshot may show an old catalog. These functions ask the server's cache, which is always new.
COLUMN_HAS_CHANGED = """xmax::text <> '0' AND (
    (pg_catalog.pg_identify_object_as_address(1259, attrelid, attnum)).object_names[3]
        IS DISTINCT FROM attname::text
    OR (SELECT relfilenode <> pg_catalog.pg_relation_filenode(oid) FROM pg_catalog.pg_class
        WHERE oid = attrelid))"""
HAS_A_NEW_COLUMN = """xmax::text <> '0' AND EXISTS (
    SELECT FROM pg_catalog.generate_series(relnatts + 1, 1600) AS number
    WHERE pg_catalog.has_column_privilege(oid, number::int2, 'SELECT') IS NOT NULL)"""

# Those that are read with each relation, and for which relations `own`. For the others they are 0.
OF_RELATIONS = {
    NAMESAKE: "true",
    KIND: "true",
    KEYS: "true",
    PARENTS: "true",
    POLICIES: "own.relrowsecurity",
    QUERY: "own.relkind IN ('v', 'm')",
}
OF_WRITTEN_RELATIONS = {
    DEFAULTS: "true",
    TRIGGERS: "own.relhastriggers",
    CHILDRENS_TRIGGERS: "own.relhassubclass",
    RULES: "own.relhasrules",
    CALLS: "true",
    UNIQUE: "true",
    CHILDRENS_UNIQUE: "own.relhassubclass",
}
