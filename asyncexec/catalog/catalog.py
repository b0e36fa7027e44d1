"""What a name means on each shard."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from time import monotonic

from asyncexec.catalog.database import SYSTEM_SCHEMAS, Attribute, Database, Function, Relation
from asyncexec.catalog.placements import Locator, Placement
from asyncexec.catalog.shards import Shard, Shards
from asyncexec.errors import ConfigurationError, PlanError, suggest
from asyncexec.postgres.pool import Pool
from asyncexec.runtime.tasks import together


class NotRead(Exception):
    """Its argument is a name that the catalog must be asked to `read`."""


@dataclass(frozen=True, eq=False)
class Table:
    """A name in a query, and the relation that it means on each shard that has one."""

    name: str
    relations: Mapping[str, Relation]  # by shard; several shards may see one relation
    missing: Mapping[str, Sequence[str]]  # the schemas in which each other shard lacks it
    replicated: bool = False
    placement: Placement | None = None
    key: str | None = None
    named_shard: bool = False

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
        columns: dict[str, Attribute] = {}
        for relation in self.holders:
            if relation.columns.keys() != columns.keys():
                columns |= {name: a for name, a in relation.columns.items() if name not in columns}
        return columns

    def on(self, shards: Collection[str]) -> Table:
        """With the relations that `shards` hold, and every shard that sees those."""
        kept = {relation for relation, holder in self.holders.items() if holder in shards}
        return replace(
            self,
            relations={s: r for s, r in self.relations.items() if r in kept},
            missing={s: path for s, path in self.missing.items() if s in shards},
        )


class Catalog:
    """Read lazily and never changed by a migration: a refresh makes a new one."""

    def __init__(self, shards: Shards) -> None:
        self.shards = shards
        self.options = shards.options
        self.all_shards = shards.by_name
        self.made_at = monotonic()
        self._databases: defaultdict[Pool, Database] = defaultdict(Database)
        self._placed = {t: p for p in self.options.placements for t in p.keys}
        self._declared = [*self.options.replicated, *self._placed]
        self._checked = False

    def database(self, shard: Shard) -> Database:
        return self._databases[shard.pool]

    async def read(self, names: Iterable[str], shards: Mapping[str, Shard]) -> None:
        wanted = {*names, *self._declared, *(name.partition(".")[2] for name in self._declared)}
        by_pool = {s.pool: s for s in reversed([*shards.values(), *self.shards.outside.values()])}
        schemas = [shard.schema for shard in self.all_shards.values() if shard.schema]
        await together(
            self.database(shard).read(wanted, shard, schemas, self.shards.tasks)
            for shard in by_pool.values()
            if not self.database(shard).knows(wanted)
        )
        if not self._checked and len(shards) == len(self.all_shards):
            self._check_declarations()
            self._checked = True

    def find(self, path: Sequence[str], shards: Mapping[str, Shard]) -> Table:
        """`path` is `[table]`, `[schema or shard, table]` or `[shard, schema, table]`."""
        *qualifiers, name = path
        if not all(self.database(shard).knows([name]) for shard in shards.values()):
            raise NotRead(name)
        named_shard = bool(qualifiers) and (qualifiers[0] in self.all_shards or len(path) == 3)
        if named_shard and len(path) == 2:
            named_shard = self._means_the_shard(qualifiers[0], name, shards)
        if named_shard:
            shard_name, *qualifiers = qualifiers
            if shard_name not in shards:
                raise PlanError(
                    f'unknown shard "{shard_name}"{suggest(shard_name, shards)}', sqlstate="42P01"
                )
            shards = {shard_name: shards[shard_name]}
        table = self._look_up(name, qualifiers, shards)
        if not table.relations:
            databases = {self.database(shard) for shard in shards.values()}
            known = sorted({other for database in databases for other in database.table_names})
            advice = (
                suggest(qualifiers[0], shards)
                if qualifiers and name in known
                else suggest(name, known)
            )
            raise PlanError(f'relation "{".".join(path)}" does not exist{advice}', sqlstate="42P01")
        return replace(table, named_shard=named_shard)

    def functions(self, path: Sequence[str], shards: Iterable[Shard]) -> list[Function]:
        """All that a function's or an operator's name may mean."""
        *qualifiers, name = path
        found = []
        for shard in shards:
            schemas = qualifiers[-1:] or self.search_path(shard)
            overloads = self.database(shard).functions.get(name, ())
            found += [f for f in overloads if any(schema in f.schemas for schema in schemas)]
        return found

    def locator(self, table: Table) -> Locator | None:
        """None unless a key's value tells which shard's own table may hold it."""
        placement = table.placement
        if not (placement and placement.method and table.key in table.columns):
            return None
        if len(table.holders) < len(table.relations):
            return None
        key_type = table.columns[table.key].type
        return placement.locator(key_type, self.shards.configured, self.all_shards)

    def search_path(self, shard: Shard) -> list[str]:
        own = [shard.schema, "public"] if shard.schema else self.database(shard).search_path
        return ["pg_catalog", *own]

    def _look_up(self, name: str, schemas: Sequence[str], shards: Mapping[str, Shard]) -> Table:
        relations, missing = {}, {}
        for shard in shards.values():
            by_schema = self.database(shard).relations.get(name, {})
            path = schemas or self.search_path(shard)
            if found := next((by_schema[schema] for schema in path if schema in by_schema), None):
                relations[shard.name] = found
            else:
                missing[shard.name] = path
        table = Table(name, relations, missing)
        declared = self._declared_as(table, bool(schemas), shards)
        placement = self._placed.get(declared)
        return replace(
            table,
            replicated=declared in self.options.replicated,
            placement=placement,
            key=placement.keys[declared] if placement else None,
        )

    def _declared_as(self, table: Table, qualified: bool, shards: Mapping[str, Shard]) -> str:
        """A bare name in the configuration means what it would in a query."""
        for shard, relation in table.relations.items():
            if (full := f"{relation.schema}.{table.name}") in self._declared:
                return full
            if qualified:
                bare = self._look_up(table.name, (), {shard: shards[shard]}).relations.get(shard)
                if bare is not relation:
                    return ""
        return table.name

    def _means_the_shard(self, qualifier: str, name: str, shards: Mapping[str, Shard]) -> bool:
        shard = self.all_shards[qualifier]
        in_schema = set(self._look_up(name, [qualifier], shards).relations.values())
        if not in_schema or qualifier not in shards:
            return True
        on_shard = set(self._look_up(name, (), {qualifier: shard}).relations.values())
        if on_shard and in_schema != on_shard:
            raise PlanError(
                f'"{qualifier}.{name}" is ambiguous: "{qualifier}" is both a shard and a schema',
                sqlstate="42P09",
                hint="Write shard.schema.table, or give the shard another name.",
            )
        return bool(on_shard)

    def _check_declarations(self) -> None:
        databases = {self.database(shard) for shard in self.all_shards.values()}
        for declared in self._declared if databases else ():
            schema, _, name = declared.partition(".")
            relations = [
                relation
                for database in databases
                for relation in (
                    *database.relations.get(declared, {}).values(),
                    *filter(None, [database.relations.get(name, {}).get(schema)]),
                )
                if relation.schema not in SYSTEM_SCHEMAS
            ]
            placement = self._placed.get(declared)
            if not relations:
                known = sorted({name for database in databases for name in database.table_names})
                raise ConfigurationError(
                    f"{'a placement' if placement else 'replicated'} names the table "
                    f'"{declared}", which no shard has{suggest(declared, known)}'
                )
            columns = dict.fromkeys(name for relation in relations for name in relation.columns)
            if placement and (key := placement.keys[declared]) not in columns:
                raise ConfigurationError(
                    f'a placement names the column "{key}", which "{declared}" does not have'
                    + suggest(key, columns)
                )
