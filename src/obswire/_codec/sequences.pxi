# `Sequences` travel as a dataclass. Their lengths are checked on both sides, here if they are usual.

cdef int finish_sequences(Draft draft, value, size_t first_leaf) except -1:
    """Check a `Sequences` whose leaves were just added."""
    check_sequences(value)
    draft.is_stuck |= draft.rows != 0  # In a reply, each caller gets one of them.
    cdef Leaf* last = <Leaf*>(draft.leaves.data + draft.leaves.size) - 1
    if draft.leaves.size > first_leaf and not draft.merges_repeats:
        last.is_array = False  # A slot starts with the lengths of its model, so that they add up.
    return 0


cdef int check_sequences(value) except -1:
    cdef Py_ssize_t index, count, total = 0
    cdef int64_t length
    fields = PyObject_GenericGetDict(value, NULL)
    steps, state = lookup(fields, "steps"), lookup(fields, "state")
    lengths = lookup(fields, "seq_lens")
    if steps is MISSING or state is MISSING or lengths is MISSING:
        raise damaged("its Sequences lack a field")
    cdef PyArrayObject* array = <PyArrayObject*>lengths
    if (is_exactly(lengths, PyArray_Type) and PyArray_NDIM(array) == 1
            and PyArray_IS_C_CONTIGUOUS(array)
            and dtype_code(<object>PyArray_DESCR(array)) == INT64):
        count = PyArray_DIMS(array)[0]
        for index in range(count):
            memcpy(&length, PyArray_BYTES(array) + 8 * index, 8)
            if not 1 <= length <= ROW_LIMIT:
                break
            total += length
        else:
            if has_rows(steps, total, False, 0) and has_rows(state, count, True, 0):
                return 0
    value._check()
    return 0


cdef bint has_rows(value, Py_ssize_t rows, bint is_state, int depth) except -1:
    """Whether `value` plainly has that many rows in each leaf. If not, it may still have."""
    if is_exactly(value, PyArray_Type):
        return (PyArray_NDIM(<PyArrayObject*>value) > 0
                and PyArray_DIMS(<PyArrayObject*>value)[0] == rows)
    if value is None:
        return True
    if is_exactly(value, PyDict_Type):
        items = list((<dict>value).values())
    elif is_exactly(value, PyTuple_Type) or is_exactly(value, PyList_Type):
        items = list(value)
        if len(items) == rows and not is_state:
            return False  # It may hold rows, and the rule for lists decides.
    else:
        return is_plain_tensor(value) and not value.is_nested and value.shape[:1] == (rows,)
    for item in <list>items:
        if depth > SCHEMA_DEPTH_LIMIT or not has_rows(item, rows, is_state, depth + 1):
            return False
    return True
