"""Keeps tenants apart: mixing their rows must never be an accident."""

from asyncexec.errors import PlanError
from asyncexec.planner.bound import Bound, tables_in
from asyncexec.planner.places import Place, Places
from asyncexec.sql.tree import Tree, walk, without


def refuse_mixing(bound: Bound, places: Places) -> None:
    """For tenants about which `isolated` says nothing."""
    for kind, query in [("SelectStmt", bound.query), *walk(bound.query)]:
        if kind != "SelectStmt" or "branches" in query:
            continue
        clauses = without(query, "withClause", "source")
        parts = [
            {kind: fields}
            for kind, fields in walk(clauses, lambda kind, _: kind != "SelectStmt")
            if kind in ("SelectStmt", "RangeVar") or fields.get("_alias")
        ]
        tables = [[s.table for s in tables_in(part) if s.sharded] for part in parts]
        if sum(map(bool, tables)) < 2 or all(t.named_shard for part in tables for t in part):
            continue
        if places.with_subqueries(
            places.of_rows(query), without(clauses, "fromClause", "whereClause")
        ):
            continue
        names = ", ".join(dict.fromkeys(table.name for part in tables for table in part))
        raise PlanError(
            f"this query would combine rows of different tenants (in {names})",
            hint="Connect with isolated=True to run it within each tenant, or with isolated=False "
            "to let it span them; or join on _shard too.",
        )


def isolated_place(query: Tree) -> Place | None:
    """The tenants in each of which a query's FROM, WHERE and subqueries run by themselves."""
    tables = [source.table for source in tables_in(query) if source.table.relations]
    sharded = [table for table in tables if not table.replicated]
    if all(table.named_shard for table in sharded):
        return None
    candidates = dict.fromkeys(shard for table in sharded for shard in table.relations)
    # Tenants that see the very same tables count once.
    by_relations: dict[object, str] = {}
    own = [table for table in sharded if len(table.holders) == len(table.relations)]
    for shard in candidates:
        if lacking := [table.name for table in tables if shard not in table.relations]:
            needed = shard in (own or sharded)[0].relations or _preserves_the_right(query)
            if needed and not _only_inner_joins(query):
                raise PlanError(
                    f'relation "{lacking[0]}" does not exist', sqlstate="42P01", shard=shard
                )
            continue
        by_relations.setdefault(tuple(table.relations[shard] for table in sharded), shard)
    if not by_relations:
        raise PlanError("no tenant has all the tables of this query", sqlstate="42P01")
    return Place(tuple(by_relations.values()), spread=len(by_relations) > 1)


def _only_inner_joins(query: Tree) -> bool:
    """Then a tenant that lacks one of the tables has no rows to give."""
    return not any(
        kind == "SelectStmt" or fields.get("jointype", "JOIN_INNER") != "JOIN_INNER"
        for kind, fields in walk(query)
    )


def _preserves_the_right(query: Tree) -> bool:
    return any(fields.get("jointype") in ("JOIN_RIGHT", "JOIN_FULL") for _, fields in walk(query))
