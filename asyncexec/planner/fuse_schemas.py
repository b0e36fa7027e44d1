"""Schemas of one database share a few statements, each a UNION ALL."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from asyncexec.kernels.sorting import SortKey
from asyncexec.planner.context import Context
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.plan import Subplan
from asyncexec.planner.logical.relations import Scan
from asyncexec.planner.logical.sources import WHOLE_ROW
from asyncexec.planner.logical.type_names import can_be_sent, is_users
from asyncexec.planner.switches import Feature
from asyncexec.planner.tenants import is_shard_name
from asyncexec.topology.shard import Shard
from asyncexec.values.types import Columns, PgType

# The server takes more than linear time to plan a UNION ALL.
_MAX_BRANCHES = 128
_MAX_TABLES = 1024
_MAX_CHARS = 1 << 20
_MAX_ROUTED_ARRAYS = 4096


def fuse_schemas(
    context: Context,
    block: Block,
    names: Sequence[str],
    columns: Columns,
    order: Sequence[SortKey],
    routed: Iterable[Subplan],
) -> tuple[tuple[str, ...], ...]:
    """The shards that are to run `block`, a group for each statement."""
    shards = [context.shards[name] for name in names]
    may_fuse = context.allows(Feature.FUSE_SCHEMAS) and not context.bound.needs_search_path
    if not (may_fuse and any(shard.schema for shard in shards) and _can_fuse(columns, order)):
        return tuple((name,) for name in names)
    groups: defaultdict[object, list[Shard]] = defaultdict(list)
    for shard in shards:
        groups[shard.pool if shard.schema else shard.name].append(shard)
    chars = sum(map(len, context.template(block).texts))
    most = (
        _MAX_TABLES
        if reads_one_plain_table(block)
        else max(1, min(_MAX_BRANCHES, _MAX_CHARS // chars))
    )
    if routed_columns := sum(len(subplan.columns) for subplan in routed):
        most = min(most, 1 + _MAX_ROUTED_ARRAYS // routed_columns)
    portions = (
        portion for group in groups.values() for portion in context.locks.portions(group, most)
    )
    return tuple(tuple(shard.name for shard in portion) for portion in portions)


def reads_one_plain_table(block: Block) -> bool:
    """Then the statement can run once, over the union of the tenants' tables."""
    if any(map(is_shard_name, block.group_keys)) and any(
        "agg_distinct" in c.fields for c in block.calls
    ):
        return False  # the server would sort the whole union, only to part the tenants again
    match block.items:
        case [Scan(source)] if WHOLE_ROW not in source.used and not block.subqueries:
            used = [
                source.table.columns[r] for n, r in source.real_names.items() if n in source.used
            ]
            # Two tenants' domains would meet as a numeric with no scale.
            scaled = any(a.type.precision and a.declared_type[0] != "numeric" for a in used)
            return not (scaled or any(_is_tenants_own(a.type) for a in used))
    return False


def _is_tenants_own(pg_type: PgType) -> bool:
    """Each tenant may have its own copy of a type or a collation, and of an array of a domain."""
    collation = (pg_type.element or pg_type).collation
    named = collation is not None and collation.name != '"default"'
    return is_users(pg_type) or named or pg_type.element is not None


def _can_fuse(columns: Columns, order: Sequence[SortKey]) -> bool:
    sorted_by = {key.column for key in order}
    for name, pg_type in columns:
        if not can_be_sent(pg_type) or (name in sorted_by and _is_tenants_own(pg_type)):
            return False
    return bool(columns)
