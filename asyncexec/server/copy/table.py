"""Finds the columns that a COPY of a table takes or gives."""

from collections.abc import Sequence
from typing import NamedTuple

from asyncexec.errors import PlanError
from asyncexec.server.copy.statement import Copy
from asyncexec.server.wire import Codec, Signature
from asyncexec.server.wire.signature import ResultColumn
from asyncexec.session.statement import Statement
from asyncexec.sql import quote

_TRAITS = """
SELECT json_build_array(c.relkind = 'r' AND c.relhassubclass, ARRAY(
    SELECT attname FROM pg_attribute WHERE attrelid = c.oid AND attgenerated <> ''))
FROM pg_class c WHERE c.oid = ANY ($1::text[]::oid[]) AND c.relname = ANY ($2::text[]::name[])
"""


class CopiedTable(NamedTuple):
    columns: Sequence[ResultColumn]
    signature: Signature  # of a query that has them all
    has_heirs: bool  # whose rows a COPY leaves out


async def find_table(copy: Copy, codec: Codec, only: tuple[str, ...] | None) -> CopiedTable:
    for position, name in enumerate(copy.columns):
        if name in copy.columns[:position]:
            raise PlanError(f'column "{name}" specified more than once', sqlstate="42701")
    sql = f"SELECT {column_list(copy.columns) or '*'} FROM {copy.table_sql}"
    description = await codec.session.bind(Statement(sql, only)).describe(verified=True)
    signature, directory = await codec.signature(description), await codec.directory()
    tables = {str(f.table_oid) for f in description.origin.fields} if description.origin else ()
    traits = await directory.ask(signature.shard, _TRAITS, tables, copy.table[-1:])
    has_heirs, generated = traits[0] if traits else (False, [])
    for name in copy.columns:
        if name in generated:
            raise PlanError(f'column "{name}" is a generated column', sqlstate="42P10")
    columns = [column for column in signature.columns if column.name not in generated]
    return CopiedTable(columns, signature, has_heirs)


def column_list(names: Sequence[str]) -> str:
    return ", ".join(map(quote.identifier, names))
