"""Scripts that make a sequence and draw from it at once, before anything could interleave it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise

from asyncexec.errors import PlanError, ShardError, UnsupportedError
from asyncexec.runtime.tasks import together
from asyncexec.session.context import StatementContext
from asyncexec.session.preflight import ask
from asyncexec.sql import quote
from asyncexec.sql.code import read_code
from asyncexec.sql.parse import parse
from asyncexec.sql.tree import strings
from asyncexec.topology.shard import Shard

_WORDS = ("serial", "identity", "sequence", "setval")
_SERIALS = frozenset("smallserial serial bigserial serial2 serial4 serial8".split())


def in_stages(statements: Sequence[str]) -> list[str]:
    """The script, cut before each statement that may draw from a sequence that it has changed."""
    cuts, changed = [0], False
    for number, sql in enumerate(statements):
        code = read_code(sql)
        if changed and (code.inserted or code.sequences or code.refilled):
            cuts.append(number)
            changed = False
        changed |= any(word in sql.lower() for word in _WORDS)
    # A statement may end in a comment.
    return ["\n;".join(statements[start:end]) for start, end in pairwise([*cuts, len(statements)])]


async def refuse_numbering(
    context: StatementContext, statements: Sequence[str], shards: Sequence[Shard]
) -> None:
    """A new serial column would number each shard's rows from the same start."""
    replicated = context.options.replicated
    for path, column in (found for sql in statements for found in _added_serials(sql)):
        if path[-1] in replicated or ".".join(path) in replicated:
            continue
        table = ".".join(map(quote.identifier, path))
        sql = f"SELECT pg_catalog.to_json(tableoid) FROM {table} LIMIT 1"

        async def part_with_rows(shard: Shard, sql: str = sql) -> object:
            with suppress(ShardError):  # which the statement will meet for itself
                rows = await ask(context, shard, sql, own_path=True)
                return rows and (shard.pool, *rows)
            return None

        if len({*filter(None, await together(map(part_with_rows, shards)))}) > 1:
            raise UnsupportedError(
                f'the new column "{column}" would give the rows of "{path[-1]}" '
                "the same numbers on each shard",
                sqlstate="0A000",
                hint="Create a sequence, and add the column with DEFAULT nextval(…) of that.",
            )


def _added_serials(sql: str) -> Iterator[tuple[list[str], str]]:
    """Each with the path of its table."""
    if not (read_code(sql).altered and any(word in sql.lower() for word in _WORDS)):
        return
    try:
        fields = parse(sql)[0].get("AlterTableStmt", {})
    except PlanError:
        return
    for command in (one["AlterTableCmd"] for one in fields.get("cmds", ())):
        if command["subtype"] == "AT_AddColumn":
            column, table = command["def"]["ColumnDef"], fields["relation"]
            kinds = {one["Constraint"]["contype"] for one in column.get("constraints", ())}
            if "CONSTR_IDENTITY" in kinds or strings(column["typeName"]["names"])[-1] in _SERIALS:
                path = [table[part] for part in ("schemaname", "relname") if part in table]
                yield path, column["colname"]
