"""What a name means on each shard."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from asyncexec.catalog.database import Attribute, Database, Function, Relation
from asyncexec.catalog.queries import SYSTEM_SCHEMAS
from asyncexec.catalog.samples import Samples
from asyncexec.config.placement.placements import Locator, Placement
from asyncexec.errors import ConfigurationError, DataError, PlanError, ShardUnavailable, suggest
from asyncexec.postgres.pool.pool import Pool
from asyncexec.postgres.protocol.settings import Settings
from asyncexec.storage.file_set import FileSet
from asyncexec.topology.common_settings import CommonSettings
from asyncexec.topology.session_settings import SessionSettings
from asyncexec.topology.shard import Shard
from asyncexec.topology.shards import Shards
from asyncexec.topology.single_flight import Fetch, Reachability
from asyncexec.values.caching import cached_property
from asyncexec.values.types import PgType

_NOT_SHARED = (
    "A tenant does not see public.{} while its own schema is missing, or if other tenants have "
    "their own. Finish its migration, or write the schema."
)


class NotRead(Exception):
    """The catalog must `read` a table's name on any one of some shards."""

    def __init__(self, name: str, shards: Sequence[str]) -> None:
        self.name = name
        self.shards = shards


class NotListed(Exception):
    """The catalog must be given the `files` of this table."""

    def __init__(self, table: str) -> None:
        self.table = table


@dataclass(frozen=True, eq=False)
class Table:
    """A name in a query, and the relation that it means on each shard that has one."""

    name: str
    relations: Mapping[str, Relation]  # by shard; several shards may see one relation
    missing: Mapping[str, Sequence[str]]  # the schemas in which each other shard lacks it
    unread: Sequence[str] = ()  # the shards of which it is not known whether they have it
    replicated: bool = False
    placement: Placement | None = None
    key: str | None = None
    is_a_part: bool = False  # of a table whose placement or replication it shares
    placed_by: Sequence[Table] = ()  # the parents from which it has its placement and its key
    misplaced: bool = False  # its rows do not lie as its placement says
    named_shard: bool = False
    vacant: bool = False  # its shards are left out, and `relations` only tells its columns
    written: bool = False
    files: FileSet | None = None  # with more of its rows, or with all if it has no `relations`
    files_of: Sequence[str] | None = None  # the only shards whose rows in the files are wanted
    order: Collection[str] = ()  # of its columns, from before some of its shards were left out

    @property
    def is_sharded(self) -> bool:
        return not self.replicated and (self.files is None or bool(self.relations or self.unread))

    @property
    def is_system(self) -> bool:
        return any(relation.schema in SYSTEM_SCHEMAS for relation in self.holders)

    @cached_property
    def holders(self) -> dict[Relation, str]:
        """Each physical relation, and the first shard that sees it."""
        holders: dict[Relation, str] = {}
        for shard, relation in self.relations.items():
            holders.setdefault(relation, shard)
        return holders

    @cached_property
    def columns(self) -> dict[str, Attribute]:
        """Those that it has on any shard, in the first one's order."""
        if self.files is not None and not self.relations:
            own = self.files.columns.items()
            return {name: Attribute(t, (t.name, -1), False, False, False) for name, t in own}
        columns: dict[str, Attribute] = {}
        for relation in self.holders:
            if relation.columns.keys() != columns.keys():
                columns |= {name: a for name, a in relation.columns.items() if name not in columns}
        return {name: columns[name] for name in self.order if name in columns} | columns

    def on(self, shards: Collection[str]) -> Table:
        """With the relations that `shards` hold, and every shard that sees those."""
        kept = {relation for relation, holder in self.holders.items() if holder in shards}
        return replace(
            self,
            relations={s: r for s, r in self.relations.items() if r in kept},
            missing={s: path for s, path in self.missing.items() if s in shards},
            unread=[s for s in self.unread if s in shards],
            order=self.columns,
        )


