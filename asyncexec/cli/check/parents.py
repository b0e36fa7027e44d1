"""Checks the foreign keys by which rows follow their parents."""

from collections.abc import Mapping
from functools import partial

from asyncexec.cli.check.findings import Section, names
from asyncexec.cli.exits import counted
from asyncexec.cli.inspection import Inspector, Layout, as_in_sql, table_names
from asyncexec.cli.lineage import Edge, declared, followers, read_edges
from asyncexec.sql.quote import identifier
from asyncexec.topology.shard import Shard


async def check_foreign_keys(
    inspector: Inspector, layouts: Mapping[str, Layout], *, reads_rows: bool
) -> list[Section]:
    """Nothing, if there is nothing to say."""
    edges = await read_edges(inspector, layouts)
    placed, replicated = declared(inspector, layouts)
    following = followers(edges, placed, replicated)
    described = (f"{child} follows {' and '.join(own)}" for child, own in following.items())
    section = Section("Foreign keys", "; ".join(described) or "no table follows a parent")
    section.take_failures(inspector, "the foreign keys")
    known, placements = table_names(layouts), inspector.options.placements
    placement_of = {as_in_sql(name, known): each for each in placements for name in each.keys}
    for edge, not_valid in edges.items():
        if edge.parent not in (*placed, *following):
            continue
        ours, theirs = placement_of.get(edge.child), placement_of.get(edge.parent)
        if edge.child in replicated:
            section.problem(f"the key of {edge} cannot hold in every copy of a replicated table")
        elif ours and theirs and ours is not theirs:
            section.note(f"the key of {edge} spans two placements, so some rows will be refused")
        if not_valid:
            section.note(
                f"the key of {edge} is NOT VALID on {names(not_valid)}, so its joins are slow"
            )
        if not_valid and reads_rows:
            shards = map(inspector.shards.__getitem__, not_valid)
            for shard, rows in (
                await inspector.on_each(partial(_orphans, inspector, edge), shards)
            ).items():
                if rows:
                    section.problem(
                        f"the key of {edge} leaves {counted(rows, 'row')} on {shard} "
                        "with no parent there"
                    )
            section.take_failures(inspector, edge.child)
    for name, wanted in (pair for each in placements for pair in each.follows.items()):
        child = as_in_sql(name, known)
        usable = (e for e in edges if e.child == child and e.parent in following.get(child, ()))
        if not any(
            as_in_sql(wanted, known) == e.parent or identifier(wanted) in e.columns for e in usable
        ):
            section.problem(f"{child} is said to follow {wanted}, but has no such foreign key")
    return [section] if following or section.findings else []


async def _orphans(inspector: Inspector, edge: Edge, shard: Shard) -> int:
    pairs = zip(edge.columns, edge.referenced, strict=True)
    [[count]] = await inspector.ask(
        shard,
        f"SELECT count(*) FROM {edge.child} c "
        f"WHERE {' AND '.join(f'c.{name} IS NOT NULL' for name in edge.columns)} AND NOT EXISTS ("
        f"SELECT FROM {edge.parent} p WHERE {' AND '.join(f'c.{a} = p.{b}' for a, b in pairs)})",
    )
    return int(count)
