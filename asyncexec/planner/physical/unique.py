"""The nodes that keep a write's unique keys unique across shards."""

from dataclasses import replace

from asyncexec.execution.unique.arbiter import Arbiter, KeyScreen, Proposal
from asyncexec.execution.unique.nodes import CheckUnique
from asyncexec.nodes.base import Node
from asyncexec.nodes.writes.distribute import Distribute
from asyncexec.nodes.writes.load import Load
from asyncexec.planner.logical.unique_subplans import Foresight, KeptUnique
from asyncexec.planner.physical.planner import PhysicalPlanner
from asyncexec.planner.physical.remote import Statements


def build_kept_unique(planner: PhysicalPlanner, kept: KeptUnique) -> Node:
    write, screening = planner.build(kept.input), kept.screening
    if screening is not None:
        assert isinstance(write, Distribute | Load)
        number = write.number if isinstance(write, Distribute) else 0
        arbiter = unreturned = None
        if screening.arbiters is not None:
            assert isinstance(write, Distribute)
            proposal = _proposal(planner, screening.arbiters, number)
            holders = [*filter(None, write.statements)]
            arbiter = Arbiter(
                proposal, holders, screening.updates, screening.assigned, screening.moves
            )
        if screening.unreturned is not None:
            unreturned = _proposal(planner, screening.unreturned, number)
        write = replace(write, screen=KeyScreen(arbiter, unreturned))
    return CheckUnique(write, kept.keys)


def _proposal(planner: PhysicalPlanner, foresight: Foresight, number: int) -> Proposal:
    computes = planner.build(foresight.computes) if foresight.computes else None
    trials: dict[str | None, Node] = {}
    if foresight.trial is not None:
        found = Statements.of(planner, foresight.trial)
        trials = {scan.shard: found.supplied(scan) for scan in found.scans}
    return Proposal(foresight.keys, foresight.positions, number, computes, trials)
