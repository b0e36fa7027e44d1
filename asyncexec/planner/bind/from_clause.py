"""Binds the items of one FROM clause."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

from asyncexec.catalog.catalog import Table
from asyncexec.catalog.views import Trait
from asyncexec.errors import PlanError
from asyncexec.planner import drift
from asyncexec.planner.bind.ctes import Ctes, VisibleCte
from asyncexec.planner.bind.namespace import Field, Item, Namespace, use
from asyncexec.planner.bind.ordinality import with_ordinality_kept
from asyncexec.planner.bind.sealed_views import Parts, traits_of
from asyncexec.planner.bind.tables import TableLookup, renamed_columns
from asyncexec.planner.bind.user_calls import UserCalls
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.distribution import JoinKind
from asyncexec.planner.logical.expressions import TRUE, Call, ColumnRef, Moment, expression
from asyncexec.planner.logical.operators import Aggregate, Distinct, Limit, Project
from asyncexec.planner.logical.relations import From, FromItem, FunctionScan, Join, Scan
from asyncexec.planner.logical.sources import (
    SHARD,
    SYSTEM_COLUMNS,
    Binding,
    Level,
    Source,
    TableSource,
)
from asyncexec.planner.logical.subqueries import CteScan, SubqueryScan
from asyncexec.planner.sqlgen.unparse import sample_template
from asyncexec.sql import names
from asyncexec.sql.parse import parse
from asyncexec.sql.tree import Tree, integer, strings, unwrap, without

AS_IT_IS = "table"  # a field of a RangeVar of ours, whose table has been found
_JOIN_KINDS: dict[str, JoinKind] = {
    "JOIN_INNER": "inner",
    "JOIN_LEFT": "left",
    "JOIN_RIGHT": "right",
    "JOIN_FULL": "full",
}


class QueryBinder(Protocol):
    """What binds the queries and expressions that stand in FROM."""

    tables: TableLookup
    user_calls: UserCalls
    hosts: tuple[str, ...]
    mentions_shard: bool

    def select(
        self, query: Tree, outer: Namespace | None, ctes: Ctes, within: Level | None
    ) -> Block: ...

    def expression(self, root: Any, space: Namespace) -> Any: ...


class FromClause:
    def __init__(self, binder: QueryBinder, empty: Namespace) -> None:
        self._binder = binder
        self._empty = empty
        self._level = empty.draft.level

    def bind(self, nodes: Sequence[Tree], *, writes_first: bool) -> tuple[From, Namespace]:
        bound: list[FromItem] = []
        items: list[Item] = []
        for node in nodes:
            written = writes_first and not bound
            one, item = self._written(node["RangeVar"]) if written else self._item(node, items)
            bound.append(one)
            items = [*items, item]
        return From((*bound,)), self._seeing(items)

    def _seeing(self, items: Sequence[Item]) -> Namespace:
        return replace(self._empty, items=items)

    def _item(self, node: Tree, before: list[Item]) -> tuple[FromItem, Item]:
        kind, fields = unwrap(node)
        match kind:
            case "JoinExpr":
                return self._join(fields, before)
            case "RangeVar":
                return self._relation(fields, None)
            case "RangeTableSample":
                return self._relation(fields["relation"]["RangeVar"], fields)
            case "RangeSubselect":
                lateral, empty = fields.get("lateral", False), self._empty
                outer = self._seeing(before) if lateral else empty.parent
                query = fields["subquery"]["SelectStmt"]
                block = self._binder.select(query, outer, empty.ctes, self._level)
                alias = fields.get("alias") or {"aliasname": self._unused_alias("unnamed_subquery")}
                return self._subquery(block, alias, lateral=lateral)
        alias, space = fields.get("alias", {}), self._seeing(before)
        name = alias.get("aliasname") or _function_name(fields)
        if kind == "RangeFunction" and (rows := self._binder.user_calls.rows(fields, name, space)):
            return self._subquery(rows, alias | {"aliasname": name}, lateral=bool(rows.needs))
        bound = self._binder.expression(fields, space)
        source, known = Source(name, strings(alias.get("colnames", ())), self._level), None
        if kind == "RangeFunction":
            if known := self._binder.user_calls.columns(bound):
                source.names = renamed_columns(known, alias)
            bound = bound | _with_moments_callable(fields, bound, name)
        scan = FunctionScan(source, name, kind, bound, self._binder.hosts)
        return scan, self._leaf(source, known=bool(known))

    def _leaf(self, source: Source, *, known: bool = True) -> Item:
        self._level.sources.append(source)
        fields = [Field.of(source, column) for column in source.names]
        open_sources = [] if known else [source]
        return Item(source.alias, fields, source, open_sources=open_sources, leaves=[source])

    def _subquery(
        self, block: Block, alias: Tree, *, lateral: bool = False
    ) -> tuple[FromItem, Item]:
        source = Source(alias["aliasname"], renamed_columns(block.names or (), alias), self._level)
        if _row_by_row(block) and block.names is not None:
            pairs = zip(block.outputs, source.names, strict=False)
            passed = [
                (value.binding, name) for value, name in pairs if isinstance(value, ColumnRef)
            ]
            block.level.passes_on = source, passed
        given = (*strings(alias.get("colnames", ())),)
        scan = SubqueryScan(source, source.alias, block, given, lateral)
        return scan, self._leaf(source, known=block.names is not None)

    def _written(self, reference: Tree) -> tuple[FromItem, Item]:
        found = reference.get(AS_IT_IS) or self._binder.tables.find(path_of(reference))
        table = replace(found, written=True)
        return self._named(reference, lambda alias: self._table(table, reference, alias, None))

    def _relation(self, reference: Tree, sample: Tree | None) -> tuple[FromItem, Item]:
        path, tables = path_of(reference), self._binder.tables
        if len(path) == 1 and (cte := self._empty.ctes.get(path[0])):
            if sample is not None:
                raise PlanError(
                    "TABLESAMPLE clause can only be applied to tables and materialized views",
                    sqlstate="0A000",
                )
            return self._cte(cte, reference.get("alias"))
        table = reference.get(AS_IT_IS) or tables.find(path)
        if sample is None and AS_IT_IS not in reference and tables.expands(table):
            return self._named(reference, lambda alias: self._view(table, reference, alias))
        return self._named(reference, lambda alias: self._table(table, reference, alias, sample))

    def _named(
        self, reference: Tree, bind: Callable[[str], tuple[FromItem, Item]]
    ) -> tuple[FromItem, Item]:
        path = path_of(reference)
        name = reference.get("alias", {}).get("aliasname", path[-1])
        # Two shards' tables of one name may both go without an alias.
        qualifier = path[0] if len(path) > 1 and "alias" not in reference else None
        bound, item = bind(self._unused_alias(name) if qualifier else name)
        item.name, item.qualifier = name, qualifier
        return bound, item

    def _cte(self, cte: VisibleCte, alias: Tree | None) -> tuple[FromItem, Item]:
        body, columns = cte.body(), cte.name.columns
        name = alias["aliasname"] if alias else cte.name.name
        source = Source(name, renamed_columns(columns or (), alias or {}), self._level)
        scan = CteScan(source, name, cte.name, body, alias)
        return scan, self._leaf(source, known=columns is not None)

    def _view(self, view: Table, reference: Tree, alias: str) -> tuple[FromItem, Item]:
        query = parse(drift.view_query(view), generated=True)[0]["SelectStmt"]
        if parts := self._binder.tables.parts_of(view, query):
            return self._parts(parts, reference, alias)
        if Trait.IS_A_BARRIER in traits_of(view) and not query.keys() & {
            "limitCount",
            "limitOffset",
        }:
            # No condition of the statement may see a row that the view leaves out.
            query |= {"limitOffset": integer(0), "limitOption": "LIMIT_OPTION_COUNT"}
        with self._binder.tables.inside_view(view):
            block = self._binder.select(with_ordinality_kept(query), None, {}, self._level)
        labelled = _with_shard_column(block) if self._binder.mentions_shard else None
        names = reference.get("alias", {}) | {"aliasname": alias}
        bound, item = self._subquery(labelled or block, names)
        if labelled:
            item.hidden.append(item.fields.pop())
        return bound, item

    def _parts(self, parts: Parts, reference: Tree, alias: str) -> tuple[FromItem, Item]:
        if parts.finish is None:
            return self._table(parts.table, reference, alias, None)
        own = {"relname": parts.table.name, "inh": True, AS_IT_IS: parts.table}
        query = parts.finish | {"fromClause": [{"RangeVar": own}]}
        block = self._binder.select(query, None, {}, self._level)
        return self._subquery(block, reference.get("alias", {}) | {"aliasname": alias})

    def _table(
        self, table: Table, reference: Tree, alias: str, sample: Tree | None
    ) -> tuple[FromItem, Item]:
        source = self._binder.tables.source(table, reference, alias, self._level)
        if sample is not None:
            clause = self._binder.expression(without(sample, "relation"), self._empty)
            self._binder.tables.check_sample(clause)
            source.sample = sample_template(clause)
        item = self._leaf(source)
        hidden = (*SYSTEM_COLUMNS * bool(source.table.relations), *[SHARD] * source.sharded)
        item.hidden = [Field.of(source, name) for name in hidden if name not in source.names]
        return Scan(source, alias), item

    def _unused_alias(self, name: str) -> str:
        taken = {source.alias for source in self._level.sources}
        candidates = (name, *(f"{name[:55]}_{n}" for n in range(2, len(taken) + 3)))
        return next(candidate for candidate in candidates if candidate not in taken)

    def _join(self, fields: Tree, before: list[Item]) -> tuple[FromItem, Item]:
        left_side, left = self._item(fields["larg"], before)
        right_side, right = self._item(fields["rarg"], [*before, left])
        kind, item = _JOIN_KINDS[fields["jointype"]], Item.joining(left, right)
        on = self._binder.expression(fields.get("quals"), self._seeing([left, right]))
        using, natural = strings(fields.get("usingClause", ())), fields.get("isNatural", False)
        if natural and item.open_sources:
            item.pin_all()
        elif natural:  # as USING, so that neither hidden nor unread columns can change it
            using, natural = item.common_columns(), False
            on = None if using else TRUE
        equalities = item.merge_columns(using, kind)
        alias, using_alias = fields.get("alias"), fields.get("join_using_alias")
        join = Join(
            left_side, right_side, kind, on, (*using,), (*equalities,), natural, alias, using_alias
        )
        narrowed = {"inner": item, "left": right, "right": left}.get(kind)
        for source in narrowed.leaves if narrowed else ():
            source.conditions += join.conditions
        if using_alias:
            item.name_merged_columns(using_alias["aliasname"])
        if alias:
            if "colnames" in alias:
                item.pin_all()
            item.rename(alias["aliasname"], renamed_columns([f.name for f in item.fields], alias))
        return join, item


def path_of(reference: Tree) -> list[str]:
    return [reference[p] for p in ("catalogname", "schemaname", "relname") if p in reference]


def _with_shard_column(view: Block) -> Block | None:
    """A view has `_shard` if each of its rows is made from a row of one sharded table."""
    sharded = [
        s
        for s in view.level.sources
        if SHARD in s.names or (isinstance(s, TableSource) and s.sharded)
    ]
    project = view.find(Project)
    if len(sharded) != 1 or not _row_by_row(view) or view.names is None or SHARD in view.names:
        return None
    assert project is not None
    label = ColumnRef(use(Binding(sharded[0], SHARD)), (sharded[0].alias, SHARD))
    labelled = view.with_(replace(project, values=(*project.values, label)))
    return replace(labelled, names=(*view.names, SHARD))


def _row_by_row(block: Block) -> bool:
    return block.is_select and not (block.windowed or block.has(Aggregate, Distinct, Limit))


def _with_moments_callable(written: Tree, bound: Tree, name: str) -> Tree:
    """FROM takes a call, but not the bare value or the subquery that may stand for one."""
    keeps_its_name = len(bound["functions"]) == 1 or "colnames" in bound.get("alias", {})
    changes: Tree = {"functions": []}
    for before, after in zip(written["functions"], bound["functions"], strict=True):
        call, *rest = after["List"]["items"]
        is_moved = "FuncCall" in before["List"]["items"][0] and not isinstance(call, Call | Moment)
        if is_moved or (isinstance(call, Moment) and keeps_its_name):
            call = expression("coalesce($1)", call)
            changes["alias"] = bound.get("alias") or {"aliasname": name}
        elif isinstance(call, Moment):  # it is left to one server's clock
            call = Call(*unwrap(before["List"]["items"][0]), volatile=True)
        changes["functions"].append({"List": {"items": [call, *rest]}})
    return changes


def _function_name(fields: Tree) -> str:
    calls = (each["List"]["items"][0] for each in fields.get("functions", ()))
    call = next(calls, None)
    return (call and names.target_name({"val": call})) or "xmltable"
