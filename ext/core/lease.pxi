# The memory of one message.

@cython.final
@cython.no_gc
cdef class Lease:
    """A block of an arena, or private memory. It is the base of every view, and is freed with it.

    The methods that change a block's state make one attempt, and may return a Wait.
    """

    cdef Arena arena  # None for private memory, and once freed
    cdef ow_claim claim
    cdef char* data  # NULL while there are no bytes
    cdef void* allocation
    cdef object large_allocation
    cdef list spares  # where that goes after us, if anywhere
    cdef bint* alive  # a flag in our batch, to clear when we go
    cdef public bint writable
    cdef readonly Py_ssize_t exports

    def __init__(self, Arena arena not None):
        self.join(arena)

    def __dealloc__(self):
        if self.alive != NULL:
            self.alive[0] = False
        self.leave()
        PyMem_Free(self.allocation)
        if self.spares is not None and not self.spares:
            self.spares.append(self.large_allocation)

    cdef inline void join(self, Arena arena) noexcept:
        self.arena = arena
        arena.leases += 1

    cdef void leave(self) noexcept:
        cdef Arena arena = self.arena
        if arena is None:
            return
        self.arena, self.data = None, NULL
        if arena.is_member():
            ow_release(&arena.arena, &self.claim)
        arena.leases -= 1
        arena.leave_if_done()

    cdef inline ow_arena* checked(self, bint needs_block) except NULL:
        if self.arena is None or (needs_block and self.data == NULL):
            raise Released("This lease has no block.")
        return self.arena.checked()

    cdef object finish(self, ow_status status, ow_wait* wait, bint has_bytes):
        if status == OW_OK:
            self.data = self.arena.base + self.claim.offset if has_bytes else NULL
        return self.arena.outcome(status, wait)

    cdef int begin_write(self, uint64_t size) except -1:
        if self.data == NULL or size != self.claim.size:
            raise ValueError(f"This lease has no room for exactly {size} bytes.")
        if self.arena is not None:
            self.arena.checked()
            self.arena.calls += 1
        return 0

    cdef void end_write(self) noexcept:
        if self.arena is not None:
            self.arena.end_call()

    def __getbuffer__(self, Py_buffer* buffer, int flags):
        if self.data == NULL:
            raise BufferError("This lease has no bytes.")
        PyBuffer_FillInfo(buffer, self, self.data, self.claim.size, not self.writable, flags)
        self.exports += 1

    def __releasebuffer__(self, Py_buffer* buffer):
        self.exports -= 1

    @property
    def size(self):
        return self.claim.size

    @property
    def order(self):
        """The message's place in the queue, from 1."""
        return self.claim.order

    @property
    def token(self):
        """Names the Ray handles that the keeper holds for this message; 0 if there are none."""
        return self.claim.token

    @property
    def lendable(self):
        """Whether the block may be kept for any time."""
        return self.claim.lendable

    @property
    def crowded(self):
        """Whether it may not because several others are being kept."""
        return self.claim.crowded

    def acquire(self, uint64_t size, uint64_t token, bint pickled, bint relayed):
        """Get room for a message. After a Wait, this lease is a place in the line of senders."""
        cdef ow_wait wait
        if not 0 < size <= self.checked(False).max_message:
            raise TooLarge(f"A block cannot have {size} bytes.")
        self.claim.size, self.claim.token = size, token
        self.claim.pickled, self.claim.relayed, self.writable = pickled, relayed, True
        return self.finish(ow_acquire(self.checked(False), &self.claim, &wait), &wait, True)

    def commit(self, uint64_t order):
        """Queue what was written. An `order` of 0 means the next."""
        cdef ow_wait wait
        self.claim.order = order
        return self.finish(ow_commit(self.checked(True), &self.claim, &wait), &wait, False)

    def keep(self):
        """Hold on to a lendable block that was acquired, instead of queueing it."""
        cdef ow_wait wait
        return self.finish(ow_keep(self.checked(True), &self.claim, &wait), &wait, True)

    def take(self, bint to_copy, uint64_t limit=NO_LIMIT):
        """Take the oldest message. False if it is over `limit` bytes; `size` then says how many."""
        cdef ow_wait wait
        cdef ow_take_mode mode = OW_TAKE_BRIEFLY if to_copy else OW_TAKE_ANY
        cdef ow_status status = ow_take(self.checked(False), &self.claim, mode, limit, &wait)
        return self.finish(status, &wait, True)

    def put_back(self):
        """Return a message that was taken to its place in the queue."""
        cdef ow_wait wait
        return self.finish(ow_put_back(self.checked(True), &self.claim, &wait), &wait, False)

    def fill(self, source):
        """Copy in the bytes of a whole message."""
        cdef Py_buffer buffer
        PyObject_GetBuffer(source, &buffer, PyBUF_SIMPLE)
        try:
            self.begin_write(buffer.len)
            copy_bytes(self.data, <const char*>buffer.buf, buffer.len, self.claim.backlog)
            self.end_write()
        finally:
            PyBuffer_Release(&buffer)

    def free(self):
        """Give the block back now, or, if it is exported, when the last reference goes."""
        if not self.exports:
            self.leave()


cpdef Lease private_lease(uint64_t size, list spares=None):
    """Uninitialised, writable, aligned memory of this process's own.

    Touching new pages costs more than a copy, so a large one may be passed on through `spares`.
    """
    cdef Lease lease = Lease.__new__(Lease)
    cdef void* start
    if size < UNLOCKED_COPY_FROM:
        start = lease.allocation = PyMem_Malloc(size + ALIGNMENT)
        if start == NULL:
            raise MemoryError
    else:  # numpy asks for huge pages, which are much quicker to touch
        spare = spares.pop() if spares else ()
        fits = size + ALIGNMENT <= <uint64_t>len(spare) < 2 * size
        lease.large_allocation = spare if fits else np.empty(size + ALIGNMENT, np.uint8)
        lease.spares = spares
        start = PyArray_BYTES(<PyArrayObject*>lease.large_allocation)
    lease.data = <char*><size_t>padded(<size_t>start, ALIGNMENT)
    lease.claim.size, lease.writable = size, True
    return lease
