# The transport's classes.

cimport cython
from libc.stdint cimport uint32_t, uint64_t

from obswire._memory.native cimport Buffer
from obswire._wire.native cimport BatchBase, Draft
from obswire._shm.queue_api cimport (
    ow_call, ow_claim, ow_glimpse, ow_release_as, ow_region, ow_stage, ow_status, ow_taken, ow_wait,
)


@cython.final
cdef class Arena:
    cdef ow_region region
    cdef object memory  # the view that pins the arena in Ray's store, until no lease needs it
    cdef char* base
    cdef uint64_t forks  # how often this process had been forked when it joined
    cdef bint joined  # whether this process has a row in the arena
    cdef bint attached  # whether new work may begin
    cdef bint may_gather  # whether the last message that was lent was one of many small ones
    cdef uint64_t last_sleep  # how long it last waited for a message, in nanoseconds
    cdef bint is_private  # whether its leases' bytes have been copied to this process's own memory
    cdef void* leases  # the newest Lease, which links to the others
    cdef size_t calls  # those under way, which need it too, and may be running without the GIL
    cdef readonly object end_reason  # why it is not attached
    cdef list leftovers  # messages that must be received before any in the arena
    cdef list spares  # the memory of a copy of the newest message that is no longer used
    cdef object __weakref__

    cdef bint is_usable(self) noexcept
    cdef bint is_member(self) noexcept
    cdef inline void prefetch_lock(self) noexcept
    cdef ow_region* checked(self) except NULL
    cdef object outcome(self, ow_status status, ow_wait* wait)
    cdef bint needs_memory(self) noexcept
    cdef void leave_now(self) noexcept
    cdef void leave_if_done(self) noexcept
    cdef void end_call(self) noexcept
    cdef void sleep(self, ow_wait* wait, uint64_t nanoseconds) noexcept
    cdef bint sleep_briefly(self, ow_status status, ow_wait* wait, uint64_t patience,
                            uint64_t* deadline) except -1
    cdef bint acquire(self, ow_claim* claim, uint64_t patience) except -1
    cdef bint commit(self, ow_claim* claim) except -1
    cdef bint fill(self, ow_claim* claim, Draft draft, const char* data,
                   uint64_t patience) except -1
    cdef void end_claim(self, ow_claim* claim) noexcept
    cdef bint deliver(self, ow_claim* claim, Draft draft, const char* data,
                      uint64_t patience) except -1
    cdef bint deliver_draft(self, Draft draft, uint64_t patience) except -1
    cdef inline object send_at_once(self, value, uint64_t patience)
    cdef bint take(self, Lease lease, uint64_t patience) except -1
    cdef bint has_short_queue(self) noexcept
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
    cdef void* newer  # its neighbours among the arena's leases
    cdef void* older

    cdef void join(self, Arena arena) noexcept
    cdef void open(self) noexcept
    cdef void leave(self) noexcept
    cdef ow_region* checked(self, bint needs_block) except NULL
    cdef object finish(self, ow_status status, ow_wait* wait, bint has_bytes)


cdef class SlotBase:
    cdef readonly object _arrays
    cdef public object _shown  # the same arrays, in containers whose items cannot be rebound
    cdef readonly bint _is_open

    cdef void end(self) noexcept


cdef class ReservationBase:
    cdef object like
    cdef readonly object _channel, _timeout
    cdef readonly SlotBase _slot
    cdef readonly Lease _block  # None if this process cannot map the channel
    cdef readonly Buffer _memory  # the block itself if that may be kept, and otherwise private

    cdef bint send_at_once(self) except -1


cdef class ChannelBase:
    cdef public Arena _outbox, _inbox


@cython.final
cdef class Batches:
    cdef readonly ChannelBase channel
    cdef BatchBase last


@cython.final
cdef class Ticket:
    cdef Arena arena
    cdef list unreleased
    cdef ow_call call  # its name is 0 until it is placed, and after hanging up
    cdef ow_stage stage
    cdef bint is_awaited
    cdef readonly bint has_ended
    cdef readonly Draft draft  # the request, if the extension could not place it
    cdef readonly Buffer reply
    cdef readonly uint64_t token
    cdef object __weakref__

    cdef bint place(self, ow_claim* claim, Draft draft, const char* data,
                    uint64_t patience) except -1
    cdef bint place_draft(self, Draft draft, uint64_t patience) except -1
    cdef ow_status listen(self, bint awaited, ow_wait* wait) except *
    cdef bint wait_briefly(self, uint64_t patience) except -1
    cpdef void hang_up(self) noexcept


@cython.final
cdef class Group:
    cdef Arena arena
    cdef list unreleased
    cdef ow_taken* calls  # the name of one that has been dealt with is 0
    cdef uint32_t count
    cdef readonly uint32_t most, window
    cdef public bint stacks  # whether to stack plain requests here, rather than leave all to Python
    cdef public bint is_lenient  # whether Python may find requests alike that differ
    cdef readonly bint has_returned  # whether it has put calls back in the queue
    cdef readonly uint64_t next_size  # of the first request that was over the limit of `take`
    cdef readonly double wait
    cdef uint64_t deadline  # for more calls than the first, or 0 while there is none
    cdef readonly object value
    cdef readonly list messages  # copies of the requests and their tokens, if they were not stacked
    cdef object __weakref__

    cdef int make_room(self, uint32_t count) except -1
    cdef ow_status attempt(self, ow_wait* wait) except *
    cdef int read(self, uint64_t copy_limit) except -1
    cdef bint stack(self) except -1
    cdef void release_at(self, uint32_t index, ow_release_as how) noexcept
    cpdef void drop_all(self) noexcept
    cdef ow_taken* at(self, uint32_t index) except NULL
    cdef bint answer_draft(self, ow_call* call, Draft draft, uint32_t* bells) except -1
