"""What a plan assumes of the catalog, as conditions that its statements have the servers check.

A plan assumes only what it uses, so a migration of other columns does not disturb it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, is_dataclass, replace
from itertools import chain
from typing import NamedTuple

from asyncexec.catalog import fingerprints as facts
from asyncexec.catalog import foreign_keys
from asyncexec.catalog.catalog import Catalog, Table
from asyncexec.catalog.database import Relation
from asyncexec.catalog.effects import read_hooks
from asyncexec.nodes import base
from asyncexec.nodes.append import Append
from asyncexec.nodes.base import Node
from asyncexec.nodes.planned_scan import PlannedScan
from asyncexec.nodes.select import Select
from asyncexec.planner.logical.bound import Bound, Reached
from asyncexec.planner.logical.expressions import Call, ColumnRef, parsed_nodes
from asyncexec.planner.logical.operators import Aggregate, Distinct, Project
from asyncexec.planner.logical.relations import FunctionScan
from asyncexec.planner.logical.sources import WHOLE_ROW, TableSource
from asyncexec.planner.logical.subqueries import SubLink, SubqueryScan
from asyncexec.planner.logical.tree import Expr, walk
from asyncexec.planner.logical.writes import Insert, is_default
from asyncexec.planner.sequences import Draws
from asyncexec.postgres.metadata_query import Description
from asyncexec.postgres.pool.pool import Pool
from asyncexec.postgres.protocol.guard import Guard
from asyncexec.runtime.time_slices import paced
from asyncexec.sql import quote, tree
from asyncexec.sql.facts import Fact
from asyncexec.sql.quote import literals
from asyncexec.sql.tree import Tree, strings
from asyncexec.topology.discovery import SearchResult
from asyncexec.topology.shard import Shard
from asyncexec.values import arrays, types
from asyncexec.values.types import Column

_CHANGED = Description((), (Column("changed", types.BOOL),))

# These tell only of a relation's own definition.
_OF_A_TABLE = (facts.KIND, facts.KEYS, facts.PARENTS, facts.POLICIES, facts.UNIQUE)


class Check(NamedTuple):
    fact: Fact
    subjects: tuple[str, ...]
    expected: int
    by_table: bool = False  # it can change only with a table, of which the server takes note

    @property
    def condition(self) -> str:
        return f"{self.fact.of(*self.subjects)} <> {self.expected}"


@dataclass(frozen=True)
class _Use:
    """How a statement uses a table."""

    table: Table
    columns: frozenset[str] | None  # by name, if it does not depend on having them all
    keys: bool = False
    defaults: bool = False
    expanded: bool = False
    foreign_keys: bool = False
    gives_values: bool = True  # else only a function sees them, so their types do not matter


class Assumptions:
    def __init__(self, catalog: Catalog, bound: Bound, statement: Tree) -> None:
        """`statement` is its parse tree."""
        self._catalog = catalog
        self._bound = bound
        # A new column that has one of these names would change what the name means.
        self._names: set[str] = set()
        self._functions: set[str] = set()
        self._types: set[str] = set()
        self._schemas: set[str] = set()  # that are named with a function or a type
        for kind, fields in paced(chain(tree.walk(statement), parsed_nodes(bound.block))):
            self._note(kind, fields)
        nodes = [*walk(bound.block)]
        self._names.update(*map(_names_in, paced(nodes)))
        self._uses_keys = any(map(_may_rely_on_keys, paced(nodes)))
        self._asks_defaults = any(map(is_default, paced(nodes)))
        written = (source.table for source in bound.tables if source.table.written)
        for hooks in {repr(r.hooks): r.hooks for t in written for r in t.holders}.values():
            code = read_hooks(hooks).code  # what it calls decides whether the write is audited
            self._functions |= code.called
            self._schemas |= code.schemas
        self._uses = [*map(self._use_of, bound.tables)]
        self._uses += (_Use(view, None, expanded=True) for view in bound.views)
        self._uses += (
            _Use(table.on(source.table.relations), frozenset(), keys=True, foreign_keys=True)
            for source in bound.tables
            for table in dict.fromkeys(source.relies_on_keys_of)
            if not source.table.vacant
        )
        self._unnamed: set[Relation] = set()  # the user may not be allowed to look their names up
        self._guarded: set[str] = set()
        self.draws = Draws()

    def add(self, reached: Reached) -> None:
        """What the statement uses without naming it."""
        tables = sorted(reached.tables, key=lambda table: table.name)
        with_parents = bool(self._catalog.options.placements)
        self._uses += (
            _Use(t, None, keys=True, foreign_keys=with_parents, gives_values=False) for t in tables
        )
        self._uses += (
            _Use(v, None, expanded=True) for v in sorted(reached.views, key=lambda v: v.name)
        )
        self._functions |= reached.functions
        self._schemas |= reached.schemas
        named = (*(s.table for s in self._bound.tables if not s.is_implied), *self._bound.views)
        self._unnamed = {r for table in (*tables, *reached.views) for r in table.holders}
        self._unnamed.difference_update(*(table.holders for table in named if self._unnamed))

    def guard(self, shards: Sequence[Shard], *, lock: str | None = None) -> Guard | None:
        """For a statement that runs for these shards of one database."""
        self._guarded.update(shard.name for shard in shards)
        checks = dict.fromkeys(c for use in paced(self._uses) for c in self._checks_of(use, shards))
        database = self._catalog.database(shards[0])
        if database.knows(()):
            checks |= dict.fromkeys((*self._function_checks(shards), *self._type_checks(shards)))
        path = quote.literal(arrays.literal([*database.search_path]))
        of_sequences = self.draws.conditions(shards)
        if not (checks or of_sequences):
            return None
        return Guard(
            [*(check.condition for check in checks if not check.by_table), *of_sequences],
            [check.condition for check in checks if check.by_table],
            "true" if shards[0].schema else f"pg_catalog.current_schemas(false) = {path}",
            [*dict.fromkeys(old for check in checks for old in _superseded(check))],
            lock=lock,
        )

    def watching(
        self, plan: Select, shards: Mapping[str, Shard], search_results: Iterable[SearchResult]
    ) -> Select:
        """It also checks what no statement of `plan` sees: tables and tenants that are not there.

        A plan's only statement checks for itself, and so needs no transaction to share.
        """
        found: defaultdict[Pool, dict[Check, None]] = defaultdict(dict)
        watchers = {shard.pool: shard for shard in reversed([*shards.values()])}
        for shard, check in self._unseen(shards, search_results):
            found[shard.pool][check] = None
        if not found:
            return plan
        scans = [node for node in base.walk(plan) if isinstance(node, PlannedScan)]
        if len(scans) == 1 and (scan := scans[0]).guard and scan.shard in shards:
            pool = shards[scan.shard].pool
            guard = scan.guard.extended(check.condition for check in found.get(pool, ()))
            if child := _replaced(plan.child, scan, replace(scan, guard=guard)):
                plan = replace(plan, child=child)
                found.pop(pool, None)
        watches = [
            PlannedScan(
                watchers[pool].name,
                f"SELECT true WHERE {' OR '.join(check.condition for check in checks)}",
                known=_CHANGED,
                settings=watchers[pool].default_path,
                guards=True,
            )
            for pool, checks in found.items()
        ]
        return replace(plan, guard=Append(watches) if watches[1:] else next(iter(watches), None))

    def _note(self, kind: str, fields: Tree) -> None:
        if type_name := fields.get("typeName"):
            *qualifiers, name = strings(type_name["names"])
            self._types.add(name)
            self._schemas.update(qualifiers[-1:])
        if kind == "ColumnRef":
            self._names.update(strings(part for part in fields["fields"] if "String" in part))
        elif kind == "ResTarget" and "name" in fields:
            self._names.add(fields["name"])
        elif kind == "FuncCall":
            *qualifiers, name = strings(fields["funcname"])
            if qualifiers != ["pg_catalog"]:
                self._functions.add(name)
                self._schemas.update(qualifiers[-1:])

    def _use_of(self, source: TableSource) -> _Use:
        table, real = source.table, source.real_names
        adds_rows = table.written and isinstance(self._bound.write, Insert)
        whole = (
            source.read_whole
            or WHOLE_ROW in source.used
            or any(name != column for name, column in real.items())
            or adds_rows
            or (table.written and table.replicated)
        )
        used = {*self._names, *source.used, *filter(None, [table.key] * table.written)}
        return _Use(
            table,
            None if whole else frozenset(used),
            keys=self._uses_keys or table.written or bool(table.files or source.relies_on_keys_of),
            defaults=table.written and (whole or self._asks_defaults),
        )

    def _checks_of(self, use: _Use, shards: Sequence[Shard]) -> Iterator[Check]:
        table = use.table
        held = {} if table.vacant else table.relations
        seen_by = {held[shard.name]: shard for shard in shards if shard.name in held}
        if not seen_by:
            return
        relations = [*seen_by]
        oids = ", ".join(
            f"'{r.oid}'::regclass"
            if r in self._unnamed
            else f"{quote.literal(quote.qualified(r.schema, r.name))}::regclass"
            for r in relations
        )

        def check(fact: Fact) -> Check:
            expected = sum(relation.fingerprints[fact] for relation in relations)
            return Check(fact, (oids,), expected, fact in _OF_A_TABLE)

        yield check(facts.KIND)
        if not self._unnamed.isdisjoint(relations):
            yield check(facts.NAMESAKE)._replace(by_table=True)
        # Nothing can hide a tenant's own table, and other tenants' are of no concern to it.
        if any(relation.schema != shard.schema for relation, shard in seen_by.items()):
            later = self._catalog.database(shards[0]).search_path[1:]
            may_be_hidden = bool(shards[0].schema) or relations[0].schema in later
            yield self._namesakes(table.name, shards[0])._replace(by_table=not may_be_hidden)
            if tenants := {shard.schema for shard in shards if shard.schema}:
                present = tenants & self._catalog.database(shards[0]).schemas
                yield Check(facts.SCHEMAS, (literals(tenants),), len(present))
        yield from _column_checks(use, relations, oids)
        if use.keys:
            yield check(facts.KEYS)
        if use.foreign_keys:
            expected = sum(relation.foreign_keys.fingerprint for relation in relations)
            yield Check(foreign_keys.FACT, (oids,), expected, by_table=True)
        if any(relation.ancestors for relation in relations):
            yield check(facts.PARENTS)
        if any(relation.has_policies for relation in relations):
            yield check(facts.POLICIES)
        if use.expanded or any(relation.materialized_query for relation in relations):
            yield check(facts.QUERY)
        if use.defaults:
            yield check(facts.DEFAULTS)
        if table.written:
            yield from map(check, (facts.TRIGGERS, facts.RULES))
            if any(relation.has_subclass for relation in relations):
                yield check(facts.CHILDRENS_TRIGGERS)
            if self._catalog.options.placements and not table.replicated:
                yield check(facts.UNIQUE)
                if any(relation.has_subclass for relation in relations):
                    yield check(facts.CHILDRENS_UNIQUE)
            if any(relation.fingerprints[facts.CALLS] for relation in relations):
                yield check(facts.CALLS)

    def _namesakes(self, name: str, shard: Shard) -> Check:
        known = self._catalog.database(shard).relations.get(name, {}).values()
        expected = sum(relation.fingerprints[facts.NAMESAKE] for relation in known)
        return Check(facts.NAMESAKES, (quote.literal(name),), expected)

    def _function_checks(self, shards: Sequence[Shard]) -> Iterator[Check]:
        prints = self._catalog.database(shards[0]).function_prints
        # Tenants whose statements are fused have no functions of these names.
        tenants = shards if len(shards) == 1 else ()
        both = facts.FUNCTIONS, facts.FUNCTIONS_IN_SCHEMAS
        checks = self._by_name(*both, self._functions, prints, tenants)
        if not tenants or not prints.keys().isdisjoint(self._functions):
            yield from checks
            return
        # The server's cache can tell that built-in functions have no rival, without a scan.
        yield from (check._replace(by_table=True) for check in checks)
        usable = {*self._catalog.database(shards[0]).search_path, shards[0].schema}
        for schema in filter(usable.__contains__, self._catalog.search_path(shards[0])[1:]):
            for name in sorted(self._functions):
                yield Check(facts.RIVAL, (quote.literal(quote.qualified(schema, name)),), 0)

    def _type_checks(self, shards: Sequence[Shard]) -> Iterator[Check]:
        """A server keeps a prepared statement when an enum or a composite type changes."""
        database = self._catalog.database(shards[0])
        names = self._types | {
            attribute.declared_type[0]
            for use in (self._uses if database.type_prints else ())
            if use.gives_values
            for relation in filter(None, (use.table.relations.get(s.name) for s in shards))
            for name, attribute in relation.columns.items()
            if use.columns is None or name in use.columns or use.defaults
        }
        found: set[str] = set()
        while new := (names & database.type_prints.keys()) - found:
            found |= new
            names.update(*(database.type_parts[name] for name in new))
        both = facts.TYPES, facts.TYPES_IN_SCHEMAS
        yield from self._by_name(*both, found, database.type_prints, shards)

    def _by_name(
        self,
        anywhere: Fact,
        in_schemas: Fact,
        names: Collection[str],
        prints: Mapping[str, Mapping[str, int]],
        shards: Sequence[Shard],
    ) -> Iterator[Check]:
        """Each of a thousand tenants may have its own, so those beside `shards` are left out."""
        known = [prints.get(name, {}) for name in names]
        if not known:
            return
        if not (shards and shards[0].schema):
            yield Check(anywhere, (literals(names),), sum(sum(by.values()) for by in known))
            return
        schemas = self._schemas.union(*map(self._catalog.search_path, shards))
        schemas.update(*(by.keys() - shards[0].tenants for by in known))
        oids = ", ".join(
            f"pg_catalog.to_regnamespace({quote.literal(quote.identifier(schema))})"
            for schema in sorted(schemas)
        )
        expected = sum(by.get(schema, 0) for by in known for schema in schemas)
        yield Check(in_schemas, (literals(names), oids), expected)

    def _unseen(
        self, shards: Mapping[str, Shard], search_results: Iterable[SearchResult]
    ) -> Iterator[tuple[Shard, Check]]:
        for use in self._uses:
            table = use.table
            if not use.expanded and (table.is_sharded or table.written):
                lacking = {shards[name].pool: shards[name] for name in table.missing}
                yield from ((s, self._namesakes(table.name, s)) for s in lacking.values())
            if use.expanded and self._guarded.isdisjoint(table.relations):
                shard = shards[next(iter(table.relations))]
                yield from ((shard, c) for c in self._checks_of(use, [shard]))
        for search_result in search_results:
            found = [shards[name] for name in search_result.names if name in shards]
            if watcher := max(found, key=lambda shard: shard.name in self._guarded, default=None):
                yield (
                    watcher,
                    Check(search_result.fact, (search_result.patterns,), search_result.fingerprint),
                )


def _names_in(node: Expr) -> Iterable[str]:
    """Views and `*` give a statement names that its own text lacks."""
    if isinstance(node, ColumnRef):
        return node.path
    return filter(None, node.labels) if isinstance(node, Project) else ()


def _may_rely_on_keys(node: Expr) -> bool:
    """Only a statement with such a node can rely on a primary key or on NOT NULL."""
    match node:
        case Aggregate():
            return bool(node.keys)
        case Call():
            return bool(node.window or node.fields.get("agg_distinct"))
        case SubqueryScan():
            return node.lateral
        case FunctionScan():
            return "lateral" in node.fields
    return isinstance(node, Distinct | SubLink)


def _replaced(node: Node, old: Node, new: Node) -> Node | None:
    """None unless `old` is at the end of a chain of `child`ren."""
    if node is old:
        return new
    child = getattr(node, "child", None)
    changed = child and _replaced(child, old, new)
    return replace(node, child=changed) if changed and is_dataclass(node) else None


def _column_checks(use: _Use, relations: Collection[Relation], oids: str) -> Iterator[Check]:
    names = use.columns
    prints = [
        attribute.prints
        for relation in relations
        for name, attribute in relation.columns.items()
        if names is None or name in names
    ]
    if names is None:
        columns = Check(facts.COLUMNS, (oids,), sum(one.column for one in prints))
    elif names:
        subjects = oids, literals(names)
        columns = Check(facts.NAMED_COLUMNS, subjects, sum(one.column for one in prints))
    else:
        return
    if use.keys:
        with_not_null = columns.fact._replace(hash=f"{columns.fact.hash} + {facts.NOT_NULL}")
        expected = columns.expected + sum(one.not_null for one in prints)
        columns = Check(with_not_null, columns.subjects, expected)
    yield columns._replace(by_table=True)


def _superseded(check: Check) -> Iterator[str]:
    if check.fact.source == facts.COLUMNS.source:
        yield check.fact.has(facts.COLUMN_HAS_CHANGED, *check.subjects)
        if check.fact.where == facts.COLUMNS.where:
            yield facts.KIND.has(facts.HAS_A_NEW_COLUMN, *check.subjects)
