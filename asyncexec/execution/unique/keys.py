"""The unique keys of a sharded table, as each of its shards defines them."""

from __future__ import annotations

import re
import zlib
from collections import defaultdict
from collections.abc import (
    Callable,
    Collection,
    Coroutine,
    Hashable,
    Iterable,
    Mapping,
    Sequence,
    Set,
)
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, cast

from asyncexec.catalog.catalog import Catalog
from asyncexec.catalog.sequences.sequence import default_sequence
from asyncexec.catalog.sequences.survey import has_own_keys
from asyncexec.config.options import Options
from asyncexec.errors import Option, Phrase, ShardError, UnsupportedError
from asyncexec.postgres import unique_indexes as sql
from asyncexec.postgres.connect.server_identity import SERVER_IDENTITY
from asyncexec.postgres.pool.pool import Pool
from asyncexec.runtime.tasks import together
from asyncexec.sql import quote
from asyncexec.topology.shard import Shard, by_database
from asyncexec.transactions.key_finder import FINDER
from asyncexec.values.caching import cached_property

T = TypeVar("T")

# Asks a shard's database a question whose parameters are arrays of text, and whose rows are JSON.
Ask = Callable[..., Coroutine[Any, Any, list[Any]]]

RANDOM_UUID = re.compile(
    r"\(?(\w+\.)?(gen_random_uuid|uuidv4|uuidv7|uuid_generate_v4)\(\)\)?"
    r"(::text|::character varying)?"
)

_NAME = "(SELECT relname FROM pg_catalog.pg_class WHERE oid = {})"
# The tables called $1 in the schemas $2, or on the path if one of those is empty. Each comes with
# its partitions and children, and a partition with the whole of its table.
_DESCRIBE = f"""
WITH RECURSIVE family AS (
    SELECT root, ARRAY[{_NAME.format("root")}] AS path, nspname
    FROM pg_catalog.pg_class t JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace,
        LATERAL (SELECT coalesce(pg_catalog.pg_partition_root(t.oid), t.oid)::oid) AS r(root)
    WHERE relname = ANY ($1::text[]::name[]) AND relkind IN ('r', 'p') AND relpersistence <> 't'
      AND (nspname::text IN (SELECT pg_catalog.unnest($2::text[]))
           OR '' = ANY ($2::text[]) AND pg_catalog.pg_table_is_visible(t.oid))
    UNION
    SELECT inhrelid, path || {_NAME.format("inhrelid")}, nspname
    FROM family JOIN pg_catalog.pg_inherits ON inhparent = root)
SELECT pg_catalog.json_build_object(
    'database', pg_catalog.concat(pg_catalog.current_database(), ' ', {SERVER_IDENTITY}),
    'schema', nspname, 'path', path, 'source', {sql.SOURCE},
    'own_schema', c.relnamespace::pg_catalog.regnamespace::text,
    'readable', pg_catalog.has_table_privilege(c.oid, 'SELECT')
        AND NOT pg_catalog.row_security_active(c.oid),
    'finder', {FINDER},
    'partition_key', ARRAY(
        SELECT attname FROM pg_catalog.pg_partition_ancestors(c.oid) JOIN pg_catalog.pg_depend
            ON (classid, objid, refobjid, deptype) = (c.tableoid, relid, relid, 'i')
        JOIN pg_catalog.pg_attribute ON (attrelid, attnum) = (relid, objsubid)
        WHERE relid <> c.oid),
    'defaults', (
        SELECT pg_catalog.json_object_agg(attname, CASE attidentity
            WHEN '' THEN pg_catalog.pg_get_expr(adbin, 0) ELSE pg_catalog.format(
                'nextval(%L::regclass)',
                pg_catalog.pg_get_serial_sequence(c.oid::regclass::text, attname)) END)
        FROM pg_catalog.pg_attribute LEFT JOIN pg_catalog.pg_attrdef
            ON (adrelid, adnum) = (attrelid, attnum) AND attgenerated = ''
        WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped),
    'unsteady', ARRAY(
        SELECT attname FROM pg_catalog.pg_attribute JOIN (
            SELECT refobjsubid, objid FROM pg_catalog.pg_depend
            WHERE (classid, refclassid, refobjid, deptype) = (c.tableoid, c.tableoid, c.oid, 'i')
            UNION ALL
            SELECT adnum, refobjid FROM pg_catalog.pg_attrdef d JOIN pg_catalog.pg_depend
                ON (classid, objid, refclassid) = (d.tableoid, d.oid, c.tableoid)
            WHERE adrelid = c.oid) AS fed(number, sequence) ON (attrelid, attnum) = (c.oid, number)
        JOIN pg_catalog.pg_sequence ON seqrelid = sequence AND (seqcycle OR seqcache > 1)),
    'indexes', (
        SELECT pg_catalog.json_agg({sql.PIECES}::jsonb || pg_catalog.jsonb_build_object(
            'name', {_NAME.format("i.indexrelid")}, 'oid', i.indexrelid::int8,
            'excludes', i.indisexclusion, 'deferrable', coalesce(k.condeferrable, false),
            'deferred', coalesce(k.condeferred, false),
            'parts', (SELECT pg_catalog.jsonb_object_agg(relid::int8, {_NAME.format("relid")})
                      FROM pg_catalog.pg_partition_tree(i.indexrelid))) ORDER BY i.indexrelid)
        FROM {sql.INDEXES} WHERE c.oid = root
         AND NOT EXISTS (SELECT FROM pg_catalog.pg_inherits WHERE inhrelid = i.indexrelid))
)::text FROM family JOIN pg_catalog.pg_class c ON c.oid = root AND c.relkind <> 'f'"""


