"""Binds a WITH clause."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from asyncexec.planner.logical.block import Block, Cte, With
from asyncexec.planner.logical.sources import CteName
from asyncexec.sql import names
from asyncexec.sql.tree import Tree, strings, unwrap, without


class VisibleCte:
    """In WITH RECURSIVE one may be used before it is defined, so its first use binds it."""

    def __init__(self, name: CteName, bind: Callable[[], Block]) -> None:
        self.name = name
        self._bind: Callable[[], Block] | None = bind
        self._body: Block | None = None

    def body(self) -> Block | None:
        """None inside its own recursion."""
        if (bind := self._bind) is not None:
            self._bind = None
            self._body = bind()
        self.name.recursive |= self._body is None
        return self._body


Ctes = Mapping[str, VisibleCte]


def bind_ctes(
    clause: Tree, outer: Ctes, bind: Callable[[str, Tree, Ctes], Block]
) -> tuple[With, Ctes]:
    """With those that the rest of the statement sees."""
    recursive, visible = clause.get("recursive", False), dict(outer)
    definitions: list[Cte] = []

    def define(name: CteName, fields: Tree, seen: Ctes) -> Block:
        body = bind(*unwrap(fields["ctequery"]), seen)
        name.columns = _columns(fields, body.names)
        definitions.append(Cte(name, body, without(fields, "ctequery")))
        return body

    own = []
    for fields in (node["CommonTableExpr"] for node in clause["ctes"]):
        kind, query = unwrap(fields["ctequery"])
        written = names.output_names(query) if kind == "SelectStmt" else None
        name = CteName(fields["ctename"], _columns(fields, written))
        seen = visible if recursive else dict(visible)
        own.append(VisibleCte(name, partial(define, name, fields, seen)))
        visible[name.name] = own[-1]
    for cte in own:
        cte.body()
    return With((*definitions,), recursive), visible


def _columns(definition: Tree, inner: Sequence[str] | None) -> list[str] | None:
    if inner is None or definition.keys() & {"search_clause", "cycle_clause"}:
        return None
    given = strings(definition.get("aliascolnames", ()))
    return [*given, *inner[len(given) :]]
