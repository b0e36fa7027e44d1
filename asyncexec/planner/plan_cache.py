"""The plans that are kept for later calls, of which the least recently used are dropped."""

from collections import OrderedDict
from dataclasses import dataclass, field

from asyncexec.planner.feedback import Feedback
from asyncexec.planner.planning import Planned
from asyncexec.planner.shard_resolver import ShardResolver
from asyncexec.planner.statements import Parsed
from asyncexec.postgres.metadata_query import Description
from asyncexec.values.caching import cached_property

MAX_PLANS = 1024
MAX_CHARS = 4 << 20  # of statements, counted once for each of their plans
# Besides one for each shard.
_MAX_PLANS_OF_ONE_STATEMENT = 64

Key = tuple[str, tuple[str, ...] | None]  # a statement, and the shards that `only` leaves it


@dataclass
class CachedStatement:
    """One statement, with a plan for each set of shards that its arguments have left."""

    parsed: Parsed
    resolver: ShardResolver
    plans: dict[object, Planned] = field(default_factory=dict)  # by the resolver's `variant`
    descriptions: dict[str, Description] = field(default_factory=dict)
    feedback: Feedback = field(default_factory=dict)

    @cached_property
    def primary_key(self) -> frozenset[str]:
        """Once it is bound. Empty unless it names one table, whose key is the same everywhere."""
        tables = [source.table for source in self.resolver.bound.tables]
        keys = {
            frozenset(name for name, column in relation.columns.items() if column.in_primary_key)
            for table in tables
            for relation in table.holders
        }
        if len(tables) != 1 or len(keys) != 1 or any(r.has_children for r in tables[0].holders):
            return frozenset()
        return keys.pop()


class PlanCache:
    """It only holds plans. The planner decides whether one may be kept, and used again."""

    def __init__(self) -> None:
        self._statements: OrderedDict[Key, CachedStatement] = OrderedDict()
        self._chars = self._plans = 0

    def __len__(self) -> int:
        return self._plans

    def __contains__(self, key: Key) -> bool:
        return key in self._statements

    def get(self, key: Key) -> CachedStatement | None:
        if (statement := self._statements.get(key)) is not None:
            self._statements.move_to_end(key)
        return statement

    def keep(self, key: Key, statement: CachedStatement, variant: object, planned: Planned) -> None:
        self.forget(key)
        if len(statement.plans) >= _MAX_PLANS_OF_ONE_STATEMENT + len(statement.resolver.shards):
            statement.plans.clear()
            statement.descriptions.clear()
            statement.feedback.clear()
        statement.plans[variant] = planned
        self._statements[key] = statement
        self._chars += len(key[0]) * len(statement.plans)
        self._plans += len(statement.plans)
        while len(self._statements) > 1 and (self._plans > MAX_PLANS or self._chars > MAX_CHARS):
            self.forget(next(iter(self._statements)))

    def forget(self, key: Key) -> None:
        if statement := self._statements.pop(key, None):
            self._chars -= len(key[0]) * len(statement.plans)
            self._plans -= len(statement.plans)

    def clear(self) -> None:
        self._statements.clear()
        self._chars = self._plans = 0
