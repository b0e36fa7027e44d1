"""One statement that writes or locks, for each of some shards."""

from collections.abc import Iterable

from asyncexec.nodes.base import Effect
from asyncexec.planner.context import Context
from asyncexec.planner.exchanges import check_recipients
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.plan import numbered
from asyncexec.planner.logical.write_subplans import Dispatch
from asyncexec.planner.writes.move_locks import move_locks
from asyncexec.values.types import Columns


def dispatch(
    context: Context, block: Block, shards: Iterable[str], columns: Columns, effect: Effect
) -> Dispatch:
    first = move_locks(block) if effect in ("writes", "locks") else ""
    found = Dispatch(
        block=block, shards=(*shards,), columns=numbered(columns), effect=effect, first=first
    )
    check_recipients(context, found)
    return found
