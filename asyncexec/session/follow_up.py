"""What a planned query's run tells the planner, the session and the shards' health."""

from asyncexec.errors import Error
from asyncexec.execution.query import Query
from asyncexec.planner.planning import Planned
from asyncexec.session.context import StatementContext


def follow_up(query: Query, planned: Planned, context: StatementContext) -> None:
    """For one that has not started."""
    if (probes := planned.probes).by_node:
        root = query.root
        query.on_end(lambda error: None if error else probes.learn(root))
    if context.drawn and planned.draws.reach:
        context.drawn.expect(planned.draws.reach)
    if planned.draws.sets_one:
        query.on_end(lambda _: context.planner.refresh())
    if planned.watched and context.block is None:

        def give_up(silence: Error) -> None:
            if query.columns is None:  # else rows may have been read, and it cannot start again
                query.abort(silence)

        for watch in context.shards.health.watch(planned.watched, give_up):
            query.on_end(watch.end)
