"""What is known of the tenant of each row, and of the values that are its ids."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from asyncexec.errors import Option, Phrase, UnsupportedError
from asyncexec.planner.logical.builders import aggregate
from asyncexec.planner.logical.conditions import equals
from asyncexec.planner.logical.expressions import (
    Call,
    ColumnRef,
    expression,
    fields_of,
    identity_of,
    items_of,
    parsed,
)
from asyncexec.planner.logical.plan import own_nodes
from asyncexec.planner.logical.sources import SHARD, Binding, Level, Source, TableSource, Term
from asyncexec.planner.logical.tree import Expr, signature
from asyncexec.sql.tree import strings

LABEL = "(shard)"  # the output in which a subquery passes its rows' labels on
PICK_A_VALUE = frozenset({"min", "max", "any_value"})
_OF_ANOTHER_ROW = PICK_A_VALUE | {"lag", "lead", "first_value", "last_value", "nth_value"}
# Their results tell different arguments apart.
_KEEP_IDS = frozenset(
    "concat concat_ws format md5 lpad to_json to_jsonb json_build_object "
    "jsonb_build_object json_build_array jsonb_build_array".split()
)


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
    # The subqueries whose one value is an id, in the tenant of the row that they refer to.
    id_values: set[Level] = field(default_factory=set)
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
        terms = filter(None, map(self._term, own_nodes(value)))
        return [term for term in terms if self.of(term[0]) is not None]

    def keys_in(self, values: Iterable[Expr], beside: Collection[Term] = ()) -> list[list[_Id]]:
        """Each key of which they have a column, and whose other columns they or `beside` have."""
        ids = {each.term: each for value in values for each in self._ids(value)}
        return [
            [ids[source, name] for name in sorted(map(str, key)) if (source, name) in ids]
            for source in dict.fromkeys(source for source, _ in ids)
            for key in self.traits[source].keys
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

    def note_same_tenant(self, narrowed: Source, other: Source) -> None:
        """So that only the shards that `other` may be on are read for `narrowed`."""
        self.traits[narrowed].note_same_tenant(self.traits[other])

    def _term(self, node: Expr) -> Term | None:
        path = fields_of(node, "ColumnRef").get("fields", ())
        if self.excluded and len(path) == 2 and all("String" in part for part in path):
            row, name = strings(path)
            return (self.excluded, name) if row == "excluded" else None
        return identity_of(node)

    def _ids(self, value: Expr) -> Iterator[_Id]:
        """The columns whose value it passes on, as far as one can tell ids apart by it."""
        kind, fields = parsed(value)
        if term := self._term(value):
            if self.of(term[0]) is not None:
                yield _Id(term, value)
        elif kind in ("TypeCast", "CollateClause"):
            yield from self._ids(fields["arg"])
        elif isinstance(value, Call) and value.aggregate_of and value.name in PICK_A_VALUE:
            for argument in value.fields.get("args", ()):  # an id only if its group has a label
                yield from (_Id(each.term, value) for each in self._ids(argument))
        elif isinstance(value, Call) and value.name in _OF_ANOTHER_ROW and value.window:
            if self.keys_in(value.window.get("partitionClause", ())):  # so of the same tenant
                yield from (_Id(each.term, value) for each in self._ids(value.fields["args"][0]))
        elif kind == "CaseExpr":
            results = [each["CaseWhen"]["result"] for each in fields["args"]]
            for result in filter(None, [*results, fields.get("defresult")]):
                yield from (_Id(each.term, value) for each in self._ids(result))
        elif fields.get("kind") == "AEXPR_NULLIF":
            yield from (_Id(each.term, value) for each in self._ids(fields["lexpr"]))
        else:
            for part in _parts(value):
                yield from self._ids(part)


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


def _parts(value: Expr) -> Sequence[Expr]:
    """Of an expression that strings its operands together, or takes one of them."""
    kind, fields = parsed(value)
    name = strings(fields.get("name") or fields.get("funcname") or ())[-1:]
    if kind == "A_Expr" and name == ["||"]:
        return [fields[side] for side in ("lexpr", "rexpr") if side in fields]
    if kind in ("RowExpr", "CoalesceExpr", "MinMaxExpr") or _KEEP_IDS.intersection(name):
        parts: Sequence[Expr] = fields.get("args", ())
        return parts
    return fields.get("elements", ()) if kind == "A_ArrayExpr" else items_of(value)
