# The C core, in ext/region and ext/queue. Its headers say what each name means.

from libc.stdint cimport int64_t, uint32_t, uint64_t

cdef extern from "region/region.h" nogil:
    const uint64_t OW_MILLISECOND, OW_SECOND
    enum: OW_LAYOUT_VERSION, OW_DESTROYED, OW_MOVED
    enum: OW_WAITING, OW_WRITING, OW_QUEUED, OW_PARKED, OW_READING, OW_HELD, OW_STATES
    ctypedef enum ow_status:
        OW_OK, OW_WAIT, OW_BUSY, OW_CLOSED, OW_BROKEN, OW_HAS_MOVED, OW_MUST_GROW, OW_UNFIT
        OW_STALE, OW_FOREIGN, OW_NO_ROW, OW_NO_GATES

    ctypedef struct ow_header:
        uint32_t version
        uint64_t capacity, rebuilds
        uint32_t count[OW_STATES]
        uint64_t bytes[OW_STATES]
    ctypedef struct ow_region:
        ow_header* header
        uint32_t peer_count, descriptor_count, block_limit
        uint64_t max_message
    ctypedef struct ow_wait:
        uint32_t bell, seen, delay
        bint spin, watching, starving
        uint64_t limit

    ow_status ow_join(ow_region*, void* memory, uint64_t capacity)
    void ow_leave(ow_region*)
    void ow_forget(ow_region*)
    bint ow_has_peer(ow_region*, uint32_t pid)
    uint32_t ow_flags(ow_region*)
    ow_status ow_end_status(uint32_t flags)
    void ow_raise_flags(ow_region*, uint32_t flags)
    void ow_will_lock(ow_region*)
    void ow_will_write(const void* address)
    void ow_sleep(ow_region*, ow_wait*, uint64_t nanoseconds)
    void ow_count_starved(ow_region*, uint64_t nanoseconds)
    uint32_t ow_rings(ow_region*, uint32_t bell)
    void ow_ring_for_one(ow_region*, uint32_t bell)
    void ow_wake_all(ow_region*)
    const char* ow_fatal_step

    uint64_t ow_os_now()
    void ow_os_nap(uint64_t nanoseconds)
    bint ow_os_make_private(char* start, uint64_t size)
    void ow_os_on_fork(void (*in_child)() noexcept nogil)

