"""Finds the unique keys that triggers, cascades, functions and `each` have written."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import aclosing
from typing import Any

from asyncexec.catalog.catalog import Catalog
from asyncexec.catalog.effects import ReachableCode
from asyncexec.execution.audit.asking import Asker
from asyncexec.execution.audit.ledger import Change, Layout, unreadable
from asyncexec.execution.unique.check import KeyCheck, some_columns
from asyncexec.execution.unique.keys import Keys, TableName, UniqueKey
from asyncexec.nodes.planned_scan import PlannedScan
from asyncexec.nodes.writes.effects import Cause
from asyncexec.postgres.metadata_query import Description
from asyncexec.postgres.own_rows import ALL_PAGES, WIDENING, is_own, likely_pages
from asyncexec.postgres.pool.pool import Pool
from asyncexec.runtime.tasks import together
from asyncexec.sql import quote
from asyncexec.topology.shard import Shard
from asyncexec.values import types
from asyncexec.values.types import Column

Reach = Callable[[Pool], Awaitable[ReachableCode]]

_ROWS = """
SELECT {columns} FROM (
    SELECT pg_catalog.pg_relation_size({oid}::oid) / pg_catalog.current_setting('block_size')::int
    OFFSET 0) AS size(pages), LATERAL (
    SELECT {columns} FROM {source} AS x
    WHERE x.ctid >= pg_catalog.format('(%s,0)', greatest(size.pages - $2::int8, 0))::tid
      AND x.ctid < pg_catalog.format('(%s,0)', greatest(size.pages - $1::int8, 0))::tid
      AND x.tableoid = {oid}::oid AND {is_own}
    OFFSET 0) AS x"""
_FILLED = """SELECT given FROM pg_catalog.unnest($1::text[]) AS given
WHERE pg_catalog.pg_relation_size(given::oid) > 0"""
_EXACTLY = (("DateStyle", "ISO"), ("extra_float_digits", "3"), ("jit", "off"))


class WrittenKeys:
    """Gives the statement's `check` the keys that no RETURNING has told it of."""

    def __init__(self, asker: Asker, layout: Layout, catalog: Catalog, check: KeyCheck) -> None:
        self._asker = asker
        self._layout = layout
        self._options = catalog.options
        self._check = check

    async def without_empty_indexes(self, changes: Sequence[Change]) -> list[Change]:
        """A new partition is no reason to read the whole of its table."""
        tables: defaultdict[Pool, list[str]] = defaultdict(list)
        for change in (change for change in changes if change.new_indexes):
            tables[change.pool].append(str(change.entry.oid))
        answers = await together(self._asker.ask(p, _FILLED, own) for p, own in tables.items())
        filled = {(pool, oid) for pool, own in zip(tables, answers, strict=True) for oid in own}
        return [
            each
            if (each.pool, each.entry.oid) in filled
            else each._replace(new_indexes=frozenset())
            for each in changes
        ]

    async def note(
        self, changes: Sequence[tuple[Change, float]], cause: Cause, reach: Reach
    ) -> None:
        """Each change comes with how many of its rows the transaction has written at most."""
        by_table: defaultdict[TableName, list[tuple[Change, float]]] = defaultdict(list)
        for change, versions in changes:
            if change.new_indexes or (
                change.counts.versions and _is_unseen(change, cause, await reach(change.pool))
            ):
                by_table[self._name(change)].append((change, versions))
        for name, own in by_table.items():
            await self._note_table(name, own, cause, reach)

    async def _note_table(
        self, name: TableName, changes: Sequence[tuple[Change, float]], cause: Cause, reach: Reach
    ) -> None:
        reached = {change.pool: await reach(change.pool) for change, _ in changes}
        indexes = {(change.pool, oid) for change, _ in changes for oid in change.new_indexes}
        ties = [{*columns} for columns in changes[0][0].entry.ties]

        def is_new(key: UniqueKey) -> bool:
            return any(
                (index.holder.shard.pool, int(oid)) in indexes
                for index in key.indexes
                for oid in (index.oid, *(index.parts or ()))
            )

        def is_written(key: UniqueKey, change: Change) -> bool:
            names = change.entry.names
            return (
                bool(change.counts.versions)
                and key.covers(names[-1], names[:-1])
                and reached[change.pool].may_write_key(names, key.inputs, key.fresh_columns())
            )

        async def at_risk(shards: Iterable[Shard]) -> list[UniqueKey]:
            family = await name.describe(self._ask, shards)
            return [
                key
                for key in family.keys(ties, self._options)
                if not key.is_local
                if is_new(key) or any(is_written(key, change) for change, _ in changes)
            ]

        shards = self._layout.shards.values()
        keys = await at_risk(shard for shard in shards if shard.pool in reached)
        if keys and len(reached) < len(self._layout.pools):
            keys = await at_risk(shards)
        keys = [key for key in keys if len(key.indexes) > 1]
        if new := [*filter(is_new, keys)]:
            self._check.add_whole(Keys(new), is_new=True)
        alike: dict[tuple[UniqueKey, ...], Keys] = {}
        for change, versions in changes:
            if own := tuple(key for key in keys if key not in new and is_written(key, change)):
                for each in own:
                    each.refuse_if_unchecked()
                    if _is_an_arbiter(each, change, reached[change.pool]):
                        self._check.arbitrated[each] = False
                await self._read(alike.setdefault(own, Keys(own)), change, versions)

    async def _read(self, keys: Keys, change: Change, versions: float) -> None:
        entry, found = change.entry, 0
        columns = [f"x.{quote.identifier(name)}::text" for name in keys.columns]
        sql = _ROWS.format(
            columns=", ".join(columns), oid=entry.oid, source=entry.source, is_own=is_own("x.xmin")
        )
        shard = self._asker.shard(change.pool)
        known = Description((types.INT8,) * 2, tuple(Column(c, types.TEXT) for c in keys.columns))
        near = likely_pages(versions)
        for pages in ((0, near), (near, near * WIDENING), (near * WIDENING, ALL_PAGES)):
            scan = PlannedScan(
                shard.name, sql, pages, known=known, settings=_EXACTLY, effect="peeks"
            )
            async with aclosing(self._asker.run(scan)) as batches:
                async for batch in batches:
                    found += batch.num_rows
                    await self._check.add(keys, some_columns(batch, range(len(columns))))
            if found >= versions:
                return
        if change.hides_rows(found):
            raise unreadable(entry.names[0], shard.name)

    def _name(self, change: Change) -> TableName:
        entry = change.entry
        tenants = self._layout.tenants(change.pool)
        by_path = entry.schema in tenants if tenants else entry.is_visible
        return TableName(entry.names[0], None if by_path else entry.schema)

    async def _ask(self, shard: Shard, sql: str, *lists: Iterable[str]) -> list[Any]:
        return await self._asker.ask(shard.pool, sql, *lists)


def _is_an_arbiter(key: UniqueKey, change: Change, reach: ReachableCode) -> bool:
    """Whether one server would have taken an ON CONFLICT's action for a duplicate of it."""
    return any(
        table in change.entry.names
        and (not target or target >= {*key.columns} or target & key.names)
        for table, target in reach.code.arbiters
    )


def _is_unseen(change: Change, cause: Cause, reach: ReachableCode) -> bool:
    """A planned statement reports the keys that it writes itself."""
    names = change.entry.names
    return not (
        cause.planned and reach.only_the_statement_writes(names) and not reach.cascades_to(names)
    )
