"""What one database holds: its tables, views and functions."""

import asyncio
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple, TypeVar

from asyncexec.catalog import folding, queries, routines
from asyncexec.catalog.foreign_keys import ForeignKeys, read_foreign_keys
from asyncexec.catalog.inserts import Inserts, read_inserts
from asyncexec.catalog.routines import Routine, catalog_name, functions_among, read_routine
from asyncexec.errors import ShardError
from asyncexec.postgres.codec.collations import describe_case_rules, describe_collation
from asyncexec.postgres.codec.oids import TypeNames
from asyncexec.postgres.metadata_query import MetadataQuery, answers, question
from asyncexec.postgres.protocol.pipeline import Step
from asyncexec.postgres.protocol.settings import set_locally
from asyncexec.runtime.tasks import Tasks
from asyncexec.sql.facts import Fact
from asyncexec.sql.quote import identifier
from asyncexec.topology import common_settings
from asyncexec.topology.session_settings import SessionSettings
from asyncexec.topology.shard import Shard
from asyncexec.transactions.internal import metadata_query
from asyncexec.values.types import STRINGS, UNKNOWN_COLLATION, Collation, PgType

T = TypeVar("T")

# What printing a view can raise while a migration holds or drops its tables.
_PASSING_STATES = ("40P01", "42P01", "XX000")
_MAX_READINGS = 3
# More rows than this are digested in a thread.
_MAX_INLINE_ROWS = 400


class ColumnPrints(NamedTuple):
    """A column's shares of the fingerprints."""

    column: int = 0
    not_null: int = 0


class Attribute(NamedTuple):
    """A column of a relation."""

    type: PgType
    declared_type: tuple[str, int]  # its name and modifier, which may be a domain's
    not_null: bool
    in_primary_key: bool
    leads_an_index: bool
    generated: bool = False
    default_varies: bool = False  # it calls a function, or the column is an identity
    modifier: int = -1  # by which its values are fitted, which may be a domain's
    prints: ColumnPrints = ColumnPrints()


@dataclass(frozen=True, eq=False)
class Relation:
    """One physical table or view."""

    schema: str
    name: str
    columns: dict[str, Attribute]
    estimated_rows: float
    view_query: str | None
    view_version: str | None
    has_children: bool  # by inheritance, so its primary key does not cover all its rows
    oid: int = 0
    has_subclass: bool = False  # partitions or children
    is_a_sequence: bool = False
    has_rules: bool = False  # for INSERT, UPDATE or DELETE
    has_policies: bool = False
    policies: Sequence[tuple[bool, str]] = ()  # whether each is for reads, and its test
    viewer: str | None = None  # the user, if policies choose which rows it sees
    materialized_query: str | None = None
    ancestors: frozenset[tuple[str, ...]] = frozenset()  # the tables that it is part of
    tables: int = 1  # that reading it locks, with its partitions
    indexes: int = 0  # likewise
    fingerprints: Mapping[Fact, int] = field(default_factory=dict)
    foreign_keys: ForeignKeys = field(default_factory=ForeignKeys)
    # These are read only by an executor that may write.
    inserts: Inserts = field(default_factory=Inserts)
    unique_keys: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by index, its columns
    hooks: Sequence[list[Any]] | None = None  # what a write sets off, for `effects.read_hooks`


class Function(NamedTuple):
    """Some overloads of a name, or an operator."""

    schemas: frozenset[str]
    aggregate: bool
    volatile: bool
    returns_set: bool
    opaque: bool  # a user's, whose label allows it to read a table
    may_use_path: bool  # it is not built in, nor an extension's immutable one
    is_users: bool  # it is neither built in nor an extension's


