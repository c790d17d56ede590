# Timeouts, and the sleep between two attempts.

cdef uint64_t FIRST_WAIT = 10 * OW_MILLISECOND  # longer waits are left to Python

# A receiver that takes each message the moment it is queued slows its sender down, since the two
# then fight over the same cache lines. So one that finds a stream empty lets a few gather first,
# unless it has sent something since its last message, and so may be waiting for an answer.
# Likewise, a sender that finds the stream full lets room gather.
cdef uint32_t GATHER_FOR = 20000  # nanoseconds
cdef uint64_t SMALL = 16 * 1024  # the copy of a larger message costs more than those lines do
cdef bint has_sent = False
# If its last wait was this long, such a receiver does not spin either: the message would not come
# in time, and an environment may need the core.
cdef uint64_t SLOW_STREAM = 200000


cpdef double seconds_of(timeout, str name="timeout") except -1:
    """A user's timeout in seconds, checked. None is infinite."""
    cdef double seconds
    try:
        seconds = float("inf") if timeout is None else timeout
    except TypeError:
        raise TypeError(f"{name}={timeout!r} must be a number of seconds, or None") from None
    if not seconds >= 0:
        raise ValueError(f"{name}={timeout!r} must be 0 or more; None waits without limit")
    return seconds


cdef inline int64_t patience_for(timeout) except -1:
    """How long to wait in the extension.

    Python starts the timeout's clock only afterwards, so this must be a small part of it.
    """
    return FIRST_WAIT if timeout is None or seconds_of(timeout) >= 0.2 else 0


@cython.final
@cython.no_gc
cdef class Wait:
    """What an attempt returns when it should be made again: sleep on this first."""

    def __init__(self, Arena arena not None, tuple bell):
        """The Wait whose `bell` this is, which may have come from another process."""
        self.arena = arena
        self.wait.bell, self.wait.seen, self.wait.watching, self.wait.limit = bell

    @property
    def is_short(self):
        """Whether it will end too soon to be worth giving up a Ray task's CPU for."""
        return self.for_lock or self.wait.limit != 0

    @property
    def bell(self):
        """What to listen to and how often it had rung, as plain numbers."""
        return self.wait.bell, self.wait.seen, self.wait.watching, self.wait.limit

    @property
    def key(self):
        """Equal for waits that end together."""
        return id(self.arena), self.bell

    def sleep(self, double seconds):
        """Sleep without the GIL, for at most this long."""
        if self.arena.is_usable():
            self.arena.sleep(&self.wait, <uint64_t>(seconds * OW_SECOND))

    def count(self, double seconds):
        """Note that it has lasted this long. Senders' waits are counted in their line instead."""
        if self.wait.starving and self.arena.is_member():
            ow_count_starved(&self.arena.region, <uint64_t>(seconds * OW_SECOND))

    def pass_on(self):
        """Wake another receiver, in case a message woke this one after it had given up."""
        cdef ow_region* region = &self.arena.region
        if self.arena.is_usable() and self.wait.bell == OW_ARRIVAL_BELL and ow_queued(region):
            ow_ring_for_one(region, OW_ARRIVAL_BELL)
