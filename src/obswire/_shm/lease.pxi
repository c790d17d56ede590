# The memory of one message.

@cython.final
@cython.no_gc
cdef class Lease(Buffer):
    """A block of an arena, which is released when this object is freed.

    The methods that change a block's state make one attempt, and may return a Wait.
    """

    def __init__(self, Arena arena not None):
        self.join(arena)

    def __dealloc__(self):
        self.leave()

    cdef void join(self, Arena arena) noexcept:
        self.arena, self.is_shared = arena, True
        self.newer, self.older = NULL, arena.leases
        if self.older:
            (<Lease>self.older).newer = <void*>self
        arena.leases = <void*>self

    cdef void leave(self) noexcept:
        cdef Arena arena = self.arena
        if arena is None:
            return
        self.arena, self.data = None, NULL
        if arena.is_member():
            ow_release(&arena.region, &self.claim)
        if self.older:
            (<Lease>self.older).newer = self.newer
        if self.newer:
            (<Lease>self.newer).older = self.older
        else:
            arena.leases = self.older
        arena.leave_if_done()

    cdef ow_region* checked(self, bint needs_block) except NULL:
        if self.arena is None or (needs_block and self.data == NULL):
            raise Released("This lease has no block.")
        return self.arena.checked()

    cdef void open(self) noexcept:
        """Show the bytes of the block that was just claimed."""
        self.data = self.arena.base + self.claim.offset
        self.size, self.backlog = self.claim.size, self.claim.backlog

    cdef object finish(self, ow_status status, ow_wait* wait, bint has_bytes):
        self.size = self.claim.size
        if status == OW_OK and has_bytes:
            self.open()
        elif status == OW_OK:
            self.data = NULL
        return self.arena.outcome(status, wait)

    cdef int begin_write(self, uint64_t size) except -1:
        Buffer.begin_write(self, size)
        self.arena.checked()
        self.arena.calls += 1
        return 0

    cdef void end_write(self) noexcept:
        self.arena.end_call()

    cdef int check_readable(self) except -1:
        if not (self.arena.is_member() or self.arena.is_private):
            raise Broken(f"This batch's memory is no longer ours to read. {self.arena.end_reason}")
        return 0

    @property
    def order(self):
        """The message's place in the queue, from 1."""
        return self.claim.order

    @property
    def token(self):
        """Names what the keeper holds for this message; 0 if it holds nothing."""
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
        """Take the oldest message. UNFIT if it is over `limit` bytes; `size` then says how many."""
        cdef ow_wait wait
        cdef ow_take_mode mode = OW_TAKE_BRIEFLY if to_copy else OW_TAKE_ANY
        cdef ow_status status = ow_take(self.checked(False), &self.claim, mode, limit, &wait)
        return self.finish(status, &wait, True)

    def pin(self, uint64_t newer_than):
        """Share the newest message with its other readers. UNFIT if too many others are kept."""
        cdef ow_wait wait
        return self.finish(ow_pin(self.checked(False), newer_than, &self.claim, &wait), &wait, True)

    def put_back(self):
        """Return a message that was taken to its place in the queue."""
        cdef ow_wait wait
        return self.finish(ow_put_back(self.checked(True), &self.claim, &wait), &wait, False)

    def free(self):
        """Give the block back now, or, if it is exported, when the last reference goes."""
        if not self.exports:
            self.leave()
