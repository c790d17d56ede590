# An array seen as rows of bytes.

# Smaller copies end sooner than it takes to get the GIL back from a busy thread.
cdef enum:
    RELEASE_GIL_FROM = 1 << 22


cdef class Rows:
    """The owner of a C-contiguous array."""

    cdef readonly cnp.ndarray array
    cdef readonly Py_ssize_t width  # the bytes of a row
    cdef char* base
    cdef size_t size

    cdef hold(self, cnp.ndarray array):
        if not cnp.PyArray_CHKFLAGS(array, cnp.NPY_ARRAY_CARRAY) or array.dtype.hasobject:
            raise ValueError("rows need a writable, contiguous array of plain data")
        self.array = array
        self.width = array[:1].nbytes
        self.base = cnp.PyArray_BYTES(array)
        self.size = array.nbytes

    cdef shorten(self, Py_ssize_t count):
        """Give back the memory past `count` rows, unless someone has a view of it."""
        shape = (count, *(<object>self.array).shape[1:])
        if count < len(self.array) and Py_REFCNT(<PyObject*>self.array) == 1:
            self.array.resize(shape, refcheck=False)
            self.hold(self.array)

    cdef inline char* row(self, Py_ssize_t index) noexcept nogil:
        return self.base + index * self.width

    cdef void write(self, Py_ssize_t index, const char* source, Py_ssize_t count) noexcept:
        cdef size_t size = count * self.width
        if size < RELEASE_GIL_FROM:
            store_bytes(self.row(index), source, size, self.size)
        else:
            with nogil:
                store_bytes(self.row(index), source, size, self.size)

    cdef cnp.ndarray gather(self, const int64_t* indices, Py_ssize_t count):
        """A new array of the rows at `indices`."""
        cdef cnp.npy_intp[64] shape  # the most axes that numpy allows
        cdef int axes = cnp.PyArray_NDIM(self.array)
        memcpy(shape, cnp.PyArray_DIMS(self.array), axes * sizeof(cnp.npy_intp))
        shape[0] = count
        dtype = self.array.dtype
        Py_INCREF(dtype)  # PyArray_Empty steals it
        cdef cnp.ndarray out = PyArray_Empty(axes, shape, <cnp.PyArray_Descr*>dtype, 0)
        cdef char* target = cnp.PyArray_BYTES(out)
        if count * self.width < RELEASE_GIL_FROM:
            gather_rows(target, self.base, self.width, indices, count)
        else:
            with nogil:
                gather_rows(target, self.base, self.width, indices, count)
        return out


cdef inline void store_bytes(
    char* target, const char* source, size_t size, size_t among
) noexcept nogil:
    """Copy into an array of `among` bytes; past the cache, if the array would not stay there."""
    cdef size_t to_line = min(size, <size_t>(64 - <size_t>target % 64))
    memcpy(target, source, to_line)
    ow_copy(target + to_line, source + to_line, size - to_line, among)


cdef void gather_rows(
    char* target, const char* base, Py_ssize_t width, const int64_t* indices, Py_ssize_t count
) noexcept nogil:
    # With a constant width, the compiler turns each memcpy into one move.
    if width == 1:
        copy_each(target, base, 1, indices, count)
    elif width == 4:
        copy_each(target, base, 4, indices, count)
    elif width == 8:
        copy_each(target, base, 8, indices, count)
    else:
        copy_each(target, base, width, indices, count)


cdef inline void copy_each(
    char* target, const char* base, Py_ssize_t width, const int64_t* indices, Py_ssize_t count
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        memcpy(target + i * width, base + indices[i] * width, width)
