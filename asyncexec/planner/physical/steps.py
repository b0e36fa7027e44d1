"""The nodes of a write that runs in several steps."""

from asyncexec import nodes
from asyncexec.catalog.moves import deferred_checks_sql, obstacles_sql
from asyncexec.nodes.base import Node
from asyncexec.nodes.planned_scan import PlannedScan
from asyncexec.nodes.writes.forbid import Forbid
from asyncexec.nodes.writes.in_order import InOrder, Stage
from asyncexec.nodes.writes.only_if import OnlyIf
from asyncexec.nodes.writes.routed import Routed
from asyncexec.nodes.writes.side_by_side import SideBySide
from asyncexec.nodes.writes.strays import Strays
from asyncexec.nodes.writes.switch import Switch
from asyncexec.nodes.writes.translate import Translate
from asyncexec.planner.logical.plan import Subplan
from asyncexec.planner.logical.step_subplans import (
    CheckedKeys,
    Conditional,
    DeferredChecks,
    Forbidden,
    Obstacles,
    Paired,
    Stepwise,
    Strayed,
    Switched,
    Translated,
)
from asyncexec.planner.physical.planner import PhysicalPlanner
from asyncexec.postgres.metadata_query import Description


def build_stepwise(planner: PhysicalPlanner, stepwise: Stepwise) -> Node:
    numbers = [rows.number for step in stepwise.steps for rows in step.rows]

    def built(subplan: Subplan) -> Node:
        return planner.shared.enclose(planner.build(subplan), numbers)

    stages = [
        Stage({rows.number: built(rows.inputs[0]) for rows in step.rows}, step.counted)
        for step in stepwise.steps
    ]
    return InOrder(stages, built(stepwise.input))


def build_conditional(planner: PhysicalPlanner, conditional: Conditional) -> Node:
    return OnlyIf(planner.build(conditional.test), planner.build(conditional.input))


def build_switched(planner: PhysicalPlanner, switched: Switched) -> Node:
    children = {shard: planner.build(own) for shard, own in switched.by_shard.items()}
    return Switch(planner.build(switched.test), children)


def build_forbidden(planner: PhysicalPlanner, forbidden: Forbidden) -> Node:
    return Forbid(planner.build(forbidden.input), forbidden.error, forbidden.subject)


def build_translated(planner: PhysicalPlanner, translated: Translated) -> Node:
    return Translate(planner.build(translated.input), translated.sqlstate, translated.error)


def build_strayed(planner: PhysicalPlanner, strayed: Strayed) -> Node:
    return Strays(planner.build(strayed.input), strayed.router, strayed.inverted)


def build_checked_keys(planner: PhysicalPlanner, checked: CheckedKeys) -> Node:
    return Routed(planner.build(checked.input), checked.router, checked.holder, checked.keys, ())


def build_paired(planner: PhysicalPlanner, paired: Paired) -> Node:
    return SideBySide(planner.build(paired.input), planner.build(paired.given), paired.columns)


def build_obstacles(planner: PhysicalPlanner, obstacles: Obstacles) -> Node:
    held = {shard: r for table in obstacles.ends for r, shard in table.holders.items()}
    return nodes.Append(
        [
            PlannedScan(
                shard,
                obstacles_sql(relation, obstacles.assigned),
                known=Description((), obstacles.columns),
                settings=planner.context.shards[shard].default_path,
                guards=True,
            )
            for shard, relation in held.items()
        ]
    )


def build_deferred_checks(planner: PhysicalPlanner, checks: DeferredChecks) -> Node:
    return nodes.Append(
        [
            PlannedScan(
                shard,
                deferred_checks_sql(checks.table.relations[shard]),
                known=Description((), ()),
                settings=planner.context.shards[shard].default_path,
                effect="locks",
            )
            for shard in checks.shards
        ]
    )
