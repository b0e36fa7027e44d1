"""Makes one UPDATE of many, by joining its table with arrays of their arguments.

That has their outcome if each changes rows of its own, and nothing can tell their order.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from types import NoneType
from typing import NamedTuple
from uuid import UUID

from asyncexec.catalog import fingerprints
from asyncexec.catalog.catalog import Table
from asyncexec.catalog.database import Relation
from asyncexec.catalog.effects import read_hooks
from asyncexec.errors import PlanError
from asyncexec.planner.logical.sources import SHARD
from asyncexec.planner.logical.type_names import type_sql
from asyncexec.planner.tenants import are_kept_apart
from asyncexec.session.context import StatementContext
from asyncexec.session.functions.calls import nodes
from asyncexec.session.many.arrays import Bulk, as_arrays, unnested, with_parameters
from asyncexec.session.many.pipelining import Row
from asyncexec.session.preflight import ask, handiest_first
from asyncexec.sql import quote
from asyncexec.sql.parse import tokens
from asyncexec.sql.tree import Tree, strings
from asyncexec.values.types import INTEGERS, Kind, PgType

_ROWS = '"asyncexec rows"'
# Python tells values of these classes apart exactly as such a column does.
_CLASSES = {**dict.fromkeys(INTEGERS, int), Kind.TEXT: str, Kind.UUID: UUID}
# Gives a row if a constraint of the table $1 may compare rows by one of the columns $2.
_COMPARES_ROWS = """
WITH family AS (
    SELECT name::pg_catalog.regclass AS oid FROM pg_catalog.unnest($1::text[]) AS name UNION
    SELECT relid FROM pg_catalog.pg_partition_tree(($1::text[])[1]::pg_catalog.regclass))
SELECT 'true' FROM family JOIN pg_catalog.pg_attribute ON attrelid = family.oid
WHERE (attname::text = ANY ($2::text[]) OR attgenerated <> '') AND (
    EXISTS (SELECT FROM pg_catalog.pg_constraint
            WHERE conrelid = attrelid AND contype = 'f' AND attnum = ANY (conkey))
    OR EXISTS (SELECT FROM pg_catalog.pg_index
               WHERE indrelid = attrelid AND (indisunique OR indisexclusion) AND (
                   attnum = ANY (indkey) OR pg_catalog.concat(indexprs, indpred)
                       ~ (':varattno (0|' || attnum || ') '))))
LIMIT 1"""


class JoinedUpdate(NamedTuple):
    """`keys` are the parameters that pick the rows, by their positions."""

    sql: str
    types: Sequence[PgType]  # of the statement that it stands for
    keys: Sequence[int]

    def bound_to(self, rows: Sequence[Row]) -> Bulk:
        arrays = as_arrays(rows, self.types)
        keys = [[row[n] for row in rows] for n in self.keys]
        classes = ({_CLASSES[self.types[n].kind], NoneType} for n in self.keys)
        is_plain = all(own >= {*map(type, key)} for own, key in zip(classes, keys, strict=True))
        if not is_plain or len({*zip(*keys, strict=True)}) < len(rows):
            raise PlanError("a row may be updated twice")
        return Bulk(self.sql, arrays)


def is_plain_update(update: Tree) -> bool:
    """Whether it reads no row but the one that it changes."""
    is_alone = update.keys() == {"relation", "targetList", "whereClause"}
    return is_alone and not any(True for _ in nodes(update, "SubLink"))


async def joined_update(
    context: StatementContext, sql: str, update: Tree, table: Table, types: Sequence[PgType]
) -> JoinedUpdate | None:
    assigned = {each["ResTarget"]["name"] for each in update["targetList"]}
    keys = {
        name: position
        for name, position in _equated(update["whereClause"])
        if name in table.columns.keys() - assigned and _picks_exactly(table, name, types[position])
    }
    if not keys or table.key in assigned or (table.key and table.key not in keys):
        return None
    # Each shard is sent all the rows, which no other tenant's server may see.
    if are_kept_apart(context.planner.catalog) and len(context.view()) > 1:
        return None
    if SHARD in sql.lower() or not table.holders or any(map(_can_tell, table.holders)):
        return None
    shard, *_ = handiest_first(context, map(context.shards.by_name.__getitem__, table.relations))
    name = quote.qualified(table.relations[shard.name].schema, table.relations[shard.name].name)
    if await ask(context, shard, _COMPARES_ROWS, [name], assigned):
        return None
    text = with_parameters(sql, lambda number: f'{_ROWS}."${number}"').encode()
    words = [word for word in tokens(text.decode()) if word.text != b";"]
    [where] = (word for word in words if word.text.lower() == b"where")
    columns = ", ".join(f'{unnested(n, own)} AS "${n}"' for n, own in enumerate(types, 1))
    head, test = text[: where.end - len(where.text)], text[where.end : words[-1].end]
    joined = f"{head.decode()} FROM (SELECT {columns}) AS {_ROWS} WHERE ({test.decode()})"
    if table.key:  # so that only its keys' shards are needed
        array = f"${keys[table.key] + 1}::{type_sql(types[keys[table.key]])}[]"
        joined += f" AND {quote.identifier(table.key)} = ANY ({array})"
    return JoinedUpdate(joined, types, [*keys.values()])


def _can_tell(relation: Relation) -> bool:
    """Whether code of the user's may run, or rows of other tables may change."""
    hooks, calls = read_hooks(relation.hooks), relation.fingerprints.get(fingerprints.CALLS)
    is_plain = not (relation.has_policies or relation.has_children or relation.view_query)
    return bool(hooks.has_triggers or hooks.is_rewritten or calls) or not is_plain


def _equated(test: Tree) -> Iterator[tuple[str, int]]:
    """Each column that must equal a parameter, with that one's position."""
    if (logic := test.get("BoolExpr", {})).get("boolop") == "AND_EXPR":
        for part in logic["args"]:
            yield from _equated(part)
    fields = test.get("A_Expr", {})
    if fields.get("kind") == "AEXPR_OP" and strings(fields["name"]) == ["="]:
        sides = fields.get("lexpr", {}) | fields["rexpr"]
        last = sides.get("ColumnRef", {}).get("fields", [{}])[-1]
        if "ParamRef" in sides and "String" in last:
            yield strings([last])[0], sides["ParamRef"]["number"] - 1


def _picks_exactly(table: Table, name: str, given: PgType) -> bool:
    column = table.columns[name]
    own, collation = _CLASSES.get(column.type.kind), column.type.collation
    is_alike = own is not None and own is _CLASSES.get(given.kind)
    return is_alike and not column.generated and (collation is None or collation.deterministic)
