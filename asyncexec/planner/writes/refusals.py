"""The writes that are refused before anything is written."""

from collections.abc import Iterable

from asyncexec.errors import PlanError, UnsupportedError
from asyncexec.planner.bound import SHARD, TableSource, bindings, written_table
from asyncexec.planner.context import Context
from asyncexec.planner.writes.probe import Write
from asyncexec.sql.tree import Tree, strings


def check_table(context: Context, probe: Tree) -> None:
    write: Write = probe["_write"]
    source, everything = written_table(probe), context.catalog.all_shards
    table, changes = source.table, write.kind in ("UpdateStmt", "DeleteStmt")
    if table.files is not None and (changes or not table.relations):
        raise UnsupportedError(
            f'"{table.name}" {"has rows in" if table.relations else "is made of"} files, '
            "which cannot be written",
            sqlstate="0A000",
            hint=f"For the shards' rows alone, use each() or name one, as in shard.{table.name}."
            if table.relations
            else None,
        )
    if any(relation.view_query for relation in table.holders) and len(table.holders) > 1:
        raise UnsupportedError(
            f'the view "{table.name}" spans shards, so it cannot be written',
            sqlstate="0A000",
            hint="Write its table, or name one shard.",
        )
    if table.replicated:
        reached = {(everything[s].pool, r.schema) for s, r in table.relations.items()}
        for name in everything.keys() - table.relations.keys() - table.missing.keys():
            shard = everything[name]
            if not {(shard.pool, s) for s in context.catalog.search_path(shard)} & reached:
                raise UnsupportedError(
                    f'"{table.name}" is replicated, so a write to it must reach every database, '
                    f'and this one leaves out "{name}"',
                    sqlstate="0A000",
                    hint="Write it without only() or a shard's name. each() can repair one copy.",
                )
    _check_assignments(source, probe.get("assignments", ()))
    _check_assignments(source, probe.get("conflict", {}).get("targetList", ()))


def check_tenants_are_named(context: Context, probe: Tree, *, narrowed: bool) -> None:
    """`narrowed` says that `only` or a condition has chosen among the shards."""
    source, shards = written_table(probe), context.catalog.shards
    table = source.table
    if probe["_write"].kind not in ("UpdateStmt", "DeleteStmt") or narrowed or table.named_shard:
        return
    is_shared = len(table.holders) == 1 and len(table.relations) + len(table.missing) > 1
    if (shards.are_tenants or context.options.isolated) and not (table.replicated or is_shared):
        mentioned = any(b.name == SHARD for b in bindings(probe.get("whereClause")))
        raise PlanError(
            f'this statement would change "{table.name}" in every tenant, since it names no shard',
            sqlstate="0A000",
            hint="Say which are meant, with executor.only(…) or a condition on _shard"
            + " that compares it with names" * mentioned
            + ". For all of them, use each().",
        )


def _check_assignments(source: TableSource, assignments: Iterable[Tree]) -> None:
    for fields in (node["ResTarget"] for node in assignments):
        name, path = fields["name"], fields["val"].get("ColumnRef", {}).get("fields", ())
        # The new row was routed by this very value.
        if all("String" in part for part in path) and strings(path) == ["excluded", name]:
            continue
        if name == source.table.key or (name == SHARD and SHARD not in source.names):
            raise UnsupportedError(
                f'"{name}" decides which shard holds a row of "{source.table.name}", '
                "so it cannot be updated",
                sqlstate="0A000",
                hint="Delete the row and insert it again, in one transaction.",
            )
