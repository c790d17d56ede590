# A server's side of a service.

cdef uint64_t SHORT_GATHERING = 2 * OW_SECOND  # in a longer wait, a Ray task gives up its CPU


cdef inline uint64_t sender_at(const char* message) noexcept:
    cdef const Preamble* head = <const Preamble*>message
    return <uint64_t>(<const uint32_t*>head.sender.node)[0] << 32 | head.sender.pid


def sender_of(Buffer message not None):
    """A number that is the same for the messages of one process, on whichever node it is."""
    return sender_at(message.data)


@cython.final
@cython.no_gc
cdef class Group:
    """Calls that one server has taken. Those without a reply are dropped when this is freed.

    It starts empty. It takes up to `most` calls, and waits `wait` seconds for more than the first.
    It looks at no more than the first `window` in the queue.
    """

    def __init__(self, list unreleased not None, uint32_t most, double wait, uint32_t window):
        self.unreleased, self.most, self.wait = unreleased, most, min(wait, 1e9)
        self.window, self.stacks = min(window, most), True

    def __dealloc__(self):
        self.drop_all()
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
        cdef uint32_t room = min(self.window, ow_queued(region) + TAKEN_AT_ONCE)
        cdef uint64_t now = ow_os_now() if self.wait else 0
        cdef ow_when when = OW_WITH_QUORUM if self.wait else OW_AT_ONCE
        if self.deadline and now >= self.deadline:
            when = OW_OVERDUE
        self.make_room(room)
        cdef ow_status status = ow_take_calls(region, self.calls, room, self.most, when,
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
        if self.unreleased or not arena.is_usable():
            return False
        self.arena = arena
        while (status := self.attempt(&wait)) != OW_OK:
            if not arena.sleep_briefly(status, &wait, FIRST_WAIT, &deadline):
                return False
        self.read(0)
        return True

    def take(self, Arena arena not None, uint64_t copy_limit):
        """Take calls, and set `value` if they are plain, or else `messages`.

        With a `copy_limit` it sets `messages`, and takes only the requests that fit in those bytes.
        """
        cdef ow_wait wait
        self.arena = arena
        cdef ow_status status = self.attempt(&wait)
        if status == OW_OK:
            self.read(copy_limit)
        return arena.outcome(status, &wait)

    cdef int read(self, uint64_t copy_limit) except -1:
        cdef Arena arena = self.arena
        cdef uint32_t index
        cdef uint64_t size, room = copy_limit or NO_LIMIT
        arena.calls += 1  # a large copy releases the GIL
        try:
            if self.stacks and not copy_limit and self.stack():
                return 0
            messages = []
            for index in range(self.count):
                size = (ow_overflow_size(self.calls[index].request.token)
                        or self.calls[index].request.size)
                if size > room:
                    self.next_size = size
                    self.keep_only(range(index))
                    break
                room -= size
                messages.append((copy_of(arena, &self.calls[index].request),
                                 self.calls[index].request.token))
            self.messages = messages
        except BaseException:
            self.keep_only(())
            raise
        finally:
            arena.end_call()
        return 0

    cdef bint stack(self) except -1:
        """Stack the calls that are like the first, and return the others to the queue."""
        cdef MessageStacker stacker = stacker_for_group(self.count)
        cdef const char* request
        cdef uint32_t index
        cdef set passed_over = None  # callers whose later calls must wait, to keep their order
        cdef list kept = None
        for index in range(self.count):
            if ow_overflow_size(self.calls[index].request.token):
                return False
            request = self.arena.base + self.calls[index].request.offset
            if kept is None or sender_at(request) not in passed_over:
                if stacker.add_laid_out(request, self.calls[index].request.size):
                    if kept is not None:
                        kept.append(index)
                    continue
                if index == 0 or self.is_lenient:
                    return False
            if kept is None:
                passed_over, kept = set(), list(range(index))
            passed_over.add(sender_at(request))
        if kept is not None:
            self.keep_only(kept)
        self.value = stacker.result()
        return True

    cdef void release_at(self, uint32_t index, ow_release_as how) noexcept:
        if self.calls[index].call.name:
            release_call(self.arena, self.unreleased, &self.calls[index].call, how)

    def keep_only(self, indices):
        """Return all the other calls to the queue, and number these from 0."""
        cdef uint32_t index, count = 0
        kept = set(indices)
        for index in reversed(range(self.count)):  # each then goes to the head, with no search
            if index not in kept:
                self.release_at(index, OW_RETURN_CALL)
                self.has_returned = True
        for index in range(self.count):
            if self.calls[index].call.name:
                self.calls[count] = self.calls[index]
                count += 1
        self.count, self.messages = count, None

    # ---- Looking ----

    cdef ow_taken* at(self, uint32_t index) except NULL:
        if index >= self.count:
            raise IndexError(f"There is no call {index} among {self.count}.")
        return &self.calls[index]

    @property
    def is_gathering(self):
        """Whether there is a call to take, and it is waiting for more."""
        return self.deadline != 0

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
        self.release_at(index, OW_ORPHAN_CALL if orphaned else OW_DROP_CALL)

    cpdef void drop_all(self) noexcept:
        """Tell the callers that have no reply yet that none will come."""
        cdef uint32_t index
        for index in range(self.count):
            self.release_at(index, OW_DROP_CALL)


cdef inline bint is_over(ow_call* call, ow_status status) noexcept:
    """Whether this attempt at an answer has ended the call. If so, it is marked as dealt with."""
    if status == OW_OK or status == OW_STALE:
        call.name = 0
    return call.name == 0
