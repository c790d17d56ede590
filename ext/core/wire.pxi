# What the packer and the unpacker agree on. docs/wire-format.md describes it for other readers.
#
#   | preamble | signature | Arrow's metadata | table | leaf | leaf | ... | end of stream |
#
# The signature spells out a value's structure, keys, dtypes and trailing shapes. The table holds
# its scalars and the length of each leaf. Together they fix where every byte is, so the unpacker
# never reads Arrow's metadata.

cdef enum:
    WIRE_VERSION = 1
    MAGIC = 0x5753424F  # "OBSW"
    ALIGNMENT = 64
    END_OF_STREAM = 8
    NODE_ID_SIZE = 28
    DEPTH_LIMIT = 500
    LEAF_LIMIT = 1000000
    DIMENSION_LIMIT = 64
    SHARED_TEXT_FROM = 256  # shorter strings and bytes are repeated rather than referred to
    UNLOCKED_COPY_FROM = 512 * 1024  # shorter copies are not worth giving up the GIL for

cdef struct Preamble:
    uint32_t arrow[3]  # continuation mark, size of the schema message, offset of its root table
    uint32_t magic
    uint16_t version
    uint16_t has_repeats
    uint32_t pid
    uint8_t node[NODE_ID_SIZE]
    uint32_t signature_size
    uint32_t table_offset
    uint32_t table_size

cdef enum Tag:
    NONE = 1
    BOOL = 2
    INT = 3
    FLOAT = 4
    COMPLEX = 5
    SCALAR = 6  # dtype: a numpy scalar
    BIG_INT = 7  # as hexadecimal text
    STR = 8
    BYTES = 9
    ARRAY = 10  # dtype, u8 ndim, u32 for each dimension but the first
    NUMBERS = 11  # dtype: a list of bools, of ints or of floats
    LIST = 12  # u32 length, then the items
    TUPLE = 13
    DICT = 14  # u32 length, then key, value, key, value, ...
    KEY = 15  # u8 length, then UTF-8
    REPEAT = 16  # u32: which of the containers, arrays and long texts so far
    PICKLE = 17  # the whole value, as three leaves: a pickle, its buffers' sizes, its buffers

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


cdef inline uint64_t padded(uint64_t size, uint64_t unit) noexcept nogil:
    return (size + unit - 1) & ~(unit - 1)


cdef inline object array_over(char* data, dtype, int ndim, npy_intp* shape, bint writable):
    """An array over `data`, which the caller keeps alive; over memory of its own if NULL."""
    Py_INCREF(dtype)
    return PyArray_NewFromDescr(&PyArray_Type, <PyArray_Descr*>dtype, ndim, shape, NULL, data,
                                NPY_ARRAY_WRITEABLE if writable and data else 0, NULL)


cdef inline void copy_bytes(char* target, const char* source, size_t size,
                            uint64_t backlog) noexcept:
    """Copy to a 64-byte aligned target, which is read after `backlog` other bytes."""
    if size < UNLOCKED_COPY_FROM:
        ow_copy(target, source, size, backlog)
    else:
        with nogil:
            ow_copy(target, source, size, backlog)
