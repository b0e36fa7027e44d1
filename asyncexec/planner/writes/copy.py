"""`executor.copy` is planned as the COPY statement that names its table and its columns."""

from asyncexec.kernels.conversion import Target
from asyncexec.nodes.base import Node
from asyncexec.nodes.planned_scan import PlannedScan
from asyncexec.nodes.writes.load import CopiedText, CopyScan, Load
from asyncexec.planner import drift
from asyncexec.planner.bound import SHARD, TableSource, written_table
from asyncexec.planner.context import Context, numbered
from asyncexec.planner.writer import Piece
from asyncexec.planner.writes.insert import distribute, router_of
from asyncexec.planner.writes.statement import column_types, given_names
from asyncexec.planner.writes.varying import varies
from asyncexec.postgres.errand import Description
from asyncexec.sql import quote
from asyncexec.sql.tree import Tree
from asyncexec.values import types
from asyncexec.values.types import Column

_CHANGED_TYPES = """SELECT true FROM unnest($2::text[], $3::text[]) AS c(name, type)
WHERE type IS DISTINCT FROM (
  SELECT typname FROM pg_catalog.pg_attribute JOIN pg_catalog.pg_type t ON t.oid = atttypid
  WHERE attrelid = $1::text::regclass AND attname = c.name::name)"""
_TEXTS = types.array_of(types.TEXT)
_CHANGES = Description((types.TEXT, _TEXTS, _TEXTS), (Column("changed", types.BOOL),))


async def plan_copy(context: Context, probe: Tree) -> Node:
    table, names = written_table(probe), given_names(probe)
    router, in_utc = router_of(context, table, names), context.catalog.shards.conventions.in_utc
    pairs = zip(names, column_types(table, names), strict=True)
    targets = [Target(name, pg_type, in_utc=in_utc) for name, pg_type in pairs]
    stored = [name for name in names if name != SHARD or name in table.names]
    holders = list(table.table.holders.values())
    # COPY cannot say what it stored, nor take a row with no columns.
    if not stored or (router is None and len(holders) > 1 and varies(probe)):
        texts = Piece(CopiedText(targets), numbered(tuple(Column(n, types.TEXT) for n in names)))
        return await distribute(context, probe, names, texts, router, as_text=True)
    drift.check_converted(table.table, stored, binary=True)
    counted = holders if router else holders[:1]
    scans = {name: _copy(context, table, stored, name, counted=name in counted) for name in holders}
    checks = {name: _check(context, table, stored, name) for name in holders}
    return Load(targets, scans, checks, router, None if stored == names else names.index(SHARD))


def _copy(
    context: Context, table: TableSource, names: list[str], shard: str, *, counted: bool
) -> CopyScan:
    columns = ", ".join(map(quote.identifier, names))
    return CopyScan(
        shard,
        f"COPY {_name_on(table, shard)} ({columns}) FROM STDIN",
        known=Description((), ()),
        settings=context.shards[shard].settings,
        effect="writes" if counted else "repeats",
    )


def _check(context: Context, table: TableSource, names: list[str], shard: str) -> PlannedScan:
    declared = [table.table.relations[shard].columns[name].declared_type[0] for name in names]
    args = (_name_on(table, shard), names, declared)
    settings = context.shards[shard].settings
    return PlannedScan(shard, _CHANGED_TYPES, args, known=_CHANGES, settings=settings)


def _name_on(table: TableSource, shard: str) -> str:
    relation = table.table.relations[shard]
    return quote.qualified(relation.schema, relation.name)
