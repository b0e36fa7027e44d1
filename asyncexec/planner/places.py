"""Where a piece of a query can run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from asyncexec.planner.bound import (
    SHARD,
    Cte,
    Source,
    TableSource,
    identity_of,
    outputs,
    resolved,
    tables_in,
)
from asyncexec.sql.tree import Tree, conjuncts, strings, unwrap, walk, without

_INPUT_CLAUSES = ("fromClause", "whereClause")
ENDING_CLAUSES = ("sortClause", "limitCount", "limitOffset")


class Key(NamedTuple):
    """A column whose equal values are on one shard, as are those of any key of its family."""

    family: object
    column: object  # a source and a name; or for a whole query, a position
    not_null: bool  # NULL keys are promised nothing


class Place(NamedTuple):
    """If `spread`, the result is the union of those on `shards`; else any one gives it all."""

    shards: tuple[str, ...]
    spread: bool = False
    keys: frozenset[Key] = frozenset()
    repeatable: bool = True  # each shard would compute the same


class Places:
    """Each method gives None for what can run in no one place."""

    def __init__(self, shards: Iterable[str]) -> None:
        self._anywhere = Place(tuple(shards))
        self._ctes: dict[Cte, Place | None] = {}

    def of_query(self, query: Tree) -> Place | None:
        place = self.of_body(query)
        if place is None or (place.spread and query.keys() & ENDING_CLAUSES):
            return None
        return place._replace(repeatable=False) if query.keys() & ENDING_CLAUSES[1:] else place

    def of_body(self, query: Tree) -> Place | None:
        """Without its ORDER BY and LIMIT. The keys are by position."""
        rows = self._of_branches(query["branches"]) if "branches" in query else self.of_rows(query)
        place = self.with_subqueries(
            rows, without(query, *_INPUT_CLAUSES, "withClause", "branches")
        )
        if place is None or "branches" in query:
            return place
        block = query["_block"]
        if not place.spread:
            arbitrary = block.windowed or "distinctClause" in query
            return place._replace(repeatable=False) if arbitrary else place
        if not all(self.keeps_together(place, group) for group in _groupings(query)):
            return None
        columns = list(map(identity_of, outputs(query))) if block.names is not None else []
        return place._replace(
            keys=frozenset(
                key._replace(column=position)
                for key in place.keys
                for position, column in enumerate(columns)
                if column == key.column
            )
        )

    def of_rows(self, query: Tree) -> Place | None:
        """Of its FROM and WHERE."""
        conditions = conjuncts(query.get("whereClause"))
        place: Place | None = self._anywhere
        for item in query.get("fromClause", ()):
            place = _join(place, self.of_item(item, conditions), "JOIN_INNER", conditions)
        return self.with_subqueries(place, [query.get(clause) for clause in _INPUT_CLAUSES])

    def of_item(self, item: Tree, filters: Sequence[Tree] = ()) -> Place | None:
        kind, fields = unwrap(item)
        match kind:
            case "Hole":
                return (
                    _of_table(fields["_value"])
                    if isinstance(fields["_value"], TableSource)
                    else None
                )
            case "JoinExpr":
                inner = fields["jointype"] == "JOIN_INNER"
                conditions = [*fields["_conditions"], *(filters if inner else ())]
                left, right = (
                    self.of_item(fields[s], filters if inner else ()) for s in ("larg", "rarg")
                )
                return _join(left, right, fields["jointype"], conditions)
            case "RangeSubselect":
                return _as_source(
                    self.of_query(fields["subquery"]["SelectStmt"]), fields["_source"]
                )
            case "RangeVar":
                return _as_source(self._of_cte(fields["_cte"]), fields["_source"])
        return self._anywhere

    def with_subqueries(self, place: Place | None, expressions: object) -> Place | None:
        """`place`, if the subqueries in `expressions` can run there for each of its rows."""
        for kind, fields in walk(expressions, lambda kind, _: kind != "SelectStmt"):
            if place is None:
                break
            if fields.get("_volatile"):
                place = place._replace(repeatable=False)
            elif kind == "SubLink":
                place = self._with_subquery(place, fields["subselect"]["SelectStmt"])
        return place

    @staticmethod
    def keeps_together(place: Place, group: Sequence[Tree]) -> bool:
        columns = set(map(identity_of, group))
        return any(key.not_null and key.column in columns for key in place.keys)

    def _with_subquery(self, outer: Place, query: Tree) -> Place | None:
        whole = self.of_query(query)
        if whole is not None and not whole.spread:
            return _join(outer, whole, "JOIN_LEFT", ())
        rows = None if "branches" in query else self.of_rows(query)
        rows = self.with_subqueries(rows, without(query, *_INPUT_CLAUSES, "withClause"))
        if rows is None or not rows.spread or not outer.spread:
            return None
        return _join(outer, rows, "JOIN_LEFT", conjuncts(query.get("whereClause")))

    def _of_branches(self, branches: Sequence[Tree]) -> Place | None:
        place, *others = (self.of_query(branch["query"]["SelectStmt"]) for branch in branches)
        for branch, other in zip(branches[1:], others, strict=True):
            if place is None or other is None or place.spread != other.spread:
                return None
            if not place.spread:
                place = _join(place, other, "JOIN_INNER", ())
            elif branch["joined_by"] == "UNION ALL" and place.shards == other.shards:
                place = place._replace(keys=place.keys & other.keys)
            else:
                return None
        return place

    def _of_cte(self, cte: Cte) -> Place | None:
        if cte not in self._ctes:
            assert cte.body is not None
            self._ctes[cte] = self._anywhere  # for its references to itself
            place = self.of_query(cte.body)
            self._ctes[cte] = None if cte.recursive and place and place.spread else place
        return self._ctes[cte]


def _of_table(source: TableSource) -> Place:
    table = source.table
    if table.replicated or len(table.holders) == 1:
        return Place(tuple(table.relations), repeatable=source.sample is None)
    keys = [] if SHARD in source.names else [Key(SHARD, (source, SHARD), True)]
    for name, real in source.real_names.items():
        if real == table.key:
            not_null = all(real in r.columns and r.columns[real].not_null for r in table.holders)
            keys.append(Key(table.placement, (source, name), not_null))
    return Place(tuple(table.holders.values()), True, frozenset(keys))


def _as_source(place: Place | None, source: Source) -> Place | None:
    if place is None:
        return None
    names: dict[object, str] = dict(enumerate(source.names))
    keys = (k._replace(column=(source, names[k.column])) for k in place.keys if k.column in names)
    return place._replace(keys=frozenset(keys))


def _join(
    left: Place | None, right: Place | None, kind: str, conditions: Iterable[Tree]
) -> Place | None:
    if left is None or right is None:
        return None
    if kind == "JOIN_RIGHT" or (kind == "JOIN_INNER" and not left.spread):
        left, right, kind = right, left, kind.replace("RIGHT", "LEFT")
    theirs = set(right.shards)
    common = tuple(shard for shard in left.shards if shard in theirs)
    if not left.spread and not right.spread:
        return Place(common, repeatable=left.repeatable and right.repeatable) if common else None
    if not left.spread or (common != left.shards and (kind != "JOIN_INNER" or not right.spread)):
        return None
    if not right.spread:
        # Its unmatched rows would come once from each shard.
        return left if kind != "JOIN_FULL" and right.repeatable else None
    pairs = set(equalities(conditions))
    if not common or not any(
        a.family == b.family and (a.column, b.column) in pairs
        for a in left.keys
        for b in right.keys
    ):
        return None
    if kind == "JOIN_FULL":
        return Place(common, True) if len(common) == len(theirs) else None
    # A key that an outer join may have made NULL names no shard.
    return Place(common, True, left.keys | right.keys if kind == "JOIN_INNER" else left.keys)


def equalities(
    conditions: Iterable[Tree],
) -> Iterator[tuple[tuple[Source, str], tuple[Source, str]]]:
    """The pairs of columns that are said to be equal, each both ways round."""
    for condition in conditions:
        test = condition.get("A_Expr", {})
        if test.get("kind") == "AEXPR_OP" and strings(test["name"]) == ["="] and "lexpr" in test:
            a, b = identity_of(test["lexpr"]), identity_of(test["rexpr"])
            if a and b:
                yield from ((a, b), (b, a))


def _groupings(query: Tree) -> Iterator[list[Tree]]:
    """For each step that looks at several rows at once, what they have in common."""
    block = query["_block"]
    if block.aggregated:
        groups = query.get("groupClause", ())
        yield [resolved(item, query) for item in groups]
    windows = {w["WindowDef"]["name"]: w["WindowDef"] for w in query.get("windowClause", ())}
    clauses = without(query, *_INPUT_CLAUSES, "withClause")
    for _, fields in walk(clauses, lambda kind, _: kind != "SelectStmt") if block.windowed else ():
        if "_window" in fields:
            window = fields["_window"]
            window = windows[window["name"]] if "name" in window else window
            while "refname" in window:
                window = windows[window["refname"]]
            yield window.get("partitionClause", [])
    if distinct := query.get("distinctClause"):
        yield [resolved(item, query) for item in distinct] if distinct[0] else outputs(query)


def reads_shards(root: object) -> bool:
    return any(source.sharded for source in tables_in(root))
