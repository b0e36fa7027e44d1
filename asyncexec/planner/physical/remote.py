"""The nodes of the subplans that servers run."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from asyncexec import nodes
from asyncexec.execution.unique.nodes import KeyedScan
from asyncexec.kernels.sorting import SortKey
from asyncexec.nodes.base import Node
from asyncexec.nodes.evaluate import Evaluate
from asyncexec.nodes.planned_scan import PlannedScan
from asyncexec.nodes.ranked_merge import RankedMerge
from asyncexec.nodes.send import Send
from asyncexec.planner.context import Context
from asyncexec.planner.exchanges import SENT_REASON
from asyncexec.planner.fuse_schemas import reads_one_plain_table
from asyncexec.planner.logical.operators import Lock
from asyncexec.planner.logical.plan import Subplan, numbered
from asyncexec.planner.logical.sources import INPUT
from asyncexec.planner.logical.subplans import Evaluation, Exchange, Merge
from asyncexec.planner.logical.tree import contains
from asyncexec.planner.logical.unique_subplans import exported_types
from asyncexec.planner.logical.write_subplans import Dispatch
from asyncexec.planner.logical.writes import write_of, writes_in
from asyncexec.planner.physical.planner import PhysicalPlanner
from asyncexec.planner.spanning_keys import adds_rows, given_columns, unchecked_draws
from asyncexec.planner.sqlgen.unions import union_of
from asyncexec.sql.deparse import Template
from asyncexec.values import types
from asyncexec.values.types import Column, Columns


def build_exchange(planner: PhysicalPlanner, exchange: Exchange) -> Node:
    context, block = planner.context, exchange.block
    template, as_one_table = context.template(block), reads_one_plain_table(block)
    order = exchange.merge.keys if exchange.merge else ()
    effect = "locks" if context.bound.locks and contains(block, Lock) else "reads"
    scans: list[Node] = []
    for names in exchange.statements:
        shards, renderer = (
            [context.shards[name] for name in names],
            context.renderer("run", exchange.routes),
        )
        if as_one_table or len(shards) == 1:
            sql = renderer.render(template, *shards)
        else:
            sql = union_of([renderer.render(template, s) for s in shards], exchange.columns, order)
        needs = tuple(
            tuple(renderer.rows_of(subplan, shard) for subplan in exchange.required)
            for shard in (shards if exchange.required else ())
        )
        scans.append(
            planner.scans.scan(sql, renderer, shards, exchange.columns, effect=effect, needs=needs)
        )
    body = (
        scans[0] if len(scans) == 1 else combined(planner, scans, exchange.columns, exchange.merge)
    )
    if not (inputs := renderer.inputs):
        return body
    routes = {inputs.index(subplan): route for subplan, route in exchange.routes.items()}
    return Send(planner.build_all(inputs), body, SENT_REASON, routes)


def build_evaluation(planner: PhysicalPlanner, evaluation: Evaluation) -> Node:
    context, reason = planner.context, evaluation.reason
    template = context.template(evaluation.block)
    scan, inputs = planner.scans.evaluator_scan(
        template, context.evaluator(reason), evaluation.columns
    )
    return Evaluate(planner.build_all(inputs), scan, reason)


class Statements(NamedTuple):
    """The scans of a Dispatch."""

    scans: list[PlannedScan]
    inputs: Sequence[Node]  # the rows that each is sent

    @classmethod
    def of(cls, planner: PhysicalPlanner, dispatch: Dispatch) -> "Statements":
        context, scans = planner.context, []
        template = context.template(dispatch.block)
        for shard in map(context.shards.__getitem__, dispatch.shards):
            renderer = context.renderer("run")
            sql = renderer.render(template, shard)
            scan = planner.scans.scan(
                sql,
                renderer,
                [shard],
                dispatch.columns,
                effect=dispatch.effect,
                copies=dispatch.copies,
                first=dispatch.first,
                draws=_draws(context, dispatch, shard.name),
            )
            if keys := dispatch.keys:
                hidden = exported_types(write_of(dispatch.block).target.table, keys)
                scan = KeyedScan.of(scan, keys, hidden)
            # Triggers and defaults may name things in the shard's own schema.
            scans.append(
                replace(scan, settings=(*(dict(scan.settings) | dict(shard.own_path)).items(),))
            )
        return cls(scans, planner.build_all(renderer.inputs) if scans else ())

    def supplied(self, body: Node) -> Node:
        return Send(self.inputs, body, "a write is sent what it reads") if self.inputs else body


def _draws(context: Context, dispatch: Dispatch, shard: str) -> Iterator[str]:
    writes = map(write_of, writes_in(dispatch.block) if dispatch.effect == "writes" else ())
    return (
        sequence
        for write in writes
        if adds_rows(write)
        for sequence in unchecked_draws(
            context.catalog, write.target.table, shard, given_columns(write)
        )
    )


def build_dispatch(planner: PhysicalPlanner, dispatch: Dispatch) -> Node:
    found = Statements.of(planner, dispatch)
    if dispatch.merge:
        return found.supplied(combined(planner, found.scans, dispatch.columns, dispatch.merge))
    alone = len(found.scans) == 1
    return found.supplied(
        found.scans[0] if alone else nodes.Append(found.scans, dispatch.concurrent)
    )


def combined(
    planner: PhysicalPlanner, children: Sequence[Node], columns: Columns, merge: Merge | None
) -> Node:
    if merge is None:
        return nodes.Append(children)
    order_by = [*map(str, merge.keys)]
    if (reason := merge.ranked_because) is None:
        return nodes.MergeAppend(children, order_by)
    ranker = ranker_of(planner, columns, merge.keys, reason)
    return RankedMerge(children, order_by, ranker=ranker, reason=reason)


def ranker_of(
    planner: PhysicalPlanner, columns: Columns, order: Sequence[SortKey], reason: str
) -> PlannedScan:
    by_name = dict(columns)
    window = numbered(Column("", t) for t in (*(by_name[key.column] for key in order), types.INT8))
    keys = (SortKey(f"c{i}", key.descending, key.nulls_first) for i, key in enumerate(order))
    last = window[-1].name
    texts = f"SELECT {last} FROM ", f" {INPUT.alias} ORDER BY {', '.join(map(str, keys))}, {last}"
    template = Template(texts, (Subplan(columns=window),))
    ranker, _ = planner.scans.evaluator_scan(
        template, planner.context.evaluator(reason), window[-1:]
    )
    return ranker
