# From a message to a value: its containers, and users' classes.

cdef object unpack(Reader* reader, const char* message, uint64_t size, handles):
    """The value in `message`. The caller has set the reader's base and options."""
    cdef int flags = begin_reading(reader, message, size)
    value = read_with_extras(reader, flags, handles) if flags else read_value(reader, 0)
    end_reading(reader)
    return value


cdef inline int begin_reading(Reader* reader, const char* message, uint64_t size) except -1:
    """Set the reader's cursors, and return the message's flags."""
    cdef const Preamble* head = checked_preamble(message, size)
    cdef const char* signature = <const char*>(head + 1)
    cdef const char* table = message + head.table_offset
    reader.head = head
    reader.signature = Cursor(signature, signature + head.signature_size)
    reader.table = Cursor(table, table + head.table_size)
    reader.leaves = Cursor(table + padded(head.table_size, ALIGNMENT),
                           message + size - END_OF_STREAM)
    reader.repeatable = reader.pooled = reader.odd = NULL
    if head.version > 1:
        return head.flags
    # Format 1 had no pool, and a pickle was always the whole value.
    cdef bint is_pickle = head.signature_size == 1 and signature[0] == PICKLE
    return HAS_PICKLE if is_pickle else head.flags & HAS_REPEATS


cdef inline int end_reading(Reader* reader) except -1:
    check_all_read(&reader.signature)
    check_all_read(&reader.table)
    return check_all_read(&reader.leaves)


cdef object read_with_extras(Reader* reader, int flags, handles):
    cdef list repeatable = [], pooled = [], odd = []
    reader.pool = Cursor(NULL, NULL)
    if flags & HAS_REPEATS:
        reader.repeatable = <PyObject*>repeatable
    if flags & HAS_PICKLE:
        odd = read_pickle(reader, handles)
        odd.reverse()
        reader.odd = <PyObject*>odd
    if flags & HAS_POOL:
        split_last_leaf(reader, 1, &reader.pool)
        reader.pooled = <PyObject*>pooled
    value = read_value(reader, 0)
    check_all_read(&reader.pool)
    if odd:
        raise damaged("its pickle has more parts than its signature")
    return value


cdef inline int check_all_read(Cursor* cursor) except -1:
    if cursor.at != cursor.end:
        raise damaged("its lengths do not add up to its size")
    return 0


cdef object read_value(Reader* reader, int depth):
    cdef int tag = read_u8(reader)
    if tag == ARRAY:
        array = read_array(reader)
        return array if reader.repeatable == NULL else remember(reader, array)
    if not reader.as_slot:
        if tag == FLOAT:
            return (<const double*>advance(&reader.table, 8))[0]
        if tag == BOOL:
            return advance(&reader.table, 8)[0] != 0
        if tag == INT:
            return (<const int64_t*>advance(&reader.table, 8))[0]
    if BOOL <= tag <= SCALAR:
        return read_scalar(reader, tag)
    if tag == NONE:
        return None
    if BIG_INT <= tag <= BYTES:
        return read_text(reader, tag)
    if LIST <= tag <= DICT or NAMEDTUPLE <= tag <= FROZENSET:
        if depth >= DEPTH_LIMIT:
            raise damaged("it is nested too deeply")
        return read_container(reader, tag, depth + 1)
    if tag == NUMBERS:
        return remember(reader, read_numbers(reader))
    if tag == TENSOR:
        return remember(reader, read_tensor(reader))
    if (tag == POOLED_STR or tag == POOLED_BYTES) and reader.pooled != NULL:
        return read_pooled(reader, tag == POOLED_BYTES)
    if tag == PICKLE and reader.odd != NULL and <list>reader.odd:
        return (<list>reader.odd).pop()
    if tag == REPEAT and reader.repeatable != NULL:
        number = read_u32(reader)
        if number < len(<list>reader.repeatable):
            return (<list>reader.repeatable)[number]
    raise damaged("its signature makes no sense")


cdef object read_fixed(Reader* reader, int depth):
    """Read a key or the like, whose numbers are numbers even in a slot."""
    cdef bint as_slot = reader.as_slot
    reader.as_slot = False
    value = read_value(reader, depth)
    reader.as_slot = as_slot
    return value


cdef inline object remember(Reader* reader, value):
    if reader.repeatable != NULL:
        (<list>reader.repeatable).append(value)
    return value


