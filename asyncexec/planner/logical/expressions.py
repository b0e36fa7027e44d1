"""The typed nodes of a scalar expression. All its other nodes are as the parser gave them."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from asyncexec.nodes.arguments import Arg, InputRows, RowBound
from asyncexec.planner.logical.sources import INPUT, Binding, Level, Source, TableSource, Term
from asyncexec.planner.logical.tree import Expr, TreeNode, find, signature, transform, walk
from asyncexec.sql import names
from asyncexec.sql.deparse import Template
from asyncexec.sql.parse import expression_tree
from asyncexec.sql.tree import Tree, strings
from asyncexec.values.caching import cached_property
from asyncexec.values.types import PgType

T = TypeVar("T")

TRUE: Tree = {"A_Const": {"boolval": {"boolval": True}}}
NULL: Tree = {"A_Const": {"isnull": True}}
_NO_FIELDS: Tree = {}


@dataclass(frozen=True, eq=False)
class ColumnRef(TreeNode):
    binding: Binding
    path: tuple[str, ...]  # as it is written
    star: bool = False  # `.*` follows the path
    qualified: bool = False  # the path starts with its source's unique alias

    @property
    def source(self) -> Source:
        return self.binding.source

    @property
    def name(self) -> str:
        return self.binding.name

    @property
    def term(self) -> Term:
        return self.binding[:2]

    def signature(self) -> Hashable:
        if self.binding.rivals:
            return self.path, self.star
        source = self.source
        return self.path[0] if self.qualified else source.alias, source.level.depth, self.name


@dataclass(frozen=True, eq=False)
class OutputRef(TreeNode):
    """In GROUP BY, ORDER BY or DISTINCT ON: one of the block's outputs."""

    position: int
    name: str | None = None  # if it is written by name


@dataclass(frozen=True, eq=False)
class Reach(TreeNode):
    """Rows of a sharded table that a function uses, which must lie on the shard that calls it."""

    PARTS = ("values",)

    source: TableSource  # it is in no FROM, but is pruned as if it were
    columns: tuple[str, ...]  # in those rows, these equal the caller's `values`
    values: tuple[Expr, ...]

    @property
    def only_shards(self) -> tuple[str, ...]:
        """Those that see the rows, if one relation has them all."""
        table = self.source.table
        return (*table.relations,) if len(table.holders) == 1 and not table.unread else ()


@dataclass(frozen=True, eq=False)
class Call(TreeNode):
    """A node that calls a function, and what the catalog says of that."""

    PARTS = ("fields", "reaches")

    kind: str
    fields: Tree
    volatile: bool = False
    returns_set: bool = False
    opaque: bool = False  # a user's, which may read a table, a setting or the clock
    reads_tables: bool = False  # as its body shows
    writes: bool = False  # likewise
    reaches: tuple[Reach, ...] = ()
    gives_keys_of: object = None  # a placement, of whose keys each shard's call gives its own
    aggregate_of: Level | None = None
    merges: bool = False  # it is an aggregate of partial results
    by_tenant: bool = False  # it is computed in its row's tenant wherever that can be done
    needs_tenant: str | None = None  # what to call it, if it has no meaning outside a tenant
    runs_in: tuple[str, ...] | None = None  # with isolated=True, the tenants that may have it
    names_tenant: bool = False  # by its schema
    at_most: int | Arg | None = None  # of a ranking: rows that rank lower may be left out

    @property
    def name(self) -> str:
        return strings(self.fields.get("funcname", ()))[-1] if self.kind == "FuncCall" else ""

    @property
    def window(self) -> Tree | None:
        over: Tree | None = self.fields.get("constructor", self.fields).get("over")
        return over

    @property
    def spans_rows(self) -> bool:
        """Whether it takes or gives other than one row."""
        return bool(self.aggregate_of or self.window or self.returns_set)

    def signature(self) -> Hashable:
        return signature({self.kind: self.fields}), self.at_most


@dataclass(frozen=True, eq=False)
class Ordering(TreeNode):
    """An item of ORDER BY."""

    PARTS = ("value",)

    value: Expr
    direction: str = "SORTBY_DEFAULT"
    nulls: str = "SORTBY_NULLS_DEFAULT"
    operator: tuple[str, ...] = ()

    def by(self, value: Expr) -> Ordering:
        return replace(self, value=value)


@dataclass(frozen=True, eq=False)
class UserCast(TreeNode):
    """A cast to a type of which each tenant may have its own copy."""

    PARTS = ("value",)

    value: Expr
    type: PgType


