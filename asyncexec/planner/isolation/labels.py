"""What is known of the tenant of each row, and of the values that are its ids."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from asyncexec.errors import Option, Phrase, UnsupportedError
from asyncexec.planner.isolation.carriers import EXTREMES, carried, chooses, symbol_of
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.builders import aggregate
from asyncexec.planner.logical.conditions import equals
from asyncexec.planner.logical.expressions import (
    Call,
    ColumnRef,
    expression,
    fields_of,
    identity_of,
)
from asyncexec.planner.logical.plan import own_nodes
from asyncexec.planner.logical.sources import (
    SHARD,
    Binding,
    CteName,
    Level,
    Source,
    TableSource,
    Term,
)
from asyncexec.planner.logical.subqueries import Form, SubLink
from asyncexec.planner.logical.tree import Expr, signature
from asyncexec.sql.tree import strings

LABEL = "(shard)"  # the output in which a subquery passes its rows' labels on
_FOUND = "(id)"  # stands for an id that a subquery finds in the tenant of a source's row

Place = Term | Source  # a column, or any column of a function in FROM


@dataclass(frozen=True)
class Traits:
    """How the columns of some rows bear on their label. Columns are names, or positions."""

    keys: Sequence[frozenset[object]] = ()
    always: bool = False  # each row has a label
    witnesses: Collection[object] = ()  # a row with a value in one of these has a label
    required: Collection[object] = ()  # a row with a label has a value in each of these
    origin: TableSource | None = None  # the table whose `_shard` the label is
    transparent: bool = False  # a condition on the label could be tested on that table instead

    def note_same_tenant(self, other: Traits) -> None:
        """Tells pruning that its rows have no effect but beside `other`'s."""
        if self.origin and self.transparent and other.origin:
            self.origin.conditions.append(equals(label_of(self.origin), label_of(other.origin)))


class Shape(NamedTuple):
    """Of a block whose rows belong to tenants."""

    label: Expr | None  # as it would stand among its outputs; none for a set operation
    traits: Traits
    branches: Sequence[Shape | None] = ()


class Rewritten(NamedTuple):
    block: Block
    shape: Shape | None  # None if its rows belong to no tenant
    within: Source | None = None  # an outer source, to whose tenant its rows are confined


class Label(NamedTuple):
    """Of the rows of an item of FROM. Those of its `members` that a row has are of one tenant."""

    value: Expr
    always: bool
    members: tuple[Source, ...]