cdef extern from "queue/queue.h" nogil:
    enum: OW_NO_SENDERS, OW_NO_MORE_MESSAGES, OW_FAILED, OW_NO_SERVER, OW_ARRIVAL_BELL, OW_QUORUM_BELL
    enum: OW_ABANDONED_BELL
    ctypedef enum ow_pattern:
        OW_STREAM, OW_LATEST, OW_SERVICE
    ctypedef enum ow_on_full:
        OW_BLOCK, OW_DROP_OLDEST
    ctypedef enum ow_take_mode:
        OW_TAKE_PLAIN, OW_TAKE_ANY, OW_TAKE_BRIEFLY

    ctypedef struct ow_history:
        uint64_t groups, returned, queued_time, served_time, reads, refused_pins, skipped
    ctypedef struct ow_queue:
        ow_history history
        uint32_t pattern
        uint64_t maxsize, sent, received, dropped, answered
    ctypedef struct ow_claim:
        uint32_t block
        bint lendable, crowded, relayed, pickled
        uint64_t offset, size, order, token, backlog
    ctypedef struct ow_glimpse:
        uint64_t offset, size, order, token
        bint relayed
    ctypedef struct ow_peer_stats:
        uint32_t pid, held, waiting
        int64_t received
        uint64_t sent, held_bytes, held_time, blocked_time, starved_time, version
    ctypedef struct ow_stats:
        uint64_t sent, received, dropped, copied, lost, pickled, blocked_time, starved_time
        ow_history history
        uint64_t count[OW_STATES]
        uint64_t bytes[OW_STATES]
    ctypedef struct ow_load:
        uint64_t blocks, bytes, largest

    ow_queue* ow_queue_in(ow_region*)
    uint32_t ow_queued(ow_region*)
    uint64_t ow_stub_token(uint64_t size, uint64_t serial)
    uint64_t ow_overflow_size(uint64_t token)

    ow_status ow_acquire(ow_region*, ow_claim*, ow_wait*)
    ow_status ow_commit(ow_region*, ow_claim*, ow_wait*)
    ow_status ow_keep(ow_region*, ow_claim*, ow_wait*)
    bint ow_growth_would_help(ow_region*)
    ow_status ow_take(ow_region*, ow_claim*, ow_take_mode, uint64_t limit, ow_wait*)
    ow_status ow_take_several(ow_region*, ow_claim*, uint32_t most, uint64_t most_bytes,
                              uint32_t* taken, ow_wait*)
    ow_status ow_put_back(ow_region*, ow_claim*, ow_wait*)
    ow_status ow_requeue(ow_region*, const void* message, uint64_t size, ow_wait*)
    ow_status ow_watch(ow_region*, uint64_t order, ow_wait*)
    ow_status ow_peek(ow_region*, uint64_t newer_than, ow_glimpse*, ow_wait*)
    ow_status ow_confirm(ow_region*, ow_glimpse*, bint finished, ow_wait*)
    ow_status ow_pin(ow_region*, uint64_t newer_than, ow_claim*, ow_wait*)
    void ow_release(ow_region*, ow_claim*)
    void ow_release_several(ow_region*, ow_claim*, uint32_t count)

    uint64_t ow_max_message(uint64_t capacity, ow_pattern)
    void ow_format_queue(void* memory, uint64_t capacity, uint64_t name, ow_pattern, ow_on_full,
                         uint64_t maxsize)
    void ow_allow_growth(ow_region*, bint allowed)
    ow_status ow_end_if_unused(ow_region*, ow_wait*)
    ow_status ow_reap(ow_region*, ow_wait*)
    ow_status ow_move(ow_region* source, ow_region* target, ow_wait*)
    ow_status ow_count(ow_region*, bint force, ow_stats*, ow_peer_stats*, ow_wait*)
    ow_status ow_measure_load(ow_region*, ow_load*, ow_wait*)
    ow_status ow_tokens(ow_region*, uint64_t* tokens, uint32_t* found, ow_wait*)

cdef extern from "queue/call.h" nogil:
    ctypedef enum ow_stage:
        OW_NO_CALL, OW_PENDING, OW_ABANDONED, OW_ANSWERED, OW_FAILED_CALL, OW_DROPPED, OW_ORPHANED
    ctypedef enum ow_release_as:
        OW_HANG_UP, OW_DROP_CALL, OW_ORPHAN_CALL, OW_RETURN_CALL
    ctypedef enum ow_when:
        OW_AT_ONCE, OW_WITH_QUORUM, OW_OVERDUE

    ctypedef struct ow_call:
        uint64_t name
        uint32_t block
    ctypedef struct ow_contents:
        uint64_t offset, size, token
    ctypedef struct ow_taken:
        ow_call call
        ow_contents request

    ow_status ow_place_call(ow_region*, ow_claim*, bint awaited, ow_call*, ow_wait*)
    ow_status ow_await_call(ow_region*, ow_call*, ow_wait*)
    ow_status ow_listen(ow_region*, ow_call*, ow_stage*, ow_contents* reply, ow_wait*)
    ow_status ow_release_call(ow_region*, ow_call*, ow_release_as, ow_wait*)
    ow_status ow_take_calls(ow_region*, ow_taken*, uint32_t room, uint32_t most, ow_when,
                            uint32_t* taken, ow_wait*)
    ow_status ow_acquire_reply(ow_region*, ow_call*, ow_claim*, ow_wait*)
    ow_status ow_answer(ow_region*, ow_call*, ow_claim*, bint failed, uint32_t* bells, ow_wait*)
    void ow_ring_callers(ow_region*, uint32_t* bells)
    bint ow_is_abandoned(ow_region*, ow_call*)
    bint ow_is_serving(ow_region*)
