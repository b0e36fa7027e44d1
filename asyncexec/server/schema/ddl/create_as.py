"""CREATE TABLE AS, as an empty table and an INSERT."""

from __future__ import annotations

from asyncexec.planner.logical.sources import SHARD
from asyncexec.planner.logical.type_names import type_sql
from asyncexec.server.schema.ddl.definitions import Definition
from asyncexec.session.session import Session
from asyncexec.session.statement import Statement
from asyncexec.sql.deparse import Holes, deparse
from asyncexec.sql.parse import parse
from asyncexec.sql.quote import identifier
from asyncexec.sql.relations import table_references
from asyncexec.sql.tree import Tree, walk


async def empty_table(
    session: Session, only: tuple[str, ...] | None, definition: Definition
) -> str:
    """A statement that every shard can run."""
    fields, query = definition.fields, definition.fields["query"]
    if _needs_the_planner(session, query):
        description = await session.describe(Statement(definition.query or "", only))
        outputs = (f"NULL::{type_sql(c.type)} AS {identifier(c.name)}" for c in description.columns)
        [query] = parse(f"SELECT {', '.join(outputs)}", generated=True)
    empty = fields | {"query": query, "into": fields["into"] | {"skipData": True}}
    return deparse({definition.kind: empty}, Holes()).fill(str)


def filling(definition: Definition) -> str:
    [table] = definition.subjects
    name = ".".join(map(identifier, filter(None, [table.schema, table.name])))
    return f"INSERT INTO {name} ({definition.query})"


def _needs_the_planner(session: Session, query: Tree) -> bool:
    """Else a shard tells the columns, and so keeps their domains, lengths and collations."""
    files = {name.rpartition(".")[2] for name in session.options.files}
    for table in table_references(query):
        qualifier = table.get("catalogname") or table.get("schemaname")
        if table["relname"] in files or qualifier in session.state.shards.by_name:
            return True
    return any(kind == "ParamRef" or fields.get("sval") == SHARD for kind, fields in walk(query))
