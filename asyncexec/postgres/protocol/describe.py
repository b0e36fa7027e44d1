"""Asks what a row description leaves out: the meaning of types, collations and enum labels.

The last two travel in the same request as the statement.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from asyncexec.postgres.codec.collations import describe_collation
from asyncexec.postgres.codec.oids import TypeNames
from asyncexec.postgres.protocol import messages
from asyncexec.postgres.protocol.pipeline import Step
from asyncexec.postgres.protocol.statement import PreparedStatement
from asyncexec.values.types import Collation, Column, Columns, array_of

_TYPES = """
WITH RECURSIVE wanted(oid) AS (
    SELECT pg_catalog.unnest($1::pg_catalog.oid[])
    UNION
    SELECT CASE t.typtype WHEN 'd' THEN t.typbasetype ELSE t.typelem END
    FROM wanted w JOIN pg_catalog.pg_type t ON t.oid = w.oid
)
SELECT t.oid, t.typname, t.typtype, t.typbasetype, t.typtypmod, e.oid, n.nspname
FROM wanted w
JOIN pg_catalog.pg_type t ON t.oid = w.oid
JOIN pg_catalog.pg_namespace n ON n.oid = t.typnamespace
LEFT JOIN pg_catalog.pg_type e ON e.oid = t.typelem AND e.typarray = t.oid
"""
# The statement is neither run nor planned, since the server sees first that no row of it is wanted.
# Planning would call its stable functions. The catalogs are read as JSON because their columns are
# named differently in each version. Each OFFSET keeps a subquery from being merged.
_COLLATIONS = """
SELECT k.position, k.name, pg_catalog.to_jsonb(c), pg_catalog.to_jsonb(d)
FROM (SELECT) AS nothing LEFT JOIN (SELECT * FROM (SELECT * FROM ({sql}
) AS q({columns}) OFFSET 0) AS q WHERE false OFFSET 0) AS q ON false
CROSS JOIN LATERAL (VALUES {values}) AS k(position, name)
JOIN pg_catalog.pg_collation c ON c.oid = pg_catalog.to_regcollation(k.name)
JOIN pg_catalog.pg_database d ON d.datname = pg_catalog.current_database()
"""
_LABELS = """
SELECT enumtypid, enumlabel FROM pg_catalog.pg_enum
WHERE enumtypid = ANY ($1::pg_catalog.oid[]) ORDER BY enumsortorder
"""


def ask_types(types: TypeNames, oids: Iterable[int]) -> Step | None:
    """For those that are not yet known. Give its rows to `types.learn`."""
    unknown = types.unknown(oids)
    return Step(messages.command(_TYPES, [_oid_array(unknown)])) if unknown else None


def ask_collations(
    subquery: str, width: int, positions: Iterable[int], parameter_oids: Sequence[int] = ()
) -> Step:
    # Any type can be cast to text, which keeps its collation if it has one.
    sql = _COLLATIONS.format(
        sql=subquery,
        columns=", ".join(f"c{i}" for i in range(width)),
        values=", ".join(f"({i}, pg_catalog.pg_collation_for(q.c{i}::text))" for i in positions),
    )
    return Step(messages.command(sql, [None] * len(parameter_oids), parameter_oids))


def read_collations(answer: Step, encoding: str) -> dict[int, Collation]:
    return {
        int(position): describe_collation(name, json.loads(row), json.loads(database), encoding)
        for position, name, row, database in answer.rows
    }


def with_collations(columns: Columns, answer: Step, encoding: str) -> Columns:
    found = read_collations(answer, encoding)
    return tuple(
        Column(name, replace(pg_type, collation=found[i]) if i in found else pg_type)
        for i, (name, pg_type) in enumerate(columns)
    )


def ask_labels(statement: PreparedStatement) -> Step:
    """Asked on every run, since adding a label invalidates no prepared statement."""
    return Step(messages.command(_LABELS, [_oid_array(set(statement.enum_oids.values()))]))


def with_labels(statement: PreparedStatement, answer: Step) -> Columns:
    labels: defaultdict[int, list[str]] = defaultdict(list)
    for oid, label in answer.rows:
        labels[int(oid)].append(label)
    result = list(statement.columns)
    for position, oid in statement.enum_oids.items():
        name, pg_type = result[position]
        enum = replace(pg_type.element or pg_type, labels=tuple(labels[oid]))
        result[position] = Column(name, enum if pg_type.element is None else array_of(enum))
    return tuple(result)


def _oid_array(oids: Iterable[int]) -> bytes:
    return b"{%b}" % b",".join(b"%d" % oid for oid in oids)
