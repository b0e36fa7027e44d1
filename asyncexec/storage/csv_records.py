"""From a CSV file's bytes to pieces of whole records, split into fields.

The file is cut here, and Arrow parses one piece at a time. Its own streaming reader reads ahead in
threads, knows no line numbers, and takes a quote that is never closed for a value.
"""

import codecs
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.csv
from numpy.typing import NDArray

from asyncexec.errors import DataError

PIECE_BYTES = 1 << 20
MAX_RECORD_BYTES = 32 << 20

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16's, with which it starts
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_OTHER_FORMATS = {
    b"PK\x03\x04": "a ZIP archive or a workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "compressed with gzip",
    b"PAR1\x15": "a Parquet file",
    b"ARROW1\0": "an Arrow file",
}
_QUOTE, _CR, _LF = b'"\r\n'
_QUOTING_HINT = "A field that holds a quote must be in quotes, with its own quotes doubled."

Offsets = NDArray[np.intp]


def problem(name: str, line: int | None, cause: str, hint: str | None = None) -> DataError:
    where = "" if line is None else f", line {line}"
    return DataError(f'file "{name}"{where}: {cause}', sqlstate="22P04", hint=hint)


def utf8_chunks(
    open_stream: Callable[[], pa.NativeFile], name: str, encoding: str | None
) -> Generator[bytes, None, None]:
    """The file as UTF-8 with no byte-order mark. No chunk ends inside a CRLF."""
    try:
        with open_stream() as stream:
            yield from _decoded(stream, name, encoding)
    except (OSError, EOFError, pa.ArrowInvalid) as error:
        raise DataError(f'file "{name}" could not be read: {error}', sqlstate="58030") from None


def _decoded(stream: pa.NativeFile, name: str, encoding: str | None) -> Iterator[bytes]:
    raw = stream.read(max(PIECE_BYTES, 8))
    for start, what in _OTHER_FORMATS.items():
        if raw.startswith(start):
            raise problem(name, None, f"it is not CSV but {what}")
    codec = next((codec for mark, codec in _MARKS if raw.startswith(mark)), encoding or "utf-8")
    decoder = codecs.getincrementaldecoder(codec)()
    line, held = 1, ""
    while True:
        state = decoder.getstate()
        try:
            text = held + decoder.decode(raw, final=not raw)
        except UnicodeError as error:
            decoder.setstate(state)
            line += _line_ends((held + _decodable(decoder, raw)).encode(errors="replace"))
            shown = codec.removesuffix("-sig").upper()
            if not raw:
                raise problem(
                    name,
                    line,
                    f"it ends inside a {shown} character",
                    "It may be truncated. If it is not, set the option encoding.",
                ) from None
            bad = error.object[error.start : error.end] if hasattr(error, "start") else raw[:2]  # type: ignore[attr-defined]
            raise problem(
                name,
                line,
                f"the bytes 0x{bad.hex()} are not {shown}",
                'Set the option encoding, for example to "cp1252" for a file saved on Windows.',
            ) from None
        # Both wait for what follows: half of a CRLF, and the mark that DOS put at a file's end.
        held = text[-1] if text.endswith(("\r", "\x1a")) else ""
        chunk = (text if not raw and held == "\r" else text.removesuffix(held)).encode()
        if (zero := chunk.find(b"\0")) >= 0:
            raise problem(
                name,
                line + _line_ends(chunk[:zero]),
                "it holds a zero byte, which text cannot",
                'If it is UTF-16 with no byte-order mark, set the option encoding to "utf-16-le".',
            )
        if chunk:
            yield chunk
        if not raw:
            return
        line += _line_ends(chunk)
        raw = stream.read(PIECE_BYTES)


def _decodable(decoder: codecs.IncrementalDecoder, raw: bytes) -> str:
    """The text before the first bad byte."""
    parts, start, step = [], 0, 4096
    while start < len(raw) and step:
        state = decoder.getstate()
        try:
            parts.append(decoder.decode(raw[start : start + step]))
            start += step
        except UnicodeError:
            decoder.setstate(state)
            step //= 2
    return "".join(parts)


def _line_ends(data: bytes) -> int:
    return len(_line_end_offsets(data))


def _line_end_offsets(data: bytes) -> Offsets:
    codes = np.frombuffer(data, np.uint8)
    ends = codes == _LF
    if b"\r" in data:
        returns = codes == _CR
        returns[:-1] &= ~ends[1:]
        ends |= returns
    return np.flatnonzero(ends)


def from_line(chunks: Iterable[bytes], line: int) -> Iterator[bytes]:
    skip = line - 1
    for chunk in chunks:
        if not skip:
            yield chunk
        elif len(ends := _line_end_offsets(chunk)) < skip:
            skip -= len(ends)
        else:
            rest, skip = chunk[ends[skip - 1] + 1 :], 0
            if rest:
                yield rest


@dataclass(frozen=True)
class Piece:
    """Whole records, none of them blank, and the line on which each starts."""

    data: bytes
    lines: Offsets
    cut_short: bool  # its last record ends the file, with no line end


