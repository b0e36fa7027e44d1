"""Fills the holes of a statement for the shard that will run it."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

from asyncexec.catalog.shards import Shard
from asyncexec.errors import UnsupportedError
from asyncexec.nodes.arguments import Arg, InputColumn, InputRows, Now, RowBound
from asyncexec.nodes.base import Node
from asyncexec.planner.bound import (
    SHARD,
    SYSTEM_COLUMNS,
    TABLE_NAME,
    WHOLE_ROW,
    Moment,
    Param,
    TableSource,
)
from asyncexec.planner.type_names import can_be_sent, is_users, type_sql
from asyncexec.sql import quote
from asyncexec.sql.deparse import Template
from asyncexec.values import types
from asyncexec.values.types import Columns, Kind, PgType

if TYPE_CHECKING:
    from asyncexec.planner.context import Context

_HIDDEN_TYPES = {SHARD: "text", TABLE_NAME: "regclass", WHOLE_ROW: "record"} | dict(
    zip(SYSTEM_COLUMNS, ("oid", "tid", "xid", "xid", "cid", "cid"), strict=True)
)


@dataclass(frozen=True, eq=False)
class Piece:
    """A node and its columns, which are named c0, c1, …. In a hole, it is an input of Evaluate."""

    node: Node
    columns: Columns


class Writer:
    """Writes one statement, and collects its arguments.

    To "check" a statement its parameters keep their numbers, and to "describe" one they are NULL.
    In both, an empty relation stands in for a table that the shard lacks.
    """

    def __init__(
        self, context: Context, purpose: Literal["run", "check", "describe"], *, alone: bool = False
    ) -> None:
        self.arguments: dict[Hashable, PgType] = {}
        self.inputs: list[Piece] = []
        self._context = context
        self._purpose = purpose
        self._alone = alone  # no other statement needs the same now()
        self._numbers: dict[Hashable, int] = {}

    def write(self, template: Template, shard: Shard, *others: Shard) -> str:
        """With `others`, a table stands for its rows on all these shards of one database."""

        def fill(held: object) -> str:
            match held:
                case TableSource() if others:
                    scans = (self._table(held, each, as_query=True) for each in (shard, *others))
                    return f"({' UNION ALL '.join(scans)})"
                case TableSource():
                    return self._table(held, shard)
                case Piece():
                    return self._input(held, shard)
                case Param(number) if self._purpose == "check":
                    return f"${number}"
                case Param(number):
                    pg_type = self._context.parameters[number - 1]
                    return self._argument(Arg(number, pg_type), pg_type, shard)
                case Moment(sql, cast):
                    if self._alone or self._purpose != "run":
                        return sql
                    now = self._argument(Now(), types.TIMESTAMPTZ, shard)
                    return now if cast == "timestamptz" else f"CAST({now} AS {cast})"
            assert isinstance(held, RowBound)
            return self._argument(held, types.INT8, shard)

        return template.fill(fill)

    def type_name(self, pg_type: PgType, shard: Shard) -> str:
        tenants = self._context.tenant_schemas
        return type_sql(pg_type, lambda schema: shard.schema if schema in tenants else schema)

    def _argument(self, argument: Hashable, pg_type: PgType, shard: Shard) -> str:
        if self._purpose == "run":
            self.arguments[argument] = pg_type
            value = f"${self._numbers.setdefault(argument, len(self._numbers) + 1)}"
        else:
            value = "NULL"
        if is_users(pg_type):
            value += "::text"  # one parameter may meet several tenants' copies of its type
        return f"CAST({value} AS {self.type_name(pg_type, shard)})"

    def _table(self, source: TableSource, shard: Shard, *, as_query: bool = False) -> str:
        table = source.table
        relation = table.relations.get(shard.name)
        hidden = [
            name for name in _HIDDEN_TYPES if name in source.used and name not in source.names
        ]
        # With every column there, the server can suggest the right one for a misspelling.
        offered = self._purpose == "check" and relation is not None
        used = [
            (name, real)
            for name, real in source.real_names.items()
            if name in source.used or (offered and relation and real in relation.columns)
        ]
        if relation is None:
            assert self._purpose != "run"
            return self._stand_in(source, used, hidden, shard)
        name = quote.qualified(relation.schema, relation.name)
        scan = ("ONLY " if source.only else "") + name
        renamed = any(visible != real for visible, real in source.real_names.items())
        if not (as_query or hidden or renamed or source.read_whole or source.sample):
            return scan
        computed = {
            SHARD: f"{quote.literal(table.holders[relation])}::text",
            TABLE_NAME: "tableoid::regclass",
            WHOLE_ROW: f"CAST({quote.identifier(relation.name)}.* AS {name})",
        }
        values = [(visible, quote.identifier(real)) for visible, real in used]
        values += ((column, computed.get(column, column)) for column in hidden)
        if source.sample is not None:
            scan += self.write(source.sample, shard)
        if source.read_whole and self._purpose == "run":
            # Costs nothing to run, and fails to parse once the table has gained a column.
            scan += (
                f" WHERE true OR ROW({', '.join(['NULL'] * len(relation.columns))})::{name} IS NULL"
            )
        return f"({_select(values)} FROM {scan})"

    def _stand_in(
        self, source: TableSource, used: list[tuple[str, str]], hidden: list[str], shard: Shard
    ) -> str:
        values = []
        for name, real in used:
            pg_type = self._context.carried_type(source.table.columns[real].type, shard)
            values.append((name, f"NULL::{self.type_name(pg_type, shard)}{_collate(pg_type)}"))
        for name in hidden:
            row = f"ROW({', '.join(value for _, value in values)})"
            values.append((name, row if name == WHOLE_ROW else f"NULL::{_HIDDEN_TYPES[name]}"))
        return f"({_select(values)} WHERE false)"

    def _input(self, piece: Piece, shard: Shard) -> str:
        if piece not in self.inputs:
            self.inputs.append(piece)
        position = self.inputs.index(piece)
        if not piece.columns:
            count = self._argument(InputRows(position), types.INT8, shard)
            return f"(SELECT FROM generate_series(1, {count}))"
        values = []
        for number, (name, pg_type) in enumerate(piece.columns):
            if not can_be_sent(pg_type):
                raise UnsupportedError(f"a value of type {pg_type} cannot be sent to a server")
            pg_type = self._context.carried_type(pg_type, shard)
            # unnest would flatten arrays, and not every type's own array has a comma between items.
            as_text = pg_type.kind in (Kind.ARRAY, Kind.OTHER, Kind.ENUM)
            sent = types.array_of(types.TEXT if as_text else replace(pg_type, collation=None))
            value = f"unnest({self._argument(InputColumn(position, number), sent, shard)})"
            if as_text or pg_type.precision is not None:  # unnest drops a type's modifier
                value += f"::{self.type_name(pg_type, shard)}"
            values.append((name, value + _collate(pg_type)))
        return f"({_select(values)})"


def _select(values: list[tuple[str, str]]) -> str:
    named = ((quote.identifier(name), value) for name, value in values)
    return ("SELECT " + ", ".join(v if v == n else f"{v} AS {n}" for n, v in named)).rstrip()


def _collate(pg_type: PgType) -> str:
    collation = (pg_type.element or pg_type).collation
    named = collation is not None and collation.name not in ("", '"default"')
    return f" COLLATE {collation.name}" if collation and named else ""
