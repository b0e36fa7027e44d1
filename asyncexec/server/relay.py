"""Answers a client's repeated lookups with a shard's own bytes, without waking its backend.

The backend runs each plan first. If that plan is one read of one shard, and was quick and small,
the relay learns its route. It takes only requests that came whole while the client had nothing
open. Whatever it cannot finish goes to the backend, as if it had only just come.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import ref

from asyncexec.errors import Error, QueryTimeout
from asyncexec.nodes.arguments import Arg
from asyncexec.nodes.planned_scan import PlannedScan
from asyncexec.nodes.select import Select
from asyncexec.planner.planner import Planner
from asyncexec.planner.planning import Planned
from asyncexec.planner.shard_resolver import Attempt
from asyncexec.postgres.codec import parameters
from asyncexec.postgres.lookup import MAX_REPLY_BYTES, Borrower, Lookup
from asyncexec.postgres.lookup_traffic import SWEEP_SECONDS
from asyncexec.postgres.protocol import messages
from asyncexec.server import replies, requests
from asyncexec.server.backend.backend import Backend
from asyncexec.server.backend.named import Prepared
from asyncexec.server.stream import ClientStream
from asyncexec.server.wire import Signature, arguments
from asyncexec.server.wire.types import BUILT_IN
from asyncexec.session.portal import Portal
from asyncexec.topology.session_settings import SessionSettings
from asyncexec.values.types import Kind

_MAX_REQUEST_BYTES = 2000
_MAX_ROUTES = 256
# A statement that is given up starts its clock again, which must hardly matter to its timeout.
_LEAST_TIMEOUT_SECONDS = 20 * SWEEP_SECONDS

_read_length = struct.Struct("!xI").unpack_from
_IN_TEXT, _ALL_ROWS, _IDLE = bytes(2), messages.execute(b""), replies.READY["I"]
# What may follow a Bind, with whether that has a Describe, and its Execute.
_ENDINGS = {
    describe + execute + messages.SYNC: (bool(describe), execute)
    for describe in (b"", messages.describe_portal(b""))
    for execute in (_ALL_ROWS, messages.execute(b"", 1))
}


@dataclass(slots=True)
class Route:
    """How one plan is relayed for one client."""

    plan: ref[Select]
    lookup: Lookup
    args: Sequence[Arg]
    signature: Signature
    has_common_types: bool  # whose binary form is the same on every shard
    checked_for: Prepared | None = None  # whose columns are known to be its own


class Relay:
    def __init__(self, backend: Backend, stream: ClientStream) -> None:
        self._backend = backend
        self._runner = backend.runner
        self._stream = stream
        self._routes: dict[int, Route] = {}  # by the identity of their plans
        self._unnamed: dict[bytes, Prepared] = {}  # by the Parse that made each
        self._settings: SessionSettings | None = None  # under which both were learnt
        self._only: tuple[str, ...] | None = None
        self._attempt = Attempt()
        self._planner: ref[Planner] | None = None  # which the executor may drop
        self._running: Borrower | None = None
        self._request = self._opening = b""
        self._plan_id = 0
        backend.on_answer = self._learn

    @property
    def is_busy(self) -> bool:
        return self._running is not None

    @property
    def may_help(self) -> bool:
        """For a client that is at rest."""
        runner = self._runner
        if not self._routes or runner.queries.locks.are_held:
            return False
        if (settings := runner.session.settings) is not self._settings:
            return self._adopt(settings)
        return True

    def take(self, request: bytes) -> bool:
        """Whether it has sent it on. The stream is then on hold until the reply."""
        if not 5 < len(request) <= _MAX_REQUEST_BYTES:
            return False
        self._request = request
        try:
            if request[0] == requests.QUERY:
                return self._take_simple(request)
            return self._take_extended(request)
        except (Error, struct.error):  # which the backend will report
            return False

    def cancel(self) -> None:
        if (running := self._running) is not None and not running.has_ended:
            self._request = b""
            error = QueryTimeout("canceling statement due to user request", sqlstate="57014")
            self._stream.send(replies.error_response(error) + _IDLE)
            self._stream.flush()
            running.give_up()

    def _take_simple(self, request: bytes) -> bool:
        if _read_length(request)[0] != len(request) - 1:
            return False
        sql = requests.read_text(request[5:])
        if (found := self._route_of(sql, ())) is None:
            return False
        route, _, args = found
        self._runner.statements.drop("")
        self._backend.sql, self._opening = sql, route.signature.row_description()
        return self._send(route, args, _IN_TEXT, _ALL_ROWS)

    def _take_extended(self, request: bytes) -> bool:
        statements, start, opening = self._runner.statements, 0, replies.BIND_COMPLETE
        prepared = None
        if request[0] == requests.PARSE:
            start, opening = 1 + _read_length(request)[0], replies.PARSE_COMPLETE + opening
            if (prepared := self._unnamed.get(request[5:start])) is None:
                return False
        end = start + 1 + _read_length(request, start)[0]
        if request[start] != requests.BIND or (ending := _ENDINGS.get(request[end:])) is None:
            return False
        bind = requests.read_bind(request[start + 5 : end])
        if bind.portal or (prepared and bind.statement):
            return False
        known = prepared or statements[bind.statement]
        if (given := _arguments(bind, known.signature)) is None:
            return False
        if (found := self._route_of(known.declared.sql, given)) is None:
            return False
        (route, planned, args), formats = found, bind.result_formats
        if any(formats) and not route.has_common_types:
            return False
        if route.checked_for is not known:
            known.check(planned)
            route.checked_for = known
        if prepared:
            statements.add("", prepared)
        self._backend.sql, (describes, execute) = known.sql, ending
        self._opening = opening + route.signature.row_description(formats) if describes else opening
        return self._send(route, args, request[end - 2 - 2 * len(formats) : end], execute)

    def _route_of(
        self, sql: str, given: Sequence[object]
    ) -> tuple[Route, Planned, Sequence[object]] | None:
        planner = self._planner and self._planner()
        if not planner or (call := planner.find(sql, given, self._only, self._attempt)) is None:
            return None
        planned = call.planned
        self._plan_id = id(plan := planned.watchful_plan)
        route = self._routes.get(self._plan_id)
        return (route, planned, call.args) if route and route.plan() is plan else None

    def _send(self, route: Route, args: Sequence[object], formats: bytes, execute: bytes) -> bool:
        values = []
        for arg in route.args:
            if type(value := args[arg.number - 1]) is not str:
                value = parameters.write(value, arg.type, arg.number)
            values.append(None if value is None else value.encode())
        self._running = route.lookup.start((values, formats, execute), self._finish)
        return self._running is not None

    def _finish(self, rows: bytes | None) -> None:
        self._running = None
        if rows is None:
            self._routes.pop(self._plan_id, None)
            self._stream.put_back(self._request)
        else:
            self._stream.answer(b"".join((self._opening, rows, _IDLE)))

    def _learn(self, portal: Portal, signature: Signature, nbytes: int, seconds: float) -> None:
        planned, session = portal.planned, self._runner.session
        if planned is None or 2 * nbytes > MAX_REPLY_BYTES or 2 * seconds > SWEEP_SECONDS:
            return
        plan = planned.watchful_plan
        self._adopt(session.settings)
        self._planner = ref(session.state.planner_for(session.settings))
        if (scan := _only_scan(planned)) is None or not self._has_time():
            return
        for kept in (self._routes, self._unnamed):
            if len(kept) >= _MAX_ROUTES:
                kept.clear()
        if (unnamed := self._runner.statements.by_name.get("")) and unnamed.signature:
            parse = messages.parse(b"", unnamed.sql, unnamed.parameter_oids)
            if len(parse) <= _MAX_REQUEST_BYTES:
                self._unnamed[parse[5:]] = unnamed
        if (known := self._routes.get(id(plan))) and known.plan() is plan:
            return
        own = [arg for arg in scan.args if isinstance(arg, Arg)]
        spec = scan.spec_with([portal.args[arg.number - 1] for arg in own])
        spec.settings = session.settings.under(spec.settings)
        lookup = Lookup(spec, planned.shards[scan.shard].pool, session.state.shards.tasks)
        is_common = all(
            one.type.oid in BUILT_IN and (one.held.element or one.held).kind is not Kind.OTHER
            for one in signature.columns
        )
        self._routes[id(plan)] = Route(ref(plan), lookup, own, signature, is_common)

    def _adopt(self, settings: SessionSettings) -> bool:
        """Whether what it has learnt still holds."""
        if not (holds := settings == self._settings):
            self._routes.clear()
            self._unnamed.clear()
            self._only, self._attempt = self._runner.settings.only, Attempt(settings=settings)
        self._settings = settings
        return holds

    def _has_time(self) -> bool:
        options = self._runner.session.options
        timeouts = filter(None, (options.timeout, self._runner.settings.statement_timeout))
        return not options.hedge and all(limit >= _LEAST_TIMEOUT_SECONDS for limit in timeouts)


def _only_scan(planned: Planned) -> PlannedScan | None:
    """If its rows are the statement's, and to run it twice does no harm."""
    plan, scan = planned.watchful_plan, planned.watchful_plan.child
    if type(scan) is not PlannedScan or plan.guard or planned.may_write or planned.parsed.explain:
        return None
    is_plain = scan.shard_use.only_reads and not (scan.volatile or scan.first)
    takes_only_arguments = all(type(arg) is Arg for arg in scan.args) and not planned.time_args
    gives_the_columns = [c.type for c in scan.known.columns] == [c.type for c in planned.columns]
    is_there = scan.shard in planned.shards and not (planned.files or planned.empty_searches)
    return scan if is_plain and takes_only_arguments and gives_the_columns and is_there else None


def _arguments(bind: requests.Bind, signature: Signature | None) -> Sequence[object] | None:
    """None unless they can be read without asking a server."""
    if signature is None or len(bind.values) != len(signature.parameters):
        return None
    args = []
    for value, is_binary, of in zip(bind.values, bind.in_binary, signature.parameters, strict=True):
        read = arguments.from_simple_binary if is_binary else arguments.from_text
        if (arg := None if value is None else read(value, of)) is None and value is not None:
            return None
        args.append(arg)
    return signature.used(args)
