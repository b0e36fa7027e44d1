from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from asyncexec.nodes.planned_scan import PlannedScan
from asyncexec.nodes.send import Send


@dataclass(frozen=True)
class Evaluate(Send):
    """A Send to the one server that finishes what only PostgreSQL can compute."""

    body: PlannedScan

    @property
    def label(self) -> str:
        return "Evaluate"

    def details(self) -> str:
        return f"on {self.body.shard}, because {self.reason}"

    def child_titles(self) -> Sequence[str]:
        return ()
