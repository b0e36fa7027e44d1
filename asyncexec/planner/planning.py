"""Makes the plan of one statement, for the shards that its resolver has found."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from asyncexec.errors import PlanError
from asyncexec.execution.plan_state import MAX_DEPTH
from asyncexec.nodes.base import Node, inputs_of, remembered
from asyncexec.nodes.select import Select
from asyncexec.nodes.time_argument import TimeArg, time_args_in
from asyncexec.planner import drift, sequences, tenants
from asyncexec.planner.bind.binder import bind
from asyncexec.planner.bind.now_literals import with_one_now
from asyncexec.planner.checks import collations, hidden_reads, unions
from asyncexec.planner.checks.functions import check_functions
from asyncexec.planner.checks.policies import check_policies
from asyncexec.planner.context import Context
from asyncexec.planner.feedback import Feedback, Probes
from asyncexec.planner.joins.plan_joins import plan_joins
from asyncexec.planner.lock_budget import LockBudget
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.bound import Reached
from asyncexec.planner.logical.writes import writes_in
from asyncexec.planner.optimizer import Optimizer
from asyncexec.planner.partitions.scale_out import scale_out
from asyncexec.planner.physical.builders import BUILDERS
from asyncexec.planner.physical.effects import with_effects_noted
from asyncexec.planner.physical.guards import Assumptions
from asyncexec.planner.physical.in_turn import in_turn
from asyncexec.planner.physical.planner import PhysicalPlanner
from asyncexec.planner.physical.scans import ScanFactory
from asyncexec.planner.physical.writes import can_commit_at_once
from asyncexec.planner.rule_order import ISOLATING, RULES, SWITCHES
from asyncexec.planner.rules.compare_branches import compare_branches
from asyncexec.planner.sequences import Draws
from asyncexec.planner.shard_resolver import Attempt, Findings, ShardResolver
from asyncexec.planner.statements import Parsed
from asyncexec.planner.switches import Feature
from asyncexec.planner.workers.split import Partitions, split
from asyncexec.planner.writes import refusals
from asyncexec.planner.writes.beside_a_row import beside_its_anchor
from asyncexec.planner.writes.replicated import called_on_every_copy
from asyncexec.planner.writes.statement import plan_statement
from asyncexec.postgres.metadata_query import Description, Origin
from asyncexec.postgres.pool.pool import Pool
from asyncexec.sql.tree import Tree
from asyncexec.storage.file_set import FileSet
from asyncexec.topology.health import ReplaceableShard
from asyncexec.topology.shard import Shard
from asyncexec.values.types import Columns, PgType

_NODES_ABOVE = 4  # the root, and what a session may put around it


class Planned(NamedTuple):
    plan: Select
    watchful_plan: Select  # it also looks out for new tables and tenants
    parsed: Parsed
    parameters: Sequence[PgType]
    columns: Columns
    origin: Origin | None  # of those two
    shards: Mapping[str, Shard]  # all that the statement could name
    catalog_made_at: float
    watched: Sequence[ReplaceableShard]  # if one goes silent, the statement starts again elsewhere
    replaceable_names: frozenset[str]
    trusted: frozenset[Pool]  # chosen where others would have done, while they were in no doubt
    may_write: bool
    speculative: bool  # it computes a value before it is known to be needed
    files: Sequence[FileSet]  # as they were when it was planned
    time_args: Collection[TimeArg]  # which the executor reads itself
    empty_searches: Sequence[str]  # which have no shard that could notice their first tenant
    probes: Probes
    draws: Draws
    spread_sequences: Collection[str]  # which it reads as tables, with a row for each shard


async def make_plan(
    origin: tuple[str, tuple[str, ...] | None],
    parsed: Parsed,
    resolver: ShardResolver,
    findings: Findings,
    args: Sequence[object],
    attempt: Attempt,
    *,
    descriptions: dict[str, Description],
    feedback: Feedback,
    disabled_rules: Collection[str],
) -> Planned:
    """`origin` is the statement's text, and the shards that `only` leaves it."""
    catalog, shards, shard_set = resolver.catalog, resolver.shards, findings.shard_set
    if attempt.partial and parsed.writes:
        raise PlanError("a statement that writes or locks rows cannot be partial")
    left_out = shard_set.left_out if attempt.partial else ()
    disabled = _switched_off(disabled_rules, attempt, isolated=catalog.options.runs_per_tenant)

    def context_of(statement: Tree) -> Context:
        hosts = shard_set.shards
        bound = bind(
            statement,
            catalog,
            shards,
            shard_set.tables,
            hosts=hosts,
            left_out=left_out,
            moves_calls=findings.moves_calls,
        )
        locks = LockBudget(catalog, bound, shards, must_lock_ahead=attempt.must_lock_ahead)
        return Context(
            catalog,
            shard_set,
            bound,
            disabled,
            descriptions,
            args,
            attempt,
            locks,
            attempt.settings,
            feedback,
        )

    async def prepare(statement: Tree) -> Description:
        trial = context_of(statement)
        return await trial.prepare(trial.bound.block)

    async with catalog.shards.health.watching(shard_set.replaceable):
        statement = await with_one_now(parsed.statement, prepare)
        context = context_of(statement)
        bound, assumptions = context.bound, Assumptions(catalog, context.bound, statement)
        assumptions.add(await _check(context, origin[0], shards, left_out))
        assumptions.draws = draws = await sequences.find_draws(context)
        if shards is catalog.all_shards:
            refusals.check_tenants_are_named(context, findings.kept)
        request = None if parsed.writes else attempt.partitions
        parts = request and await split(_optimizer(context), request)
        block, partitions = parts or Partitions(bound.block, 1)
        node, physical = await _plan(context, block, assumptions)
        scans = physical.scans
        sequences.check_copies(context, draws, node)
        await collations.check_defaults(context, scans.used)
    read = {
        shard
        for source in bound.tables
        if source.sharded and not source.is_implied
        for shard in source.table.relations
    }
    prunes = any(keep is not None for keep in findings.kept)
    live = {name: shard for name, shard in shards.items() if name not in attempt.down}
    plan = Select(
        node,
        [column.name for column in context.columns],
        len(context.parameters),
        [name for name in shards if prunes and name not in read and name not in findings.failures],
        left_out=list(findings.failures),
        relies_on=sorted(scans.relied_on),
        writes=parsed.writes,
        commits_at_once=can_commit_at_once(bound.block, node),
        command=bound.write.COMMAND if bound.write else "Select",
        subject=bound.write.target.table.name if bound.write else "",
        origin=None if parts else origin,
        partitions=partitions,
    )
    trusted = frozenset(replaceable.shard.pool for replaceable in shard_set.replaceable)
    if attempt.partial:
        trusted |= {shards[name].pool for name in (context.home.name, *scans.relied_on)}
    may_gather = context.options.evaluator is not False and not context.borders.closed
    return Planned(
        plan,
        assumptions.watching(plan, live, findings.search_results),
        parsed,
        context.parameters,
        context.columns,
        context.origin,
        shards,
        catalog.made_at,
        () if bound.volatile or parsed.writes else shard_set.replaceable,
        frozenset(replaceable.shard.name for replaceable in shard_set.replaceable),
        trusted - catalog.shards.health.distrusted,
        bound.may_write and context.options.writable,
        context.progress.speculative and may_gather,
        list(dict.fromkeys(filter(None, (source.table.files for source in bound.tables)))),
        time_args_in(node),
        [found.search for found in findings.search_results if not found.names],
        Probes(physical.probes),
        draws,
        unions.spread_sequences(bound),
    )


