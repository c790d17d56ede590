# A server's side of a service.

cdef uint64_t SHORT_GATHERING = 2 * OW_SECOND  # in a longer wait, a Ray task gives up its CPU


@cython.final
@cython.no_gc
cdef class Group:
    """Calls that one server has taken. Those without a reply are dropped when this is freed.

    It starts empty. It takes up to `most` calls, and waits `wait` seconds for more than the first.
    """

    def __init__(self, list strays not None, uint32_t most, double wait):
        self.strays, self.most, self.wait = strays, most, min(wait, 1e9)

    def __dealloc__(self):
        cdef uint32_t index
        for index in range(self.count):
            self.part_with(index, OW_DROP_CALL)
        PyMem_Free(self.calls)

    def __len__(self):
        return self.count

    # ---- Taking ----

    cdef int make_room(self, uint32_t count) except -1:
        cdef void* calls = PyMem_Realloc(self.calls, count * sizeof(ow_taken))
        if calls == NULL:
            raise MemoryError
        self.calls = <ow_taken*>calls
        return 0

    cdef ow_status attempt(self, ow_wait* wait) except *:
        cdef ow_region* region = self.arena.checked()
        cdef uint32_t room = min(self.most, ow_queued(region) + TAKEN_AT_ONCE)
        cdef uint64_t now = ow_os_now() if self.wait else 0
        cdef ow_haste haste = OW_WITH_QUORUM if self.wait else OW_AT_ONCE
        if self.deadline and now >= self.deadline:
            haste = OW_OVERDUE
        self.make_room(room)
        cdef ow_status status = ow_take_calls(region, self.calls, room, self.most, haste,
                                              &self.count, wait)
        if status == OW_WAIT and wait.bell != OW_QUORUM_BELL:
            self.deadline = 0
        elif status == OW_WAIT:
            self.deadline = self.deadline or now + <uint64_t>(self.wait * OW_SECOND)
            wait.limit = self.deadline - now if self.deadline - now < SHORT_GATHERING else 0
        return status

    def take_soon(self, Arena arena not None):
        """The common case of `take`. False if it takes anything more."""
        cdef ow_wait wait
        cdef ow_status status
        cdef uint64_t deadline = 0
        if self.strays or not arena.is_usable():
            return False
        self.arena = arena
        while (status := self.attempt(&wait)) != OW_OK:
            if not arena.sleep_briefly(status, &wait, FIRST_WAIT, &deadline):
                return False
        self.read(True)
        return True

    def take(self, Arena arena not None, bint stacks):
        """Take calls, and set `value` if they are plain and `stacks` is true, or else `messages`."""
        cdef ow_wait wait
        self.arena = arena
        cdef ow_status status = self.attempt(&wait)
        if status == OW_OK:
            self.read(stacks)
        return arena.outcome(status, &wait)

    cdef int read(self, bint stacks) except -1:
        cdef Arena arena = self.arena
        cdef uint32_t index
        arena.calls += 1  # a large copy releases the GIL
        try:
            if not (stacks and self.stack()):
                self.messages = []
                for index in range(self.count):
                    self.messages.append((copy_of(arena, &self.calls[index].request),
                                          self.calls[index].request.token))
        except BaseException:
            self.keep_only([])
            raise
        finally:
            arena.end_call()
        return 0

    cdef bint stack(self) except -1:
        """Stack the calls that are like the first, and return the others to the queue."""
        cdef Stacker stacker = new_stacker(self.count, 0, None)
        cdef ow_taken* taken
        cdef uint32_t index
        cdef set passed_over = None  # callers whose later calls must wait, to keep their order
        for index in range(self.count):
            taken = &self.calls[index]
            if passed_over is None or taken.caller not in passed_over:
                if stacker.add(self.arena.base + taken.request.offset, taken.request.size):
                    continue
                if index == 0:
                    return False
            passed_over = passed_over or set()
            passed_over.add(taken.caller)
            self.part_with(index, OW_RETURN_CALL)
        if passed_over is not None:
            self.close_gaps()
        self.value = stacker.result()
        return True

    cdef void part_with(self, uint32_t index, ow_parting parting) noexcept:
        if self.calls[index].call.name:
            let_go(self.arena, self.strays, &self.calls[index].call, parting)

    cdef void close_gaps(self) noexcept:
        cdef uint32_t index, kept = 0
        for index in range(self.count):
            if self.calls[index].call.name:
                self.calls[kept] = self.calls[index]
                kept += 1
        self.count = kept

    def keep_only(self, list indices not None):
        """Return all the other calls to the queue, and number these from 0."""
        cdef uint32_t index
        kept = set(indices)
        for index in range(self.count):
            if index not in kept:
                self.part_with(index, OW_RETURN_CALL)
        self.close_gaps()
        self.messages = None

    # ---- Looking ----

    cdef ow_taken* at(self, uint32_t index) except NULL:
        if index >= self.count:
            raise IndexError(f"There is no call {index} among {self.count}.")
        return &self.calls[index]

    @property
    def is_gathering(self):
        """Whether there is a call to take, and it is waiting for more."""
        return self.deadline != 0

    def caller(self, uint32_t index):
        """A number that is the same for the calls of one process."""
        return self.at(index).caller

    def is_open(self, uint32_t index):
        """Whether the call has yet to be answered or dropped."""
        return self.at(index).call.name != 0

    def is_abandoned(self, uint32_t index):
        """Whether its caller is known to have gone."""
        return ow_is_abandoned(self.arena.checked(), &self.at(index).call)

    def follow(self, Arena arena not None):
        """Go on in the arena where the service is now. Raises `Moved` if it is not there."""
        cdef uint32_t index
        arena.check()
        if arena is not self.arena:
            self.arena = arena
            for index in range(self.count):
                self.calls[index].call.block = 0

    # ---- Answering ----

    def reply(self, Unstacker rows not None):
        """The common case of answering each open call. False if some call takes anything more."""
        cdef Arena arena = self.arena
        cdef uint32_t index, bells = 0
        if rows.largest() > arena.region.max_message:
            return False
        arena.calls += 1
        try:
            for index in range(self.count):
                if self.calls[index].call.name:
                    if not self.answer_draft(&self.calls[index].call, rows.row(index), &bells):
                        return False
            return True
        finally:
            if arena.is_member():
                with nogil:
                    ow_ring_callers(&arena.region, &bells)
            arena.end_call()

    cdef bint answer_draft(self, ow_call* call, Draft draft, uint32_t* bells) except -1:
        cdef Arena arena = self.arena
        if not arena.is_usable() or draft.handles:
            return False
        cdef ow_wait wait
        cdef ow_status status
        cdef uint64_t deadline = 0
        cdef ow_claim claim
        memset(&claim, 0, sizeof(claim))
        claim.size = draft.size
        arena.calls += 1
        try:
            while (status := ow_acquire_reply(&arena.region, call, &claim, &wait)) == OW_BUSY:
                if not arena.sleep_briefly(status, &wait, FIRST_WAIT, &deadline):
                    return False
            if status == OW_OK:
                draft.write_to(arena.base + claim.offset, 0, True)
                if not arena.is_usable():
                    return False
                while (status := ow_answer(&arena.region, call, &claim, False, bells,
                                           &wait)) == OW_BUSY:
                    if not arena.sleep_briefly(status, &wait, FIRST_WAIT, &deadline):
                        return False
            return is_over(call, status)
        finally:
            arena.end_claim(&claim)

    def acquire(self, uint32_t index, Lease lease not None, uint64_t size, uint64_t token):
        """Get room for a reply. STALE if its caller has gone."""
        cdef ow_wait wait
        cdef ow_call* call = &self.at(index).call
        if not 0 < size <= lease.checked(False).max_message:
            raise TooLarge(f"A block cannot have {size} bytes.")
        lease.claim.size, lease.claim.token, lease.writable = size, token, True
        cdef ow_status status = ow_acquire_reply(lease.checked(False), call, &lease.claim, &wait)
        if status == OW_STALE:
            call.name = 0
        return lease.finish(status, &wait, True)

    def answer(self, uint32_t index, Lease lease not None, bint failed):
        """Hand over a reply that has been written."""
        cdef ow_wait wait
        cdef uint32_t bells = 0
        cdef ow_call* call = &self.at(index).call
        cdef ow_region* region = lease.checked(True)
        cdef ow_status status = ow_answer(region, call, &lease.claim, failed, &bells, &wait)
        is_over(call, status)
        ow_ring_callers(region, &bells)
        return lease.finish(status, &wait, False)

    def drop(self, uint32_t index, bint orphaned=False):
        """Tell a caller that no reply will come. It is `orphaned` if its real server has died."""
        self.at(index)
        self.part_with(index, OW_ORPHAN_CALL if orphaned else OW_DROP_CALL)


cdef inline bint is_over(ow_call* call, ow_status status) noexcept:
    """Whether this attempt at an answer has ended the call. If so, it is marked as dealt with."""
    if status == OW_OK or status == OW_STALE:
        call.name = 0
    return call.name == 0
