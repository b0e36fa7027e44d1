"""Has a server read the shard keys that only it can, such as a time with no zone."""

from collections.abc import Sequence

import pyarrow as pa

from asyncexec.kernels import parsing
from asyncexec.kernels.conversion import Target
from asyncexec.nodes.base import Node, walk
from asyncexec.nodes.writes.distribute import Distribute
from asyncexec.nodes.writes.load import Load
from asyncexec.server.wire.binary.converter import Converter
from asyncexec.server.wire.signature import ResultColumn
from asyncexec.values.types import FLOATS, INTEGERS, MOMENTS, NUMERICS, Kind

_SPELLED = frozenset({*INTEGERS, *FLOATS, *NUMERICS, *MOMENTS, Kind.BOOL, Kind.UUID, Kind.BYTEA})


def key_of(plan: Node) -> Target | None:
    routers = (node.router for node in walk(plan) if isinstance(node, Load | Distribute))
    return next((router.key for router in routers if router and router.key), None)


async def with_plain_keys(
    rows: pa.Table, key: Target, columns: Sequence[ResultColumn], converter: Converter
) -> pa.Table:
    """In the one spelling by which a row can be routed."""
    if key.type.kind not in _SPELLED or (position := rows.schema.get_field_index(key.name)) < 0:
        return rows
    texts, of = rows[position].combine_chunks(), columns[position].type
    if texts.type != pa.string() or parsing.parse(texts, key.type, in_utc=key.in_utc) is not None:
        return rows
    values = await converter.read_by_a_server(texts.to_pylist(), of)
    if key.type.kind is Kind.BYTEA:
        return rows.set_column(position, key.name, pa.array(values, pa.binary()))
    plain = await converter.to_text(values, of)
    return rows.set_column(position, key.name, pa.array(plain, pa.string()))
