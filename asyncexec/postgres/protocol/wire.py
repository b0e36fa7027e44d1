"""The reader of a connection: it gives each reply to the request that asked for it."""

import asyncio
import struct
from collections.abc import Callable
from time import perf_counter

from asyncexec.postgres.codec.decoder.contract import CorruptData
from asyncexec.postgres.protocol import messages
from asyncexec.postgres.protocol.framing import Framer
from asyncexec.postgres.protocol.lock import ConnectionLock
from asyncexec.postgres.protocol.messages import READY, UNREMARKABLE
from asyncexec.postgres.protocol.outbox import Outbox
from asyncexec.postgres.protocol.pipeline import PipelinedRequest
from asyncexec.runtime.tasks import Signal

_TERMINATE = b"X\0\0\0\4"
_NOTICE = ord("N")
# The routine that warns of a cancelled wait for a standby. Its message may be in any language.
_GAVE_UP_ON_STANDBY = b"\0RSyncRepWaitForLSN\0"


class Wire(asyncio.Protocol):
    """Writes each request at once, and gives what the server sends to the holder of `lock`."""

    def __init__(
        self,
        transport: asyncio.Transport,
        on_lost: Callable[[Exception | None], None],
        round_trip_seconds: float,
    ) -> None:
        self.lock = ConnectionLock()
        self.lost: BaseException | None = None
        self.tap: Callable[[bytes], None] | None = None  # of a lookup, which reads for itself
        self.round_trip_seconds = round_trip_seconds  # the least seen
        self.progressed = Signal()  # a request ended
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._transport = transport
        self.outbox = Outbox(transport, self.abort)
        self._on_lost = on_lost
        self._framer = Framer(self)
        self._paused_at: float | None = None
        self._heard_at = 0.0

    @property
    def peer(self) -> object:
        return self._transport.get_extra_info("peername")

    @property
    def is_open(self) -> bool:
        return self.lost is None and not self._transport.is_closing()

    @property
    def silent_seconds(self) -> float:
        """For how long it has been listening for a reply and has heard nothing."""
        if not self.lock or self._paused_at is not None:
            return 0.0
        return perf_counter() - max(self._heard_at, self.lock[0].started_at)

    def say_goodbye(self) -> None:
        """Ask the server to close the connection, which it does as its backend ends."""
        if self.is_open:
            self.outbox.write(_TERMINATE)

    def send(self, request: PipelinedRequest, preface: bytes = b"") -> None:
        request.sent_at = request.started_at = perf_counter()
        self.lock.append(request)
        if self.lost is not None or self._transport.is_closing():
            self.abort(self.lost or ConnectionResetError("the connection is closed"))
            return
        data = preface + request.payload
        request.bytes_sent = len(data)
        self.outbox.write(data)
        if self._paused_at is not None:
            self.throttle()

    def throttle(self) -> None:
        """Stop or resume reading, as the lock's holder now wishes."""
        pause = self.lock[0].wants_pause if self.lock else False
        if pause == (self._paused_at is not None):
            return
        if self.lost is not None or self._transport.is_closing():
            return
        if self._paused_at is None:
            self._paused_at = perf_counter()
            self._transport.pause_reading()
        else:
            if self.lock:
                self.lock[0].paused_seconds += perf_counter() - self._paused_at
            self._paused_at, self._heard_at = None, perf_counter()
            self._transport.resume_reading()

    def abort(self, cause: BaseException) -> None:
        """Drop the connection. No request on it can pass for complete."""
        if self.lost is None:
            self.lost = cause
            self.outbox.discard()
            self._transport.abort()
        while self.lock:
            request = self.lock.popleft()
            request.lost = self.lost
            request.finished_at = perf_counter()
            request.finish(b"?")
        self.progressed.notify()

    def pause_writing(self) -> None:
        self.outbox.pause()

    def resume_writing(self) -> None:
        self._heard_at = perf_counter()  # a server that takes a long request is not silent
        self.outbox.resume()

    def data_received(self, data: bytes) -> None:
        if self.tap is not None:
            self.tap(data)
            return
        self._heard_at = perf_counter()
        try:
            self._framer.feed(data)
        except (CorruptData, struct.error, ValueError) as error:
            self.abort(ConnectionError(f"the server sent corrupt data: {error}"))
        if self.lock:
            self.lock[0].await_more()
        self.throttle()

    def connection_lost(self, exc: Exception | None) -> None:
        self.abort(exc or ConnectionResetError("the server closed the connection"))
        self._on_lost(exc)
        if not self.closed.done():
            self.closed.set_result(None)

    def receive_rows(self, data: bytes, offset: int) -> int:
        return self.lock[0].receive_rows(data, offset) if self.lock else offset

    def receive_completions(self, data: bytes, offset: int) -> int:
        return self.lock[0].receive_completions(data, offset) if self.lock else offset

    def receive(self, kind: int, body: bytes) -> None:
        if not self.lock:
            if kind not in UNREMARKABLE:
                # An idle connection hears only that its backend is going away.
                self.abort(ConnectionResetError(messages.read_error(body).get("M", "no reason")))
            return
        request = self.lock[0]
        request.bytes_received += len(body) + 5
        if kind not in UNREMARKABLE:
            if kind == READY:
                self._finish_first(body)
            else:
                request.receive(kind, body)
        elif kind == _NOTICE:
            request.unreplicated |= _GAVE_UP_ON_STANDBY in body
            request.receive_notice(body)

    def _finish_first(self, transaction_status: bytes) -> None:
        request = self.lock[0]
        request.check_complete()
        self.lock.popleft()
        request.finished_at = now = perf_counter()
        self.round_trip_seconds = min(self.round_trip_seconds, now - request.sent_at)
        if self.lock:
            self.lock[0].started_at = now
        request.finish(transaction_status)
        self.progressed.notify()
