"""Each shard drops its own duplicates first."""

from asyncexec.planner.context import Context
from asyncexec.planner.endings import sort_positions
from asyncexec.planner.pieces import Candidate, Split, input_column, ordinal, shard_query
from asyncexec.planner.rules.push_down_limit import shard_limit
from asyncexec.sql.tree import Tree, target, without


async def push_down_distinct(context: Context, candidate: Candidate) -> Split | None:
    query, place = candidate.query, candidate.rows
    block = query["_block"]
    if place is None or not place.spread or query.get("distinctClause") != [{}]:
        return None
    if block.aggregated or block.windowed or block.names is None:
        return None
    values, positions = sort_positions(query)
    local = context.options.isolated or context.places.with_subqueries(place, values)
    if not local or len(values) > len(block.names):
        return None
    items = zip(query.get("sortClause", ()), positions, strict=True)
    order = [{"SortBy": item["SortBy"] | {"node": ordinal(position)}} for item, position in items]
    limit = shard_limit(context, query)
    on_shards = shard_query(
        query, values, distinctClause=[{}], sortClause="limitCount" in limit and order
    )
    finish: Tree = without(query, "fromClause", "whereClause", "windowClause") | {
        "targetList": [target(input_column(i, block), name) for i, name in enumerate(block.names)],
        "sortClause": order,
    }
    return Split(on_shards | limit, finish, "only a server can compare its rows")
