"""Runs a script of `each` in stages, if it draws from sequences that it makes or sets itself."""

from collections.abc import Sequence

from asyncexec.planner.sequences import may_overlap
from asyncexec.runtime.deadline import Deadline
from asyncexec.session.atomically import atomically
from asyncexec.session.new_sequences import in_stages
from asyncexec.session.portal import Outcome
from asyncexec.session.session import ExecuteOptions, Session
from asyncexec.session.statement import Statement
from asyncexec.sql.outline import outline
from asyncexec.sql.parse import check_text

_LEAST_SECONDS = 1e-6  # a timeout cannot be zero


async def execute_script(
    session: Session, script: Statement, args: Sequence[object], options: ExecuteOptions
) -> Outcome:
    """The stages are one transaction, in which each interleaves what it is about to draw from."""
    context = session.context(script.only, options)
    stages = in_stages(outline(check_text(script.query)).statements)
    is_one_transaction = context.block is not None or (context.is_atomic and not context.partial)
    if args or not (stages[1:] and is_one_transaction and may_overlap(context.planner.catalog)):
        return await session.execute(script, args, options)
    deadline = None if context.timeout is None else Deadline(context.timeout)
    async with atomically(session, script.only, context.timeout, options.atomic) as own:
        for sql in stages:
            left = max(deadline.remaining, _LEAST_SECONDS) if deadline else None
            outcome = await own.execute(script._replace(query=sql), (), ExecuteOptions(left))
    return outcome
