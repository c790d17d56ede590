# The part of a Batch that every message pays for. batch.py adds the rest.

cdef object UNREAD = object()
cdef object batch_class


def set_batch_class(cls):
    """Name the subclass of BatchBase that is handed to users. Its module imports this one."""
    global batch_class
    batch_class = cls


@cython.no_gc_clear
cdef class BatchBase:
    """Making objects is most of what a small message costs, so `batch[key]` makes only that leaf.

    The leaf is kept in `early`, so that it is the same object the next time, and in `value`.
    """

    def __dealloc__(self):
        forget_early(self)
        if self.memory_alive:
            (<Buffer>self.watched).alive = NULL

    cdef void end(self) noexcept:
        self.memory = None
        self.unpacked = self.handles = None
        forget_early(self)

    @property
    def value(self):
        """What was sent. Its arrays are 64-byte aligned views, read-only unless asked otherwise."""
        return value_in(self)

    def __getitem__(self, key):
        cdef Reader reader
        cdef Py_ssize_t index
        cdef Schema schema
        cdef Buffer memory
        if self.unpacked is UNREAD and is_exactly(key, PyUnicode_Type):
            memory = prepare(self, &reader, False)
            schema = begin_reading(&reader, memory.data, memory.size)
            index = position_of(&reader, schema, key)
            if index >= 0 and self.early[index] != NULL:
                return <object>self.early[index]
            if index >= 0:
                return keep_early(self, index, read_alone(&reader, schema.spec, index))
        value = value_in(self)
        if is_exactly(value, PyDict_Type):
            return value[key]
        if is_exactly(key, PyUnicode_Type) and key in known_fields(type(value)):
            return getattr(value, key)
        return classes.item_of(value, key)

    def copy(self):
        """The value in private, writable memory, which may be kept for any time."""
        cdef Reader reader
        cdef Buffer memory = prepare(self, &reader, True)
        return unpack(&reader, memory.data, memory.size, self.handles)

    def release(self):
        """End the lease, and return whether the block is free now. Never raises.

        It is not free while an array, tensor or Arrow table made from this batch is alive. Those
        stay valid, and the block is freed when the last of them goes.
        """
        self.end()
        return not (self.lent and self.memory_alive)

    def __enter__(self):
        memory_of(self)
        return self

    def __exit__(self, kind, error, traceback, /):
        self.end()

    @property
    def buffer(self):
        """The message's bytes, read-only: a valid Arrow IPC stream."""
        return memoryview(memory_of(self)).toreadonly()

    @property
    def nbytes(self):
        """The size of the message, with its metadata."""
        return memory_of(self).size

    @property
    def zero_copy(self):
        """Whether the message was lent, rather than copied."""
        memory_of(self)
        return self.lent

    @property
    def version(self):
        """Its version, if it came from a `Latest`; otherwise None."""
        return self.published_as

    def _stack_unread(self, Stacker stacker not None, /):
        """Add it with no object made, unless its value was read, and so may have been changed."""
        cdef Buffer memory = memory_of(self)
        cdef bint is_unread = self.unpacked is UNREAD and self.early_count == 0
        memory.check_readable()
        cdef Layout layout = layout_of(memory.data, memory.size) if is_unread else None
        return layout is not None and stacker.add_packed(
            layout.spec, memory.data + (<Preamble*>memory.data).table_offset, <PyObject*>memory
        )

    def _origin(self):
        cdef Buffer memory = memory_of(self)
        cdef Origin sender = checked_preamble(memory.data, memory.size).sender
        return PyBytes_FromStringAndSize(<const char*>sender.node, NODE_ID_SIZE), sender.pid


cdef inline Buffer memory_of(BatchBase batch):
    if batch.memory is None:
        raise Released(
            "This batch was released, by `release()`, by the end of its `with` block, or by "
            "the `for` loop moving on. To keep its value, call `batch.copy()` before that."
        )
    return batch.memory


cdef inline Buffer prepare(BatchBase batch, Reader* reader, bint as_copy):
    """Set the reader's options. The caller holds the memory that this returns while it reads."""
    cdef Buffer memory = memory_of(batch)
    memory.check_readable()
    reader.base, reader.writable, reader.as_slot = <PyObject*>memory, memory.writable, False
    reader.is_shared, reader.early = batch._is_shared and not as_copy, NULL
    # In a private copy, a small array that is kept should not keep the large ones too.
    reader.detach_below = DETACH_ALL if as_copy else 0 if batch.lent else memory.size // 8
    return memory


cdef object value_in(BatchBase batch):
    if batch.unpacked is not UNREAD and batch.memory is not None:
        return batch.unpacked
    cdef Reader reader
    cdef Buffer memory = prepare(batch, &reader, False)
    if batch.early_count:
        reader.early = batch.early
    value = unpack(&reader, memory.data, memory.size, batch.handles)
    if batch.memory is not None:  # Unpickling runs other code, which may have released it.
        batch.unpacked = value
        forget_early(batch)
    return value


cdef inline object keep_early(BatchBase batch, Py_ssize_t index, leaf):
    """Reading a leaf may run other code, which may have read it too, or released the batch."""
    if batch.unpacked is UNREAD and batch.early[index] == NULL:
        Py_INCREF(leaf)
        batch.early[index], batch.early_count = <PyObject*>leaf, max(batch.early_count, index + 1)
    return leaf


cdef inline void forget_early(BatchBase batch) noexcept:
    cdef PyObject* leaf
    while batch.early_count:
        batch.early_count -= 1
        leaf, batch.early[batch.early_count] = batch.early[batch.early_count], NULL
        Py_XDECREF(leaf)


cdef BatchBase new_batch(Buffer memory):
    cdef BatchBase batch = <BatchBase>allocate(batch_class, ())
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