class Database:
    """What has been read of one database's catalog. It grows, and nothing in it is replaced."""

    def __init__(self, *, writable: bool, with_parents: bool) -> None:
        self.identity = ""  # equal only for one database of one running server
        self.schemas: frozenset[str] = frozenset()
        self.twins: frozenset[str] = frozenset()  # tables' names in `public` and another schema
        self.lock_slots = 0  # of its server, for all sessions together
        self.function_prints: Mapping[str, Mapping[str, int]] = {}  # by name, then by schema
        self.type_prints: Mapping[str, Mapping[str, int]] = {}  # likewise
        self.type_parts: Mapping[str, Collection[str]] = {}  # the types that each is made of
        self.search_path: Sequence[str] = ()
        self.table_names: frozenset[str] = frozenset()
        self.relations: dict[str, dict[str, Relation]] = {}  # by name, then by schema
        self.functions: Mapping[str, list[Function]] = {}
        self.function_names: frozenset[str] = frozenset()
        self.routines: dict[str, dict[str, list[Routine]]] = {}  # by name, then by schema
        self.has_code_of_types = False  # casts, operators or checks that may be the user's
        self._has_all_routines = False
        self.enum_names: frozenset[str] = frozenset()
        self.settings: Mapping[str, str] = {}
        self.encoding = ""
        self.zone_checksum = 0  # of the rules of the TimeZone in `settings`
        # These are asked for when a statement needs them.
        self.zone_checksums: dict[str, int] = {}
        self.letter_cases: tuple[str, str] | None = None
        self.version = 0  # the major one, of its server
        self.address = ""  # of its server, as that knows it
        self.folds_unsafely = False
        self.collation = UNKNOWN_COLLATION  # its default
        self.case_rules = ""  # what decides its letters and their cases
        self._writable = writable
        self._with_parents = (
            with_parents  # it reads foreign keys, and the tables that they refer to
        )
        self._asked: set[str] = set()
        self._read = False

    def knows(self, names: Collection[str]) -> bool:
        """Of tables, and of functions by their `catalog_name`."""
        if self._has_all_routines:
            names = {*names}.difference(map(catalog_name, functions_among(names)))
        return self._read and self._asked.issuperset(names)

    async def read(
        self,
        names: Collection[str],
        shard: Shard,
        session: SessionSettings,
        tenant_schemas: Collection[str],
        tasks: Tasks,
        on_read: Callable[[], None],
    ) -> None:
        """Learn of the relations with these names, in every schema.

        `on_read` is called before any other task can see them.
        """
        settings = session.under((*shard.default_path, ("jit", "off")))
        for attempts_left in reversed(range(_MAX_READINGS)):
            try:
                async with metadata_query(shard.pool, shard.name, settings, tasks) as asking:
                    functions = functions_among(names)
                    tables = {*names}.difference(map(catalog_name, functions))
                    if not (functions and self.knows(tables)):
                        await self._ask(asking, tables, tenant_schemas, shard.pool.types)
                        shard.pool.discards_plans = self.folds_unsafely
                        on_read()
                    # After their fingerprints, which must not be the newer.
                    if not self.knows([*map(catalog_name, functions)]):
                        await self._ask_for_routines(asking, functions, tenant_schemas)
                        on_read()
                    return
            except ShardError as error:
                if not attempts_left or error.sqlstate not in _PASSING_STATES:
                    raise

    async def _ask_for_routines(
        self, asking: MetadataQuery, names: Collection[str], tenants: Collection[str]
    ) -> None:
        asked = question(routines.QUERY, names, tenants)
        await asking.ask(Step(set_locally(queries.FOR_PRINTING)), asked)
        found: dict[str, dict[str, list[Routine]]] = {}
        rows, own = await _computed(len(asked.rows), lambda: answers(asked)), {*tenants}
        for name, schema, row, are_all in rows:
            routine = read_routine(name, schema, row, of_a_tenant=schema in own)
            found.setdefault(name, {}).setdefault(schema, []).append(routine)
            self._has_all_routines |= are_all
        self.routines = found | self.routines
        self._asked.update(map(catalog_name, (*names, *found)))

    async def _ask(
        self,
        asking: MetadataQuery,
        names: Collection[str],
        schemas: Collection[str],
        types: TypeNames,
    ) -> None:
        about = question(queries.DATABASE, common_settings.NAMES)
        collations, enums = question(queries.COLLATIONS), question(queries.ENUMS)
        prints, functions = question(queries.FUNCTION_FINGERPRINTS), question(queries.FUNCTIONS)
        function_names = question(queries.FUNCTION_NAMES)
        mislabelled, user_types = (
            question(folding.MISLABELLED),
            question(queries.TYPE_FINGERPRINTS),
        )
        of_relations = queries.relations(writable=self._writable, with_parents=self._with_parents)
        relations = question(of_relations, names, schemas)
        once = [prints, user_types, functions, function_names, enums, mislabelled]
        await asking.ask(
            about,
            collations,
            *([] if self._read else once),
            Step(set_locally(queries.FOR_PRINTING)),
            relations,  # last, since it changes the path
        )
        found = await _computed(len(relations.rows), lambda: answers(relations))
        await asking.learn_types({column[1] for row in found for column in row["columns"] or ()})

        [facts] = answers(about)
        database = facts["row"]
        by_oid = {}
        for row in answers(collations):
            collation = describe_collation(
                identifier(row["collname"]), row, database, asking.encoding
            )
            by_oid[int(row["oid"])] = collation
            if row["collprovider"] == "d":
                self.collation = collation
        kinds = [*queries.facts_of_relations(writable=self._writable)]
        built = await _computed(len(found), lambda: _relations(found, kinds, types, by_oid))

        # Nothing waits from here on, so no statement is bound to half of it.
        self.search_path, self.schemas = facts["search_path"], frozenset(facts["schemas"])
        self.table_names, self.settings = frozenset(facts["table_names"]), facts["settings"]
        self.twins, self.zone_checksum = frozenset(facts["twins"]), facts["zone_checksum"]
        self.has_code_of_types = facts["has_code_of_types"]
        self.identity, self.address = facts["identity"], facts["address"]
        self.lock_slots, self.encoding = facts["lock_slots"], asking.encoding
        self.version, self.case_rules = facts["version"], describe_case_rules(database)
        # All that have a name come from one reading, or its fingerprint would fit no plan.
        new = [relation for relation in built if relation.name not in self._asked]
        for relation in new:
            self.relations.setdefault(relation.name, {})[relation.schema] = relation
        self._asked.update(names, (relation.name for relation in new))
        if not self._read:
            overloads = defaultdict(list)
            for name, in_schemas, *traits in answers(functions):
                overloads[name].append(Function(frozenset(in_schemas), *traits))
            self.functions, self.function_prints = overloads, dict(answers(prints))
            described = answers(user_types)
            self.type_prints = {name: by_schema for name, by_schema, _ in described}
            self.type_parts = {name: {*chain(*parts)} for name, _, parts in described}
            self.function_names = frozenset(map(sys.intern, answers(function_names)[0]))
            self.enum_names = frozenset(name for (name,) in enums.rows)
            [self.folds_unsafely] = answers(mislabelled)
        self._read = True


