# Floats in the fewest digits that read back as the same, by Giulietti's Schubfach method.

cdef enum:
    LEAST_POWER = -292
    POWERS = 617

# The first 128 bits of each power of ten, rounded up.
cdef uint64_t[POWERS] POWER_HIGH, POWER_LOW


cdef fill_powers():
    cdef object ten = 10, power, size, bits
    for position in range(POWERS):
        power = ten ** <object>abs(position + LEAST_POWER)
        size = power.bit_length()
        if position + LEAST_POWER >= 0:
            bits = -(-(power << 128) >> size)
        else:
            bits = -((<object>-1 << (size + 127)) // power)
        POWER_HIGH[position], POWER_LOW[position] = divmod(bits, <object>1 << <object>64)


fill_powers()


cdef inline uint64_t scaled(int power, uint64_t number) noexcept:
    """Its last bit says whether anything was dropped."""
    cdef uint128 low = <uint128>POWER_LOW[power - LEAST_POWER] * number
    cdef uint128 high = <uint128>POWER_HIGH[power - LEAST_POWER] * number + (low >> 64)
    return <uint64_t>(high >> 64) | (<uint64_t>high > 1)


cdef inline uint64_t shortest(
    uint64_t mantissa, int binary_exponent, bint closer_below, int *exponent
) noexcept:
    """As in PostgreSQL, the points halfway to its neighbours are never chosen."""
    cdef int power = (binary_exponent * 1262611 - (524031 if closer_below else 0)) >> 22
    cdef int shift = binary_exponent + ((-power * 1741647) >> 19) + 1
    cdef uint64_t least = scaled(-power, (4 * mantissa - 2 + closer_below) << shift) + 1
    cdef uint64_t most = scaled(-power, (4 * mantissa + 2) << shift) - 1
    cdef uint64_t quarters = scaled(-power, (4 * mantissa) << shift)
    cdef uint64_t digits = quarters // 4, fewer = digits // 10
    cdef bint down_fits = least <= 40 * fewer, up_fits = 40 * fewer + 40 <= most
    if fewer and down_fits != up_fits:
        exponent[0] = power + 1
        return fewer + up_fits
    exponent[0] = power
    down_fits, up_fits = least <= 4 * digits, 4 * digits + 4 <= most
    if down_fits != up_fits:
        return digits + up_fits
    return digits + (quarters + (digits & 1) > 4 * digits + 2)


cdef uint8_t *print_float(
    uint8_t *to, uint64_t bits, int fraction_bits, int exponent_bits, int plain_digits
) noexcept:
    cdef uint64_t one = <uint64_t>1 << fraction_bits, fraction = bits & (one - 1), digits
    cdef int all_ones = (1 << exponent_bits) - 1, biased = (bits >> fraction_bits) & all_ones
    cdef int exponent, count, point
    if biased == all_ones and fraction:
        return put_text(to, b"NaN", 3)
    if bits >> (fraction_bits + exponent_bits):
        to = put(to, c'-')
    if biased == all_ones:
        return put_text(to, b"Infinity", 8)
    if not (biased or fraction):
        return put(to, c'0')
    digits = shortest(
        fraction | (one if biased else 0),
        max(biased, 1) - all_ones // 2 - fraction_bits,
        biased > 1 and not fraction,
        &exponent,
    )
    while digits % 10_000 == 0:
        digits, exponent = digits // 10_000, exponent + 4
    while digits % 10 == 0:
        digits, exponent = digits // 10, exponent + 1
    count = count_digits(digits)
    point = count + exponent
    if not -4 < point <= plain_digits:
        to = put(with_point(print_digits(to, digits, 1), count - 1), c'e')
        return print_digits(put(to, c'+' if point > 0 else c'-'), magnitude(point - 1), 2)
    if exponent >= 0:
        return put_many(print_digits(to, digits, 1), c'0', exponent)
    return with_point(print_digits(to, digits, 1 - exponent), -exponent)


cdef inline uint8_t *with_point(uint8_t *end, int places) noexcept:
    """Puts a point before the last digits."""
    cdef int at
    if not places:
        return end
    for at in range(places):
        end[-at] = end[-at - 1]
    end[-places] = c'.'
    return end + 1
