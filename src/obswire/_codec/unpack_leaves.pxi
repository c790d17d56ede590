# The leaves of a received value. Arrays are views of the message, unless a copy is asked for.

cdef enum:
    KEY_CACHE_SIZE = 512

cdef struct Key:
    PyObject* key  # It is owned, and `text` points into it.
    const char* text
    uint64_t start  # The first eight bytes of the text, or all of a shorter one.
    Py_ssize_t size
    bint is_interned

cdef Key[<int>KEY_CACHE_SIZE] recent_keys
cdef object from_numpy = None


cdef inline object read_key(Reader* reader, bint is_attribute):
    """A key that was seen lately is used again, with the hash that it has cached."""
    cdef Py_ssize_t size = read_u8(reader)
    cdef const char* text = advance(&reader.signature, size)
    cdef uint64_t start, end = 0
    memcpy(&start, text, 8)  # The fingerprint follows the signature, so there are eight bytes.
    if size < 8:
        start &= (<uint64_t>1 << 8 * size) - 1
    else:
        memcpy(&end, text + size - 8, 8)
    cdef Key* recent = &recent_keys[scramble(start + scramble(end)) % KEY_CACHE_SIZE]
    if (recent.start != start or recent.size != size or recent.key == NULL
            or recent.is_interned < is_attribute
            or (size > 8 and memcmp(recent.text, text, size) != 0)):
        replace_key(recent, PyUnicode_DecodeUTF8(text, size, NULL), start, is_attribute)
    return <object>recent.key


cdef int replace_key(Key* recent, key, uint64_t start, bint is_attribute) except -1:
    # Some Pythons never free an interned string, so keys that may keep changing are not interned.
    if is_attribute:
        key = intern(key)
    cdef Py_ssize_t size
    cdef const char* text = PyUnicode_AsUTF8AndSize(key, &size)
    if text == NULL:
        raise MemoryError
    Py_INCREF(key)
    Py_DecRef(recent.key)
    recent[0] = Key(<PyObject*>key, text, start, size, is_attribute)
    return 0


cdef inline object read_dtype(Reader* reader):
    cdef int size, code = read_u8(reader)
    if code < COMMON_DTYPE_COUNT:
        return common_dtype(code)
    size = read_u8(reader)
    dtype = header.text_dtype(PyBytes_FromStringAndSize(advance(&reader.signature, size), size))
    if code != SPELLED_DTYPE or dtype is None:
        raise damaged("a dtype is not one that it may hold")
    return dtype


cdef object read_scalar(Reader* reader, int tag):
    """Read a complex number or a numpy scalar; or in a slot, any number."""
    dtype = read_dtype(reader) if tag == SCALAR else common_dtype(
        FLOAT64 if tag == FLOAT else BOOL8 if tag == BOOL else INT64 if tag == INT else COMPLEX128
    )
    cdef const char* data = advance(&reader.table, padded(dtype_size(dtype), 8))
    if reader.as_slot:
        return view_of(reader, data, dtype, 0, NULL)
    if tag == COMPLEX:
        return complex((<const double*>data)[0], (<const double*>data)[1])
    if is_flexible(dtype):
        raise damaged("a scalar has a dtype of no fixed size")
    return PyArray_Scalar(<void*>data, <PyArray_Descr*>dtype, NULL)


cdef inline object text_of(const char* data, Py_ssize_t size, bint is_bytes):
    if is_bytes:
        return PyBytes_FromStringAndSize(data, size)
    return PyUnicode_DecodeUTF8(data, size, NULL)


cdef object read_text(Reader* reader, int tag):
    cdef int64_t size = read_rows(reader)
    text = text_of(read_leaf(&reader.leaves, size), size, tag == BYTES)
    if tag == BIG_INT:
        return int(text, 16)
    return remember(reader, text) if size >= SHARED_TEXT_FROM else text


cdef object read_pooled(Reader* reader, bint is_bytes):
    cdef list pooled = <list>reader.pooled
    cdef int64_t entry = read_varint(&reader.pool), number = entry // 2
    if entry % 2 == 0:
        text = text_of(advance(&reader.pool, number), number, is_bytes)
        pooled.append(text)
        return text
    if number >= len(pooled):
        raise damaged("a text refers to one that is not there")
    return pooled[number]


cdef object read_numbers(Reader* reader):
    cdef int code = read_u8(reader)
    if code != BOOL8 and code != INT64 and code != FLOAT64:
        raise damaged("a dtype is not one that it may hold")
    dtype = common_dtype(code)
    cdef npy_intp rows = read_rows(reader)
    cdef uint64_t size = checked_size(reader, rows, dtype_size(dtype))
    vector = view_of(reader, read_leaf(&reader.leaves, size), dtype, 1, &rows)
    return vector if reader.as_slot else vector.tolist()


