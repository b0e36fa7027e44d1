"""A growing buffer of messages. Whoever writes at its end has reserved the room."""

from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

cdef extern from *:
    uint16_t swap16 "__builtin_bswap16"(uint16_t)
    uint32_t swap32 "__builtin_bswap32"(uint32_t)
    uint64_t swap64 "__builtin_bswap64"(uint64_t)

cdef struct Output:
    uint8_t *start
    uint8_t *end
    uint8_t *limit


cdef inline Py_ssize_t size_of(const Output *out) noexcept:
    return out.end - out.start


cdef inline int grow(Output *out, Py_ssize_t capacity) except -1:
    cdef Py_ssize_t size = size_of(out)
    cdef uint8_t *moved = <uint8_t *>PyMem_Realloc(out.start, capacity)
    if moved == NULL:
        raise MemoryError
    out.start, out.end, out.limit = moved, moved + size, moved + capacity
    return 0


cdef inline int open_output(Output *out, Py_ssize_t capacity) except -1:
    out.start = out.end = out.limit = NULL
    return grow(out, capacity + 1)


cdef inline int reserve(Output *out, Py_ssize_t room) except -1:
    return grow(out, size_of(out) * 3 // 2 + room) if out.limit - out.end < room else 0


cdef inline bytes written(const Output *out):
    return PyBytes_FromStringAndSize(<char *>out.start, size_of(out))


cdef inline void close_output(Output *out) noexcept:
    PyMem_Free(out.start)


cdef inline Py_ssize_t begin_message(Output *out, uint8_t kind) except -1:
    """Gives what `end_message` takes. There is room for a few more bytes."""
    reserve(out, 16)
    out.end = put(out.end, kind) + 4
    return size_of(out) - 4


cdef inline int end_message(Output *out, Py_ssize_t start) except -1:
    if size_of(out) - start > INT32_MAX:
        raise OverflowError
    put32(out.start + start, size_of(out) - start)
    return 0


cdef inline uint8_t *put(uint8_t *to, uint8_t byte) noexcept:
    to[0] = byte
    return to + 1


cdef inline uint8_t *put_many(uint8_t *to, uint8_t byte, Py_ssize_t count) noexcept:
    memset(to, byte, count)
    return to + count


cdef inline uint8_t *put_text(uint8_t *to, const char *text, Py_ssize_t length) noexcept:
    memcpy(to, text, length)
    return to + length


cdef inline uint8_t *put16(uint8_t *to, uint16_t number) noexcept:
    number = swap16(number)
    return put_text(to, <char *>&number, 2)


cdef inline uint8_t *put32(uint8_t *to, uint32_t number) noexcept:
    number = swap32(number)
    return put_text(to, <char *>&number, 4)


cdef inline uint8_t *put64(uint8_t *to, uint64_t number) noexcept:
    number = swap64(number)
    return put_text(to, <char *>&number, 8)


cdef inline int32_t get32(const uint8_t *data) noexcept:
    cdef uint32_t number
    memcpy(&number, data, 4)
    return <int32_t>swap32(number)


cdef inline uint8_t *print_two(uint8_t *to, uint32_t number) noexcept:
    to[0], to[1] = c'0' + number // 10, c'0' + number % 10
    return to + 2


cdef inline int count_digits(uint64_t number) noexcept:
    cdef int count = 1
    while number >= 10_000:
        number //= 10_000
        count += 4
    return count + (number >= 10) + (number >= 100) + (number >= 1000)


cdef inline uint8_t *print_digits(uint8_t *to, uint64_t number, int at_least) noexcept:
    cdef uint8_t *end = to + max(count_digits(number), at_least)
    cdef uint8_t *at = end
    while at - to >= 2:
        at -= 2
        print_two(at, number % 100)
        number //= 100
    if at > to:
        to[0] = c'0' + number
    return end


cdef inline uint64_t magnitude(int64_t number) noexcept:
    return -<uint64_t>number if number < 0 else <uint64_t>number


cdef inline uint8_t *print_signed(uint8_t *to, int64_t number) noexcept:
    return print_digits(put(to, c'-') if number < 0 else to, magnitude(number), 1)
