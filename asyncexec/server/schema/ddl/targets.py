"""Chooses the shards that run a statement, so that each copy of an object is changed once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from asyncexec.errors import UnsupportedError
from asyncexec.postgres.connect.server_identity import SERVER_IDENTITY
from asyncexec.runtime.tasks import together
from asyncexec.server.schema.ddl.definitions import Definition, Extent, Subject
from asyncexec.server.schema.tenants import is_a_tenants_schema, merges_tenants, without_public
from asyncexec.session.context import StatementContext
from asyncexec.session.preflight import ask
from asyncexec.session.tenant_names import is_a_tenant
from asyncexec.topology.shard import Shard, by_database

# For each catalog, what its columns of a name and of a schema start with.
_PREFIXES = {
    "pg_class": "rel",
    "pg_type": "typ",
    "pg_proc": "pro",
    "pg_operator": "opr",
    "pg_opclass": "opc",
    "pg_opfamily": "opf",
    "pg_collation": "coll",
    "pg_conversion": "con",
    "pg_statistic_ext": "stx",
    "pg_ts_config": "cfg",
    "pg_ts_dict": "dict",
}
_IN_A_SCHEMA = """
SELECT {0}name, nspname FROM pg_catalog.{1}
JOIN pg_catalog.pg_namespace n ON n.oid = {0}namespace WHERE {0}name = ANY ($1::text[]::name[])"""
_SCHEMAS = "SELECT nspname, nspname FROM pg_catalog.pg_namespace WHERE nspname = ANY ($1::text[])"
_DATABASE = f"""
SELECT pg_catalog.json_build_array(
    {SERVER_IDENTITY}, pg_catalog.current_database(), pg_catalog.current_schemas(false),
    ARRAY(SELECT DISTINCT ARRAY[name, schema] FROM ({{}}) AS found(name, schema)))"""


class Database(NamedTuple):
    """What one says of a statement's subjects."""

    server: str
    name: str
    path: Sequence[str]
    objects: frozenset[tuple[str, ...]]  # each one's name and schema


class Targets(NamedTuple):
    """Where a statement runs."""

    sql: str
    shards: Sequence[Shard]
    shared: bool = False  # they stand for their databases, so no tenant's schema is on the path
    exists: bool = False  # its subject does, on some shard


