# Walking a value: its containers, users' classes, and what occurs in it more than once.

cdef enum:
    NUMBERS_FROM = 8  # A list this long is one column, if its items are alike.


cdef inline int add(Draft draft, value, int depth) except -1:
    """The commonest leaves are added here, without a call."""
    if is_exactly(value, PyFloat_Type):
        (<double*>add_number(draft, FLOAT, 8))[0] = PyFloat_AS_DOUBLE(value)
    elif is_exactly(value, PyBool_Type):
        (<int64_t*>add_number(draft, BOOL, 8))[0] = value is True
    elif not (is_exactly(value, PyLong_Type) and add_int(draft, value)):
        return add_other(draft, value, depth)
    draft.cannot_pack |= draft.rows != 0  # It has no rows.
    return count_leaf(draft)


cdef int add_other(Draft draft, value, int depth) except -1:
    if is_exactly(value, PyArray_Type):
        count_leaf(draft)
        if is_known(draft, value):
            return 0
        if not add_array(draft, value, False):
            return leave_to_pickle(draft, value)
        if draft.rows and PyArray_NDIM(<PyArrayObject*>value) == 1:
            return 0  # Its rows are scalars, which are never referred to.
        return note(draft, value)
    if is_exactly(value, PyDict_Type):
        if enter(draft, value, len(<dict>value), depth):
            put_u8(&draft.signature, DICT)
            add_items(draft, value, depth + 1)
        return 0
    if is_exactly(value, PyList_Type):
        return add_list(draft, value, depth)
    if is_exactly(value, PyTuple_Type):
        return add_tuple(draft, value, None, depth)
    if add_atom(draft, value):
        if draft.rows and value is not None:  # It has no rows.
            draft.cannot_pack = True
        return count_leaf(draft)
    return add_instance(draft, value, depth)


cdef int add_instance(Draft draft, value, int depth) except -1:
    cdef ClassInfo kind = kind_to_send(type(value))
    cdef Tag tag = kind.tag
    if not kind.is_plain or has_reducer(kind.cls):
        tag = OBJECT
    elif (tag == NAMEDTUPLE or tag == ORDERED_DICT) and kind.has_dict and value.__dict__:
        tag = OBJECT  # Someone has given it attributes.
    if tag == NAMEDTUPLE:
        return add_tuple(draft, value, kind, depth)
    if tag == DATACLASS:
        return add_dataclass(draft, value, kind, depth)
    if tag == ORDERED_DICT:
        return add_ordered_dict(draft, value, depth)
    if tag == SET or tag == FROZENSET:
        return add_set(draft, value, tag, depth)
    if tag == ENUM:
        check_depth(depth)
        add_class(draft, kind)
        return add(draft, value._value_, depth + 1)
    count_leaf(draft)
    if tag == FIXED_SIZE and not draft.rows:
        return add_fixed_size(draft, value, <uint8_t>kind.identity)
    return add_tensor(draft, value) if tag == TENSOR else leave_to_pickle(draft, value)


cdef inline int add_class(Draft draft, ClassInfo kind) except -1:
    cdef char* target = extend(&draft.signature, 9)
    target[0] = <char>kind.tag
    memcpy(target + 1, &kind.identity, 8)
    if draft.classes is not None:
        draft.classes[kind.identity] = kind
    draft.has_classes = True
    return 0


cdef int add_list(Draft draft, list items, int depth) except -1:
    if not enter(draft, items, len(items), depth):
        return 0
    cdef Py_ssize_t index, length = len(items)
    cdef size_t table_size = draft.table.size
    if length >= NUMBERS_FROM and not draft.rows and add_numbers(draft, items):
        return 0
    put_u8(&draft.signature, LIST)
    put_u32(&draft.signature, <uint32_t>length)
    for index in range(length):
        if len(items) != length:
            raise changed_meanwhile()
        item = <object>PyList_GET_ITEM(items, index)
        add(draft, item, depth + 1)
    # A list may be a column itself, if it has an entry for each row, no arrays, or infos. Python
    # decides: see replies.py.
    if draft.rows and length and (length == draft.rows or draft.table.size == table_size
                                  or isinstance(item, dict)):
        draft.cannot_pack = True
    return 0


cdef int add_tuple(Draft draft, items, ClassInfo kind, int depth) except -1:
    """Add a tuple, or a namedtuple of this kind."""
    cdef Py_ssize_t index, length = PyTuple_GET_SIZE(items)
    if kind is not None and length != len(kind.names):
        return leave_to_pickle(draft, items)
    if not enter(draft, items, length, depth):
        return 0
    if kind is None:
        put_u8(&draft.signature, TUPLE)
    else:
        add_class(draft, kind)
    put_u32(&draft.signature, <uint32_t>length)
    cdef size_t number = draft.memo.count - 1
    mark_unfinished(draft, number, True)
    for index in range(length):
        add(draft, <object>PyTuple_GET_ITEM(items, index), depth + 1)
    mark_unfinished(draft, number, False)
    return 0


