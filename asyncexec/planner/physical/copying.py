"""The nodes of `executor.copy`."""

from asyncexec.catalog.catalog import Table
from asyncexec.kernels.conversion import Target
from asyncexec.kernels.records import ASK_SHAPES
from asyncexec.nodes.base import Node
from asyncexec.nodes.planned_scan import PlannedScan
from asyncexec.nodes.writes.copied_text import CopiedText
from asyncexec.nodes.writes.copy_scan import CopyScan
from asyncexec.nodes.writes.load import Conversion, Load
from asyncexec.planner.logical.inserts import column_types
from asyncexec.planner.logical.write_subplans import CopyIn, CopySource
from asyncexec.planner.physical.parents import parent_finder
from asyncexec.planner.physical.planner import PhysicalPlanner
from asyncexec.planner.spanning_keys import unchecked_draws
from asyncexec.postgres.metadata_query import Description
from asyncexec.postgres.protocol.guard import Guard
from asyncexec.sql import quote
from asyncexec.values import types
from asyncexec.values.types import Column, Kind

_NO_ROWS = Description((), ())
_SHAPES = Description((types.TEXT,), (Column("shapes", types.TEXT),))


def build_copy_source(planner: PhysicalPlanner, source: CopySource) -> Node:
    return CopiedText(_conversion(planner, source), source.router)


def build_copy_in(planner: PhysicalPlanner, copy: CopyIn) -> Node:
    context, table = planner.context, copy.target.table
    columns, holders = ", ".join(map(quote.identifier, copy.stored)), [*table.holders.values()]
    counted = holders if copy.router else holders[:1]
    scans = {
        name: CopyScan(
            name,
            f"COPY {_name_on(table, name)} ({columns}) FROM STDIN",
            known=_NO_ROWS,
            guard=_guard(planner, table, name),
            settings=context.catalog.overrides(context.shards[name]),
            effect="writes" if name in counted else "repeats",
            first=planner.scans.draw_locks(
                context.shards[name], unchecked_draws(context.catalog, table, name, copy.stored)
            ),
        )
        for name in holders
    }
    constants = planner.build(copy.constants) if copy.constants else None
    wanted = column_types(copy.target, copy.names)
    finder = parent_finder(planner, copy.following, wanted) if copy.following else None
    conversion = _conversion(planner, copy)
    return Load(conversion, scans, copy.router, copy.shard_column, constants, finder)


def _conversion(planner: PhysicalPlanner, source: CopySource) -> Conversion:
    context, table = planner.context, source.target.table
    in_utc, wanted = (
        context.catalog.common_settings.in_utc,
        column_types(source.target, source.names),
    )
    targets = [Target(name, t, in_utc=in_utc) for name, t in zip(source.names, wanted, strict=True)]
    settings = {
        name: context.catalog.overrides(context.shards[name]) for name in table.holders.values()
    }
    checks = [
        PlannedScan(
            name,
            "SELECT WHERE false",
            known=_NO_ROWS,
            settings=own,
            guard=_guard(planner, table, name),
        )
        for name, own in settings.items()
    ]
    if not any(pg_type.kind is Kind.OTHER for pg_type in wanted):
        return Conversion(targets, checks)
    shapes = [
        PlannedScan(name, ASK_SHAPES, (_name_on(table, name),), known=_SHAPES, settings=own)
        for name, own in settings.items()
    ]
    return Conversion(targets, checks, shapes)


def _guard(planner: PhysicalPlanner, table: Table, shard: str) -> Guard | None:
    """COPY takes no lock until it runs."""
    lock = f"INSERT INTO {_name_on(table, shard)} DEFAULT VALUES"
    return planner.scans.assumptions.guard([planner.context.shards[shard]], lock=lock)


def _name_on(table: Table, shard: str) -> str:
    relation = table.relations[shard]
    return quote.qualified(relation.schema, relation.name)
