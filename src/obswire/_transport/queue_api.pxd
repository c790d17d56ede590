# The C core. Its headers say what each name means.

from libc.stdint cimport uint32_t, uint64_t

cdef extern from "arena/arena.h" nogil:
    const uint64_t OW_MILLISECOND, OW_SECOND
    enum: OW_LAYOUT_VERSION
    enum: OW_WAITING, OW_WRITING, OW_QUEUED, OW_READING, OW_HELD, OW_STATES
    enum: OW_SHUT, OW_SEALED, OW_FAILED, OW_DESTROYED
    ctypedef enum ow_status:
        OW_OK, OW_WAIT, OW_BUSY, OW_CLOSED, OW_BROKEN, OW_AWKWARD, OW_STALE
        OW_FOREIGN, OW_CROWDED, OW_NO_GATES
    ctypedef enum ow_on_full:
        OW_BLOCK, OW_DROP_OLDEST, OW_KEEP_NEWEST
    ctypedef enum ow_take_mode:
        OW_TAKE_PLAIN, OW_TAKE_ANY, OW_TAKE_BRIEFLY

    ctypedef struct ow_header:
        uint32_t version
        uint64_t capacity, maxsize, sent, dropped
        uint32_t count[OW_STATES]
        uint64_t bytes[OW_STATES]
    ctypedef struct ow_arena:
        ow_header* header
        uint32_t peer_count, descriptor_count
        uint64_t max_message
    ctypedef struct ow_wait:
        uint32_t bell, seen
        uint64_t limit
    ctypedef struct ow_claim:
        uint32_t block
        bint lendable, crowded, relayed, pickled
        uint64_t offset, size, order, token, backlog
    ctypedef struct ow_glimpse:
        uint64_t offset, size, order, token
    ctypedef struct ow_peer_census:
        uint32_t pid, held, waiting
        uint64_t sent, received, held_bytes, held_time, blocked_time
    ctypedef struct ow_census:
        uint64_t sent, received, dropped, copied, lost, pickled, blocked_time
        uint64_t count[OW_STATES]
        uint64_t bytes[OW_STATES]

    void ow_format(void* memory, uint64_t capacity, uint64_t name, ow_on_full, uint64_t maxsize)
    ow_status ow_join(ow_arena*, void* memory, uint64_t capacity)
    void ow_leave(ow_arena*)
    void ow_forget(ow_arena*)
    bint ow_has_peer(ow_arena*, uint32_t pid)
    uint32_t ow_flags(ow_arena*)
    void ow_raise_flags(ow_arena*, uint32_t flags)

    ow_status ow_acquire(ow_arena*, ow_claim*, ow_wait*)
    ow_status ow_commit(ow_arena*, ow_claim*, ow_wait*)
    ow_status ow_keep(ow_arena*, ow_claim*, ow_wait*)
    ow_status ow_take(ow_arena*, ow_claim*, ow_take_mode, uint64_t limit, ow_wait*)
    ow_status ow_put_back(ow_arena*, ow_claim*, ow_wait*)
    ow_status ow_peek(ow_arena*, uint64_t newer_than, ow_glimpse*, ow_wait*)
    ow_status ow_confirm(ow_arena*, ow_glimpse*, ow_wait*)
    void ow_release(ow_arena*, ow_claim*)

    void ow_sleep(ow_arena*, ow_wait*, uint64_t nanoseconds)
    void ow_wake_all(ow_arena*)
    ow_status ow_reap(ow_arena*, ow_wait*)
    ow_status ow_count(ow_arena*, bint force, ow_census*, ow_peer_census*, ow_wait*)
    ow_status ow_tokens(ow_arena*, uint64_t* tokens, uint32_t* found, ow_wait*)
    const char* ow_fatal_step

    uint64_t ow_os_now()
    void ow_os_nap(uint64_t nanoseconds)
    uint32_t ow_os_pid()
    uint64_t ow_os_start_time()
    bint ow_os_alive(uint32_t pid, uint64_t start_time)
    void ow_os_on_fork(void (*in_child)() noexcept nogil)
