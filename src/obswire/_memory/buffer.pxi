# The memory of one message, and working memory.

cdef enum:
    PREFAULT_FROM = 32 * 1024


@cython.no_gc
cdef class Buffer:
    """The bytes of one message. It is the base of every view of them, so it outlives those.

    This class owns private memory. A `Lease` is the same for a shared block.
    """

    def __dealloc__(self):
        if self.alive != NULL:
            self.alive[0] = False
        PyMem_Free(self.allocation)
        if self.spares is not None and not self.spares:
            self.spares.append(self.large_allocation)

    cdef int begin_write(self, uint64_t size) except -1:
        """Check that `size` bytes may be written, and keep the memory until `end_write`."""
        if self.data == NULL or size != self.size:
            raise ValueError(f"This buffer has no room for exactly {size} bytes.")
        return 0

    cdef void end_write(self) noexcept:
        pass

    cdef int check_readable(self) except -1:
        return 0

    def __getbuffer__(self, Py_buffer* view, int flags):
        if self.data == NULL:
            raise BufferError("This buffer has no bytes.")
        PyBuffer_FillInfo(view, self, self.data, self.size, not self.writable, flags)
        self.exports += 1

    def __releasebuffer__(self, Py_buffer* view):
        self.exports -= 1

    def prefault(self):
        """Get all of its pages at once. That halves their cost, if they are new to the process."""
        if self.size >= PREFAULT_FROM:
            with nogil:
                ow_os_prefault(self.data, self.size)

    def fill(self, source):
        """Copy in the bytes of a whole message."""
        cdef Py_buffer view
        PyObject_GetBuffer(source, &view, PyBUF_SIMPLE)
        try:
            self.begin_write(view.len)
            copy_bytes(self.data, <const char*>view.buf, view.len, self.backlog)
            self.end_write()
        finally:
            PyBuffer_Release(&view)


cpdef Buffer private_buffer(uint64_t size, list spares=None):
    """Uninitialised, writable, aligned memory of this process's own.

    Touching new pages costs more than a copy. So a large buffer takes its memory from the list
    `spares` if it can, and leaves it there for the next one.
    """
    cdef Buffer buffer = Buffer.__new__(Buffer)
    cdef void* start
    if size < UNLOCKED_COPY_FROM:
        start = buffer.allocation = PyMem_Malloc(size + ALIGNMENT)
        if start == NULL:
            raise MemoryError
    else:  # numpy asks for huge pages, which are much quicker to touch.
        spare = spares.pop() if spares else ()
        fits = size + ALIGNMENT <= <uint64_t>len(spare) < 2 * size
        buffer.large_allocation = spare if fits else np.empty(size + ALIGNMENT, np.uint8)
        buffer.spares = spares
        start = PyArray_BYTES(<PyArrayObject*>buffer.large_allocation)
    buffer.data = <char*><size_t>padded(<size_t>start, ALIGNMENT)
    buffer.size, buffer.writable = size, True
    return buffer


cdef Buffer pooled_buffer(uint64_t size):
    """The same from Arrow's pool. It reuses large blocks, which malloc gives back to the system."""
    cdef Buffer buffer = Buffer.__new__(Buffer)
    buffer.large_allocation = pa.allocate_buffer(size)
    buffer.data = <char*><size_t>buffer.large_allocation.address
    buffer.size, buffer.writable = size, True
    return buffer


def decompress(source, uint64_t size):
    """A new buffer with the `size` bytes that the LZ4 block `source` stands for."""
    cdef Buffer buffer = pooled_buffer(size) if size >= POOLED_FROM else private_buffer(size)
    cdef Py_buffer view
    PyObject_GetBuffer(source, &view, PyBUF_SIMPLE)
    with nogil:
        is_whole = ow_lz4_decode(buffer.data, size, <const char*>view.buf, view.len)
    PyBuffer_Release(&view)
    if not is_whole:
        raise ValueError("A compressed message is damaged.")
    return buffer


cdef int grow(Scratch* scratch, size_t needed) except -1:
    cdef size_t capacity = max(2 * needed, <size_t>256)
    cdef void* data = PyMem_Realloc(scratch.data, capacity)
    if data == NULL:
        raise MemoryError
    scratch.data, scratch.capacity = <char*>data, capacity
    return 0
