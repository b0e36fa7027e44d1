"""Notes the ids that a subquery or a function in FROM passes on without a label of its own."""

from __future__ import annotations

from collections.abc import Sequence

from asyncexec.planner.isolation.keys import outputs_at
from asyncexec.planner.isolation.labels import Labels, Rewritten
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.relations import FunctionScan, Leaf
from asyncexec.planner.logical.sources import SHARD, Level
from asyncexec.planner.logical.subqueries import CteScan, SubqueryScan
from asyncexec.planner.logical.tree import Expr, find


def note_outputs(labels: Labels, level: Level, outputs: Sequence[Expr]) -> None:
    causes = enumerate(map(labels.stray_in, outputs))
    labels.stray_outputs.setdefault(level, {}).update((n, cause) for n, cause in causes if cause)


def note_columns(labels: Labels, leaf: Leaf) -> None:
    """Those that hold strays, or the ids of other items of FROM."""
    source = leaf.source
    if isinstance(leaf, FunctionScan):
        calls = [each["List"]["items"][0] for each in leaf.fields.get("functions", ())]
        counted = leaf.fields.get("ordinality") and len(source.names) > 1
        for place in [(source, name) for name in source.names[:-1]] if counted else [source]:
            labels.borrowed[place] = labels.ids_in(calls)
            for cause in filter(None, map(labels.stray_in, calls)):
                labels.strays[place] = cause
    elif isinstance(leaf, SubqueryScan | CteScan):
        inner = leaf.block if isinstance(leaf, SubqueryScan) else None
        lost = labels.stray_outputs.get(
            leaf.cte if isinstance(leaf, CteScan) else leaf.block.level, {}
        )
        for n, name in enumerate(source.names):
            labels.strays |= {(source, name): lost[n]} if n in lost else {}
            if inner and inner.outer_terms:
                own = {each.source for each in find(inner, Leaf)}
                ids = labels.ids_in(outputs_at(inner, n))
                labels.borrowed[source, name] = [term for term in ids if term[0] not in own]


def note_value(labels: Labels, written: Block, done: Rewritten) -> None:
    """Of a subquery that stands for a value."""
    block, shape, within = done
    is_a_name = all(getattr(value, "name", "") == SHARD for value in outputs_at(written, 0))
    has_ids = shape and shape.traits.keys and not is_a_name
    for level in (written.level, block.level):
        if cause := labels.stray_outputs[block.level].get(0):
            labels.strays[level] = cause
        elif has_ids and within:
            labels.id_values[level] = within
        elif has_ids:
            labels.strays[level] = "a subquery over several tenants"
