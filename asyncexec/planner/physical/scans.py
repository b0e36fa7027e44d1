"""Makes the scans of one plan, and notes which servers they use."""

from collections.abc import Iterable, Sequence
from typing import Any

from asyncexec.execution.unique.sequences import taking_draw_locks
from asyncexec.nodes.planned_scan import PlannedScan
from asyncexec.planner.context import Context
from asyncexec.planner.logical.plan import Subplan, numbered
from asyncexec.planner.physical.guards import Assumptions
from asyncexec.planner.sqlgen.renderer import SqlRenderer
from asyncexec.postgres.metadata_query import Description
from asyncexec.postgres.protocol.guard import Guard
from asyncexec.sql.deparse import Template
from asyncexec.topology.shard import Shard
from asyncexec.values.types import Columns

# Only a plan made for the arrays at hand knows how many rows they hold.
_SETTINGS_FOR_ARRAYS = (("plan_cache_mode", "force_custom_plan"), ("jit", "off"))


class ScanFactory:
    def __init__(self, context: Context, assumptions: Assumptions) -> None:
        self.assumptions = assumptions
        self.used: dict[str, Shard] = {}  # every server that is given a statement
        self.relied_on: set[str] = set()  # for statements that any of several shards could run
        self._context = context
        self._guards: dict[tuple[str, ...], Guard | None] = {}

    def scan(
        self,
        sql: str,
        renderer: SqlRenderer,
        shards: Sequence[Shard],
        columns: Columns,
        *,
        evaluates: bool = False,
        first: str = "",
        draws: Iterable[str] = (),
        **more: Any,
    ) -> PlannedScan:
        """`renderer` has written `sql` for `shards`, which are of one database.

        `draws` are the sequences from which it takes ids that are not checked.
        """
        context, shard = self._context, shards[0]
        if locks := "" if evaluates else self.draw_locks(shard, draws):
            first = f"SELECT * FROM ({first}) AS a, ({locks}) AS b" if first else locks
        self.used[shard.name] = shard
        if not (evaluates or renderer.reads_own_rows):
            self.relied_on.add(shard.name)
        if (names := tuple(each.name for each in shards)) not in self._guards:
            self._guards[names] = self.assumptions.guard(shards)
        own_path = evaluates or context.bound.needs_search_path
        settings = context.catalog.overrides(shard, own_path=own_path)
        return PlannedScan(
            shard.name,
            sql,
            tuple(renderer.arguments),
            known=Description(tuple(renderer.arguments.values()), numbered(columns)),
            settings=(*settings, *_SETTINGS_FOR_ARRAYS) if renderer.inputs else settings,
            guard=self._guards[names],
            catalog_made_at=context.catalog.made_at,
            tables=tuple(sorted(renderer.tables)),
            locks_ahead=context.locks.may_lock_ahead(shard),
            frees_locks=context.locks.is_exceeded(shard),
            fused=names,
            volatile=context.bound.may_write,
            reads_unnamed_tables=bool(context.bound.reached.tables),
            essential=evaluates,
            first=first,
            **more,
        )

    def draw_locks(self, shard: Shard, sequences: Iterable[str]) -> str:
        """For those, and for the ones that the statement's triggers and functions draw from."""
        by_code = self.assumptions.draws.ids_drawn_by_code(shard)
        return taking_draw_locks([*sequences, *by_code])

    def evaluator_scan(
        self, template: Template, evaluator: Shard, columns: Columns
    ) -> tuple[PlannedScan, list[Subplan]]:
        """With the subplans whose rows it is to be sent, in order."""
        renderer = self._context.renderer("run")
        sql = renderer.render(template, evaluator)
        return self.scan(sql, renderer, [evaluator], columns, evaluates=True), renderer.inputs
