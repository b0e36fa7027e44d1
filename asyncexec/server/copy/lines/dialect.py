"""What both implementations take and give."""

from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

BINARY_HEADER, BINARY_TRAILER = b"PGCOPY\n\xff\r\n\0" + bytes(8), b"\xff\xff"


class Dialect(NamedTuple):
    """Text, unless it is one of the other two."""

    binary: bool
    csv: bool
    delimiter: int
    quote: int
    escape: int
    null: bytes

    def announced(self, width: int) -> bytes:
        """The body of CopyInResponse or CopyOutResponse."""
        return bytes([self.binary]) + width.to_bytes(2) + self.binary.to_bytes(2) * width


class Mark(IntEnum):
    """Whether a field is the dialect's `null`."""

    VALUE, NULL, QUOTED_NULL = range(3)


class Ending(IntEnum):
    """What follows the last whole row. All but the first two are mistakes."""

    MORE, MARKER, STRAY_RETURN, STRAY_NEWLINE, STRAY_MARKER, OPEN_QUOTE, BAD_SIZE, CUT_SHORT = (
        range(8)
    )


class Split(NamedTuple):
    """The fields of some whole rows, one after another."""

    consumed: int
    ending: int
    newline: bytes
    values: bytes
    offsets: bytes  # into `values`, as Arrow has them
    marks: bytes
    widths: bytes  # each row's number of fields, as int32


def bodies(messages: bytes) -> Iterator[bytes]:
    start = 0
    while start < len(messages):
        end = start + 1 + int.from_bytes(messages[start + 1 : start + 5])
        yield messages[start + 5 : end]
        start = end
