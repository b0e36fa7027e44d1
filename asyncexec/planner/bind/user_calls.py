"""Binds the calls of functions that read or write sharded tables.

A call is first left as it is, with a `Reach` for each table, by which the plan is checked. If that
shows it to run on the wrong shard, the statement is bound again, and the call is *moved*: it
becomes a subquery, which the planner runs where its rows are.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import Any, Protocol

from asyncexec.catalog.routines import Routine
from asyncexec.planner.bind import inlining
from asyncexec.planner.bind.arguments import (
    Arguments,
    aliases_in,
    can_be_moved,
    default_of,
    with_aliases,
)
from asyncexec.planner.bind.calls import Calls
from asyncexec.planner.bind.ctes import Ctes
from asyncexec.planner.bind.footprints import Footprint
from asyncexec.planner.bind.namespace import Namespace, use
from asyncexec.planner.bind.needs import Need
from asyncexec.planner.bind.overloads import arguments_for
from asyncexec.planner.bind.tables import TableLookup
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.conditions import equals
from asyncexec.planner.logical.expressions import Call, ColumnRef, Reach, identity_of
from asyncexec.planner.logical.sources import Binding, Level, TableSource
from asyncexec.planner.logical.tree import Expr
from asyncexec.sql.parse import expression_tree
from asyncexec.sql.tree import Tree, column, select, strings, target

_ANYWHERE = "\0anywhere"  # no SQL has such a name


class BodyBinder(Protocol):
    tables: TableLookup
    arguments: Arguments | None

    def select(
        self, query: Tree, outer: Namespace | None, ctes: Ctes, within: Level | None
    ) -> Block: ...

    def expression(self, root: Any, space: Namespace) -> Any: ...


class UserCalls:
    def __init__(self, binder: BodyBinder, calls: Calls) -> None:
        self.moves = False
        self._binder = binder
        self._calls = calls

    def as_a_call(self, kind: str, fields: Tree, space: Namespace) -> Tree | None:
        """The fields of `f(t)`, for a `t.f` or a `(t).f` that can mean nothing else."""
        parts = fields.get("fields", ()) if kind == "ColumnRef" else ()
        if kind == "A_Indirection":
            parts = [
                *fields["arg"].get("ColumnRef", {}).get("fields", [{}]),
                *fields["indirection"],
            ]
        if len(parts) != 2 or not all("String" in part for part in parts):
            return None
        alias, name = strings(parts)
        item = space.find_item([alias])
        if item is None or not isinstance(item.source, TableSource) or item.matches(name):
            return None
        is_hidden = any(outer.has_column(alias) for outer in space.outward())
        if is_hidden or not any(function.is_users for function in self._calls.overloads([name])):
            return None
        call: Tree = expression_tree("f()")["FuncCall"]
        return call | {"funcname": parts[1:], "args": [column(alias)]}

    def value(self, call: Call, written: Tree, space: Namespace) -> Expr:
        """`written` is the call's fields before they were bound."""
        found = self._calls.needy(call)
        if not found:
            return call
        if self.moves:
            meant = _the_one(found)
            if meant and (inlined := self._inlined(*meant, call, written, space)):
                return inlined
            # The call stays, so a server may yet choose an overload that needs nothing.
            meant = _the_one([each for each in found if each[1].needs or each[1].volatile])
            if meant and (moved := self._beside_its_rows(*meant, call, written, space)):
                return moved
        reaches = (
            self._reach(need, self._keys(routine, call, space), space)
            for routine, footprint in found
            for need in sorted(footprint.needs)
        )
        keys = meant[1].gives_keys_of if (meant := _the_one(found)) else None
        return replace(call, reaches=(*reaches,), gives_keys_of=keys)

    def rows(self, item: Tree, alias: str, space: Namespace) -> Block | None:
        """For the fields of a RangeFunction, if it is to be a subquery."""
        [first, *others] = (each["List"]["items"] for each in item["functions"])
        written = first[0].get("FuncCall")
        if not self.moves or others or first[1] or item.keys() & {"ordinality", "coldeflist"}:
            return None
        overloads = self._calls.overloads(strings(written["funcname"])) if written else ()
        if not any(overload.is_users and overload.returns_set for overload in overloads):
            return None
        call = self._binder.expression(first[0], space)
        found = self._calls.needy(call) if isinstance(call, Call) else []
        if not (meant := _the_one(found)):
            return None
        routine, footprint = meant
        if not (query := self._query(routine, footprint, call, space, in_from=True)):
            return None
        assert footprint.shape is not None
        rows = inlining.as_rows(routine, footprint.shape, query, alias)
        with self._inside(self._moved(routine, written, space)):
            return self._binder.select(rows, None, {}, space.draft.level)

    def with_call_in_from(self, query: Tree) -> Tree:
        """`SELECT f()` as `SELECT * FROM f()`, where a set of values can become a subquery."""
        [first, *others] = query.get("targetList") or [{"ResTarget": {"val": {}}}]
        call = first["ResTarget"]["val"].get("FuncCall")
        if not call or others or query.keys() - {*select(), "targetList"}:
            return query
        routines = self._calls.routines(strings(call["funcname"]))
        if not routines or not all(each.returns_set and not each.outputs for each in routines):
            return query
        name = first["ResTarget"].get("name") or routines[0].name
        functions = [{"List": {"items": [{"FuncCall": call}, {}]}}]
        item = {"RangeFunction": {"functions": functions, "alias": {"aliasname": name}}}
        return select(targetList=[target(column(name))], fromClause=[item])

    def columns(self, item: Tree) -> list[str] | None:
        """For the bound fields of a RangeFunction, if its function must run where its rows are.

        With these names the planner can treat it as it does a table.
        """
        [first, *others] = (each["List"]["items"][0] for each in item["functions"])
        if others or item.keys() & {"ordinality", "coldeflist"} or not isinstance(first, Call):
            return None
        if not (meant := _the_one(self._calls.needy(first))):
            return None
        routine, footprint = meant
        # Those of another composite type could change with no guard to notice.
        rows = {table.name for table in (*footprint.reached.tables, *footprint.reached.views)}
        is_guarded = not routine.fields or (routine.result and routine.result.type_name in rows)
        names = [column.name for column in routine.outputs]
        is_a_row = len(names) > 1 or bool(routine.fields and routine.outputs == [*routine.fields])
        return names if is_guarded and is_a_row and all(names) and not routine.has_rival else None

    def _inlined(
        self, routine: Routine, footprint: Footprint, call: Call, written: Tree, space: Namespace
    ) -> Expr | None:
        if not (query := self._query(routine, footprint, call, space, in_from=False)):
            return None
        assert footprint.shape is not None
        value = inlining.as_a_value(routine, footprint.shape, query)
        with self._inside(self._moved(routine, written, space)):
            return self._bound_apart(value, space)

    def _query(
        self, routine: Routine, footprint: Footprint, call: Call, space: Namespace, *, in_from: bool
    ) -> Tree | None:
        """The function's own, if that can stand in its place."""
        shape, given = footprint.shape, self._movable(routine, call, space)
        if shape is None or given is None:
            return None
        if not inlining.can_stand_in(routine, shape, in_from=in_from):
            return None
        return inlining.with_other_aliases(shape.query, aliases_in(given), routine)

    def _beside_its_rows(
        self, routine: Routine, footprint: Footprint, call: Call, written: Tree, space: Namespace
    ) -> Expr | None:
        needs, given = sorted(footprint.needs), self._movable(routine, call, space)
        if given is None or footprint.volatile or call.spans_rows or routine.kind != "f":
            return None
        keys = self._keys(routine, call, space)
        if not (anchors := self._anchors(needs, keys, space)) or routine.gives_a_record:
            return None
        taken = aliases_in(given)
        alias = next(name for n in count(1) if (name := f"keyed_{n}") not in taken)
        moved, names = self._moved(routine, written, space), [f"\0{n}" for n in range(len(anchors))]
        outside = self._binder.arguments

        def the_call(name: str, inside: Namespace) -> Expr | None:
            if name not in (_ANYWHERE, *names):
                return None
            with self._inside(outside):
                args = self._binder.expression(written.get("args", []), space)
            fields = call.fields | ({"args": [*map(with_aliases, args)]} if args else {})
            if name == _ANYWHERE:
                return replace(call, fields=fields, volatile=False)
            # Each of its other tables is compared with the row that it is called beside.
            anchor = {v: column(alias, c) for c, v in anchors[names.index(name)].equal}
            known = {v: self._binder.expression(c, inside) for v, c in anchor.items()}
            reaches = (self._reach(need, keys, space, known) for need in needs)
            return replace(call, fields=fields, volatile=False, reaches=(*reaches,))

        with self._inside(replace(moved, made_up=the_call)):
            return self._bound_apart(
                inlining.beside_its_rows(anchors, alias, names, _ANYWHERE), space
            )

    def _anchors(self, needs: Sequence[Need], keys: Arguments, space: Namespace) -> Sequence[Need]:
        """Rows beside which it can be called. If there are none, it needs no row at all.

        They are its own, if one value finds them all. Else they are like the caller's row.
        """
        values = [{value for _, value in need.equal} for need in needs]
        is_hidden = self._calls.of_tenants or any(need.is_hidden for need in needs)
        if not is_hidden and (len(needs) == 1 or set.intersection(*values)):
            return needs
        columns: defaultdict[TableSource, dict[str, str]] = defaultdict(dict)
        for text in sorted(set().union(*values)) if not self._calls.in_a_write else ():
            with self._inside(keys):
                term = identity_of(self._bound_apart(json.loads(text), space))
            if term and isinstance(source := term[0], TableSource) and term[1] in source.names:
                columns[source][text] = term[1]
        for source, found in columns.items():
            # A NULL in one of several would hide the row, though the others still find something.
            kept = {v: n for v, n in found.items() if len(found) == 1 or source.is_never_null(n)}
            table = source.table
            is_plain = source.sharded and not (table.files or table.named_shard)
            if is_plain and all(own & kept.keys() for own in values):
                equal = ((source.real_names[name], value) for value, name in kept.items())
                return [Need(self._calls.path_of(table), (*equal,))]
        return ()

    def _reach(
        self, need: Need, keys: Arguments, space: Namespace, known: dict[str, Expr] | None = None
    ) -> Reach:
        tables, outer = self._binder.tables, space.draft.level
        level = Level(outer.depth + 1, outer.outermost or outer)
        source = tables.source(tables.find(need.path), {"inh": True}, need.path[-1], level)
        source.is_implied = True
        columns: dict[str, Expr] = {}
        for name, text in need.equal:
            with self._inside(keys):
                value = self._bound_apart(json.loads(text), space)
            source.conditions.append(equals(ColumnRef(use(Binding(source, name)), (name,)), value))
            if identity_of(beside := value if known is None else known.get(text, {})):
                columns[name] = beside
        return Reach(source, (*columns,), (*columns.values(),))

    def _movable(self, routine: Routine, call: Call, space: Namespace) -> Sequence[Expr] | None:
        """Its arguments, if they can be computed in a subquery."""
        given = [*(arguments_for(routine, call.fields) or {}).values()]
        gathers = any(parameter.mode == "v" for parameter in routine.inputs)
        fixed = not (gathers or (call.volatile and self._calls.in_a_write))
        return given if fixed and all(can_be_moved(value, space) for value in given) else None

    def _keys(self, routine: Routine, call: Call, space: Namespace) -> Arguments:
        given = arguments_for(routine, call.fields) or {}
        return Arguments(routine, self._or_default(routine, given.get, space), only_keys=True)

    def _moved(self, routine: Routine, written: Tree, space: Namespace) -> Arguments:
        """Each use is bound by itself, since a subquery can stand in only one place."""
        given, outside = arguments_for(routine, written) or {}, self._binder.arguments

        def value(position: int) -> Expr | None:
            if position not in given:
                return None
            with self._inside(outside):
                return with_aliases(self._binder.expression(given[position], space))

        return Arguments(routine, self._or_default(routine, value, space))

    def _or_default(
        self, routine: Routine, given: Callable[[int], Expr | None], space: Namespace
    ) -> Callable[[int], Expr | None]:
        def value(position: int) -> Expr | None:
            if (found := given(position)) is not None:
                return found
            default = default_of(routine, position)
            return default and self._bound_apart(default, space)

        return value

    def _bound_apart(self, value: Tree, space: Namespace) -> Expr:
        """It is in the caller's query, but sees none of that one's names."""
        bound: Expr = self._binder.expression(value, Namespace(space.draft, (), None, {}))
        return bound

    @contextmanager
    def _inside(self, arguments: Arguments | None) -> Iterator[None]:
        binder = self._binder
        before, binder.arguments = binder.arguments, arguments
        try:
            yield
        finally:
            binder.arguments = before


def _the_one(meanings: Sequence[tuple[Routine, Footprint]]) -> tuple[Routine, Footprint] | None:
    """The function that a call is sure to mean, if its defaults can be computed anywhere."""
    plain = [each for each in meanings if each[0].kind or each[1].needs or each[1].volatile]
    return plain[0] if len(plain) == 1 else None