def keys_span_shards(catalog: Catalog) -> bool:
    """Whether the unique keys of placed tables hold across shards. Tenants keep their own."""
    options = catalog.options
    is_several = len(catalog.all_shards) > 1 or bool(options.discover)
    return is_several and not has_own_keys(catalog.shards, options, placed=True)


class Holder(NamedTuple):
    """A table, a partition or a child on one shard."""

    shard: Shard
    database: str
    schema: str
    path: Sequence[str]  # the names from its topmost table's down to its own
    source: str  # for a FROM clause
    own_schema: str  # as SQL; a partition's may be another than its table's
    readable: bool  # all of it, by the user
    finder: str | None  # the function that looks in it for those who may not
    partition_key: Sequence[str]  # the columns that decide whether a row is in it
    defaults: Mapping[str, str | None]  # of all its columns
    # Columns whose sequence may yet give a value that it has passed, by CACHE or by CYCLE.
    unsteady: Sequence[str]

    def is_fresh(self, column: str) -> bool:
        default = self.defaults.get(column) or ""
        is_new = default_sequence(default) or RANDOM_UUID.fullmatch(default)
        return bool(is_new) and column not in self.unsteady

    @property
    def place(self) -> tuple[str, str]:
        return self.database, self.schema

    def regclass(self, name: str | None = None) -> str:
        """SQL for its own OID, or for that of one of its indexes."""
        qualified = f"{self.own_schema}.{quote.identifier(name or self.path[-1])}"
        return f"{quote.literal(qualified)}::pg_catalog.regclass"


class Index(NamedTuple):
    """A unique index or an exclusion constraint, with the pieces of SQL that look in it."""

    holder: Holder
    name: str
    oid: int
    parts: Mapping[str, str] | None  # the names of its partitions' indexes, by their OIDs
    columns: Sequence[Sequence[str]]  # from which its keys are computed, each with its type
    equal_columns: Sequence[str]  # in which two rows that conflict are plainly equal
    titles: Sequence[str]
    values: str
    match: str
    predicate: str
    hashed: str
    nulls_are_equal: bool
    excludes: bool
    deferrable: bool
    deferred: bool
    can_be_checked: bool

    @property
    def names(self) -> set[str]:
        return {self.name, *(self.parts or {}).values()}

    @property
    def identity(self) -> tuple[object, ...]:
        """What it has in common with the same index on another shard."""
        own = f"{quote.identifier(self.holder.schema)}."
        parts = (part.replace(own, "") for part in (*self.titles, self.predicate))
        return self.holder.path[-1], self.excludes, self.nulls_are_equal, *parts


@dataclass(frozen=True, eq=False)
class UniqueKey:
    """One index, on every shard that has its table."""

    indexes: Sequence[Index]
    is_local: bool  # rows that would conflict lie on one shard, or are promised not to exist

    @property
    def first(self) -> Index:
        return self.indexes[0]

    @cached_property
    def columns(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.first.columns)

    @property
    def inputs(self) -> set[str]:
        """The columns by whose change a row can get a new entry in it."""
        return {*self.columns, *self.first.holder.partition_key}

    @cached_property
    def names(self) -> set[str]:
        return set().union(*(index.names for index in self.indexes))

    @cached_property
    def seed(self) -> int:
        """For its hashes, so that other keys of its table with the same value do not wait."""
        return zlib.crc32(" ".join(self.columns).encode())

    def covers(self, table: str, ancestors: Collection[str]) -> bool:
        """Whether a write to that table can reach it."""
        path = self.first.holder.path
        return table in path or (path[-1] in ancestors and self.first.parts is not None)

    def fresh_columns(self) -> set[str]:
        """Those whose default alone makes a key that no other shard has: an id or a random UUID."""
        return {
            name
            for name in self.first.equal_columns
            if all(index.holder.is_fresh(name) for index in self.indexes)
        }

    def refuse_if_unchecked(self, *, whole: bool = False) -> None:
        """To compare the `whole` of its table, the user must read it."""
        name, table = self.first.name, self.first.holder.path[-1]
        if not self.first.can_be_checked:
            raise UnsupportedError(
                f'the constraint "{name}" of "{table}" cannot be checked across shards',
                sqlstate="0A000",
                detail="It lacks the shard key, and uses a whole row or an operator other than "
                "=, && and ~=.",
                hint=f"Add the shard key to it, or promise that it holds by listing "
                f'"{table}.{name}" in the placement\'s "unique".',
            )
        for holder in (index.holder for index in self.indexes):
            if not (holder.readable or (holder.finder and not whole)):
                raise ShardError(
                    f'"{name}" cannot be checked across shards, because the user may not read '
                    f'every row of "{table}"',
                    sqlstate="42501",
                    shard=holder.shard.name,
                    hint="Run this as a role that may."
                    if whole
                    else Phrase(
                        "Run ",
                        Option.SETUP,
                        " as the table's owner, or as a superuser if it has FORCE ROW LEVEL "
                        "SECURITY. That lets writers ask whether a key is taken.",
                    ),
                )


