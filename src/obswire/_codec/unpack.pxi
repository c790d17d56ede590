# From a message to a value. No offset or length in it is believed until it has been checked.

cdef enum:
    KEY_CACHE_SIZE = 512

cdef struct Cursor:
    const char* at
    const char* end

cdef struct Reader:
    Cursor signature, table, leaves
    PyObject* base  # what keeps the message's memory alive
    PyObject* repeatable  # the list that REPEAT indexes, or NULL if there is none
    uint64_t detach_below  # smaller arrays are copied, so that keeping them keeps nothing else
    bint writable
    bint as_slot  # numbers too become arrays, to be written through

cdef uint64_t DETACH_ALL = 0xFFFFFFFFFFFFFFFFULL

cdef struct Key:
    PyObject* key  # owned
    const char* text
    Py_ssize_t size

cdef Key[<int>KEY_CACHE_SIZE] recent_keys


cdef object damaged(str why):
    return ValueError(f"This message is damaged or cut short: {why}.")


cdef inline const char* advance(Cursor* cursor, uint64_t size) except NULL:
    if size > <uint64_t>(cursor.end - cursor.at):
        raise damaged("a length reaches past the end of its part")
    cursor.at += size
    return cursor.at - size


cdef inline int read_u8(Reader* reader) except -1:
    return <uint8_t>advance(&reader.signature, 1)[0]


cdef inline int64_t read_u32(Reader* reader) except -1:
    cdef uint32_t number
    memcpy(&number, advance(&reader.signature, 4), 4)
    return number


cdef inline int64_t read_rows(Reader* reader) except -1:
    cdef const int64_t* offsets = <const int64_t*>advance(&reader.table, 16)
    cdef int64_t rows = offsets[1]
    if offsets[0] != 0 or rows < 0:
        raise damaged("a leaf's offsets make no sense")
    return rows


cdef inline const char* read_leaf(Cursor* leaves, uint64_t size) except NULL:
    return advance(leaves, padded(size, ALIGNMENT))  # sizes are under 2**63, so this cannot wrap


cdef const Preamble* checked_preamble(const char* message, uint64_t size) except NULL:
    cdef const Preamble* head = <const Preamble*>message
    if size < sizeof(Preamble) + END_OF_STREAM or head.magic != MAGIC:
        raise ValueError("These bytes are not an obswire message. Pass a whole `batch.buffer`.")
    if head.version != WIRE_VERSION:
        raise ValueError(f"This message is in wire format {head.version}, and this obswire reads "
                         f"only format {<int>WIRE_VERSION}. Upgrade obswire.")
    if (head.table_offset % ALIGNMENT or head.table_offset < sizeof(Preamble) + head.signature_size
            or head.table_offset + padded(head.table_size, ALIGNMENT) > size - END_OF_STREAM):
        raise damaged("its parts do not lie within it")
    return head


cdef object unpack(Reader* reader, const char* message, uint64_t size, handles):
    """The value in `message`. The caller has set the reader's base and options."""
    cdef const Preamble* head = checked_preamble(message, size)
    cdef const char* signature = <const char*>(head + 1)
    cdef const char* table = message + head.table_offset
    reader.signature = Cursor(signature, signature + head.signature_size)
    reader.table = Cursor(table, table + head.table_size)
    reader.leaves = Cursor(table + padded(head.table_size, ALIGNMENT),
                           message + size - END_OF_STREAM)
    repeatable = [] if head.has_repeats else None
    reader.repeatable = <PyObject*>repeatable if head.has_repeats else NULL

    cdef bint is_pickle = head.signature_size == 1 and signature[0] == PICKLE
    value = read_pickle(reader) if is_pickle else read_value(reader, 0)
    if (reader.signature.at != reader.signature.end or reader.table.at != reader.table.end
            or reader.leaves.at != reader.leaves.end):
        raise damaged("its lengths do not add up to its size")
    return from_pickle(value[0], value[1], handles) if is_pickle else value


