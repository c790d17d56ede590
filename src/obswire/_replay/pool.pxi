# Rows that several columns share, so that one step's `next_obs` can be another's `obs`.
#
# A row is shared only after all its bytes have been compared. The hints merely say where to look:
# one that is wrong, stale or missing costs memory, and never changes a result.

cdef enum:
    WAYS = 4  # hints in a bucket, newest first

cdef uint32_t NO_SLOT = 0xFFFFFFFF
cdef uint64_t ODD = 0x9E3779B97F4A7C15

ctypedef struct Hint:
    uint32_t digest  # never 0, which marks an unused hint
    uint32_t slot


@cython.final
cdef class Pool(Rows):
    """Slots in `array`, each used by at most `sharers` cells of the columns.

    Freed slots are used again before any new one, so memory past `reached` is never touched.
    `hints` is a uint32 array of shape `(buckets, 4, 2)`.
    """

    cdef readonly cnp.ndarray hints
    cdef readonly Py_ssize_t limit  # slots from here on are not used
    cdef readonly Py_ssize_t reached  # slots from here on have not been used yet
    cdef Py_ssize_t live
    cdef uint8_t sharers
    cdef uint8_t[::1] uses
    cdef uint32_t first_free  # each free slot starts with the number of the next
    cdef Hint newest

    def __init__(self, array, hints, uint8_t sharers):
        self.hold(array)
        self.hints = np.array(hints, np.uint32, order="C").reshape(-1, WAYS, 2)
        if self.width < 4 or len(array) > NO_SLOT or len(array) < sharers or not len(self.hints):
            raise ValueError("a pool needs hints, wide rows, and slots enough for one step")
        self.limit = len(array)
        self.sharers = sharers
        self.uses = np.zeros(self.limit, np.uint8)
        self.first_free = self.newest.slot = NO_SLOT

    def recast(self, array):
        """Move to `array`, which has another dtype."""
        with np.errstate(all="ignore"):  # free slots hold anything
            array[: self.reached] = self.array[: self.reached]
        self.hold(array)
        self.link_free_slots()

    cdef uint32_t share(self, const char* row, uint32_t* digest) noexcept:
        """Use a slot that holds `row` already. If none does, give NO_SLOT and the row's digest."""
        # Within one actor's run of steps the match is the newest row, which needs no digest.
        cdef Hint hint = self.newest
        cdef Hint* bucket
        cdef int way
        if not self.holds(hint.slot, row):
            digest[0] = digest_of(row, self.width)
            bucket = self.bucket(digest[0])
            for way in range(WAYS):
                hint = bucket[way]
                if hint.digest == digest[0] and self.holds(hint.slot, row):
                    break
            else:
                return NO_SLOT
        self.uses[hint.slot] += 1
        if self.uses[hint.slot] == self.sharers:
            self.forget(hint)
        return hint.slot

    cdef uint32_t add(self, const char* row, uint32_t digest) noexcept:
        """Copy `row` to a free slot, of which there must be one."""
        cdef uint32_t slot = self.first_free
        cdef Hint* bucket = self.bucket(digest)
        if slot == NO_SLOT:
            slot = <uint32_t>self.reached
            self.reached += 1
        else:
            self.first_free = self.link(slot)
        memcpy(self.row(slot), row, self.width)
        self.uses[slot] = 1
        self.live += 1
        memmove(bucket + 1, bucket, (WAYS - 1) * sizeof(Hint))
        bucket[0] = self.newest = Hint(digest, slot)
        return slot

    cdef void release(self, uint32_t slot) noexcept:
        self.uses[slot] -= 1
        if self.uses[slot] == 0:
            self.live -= 1
            self.set_link(slot, self.first_free)
            self.first_free = slot

    cdef adopt(self, uint32_t slot):
        """Count a use of a slot that was filled before this pool was made."""
        if slot >= self.limit or self.uses[slot] == self.sharers:
            raise ValueError(f"the steps are damaged: they cannot refer to row {slot}")
        self.live += self.uses[slot] == 0
        self.uses[slot] += 1
        self.reached = max(self.reached, <Py_ssize_t>slot + 1)

    cdef void vacate(self, Py_ssize_t limit) noexcept:
        """Move every row to a slot below `limit`. The slot that it leaves links to its new one."""
        cdef Py_ssize_t slot, hole = 0
        for slot in range(limit, self.reached):
            if self.uses[slot]:
                while self.uses[hole]:
                    hole += 1
                memcpy(self.row(hole), self.row(slot), self.width)
                self.uses[hole] = self.uses[slot]
                self.set_link(slot, <uint32_t>hole)
        self.limit = limit
        self.reached = min(self.reached, limit)
        self.link_free_slots()

    cdef void link_free_slots(self) noexcept:
        cdef Py_ssize_t slot
        self.first_free = NO_SLOT
        for slot in range(self.reached):
            if not self.uses[slot]:
                self.set_link(slot, self.first_free)
                self.first_free = <uint32_t>slot

    cdef inline uint32_t link(self, Py_ssize_t slot) noexcept:
        cdef uint32_t target
        memcpy(&target, self.row(slot), sizeof(target))
        return target

    cdef inline void set_link(self, Py_ssize_t slot, uint32_t target) noexcept:
        memcpy(self.row(slot), &target, sizeof(target))

    cdef inline bint holds(self, uint32_t slot, const char* row) noexcept:
        return (
            slot < self.reached
            and 0 < self.uses[slot] < self.sharers
            and memcmp(self.row(slot), row, self.width) == 0
        )

    cdef inline Hint* bucket(self, uint64_t digest) noexcept:
        cdef uint64_t buckets = cnp.PyArray_DIM(self.hints, 0)
        return <Hint*>cnp.PyArray_DATA(self.hints) + (digest * buckets >> 32) * WAYS

    cdef void forget(self, Hint hint) noexcept:
        """Drop a hint that has done its work, so that it pushes out none that still waits."""
        cdef Hint* bucket = self.bucket(hint.digest)
        cdef int way
        for way in range(WAYS):
            if bucket[way].digest == hint.digest and bucket[way].slot == hint.slot:
                memmove(bucket + way, bucket + way + 1, (WAYS - 1 - way) * sizeof(Hint))
                bucket[WAYS - 1] = Hint(0, NO_SLOT)
                return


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