class Fleet:
    """A client's shards, and what their databases have of one statement's subjects."""

    def __init__(
        self, context: StatementContext, shards: Sequence[Shard], databases: dict[str, Database]
    ) -> None:
        self._context = context
        self._shards = shards
        self._databases = databases  # by shard

    @classmethod
    async def read(
        cls, context: StatementContext, shards: Sequence[Shard], subjects: Sequence[Subject]
    ) -> Fleet:
        catalog = subjects[0].catalog if subjects else "pg_namespace"
        found = (
            _IN_A_SCHEMA.format(_PREFIXES[catalog], catalog) if catalog in _PREFIXES else _SCHEMAS
        )
        sql, groups = _DATABASE.format(found), by_database(shards)
        names = [subject.name for subject in subjects]
        answers = await together(ask(context, group[0], sql, names) for group in groups)
        databases: dict[str, Database] = {}
        for group, [(server, name, path, objects)] in zip(groups, answers, strict=True):
            database = Database(server, name, path, frozenset(map(tuple, objects)))
            databases |= {shard.name: database for shard in group}
        return cls(context, shards, databases)

    def one_for_each(self, extent: Extent, shards: Iterable[Shard] | None = None) -> list[Shard]:
        """Two DSNs may lead to one database, and several databases lie on one server."""
        first: dict[object, Shard] = {}
        for shard in self._shards if shards is None else shards:
            database = self._databases[shard.name]
            key = {
                Extent.SERVER: database.server,
                Extent.DATABASE: database[:2],
                Extent.SHARD: (*database[:2], shard.schema or tuple(database.path)),
            }
            first.setdefault(key[extent], shard)
        return [*first.values()]

    def targets(self, definition: Definition) -> Targets:
        sql, subjects = definition.sql, definition.subjects
        self._check_schemas(definition)
        if definition.extent is not Extent.SHARD:
            return Targets(sql, self.one_for_each(definition.extent), shared=True)
        if not subjects:
            return Targets(sql, self.one_for_each(Extent.SHARD))
        if merges_tenants(self._context.shards, self._context.only):
            shown = {s.name for s in subjects if s.schema == "public" and self._owners(s.name)}
            sql = without_public(sql, shown) if shown else sql
            subjects = tuple(s._replace(schema=None) if s.name in shown else s for s in subjects)
        places = [self._place(subject, definition) for subject in subjects]
        found = [place for place in places if place.shards]
        if not found:  # any one gives the error, or the notice
            return Targets(sql, self._shards[:1])
        shared = all(place.shared for place in found)
        wanted = {shard for place in found if shared or not place.shared for shard in place.shards}
        shards = [shard for shard in self._shards if shard in wanted]
        if len(found) > 1 and not definition.fields.get("missing_ok"):
            _check_together(found, shards, drops=definition.kind == "DropStmt")
        shards = self.one_for_each(Extent.DATABASE if shared else Extent.SHARD, shards)
        return Targets(sql, shards, shared, any(place.exists for place in found))

    def holders(self, subject: Subject, definition: Definition) -> frozenset[Shard]:
        return frozenset(self._place(subject, definition).shards)

    def _place(self, subject: Subject, definition: Definition) -> Targets:
        """All the shards that have one subject, or are to have it."""
        name, schema = subject.name, subject.schema
        if subject.catalog == "pg_namespace":
            return Targets("", self._having(name, lambda _: [name]), True, True)
        if schema is not None:
            holders = self._having(name, lambda _: [schema])
            wanted = [s for s in self._shards if s.schema == schema and is_a_tenant(s)]
            if not wanted and (definition.creates or (holders and self._is_declared(subject))):
                wanted = self._required(subject, holders, creates=definition.creates)
            is_a_tenants = any(s.schema == schema and is_a_tenant(s) for s in wanted)
            return Targets("", wanted or holders, not is_a_tenants, bool(holders))
        holders = self._having(name, self._own_path)
        # A new function may overload one that the tenants share, and a new table may not hide one.
        overloads = definition.kind == "CreateFunctionStmt" and not definition.fields.get("replace")
        common = ["public", *["pg_catalog"] * (not definition.creates)]
        if not (self._owners(name) or overloads):
            sharing = self._having(name, lambda s: common if is_a_tenant(s) else common[1:])
            if sharing:
                return Targets("", [*sharing, *holders], True, True)
        if definition.creates or (holders and self._is_declared(subject)):
            required = self._required(subject, holders, creates=definition.creates)
            return Targets("", required, False, bool(holders))
        return Targets("", holders, False, bool(holders))

    def _required(
        self, subject: Subject, holders: Sequence[Shard], *, creates: bool
    ) -> list[Shard]:
        """A shard that should have a table and lacks it must fail the statement."""
        shards, names = self._context.shards, subject.spellings
        if creates:
            return [*self._shards]
        placed = (p for p in shards.options.placements if not names.isdisjoint(p.keys))
        wanted = {name for placement in placed for name in placement.shard_names(shards.configured)}
        replicated = not names.isdisjoint(shards.options.replicated)
        wanted.update(shard.name for shard in holders)
        return [
            shard
            for shard in self._shards
            if shard.name in wanted or (replicated and not is_a_tenant(shard))
        ]

    def _is_declared(self, subject: Subject) -> bool:
        declared = self._context.planner.catalog.declared_names
        return subject.catalog == "pg_class" and not subject.spellings.isdisjoint(declared)

    def _own_path(self, shard: Shard) -> Sequence[str]:
        return [shard.schema] if shard.schema else self._databases[shard.name].path

    def _owners(self, name: str) -> list[Shard]:
        return self._having(name, lambda s: [s.schema or ""] if is_a_tenant(s) else ())

    def _having(self, name: str, schemas: Callable[[Shard], Iterable[str]]) -> list[Shard]:
        return [
            shard
            for shard in self._shards
            if any((name, one) in self._databases[shard.name].objects for one in schemas(shard))
        ]

    def _check_schemas(self, definition: Definition) -> None:
        shards, fields = self._context.shards, definition.fields
        if definition.kind == "CreateSchemaStmt":
            name = fields.get("schemaname", "")
            finders = [s for s in self._shards if is_a_tenants_schema(shards, s, name)]
            if len(self.one_for_each(Extent.DATABASE, finders)) > 1:
                raise UnsupportedError(
                    f'the schema "{name}" would be a tenant in each of several databases',
                    sqlstate="0A000",
                    hint="Narrow the session to a shard of the database that is to have it.",
                )
        elif fields.get("targtype") == "ACL_TARGET_ALL_IN_SCHEMA":
            is_public = any(subject.name == "public" for subject in definition.subjects)
            if is_public and merges_tenants(shards, self._context.only):
                raise UnsupportedError(
                    'the tenants\' objects are shown in "public", but lie in schemas of their own',
                    sqlstate="0A000",
                    hint="Name the objects, or the tenants' schemas.",
                )


def _check_together(places: Sequence[Targets], shards: Sequence[Shard], *, drops: bool) -> None:
    lacking = any(not {*shards} <= {*place.shards} for place in places)
    if lacking or (drops and len({place.shared for place in places}) > 1):
        raise UnsupportedError(
            "the objects that this statement names are not all on the same shards",
            sqlstate="0A000",
            hint="Give each a statement of its own, in one transaction.",
        )