def pieces(chunks: Iterable[bytes], name: str, delimiter: str, line: int) -> Iterator[Piece]:
    """`line` is that on which the chunks start."""
    data, scan_at = b"", 0
    for chunk in chain(chunks, [b""]):
        last = not chunk
        data += chunk
        if not data or (len(data) < scan_at and not last):
            continue
        cut_short = last and data[-1] not in (_CR, _LF)
        if cut_short:
            data += b"\n"
        # A line that is not whole yet could not be judged.
        whole = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        lines, quotes = _quoted_fields(data[:whole], name, delimiter, line)
        data = lines + data[whole:]
        line_ends = _line_end_offsets(lines)
        closing = np.flatnonzero(np.searchsorted(quotes, line_ends) % 2 == 0)
        if len(closing):
            ends = line_ends[closing] + 1
            starts_on = line + np.concatenate([[0], closing[:-1] + 1])
            records, kept = _without_blanks(data[: ends[-1]], ends, delimiter)
            if records:
                yield Piece(records, starts_on[kept], cut_short)
            data = data[ends[-1] :]
            line += int(closing[-1]) + 1
        if last and data:
            raise problem(
                name, line, "a quote is never closed", f"It may be truncated. {_QUOTING_HINT}"
            )
        if len(data) > MAX_RECORD_BYTES:
            raise problem(
                name,
                line,
                f"a row is longer than {MAX_RECORD_BYTES >> 20} MB, or a quote is never closed",
            )
        scan_at = min(2 * len(data), MAX_RECORD_BYTES)  # or a long record would take square time


def _quoted_fields(data: bytes, name: str, delimiter: str, line: int) -> tuple[bytes, Offsets]:
    """The data with no spaces around quoted fields, and the quotes that open and close in turn."""
    if b'"' not in data:
        return data, np.empty(0, np.intp)
    codes = np.frombuffer(data, np.uint8)
    quotes = np.flatnonzero(codes == _QUOTE)
    borders = _among(b'"\r\n' + delimiter.encode())
    # The data ends with a line end, so index -1 serves for a quote at its start.
    if borders[codes[quotes[::2] - 1]].all() and borders[codes[quotes[1::2] + 1]].all():
        return data, quotes

    # Some quote is a plain character, as in `5" disk`, so only a scan can tell which count.
    border = re.escape(delimiter.encode()) + rb"\r\n"
    spaces = b"" if delimiter == " " else b" *+"
    field = rb'(?<![^%b])%b("(?:[^"]++|"")*+(")?)%b([^%b])?' % (border, spaces, spaces, border)
    parts, offsets, done, size = [], [], 0, 0
    for found in re.finditer(field, data):
        if found[3]:
            raise problem(
                name,
                line + _line_ends(data[: found.start()]),
                "a quote is not closed at the end of its field",
                _QUOTING_HINT,
            )
        parts += [data[done : found.start()], found[1]]
        size += found.start() - done
        offsets.append(size)
        size += len(found[1])
        if found[2]:
            offsets.append(size - 1)
        done = found.end()
    return b"".join([*parts, data[done:]]), np.array(offsets, np.intp)


def _without_blanks(
    data: bytes, ends: Offsets, delimiter: str
) -> tuple[bytes, NDArray[np.bool_] | slice]:
    codes = np.frombuffer(data, np.uint8)
    starts = np.concatenate([[0], ends[:-1]])
    filling = ~_among(b" \t\r\n" + delimiter.encode())
    if filling[codes[starts]].all():
        return data, slice(None)
    kept = np.logical_or.reduceat(filling[codes], starts)
    return codes[np.repeat(kept, ends - starts)].tobytes(), kept


def _among(characters: bytes) -> NDArray[np.bool_]:
    table = np.zeros(256, np.bool_)
    table[list(characters)] = True
    return table


def fields(
    piece: Piece, name: str, delimiter: str, null: str | None, width: int, wanted: Sequence[int]
) -> list[pa.Array]:
    """The piece's columns at these positions, as text."""
    ragged = []

    def refuse(row: pa.csv.InvalidRow) -> str:
        ragged.append(row)
        return "error"

    names = [str(position) for position in wanted]
    try:
        table = pa.csv.read_csv(
            pa.BufferReader(piece.data),
            pa.csv.ReadOptions(
                column_names=[str(position) for position in range(width)],
                use_threads=False,
                block_size=len(piece.data) + 1,
            ),
            pa.csv.ParseOptions(
                delimiter=delimiter, newlines_in_values=True, invalid_row_handler=refuse
            ),
            pa.csv.ConvertOptions(
                include_columns=names,
                column_types=dict.fromkeys(names, pa.string()),
                null_values=["", null or ""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
                check_utf8=False,
            ),
        )
    except pa.ArrowInvalid as error:
        if not ragged:
            raise problem(name, None, str(error)) from None
        number, count = ragged[0].number, ragged[0].actual_columns
        if piece.cut_short and number == len(piece.lines) and count < width:
            hint = "It is the last row, so the file may be truncated."
        else:
            hint = (
                f"A field that holds {delimiter!r} must be in quotes. If the delimiter or the "
                "header's line was mistaken, set the option delimiter or header."
            )
        cause = f"the row has {count} field{'s' * (count != 1)} where {width} "
        cause += "is expected" if width == 1 else "are expected"
        raise problem(name, int(piece.lines[number - 1]), cause, hint) from None
    return [column.combine_chunks() for column in table.columns]
