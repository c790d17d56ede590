# Copying messages from an arena straight into the columns of a Stacker.

cdef enum:
    TAKEN_AT_ONCE = 64  # with one hold of the lock
    FEW = 16
cdef uint64_t BYTES_AT_ONCE = 128 * 1024  # more would keep senders from their room for too long
# A prefetching thread copies without the GIL. Getting that back can be slow, so it takes more.
cdef uint64_t BYTES_AT_ONCE_UNLOCKED = 4 * 1024 * 1024


def let_gather(Arena arena not None, Py_ssize_t wanted):
    """Wait a moment if few of many wanted messages are queued: see GATHER_FOR."""
    cdef ow_wait wait
    if arena.is_usable() and ow_queued(&arena.region) < FEW <= wanted:
        if arena.has_short_queue():
            return
        memset(&wait, 0, sizeof(wait))
        wait.delay = GATHER_FOR
        arena.sleep(&wait, GATHER_FOR)


def take_into(Arena arena not None, MessageStacker stacker not None, list unfit not None,
              bint unlocked):
    """Stack the messages that are queued, or return a Wait if there is none.

    If the stacker refuses one, that and the others that were taken with it are appended to `unfit`
    as leases. With `unlocked`, arrays too small to release the GIL for are copied together.
    """
    cdef ow_claim[<int>TAKEN_AT_ONCE] claims
    cdef ow_wait wait
    cdef ow_status status
    cdef uint32_t wanted, taken, added, index
    cdef Py_ssize_t room = stacker.room_left()
    cdef uint64_t most_bytes = BYTES_AT_ONCE_UNLOCKED if unlocked else BYTES_AT_ONCE
    while stacker.room_left() and not unfit:
        wanted = <uint32_t>min(stacker.room_left(), <Py_ssize_t>TAKEN_AT_ONCE)
        status = ow_take_several(arena.checked(), claims, wanted, most_bytes, &taken, &wait)
        if status != OW_OK:
            return DONE if stacker.room_left() < room else arena.outcome(status, &wait)
        added = 0
        arena.calls += 1  # a large copy releases the GIL
        try:
            while (added < taken and not ow_overflow_size(claims[added].token)
                   and stacker.add_message(arena.base + claims[added].offset, claims[added].size,
                                           unlocked)):
                added += 1
        finally:
            stacker.finish_deferred()
            if arena.is_member():
                ow_release_several(&arena.region, claims, added)
            for index in range(added, taken):
                unfit.append(lease_of(arena, &claims[index]))
            arena.end_call()
        if not arena.is_usable() or (claims[0].size <= SMALL and ow_queued(&arena.region) < FEW):
            break  # taking small messages as they come would slow their sender down
    return DONE


cdef Lease lease_of(Arena arena, ow_claim* claim):
    cdef Lease lease = Lease(arena)
    lease.claim = claim[0]
    lease.open()
    return lease
