# Measuring the leaves of a value. Each adds to the draft's signature, and to its table or leaves.

cdef enum:
    # Arrow's metadata takes over 100 bytes for a column, so later short texts share one.
    TEXT_COLUMN_LIMIT = 16


cdef inline int count_leaf(Draft draft) except -1:
    draft.leaf_count += 1
    if draft.leaf_count > LEAF_LIMIT:
        raise too_many_leaves()
    return 0


cdef inline bint add_atom(Draft draft, value) except -1:
    """Add a text, None or one of the rarer numbers. False if `value` is something else."""
    cdef double* parts
    if is_exactly(value, PyLong_Type):
        add_text(draft, BIG_INT, format(value, "x"))
    elif value is None:
        put_u8(&draft.signature, NONE)
    elif is_exactly(value, PyUnicode_Type):
        add_text(draft, STR, value)
    elif is_exactly(value, PyBytes_Type):
        add_text(draft, BYTES, value)
    elif is_exactly(value, PyComplex_Type):
        parts = <double*>add_number(draft, COMPLEX, 16)
        parts[0], parts[1] = value.real, value.imag
    elif is_numpy_scalar(value):
        add_numpy_scalar(draft, value)
    else:
        return False
    return True


cdef inline bint add_int(Draft draft, value) except -1:
    """False, with nothing added, if it has more than 64 bits."""
    cdef int overflow = 0
    cdef int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow)
    if not overflow:
        (<int64_t*>add_number(draft, INT, 8))[0] = number
    return not overflow


cdef inline char* add_number(Draft draft, Tag tag, size_t size) except NULL:
    put_u8(&draft.signature, tag)
    return extend(&draft.table, size)


cdef inline char* add_blank(Draft draft, size_t size) except NULL:
    """Room for a scalar in the table, with its padding."""
    size = <size_t>padded(size, 8)
    return <char*>memset(extend(&draft.table, size), 0, size)


cdef int add_numpy_scalar(Draft draft, value) except -1:
    dtype = dtype_of_scalar(value)
    if (dtype_scalar_type(dtype) != Py_TYPE(value) or is_flexible(dtype)
            or not add_tag_and_dtype(draft, SCALAR, dtype)):
        return leave_to_pickle(draft, value)
    PyArray_ScalarAsCtype(value, add_blank(draft, dtype_size(dtype)))
    return 0


cdef int add_fixed_size(Draft draft, value, uint8_t code) except -1:
    _, dtype, _, to_bytes, _, is_lossless = <tuple>LEAF_KINDS[code]
    if not is_lossless(value):
        return leave_to_pickle(draft, value)
    cdef bytes data = to_bytes(value)
    if len(data) != dtype_size(dtype):
        raise changed_meanwhile()
    put_u8(&draft.signature, FIXED_SIZE)
    put_u8(&draft.signature, code)
    memcpy(add_blank(draft, len(data)), PyBytes_AS_STRING(data), len(data))
    return 0


cdef inline bint add_tag_and_dtype(Draft draft, Tag tag, dtype) except -1:
    """False, with nothing added, if the dtype is one that only pickle can describe."""
    cdef int code = dtype_code(dtype)
    if code == SPELLED_DTYPE:
        return add_spelled_dtype(draft, tag, header.dtype_text(dtype))
    cdef char* target = extend(&draft.signature, 2)
    target[0], target[1] = <char>tag, <char>code
    return True


cdef bint add_spelled_dtype(Draft draft, Tag tag, bytes text) except -1:
    if text is not None:
        put_u8(&draft.signature, tag)
        put_u8(&draft.signature, SPELLED_DTYPE)
        put_text(&draft.signature, text, <uint8_t>len(text))
    return text is not None


cdef int add_text(Draft draft, Tag tag, value) except -1:
    cdef Py_ssize_t size
    cdef const char* text
    if tag == BYTES:
        text, size = PyBytes_AS_STRING(value), len(value)
    else:
        text = PyUnicode_AsUTF8AndSize(value, &size)
        if text == NULL:  # It has surrogates.
            PyErr_Clear()
            return leave_to_pickle(draft, value)
    if tag != BIG_INT:
        if size >= SHARED_TEXT_FROM and is_repeat(draft, value):
            return 0
        draft.text_count += 1
        if draft.text_count > TEXT_COLUMN_LIMIT and size < SHARED_TEXT_FROM:
            return add_to_pool(draft, tag, value, text, size)
    put_u8(&draft.signature, tag)
    return add_leaf(draft, value, size, size, size, False)


cdef int add_to_pool(Draft draft, Tag tag, value, const char* text, Py_ssize_t size) except -1:
    """Add a short text to the pool, or refer to an equal one that is there."""
    if not draft.flags & HAS_POOL:
        draft.pooled = {}
        draft.flags |= HAS_POOL
    put_u8(&draft.signature, POOLED_BYTES if tag == BYTES else POOLED_STR)
    cdef Py_ssize_t count = len(draft.pooled)
    cdef Py_ssize_t number = draft.pooled.setdefault((value,) if tag == BYTES else value, count)
    if number < count:
        return put_varint(&draft.pool, 2 * number + 1)
    put_varint(&draft.pool, 2 * size)
    memcpy(extend(&draft.pool, size), text, size)
    return 0


cdef int add_pool(Draft draft) except -1:
    cdef size_t size = draft.pool.size
    pool = PyBytes_FromStringAndSize(draft.pool.data, size)
    return add_leaf(draft, pool, size, size, size, False)


