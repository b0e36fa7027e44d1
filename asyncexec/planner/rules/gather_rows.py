"""The shards run FROM and WHERE, and give the columns that the rest of the query uses."""

from asyncexec.errors import UnsupportedError
from asyncexec.planner.bound import binding_of, bindings, own_sources, resolved, signature
from asyncexec.planner.context import Context
from asyncexec.planner.dependents import AFTER_GROUPING
from asyncexec.planner.pieces import Candidate, Split, input_column, renamed_targets, shard_query
from asyncexec.planner.places import reads_shards
from asyncexec.sql.tree import Tree, transform, without


async def gather_rows(context: Context, candidate: Candidate) -> Split | None:
    query, place = candidate.query, candidate.rows
    block = query["_block"]
    clauses = {name: query[name] for name in (*AFTER_GROUPING, "groupClause") if name in query}
    if place is None or not place.spread or block.names is None or "branches" in query:
        return None
    if any(
        b.rivals and not block.sources.count(b.source)
        for b in bindings(clauses)
        if set(b.rivals) & set(block.sources)
    ):
        return None
    own = own_sources(query)
    values: dict[object, Tree] = {}
    grouped = {signature(value) for value in _group_expressions(query)}

    def gathered(node: Tree) -> Tree:
        values.setdefault(signature(node), node)
        return input_column(list(values).index(signature(node)), block)

    def rewrite(value: Tree, per_row: bool) -> Tree:
        def replace(kind: str, fields: Tree) -> Tree | None:
            node = {kind: fields}
            if (binding := binding_of(node)) and binding.source in own:
                return gathered(node)
            if not context.options.isolated:
                return None
            if fields.get("_aggregate_of") is block:
                return {kind: rewrite(fields, True)}
            # What reads a tenant's tables must run in that tenant.
            if fields.get("_opaque") or (kind == "SubLink" and reads_shards(fields)):
                if not per_row and signature(node) not in grouped:
                    raise UnsupportedError(
                        "with isolated=True, a subquery or a function that reads a tenant's "
                        "tables cannot be applied to groups, which span tenants",
                        hint="Move it inside an aggregate, or into a subquery in FROM.",
                    )
                return gathered(node)
            return None

        rewritten: Tree = transform(value, replace)
        return rewritten

    per_row = not block.aggregated
    finish = without(query, "fromClause", "whereClause") | rewrite(
        without(clauses, "targetList"), per_row
    )
    finish["targetList"] = renamed_targets(query, lambda value: rewrite(value, per_row))
    return Split(shard_query(query, list(values.values())), finish, _reason(query))


def _group_expressions(query: Tree) -> list[Tree]:
    return [resolved(item, query) for item in query.get("groupClause", ())]


def _reason(query: Tree) -> str:
    block = query["_block"]
    if block.aggregated:
        return "an aggregate needs all the rows of its group"
    if block.windowed:
        return "a window spans shards"
    return "its DISTINCT, ORDER BY, LIMIT or subqueries span shards"
