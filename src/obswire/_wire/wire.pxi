# What the packer and the unpacker agree on. docs/wire-format.md describes it for other readers.
#
#   | preamble | signature | fingerprint | classes | Arrow's metadata | table | leaves | end |
#
# The signature spells out a value's structure, keys, dtypes and trailing shapes. The table holds
# its scalars and the length of each leaf. Together they fix where every byte is, so the unpacker
# never reads Arrow's metadata.

cdef enum:
    WIRE_VERSION = 3
    MAGIC = 0x5753424F  # "OBSW"
    FINGERPRINT_SIZE = 8
    END_OF_STREAM = 8
    ROW_LIMIT = 0x7FFFFFFF  # Arrow counts the items of a tensor in 32 bits.
    SHARED_TEXT_FROM = 256  # Shorter strings and bytes are repeated rather than referred to.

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

cdef tuple LEAF_KINDS = leaf_kinds.LEAF_KINDS


cdef inline object common_dtype(Py_ssize_t code):
    return <object>common_dtypes[code]


cdef inline int dtype_code(dtype) except -1:
    cdef int number = dtype_number(dtype)
    cdef int code = dtype_codes[number] if 0 <= number < NPY_NTYPES_LEGACY else SPELLED_DTYPE
    if code == SPELLED_DTYPE or <PyObject*>dtype == common_dtypes[code]:
        return code
    return code if dtype_is_native(dtype) and dtype.metadata is None else SPELLED_DTYPE
