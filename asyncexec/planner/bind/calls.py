"""What the planner must know of a statement's functions, operators and types."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import or_

from asyncexec.catalog.catalog import Catalog, Table
from asyncexec.catalog.database import Database, Function
from asyncexec.catalog.routines import OF_A_CAST, OF_A_VALUE, Routine
from asyncexec.planner.bind.footprints import Footprint, Footprints
from asyncexec.planner.bind.namespace import Namespace
from asyncexec.planner.bind.overloads import arguments_for, candidates
from asyncexec.planner.logical.bound import Bound
from asyncexec.planner.logical.expressions import Call, ColumnRef
from asyncexec.planner.logical.moments import moment_of
from asyncexec.planner.logical.tree import find
from asyncexec.planner.tenants import are_kept_apart
from asyncexec.sql.relations import written_references
from asyncexec.sql.tree import Tree, strings
from asyncexec.topology.shard import Shard
from asyncexec.values.caching import cached_property

CALL_KINDS = frozenset({"FuncCall", "GroupingFunc", "JsonArrayAgg", "JsonObjectAgg"})

_READ_TABLES = frozenset(
    {"ts_stat", *(f"{what}_to_xml" for what in ("query", "table", "schema", "database"))}
)
_ONLY_READ = frozenset(
    "random random_normal gen_random_uuid uuidv4 uuidv7 clock_timestamp timeofday pg_sleep".split()
)


def called_by(kind: str, fields: Tree) -> list[list[str]]:
    """The names of the functions and operators that a node may call."""
    match kind:
        case "FuncCall" | "A_Expr" | "SubLink" | "SortBy":
            parts = ("funcname", "name", "operName", "useOp")
            return [strings(fields[part]) for part in parts if part in fields]
        case "OperatorChain":
            return [[operator] for operator in set(fields["operators"])]
        case "ColumnRef" | "A_Indirection":  # `row.f` may mean f(row)
            path = fields.get("indirection") or fields["fields"][1:]
            return [strings([part]) for part in path[-1:] if "String" in part]
    return []


class Calls:
    """Tells the kinds of one statement's function calls apart."""

    def __init__(
        self,
        catalog: Catalog,
        shards: Mapping[str, Shard],
        bound: Bound,
        left_out: Collection[str],
        footprints: Footprints,
        statement: Tree,
    ) -> None:
        self.in_a_function = False  # which is only looked into, so no label is of use
        self.of_tenants = catalog.options.isolated == "joins"
        self._catalog = catalog
        self._shards = shards
        self._bound = bound
        self._left_out = left_out
        self._footprints = footprints
        self._statement = statement
        self._known: dict[tuple[str, ...], set[Function]] = {}

    def classify(self, call: Call, space: Namespace) -> Call:
        """With what the catalog says of its function, and the block that it aggregates."""
        is_aggregate = call.kind != "FuncCall"
        if call.kind == "FuncCall":
            path, bound = strings(call.fields["funcname"]), self._bound
            overloads = self.overloads(path)
            databases = map(self._catalog.database, self._shards.values())
            bound.unknown_function |= not any(call.name in d.function_names for d in databases)
            is_aggregate = any(overload.aggregate for overload in overloads)
            call = replace(
                call,
                volatile=any(overload.volatile for overload in overloads),
                returns_set=any(overload.returns_set for overload in overloads),
                opaque=call.name in _READ_TABLES or any(overload.opaque for overload in overloads),
            )
            call = self._with_its_body(call, path)
            self.note_type(call.name, OF_A_CAST, OF_A_VALUE)  # as in the cast `plan('free')`
        if call.window:
            space.draft.windowed = True
        elif is_aggregate:
            # It belongs to the innermost query that any of its columns comes from.
            used = {column.source.level for column in find(call, ColumnRef)}
            owners = (outer.draft for outer in space.outward() if outer.draft.level in used)
            owner = next(owners, space.draft)
            owner.aggregated, call = True, replace(call, aggregate_of=owner.level)
        return call

    @cached_property
    def in_a_write(self) -> bool:
        """There a volatile function sees the rows that have been written so far."""
        return any(written_references(self._statement))

    def path_of(self, table: Table) -> tuple[str, ...]:
        return self._footprints.path_of(table)

    def routines(self, path: Sequence[str]) -> list[Routine]:
        return self._footprints.routines(path) if self._is_users(path) else []

    def needy(self, call: Call) -> list[tuple[Routine, Footprint]]:
        """What it may mean, if any of that uses a sharded table's rows."""
        if not call.reads_tables or self._catalog.options.runs_per_tenant:
            return []
        found = self._meanings(strings(call.fields["funcname"]), call.fields) or []
        return found if any(footprint.needs for _, footprint in found) else []

    def note_implicit(self, kind: str, fields: Tree) -> None:
        """Of an operator, a cast, or `row.f` where there is no such column."""
        if kind == "TypeCast":
            self.note_type(strings(fields["typeName"]["names"])[-1], OF_A_CAST, OF_A_VALUE)
        for path in filter(None, called_by(kind, fields)):
            if (found := self._meanings(path, None)) is not None:
                if kind in ("ColumnRef", "A_Indirection"):
                    found = [each for each in found if self._takes_a_row(each[0])]
                self._note_unnamed(path[-1], _together(found))

    def note_type(self, name: str, *uses: str) -> None:
        """A type of the user's may have casts, operators and checks that call functions."""
        if any(name in d.type_prints or name in d.table_names for d in self._with_code_of_types):
            for use in uses:
                found = map(self._footprints.of, self._footprints.routines([name + use]))
                # Only a server knows whether they are called, so a doubt is not held against them.
                footprint = replace(reduce(or_, found, Footprint()), obstacle=None)
                others = (n for n in sorted(footprint.reached.functions) if self._is_users([n]))
                self._note_unnamed(next(others, name), footprint)

    @cached_property
    def _with_code_of_types(self) -> list[Database]:
        databases = {*map(self._catalog.database, self._shards.values())}
        return [d for d in databases if d.has_code_of_types and len(self._shards) > 1]

    def _with_its_body(self, call: Call, path: Sequence[str]) -> Call:
        """A function's label says what it may do, and its body what it does."""
        bound, found = self._bound, self._meanings(path, call.fields)
        may_write = call.volatile and call.name not in _ONLY_READ
        may_read, is_shared = call.opaque and not self._is_trusted(path), False
        if found:
            footprint = _together(found)
            reached = footprint.reached
            bound.reached |= reached
            if footprint.obstacle:
                bound.obstacles[call.name] = footprint.obstacle
            if concern := reached.concern_of_all:
                bound.concerns[call.name] = concern
            rivals = any(f.volatile and not f.is_users for f in self.overloads(path))
            may_write = footprint.may_write or (may_write and rivals)
            is_shared = not (footprint.needs or footprint.obstacle or concern)
            may_read |= not is_shared
            # VOLATILE is only the default. It counts where the number of calls could be told.
            shows = reached.raises or (bool(reached.tables) and self.in_a_write)
            as_labelled = call.volatile and shows and not self.in_a_function
            call = replace(
                call,
                volatile=footprint.volatile or rivals or as_labelled,
                opaque=call.opaque or may_read or footprint.volatile or bool(reached.tables),
                reads_tables=bool(reached.tables),
                writes=reached.writes,
            )
        elif may_read and call.name in _READ_TABLES:
            bound.obstacles[call.name] = "runs a query that it is given as text"
        bound.volatile |= call.volatile
        bound.may_write |= may_write
        of_tenants = are_kept_apart(self._catalog)
        if is_shared and of_tenants:
            is_shared = self._means_the_same_in_all(found or ())
        bound.opaque_functions += [call.name] * (may_read and not is_shared)
        if may_read and self._catalog.options.runs_per_tenant:
            call = self._in_tenants(call, path)
        if may_read and of_tenants and found:
            call = replace(call, needs_tenant=None if is_shared else f"{call.name}()")
        return call

    def _meanings(
        self, path: Sequence[str], call: Tree | None
    ) -> list[tuple[Routine, Footprint]] | None:
        """None for a function that need not be looked into. Defaults count as functions too."""
        if len(self._shards) == 1 or not self._is_users(path):
            return None
        routines = self._footprints.routines(path)
        if call is not None:
            routines = candidates(routines, call)
            routines += filter(None, [_of_defaults(routine, call) for routine in routines])
        return [(routine, self._footprints.of(routine)) for routine in routines]

    def _note_unnamed(self, name: str, footprint: Footprint) -> None:
        """Of a function whose arguments are not followed."""
        bound = self._bound
        bound.reached |= footprint.reached
        bound.volatile |= footprint.volatile
        bound.may_write |= footprint.may_write
        reads = (f'reads the sharded table "{need.path[-1]}"' for need in sorted(footprint.needs))
        if obstacle := footprint.obstacle or footprint.reached.concern_of_all or next(reads, None):
            bound.obstacles[name] = obstacle
            bound.opaque_functions.append(name)

    def _takes_a_row(self, routine: Routine) -> bool:
        databases = map(self._catalog.database, self._shards.values())
        return any(
            first.is_pseudo or any(first.type_name in each.table_names for each in databases)
            for first in routine.inputs[: 1 if len(routine.inputs) - routine.optional < 2 else 0]
        )

    def _is_trusted(self, path: Sequence[str]) -> bool:
        return bool(self._catalog.options.trusted_functions & {path[-1], ".".join(path)})

    def _is_users(self, path: Sequence[str]) -> bool:
        return any(f.is_users for f in self.overloads(path)) and not self._is_trusted(path)

    def _means_the_same_in_all(self, meanings: Sequence[tuple[Routine, Footprint]]) -> bool:
        """Of the tenants: nothing in it is a tenant's own, or is looked up by the path."""
        footprint, own = _together(meanings), {shard.schema for shard in self._shards.values()}
        overloads = [routine.parameters for routine, _ in meanings if routine.kind]
        reached = footprint.reached
        differs = len({*overloads}) < len(overloads) or "current_database" in reached.functions
        is_own = footprint.may_write or reached.uses_the_path or own & reached.schemas
        return not (differs or is_own)

    def varies(self, kind: str, fields: Tree) -> bool:
        """Of a node that is not bound: whether two servers may compute it differently."""
        if moment_of(kind, fields) or "limitCount" in fields:
            return True
        overloads = self.overloads(strings(fields["funcname"])) if kind == "FuncCall" else ()
        return any(overload.volatile for overload in overloads)

    def _in_tenants(self, call: Call, path: Sequence[str]) -> Call:
        """For a function that may read a tenant's tables."""
        owners = [s for s in self._shards.values() if [s.schema] == path[-2:-1]]
        runs_in = tuple(
            shard.name
            for shard in owners or self._shards.values()
            if shard.name not in self._left_out
            and (
                call.name in _READ_TABLES
                or not self._catalog.database(shard).knows(())
                or self._catalog.functions(path, [shard])
            )
        )
        self._bound.called_on.update(runs_in if owners else ())
        name = f"{call.name}()"
        return replace(
            call, by_tenant=True, needs_tenant=name, runs_in=runs_in, names_tenant=bool(owners)
        )

    def overloads(self, path: Sequence[str]) -> set[Function]:
        key = tuple(path)
        if key not in self._known:
            self._known[key] = self._catalog.functions(path, self._shards.values())
        return self._known[key]


def _together(meanings: Iterable[tuple[Routine, Footprint]]) -> Footprint:
    return reduce(or_, (footprint for _, footprint in meanings), Footprint())


def _of_defaults(routine: Routine, call: Tree) -> Routine | None:
    """A function that computes the defaults which a call leaves to it, if they call any."""
    given = arguments_for(routine, call) or {}
    if len(given) == len(routine.inputs) or "(" not in (routine.defaults or ""):
        return None
    return Routine(routine.name, routine.schema, f"SELECT {routine.defaults}")