cdef inline object read_array(Reader* reader):
    dtype = read_dtype(reader)
    cdef npy_intp[<int>DIMENSION_LIMIT] shape
    cdef int axis, ndim = read_u8(reader)
    cdef uint64_t row_items = 1
    shape[0] = read_rows(reader)
    if ndim > DIMENSION_LIMIT or (ndim == 0 and shape[0] != 1):
        raise damaged("a shape makes no sense")
    for axis in range(1, ndim):
        shape[axis] = read_u32(reader)
        row_items *= shape[axis]
        if row_items > ROW_LIMIT or shape[axis] > ROW_LIMIT:
            raise damaged("a shape makes no sense")
    cdef uint64_t size = checked_size(reader, shape[0], row_items * dtype_size(dtype))
    return array_of(reader, read_leaf(&reader.leaves, size), size, dtype, ndim, shape)


cdef object read_tensor(Reader* reader):
    """Read a tensor. In a slot it is an array, like everything else that can be written."""
    cdef bint requires_grad = read_u8(reader), writable = reader.writable
    if read_u8(reader) != ARRAY:
        raise damaged("its signature makes no sense")
    reader.writable = True  # Torch has no read-only tensors, and warns of a read-only array.
    cdef uint64_t detach_below = reader.detach_below
    if reader.is_shared:
        reader.detach_below = DETACH_ALL
    array = read_array(reader)
    reader.writable, reader.detach_below = writable, detach_below
    if reader.as_slot:
        return array
    try:
        tensor = tensor_over(array)
        return tensor.requires_grad_() if requires_grad else tensor
    except (TypeError, RuntimeError):
        raise damaged("a tensor has a dtype that it cannot have") from None


cdef inline object tensor_over(array):
    global from_numpy
    if from_numpy is None:
        import torch
        from_numpy = torch.from_numpy
    return from_numpy(array)


cdef list read_pickle(Reader* reader, handles):
    """The parts of the value that were pickled."""
    cdef Cursor blob, sizes_leaf, payload
    split_last_leaf(reader, 1, &blob)
    split_last_leaf(reader, 8, &sizes_leaf)
    split_last_leaf(reader, 1, &payload)
    cdef npy_intp size, count = (sizes_leaf.end - sizes_leaf.at) // 8
    sizes = view_of(reader, sizes_leaf.at, common_dtype(INT64), 1, &count)
    buffers = []
    for size in sizes.tolist():
        if size < 0:
            raise damaged("a buffer has a negative size")
        buffer = array_of(reader, read_leaf(&blob, size), size, common_dtype(UINT8), 1, &size)
        buffers.append(buffer)
    if blob.at != blob.end:
        raise damaged("its lengths do not add up to its size")
    size = payload.end - payload.at
    pickled = view_of(reader, payload.at, common_dtype(UINT8), 1, &size)
    if reader.head.version > 1:
        return pickling.loads(pickled, sizes, buffers, handles, reader.is_shared)
    check_all_read(&reader.table)
    check_all_read(&reader.leaves)
    return [pickling.loads_unchecked(pickled, buffers, handles, reader.is_shared)]


cdef inline object view_of(Reader* reader, const char* data, dtype, int ndim, npy_intp* shape):
    array = array_over(<char*>data, dtype, ndim, shape, reader.writable)
    set_base(array, reader.base)
    return array


cdef inline int set_base(array, PyObject* base) except -1:
    Py_IncRef(base)
    return PyArray_SetBaseObject(<PyArrayObject*>array, base)


cdef inline object array_of(Reader* reader, const char* data, uint64_t size, dtype, int ndim,
                            npy_intp* shape):
    if size >= reader.detach_below:
        return view_of(reader, data, dtype, ndim, shape)
    return copy_of(reader, data, size, dtype, ndim, shape)


cdef object copy_of(Reader* reader, const char* data, uint64_t size, dtype, int ndim,
                    npy_intp* shape):
    cdef Buffer own
    if reader.detach_below == DETACH_ALL:  # It is an ordinary array, as from `ndarray.copy`.
        array = array_over(NULL, dtype, ndim, shape, True)
    else:  # It is aligned like its siblings, which are views.
        own = private_buffer(size)
        own.writable = reader.writable
        array = array_over(own.data, dtype, ndim, shape, reader.writable)
        set_base(array, <PyObject*>own)
    copy_unaligned(PyArray_BYTES(<PyArrayObject*>array), data, size)
    return array
