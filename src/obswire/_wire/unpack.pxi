# From a message to a value: its containers, and users' classes.

cdef object unpack(Reader* reader, const char* message, uint64_t size, handles):
    """The value in `message`. The caller has set the reader's base and options."""
    cdef TreeSpec spec = begin_reading(reader, message, size).spec
    cdef int flags = reader.head.flags
    if reader.head.version == 1:  # It had no pool, and a pickle was always the whole value.
        flags = HAS_PICKLE if spec.tag == OBJECT else flags & HAS_REPEATS
    reader.root = <PyObject*>spec
    value = read_with_extras(reader, spec, flags, handles) if flags else read_value(reader, spec)
    end_reading(reader)
    return value


cdef inline Schema begin_reading(Reader* reader, const char* message, uint64_t size):
    cdef const Preamble* head = checked_preamble(message, size)
    cdef const char* table = message + head.table_offset
    reader.head, reader.table = head, Cursor(table, table + head.table_size)
    reader.leaves = Cursor(table + padded(head.table_size, ALIGNMENT),
                           message + size - END_OF_STREAM)
    reader.repeatable = reader.pooled = reader.unpickled = NULL
    return schema_for(<const char*>(head + 1), head.signature_size)


cdef inline int end_reading(Reader* reader) except -1:
    check_all_read(&reader.table)
    return check_all_read(&reader.leaves)


cdef object read_with_extras(Reader* reader, TreeSpec spec, int flags, handles):
    cdef list repeatable = [], pooled = [], unpickled = []
    reader.pool = Cursor(NULL, NULL)
    if flags & HAS_REPEATS:
        reader.repeatable = <PyObject*>repeatable
    if flags & HAS_PICKLE:
        unpickled = read_pickle(reader, handles)
        unpickled.reverse()
        reader.unpickled = <PyObject*>unpickled
    if flags & HAS_POOL:
        split_last_leaf(reader, 1, &reader.pool)
        reader.pooled = <PyObject*>pooled
    value = read_value(reader, spec)
    check_all_read(&reader.pool)
    if unpickled:
        raise damaged("its pickle has more parts than its signature")
    return value


cdef inline int check_all_read(Cursor* cursor) except -1:
    if cursor.at != cursor.end:
        raise damaged("its lengths do not add up to its size")
    return 0


cdef inline object read_value(Reader* reader, TreeSpec spec):
    """The commonest leaves are read here, without a call."""
    if not reader.as_slot:
        if spec.tag == FLOAT:
            return (<const double*>advance(&reader.table, 8))[0]
        if spec.tag == BOOL:
            return advance(&reader.table, 8)[0] != 0
        if spec.tag == INT:
            return (<const int64_t*>advance(&reader.table, 8))[0]
    if spec.tag == ARRAY and reader.repeatable == NULL:
        return read_array(reader, spec)
    return read_leaf_value(reader, spec) if spec.children is None else read_container(reader, spec)


cdef inline object read_child(Reader* reader, TreeSpec spec, Py_ssize_t index):
    cdef PyObject* child = PyTuple_GET_ITEM(spec.children, index)
    if reader.early != NULL and reader.root == <PyObject*>spec and index < EARLY_LIMIT:
        if reader.early[index] != NULL:
            skip(reader, <TreeSpec>child)
            return <object>reader.early[index]
    return read_value(reader, <TreeSpec>child)


cdef object read_leaf_value(Reader* reader, TreeSpec spec):
    cdef Tag tag = spec.tag
    if BOOL <= tag <= SCALAR:
        return read_scalar(reader, spec)
    if tag == NONE:
        return None
    if BIG_INT <= tag <= BYTES:
        return read_text(reader, tag)
    if tag == ARRAY:
        return remember(reader, read_array(reader, spec))
    if tag == NUMBERS:
        return remember(reader, read_numbers(reader, spec))
    if tag == TENSOR:
        return remember(reader, read_tensor(reader, spec))
    if tag == FIXED_SIZE:
        return read_fixed_size(reader, spec)
    if (tag == POOLED_STR or tag == POOLED_BYTES) and reader.pooled != NULL:
        return read_pooled(reader, tag == POOLED_BYTES)
    if tag == OBJECT and reader.unpickled != NULL and <list>reader.unpickled:
        return (<list>reader.unpickled).pop()
    if tag == REPEAT and reader.repeatable != NULL:
        if spec.argument < <uint64_t>len(<list>reader.repeatable):
            return (<list>reader.repeatable)[spec.argument]
    raise damaged("its signature makes no sense")


cdef object read_constant(Reader* reader, TreeSpec spec):
    """Read a key or the like, whose numbers are numbers even in a slot."""
    cdef bint as_slot = reader.as_slot
    reader.as_slot = False
    value = read_value(reader, spec)
    reader.as_slot = as_slot
    return value


cdef inline object remember(Reader* reader, value):
    if reader.repeatable != NULL:
        (<list>reader.repeatable).append(value)
    return value