cdef inline object read_container(Reader* reader, int tag, int depth):
    if tag == DICT or tag == ORDERED_DICT:
        mapping = {} if tag == DICT else ordered_dict()
        read_items(reader, remember(reader, mapping), depth, False)
        return mapping
    if tag == LIST:
        return read_list(reader, depth)
    if tag == DATACLASS:
        return read_dataclass(reader, read_class(reader, tag), depth)
    if tag == ENUM:
        return read_member(reader, read_class(reader, tag), depth)

    # The rest are made from their items, but were numbered before them.
    cdef Py_ssize_t number = 0 if reader.repeatable == NULL else len(<list>reader.repeatable)
    remember(reader, None)
    if tag == TUPLE:
        value = read_tuple(reader, depth)
    elif tag == NAMEDTUPLE:
        value = read_namedtuple(reader, read_class(reader, tag), depth)
    else:
        value = read_set(reader, tag, depth)
    if reader.repeatable != NULL:
        (<list>reader.repeatable)[number] = value
    return value


cdef inline object read_any_key(Reader* reader, int depth, bint is_attribute):
    if reader.signature.at != reader.signature.end and reader.signature.at[0] == KEY:
        reader.signature.at += 1
        return read_key(reader, is_attribute)
    return read_other_key(reader, depth)


cdef object read_other_key(Reader* reader, int depth):
    key = read_fixed(reader, depth)
    try:
        hash(key)
    except Exception as error:
        raise damaged("a key cannot be hashed") from error
    return key


cdef int read_items(Reader* reader, mapping, int depth, bint are_attributes) except -1:
    cdef bint is_dict = is_exactly(mapping, PyDict_Type)
    for _ in range(read_length(reader)):
        key = read_any_key(reader, depth, are_attributes)
        item = read_value(reader, depth)
        if is_dict:
            PyDict_SetItem(mapping, key, item)
        else:
            PyObject_SetItem(mapping, key, item)
    return 0


cdef list read_list(Reader* reader, int depth):
    cdef list items = remember(reader, [])
    for _ in range(read_length(reader)):
        items.append(read_value(reader, depth))
    return items


cdef object read_tuple(Reader* reader, int depth):
    cdef Py_ssize_t index, length = read_length(reader)
    items = PyTuple_New(length)
    for index in range(length):
        item = read_value(reader, depth)
        Py_INCREF(item)
        PyTuple_SetItem(items, index, item)
    return items


cdef object read_set(Reader* reader, int tag, int depth):
    items = read_fixed(reader, depth)
    try:
        return set(items) if tag == SET else frozenset(items)
    except Exception as error:
        raise damaged("a set holds what cannot be hashed") from error


cdef inline Kind read_class(Reader* reader, int tag):
    cdef uint64_t identity
    memcpy(&identity, advance(&reader.signature, 8), 8)
    cdef Kind kind = kind_received(identity, reader.head)
    if kind.tag != tag:
        raise classes.changed(kind.cls)
    return kind


cdef object read_namedtuple(Reader* reader, Kind kind, int depth):
    items = read_tuple(reader, depth)
    if kind.is_plain and PyTuple_Size(items) == len(kind.names):
        return new_as(&PyTuple_Type, kind.cls, (items,))
    return classes.revive_namedtuple(kind.cls, items)


cdef object read_dataclass(Reader* reader, Kind kind, int depth):
    if not kind.is_plain:
        value, attributes, slots = remember(reader, kind.cls.__new__(kind.cls)), {}, {}
        read_items(reader, attributes, depth, True)
        read_items(reader, slots, depth, True)
        return classes.revive_dataclass(value, attributes | slots)
    value = remember(reader, allocate(kind.cls, ()))
    # The sender's copy of the class may keep in its `__dict__` what ours keeps in slots.
    if kind.has_dict and not kind.names:
        read_items(reader, PyObject_GenericGetDict(value, NULL), depth, True)
    else:
        read_slots(reader, value, depth)
    read_slots(reader, value, depth)
    if kind.is_sequences and not reader.as_slot:
        check_sequences(value)
    return value


cdef int read_slots(Reader* reader, value, int depth) except -1:
    for _ in range(read_length(reader)):
        name = read_any_key(reader, depth, True)
        item = read_value(reader, depth)
        try:
            PyObject_GenericSetAttr(value, name, item)
        except (AttributeError, TypeError):
            raise classes.changed(type(value)) from None
    return 0


cdef object read_member(Reader* reader, Kind kind, int depth):
    value = read_fixed(reader, depth)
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
    return unpack(&reader, message.data, message.size, handles)


cpdef object decode_slot(Buffer message):
    """Writable arrays for all the numbers in a message. `message.exports` is 1 while any lives."""
    base = memoryview(message)
    cdef Reader reader
    reader.base, reader.writable = <PyObject*>base, True
    reader.detach_below, reader.as_slot, reader.is_shared = 0, True, False
    return unpack(&reader, message.data, message.size, None)
