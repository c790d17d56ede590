# The leaves of a received value. Arrays are views of the message, unless a copy is asked for.

cdef object read_scalar(Reader* reader, TreeSpec spec):
    """Read a complex number or a numpy scalar; or in a slot, any number."""
    cdef const char* data = advance(&reader.table, padded(spec.row_bytes, 8))
    if reader.as_slot:
        return view_of(reader, data, spec.dtype, 0, NULL)
    if spec.tag == COMPLEX:
        return complex((<const double*>data)[0], (<const double*>data)[1])
    return PyArray_Scalar(<void*>data, <PyArray_Descr*>spec.dtype, NULL)


cdef object read_fixed_size(Reader* reader, TreeSpec spec):
    cdef const char* data = advance(&reader.table, padded(spec.row_bytes, 8))
    return LEAF_KINDS[spec.argument].from_bytes(PyBytes_FromStringAndSize(data, spec.row_bytes))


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


cdef object read_numbers(Reader* reader, TreeSpec spec):
    cdef npy_intp rows = read_rows(reader)
    cdef uint64_t size = checked_size(reader, rows, spec.row_bytes)
    vector = view_of(reader, read_leaf(&reader.leaves, size), spec.dtype, 1, &rows)
    return vector if reader.as_slot else vector.tolist()


cdef inline object read_array(Reader* reader, TreeSpec spec):
    cdef npy_intp[<int>DIMENSION_LIMIT] shape
    cdef int axis
    shape[0] = read_rows(reader)
    if spec.ndim == 0 and shape[0] != 1:
        raise damaged("a shape makes no sense")
    for axis in range(1, spec.ndim):
        shape[axis] = spec.dims[axis]
    cdef uint64_t size = checked_size(reader, shape[0], spec.row_bytes)
    cdef PyObject* dtype = <PyObject*>spec.dtype
    return array_of(reader, read_leaf(&reader.leaves, size), size, <object>dtype, spec.ndim, shape)


cdef object read_tensor(Reader* reader, TreeSpec spec):
    """Read a tensor. In a slot it is an array, like everything else that can be written."""
    cdef bint writable = reader.writable
    reader.writable = True  # Torch has no read-only tensors, and warns of a read-only array.
    cdef uint64_t detach_below = reader.detach_below
    loan = loans.current_loan.get() if reader.is_shared else None
    if reader.is_shared and loan is None:
        reader.detach_below = DETACH_ALL
    array = read_array(reader, spec)
    reader.writable, reader.detach_below = writable, detach_below
    if reader.as_slot:
        return array
    try:
        tensor = tensor_over(array)
        if spec.argument:
            tensor.requires_grad_()
    except (TypeError, RuntimeError):
        raise damaged("a tensor has a dtype that it cannot have") from None
    return tensor if loan is None else loan.lend(tensor)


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
    copy_bytes(PyArray_BYTES(<PyArrayObject*>array), data, size, 0)
    return array
