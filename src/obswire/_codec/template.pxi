# Templates: most streams repeat one small message with other numbers in it. A template is such a
# message with a list of its parts, so that the next needs no measuring and no parsing.

cdef enum:
    TEMPLATE_SIZE_LIMIT = 8 * 1024  # A sender copies these bytes twice.
    ENTRY_LIMIT = 64
    ENTRY_DIMENSION_LIMIT = 4

# One part of a value. The entries of a dict's or a tuple's items follow its own.
cdef struct Entry:
    Tag tag
    int dtype_code, ndim, flags
    PyObject* key  # It is owned, and NULL outside a dict.
    Py_ssize_t length  # A container's items, or an array's bytes.
    Py_ssize_t table_at, leaf_at  # These are from the start of the message.
    npy_intp shape[ENTRY_DIMENSION_LIMIT]

# The place that a walk over a template has reached.
cdef struct Walk:
    Entry* entry
    char* message
    PyObject* base  # When reading: what keeps `message` alive.
    PyObject* old_base  # When reading: the same for the last message.
    Py_ssize_t shared_count
    PyObject* shared[ENTRY_LIMIT]  # When filling: the parts that may occur a second time.


@cython.final
@cython.no_gc
cdef class Template:
    def __dealloc__(self):
        cdef Py_ssize_t index
        for index in range(self.entries.size // sizeof(Entry)):
            Py_DecRef((<Entry*>self.entries.data)[index].key)
        PyMem_Free(self.entries.data)

    cdef bint fill(self, value) except -1:
        """Make `message` the message of `value`. False if that has another structure or shape."""
        cdef Walk walk
        walk.entry, walk.message = <Entry*>self.entries.data, self.message.data
        walk.shared_count = 0
        (<Preamble*>walk.message).sender = this_process
        return fill_part(&walk, <PyObject*>value)

    cdef bint matches(self, Buffer message) noexcept:
        """Whether every part of `message` lies where it does here."""
        cdef const Preamble* ours = <const Preamble*>self.message.data
        cdef const Preamble* head = <const Preamble*>message.data
        cdef size_t compared = 3 * sizeof(uint32_t) + ours.signature_size
        if (message.size != self.message.size or head.magic != MAGIC or head.flags
                or head.version != WIRE_VERSION
                or memcmp(&head.signature_size, &ours.signature_size, compared) != 0):
            return False
        cdef Entry* entry = <Entry*>self.entries.data
        for _ in range(self.entries.size // sizeof(Entry)):
            if entry.tag == ARRAY and memcmp(message.data + entry.table_at,
                                             self.message.data + entry.table_at, 16) != 0:
                return False
            entry += 1
        return True

    cdef object read(self, Buffer message, PyObject* old_value, Buffer old_message):
        """The read-only value of a message that matches.

        The caller is about to drop `old_value`. Those of its dicts and arrays that nothing else
        refers to are used again instead of new ones, as `zip` does with its tuple.
        """
        cdef Walk walk
        walk.entry, walk.message = <Entry*>self.entries.data, message.data
        walk.base, walk.old_base = <PyObject*>message, <PyObject*>old_message
        return read_part(&walk, old_value)


# ---- Making one ----

cdef Template template_for(Draft draft):
    """None unless the value is small, and all dicts, tuples, numbers and arrays."""
    if draft.size > TEMPLATE_SIZE_LIMIT or draft.flags:
        return None
    cdef Buffer message = private_buffer(draft.size)
    draft.write_to(message.data, 0, True)
    return template_like(message)


cdef Template template_like(Buffer message):
    """The same for a message, of which it keeps a copy."""
    if message.size > TEMPLATE_SIZE_LIMIT:
        return None
    cdef Template template = Template.__new__(Template)
    cdef Buffer copy = private_buffer(message.size)
    memcpy(copy.data, message.data, copy.size)
    template.message = copy
    cdef Reader reader
    reader.base, reader.detach_below = <PyObject*>copy, 0
    reader.writable = reader.as_slot = reader.is_shared = False
    try:
        if begin_reading(&reader, copy.data, copy.size) or not add_entry(template, &reader, None):
            return None
        end_reading(&reader)
    except ValueError:  # It is damaged, which reading it in the usual way will report.
        return None
    return template


cdef bint add_entry(Template template, Reader* reader, key) except -1:
    """Add the reader's next part, with all that is in it."""
    if template.entries.size == ENTRY_LIMIT * sizeof(Entry):
        return False
    cdef Entry* entry = <Entry*>memset(extend(&template.entries, sizeof(Entry)), 0, sizeof(Entry))
    if key is not None:
        Py_INCREF(key)
        entry.key = <PyObject*>key
    cdef int tag = read_u8(reader)
    entry.tag, entry.table_at = <Tag>tag, reader.table.at - template.message.data
    if tag == DICT or tag == TUPLE:
        entry.length = read_length(reader)
        for _ in range(entry.length):
            if tag == DICT and read_u8(reader) != KEY:
                return False
            if not add_entry(template, reader, read_key(reader, False) if tag == DICT else None):
                return False
        return True
    if tag == ARRAY:
        entry.leaf_at = reader.leaves.at - template.message.data
        return describe_array(entry, read_array(reader))
    if tag == SCALAR:
        entry.dtype_code = dtype_code(read_scalar(reader, tag).dtype)
        return entry.dtype_code != SPELLED_DTYPE
    if tag == FLOAT or tag == INT or tag == BOOL:
        return advance(&reader.table, 8) != NULL
    return tag == NONE


cdef bint describe_array(Entry* entry, view) except -1:
    cdef PyArrayObject* array = <PyArrayObject*>view
    entry.dtype_code, entry.ndim = dtype_code(view.dtype), PyArray_NDIM(array)
    entry.flags, entry.length = PyArray_FLAGS(array), array_size(array)
    if entry.ndim > ENTRY_DIMENSION_LIMIT or entry.dtype_code == SPELLED_DTYPE:
        return False
    cdef int axis
    for axis in range(entry.ndim):
        entry.shape[axis] = PyArray_DIMS(array)[axis]
    return True


cdef inline bint has_shape(PyArrayObject* array, Entry* entry) noexcept:
    if PyArray_NDIM(array) != entry.ndim:
        return False
    cdef int axis
    for axis in range(entry.ndim):
        if PyArray_DIMS(array)[axis] != entry.shape[axis]:
            return False
    return True


# ---- Filling one. No Python code runs meanwhile, so references are only borrowed. ----

cdef inline bint fill_part(Walk* walk, PyObject* part) except -1:
    cdef Entry* entry = walk.entry
    cdef char* cell = walk.message + entry.table_at
    cdef PyTypeObject* kind = type_of(part)
    cdef int overflow = 0
    walk.entry += 1
    if kind == &PyArray_Type:
        return entry.tag == ARRAY and occurs_once(walk, part) and fill_array(walk, entry, part)
    if kind == &PyFloat_Type and entry.tag == FLOAT:
        (<double*>cell)[0] = PyFloat_AsDouble(<object>part)
    elif kind == &PyBool_Type and entry.tag == BOOL:
        (<int64_t*>cell)[0] = <object>part is True
    elif kind == &PyLong_Type and entry.tag == INT:
        (<int64_t*>cell)[0] = PyLong_AsLongLongAndOverflow(<object>part, &overflow)
    elif kind == &PyDict_Type and entry.tag == DICT:
        return occurs_once(walk, part) and fill_dict(walk, entry.length, part)
    elif kind == &PyTuple_Type and entry.tag == TUPLE:
        return occurs_once(walk, part) and fill_tuple(walk, entry.length, part)
    elif entry.tag == SCALAR and kind == dtype_scalar_type(common_dtype(entry.dtype_code)):
        PyArray_ScalarAsCtype(<object>part, cell)
    else:
        return entry.tag == NONE and <object>part is None
    return not overflow


cdef inline bint occurs_once(Walk* walk, PyObject* part) noexcept:
    """A part that occurs twice must arrive as one object, which a template cannot say."""
    cdef Py_ssize_t index
    if reference_count(part) > 1:
        for index in range(walk.shared_count):
            if walk.shared[index] == part:
                return False
        walk.shared[walk.shared_count] = part
        walk.shared_count += 1
    return True


cdef inline bint fill_array(Walk* walk, Entry* entry, PyObject* part) except -1:
    cdef PyArrayObject* array = <PyArrayObject*>part
    if not (has_shape(array, entry) and PyArray_IS_C_CONTIGUOUS(array)
            and dtype_code(<object>PyArray_DESCR(array)) == entry.dtype_code):
        return False
    memcpy(walk.message + entry.leaf_at, PyArray_BYTES(array), entry.length)
    return True


cdef bint fill_dict(Walk* walk, Py_ssize_t length, PyObject* mapping) except -1:
    cdef Py_ssize_t position = 0
    cdef PyObject* key
    cdef PyObject* item
    if PyDict_Size(<object>mapping) != length:
        return False
    for _ in range(length):
        PyDict_Next(<object>mapping, &position, &key, &item)
        if not (has_key(walk.entry, key) and fill_part(walk, item)):
            return False
    return True


cdef bint fill_tuple(Walk* walk, Py_ssize_t length, PyObject* items) except -1:
    cdef Py_ssize_t index
    if PyTuple_Size(<object>items) != length:
        return False
    for index in range(length):
        if not fill_part(walk, PyTuple_GetItem(<object>items, index)):
            return False
    return True


cdef inline bint has_key(Entry* entry, PyObject* key) noexcept:
    """The entry takes an equal key for its own, since it will most likely meet that one again."""
    if key == entry.key:
        return True
    if type_of(key) != &PyUnicode_Type or PyUnicode_Compare(key, entry.key) != 0:
        return False
    Py_IncRef(key)
    Py_DecRef(entry.key)
    entry.key = key
    return True


# ---- Reading by one. `old` is that part of the last value, or NULL if others can reach it. ----

cdef inline object read_part(Walk* walk, PyObject* old):
    cdef Entry* entry = walk.entry
    cdef char* cell = walk.message + entry.table_at
    walk.entry += 1
    if old != NULL and reference_count(old) != 1:
        old = NULL
    if entry.tag == ARRAY:
        return view_for(walk, entry, old)
    if entry.tag == FLOAT:
        return float_for(<double*>cell, old)
    if entry.tag == BOOL:
        return cell[0] != 0
    if entry.tag == INT:
        return (<int64_t*>cell)[0]
    if entry.tag == DICT:
        return dict_for(walk, entry, old)
    if entry.tag == TUPLE:
        return tuple_for(walk, entry, old)
    if entry.tag == SCALAR:
        return PyArray_Scalar(cell, <PyArray_Descr*>common_dtypes[entry.dtype_code], NULL)
    return None


cdef inline object float_for(double* cell, PyObject* old):
    """Many environments give the same reward step after step."""
    cdef double last
    if old != NULL and type_of(old) == &PyFloat_Type:
        last = PyFloat_AsDouble(<object>old)
        if memcmp(&last, cell, 8) == 0:  # `==` would take -0.0 for 0.0.
            return <object>old
    return cell[0]


cdef inline object view_for(Walk* walk, Entry* entry, PyObject* old):
    cdef PyArrayObject* array = <PyArrayObject*>old
    cdef PyObject* dtype = common_dtypes[entry.dtype_code]
    if (old != NULL and type_of(old) == &PyArray_Type and PyArray_BASE(array) == walk.old_base
            and <PyObject*>PyArray_DESCR(array) == dtype and PyArray_FLAGS(array) == entry.flags
            and has_shape(array, entry) and not has_weak_references(array)):
        move_view(array, walk.message + entry.leaf_at, walk.base)
        return <object>old
    view = array_over(walk.message + entry.leaf_at, <object>dtype, entry.ndim, entry.shape, False)
    set_base(view, walk.base)
    return view


cdef object dict_for(Walk* walk, Entry* entry, PyObject* old):
    if (old != NULL and type_of(old) == &PyDict_Type and PyDict_Size(<object>old) == entry.length
            and refill(walk, entry.length, old)):
        return <object>old
    walk.entry, mapping = entry + 1, {}
    for _ in range(entry.length):
        key = <object>walk.entry.key
        PyDict_SetItem(mapping, key, read_part(walk, NULL))
    return mapping


cdef inline bint refill(Walk* walk, Py_ssize_t length, PyObject* mapping) except -1:
    """False if its keys were changed, which leaves it half done."""
    cdef Py_ssize_t position = 0
    cdef PyObject* key
    cdef PyObject* old
    for _ in range(length):
        if not (PyDict_Next(<object>mapping, &position, &key, &old) and has_key(walk.entry, key)):
            return False
        item = read_part(walk, old)
        if <PyObject*>item != old:
            PyDict_SetItem(<object>mapping, <object>key, item)
    return True


cdef object tuple_for(Walk* walk, Entry* entry, PyObject* old):
    cdef Py_ssize_t index
    cdef bint is_alike = (old != NULL and type_of(old) == &PyTuple_Type
                          and PyTuple_Size(<object>old) == entry.length)
    items = PyTuple_New(entry.length)
    for index in range(entry.length):
        item = read_part(walk, PyTuple_GetItem(<object>old, index) if is_alike else NULL)
        Py_INCREF(item)
        PyTuple_SetItem(items, index, item)
    return items
