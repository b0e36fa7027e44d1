# numeric, from its two forms in Arrow.

cdef uint64_t TEN_TO_THE_19 = 10_000_000_000_000_000_000ULL


cdef uint8_t *print_decimal(uint8_t *to, const uint8_t *stored, int scale) noexcept:
    cdef int128 value
    memcpy(&value, stored, 16)
    if <int64_t>(value >> 64) == INT64_MAX:
        return put_text(to, b"NaN", 3)
    cdef uint128 size = <uint128>value
    if value < 0:
        to, size = put(to, c'-'), -size
    if size >> 64:
        to = print_digits(to, <uint64_t>(size // TEN_TO_THE_19), scale + 1 - 19)
        return with_point(print_digits(to, <uint64_t>(size % TEN_TO_THE_19), 19), scale)
    return with_point(print_digits(to, <uint64_t>size, scale + 1), scale)


cdef uint8_t *send_numeric(uint8_t *to, const uint8_t *text, Py_ssize_t length) noexcept:
    """From PostgreSQL's text. The digits are of base 10,000, with no zero at either end."""
    cdef bint negative = length and text[0] == c'-'
    text, length = text + negative, length - negative
    if length and text[0] == c'N':
        return put32(put32(to, 0), 0xC0000000U)
    if length and text[0] == c'I':  # the scale is a by-product of how a server stores them
        return put32(put32(to, 0), 0xF0000020U if negative else 0xD0000020U)
    cdef const uint8_t *point = <const uint8_t *>memchr(text, c'.', length)
    cdef Py_ssize_t whole = length if point == NULL else point - text
    cdef Py_ssize_t scale = max(length - whole - 1, 0), weight = (whole + 3) // 4 - 1
    cdef Py_ssize_t place, at, count = 0, kept = 0
    cdef int group
    for place in range(whole - 4 * (weight + 1), whole + scale, 4):
        group = 0
        for at in range(place, place + 4):
            group *= 10
            if 0 <= at < whole + scale:
                group += text[at + (at >= whole)] - c'0'
        if group or count:
            put16(to + 8 + 2 * count, group)
            count += 1
            kept = count if group else kept
        else:
            weight -= 1
    to = put16(put16(to, kept), weight if kept else 0)
    return put16(put16(to, 0x4000 if negative and kept else 0), scale) + 2 * kept
