"""A write to a replicated table leaves the same values in every database.

Where each would compute its own, only the first does, and the others are sent what it stored.
"""

from collections.abc import Sequence

from asyncexec.errors import UnsupportedError
from asyncexec.nodes.append import Append
from asyncexec.nodes.base import Node
from asyncexec.nodes.writes.replicate import Replicate
from asyncexec.planner.bound import Block, TableSource, has_note, written_table
from asyncexec.planner.context import Context, numbered
from asyncexec.planner.pieces import column_of, new_query, piece_item
from asyncexec.planner.writer import Piece
from asyncexec.planner.writes.probe import Write
from asyncexec.planner.writes.scans import statements_of
from asyncexec.planner.writes.statement import given_names, named, write_template
from asyncexec.sql.parse import expression
from asyncexec.sql.tree import Tree, column, conjunction, select, target, walk, without
from asyncexec.values.types import Columns


async def to_every_copy(context: Context, probe: Tree, returning: Columns) -> Node:
    """For a statement that any of them can run."""
    table = written_table(probe)
    first, *others = table.table.holders.values()
    if others and varies(probe):
        return await _by_stored_values(context, probe, returning, first, others)
    leading = await statements_of(context, write_template(probe), [first], returning, "writes")
    if not others:
        return leading.supplied(leading.together())
    silent = write_template(without(probe, "targetList"))
    following = await statements_of(context, silent, others, (), "repeats")
    # What both are sent is shared, and the first has waited for all of it.
    return Replicate(
        leading.supplied(leading.together()),
        following.supplied(following.together()),
        len(returning),
    )


def varies(probe: Tree) -> bool:
    write: Write = probe["_write"]
    columns, body = written_table(probe).table.columns, without(probe, "targetList")
    if has_note(body, "_volatile"):
        return True
    if not any(attribute.default_varies for attribute in columns.values()):
        return False
    if write.kind in ("InsertStmt", "CopyStmt"):
        omitted = columns.keys() - {*given_names(probe)}
        if write.override == "OVERRIDING_USER_VALUE" or any(
            columns[n].default_varies for n in omitted
        ):
            return True
    return any(kind == "SetToDefault" for kind, _ in walk(body))


async def _by_stored_values(
    context: Context, probe: Tree, returning: Columns, first: str, others: Sequence[str]
) -> Node:
    table, write = written_table(probe), probe["_write"]
    columns = table.table.columns
    assigned = _assigned(
        probe.get("assignments") or probe.get("conflict", {}).get("targetList", ())
    )
    key = [name for name, attribute in columns.items() if attribute.in_primary_key]
    if write.kind == "InsertStmt":
        stored = [name for name, attribute in columns.items() if not attribute.generated]
        inferred = probe.get("conflict", {}).get("infer", {}).get("indexElems", ())
        identifying = [node["IndexElem"].get("name") for node in inferred] or key
    else:
        stored, identifying = [*key, *assigned], key
    if {*identifying} & {*assigned} or not (identifying or write.kind == "InsertStmt"):
        raise UnsupportedError(
            f'each copy of the replicated table "{table.table.name}" would compute its own values, '
            "and there is no primary key that this statement leaves alone to match their rows by",
            sqlstate="0A000",
            hint="Pass the values as parameters.",
        )
    table.used.update(stored)
    values = [column_of((table, name)) for name in stored]
    kept = await context.describe(new_query(values, probe["fromClause"][:1]), on=first)
    more = {"targetList": [*probe.get("targetList", ()), *map(target, values)], "_block": Block(0)}
    leading = await statements_of(
        context, write_template(probe | more), [first], (*returning, *kept), "writes"
    )
    number, rows = context.sharing.stand_in(Piece(Append([]), numbered(kept)))
    item, sent = piece_item(rows, context.new_alias("stored"), sent=True)
    follower = _follower(probe, table, item, dict(zip(stored, sent, strict=True)), key, assigned)
    following = await statements_of(context, write_template(follower), others, (), "repeats")
    return Replicate(
        leading.supplied(leading.together()),
        following.supplied(following.together()),
        len(returning),
        number,
    )


def _follower(
    probe: Tree,
    table: TableSource,
    item: Tree,
    values: dict[str, Tree],
    key: Sequence[str],
    assigned: Sequence[str],
) -> Tree:
    kind, own = probe["_write"].kind, probe["fromClause"][:1]
    if kind != "InsertStmt":
        same = [expression("$1 = $2", column_of((table, name)), values[name]) for name in key]
        return select(
            fromClause=[*own, item],
            whereClause=conjunction(same),
            assignments=[target(values[name], name) for name in assigned],
            _write=Write(kind),
            _block=Block(0),
        )
    changes = {"targetList": [target(column("excluded", name), name) for name in assigned]}
    return select(
        fromClause=own,
        source={"SelectStmt": new_query(list(values.values()), [item])},
        conflict=assigned and without(probe["conflict"], "whereClause") | changes,
        _write=Write(kind, named(list(values)), "OVERRIDING_SYSTEM_VALUE"),
        _block=Block(0),
    )


def _assigned(assignments: Sequence[Tree]) -> list[str]:
    return list(dict.fromkeys(node["ResTarget"]["name"] for node in assignments))
