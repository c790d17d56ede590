# One leaf of every step.

cdef object BOOL = np.bool_, INT64 = np.int64, FLOAT64 = np.float64
cdef int64_t EXACT_IN_DOUBLE = 1LL << 53

ctypedef union Scalar:
    double real
    int64_t integer
    uint8_t truth


@cython.final
cdef class Column(Rows):
    """The leaves themselves in `array`; or, with a `pool`, their slots there, as uint32.

    `dtype` is that of samples. A pool's is wider when the columns that share it differ.
    """

    cdef readonly Pool pool
    cdef readonly object dtype
    cdef object scalar_type  # the numpy scalars that are stored as they are
    cdef const char* source  # the bytes that `stage` has accepted
    cdef Scalar scalar

    def __init__(self, array, dtype, Pool pool=None):
        self.pool = pool
        self.recast(array, dtype)

    def recast(self, array, dtype):
        """Move to `array` unless it is None, and give samples of `dtype`."""
        if array is not None:
            if self.pool is not None and (array.dtype != np.uint32 or array.ndim != 1):
                raise ValueError("slots are one uint32 for each step")
            if self.array is not None:
                array[:] = self.array[: len(array)]
            self.hold(array)
        self.dtype = dtype
        is_small_number = dtype.kind in "biuf" and dtype.isnative and dtype.itemsize <= 8
        is_scalar = self.pool is None and cnp.PyArray_NDIM(self.array) == 1
        self.scalar_type = dtype.type if is_small_number and is_scalar else None

    @property
    def store(self):
        """The owner of the leaves' bytes."""
        return self.leaves()

    cdef inline Rows leaves(self):
        return <Rows>self if self.pool is None else <Rows>self.pool

    cdef inline uint32_t* slots(self) noexcept:
        return <uint32_t*>self.base

    cdef bint stage_scalar(self, leaf) except -1:
        """Accept a number that needs no array."""
        cdef int overflow = 0
        cdef int64_t integer
        kind = type(leaf)
        if kind is self.scalar_type:
            cnp.PyArray_ScalarAsCtype(leaf, &self.scalar)
        elif kind is float and self.scalar_type is FLOAT64:
            self.scalar.real = leaf
        elif kind is bool and self.scalar_type is BOOL:
            self.scalar.truth = leaf is True
        elif kind is int:
            integer = PyLong_AsLongLongAndOverflow(leaf, &overflow)
            if self.scalar_type is INT64:
                self.scalar.integer = integer
            elif self.scalar_type is FLOAT64 and -EXACT_IN_DOUBLE <= integer <= EXACT_IN_DOUBLE:
                self.scalar.real = <double>integer
            else:
                return False
        else:
            return False
        self.source = <const char*>&self.scalar
        return not overflow

    cdef cnp.ndarray stage_array(self, leaf, bint batched, convert):
        """Accept a leaf, and return the array that `source` points into; or return None."""
        cdef cnp.ndarray stored = self.leaves().array
        if not (
            cnp.PyArray_CheckExact(leaf)
            and cnp.PyArray_IS_C_CONTIGUOUS(<cnp.ndarray>leaf)
            and cnp.PyArray_EquivArrTypes(<cnp.ndarray>leaf, stored)
            and (self.pool is None or cnp.PyArray_EquivTypes(self.dtype, stored.descr))
        ):
            leaf = convert(leaf, self.dtype, stored.descr)
            if leaf is None:
                return None
        cdef cnp.ndarray array = leaf
        cdef int axis, axes = cnp.PyArray_NDIM(stored) - 1
        if cnp.PyArray_NDIM(array) != axes + batched:
            return None
        for axis in range(axes):
            if cnp.PyArray_DIM(array, axis + batched) != cnp.PyArray_DIM(stored, axis + 1):
                return None
        self.source = cnp.PyArray_BYTES(array)
        return array

    cdef take(self, cnp.ndarray positions):
        """A new array of the leaves at `positions`, which are int64."""
        cdef Py_ssize_t i, count = cnp.PyArray_SIZE(positions)
        cdef const int64_t* at = <const int64_t*>cnp.PyArray_DATA(positions)
        if self.pool is None:
            return self.gather(at, count)
        cdef cnp.ndarray slots = positions.copy()
        cdef int64_t* slot = <int64_t*>cnp.PyArray_DATA(slots)
        for i in range(count):
            slot[i] = self.slots()[at[i]]
        return self.pool.gather(slot, count).astype(self.dtype, copy=False)
