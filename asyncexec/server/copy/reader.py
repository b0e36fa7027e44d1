"""Cuts the data of a COPY into columns, wherever its messages happen to end."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from asyncexec.errors import DataError, Error, ResourceError
from asyncexec.server.copy import lines
from asyncexec.server.copy.lines.dialect import BINARY_HEADER, Ending, Split
from asyncexec.server.copy.statement import Copy
from asyncexec.server.wire.encodings import decoded

_PIECE_BYTES = 256 << 10
_SIGNATURE_BYTES = 11
_COMPLAINTS = {
    Ending.STRAY_RETURN: "literal carriage return found in data",
    Ending.STRAY_NEWLINE: "literal newline found in data",
    Ending.STRAY_MARKER: "end-of-copy marker corrupt",
    Ending.OPEN_QUOTE: "unterminated CSV quoted field",
    Ending.BAD_SIZE: "invalid field size",
    Ending.CUT_SHORT: "unexpected EOF in COPY data",
}


class RowReader:
    """Holds a piece of the data, or one row if that is longer."""

    def __init__(self, copy: Copy, names: Sequence[str], max_row_bytes: int) -> None:
        self._copy = copy
        self._names = names
        self._max_row_bytes = max_row_bytes
        never, also = (copy.forced(option, names) for option in ("force_not_null", "force_null"))
        # For each column, by a field's `Mark`, whether it is NULL.
        self._is_null = [np.array([False, not a, b]) for a, b in zip(never, also, strict=True)]
        self._data = bytearray()
        self._wanted = _PIECE_BYTES
        self._newline = b""  # that of the first line, which all must have
        self._lines = 0
        self._awaits_header = copy.header or copy.dialect.binary
        self._has_ended = False

    @property
    def is_full(self) -> bool:
        return len(self._data) >= self._wanted

    def add(self, data: bytes) -> None:
        copy = self._copy
        if copy.codec != "utf-8" and not copy.dialect.binary:
            try:
                data = data.decode(copy.codec).encode()
            except UnicodeDecodeError as error:
                message = f"the byte {data[error.start]:#04x} has no equivalent in UTF8"
                raise DataError(message, sqlstate="22P05") from None
        self._data += data

    def take(self, *, is_last: bool) -> list[pa.Array]:
        """The columns of the rows that are whole, as strings or in binary; none for no rows."""
        dialect, data = self._copy.dialect, self._data
        if self._has_ended or (dialect.binary and not self._skip_binary_header(is_last)):
            self._wait_for_more()
            return []
        split = lines.split(bytes(data), dialect, self._newline, is_last)
        del data[: split.consumed]
        self._newline, self._has_ended = split.newline, split.ending == Ending.MARKER
        columns = self._columns(split, is_last)
        if split.ending in _COMPLAINTS:
            raise self._bad(_COMPLAINTS[Ending(split.ending)])
        self._wait_for_more()
        return columns

    def _wait_for_more(self) -> None:
        if self._has_ended and self._data:
            if self._copy.dialect.binary:
                raise self._bad("received copy data after EOF marker")
            self._data.clear()
        if (held := len(self._data)) > self._max_row_bytes:
            message = f"a row of COPY can take at most {self._max_row_bytes} bytes"
            raise ResourceError(message, sqlstate="54000")
        # A long row is searched for its end only each time that it has doubled.
        self._wanted = max(_PIECE_BYTES, min(2 * held, self._max_row_bytes + 1), held + 1)

    def _skip_binary_header(self, is_last: bool) -> bool:
        data, size = self._data, len(BINARY_HEADER)
        if self._awaits_header:
            if not data.startswith(BINARY_HEADER[:_SIGNATURE_BYTES]):
                raise self._bad("COPY file signature not recognized")
            if any(data[_SIGNATURE_BYTES : _SIGNATURE_BYTES + 2]):
                raise self._bad("unrecognized critical flags in COPY file header")
            size += int.from_bytes(data[size - 4 : size])
            if len(data) >= size:
                del data[:size]
                self._awaits_header = False
            elif is_last:
                raise self._bad("invalid COPY file header")
        return not self._awaits_header

    def _columns(self, split: Split, is_last: bool) -> list[pa.Array]:
        widths, marks = np.frombuffer(split.widths, np.int32), np.frombuffer(split.marks, np.uint8)
        buffers = [None, pa.py_buffer(split.offsets), pa.py_buffer(split.values)]
        fields, first = pa.Array.from_buffers(pa.binary(), len(marks), buffers), 0
        if self._awaits_header and (len(widths) or is_last):
            first, widths = int(widths[:1].sum()), widths[1:]
            self._check_header(fields[:first].to_pylist())
            self._awaits_header, self._lines = False, 1
        width = len(self._names)
        if len(wrong := np.flatnonzero(widths != width)):
            self._lines += int(wrong[0])
            if (found := widths[wrong[0]]) > width:
                raise self._bad("extra data after last expected column")
            raise self._bad(f'missing data for column "{self._names[found]}"')
        self._lines += len(widths)
        if not len(widths):
            return []
        if not self._copy.dialect.binary:
            fields = _as_text(fields)
        places = (np.arange(first + n, len(marks), width) for n in range(width))
        return [
            fields.take(pa.array(own, mask=is_null[marks[own]]))
            for own, is_null in zip(places, self._is_null, strict=True)
        ]

    def _check_header(self, found: list[bytes]) -> None:
        if self._copy.header_must_match and found != [name.encode() for name in self._names]:
            raise self._bad(f"the header line does not name the columns {', '.join(self._names)}")

    def _bad(self, message: str) -> Error:
        context = f"COPY {self._copy.table[-1]}, line {self._lines + 1}"
        return DataError(message, sqlstate="22P04", context=context)


def _as_text(fields: pa.Array) -> pa.Array:
    try:
        return fields.cast(pa.string())
    except pa.ArrowInvalid:
        return pa.array(map(decoded, fields.to_pylist()), pa.string())  # which names the byte
