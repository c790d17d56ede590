# Large copies from a list's items are put off until all are known, and then shared by two threads,
# since one core cannot use all of the memory's bandwidth. An iterator's items cannot wait.

cdef enum:
    PUT_OFF_FROM = 16 * 1024
    PIECE = 128 * 1024


cdef int put_off(Stacker stacker, char* target, const char* source, size_t size, owner) except -1:
    cdef size_t at = 0
    stacker.sources.append(owner)
    while at < size:
        (<ow_piece*>extend(&stacker.copies, sizeof(ow_piece)))[0] = ow_piece(
            target + at, source + at, min(size - at, <size_t>PIECE)
        )
        at += PIECE
    return 0


cdef void make_copies(Stacker stacker) noexcept:
    """Make the copies that were put off."""
    cdef size_t count = stacker.copies.size // sizeof(ow_piece)
    stacker.copies.size = 0
    if count * PIECE < UNLOCKED_COPY_FROM:
        ow_copy_pieces(<ow_piece*>stacker.copies.data, count)
    else:
        with nogil:
            ow_copy_pieces(<ow_piece*>stacker.copies.data, count)