@dataclass
class Labels:
    """The sources whose rows belong to tenants, as far as the statement has been rewritten."""

    traits: dict[Source, Traits] = field(default_factory=dict)
    optional: set[Source] = field(default_factory=set)  # an outer join may make them NULL
    # While the clauses after a GROUP BY are rewritten, the label of its groups.
    groups: dict[Level, Expr | None] = field(default_factory=dict)
    confined: set[Level] = field(default_factory=set)  # their rows are of one tenant
    # The subqueries whose value is made of ids, each with the outer source of whose tenant.
    id_values: dict[Level, Source] = field(default_factory=dict)
    # Columns that hold the ids of other sources, as LATERAL VALUES or `unnest` passes them on.
    borrowed: dict[Place, list[Term]] = field(default_factory=dict)
    # Where ids stand without their labels, and what parted them.
    strays: dict[Place | Level, str] = field(default_factory=dict)
    stray_outputs: dict[Level | CteName, dict[int, str]] = field(
        default_factory=dict
    )  # by position
    excluded: Source | None = None  # what ON CONFLICT's row of that name is a row of

    def of(self, source: Source, seen_from: Level | None = None) -> Expr | None:
        """None if it has none, or if its rows have been grouped across tenants."""
        if source not in self.traits:
            return None
        if source.level not in self.groups:
            return label_of(source)
        label = self.groups[source.level]
        if label is None or isinstance(label, ColumnRef) or seen_from in (None, source.level):
            return label
        # A subquery may use a group's columns, but not its expressions.
        return aggregate("pg_catalog.min($1)", in_byte_order(label), of=source.level)

    def is_certain(self, source: Source) -> bool:
        """Whether every row of its block has its label."""
        return self.traits[source].always and source not in self.optional

    def is_witness(self, term: Term | None) -> bool:
        traits = term and self.traits.get(term[0])
        return bool(term and traits and (traits.always or term[1] in traits.witnesses))

    def terms_in(self, value: object) -> list[Term]:
        """Its columns that have a label, without those that only its subqueries use."""
        terms = (term for node in own_nodes(value) for term in self._terms(node))
        return [term for term in terms if self.of(term[0]) is not None]

    def keys_in(self, values: Iterable[Expr], beside: Collection[Term] = ()) -> list[list[_Id]]:
        """Each key of which they have a column, and whose other columns they or `beside` have."""
        ids = {each.term: each for value in values for each in self._ids(value)}
        return [
            [ids[source, name] for name in sorted(map(str, key)) if (source, name) in ids]
            for source in dict.fromkeys(source for source, _ in ids)
            for key in (*self.traits[source].keys, frozenset([_FOUND]))
            if any((source, name) in ids for name in key)
            and all((source, name) in ids or (source, name) in beside for name in key)
        ]

    def of_keys(self, values: Iterable[Expr], beside: Collection[Term] = ()) -> Expr | None:
        """What must be grouped along with them. It is NULL where they hold no id."""
        found: dict[object, Expr] = {}
        for key in self.keys_in(values, beside):
            source = key[0].term[0]
            label, required = self.of(source), (SHARD, *self.traits[source].required)
            assert label is not None
            is_own = identity_of(label) == identity_of(label_of(source))
            if not (
                is_own and any(e.term[1] in required and e.term == self._term(e.value) for e in key)
            ):
                tests = " OR ".join(f"${n + 2} IS NOT NULL" for n in range(len(key)))
                label = expression(f"CASE WHEN {tests} THEN $1 END", label, *(e.value for e in key))
            elif self.is_certain(source):
                return label
            found[signature(label)] = label
        return first_of([*found.values()])

    def ids_in(self, values: Iterable[Expr]) -> list[Term]:
        """The columns that they pass on, keys or not."""
        return [each.term for value in values for each in self._ids(value)]

    def stray_in(self, value: Expr) -> str | None:
        """What has parted an id in it from its label, if anything has."""
        if isinstance(value, SubLink):
            is_a_value = value.form in (Form.VALUE, Form.ARRAY, Form.JSON_ARRAY)
            return self.strays.get(value.block.level) if is_a_value else None
        if isinstance(value, ColumnRef):
            return next(filter(None, map(self.strays.get, _places(value))), None)
        parts = carried(value)
        if isinstance(value, Call) and value.name in EXTREMES:
            return None
        if isinstance(value, Call) and (value.aggregate_of or value.window):
            of_rows = replace(self, groups={}) if value.aggregate_of else self
            ids = [key for key in of_rows.keys_in(parts) if key[0].term[1] != SHARD]
            if ids and not self.keys_in([value]):
                return f"{value.name}(…) over several tenants"
        return next(filter(None, map(self.stray_in, parts)), None)

    def note_same_tenant(self, narrowed: Source, other: Source) -> None:
        """So that only the shards that `other` may be on are read for `narrowed`."""
        self.traits[narrowed].note_same_tenant(self.traits[other])

    def _term(self, node: Expr) -> Term | None:
        path = fields_of(node, "ColumnRef").get("fields", ())
        if self.excluded and len(path) == 2 and all("String" in part for part in path):
            row, name = strings(path)
            return (self.excluded, name) if row == "excluded" else None
        return identity_of(node)

    def _terms(self, node: Expr) -> list[Term]:
        """Those whose value this very node has."""
        if isinstance(node, SubLink) and node.block.level in self.id_values:
            return [(self.id_values[node.block.level], _FOUND)]
        places = _places(node) if isinstance(node, ColumnRef) else ()
        own = [term] if (term := self._term(node)) else []
        return own + [term for place in places for term in self.borrowed.get(place, ())]

    def _ids(self, value: Expr) -> Iterator[_Id]:
        """The columns whose value it passes on, as far as one can tell ids apart by it."""
        if terms := self._terms(value):
            yield from (_Id(term, value) for term in terms if self.of(term[0]) is not None)
            return
        parts = carried(value)
        found = [each for part in parts for each in self._ids(part)]
        if symbol_of(value) == "-" and sum(bool(self.keys_in([part])) for part in parts) == 2:
            return  # a distance
        if isinstance(value, Call) and value.window:
            if not self.keys_in(value.window.get("partitionClause", ())):
                found = [each for each in found if each.term[0].level in self.confined]
        # The value of an aggregate is an id only if its group has a label, as `of` has checked.
        if chooses(value):
            found = [_Id(each.term, value) for each in found]
        yield from found


class _Id(NamedTuple):
    term: Term
    value: Expr  # it is NULL where the expression that it was found in holds no id


def label_of(source: Source) -> ColumnRef:
    name = SHARD if isinstance(source, TableSource) else LABEL
    return ColumnRef(Binding(source, name), (source.alias, name))


def first_of(labels: Sequence[Expr]) -> Expr | None:
    if len(labels) > 1:
        return {"CoalesceExpr": {"args": [*labels]}}
    return labels[0] if labels else None


def in_byte_order(label: Expr) -> Expr:
    """So that it can be sorted without a server."""
    return expression('$1 COLLATE "C"', label)


def same_tenant(a: Expr, b: Expr, *, sure: bool) -> Expr:
    """Unless both are `sure` to be there, a row of no tenant goes with any."""
    return equals(a, b) if sure else expression("($1 = $2) IS NOT FALSE", a, b)


def refusal(cause: str, hint: str) -> UnsupportedError:
    return UnsupportedError(
        Phrase("with ", Option.ISOLATED_JOINS, f", {cause}"), sqlstate="0A000", hint=hint
    )


def _places(column: ColumnRef) -> list[Place]:
    return [column.term, column.source, *column.binding.rivals]
