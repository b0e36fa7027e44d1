"""Makes the nodes of a tree of subplans, each once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from asyncexec.nodes.base import Node, note_estimate
from asyncexec.planner.checks.functions import check_calls
from asyncexec.planner.context import Context
from asyncexec.planner.feedback import Probe
from asyncexec.planner.logical.plan import Subplan
from asyncexec.planner.logical.subplans import Exchange, Remote
from asyncexec.planner.physical.scans import ScanFactory
from asyncexec.planner.physical.shared_nodes import SharedNodes


class PhysicalPlanner:
    def __init__(
        self,
        context: Context,
        scans: ScanFactory,
        builders: Mapping[type[Subplan], Callable[[PhysicalPlanner, Any], Node]],
    ) -> None:
        self.context = context
        self.scans = scans
        self.shared = SharedNodes()
        self._builders = builders
        self.probes: dict[int, Probe] = {}  # by their nodes' ids
        self._built: dict[Subplan, Node] = {}

    def build(self, subplan: Subplan) -> Node:
        if subplan not in self._built:
            if isinstance(subplan, Remote):
                check_calls(self.context, subplan)
            node = self._built[subplan] = self._builders[type(subplan)](self, subplan)
            if subplan.estimated_rows is not None:
                note_estimate(node, subplan.estimated_rows)
            if isinstance(subplan, Exchange) and (probe := self.context.probes.get(subplan.block)):
                self.probes[id(node)] = probe
        return self._built[subplan]

    def build_all(self, subplans: Iterable[Subplan]) -> list[Node]:
        return [*map(self.build, subplans)]
