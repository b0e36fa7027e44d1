"""Makes one statement of many INSERTs: a COPY, or an INSERT that reads arrays.

It is routed and checked a batch at a time, and a shard runs it several times as fast.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from types import NoneType
from typing import NamedTuple

import pyarrow as pa

from asyncexec.catalog import fingerprints
from asyncexec.catalog.catalog import NotListed, NotRead, Table
from asyncexec.catalog.database import Relation
from asyncexec.errors import Error, PlanError
from asyncexec.nodes import Node
from asyncexec.planner.logical.type_names import is_users, type_sql
from asyncexec.planner.shard_resolver import Attempt
from asyncexec.postgres.codec import parameters
from asyncexec.session.functions.calls import calls_in, nodes
from asyncexec.session.many.pipelining import Row
from asyncexec.session.session import Session
from asyncexec.session.statement import Statement
from asyncexec.sql.parse import parse, tokens
from asyncexec.sql.quote import identifier
from asyncexec.sql.tree import Tree, strings
from asyncexec.values.types import INTEGERS, MOMENTS, NUMERICS, STRINGS, Kind, PgType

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


class Bulk(NamedTuple):
    """What stands for the statements of some rows."""

    query: str | Node
    args: Row = ()
    data: pa.Table | None = None  # of a COPY


class ArrayInsert(NamedTuple):
    """The INSERT, with an array in place of each parameter."""

    sql: str
    types: Sequence[PgType]  # of the statement that it stands for

    def bound_to(self, rows: Sequence[Row]) -> Bulk:
        columns = enumerate(zip(_columns(rows, self.types), self.types, strict=True), 1)
        return Bulk(self.sql, tuple(_texts(own, pg_type, n) for n, (own, pg_type) in columns))


class CopyInsert(NamedTuple):
    """The COPY that does what an INSERT of nothing but parameters does."""

    sql: str
    types: Sequence[PgType]
    names: Sequence[str]  # the column of each parameter

    def bound_to(self, rows: Sequence[Row]) -> Bulk:
        columns = enumerate(zip(_columns(rows, self.types), self.types, strict=True), 1)
        arrays = [_array(own, pg_type, n) for n, (own, pg_type) in columns]
        return Bulk(self.sql, data=pa.table(arrays, names=self.names))


async def bulk_forms(session: Session, statement: Statement) -> list[CopyInsert | ArrayInsert]:
    """The fastest first. There are none unless it is an INSERT whose rows cannot see each other."""
    sql, block = statement.query, session.block
    assert block is not None
    if not isinstance(sql, str) or calls_in(sql):
        return []
    planner, forms = block.planner_for(session.settings), list[CopyInsert | ArrayInsert]()

    async def plan(text: str) -> Sequence[PgType]:
        attempt = Attempt(settings=session.settings)
        with block.transaction.lending():
            call = await planner.plan(text, (), statement.only, attempt, as_written=True)
        return call.planned.parameters

    # The statement itself says what is wrong, if anything is.
    with suppress(Error, NotRead, NotListed):
        insert = parse(sql)[0].get("InsertStmt")
        if insert is None or not _has_one_plain_row(insert):
            return []
        types, shards = await plan(sql), session.state.view(statement.only)
        target = insert["relation"]
        path = [target[part] for part in ("catalogname", "schemaname", "relname") if part in target]
        table = planner.catalog.find(path, shards)
        called = (strings(call["funcname"]) for call in nodes(insert, "FuncCall"))
        functions = (f for name in called for f in planner.catalog.functions(name, shards.values()))
        if any(f.opaque or f.returns_set for f in functions) or any(map(_can_tell, table.holders)):
            return []
        if names := _copied_columns(insert, table, types):
            into, listed = ".".join(map(identifier, path)), ", ".join(map(identifier, names))
            forms.append(CopyInsert(f"COPY {into} ({listed}) FROM STDIN", types, names))
        # Each tenant has its own types.
        if not (any(map(is_users, types)) and any(shard.schema for shard in shards.values())):
            await plan(text := _with_arrays(sql, types))  # CASE and COALESCE take no `unnest`
            forms.append(ArrayInsert(text, types))
    return forms


def _columns(rows: Sequence[Row], types: Sequence[PgType]) -> Iterator[Row]:
    if {*map(len, rows)} != {len(types)}:
        raise PlanError("a row has the wrong number of arguments", sqlstate="08P01")
    return zip(*rows, strict=True)


def _texts(values: Row, pg_type: PgType, number: int) -> Sequence[object]:
    if {int, str, NoneType}.issuperset(map(type, values)):
        return values
    return [parameters.write(value, pg_type, number) for value in values]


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


def _with_arrays(sql: str, types: Sequence[PgType]) -> str:
    """The calls of `unnest` in one row of VALUES advance together."""
    text = sql.encode()
    for word in reversed(tokens(sql)):
        if word.text.startswith(b"$") and word.text[1:].isdigit():
            name, pg_type = word.text.decode(), types[int(word.text[1:]) - 1]
            own = type_sql(pg_type)
            # An array of arrays would be flattened.
            each = (
                f"pg_catalog.unnest({name}::pg_catalog.text[])::{own}"
                if own.endswith("[]") or pg_type.kind is Kind.OTHER
                else f"pg_catalog.unnest({name}::{own}[])"
            )
            text = text[: word.end - len(word.text)] + f"({each})".encode() + text[word.end :]
    return text.decode()
