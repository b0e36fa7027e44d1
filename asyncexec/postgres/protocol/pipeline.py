"""One round trip: statements written together, and their replies."""

import asyncio
import re
from collections.abc import Callable, Sequence
from operator import attrgetter
from time import perf_counter
from typing import Any, NamedTuple, Protocol

from asyncexec.postgres.codec.decoder import skip_rows
from asyncexec.postgres.codec.decoder.contract import CorruptData
from asyncexec.postgres.codec.rope import Payload, Rope
from asyncexec.postgres.protocol import messages

_PAYLOAD = attrgetter("payload")

# Takes a NoticeResponse, and whether it came as the statement was parsed or planned.
OnNotice = Callable[[bytes, bool], None]


class RowSink(Protocol):
    """Takes the rows of a user's statement."""

    described: bool

    @property
    def wants_pause(self) -> bool:
        """Whether the connection should stop reading."""

    def describe(self, fields: tuple[messages.Field, ...]) -> None: ...

    def feed(self, data: bytes, offset: int) -> int: ...

    def linger(self) -> None:
        """No more rows have come for now, and the request goes on."""


class Step:
    """Messages whose replies end as one statement's do. Without a sink, rows are kept as text."""

    __slots__ = ("payload", "rows", "sink", "tag")

    # Any ParseComplete, BindComplete and CloseComplete; and the CommandComplete, with its tag.
    completion = re.compile(rb"(?:[123]\0\0\0\x04)*(?:C\0\0\0.([^\0]*)\0)?", re.DOTALL)
    read_row: Callable[[bytes], list[Any]] = staticmethod(messages.read_text_row)

    def __init__(self, payload: Payload, sink: RowSink | None = None) -> None:
        self.payload = payload
        self.sink = sink
        self.rows: list[list[Any]] = []
        self.tag: bytes | None = None  # None while the portal has more rows


class BytesStep(Step):
    """Keeps its rows' values as they come, in either format."""

    __slots__ = ()

    read_row = staticmethod(messages.read_row)


class DescribeStep(Step):
    """Prepares a statement. `fields` is None if it returns no rows."""

    def __init__(self, name: bytes, sql: str, parameter_oids: Sequence[int]) -> None:
        super().__init__(
            messages.close_statement(name)
            + messages.parse(name, sql, parameter_oids)
            + messages.describe_statement(name)
        )
        self.parameter_oids: tuple[int, ...] = ()
        self.fields: tuple[messages.Field, ...] | None = None


class BindStep(Step):
    """Opens a portal, which a later step executes. It ends with the server's BindComplete."""

    __slots__ = ()

    completion = re.compile(rb"(?:[13]\0\0\0\x04)*(?:2\0\0\0\x04())?")


class ServerError(NamedTuple):
    """An ErrorResponse, and the step that it ended."""

    fields: dict[str, str]
    step: Step | None

    @property
    def sqlstate(self) -> str:
        return self.fields.get("C", "XX000")


class PipelinedRequest:
    """Steps that are written together, with one Sync, and answered in one round trip.

    `done` resolves once the server is ready for the next request, or the connection is lost.
    """

    on_notice: OnNotice | None = None

    def __init__(
        self, steps: Sequence[Step], on_done: Callable[["PipelinedRequest"], None]
    ) -> None:
        self.steps = steps
        self.done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.finished = False
        self.error: ServerError | None = None
        self.lost: BaseException | None = None  # why the connection ended first
        self.unreplicated = False  # the server gave up its wait for a synchronous standby
        self.sink_error: Exception | None = None
        self.ignored = False  # its rows are read and thrown away
        self.doomed = False  # it was sent behind a request that failed, and fails for that reason
        self.transaction_status = b"I"
        self.bytes_received = self.bytes_sent = 0
        self.sent_at = self.started_at = self.finished_at = self.paused_seconds = 0.0
        self.first_row_at = 0.0
        self._on_done = on_done
        self._position = 0
        self._fed: RowSink | None = None

    @property
    def payload(self) -> Payload:
        payloads = [*map(_PAYLOAD, self.steps), messages.SYNC]
        return Rope.of(payloads) if Rope in map(type, payloads) else b"".join(payloads)

    @property
    def wants_pause(self) -> bool:
        if self.ignored or self._position >= len(self.steps):
            return False
        sink = self.steps[self._position].sink
        return sink is not None and sink.wants_pause

    def receive_rows(self, data: bytes, offset: int) -> int:
        if self.ignored:
            end = skip_rows(data, offset)
        elif (sink := self._step().sink) is None:
            return offset
        else:
            if self._fed is None:
                self.first_row_at = perf_counter()
            self._fed = sink
            try:
                end = sink.feed(data, offset)
            except Exception as error:
                self.reject(error)
                end = skip_rows(data, offset)
        self.bytes_received += end - offset
        return end

    def receive_completions(self, data: bytes, offset: int) -> int:
        """Most replies only say that something is done, so a run of those is read in one go."""
        end = offset
        for step in self.steps[self._position :]:
            found = step.completion.match(data, end)
            assert found is not None
            end, step.tag = found.end(), found[1]
            if step.tag is None:
                break
            self._position += 1
        self.bytes_received += end - offset
        return end

    def receive(self, kind: int, body: bytes) -> None:
        if kind == messages.ERROR:
            at = self.steps[self._position] if self._position < len(self.steps) else None
            self.error = ServerError(messages.read_error(body), at)
            return
        step = self._step()
        if kind == messages.EMPTY_QUERY:
            step.tag = b""
            self._position += 1
        elif kind == messages.PORTAL_SUSPENDED:
            self._position += 1
        elif kind == messages.DATA_ROW and step.sink is None:
            step.rows.append(step.read_row(body))
        elif kind == messages.PARAMETER_DESCRIPTION and isinstance(step, DescribeStep):
            step.parameter_oids = messages.read_parameter_description(body)
        elif kind in (messages.ROW_DESCRIPTION, messages.NO_DATA):
            self._describe(step, messages.read_row_description(body) if body else None)
        else:
            raise CorruptData(f"an unexpected message of kind {chr(kind)!r}")

    def receive_notice(self, body: bytes) -> None:
        if self.on_notice is not None and not self.ignored:
            step = self.steps[self._position] if self._position < len(self.steps) else None
            self.on_notice(body, isinstance(step, BindStep | DescribeStep))

    def await_more(self) -> None:
        if self._fed is not None and not self.ignored:
            self._fed.linger()

    def reject(self, error: Exception) -> None:
        """End the request for whoever awaits it, though the server has not finished."""
        self.sink_error = error
        self.ignored = True
        self._resolve()

    def check_complete(self) -> None:
        if self.error is None and self._position != len(self.steps):
            raise CorruptData("a result that ends early")

    def finish(self, transaction_status: bytes) -> None:
        self.finished = True
        self.transaction_status = transaction_status
        self._on_done(self)
        self._resolve()

    def _resolve(self) -> None:
        if not self.done.done():
            self.done.set_result(None)

    def _step(self) -> Step:
        if self._position >= len(self.steps):
            raise CorruptData("a reply to nothing")
        return self.steps[self._position]

    def _describe(self, step: Step, fields: tuple[messages.Field, ...] | None) -> None:
        if isinstance(step, DescribeStep):
            step.fields = fields
            self._position += 1
        elif step.sink is not None and not self.ignored:
            try:
                step.sink.describe(fields or ())
            except Exception as error:
                self.reject(error)