cdef inline bint add_array(Draft draft, value, bint is_tensor) except -1:
    """False, with nothing added, if only pickle can describe the array."""
    if draft.rows:
        return add_column(draft, value, is_tensor)
    return add_shaped(draft, value, 0)


cdef inline bint add_shaped(Draft draft, value, int skipped) except -1:
    """Add an array without its first `skipped` axes."""
    cdef size_t start = draft.signature.size
    dtype = <object>PyArray_DESCR(<PyArrayObject*>value)
    if not add_tag_and_dtype(draft, ARRAY, dtype):
        return False
    cdef int axis, ndim = PyArray_NDIM(<PyArrayObject*>value) - skipped
    cdef npy_intp* shape = PyArray_DIMS(<PyArrayObject*>value) + skipped
    if ndim < 0 or PyArray_DESCR(<PyArrayObject*>value) != <PyArray_Descr*>dtype:
        raise changed_meanwhile()
    cdef uint64_t rows = shape[0] if ndim else 1, row_items = 1
    put_u8(&draft.signature, ndim)
    for axis in range(1, ndim):
        put_u32(&draft.signature, <uint32_t>shape[axis])
        row_items *= shape[axis]
        if shape[axis] > ROW_LIMIT or row_items > ROW_LIMIT:
            draft.signature.size = start
            return False
    add_leaf(draft, value, rows, rows * row_items, rows * row_items * dtype_size(dtype), True)
    return True


cdef int add_tensor(Draft draft, tensor) except -1:
    cdef size_t start = draft.signature.size
    cdef bint requires_grad = False
    if is_known(draft, tensor):
        return 0
    if (array := array_in(tensor)) is None:
        array = classes.detached_array(tensor)
        requires_grad = True
    if array is not None and not tensor.__dict__:
        twin = earlier_twin(draft, tensor, array)
        if twin is not tensor and twin.requires_grad == requires_grad and is_known(draft, twin):
            return 0
        draft.cannot_pack |= twin is not tensor  # Only a pickle can tie these two.
        put_u8(&draft.signature, TENSOR)
        put_u8(&draft.signature, requires_grad)
        if add_array(draft, array, True):
            return note(draft, tensor)
        draft.signature.size = start
    return leave_to_pickle(draft, tensor)


cdef object earlier_twin(Draft draft, tensor, array):
    """The first tensor that is the same view of one storage, which is usually `tensor` itself."""
    if not draft.merges_repeats or draft.rows:
        return tensor
    if draft.tensors is None:
        draft.tensors = {}
    first = draft.tensors.setdefault(<size_t>PyArray_BYTES(<PyArrayObject*>array), tensor)
    if first is tensor:
        return tensor
    draft.tensors.setdefault(view_key(first), first)
    return draft.tensors.setdefault(view_key(tensor), tensor)


cdef inline int add_leaf(Draft draft, source, uint64_t rows, uint64_t items, uint64_t size,
                         bint is_array) except -1:
    cdef uint64_t* offsets = <uint64_t*>extend(&draft.table, 16)
    offsets[0], offsets[1] = 0, rows
    (<Leaf*>extend(&draft.leaves, sizeof(Leaf)))[0] = Leaf(<PyObject*>source, rows, items, size,
                                                           is_array)
    Py_INCREF(source)
    draft.column_count += 1
    draft.size += padded(size, ALIGNMENT)
    if draft.size >> 62:  # Broadcast arrays can claim any size.
        raise TooLarge("The value's arrays add up to over 2**62 bytes. Send smaller ones.")
    return 0


cdef bint add_numbers(Draft draft, list items) except -1:
    """Add a list as one column, if it is all bools, all ints or all floats."""
    # Nothing here runs Python code or makes a container, so the list cannot change meanwhile.
    cdef npy_intp index, length = len(items)
    cdef PyObject* item = PyList_GET_ITEM(items, 0)
    cdef PyTypeObject* kind = type_of(item)
    cdef int overflow = 0
    cdef int code = FLOAT64 if kind == &PyFloat_Type else INT64 if kind == &PyLong_Type else BOOL8
    if code == BOOL8 and kind != &PyBool_Type:
        return False
    array = array_over(NULL, common_dtype(code), 1, &length, True)
    cdef char* data = PyArray_BYTES(<PyArrayObject*>array)
    for index in range(length):
        item = PyList_GET_ITEM(items, index)
        if type_of(item) != kind:
            return False
        if code == FLOAT64:
            (<double*>data)[index] = PyFloat_AS_DOUBLE(<object>item)
        elif code == BOOL8:
            data[index] = <object>item is True
        else:
            (<int64_t*>data)[index] = PyLong_AsLongLongAndOverflow(<object>item, &overflow)
            if overflow:
                return False
    count_leaf(draft)
    add_tag_and_dtype(draft, NUMBERS, common_dtype(code))
    add_leaf(draft, array, length, length, array_size(<PyArrayObject*>array), False)
    return True


cdef int leave_to_pickle(Draft draft, value) except -1:
    """Leave `value` to pickle. All such parts share one pickle, so they can share objects."""
    if not draft.pickled:
        draft.pickled, draft.to_pickle = True, []
        draft.flags |= HAS_PICKLE
    draft.to_pickle.append(value)
    return put_u8(&draft.signature, OBJECT)
