# The part of a Batch that every message pays for. obswire._batch adds the rest.

cdef object UNREAD = object()


@cython.no_gc_clear
cdef class BatchBase:
    cdef Lease lease  # None once released
    cdef PyObject* watched  # the same lease, not owned; valid while `lease_alive`
    cdef bint lease_alive, lent
    cdef object unpacked, handles

    def __dealloc__(self):
        if self.lease_alive:
            (<Lease>self.watched).alive = NULL

    cdef inline Lease checked(self):
        if self.lease is None:
            raise Released(
                "This batch was released, by `release()`, by the end of its `with` block, or by "
                "the `for` loop moving on. To keep its value, call `batch.copy()` before that."
            )
        return self.lease

    cdef inline void end(self) noexcept:
        self.lease = None
        self.unpacked = self.handles = None

    cdef object read(self, bint as_copy):
        cdef Lease lease = self.checked()
        cdef Reader reader
        if lease.arena is not None and not lease.arena.is_member():
            raise Broken(f"This batch's memory is no longer ours to read. {lease.arena.fate}")
        reader.base, reader.writable, reader.as_slot = <PyObject*>lease, lease.writable, False
        # In a private copy, a small array that is kept should not keep the large ones too.
        reader.detach_below = DETACH_ALL if as_copy else 0 if self.lent else lease.claim.size // 8
        return unpack(&reader, lease.data, lease.claim.size, self.handles)

    cdef inline object current_value(self):
        if self.unpacked is not UNREAD and self.lease is not None:
            return self.unpacked
        value = self.read(False)
        if self.lease is not None:  # unpickling runs other code, which may have released us
            self.unpacked = value
        return value

    @property
    def value(self):
        """What was sent. Its arrays are 64-byte aligned views, read-only unless asked otherwise."""
        return self.current_value()

    def __getitem__(self, key):
        return self.current_value()[key]

    def copy(self):
        """The value in private, writable memory, which may be kept for any time."""
        return self.read(True)

    def release(self):
        """End the lease, and return whether the block is free now. Never raises.

        It is not free while an array, tensor or Arrow table made from this batch is alive. Those
        stay valid, and the block is freed when the last of them goes.
        """
        self.end()
        return not (self.lent and self.lease_alive)

    def __enter__(self):
        self.checked()
        return self

    def __exit__(self, kind, error, traceback):
        self.end()

    @property
    def buffer(self):
        """The message's bytes, read-only: a valid Arrow IPC stream."""
        return memoryview(self.checked()).toreadonly()

    @property
    def nbytes(self):
        """The size of the message, with its metadata."""
        return self.checked().claim.size

    @property
    def zero_copy(self):
        """Whether the message was lent, rather than copied."""
        self.checked()
        return self.lent

    def _origin(self):
        cdef Lease lease = self.checked()
        cdef const Preamble* head = checked_preamble(lease.data, lease.claim.size)
        return PyBytes_FromStringAndSize(<const char*>head.node, NODE_ID_SIZE), head.pid


cdef inline BatchBase new_batch(Lease lease):
    cdef BatchBase batch = <BatchBase>allocate(batch_class, ())
    batch.lease, batch.watched, batch.unpacked = lease, <PyObject*>lease, UNREAD
    batch.lease_alive = batch.lent = True
    lease.alive = &batch.lease_alive
    return batch


def batch_of(Lease lease not None, handles, bint writable):
    """The Batch for a message that no other Batch has."""
    checked_preamble(lease.data, lease.claim.size if lease.data != NULL else 0)
    cdef BatchBase batch = new_batch(lease)
    batch.handles, batch.lent, lease.writable = handles, lease.arena is not None, writable
    return batch


@cython.final
cdef class Batches:
    """A channel's iterator. `receive()` is for what takes more than `arena()` can do at once."""

    cdef object receive, find_arena
    cdef Arena arena
    cdef BatchBase last

    def __init__(self, receive, arena):
        self.receive, self.find_arena, self.arena = receive, arena, arena()

    def __iter__(self):
        return self

    def __next__(self):
        cdef BatchBase batch = self.last
        cdef Arena arena = self.arena
        if batch is not None:
            batch.end()
        batch = arena.lend(FIRST_WAIT, False)
        if batch is None:
            try:
                batch = self.receive()
            except Closed:
                raise StopIteration from None
            self.arena = self.find_arena()
        self.last = batch
        return batch
