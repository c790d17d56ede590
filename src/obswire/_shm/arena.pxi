# An arena that this process has joined, and the common case of sending and receiving.

cdef uint64_t NO_LIMIT = 0xFFFFFFFFFFFFFFFFULL
cdef uint64_t READ_AT_ONCE = 32 * 1024 * 1024  # of the newest message, between two confirmations
cdef uint64_t NEIGHBOURS = 64 * 1024  # blocks with less between them may share a page
cdef uint64_t PREFETCHED = 2048  # bytes of the next message
cdef object DONE = Outcome.DONE


cdef char* address_of(memory) except NULL:
    if not is_exactly(memory, PyArray_Type) or memory.ctypes.data % ALIGNMENT:
        raise Broken("Ray did not give obswire 64-byte aligned memory. Use a Ray version "
                     "that obswire was tested with.")
    return PyArray_BYTES(<PyArrayObject*>memory)


cdef inline void prefetch_next_body(const char* message, uint64_t size) noexcept:
    """Start to fetch the cache lines that the next message will be written to, if it is like this.

    A receiver has read them since they were last written, so they may be far away. The address is
    only a hint to the CPU, so it need not be valid.
    """
    cdef uint64_t at = (<const Preamble*>message).table_offset
    cdef uint64_t end = min(size, at + PREFETCHED)
    while at < end:
        ow_will_write(message + padded(size, ALIGNMENT) + at)
        at += ALIGNMENT