cdef object read_value(Reader* reader, int depth):
    cdef int tag = read_u8(reader)
    if tag == KEY:
        return read_key(reader)
    if tag == ARRAY:
        array = read_array(reader)
        return array if reader.repeatable == NULL else remember(reader, array)
    if tag == DICT or tag == LIST or tag == TUPLE:
        if depth >= DEPTH_LIMIT:
            raise damaged("it is nested too deeply")
        return read_container(reader, tag, depth + 1)
    if tag == FLOAT or tag == BOOL or tag == INT or tag == COMPLEX or tag == SCALAR:
        return read_scalar(reader, tag)
    if tag == NONE:
        return None
    if tag == STR or tag == BYTES or tag == BIG_INT:
        return read_text(reader, tag)
    if tag == NUMBERS:
        vector = read_vector(reader, read_dtype(reader))
        return remember(reader, vector if reader.as_slot else vector.tolist())
    if tag == REPEAT and reader.repeatable != NULL:
        number = read_u32(reader)
        if number < len(<list>reader.repeatable):
            return (<list>reader.repeatable)[number]
    raise damaged("its signature makes no sense")


cdef inline object remember(Reader* reader, value):
    if reader.repeatable != NULL:
        (<list>reader.repeatable).append(value)
    return value


cdef object read_container(Reader* reader, int tag, int depth):
    cdef int64_t length = read_u32(reader)
    cdef Py_ssize_t number = 0 if reader.repeatable == NULL else len(<list>reader.repeatable)
    if tag == DICT:
        mapping = {}
        remember(reader, mapping)
        for _ in range(length):
            key = read_value(reader, depth)
            if not is_exactly(key, PyUnicode_Type):
                check_hashable(key)
            PyDict_SetItem(mapping, key, read_value(reader, depth))
        return mapping
    cdef list items = []
    remember(reader, items if tag == LIST else None)
    for _ in range(length):
        items.append(read_value(reader, depth))
    if tag == LIST:
        return items
    finished = tuple(items)
    if reader.repeatable != NULL:
        (<list>reader.repeatable)[number] = finished
    return finished


cdef int check_hashable(key) except -1:
    try:
        hash(key)
    except TypeError:
        raise damaged("a key is of a type that cannot be one") from None
    return 0


cdef object read_key(Reader* reader):
    """A key that was seen lately is used again, with the hash that it has cached."""
    cdef Py_ssize_t index, size = read_u8(reader)
    cdef const char* text = advance(&reader.signature, size)
    cdef uint32_t slot = 0
    for index in range(size):
        slot = slot * 31 + <uint8_t>text[index]
    cdef Key* recent = &recent_keys[slot % KEY_CACHE_SIZE]
    if recent.key == NULL or recent.size != size or memcmp(recent.text, text, size) != 0:
        key = PyUnicode_DecodeUTF8(text, size, NULL)
        text = PyUnicode_AsUTF8AndSize(key, NULL)
        if text == NULL:
            raise MemoryError
        Py_INCREF(key)
        Py_DecRef(recent.key)
        recent[0] = Key(<PyObject*>key, text, size)
    return <object>recent.key


cdef inline object read_dtype(Reader* reader):
    cdef int size, code = read_u8(reader)
    if code < COMMON_DTYPE_COUNT:
        return common_dtype(code)
    size = read_u8(reader)
    dtype = dtype_from_text(PyBytes_FromStringAndSize(advance(&reader.signature, size), size))
    if code != SPELLED_DTYPE or dtype is None:
        raise damaged("a dtype is not one that it may hold")
    return dtype


cdef object read_scalar(Reader* reader, int tag):
    if not reader.as_slot:
        if tag == FLOAT:
            return (<const double*>advance(&reader.table, 8))[0]
        if tag == BOOL:
            return advance(&reader.table, 8)[0] != 0
        if tag == INT:
            return (<const int64_t*>advance(&reader.table, 8))[0]
    dtype = read_dtype(reader) if tag == SCALAR else common_dtype(
        FLOAT64 if tag == FLOAT else BOOL8 if tag == BOOL else INT64 if tag == INT else COMPLEX128
    )
    cdef const char* data = advance(&reader.table, padded(dtype_size(dtype), 8))
    if reader.as_slot:
        return view_of(reader, data, dtype, 0, NULL)
    if tag == COMPLEX:
        return complex((<const double*>data)[0], (<const double*>data)[1])
    if dtype_number(dtype) in FLEXIBLE_NUMBERS:
        raise damaged("a scalar has a dtype of no fixed size")
    return PyArray_Scalar(<void*>data, <PyArray_Descr*>dtype, NULL)


cdef frozenset FLEXIBLE_NUMBERS = frozenset([np.dtype(kind).num for kind in "SUV"])


