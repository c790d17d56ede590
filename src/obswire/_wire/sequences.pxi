# `Sequences` travel as a dataclass. Both sides check their lengths, here if they are usual.

cdef int finish_sequences(Draft draft, value, size_t first_leaf) except -1:
    """Check a `Sequences` whose leaves were just added."""
    check_sequences(value, False)
    draft.cannot_pack |= draft.rows != 0  # In a reply, each caller gets one of them.
    cdef Leaf* last = <Leaf*>(draft.leaves.data + draft.leaves.size) - 1
    if draft.leaves.size > first_leaf and not draft.merges_repeats:
        last.is_array = False  # A slot starts with the lengths of its model, so that they add up.
    return 0


cdef int check_sequences(value, bint is_received=True) except -1:
    fields = PyObject_GenericGetDict(value, NULL)
    steps, state = lookup(fields, "steps"), lookup(fields, "state")
    lengths = lookup(fields, "seq_lens")
    if steps is MISSING or state is MISSING or lengths is MISSING:
        raise damaged("its Sequences lack a field")
    if not plainly_add_up(steps, state, lengths):
        value._check(is_received)
    return 0


cpdef bint plainly_add_up(steps, state, lengths) except -1:
    """Whether these make a `Sequences`. If not, they still may."""
    cdef PyArrayObject* array = <PyArrayObject*>lengths
    if not (is_exactly(lengths, PyArray_Type) and PyArray_NDIM(array) == 1
            and PyArray_IS_C_CONTIGUOUS(array)
            and dtype_code(<object>PyArray_DESCR(array)) == INT64):
        return False
    cdef Py_ssize_t index, total = 0, count = PyArray_DIMS(array)[0]
    cdef int64_t length
    for index in range(count):
        memcpy(&length, PyArray_BYTES(array) + 8 * index, 8)
        if not 0 <= length <= ROW_LIMIT:
            return False
        total += length
    return has_rows(steps, total, False, 0) and has_rows(state, count, True, 0)


set_quick_check(plainly_add_up)


cdef inline bint has_rows(value, Py_ssize_t rows, bint is_state, int depth) except -1:
    if not is_exactly(value, PyArray_Type):
        return value is None or parts_have_rows(value, rows, is_state, depth + 1)
    return PyArray_NDIM(<PyArrayObject*>value) and PyArray_DIMS(<PyArrayObject*>value)[0] == rows


cdef bint parts_have_rows(value, Py_ssize_t rows, bint is_state, int depth) except -1:
    cdef Py_ssize_t position = 0
    cdef PyObject* item
    if depth > DEPTH_LIMIT:
        return False
    if is_exactly(value, PyDict_Type):
        while PyDict_Next(value, &position, NULL, &item):
            if not has_rows(<object>item, rows, is_state, depth):
                return False
        return True
    if not (is_exactly(value, PyTuple_Type) or is_exactly(value, PyList_Type)):
        return is_tensor(value) and not value.is_nested and value.shape[:1] == (rows,)
    # Among the steps, the rule for lists decides on any but a few arrays.
    if not is_state and is_exactly(value, PyList_Type) and len(value) == rows:
        return False
    for part in value:
        if not (is_state or is_exactly(part, PyArray_Type)):
            return False
        if not has_rows(part, rows, is_state, depth):
            return False
    return True
