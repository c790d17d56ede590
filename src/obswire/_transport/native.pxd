# The transport's classes.

cimport cython
from libc.stdint cimport uint64_t

from obswire._codec.native cimport BatchBase, Buffer, Draft
from obswire._transport.queue_api cimport ow_claim, ow_glimpse, ow_region, ow_status, ow_wait


@cython.final
cdef class Arena:
    cdef ow_region region
    cdef object memory  # the view that pins the arena in Ray's store, until no lease needs it
    cdef char* base
    cdef uint64_t forks  # how often this process had been forked when it joined
    cdef bint joined  # whether this process has a row in the arena
    cdef bint attached  # whether new work may begin
    cdef size_t leases, calls  # what still needs the memory; a call may be running without the GIL
    cdef readonly object fate  # why it is not attached
    cdef list leftovers  # messages that must be received before any in the arena
    cdef list spares  # the memory of a copy of the newest message that is no longer used
    cdef object __weakref__

    cdef bint is_usable(self) noexcept
    cdef bint is_member(self) noexcept
    cdef ow_region* checked(self) except NULL
    cdef object outcome(self, ow_status status, ow_wait* wait)
    cdef void leave_now(self) noexcept
    cdef void leave_if_done(self) noexcept
    cdef void end_call(self) noexcept
    cdef void sleep(self, ow_wait* wait, uint64_t nanoseconds) noexcept
    cdef bint sleep_briefly(self, ow_status status, ow_wait* wait, uint64_t patience,
                            uint64_t* deadline) except -1
    cdef bint deliver(self, ow_claim* claim, Draft draft, const char* data,
                      uint64_t patience) except -1
    cdef bint deliver_draft(self, Draft draft, uint64_t patience) except -1
    cdef BatchBase lend(self, uint64_t patience, bint writable)
    cdef object confirm(self, ow_glimpse* glimpse, bint finished)


@cython.final
cdef class Wait:
    cdef Arena arena
    cdef ow_wait wait
    cdef readonly bint for_lock


@cython.final
cdef class Lease(Buffer):
    cdef Arena arena  # None once freed
    cdef ow_claim claim

    cdef void join(self, Arena arena) noexcept
    cdef void open(self) noexcept
    cdef void leave(self) noexcept
    cdef ow_region* checked(self, bint needs_block) except NULL
    cdef object finish(self, ow_status status, ow_wait* wait, bint has_bytes)


@cython.final
cdef class Batches:
    cdef object receive, find_arena
    cdef Arena arena
    cdef BatchBase last
