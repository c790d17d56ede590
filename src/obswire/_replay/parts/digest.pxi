# Hashing, to find equal frames and the neighbours of a step.

cdef uint64_t ODD = 0x9E3779B97F4A7C15


cdef uint32_t digest_of(const char* row, Py_ssize_t width) noexcept nogil:
    """A hash of every byte: two frames of a game may differ in a single pixel."""
    cdef uint64_t a = 1, b = 2, c = 3, d = 4, e = 5, f = 6, g = 7, h = 8
    cdef const char* end = row + width
    if width >= 128:
        while end - row >= 64:  # lanes that do not wait for each other's multiplications
            a, b = mix(a, word(row)), mix(b, word(row + 8))
            c, d = mix(c, word(row + 16)), mix(d, word(row + 24))
            e, f = mix(e, word(row + 32)), mix(f, word(row + 40))
            g, h = mix(g, word(row + 48)), mix(h, word(row + 56))
            row += 64
        a = mix(mix(mix(mix(mix(mix(mix(a, b), c), d), e), f), g), h)
    while end - row >= 8:
        a = mix(a, word(row))
        row += 8
    while row < end:
        a = mix(a, <uint8_t>row[0])
        row += 1
    return <uint32_t>(mix(a, 0) >> 32) | 1


cdef inline uint64_t mix(uint64_t state, uint64_t value) noexcept nogil:
    return ((state << 29 | state >> 35) ^ value) * ODD


cdef inline uint64_t word(const char* source) noexcept nogil:
    cdef uint64_t value
    memcpy(&value, source, sizeof(value))
    return value


cdef inline Py_ssize_t scaled(uint64_t fraction, uint64_t count) noexcept nogil:
    """Map 32 well-mixed bits to a number below `count`, without a division."""
    return <Py_ssize_t>(fraction * count >> 32)
