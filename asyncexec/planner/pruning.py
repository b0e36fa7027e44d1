"""Leaves out the shards that cannot have a wanted row, by `_shard` and by the placements.

Every condition that counts here is false for NULL, so it prunes under an outer join too.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial

from asyncexec.catalog.catalog import Catalog, Table
from asyncexec.config.placement.keys import MAX_NAME_BYTES, NotAKey, read_key
from asyncexec.config.placement.placements import Locator
from asyncexec.config.reserved_names import UNDISCOVERED
from asyncexec.planner.logical.bound import Bound
from asyncexec.planner.logical.conditions import equalities
from asyncexec.planner.logical.expressions import (
    Param,
    fields_of,
    identity_of,
    items_of,
    kind_of,
    parsed,
)
from asyncexec.planner.logical.sources import SHARD, Source, TableSource
from asyncexec.planner.logical.tree import Expr
from asyncexec.planner.logical.writes import Insert
from asyncexec.planner.spanning_keys import may_update_elsewhere
from asyncexec.runtime.time_slices import paced
from asyncexec.sql.lifted import LiftedList
from asyncexec.sql.tree import strings
from asyncexec.values.types import INTEGERS, NUMERICS, Kind, PgType

Kept = frozenset[str] | None  # None is all
Test = Callable[[Sequence[object]], Kept]  # of the statement's arguments
_Value = Callable[[Sequence[object]], object]
_Locate = Callable[[str, object], set[str]]  # an operator and a value that is not NULL

_OTHER_NAMES = {Kind.TEXT: ["varchar"], Kind.DECIMAL: ["numeric"]}
_WHOLE = re.compile(r"[-\d{,}NUL]++")
_FLIPPED = {"<": ">", ">": "<", "<=": ">=", ">=": "<="}


class Pruner:
    def __init__(self, bound: Bound, catalog: Catalog) -> None:
        self.unknown_names: set[str] = set()  # that `_shard` was compared with
        self._catalog = catalog
        # What a condition on `_shard` may keep besides the shards that are known.
        self._unknown: set[str] = set()
        if catalog.options.discover:
            placed = (n for p in catalog.options.placements for n in (*p.shards, *p.by_shard))
            self._unknown = {UNDISCOVERED, *placed} - catalog.all_shards.keys()
        writes = bound.writes
        self._arrivals = {write.arrivals for write in writes}
        self._filled = self._arrivals | {
            w.target for w in writes if isinstance(w, Insert) and w.source
        }
        # Which shard has the row that ON CONFLICT updates is found out only as it runs.
        self._unpruned = {
            w.target for w in writes if isinstance(w, Insert) and may_update_elsewhere(catalog, w)
        }
        if catalog.options.runs_per_tenant:
            self._tests = [self._for_tenant(source) for source in bound.tables]
        else:
            self._tests = [self._for_table(source, frozenset()) for source in bound.tables]

    def kept(self, args: Sequence[object]) -> tuple[Kept, ...]:
        """For each table in order."""
        return tuple([test and test(args) for test in self._tests])

    def _for_tenant(self, source: TableSource) -> Test | None:
        """All tables of a query run in the same tenants, which its outermost WHERE chooses."""
        level = source.level.outermost or source.level
        if not source.sharded:
            return None
        own = [
            s
            for s in level.sources
            if isinstance(s, TableSource) and len(s.table.holders) == len(s.table.relations)
        ]
        test = _all_of(
            [
                self._condition(c, (s, name), locate)
                for s in own
                for name, locate in self._keys(s).items()
                for c in level.filters
            ]
        )
        shared = len(source.table.holders) < len(source.table.relations)
        return partial(_with_holders, source.table, test) if test and shared else test

    def _for_table(self, source: TableSource, seen: frozenset[Source]) -> Test | None:
        if source in self._unpruned:
            return None
        seen |= {source}
        test = _all_of(
            [
                self._for_column(source, name, locate, seen)
                for name, locate in self._keys(source).items()
            ]
            + [self._for_table(other, seen) for other in _beside(source) if other not in seen]
        )
        shared = source in self._filled and len(source.table.holders) < len(source.table.relations)
        shared |= source in self._arrivals  # a key that no shard takes may be given to no row
        return partial(_with_holders, source.table, test) if test and shared else test

    def _keys(self, source: TableSource) -> Mapping[str, _Locate]:
        table, catalog = source.table, self._catalog
        keys: dict[str, _Locate] = (
            {SHARD: self._by_name} if source.sharded and SHARD not in source.names else {}
        )
        if locator := catalog.locator(table):
            for name, real in source.real_names.items():
                if real == table.key:
                    keys[name] = (
                        partial(_for_new_row, locator, table.columns[real].modifier)
                        if source in self._filled
                        else partial(_by_placement, locator)
                    )
        return keys

    def _for_column(
        self, source: Source, name: str, locate: _Locate, seen: frozenset[Source]
    ) -> Test | None:
        tests = [
            self._condition(condition, (source, name), locate) for condition in source.conditions
        ]
        for ours, (other, theirs) in equalities(source.conditions):
            if (
                ours == (source, name)
                and other not in seen
                and _same_family(source, name, other, theirs)
            ):
                tests.append(self._for_column(other, theirs, locate, seen | {other}))
        if passed := source.level.passes_on:
            outer, columns = passed
            tests += (
                self._for_column(outer, new, locate, seen)
                for binding, new in columns
                if binding.identity == (source, name)
                and binding.direct
                and outer.names.count(new) == 1
            )
        return _all_of(tests)

    def _by_name(self, operator: str, value: object) -> set[str]:
        names = self._catalog.all_shards
        if not isinstance(value, str):
            raise NotAKey
        if operator == "=":
            if value not in names:
                self.unknown_names.add(value)
                return {value, *self._unknown}
            return {value}
        if operator == "<>":
            return names.keys() - {value} | self._unknown
        if operator in ("~~", "!~~") and "\\" not in value and value.count("%") < 4:
            pattern = "".join({"%": ".*", "_": "."}.get(c) or re.escape(c) for c in value)
            return self._unknown | {
                n for n in names if bool(re.fullmatch(pattern, n, re.DOTALL)) == (operator == "~~")
            }
        raise NotAKey

    def _condition(self, node: Expr, column: object, locate: _Locate) -> Test | None:
        kind, fields = parsed(node)
        if kind == "BoolExpr" and fields["boolop"] != "NOT_EXPR":
            parts = [self._condition(arg, column, locate) for arg in fields["args"]]
            return _all_of(parts) if fields["boolop"] == "AND_EXPR" else _any_of(parts)
        if kind != "A_Expr" or "lexpr" not in fields:
            return None
        form, operator, other = fields["kind"], ".".join(strings(fields["name"])), fields["rexpr"]
        if identity_of(fields["lexpr"]) != column:
            if form != "AEXPR_OP" or identity_of(other) != column or "~" in operator:
                return None
            operator, other = _FLIPPED.get(operator, operator), fields["lexpr"]
        locator: Locator | None = locate.args[0] if isinstance(locate, partial) else None

        def compare(operator: str, item: Expr, many: bool = False) -> Test | None:
            if array := _unnested(item):  # which only the rows of an INSERT can be
                item, many = array, True
            value = key_value(item, locator.key_type if locator else None)
            if many:
                every = locator.shards if locator else None
                return value and partial(_locate_any, locate, operator, value, every)
            return value and partial(_locate, locate, operator, value)

        if form in ("AEXPR_OP", "AEXPR_LIKE"):
            return compare(operator, other)
        if form == "AEXPR_BETWEEN":
            return _all_of(list(map(compare, (">=", "<="), items_of(other))))
        if form == "AEXPR_IN":
            return (_any_of if operator == "=" else _all_of)(
                [compare(operator, i) for i in paced(items_of(other))]
            )
        if form == "AEXPR_OP_ANY" and kind_of(other) == "A_ArrayExpr":
            return _any_of(
                [compare(operator, i) for i in paced(other["A_ArrayExpr"].get("elements", ()))]
            )
        return compare(operator, other, many=True) if form == "AEXPR_OP_ANY" else None


def _with_holders(table: Table, test: Test, args: Sequence[object]) -> Kept:
    """A table that several tenants see is kept under the name of the first."""
    kept = test(args)
    seen = {table.holders[table.relations[name]] for name in kept or () if name in table.relations}
    return kept | seen if kept and seen else None


def _beside(source: TableSource) -> Iterator[TableSource]:
    """The tables with whose rows its own are joined by `_shard`, or along a foreign key."""
    equal = {pair for pair in equalities(source.conditions) if pair[0][0] is source}
    for other in {other for _, (other, _) in equal}:
        if isinstance(other, TableSource) and any(
            family == theirs
            and all(((source, a), (other, b)) in equal for a, b in zip(ours, names, strict=True))
            for family, ours in _links(source)
            for theirs, names in _links(other)
        ):
            yield other


def _links(source: TableSource) -> Sequence[tuple[object, tuple[str, ...]]]:
    table = source.table
    has_shard = source.sharded and SHARD not in source.names and table.files is None
    is_own = len(table.holders) == len(table.relations)
    return [*source.links, (SHARD, (SHARD,))] if has_shard and is_own else source.links


def _same_family(source: Source, name: str, other: Source, theirs: str) -> bool:
    if not isinstance(source, TableSource) or not isinstance(other, TableSource):
        return False
    if SHARD in (name, theirs):
        return name == theirs
    a, b = source.table, other.table
    if (
        a.placement is not b.placement
        or other.real_names.get(theirs) != b.key
        or not (a.key and b.key)
    ):
        return False
    kinds = {a.columns[a.key].type.kind, b.columns[b.key].type.kind}
    return len(kinds) == 1 or kinds <= {*INTEGERS}


def key_value(node: Expr, key_type: PgType | None) -> _Value | None:
    kind, fields = parsed(node)
    if kind == "TypeCast":
        # Only a cast that cannot change a value that is a key.
        wanted = key_type.kind if key_type else Kind.TEXT
        harmless: Collection[str] = (*INTEGERS, "numeric") if wanted in INTEGERS else (wanted,)
        harmless = (*harmless, *_OTHER_NAMES.get(wanted, ()))
        name, value = strings(fields["typeName"]["names"])[-1], key_value(fields["arg"], key_type)
        if value is None or "typmods" in fields["typeName"]:
            return None
        if wanted in NUMERICS and name in INTEGERS:
            return lambda args: _unless_rounded(value(args))
        return value if name in harmless else None
    if isinstance(node, Param):
        return lambda args: args[node.number - 1] if 0 < node.number <= len(args) else NotAKey
    if kind != "A_Const" or fields.keys() & {"boolval", "bsval"}:
        return None
    part = next((name for name in ("ival", "fval", "sval") if name in fields), None)
    if part in ("ival", "fval") and not (key_type and key_type.kind in (*INTEGERS, *NUMERICS)):
        return None  # as text, 1e3 is stored as 1000
    constant = part and fields[part].get(part, 0 if part == "ival" else "")
    return lambda args: constant


def _unless_rounded(value: object) -> object:
    """By a cast to an integer, or to an array of them."""
    is_whole = type(value) is int or (isinstance(value, str) and _WHOLE.fullmatch(value))
    return value if is_whole else NotAKey


def _unnested(node: Expr) -> Expr | None:
    call = fields_of(node, "FuncCall")
    is_unnest = strings(call.get("funcname", ())) == ["pg_catalog", "unnest"]
    return call["args"][0] if is_unnest and len(call.get("args", ())) == 1 else None


def _for_new_row(locator: Locator, modifier: int, _: str, value: object) -> set[str]:
    owner = locator.confirmed_shard_for(locator.stored(value, modifier))
    return set() if owner is None else {owner}


def _by_placement(locator: Locator, operator: str, value: object) -> set[str]:
    key = read_key(value, locator.key_type)
    if locator.key_type.name == "name" and len(key.encode()) > MAX_NAME_BYTES:
        raise NotAKey  # whether it is cut short depends on the type that it is read as
    if operator == "=":
        return locator.shards_with(key)
    if operator in (">", ">="):
        return locator.shards_above(key)
    if operator in ("<", "<="):
        return locator.shards_below(key, inclusive=operator == "<=")
    raise NotAKey


def _locate(locate: _Locate, operator: str, value: _Value, args: Sequence[object]) -> Kept:
    try:
        return frozenset(() if (given := value(args)) is None else locate(operator, given))
    except NotAKey:
        return None


def _locate_any(
    locate: _Locate,
    operator: str,
    value: _Value,
    every: frozenset[str] | None,
    args: Sequence[object],
) -> Kept:
    """Of an array's items. It stops once it has found `every` shard that it could."""
    given = value(args)
    if not isinstance(given, LiftedList | list | tuple | set | frozenset | None):
        return None
    found: set[str] = set()
    try:
        for item in paced(given.items() if isinstance(given, LiftedList) else given or ()):
            if item is not None:
                found |= locate(operator, item)
                if every is not None and found >= every:
                    break
    except NotAKey:
        return None
    return frozenset(found)


def _all_of(parts: Sequence[Test | None]) -> Test | None:
    tests = [test for test in parts if test is not None]

    def test_all(args: Sequence[object]) -> Kept:
        found = [kept for test in paced(tests) if (kept := test(args)) is not None]
        return frozenset.intersection(*found) if found else None

    return test_all if len(tests) > 1 else next(iter(tests), None)


def _any_of(parts: Sequence[Test | None]) -> Test | None:
    tests = [test for test in parts if test is not None]

    def test_any(args: Sequence[object]) -> Kept:
        found: set[str] = set()
        for test in paced(tests):
            if (kept := test(args)) is None:
                return None
            found |= kept
        return frozenset(found)

    return test_any if len(tests) == len(parts) else None
