# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
# cython: binding=False
"""Arrow arrays to DataRow messages. `plain.py` is its twin, and says what it gives."""

from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport *
from libc.string cimport memchr, memcpy, memmove, memset

from asyncexec.compiled.columns cimport bit_at, int128, uint128
from asyncexec.server.wire.encoder.output cimport *

include "floats.pxi"
include "moments.pxi"
include "numerics.pxi"

cdef enum Form:
    BOOL, INT2, INT4, INT8, OID, FLOAT4, FLOAT8, DECIMAL, NUMERIC, BYTEA, DATE, TIME, TIMESTAMP
    TIMESTAMPTZ, INTERVAL, UUID, JSONB, ARRAY, VERBATIM

# By `Kind`. The others are strings, which are the same in both formats.
cdef dict FORMS = dict(
    bool=BOOL, int2=INT2, int4=INT4, int8=INT8, oid=OID, float4=FLOAT4, float8=FLOAT8,
    decimal=DECIMAL, numeric=NUMERIC, bytea=BYTEA, date=DATE, time=TIME, timestamp=TIMESTAMP,
    timestamptz=TIMESTAMPTZ, interval=INTERVAL, uuid=UUID, jsonb=JSONB, array=ARRAY,
)
cdef const char *HEX = b"0123456789abcdef"

cdef enum:
    FIXED_ROOM = 96  # for any value that is not a string or an array

# Arrow's C data interface, which is much cheaper to ask for than an array's buffers.
cdef struct ArrowArray:
    int64_t length, null_count, offset, n_buffers, n_children
    const void **buffers
    ArrowArray **children

cdef struct Plan:
    Form form
    Form item_form
    bint binary
    int scale
    uint32_t item_oid
    const ArrowArray *array


cdef inline bint is_missing(const ArrowArray *array, int64_t at) noexcept:
    return array.null_count and array.buffers[0] and not bit_at(<uint8_t *>array.buffers[0], at)


cdef inline const uint8_t *string_at(
    const ArrowArray *array, int64_t at, Py_ssize_t *length
) noexcept:
    cdef const int32_t *offsets = <const int32_t *>array.buffers[1]
    length[0] = offsets[at + 1] - offsets[at]
    return <const uint8_t *>array.buffers[2] + offsets[at]


cdef inline uint8_t *print_hex(uint8_t *to, const uint8_t *data, Py_ssize_t length) noexcept:
    cdef Py_ssize_t at
    for at in range(length):
        to[2 * at], to[2 * at + 1] = HEX[data[at] >> 4], HEX[data[at] & 15]
    return to + 2 * length


cdef inline uint8_t *print_uuid(uint8_t *to, const uint8_t *data) noexcept:
    cdef int group
    to = print_hex(to, data, 4)
    for group in range(4):
        to = print_hex(put(to, c'-'), data + 4 + 2 * group, 6 if group == 3 else 2)
    return to


cdef int write_string(
    Output *out, Form form, bint binary, const uint8_t *data, Py_ssize_t length
) except -1:
    reserve(out, (2 * length if form == BYTEA or form == NUMERIC else length) + FIXED_ROOM)
    if form == NUMERIC and binary:
        out.end = send_numeric(out.end, data, length)
    elif form == BYTEA and not binary:
        out.end = print_hex(put_text(out.end, b"\\x", 2), data, length)
    else:
        if form == JSONB and binary:
            out.end = put(out.end, 1)  # the format's version
        out.end = put_text(out.end, <const char *>data, length)
    return 0


cdef inline uint8_t *send_fixed(
    uint8_t *to, Form form, int scale, const void *data, int64_t at
) noexcept:
    cdef int64_t number
    cdef uint8_t[48] digits
    if form == INT4 or form == OID or form == FLOAT4:
        return put32(to, (<int32_t *>data)[at])
    if form == INT8 or form == FLOAT8 or form == TIME:
        return put64(to, (<int64_t *>data)[at])
    if form == TIMESTAMP or form == TIMESTAMPTZ:
        number = (<int64_t *>data)[at]
        if number != INT64_MIN and number != INT64_MAX:
            number = <uint64_t>number - <uint64_t>DAYS_TO_2000 * DAY
        return put64(to, number)
    if form == DATE:
        number = (<int32_t *>data)[at]
        return put32(to, number - (0 if number == INT32_MIN or number == INT32_MAX else DAYS_TO_2000))
    if form == INT2:
        return put16(to, (<int16_t *>data)[at])
    if form == BOOL:
        return put(to, bit_at(<uint8_t *>data, at))
    if form == UUID:
        return put_text(to, <char *>data + 16 * at, 16)
    if form == INTERVAL:
        to = put32(put64(to, (<int64_t *>data)[2 * at + 1]), (<int32_t *>data)[4 * at + 1])
        return put32(to, (<int32_t *>data)[4 * at])
    number = print_decimal(digits, <uint8_t *>data + 16 * at, scale) - <uint8_t *>digits
    return send_numeric(to, digits, number)


