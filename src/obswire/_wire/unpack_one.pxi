# Reading one leaf of a message without the rest, for `batch[key]`.

cdef inline Py_ssize_t position_of(Reader* reader, Schema schema, key) except -2:
    """Which child of the value `key` names, if that is a leaf that can be read alone; or -1."""
    cdef TreeSpec spec = schema.spec
    cdef ClassInfo kind
    positions = schema.positions
    if spec.tag == NAMEDTUPLE or spec.tag == DATACLASS:
        kind = read_class(reader, spec)
        if not kind.is_plain or PyDict_GetItemWithError(kind.positions, key) == NULL:
            return -1
        if spec.tag == NAMEDTUPLE and len(kind.names) == len(spec.children):
            positions = kind.positions
    cdef PyObject* found = NULL if positions is None else PyDict_GetItemWithError(positions, key)
    cdef Py_ssize_t index = -1 if found == NULL else <object>found
    if not 0 <= index < EARLY_LIMIT or reader.head.flags or reader.head.version == 1:
        return -1
    cdef PyObject* child = PyTuple_GET_ITEM(spec.children, index)
    return index if (<TreeSpec>child).children is None and (<TreeSpec>child).tag != NUMBERS else -1


cdef inline object read_alone(Reader* reader, TreeSpec spec, Py_ssize_t wanted):
    """One child of the value. The others are only checked for their lengths."""
    cdef Py_ssize_t index
    for index in range(wanted):
        skip(reader, <TreeSpec>PyTuple_GET_ITEM(spec.children, index))
    child = read_child(reader, spec, wanted)
    for index in range(wanted + 1, PyTuple_GET_SIZE(spec.children)):
        skip(reader, <TreeSpec>PyTuple_GET_ITEM(spec.children, index))
    end_reading(reader)
    return child


cdef inline int skip(Reader* reader, TreeSpec spec) except -1:
    if spec.tag == ARRAY or spec.tag == TENSOR or spec.tag == NUMBERS:
        read_leaf(&reader.leaves, checked_size(reader, read_rows(reader), spec.row_bytes))
    elif spec.dtype is not None:
        advance(&reader.table, padded(spec.row_bytes, 8))
    elif BIG_INT <= spec.tag <= BYTES:
        read_leaf(&reader.leaves, read_rows(reader))
    elif spec.children is not None:
        skip_children(reader, spec)
    return 0


cdef int skip_children(Reader* reader, TreeSpec spec) except -1:
    cdef Py_ssize_t index
    for index in range(PyTuple_GET_SIZE(spec.children)):
        if spec.keys is not None and type_of(PyTuple_GET_ITEM(spec.keys, index)) != &PyUnicode_Type:
            skip(reader, <TreeSpec>PyTuple_GET_ITEM(spec.keys, index))
        skip(reader, <TreeSpec>PyTuple_GET_ITEM(spec.children, index))
    return 0
