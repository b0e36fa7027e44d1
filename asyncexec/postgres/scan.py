"""Runs one statement on a lease and puts its rows in a spool."""

from functools import partial
from time import perf_counter

from asyncexec.errors import Error, ShardError, ShardUnavailable
from asyncexec.postgres.codec import parameters
from asyncexec.postgres.codec.decoder.contract import CorruptData
from asyncexec.postgres.codec.parameters import Parameter
from asyncexec.postgres.codec.rope import Payload
from asyncexec.postgres.failures import request_failure
from asyncexec.postgres.ledger import MarkerStep
from asyncexec.postgres.local_transaction import LocalTransaction
from asyncexec.postgres.metadata_query import Description
from asyncexec.postgres.mode import Lifetime
from asyncexec.postgres.pgbouncer.reparse import Reparse
from asyncexec.postgres.pool.lease import Lease
from asyncexec.postgres.protocol import describe, messages
from asyncexec.postgres.protocol.batcher import Batcher, Destination
from asyncexec.postgres.protocol.guard import Guard, GuardStep
from asyncexec.postgres.protocol.pipeline import BindStep, DescribeStep, PipelinedRequest, Step
from asyncexec.postgres.protocol.repeated import RepeatedStep
from asyncexec.postgres.protocol.settings import limit_lock_waits, set_locally
from asyncexec.postgres.protocol.statement import PreparedStatement, name_for, reads_the_clock
from asyncexec.postgres.retries import Retries, may_pass
from asyncexec.postgres.scan_spec import ScanSpec, Witness
from asyncexec.runtime import timeline
from asyncexec.runtime.stats import ScanStats
from asyncexec.runtime.telemetry import Span
from asyncexec.sql.outline import outline
from asyncexec.values.types import STRINGS, Columns

# What binding a prepared statement can raise after a table under it has changed.
_STALE_ERROR_CLASSES = ("0A", "22", "26", "42", "XX")
# A guard has failed, or names something that is gone.
_GUARD_ERROR_CLASSES = ("22", "3F", "42P01")
_NAME_ERROR_CLASSES = ("3F", "42")
_NO_SUCH_STATEMENT = "26000"
_MAX_PREPARATIONS = 4


class _Again(Exception):
    """The attempt failed through no fault of the statement, and gave no row."""


