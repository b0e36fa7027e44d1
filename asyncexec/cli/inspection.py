"""Questions that the commands ask of each shard's catalog."""

import asyncio
import sys
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from asyncexec.errors import Error, ShardTimeout
from asyncexec.executor import Executor
from asyncexec.postgres.metadata_query import question
from asyncexec.postgres.pool.pool import Pool
from asyncexec.runtime.tasks import together
from asyncexec.sql.quote import identifier
from asyncexec.topology.shard import Shard
from asyncexec.transactions.internal import metadata_query
from asyncexec.values.types import PgType

T = TypeVar("T")

_AT_ONCE = 32
_MAX_COMPARED_ROWS = 10_000
# So that equal things are equal as text, on any server.
_PRINTING_ALIKE = (
    ("TimeZone", "UTC"),
    ("DateStyle", "ISO"),
    ("IntervalStyle", "postgres"),
    ("extra_float_digits", "3"),
    ("bytea_output", "hex"),
    ("lc_monetary", "C"),
    ("quote_all_identifiers", "off"),
    ("jit", "off"),
)
# $1 is a tenant's schema, or empty. $2 is the names wanted, or empty. The executor's own tables are
# made only where they are needed, so they are left out.
_TABLES = """
WITH tables AS (
    SELECT c.oid, c.relkind, c.reltuples, c.oid::pg_catalog.regclass::text AS name
    FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f') AND NOT c.relispartition
      AND n.nspname !~ '^pg_' AND n.nspname NOT IN ('information_schema', 'asyncexec')
      AND ($1::text[] = '{}' OR n.nspname = ANY ($1::text[])
           OR n.nspname = 'public' AND pg_catalog.pg_table_is_visible(c.oid))
      AND ($2::text[] = '{}' OR c.oid IN (
          SELECT pg_catalog.to_regclass(name) FROM pg_catalog.unnest($2::text[]) AS name))
      AND NOT EXISTS (
          SELECT FROM pg_catalog.pg_depend
          WHERE classid = 'pg_catalog.pg_class'::regclass AND objid = c.oid AND deptype = 'e'))
"""
_LISTING = _TABLES + "SELECT name, relkind, reltuples::int8, oid FROM tables"
_PARTS = (
    _TABLES
    + """
SELECT name, 'column', pg_catalog.quote_ident(attname), pg_catalog.concat_ws(' ',
    pg_catalog.format_type(atttypid, atttypmod),
    (SELECT '(' || pg_catalog.string_agg(enumlabel, ', ' ORDER BY enumsortorder) || ')'
     FROM pg_catalog.pg_enum WHERE enumtypid IN (y.oid, y.typelem)),
    CASE WHEN attcollation <> typcollation
         THEN 'COLLATE ' || attcollation::pg_catalog.regcollation END,
    CASE WHEN attnotnull THEN 'NOT NULL' END), attnum
FROM tables t JOIN pg_catalog.pg_attribute ON attrelid = t.oid AND attnum > 0 AND NOT attisdropped
JOIN pg_catalog.pg_type y ON y.oid = atttypid
UNION ALL
SELECT name, 'default', pg_catalog.quote_ident(attname),
       pg_catalog.pg_get_expr(adbin, adrelid), adnum
FROM tables t JOIN pg_catalog.pg_attrdef ON adrelid = t.oid
JOIN pg_catalog.pg_attribute ON attrelid = adrelid AND attnum = adnum
UNION ALL
SELECT name, 'constraint', pg_catalog.pg_get_constraintdef(k.oid, true), '', 0
FROM tables t JOIN pg_catalog.pg_constraint k ON conrelid = t.oid
WHERE contype NOT IN ('n', 't') AND conparentid = 0
UNION ALL
SELECT name, 'index', pg_catalog.concat(
    CASE WHEN indisunique THEN 'UNIQUE ' END,
    pg_catalog.substring(pg_catalog.pg_get_indexdef(indexrelid, 0, true), ' USING (.*)'),
    CASE WHEN NOT indisvalid THEN ' INVALID' END), '', 0
FROM tables t JOIN pg_catalog.pg_index ON indrelid = t.oid
WHERE NOT EXISTS (SELECT FROM pg_catalog.pg_constraint
                  WHERE conrelid = t.oid AND conindid = indexrelid AND contype IN ('p', 'u', 'x'))
ORDER BY 1, 2, 5, 3
"""
)
_KINDS = {"r": "table", "p": "table", "v": "view", "m": "materialized view", "f": "foreign table"}


class Part(NamedTuple):
    kind: str  # column, default, constraint or index
    name: str  # a column's; or all that defines a constraint or an index


class Table(NamedTuple):
    kind: str
    estimated_rows: int | None
    identity: tuple[Pool, str]  # which the tenants that see one table share
    parts: dict[Part, str]  # with their definitions

    @property
    def columns(self) -> list[str]:
        return [part.name for part in self.parts if part.kind == "column"]

    def is_required(self, column: str) -> bool:
        return self.parts.get(Part("column", column), "").endswith("NOT NULL")


Layout = dict[str, Table]  # by the name that a statement on the shard would write


