"""Builds the plan of a statement out of plain reads and writes that run one after another."""

from collections.abc import Awaitable, Callable, Sequence
from copy import copy
from dataclasses import replace

from asyncexec.planner.context import Context
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.plan import Subplan, numbered
from asyncexec.planner.logical.step_subplans import Step, Stepwise
from asyncexec.planner.logical.subplans import Concat, Offered
from asyncexec.planner.optimizer import Optimizer
from asyncexec.values.types import Columns

PlanWrite = Callable[[Block, Optimizer], Awaitable[Subplan]]


class Steps:
    def __init__(self, context: Context) -> None:
        self._sharing = context.sharing
        self._steps: list[Step] = []

    def add(self, subplan: Subplan, *, counted: bool = False) -> Offered:
        """Gives its rows, for later steps. The statement's `rowcount` is what is `counted`."""
        self.run(rows := self._sharing.offer(subplan), counted=counted)
        return rows

    def run(self, *offers: Offered, counted: bool = False) -> None:
        """Their origins run at once."""
        self._steps += [Step(offers, counted)] if offers else []

    def then(self, last: Subplan) -> Subplan:
        if not self._steps:
            return last
        return Stepwise(input=last, steps=(*self._steps,), columns=last.columns)


def for_part(optimizer: Optimizer, block: Block, columns: Columns) -> Optimizer:
    """One that plans `block` as if it were the statement, and had these columns."""
    context = copy(optimizer.context)
    context.bound, context.columns = replace(context.bound, block=block), columns
    return replace(optimizer, context=context)


def all_of(parts: Sequence[Subplan], columns: Columns) -> Subplan:
    return parts[0] if len(parts) == 1 else Concat(branches=(*parts,), columns=numbered(columns))
