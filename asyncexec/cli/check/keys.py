"""Finds the values of unique keys that repeat, since each shard enforces a key only on its own."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from asyncexec.cli.check.findings import Section
from asyncexec.cli.exits import counted
from asyncexec.cli.inspection import Inspector, Layout, as_in_sql, holders, table_names
from asyncexec.cli.lineage import declared, followers, read_edges
from asyncexec.cli.run import StatementRun
from asyncexec.cli.sources import Sources
from asyncexec.cli.statement import Request
from asyncexec.errors import ConfigurationError, Error
from asyncexec.executor import Executor
from asyncexec.topology.shard import Shard
from asyncexec.values.printing import Style, printed

_MAX_EXAMPLES = 3
_KEYS = """
SELECT indexrelid, indisprimary, indisunique, c.relhassubclass AND c.relkind = 'r',
       pg_catalog.to_jsonb(i) ->> 'indnullsnotdistinct', pg_catalog.pg_get_expr(indpred, indrelid),
       pg_catalog.concat(pg_catalog.pg_get_indexdef(indexrelid, n, true), (
           SELECT ' COLLATE ' || oid::pg_catalog.regcollation FROM pg_catalog.pg_collation
           WHERE oid = indcollation[n - 1] AND NOT collisdeterministic))
FROM pg_catalog.pg_index i JOIN pg_catalog.pg_class c ON c.oid = indrelid,
     pg_catalog.generate_series(1, indnkeyatts) AS n
WHERE indrelid = pg_catalog.to_regclass(($1::text[])[1])
  AND indisvalid AND (indisunique OR indisexclusion)
ORDER BY indexrelid, n
"""


class _Key(NamedTuple):
    is_primary: bool
    is_unique: bool  # else it is an exclusion constraint's
    has_children: bool  # by inheritance, whose rows it does not cover
    nulls_are_equal: bool
    condition: str | None
    parts: tuple[str, ...]

    def __str__(self) -> str:
        return f"({', '.join(self.parts)})" + (f" WHERE {self.condition}" if self.condition else "")

    def repeats_in(self, table: str) -> str:
        columns = ", ".join(f"{part} AS k{n}" for n, part in enumerate(self.parts))
        names = [f"k{n}" for n in range(len(self.parts))]
        filled = "true" if self.nulls_are_equal else " AND ".join(f"{n} IS NOT NULL" for n in names)
        rows = f"{'ONLY ' * self.has_children}{table} WHERE {self.condition or 'true'}"
        return (
            f"SELECT * FROM (SELECT {columns} FROM {rows}) AS keys WHERE {filled} "
            f"GROUP BY {', '.join(names)} HAVING count(*) > 1"
        )


async def find_repeated(
    sources: Sources, inspector: Inspector, layouts: Mapping[str, Layout]
) -> Section:
    section = Section("Unique keys", "none repeats")
    placed, replicated = declared(inspector, layouts)
    if placed:
        placed.update(followers(await read_edges(inspector, layouts), placed, replicated))
    if not (tables := _shared_tables(inspector, layouts, placed)):
        section.when_well = "none spans shards"
        return section
    # With no placements, so that no plan relies on what is being checked.
    trusting_nothing = {**sources.options, "placements": [], "isolated": False}
    whole = replace(sources, options=trusting_nothing).connect()
    try:
        executor = whole.only(*layouts) if inspector.has_lost_shards else whole
        for table in tables:
            shards = map(inspector.shards.__getitem__, holders(table, layouts))
            found = await inspector.on_each(partial(_keys_on, inspector, table), shards)
            section.take_failures(inspector, table)
            keys = dict.fromkeys(key for own in found.values() for key in own)
            if keys and table not in placed and await inspector.are_copies(table, layouts):
                section.note(
                    f"{table} has the same rows on every shard, and each copy counts until it is "
                    "declared as replicated"
                )
                continue
            for key in keys:
                await _check(executor, table, key, section)
    except ConfigurationError as error:  # which every table would meet
        section.problem(f"could not check them: {error.message}")
    finally:
        await whole.close()
    return section


def _shared_tables(
    inspector: Inspector, layouts: Mapping[str, Layout], placed: set[str]
) -> list[str]:
    """Those whose rows lie in several places and make one table, unlike each tenant's own."""
    options, known = inspector.options, table_names(layouts)
    copied = {as_in_sql(name, known) for name in options.replicated}
    archived = {as_in_sql(name, known) for name in inspector.file_names}
    may_be_apart = options.isolated is None and inspector.has_tenants
    return [
        table
        for table in known
        if not (options.isolated or table in copied or (may_be_apart and table not in placed))
        if len(copies := holders(table, layouts)) + (table in archived) > 1
        if any(copy.kind == "table" for copy in copies.values())
    ]


async def _keys_on(inspector: Inspector, table: str, shard: Shard) -> list[_Key]:
    keys: dict[str, _Key] = {}
    for index, *flags, condition, part in await inspector.ask(shard, _KEYS, [table]):
        primary, unique, children, nulls = (flag in ("t", "true") for flag in flags)
        earlier = keys[index].parts if index in keys else ()
        keys[index] = _Key(primary, unique, children, nulls, condition, (*earlier, part))
    return list(keys.values())


async def _check(executor: Executor, table: str, key: _Key, section: Section) -> None:
    if not key.is_unique:
        section.note(f"the exclusion constraint of {table} on {key} holds only within each shard")
        return
    running, count = StatementRun(executor, Request(key.repeats_in(table))), 0
    examples: list[str] = []
    try:
        async with running:
            async for batch in running.batches():
                count += batch.num_rows
                few = batch.slice(0, min(_MAX_EXAMPLES - len(examples), batch.num_rows))
                texts = (printed(few.vector(n), Style()).to_pylist() for n in range(len(key.parts)))
                examples += map(_as_a_row, zip(*texts, strict=True))
    except ConfigurationError:
        raise
    except Error as error:
        section.problem(f"could not check {table} {key}: {error.message}")
    if count:
        section.problem(
            f"the {'primary' if key.is_primary else 'unique'} key {key} of {table} repeats across "
            f"shards or files, for {counted(count, 'value')} such as {', '.join(examples)}"
        )


def _as_a_row(texts: tuple[str | None, ...]) -> str:
    return f"({', '.join('NULL' if text is None else text for text in texts)})"