class Inspector:
    """A shard that fails is noted in `failures`, and left out of what is returned."""

    def __init__(self, executor: Executor) -> None:
        self.failures: dict[str, Error] = {}
        self._all = executor.session.state.shards
        self._settings = executor.session.settings
        self.options = self._all.options
        self.file_names = list(self.options.files)
        known = self._all.by_name
        self.shards = {name: known[name] for name in executor.shards if name in known}

    @property
    def has_lost_shards(self) -> bool:
        return len(self.shards) < len(self._all.by_name)

    @property
    def has_tenants(self) -> bool:
        return bool(self.options.discover) or all(shard.schema for shard in self.shards.values())

    async def ask(self, shard: Shard, sql: str, *lists: Iterable[str]) -> list[list[Any]]:
        """Its rows, as text."""
        step, settings = (
            question(sql, *lists),
            self._settings.under((*shard.own_path, *_PRINTING_ALIKE)),
        )
        async with metadata_query(shard.pool, shard.name, settings, self._all.tasks) as asking:
            await asking.ask(step, sql=sql)
        return step.rows

    async def type_of(self, shard: Shard, table: str, column: str) -> PgType:
        """With its collation, which a scan's own columns lack."""
        async with metadata_query(
            shard.pool, shard.name, self._settings.under(shard.own_path), self._all.tasks
        ) as asking:
            return (await asking.describe(f"SELECT {column} FROM {table}", 1)).columns[0].type

    async def on_each(
        self, work: Callable[[Shard], Awaitable[T]], shards: Iterable[Shard] | None = None
    ) -> dict[str, T]:
        places, timeout = asyncio.Semaphore(_AT_ONCE), self.options.timeout
        answers: dict[str, T] = {}

        async def one(shard: Shard) -> None:
            try:
                async with places, asyncio.timeout(timeout):
                    answers[shard.name] = await work(shard)
            except Error as error:
                self.failures[shard.name] = error
            except TimeoutError:
                self.failures[shard.name] = ShardTimeout.of(shard.name, timeout or 0)

        chosen = list(self.shards.values() if shards is None else shards)
        await together(map(one, chosen))
        return {shard.name: answers[shard.name] for shard in chosen if shard.name in answers}

    async def layouts(self, tables: Sequence[str] = (), *, parts: bool = True) -> dict[str, Layout]:
        return await self.on_each(partial(self.layout, tables=tables, parts=parts))

    async def layout(
        self, shard: Shard, tables: Sequence[str] = (), *, parts: bool = True
    ) -> Layout:
        """Of these tables, named as in SQL; or of all."""
        scope = [shard.schema] if shard.schema else [], tables
        layout = {
            name: Table(_KINDS[kind], None if rows == "-1" else int(rows), (shard.pool, oid), {})
            for name, kind, rows, oid in await self.ask(shard, _LISTING, *scope)
        }
        for row in await self.ask(shard, _PARTS, *scope) if parts and layout else ():
            name, kind, part, definition = map(sys.intern, row[:4])
            if name in layout:
                layout[name].parts[Part(kind, part)] = definition
        return layout

    async def digest(
        self, shard: Shard, table: str, columns: Iterable[str], most_rows: int | None = None
    ) -> tuple[int, str]:
        """The number of rows, and a hash of them that does not depend on their order."""
        row = f"pg_catalog.convert_to(ROW({', '.join(sorted(columns))})::text, 'UTF8')"
        hashed = f"pg_catalog.encode(pg_catalog.sha256({row}), 'hex')"
        sql = f"""
            SELECT count(*), sum(('x' || pg_catalog.left({hashed}, 16))::bit(64)::int8)
            FROM (SELECT * FROM {table} LIMIT {most_rows or "ALL"}) AS t"""
        [(count, total)] = await self.ask(shard, sql)
        return int(count), total

    async def are_copies(self, table: str, layouts: Mapping[str, Layout]) -> bool:
        """Whether it is a small table that has the same rows on each of these shards."""
        copies, most_rows = holders(table, layouts), _MAX_COMPARED_ROWS
        first = next(iter(copies.values()))
        if len(copies) < max(len(layouts), 2) or first.kind != "table":
            return False
        if (first.estimated_rows or 0) >= most_rows:
            return False
        digest = partial(self.digest, table=table, columns=first.columns, most_rows=most_rows)
        digests = await self.on_each(digest, map(self.shards.__getitem__, copies))
        return any(
            0 < rows < most_rows and len(shards) == len(copies)
            for (rows, _), shards in grouped(digests)
        )


def as_in_sql(declared: str, known: Iterable[str]) -> str:
    """The name that the layouts have for one in the configuration."""
    schema, dot, name = declared.partition(".")
    forms = [identifier(declared)]
    if dot and schema and name:
        forms += (f"{identifier(schema)}.{identifier(name)}", identifier(name))
    return next((form for form in forms if form in known), forms[0])


def grouped(by_shard: Mapping[str, T]) -> list[tuple[T, list[str]]]:
    """Each value and the shards that have it, the commonest first."""
    groups: defaultdict[T, list[str]] = defaultdict(list)
    for shard, value in by_shard.items():
        groups[value].append(shard)
    return sorted(groups.items(), key=lambda group: -len(group[1]))


def holders(name: str, layouts: Mapping[str, Layout]) -> dict[str, Table]:
    """Each physical table of this name, by the first shard that sees it."""
    found: dict[object, tuple[str, Table]] = {}
    for shard, layout in layouts.items():
        if name in layout:
            found.setdefault(layout[name].identity, (shard, layout[name]))
    return dict(found.values())


def table_names(layouts: Mapping[str, Layout]) -> list[str]:
    return sorted({name for layout in layouts.values() for name in layout})
