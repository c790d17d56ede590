# The part of a Batch that every message pays for. batch.py adds the rest.

cdef object UNREAD = object()
cdef object batch_class


def set_batch_class(cls):
    """Name the subclass of BatchBase that is handed to users. Its module imports this one."""
    global batch_class
    batch_class = cls


@cython.no_gc_clear
cdef class BatchBase:
    def __dealloc__(self):
        self.unwatch()

    cdef void unwatch(self) noexcept:
        if self.memory_alive:
            (<Buffer>self.watched).alive = NULL

    cdef Buffer checked(self):
        if self.memory is None:
            raise Released(
                "This batch was released, by `release()`, by the end of its `with` block, or by "
                "the `for` loop moving on. To keep its value, call `batch.copy()` before that."
            )
        return self.memory

    cdef void end(self) noexcept:
        self.memory = None
        self.unpacked = self.handles = None

    cdef bint was_read(self) noexcept:
        return self.unpacked is not UNREAD

    cdef object read(self, bint as_copy):
        cdef Buffer memory = self.checked()
        cdef Reader reader
        memory.check_readable()
        reader.base, reader.writable, reader.as_slot = <PyObject*>memory, memory.writable, False
        reader.is_shared = self._is_shared and not as_copy
        # In a private copy, a small array that is kept should not keep the large ones too.
        reader.detach_below = DETACH_ALL if as_copy else 0 if self.lent else memory.size // 8
        return unpack(&reader, memory.data, memory.size, self.handles)

    cdef object current_value(self):
        if self.unpacked is not UNREAD and self.memory is not None:
            return self.unpacked
        value = self.read(False)
        if self.memory is not None:  # Unpickling runs other code, which may have released us.
            self.unpacked = value
        return value

    @property
    def value(self):
        """What was sent. Its arrays are 64-byte aligned views, read-only unless asked otherwise."""
        return self.current_value()

    def __getitem__(self, key):
        value = self.current_value()
        return value[key] if is_exactly(value, PyDict_Type) else classes.item_of(value, key)

    def copy(self):
        """The value in private, writable memory, which may be kept for any time."""
        return self.read(True)

    def release(self):
        """End the lease, and return whether the block is free now. Never raises.

        It is not free while an array, tensor or Arrow table made from this batch is alive. Those
        stay valid, and the block is freed when the last of them goes.
        """
        self.end()
        return not (self.lent and self.memory_alive)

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
        return self.checked().size

    @property
    def zero_copy(self):
        """Whether the message was lent, rather than copied."""
        self.checked()
        return self.lent

    @property
    def version(self):
        """Its version, if it came from a `Latest`; otherwise None."""
        return self.published_as

    def _origin(self):
        cdef Buffer memory = self.checked()
        cdef Origin sender = checked_preamble(memory.data, memory.size).sender
        return PyBytes_FromStringAndSize(<const char*>sender.node, NODE_ID_SIZE), sender.pid


cdef BatchBase new_batch(Buffer memory):
    return renewed_batch(<PyObject*>None, memory)


cdef BatchBase renewed_batch(PyObject* spare, Buffer memory):
    """`spare` is None or a batch that has ended, which is used again if only the caller has it."""
    cdef bint is_free = <object>spare is not None and reference_count(spare) == 1
    cdef BatchBase batch = <BatchBase>spare if is_free else <BatchBase>allocate(batch_class, ())
    batch.unwatch()
    batch.memory, batch.watched, batch.unpacked = memory, <PyObject*>memory, UNREAD
    batch.memory_alive = batch.lent = True
    memory.alive = &batch.memory_alive
    return batch


def batch_of(Buffer memory not None, handles, bint writable, version=None, bint shared=False):
    """The Batch for a Buffer that no other Batch has.

    `shared` says that other readers have the same bytes. Nothing that the batch gives can then
    write to them: arrays are read-only for good, and tensors are copies.
    """
    if shared and writable:
        raise ValueError("A batch that is shared among readers cannot be writable.")
    checked_preamble(memory.data, memory.size)
    cdef BatchBase batch = new_batch(memory)
    batch.handles, batch.lent, memory.writable = handles, memory.is_shared, writable
    batch.published_as, batch._is_shared = version, shared
    return batch
