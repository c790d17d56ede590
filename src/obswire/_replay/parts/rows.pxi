# An array seen as rows of bytes, and the copies in and out of it.


@cython.final
cdef class Rows:
    """The owner of a C-contiguous array that has at least one row."""

    def __init__(self, array):
        self.hold(array)

    cdef hold(self, cnp.ndarray array):
        if not cnp.PyArray_CHKFLAGS(array, cnp.NPY_ARRAY_CARRAY) or array.dtype.hasobject:
            raise ValueError("rows need a writable, contiguous array of plain data")
        self.array = array
        self.width = array[:1].nbytes
        self.base = cnp.PyArray_BYTES(array)
        self.size = array.nbytes

    cdef resize(self, Py_ssize_t count):
        """Keep the first `count` rows, or add rows of zeros."""
        shape = (count, *(<object>self.array).shape[1:])
        if count == len(self.array):
            return
        if Py_REFCNT(<PyObject*>self.array) == 1:
            self.array.resize(shape, refcheck=False)
            self.hold(self.array)
        else:  # Someone has a view, such as a pickle's, which must stay valid.
            array = np.zeros(shape, self.array.dtype)
            array[: len(self.array)] = self.array[:count]
            self.hold(array)

    cdef inline char* row(self, Py_ssize_t index) noexcept nogil:
        return self.base + index * self.width

    cdef void write(self, Py_ssize_t index, const char* source, Py_ssize_t count) noexcept:
        copy_bytes(self.row(index), source, count * self.width, self.size)

    cdef void gather(self, char* target, const int64_t* indices, Py_ssize_t count) noexcept:
        """Copy out the rows at `indices`."""
        if count * self.width < UNLOCKED_COPY_FROM:
            gather_rows(target, self.base, self.width, indices, count)
        else:
            with nogil:
                gather_rows(target, self.base, self.width, indices, count)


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


def clear_padding(arrays, lengths):
    """In each of `arrays`, of shape `(n, T, ...)`, set row `i` to zeros from `lengths[i]` on."""
    cdef cnp.ndarray array, kept = contiguous(lengths, cnp.NPY_INT64)
    cdef Py_ssize_t i, steps, width, start, count = cnp.PyArray_SIZE(kept)
    for array in arrays:
        if (not cnp.PyArray_CHKFLAGS(array, cnp.NPY_ARRAY_CARRAY) or array.dtype.hasobject
                or cnp.PyArray_NDIM(array) < 2 or cnp.PyArray_DIM(array, 0) != count):
            raise ValueError("padding needs a contiguous array of plain data, with a row a window")
        steps = cnp.PyArray_DIM(array, 1)
        width = cnp.PyArray_NBYTES(array) // max(1, count * steps)
        for i in range(count):
            start = int64s(kept)[i]
            if 0 <= start < steps:
                memset(cnp.PyArray_BYTES(array) + (i * steps + start) * width, 0,
                       (steps - start) * width)


cdef inline cnp.ndarray new_vector(Py_ssize_t count, int dtype):
    cdef cnp.npy_intp length = count
    return cnp.PyArray_EMPTY(1, &length, dtype, 0)


cdef inline int64_t* int64s(cnp.ndarray array) noexcept:
    return <int64_t*>cnp.PyArray_DATA(array)


cdef inline double* doubles(cnp.ndarray array) noexcept:
    return <double*>cnp.PyArray_DATA(array)


cdef inline cnp.ndarray contiguous(values, int dtype):
    """`values` as an array that C can read, which is `values` itself if possible."""
    return cnp.PyArray_FROM_OTF(values, dtype, cnp.NPY_ARRAY_IN_ARRAY)
