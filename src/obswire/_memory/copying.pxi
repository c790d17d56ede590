# Copying bytes. One core cannot use all of the memory's bandwidth, so a large copy is shared with
# a helper thread: see ext/region/copy.c.

cdef extern from "region/copy.h" nogil:
    ctypedef struct ow_piece:
        char* target
        const char* source
        size_t size

    void ow_copy_init(bint may_use_two_cpus)
    void ow_copy(void* target, const void* source, size_t size, uint64_t backlog)
    void ow_copy_pieces(const ow_piece* pieces, size_t count)

cdef enum:
    PIECE_BYTES = 128 * 1024

ow_copy_init(cpu_quota() > 1)


cdef void copy_bytes(char* target, const char* source, size_t size, uint64_t backlog) noexcept:
    """`memcpy` to a target that is read after `backlog` other bytes. It may release the GIL."""
    if size < UNLOCKED_COPY_FROM:
        ow_copy(target, source, size, backlog)
    else:
        with nogil:
            ow_copy(target, source, size, backlog)


def copy_memory(size_t target, size_t source, size_t size, uint64_t backlog):
    """`copy_bytes` by address. Precondition: both have `size` bytes, and do not overlap."""
    copy_bytes(<char*>target, <const char*>source, size, backlog)


cdef int defer_copy(Scratch* deferred, char* target, const char* source, size_t size) except -1:
    """Note a copy for `finish_copies`. The caller keeps both sides alive until then."""
    cdef size_t at = 0
    while at < size:
        (<ow_piece*>extend(deferred, sizeof(ow_piece)))[0] = ow_piece(
            target + at, source + at, min(size - at, <size_t>PIECE_BYTES)
        )
        at += PIECE_BYTES
    return 0


cdef void finish_copies(Scratch* deferred) noexcept:
    """Make the deferred copies as one, so that two threads can share many of middling size."""
    cdef size_t count = deferred.size // sizeof(ow_piece)
    deferred.size = 0
    if count * PIECE_BYTES < UNLOCKED_COPY_FROM:
        ow_copy_pieces(<ow_piece*>deferred.data, count)
    else:
        with nogil:
            ow_copy_pieces(<ow_piece*>deferred.data, count)