async def _computed(rows: int, compute: Callable[[], T]) -> T:
    return await asyncio.to_thread(compute) if rows > _MAX_INLINE_ROWS else compute()


def _relations(
    rows: list[Any], facts: Sequence[Fact], types: TypeNames, collations: dict[int, Collation]
) -> list[Relation]:
    shared: dict[str, dict[str, Attribute]] = {}  # most tenants have the very same columns
    relations = []
    for row in rows:
        columns, kind = row["columns"] or (), row["kind"]
        if (key := repr(columns)) not in shared:
            shared[key] = {c[0]: _attribute(c[1:], types, collations) for c in columns}
        relations.append(
            Relation(
                row["schema"],
                row["name"],
                shared[key],
                estimated_rows=max(row["rows"], 0),
                view_query=row["query"] if kind == "v" else None,
                view_version=row["view_version"],
                materialized_query=row["query"] if kind == "m" else None,
                ancestors=frozenset(map(tuple, row["ancestors"] or ())),
                oid=row["oid"],
                has_subclass=row["has_subclass"],
                has_children=row["has_subclass"] and kind == "r",
                is_a_sequence=kind == "S",
                has_rules=row["has_rules"],
                has_policies=row["has_policies"],
                policies=row["policies"] or (),
                viewer=row["viewer"],
                tables=row["locks"][0],
                indexes=row["locks"][1],
                fingerprints=dict(zip(facts, row["fingerprints"], strict=True)),
                inserts=read_inserts(row["inserts"]) if row["inserts"] else Inserts(),
                unique_keys=row["unique_keys"] or {},
                hooks=row["hooks"],
                foreign_keys=read_foreign_keys(row["foreign_keys"]),
            )
        )
    return relations


def _attribute(row: list[Any], types: TypeNames, collations: dict[int, Collation]) -> Attribute:
    oid, typmod, not_null, collation, in_key, type_name, indexed, labels, *computed, prints = row
    pg_type = types.resolve(oid, typmod)
    if pg_type.kind in STRINGS:
        pg_type = replace(pg_type, collation=collations.get(collation, pg_type.collation))
    elif (item := pg_type.element) and item.kind in STRINGS and collation in collations:
        pg_type = replace(pg_type, element=replace(item, collation=collations[collation]))
    if labels:
        pg_type = replace(pg_type, labels=tuple(labels))
    computed += (types.modifier(oid, typmod), ColumnPrints(*prints))
    return Attribute(pg_type, (type_name, typmod), not_null, bool(in_key), bool(indexed), *computed)