cdef inline uint8_t *print_fixed(
    uint8_t *to, Form form, int scale, const void *data, int64_t at, Zone zone
) except NULL:
    if form == INT4:
        return print_signed(to, (<int32_t *>data)[at])
    if form == INT8:
        return print_signed(to, (<int64_t *>data)[at])
    if form == DECIMAL:
        return print_decimal(to, <uint8_t *>data + 16 * at, scale)
    if form == TIMESTAMPTZ:
        return print_timestamp(to, (<int64_t *>data)[at], zone)
    if form == TIMESTAMP:
        return print_timestamp(to, (<int64_t *>data)[at], None)
    if form == FLOAT8:
        return print_float(to, (<uint64_t *>data)[at], 52, 11, 15)
    if form == FLOAT4:
        return print_float(to, (<uint32_t *>data)[at], 23, 8, 6)
    if form == DATE:
        return print_date(to, (<int32_t *>data)[at])
    if form == BOOL:
        return put(to, c't' if bit_at(<uint8_t *>data, at) else c'f')
    if form == INT2:
        return print_signed(to, (<int16_t *>data)[at])
    if form == OID:
        return print_digits(to, (<uint32_t *>data)[at], 1)
    if form == TIME:
        return print_clock(to, (<int64_t *>data)[at])
    if form == UUID:
        return print_uuid(to, <uint8_t *>data + 16 * at)
    return print_interval(
        to, (<int32_t *>data)[4 * at], (<int32_t *>data)[4 * at + 1], (<int64_t *>data)[2 * at + 1]
    )


cdef inline int write_value(
    Output *out, const Plan *plan, Form form, const ArrowArray *array, int64_t at, Zone zone
) except -1:
    """The caller has reserved FIXED_ROOM."""
    cdef Py_ssize_t length
    cdef const uint8_t *data
    if form == VERBATIM or form == NUMERIC or form == BYTEA or form == JSONB:
        data = string_at(array, at, &length)
        write_string(out, form, plan.binary, data, length)
    elif form == ARRAY:
        write_array(out, plan, at, zone)
    elif plan.binary:
        out.end = send_fixed(out.end, form, plan.scale, array.buffers[1], at)
    else:
        out.end = print_fixed(out.end, form, plan.scale, array.buffers[1], at, zone)
    return 0


cdef inline int write_field(
    Output *out, const Plan *plan, Form form, const ArrowArray *array, int64_t at, Zone zone
) except -1:
    """A value behind its length."""
    reserve(out, 4 + FIXED_ROOM)
    if is_missing(array, at):
        out.end = put32(out.end, -1)
        return 0
    out.end += 4
    cdef Py_ssize_t start = size_of(out)
    write_value(out, plan, form, array, at, zone)
    put32(out.start + start - 4, size_of(out) - start)
    return 0