class Family(NamedTuple):
    """What some shards have of one table."""

    holders: Sequence[Holder]
    indexes: Sequence[Index]

    def keys(self, ties: Collection[Set[str]], options: Options) -> list[UniqueKey]:
        """Rows lie on one shard if they are equal in all the columns of one of the `ties`."""
        promised = [promise for placement in options.placements for promise in placement.unique]
        alike: defaultdict[object, dict[str, Index]] = defaultdict(dict)
        for index in self.indexes:
            alike[index.identity].setdefault(index.holder.shard.name, index)
        return [self._key(by_shard, ties, promised) for by_shard in alike.values()]

    def _key(
        self, by_shard: Mapping[str, Index], ties: Collection[Set[str]], promised: Collection[str]
    ) -> UniqueKey:
        first = next(iter(by_shard.values()))
        # A shard that a migration has yet to reach is searched too, since it may be reached soon.
        lacking = (
            first._replace(holder=holder._replace(finder=None), oid=0, parts=None)
            for holder in self.holders
            if holder.shard.name not in by_shard and holder.path[-1] == first.holder.path[-1]
            if all(name in holder.defaults for name, _ in first.columns)
        )
        names = {*first.equal_columns, first.name}
        is_promised = any(
            table.rpartition(".")[2] in first.holder.path and name in names
            for table, _, name in (promise.rpartition(".") for promise in promised)
        )
        is_tied = any(tie <= {*first.equal_columns} for tie in ties)
        return UniqueKey([*by_shard.values(), *lacking], is_promised or is_tied)


class TableName(NamedTuple):
    """A table's name, and its schema unless each shard finds it by its own path."""

    name: str
    schema: str | None

    @classmethod
    def of(cls, name: str, schema: str, shard: Shard, path: Collection[str]) -> TableName:
        """`path` is that of the shard's database."""
        by_path = schema == shard.schema or (shard.schema is None and schema in path)
        return cls(name, None if by_path else schema)

    async def describe(self, ask: Ask, shards: Iterable[Shard]) -> Family:
        groups = by_database(shards)
        schemas = [[self.schema] if self.schema else [s.schema or "" for s in g] for g in groups]
        answers = await together(
            ask(own[0], _DESCRIBE, [self.name], named)
            for own, named in zip(groups, schemas, strict=True)
        )
        holders, indexes, seen = list[Holder](), list[Index](), set()
        for own, rows in zip(groups, answers, strict=True):
            by_schema = {shard.schema: shard for shard in reversed(own)}
            for row in rows:
                if (place := (row["database"], row["source"])) in seen:
                    continue
                seen.add(place)
                shard = by_schema.get(row["schema"]) or by_schema.get(None) or own[0]
                found = row.pop("indexes") or ()
                holders.append(holder := Holder(shard, **row))
                indexes += (Index(holder, **each) for each in found)
        return Family(holders, indexes)


@dataclass(frozen=True, eq=False)
class Keys:
    """Some keys of one table that are checked together. A candidate has all their `columns`."""

    keys: Sequence[UniqueKey]

    @cached_property
    def columns(self) -> tuple[str, ...]:
        return tuple(sorted({name for key in self.keys for name in key.columns}))

    @cached_property
    def table(self) -> str:
        return self.keys[0].first.holder.path[0]

    @cached_property
    def by_pool(self) -> Mapping[Pool, Sequence[tuple[int, Index]]]:
        """Each index, with its key's position. All executors take the same database for first."""
        found: defaultdict[Pool, list[tuple[int, Index]]] = defaultdict(list)
        for number, key in enumerate(self.keys):
            for index in key.indexes:
                found[index.holder.shard.pool].append((number, index))
        return dict(sorted(found.items(), key=lambda item: item[1][0][1].holder.database))

    def shard(self, pool: Pool) -> Shard:
        return self.by_pool[pool][0][1].holder.shard

    def where(self, test: Callable[[UniqueKey], bool]) -> Keys | None:
        """The same object for the same choice, so that its SQL is written once."""
        chosen = tuple(filter(test, self.keys))
        if len(chosen) == len(self.keys):
            return self
        return self.kept(chosen, lambda: Keys(chosen)) if chosen else None

    def kept(self, subject: Hashable, make: Callable[[], T]) -> T:
        """What is made once for all the runs of a plan."""
        if subject not in self._made:
            self._made[subject] = make()
        return cast(T, self._made[subject])

    @cached_property
    def _made(self) -> dict[Hashable, object]:
        return {}
