"""What the planner must know of a statement's functions, operators and types."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from asyncexec.catalog.catalog import Catalog
from asyncexec.catalog.database import Function
from asyncexec.planner.bind.namespace import Namespace
from asyncexec.planner.logical.bound import Bound
from asyncexec.planner.logical.expressions import Call, ColumnRef
from asyncexec.planner.logical.moments import moment_of
from asyncexec.planner.logical.tree import find
from asyncexec.sql.tree import Tree, strings
from asyncexec.topology.shard import Shard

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
        self, catalog: Catalog, shards: Mapping[str, Shard], bound: Bound, left_out: Collection[str]
    ) -> None:
        self._catalog = catalog
        self._shards = shards
        self._bound = bound
        self._left_out = left_out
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
            bound.volatile |= call.volatile
            bound.may_write |= call.volatile and call.name not in _ONLY_READ
            trusted = self._catalog.options.trusted_functions & {call.name, ".".join(path)}
            if call.opaque and not trusted:
                bound.opaque_functions.append(call.name)
                if self._catalog.options.runs_per_tenant:
                    call = self._in_tenants(call, path)
        if call.window:
            space.draft.windowed = True
        elif is_aggregate:
            # It belongs to the innermost query that any of its columns comes from.
            used = {column.source.level for column in find(call, ColumnRef)}
            owners = (outer.draft for outer in space.outward() if outer.draft.level in used)
            owner = next(owners, space.draft)
            owner.aggregated, call = True, replace(call, aggregate_of=owner.level)
        return call

    def note_implicit(self, kind: str, fields: Tree) -> None:
        """Of an operator, or of `row.f` where there is no such column."""
        for path in filter(None, called_by(kind, fields)):
            trusted = path[-1] in self._catalog.options.trusted_functions
            if not trusted and any(overload.opaque for overload in self.overloads(path)):
                self._bound.opaque_functions.append(path[-1])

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
