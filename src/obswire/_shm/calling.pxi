# A caller's side of a service.
#
# A process must release each call that it has made or taken. Where it cannot just then, because
# the service has moved or the lock stays busy, it notes the call in its list `unreleased`.

cdef void release_call(Arena arena, list unreleased, ow_call* call, ow_release_as how) noexcept:
    cdef ow_call leaving = call[0]
    cdef ow_wait wait
    cdef ow_status status = OW_HAS_MOVED
    call.name = 0
    if not leaving.name or arena.forks != forks:
        return
    if arena.attached:
        status = ow_release_call(&arena.region, &leaving, how, &wait)
    if status == OW_BUSY:
        arena.sleep(&wait, FIRST_WAIT)
        if arena.attached:
            status = ow_release_call(&arena.region, &leaving, how, &wait)
    if status == OW_BUSY or status == OW_HAS_MOVED:
        unreleased.append((leaving.name, <int>how))


def release_calls(Arena arena not None, list unreleased not None):
    """Release the calls that could not be released before."""
    cdef ow_wait wait
    cdef ow_call call
    cdef ow_status status
    cdef int how
    while unreleased:
        call.name, how = unreleased[0]
        call.block = 0
        status = ow_release_call(arena.checked(), &call, <ow_release_as>how, &wait)
        if status != OW_OK and status != OW_STALE:
            return arena.outcome(status, &wait)
        del unreleased[0]
    return DONE


cdef Buffer copy_of(Arena arena, ow_contents* contents):
    if ow_overflow_size(contents.token):  # a stub has nothing to read
        return private_buffer(0)
    cdef Buffer copy = private_buffer(contents.size)
    arena.calls += 1  # a large copy releases the GIL
    copy_bytes(copy.data, arena.base + contents.offset, contents.size, 0)
    arena.end_call()
    return copy


