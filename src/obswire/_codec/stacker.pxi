# The compiled path of `stack` and `concat`: values and messages are copied straight into columns.

@cython.final
cdef class Stacker:
    """Does `ow.stack` for up to `limit` items, or `ow.concat` if `axis` is None.

    It takes items that are like the first, apart from None and `optional` keys. A refusal changes
    nothing. It is for one thread at a time.

        stacker = Stacker(256)
        for message in messages:
            if not stacker.add_buffer(message):
                ...  # Go on in a `Joiner`, from `stacker.messages()` or `stacker.values()`.
        columns = stacker.result()
    """

    def __init__(self, Py_ssize_t limit, axis=0, out=None, optional=None):
        self.limit, self.is_concat, self.out, self.optional = limit, axis is None, out, optional
        self.axis = 0 if axis is None else max(-DIMENSION_LIMIT, min(axis, DIMENSION_LIMIT))
        self.decodes = True

    def __dealloc__(self):
        PyMem_Free(self.columns.data)
        PyMem_Free(self.senders.data)
        PyMem_Free(self.staging.data)
        PyMem_Free(self.ends.data)
        PyMem_Free(self.copies.data)

    cdef bint add(self, const char* message, uint64_t size) except -1:
        """Copy a message in."""
        return self.add_laid_out(message, size, None) or (
            self.decodes and self.add_decoded(message, size)
        )

    cdef bint add_laid_out(self, const char* message, uint64_t size, owner) except -1:
        """Add a message that is laid out like the first. No object is made for it."""
        cdef const Preamble* head = <const Preamble*>message
        if self.count >= self.limit or self.is_concat or not may_have_layout(head, size):
            return False
        if self.count == 0:
            if not begin_like(self, head, size):
                return False
        elif self.layout is None or not self.layout.matches(head, size):
            return False
        cdef bytes head_copy = self.layout.head_like(head)
        if len(head_copy) != head.table_offset:
            return False

        cdef Field* field = <Field*>self.schema.fields.data
        cdef Column* column = <Column*>self.columns.data
        cdef const char* body = message + head.table_offset
        if self.count >= self.room:
            make_room_for_message(self)
        self.senders.size = self.count * sizeof(Origin)
        memcpy(extend(&self.senders, sizeof(Origin)), &head.sender, sizeof(Origin))
        self.heads.append(head_copy)
        for _ in range(self.schema.count):
            append_rows(self, column, body + field.offset, 1, <PyObject*>owner)
            field, column = field + 1, column + 1
        self.count += 1
        return True

    cdef bint add_decoded(self, const char* message, uint64_t size) except -1:
        """Add a message by way of its value, unless that would run a pickle."""
        cdef const Preamble* head = <const Preamble*>message
        if size < sizeof(Preamble) or head.version != WIRE_VERSION or head.flags & HAS_PICKLE:
            return False
        if self.count == 1 and self.optional is not None and change_model(self, head, size):
            return self.add_laid_out(message, size, None)
        cdef Buffer copy = private_buffer(size)
        copy_bytes(copy.data, message, size, 0)
        try:
            value = decode(copy)
        except Exception:  # The general path meets the same error, and reports it.
            return False
        return self.add_value(value, copy)

    def add_buffer(self, Buffer message not None):
        """Copy a message in. False if it has a pickle, or needs the general path."""
        message.check_readable()
        return message.data != NULL and self.add(message.data, message.size)

    cpdef bint add_value(self, value, message=None) except -1:
        """Copy a value in. `messages` will have `message` in its place."""
        if self.count >= self.limit:
            return False
        if self.count == 0 and not begin_with(self, value, message is not None):
            return False
        return append_value(self, value, message)

    def add_all(self, items):
        """Add batches or values. None if all were taken, or else an iterator of the rest."""
        cdef bint is_list = is_exactly(items, PyList_Type) or is_exactly(items, PyTuple_Type)
        iterator = iter(items)
        self.expected = len(items) if is_list else length_hint(iterator)
        if self.is_concat and is_list and self.out is None and not add_up(self, items):
            return iterator
        self.sources = [] if is_list and self.out is None else None
        try:
            for item in iterator:
                if not add_unread(self, item):
                    item = value_of(item)
                    if not self.add_value(item):
                        return chain(python_columns.once([item]), iterator)
                item = None  # With no view left, a channel frees the block as it moves on.
        finally:
            make_copies(self)
            self.sources = None
        return None

    cpdef object result(self):
        """What `ow.stack` or `ow.concat` gives for the items. No more can be added after this."""
        if self.count == 0:
            return python_columns.join([], self.axis, self.out)
        self.limit = self.schema.last_count = self.count
        if self.layout is None and not self.expected and self.schema.count:
            remember_count(self)
        trim(self)
        if self.out is None:
            return build(self, self.schema.root)
        if not (self.is_direct or python_columns.fill(self.targets, self.arrays, self.axis)):
            return python_columns.join(self.values(), self.axis, self.out)
        cdef Column* columns = <Column*>self.columns.data
        cdef Py_ssize_t index
        rows = [columns[index].filled for index in range(self.schema.count)]
        return python_columns.first_rows(self.out, self.schema.root, rows, self.axis)

    cpdef list values(self):
        """The values that were added, in private memory."""
        if self.count == 0:
            return []
        cdef Py_ssize_t index
        columns = columns_of(self)
        return [columns.value(self.schema.root, index) for index in range(self.count)]

    cpdef list messages(self):
        """The messages that were added, as they were, in private memory."""
        cdef Py_ssize_t row
        return [
            message_at(self, row) if is_exactly(self.heads[row], PyBytes_Type) else self.heads[row]
            for row in range(self.count)
        ]


cdef Stacker new_stacker(Py_ssize_t limit, Py_ssize_t axis, out):
    """A stacker that takes only messages which are laid out exactly like the first."""
    cdef Stacker stacker = Stacker.__new__(Stacker)
    stacker.limit, stacker.axis, stacker.out = limit, axis, out
    return stacker
