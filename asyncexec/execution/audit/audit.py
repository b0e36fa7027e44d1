"""The audit of one transaction, and the nodes that run it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import AsyncGenerator, Collection, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial

from asyncexec.catalog.catalog import Catalog
from asyncexec.catalog.effects import ReachableCode, other_tenants
from asyncexec.errors import ShardUnavailable, UnsupportedError
from asyncexec.execution.audit.asking import Asker, answers, batches_of
from asyncexec.execution.audit.copies import Copies
from asyncexec.execution.audit.deferred import FIRE_DEFERRED
from asyncexec.execution.audit.keys import WrittenKeys
from asyncexec.execution.audit.ledger import Change, Layout, Ledger
from asyncexec.execution.audit.mend import catch_up
from asyncexec.execution.audit.placed import PlacedRows
from asyncexec.execution.environment import Environment
from asyncexec.execution.query import Query
from asyncexec.execution.query_state import QueryState
from asyncexec.execution.scope import QueryScope, finish_writes
from asyncexec.execution.unique.check import KeyCheck
from asyncexec.execution.unique.keys import UniqueKey, keys_span_shards
from asyncexec.execution.unique.nodes import KeysChecked
from asyncexec.execution.unique.state import KeyState
from asyncexec.nodes.base import Input, Node, Operator, ShardUse, column_names
from asyncexec.nodes.planned_scan import PlannedScan
from asyncexec.nodes.scope import Scope
from asyncexec.nodes.writes.effects import Cause
from asyncexec.nodes.writes.in_turn import turn_at
from asyncexec.postgres.pool.pool import Pool
from asyncexec.runtime.deadline import Deadline
from asyncexec.runtime.tasks import together
from asyncexec.sql.code import Code
from asyncexec.topology.session_settings import SessionSettings
from asyncexec.topology.shard import Shard
from asyncexec.topology.shards import Shards
from asyncexec.transactions.global_transaction import GlobalTransaction
from asyncexec.values import arrays
from asyncexec.values.batch import Batch


class NeedsEveryCopy(UnsupportedError):
    """A statement that ran on its shard alone has changed what they have in common."""


def is_needed(shards: Shards) -> bool:
    """Whether a write can leave any row in the wrong place."""
    options = shards.options
    several = len(shards.by_name) > 1 or bool(options.discover)
    return options.writable and several and bool(options.placements or options.replicated)


@dataclass(frozen=True)
class Audited(Operator):
    """Runs `steps` in turn, and checks what each wrote. Its rows are the last one's.

    The `openings` read the ledger of each database that may be written, before the first.
    """

    steps: Sequence[tuple[Node, Cause]]
    openings: Sequence[PlannedScan]
    audit: Audit
    alone: bool = False  # other shards run the same in transactions of their own
    earlier: Mapping[Pool, Ledger] | None = None  # unique indexes that these lack count as new

    def inputs(self) -> Sequence[Input]:
        late = bool(self.openings)
        return [
            *(Input(node, late=late or n > 0) for n, (node, _) in enumerate(self.steps)),
            *(Input(scan, repeated=True, caught=True) for scan in self.openings),
        ]

    def column_names(self) -> Sequence[str] | None:
        return column_names(self.steps[-1][0]) if self.steps else ()

    async def exact_batches(self, scope: Scope) -> AsyncGenerator[Batch, None]:
        assert isinstance(scope, QueryScope)
        query, audit = scope.query, self.audit
        opened = await together(self._open(scope, scan) for scan in self.openings)
        ledgers = {
            shard: ledger.with_indexes_of(self.earlier[shard.pool]) if self.earlier else ledger
            for shard, ledger in filter(None, opened)
        }
        run = _Run(audit, query, ledgers, alone=self.alone)
        await run.take_turns([cause for _, cause in self.steps])
        for number, (node, cause) in enumerate(self.steps, 1):
            async with scope.read(node) as batches:
                async for batch in batches:
                    if number == len(self.steps):
                        yield batch
            if number < len(self.steps):
                await run.check(cause, more=True)
                continue
            await finish_writes(query)
            if query.requirements.runs_user_code:  # a user's node makes up scans as it runs
                uses = (state.use for state in scope.state.walk() if state.stats.loops)
                run.include([use for use in uses if use is not None and use.may_write])
            await run.check(cause, last=not query.connections.transaction.is_explicit)
        if not self.steps:
            await run.check(audit.so_far, last=True)
            yield Batch((), [], 0)

    async def _open(self, scope: QueryScope, scan: PlannedScan) -> tuple[Shard, Ledger] | None:
        try:
            [answer] = await answers(batches_of(scope.below(scan)))
        except ShardUnavailable as error:
            if not scope.query.partial:
                raise
            scope.query.scans.leave_out(scan.shard, error)
            return None
        return scope.query.environment.shard_of(scan.shard_use), Ledger.read(answer)


class Audit:
    """What a transaction's audited statements have left to be checked before its commit."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.shards = catalog.shards
        self.so_far = Cause(Code())
        self.reached: dict[str, Shard] = {}  # on which its statements have run
        self.written: dict[Pool, Shard] = {}
        self.first_ledgers: dict[Pool, Ledger] = {}
        self.defers = False
        self.copies: defaultdict[str, Copies] = defaultdict(Copies)
        self.unrouted: dict[tuple[Pool, int], tuple[Change, float]] = {}
        self.environment: Environment | None = None
        self.keys = KeyState()

    def copy(self) -> Audit:
        """As it now stands, for a savepoint."""
        other = copy(self)
        other.reached, other.written = {**self.reached}, {**self.written}
        other.copies = defaultdict(Copies, {name: one.copy() for name, one in self.copies.items()})
        other.unrouted, other.keys = {**self.unrouted}, copy(self.keys)
        return other

    def of(
        self,
        steps: Sequence[tuple[Node, Cause]],
        shards: Collection[Shard],
        *,
        alone: bool = False,
        earlier: Mapping[Pool, Ledger] | None = None,
    ) -> KeysChecked:
        """`shards` are those on which the steps may write."""
        layout = Layout(self.shards.by_name, self.shards.options)
        self.reached |= {shard.name: shard for shard in shards}
        flags = ["everything"] * any(cause.migrates for _, cause in steps)
        openings = [
            layout.ledger(shard, *flags, *["locks"] * (pool not in self.first_ledgers))
            for pool, shard in {shard.pool: shard for shard in shards}.items()
            if pool in layout.pools
        ]
        reshaped = {n for _, cause in steps for n in cause.code.altered | cause.code.dropped}

        def is_due(key: UniqueKey) -> bool:
            """Its table may not be the same afterwards."""
            return not (self.keys.is_deferred(key) and reshaped.isdisjoint(key.first.holder.path))

        plan = Audited(steps, openings, self, alone, earlier)
        first = is_due if flags and self.keys.pending else None
        return KeysChecked(plan, self.keys, first, last=not steps)

    def before_commit(
        self, transaction: GlobalTransaction, timeout: float | None, settings: SessionSettings
    ) -> Query | None:
        """The last query of a user's transaction, if it needs one."""
        doubts = any(copies.in_doubt for copies in self.copies.values())
        audits = self.environment is not None and (self.defers or doubts or self.unrouted)
        environment = self.environment or self.keys.environment
        if environment is None or not (audits or self.keys.pending):
            return None
        written = {shard.name: shard for shard in self.written.values()}
        shards = self.shards.by_name | written
        environment = replace(environment, shards=shards, settings=settings)
        deadline = None if timeout is None else Deadline(timeout)
        plan = self.of((), written.values()) if audits else KeysChecked(None, self.keys, last=True)
        return Query(plan, environment, deadline=deadline, transaction=transaction)


