# A pool that compresses its frames.
#
# A frame becomes a record: its stored size as a uint32, and then its bytes, in LZ4 if that is
# shorter. The record is cut into a chain of blocks, each of which is a slot that starts with the
# number of the next. Any free block will do for any frame, so no memory is lost to fragments.

from obswire._memory.native cimport ow_lz4_decode

cdef enum:
    BLOCK = 256
    PAYLOAD = BLOCK - 4
    HEADER = 4
    # Beyond a frame in the scratch, since records move in whole blocks. It counts towards
    # `max_bytes`, so another value would change which steps a stored buffer goes on to hold.
    MARGIN = HEADER + BLOCK + 32
    # A chain's first block counts its uses. The others have this count, which is never shared.
    CONTINUATION = 255

cdef object lz4_compress = lz4.block.compress


@cython.final
cdef class CompressedPool(Pool):
    """A pool of frames of any size up to `widest`, which keeps the last `recent` ones decoded.

    A frame is usually wanted several times in a row: for `obs`, for `next_obs`, for the next step.
    """

    BLOCK_BYTES = BLOCK

    def __init__(self, Slab slab not None, hints, Py_ssize_t widest, Py_ssize_t recent):
        if slab.width != BLOCK or recent < 1:
            raise ValueError("a compressed pool needs a slab of blocks, and room to decode")
        Pool.__init__(self, slab, hints, CONTINUATION)
        self.widest = widest
        self.recent = recent
        self.scratch = Rows(np.zeros((recent + 1, widest + MARGIN), "u1"))
        self.record = self.scratch.row(recent)
        self.labels = np.zeros((recent, 2), np.uint32)
        self.decoded = <Decoded*>cnp.PyArray_DATA(self.labels)

    @staticmethod
    def scratch_bytes(widest, recent):
        """The memory that a pool takes beside its slab and its hints."""
        return (recent + 1) * (widest + MARGIN) + recent * sizeof(Decoded)

    @staticmethod
    def blocks(size):
        """The blocks that a frame takes when it is stored in `size` bytes."""
        return blocks_for(size)

    cdef Py_ssize_t most_slots(self, Py_ssize_t size) except -1:
        if not 0 < size <= self.widest:
            raise ValueError(f"a frame of {size} bytes is not for a pool of {self.widest}")
        return blocks_for(size)

    cdef Py_ssize_t prepare(self, const char* frame, Py_ssize_t size) noexcept:
        cdef uint32_t stored = <uint32_t>compress(self.record + HEADER, frame, size)
        memcpy(self.record, &stored, HEADER)
        return blocks_for(stored)

    cdef uint32_t add(self, const char* frame, Py_ssize_t size) noexcept:
        cdef Py_ssize_t i, blocks = blocks_for(stored_size(self.record))
        cdef uint32_t following, first = self.slab.take(1)
        cdef uint32_t block = first
        for i in range(blocks):
            following = self.slab.take(CONTINUATION) if i + 1 < blocks else NO_SLOT
            self.slab.set_link(block, following)
            memcpy(self.payload(block), self.record + i * PAYLOAD, PAYLOAD)
            block = following
        memcpy(self.scratch.row(self.claim(first, size)), frame, size)
        return first

    cdef const char* view(self, uint32_t slot, Py_ssize_t size) noexcept nogil:
        cdef Py_ssize_t i, stored
        for i in range(self.recent):
            if self.decoded[i].slot == slot and self.decoded[i].size == size:
                return self.scratch.row(i)
        stored = stored_size(self.payload(slot))
        if stored > size:
            return NULL
        cdef uint32_t block = slot
        for i in range(blocks_for(stored)):
            memcpy(self.record + i * PAYLOAD, self.payload(block), PAYLOAD)
            block = self.slab.link(block)
        i = self.claim(slot, size)
        if stored == size:
            memcpy(self.scratch.row(i), self.record + HEADER, size)
        elif not ow_lz4_decode(self.scratch.row(i), size, self.record + HEADER, stored):
            self.decoded[i].size = 0
            return NULL
        return self.scratch.row(i)

    cdef void remove(self, uint32_t slot) noexcept:
        cdef Py_ssize_t i
        cdef uint32_t following
        for i in range(self.recent):
            if self.decoded[i].slot == slot:
                self.decoded[i].size = 0
        while slot != NO_SLOT:
            following = self.slab.link(slot)
            self.slab.free(slot)
            slot = following

    cdef adopt(self, uint32_t slot):
        cdef Py_ssize_t left
        Pool.adopt(self, slot)
        if self.slab.uses[slot] > 1:
            return
        left = blocks_for(stored_size(self.payload(slot))) - 1
        slot = self.slab.link(slot)
        while slot < self.slab.reached and not self.slab.uses[slot]:
            self.slab.uses[slot] = CONTINUATION
            self.slab.live += 1
            slot = self.slab.link(slot)
            left -= 1
        if left != 0 or slot != NO_SLOT:
            raise ValueError("the steps are damaged: a compressed frame has the wrong blocks")

    cdef void vacate(self, Py_ssize_t limit) noexcept:
        cdef Py_ssize_t block
        self.slab.vacate(limit)
        for block in range(min(limit, self.slab.reached)):
            if self.slab.uses[block]:
                self.slab.set_link(block, self.slab.forward(self.slab.link(block), limit))
        memset(self.decoded, 0, self.recent * sizeof(Decoded))

    cdef inline char* payload(self, uint32_t block) noexcept nogil:
        return self.slab.row(block) + BLOCK - PAYLOAD

    cdef inline Py_ssize_t claim(self, uint32_t slot, Py_ssize_t size) noexcept nogil:
        """Give the row of the scratch that was filled longest ago to the frame in `slot`."""
        self.turn = (self.turn + 1) % self.recent
        self.decoded[self.turn].slot = slot
        self.decoded[self.turn].size = <uint32_t>size
        return self.turn


cdef Py_ssize_t compress(char* target, const char* frame, Py_ssize_t size) noexcept:
    """Write the frame in LZ4 if that is shorter, or else as it is. Return the size written."""
    cdef bytes packed = None
    try:
        source = PyMemoryView_FromMemory(<char*>frame, size, PyBUF_READ)
        packed = lz4_compress(source, store_size=False)
    except MemoryError:
        pass  # The step is half stored by now, so this must not fail.
    if packed is not None and len(packed) < size:
        frame, size = PyBytes_AsString(packed), len(packed)
    memcpy(target, frame, size)
    return size


cdef inline Py_ssize_t blocks_for(Py_ssize_t stored) noexcept nogil:
    return (HEADER + stored + PAYLOAD - 1) // PAYLOAD


cdef inline uint32_t stored_size(const char* record) noexcept nogil:
    cdef uint32_t size
    memcpy(&size, record, HEADER)
    return size
