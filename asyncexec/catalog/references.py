"""The foreign keys between some tables, which decide in what order they can be written."""

from typing import NamedTuple

# Of the names in $1. A delete reaches a key's parent through cascades too, whatever its columns.
BETWEEN = """
WITH RECURSIVE reached(top, oid) AS (
    SELECT relname, oid FROM pg_catalog.pg_class WHERE relname = ANY ($1::text[]::name[]) UNION
    SELECT top, conrelid FROM pg_catalog.pg_constraint JOIN reached ON confrelid = reached.oid
    WHERE confdeltype = 'c')
SELECT DISTINCT pg_catalog.jsonb_build_array(
    child.relname,
    ARRAY(SELECT attname FROM pg_catalog.pg_attribute
          WHERE attrelid = conrelid AND attnum = ANY (conkey)),
    top,
    ARRAY(SELECT attname FROM pg_catalog.pg_attribute
          WHERE attrelid = confrelid AND attnum = ANY (confkey) AND parent.relname = top),
    condeferred,
    confdeltype IN ('c', 'n', 'd'),
    confupdtype IN ('c', 'n', 'd'))::text
FROM reached JOIN pg_catalog.pg_constraint ON confrelid = reached.oid
JOIN pg_catalog.pg_class parent ON parent.oid = confrelid
JOIN pg_catalog.pg_class child ON child.oid = conrelid
WHERE child.relname = ANY ($1::text[]::name[])
"""


class Reference(NamedTuple):
    """A row of `BETWEEN`."""

    child: str
    columns: list[str]
    parent: str
    referenced: list[str]  # none, if only a cascade from `parent` reaches the table that has them
    deferred: bool
    acts_on_delete: bool
    acts_on_update: bool
