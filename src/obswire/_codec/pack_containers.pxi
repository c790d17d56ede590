# Walking a value: its containers, users' classes, and what occurs in it more than once.

cdef enum:
    NUMBERS_FROM = 8  # A list this long is one column, if its items are alike.
    NAME_LIMIT = 200


cdef int add(Draft draft, value, int depth) except -1:
    if is_exactly(value, PyArray_Type):
        count_leaf(draft)
        if is_known(draft, value):
            return 0
        if not add_array(draft, value, False):
            return add_odd(draft, value)
        if draft.rows and PyArray_NDIM(<PyArrayObject*>value) == 1:
            return 0  # Its rows are scalars, which are never referred to.
        return note(draft, value)
    if is_exactly(value, PyDict_Type):
        if enter(draft, value, PyDict_Size(value), depth):
            put_u8(&draft.signature, DICT)
            add_items(draft, value, depth + 1)
        return 0
    if is_exactly(value, PyList_Type):
        return add_list(draft, value, depth)
    if is_exactly(value, PyTuple_Type):
        return add_tuple(draft, value, None, depth)
    if add_atom(draft, value):
        if draft.rows and value is not None:  # It has no rows.
            draft.is_stuck = True
        return count_leaf(draft)
    return add_instance(draft, value, depth)


cdef int add_instance(Draft draft, value, int depth) except -1:
    cdef Kind kind = kind_to_send(type(value))
    cdef Tag tag = kind.tag
    if not kind.is_plain or has_reducer(kind.cls):
        tag = PICKLE
    elif (tag == NAMEDTUPLE or tag == ORDERED_DICT) and kind.has_dict and value.__dict__:
        tag = PICKLE  # Someone has given it attributes.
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
    return add_tensor(draft, value) if tag == TENSOR else add_odd(draft, value)


cdef inline int add_class(Draft draft, Kind kind) except -1:
    cdef char* target = extend(&draft.signature, 9)
    target[0] = <char>kind.tag
    memcpy(target + 1, &kind.identity, 8)
    if draft.columns is not None:
        draft.definitions[kind.identity] = kind.definition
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
    name = draft.name
    for index in range(length):
        if draft.columns is not None:
            draft.name = child_name(name, index)
        if len(items) != length:
            raise changed_meanwhile()
        item = <object>PyList_GetItem(items, index)
        add(draft, item, depth + 1)
    # A list may be a column itself, if it has an entry for each row, no arrays, or infos. The
    # general path decides.
    if draft.rows and length and (length == draft.rows or draft.table.size == table_size
                                  or isinstance(item, dict)):
        draft.is_stuck = True
    return 0


cdef int add_tuple(Draft draft, items, Kind kind, int depth) except -1:
    """Add a tuple, or a namedtuple of this kind."""
    cdef Py_ssize_t index, length = PyTuple_Size(items)
    if kind is not None and length != len(kind.names):
        return add_odd(draft, items)
    if not enter(draft, items, length, depth):
        return 0
    if kind is None:
        put_u8(&draft.signature, TUPLE)
    else:
        add_class(draft, kind)
    put_u32(&draft.signature, <uint32_t>length)
    mark_unfinished(draft, items, True)
    name = draft.name
    for index in range(length):
        if draft.columns is not None:
            draft.name = child_name(name, index if kind is None else kind.names[index])
        add(draft, <object>PyTuple_GetItem(items, index), depth + 1)
    mark_unfinished(draft, items, False)
    return 0


cdef int add_set(Draft draft, items, Tag tag, int depth) except -1:
    if enter(draft, items, 1, depth):
        draft.is_stuck |= draft.rows != 0
        put_u8(&draft.signature, tag)
        mark_unfinished(draft, items, True)
        add_list(draft, list(items), depth + 1)
        mark_unfinished(draft, items, False)
    return 0


