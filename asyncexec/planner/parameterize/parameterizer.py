"""Chooses the text under which a call is planned, and the arguments that go with that text."""

from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from asyncexec.errors import ClosedError, Error, QueryTimeout, ShardUnavailable, StaleCatalog
from asyncexec.planner.parameterize.list_rewriting import ListStatement
from asyncexec.planner.parameterize.shapes import Shapes
from asyncexec.planner.plan_cache import PlanCache
from asyncexec.planner.planning import Planned
from asyncexec.sql.lifted import Lifted
from asyncexec.sql.parse import check_text
from asyncexec.topology.shard import UnknownShard

# By then the shards have spent as long on planning one text as a plan of its own would take.
USES_BEFORE_OWN_PLAN = 50
_MAX_COUNTED_TEXTS = 256
_MAX_RECURRING_CHARS = 20_000
# They say nothing of the text, so another text would only meet them again.
_PASSING_ERRORS = (ClosedError, QueryTimeout, ShardUnavailable, StaleCatalog, UnknownShard)


class PlannedCall(NamedTuple):
    planned: Planned
    args: Sequence[object]  # to run it with: the caller's own, and then the lifted literals
    failures: Mapping[str, Error]  # of the shards that a partial answer does without
    primary_key: Collection[str]  # of its table, if it has only one


PlanText = Callable[[str, Sequence[object]], Awaitable[PlannedCall]]
FindText = Callable[[str, Sequence[object]], PlannedCall | None]


class _TypesChanged(Exception):
    """The lists were written as arrays of the types that they had before a migration."""


class Parameterizer:
    """If a rewritten text cannot be planned, the caller's own is, so errors are about that."""

    def __init__(self, cache: PlanCache) -> None:
        self._cache = cache
        self._shapes = Shapes()
        self._uses: Counter[int] = Counter()  # of the texts that a shard has to plan each time

    async def plan(self, sql: str, args: Sequence[object], plan_text: PlanText) -> PlannedCall:
        lists = ListStatement.of(check_text(sql), args)
        if lists is None:
            return await self._plan_by_shape(plan_text, sql, args)
        if len(sql) > _MAX_RECURRING_CHARS or not self._recurs(sql):
            plan = partial(self._plan_by_shape, plan_text)
            try:
                if call := await self._plan_with_arrays(lists, plan):
                    return call
            except _TypesChanged:
                return await self.plan(sql, args, plan_text)
        return await plan_text(sql, args)

    def find(self, sql: str, args: Sequence[object], find_text: FindText) -> PlannedCall | None:
        """By its shape, if that has a plan. No value is marked as lifted."""
        instance = self._shapes.instance(sql, len(args))
        call = instance and find_text(instance.sql, [*args, *instance.values])
        return call if instance and call and instance.confirm(call.planned.parameters) else None

    async def _plan_with_arrays(self, lists: ListStatement, plan: PlanText) -> PlannedCall | None:
        """A server first tells the type of each list, from a trial that has a sample of it."""
        if (trial := await _plan_trial(lists, plan)) is None:
            return None
        types = trial.parameters
        rewritten = lists.with_arrays(types, trial.shards.values())
        call = rewritten and await _unless_refused(plan(*rewritten))
        # A trial never runs, so it notices no migration. The guards of a plan no newer than it do.
        while call is None or trial.catalog_made_at < call.planned.catalog_made_at:
            assert trial.plan.origin is not None
            self._cache.forget(trial.plan.origin)
            if (trial := await _plan_trial(lists, plan)) is None:
                return None
            if trial.parameters != types:
                raise _TypesChanged
            if call is None:
                break
        return call

    async def _plan_by_shape(
        self, plan_text: PlanText, sql: str, args: Sequence[object]
    ) -> PlannedCall:
        instance = self._shapes.instance(sql, len(args))
        while instance and instance.lifted:
            call = await _unless_refused(plan_text(instance.sql, [*args, *instance.values]))
            # Files are skipped, and their indexes chosen, better by a literal.
            if call is None or call.planned.files:
                as_written = await plan_text(sql, args)
                instance.shape.stop_lifting()
                return as_written
            if instance.confirm(call.planned.parameters):
                if instance.suits_a_generic_plan(call.primary_key):
                    return call
                if self._recurs(sql):
                    break
                return call._replace(args=[*args, *map(Lifted, instance.values)])
        return await plan_text(sql, args)

    def _recurs(self, sql: str) -> bool:
        """Counts a use of it."""
        if len(self._uses) > _MAX_COUNTED_TEXTS:
            self._uses.clear()
        self._uses[hash(sql)] += 1
        return self._uses[hash(sql)] > USES_BEFORE_OWN_PLAN


async def _plan_trial(lists: ListStatement, plan: PlanText) -> Planned | None:
    try:
        return (await plan(*lists.trial())).planned
    except _PASSING_ERRORS:
        raise
    except Error as error:
        sqlstate = error.sqlstate
    # A mistake is found much sooner in this. But its first items alone may be of another type.
    try:
        await plan(*lists.abridged())
    except Error as error:
        if error.sqlstate == sqlstate or isinstance(error, _PASSING_ERRORS):
            raise
    return None


async def _unless_refused(planning: Awaitable[PlannedCall]) -> PlannedCall | None:
    try:
        return await planning
    except _PASSING_ERRORS:
        raise
    except Error:
        return None
