"""Refuses definitions that each shard would accept, and that the fleet could not honour."""

from __future__ import annotations

from collections.abc import Sequence

from asyncexec.catalog.ancestry import is_anchored, references
from asyncexec.errors import Error, UnsupportedError
from asyncexec.planner.tenants import are_kept_apart
from asyncexec.planner.unplaced import is_unplaced, other_shard_with_rows
from asyncexec.server.schema.ddl.definitions import Definition
from asyncexec.server.schema.ddl.targets import Targets
from asyncexec.session.context import StatementContext
from asyncexec.session.session import Session
from asyncexec.session.statement import Statement
from asyncexec.sql.quote import identifier
from asyncexec.sql.tree import walk
from asyncexec.topology.single_flight import Reachability


def check_files(context: StatementContext, definition: Definition, targets: Targets) -> None:
    """The catalogs show file tables, but no shard knows of them."""
    files = {name.rpartition(".")[2] for name in context.options.files}
    named = {subject.name for subject in definition.subjects if subject.catalog == "pg_class"}
    if definition.kind == "TruncateStmt" or not (definition.creates or targets.exists):
        for name in named & files:
            message = f'"{name}" has rows in files, which cannot be changed'
            raise UnsupportedError(message, sqlstate="0A000")


def check_names(context: StatementContext, definition: Definition) -> None:
    """The configuration knows a replicated table by its name alone."""
    fields, replicated = definition.fields, context.options.replicated
    if not (replicated and definition.subjects and len(context.shards.by_name) > 1):
        return
    _, schema, name = definition.subjects[0]
    if fields.get("renameType") == "OBJECT_TABLE":
        new_schema, new_name = schema, fields["newname"]
    elif definition.kind == "AlterObjectSchemaStmt" and fields["objectType"] == "OBJECT_TABLE":
        new_schema, new_name = fields["newschema"], name
    else:
        return

    def is_replicated(schema: str | None, name: str) -> bool:
        is_bare = schema in (None, "public") and name in replicated
        return is_bare or f"{schema or 'public'}.{name}" in replicated

    if is_replicated(schema, name) and not is_replicated(new_schema, new_name):
        raise UnsupportedError(
            f'"{name}" is replicated, and under its new name every copy would be counted',
            sqlstate="0A000",
            hint="List the new name in `replicated` too, before you rename the table.",
        )


async def check_foreign_keys(
    context: StatementContext, definition: Definition, targets: Targets
) -> None:
    """A shard looks for a row's parent among its own rows, so those must be able to lie there."""
    parents = _spread_parents(context, definition)
    if not parents or len(targets.shards) < 2:
        return
    if not (catalog := context.planner.catalog).declared_names or are_kept_apart(catalog):
        return
    _, schema, name = definition.subjects[0]
    reachability = Reachability()
    with context.lending():
        while fetches := catalog.due_fetches([name], catalog.all_shards.values(), reachability):
            await context.shards.single_flight.wait(fetches, reachability)
        table = catalog.find([*filter(None, [schema]), name], catalog.all_shards)
        if table.replicated:
            raise _no_parent_there(name, "replicated", min(parents))
        for _, parent, _ in references(catalog, table) if is_anchored(catalog, table) else ():
            if is_unplaced(catalog, parent):
                if not await other_shard_with_rows(catalog, parent, context.settings):
                    raise _no_parent_there(name, "spread over the shards", parent.name)


def advise_on_parents(context: StatementContext, definition: Definition, error: Error) -> None:
    """For a foreign key that some rows already break, on their own shard at least."""
    if error.sqlstate == "23503" and _spread_parents(context, definition) and not error.hint:
        error.hint = (
            "The parent may be on another shard, and a new foreign key moves no rows. "
            "Add the key before the rows, or place the table as its parent is."
        )


def _spread_parents(context: StatementContext, definition: Definition) -> set[str]:
    """The tables to which it adds foreign keys, except for replicated ones."""
    keys = (fields for _, fields in walk(definition.fields) if "pktable" in fields)
    replicated = {name.rpartition(".")[2] for name in context.options.replicated}
    return {key["pktable"]["relname"] for key in keys} - replicated


def _no_parent_there(child: str, how: str, parent: str) -> UnsupportedError:
    return UnsupportedError(
        f'"{child}" is {how}, so its foreign key needs the rows of "{parent}" on every shard',
        sqlstate="0A000",
        hint=f'List "{parent}" in `replicated`, or do without the constraint.',
    )


async def materialized(
    session: Session, only: tuple[str, ...] | None, definition: Definition, tags: Sequence[str]
) -> str:
    """The tag of a new materialized view, if the planner can read the shards' parts as one."""
    [view] = definition.subjects
    name = ".".join(map(identifier, filter(None, [view.schema, view.name])))
    try:
        await session.describe(Statement(f"SELECT FROM {name}", only))
    except UnsupportedError as error:
        error.hint = (
            "Use a view, or CREATE TABLE AS. If it reads only replicated tables, list it in "
            "`replicated` too."
        )
        raise
    counts = [int(tag.rpartition(" ")[2]) for tag in tags]
    return f"SELECT {counts[0] if view.name in session.options.replicated else sum(counts)}"