class _Run:
    """The part of an audit that one query makes."""

    def __init__(
        self, audit: Audit, query: QueryState, opened: Mapping[Shard, Ledger], *, alone: bool
    ) -> None:
        self._audit = audit
        self._query = query
        self._alone = alone
        self._layout = Layout(
            {**audit.shards.by_name, **query.environment.shards}, audit.shards.options
        )
        self._written = {shard.pool: shard for shard in opened}
        self._asker = Asker(query, self._written, self._layout.shards)
        self._ledgers = {shard.pool: ledger for shard, ledger in opened.items()}
        self._migrates = False
        self._keyed: list[Change] = []
        self._causes: list[Cause] = []
        self._reaches: dict[Pool, ReachableCode] = {}
        audit.first_ledgers = self._ledgers | audit.first_ledgers
        audit.environment = query.environment

    def include(self, uses: Sequence[ShardUse]) -> None:
        """Databases that were written with no ledger from before."""
        for shard in map(self._query.environment.shard_of, uses):
            self._written.setdefault(shard.pool, shard)
            self._ledgers.setdefault(shard.pool, Ledger())
        self._asker = Asker(self._query, self._written, self._layout.shards)

    async def take_turns(self, causes: Sequence[Cause]) -> None:
        """As a planned write does, so that no other commit is seen on only some of the copies."""
        self._migrates = any(cause.migrates for cause in causes)
        names = {n for c in causes if not c.planned for n in c.code.written | c.code.altered}
        declared = [d for d in self._audit.shards.options.replicated if _bare(d) in names]
        if declared and not self._alone:
            copies = await self._layout.census(self._asker, declared, self._written)
            turns = dict.fromkeys((copy.pool, copy.schema) for copy in copies)
            locks = [turn_at(self._written[pool], schema) for pool, schema in turns]
            for group in (locks[:1], locks[1:]):
                await together(map(self._asker.finish, group))
            for name in declared:
                alike = [copy for copy in copies if copy.declared == name]
                if len(alike) > 1 and any(_bare(name) in cause.code.inserted for cause in causes):
                    await catch_up(self._asker, alike[0], alike[1:])

    async def check(self, cause: Cause, *, more: bool = False, last: bool = False) -> None:
        """After a step, of which the query may have `more`, or the transaction none."""
        audit, asker = self._audit, self._asker
        audit.written |= self._written
        audit.so_far = Cause.of([audit.so_far, cause])
        self._reaches.clear()
        read = await together(self._changes(pool, fires=last) for pool in self._written)
        placed, replicated = list[Change](), defaultdict[str, list[Change]](list)
        every = [change for changes in read for change in changes]
        self._keyed += (change for change in every if change.entry.unique_indexes)
        self._causes.append(cause)
        every = [change for change in every if change.entry.declared]
        touched = {name for change in every for name in change.entry.names}
        for change in every:
            if change.entry.declared not in self._layout.placements:
                replicated[change.entry.declared].append(change)
            elif change.reshaped or change.counts.versions:
                placed.append(change)
        for declared, changes in replicated.items():
            await self._check_copies(declared, changes, cause, touched)
        await self._check_placed([(c, self._versions(c)) for c in placed], cause, last=False)
        if self._keyed and not more and keys_span_shards(audit.catalog):
            await self._note_keys()
        if last:
            self._reaches.clear()
            await self._check_placed([*audit.unrouted.values()], audit.so_far, last=True)
            for declared, copies in audit.copies.items():
                if copies.in_doubt:
                    found = await self._layout.census(asker, [declared], self._layout.pools)
                    await copies.judge(asker, found)
        elif replicated and more:  # the next step is not to answer for the mending
            await together(self._changes(pool, fires=False) for pool in self._written)

    async def _changes(self, pool: Pool, *, fires: bool) -> list[Change]:
        """Since it was last asked. It `fires` the triggers that would wait for the commit."""
        shard = self._written[pool]
        scan = self._layout.ledger(shard, *["everything"] * self._migrates)
        ledger = Ledger.read(*await answers(self._asker.run(scan)))
        self._audit.defers |= ledger.defers
        if fires and ledger.defers:
            tenants = ("asyncexec.tenants", arrays.literal([*self._layout.tenants(pool)]))
            await self._asker.write(shard, FIRE_DEFERRED, settings=(*shard.own_path, tenants))
            ledger = Ledger.read(*await answers(self._asker.run(scan)))
        before, self._ledgers[pool] = self._ledgers[pool], ledger
        return list(ledger.changes(before, pool, complete=self._migrates))

    def _versions(self, change: Change) -> float:
        """At most how many of its rows the whole transaction has written."""
        first = self._audit.first_ledgers.get(change.pool, Ledger())
        old = first.entries.get(change.entry.oid)
        if math.isinf(change.counts.versions) or change.entry.altered:  # TRUNCATE resets counters
            return math.inf
        return change.entry.counts.versions - (old.counts.versions if old and not old.held else 0)

    async def _check_placed(
        self, changes: Sequence[tuple[Change, float]], cause: Cause, *, last: bool
    ) -> None:
        """Keys that no method places may be moved in steps, so they wait until the `last`."""
        audit, by_pool = self._audit, defaultdict[Pool, list[PlacedRows]](list)
        for change, versions in changes:
            rows = PlacedRows(self._asker, self._layout, audit.catalog, change, versions)
            if last or rows.is_routed:
                by_pool[change.pool].append(rows)
            else:
                earlier, _ = audit.unrouted.get(at := (change.pool, change.entry.oid), (change, 0))
                reshaped = change.reshaped or earlier.reshaped
                audit.unrouted[at] = change._replace(reshaped=reshaped), versions

        async def check(pool: Pool) -> None:
            async def may_have_moved(names: Sequence[str], key: str) -> bool:
                return cause.migrates or (await self._reach(pool, cause)).may_place_rows(names, key)

            for rows in by_pool[pool]:
                await rows.check(may_have_moved)

        await together(map(check, by_pool))

    async def _note_keys(self) -> None:
        """Once all its steps have run, since a later one may change what an earlier has written."""
        cause = Cause.of(self._causes)
        self._reaches.clear()
        written = WrittenKeys(
            self._asker, self._layout, self._audit.catalog, KeyCheck.of_query(self._query)
        )
        current = [c for c in self._keyed if c.entry.oid in self._ledgers[c.pool].entries]
        current = await written.without_empty_indexes(current)
        if self._alone and any(change.new_indexes for change in current):
            raise NeedsEveryCopy("a unique index is checked on all the shards together")
        await written.note(
            [(change, self._versions(change)) for change in current],
            cause,
            partial(self._reach, cause=cause),
        )

    async def _check_copies(
        self, declared: str, changes: Sequence[Change], cause: Cause, touched: set[str]
    ) -> None:
        """`touched` has the names of all the declared tables that the step has written."""
        if self._alone:
            raise NeedsEveryCopy(f'"{declared}" is replicated')
        copies = await self._layout.census(self._asker, [declared], self._layout.pools)
        if len(copies) < 2:
            return
        change = changes[0]
        if math.isfinite(change.counts.versions) and await self._is_local(change, cause, touched):
            raise UnsupportedError(
                f'a trigger, a rule or a function wrote the replicated table "{declared}", which '
                "changes only the copy on its own shard",
                sqlstate="0A000",
                shard=self._layout.holders(change.pool, change.entry.schema)[0],
                detail="The transaction is rolled back.",
                hint="Write the replicated table by a statement of its own, in one transaction "
                "with this one; or place the table instead of replicating it.",
            )

        async def local_input() -> str | None:
            reach = await self._reach(change.pool, cause)
            replicated = self._replicated_names(changes)
            if tables := reach.tables_read - replicated:
                return f'reads "{min(tables)}", of which each shard has its own rows'
            # Those rows may hold the values that each copy computed, or refer to them.
            carries = not reach.code.computed.isdisjoint(reach.code.passed_on)
            by_triggers = reach.written_by_code & touched if carries else set()
            if tables := (cause.code.written | by_triggers) - replicated:
                return f'also writes "{min(tables)}", of which each shard has its own rows'
            return "runs SQL that is not in its text" if reach.code.dynamic else None

        deletes = cause.planned and not any(c.counts.versions or c.reshaped for c in changes)
        if deletes and len({c.counts for c in changes}) == 1 and len(changes) == len(copies):
            reach = await self._reach(change.pool, cause)
            if reach.only_the_statement_writes(change.entry.names):
                return  # the planner has had every copy delete the same rows
        await self._audit.copies[declared].equalize(self._asker, copies, changes, local_input)

    async def _is_local(self, change: Change, cause: Cause, touched: set[str]) -> bool:
        """Whether each shard wrote its copy for rows of its own. Equal copies would be wrong."""
        if not cause.reaches_copies:
            return True
        sharded = (cause.code.written | touched) - self._replicated_names([change])
        triggers = (await self._reach(change.pool, cause)).writes_of_triggers if sharded else {}
        return any({*change.entry.names} & triggers.get(table, set()) for table in sharded)

    def _replicated_names(self, changes: Sequence[Change]) -> set[str]:
        declared = map(_bare, self._audit.shards.options.replicated)
        return {*declared, *(name for change in changes for name in change.entry.names)}

    async def _reach(self, pool: Pool, cause: Cause) -> ReachableCode:
        if pool not in self._reaches:
            own = [shard for shard in self._audit.reached.values() if shard.pool is pool]
            strangers = other_tenants(self._layout.shards.values(), own)
            ask = partial(self._asker.ask, pool)
            self._reaches[pool] = await ReachableCode.of(cause.code, ask, strangers)
        return self._reaches[pool]


def _bare(declared: str) -> str:
    return declared.rpartition(".")[2]