class Catalog:
    """Finds what a name means on each shard.

    It is read lazily, a database at a time, so it answers for the shards that have been read and
    says which have not. A migration never changes it: a refresh makes a new one.
    """

    def __init__(
        self, shards: Shards, made_at: float, common_settings: CommonSettings, samples: Samples
    ) -> None:
        self.shards = shards
        self.samples = samples
        self.common_settings = common_settings
        self.settings = common_settings.session  # under which it is read
        self.options = shards.options
        if self.settings.isolated is not None:
            self.options = replace(shards.options, isolated=self.settings.isolated)
        if self.settings.locks_on is not None:
            self.options = replace(self.options, evaluator=self.settings.locks_on)
        self.all_shards = shards.by_name
        self.made_at = made_at
        self.readings = 0  # grows with what it knows
        self.files: dict[str, FileSet] = {}
        with_parents = bool(self.options.placements) or self.options.isolated == "joins"
        self._databases: defaultdict[Pool, Database] = defaultdict(
            partial(Database, writable=self.options.writable, with_parents=with_parents)
        )
        self._pools = dict.fromkeys(shard.pool for shard in self.all_shards.values())
        self._placed = {t: p for p in self.options.placements for t in p.keys}
        self.declared_names = [*self.options.replicated, *self._placed]
        self._tenants = {(s.pool, s.schema) for s in self.all_shards.values() if s.schema}
        self._shareable: dict[str, tuple[int, bool]] = {}  # by name, as of so many `readings`
        self._tables: dict[str, Table] = {}  # by bare name, once every shard has been read

    def renewed(self, made_at: float) -> Catalog:
        """One that has read nothing yet, of the shards as they now are."""
        return Catalog(self.shards, made_at, self.common_settings, self.samples)

    def database(self, shard: Shard) -> Database:
        return self._databases[shard.pool]

    def all_databases(self) -> list[Database]:
        """None at all until every one has been read."""
        databases = [self._databases[pool] for pool in self._pools]
        whole = not self.shards.blind_searches and all(d.knows(()) for d in databases)
        return databases if whole else []

    def declared(self, name: str, shard: Shard) -> Table:
        """What a name in the configuration means on a shard that has been read."""
        schema, _, bare = name.partition(".")
        table = self._look_up(name, (), {shard.name: shard})
        if not (bare or shard.schema):
            schema, bare = "public", name
        return table if table.relations else self._look_up(bare, [schema], {shard.name: shard})

    def referenced(self, schema: str, name: str, shard: str) -> Table:
        """The table that a foreign key on `shard` refers to, on all the shards."""
        table = self._look_up(name, (), self.all_shards)
        on_the_path = shard in table.relations and table.relations[shard].schema == schema
        return table if on_the_path else self._look_up(name, [schema], self.all_shards)

    def due_fetches(
        self, names: Collection[str], shards: Iterable[Shard], reachability: Reachability
    ) -> list[Fetch]:
        """To learn of these tables on those shards that do not know of them and are not down."""
        declared = self.declared_names
        wanted = {*names, *declared, *(name.partition(".")[2] for name in declared)}
        by_pool: defaultdict[Pool, list[Shard]] = defaultdict(list)
        for shard in shards:
            if shard.name not in reachability.down:
                by_pool[shard.pool].append(shard)
        return [
            Fetch(pool, self, [s.name for s in group], partial(self._read, wanted, group[0]))
            for pool, group in by_pool.items()
            if not self._databases[pool].knows(wanted)
        ]

    def overrides(self, shard: Shard, *, own_path: bool = True) -> Settings:
        """What makes a shard compute as the others do, in any session."""
        path = shard.own_path if own_path else shard.default_path
        return (*self.common_settings.corrections(shard.pool), *path)

    def find(
        self, path: Sequence[str], shards: Mapping[str, Shard], left_out: Collection[str] = ()
    ) -> Table:
        """`path` is `[table]`, `[schema or shard, table]` or `[shard, schema, table]`.

        If it names an unread shard that is `left_out`, another shard's table tells the columns.
        """
        *qualifiers, name = path
        named_shard = bool(qualifiers) and (qualifiers[0] in self.all_shards or len(path) == 3)
        owner = shards.get(qualifiers[0]) if named_shard else None
        if owner and not self.database(owner).knows([name]):
            if owner.name not in left_out:
                raise NotRead(name, [owner.name])
            others = self._look_up(name, qualifiers[1:], shards)
            if not others.relations:
                raise NotRead(name, [owner.name, *others.unread])
            return Table(name, {owner.name: next(iter(others.holders))}, {}, named_shard=True)
        if named_shard and len(path) == 2 and ".".join(path) not in self.options.files:
            named_shard = self._means_the_shard(qualifiers[0], name, shards)
        if named_shard:
            shard_name, *qualifiers = qualifiers
            if shard_name not in shards:
                raise PlanError(
                    f'unknown shard "{shard_name}"{suggest(shard_name, shards)}', sqlstate="42P01"
                )
            shards = {shard_name: shards[shard_name]}
        table = self._look_up(name, qualifiers, shards)
        if self.options.files and not named_shard:
            table = self._with_files(table, qualifiers, shards, left_out)
        if not table.relations and table.unread:
            raise NotRead(name, table.unread)
        if not table.relations and table.files is None:
            databases = {self.database(shard) for shard in shards.values()}
            granted = {name for name, source in self.options.files.items() if source.is_granted}
            known = sorted({n for d in databases for n in d.table_names} | granted)
            advice = (
                suggest(qualifiers[0], shards)
                if qualifiers and name in known
                else suggest(name, known)
            )
            shared = not qualifiers and any(
                "public" in d.relations.get(name, ()) for d in databases
            )
            raise PlanError(
                f'relation "{".".join(path)}" does not exist{"" if shared else advice}',
                sqlstate="42P01",
                hint=_NOT_SHARED.format(name) if shared and self._tenants else None,
            )
        return replace(table, named_shard=True) if named_shard else table

    def functions(self, path: Sequence[str], shards: Iterable[Shard]) -> set[Function]:
        """All that a function's or an operator's name may mean."""
        *qualifiers, name = path
        found: set[Function] = set()
        for shard in shards:
            if overloads := self.database(shard).functions.get(name):
                schemas = qualifiers[-1:] or self.search_path(shard)
                found.update(f for f in overloads if not f.schemas.isdisjoint(schemas))
        return found

    def locator(self, table: Table) -> Locator | None:
        """None unless a key's value tells which shard's own table may hold it."""
        placement = table.placement
        if not (placement and placement.method and table.key in table.columns) or table.misplaced:
            return None
        if len(table.holders) < len(table.relations):
            return None
        is_confirmed = partial(self._is_confirmed, placement, table.name)
        return self.locator_for(placement, table.columns[table.key].type, is_confirmed)

    def locator_for(
        self,
        placement: Placement,
        key_type: PgType,
        is_confirmed: Callable[[], bool] = lambda: True,
    ) -> Locator:
        configured = self.shards.configured
        return placement.locator(
            key_type, configured, self.all_shards, self.encoding_of, is_confirmed
        )

    def encoding_of(self, name: str) -> str:
        """A shard's database encoding; empty until it has been read."""
        shard = self.all_shards.get(name)
        database = shard and self._databases.get(shard.pool)
        return database.encoding if database else ""

    def search_path(self, shard: Shard) -> list[str]:
        own = [shard.schema, "public"] if shard.schema else self.database(shard).search_path
        return ["pg_catalog", *own]

    def _is_confirmed(self, placement: Placement, table: str) -> bool:
        names = placement.shard_names(self.shards.configured)
        pools = (self.all_shards[name].pool for name in names if name in self.all_shards)
        return self.samples.confirm(placement, table, pools)

    async def _read(self, names: Collection[str], shard: Shard) -> None:
        database = self.database(shard)
        schemas = [each.schema for each in self.all_shards.values() if each.schema]

        def on_read() -> None:
            self.common_settings.learn(shard.pool, database.settings, self._pools)
            self.readings += 1

        try:
            await database.read(names, shard, self.settings, schemas, self.shards.tasks, on_read)
        except ShardUnavailable:
            self.shards.health.distrust(shard.pool)
            raise

    def _look_up(self, name: str, schemas: Sequence[str], shards: Mapping[str, Shard]) -> Table:
        memorable = shards is self.all_shards and not schemas
        if memorable and name in self._tables:
            return self._tables[name]
        relations, missing, unread = {}, {}, []
        same: dict[object, Relation] = {}  # tenants with DSNs of their own may see one table
        shareable = bool(schemas) or self._may_be_shared(name)
        for shard in shards.values():
            if not (database := self.database(shard)).knows([name]):
                unread.append(shard.name)
                continue
            by_schema = database.relations.get(name, {})
            path = schemas or self.search_path(shard)
            if (
                shard.schema
                and not schemas
                and not (shareable and shard.schema in database.schemas)
            ):
                path = [schema for schema in path if schema != "public" or schema == shard.schema]
            if found := next((by_schema[schema] for schema in path if schema in by_schema), None):
                seen_as = database.identity, found.schema, found.viewer and shard.pool
                relations[shard.name] = same.setdefault(seen_as, found)
            else:
                missing[shard.name] = path
        table = Table(name, relations, missing, unread)
        own = self._declared_as(table, bool(schemas), shards, self.declared_names)
        declared = own if own in self.declared_names else self._declared_ancestor(table, shards)
        placement = self._placed.get(declared)
        table = replace(
            table,
            replicated=declared in self.options.replicated,
            placement=placement,
            key=placement.keys[declared] if placement else None,
            is_a_part=declared not in (own, ""),
        )
        if memorable and relations and not unread:
            self._tables[name] = table
        return table

    def _may_be_shared(self, name: str) -> bool:
        """Whether tenants may use `public`'s table of this name. Not if any has its own."""
        if self._shareable.get(name, (-1, True))[0] != self.readings:
            owned = any(
                schema != "public" and (pool, schema) in self._tenants
                for pool, database in self._databases.items()
                for schema in database.relations.get(name, ())
            )
            self._shareable[name] = self.readings, not owned or name in self.options.replicated
        return self._shareable[name][1]

    def _declared_ancestor(self, table: Table, shards: Mapping[str, Shard]) -> str:
        """The declared table of which it is a partition or a child, if there is one."""
        for relation, shard in table.holders.items():
            for schema, name in relation.ancestors:
                if (full := f"{schema}.{name}") in self.declared_names:
                    return full
                if name in self.declared_names and self._has_bare_name(schema, name, shards[shard]):
                    return name
        return ""

    def _with_files(
        self,
        table: Table,
        schemas: Sequence[str],
        shards: Mapping[str, Shard],
        left_out: Collection[str],
    ) -> Table:
        sources = self.options.files
        key = self._declared_as(table, bool(schemas), shards, sources)
        if not table.relations and schemas:
            full = f"{schemas[0]}.{table.name}"
            key = table.name if schemas[0] == "public" and full not in sources else full
        if key not in sources:
            return table
        if not table.relations:
            # Files beside some other shard's table are not these shards' own.
            whole = self._look_up(table.name, schemas, self.all_shards)
            if whole.relations:
                return table
            if unread := [shard for shard in whole.unread if shard not in left_out]:
                raise NotRead(table.name, unread)
        if key not in self.files:
            raise NotListed(key)
        files = self.files[key]
        if any(relation.view_query for relation in table.holders):
            raise ConfigurationError(f'files cannot add rows to "{key}", which is a view')
        if not table.relations:
            if not files.files:
                label = files.source.label(files.listing.folder)
                raise DataError(f'{label} has no files, for the table "{key}"', sqlstate="58P01")
            return Table(table.name, {}, {}, files=files)
        if shards is self.all_shards or table.replicated or len(shards) == len(self.all_shards):
            return replace(table, files=files)
        owned = "_shard" in files.columns
        return replace(table, files=files, files_of=tuple(shards)) if owned else table

    def _declared_as(
        self, table: Table, qualified: bool, shards: Mapping[str, Shard], names: Collection[str]
    ) -> str:
        for shard, relation in table.relations.items():
            if (full := f"{relation.schema}.{table.name}") in names:
                return full
            if qualified and not self._has_bare_name(relation.schema, table.name, shards[shard]):
                return ""
        return table.name

    def _has_bare_name(self, schema: str, name: str, shard: Shard) -> bool:
        """A bare name in the configuration means what it would in a query.

        But no session's path, such as the empty one of a dump, undeclares a table of `public`.
        """
        seen = self._look_up(name, (), {shard.name: shard}).relations.get(shard.name)
        if schema == "public" and not shard.schema:
            chosen = self.settings.get("search_path")
            if seen is None or chosen != SessionSettings(self.options.settings).get("search_path"):
                return True
        return seen is not None and seen.schema == schema

    def _means_the_shard(self, qualifier: str, name: str, shards: Mapping[str, Shard]) -> bool:
        shard = self.all_shards[qualifier]
        if qualifier not in shards:
            return True
        as_schema = self._look_up(name, [qualifier], shards)
        in_schema = set(as_schema.relations.values())
        on_shard = set(self._look_up(name, (), {qualifier: shard}).relations.values())
        if not in_schema:
            hopes = [s for s in as_schema.unread if not self.shards.health.doubts(shards[s])]
            if hopes and not on_shard:
                raise NotRead(name, hopes)
            return True
        if on_shard and in_schema != on_shard:
            raise PlanError(
                f'"{qualifier}.{name}" is ambiguous: "{qualifier}" is both a shard and a schema',
                sqlstate="42P09",
                hint="Write shard.schema.table, or give the shard another name.",
            )
        return bool(on_shard)
