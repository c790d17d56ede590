# Large copies from a list's items are put off until all are known, and then shared by two threads,
# since one core cannot use all of the memory's bandwidth. An iterator's items cannot wait.

cdef enum:
    PUT_OFF_FROM = 16 * 1024
    TWO_THREADS_FROM = 2 * 1024 * 1024  # Starting a thread takes as long as a tenth of this.
    PIECE = 256 * 1024

cdef bint has_second_cpu = ow_os_cpu_count() > 1

cdef struct Copy:
    char* target
    const char* source
    size_t size

cdef struct Copies:
    Copy* all
    uint64_t count, next


cdef int put_off(Stacker stacker, char* target, const char* source, size_t size, owner) except -1:
    cdef size_t at = 0
    stacker.sources.append(owner)
    while at < size:
        (<Copy*>extend(&stacker.copies, sizeof(Copy)))[0] = Copy(
            target + at, source + at, min(size - at, <size_t>PIECE)
        )
        at += PIECE
    return 0


cdef void make_copies(Stacker stacker) noexcept:
    """Make the copies that were put off."""
    cdef Copies copies = Copies(<Copy*>stacker.copies.data, stacker.copies.size // sizeof(Copy), 0)
    cdef uint64_t index, total = 0
    for index in range(copies.count):
        total += copies.all[index].size
    if total >= TWO_THREADS_FROM:
        with nogil:
            ow_os_run_twice(take_copies, &copies)
    else:
        take_copies(&copies)
    stacker.copies.size = 0


cdef void take_copies(void* argument) noexcept nogil:
    """Threads take copies as they go, so one that starts late holds nothing up."""
    cdef Copies* copies = <Copies*>argument
    cdef uint64_t index = ow_load64(&copies.next)
    while index < copies.count:
        if ow_cas64(&copies.next, index, index + 1):
            memcpy(copies.all[index].target, copies.all[index].source, copies.all[index].size)
        index = ow_load64(&copies.next)