async def _check(
    context: Context, sql: str, shards: Mapping[str, Shard], left_out: Collection[str]
) -> Reached:
    """Refuses what would not give one server's answer. Gives what it uses and does not name."""
    bound = context.bound
    drift.check_columns(bound)
    for write in bound.writes:
        refusals.check_table(context, write)
    await context.check()
    if context.options.isolated is None and context.catalog.shards.are_tenants:
        tenants.refuse_mixing(bound)
    reached = bound.reached | check_policies(context, shards, left_out)
    check_functions(context, reached)
    return reached | await hidden_reads.check(context, sql)


async def _plan(
    context: Context, block: Block, assumptions: Assumptions
) -> tuple[Node, PhysicalPlanner]:
    """The rules, and then the physical plan."""
    writes, optimizer = writes_in(block), _optimizer(context)
    if context.bound.copies:
        subplan = called_on_every_copy(context, block)
    elif context.bound.anchor:
        subplan = beside_its_anchor(context, block, context.bound.anchor)
    else:
        subplan = await (plan_statement(block, optimizer) if writes else optimizer.plan(block))
    physical = PhysicalPlanner(context, ScanFactory(context, assumptions), BUILDERS)
    node = physical.build(subplan)
    for write in writes:
        node = with_effects_noted(context, write, node)
    node = physical.shared.enclose(in_turn(context, node))
    if remembered(node, _depth) > MAX_DEPTH - _NODES_ABOVE:
        for deepening in (scale_out, plan_joins, compare_branches):
            if context.allows(deepening):
                return await _plan(context.without(deepening), block, assumptions)
    return node, physical


def _optimizer(context: Context) -> Optimizer:
    rules = [rule for rule in RULES if context.allows(rule.name)]
    return Optimizer(context, rules, scale_out=scale_out)


def _depth(node: Node) -> int:
    return 1 + max((remembered(child.node, _depth) for child in inputs_of(node)), default=0)


def _switched_off(by_caller: Collection[str], attempt: Attempt, *, isolated: bool) -> set[str]:
    disabled = set(by_caller)
    if attempt.partial:
        disabled.add(Feature.FUSE_SCHEMAS)  # a fused statement would fail for all its tenants
    if attempt.partitions and not attempt.partitions.fuse:
        disabled.add(Feature.FUSE_SCHEMAS)
    if not attempt.sends_rows_to_shards:
        disabled.add(Feature.SEND_ROWS)
    if not attempt.reads_times:
        disabled.add(Feature.READ_TIMES)
    if attempt.gathers_everything or attempt.settings.locks_on:
        disabled |= {*SWITCHES} - {
            Feature.PUSH_DOWN_FILTERS,
            Feature.FUSE_SCHEMAS,
            Feature.FILTER_FILES,
        }
    return disabled - ISOLATING if isolated else disabled
