"""Finds the fields of anonymous records, which their text does not show and their binary must.

No server says what those are. So the expression that makes a record is taken apart, and the shard
that has described the statement describes each field in a statement of its own.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from asyncexec.errors import PlanError, ShardError, ShardUnavailable, UnsupportedError
from asyncexec.postgres.protocol.pipeline import DescribeStep
from asyncexec.server.wire.directory import Directory
from asyncexec.server.wire.types import ARRAY_OF, RECORD, UNKNOWN, WireType
from asyncexec.sql import tree
from asyncexec.sql.deparse import Holes, deparse
from asyncexec.sql.names import is_star
from asyncexec.sql.parse import parse
from asyncexec.sql.tree import Tree, unwrap
from asyncexec.topology.shard import Shard

_Scope = Callable[[Tree], Tree]  # gives a statement whose one column is an expression
_RECORDS = ARRAY_OF[RECORD.oid]
_SCOPE_CLAUSES = ("withClause", "fromClause", "windowClause")


class _Unknown(Exception):
    pass


class RecordTypes:
    """For `sql`, whose parameters have these OIDs on `shard`."""

    def __init__(self, directory: Directory, shard: Shard, sql: str, oids: tuple[int, ...]) -> None:
        self._directory = directory
        self._shard = shard
        self._sql = sql
        self._parameter_oids = oids

    async def of_column(self, position: int, width: int, described: WireType) -> WireType:
        """Still as it was `described`, if nothing more can be told."""
        if described not in (RECORD, _RECORDS) or not self._sql:
            return described
        try:
            _, select = unwrap(parse(self._sql, generated=True)[0])
            values = [node["ResTarget"]["val"] for node in select.get("targetList", ())]
            if "relation" in select or len(values) != width or any(map(is_star, values)):
                names = ", ".join(f"c{n}" for n in range(width))
                sql = f"WITH q({names}) AS ({self._sql}\n) SELECT FROM q"
                _, select = unwrap(parse(sql, generated=True)[0])
                values = [tree.column("q", f"c{n}") for n in range(width)]
            found = await self._of(values[position], _scope_of(select))
        except ShardUnavailable:
            raise
        except (_Unknown, PlanError, ShardError, UnsupportedError):
            return described
        return found if found.oid == described.oid else described

    async def _of(self, value: Tree, scope: _Scope) -> WireType:
        match unwrap(value):
            case "RowExpr", fields if not any(map(is_star, fields.get("args", ()))):
                parts = [await self._of(field, scope) for field in fields.get("args", ())]
                return replace(RECORD, parts=tuple(parts))
            case "A_Const", {"sval": _} | {"isnull": True}:
                return UNKNOWN
        [described] = await self._describe(scope(value))
        if described not in (RECORD, _RECORDS):
            return described
        match unwrap(value):
            case "FuncCall", {"funcname": [*_, {"String": {"sval": "array_agg"}}], "args": [item]}:
                return _array_of(await self._of(item, scope))
            case "SubLink", {"subselect": {"SelectStmt": {"targetList": [target]} as select}}:
                inner = _scope_of(select)
                found = await self._of(target["ResTarget"]["val"], lambda v: scope(_one(inner(v))))
                return _array_of(found) if described is _RECORDS else found
        expanded = {"A_Indirection": {"arg": value, "indirection": [{"A_Star": {}}]}}
        parts = await self._describe(scope(expanded))
        return replace(RECORD, parts=tuple(parts))

    async def _describe(self, statement: Tree) -> list[WireType]:
        directory, shard = self._directory, self._shard
        step = DescribeStep(b"", deparse(statement, Holes()).fill(str), self._parameter_oids)
        async with directory.asking(shard, directory.settings_on(shard)) as asking:
            await asking.ask(step)
        oids = [field.type_oid for field in step.fields or ()]
        known = await directory.types(shard, oids)
        if len(found := list(filter(None, map(known.get, oids)))) < len(oids):
            raise _Unknown
        return found


def _scope_of(select: Tree) -> _Scope:
    """Without GROUP BY, so that an aggregate's argument can stand by itself."""
    clauses = {name: select[name] for name in _SCOPE_CLAUSES if name in select}
    return lambda value: {"SelectStmt": tree.select(targetList=[tree.target(value)], **clauses)}


def _one(statement: Tree) -> Tree:
    return {"SubLink": {"subLinkType": "EXPR_SUBLINK", "subselect": statement}}


def _array_of(item: WireType) -> WireType:
    """Arrays of arrays are arrays of more dimensions."""
    return item if item.form == "array" else replace(_RECORDS, parts=(item,))
