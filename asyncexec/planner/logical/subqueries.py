"""The three ways in which one block uses another: as a value, in FROM, and by a CTE's name."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, StrEnum, auto
from typing import TypeVar

from asyncexec.planner.logical.block import Block, Cte, With
from asyncexec.planner.logical.conditions import equalities
from asyncexec.planner.logical.distribution import ANYWHERE, SCATTERED, Distribution
from asyncexec.planner.logical.expressions import fields_of, identity_of, is_untyped, kind_of
from asyncexec.planner.logical.plan import Subquery, Symbol, computed_beside
from asyncexec.planner.logical.relations import Leaf
from asyncexec.planner.logical.sources import CteName, Source, TableSource
from asyncexec.planner.logical.tree import Expr, find, signature, transform
from asyncexec.sql.tree import Tree
from asyncexec.values.caching import cached_property

T = TypeVar("T")


class Form(StrEnum):
    EXISTS = "EXISTS_SUBLINK"
    ANY = "ANY_SUBLINK"
    ALL = "ALL_SUBLINK"
    VALUE = "EXPR_SUBLINK"
    ARRAY = "ARRAY_SUBLINK"
    JSON_ARRAY = "JsonArrayQueryConstructor"


class LinkOrigin(Enum):
    """Why the planner has added an EXISTS."""

    SEMI_JOIN = auto()
    NARROWS = auto()  # it follows from other conditions, so it may be dropped


@dataclass(frozen=True, eq=False)
class SubLink(Subquery):
    PARTS = ("tested", "block")

    form: Form
    block: Block
    tested: Expr | None = None
    operator: tuple[str, ...] = ()  # none, for IN
    options: Tree | None = None  # of JSON_ARRAY
    by_tenant: bool = False  # as a Call may be, for its operator
    origin: LinkOrigin | None = field(default=None, compare=False)

    @property
    def tested_values(self) -> list[Expr]:
        """One for each column of the subquery."""
        if kind_of(self.tested) == "RowExpr":
            return [*fields_of(self.tested, "RowExpr").get("args", ())]
        return [] if self.tested is None else [self.tested]

    def computed_beside(self, rows: Distribution) -> Distribution:
        return rows if self._compares_keys(rows, never_null=True) else _per_row(rows, self.block)

    def filters_in_place(self, rows: Distribution) -> bool:
        return self._compares_keys(rows, never_null=False)

    def _compares_keys(self, outer: Distribution, *, never_null: bool) -> bool:
        """Whether it is `key IN (SELECT key …)`, which each shard can decide for its own rows."""
        if self.form is not Form.ANY or self.operator not in ((), ("=",)):
            return False
        if not computed_beside(outer, self.tested).spread:
            return False
        inner = self.block.distribution
        if not inner.spread or not {*outer.shards} <= {*inner.shards}:
            return False
        equal = {(identity_of(value), at) for at, value in enumerate(self.tested_values)}
        return outer.meets(inner, equal, never_null=never_null)


@dataclass(frozen=True, eq=False)
class SubqueryScan(Leaf):
    PARTS = ("block",)

    block: Block
    column_aliases: tuple[str, ...] = ()
    lateral: bool = False

    @cached_property
    def distribution(self) -> Distribution:
        return _as_source(self.block.distribution, self.source)

    def lateral_to(self, outer: Distribution) -> Distribution:
        return _per_row(outer, self.block) if self.lateral else SCATTERED


@dataclass(frozen=True, eq=False)
class CteScan(Leaf):
    """`body` is the definition's, or None inside the recursion itself. No walk looks into it."""

    cte: CteName
    body: Block | None
    written_alias: Tree | None = None

    @property
    def needs(self) -> Collection[Symbol]:
        return (self.cte,)

    @property
    def tables(self) -> Sequence[TableSource]:
        return self.body.tables if self.body else ()

    @cached_property
    def distribution(self) -> Distribution:
        rows = self.body.distribution if self.body else ANYWHERE
        spans_shards = self.cte.recursive and rows.spread and not self.cte.stays_in_tenant
        return SCATTERED if spans_shards else _as_source(rows, self.source)

    def signature(self) -> Hashable:
        return self.cte.name, signature(self.written_alias)


def has_untyped_output(block: Block) -> bool:
    """A bare literal takes its type from the other branches, so its branch cannot stand alone."""
    return any(map(is_untyped, block.outputs))


def relinked(root: T, bodies: dict[CteName, Block] | None = None) -> T:
    """After a rewriting: each reference to a common table expression is told of its new body."""
    known = {} if bodies is None else bodies

    def relink(node: Expr) -> Expr | None:
        if isinstance(node, CteScan) and node.body and known.get(node.cte, node.body) != node.body:
            return replace(node, body=known[node.cte])
        if not isinstance(node, Block) or node.ctes is None:
            return None
        definitions = []
        for definition in node.ctes.definitions:
            known[definition.name] = body = relinked(definition.body, known)
            definitions.append(replace(definition, body=body))
        ctes = replace(node.ctes, definitions=tuple(definitions))
        return replace(node, root=relinked(node.root, known), ctes=ctes)

    return transform(root, relink)


def with_recursions_linked(block: Block) -> Block:
    """Inside a recursion too, each reference to it tells which tables its rows come from."""
    bodies = {each.name: each.body for each in find(block, Cte) if each.name.recursive}

    def link(node: Expr) -> Expr | None:
        if isinstance(node, CteScan) and node.body is None:
            return replace(node, body=bodies[node.cte])
        return None

    return relinked(transform(block, link)) if bodies else block


def with_ctes(block: Block, outer: With | None) -> Block:
    """With its own copy of those of an enclosing block that it refers to."""
    ctes = outer.followed_by(block.ctes) if outer else block.ctes
    return without_unused_ctes(replace(block, ctes=ctes))


def without_unused_ctes(block: Block) -> Block:
    if block.ctes is None:
        return block
    used = {scan.cte for scan in find(block.root, CteScan)}
    kept: list[Cte] = []
    for definition in reversed(block.ctes.definitions):
        if definition.name in used:
            kept.insert(0, definition)
            used.update(scan.cte for scan in find(definition, CteScan))
    if len(kept) == len(block.ctes.definitions):
        return block
    return replace(block, ctes=replace(block.ctes, definitions=tuple(kept)) if kept else None)


def _per_row(outer: Distribution, block: Block) -> Distribution:
    """Of `outer`, if `block` is run for each of its rows."""
    if block.distribution.whole:
        return outer.join(block.distribution, "left")
    rows = block.row_distribution
    if block.is_set_operation or not (rows.spread and outer.spread):
        return SCATTERED
    return outer.join(rows, "left", set(equalities(block.conditions)))


def _as_source(rows: Distribution, source: Source) -> Distribution:
    return rows.renamed((at, (source, name)) for at, name in enumerate(source.names))
