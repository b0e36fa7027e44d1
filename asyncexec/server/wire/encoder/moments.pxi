# Dates and times in the DateStyle ISO, and intervals in the IntervalStyle postgres.

cdef enum:
    DAYS_TO_2000 = 10_957
    DAY_SECONDS = 86_400
    KEPT_DAYS = 1 << 15

cdef int64_t SECOND = 1_000_000, DAY = DAY_SECONDS * SECOND


cdef inline int64_t floor_div(int64_t number, int64_t unit) noexcept:
    return number // unit - (number % unit < 0)


cdef class Zone:
    """Remembers the offset of each day on which the clocks do not change."""

    cdef object ask
    cdef int32_t[KEPT_DAYS] days  # each with its sign bit flipped, so that zero is no day
    cdef int32_t[KEPT_DAYS] offsets

    def __cinit__(self, ask):
        """`ask` gives the offset at a moment, both in seconds."""
        self.ask = ask

    cdef int64_t offset_at(self, int64_t seconds) except? -1:
        cdef int64_t day = floor_div(seconds, DAY_SECONDS), slot = day & (KEPT_DAYS - 1), offset
        if self.days[slot] != <int32_t>day ^ INT32_MIN:
            offset = self.ask(day * DAY_SECONDS)
            if offset != <int64_t>self.ask((day + 1) * DAY_SECONDS):
                return self.ask(seconds)
            self.days[slot], self.offsets[slot] = <int32_t>day ^ INT32_MIN, offset
        return self.offsets[slot]


cdef inline uint8_t *print_infinity(uint8_t *to, bint negative) noexcept:
    return put_text(put(to, c'-') if negative else to, b"infinity", 8)


cdef inline uint8_t *print_day(uint8_t *to, int64_t days) noexcept:
    """Without its era. Years are counted from March here, which puts the leap day last."""
    cdef int64_t cycle = floor_div(days + 719_468, 146_097)
    cdef uint32_t day = days + 719_468 - cycle * 146_097
    cdef uint32_t years = (day - day // 1460 + day // 36_524 - day // 146_096) // 365
    day -= 365 * years + years // 4 - years // 100
    cdef uint32_t month = (5 * day + 2) // 153
    cdef int64_t year = 400 * cycle + years + (month >= 10)
    to = put(print_digits(to, year if year > 0 else 1 - year, 4), c'-')
    to = put(print_two(to, month + 3 if month < 10 else month - 9), c'-')
    return print_two(to, day - (153 * month + 2) // 5 + 1)


cdef inline uint8_t *print_era(uint8_t *to, int64_t days) noexcept:
    return put_text(to, b" BC", 3) if days < -719_162 else to


cdef uint8_t *print_date(uint8_t *to, int32_t days) noexcept:
    if days == INT32_MIN or days == INT32_MAX:
        return print_infinity(to, days < 0)
    return print_era(print_day(to, days), days)


cdef inline uint8_t *print_clock(uint8_t *to, uint64_t microseconds) noexcept:
    cdef uint64_t seconds = microseconds // 1_000_000, fraction = microseconds % 1_000_000
    to = put(print_digits(to, seconds // 3600, 2), c':')
    to = print_two(put(print_two(to, seconds // 60 % 60), c':'), seconds % 60)
    if fraction:
        to = print_digits(put(to, c'.'), fraction, 6)
        while (to - 1)[0] == c'0':
            to -= 1
    return to


cdef uint8_t *print_timestamp(uint8_t *to, int64_t moment, Zone zone) except NULL:
    if moment == INT64_MIN or moment == INT64_MAX:
        return print_infinity(to, moment < 0)
    cdef int64_t seconds = floor_div(moment, 1_000_000), fraction = moment - seconds * SECOND
    cdef int64_t offset = 0 if zone is None else zone.offset_at(seconds)
    cdef int64_t days = floor_div(seconds + offset, DAY_SECONDS)
    cdef uint32_t size = magnitude(offset)
    seconds += offset - days * DAY_SECONDS
    to = print_clock(put(print_day(to, days), c' '), seconds * SECOND + fraction)
    if zone is not None:
        to = print_digits(put(to, c'-' if offset < 0 else c'+'), size // 3600, 2)
        if size % 3600:
            to = print_two(put(to, c':'), size // 60 % 60)
        if size % 60:
            to = print_two(put(to, c':'), size % 60)
    return print_era(to, days)


cdef uint8_t *print_interval(uint8_t *to, int32_t months, int32_t days, int64_t time) noexcept:
    if months == INT32_MIN and days == INT32_MIN and time == INT64_MIN:
        return print_infinity(to, True)
    if months == INT32_MAX and days == INT32_MAX and time == INT64_MAX:
        return print_infinity(to, False)
    cdef uint8_t *start = to
    cdef int64_t[3] numbers = [months // 12, months % 12, days]
    cdef const char **units = [b" year", b" mon", b" day"]
    cdef bint after_negative = False
    cdef int part
    for part in range(3):
        if numbers[part]:
            if after_negative and numbers[part] > 0:
                to = put(to, c'+')
            to = put_text(print_signed(to, numbers[part]), units[part], 4 if part else 5)
            to = put(to if numbers[part] == 1 else put(to, c's'), c' ')
            after_negative = numbers[part] < 0
    if to != start and not time:
        return to - 1
    if time < 0 or after_negative:
        to = put(to, c'-' if time < 0 else c'+')
    return print_clock(to, magnitude(time))
