"""Refuses a function that would see only one shard's rows, where it needs those of others."""

from collections.abc import Sequence

from asyncexec.catalog.catalog import NotRead
from asyncexec.catalog.routines import catalog_name
from asyncexec.errors import Option, Phrase, UnsupportedError
from asyncexec.planner.context import Context
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.bound import Bound, Reached
from asyncexec.planner.logical.expressions import Call, Reach
from asyncexec.planner.logical.locality import Lineage
from asyncexec.planner.logical.operators import Limit
from asyncexec.planner.logical.subplans import Remote
from asyncexec.planner.logical.tree import contains
from asyncexec.planner.tenants import are_kept_apart


class OutOfReach(UnsupportedError):
    """A plan calls a function on one shard, and its rows may lie on another."""


class TakesLocks(UnsupportedError):
    """A query's functions take advisory locks. It can run whole in the database that has those."""

    def __init__(self, functions: Sequence[str]) -> None:
        super().__init__(f"a function calls {functions[0]}() on one shard", sqlstate="0A000")
        self.functions = functions


def check_functions(context: Context, reached: Reached) -> None:
    """Each shard that may run them has its say, since it may have another body."""
    names = {table.name for table in (*reached.tables, *reached.views)}
    for shard in context.shards.values():
        database = context.catalog.database(shard)
        known = (
            n for n in reached.functions if any(f.is_users for f in database.functions.get(n, ()))
        )
        for name in sorted({*names, *map(catalog_name, known)}):
            if not database.knows([name]):
                raise NotRead(name, [*context.shards])
    bound = context.bound
    if context.isolated or bound.names_one_shard or (bound.copies and not bound.obstacles):
        return
    writes = bound.writes or bound.reached.writes or bound.locks
    is_tied = writes or bound.uses_shards_rows or are_kept_apart(context.catalog)
    if bound.concerns and not (bound.obstacles or is_tied):
        raise TakesLocks(bound.reached.advisory_calls)
    check_obstacles(bound)


def check_obstacles(bound: Bound) -> None:
    for name, obstacle in (*bound.obstacles.items(), *bound.concerns.items()):
        raise UnsupportedError(
            f"the function {name}() {obstacle}, so no one shard can be trusted to run it for all",
            sqlstate="0A000",
            hint=_advice(name),
        )


def check_calls(context: Context, remote: Remote) -> None:
    """Of those in a block that servers are to run."""
    bound = context.bound
    if not bound.reached.tables or bound.names_one_shard or context.isolated:
        return
    outside = not context.catalog.all_shards.keys() >= {*remote.shards}
    for call in remote.block.calls:
        if outside and call.reads_tables:
            raise UnsupportedError(
                f"the function {call.name}() reads a table, which the evaluator does not have",
                sqlstate="0A000",
                hint="Name a shard as the evaluator, or call it in a subquery that the shards run.",
            )
        if call.writes and not (bound.copies or _runs_once_for_each_row(bound.block, remote)):
            raise UnsupportedError(
                f"the function {call.name}() writes, and here the shards could call it for other "
                "rows than one server would",
                sqlstate="0A000",
                hint="Call it for the rows of one shard, or in a query with no LIMIT whose tables "
                "are joined by their shard keys.",
            )
    for call, reach in out_of_reach(context, remote.block, remote.shards):
        raise refusal(f"the function {call.name}()", call, reach)


def out_of_reach(
    context: Context, block: Block, shards: tuple[str, ...]
) -> list[tuple[Call, Reach]]:
    if not any(call.reaches for call in block.calls):
        return []
    tenants = context.options.isolated == "joins"
    return [*Lineage(block).out_of_reach(block, shards, within_tenants=tenants)]


def refusal(subject: str, call: Call, reach: Reach) -> OutOfReach:
    table = reach.source.table
    verb = "uses" if call.writes else "reads"
    by_key = f"Have it pick its rows by {table.key}, and pass it that key. " if table.key else ""
    return OutOfReach(
        f'{subject} {verb} "{table.name}", and would see only one shard\'s rows',
        sqlstate="0A000",
        hint=Phrase(by_key, _advice(call.name)),
    )


def _advice(name: str) -> Phrase:
    return Phrase(
        Phrase("To get one shard's own answer, name it with ", Option.ONLY, ". "),
        f'If all the rows that it needs lie on whichever shard calls it, list "{name}" in '
        "trusted_functions.",
    )


def _runs_once_for_each_row(statement: Block, remote: Remote) -> bool:
    if statement.distribution.whole:
        return True
    in_place = statement.row_distribution.on_shards and not remote.inputs
    return in_place and not contains(statement, Limit)