@cython.final
@cython.no_gc
cdef class Arena:
    """This process's place in an arena. `Arena()` is in none, and passes all work to Python."""

    def __init__(self, memory=None, list leftovers=None):
        self.end_reason = EndReason.NOT_JOINED
        if memory is None:
            return
        self.base = address_of(memory)
        cdef ow_status status = ow_join(&self.region, self.base, len(memory))
        if status == OW_FOREIGN:
            raise Broken(
                f"Its memory has layout version {(<ow_header*>self.base).version}, but "
                f"this process's obswire needs version {LAYOUT_VERSION}. Install the same "
                "obswire release for the driver and for all workers."
            )
        if status == OW_NO_ROW:
            raise NoRow(f"It has room for {self.region.peer_count} processes on a node, "
                          "and all places are taken. Give it a larger `capacity`.")
        if status != OW_OK:
            raise Broken("The system refused the semaphores that obswire sleeps on. Run the "
                         "driver and Ray as the same user.")
        self.memory, self.forks, self.spares = memory, forks, []
        self.joined = self.attached = True
        self.leftovers = [] if leftovers is None else leftovers
        self.end_reason = EndReason.FORKED  # the one way to lose an arena that nobody announces

    def __dealloc__(self):
        self.leave_now()

    cdef bint is_usable(self) noexcept:
        return self.attached and self.forks == forks

    cdef bint is_member(self) noexcept:
        """Checked before every write to the arena."""
        return self.joined and self.forks == forks

    cdef bint needs_memory(self) noexcept:
        """A lease without a block does not count: a traceback may keep one until a collection."""
        cdef void* lease = self.leases
        while lease and not ((<Lease>lease).claim.block or (<Lease>lease).data):
            lease = (<Lease>lease).older
        return lease != NULL or self.calls != 0

    cdef void leave_now(self) noexcept:
        if self.is_member():
            ow_leave(&self.region)
            ow_forget(&self.region)
        self.joined = self.attached = False
        self.spares = None
        if self.forks != forks:
            Py_INCREF(self.memory)  # a child that dropped the view would unpin it for its parent
        if not self.needs_memory():
            self.memory = None

    cdef void leave_if_done(self) noexcept:
        if not self.attached and not self.needs_memory():
            self.leave_now()

    cdef void end_call(self) noexcept:
        self.calls -= 1
        self.leave_if_done()

    cdef void sleep(self, ow_wait* wait, uint64_t nanoseconds) noexcept:
        self.calls += 1
        with nogil:
            ow_sleep(&self.region, wait, nanoseconds)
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
        if wait.starving and self.is_member():
            self.last_sleep = ow_os_now() - now
            ow_count_starved(&self.region, self.last_sleep)
        PyErr_CheckSignals()
        return self.is_usable()

    cdef inline void prefetch_lock(self) noexcept:
        """Start to fetch the lock's cache lines from the other core, ahead of some other work."""
        if self.is_usable():
            ow_will_lock(&self.region)

    cdef ow_region* checked(self) except NULL:
        if not self.is_usable():
            raise Moved if self.end_reason is EndReason.MOVED else Broken(self.end_reason)
        return &self.region

    cdef object outcome(self, ow_status status, ow_wait* wait):
        """The one place where a status becomes an Outcome, a Wait or an exception."""
        cdef Wait later
        if status == OW_OK:
            return DONE
        if status == OW_WAIT or status == OW_BUSY:
            later = Wait.__new__(Wait)
            later.arena, later.wait, later.for_lock = self, wait[0], status == OW_BUSY
            return later
        if status == OW_CLOSED:
            raise Closed(EndReason.CLOSED)
        if status == OW_BROKEN:
            raise Broken(EndReason.DESTROYED)
        if status == OW_HAS_MOVED:
            raise Moved
        if status == OW_MUST_GROW:
            return Outcome.MUST_GROW
        return Outcome.STALE if status == OW_STALE else Outcome.UNFIT

    # ---- The common case, start to finish ----

    cdef bint acquire(self, ow_claim* claim, uint64_t patience) except -1:
        """Get a block. After False, the claim may still be a place in the line of senders."""
        if not self.is_usable() or claim.size > self.region.max_message:
            return False
        cdef ow_wait wait
        cdef ow_status status
        cdef uint64_t deadline = 0
        while (status := ow_acquire(&self.region, claim, &wait)) != OW_OK:
            if status == OW_WAIT and not deadline and claim.size <= SMALL:
                wait.delay = GATHER_FOR if wait.spin and not self.has_short_queue() else 0
            if not self.sleep_briefly(status, &wait, patience, &deadline):
                return False
        return True

    cdef bint fill(self, ow_claim* claim, Draft draft, const char* data,
                   uint64_t patience) except -1:
        """Get a block, and write `draft` to it, or else the bytes at `data`."""
        if not self.acquire(claim, patience):
            return False
        cdef char* block = self.base + claim.offset
        if draft is None:
            copy_message(block, data, claim.size, claim.backlog)
        else:
            draft.write_to(block, claim.backlog, True)
        if claim.size <= SMALL and self.is_usable():
            prefetch_next_body(block, claim.size)
        return self.is_usable()

    cdef bint commit(self, ow_claim* claim) except -1:
        """Queue a block that has been written."""
        if not self.is_usable():
            return False
        cdef ow_wait wait
        cdef ow_status status
        cdef uint64_t deadline = 0
        while (status := ow_commit(&self.region, claim, &wait)) != OW_OK:
            if not self.sleep_briefly(status, &wait, FIRST_WAIT, &deadline):
                return False
        return True

    cdef void end_claim(self, ow_claim* claim) noexcept:
        """End a call, and give back its block unless that was handed over."""
        if claim.block and self.is_member():
            ow_release(&self.region, claim)
        self.end_call()

    cdef bint deliver(self, ow_claim* claim, Draft draft, const char* data,
                      uint64_t patience) except -1:
        """Queue `draft`, or else the bytes at `data`. False leaves no trace."""
        self.calls += 1
        try:
            return self.fill(claim, draft, data, patience) and self.commit(claim)
        finally:
            self.end_claim(claim)

    cdef bint deliver_draft(self, Draft draft, uint64_t patience) except -1:
        cdef ow_claim claim
        memset(&claim, 0, sizeof(claim))
        claim.size, claim.pickled = draft.size, draft.pickled
        return draft.handles is None and self.deliver(&claim, draft, NULL, patience)

    cdef inline object send_at_once(self, value, uint64_t patience):
        """Send `value` and return None. If that takes anything more, return it as a Draft."""
        global has_sent
        has_sent = True
        self.prefetch_lock()
        cdef Draft draft = measured(value, True)
        if not self.deliver_draft(draft, patience):
            return draft
        recycle(draft)

    def offer(self, Draft draft not None):
        """Send a draft if there is room at once, and return whether there was."""
        return self.deliver_draft(draft, 0)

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

    def poll(self, timeout, bint writable, /):
        """The next message as a Batch, if it is there at once. `timeout` is only checked."""
        patience_for(timeout)
        return self.lend(0, writable)

    cdef bint has_short_queue(self) noexcept:
        """Whether its senders would be blocked before a few messages have gathered."""
        return 0 < ow_queue_in(&self.region).maxsize < 64 or self.region.block_limit < 256

    cdef BatchBase lend(self, uint64_t patience, bint writable):
        self.prefetch_lock()
        # Both are made first, so that running out of memory cannot lose a message.
        cdef Lease lease = Lease.__new__(Lease)
        batch = new_batch(lease)
        lease.writable = writable
        return batch if self.take(lease, patience) else None

    cdef bint take(self, Lease lease, uint64_t patience) except -1:
        """Give the next message to a lease that has no block, if the message may be lent."""
        global has_sent
        cdef uint64_t deadline = 0
        cdef ow_wait wait
        cdef ow_status status
        if not self.is_usable() or self.leftovers:
            return False
        cdef ow_claim* claim = &lease.claim
        while (status := ow_take(&self.region, claim, OW_TAKE_PLAIN, NO_LIMIT, &wait)) != OW_OK:
            if status == OW_WAIT and not (has_sent or deadline):
                wait.spin = self.last_sleep < SLOW_STREAM
                wait.delay = GATHER_FOR if self.may_gather and wait.spin else 0
            if not self.sleep_briefly(status, &wait, patience, &deadline):
                return False
        if not deadline:  # it was there at once, so the last sleep may just have been slow to end
            self.last_sleep = 0
        has_sent, self.may_gather = False, claim.size <= SMALL and not self.has_short_queue()
        lease.join(self)
        lease.open()
        return True

    # ---- Single attempts, which return a Wait if they should be made again ----

    def copy_newest(self, uint64_t newer_than, bint relayed):
        """A private copy of the newest message, its order and its token; or STALE."""
        cdef ow_wait wait
        cdef ow_glimpse glimpse
        cdef ow_status status = ow_peek(self.checked(), newer_than, &glimpse, &wait)
        if status != OW_OK:
            return self.outcome(status, &wait)
        glimpse.relayed = relayed
        if ow_overflow_size(glimpse.token):  # a stub's bytes mean nothing, so one will do
            glimpse.size = 1
        cdef Buffer copy = private_buffer(glimpse.size, self.spares)
        cdef uint64_t part, done = 0
        while done < glimpse.size:
            part = min(glimpse.size - done, READ_AT_ONCE)
            self.checked()
            self.calls += 1
            copy_bytes(copy.data + done, self.base + glimpse.offset + done, part, done)
            self.end_call()
            done += part
            if (outcome := self.confirm(&glimpse, done == glimpse.size)) is not DONE:
                return outcome
        return copy, glimpse.order, glimpse.token

    cdef object confirm(self, ow_glimpse* glimpse, bint finished):
        cdef ow_wait wait
        cdef ow_status status
        cdef uint64_t deadline = 0
        while (status := ow_confirm(self.checked(), glimpse, finished, &wait)) != OW_OK:
            if not self.sleep_briefly(status, &wait, FIRST_WAIT, &deadline):
                break
        return self.outcome(status, &wait)

    def watch(self, uint64_t order):
        """DONE, once a message whose order is above `order` is queued. Nothing is taken."""
        cdef ow_wait wait
        return self.outcome(ow_watch(self.checked(), order, &wait), &wait)

    def requeue(self, Buffer message not None):
        """Undo the receiving of a message, by a copy of it. UNFIT if there is no room."""
        cdef ow_wait wait
        if message.data == NULL:
            raise Released("This buffer has no bytes.")
        return self.outcome(ow_requeue(self.checked(), message.data, message.size, &wait), &wait)

    # ---- Looking, without the lock ----

    @property
    def is_attached(self):
        return self.is_usable()

    @property
    def is_idle(self):
        """Whether it is certain that the channel is open and has nothing for this process."""
        return (self.is_usable() and not self.leftovers and not ow_flags(&self.region)
                and not ow_queued(&self.region))

    def check(self):
        """Raise `Moved` or `Broken`, unless the channel is still in this arena."""
        self.outcome(ow_end_status(ow_flags(self.checked())), NULL)

    def counts(self):
        """The messages sent so far, and those that this process could receive now."""
        self.check()
        return ow_queue_in(&self.region).sent, ow_queued(&self.region) + len(self.leftovers)

    @property
    def growth_would_help(self):
        """Whether a sender that has no room would get some by asking for a larger arena."""
        return ow_growth_would_help(self.checked())

    @property
    def rebuilds(self):
        """How often the arena has been repaired after a process died with the lock."""
        return self.checked().header.rebuilds

    @property
    def capacity(self):
        return self.checked().header.capacity

    @property
    def max_message_size(self):
        return self.checked().max_message

    @property
    def flags(self):
        return Flag(ow_flags(self.checked()))

    @property
    def sent(self):
        return ow_queue_in(self.checked()).sent

    @property
    def progress(self):
        """A number that changes whenever a server takes or answers a call."""
        return ow_queue_in(self.checked()).received + ow_queue_in(self.checked()).answered

    @property
    def is_serving(self):
        """Whether a server has a call that it has yet to answer."""
        return ow_is_serving(self.checked())

    def until_abandoned(self):
        """A Wait that ends when, from now on, a caller gives up a call that a server has."""
        return Wait(self, (OW_ABANDONED_BELL, ow_rings(self.checked(), OW_ABANDONED_BELL), False, 0))

    @property
    def dropped(self):
        return ow_queue_in(self.checked()).dropped

    @property
    def refused_pins(self):
        """How often a reader was handed a copy because other versions were being kept."""
        return ow_queue_in(self.checked()).history.refused_pins

    @property
    def queued(self):
        return ow_queued(self.checked())

    @property
    def queued_bytes(self):
        return self.checked().header.bytes[<int>OW_QUEUED]

    @property
    def blocked_senders(self):
        return self.checked().header.count[<int>OW_WAITING]

    @property
    def held(self):
        return self.checked().header.count[<int>OW_HELD]

    @property
    def held_bytes(self):
        return self.checked().header.bytes[<int>OW_HELD]

    def has_peer(self, uint32_t pid):
        return ow_has_peer(self.checked(), pid)

    # ---- Ending ----

    def raise_flags(self, uint32_t flags):
        if self.is_usable():
            ow_raise_flags(&self.region, flags)

    def detach(self, end_reason):
        """Begin nothing new, wake our waiters, and leave when the last lease is gone."""
        if self.is_usable():
            self.attached, self.end_reason = False, end_reason
            if self.calls:
                ow_wake_all(&self.region)
            self.leave_if_done()

    def abandon(self, end_reason):
        """Leave now, with a private copy of what is leased. Afterwards nothing is written."""
        self.detach(end_reason)
        # The wait is bounded, since a signal handler may have called us from inside such a call.
        cdef uint64_t deadline = ow_os_now() + 30 * OW_SECOND
        while self.is_member() and self.calls and ow_os_now() < deadline:
            with nogil:
                ow_os_nap(OW_MILLISECOND)
        try:
            self.make_leases_private()
        finally:
            self.leave_now()

    def open_leases(self):
        """The leases that have bytes."""
        cdef list found = []
        cdef void* lease = self.leases
        while lease:
            if (<Lease>lease).data:
                found.append(<Lease>lease)
            lease = (<Lease>lease).older
        return found

    def make_leases_private(self):
        """Have every view keep its values, whatever becomes of the arena. It is of no use after."""
        if self.is_private or not self.joined:
            return
        cdef size_t start = 0, end = 0
        spans = sorted([(<size_t>(<Lease>each).data, (<Lease>each).size)
                        for each in self.open_leases()])
        # Neighbours are copied together, since a process may have only so many mappings.
        for address, size in [*spans, (NO_LIMIT, 0)]:
            if address - end > NEIGHBOURS or not end:
                if end and not ow_os_make_private(<char*>start, end - start):
                    raise MemoryError("There is no memory for a copy of the views that are kept.")
                start = address
            end = max(end, address + size)
        self.is_private = True
