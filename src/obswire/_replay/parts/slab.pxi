# An allocator of equal slots, each with a count of its uses.

cdef uint32_t NO_SLOT = 0xFFFFFFFF
cdef int ALLOCATION_SHIFT = 5  # A segment is allocated in up to `1 << ALLOCATION_SHIFT` parts.


@cython.final
cdef class Slab:
    """At most `limit` slots of `width` bytes, in segments of at least `segment_bytes`.

    The system gives a segment memory only as it is written to. So slots are allocated a few at a
    time, when they may soon be needed, if `admit(nbytes)` does not raise. Freed slots are used
    again before any new one, so the memory past `reached` is never touched.
    """

    def __init__(self, Py_ssize_t width, Py_ssize_t limit, Py_ssize_t segment_bytes, admit):
        if width < 4 or not 0 < limit <= NO_SLOT:
            raise ValueError(f"the steps are damaged: {limit} slots of {width} bytes")
        self.width = width
        self.limit = limit
        self.shift = ((segment_bytes - 1) // width).bit_length()
        self.admit = admit
        self.segments = []
        self.counts = np.zeros(0, np.uint8)
        self.first_free = NO_SLOT

    def runs(self, Py_ssize_t count):
        """Views that together have the first `count` slots, which are allocated if need be."""
        if count > self.limit:
            raise ValueError(f"the steps are damaged: {count} rows in {self.limit} slots")
        self.allocate(count)
        starts = range(0, count, <Py_ssize_t>1 << self.shift)
        return [rows.array[: count - start] for start, rows in zip(starts, self.segments)]

    def restore(self, Py_ssize_t count):
        """`runs`, to copy another slab's slots into. They are unused until they are adopted."""
        runs = self.runs(count)
        self.reached = count
        return runs

    cdef int allocate(self, Py_ssize_t count) except -1:
        """Make sure that `count` slots have memory, or as many as the limit allows."""
        cdef Py_ssize_t mapped
        if self.allocated < min(count, self.limit):
            count = min(self.limit, rounded_up(count, max(0, self.shift - ALLOCATION_SHIFT)))
            self.admit((count - self.allocated) * (self.width + 1))
            mapped = min(self.limit, rounded_up(count, self.shift))
            if mapped > len(self.counts):
                self.fit_segments(mapped)
            self.allocated = count
        return 0

    @property
    def untouched_bytes(self):
        """What has been admitted, and the system still counts as free."""
        return (self.allocated - self.reached) * (self.width + 1)

    cdef fit_segments(self, Py_ssize_t count):
        """Add, resize or drop segments, so that they have exactly `count` slots."""
        cdef Py_ssize_t i, each = <Py_ssize_t>1 << self.shift
        cdef Py_ssize_t needed = (count + each - 1) >> self.shift
        cdef cnp.ndarray counts = np.zeros(count, np.uint8)
        cdef cnp.ndarray addresses = np.zeros(needed, np.uintp)
        counts[: self.reached] = self.counts[: self.reached]
        segments = self.segments[:needed]
        for i in range(len(segments), needed):
            segments.append(Rows(np.empty((min(each, count - i * each), self.width), np.uint8)))
        for i in range(needed):
            (<Rows>segments[i]).resize(min(each, count - i * each))
            (<char**>cnp.PyArray_DATA(addresses))[i] = (<Rows>segments[i]).base
        self.segments, self.counts, self.addresses = segments, counts, addresses
        self.uses = <uint8_t*>cnp.PyArray_DATA(counts)
        self.bases = <char**>cnp.PyArray_DATA(addresses)

    cdef inline char* row(self, Py_ssize_t slot) noexcept nogil:
        cdef Py_ssize_t segment = slot >> self.shift
        return self.bases[segment] + (slot - (segment << self.shift)) * self.width

    cdef inline uint32_t take(self, uint8_t uses) noexcept:
        """Start to use a free slot, of which there must be one."""
        cdef uint32_t slot = self.first_free
        if slot == NO_SLOT:
            slot = <uint32_t>self.reached
            self.reached += 1
        else:
            self.first_free = self.link(slot)
        self.uses[slot] = uses
        self.live += 1
        return slot

    cdef inline void free(self, uint32_t slot) noexcept:
        self.uses[slot] = 0
        self.live -= 1
        self.set_link(slot, self.first_free)
        self.first_free = slot

    cdef void link_free_slots(self) noexcept:
        cdef Py_ssize_t slot
        self.first_free = NO_SLOT
        for slot in range(self.reached - 1, -1, -1):
            if not self.uses[slot]:
                self.set_link(slot, self.first_free)
                self.first_free = <uint32_t>slot

    cdef void vacate(self, Py_ssize_t limit) noexcept:
        """Move every row to a slot below `limit`. `forward` finds it there, until `set_limit`."""
        cdef Py_ssize_t slot, hole = 0
        for slot in range(limit, self.reached):
            if self.uses[slot]:
                while self.uses[hole]:
                    hole += 1
                memcpy(self.row(hole), self.row(slot), self.width)
                self.uses[hole] = self.uses[slot]
                self.set_link(slot, <uint32_t>hole)

    cdef inline uint32_t forward(self, uint32_t slot, Py_ssize_t limit) noexcept:
        return slot if slot < limit or slot == NO_SLOT else self.link(slot)

    cdef set_limit(self, Py_ssize_t limit):
        """Change the limit, and give back the memory past it, which must have been vacated."""
        self.limit = limit
        self.reached = min(self.reached, limit)
        self.link_free_slots()
        self.allocated = min(self.allocated, limit)
        self.fit_segments(min(len(self.counts), limit))

    cdef inline uint32_t link(self, Py_ssize_t slot) noexcept nogil:
        """The slot that is named at the start of `slot`: for a free one, the next free one."""
        cdef uint32_t target
        memcpy(&target, self.row(slot), sizeof(target))
        return target

    cdef inline void set_link(self, Py_ssize_t slot, uint32_t target) noexcept:
        memcpy(self.row(slot), &target, sizeof(target))


cdef inline Py_ssize_t rounded_up(Py_ssize_t count, int shift) noexcept:
    return ((count - 1 >> shift) + 1) << shift
