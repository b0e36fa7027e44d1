"""When a block is for the join planner, and when that gives up on it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from asyncexec.errors import PlanError, ShardError, UnsupportedError
from asyncexec.planner import tenants
from asyncexec.planner.joins.defer_subqueries import last_subqueries
from asyncexec.planner.local.expressions import NeedsAServer
from asyncexec.planner.logical.block import Block
from asyncexec.planner.logical.plan import computed_beside
from asyncexec.planner.optimizer import Optimizer

_log = logging.getLogger("asyncexec.planner")

# The shard that a part would be sent to may lack one of its types, functions or collations.
_LACKS_SOMETHING = frozenset({"42704", "42883", "42501", "3F000"})


def is_tangled(block: Block, optimizer: Optimizer) -> bool:
    """Whether its tables and subqueries have no one place."""
    if block.ordered or (optimizer.context.isolated and tenants.isolated_distribution(block)):
        return False
    lasts = last_subqueries(block) if optimizer.context.bound.opaque_functions else ()
    if any(call.reaches for inner in lasts for call in inner.calls):
        # Left for after its groups, it would have its table gathered, away from its function.
        if not optimizer.distributions(block).body.on_shards:
            return True
    return not computed_beside(optimizer.distributions(block).rows, block.clauses).on_shards


@contextmanager
def or_gathering() -> Iterator[None]:
    """Gathering the tables may not need what could not be sent, and refuses if it does."""
    try:
        yield
    except (NeedsAServer, UnsupportedError):
        pass
    except (ShardError, PlanError) as error:
        if error.sqlstate in _LACKS_SOMETHING:
            _log.debug("gathering the tables of a join, because: %s", error)
        elif (error.sqlstate or "").startswith("42"):
            # The statement itself has been checked, so the SQL that was made of it is at fault.
            _log.error("gathering the tables of a join, whose plan was refused: %s", error)
        else:
            raise
