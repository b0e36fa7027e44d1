"""Cuts a byte stream into messages, wherever the network cut it."""

import struct
from typing import Protocol

from asyncexec.postgres.decoder.contract import CorruptData
from asyncexec.postgres.messages import DATA_ROW

_HEADER_BYTES = 5
_MAX_MESSAGE_BYTES = (1 << 30) + 1024
_read_length = struct.Struct("!xI").unpack_from


class Receiver(Protocol):
    def receive_rows(self, data: bytes, offset: int) -> int:
        """Take any number of whole DataRows in bulk, and return the offset after them."""

    def receive(self, kind: int, body: bytes) -> None: ...


class Framer:
    """Copies only the one message that straddles two chunks."""

    def __init__(self, receiver: Receiver) -> None:
        self._receiver = receiver
        self._partial = bytearray()

    def feed(self, data: bytes) -> None:
        offset = self._complete_partial(data) if self._partial else 0
        offset = self._dispatch(data, offset)
        if offset < len(data):
            self._partial += memoryview(data)[offset:]

    def _complete_partial(self, data: bytes) -> int:
        partial = self._partial
        offset = min(max(_HEADER_BYTES - len(partial), 0), len(data))
        partial += data[:offset]
        if len(partial) < _HEADER_BYTES:
            return offset
        missing = _message_size(partial, 0) - len(partial)
        partial += memoryview(data)[offset : offset + missing]
        if offset + missing > len(data):
            return len(data)
        message = bytes(partial)
        partial.clear()
        self._dispatch(message, 0)
        return offset + missing

    def _dispatch(self, data: bytes, offset: int) -> int:
        receiver = self._receiver
        length = len(data)
        last_header = length - _HEADER_BYTES
        while offset <= last_header:
            kind = data[offset]
            if kind == DATA_ROW and (after := receiver.receive_rows(data, offset)) > offset:
                offset = after
                continue
            end = offset + _message_size(data, offset)
            if end > length:
                break
            receiver.receive(kind, data[offset + _HEADER_BYTES : end])
            offset = end
        return offset


def _message_size(data: bytes | bytearray, offset: int) -> int:
    size: int = _read_length(data, offset)[0] + 1
    if not _HEADER_BYTES <= size <= _MAX_MESSAGE_BYTES:
        raise CorruptData("a wrong length")
    return size
