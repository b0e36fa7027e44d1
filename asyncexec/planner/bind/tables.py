"""Finds a statement's tables and views in the catalog."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from asyncexec.catalog import views
from asyncexec.catalog.ancestry import Reference, anchors, with_inherited_key
from asyncexec.catalog.catalog import Catalog, NotRead, Table
from asyncexec.errors import PlanError, UnsupportedError
from asyncexec.planner.bind import sealed_views
from asyncexec.planner.bind.calls import Calls
from asyncexec.planner.bind.sealed_views import Parts
from asyncexec.planner.bind.search_path import SearchPath, ViewContents
from asyncexec.planner.logical.bound import Bound
from asyncexec.planner.logical.plan import reads_shards
from asyncexec.planner.logical.sources import Level, TableSource
from asyncexec.planner.tenants import are_kept_apart
from asyncexec.sql import tree
from asyncexec.sql.parse import parse
from asyncexec.sql.tree import Tree, strings
from asyncexec.topology.shard import Shard


class TableLookup:
    def __init__(
        self,
        catalog: Catalog,
        shards: Mapping[str, Shard],
        bound: Bound,
        calls: Calls,
        narrowed: Sequence[Table],
        left_out: Collection[str],
        look_into: Callable[[Tree], Bound] | None,
    ) -> None:
        """Without `look_into`, the statement is not to be run, and so any view may be expanded."""
        self._look_into = look_into
        self.search_path = SearchPath(catalog, shards, calls.overloads, self.find)
        self._catalog = catalog
        self._shards = shards
        self._bound = bound
        self._calls = calls
        self._narrowed = narrowed
        self._left_out = left_out
        self._found: dict[tuple[str, ...], Table] = {}
        self._open_views: list[str] = []

    def find(self, path: Sequence[str]) -> Table:
        if (key := tuple(path)) not in self._found:
            table = self._catalog.find(path, self._shards, self._left_out)
            self._found[key] = with_inherited_key(self._catalog, table)
        return self._found[key]

    def source(self, table: Table, reference: Tree, alias: str, level: Level) -> TableSource:
        """For a table that the servers read as it is. `reference` is the fields of its RangeVar."""
        table = self._narrowed[len(self._bound.tables)] if self._narrowed else table
        matters = table.replicated or self.search_path.of_tenants
        inside = self._inside(table) if matters else ViewContents([], [])
        self.search_path.note_table(table, inside)
        visible = renamed_columns([*table.columns], reference.get("alias", {}), strict=alias)
        source = TableSource(
            alias,
            visible,
            level,
            table=table,
            real_names=dict(zip(visible, table.columns, strict=True)),
            only=not reference.get("inh"),
            varies=table.replicated and any(self._calls.varies(*node) for node in inside.nodes),
            of_tenants=self.search_path.of_tenants and self.search_path.is_tenants_own(table),
        )
        if table.placed_by:
            source.relies_on_keys_of += (table, *table.placed_by[:-1])
        self._bound.tables.append(source)
        return source

    def followed(self, table: Table) -> list[Reference]:
        """The foreign keys by whose change its rows may pass from one shard to another."""
        stays = table.placement or len(self._shards) == 1 or are_kept_apart(self._catalog)
        return [] if stays else anchors(self._catalog, table)

    def check_sample(self, clause: Tree) -> None:
        """Each shard computes the arguments of a TABLESAMPLE for itself."""
        spans_shards = len(self._shards) > 1 and not self._catalog.options.runs_per_tenant
        if spans_shards and reads_shards(clause):
            raise UnsupportedError(
                "a subquery in TABLESAMPLE would see only one shard's rows",
                sqlstate="0A000",
                hint="Compute the value first, and pass it as a parameter.",
            )

    def expands(self, table: Table) -> bool:
        """A view must be expanded only if it is to mean what it would on one server."""
        options = self._catalog.options
        if table.named_shard or not any(relation.view_query for relation in table.holders):
            return False
        if options.files and any(t.files and t.relations for t in self._inside(table).tables):
            return True
        return not (options.runs_per_tenant or len(self._shards) == 1 or table.replicated)

    def parts_of(self, view: Table, query: Tree) -> Parts | None:
        """For one that `expands`. None if its query may be put in its place."""
        traits = sealed_views.traits_of(view)
        if not traits or self._look_into is None:
            return None
        parts = self.shards_own(view, query)
        if parts is None and views.obstacle(traits):
            raise sealed_views.refusal(view)
        return parts

    def shards_own(self, view: Table, query: Tree) -> Parts | None:
        """None unless each shard's own version of the view tells all."""
        if self._look_into is None:
            return None
        inner, joins = self._look_into({"SelectStmt": query}), self._catalog.options.isolated
        for table in (source.table for source in inner.tables if source.sharded):
            unread = [name for name in table.unread if name not in self._left_out]
            if unread and len(table.holders) < 2:  # it would seem to lie whole on one shard
                raise NotRead(table.name, unread)
        parts = sealed_views.parts_of(view, inner, within_tenants=joins == "joins")
        if parts is not None:
            self._bound.reached |= parts.reached
            self._bound.volatile |= inner.volatile
            self._bound.may_write |= inner.may_write
        return parts

    @contextmanager
    def inside_view(self, view: Table) -> Iterator[None]:
        if self._open_views.count(view.name) > 1:
            raise PlanError(f'infinite recursion in the view "{view.name}"', sqlstate="42P17")
        self._bound.views.append(view)
        self._open_views.append(view.name)
        yield
        self._open_views.pop()

    def _inside(self, view: Table) -> ViewContents:
        found, pending = ViewContents([], []), [view]
        seen: set[str] = set()
        while pending:
            for text in {r.view_query for r in pending.pop().holders if r.view_query} - seen:
                seen.add(text)
                with suppress(PlanError):  # a server may yet read it as it is
                    nodes = [*tree.walk(parse(text, generated=True))]
                    found.nodes.extend(nodes)
                    tables = [*self._tables_of(nodes)]
                    found.tables.extend(tables)
                    pending += tables
        return found

    def _tables_of(self, nodes: Iterable[tuple[str, Tree]]) -> Iterator[Table]:
        for fields in (fields for kind, fields in nodes if kind == "RangeVar"):
            with suppress(PlanError):  # it is a common table expression
                yield self.find([*filter(None, [fields.get("schemaname")]), fields["relname"]])


def renamed_columns(columns: Sequence[str], alias: Tree, strict: str | None = None) -> list[str]:
    given = strings(alias.get("colnames", ()))
    if strict and len(given) > len(columns):
        raise PlanError(
            f'table "{strict}" has {len(columns)} columns available but {len(given)} specified',
            sqlstate="42P10",
        )
    return [*given, *columns[len(given) :]]
