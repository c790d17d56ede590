# An arena that this process has joined, and the common case of sending and receiving.

cdef uint64_t FIRST_WAIT = 10 * OW_MILLISECOND  # longer waits are Python's
cdef uint64_t NO_LIMIT = 0xFFFFFFFFFFFFFFFFULL
cdef dict ON_FULL = dict(block=OW_BLOCK, drop_oldest=OW_DROP_OLDEST, keep_newest=OW_KEEP_NEWEST)

SHUT, SEALED, FAILED, DESTROYED = OW_SHUT, OW_SEALED, OW_FAILED, OW_DESTROYED


cpdef double seconds_of(timeout) except -1:
    """A user's timeout, checked; infinite for None."""
    cdef double seconds
    try:
        seconds = float("inf") if timeout is None else timeout
    except TypeError:
        raise TypeError(f"timeout={timeout!r} must be a number of seconds, or None") from None
    if not seconds >= 0:
        raise ValueError(f"timeout={timeout!r} must be 0 or more; None waits without limit")
    return seconds


cdef inline int64_t patience_for(timeout) except -1:
    """How long to wait here. Python starts the clock afterwards, so it must be a small share."""
    return FIRST_WAIT if timeout is None or seconds_of(timeout) >= 0.2 else 0


def format_arena(memory, uint64_t name, str on_full, uint64_t maxsize):
    """Make an empty arena of an array of zeros. `name` is random; a `maxsize` of 0 is no limit."""
    ow_format(address_of(memory), len(memory), name, ON_FULL[on_full], maxsize)


cdef char* address_of(memory) except NULL:
    if not is_exactly(memory, PyArray_Type) or memory.ctypes.data % ALIGNMENT:
        raise Broken("Ray did not give the channel 64-byte aligned memory. Use a Ray version "
                     "that obswire was tested with.")
    return PyArray_BYTES(<PyArrayObject*>memory)


@cython.final
@cython.no_gc
cdef class Wait:
    """What an attempt returns when it should be made again: sleep on this first."""

    cdef Arena arena
    cdef ow_wait wait
    cdef readonly bint for_lock

    @property
    def is_short(self):
        """Whether it should end too soon to be worth giving up a Ray task's CPU for."""
        return self.for_lock or self.wait.limit != 0

    @property
    def bell(self):
        """What to listen to and how often it had rung, for `Arena.wait_for` in another process."""
        return self.wait.bell, self.wait.seen, self.wait.limit

    @property
    def key(self):
        """Equal for waits that end together."""
        return id(self.arena), self.bell

    def sleep(self, double seconds):
        """Sleep without the GIL, for at most this long."""
        if self.arena.is_usable():
            self.arena.sleep(&self.wait, <uint64_t>(seconds * OW_SECOND))


