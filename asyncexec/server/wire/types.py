"""Types as a client knows them: by the OIDs of its home shard."""

from __future__ import annotations

from dataclasses import dataclass

from asyncexec.sql import quote

# The OIDs below this one are the same in every database and every version.
FIRST_ASSIGNED_OID = 10_000


@dataclass(frozen=True, eq=False)
class WireType:
    """A type's OID, and what its binary form is made of.

    `form` is the name of the function that sends it, without `send`. A domain has its base's.
    `parts` are an array's element, a record's fields, a range's bound or a multirange's range.
    """

    oid: int
    schema: str | None  # None for a tenant's own, which the search path finds
    name: str
    length: int
    form: str
    parts: tuple[WireType, ...] = ()
    delimiter: str = ","  # between two of them in an array

    @property
    def sql(self) -> str:
        if self.parts and self.oid in BUILT_IN:
            return f"{self.parts[0].sql}[]"  # which the planner knows for a list of keys
        if self.schema is None:
            return quote.identifier(self.name)
        return quote.qualified(self.schema, self.name)


def _built_in() -> dict[int, WireType]:
    """The common ones, for which no shard need be asked."""
    known = {}
    for name, oid, array_oid, length in (
        *(("bool", 16, 1000, 1), ("bytea", 17, 1001, -1), ("char", 18, 1002, 1)),
        *(("name", 19, 1003, 64), ("int8", 20, 1016, 8), ("int2", 21, 1005, 2)),
        *(("int4", 23, 1007, 4), ("text", 25, 1009, -1), ("oid", 26, 1028, 4)),
        *(("json", 114, 199, -1), ("float4", 700, 1021, 4), ("float8", 701, 1022, 8)),
        *(("inet", 869, 1041, -1), ("bpchar", 1042, 1014, -1), ("varchar", 1043, 1015, -1)),
        *(("date", 1082, 1182, 4), ("time", 1083, 1183, 8), ("timestamp", 1114, 1115, 8)),
        *(("timestamptz", 1184, 1185, 8), ("interval", 1186, 1187, 16)),
        *(("numeric", 1700, 1231, -1), ("regclass", 2205, 2210, 4), ("record", 2249, 2287, -1)),
        *(("uuid", 2950, 2951, 16), ("jsonb", 3802, 3807, -1)),
        *(("unknown", 705, 0, -2), ("void", 2278, 0, 4)),
    ):
        known[oid] = item = WireType(oid, "pg_catalog", name, length, name)
        if array_oid:
            known[array_oid] = WireType(array_oid, "pg_catalog", f"_{name}", -1, "array", (item,))
    return known


BUILT_IN = _built_in()
TEXT, UNKNOWN, RECORD = BUILT_IN[25], BUILT_IN[705], BUILT_IN[2249]
ARRAY_OF = {array.parts[0].oid: array for array in BUILT_IN.values() if array.parts}
