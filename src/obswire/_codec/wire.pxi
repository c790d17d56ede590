# What the packer and the unpacker agree on. docs/wire-format.md describes it for other readers.
#
#   | preamble | signature | fingerprint | classes | Arrow's metadata | table | leaves | end |
#
# The signature spells out a value's structure, keys, dtypes and trailing shapes. The table holds
# its scalars and the length of each leaf. Together they fix where every byte is, so the unpacker
# never reads Arrow's metadata.

cdef enum:
    WIRE_VERSION = 2
    MAGIC = 0x5753424F  # "OBSW"
    FINGERPRINT_SIZE = 8
    END_OF_STREAM = 8
    DEPTH_LIMIT = 500
    LEAF_LIMIT = 1000000
    DIMENSION_LIMIT = 64
    SHARED_TEXT_FROM = 256  # Shorter strings and bytes are repeated rather than referred to.
    UNLOCKED_COPY_FROM = 512 * 1024  # Shorter copies are not worth giving up the GIL for.

cdef uint64_t END_MARK = 0xFFFFFFFFULL

# A dtype is one byte that indexes this tuple, or else SPELLED_DTYPE, a u8 length and text.
cdef tuple COMMON_DTYPES = tuple(
    np.dtype(text) for text in "u1 ? i8 f8 c16 i1 i2 i4 u2 u4 u8 f2 f4 c8".split()
)
cdef enum:
    UINT8, BOOL8, INT64, FLOAT64, COMPLEX128
    COMMON_DTYPE_COUNT = 14
    SPELLED_DTYPE = 255

cdef PyObject* common_dtypes[<int>COMMON_DTYPE_COUNT]
cdef uint8_t[<int>NPY_NTYPES_LEGACY] dtype_codes
memset(dtype_codes, SPELLED_DTYPE, sizeof(dtype_codes))
for _code, _dtype in enumerate(COMMON_DTYPES):
    common_dtypes[_code] = <PyObject*>_dtype
    dtype_codes[dtype_number(_dtype)] = _code

MAX_DEPTH = DEPTH_LIMIT
MAX_LEAVES = LEAF_LIMIT


cdef inline object common_dtype(Py_ssize_t code):
    return <object>common_dtypes[code]


cdef inline int dtype_code(dtype) except -1:
    cdef int number = dtype_number(dtype)
    cdef int code = dtype_codes[number] if 0 <= number < NPY_NTYPES_LEGACY else SPELLED_DTYPE
    if code == SPELLED_DTYPE or <PyObject*>dtype == common_dtypes[code]:
        return code
    return code if dtype_is_native(dtype) and dtype.metadata is None else SPELLED_DTYPE


cdef inline uint64_t array_size(PyArrayObject* array) noexcept:
    cdef uint64_t size = dtype_size(<object>PyArray_DESCR(array))
    cdef int axis
    for axis in range(PyArray_NDIM(array)):
        size *= PyArray_DIMS(array)[axis]
    return size


cdef inline uint64_t padded(uint64_t size, uint64_t unit) noexcept nogil:
    return (size + unit - 1) & ~(unit - 1)


cdef inline object array_over(char* data, dtype, int ndim, npy_intp* shape, bint writable):
    """An array over `data`, which the caller keeps alive; over memory of its own if NULL."""
    Py_INCREF(dtype)
    return PyArray_NewFromDescr(&PyArray_Type, <PyArray_Descr*>dtype, ndim, shape, NULL, data,
                                NPY_ARRAY_WRITEABLE if writable and data else 0, NULL)


cdef void copy_bytes(char* target, const char* source, size_t size, uint64_t backlog) noexcept:
    """Copy to a 64-byte aligned target, which is read after `backlog` other bytes."""
    if size < UNLOCKED_COPY_FROM:
        ow_copy(target, source, size, backlog)
    else:
        with nogil:
            ow_copy(target, source, size, backlog)


cdef inline void copy_unaligned(char* target, const char* source, size_t size) noexcept:
    if size < UNLOCKED_COPY_FROM:
        memcpy(target, source, size)
    else:
        with nogil:
            memcpy(target, source, size)
