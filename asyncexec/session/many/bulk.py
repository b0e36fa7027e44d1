"""Makes one statement of many: a COPY, or an INSERT or UPDATE that reads arrays.

It is routed and checked a batch at a time, and a shard runs it several times as fast.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import NoneType
from typing import NamedTuple

import pyarrow as pa

from asyncexec.catalog import fingerprints
from asyncexec.catalog.ancestry import with_inherited_key
from asyncexec.catalog.catalog import NotListed, NotRead, Table
from asyncexec.catalog.database import Relation
from asyncexec.errors import Error, PlanError
from asyncexec.planner.logical.type_names import is_users
from asyncexec.planner.shard_resolver import Attempt
from asyncexec.postgres.codec import parameters
from asyncexec.session.functions.calls import calls_in, nodes
from asyncexec.session.many.arrays import Bulk, as_arrays, columns_of, unnested, with_parameters
from asyncexec.session.many.joined import JoinedUpdate, is_plain_update, joined_update
from asyncexec.session.many.pipelining import Row
from asyncexec.session.session import ExecuteOptions, Session
from asyncexec.session.statement import Statement
from asyncexec.sql.parse import parse
from asyncexec.sql.quote import identifier
from asyncexec.sql.tree import Tree, strings, unwrap
from asyncexec.values.types import INTEGERS, MOMENTS, NUMERICS, STRINGS, Kind, PgType

_WORTH_A_JOIN = 256  # rows, for which the catalog is asked one more question
# The kinds of columns that are copied, each with the class whose values need no text.
_COPIED: Mapping[Kind, tuple[type, pa.DataType]] = {
    **dict.fromkeys(INTEGERS, (int, pa.int64())),
    **dict.fromkeys(
        (*STRINGS, *NUMERICS, *MOMENTS, Kind.UUID, Kind.ENUM, Kind.JSON, Kind.JSONB),
        (str, pa.string()),
    ),
    Kind.BOOL: (bool, pa.bool_()),
    Kind.FLOAT8: (float, pa.float64()),
    Kind.BYTEA: (bytes, pa.binary()),
}


class ArrayInsert(NamedTuple):
    """The INSERT, with an array in place of each parameter."""

    sql: str
    types: Sequence[PgType]  # of the statement that it stands for

    def bound_to(self, rows: Sequence[Row]) -> Bulk:
        return Bulk(self.sql, as_arrays(rows, self.types))


class CopyInsert(NamedTuple):
    """The COPY that does what an INSERT of nothing but parameters does."""

    sql: str
    types: Sequence[PgType]
    names: Sequence[str]  # the column of each parameter

    def bound_to(self, rows: Sequence[Row]) -> Bulk:
        arrays = [_array(*column) for column in columns_of(rows, self.types)]
        return Bulk(self.sql, data=pa.table(arrays, names=self.names))


Form = CopyInsert | ArrayInsert | JoinedUpdate


async def bulk_forms(session: Session, statement: Statement, rows: int) -> list[Form]:
    """The fastest first. There are none unless it is a write whose rows cannot see each other."""
    sql, block = statement.query, session.block
    assert block is not None
    if not isinstance(sql, str) or calls_in(sql):
        return []
    planner, forms = block.planner_for(session.settings), list[Form]()

    async def plan(text: str) -> Sequence[PgType]:
        attempt = Attempt(settings=session.settings)
        with block.transaction.lending():
            call = await planner.plan(text, (), statement.only, attempt, as_written=True)
        return call.planned.parameters

    # The statement itself says what is wrong, if anything is.
    with suppress(Error, NotRead, NotListed):
        kind, write = unwrap(parse(sql)[0])
        is_update = kind == "UpdateStmt" and rows >= _WORTH_A_JOIN and is_plain_update(write)
        if not (is_update or (kind == "InsertStmt" and _has_one_plain_row(write))):
            return []
        types, shards = await plan(sql), session.state.view(statement.only)
        target = write["relation"]
        path = [target[part] for part in ("catalogname", "schemaname", "relname") if part in target]
        table = with_inherited_key(planner.catalog, planner.catalog.find(path, shards))
        called = (strings(call["funcname"]) for call in nodes(write, "FuncCall"))
        functions = [f for name in called for f in planner.catalog.functions(name, shards.values())]
        if any(f.opaque or f.returns_set for f in functions):
            return []
        # Each tenant has its own types.
        fit_arrays = not (any(map(is_users, types)) and any(s.schema for s in shards.values()))
        if is_update:
            if not fit_arrays or any(f.volatile for f in functions):
                return []
            context = session.context(statement.only, ExecuteOptions())
            return [*filter(None, [await joined_update(context, sql, write, table, types)])]
        if any(map(_can_tell, table.holders)):
            return []
        if names := _copied_columns(write, table, types):
            into, listed = ".".join(map(identifier, path)), ", ".join(map(identifier, names))
            forms.append(CopyInsert(f"COPY {into} ({listed}) FROM STDIN", types, names))
        if fit_arrays:
            text = with_parameters(sql, lambda number: unnested(number, types[number - 1]))
            await plan(text)  # CASE and COALESCE take no `unnest`
            forms.append(ArrayInsert(text, types))
    return forms


def _array(values: Row, pg_type: PgType, number: int) -> pa.Array:
    own, storage = _COPIED[pg_type.kind]
    with suppress(OverflowError, ValueError):
        if {own, NoneType}.issuperset(map(type, values)):
            return pa.array(values, storage)
    if pg_type.kind is Kind.BYTEA:  # as Arrow's text, it would be taken for the bytes themselves
        raise PlanError(f"parameter ${number} is not bytes")
    return pa.array([parameters.write(value, pg_type, number) for value in values], pa.string())


def _copied_columns(insert: Tree, table: Table, types: Sequence[PgType]) -> list[str]:
    """The column of each parameter, if that is all that the INSERT says, and COPY may do it."""
    items = insert["selectStmt"]["SelectStmt"]["valuesLists"][0]["List"]["items"]
    numbers = [item.get("ParamRef", {}).get("number", 0) for item in items]
    listed = [column["ResTarget"] for column in insert.get("cols", ())]
    is_plain = (
        insert.keys() <= {"relation", "cols", "selectStmt", "override"}
        and insert["override"] == "OVERRIDING_NOT_SET"
        and sorted(numbers) == [*range(1, len(types) + 1)]
        and not any("indirection" in column for column in listed)
        and all(pg_type.kind in _COPIED for pg_type in types)
        and not any(relation.has_policies for relation in table.holders)
    )
    names = [column["name"] for column in listed] or [*table.columns]
    return [name for _, name in sorted(zip(numbers, names, strict=False))] if is_plain else []


def _has_one_plain_row(insert: Tree) -> bool:
    """With all the statement's parameters in it."""
    source = insert.get("selectStmt", {}).get("SelectStmt", {})
    rest = {name: part for name, part in insert.items() if name != "selectStmt"}
    return (
        source.keys() <= {"valuesLists", "op", "limitOption"}
        and len(source.get("valuesLists", ())) == 1
        and "withClause" not in insert
        and any(True for _ in nodes(source, "ParamRef"))
        and not any(True for _ in (*nodes(rest, "ParamRef"), *nodes(insert, "SubLink")))
    )


def _can_tell(relation: Relation) -> bool:
    """Whether something may read a table as of the statement's start, or acts at its end."""
    calls_functions = relation.fingerprints.get(fingerprints.CALLS)
    return bool(
        relation.inserts.sees_statements
        or relation.has_rules
        or relation.policies
        or calls_functions
    )
