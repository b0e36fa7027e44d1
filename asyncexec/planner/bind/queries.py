"""Binds a SELECT: its clauses, and the expressions in them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from asyncexec.catalog.routines import OF_A_VALUE
from asyncexec.errors import PlanError
from asyncexec.planner.bind.arguments import Arguments
from asyncexec.planner.bind.calls import CALL_KINDS, Calls
from asyncexec.planner.bind.ctes import Ctes, bind_ctes
from asyncexec.planner.bind.dependents import group_dependent_columns
from asyncexec.planner.bind.from_clause import FromClause
from asyncexec.planner.bind.namespace import Draft, Namespace, check_hidden_columns_stay_hidden, use
from asyncexec.planner.bind.output_names import implied_name
from asyncexec.planner.bind.overloads import type_name_of
from asyncexec.planner.bind.tables import TableLookup
from asyncexec.planner.bind.user_calls import UserCalls
from asyncexec.planner.logical.block import Block, SetOp, With, stacked
from asyncexec.planner.logical.builders import values_block
from asyncexec.planner.logical.expressions import (
    Call,
    ColumnRef,
    Ordering,
    OutputRef,
    Param,
    is_star,
    parsed,
)
from asyncexec.planner.logical.moments import moment_of
from asyncexec.planner.logical.operators import (
    Aggregate,
    Distinct,
    Filter,
    Limit,
    Lock,
    LockClause,
    Operator,
    Project,
    Sort,
    Values,
    Window,
    members_field,
)
from asyncexec.planner.logical.plan import Plan
from asyncexec.planner.logical.relations import From
from asyncexec.planner.logical.sources import TABLE_NAME, Binding, Level
from asyncexec.planner.logical.subqueries import Form, SubLink
from asyncexec.planner.logical.tree import Expr, transform
from asyncexec.runtime.time_slices import paced
from asyncexec.sql import names
from asyncexec.sql.parse import check_parameter, parse
from asyncexec.sql.tree import Tree, string_nodes, strings, unwrap, without


class Binder:
    """Binds the queries of one statement, which may be nested in each other."""

    def __init__(
        self,
        tables: TableLookup,
        calls: Calls,
        hosts: tuple[str, ...],
        bind_write: Callable[[Binder, str, Tree, Ctes], Block],
    ) -> None:
        self.tables = tables
        self.hosts = hosts
        self.mentions_shard = False
        self.arguments: Arguments | None = None  # while a part of a function's body is bound
        self.user_calls = UserCalls(self, calls)
        self._calls = calls
        self._bind_write = bind_write

    def statement(
        self,
        kind: str,
        fields: Tree,
        ctes: Ctes,
        outer: Namespace | None = None,
        within: Level | None = None,
    ) -> Block:
        if kind == "SelectStmt":
            return self.select(fields, outer, ctes, within)
        return self._bind_write(self, kind, fields, ctes)

    def select(
        self, query: Tree, outer: Namespace | None, ctes: Ctes, within: Level | None
    ) -> Block:
        """`within` is the level that it is a subquery of."""
        query = self.user_calls.with_call_in_from(query) if self.user_calls.moves else query
        level = Level(within.depth + 1, within.outermost or within) if within else Level()
        clause, ctes = self.with_clause(query, outer, ctes, level)
        leaf, space = self.from_clause(query.get("fromClause", ()), level, outer, ctes)
        draft = space.draft
        root: Plan = leaf
        operators: list[Operator | None] = []
        if "branches" in query:
            parts = [branch["query"]["SelectStmt"] for branch in query["branches"]]
            branches = tuple(self.select(part, outer, ctes, within) for part in parts)
            root = SetOp(branches, tuple(branch["joined_by"] for branch in query["branches"][1:]))
            draft.names = branches[0].names
        elif "valuesLists" in query:
            rows = [self._row(row["List"]["items"], space) for row in paced(query["valuesLists"])]
            if not any(rows):  # SQL has no way to write those
                blank = parse(f"SELECT FROM pg_catalog.generate_series(1, {len(rows)})")
                rest = without(query, "valuesLists")
                return self.select(blank[0]["SelectStmt"] | rest, outer, ctes, within)
            root = Values((*rows,))
            known = not any(map(is_star, rows[0]))
            draft.names = values_block(rows[:1]).names if known else None
        else:
            operators.append(self.project(query.get("targetList", ()), space))
        operators += self._clauses(query, space)
        block = Block(stacked(root, operators), draft.names, level, clause)
        note_conditions(level, block.conditions)
        check_hidden_columns_stay_hidden(draft)
        return group_dependent_columns(block)

    def with_clause(
        self, statement: Tree, outer: Namespace | None, ctes: Ctes, level: Level
    ) -> tuple[With | None, Ctes]:
        if "withClause" not in statement:
            return None, ctes
        bind = partial(self.statement, outer=outer, within=level)
        return bind_ctes(statement["withClause"], ctes, bind)

    def from_clause(
        self,
        nodes: Sequence[Tree],
        level: Level,
        outer: Namespace | None,
        ctes: Ctes,
        *,
        writes_first: bool = False,
    ) -> tuple[From, Namespace]:
        empty = Namespace(Draft(level), (), outer, ctes)
        return FromClause(self, empty).bind(nodes, writes_first=writes_first)

    def project(self, targets: Sequence[Tree], space: Namespace) -> Project:
        values, labels, found = [], [], []
        for fields in (node["ResTarget"] for node in targets):
            for star_name, value in self._spread(fields["val"], space):
                name = star_name or names.target_name(fields)
                values.append(value)
                labels.append(None if name == implied_name(value) else name)
                found.append(name)
        space.draft.names = None if None in found else tuple(filter(None, found))
        return Project((*values,), (*labels,))

    def expression(self, root: Any, space: Namespace) -> Any:
        def bind_node(node: Expr) -> Expr | None:
            kind, fields = parsed(node)
            if self.arguments and (value := self.arguments.in_place_of(kind, fields, space)):
                return value
            if written := self.user_calls.as_a_call(kind, fields, space):
                kind, fields = "FuncCall", written
            tenancy = self.tables.search_path.tenancy(kind, fields)
            match kind:
                case "ColumnRef":
                    return self._column(fields, space)
                case "ParamRef":
                    return Param(check_parameter(fields.get("number", 0)))
                case "SubLink" | "JsonArrayQueryConstructor":
                    return self._sublink(kind, fields, space, by_tenant=tenancy.by_tenant)
                case "RowExpr" if "args" in fields:
                    return {kind: fields | {"args": [*self._row(fields["args"], space)]}}
                case "TypeCast" if name := _table_name(fields, space):
                    return name
                case "A_Expr" | "OperatorChain" | "TypeCast" | "A_Indirection":
                    self._calls.note_implicit(kind, fields)
            if moment := moment_of(kind, fields):
                return moment
            if kind not in CALL_KINDS and not tenancy.by_tenant:
                return None
            by_tenant, needs_tenant = tenancy
            call = Call(
                kind, transform(fields, bind_node), by_tenant=by_tenant, needs_tenant=needs_tenant
            )
            if kind not in CALL_KINDS:
                return call
            return self.user_calls.value(self._calls.classify(call, space), fields, space)

        return transform(root, bind_node)

    def _clauses(self, query: Tree, space: Namespace) -> Iterator[Operator | None]:
        """Those that follow the outputs. Binding any of them may find an aggregate or a window."""
        draft = space.draft
        if query.get("distinctClause") == [{}] and draft.names == ():
            raise PlanError("SELECT DISTINCT must have at least one column", sqlstate="42601")
        where, having, windows, count, offset = (
            self.expression(query.get(clause), space)
            for clause in (
                "whereClause",
                "havingClause",
                "windowClause",
                "limitCount",
                "limitOffset",
            )
        )
        keys = tuple(self._key(key, space, grouping=True) for key in query.get("groupClause", ()))
        order = tuple(self._ordering(item["SortBy"], space) for item in query.get("sortClause", ()))
        distinct = tuple(self._key(key, space) for key in query.get("distinctClause", ()) if key)
        yield where and Filter(where)
        if draft.aggregated or keys or having:
            yield Aggregate(keys, having, query.get("groupDistinct", False))
        if draft.windowed or windows:
            yield Window((*(windows or ()),), draft.windowed)
        if "distinctClause" in query:
            yield Distinct(distinct)
        if order:
            yield Sort(order)
        if "lockingClause" in query:
            yield Lock(
                tuple(_lock_clause(node["LockingClause"]) for node in query["lockingClause"])
            )
        if count or offset:
            yield Limit(count, offset, query["limitOption"] == "LIMIT_OPTION_WITH_TIES")

    def _sublink(self, kind: str, fields: Tree, space: Namespace, *, by_tenant: bool) -> SubLink:
        self._calls.note_implicit(kind, fields)
        tested = self.expression(fields.get("testexpr"), space)
        query = (fields.get("subselect") or fields["query"])["SelectStmt"]
        block = self.select(query, space, space.ctes, space.draft.level)
        if kind != "SubLink":
            return SubLink(Form.JSON_ARRAY, block, options=without(fields, "query"))
        operator = (*strings(fields.get("operName", ())),)
        return SubLink(Form(fields["subLinkType"]), block, tested, operator, by_tenant=by_tenant)

    def _row(self, items: Sequence[Tree], space: Namespace) -> tuple[Expr, ...]:
        return tuple(value for item in items for _, value in self._spread(item, space))

    def _spread(self, value: Tree, space: Namespace) -> Sequence[tuple[str | None, Expr]]:
        """An item of a list in which `*` stands for columns."""
        if "ColumnRef" not in value or not names.is_star(value):
            return [(None, self.expression(value, space))]
        path = strings(value["ColumnRef"]["fields"][:-1])
        item = space.find_item(path) if path else None
        if item is None and (path or not space.items):
            return [(None, value)]
        expansion = space.expand(item)
        return [(None, space.star(item, path))] if expansion is None else expansion

    def _column(self, fields: Tree, space: Namespace) -> Expr:
        node = {"ColumnRef": fields}
        if not names.is_star(node):
            found = space.resolve(strings(fields["fields"]))
        elif item := space.find_item(path) if (path := strings(fields["fields"][:-1])) else None:
            row = space.whole_row(item, *path)
            found = space.star(item, path) if row.binding.rivals else row
        else:
            return node
        if isinstance(found, ColumnRef):
            if found.name not in found.source.names:
                self._calls.note_implicit("ColumnRef", fields)
            if type_name := type_name_of(found):
                self._calls.note_type(type_name, OF_A_VALUE)
        return found

    def _ordering(self, fields: Tree, space: Namespace) -> Ordering:
        self.tables.search_path.tenancy("SortBy", fields)
        self._calls.note_implicit("SortBy", fields)
        operator = (*strings(fields.get("useOp", ())),)
        value = self._key(fields["node"], space)
        return Ordering(value, fields["sortby_dir"], fields["sortby_nulls"], operator)

    def _key(self, item: Tree, space: Namespace, *, grouping: bool = False) -> Expr:
        """An item of GROUP BY, ORDER BY or DISTINCT ON, where a name or number may be an output."""
        kind, fields = unwrap(item)
        if grouping and (part := members_field(item)):
            members = [self._key(member, space, grouping=True) for member in fields.get(part, ())]
            return {kind: fields | ({part: members} if members else {})}
        known = space.draft.names
        if kind == "A_Const" and "ival" in fields:
            position = fields["ival"].get("ival", 0) - 1
            return OutputRef(position) if 0 <= position < len(known or ()) else item
        if kind == "ColumnRef" and len(fields["fields"]) == 1 and not names.is_star(item):
            [name] = strings(fields["fields"])
            if known and name in known and not (grouping and space.has_column(name)):
                if not (grouping and any(each.open_sources for each in space.items)):
                    return OutputRef(known.index(name), name)
                space.draft.names = None  # it may be an input column after all
            if known is None and not space.has_column(name):
                return item
        bound: Expr = self.expression(item, space)
        return bound


def note_conditions(level: Level, conditions: list[Expr]) -> None:
    level.filters = conditions
    for source in level.sources:
        source.conditions += conditions


def _lock_clause(fields: Tree) -> LockClause:
    aliases = tuple(item["RangeVar"]["relname"] for item in fields.get("lockedRels", ()))
    return LockClause(fields["strength"], fields["waitPolicy"], aliases)


def _table_name(cast: Tree, space: Namespace) -> ColumnRef | None:
    """For `tableoid::regclass`."""
    path = cast["arg"].get("ColumnRef", {}).get("fields", ())
    if (
        path[-1:] != string_nodes(["tableoid"])
        or strings(cast["typeName"]["names"])[-1] != "regclass"
    ):
        return None
    found = space.resolve(strings(path))
    if (
        not (isinstance(found, ColumnRef) and found.binding.direct)
        or "tableoid" in found.source.names
    ):
        return None
    return ColumnRef(use(Binding(found.source, TABLE_NAME)), (found.source.alias, TABLE_NAME))
