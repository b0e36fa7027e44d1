# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
# cython: binding=False
"""COPY's formats. `plain.py` is its twin, and says what it gives."""

cimport cython
from libc.stdint cimport INT32_MAX, int32_t, uint8_t
from libc.string cimport memcmp

from asyncexec.server.wire.encoder.output cimport *

from asyncexec.server.copy.lines.dialect import Split

cdef enum:  # as `Mark`
    VALUE, IS_NULL, QUOTED_NULL

cdef enum:  # as `Ending`, and one for a row or a field that is whole
    MORE, MARKER, STRAY_RETURN, STRAY_NEWLINE, STRAY_MARKER, OPEN_QUOTE, BAD_SIZE, CUT_SHORT, WHOLE

cdef enum:
    ANY_NEWLINE, LF, CR, CRLF

cdef tuple NEWLINES = (b"", b"\n", b"\r", b"\r\n")
cdef const char *LETTERS = b"btnvfr"  # for the bytes from 8 on


@cython.final
cdef class Format:
    cdef bint binary, csv
    cdef uint8_t delimiter, quote, escape
    cdef bytes null

    def __cinit__(self, dialect):
        self.binary, self.csv, self.delimiter, self.quote, self.escape, self.null = dialect

    cdef inline bint is_null(self, const uint8_t *text, Py_ssize_t size) noexcept:
        return size == len(self.null) and not memcmp(text, <const char *>self.null, size)

    cdef inline bint ends_a_field(self, uint8_t byte) noexcept:
        return byte == self.delimiter or byte == c'\n' or byte == c'\r'

    cdef inline uint8_t *write_text(self, uint8_t *to, const uint8_t *text, int size) noexcept:
        cdef uint8_t byte
        cdef int at
        for at in range(size):
            byte = text[at]
            if 8 <= byte <= 13:
                to, byte = put(to, c'\\'), LETTERS[byte - 8]
            elif byte == c'\\' or byte == self.delimiter:
                to = put(to, c'\\')
            to = put(to, byte)
        return to

    cdef inline uint8_t *write_csv(
        self, uint8_t *to, const uint8_t *text, int size, bint forced
    ) noexcept:
        cdef int at
        forced |= self.is_null(text, size)
        for at in range(size):
            forced |= text[at] == self.quote or self.ends_a_field(text[at])
        if not forced:
            return put_text(to, <const char *>text, size)
        to = put(to, self.quote)
        for at in range(size):
            if text[at] == self.quote or text[at] == self.escape:
                to = put(to, self.escape)
            to = put(to, text[at])
        return put(to, self.quote)


cdef inline bint is_marker(const uint8_t *text) noexcept:
    return text[0] == c'\\' and text[1] == c'.'


def join(bytes rows, dialect, bytes quoted):
    """The rows must be the encoder's, with a field for each of `quoted`."""
    cdef Format form = Format(dialect)
    cdef const uint8_t *at = rows
    cdef const uint8_t *end = at + len(rows)
    cdef const uint8_t *forced = quoted
    cdef Py_ssize_t start, size, column, width = len(quoted)
    cdef bint mistakable
    cdef Output out
    open_output(&out, len(rows) + 256)
    try:
        while at < end:
            size, start = get32(at + 1) - 4, begin_message(&out, c'd')
            reserve(&out, 2 * size + width * len(form.null))
            if form.binary:
                out.end, at = put_text(out.end, <const char *>at + 5, size), at + 5 + size
                end_message(&out, start)
                continue
            at += 7
            for column in range(width):
                size, at = get32(at), at + 4
                if column:
                    out.end = put(out.end, form.delimiter)
                if size < 0:
                    out.end = put_text(out.end, form.null, len(form.null))
                elif form.csv:
                    mistakable = width == 1 and size == 2 and is_marker(at)
                    out.end = form.write_csv(out.end, at, size, forced[column] or mistakable)
                else:
                    out.end = form.write_text(out.end, at, size)
                at += max(size, 0)
            out.end = put(out.end, c'\n')
            end_message(&out, start)
        return written(&out)
    finally:
        close_output(&out)


cdef inline int digit_of(uint8_t byte) noexcept:
    if c'0' <= byte <= c'9':
        return byte - c'0'
    return (byte | 32) - c'a' + 10 if c'a' <= byte | 32 <= c'f' else 16


cdef inline int append(Output *numbers, int32_t number) except -1:
    reserve(numbers, 4)
    numbers.end = put_text(numbers.end, <char *>&number, 4)
    return 0


