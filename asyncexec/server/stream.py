"""A client's socket, as messages. Neither direction buffers without bound."""

from __future__ import annotations

import asyncio
import ssl
import struct
from collections.abc import Callable
from typing import cast

from asyncexec.errors import Error
from asyncexec.server.requests import ProtocolViolation
from asyncexec.server.sockets import spelled

# The most that is read ahead of the message in hand, and that is kept back from being written.
_READ_AHEAD_BYTES = 256 << 10
_WRITE_BYTES = 64 << 10
_read_header = struct.Struct("!Bi").unpack_from


class Hangup(Exception):
    """The connection is over. `error` says why, unless the client itself has gone.

    It is no `Error`, because nothing that handles a statement's failure may go on after it.
    """

    def __init__(self, error: Error | None = None) -> None:
        super().__init__(error)
        self.error = error


class ClientStream(asyncio.Protocol):
    """One task receives its messages, and sends the replies.

    Replies are kept until the task flushes them or waits for the client.
    """

    def __init__(
        self, on_open: Callable[[ClientStream], None], max_message_bytes: int, stall_timeout: float
    ) -> None:
        self.max_message_bytes = max_message_bytes
        self.on_lost: Callable[[], None] | None = None
        #: It is offered what comes while the task waits. If it takes that, the stream is on hold
        #: until it has called `answer` or `put_back`.
        self.relay: Callable[[bytes], bool] | None = None
        self._is_lost = self._is_on_hold = False
        self._on_open = on_open
        self._stall_timeout = stall_timeout
        self._input = bytearray()
        self._wanted = 0
        self._output: list[bytes | memoryview] = []
        self._output_bytes = 0
        self._reading = self._writing = True
        self._waiter: asyncio.Future[None] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._layers = [self.transport]  # TLS has a buffer of its own
        self.peer = spelled(*(transport.get_extra_info("peername") or ("unknown", 0))[:2])
        self._on_open(self)

    def data_received(self, data: bytes) -> None:
        if self.relay is not None and self._writing and not (self._input or self._is_on_hold):
            if self.relay(data):
                self._is_on_hold = True
                return
        self._input += data
        if len(self._input) >= self._wanted:
            self._wake()
            if len(self._input) >= self._wanted + _READ_AHEAD_BYTES and self._reading:
                self._reading = False
                self.transport.pause_reading()

    def eof_received(self) -> bool:
        """It may still read the replies to what it has sent, unless there is TLS."""
        self.connection_lost(None)
        return self.transport.get_extra_info("sslcontext") is None

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_lost = True
        self._wake()
        if (on_lost := self.on_lost) is not None:
            self.on_lost = None
            on_lost()

    def pause_writing(self) -> None:
        self._writing = False

    def resume_writing(self) -> None:
        self._writing = True
        self._wake()

    async def receive(self, timeout: float | None = None) -> tuple[int, bytes]:
        """The next message's kind and body. Raises TimeoutError if none has begun in time."""
        if not self._input:
            await self._fill(1, timeout)
        if len(self._input) < 5:
            await self._fill_in_time(5)
        kind, size = _read_header(self._input)
        if not 4 <= size <= self.max_message_bytes:
            raise Hangup(_bad_length(size, self.max_message_bytes))
        if len(self._input) <= size:
            await self._fill_in_time(size + 1)
        return kind, self._take(5, size + 1)

    async def receive_unmarked(self, max_bytes: int) -> bytes:
        """The body of a first message, which has no kind."""
        await self._fill(4, None)
        if not 8 <= (size := int.from_bytes(self._input[:4])) <= max_bytes:
            raise Hangup(ProtocolViolation("invalid length of startup packet"))
        await self._fill(size, None)
        return self._take(4, size)

    async def next_kind(self) -> int:
        """That of the next message, which stays unread. It waits for one, without flushing."""
        while not self._input:
            await self._wait_in_time()
        return self._input[0]

    @property
    def has_input(self) -> bool:
        return bool(self._input)

    @property
    def has_unsent(self) -> bool:
        """Whether closing would cut its replies short, since the client has yet to read them."""
        return any(transport.get_write_buffer_size() for transport in self._layers)

    def send(self, data: bytes | memoryview) -> None:
        self._output.append(data)
        self._output_bytes += len(data)

    def flush(self) -> None:
        output, self._output, self._output_bytes = self._output, [], 0
        if output and not self.transport.is_closing():
            self.transport.write(output[0] if len(output) == 1 else b"".join(output))

    def answer(self, replies: bytes) -> None:
        self._is_on_hold = False
        if not self.transport.is_closing():
            self.transport.write(replies)
        if self._input or self._is_lost:
            self._wake()

    def put_back(self, request: bytes) -> None:
        self._is_on_hold = False
        self._input[:0] = request
        self._wake()

    async def drain(self) -> None:
        """Call it after sending much. It waits while the client is behind with reading."""
        if self._output_bytes >= _WRITE_BYTES:
            self.flush()
            if self.transport.is_closing():
                raise Hangup
        while not self._writing:
            await self._wait_in_time()

    async def start_tls(self, context: ssl.SSLContext) -> None:
        # What came before the handshake could have been put there by anyone on the way.
        if self._input:
            raise Hangup(ProtocolViolation("received unencrypted data after SSL request"))
        self.send(b"S")
        self.flush()
        try:
            loop = asyncio.get_running_loop()
            secured = await loop.start_tls(self.transport, self, context, server_side=True)
        except OSError:
            raise Hangup from None
        if secured is None:
            raise Hangup
        self.transport = secured
        self._layers.append(secured)

    def close(self) -> None:
        self.on_lost = self.relay = None
        self.flush()
        # A client that reads nothing would keep the socket, and all that waits for it.
        if self.has_unsent:
            self.transport.abort()
        else:
            self.transport.close()

    def _take(self, start: int, end: int) -> bytes:
        with memoryview(self._input) as view:
            body = bytes(view[start:end])
        del self._input[:end]
        self._wanted = 0
        return body

    async def _fill(self, size: int, timeout: float | None) -> None:
        self.flush()
        self._wanted = size
        while len(self._input) < size:
            await self._wait(timeout)

    async def _fill_in_time(self, size: int) -> None:
        try:
            await self._fill(size, self._stall_timeout)
        except TimeoutError:
            raise self._stalled() from None

    async def _wait_in_time(self) -> None:
        try:
            await self._wait(self._stall_timeout)
        except TimeoutError:
            raise self._stalled() from None

    async def _wait(self, timeout: float | None) -> None:
        if self._is_lost:
            raise Hangup
        if not self._reading and len(self._input) < self._wanted + _READ_AHEAD_BYTES:
            self._reading = True
            self.transport.resume_reading()
        self._waiter = asyncio.get_running_loop().create_future()
        if timeout is None:
            await self._waiter
        else:
            async with asyncio.timeout(timeout):
                await self._waiter

    def _wake(self) -> None:
        if self._waiter is not None and not (self._waiter.done() or self._is_on_hold):
            self._waiter.set_result(None)

    def _stalled(self) -> Hangup:
        message = f"terminating connection because it stalled for {self._stall_timeout:g} s"
        return Hangup(Error(message, sqlstate="57P05"))


def _bad_length(size: int, limit: int) -> Error:
    if size < 4:
        return ProtocolViolation("invalid message length")
    return Error(f"a message of {size} bytes is over the limit of {limit}", sqlstate="54000")
