"""Keys that are known before a statement runs, and are checked to belong on its one shard."""

from collections.abc import Sequence
from typing import NamedTuple

from asyncexec.kernels.routing import Router
from asyncexec.nodes.writes.routed import Given
from asyncexec.planner.context import Context
from asyncexec.planner.logical.builders import rows_of, values_block
from asyncexec.planner.logical.plan import Subplan
from asyncexec.planner.logical.relations import Scan
from asyncexec.planner.logical.sources import TableSource
from asyncexec.planner.logical.step_subplans import CheckedKeys
from asyncexec.planner.logical.tree import Expr
from asyncexec.planner.logical.writes import Insert
from asyncexec.planner.writes.routing import checked_values, router_of


class KnownKeys(NamedTuple):
    router: Router
    holder: str
    keys: Sequence[Given]

    def over(self, write: Subplan) -> Subplan:
        router, holder, keys = self
        return CheckedKeys(
            input=write, router=router, holder=holder, keys=keys, columns=write.columns
        )


def known_keys(context: Context, source: TableSource, values: Sequence[Expr]) -> KnownKeys | None:
    """For a table that is placed by a method. None unless pruning has left it one shard."""
    table = source.table
    if len(table.holders) > 1 or table.key is None:
        return None
    rows = values_block([value] for value in values)
    insert = Insert(source=rows, input=rows_of([Scan(source, source.alias)])).into([table.key])
    router = router_of(context, source, [table.key])
    if router is None or (checked := checked_values(context, insert, router)) is None:
        return None
    if None in checked[0]:  # which may be given to no row
        return None
    return KnownKeys(router, next(iter(table.holders.values())), checked[0])