@cython.final
cdef class Splitter:
    """The values are never longer than the data, so they have their room from the start."""

    cdef Format form
    cdef const uint8_t *at
    cdef const uint8_t *end
    cdef bint is_last
    cdef int newline
    cdef Output values, offsets, marks, widths

    def __dealloc__(self):
        close_output(&self.values)
        close_output(&self.offsets)
        close_output(&self.marks)
        close_output(&self.widths)

    cdef inline int end_field(self, uint8_t mark) except -1:
        reserve(&self.marks, 1)
        self.marks.end = put(self.marks.end, mark)
        append(&self.offsets, size_of(&self.values))
        return WHOLE

    cdef int binary_row(self) except -1:
        cdef int cut_short = CUT_SHORT if self.is_last else MORE, width, size
        if self.end - self.at < 2:
            return cut_short
        width, self.at = self.at[0] << 8 | self.at[1], self.at + 2
        if width == 0xFFFF:
            return MARKER
        for _ in range(width):
            if self.end - self.at < 4:
                return cut_short
            size, self.at = get32(self.at), self.at + 4
            if size < -1 or size > self.end - self.at:
                return BAD_SIZE if size < 0 else cut_short
            self.values.end = put_text(self.values.end, <const char *>self.at, max(size, 0))
            self.at += max(size, 0)
            self.end_field(IS_NULL if size < 0 else VALUE)
        return WHOLE

    cdef inline uint8_t unescaped(self) noexcept:
        """Reads what follows a backslash."""
        cdef int byte = self.at[0], base = 8, number = 0, count = 0
        if byte == c'x' and self.at + 1 < self.end and digit_of(self.at[1]) < 16:
            base, count, self.at = 16, 1, self.at + 1
        if digit_of(self.at[0]) < base:
            while count < 3 and self.at < self.end and digit_of(self.at[0]) < base:
                number, count, self.at = number * base + digit_of(self.at[0]), count + 1, self.at + 1
            return number
        self.at += 1
        for number in range(6):
            if byte == LETTERS[number]:
                return 8 + number
        return byte

    cdef inline int text_field(self) except -1:
        cdef const uint8_t *start = self.at
        cdef uint8_t *to = self.values.end
        while self.at < self.end and not self.form.ends_a_field(self.at[0]):
            self.at += 1
            if (self.at - 1)[0] != c'\\':
                to = put(to, (self.at - 1)[0])
            elif self.at < self.end:
                if self.at[0] == c'.':
                    return STRAY_MARKER
                to = put(to, self.unescaped())
        if self.form.is_null(start, self.at - start):
            return self.end_field(IS_NULL)
        self.values.end = to
        return self.end_field(VALUE)

    cdef inline int csv_field(self) except -1:
        cdef const uint8_t *at = self.at
        cdef uint8_t *start = self.values.end
        cdef uint8_t *to = start
        cdef uint8_t quote = self.form.quote, escape = self.form.escape
        cdef bint inside = False, was_quoted = False
        while at < self.end and (inside or not self.form.ends_a_field(at[0])):
            if inside and at[0] == escape and at + 1 < self.end and at[1] in (quote, escape):
                at += 1
                to = put(to, at[0])
            elif at[0] == quote:
                inside, was_quoted = not inside, True
            else:
                to = put(to, at[0])
            at += 1
        if inside:
            return OPEN_QUOTE if self.is_last else MORE
        self.at, self.values.end = at, to
        if self.form.is_null(start, to - start):
            return self.end_field(QUOTED_NULL if was_quoted else IS_NULL)
        return self.end_field(VALUE)

    cdef int line(self) except -1:
        cdef Py_ssize_t left = self.end - self.at
        cdef int ending, found = LF
        if left >= 2 and is_marker(self.at) and (left == 2 or self.at[2] in b"\r\n"):
            self.at += 2
            return MARKER if left > 2 or self.is_last else MORE
        while True:
            ending = self.csv_field() if self.form.csv else self.text_field()
            if ending != WHOLE:
                return ending
            if self.at == self.end:
                return WHOLE if self.is_last else MORE
            self.at += 1
            if (self.at - 1)[0] != self.form.delimiter:
                break
        if (self.at - 1)[0] == c'\r':
            if self.at == self.end and not self.is_last:
                return MORE
            found = CR
            if self.at < self.end and self.at[0] == c'\n' and self.newline != CR:
                found, self.at = CRLF, self.at + 1
        if self.newline != ANY_NEWLINE and found != self.newline:
            return STRAY_NEWLINE if found == LF else STRAY_RETURN
        self.newline = found
        return WHOLE


def split(bytes data, dialect, bytes newline, bint is_last):
    if len(data) > INT32_MAX:
        raise OverflowError
    cdef Splitter s = Splitter()
    cdef const uint8_t *start = data
    cdef const uint8_t *row
    cdef Py_ssize_t fields
    cdef int ending = MORE
    s.form, s.newline, s.is_last = Format(dialect), NEWLINES.index(newline), is_last
    s.at, s.end = start, start + len(data)
    open_output(&s.values, len(data))
    append(&s.offsets, 0)
    while s.at < s.end:
        row, fields = s.at, size_of(&s.marks)
        ending = s.binary_row() if s.form.binary else s.line()
        if ending != WHOLE:
            s.at = s.at if ending == MARKER else row
            s.marks.end, s.offsets.end = s.marks.start + fields, s.offsets.start + 4 * (fields + 1)
            s.values.end = s.values.start + (<int32_t *>s.offsets.start)[fields]
            break
        append(&s.widths, size_of(&s.marks) - fields)
        ending = MORE
    outputs = written(&s.values), written(&s.offsets), written(&s.marks), written(&s.widths)
    return Split(s.at - start, ending, NEWLINES[s.newline], *outputs)
