# Frames that several steps share, so that each is stored once. A frame is one of a stack, or else
# a whole leaf, such as a `next_obs` that is another step's `obs`.
#
# A frame is shared only after all its bytes have been compared. The hints merely say where to
# look: one that is wrong, stale or missing costs memory, and never changes a result.

cdef enum:
    WAYS = 4  # The hints in a bucket, which are kept newest first.


cdef class Pool:
    """Frames in the slots of `slab`, each used by at most `sharers` cells of the columns.

    `hints` is a uint32 array of shape `(buckets, 4, 2)`.
    """

    def __init__(self, Slab slab not None, hints, uint8_t sharers):
        self.slab = slab
        self.hints = np.require(hints, np.uint32, ["C", "A", "W"]).reshape(-1, WAYS, 2)
        if not len(self.hints):
            raise ValueError("the steps are damaged: a pool has no hints")
        self.sharers = sharers
        self.newest.slot = NO_SLOT

    # Finding a frame again.

    @cython.final
    cdef uint32_t share(self, const char* frame, Py_ssize_t size, uint32_t* digest) noexcept:
        """Use a slot that holds `frame` already. If none does, give NO_SLOT and the digest."""
        # Within one actor's run of steps the match is the newest frame, which needs no digest.
        cdef Hint hint = self.newest
        cdef Hint* bucket
        cdef int way
        if not self.offers(hint.slot, frame, size):
            digest[0] = digest_of(frame, size)
            bucket = self.bucket(digest[0])
            for way in range(WAYS):
                hint = bucket[way]
                if hint.digest == digest[0] and self.offers(hint.slot, frame, size):
                    break
            else:
                return NO_SLOT
        self.slab.uses[hint.slot] += 1
        if self.slab.uses[hint.slot] == self.sharers:
            self.forget(hint)
        return hint.slot

    @cython.final
    cdef inline bint offers(self, uint32_t slot, const char* frame, Py_ssize_t size) noexcept:
        if slot >= self.slab.reached or not 0 < self.slab.uses[slot] < self.sharers:
            return False
        cdef const char* stored = self.view(slot, size)
        return stored != NULL and memcmp(stored, frame, size) == 0

    @cython.final
    cdef inline Hint* bucket(self, uint32_t digest) noexcept:
        cdef Py_ssize_t buckets = cnp.PyArray_DIM(self.hints, 0)
        return <Hint*>cnp.PyArray_DATA(self.hints) + scaled(digest, buckets) * WAYS

    @cython.final
    cdef inline void remember(self, Hint hint) noexcept:
        cdef Hint* bucket = self.bucket(hint.digest)
        cdef int way
        for way in range(WAYS - 1, 0, -1):
            bucket[way] = bucket[way - 1]
        bucket[0] = self.newest = hint

    @cython.final
    cdef void forget(self, Hint hint) noexcept:
        """Drop a hint that has done its work, so that it pushes out none that still waits."""
        cdef Hint* bucket = self.bucket(hint.digest)
        cdef int way, kept = 0
        for way in range(WAYS):
            if bucket[way].digest != hint.digest or bucket[way].slot != hint.slot:
                bucket[kept] = bucket[way]
                kept += 1
        if kept < WAYS:
            bucket[WAYS - 1] = Hint(0, 0)

    # Keeping a frame's bytes, which a `CompressedPool` does in its own way.

    cdef Py_ssize_t most_slots(self, Py_ssize_t size) except -1:
        """The most slots that a frame of `size` bytes can need."""
        if size != self.slab.width:
            raise ValueError(f"a frame of {size} bytes is not for slots of {self.slab.width}")
        return 1

    cdef Py_ssize_t prepare(self, const char* frame, Py_ssize_t size) noexcept:
        """Get ready to add `frame`, and return how many free slots that needs."""
        return 1

    cdef uint32_t add(self, const char* frame, Py_ssize_t size) noexcept:
        """Store the frame that was last prepared."""
        cdef uint32_t slot = self.slab.take(1)
        memcpy(self.slab.row(slot), frame, size)
        return slot

    cdef const char* view(self, uint32_t slot, Py_ssize_t size) noexcept nogil:
        """The frame's bytes until the next call; or NULL, if `slot` has no frame of that size."""
        return self.slab.row(slot)

    cdef void remove(self, uint32_t slot) noexcept:
        self.slab.free(slot)

    cdef adopt(self, uint32_t slot):
        """Count a use of a slot that was restored from a pickle."""
        if slot >= self.slab.reached or self.slab.uses[slot] == self.sharers:
            raise ValueError(f"the steps are damaged: they cannot refer to row {slot}")
        self.slab.live += self.slab.uses[slot] == 0
        self.slab.uses[slot] += 1

    cdef void vacate(self, Py_ssize_t limit) noexcept:
        """Move every frame to slots below `limit`."""
        self.slab.vacate(limit)
