"""A table's foreign keys. They are read only for placements, and for `isolated="joins"`."""

from typing import Any, NamedTuple

from asyncexec.sql.facts import Fact, hash_of

FACT = Fact(
    "pg_catalog.pg_constraint",
    "conrelid IN ({}) AND contype = 'f'",
    hash_of("conkey, confrelid, confkey, convalidated"),
)
_NAMES = """ARRAY(
    SELECT attname FROM pg_catalog.unnest(f.{0}key) WITH ORDINALITY AS k(number, place)
    JOIN pg_catalog.pg_attribute ON (attrelid, attnum) = (f.{0}relid, number) ORDER BY place)"""
# Of the row `c` of pg_class. Leaves out the copies of a key that refer to its parent's partitions,
# and a key with a PERIOD, whose rows may have several parents.
OF_A_RELATION = f"""CASE WHEN c.relhastriggers OR c.relkind = 'p' THEN pg_catalog.json_build_array(
    {FACT.of("c.oid")}, ARRAY(
        SELECT pg_catalog.json_build_array(
            {_NAMES.format("con")},
            (SELECT nspname FROM pg_catalog.pg_namespace
             WHERE oid = p.relnamespace AND oid <> c.relnamespace),
            p.relname, {_NAMES.format("conf")}, f.convalidated)
        FROM pg_catalog.pg_constraint f JOIN pg_catalog.pg_class p ON p.oid = f.confrelid
        WHERE f.conrelid = c.oid AND f.contype = 'f'
          AND (SELECT NOT indisexclusion FROM pg_catalog.pg_index WHERE indexrelid = f.conindid)
          AND NOT EXISTS (SELECT FROM pg_catalog.pg_constraint
                          WHERE oid = f.conparentid AND conrelid = c.oid)
        ORDER BY f.conname)) END"""
# The names in $1, with those of all the tables that they refer to, directly or not.
WITH_PARENTS = """(
WITH RECURSIVE above(oid) AS (
    SELECT oid FROM pg_catalog.pg_class WHERE relname = ANY ($1::name[]) UNION
    SELECT confrelid FROM pg_catalog.pg_constraint JOIN above ON conrelid = above.oid)
SELECT relname FROM pg_catalog.pg_class JOIN above USING (oid))"""


class ForeignKey(NamedTuple):
    """It is equal on shards that have the same key, whatever they call it."""

    columns: tuple[str, ...]
    schema: str | None  # of the parent, unless that is the table's own
    parent: str
    referenced: tuple[str, ...]


class ForeignKeys(NamedTuple):
    """Those of one relation."""

    declared: tuple[ForeignKey, ...] = ()
    valid: frozenset[ForeignKey] = frozenset()  # those that the older rows meet too
    fingerprint: int = 0


def read_foreign_keys(value: list[Any] | None) -> ForeignKeys:
    """From the value of `OF_A_RELATION`."""
    fingerprint, rows = value or (0, ())
    found = [
        (ForeignKey((*columns,), schema, parent, (*referenced,)), valid)
        for columns, schema, parent, referenced, valid in rows
    ]
    declared = tuple(dict.fromkeys(key for key, _ in found))
    return ForeignKeys(declared, frozenset(key for key, valid in found if valid), fingerprint)