class Scan:
    """Runs one statement on one shard, and puts its rows in a spool as batches.

    Holds its connection's lock until the server has sent the last row. `run` needs no help from
    the spool's reader, so it can always let go of that lock.
    """

    def __init__(
        self,
        spec: ScanSpec,
        lease: Lease,
        spool: Destination,
        stats: ScanStats,
    ) -> None:
        self.affected_rows = 0
        self.tag = b""
        self._spec = spec
        self._lease = lease
        self._spool = spool
        self._stats = stats
        self._guard = guard = spec.guard
        if guard is not None and (lease.mode.lifetime is Lifetime.BLOCK or lease.mode.isolation):
            self._guard = guard.in_a_transaction
        self._key = spec.statement_key
        self._preparations = 0
        self._gave_rows = False
        self._asks_collations = spec.compared
        self._collations: Step | None = None
        self._reparse: Reparse | None = None
        self._markers: list[MarkerStep] = []
        self._transaction: LocalTransaction

    async def run(self) -> None:
        spec, stats = self._spec, self._stats
        retries = Retries(
            self._lease, spec.shard, spec.sql, stats, writable=self._lease.mode.writable
        )
        span, failure = Span("asyncexec.scan", spec.sql, spec.shard), None
        received, round_trips = stats.bytes_received, stats.round_trips
        try:
            await self._run(retries)
        except Error as error:
            if error.shard is None:
                error.shard, error.sql = spec.shard, spec.sql
            if spec.name_hint and isinstance(error, ShardError):
                if error.code.startswith(_NAME_ERROR_CLASSES):
                    error.hint = spec.name_hint
            failure = error
            raise
        finally:
            stats.retries += retries.count
            received, round_trips = stats.bytes_received - received, stats.round_trips - round_trips
            span.end(
                failure, bytes_received=received, round_trips=round_trips, retries=retries.count
            )

    async def _run(self, retries: Retries) -> None:
        while True:
            started = perf_counter()
            try:
                self._transaction = await retries.connect()
            finally:
                self._stats.connection_wait_seconds += perf_counter() - started
            try:
                return await self._attempt()
            except _Again:
                continue
            except CorruptData as error:
                self._transaction.connection.backend.close()
                message = f"the server sent corrupt data: {error}"
                raise ShardUnavailable(message, sqlstate="08P01") from None
            except ShardError as error:
                if self._gave_rows:
                    raise
                await retries.after(error, self._transaction)
                self._preparations = 0

    async def _attempt(self) -> None:
        spec = self._spec
        may_run_twice = spec.known is None and not self._lease.mode.writable
        kept = self._transaction.connection.recall(self._key, may_run_twice=may_run_twice)
        if spec.known is not None:
            statement = self._assume(spec.known, kept)
        else:
            statement = kept if kept and not spec.describe_only else await self._prepare()
        try:
            exact = not self._preparations and spec.known is None
            values = parameters.encode(spec.args, statement.parameter_types, exact=exact)
        except Error:
            if not exact:
                raise
            statement = await self._prepare()  # the parameters' types may have changed
            values = parameters.encode(spec.args, statement.parameter_types)

        if not statement.name and statement.fields is not None and not spec.describe_only:
            self._reparse = Reparse(statement, self._name())
        batcher, questions = self._new_batcher(statement)
        try:
            if spec.describe_only:
                if questions:
                    await self._send_and_wait(questions)
                batcher.describe(statement.fields or ())
            elif (
                spec.fetch_size is None or spec.writes or spec.undone or not statement.returns_rows
            ):
                await self._stream(statement, values, batcher, questions)
            else:
                await self._fetch(statement, values, batcher, questions, spec.fetch_size)
            batcher.flush(at_least_one=True)
        except ShardError as error:
            if self._gave_rows or not may_pass(error):
                batcher.flush()  # the rows before the error, which a LIMIT may be content with
            raise
        finally:
            batcher.stop()
            self._reparse = None

    def _name(self) -> bytes:
        # A named statement would stay on a pooler's server.
        if self._key.is_custom or not self._transaction.connection.is_direct:
            return b""
        return b"" if reads_the_clock(self._spec.sql) else name_for(repr(self._key))

    def _assume(self, known: Description, kept: PreparedStatement | None) -> PreparedStatement:
        if kept is not None and kept.prepared_at >= self._spec.not_before:
            if (kept.parameter_types, kept.columns) == known[:2]:
                return kept
        self._preparations += 1
        return PreparedStatement.assumed(self._name(), self._spec.sql, *known[:2])

    async def _prepare(self) -> PreparedStatement:
        sql, types, name = self._spec.sql, self._lease.pool.types, self._name()
        described = DescribeStep(name, sql, self._key.declared_oids)
        await self._send_and_wait([described])
        fields = described.fields or ()
        oids = [*described.parameter_oids, *(field.type_oid for field in fields)]
        if look_up := describe.ask_types(types, oids):
            await self._send_and_wait([look_up])
            types.learn(look_up.rows)
        statement = PreparedStatement.described(name, sql, described, types)
        self._transaction.connection.statements.keep(self._key, statement)
        self._preparations += 1
        return statement

    def _new_batcher(self, statement: PreparedStatement) -> tuple[Batcher, list[Step]]:
        """With the questions to send ahead of the statement, whose answers complete its types."""
        collations = labels = None
        if self._asks_collations and not statement.collations_known:
            shape = outline(statement.sql)
            if shape.is_query:
                texts = [i for i, c in enumerate(statement.columns) if c.type.kind in STRINGS]
                collations = describe.ask_collations(
                    shape.subquery, len(statement.columns), texts, statement.parameter_oids
                )
        if statement.enum_oids:
            labels = describe.ask_labels(statement)
        self._collations = collations
        columns = partial(self._columns, statement, collations, labels)
        batcher = Batcher(statement, self._spool, columns, self._must_vacate, self._on_batch)
        return batcher, [*filter(None, (collations, labels, self._reparse))]

    def _columns(
        self, statement: PreparedStatement, collations: Step | None, labels: Step | None
    ) -> Columns:
        if self._reparse is not None:
            self._reparse.check()
        if self._spec.known is not None and self._preparations:
            self._transaction.connection.statements.keep(self._key, statement)
        if collations is not None:
            encoding = self._transaction.connection.backend.encoding
            statement.columns = describe.with_collations(statement.columns, collations, encoding)
            statement.collations_known = True
        return statement.columns if labels is None else describe.with_labels(statement, labels)

    def _on_batch(self) -> None:
        if not self._gave_rows and (witness := self._spec.witness):
            markers = [step.marker() for step in self._markers]
            fixed = self._transaction if markers and self._keeps_its_snapshot else None
            witness.saw(markers, fixed)
        self._gave_rows = self._transaction.answered = True

    @property
    def _keeps_its_snapshot(self) -> bool:
        return self._lease.mode.keeps_snapshots or self._transaction.takes_one_snapshot

    def _must_vacate(self) -> bool:
        transaction = self._transaction
        queued = transaction.connection.wire.lock.contended or transaction.held_back > 0
        return queued or self._spec.drains or self._lease.contended

    async def _stream(
        self,
        statement: PreparedStatement,
        values: list[Parameter],
        batcher: Batcher,
        questions: list[Step],
    ) -> None:
        self._spool.on_change = self._transaction.connection.wire.throttle
        spec = self._spec
        opening, start = self._open(statement, b"", values, questions)
        if opening and statement.name and statement.fields is not None and not questions:
            start = b""  # the server refuses to bind it if its columns would be others
            batcher.describe(statement.fields)
        payload = start + messages.execute(b"", spec.max_rows)
        step = Step(payload + messages.copy_data(spec.data) if spec.data else payload, batcher)
        if spec.repeats:
            step = RepeatedStep(payload, batcher, statement, spec.repeats)
        await self._send_and_wait(
            [*opening, step], last=not self._lease.mode.commits_later, final=spec.final
        )
        self.tag = step.tag or b""
        count = (step.tag or b"").rpartition(b" ")[2]
        self.affected_rows = int(count) if count.isdigit() else 0

    def _open(
        self,
        statement: PreparedStatement,
        portal: bytes,
        values: list[Parameter],
        questions: list[Step],
    ) -> tuple[list[Step], Payload]:
        """The steps to go before the one that executes, and what that one starts with."""
        spec, transaction = self._spec, self._transaction
        steps: list[Step] = []
        if self._guard is not None:
            alone = not (transaction.shared or transaction.is_writable)
            steps = self._guard.steps(transaction.connection.kept_guards, alone=alone)
        one_snapshot = self._keeps_its_snapshot and self._lease.mode.lifetime is not Lifetime.BLOCK
        if one_snapshot and (tables := transaction.unlocked(spec.tables())):
            guard = Guard.against_rewrites(tables)
            steps += guard.steps(transaction.connection.kept_guards, alone=False)
        if spec.first:
            questions = [Step(messages.command(spec.first, spec.first_args)), *questions]
        bind, start = statement.bind(portal, values), messages.describe_portal(portal)
        if spec.witness is not None and statement.returns_rows:
            # A marker may replace the unnamed statement, which the last question may have parsed.
            binding = [*questions, BindStep(bind)]
            return [*self._between_markers(binding, spec.witness), *steps], start
        if steps or spec.final:
            return [*questions, BindStep(bind), *steps], start
        return questions, bind + start

    def _between_markers(self, binding: list[Step], witness: Witness) -> list[Step]:
        """Bind takes the statement's snapshot, so that has what both markers agree in."""
        transaction, ledger = self._transaction, self._lease.ledger
        before: list[MarkerStep] = []
        after: list[MarkerStep] = []
        if witness.wants_marker(transaction):
            if ledger.is_written and not self._keeps_its_snapshot:
                before = [MarkerStep(ledger, transaction.connection)]
            after = [MarkerStep(ledger, transaction.connection, again=bool(before))]
        self._markers = before + after
        return [*before, *binding, *after, *witness.after_snapshot(transaction)]

    async def _fetch(
        self,
        statement: PreparedStatement,
        values: list[Parameter],
        batcher: Batcher,
        questions: list[Step],
        fetch_size: int,
    ) -> None:
        """Takes turns on the connection: each is one request with several Executes of a portal."""
        connection, spool, lease = self._transaction.connection, self._spool, self._lease
        prefetch = self._spec.prefetch
        portal = connection.new_portal()
        fetch = messages.execute(portal, fetch_size)

        def on_change() -> None:
            connection.wire.throttle()
            lease.contention.notify()

        def may_send() -> bool:
            if self._spec.drains or lease.contended:
                return not spool.backlogged
            return spool.reader_waiting if prefetch == 0 else not spool.full

        spool.on_change = on_change
        try:
            # The first rows are flushed by themselves, since they may be all that is wanted.
            opening, start = self._open(statement, portal, values, questions)
            first = start + fetch + messages.FLUSH
            turn = [Step(first, batcher), *(Step(fetch, batcher) for _ in range(prefetch))]
            await self._send_and_wait([*opening, *turn], opens_portal=True)
            while turn[-1].tag is None:
                batcher.flush()
                while not may_send():
                    await lease.contention.wait()
                turn = [Step(fetch, batcher) for _ in range(prefetch + spool.reader_waiting or 1)]
                while True:
                    try:
                        await self._send_and_wait(turn, repeatable=False)
                        break
                    except _Again:
                        continue
        finally:
            connection.close_later(messages.close_portal(portal))

    async def _send_and_wait(
        self,
        steps: list[Step],
        *,
        last: bool = False,
        final: bool = False,
        opens_portal: bool = False,
        repeatable: bool = True,
    ) -> None:
        queued_at = perf_counter()
        if (witness := self._spec.witness) and witness.holds_back_commits(self._transaction):
            # An aborted transaction could not let them go.
            steps, final = witness.hurry(steps), False
        then = []
        if self._spec.around and steps[-1].sink is not None:
            steps, then = [Step(self._spec.around[0]), *steps], [Step(self._spec.around[1])]
        if self._lease.pool.discards_plans:
            steps = [Step(messages.command("DISCARD PLANS")), *steps]
        if settings := self._spec.settings:
            steps = [Step(set_locally(settings)), *steps]
        if name_tag := self._lease.owner.name_tag:
            blind = self._spec.writes and self._lease.may_lack_a_reserve
            steps = [Step(name_tag), *([Step(limit_lock_waits())] if blind else ()), *steps]
        # Where writes are allowed, any statement may call a function that makes one.
        repeatable &= not (self._lease.mode.writable and (steps[-1].sink is not None))
        # Each of many shards may fail, and would have all the requests behind it sent again.
        repeatable &= not (self._spec.drains and self._transaction.failures > 1)
        self._transaction.may_hold_session_locks |= self._spec.volatile or bool(self._spec.first)
        self._transaction.may_leave_objects |= self._spec.may_leave_objects
        request = await self._transaction.send(
            steps,
            last=last,
            opens_portal=opens_portal,
            repeatable=repeatable,
            may_write=self._spec.may_write and steps[-1].sink is not None,
            undone=self._spec.undone,
            final=final,
            then=then,
        )
        request.on_notice = self._spec.on_notice
        if self._spec.writes and self._spec.may_write:
            self._transaction.note_path_of_write(settings)
        try:
            await request.done
        finally:
            again = request.ignored and request.lost is None
            self._transaction.abandon(request)
            self._record(request, queued_at)
        for step in steps:
            if type(step) is GuardStep and step.prepares and step.tag is not None:
                self._transaction.connection.guards.keep(step.guard.name, step.prepares)
        if self._reparse is not None and self._reparse.changed:
            self._transaction.connection.statements.forget(self._key)
            while not request.finished:  # it may end the transaction
                await self._transaction.connection.wire.progressed.wait()
            raise _Again
        if request.sink_error is not None:
            raise request.sink_error
        if again or self._can_do_better(request):
            raise _Again
        if (error := request.error) and isinstance(error.step, GuardStep) and request.lost is None:
            if error.sqlstate.startswith(_GUARD_ERROR_CLASSES):
                raise error.step.guard.failure()
        if failure := request_failure(request, self._spec.shard, self._spec.sql):
            raise failure

    def _can_do_better(self, request: PipelinedRequest) -> bool:
        if request.error is None or request.lost is not None or request.error.step is None:
            return False
        step, sqlstate = request.error.step, request.error.sqlstate
        if self._spec.witness is not None and self._spec.witness.gives_way(request):
            return True
        if isinstance(step, MarkerStep):
            return step.learn_from(sqlstate)
        if isinstance(step, GuardStep):
            self._transaction.connection.guards.forget(step.guard.name)
            return sqlstate == _NO_SUCH_STATEMENT and step.prepares is None
        binding = step is self._collations or (step.sink is not None and not step.sink.described)
        binding |= step is self._reparse or isinstance(step, BindStep)
        if not binding or not sqlstate.startswith(_STALE_ERROR_CLASSES):
            return False
        # Even a new statement is gone if another scan was interrupted while preparing it too.
        if self._preparations < (_MAX_PREPARATIONS if sqlstate == _NO_SUCH_STATEMENT else 1):
            self._transaction.connection.statements.forget(self._key)
            return True
        if step is self._collations:
            # Let the statement itself raise the error, or run with its collations unknown.
            self._asks_collations = False
            return True
        return False

    def _record(self, request: PipelinedRequest, queued_at: float) -> None:
        stats = self._stats
        ended_at = request.finished_at or perf_counter()
        stats.round_trips += 1
        stats.bytes_received += request.bytes_received
        stats.bytes_sent += request.bytes_sent
        stats.connection_wait_seconds += request.started_at - queued_at
        stats.server_wait_seconds += ended_at - request.started_at - request.paused_seconds
        if (record := timeline.CURRENT.get()) is not None:
            first_row_at = request.first_row_at or ended_at
            record.add_flight(stats, queued_at, request.started_at, first_row_at, ended_at)
