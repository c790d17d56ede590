# Stacking messages so that they can be given back, should the caller be interrupted.

@cython.final
cdef class MessageStacker(Stacker):
    """Does `ow.stack` for up to `limit` messages.

    An error in stacking one is kept for `result`, and no more are taken after it.
    """

    def __init__(self, Py_ssize_t limit, axis=0, out=None, optional=None, ragged=None):
        start_stacking(self, limit, max(-2**30, min(axis, 2**30)), out, optional, ragged)

    def __dealloc__(self):
        PyMem_Free(self.senders.data)

    @property
    def room(self):
        """How many more it takes."""
        return self.room_left()

    cdef Py_ssize_t room_left(self) noexcept:
        return self.job.limit - self.job.count if self.error is None else 0

    cdef bint add_message(self, const char* message, uint64_t size, bint defers=False) except -1:
        """Copy a message in. False if it cannot be read without running a pickle.

        With `defers`, its large arrays may be copied only by `finish_deferred`.
        """
        self.job.defers = defers
        try:
            if self.add_laid_out(message, size):
                return True
        finally:
            self.job.defers = False
        if size < sizeof(Preamble) or not self.room_left() or has_pickle(<const Preamble*>message):
            return False
        cdef Buffer copy = private_buffer(size)
        copy_bytes(copy.data, message, size, 0)
        try:
            value = decode(copy)
        except Exception:  # The caller meets the same error, and reports it.
            return False
        self.add_decoded(value, copy)
        return True

    cdef void finish_deferred(self) noexcept:
        """Make the deferred copies at once, without the GIL."""
        if self.job.deferred.size:
            finish_copies(&self.job.deferred)

    cdef bint add_laid_out(self, const char* message, uint64_t size) except -1:
        """Copy a message in with no object made. If that cannot be done, nothing has changed."""
        cdef Layout layout = layout_of(message, size)
        cdef const Preamble* head = <const Preamble*>message
        cdef Py_ssize_t row = self.job.count
        self.senders.size = row * sizeof(Origin)
        extend(&self.senders, sizeof(Origin))
        if layout is None or not self.room_left():
            return False
        if not self.add_packed(layout.spec, message + head.table_offset, NULL):
            return False
        (<Origin*>self.senders.data)[row] = head.sender
        if self.last_source is None or self.last_source[1] is not self.last_binding:
            self.last_source = layout, self.last_binding
        self.sources.append(self.last_source)
        return True

    def add_buffer(self, Buffer message not None, /):
        """Copy a message in. False if it must be decoded by the caller, or there is no room."""
        message.check_readable()
        return message.data != NULL and self.add_message(message.data, message.size)

    cpdef add_decoded(self, value, message):
        """Add the value of `message`, which `messages` gives back as it is."""
        try:
            self.add_value(value)
        except Exception as error:
            self.error = error
            if not isinstance(error, ShapeError):
                return  # It would fail every later call too, so it is not given back.
        self.sources.append(message)

    cpdef object result(self):
        """What `ow.stack` gives for the messages, or raises."""
        error, self.error = self.error, None
        if error is not None:
            raise error
        return self.finish()

    def messages(self):
        """The messages that were added, in private memory."""
        cdef Buffer message
        cdef Py_ssize_t row
        found = list(self.sources)
        for row in range(len(found)):
            if type(found[row]) is tuple:
                layout, binding = found[row]
                found[row] = message = (<Layout>layout).blank_message()
                (<Preamble*>message.data).sender = (<Origin*>self.senders.data)[row]
                (<Binding>binding).unpack_row(row, message.data + len((<Layout>layout).head))
        return found


cdef int start_stacking(MessageStacker stacker, Py_ssize_t limit, Py_ssize_t axis, out,
                        optional, ragged) except -1:
    stacker.job, stacker.sources = Job.__new__(Job), []
    stacker.job.may_refuse_late = True  # The messages can go back to their channel.
    return stacker.start(limit, axis, out, optional, ragged)


cdef MessageStacker stacker_for_group(Py_ssize_t count):
    cdef MessageStacker stacker = MessageStacker.__new__(MessageStacker)
    start_stacking(stacker, count, 0, None, None, None)
    stacker.job.expected = count
    return stacker


cdef inline bint has_pickle(const Preamble* head) noexcept:
    """A message of format 1 may have one without the flag."""
    return head.version == 1 or head.flags & HAS_PICKLE
