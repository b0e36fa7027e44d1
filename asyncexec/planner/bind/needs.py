"""Finds which rows of sharded tables a function needs, in terms of its arguments.

`WHERE o.customer_id = $1` needs only the orders with that key. A table that is joined to those by a
key lies with them, and needs nothing more.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from asyncexec.catalog.routines import Routine
from asyncexec.planner.logical.block import Block, SetOp
from asyncexec.planner.logical.conditions import equated
from asyncexec.planner.logical.expressions import (
    Call,
    ColumnRef,
    Param,
    fields_of,
    identity_of,
    items_of,
    parsed,
)
from asyncexec.planner.logical.locality import Lineage, lie_together
from asyncexec.planner.logical.operators import Limit
from asyncexec.planner.logical.sources import TableSource, Term
from asyncexec.planner.logical.subqueries import Form, SubLink, SubqueryScan
from asyncexec.planner.logical.tree import Expr, find, transform
from asyncexec.planner.logical.type_names import cast
from asyncexec.planner.logical.writes import Insert
from asyncexec.sql.function_bodies import VARIABLE, Body, Step
from asyncexec.sql.tree import Tree, string_nodes, strings

_MAX_DEPTH = 16  # of variables that are given each other's values
_COMPUTED_ANYWHERE = frozenset({"A_Const", "TypeCast", "A_Expr", "CoalesceExpr", "FuncCall"})


class Need(NamedTuple):
    """The rows of a table in which some columns have given values."""

    path: tuple[str, ...]
    # Each value is a parse tree in JSON, whose parameters are the function's inputs.
    equal: tuple[tuple[str, str], ...] = ()
    is_hidden: bool = False  # the caller may not see those rows, or may not read the table


class _Varies(Exception):
    """A value is not known when the function is called."""


class Needs:
    def __init__(self, routine: Routine, body: Body, steps: Sequence[tuple[Step, Block]]) -> None:
        self._routine, self._body = routine, body
        self._lineage = Lineage([block for _, block in steps])
        self._given: dict[tuple[str, ...], Expr] = {}  # to variables that get only one value
        self._inserted: dict[Term, Expr] = {}
        # A subquery's row matters only if its outer query's conditions hold for these.
        self._passed: defaultdict[Term, list[Term | Expr]] = defaultdict(list)
        for step, block in steps:
            self._note_subqueries(block)
            self._note_variables(step, block)
            for insert in find(block, Insert):
                self._note_new_rows(insert)

    def of(self, sources: Sequence[TableSource]) -> Iterator[tuple[TableSource, dict[str, str]]]:
        """Those of `sources` with which the others lie, each with the values of its columns."""
        values: dict[TableSource, dict[str, str]] = {source: {} for source in sources}
        equal: set[tuple[Term, Term]] = set()
        for source in sources:
            for name in source.names:
                for found in self._equal_to((source, name), set()):
                    if isinstance(found, tuple):
                        equal.add((found, (source, name)))
                    elif (value := self._known(found)) is not None:
                        values[source].setdefault(source.real_names[name], value)
        waiting = sorted(sources, key=lambda source: _vagueness(source, values[source]))
        while waiting:
            first = waiting.pop(0)
            yield first, values[first]
            local = [first]
            for one in local:
                local += (joined := [s for s in waiting if lie_together(one, s, equal)])
                waiting = [source for source in waiting if source not in joined]

    def _note_variables(self, step: Step, block: Block) -> None:
        once = [n if self._body.assignments[n] == 1 and "." not in n else "" for n in step.into]
        if len(once) == len(block.outputs):
            self._given |= {(n,): value for n, value in zip(once, block.outputs, strict=True)}
        if len(once) == 1 and len(block.outputs) == len(block.names or ()):
            fields = zip(block.names or (), block.outputs, strict=True)
            self._given |= {(once[0], name): value for name, value in fields}

    def _note_subqueries(self, root: Block) -> None:
        for scan in find(root, SubqueryScan):
            for position, name in enumerate(scan.source.names):
                if scan.source.names.count(name) == 1:
                    self._note_passed(scan.block, position, (scan.source, name))
        for test in (condition for block in find(root, Block) for condition in block.conditions):
            if (
                isinstance(test, SubLink)
                and test.form is Form.ANY
                and test.operator in ((), ("=",))
            ):
                for position, value in enumerate(test.tested_values):
                    self._note_passed(test.block, position, value)

    def _note_passed(self, block: Block, position: int, outer: Term | Expr) -> None:
        """Where rows with other values in this output make no difference to the rest."""
        if block.names is None or block.has(Limit) or block.has_grouping_sets:
            return
        for branch in block.leaf.branches if isinstance(block.leaf, SetOp) else ():
            self._note_passed(branch, position, outer)
        term = identity_of(block.outputs[position]) if position < len(block.outputs) else None
        if term and term[0] in block.sources:
            if all(term in map(identity_of, shared) for shared in block.groupings()):
                self._passed[term].append(outer)

    def _note_new_rows(self, insert: Insert) -> None:
        rows = insert.value_rows or [insert.source.outputs if insert.source else ()]
        for position, name in enumerate(insert.fillable):
            values = [row[position] for row in rows if position < len(row)]
            same = len(rows) == 1 or len({self._known(value) or id(value) for value in values}) == 1
            if len(values) == len(rows) and same:
                self._inserted[insert.target, name] = values[0]

    def _equal_to(self, term: Term, seen: set[Term]) -> Iterator[Term | Expr]:
        """What a column equals, in any row that can make a difference."""
        if term in seen:
            return
        seen.add(term)
        source, _ = term
        others = [self._inserted[term]] if term in self._inserted else []
        others += (outer for outer in self._passed[term] if not isinstance(outer, tuple))
        for sides in filter(None, map(_equated, source.conditions)):
            others += (b for a, b in (sides, sides[::-1]) if identity_of(a) == term)
        for other in map(self._followed, others):
            if (column := identity_of(other)) is None:
                is_converted = other not in others and not self._variable(other)
                yield _as_its_column(other, term) if is_converted else other
                continue
            yield from self._equal_to(column, seen)
            if stored := self._lineage.stored(column):
                yield stored
                yield from self._equal_to(stored, seen)
        for outer in self._passed[term]:
            if isinstance(outer, tuple):
                yield from self._equal_to(outer, seen)

    def _followed(self, value: Expr) -> Expr:
        """What a variable was given, if `value` is one."""
        for _ in range(_MAX_DEPTH):
            path = self._variable(value)
            if not path or path not in self._given or self._position(path[0]) is not None:
                break
            value = self._given[path]
        return value

    def _known(self, value: Expr) -> str | None:
        try:
            return json.dumps(self._in_arguments(value, _MAX_DEPTH))
        except _Varies:
            return None

    def _in_arguments(self, root: Any, depth: int) -> Any:
        def rewrite(node: Expr) -> Expr | None:
            if (given := self._followed(node)) is not node and depth:
                return self._in_arguments(given, depth - 1)  # type: ignore[no-any-return]
            if path := self._variable(node):
                return self._argument(path)
            kind, fields = parsed(node)
            if kind not in _COMPUTED_ANYWHERE or (kind == "FuncCall" and not self._is_plain(node)):
                raise _Varies
            return None if isinstance(node, dict) else {kind: self._in_arguments(fields, depth)}

        return transform(root, rewrite)

    def _is_plain(self, call: Expr) -> bool:
        """Whether its caller could compute it as well as the function can."""
        own_session = self._routine.has_settings or self._body.has_effects
        as_another = (
            self._routine.runs_as_another and getattr(call, "name", "") != "current_setting"
        )
        is_call = isinstance(call, Call) and not (call.volatile or call.spans_rows or call.reaches)
        return is_call and not (own_session or as_another)

    def _argument(self, path: tuple[str, ...]) -> Tree:
        position, assigned = self._position(path[0]), self._body.assignments
        if position is None or assigned[path[0]] or assigned[self._routine.inputs[position].name]:
            raise _Varies
        value = {"ParamRef": {"number": position + 1}}
        if path[1:]:
            return {"A_Indirection": {"arg": value, "indirection": string_nodes(path[1:])}}
        return value

    def _position(self, name: str) -> int | None:
        """Among the inputs."""
        routine = self._routine
        numbered = routine.inputs if routine.language == "sql" else routine.parameters
        position = 0
        for number, parameter in enumerate(numbered, 1):
            if parameter.is_input and name in (parameter.name, f"${number}"):
                return position
            position += parameter.is_input
        return None

    def _variable(self, node: Expr) -> tuple[str, ...]:
        """Its name and its fields, if it is a variable or a parameter."""
        kind, fields = parsed(node)
        parts = fields.get("fields") or fields.get("indirection") or ()
        if not all("String" in part for part in parts):
            return ()
        if kind == "A_Indirection":
            whole = self._variable(fields["arg"])
            return whole and (*whole, *strings(parts))
        path: tuple[str, ...] = (*strings(parts),) if kind == "ColumnRef" else ()
        if isinstance(node, Param):
            path = (f"${node.number}",)
        elif isinstance(node, ColumnRef) and is_no_column(node):
            path = node.path
        path = path[path[:1] == (VARIABLE,) :]
        if path[1:] and path[0] == self._routine.name and self._position(path[0]) is None:
            path = path[1:]
        return path and (self._body.aliases.get(path[0], path[0]), *path[1:])


def is_no_column(found: ColumnRef) -> bool:
    """Whether it is a bare name that only a function in FROM might have, as far as is known."""
    rivals = found.binding.rivals
    is_doubtful = len(found.path) == 1 and found.source in rivals and not found.star
    return is_doubtful and all(found.name not in (*s.names, s.alias) for s in rivals)


def _as_its_column(value: Expr, term: Term) -> Expr:
    """A variable has converted it, to a type that can be compared with the column."""
    source, name = term
    if not isinstance(source, TableSource) or name not in source.real_names:
        return value
    return cast(value, source.table.columns[source.real_names[name]].type)


def _equated(condition: Expr) -> tuple[Expr, Expr] | None:
    test = fields_of(condition, "A_Expr")
    if test.get("kind") == "AEXPR_IN" and strings(test["name"]) == ["="]:
        items = items_of(test["rexpr"])
        return (test["lexpr"], items[0]) if len(items) == 1 else None
    return equated(condition)


def _vagueness(source: TableSource, values: dict[str, str]) -> int:
    """Lowest for a table whose known columns tell its shard."""
    if source.table.key in values:
        return 0
    relation = next(iter(source.table.holders), None)
    primary = {name for name, column in source.table.columns.items() if column.in_primary_key}
    keys = (
        [primary, *({*key.columns} for key in relation.foreign_keys.declared)] if relation else []
    )
    return 1 if any(key and key <= values.keys() for key in keys) else 2 if values else 3
