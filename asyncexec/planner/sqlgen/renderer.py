"""Fills the holes of a statement for the shard that will run it."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Literal

from asyncexec.catalog.database import Attribute, Relation
from asyncexec.errors import UnsupportedError
from asyncexec.nodes.arguments import Arg, InputColumn, InputRows, instant_sql
from asyncexec.planner.logical.expressions import (
    Moment,
    OuterValue,
    Param,
    RowCount,
    ShardName,
    Verbatim,
)
from asyncexec.planner.logical.plan import Subplan
from asyncexec.planner.logical.relations import BatchScan, MatchScan, Scan, SubplanScan
from asyncexec.planner.logical.sources import (
    SHARD,
    SYSTEM_COLUMNS,
    TABLE_NAME,
    WHOLE_ROW,
    TableSource,
)
from asyncexec.planner.logical.type_names import check_can_be_sent, is_users
from asyncexec.planner.sqlgen.shard_types import ShardTypes
from asyncexec.planner.sqlgen.unparse import WrittenTable
from asyncexec.planner.sqlgen.writes import ByShard
from asyncexec.postgres.codec.sent_arrays import travels_as_text
from asyncexec.sql import quote
from asyncexec.sql.deparse import Template
from asyncexec.topology.shard import Shard
from asyncexec.values import types
from asyncexec.values.types import Kind, PgType

_UNKNOWN_ROWS = 100
_MAX_TABLE_COLUMNS = 1600
_HIDDEN_TYPES = {SHARD: "text", TABLE_NAME: "regclass", WHOLE_ROW: "record"} | dict(
    zip(SYSTEM_COLUMNS, ("oid", "tid", "xid", "xid", "cid", "cid"), strict=True)
)


Purpose = Literal["run", "check", "describe", "estimate"]


class SqlRenderer:
    """Writes one statement, and collects its arguments.

    To "check" a statement its parameters keep their numbers, to "describe" one they are NULL, and
    to "estimate" one the server is told no more than the caller's own. In all three, an empty
    relation stands in for a table that the shard lacks.
    """

    def __init__(
        self,
        shard_types: ShardTypes,
        parameters: Sequence[PgType],
        purpose: Purpose,
        *,
        has_args: bool = False,
        routed: Collection[Subplan] = (),
    ) -> None:
        """Each shard is sent only its own rows of the subplans that are `routed`."""
        self.arguments: dict[Hashable, PgType] = {}
        self.inputs: list[Subplan] = []
        self.reads_own_rows = False  # of its shard, as no other shard could
        self.tables: set[str] = set()
        self._types = shard_types
        self._parameters = parameters
        self._has_args = has_args
        self._purpose = purpose
        self._routed = routed
        self._numbers: dict[Hashable, int] = {}

    def render(self, template: Template, shard: Shard, *others: Shard) -> str:
        """With `others`, a table stands for its rows on all these shards of one database."""

        def fill(held: object) -> str:
            match held:
                case Scan(source) if others:
                    scans = (self._table(source, each, as_query=True) for each in (shard, *others))
                    return f"({' UNION ALL '.join(scans)})"
                case Scan(source):
                    return self._table(source, shard)
                case Subplan():
                    return self._input(held, shard)
                case SubplanScan():
                    return self._input(held.subplan, shard)
                case BatchScan():
                    return self._with_matches(held, shard)
                case MatchScan():
                    return self._matches(held, shard)
                case OuterValue(_, pg_type):
                    name = self._types.name(pg_type, shard)
                    return f"CAST((SELECT NULL::{name}{_collate(pg_type)}) AS {name})"
                case WrittenTable(source):
                    self.reads_own_rows = True
                    relation = self._written(source, shard)
                    self.tables.add(name := quote.qualified(relation.schema, relation.name))
                    return name
                case ShardName(source):
                    holder = shard.name
                    if source:
                        holder = source.table.holders[self._written(source, shard)]
                    return f"{quote.literal(holder)}::text"
                case ByShard(templates):
                    return self.render(templates[shard.name], shard)
                case PgType():
                    return self._carried(held, shard)
                case Verbatim(inner):
                    return self.render(inner, shard)
                case Param(number) if self._purpose == "check":
                    return f"${number}"
                case Param(number):
                    pg_type = self._parameters[number - 1]
                    return self._argument(Arg(number, pg_type), pg_type, shard)
                case Moment(sql, cast):
                    if self._purpose != "run":
                        return sql
                    return instant_sql(
                        sql, cast, lambda at: self._argument(at, types.TIMESTAMPTZ, shard)
                    )
            assert isinstance(held, RowCount)
            return self._argument(held.argument, types.INT8, shard)

        return template.fill(fill)

    def rows_of(self, subplan: Subplan, shard: Shard) -> InputRows:
        """The argument that counts the rows of `subplan` that `shard` is sent."""
        if subplan not in self.inputs:
            self.inputs.append(subplan)
        return InputRows(
            self.inputs.index(subplan), shard.name if subplan in self._routed else None
        )

    def _written(self, source: TableSource, shard: Shard) -> Relation:
        """One shard checks all the parts of a statement, though some may write only others."""
        relations = source.table.relations
        is_elsewhere = shard.name not in relations and self._purpose != "run"
        return next(iter(relations.values())) if is_elsewhere else relations[shard.name]

    def _argument(self, argument: Hashable, pg_type: PgType, shard: Shard) -> str:
        name, estimating = self._types.name(pg_type, shard), self._purpose == "estimate"
        given = isinstance(argument, Arg) and self._has_args
        if self._purpose == "run" or (estimating and given):
            self.arguments[argument] = pg_type
            value = f"${self._numbers.setdefault(argument, len(self._numbers) + 1)}"
        else:
            value = f"(SELECT NULL::{name})" if estimating else "NULL"
        if is_users(pg_type):
            value += "::text"  # one parameter may meet several tenants' copies of its type
        return f"CAST({value} AS {name})"

    def _table(self, source: TableSource, shard: Shard, *, as_query: bool = False) -> str:
        table = source.table
        relation = table.relations.get(shard.name)
        hidden = [
            name for name in _HIDDEN_TYPES if name in source.used and name not in source.names
        ]
        # With every column there, the server can suggest the right one for a misspelling.
        offered = self._purpose == "check" and (relation is not None or not table.relations)
        offered &= len(source.real_names) <= _MAX_TABLE_COLUMNS  # a file may have more
        used = [
            (name, real)
            for name, real in source.real_names.items()
            if name in source.used or (offered and _is_offered(table.columns, relation, real))
        ]
        if relation is None or table.vacant:
            assert self._purpose != "run" or table.vacant
            return self._stand_in(source, used, hidden, shard)
        self.reads_own_rows |= source.sharded or table.named_shard
        name = quote.qualified(relation.schema, relation.name)
        scan = ("ONLY " if source.only else "") + name
        self.tables.add(scan)
        renamed = any(visible != real for visible, real in source.real_names.items())
        if not (as_query or hidden or renamed or source.sample):
            return scan
        computed = {
            SHARD: f"{quote.literal(table.holders[relation])}::text",
            TABLE_NAME: "tableoid::regclass",
            WHOLE_ROW: f"CAST({quote.identifier(relation.name)}.* AS {name})",
        }
        values = [(visible, quote.identifier(real)) for visible, real in used]
        values += ((column, computed.get(column, column)) for column in hidden)
        if source.sample is not None:
            scan += self.render(source.sample, shard)
        return f"({_select(values)} FROM {scan})"

    def _stand_in(
        self, source: TableSource, used: list[tuple[str, str]], hidden: list[str], shard: Shard
    ) -> str:
        values = []
        for name, real in used:
            pg_type = self._types.carried(source.table.columns[real].type, shard)
            if pg_type.kind is Kind.ARROW:
                raise UnsupportedError(
                    f'column "{real}" of "{source.table.name}" is Arrow\'s {pg_type}, '
                    "which has no counterpart in PostgreSQL"
                )
            values.append((name, f"NULL::{self._types.name(pg_type, shard)}{_collate(pg_type)}"))
        for name in hidden:
            row = f"ROW({', '.join(value for _, value in values)})"
            values.append((name, row if name == WHOLE_ROW else f"NULL::{_HIDDEN_TYPES[name]}"))
        return f"({_select(values)} WHERE false)"

    def _input(self, subplan: Subplan, shard: Shard) -> str:
        rows = self.rows_of(subplan, shard)
        if self._purpose == "estimate":
            # The server must not know the values, nor take them to be the same in each row.
            nulls = {
                name: self._restored(f"NULL::{self._carried(t, shard)}", t, shard)
                for name, t in subplan.columns
            }
            unknown = [
                (c, f"CASE WHEN n > 0 THEN (SELECT {null}) END") for c, null in nulls.items()
            ]
            count = round(subplan.estimated_rows or _UNKNOWN_ROWS)
            return f"({_select(unknown)} FROM generate_series(1, {count}) n)"
        if not subplan.columns:
            return f"(SELECT FROM generate_series(1, {self._argument(rows, types.INT8, shard)}))"
        values = []
        for number, (name, pg_type) in enumerate(subplan.columns):
            check_can_be_sent(pg_type)
            carried = self._types.carried(pg_type, shard)
            item = types.TEXT if travels_as_text(carried) else replace(carried, collation=None)
            column = InputColumn(rows.table, number, rows.shard)
            array = self._argument(column, types.array_of(item), shard)
            values.append((name, self._restored(f"unnest({array})", pg_type, shard)))
        return f"({_select(values)})"

    def _carried(self, pg_type: PgType, shard: Shard) -> str:
        return self._types.name(self._types.carried(pg_type, shard), shard)

    def _restored(self, item: str, pg_type: PgType, shard: Shard) -> str:
        pg_type = self._types.carried(pg_type, shard)
        if travels_as_text(pg_type) or pg_type.precision is not None:  # unnest drops a modifier
            item += f"::{self._types.name(pg_type, shard)}"
        return item + _collate(pg_type)

    def _matches(self, scan: MatchScan, shard: Shard) -> str:
        arrays = [f"{scan.batch.alias}.m{scan.position}_{n}" for n in range(len(scan.columns))]
        values = [
            (f"c{n}", self._restored(f"unnest({array})", column.type, shard))
            for n, (array, column) in enumerate(zip(arrays[1:], scan.columns[1:], strict=True))
        ]
        return f"({_select(values or [('n', f'unnest({arrays[0]})')])})"

    def _with_matches(self, held: BatchScan, shard: Shard) -> str:
        """Grouped into arrays first, so that no row has to search all the matches."""
        *_, position, number = (column.name for column in held.batch.columns)
        joins = ""
        for which, subplan in enumerate(held.matches):
            arrays = ", ".join(
                f"array_agg({name}{'::text' * travels_as_text(pg_type)}) AS m{which}_{n}"
                for n, (name, pg_type) in enumerate(subplan.columns)
            )
            grouped = (
                f"SELECT c0 AS n{which}, {arrays} FROM {self._input(subplan, shard)} m GROUP BY 1"
            )
            joins += f" LEFT JOIN ({grouped}) m{which} ON n{which} = {number}"
        return f"(SELECT * FROM {self._input(held.batch, shard)} r{joins} ORDER BY {position})"


def _is_offered(columns: Mapping[str, Attribute], relation: Relation | None, name: str) -> bool:
    return name in relation.columns if relation else columns[name].type.kind is not Kind.ARROW


def _select(values: list[tuple[str, str]]) -> str:
    named = ((quote.identifier(name), value) for name, value in values)
    return ("SELECT " + ", ".join(v if v == n else f"{v} AS {n}" for n, v in named)).rstrip()


def _collate(pg_type: PgType) -> str:
    collation = (pg_type.element or pg_type).collation
    named = collation is not None and collation.name not in ("", '"default"')
    return f" COLLATE {collation.name}" if collation and named else ""
