"""Finds the fields of anonymous records, which their text does not show and their binary must."""

from dataclasses import replace

from asyncexec.errors import ShardError, ShardUnavailable
from asyncexec.server.wire.directory import Directory
from asyncexec.server.wire.signature import Signature
from asyncexec.server.wire.types import RECORD, TEXT, WireType
from asyncexec.sql import quote


async def with_fields(directory: Directory, signature: Signature, position: int) -> WireType:
    """A column's type. It is still `RECORD` if the shard that described it cannot tell more."""
    shard, of = signature.shard, signature.columns[position].type
    if of is not RECORD or not signature.sql:
        return of
    names = ", ".join(f"c{n}" for n in range(len(signature.columns)))
    settings = directory.session.settings.under(shard.own_path)

    async def expanded(value: str) -> WireType:
        sql = f"WITH q({names}) AS ({signature.sql}\n) SELECT ({value}).* FROM q"
        try:
            with directory.lending():
                async with directory.asking(shard, settings) as asking:
                    origin = (await asking.describe(sql)).origin
        except ShardUnavailable:
            raise
        except ShardError:
            return RECORD
        assert origin is not None
        known = await directory.types(shard, [field.type_oid for field in origin.fields])
        parts = [
            await expanded(f"({value}).{quote.identifier(field.name)}")
            if field.type_oid == RECORD.oid
            else known[field.type_oid] or TEXT
            for field in origin.fields
        ]
        return replace(RECORD, parts=tuple(parts))

    return await expanded(f"q.c{position}")