@dataclass(frozen=True, eq=False)
class DefaultOf(TreeNode):
    """A column's default, for where SQL does not take the word DEFAULT."""

    column: str


class Placeholder(TreeNode):
    """A value whose SQL is written only for a given shard and purpose."""


@dataclass(frozen=True, eq=False)
class Param(Placeholder):
    number: int


@dataclass(frozen=True, eq=False)
class Moment(Placeholder):
    """`now()` or one of its kin, as written and as a cast of the statement's one moment."""

    sql: str
    type: str


@dataclass(frozen=True, eq=False)
class RowCount(Placeholder):
    """A LIMIT that is known only once the statement runs."""

    argument: RowBound | InputRows


@dataclass(frozen=True, eq=False)
class OuterValue(Placeholder):
    """Stands for a column of an enclosing query while a subquery is described by itself."""

    term: Term
    type: PgType


@dataclass(frozen=True, eq=False)
class ShardName(Placeholder):
    """The `_shard` of a table; or with none, the name of the shard that runs the statement."""

    source: TableSource | None = None


@dataclass(frozen=True, eq=False)
class Verbatim(Placeholder):
    """SQL that has been written already."""

    template: Template


class Outputs:
    """The outputs of a block that is being made, to which an expression is added only once."""

    def __init__(self, values: Iterable[Expr] = ()) -> None:
        self.values = [*values]

    def position(self, value: Expr) -> int:
        position = self._positions.setdefault(signature(value), len(self.values))
        if position == len(self.values):
            self.values.append(value)
        return position

    @cached_property
    def _positions(self) -> dict[Hashable, int]:
        return {signature(value): at for at, value in reversed([*enumerate(self.values)])}


def expression(sql: str, *operands: Expr) -> Tree:
    """An expression of ours, with `operands` in place of $1, $2, …"""

    def fill(node: Expr) -> Expr | None:
        parameter = fields_of(node, "ParamRef")
        return operands[parameter["number"] - 1] if parameter else None

    return transform(expression_tree(sql), fill)


def column_of(term: Term) -> ColumnRef:
    """For a block that is qualified, or that the planner has made."""
    source, name = term
    return ColumnRef(Binding(source, name), (source.unique_alias, name), qualified=True)


def columns_of(source: Source) -> list[ColumnRef]:
    return [column_of((source, name)) for name in source.names]


def input_column(position: int) -> ColumnRef:
    return column_of((INPUT, f"c{position}"))


def parsed(node: Expr | None) -> tuple[str, Tree]:
    """The parser's kind and fields. Both are empty for a typed node that is no call."""
    if isinstance(node, dict):
        for pair in node.items():
            return pair
    return (node.kind, node.fields) if isinstance(node, Call) else ("", _NO_FIELDS)


def kind_of(node: Expr | None) -> str:
    return parsed(node)[0]


def fields_of(node: Expr | None, kind: str) -> Tree:
    """Empty if it is of another kind."""
    own, fields = parsed(node)
    return fields if own == kind else _NO_FIELDS


def parsed_nodes(root: object) -> Iterator[tuple[str, Tree]]:
    return (parsed(node) for node in walk(root) if isinstance(node, dict | Call))


def has_kind(root: object, *kinds: str) -> bool:
    return any(kind in kinds for kind, _ in parsed_nodes(root))


def items_of(node: Expr) -> Sequence[Expr]:
    """Of a List, with any `Literals` spread out."""
    items: Sequence[Expr] = fields_of(node, "List").get("items", ())
    return fields_of(items[0], "Literals").get("items", items) if items else items


def identity_of(node: Expr | None) -> Term | None:
    """The column that it is, if that is certain."""
    return node.binding.identity if isinstance(node, ColumnRef) else None


def is_star(node: Expr) -> bool:
    return names.is_star(node) if isinstance(node, dict) else getattr(node, "star", False)


def is_untyped(node: Expr) -> bool:
    """Whether it is a literal that takes its type from where it stands."""
    return bool(fields_of(node, "A_Const").keys() & {"sval", "isnull"})


def terms_in(root: object) -> list[Term]:
    return list(dict.fromkeys(column.term for column in find(root, ColumnRef)))


def substitute(root: T, values: Mapping[Term, Expr]) -> T:
    def value_of(node: Expr) -> Expr | None:
        return values.get(node.term) if isinstance(node, ColumnRef) else None

    return transform(root, value_of) if values else root