cdef int write_array(Output *out, const Plan *plan, int64_t at, Zone zone) except -1:
    cdef const ArrowArray *lists = plan.array.children[0]
    cdef const ArrowArray *shapes = plan.array.children[1]
    cdef const ArrowArray *items = lists.children[0]
    cdef const int32_t *bounds = <const int32_t *>lists.buffers[1] + lists.offset + at
    cdef int64_t first = items.offset + bounds[0], count = bounds[1] - bounds[0], item
    cdef Py_ssize_t shape_bytes
    cdef const uint8_t *shape = string_at(shapes, shapes.offset + at, &shape_bytes)
    cdef uint8_t[8] plain
    cdef bint has_nulls = False
    if not count:
        shape_bytes = 0
    elif not shape_bytes:
        put32(put32(plain, count), 1)
        shape, shape_bytes = plain, 8
    if not plan.binary:
        return print_array(out, plan, items, first, count, shape, shape_bytes // 8, zone)
    for item in range(first, first + count):
        has_nulls |= is_missing(items, item)
    reserve(out, 12 + shape_bytes)
    out.end = put32(put32(put32(out.end, shape_bytes // 8), has_nulls), plan.item_oid)
    out.end = put_text(out.end, <const char *>shape, shape_bytes)
    for item in range(first, first + count):
        write_field(out, plan, plan.item_form, items, item, zone)
    return 0


cdef int print_array(
    Output *out, const Plan *plan, const ArrowArray *items, int64_t first, int64_t count,
    const uint8_t *shape, int dimensions, Zone zone,
) except -1:
    cdef int level, ended
    cdef int64_t item, span, lower
    cdef Py_ssize_t start
    cdef bint from_one = True
    reserve(out, 32 * dimensions + 2)
    for level in range(dimensions):
        from_one &= get32(shape + 8 * level + 4) == 1
    for level in range(0 if from_one else dimensions):
        lower = get32(shape + 8 * level + 4)
        out.end = put(print_signed(put(out.end, c'['), lower), c':')
        out.end = put(print_signed(out.end, lower + get32(shape + 8 * level) - 1), c']')
    if not from_one:
        out.end = put(out.end, c'=')
    out.end = put_many(out.end, c'{', max(dimensions, 1))
    for item in range(count):
        reserve(out, 2 * dimensions + FIXED_ROOM)
        if item:
            ended, span = 0, 1
            for level in range(dimensions - 1, 0, -1):
                span *= max(get32(shape + 8 * level), 1)
                ended += item % span == 0
            out.end = put_many(put(put_many(out.end, c'}', ended), c','), c'{', ended)
        if is_missing(items, first + item):
            out.end = put_text(out.end, b"NULL", 4)
        else:
            start = size_of(out)
            write_value(out, plan, plan.item_form, items, first + item, zone)
            quote_item(out, start)
    reserve(out, dimensions + 1)
    out.end = put_many(out.end, c'}', max(dimensions, 1))
    return 0


cdef int quote_item(Output *out, Py_ssize_t start) except -1:
    """Quotes what was written from `start` on, if an array's text needs that."""
    cdef Py_ssize_t at, escapes = 0, length = size_of(out) - start
    cdef uint8_t *text = out.start + start
    cdef uint8_t byte
    cdef bint needed = not length or (length == 4 and get32(text) | 0x20202020 == 0x6E756C6C)
    for at in range(length):
        byte = text[at]
        escapes += byte == c'"' or byte == c'\\'
        needed |= byte == c'{' or byte == c'}' or byte == c',' or byte == c' ' or 9 <= byte <= 13
    if not (needed or escapes):
        return 0
    reserve(out, escapes + 2)
    text, out.end = out.start + start, out.end + escapes + 2
    cdef uint8_t *to = out.end - 1
    to[0] = c'"'
    for at in range(length - 1, -1, -1):
        to -= 1
        to[0] = byte = text[at]
        if byte == c'"' or byte == c'\\':
            to -= 1
            to[0] = c'\\'
    text[0] = c'"'
    return 0


cdef class CompiledEncoder:
    cdef Plan *plans
    cdef int width
    cdef Zone zone
    cdef Py_ssize_t row_bytes  # of the last rows, by which room is made for the next

    def __cinit__(self, fields, Zone zone):
        cdef Plan *plan
        self.width, self.zone, self.row_bytes = len(fields), zone, 64
        self.plans = <Plan *>PyMem_Calloc(self.width + 1, sizeof(Plan))
        if self.plans == NULL:
            raise MemoryError
        for position, (pg_type, binary, item_oid) in enumerate(fields):
            plan, item = self.plans + <int>position, pg_type.element or pg_type
            plan.form = FORMS.get(pg_type.kind, VERBATIM)
            plan.item_form = FORMS.get(item.kind, VERBATIM)
            plan.binary, plan.scale, plan.item_oid = binary, item.scale or 0, item_oid

    def __dealloc__(self):
        PyMem_Free(self.plans)

    def encode(self, arrays, Py_ssize_t rows):
        """Each array must be in the storage of its field's type."""
        cdef Output out
        cdef Py_ssize_t row, start
        cdef int position
        cdef Plan *plan
        cdef Zone zone = self.zone
        cdef list exported = [array.__arrow_c_array__()[1] for array in arrays]
        if len(exported) != self.width:
            raise ValueError("the arrays are not those of the fields")
        for position in range(self.width):
            plan = self.plans + position
            plan.array = <ArrowArray *>PyCapsule_GetPointer(exported[position], b"arrow_array")
            if plan.array.length != rows:
                raise ValueError("the arrays differ in length")
        open_output(&out, min(rows * self.row_bytes, 4 << 20) + 256)
        try:
            for row in range(rows):
                start = begin_message(&out, c'D')
                out.end = put16(out.end, self.width)
                for position in range(self.width):
                    plan = self.plans + position
                    write_field(&out, plan, plan.form, plan.array, plan.array.offset + row, zone)
                end_message(&out, start)
            self.row_bytes = size_of(&out) // max(rows, 1) + 8
            return written(&out)
        finally:
            close_output(&out)