cdef int add_items(Draft draft, mapping, int depth) except -1:
    """Add the number of items in a dict, and then each key and its value."""
    cdef Py_ssize_t position = 0, index = 0, length = PyDict_Size(mapping)
    cdef PyObject* borrowed_key
    cdef PyObject* borrowed_item
    put_u32(&draft.signature, <uint32_t>length)
    name = draft.name
    while PyDict_Next(mapping, &position, &borrowed_key, &borrowed_item):
        key, item = <object>borrowed_key, <object>borrowed_item
        add_item(draft, name, index, key, item, depth)
        index += 1
        if PyDict_Size(mapping) != length:
            raise changed_meanwhile()
    if index != length:
        raise changed_meanwhile()
    draft.name = name
    return 0


cdef inline int add_item(Draft draft, str name, Py_ssize_t index, key, item, int depth) except -1:
    cdef Py_ssize_t rows, size = 0
    cdef const char* text = NULL
    cdef char* target
    if is_exactly(key, PyUnicode_Type):
        text = PyUnicode_AsUTF8AndSize(key, &size)
    if text != NULL and size < 256:
        target = extend(&draft.signature, 2 + size)
        target[0], target[1] = KEY, <char>size
        memcpy(target + 2, text, size)
        if draft.columns is not None:
            draft.name = child_name(name, key)
    else:  # Other keys are data, so that agents which come and go need no new plan.
        PyErr_Clear()
        if draft.columns is not None:
            draft.name = child_name(name, f"{index}.key")
        rows, draft.rows = draft.rows, 0
        add(draft, key, depth)
        draft.rows = rows
        if draft.columns is not None:
            draft.name = child_name(name, index)
    return add(draft, item, depth)


cdef int add_ordered_dict(Draft draft, mapping, int depth) except -1:
    if not enter(draft, mapping, PyDict_Size(mapping), depth):
        return 0
    cdef list keys = list(mapping)  # After `move_to_end`, this is not the order of its dict.
    cdef Py_ssize_t index
    put_u8(&draft.signature, ORDERED_DICT)
    put_u32(&draft.signature, <uint32_t>len(keys))
    name = draft.name
    for index in range(len(keys)):
        key = keys[index]
        item = lookup(mapping, key)
        if item is MISSING:
            raise changed_meanwhile()
        add_item(draft, name, index, key, item, depth + 1)
    return 0


cdef int add_dataclass(Draft draft, value, Kind kind, int depth) except -1:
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
    name = draft.name
    for slot in kind.names:
        item = getattr(value, slot, MISSING)
        if item is not MISSING:
            add_item(draft, name, count, slot, item, depth + 1)
            count += 1
    memcpy(draft.signature.data + count_at, &count, 4)
    return 0


cdef str child_name(str parent, key):
    name = f"{parent}.{key}" if parent else str(key)
    return name[:NAME_LIMIT]


cdef inline int check_depth(int depth) except -1:
    if depth >= DEPTH_LIMIT:
        raise TooLarge(f"The value is nested more than {MAX_DEPTH} levels deep. Flatten it.")
    return 0


cdef inline bint enter(Draft draft, container, Py_ssize_t length, int depth) except -1:
    """Whether a container's items are still to be added."""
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
    if draft.memo.count == 0:
        return False
    cdef Sighting* slot = find(&draft.memo, <void*>value)
    if slot.address == NULL:
        return False
    draft.is_stuck |= slot.unfinished  # A tuple cannot be made before its items.
    draft.flags |= HAS_REPEATS
    put_u8(&draft.signature, REPEAT)
    put_u32(&draft.signature, slot.number)
    return True


cdef inline int note(Draft draft, value) except -1:
    if draft.merges_repeats:
        insert(&draft.memo, value)
    return 0


cdef inline void mark_unfinished(Draft draft, container, bint unfinished) noexcept:
    if draft.merges_repeats:
        find(&draft.memo, <void*>container).unfinished = unfinished
