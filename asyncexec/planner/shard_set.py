"""The shards that one plan works with: those that it needs, and one more where any will do."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from asyncexec.catalog.catalog import Catalog, NotRead, Table
from asyncexec.planner.logical.bound import Bound
from asyncexec.planner.logical.sources import TableSource
from asyncexec.planner.pruning import Kept
from asyncexec.topology.health import ReplaceableShard
from asyncexec.topology.shard import Shard

_MAX_ALTERNATES = 3


@dataclass(frozen=True)
class ShardSet:
    shards: Mapping[str, Shard]
    hosts: Sequence[str]  # those of them that are not there only to be the evaluator
    tables: Sequence[Table]  # the statement's, in order, each on those shards only
    replaceable: Sequence[ReplaceableShard]
    left_out: Collection[str]


def is_anywhere(table: Table) -> bool:
    return table.replicated and not (table.named_shard or table.written)


def _is_passed_by(source: TableSource, keep: Kept) -> bool:
    """A function's table draws the statement to a shard only if that one has all its rows."""
    table = source.table
    return source.is_implied and len([*table.holders, *table.unread] if keep is None else keep) > 1


def needed_shards(bound: Bound, kept: Sequence[Kept]) -> set[str]:
    """Those without which the answer may be short."""
    needed = set(bound.called_on)
    for source, keep in zip(bound.tables, kept, strict=True):
        if not (is_anywhere(source.table) or _is_passed_by(source, keep)):
            table = source.table if keep is None else source.table.on(keep)
            needed.update(table.relations, table.missing, table.unread)
    return needed


def choose_shards(
    catalog: Catalog,
    shards: Mapping[str, Shard],
    bound: Bound,
    kept: Sequence[Kept],
    down: Collection[str],
) -> ShardSet:
    """All the needed shards are read or `down`. Raises NotRead if none that could stand in is."""
    wholes = [source.table for source in bound.tables]
    reached = [
        table if keep is None else table.on(keep) for table, keep in zip(wholes, kept, strict=True)
    ]
    live = [table.on(shards.keys() - down) if down else table for table in reached]
    passed_by = [*map(_is_passed_by, bound.tables, kept)]
    held = (t for t, passed in zip(live, passed_by, strict=True) if not (passed or is_anywhere(t)))
    holding = {name for table in held for name in table.relations}
    holding |= bound.called_on.difference(down)
    working = [name for name in shards if name in holding]
    replaceable: list[ReplaceableShard] = []

    def host_of(table: Table | None) -> str:
        if host := next((n for n in working if table is None or n in table.relations), None):
            return host
        replaceable.append(_choose_replaceable(catalog, shards, table, down))
        working.append(replaceable[-1].shard.name)
        return working[-1]

    for position, (whole, wanted) in enumerate(zip(wholes, reached, strict=True)):
        if is_anywhere(whole):
            host_of(whole)
        elif whole.relations and not (live[position].relations or passed_by[position]):
            gone = wanted.relations or any(n in down for n in wanted.unread)
            # With every shard pruned, any one gives the right nothing.
            stands_in = not whole.written and (bool(gone) or whole.named_shard)
            host = host_of(None if stands_in else whole)
            relation = whole.relations.get(host) or next(iter(whole.holders))
            live[position] = replace(live[position], relations={host: relation}, vacant=stands_in)
    host_of(None)
    hosts = [*working]
    evaluator = catalog.options.evaluator
    if isinstance(evaluator, str) and evaluator in shards and evaluator not in (*working, *down):
        if catalog.database(shards[evaluator]).knows(()):
            working.append(evaluator)  # last, so that it is chosen for nothing else
    for position, whole in enumerate(wholes):
        if is_anywhere(whole):
            copies = {name: whole.relations[name] for name in working if name in whole.relations}
            live[position] = replace(
                whole, relations=copies, missing={}, unread=(), order=whole.columns
            )
        elif passed_by[position]:
            own = whole.on(working) if any(map(whole.relations.get, working)) else whole
            live[position] = replace(own, unread=[*shards])  # so it is whole on none
    return ShardSet({name: shards[name] for name in working}, hosts, live, replaceable, down)


def _choose_replaceable(
    catalog: Catalog, shards: Mapping[str, Shard], table: Table | None, down: Collection[str]
) -> ReplaceableShard:
    """One that has `table`."""
    doubts = catalog.shards.health.doubts
    known = [n for n in shards if catalog.database(shards[n]).knows(())]
    able = [*table.relations] if table else known
    unread = [*table.unread] if table else [*shards.keys() - known]
    ready, hoped_for = (
        [shards[name] for name in names if name not in down] for names in (able, unread)
    )
    trusted = [shard for shard in (*ready, *hoped_for) if not doubts(shard)]
    chosen = min(ready, key=doubts, default=None)
    if chosen is None or (doubts(chosen) and trusted):
        # If they are all down, this becomes the error of the first.
        candidates = [shard.name for shard in trusted or hoped_for] or [*able, *unread]
        raise NotRead(table.name if table else "", candidates)
    alternates = {shard.pool: shard for shard in trusted if shard.pool is not chosen.pool}
    spread = [*alternates.values()][:: max(1, len(alternates) // _MAX_ALTERNATES)]
    return ReplaceableShard(chosen, spread[:_MAX_ALTERNATES])
