"""What an Arrow type does not say about a column, carried in its field's metadata.

A numeric, an enum and collated text all reach a user's node as strings. When the node passes the
field on, they are still sorted and summed as what they are.
"""

import json
from dataclasses import asdict
from typing import Any

import pyarrow as pa

from asyncexec.values.types import (
    UNKNOWN_COLLATION,
    Collation,
    Kind,
    PgType,
    array_of,
)

_KEY = b"asyncexec.type"
_HELD_AS_STRINGS = frozenset(
    {Kind.NUMERIC, Kind.TEXT, Kind.BPCHAR, Kind.JSON, Kind.JSONB, Kind.ENUM, Kind.OTHER}
)


def annotate(name: str, pg_type: PgType, arrow_type: pa.DataType) -> pa.Field:
    base = pg_type.element or pg_type
    collation = None if base.collation == UNKNOWN_COLLATION else base.collation
    implied = base.kind is Kind.TEXT and collation is None
    if implied or base.kind not in _HELD_AS_STRINGS | {Kind.OID}:
        return pa.field(name, arrow_type)
    description = {
        "kind": base.kind,
        "name": base.name,
        "labels": base.labels,
        "collation": collation and asdict(collation),
    }
    return pa.field(name, arrow_type, metadata={_KEY: json.dumps(description)})


def annotated_type(field: pa.Field) -> PgType | None:
    """The type that `annotate` recorded, unless the field has been cast to another since."""
    if not field.metadata or _KEY not in field.metadata:
        return None
    description: dict[str, Any] = json.loads(field.metadata[_KEY])
    collation = description["collation"]
    base = PgType(
        Kind(description["kind"]),
        description["name"],
        labels=tuple(description["labels"]),
        collation=collation and Collation(**collation),
    )
    if field.type == base.storage:
        return base
    return array_of(base) if field.type == pa.list_(base.storage) else None


def annotated_kind(field: pa.Field) -> str | None:
    try:
        return str(json.loads((field.metadata or {})[_KEY])["kind"])
    except (KeyError, TypeError, ValueError):
        return None
