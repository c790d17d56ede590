# What only a keeper does to an arena. Those that take the lock may return a Wait.

cdef ow_pattern pattern_of(pattern) noexcept:
    if pattern is Pattern.SERVICE:
        return OW_SERVICE
    return OW_LATEST if pattern is Pattern.LATEST else OW_STREAM


def max_message_size(uint64_t capacity, pattern):
    """The largest message that an arena of this capacity takes."""
    return ow_max_message(capacity, pattern_of(pattern))


def stub_token(uint64_t size, uint64_t serial):
    """The token of a stub for a message of `size` bytes: see overflow.py."""
    return ow_stub_token(size, serial)


def overflow_size(uint64_t token):
    """The size of the message that a stub stands for, or 0 if this is no stub's token."""
    return ow_overflow_size(token)


def format_arena(memory, uint64_t name, pattern, on_full, uint64_t maxsize):
    """Make an empty arena of an array of zeros. `name` is random; a `maxsize` of 0 is no limit."""
    ow_format_queue(address_of(memory), len(memory), name, pattern_of(pattern),
                    OW_DROP_OLDEST if on_full is OnFull.DROP_OLDEST else OW_BLOCK, maxsize)


def allow_growth(Arena arena not None, bint allowed):
    """Say whether senders that find no room should ask for a larger arena."""
    ow_allow_growth(arena.checked(), allowed)


def move(Arena source not None, Arena target not None):
    """Move the queued messages and the counters to a new arena. UNFIT if they do not fit."""
    cdef ow_wait wait
    cdef ow_status status
    cdef ow_region* old = source.checked()
    cdef ow_region* new = target.checked()
    source.calls += 1
    target.calls += 1
    with nogil:
        status = ow_move(old, new, &wait)
    source.end_call()
    target.end_call()
    return source.outcome(status, &wait)


def end_if_unused(Arena arena not None):
    """Destroy the arena, unless anything is in it, which is UNFIT."""
    cdef ow_wait wait
    return arena.outcome(ow_end_if_unused(arena.checked(), &wait), &wait)


def reap(Arena arena not None):
    """Free what dead processes held."""
    cdef ow_wait wait
    return arena.outcome(ow_reap(arena.checked(), &wait), &wait)


def load(Arena arena not None):
    """The blocks and the bytes in use, and the largest message since the last call."""
    cdef ow_wait wait
    cdef ow_load load
    cdef ow_status status = ow_measure_load(arena.checked(), &load, &wait)
    if status != OW_OK:
        return arena.outcome(status, &wait)
    return load.blocks, load.bytes, load.largest


def tokens(Arena arena not None):
    """The tokens of all live messages."""
    cdef ow_wait wait
    cdef uint32_t count
    found = np.empty(arena.checked().descriptor_count, np.uint64)
    cdef uint64_t* data = <uint64_t*>PyArray_BYTES(<PyArrayObject*>found)
    cdef ow_status status = ow_tokens(arena.checked(), data, &count, &wait)
    return set(found[:count].tolist()) if status == OW_OK else arena.outcome(status, &wait)


def stats(Arena arena not None, bint force):
    """Totals, and a row for each process by its id. With `force`, it does without a busy lock."""
    cdef ow_wait wait
    cdef ow_stats whole
    cdef uint32_t row, count = arena.checked().peer_count
    rows = np.zeros(count * sizeof(ow_peer_stats), np.uint8)
    cdef ow_peer_stats* peers = <ow_peer_stats*>PyArray_BYTES(<PyArrayObject*>rows)
    cdef ow_status status = ow_count(arena.checked(), force, &whole, peers, &wait)
    if status != OW_OK:
        return arena.outcome(status, &wait)
    totals = dict(
        sent=whole.sent, received=whole.received, dropped=whole.dropped,
        copied=whole.copied, lost=whole.lost, pickled=whole.pickled,
        queued=whole.count[<int>OW_QUEUED], queued_bytes=whole.bytes[<int>OW_QUEUED],
        held=whole.count[<int>OW_HELD], held_bytes=whole.bytes[<int>OW_HELD],
        busy_bytes=(whole.bytes[<int>OW_WRITING] + whole.bytes[<int>OW_READING]
                    + whole.bytes[<int>OW_PARKED]),
        blocked_seconds=whole.blocked_time * 1e-9, starved_seconds=whole.starved_time * 1e-9,
        groups=whole.history.groups, passed_over=whole.history.returned,
        queued_seconds=whole.history.queued_time * 1e-9,
        served_seconds=whole.history.served_time * 1e-9,
    )
    if ow_queue_in(&arena.region).pattern == OW_LATEST:  # its versions are read, and never taken
        totals.update(received=whole.history.reads, dropped=0, lost=0, queued=0, queued_bytes=0)
        totals.update(sent=whole.sent - whole.history.skipped, version=whole.sent)
    return totals, {
        peers[row].pid: dict(
            sent=peers[row].sent, received=peers[row].received, held=peers[row].held,
            held_bytes=peers[row].held_bytes, held_seconds=peers[row].held_time * 1e-9,
            blocked_seconds=peers[row].blocked_time * 1e-9,
            starved_seconds=peers[row].starved_time * 1e-9, version=peers[row].version,
        )
        for row in range(count) if peers[row].pid
    }