cdef object read_text(Reader* reader, int tag):
    cdef int64_t size = read_rows(reader)
    cdef const char* data = read_leaf(&reader.leaves, size)
    text = (PyBytes_FromStringAndSize(data, size) if tag == BYTES
            else PyUnicode_DecodeUTF8(data, size, NULL))
    if tag == BIG_INT:
        return int(text, 16)
    return remember(reader, text) if size >= SHARED_TEXT_FROM else text


cdef object read_array(Reader* reader):
    dtype = read_dtype(reader)
    cdef npy_intp[<int>DIMENSION_LIMIT] shape
    cdef int axis, ndim = read_u8(reader)
    cdef uint64_t row_items = 1
    shape[0] = read_rows(reader)
    if ndim > DIMENSION_LIMIT or (ndim == 0 and shape[0] != 1):
        raise damaged("a shape makes no sense")
    for axis in range(1, ndim):
        shape[axis] = read_u32(reader)
        row_items *= shape[axis]
        if row_items > ROW_LIMIT:
            raise damaged("a shape makes no sense")
    cdef uint64_t size = checked_size(reader, shape[0], row_items * dtype_size(dtype))
    return array_of(reader, read_leaf(&reader.leaves, size), size, dtype, ndim, shape)


cdef inline uint64_t checked_size(Reader* reader, uint64_t rows, uint64_t row_size) except? 1:
    """rows * row_size, refused before it could overflow."""
    if (rows | row_size) >> 31 and row_size:
        if rows > <uint64_t>(reader.leaves.end - reader.leaves.at) // row_size:
            raise damaged("a length reaches past the end of its part")
    return rows * row_size


cdef object read_vector(Reader* reader, dtype):
    cdef npy_intp rows = read_rows(reader)
    cdef uint64_t size = checked_size(reader, rows, dtype_size(dtype))
    return view_of(reader, read_leaf(&reader.leaves, size), dtype, 1, &rows)


cdef tuple read_pickle(Reader* reader):
    read_u8(reader)
    payload = read_vector(reader, common_dtype(UINT8))
    sizes = read_vector(reader, common_dtype(INT64)).tolist()
    cdef npy_intp size = read_rows(reader)
    cdef Cursor blob
    blob.at = read_leaf(&reader.leaves, size)
    blob.end = blob.at + size
    buffers = []
    for size in sizes:
        if size < 0:
            raise damaged("a buffer has a negative size")
        buffer = array_of(reader, read_leaf(&blob, size), size, common_dtype(UINT8), 1, &size)
        buffers.append(buffer)
    if blob.at != blob.end:
        raise damaged("its lengths do not add up to its size")
    return payload, buffers


cdef inline object view_of(Reader* reader, const char* data, dtype, int ndim, npy_intp* shape):
    array = array_over(<char*>data, dtype, ndim, shape, reader.writable)
    set_base(array, reader.base)
    return array


cdef inline int set_base(array, PyObject* base) except -1:
    Py_IncRef(base)
    return PyArray_SetBaseObject(<PyArrayObject*>array, base)


cdef object array_of(Reader* reader, const char* data, uint64_t size, dtype, int ndim,
                     npy_intp* shape):
    if size >= reader.detach_below:
        return view_of(reader, data, dtype, ndim, shape)
    cdef Buffer own
    cdef char* target
    if reader.detach_below == DETACH_ALL:  # an ordinary array, as from ndarray.copy
        array = array_over(NULL, dtype, ndim, shape, True)
    else:  # one that is aligned like its siblings
        own = private_buffer(size)
        own.writable = reader.writable
        array = array_over(own.data, dtype, ndim, shape, reader.writable)
        set_base(array, <PyObject*>own)
    target = PyArray_BYTES(<PyArrayObject*>array)
    if size < UNLOCKED_COPY_FROM:
        memcpy(target, data, size)
    else:
        with nogil:
            memcpy(target, data, size)
    return array


def decode(Buffer message not None, handles=None, uint64_t detach_below=0):
    """The value in a message, as views of it, except for arrays under `detach_below` bytes."""
    cdef Reader reader
    reader.base, reader.writable = <PyObject*>message, message.writable
    reader.detach_below, reader.as_slot = detach_below, False
    return unpack(&reader, message.data, message.size, handles)


def decode_slot(Buffer message not None):
    """Writable arrays for all the numbers in a message. `message.exports` is 1 while any lives."""
    base = memoryview(message)
    cdef Reader reader
    reader.base, reader.writable = <PyObject*>base, True
    reader.detach_below, reader.as_slot = 0, True
    return unpack(&reader, message.data, message.size, None)
