# The calls of `Channel` that are made for each message. Calling a Python method would cost a fifth
# of a small one. Whatever takes more than one attempt is left to the subclass, in _api/channel.py.

cdef Arena no_arena = Arena()


@cython.embedsignature(True)
cdef class ChannelBase:
    def __cinit__(self):
        self._outbox = self._inbox = no_arena

    def send(self, value, *, timeout=None):
        """Copy `value` into the channel. It takes whatever `ray.put` takes.

        Once this returns, the value will be received once, in this sender's order, even if the
        sender dies; or it is counted as dropped or lost. The caller may reuse its arrays.

        Raises:
            Full: There was no room within `timeout` seconds. None waits, and 0 does not.
            TooLarge: The message is too large for the channel's capacity, or for the object store.
            TypeError: Part of the value cannot be pickled.
            Closed: The channel was closed.
            Broken: The channel is gone.
        """
        cdef Arena arena = self._outbox
        if (draft := arena.send_at_once(value, patience_for(timeout))) is not None:
            self._wait_and_send(draft, timeout)

    def receive(self, *, timeout=None, bint writable=False):
        """The next message. It goes to this receiver alone, so `writable` costs no copy.

        Raises:
            Empty: Nothing came within `timeout` seconds. None waits, and 0 does not.
            Closed: The channel was closed, and all that it held has been received.
            Broken: The channel is gone, or a task given to `close_after` failed.
        """
        cdef Arena arena = self._inbox
        batch = arena.lend(patience_for(timeout), writable)
        return self._wait_and_receive(timeout, writable) if batch is None else batch

    def __iter__(self):
        """Batches until the channel is closed and empty, each released when the loop moves on."""
        cdef Batches batches = Batches.__new__(Batches)
        batches.channel = self
        return batches


@cython.final
cdef class Batches:
    def __iter__(self):
        return self

    def __next__(self):
        if self.last is not None:
            self.last.end()
        cdef Arena arena = self.channel._inbox
        cdef BatchBase batch = arena.lend(FIRST_WAIT, False)
        self.last = wait_for_batch(self.channel) if batch is None else batch
        return self.last


cdef BatchBase wait_for_batch(ChannelBase channel):
    try:
        return channel._wait_and_receive(None, False)
    except Closed:
        raise StopIteration from None
