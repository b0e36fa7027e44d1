"""What the planning of one statement knows: its shards, its types, and what it may do."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Collection, Hashable, Iterable, Sequence
from contextlib import asynccontextmanager
from copy import copy
from dataclasses import dataclass
from typing import Any

from asyncexec.catalog.catalog import Catalog, NotRead
from asyncexec.config.reserved_names import EVALUATOR
from asyncexec.errors import ShardUnavailable, UnsupportedError
from asyncexec.planner.borders import Borders
from asyncexec.planner.feedback import Feedback, Probe
from asyncexec.planner.lock_budget import LockBudget
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.bound import Bound
from asyncexec.planner.logical.builders import without_locks
from asyncexec.planner.logical.distribution import Distribution
from asyncexec.planner.logical.plan import Subplan, tables_in
from asyncexec.planner.logical.relations import Leaf
from asyncexec.planner.logical.sources import Aliases
from asyncexec.planner.logical.tree import find
from asyncexec.planner.logical.writes import writes_in
from asyncexec.planner.shard_set import ShardSet
from asyncexec.planner.sharing import Sharing
from asyncexec.planner.sqlgen.renderer import Purpose, SqlRenderer
from asyncexec.planner.sqlgen.shard_types import ShardTypes
from asyncexec.planner.sqlgen.unparse import block_template
from asyncexec.planner.sqlgen.writes import template_to_check, write_template
from asyncexec.planner.switches import Feature
from asyncexec.postgres.metadata_query import Description, MetadataQuery, Origin
from asyncexec.sql.deparse import Template
from asyncexec.topology.session_settings import SessionSettings
from asyncexec.topology.shard import Shard
from asyncexec.topology.single_flight import Reachability
from asyncexec.transactions.footprint import exceeded_quota
from asyncexec.transactions.internal import metadata_query
from asyncexec.values.caching import cached_property
from asyncexec.values.types import Columns, PgType

# A step with a second course plans what is below it twice, so their number is limited.
_MAX_CHOICES = 24


@dataclass
class Progress:
    """What the rules have done so far, whichever view of the context they had."""

    choices_left: int = _MAX_CHOICES
    speculative: bool = False  # a value is computed before it is known to be needed


class Context:
    """`descriptions` and `feedback` outlive it, since a statement may be planned many times."""

    def __init__(
        self,
        catalog: Catalog,
        shard_set: ShardSet,
        bound: Bound,
        disabled: Collection[str],
        descriptions: dict[str, Description],
        args: Sequence[object],
        reachability: Reachability,
        locks: LockBudget,
        settings: SessionSettings,
        feedback: Feedback,
    ) -> None:
        self.catalog = catalog
        self.options = catalog.options
        self.isolated = catalog.options.runs_per_tenant
        self.shards = shard_set.shards
        self.bound = bound
        self.parameters: Sequence[PgType] = ()
        self.columns: Columns = ()
        self.origin: Origin | None = None  # of those two
        self.args: Sequence[object] | None = args  # of the first call, to estimate by
        self.types = ShardTypes(catalog, bound)
        self.aliases = Aliases(leaf.source.unique_alias for leaf in find(bound.block, Leaf))
        self.sharing = Sharing()
        self.borders = Borders(catalog, bound)
        self.locks = locks
        self._settings = settings  # the caller's, since a server evaluates policies as it plans
        self.progress = Progress()
        self.feedback = feedback
        self.probes: dict[Block, Probe] = {}  # by the block of their exchange
        self.answers: dict[Hashable, Any] = {}  # to the questions about statistics
        self.home = self._choose_home(shard_set.hosts)
        chosen = self.options.evaluator
        self.evaluator_name = (
            chosen if isinstance(chosen, str) else EVALUATOR if chosen else self.home.name
        )
        self.disabled = disabled
        self._descriptions = descriptions
        self._reachability = reachability
        self._templates: dict[Block, Template] = {}

    def across_tenants(self) -> Context:
        """A view of it in which nothing is isolated."""
        view = copy(self)
        view.isolated = False
        return view

    def without(self, rule: Callable[..., object]) -> Context:
        """A view of it in which one more rule is off."""
        view = copy(self)
        view.disabled = {*self.disabled, rule.__name__}
        return view

    def allows(self, switch: str | Callable[..., object]) -> bool:
        """Of a Feature, or of a rule or its name."""
        return (switch if isinstance(switch, str) else switch.__name__) not in self.disabled

    def hosts_of(self, rows: Distribution) -> tuple[str, ...]:
        return rows.shards or (*self.shards,)

    def is_anywhere(self, rows: Distribution) -> bool:
        """Whether every shard would give all of them, and the same."""
        return rows.repeatable and rows.is_whole_on(self.shards)

    async def check(self) -> None:
        """Has a server find the statement's errors, its parameters and its columns."""
        self.parameters, self.columns, self.origin = await self.prepare(self.bound.block)
        if len(self.args or ()) != len(self.parameters):
            self.args = None

    async def prepare(self, statement: Block) -> Description:
        template = (
            template_to_check(statement) if writes_in(statement) else self.template(statement)
        )
        return await self._ask(self.renderer("check").render(template, self.home), self.home, 0)

    async def describe(self, block: Block, on: str | None = None) -> Columns:
        shard = self.home if on is None else self.shards[on]
        if self.bound.locks:  # the question runs it, in a transaction that only reads
            block = without_locks(block)
        sql = self.renderer("describe").render(self.template(block), shard)
        known = block.names
        width = len(known) if known is not None else len((await self._ask(sql, shard, 0)).columns)
        return (await self._ask(sql, shard, width)).columns

    def is_the_statement(self, block: Block) -> bool:
        """Whether it has the statement's own `columns`, however it has been rewritten."""
        return (block.level, block.names) == (self.bound.block.level, self.bound.block.names)

    def template(self, block: Block) -> Template:
        if block not in self._templates:
            write = write_template if writes_in(block) else block_template
            self._templates[block] = write(block)
        return self._templates[block]

    def sketch(self, block: Block) -> Template:
        """For an estimate, which SQL of a slightly different meaning cannot make wrong."""
        return self._templates.get(block) or block_template(block, checked=False)

    def renderer(self, purpose: Purpose, routed: Collection[Subplan] = ()) -> SqlRenderer:
        has_args = self.args is not None
        return SqlRenderer(self.types, self.parameters, purpose, has_args=has_args, routed=routed)

    @property
    def may_send_rows(self) -> bool:
        """To the shards, which takes a second visit to them in the same transaction."""
        allowed = self.options.evaluator is not False and self.allows(Feature.SEND_ROWS)
        return allowed and not self.crowded

    @property
    def may_exchange_rows(self) -> bool:
        """Between the shards that it reads."""
        return self.may_send_rows and not self.borders.closed

    @cached_property
    def crowded(self) -> bool:
        """Whether it reads more databases than host_connections lets it stay connected to."""
        read = {name for source in self.bound.tables for name in source.table.relations}
        return exceeded_quota({self.shards[name].pool for name in read}) is not None

    def evaluator(self, reason: str) -> Shard:
        self.require_sending(reason)
        name, known = self.evaluator_name, self.catalog.shards
        if name in self.shards:
            return self.shards[name]
        shard = self.catalog.all_shards.get(name) or known.outside.get(name)
        if name in self._reachability.down or shard is None:
            raise self._reachability.down.get(name) or ShardUnavailable(
                f"the evaluator has not been found by {', '.join(known.blind_searches)}", shard=name
            )
        if not self.catalog.database(shard).knows(()):
            raise NotRead("", [name])
        return shard

    def read_if_up(self, names: Iterable[str]) -> None:
        """Has planning start again once the catalogs of those that answer have been read."""
        shards, doubts = self.catalog.all_shards, self.catalog.shards.health.doubts
        known = (name for name in names if name in shards and name not in self._reachability.down)
        if up := [name for name in known if not doubts(shards[name])]:
            raise NotRead("", up)

    def require_sending(self, reason: str) -> None:
        if self.options.evaluator is False:
            raise UnsupportedError(
                f"this query needs a server to finish it, because {reason}; "
                "evaluator=False forbids that",
                hint="Name an evaluator, or narrow the query to one shard.",
            )

    def needs_shards(self, root: object) -> bool:
        """Whether it reads anything that the evaluator does not hold whole."""
        tables = (source.table for source in tables_in(root))
        return any(
            self.crowded
            or t.files is not None
            or self.evaluator_name not in t.relations
            or not (t.replicated or len(t.holders) == 1)
            for t in tables
        )

    @asynccontextmanager
    async def metadata_query(
        self, shard: Shard, *settings: tuple[str, str]
    ) -> AsyncIterator[MetadataQuery]:
        catalog, tasks = self.catalog, self.catalog.shards.tasks
        in_force = self._settings.under((*catalog.overrides(shard), *settings))
        try:
            async with metadata_query(shard.pool, shard.name, in_force, tasks) as asking:
                yield asking
        except asyncio.CancelledError:
            self._reachability.awaited.append(shard.name)
            raise

    def _choose_home(self, hosts: Sequence[str]) -> Shard:
        """The shard that has most of the tables, and so most of the types."""
        tables = [source.table for source in self.bound.block.tables]
        doubts = self.catalog.shards.health.doubts

        def merit(shard: Shard) -> tuple[int, bool, bool]:
            holds_any_text = self.catalog.database(shard).encoding == "UTF8"
            return sum(shard.name in t.relations for t in tables), not doubts(shard), holds_any_text

        written = next((table.relations for table in tables if table.written), None) or hosts
        return max((self.shards[name] for name in hosts if name in written), key=merit)

    async def _ask(self, sql: str, shard: Shard, width: int) -> Description:
        key = f"{width} {shard.name}\0{sql}"
        if key not in self._descriptions:
            async with self.metadata_query(shard) as asking:
                self._descriptions[key] = await asking.describe(sql, width)
        return self._descriptions[key]