cdef int add_set(Draft draft, items, Tag tag, int depth) except -1:
    cdef size_t number = draft.memo.count
    if enter(draft, items, 1, depth):
        draft.cannot_pack |= draft.rows != 0
        put_u8(&draft.signature, tag)
        mark_unfinished(draft, number, True)
        add_list(draft, list(items), depth + 1)
        mark_unfinished(draft, number, False)
    return 0


cdef int add_items(Draft draft, mapping, int depth) except -1:
    """Add the number of items in a dict, and then each key and its value."""
    cdef Py_ssize_t position = 0, index = 0, length = len(<dict>mapping)
    cdef PyObject* borrowed_key
    cdef PyObject* borrowed_item
    put_u32(&draft.signature, <uint32_t>length)
    while PyDict_Next(mapping, &position, &borrowed_key, &borrowed_item):
        key, item = <object>borrowed_key, <object>borrowed_item
        add_item(draft, key, item, depth)
        index += 1
        if len(<dict>mapping) != length:
            raise changed_meanwhile()
    if index != length:
        raise changed_meanwhile()
    return 0


cdef inline int add_item(Draft draft, key, item, int depth) except -1:
    cdef Py_ssize_t rows, size = 0
    cdef const char* text = NULL
    cdef char* target
    if is_exactly(key, PyUnicode_Type):
        text = PyUnicode_AsUTF8AndSize(key, &size)
    if text != NULL and size < 256:
        target = extend(&draft.signature, 2 + size)
        target[0], target[1] = KEY, <char>size
        memcpy(target + 2, text, size)
    else:  # Other keys are data, so that agents which come and go need no new schema.
        PyErr_Clear()
        rows, draft.rows = draft.rows, 0
        add(draft, key, depth)
        draft.rows = rows
    return add(draft, item, depth)


cdef int add_ordered_dict(Draft draft, mapping, int depth) except -1:
    if not enter(draft, mapping, PyDict_Size(mapping), depth):
        return 0
    cdef list keys = list(mapping)  # After `move_to_end`, this is not the order of its dict.
    cdef Py_ssize_t index
    put_u8(&draft.signature, ORDERED_DICT)
    put_u32(&draft.signature, <uint32_t>len(keys))
    for index in range(len(keys)):
        key = keys[index]
        item = lookup(mapping, key)
        if item is MISSING:
            raise changed_meanwhile()
        add_item(draft, key, item, depth + 1)
    return 0


cdef int add_dataclass(Draft draft, value, ClassInfo kind, int depth) except -1:
    """Add its `__dict__`, and then those of its slots that are set."""
    if not enter(draft, value, 1, depth):
        return 0
    add_class(draft, kind)
    cdef size_t first_leaf = draft.leaves.size
    if kind.has_dict:
        add_items(draft, PyObject_GenericGetDict(value, NULL), depth + 1)
        if kind.is_sequences:
            finish_sequences(draft, value, first_leaf)
    else:
        put_u32(&draft.signature, 0)
    cdef size_t count_at = draft.signature.size
    cdef uint32_t count = 0
    put_u32(&draft.signature, 0)
    for slot in kind.names:
        item = getattr(value, slot, MISSING)
        if item is not MISSING:
            add_item(draft, slot, item, depth + 1)
            count += 1
    memcpy(draft.signature.data + count_at, &count, 4)
    return 0


cdef inline bint enter(Draft draft, container, Py_ssize_t length, int depth) except -1:
    """Whether a container's items are still to be added."""
    if depth >= DEPTH_LIMIT:
        check_depth(depth)
    if length == 0:
        count_leaf(draft)
    return not is_repeat(draft, container)


cdef inline bint is_repeat(Draft draft, value) except -1:
    """Refer to `value` if it was added before. If not, remember it."""
    if is_known(draft, value):
        return True
    note(draft, value)
    return False


cdef inline bint is_known(Draft draft, value) except -1:
    """Refer to `value` if it was added before."""
    cdef Py_ssize_t number = number_in(&draft.memo, <void*>value)
    if number < 0:
        return False
    # A tuple cannot be made before its items, so a cycle through one needs pickle.
    draft.cannot_pack |= sighting_at(&draft.memo, number).unfinished
    draft.flags |= HAS_REPEATS
    put_u8(&draft.signature, REPEAT)
    put_u32(&draft.signature, <uint32_t>number)
    return True


cdef inline int note(Draft draft, value) except -1:
    if draft.merges_repeats:
        insert(&draft.memo, value)
    return 0


cdef inline void mark_unfinished(Draft draft, size_t number, bint unfinished) noexcept:
    if draft.merges_repeats:
        sighting_at(&draft.memo, number).unfinished = unfinished
