"""What a function of the user's reads and does, found by binding each statement of its body.

Its label is not believed. Functions and views that it uses are followed.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import dataclass, field, replace
from functools import lru_cache
from weakref import WeakKeyDictionary

from asyncexec.catalog import views
from asyncexec.catalog.catalog import Catalog, NotRead, Table
from asyncexec.catalog.routines import OF_A_VALUE, Routine, catalog_name
from asyncexec.config.placement.placements import Placement
from asyncexec.errors import PlanError, UnsupportedError
from asyncexec.planner.bind.links import link_tables
from asyncexec.planner.bind.needs import Need, Needs
from asyncexec.planner.bind.sealed_views import traits_of
from asyncexec.planner.bind.shapes import Shape, keys_given, shape_of
from asyncexec.planner.logical.bound import Bound, Reached
from asyncexec.sql import tree
from asyncexec.sql.function_bodies import Body, Unreadable, read_plpgsql, read_sql
from asyncexec.sql.relations import table_references
from asyncexec.sql.tree import Tree, string_nodes, strings
from asyncexec.topology.shard import Shard

_MAX_ROUNDS = 4  # in which what a recursive function needs must stop growing
_MAX_NESTING = 24
# Without one of these words, no language runs a query.
_MAY_QUERY = re.compile(r"(?i)spi|plpy|plv8|exec|eval|query|select")

Path = tuple[str, ...] | None  # a search_path; None for the session's


@dataclass(frozen=True)
class Footprint:
    needs: frozenset[Need] = frozenset()
    reached: Reached = field(default_factory=Reached)
    obstacle: str | None = None  # why no shard can run it for all; it follows "The function f()"
    volatile: bool = False
    may_write: bool = False  # or change a sequence, a setting or anything else
    shape: Shape | None = None
    gives_keys_of: Placement | None = None  # as a Call does

    def __or__(self, other: Footprint) -> Footprint:
        return Footprint(
            self.needs | other.needs,
            self.reached | other.reached,
            self.obstacle or other.obstacle,
            self.volatile or other.volatile,
            self.may_write or other.may_write,
        )


_known: WeakKeyDictionary[Catalog, tuple[int, dict[Hashable, Footprint]]] = WeakKeyDictionary()


class Footprints:
    """`bind` binds a statement of a function, given the footprints of those that it calls."""

    def __init__(
        self,
        catalog: Catalog,
        shards: Mapping[str, Shard],
        left_out: Collection[str],
        bind: Callable[[Tree, Footprints], Bound],
    ) -> None:
        self._catalog, self._shards, self._left_out, self._bind = catalog, shards, left_out, bind
        self._path: Path = None
        self._open: dict[Hashable, Footprint] = {}  # what is so far known of each caller
        self._recurred: set[Hashable] = set()

    def routines(self, path: Sequence[str]) -> list[Routine]:
        """All that a name may mean, on the shards whose definitions have been read."""
        *qualifiers, name = path
        catalog, found, unread = self._catalog, list[Routine](), list[str]()
        is_read, of_a_type = False, name.endswith(OF_A_VALUE)
        for shard in self._shards.values():
            database = catalog.database(shard)
            if not (database.has_code_of_types if of_a_type else name in database.functions):
                continue
            if database.knows([catalog_name(name)]):
                is_read, by_schema = True, database.routines.get(name, {})
                schemas = by_schema if of_a_type else qualifiers[-1:] or catalog.search_path(shard)
                found += (routine for schema in schemas for routine in by_schema.get(schema, ()))
            else:
                unread.append(shard.name)
        if unread and not is_read:
            raise NotRead(catalog_name(name), unread)
        return [*dict.fromkeys(found)]

    def bound(self, query: Tree) -> Bound:
        """To look into it, and not to run it: every view is expanded, and no call is moved."""
        return self._bind(query, self)

    def of(self, routine: Routine) -> Footprint:
        catalog, path = self._catalog, self._path if routine.path is None else routine.path
        key = routine, path, (*self._shards,), frozenset(self._left_out)
        if key in self._open:
            self._recurred.add(key)
            return self._open[key]
        if _known.get(catalog, (None,))[0] != catalog.readings:
            _known[catalog] = catalog.readings, {}
        known = _known[catalog][1]
        if key in known:
            return known[key]
        found = self._settled(key, routine, path)
        if self._recurred.isdisjoint(self._open):
            known[key] = found
        return found

    def _settled(self, key: Hashable, routine: Routine, path: Path) -> Footprint:
        if len(self._open) > _MAX_NESTING:
            return Footprint(obstacle="is nested too deeply to be followed")
        inside = copy(self)
        inside._path, self._open[key] = path, Footprint()
        try:
            for _ in range(_MAX_ROUNDS):
                assumed, found = self._open[key], inside._read(routine)
                if key not in self._recurred:
                    return found
                self._open[key] = found = assumed | found
                if found.needs == assumed.needs:
                    return found
            return found | Footprint(frozenset(Need(need.path) for need in found.needs))
        finally:
            del self._open[key]
            self._recurred.discard(key)

    def _read(self, routine: Routine) -> Footprint:
        own = Reached(functions=frozenset([routine.name]), schemas=frozenset([routine.schema]))
        is_volatile = routine.label == "v"
        as_labelled = Footprint(reached=own, volatile=is_volatile, may_write=is_volatile)
        if routine.language not in ("sql", "plpgsql"):
            computes = routine.label == "i" and not _MAY_QUERY.search(routine.source)
            if computes or routine.language == "internal":
                return as_labelled
            return replace(as_labelled, obstacle=f"is written in {routine.language}")
        try:
            body = _body(routine)
            found = self._of_body(routine, body)
        except Unreadable as cause:
            return replace(as_labelled, obstacle=str(cause))
        except (PlanError, UnsupportedError) as error:
            return replace(as_labelled, obstacle=f"cannot be followed ({error.message})")
        if found.reached.writes and not is_volatile:
            found = replace(found, obstacle="writes a table, though it is not declared VOLATILE")
        return replace(found, reached=found.reached | own)

    def _of_body(self, routine: Routine, body: Body) -> Footprint:
        steps = [step._replace(statement=self._qualified(step.statement)) for step in body.steps]
        bounds = [self._bind(step.statement, self) for step in steps]
        found = Footprint(
            reached=Reached(raises=body.raises),
            volatile=body.has_effects,
            may_write=body.has_effects,
        )
        for bound in bounds:
            found |= _of_statement(bound)
        sources = [s for bound in bounds for s in bound.tables if _is_split(s.table)]
        link_tables(self._catalog, Bound(tables=sources))
        pairs = [(step, bound.block) for step, bound in zip(steps, bounds, strict=True)]
        hidden = routine.runs_as_another or any(bound.reached.is_hidden for bound in bounds)
        needs = {
            Need(self.path_of(source.table), (*sorted(values.items()),), hidden)
            for source, values in Needs(routine, body, pairs).of(sources)
        }
        if body.variables_win:  # a name that looks like a column's may not be, so nothing is sure
            needs = {Need(self.path_of(source.table), (), hidden) for source in sources}
        shape = keys = None
        if body.result and not (found.volatile or body.variables_win or bounds[0].locks):
            if routine.is_parsed or self._finds_the_callers_names():
                shape = shape_of(routine, body, steps[0], bounds[0].block)
            keys = keys_given(routine, bounds[0].block, needs)
        reached = found.reached._replace(is_hidden=hidden)
        if routine.runs_as_another:
            reached = reached._replace(as_the_user=frozenset())
        return replace(
            found, needs=frozenset(needs), shape=shape, gives_keys_of=keys, reached=reached
        )

    def _finds_the_callers_names(self) -> bool:
        own = [name for name in self._path or () if name not in ("", "pg_catalog", "pg_temp")]
        paths = (self._catalog.search_path(shard)[1:] for shard in self._shards.values())
        return all(path[: len(own)] == own for path in paths if path)

    def _qualified(self, statement: Tree) -> Tree:
        """With the schemas in which the function's own search_path finds its names."""
        if self._path is None:
            return statement
        statement = deepcopy(statement)
        written = (
            f["relation"] for _, f in tree.walk(statement) if "relname" in f.get("relation", ())
        )
        for reference in [*table_references(statement), *written]:
            if "schemaname" not in reference:
                having = (s for s in self._path if self._table([s, reference["relname"]]))
                reference["schemaname"] = next(having, "pg_catalog")
        for kind, fields in tree.walk(statement):
            if kind == "FuncCall" and len(names := strings(fields["funcname"])) == 1:
                shards = self._shards.values()
                schemas = [s for s in self._path if self._catalog.functions([s, *names], shards)]
                schemas = [schema for schema in schemas if schema != "pg_catalog"]
                if schemas[1:]:
                    raise Unreadable(f"calls {names[0]}(), which several of its schemas have")
                fields["funcname"] = string_nodes([*schemas, *names])
        return statement

    def _table(self, path: Sequence[str]) -> Table | None:
        with suppress(PlanError):
            return self._catalog.find(path, self._shards, self._left_out)
        return None

    def path_of(self, table: Table) -> tuple[str, ...]:
        bare, relation = self._table([table.name]), next(iter(table.holders))
        return (table.name,) if bare and relation in bare.holders else (relation.schema, table.name)