@cython.final
@cython.no_gc
cdef class Arena:
    """This process's place in an arena. `Arena()` is in none, and passes all work to Python."""

    cdef ow_arena arena
    cdef object memory  # the view that pins it in Ray's store, until no lease needs it
    cdef char* base
    cdef uint64_t forks
    cdef bint joined  # whether we have a row
    cdef bint attached  # whether new work may begin
    cdef size_t leases, calls  # what still needs the memory; `calls` may be running without the GIL
    cdef readonly str fate  # why it is not attached
    cdef list spares  # the memory of a copy of the newest message that is no longer used
    cdef object __weakref__

    def __init__(self, memory=None):
        self.fate = "This process has not joined the channel."
        if memory is None:
            return
        self.base = address_of(memory)
        cdef ow_status status = ow_join(&self.arena, self.base, len(memory))
        if status == OW_FOREIGN:
            raise Broken(
                f"The channel's memory has layout version {(<ow_header*>self.base).version}, but "
                f"this process's obswire needs version {LAYOUT_VERSION}. Install the same "
                "obswire release for the driver and for all workers."
            )
        if status == OW_CROWDED:
            raise Broken(f"The channel has room for {self.arena.peer_count} processes on a node, "
                         "and all places are taken. Give it a larger `capacity`.")
        if status != OW_OK:
            raise Broken("The system refused the semaphores that the channel sleeps on. Run the "
                         "driver and Ray as the same user.")
        self.memory, self.forks, self.spares = memory, forks, []
        self.joined = self.attached = True
        self.fate = "A forked child cannot use its parent's channel. Use a Ray task or actor."

    def __dealloc__(self):
        self.leave_now()

    cdef inline bint is_usable(self) noexcept:
        return self.attached and self.forks == forks

    cdef inline bint is_member(self) noexcept:
        """Checked before every write to the arena."""
        return self.joined and self.forks == forks

    cdef void leave_now(self) noexcept:
        if self.is_member():
            ow_leave(&self.arena)
            ow_forget(&self.arena)
        self.joined = self.attached = False
        self.spares = None
        if self.forks != forks:
            Py_INCREF(self.memory)  # a child that dropped the view would unpin it for its parent
        if not self.leases and not self.calls:
            self.memory = None

    cdef inline void leave_if_done(self) noexcept:
        if not self.attached and not self.leases and not self.calls:
            self.leave_now()

    cdef inline void end_call(self) noexcept:
        self.calls -= 1
        self.leave_if_done()

    cdef void sleep(self, ow_wait* wait, uint64_t nanoseconds) noexcept:
        self.calls += 1
        with nogil:
            ow_sleep(&self.arena, wait, nanoseconds)
        self.end_call()

    cdef bint sleep_briefly(self, ow_status status, ow_wait* wait, uint64_t patience,
                            uint64_t* deadline) except -1:
        """Whether another attempt is worth making. The first call sets the deadline."""
        if (status != OW_WAIT and status != OW_BUSY) or not patience:
            return False
        cdef uint64_t now = ow_os_now()
        if not deadline[0]:
            deadline[0] = now + patience
        if now >= deadline[0]:
            return False
        self.sleep(wait, deadline[0] - now)
        PyErr_CheckSignals()
        return self.is_usable()

    cdef inline ow_arena* checked(self) except NULL:
        if not self.is_usable():
            raise Broken(self.fate)
        return &self.arena

    cdef object outcome(self, ow_status status, ow_wait* wait):
        """The one place where a status becomes a Wait, a truth value or an exception."""
        cdef Wait later
        if status == OW_WAIT or status == OW_BUSY:
            later = Wait.__new__(Wait)
            later.arena, later.wait, later.for_lock = self, wait[0], status == OW_BUSY
            return later
        if status == OW_CLOSED:
            raise Closed(CLOSED_FATE)
        if status == OW_BROKEN:
            raise Broken(DESTROYED_FATE)
        return status == OW_OK

    # ---- The common case, start to finish ----

    cdef bint deliver(self, ow_claim* claim, Draft draft, const char* data,
                      uint64_t patience) except -1:
        """Queue `draft`, or else the bytes at `data`. False leaves no trace."""
        if not self.is_usable() or claim.size > self.arena.max_message:
            return False
        cdef ow_wait wait
        cdef ow_status status
        cdef uint64_t deadline = 0
        self.calls += 1
        try:
            while (status := ow_acquire(&self.arena, claim, &wait)) != OW_OK:
                if not self.sleep_briefly(status, &wait, patience, &deadline):
                    return False
            if draft is None:
                copy_bytes(self.base + claim.offset, data, claim.size, claim.backlog)
            else:
                draft.write_to(self.base + claim.offset, claim.backlog, True)
            if not self.is_usable():
                return False
            deadline = 0
            while (status := ow_commit(&self.arena, claim, &wait)) != OW_OK:
                if not self.sleep_briefly(status, &wait, FIRST_WAIT, &deadline):
                    return False
            return True
        finally:
            if claim.block and self.is_member():
                ow_release(&self.arena, claim)
            self.end_call()

    def send(self, value, timeout):
        """Send `value` and return None. If that takes anything more, return it as a Draft."""
        cdef uint64_t patience = patience_for(timeout)
        cdef Draft draft = measured(value, True)
        cdef ow_claim claim
        memset(&claim, 0, sizeof(claim))
        claim.size, claim.pickled = draft.size, draft.pickled
        if draft.handles is not None or not self.deliver(&claim, draft, NULL, patience):
            return draft
        recycle(draft)

    def forward(self, message):
        """Queue the bytes of a message from another node, if there is room at once."""
        cdef Py_buffer buffer
        cdef ow_claim claim
        PyObject_GetBuffer(message, &buffer, PyBUF_SIMPLE)
        memset(&claim, 0, sizeof(claim))
        claim.size, claim.relayed = buffer.len, True
        try:
            return buffer.len > 0 and self.deliver(&claim, None, <const char*>buffer.buf, 0)
        finally:
            PyBuffer_Release(&buffer)

    def receive(self, timeout, bint writable):
        """The next message as a Batch, or None if that takes anything more."""
        return self.lend(patience_for(timeout), writable)

    cdef BatchBase lend(self, uint64_t patience, bint writable):
        cdef uint64_t deadline = 0
        cdef ow_wait wait
        cdef ow_status status
        # Both are made first, so that running out of memory cannot lose a message.
        cdef Lease lease = Lease.__new__(Lease)
        batch = new_batch(lease)
        if not self.is_usable():
            return None
        cdef ow_claim* claim = &lease.claim
        while (status := ow_take(&self.arena, claim, OW_TAKE_PLAIN, NO_LIMIT, &wait)) != OW_OK:
            if not self.sleep_briefly(status, &wait, patience, &deadline):
                return None
        lease.join(self)
        lease.open()
        lease.writable = writable
        return batch

    # ---- Single attempts, which return a Wait if they should be made again ----

    def copy_newest(self, uint64_t newer_than):
        """A private copy of the newest message, or False if it was replaced meanwhile."""
        cdef ow_wait wait
        cdef ow_glimpse glimpse
        cdef ow_status status = ow_peek(self.checked(), newer_than, &glimpse, &wait)
        if status != OW_OK:
            return self.outcome(status, &wait)
        cdef Buffer copy = private_buffer(glimpse.size, self.spares)
        cdef uint64_t deadline = 0
        self.checked()
        self.calls += 1
        copy_bytes(copy.data, self.base + glimpse.offset, glimpse.size, 0)
        self.end_call()
        while (status := ow_confirm(self.checked(), &glimpse, &wait)) != OW_OK:
            if not self.sleep_briefly(status, &wait, FIRST_WAIT, &deadline):
                return self.outcome(status, &wait)
        return copy, glimpse.order, glimpse.token

    def has_newer(self, uint64_t order):
        """True, once there is a message after that one."""
        cdef ow_wait wait
        cdef ow_glimpse glimpse
        return self.outcome(ow_peek(self.checked(), order, &glimpse, &wait), &wait)

    def reap(self):
        """Free what dead processes held. For the keeper only."""
        cdef ow_wait wait
        return self.outcome(ow_reap(self.checked(), &wait), &wait)

    def tokens(self):
        """The tokens of all live messages."""
        cdef ow_wait wait
        cdef uint32_t found
        tokens = np.empty(self.checked().descriptor_count, np.uint64)
        cdef uint64_t* data = <uint64_t*>PyArray_BYTES(<PyArrayObject*>tokens)
        cdef ow_status status = ow_tokens(self.checked(), data, &found, &wait)
        return set(tokens[:found].tolist()) if status == OW_OK else self.outcome(status, &wait)

    def census(self, bint force):
        """Totals, and a row for each process. With `force`, it does without a busy lock."""
        cdef ow_wait wait
        cdef ow_census census
        cdef uint32_t row, count = self.checked().peer_count
        rows = np.zeros(count * sizeof(ow_peer_census), np.uint8)
        cdef ow_peer_census* peers = <ow_peer_census*>PyArray_BYTES(<PyArrayObject*>rows)
        cdef ow_status status = ow_count(self.checked(), force, &census, peers, &wait)
        if status != OW_OK:
            return self.outcome(status, &wait)
        totals = dict(
            sent=census.sent, received=census.received, dropped=census.dropped,
            copied=census.copied, lost=census.lost, pickled=census.pickled,
            queued=census.count[<int>OW_QUEUED], queued_bytes=census.bytes[<int>OW_QUEUED],
            held=census.count[<int>OW_HELD], held_bytes=census.bytes[<int>OW_HELD],
            busy_bytes=census.bytes[<int>OW_WRITING] + census.bytes[<int>OW_READING],
            blocked_seconds=census.blocked_time * 1e-9,
        )
        return totals, [
            dict(pid=peers[row].pid, sent=peers[row].sent, received=peers[row].received,
                 held=peers[row].held, held_bytes=peers[row].held_bytes,
                 held_seconds=peers[row].held_time * 1e-9,
                 blocked_seconds=peers[row].blocked_time * 1e-9)
            for row in range(count) if peers[row].pid
        ]

    # ---- Looking, without the lock ----

    @property
    def is_attached(self):
        return self.is_usable()

    @property
    def capacity(self):
        return self.checked().header.capacity

    @property
    def max_message_size(self):
        return self.checked().max_message

    @property
    def maxsize(self):
        return self.checked().header.maxsize

    @property
    def flags(self):
        return ow_flags(self.checked())

    @property
    def sent(self):
        return self.checked().header.sent

    @property
    def dropped(self):
        return self.checked().header.dropped

    @property
    def queued(self):
        return self.checked().header.count[<int>OW_QUEUED]

    @property
    def queued_bytes(self):
        return self.checked().header.bytes[<int>OW_QUEUED]

    @property
    def held(self):
        return self.checked().header.count[<int>OW_HELD]

    @property
    def held_bytes(self):
        return self.checked().header.bytes[<int>OW_HELD]

    def has_peer(self, uint32_t pid):
        return ow_has_peer(self.checked(), pid)

    def wait_for(self, tuple bell):
        """The Wait whose `bell` this is."""
        cdef Wait later = Wait.__new__(Wait)
        later.arena = self
        later.wait.bell, later.wait.seen, later.wait.limit = bell
        return later

    # ---- Ending ----

    def raise_flags(self, uint32_t flags):
        if self.is_usable():
            ow_raise_flags(&self.arena, flags)

    def detach(self, str fate):
        """Begin nothing new, wake our waiters, and leave when the last lease is gone."""
        if self.is_usable():
            self.attached, self.fate = False, fate
            if self.calls:
                ow_wake_all(&self.arena)
            self.leave_if_done()

    def abandon(self, str fate):
        """Leave now, leases or not. Once this returns, this process writes no more."""
        self.detach(fate)
        # Bounded, since a signal handler may have called us from inside one of the calls.
        cdef uint64_t deadline = ow_os_now() + 30 * OW_SECOND
        while self.is_member() and self.calls and ow_os_now() < deadline:
            with nogil:
                ow_os_nap(OW_MILLISECOND)
        self.leave_now()


CLOSED_FATE = ("The channel was closed, by `close()` or `close_after()`: nothing can be sent, and "
               "nothing comes after what it held then. To go on, make a new one.")
DESTROYED_FATE = ("The channel was destroyed, by `destroy()` or by the end of its creator's `with` "
                  "block. To let receivers finish first, use `close()`.")