@cython.final
@cython.no_gc
cdef class Ticket:
    """One call, as its caller knows it. The caller hangs up when this object is freed."""

    def __init__(self, Arena arena not None, list unreleased not None):
        self.arena, self.unreleased = arena, unreleased

    def __dealloc__(self):
        self.hang_up()

    cpdef void hang_up(self) noexcept:
        """Be done with the call. A reply that has not come yet never will."""
        if self.call.name:
            release_call(self.arena, self.unreleased, &self.call, OW_HANG_UP)

    cdef bint place(self, ow_claim* claim, Draft draft, const char* data,
                    uint64_t patience) except -1:
        """Make the call with `draft`, or else the bytes at `data`. False leaves no trace."""
        cdef Arena arena = self.arena
        cdef ow_wait wait
        cdef ow_status status
        cdef uint64_t deadline = 0
        arena.calls += 1
        try:
            if not arena.fill(claim, draft, data, patience):
                return False
            while (status := ow_place_call(&arena.region, claim, self.is_awaited, &self.call,
                                           &wait)) != OW_OK:
                if not arena.sleep_briefly(status, &wait, FIRST_WAIT, &deadline):
                    return False
            return True
        finally:
            arena.end_claim(claim)

    cdef bint place_draft(self, Draft draft, uint64_t patience) except -1:
        cdef ow_claim claim
        memset(&claim, 0, sizeof(claim))
        claim.size, claim.pickled = draft.size, draft.pickled
        return draft.handles is None and self.place(&claim, draft, NULL, patience)

    def offer(self, message, bint awaited, bint relayed):
        """Make the call with a draft or a message's bytes, if there is room at once."""
        cdef Py_buffer buffer
        cdef ow_claim claim
        self.is_awaited = awaited
        if isinstance(message, Draft):
            return self.place_draft(message, 0)
        PyObject_GetBuffer(message, &buffer, PyBUF_SIMPLE)
        memset(&claim, 0, sizeof(claim))
        claim.size, claim.relayed = buffer.len, relayed
        try:
            return buffer.len > 0 and self.place(&claim, None, <const char*>buffer.buf, 0)
        finally:
            PyBuffer_Release(&buffer)

    def commit(self, Lease lease not None, bint awaited):
        """Make the call with a block that has been written."""
        cdef ow_wait wait
        cdef ow_region* region = lease.checked(True)
        self.arena, self.is_awaited = lease.arena, awaited
        return lease.finish(ow_place_call(region, &lease.claim, awaited, &self.call, &wait), &wait,
                            False)

    cdef ow_status listen(self, bint awaited, ow_wait* wait) except *:
        """If the call has ended, copy its reply and hang up, unless the reply has a token."""
        cdef Arena arena = self.arena
        cdef ow_stage stage = OW_NO_CALL
        cdef ow_contents contents
        cdef ow_status status = OW_STALE
        cdef Buffer reply = None
        if self.has_ended:
            return OW_OK
        if self.call.name:
            status = ow_listen(arena.checked(), &self.call, &stage, &contents, wait)
        if status == OW_WAIT and awaited and not self.is_awaited:
            status = ow_await_call(&arena.region, &self.call, wait)
            self.is_awaited = status == OW_OK
            return self.listen(False, wait) if self.is_awaited else status
        if status != OW_OK and status != OW_STALE:
            return status
        if stage == OW_ANSWERED or stage == OW_FAILED_CALL:
            reply = copy_of(arena, &contents)
        if not self.has_ended:  # another thread may have been quicker
            self.has_ended, self.stage, self.reply = True, stage, reply
            self.token = 0 if reply is None else contents.token
            if not self.token:
                self.hang_up()
        return OW_OK

    cdef bint wait_briefly(self, uint64_t patience) except -1:
        """Whether the call has been answered, by a reply that needs nothing more."""
        cdef ow_wait wait
        cdef ow_status status
        cdef uint64_t deadline = 0
        cdef Arena arena = self.arena
        if arena.is_usable():
            while (status := self.listen(True, &wait)) != OW_OK:
                if not arena.sleep_briefly(status, &wait, patience, &deadline):
                    break
        return self.stage == OW_ANSWERED and not self.token

    def wait(self, timeout):
        """The common case of waiting for `reply`. False if it takes anything more."""
        return self.wait_briefly(patience_for(timeout))

    def poll(self, Arena arena not None, bint awaited):
        """DONE once the call has ended. `arena` is where the service is now."""
        cdef ow_wait wait
        arena.checked()
        if arena is not self.arena:
            arena.check()  # another thread may already have followed it further
            self.arena, self.call.block = arena, 0
        return arena.outcome(self.listen(awaited, &wait), &wait)

    def replace_reply(self, Buffer reply not None):
        """Take the reply that a stub stood for, and hang up."""
        self.reply, self.token = reply, 0
        self.hang_up()

    @property
    def ending(self):
        return Ending(self.stage)


cdef Ticket placed(Arena arena, list unreleased, value, uint64_t patience, bint awaited):
    cdef Ticket ticket = Ticket.__new__(Ticket)
    ticket.arena, ticket.unreleased, ticket.is_awaited = arena, unreleased, awaited
    arena.prefetch_lock()
    cdef Draft draft = measured(value, True)
    if not unreleased and ticket.place_draft(draft, patience):
        recycle(draft)
    else:
        ticket.draft = draft
    return ticket


def submit(Arena arena not None, list unreleased not None, value, timeout):
    """Make a call. If that takes anything more, the ticket has the request as its `draft`."""
    patience_for(timeout)
    return placed(arena, unreleased, value, 0, False)  # it is Python that knows how to make room


def call(Arena arena not None, list unreleased not None, value, timeout):
    """The reply to a call; or, if that takes anything more, its Ticket."""
    cdef uint64_t patience = patience_for(timeout)
    cdef Ticket ticket = placed(arena, unreleased, value, patience, True)
    try:
        if ticket.draft is None and ticket.wait_briefly(patience):
            return decode(ticket.reply)
    except BaseException:
        ticket.hang_up()
        raise
    return ticket
