# Which steps are held, and where.

@cython.final
cdef class Ring:
    """The bookkeeping of a ring buffer, which all the parts of a table share.

    A step goes by three numbers. Its *index* counts from the oldest step that is held. Its
    *position* is its row in every array. Its *id* counts from the first step ever added.
    """

    def __init__(self, Py_ssize_t capacity, Py_ssize_t length, Py_ssize_t start, int64_t first_id):
        if not (0 <= length <= capacity and 0 <= start < capacity):
            raise ValueError(f"the steps are damaged: {length} from row {start} of {capacity}")
        self.capacity = capacity
        self.length = length
        self.start = start
        self.first_id = first_id

    def runs(self, array):
        """Two views of `array` that together have the row of each step, oldest first."""
        cdef Py_ssize_t older = self.before_wrap()
        return [array[self.start : self.start + older], array[: self.length - older]]

    cdef inline Py_ssize_t position(self, Py_ssize_t index) noexcept nogil:
        index += self.start
        return index if index < self.capacity else index - self.capacity

    cdef inline Py_ssize_t index(self, Py_ssize_t position) noexcept:
        position -= self.start
        return position if position >= 0 else position + self.capacity

    cdef inline Py_ssize_t before_wrap(self) noexcept:
        """How many steps lie between the oldest one and the end of the arrays."""
        return min(self.length, self.capacity - self.start)

    cdef inline void drop(self, Py_ssize_t count) noexcept:
        self.start = self.position(count)
        self.length -= count
        self.first_id += count

    cdef cnp.ndarray checked(self, indices):
        """`indices` as an int64 array, if each names a step."""
        cdef cnp.ndarray array = contiguous(indices, cnp.NPY_INT64)
        cdef const int64_t* at = int64s(array)
        cdef Py_ssize_t i
        for i in range(cnp.PyArray_SIZE(array)):
            if not 0 <= at[i] < self.length:
                raise IndexError(f"there is no step {at[i]} among {self.length}")
        return array

    cdef cnp.ndarray positions(self, indices):
        """A new int64 array of the positions of `indices`, in the same shape."""
        cdef cnp.ndarray array = cnp.PyArray_NewCopy(self.checked(indices), cnp.NPY_CORDER)
        cdef int64_t* at = int64s(array)
        cdef Py_ssize_t i
        for i in range(cnp.PyArray_SIZE(array)):
            at[i] = self.position(<Py_ssize_t>at[i])
        return array
