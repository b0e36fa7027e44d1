"""Follows a column through subqueries to the table or the subplan that it comes from."""

from collections.abc import Collection

from asyncexec.catalog.database import Attribute
from asyncexec.planner.logical.expressions import identity_of
from asyncexec.planner.logical.relations import Leaf, SubplanScan
from asyncexec.planner.logical.sources import SHARD, TableSource, Term
from asyncexec.planner.logical.subqueries import SubqueryScan
from asyncexec.planner.logical.tree import find
from asyncexec.values import types
from asyncexec.values.types import INTEGERS, Kind, PgType


class Origins:
    def __init__(self, root: object) -> None:
        self._leaves = {leaf.source: leaf for leaf in find(root, Leaf)}

    def table_column(self, term: Term) -> tuple[TableSource, str] | None:
        source, name = self._first(term)
        return (source, name) if isinstance(source, TableSource) and name in source.names else None

    def is_shard_name(self, term: Term) -> bool:
        """Whether it is a table's `_shard`."""
        source, name = self._first(term)
        return isinstance(source, TableSource) and name == SHARD and name not in source.names

    def are_of_one_row(self, terms: Collection[Term]) -> bool:
        """Whether they are one table's `_shard` and other columns of that table."""
        tables = {self._first(term)[0] for term in terms}
        return len(tables) == 1 and any(map(self.is_shard_name, terms))

    def attribute(self, term: Term) -> Attribute | None:
        if (found := self.table_column(term)) is None:
            return None
        return found[0].table.columns[found[0].real_names[found[1]]]

    def type_of(self, term: Term) -> PgType | None:
        source, name = self._first(term)
        if isinstance(leaf := self._leaves.get(source), SubplanScan):
            return dict(leaf.subplan.columns)[name]
        if attribute := self.attribute(term):
            return attribute.type
        return types.TEXT if isinstance(source, TableSource) and name == SHARD else None

    def _first(self, term: Term) -> Term:
        source, name = term
        leaf = self._leaves.get(source)
        if not isinstance(leaf, SubqueryScan) or leaf.block.names is None:
            return term
        if isinstance(source, TableSource):  # its rows are sent in its place
            return term
        inner = dict(zip(source.names, map(identity_of, leaf.block.outputs), strict=False)).get(
            name
        )
        return self._first(inner) if inner else term


def compare_alike(a: PgType | None, b: PgType | None) -> bool:
    """Whether values of the two types are equal just when they would be as either type."""
    if a is None or b is None or any(t.collation and not t.collation.deterministic for t in (a, b)):
        return False
    if a.kind in INTEGERS:
        return b.kind in INTEGERS
    return a.kind is b.kind and a.kind not in (Kind.ARRAY, Kind.OTHER)
