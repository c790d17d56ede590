# The memory of a dense column: making it, growing it, and copying rows in.

cdef enum:
    GROWTH = 8
    DOUBLING_FROM = 16 * 1024 * 1024  # A larger column only doubles, to ask for little too much.
    GUESS_LIMIT = 256 * 1024 * 1024  # The most bytes that a column of `concat` takes on a guess.
    DEFERRED_FROM = 16 * 1024


@cython.final
@cython.no_gc
cdef class DenseRows:
    """An array that grows along one axis, for leaves with the type, dtype and shape of `leaf`."""

    def __dealloc__(self):
        PyMem_Free(self.ends.data)

    cdef inline bint make_room(self, Job job, Py_ssize_t rows) except -1:
        """Make room for so many more. False if that is more than it may take."""
        cdef Py_ssize_t more, filled_bytes
        if self.filled + rows <= self.capacity:
            return True
        if self.filled + rows > self.most:
            return False
        if self.array is not None:
            filled_bytes = self.filled * self.runs * self.run_bytes
            more = self.filled * (1 if filled_bytes >= DOUBLING_FROM else GROWTH - 1)
        elif not job.is_concat:
            more = job.expected
        elif job.expected_rows is not None:
            more = job.expected_rows.get(self.leaf, 0)
        else:
            more = rows * min(job.expected, GUESS_LIMIT // (rows * self.runs * self.run_bytes + 1))
        self.resize(job, min(self.most, self.filled + max(rows, more)))
        return True

    cdef int resize(self, Job job, Py_ssize_t capacity) except -1:
        """Make `array` one of exactly `capacity` rows."""
        cdef npy_intp[<int>DIMENSION_LIMIT + 1] shape
        cdef int axis, ndim = self.leaf.ndim + (not job.is_concat)
        if self.filled:
            finish_copies(&job.deferred)
        for axis in range(self.leaf.ndim):
            shape[axis + (axis >= self.axis and not job.is_concat)] = self.leaf.dims[axis]
        shape[self.axis] = capacity
        cdef uint64_t size = capacity * self.runs * self.run_bytes
        cdef Buffer memory
        if size < POOLED_FROM:
            array = array_over(NULL, self.leaf.dtype, ndim, shape, True)
        elif self.runs == 1 and capacity < self.capacity <= 2 * capacity:
            self.array, self.capacity = self.array[rows_at(self.axis, slice(capacity))], capacity
            return 0
        else:
            memory = pooled_buffer(size)
            array = array_over(memory.data, self.leaf.dtype, ndim, shape, True)
            set_base(array, <PyObject*>memory)
        cdef char* data = PyArray_BYTES(<PyArrayObject*>array)
        copy_runs(data, capacity * self.run_bytes, self.data, self.capacity * self.run_bytes,
                  self.runs, self.filled * self.run_bytes)
        self.array, self.data, self.capacity = array, data, capacity
        return 0

    cdef inline int append(self, Job job, const char* source, Py_ssize_t rows,
                           PyObject* owner) except -1:
        """Copy in rows for which there is room. `owner` keeps `source` alive."""
        cdef char* target = self.data + self.filled * self.run_bytes
        cdef Py_ssize_t size = rows * self.run_bytes
        if size >= DEFERRED_FROM and self.runs == 1 and (job.borrows or job.defers):
            if job.borrows:
                job.sources.append(<object>owner)
            defer_copy(&job.deferred, target, source, size)
        else:
            copy_runs(target, self.capacity * self.run_bytes, source, size, self.runs, size)
        self.filled += rows
        return 0

    cdef inline bint add(self, Job job, part) except -1:
        """False, with nothing changed, if `part` is not like `leaf`."""
        if <PyObject*>Py_TYPE(part) != <PyObject*>self.leaf.cls:
            return False
        if self.leaf.tag == ARRAY:
            return add_array(self, job, part)
        if self.leaf.tag == TENSOR:
            array = array_in(part)
            return array is not None and add_array(self, job, array)
        if not (self.make_room(job, 1) and store_number(
            self.data + self.filled * self.run_bytes, self.leaf.tag, part
        )):
            return False
        self.filled += 1
        return True

    cdef object taken(self, Job job, Py_ssize_t item):
        """The part of an earlier item, as a view if it is no number."""
        cdef Py_ssize_t* ends = <Py_ssize_t*>self.ends.data
        finish_copies(&job.deferred)
        index = slice(ends[item - 1] if item else 0, ends[item]) if job.is_concat else item
        view = self.array[rows_at(self.axis, index)]
        if self.leaf.tag == ARRAY:
            return view
        return tensor_over(view) if self.leaf.tag == TENSOR else self.leaf.cls(view[()])


cdef DenseRows rows_for(Job job, TreeSpec leaf):
    """None unless `leaf` holds plain numbers, and has the axes that `job` needs."""
    cdef Py_ssize_t axis = job.axis, ndim = leaf.ndim + (not job.is_concat)
    if leaf.dtype is None or not holds_plain_numbers(leaf.dtype) or ndim == 0:
        return None
    if leaf.ndim and not -ndim <= axis < ndim:
        return None
    cdef DenseRows rows = DenseRows.__new__(DenseRows)
    rows.leaf, rows.most = leaf, job.limit
    rows.axis = <int>(axis + (axis < 0) * ndim) if leaf.ndim else 0
    rows.runs, rows.run_bytes = 1, dtype_size(leaf.dtype)
    for axis in range(leaf.ndim):
        if axis < rows.axis:
            rows.runs *= leaf.dims[axis]
        elif axis > rows.axis or not job.is_concat:
            rows.run_bytes *= leaf.dims[axis]
    return rows


cdef bint add_array(DenseRows rows, Job job, part) except -1:
    if not PyArray_IS_C_CONTIGUOUS(<PyArrayObject*>part):
        part = PyArray_NewCopy(<PyArrayObject*>part, NPY_CORDER)
    cdef PyArrayObject* array = <PyArrayObject*>part
    cdef Py_ssize_t count = 1
    cdef int axis
    if PyArray_NDIM(array) != rows.leaf.ndim or not has_dtype(array, rows.leaf.dtype):
        return False
    for axis in range(rows.leaf.ndim):
        if job.is_concat and axis == rows.axis:
            count = PyArray_DIMS(array)[axis]
        elif PyArray_DIMS(array)[axis] != rows.leaf.dims[axis]:
            return False
    cdef const char* source = PyArray_BYTES(array)
    if count == 0 or not rows.make_room(job, count):
        return False
    rows.append(job, source, count, <PyObject*>part)
    if job.is_concat:
        (<Py_ssize_t*>extend(&rows.ends, sizeof(Py_ssize_t)))[0] = rows.filled
    return True


cdef inline bint store_number(char* target, Tag tag, number) except -1:
    """False if it is an int beyond 64 bits."""
    cdef int overflow = 0
    cdef int64_t whole
    cdef double[2] parts
    if tag == FLOAT:
        parts[0] = PyFloat_AS_DOUBLE(number)
        memcpy(target, parts, 8)
    elif tag == BOOL:
        target[0] = number is True
    elif tag == INT:
        whole = PyLong_AsLongLongAndOverflow(number, &overflow)
        memcpy(target, &whole, 8)
    elif tag == COMPLEX:
        parts[0], parts[1] = number.real, number.imag
        memcpy(target, parts, 16)
    else:
        PyArray_ScalarAsCtype(number, target)
    return not overflow


cdef tuple rows_at(int axis, index):
    """The index that takes `index` along `axis`, and gives an array."""
    return (*[slice(None)] * axis, index, ...)


cdef inline void copy_runs(char* target, Py_ssize_t target_stride, const char* source,
                           Py_ssize_t source_stride, Py_ssize_t runs, Py_ssize_t size) noexcept:
    """The source may be a view of `out`, so the two may overlap."""
    cdef Py_ssize_t run
    if runs == 1 and 0 < size < DEFERRED_FROM:
        memmove(target, source, size)
    elif runs == 1 and size and (source + size <= target or target + size <= source):
        copy_bytes(target, source, size, 0)
    elif runs * size >= UNLOCKED_COPY_FROM:
        with nogil:
            for run in range(runs):
                memmove(target + run * target_stride, source + run * source_stride, size)
    elif size:
        for run in range(runs):
            memmove(target + run * target_stride, source + run * source_stride, size)