cdef object read_container(Reader* reader, TreeSpec spec):
    cdef Tag tag = spec.tag
    if tag == DICT or tag == ORDERED_DICT:
        mapping = {} if tag == DICT else ordered_dict()
        if reader.repeatable != NULL:
            remember(reader, mapping)
        read_items(reader, spec, mapping)
        return mapping
    if tag == LIST:
        return read_list(reader, spec)
    if tag == DATACLASS:
        return read_dataclass(reader, spec, read_class(reader, spec))
    if tag == ENUM:
        return read_member(reader, spec, read_class(reader, spec))

    # The rest are made from their items, but were numbered before them.
    cdef Py_ssize_t number = 0 if reader.repeatable == NULL else len(<list>reader.repeatable)
    remember(reader, None)
    if tag == TUPLE:
        value = read_tuple(reader, spec)
    elif tag == NAMEDTUPLE:
        value = read_namedtuple(reader, spec, read_class(reader, spec))
    else:
        value = read_set(reader, spec)
    if reader.repeatable != NULL:
        (<list>reader.repeatable)[number] = value
    return value


cdef object read_key(Reader* reader, key):
    """`key` is from a spec: a string, or the spec of a key that lies in the message."""
    if is_exactly(key, PyUnicode_Type):
        return key
    key = read_constant(reader, <TreeSpec>key)
    try:
        hash(key)
    except Exception as error:
        raise damaged("a key cannot be hashed") from error
    return key


cdef inline int read_items(Reader* reader, TreeSpec spec, mapping) except -1:
    cdef Py_ssize_t index
    cdef PyObject* key
    for index in range(PyTuple_GET_SIZE(spec.keys)):
        key = PyTuple_GET_ITEM(spec.keys, index)
        if type_of(key) == &PyUnicode_Type and is_exactly(mapping, PyDict_Type):
            PyDict_SetItem(mapping, <object>key, read_child(reader, spec, index))
        else:
            PyObject_SetItem(mapping, read_key(reader, <object>key),
                             read_child(reader, spec, index))
    return 0


cdef list read_list(Reader* reader, TreeSpec spec):
    cdef list items = remember(reader, [])
    cdef Py_ssize_t index
    for index in range(PyTuple_GET_SIZE(spec.children)):
        items.append(read_child(reader, spec, index))
    return items


cdef object read_tuple(Reader* reader, TreeSpec spec):
    cdef Py_ssize_t index, length = PyTuple_GET_SIZE(spec.children)
    items = PyTuple_New(length)
    for index in range(length):
        item = read_child(reader, spec, index)
        Py_INCREF(item)
        PyTuple_SET_ITEM(items, index, item)
    return items


cdef object read_set(Reader* reader, TreeSpec spec):
    items = read_constant(reader, spec.children[0])
    try:
        return set(items) if spec.tag == SET else frozenset(items)
    except Exception as error:
        raise damaged("a set holds what cannot be hashed") from error


cdef inline ClassInfo read_class(Reader* reader, TreeSpec spec):
    cdef ClassInfo kind = kind_received(spec.argument, reader.head)
    if kind.tag != spec.tag:
        raise classes.changed(kind.cls)
    return kind


cdef object read_namedtuple(Reader* reader, TreeSpec spec, ClassInfo kind):
    items = read_tuple(reader, spec)
    if kind.is_plain and PyTuple_GET_SIZE(items) == len(kind.names):
        return new_as(&PyTuple_Type, kind.cls, (items,))
    return classes.revive_namedtuple(kind.cls, items)


cdef object read_dataclass(Reader* reader, TreeSpec spec, ClassInfo kind):
    if not kind.is_plain:
        value, attributes = remember(reader, kind.cls.__new__(kind.cls)), {}
        read_items(reader, spec, attributes)
        return classes.revive_dataclass(value, attributes)
    value = remember(reader, allocate(kind.cls, ()))
    # The sender's copy of the class may keep in its `__dict__` what ours keeps in slots.
    if kind.has_dict and not kind.names:
        read_items(reader, spec, PyObject_GenericGetDict(value, NULL))
    else:
        read_slots(reader, spec, value)
    if kind.is_sequences and not reader.as_slot:
        check_sequences(value)
    return value


cdef int read_slots(Reader* reader, TreeSpec spec, value) except -1:
    cdef Py_ssize_t index
    for index in range(PyTuple_GET_SIZE(spec.keys)):
        name = read_key(reader, <object>PyTuple_GET_ITEM(spec.keys, index))
        item = read_child(reader, spec, index)
        try:
            PyObject_GenericSetAttr(value, name, item)
        except (AttributeError, TypeError):
            raise classes.changed(type(value)) from None
    return 0


cdef object read_member(Reader* reader, TreeSpec spec, ClassInfo kind):
    value = read_constant(reader, spec.children[0])
    try:
        member = lookup(kind.members, value)
        return kind.cls(value) if member is MISSING else member
    except Exception as error:
        raise classes.changed(kind.cls) from error


def decode(Buffer message not None, handles=None, uint64_t detach_below=0):
    """The value in a message, as views of it, except for arrays under `detach_below` bytes."""
    cdef Reader reader
    reader.base, reader.writable = <PyObject*>message, message.writable
    reader.detach_below, reader.as_slot, reader.is_shared = detach_below, False, False
    reader.early = NULL
    return unpack(&reader, message.data, message.size, handles)


cpdef object decode_slot(Buffer message):
    """Writable arrays for all the numbers in a message. `message.exports` is 1 while any lives."""
    base = memoryview(message)
    cdef Reader reader
    reader.base, reader.writable = <PyObject*>base, True
    reader.detach_below, reader.as_slot, reader.is_shared = 0, True, False
    reader.early = NULL
    return unpack(&reader, message.data, message.size, None)