def _of_statement(bound: Bound) -> Footprint:
    tables = [source.table for source in bound.tables]
    obstacles = [f"calls {name}(), which {why}" for name, why in bound.obstacles.items()]
    names = {call.name for call in bound.block.calls}
    writes = any(table.written for table in tables)
    reached = bound.reached | Reached(
        frozenset(table for table in tables if not table.is_system),
        frozenset(bound.views),
        frozenset(filter(None, names)),
        as_the_user=frozenset(source.table for source in bound.tables if not source.is_implied),
        writes=writes,
        uses_the_path=any(call.needs_tenant for call in bound.block.calls),
        is_hidden=any(views.obstacle(traits_of(view)) for view in bound.views),
    )
    acts = writes or bound.locks
    return Footprint(
        frozenset(),
        reached,
        next(iter(obstacles), None),
        bound.volatile or acts,
        bound.may_write or acts,
    )


def _is_split(table: Table) -> bool:
    """Any shard's system catalog speaks for the schema."""
    return bool(table.holders) and bool(table.is_sharded or table.files) and not table.is_system


@lru_cache(maxsize=512)
def _body(routine: Routine) -> Body:
    """It is shared, and must not be changed."""
    if routine.language == "sql":
        body = read_sql(routine.source, is_parsed=routine.is_parsed)
    else:
        outputs = sum(parameter.is_output for parameter in routine.parameters)
        is_void = routine.result is not None and routine.result.type_name == "void"
        result = "void" if is_void else "record" if outputs > 1 else "text"
        returns = f"RETURNS {'SETOF' * routine.returns_set} {result}"
        parameters = [(each.name, each.type_name, each.is_output) for each in routine.parameters]
        body = read_plpgsql(routine.source, parameters, returns)
    return body
