# From a value to a message, in two passes: measure it, then copy it to where there is room.

cdef enum:
    COLUMN_LIMIT = 32768  # a value with more is pickled, which is then smaller and quicker
    SIGNATURE_LIMIT = 16 * 1024 * 1024
    ROW_LIMIT = 0x7FFFFFFF  # Arrow counts the items of a tensor in 32 bits
    NUMBERS_FROM = 8  # a list this long is one column, if its items are alike
    NAME_LIMIT = 200
    REUSE_LIMIT = 64 * 1024

cdef struct Leaf:
    PyObject* source  # owned: an array, a str, bytes, or a list of a pickle's buffers
    uint64_t rows, items, size
    bint is_array  # and so left blank in a slot

cdef Preamble sender  # only its pid and node are used


def set_sender(uint32_t pid, bytes node):
    """Name this process in the messages that it packs from now on."""
    sender.pid = pid
    memcpy(sender.node, PyBytes_AsString(node.ljust(NODE_ID_SIZE, b"\0")), NODE_ID_SIZE)


@cython.final
@cython.no_gc
cdef class Draft:
    """A value that has been measured. Its arrays are referred to, not yet copied."""

    def __dealloc__(self):
        self.clear()
        PyMem_Free(self.signature.data)
        PyMem_Free(self.table.data)
        PyMem_Free(self.leaves.data)
        PyMem_Free(self.memo.slots)

    cdef void clear(self) noexcept:
        while self.leaves.size:
            self.leaves.size -= sizeof(Leaf)
            Py_DecRef((<Leaf*>(self.leaves.data + self.leaves.size)).source)
        forget(&self.memo)
        self.signature.size = self.table.size = 0
        self.size = self.leaf_count = self.column_count = 0
        self.pickled = self.has_repeats = False

    cdef int measure(self, value) except -1:
        self.add(value, 0)
        if self.needs_pickle():
            payload, buffers, self.handles = to_pickle(value)
            self.add_pickle(payload, buffers)
        self.plan = cached_plan(&self.signature)
        if self.plan is None:  # go over it again, this time naming the columns
            self.columns, self.name = [], ""
            if self.pickled:
                self.add_pickle(payload, buffers)
            else:
                self.clear()
                self.add(value, 0)
                if self.needs_pickle():
                    raise changed_meanwhile()
            self.plan = new_plan(&self.signature, self.columns, self.table.size, self.has_repeats)
            self.columns = None
        self.size += self.plan.head.table_offset + padded(self.table.size, ALIGNMENT)
        self.size += END_OF_STREAM
        return 0

    cdef bint needs_pickle(self) noexcept:
        return (self.pickled or self.column_count > COLUMN_LIMIT
                or self.signature.size > SIGNATURE_LIMIT)

    cdef int add(self, value, int depth) except -1:
        """Add any value. One that needs pickle is noted, and the limits are still checked."""
        if is_exactly(value, PyDict_Type):
            return self.add_dict(value, depth + 1)
        if is_exactly(value, PyList_Type) or is_exactly(value, PyTuple_Type):
            return self.add_sequence(value, depth + 1)
        self.count_leaf()
        if is_exactly(value, PyArray_Type):
            return self.add_array(value)
        return self.add_atom(value)

    cdef int count_leaf(self) except -1:
        self.leaf_count += 1
        if self.leaf_count > LEAF_LIMIT:
            raise TooLarge(f"The value has more than {MAX_LEAVES:,} leaves. Put its numbers in "
                           "arrays, or send it in parts.")
        return 0

    cdef int add_atom(self, value) except -1:
        cdef int overflow = 0
        cdef int64_t number
        cdef double* parts
        if is_exactly(value, PyFloat_Type):
            (<double*>self.add_scalar(FLOAT, FLOAT64, 8))[0] = PyFloat_AsDouble(value)
        elif is_exactly(value, PyBool_Type):
            (<int64_t*>self.add_scalar(BOOL, BOOL8, 8))[0] = value is True
        elif is_exactly(value, PyLong_Type):
            number = PyLong_AsLongLongAndOverflow(value, &overflow)
            if overflow:
                return self.add_text(BIG_INT, format(value, "x"))
            (<int64_t*>self.add_scalar(INT, INT64, 8))[0] = number
        elif value is None:
            put_u8(&self.signature, NONE)
        elif is_exactly(value, PyUnicode_Type):
            self.add_text(STR, value)
        elif is_numpy_scalar(value):
            self.add_numpy_scalar(value)
        elif is_exactly(value, PyBytes_Type):
            self.add_text(BYTES, value)
        elif is_exactly(value, PyComplex_Type):
            parts = <double*>self.add_scalar(COMPLEX, COMPLEX128, 16)
            parts[0], parts[1] = value.real, value.imag
        else:
            self.pickled = True
        return 0

    cdef char* add_scalar(self, Tag tag, int code, size_t size) except NULL:
        put_u8(&self.signature, tag)
        self.column_count += 1
        if self.columns is not None:
            self.describe("scalar", common_dtype(code), ())
        return extend(&self.table, size)

    cdef int add_numpy_scalar(self, value) except -1:
        dtype = dtype_of_scalar(value)
        put_u8(&self.signature, SCALAR)
        if dtype_scalar_type(dtype) != Py_TYPE(value) or isinstance(value, FLEXIBLE):
            self.pickled = True
        elif self.add_dtype(dtype):
            self.column_count += 1
            if self.columns is not None:
                self.describe("scalar", dtype, ())
            size = <size_t>padded(dtype_size(dtype), 8)
            PyArray_ScalarAsCtype(value, memset(extend(&self.table, size), 0, size))
        return 0

    cdef bint add_dtype(self, dtype) except -1:
        """False if the dtype is one that only pickle can describe."""
        cdef int number = dtype_number(dtype)
        cdef bint is_builtin = 0 <= number < NPY_NTYPES_LEGACY
        cdef uint8_t code = dtype_codes[number] if is_builtin else SPELLED_DTYPE
        if code != SPELLED_DTYPE and (
            <PyObject*>dtype == common_dtypes[code]
            or (dtype_is_native(dtype) and dtype.metadata is None)
        ):
            put_u8(&self.signature, code)
            return True
        cdef bytes text = dtype_to_text(dtype)
        if text is None:
            self.pickled = True
            return False
        put_u8(&self.signature, SPELLED_DTYPE)
        put_text(&self.signature, text, <uint8_t>len(text))
        return True

    cdef int add_text(self, Tag tag, value) except -1:
        cdef Py_ssize_t size
        if tag == BYTES:
            size = len(value)
        elif PyUnicode_AsUTF8AndSize(value, &size) == NULL:  # it has surrogates
            PyErr_Clear()
            self.pickled = True
            return 0
        if size >= SHARED_TEXT_FROM and tag != BIG_INT and self.is_repeat(value):
            return 0
        put_u8(&self.signature, tag)
        if self.columns is not None:
            self.describe("bytes" if tag == BYTES else "text", None, ())
        return self.add_leaf(value, size, size, size, False)

    cdef int add_array(self, value) except -1:
        if self.is_repeat(value):
            return 0
        dtype = <object>PyArray_DESCR(<PyArrayObject*>value)
        put_u8(&self.signature, ARRAY)
        if not self.add_dtype(dtype):
            return 0
        cdef int axis, ndim = PyArray_NDIM(<PyArrayObject*>value)
        cdef npy_intp* shape = PyArray_DIMS(<PyArrayObject*>value)
        cdef uint64_t rows = shape[0] if ndim else 1, row_items = 1
        put_u8(&self.signature, ndim)
        for axis in range(1, ndim):
            put_u32(&self.signature, <uint32_t>shape[axis])
            row_items *= shape[axis]
            if shape[axis] > ROW_LIMIT or row_items > ROW_LIMIT:
                self.pickled = True
        if self.columns is not None:
            self.describe("rows" if ndim else "cell", dtype, value.shape[1:])
        return self.add_leaf(value, rows, rows * row_items,
                             rows * row_items * dtype_size(dtype), True)

    cdef int add_leaf(self, source, uint64_t rows, uint64_t items, uint64_t size,
                      bint is_array) except -1:
        cdef uint64_t* offsets = <uint64_t*>extend(&self.table, 16)
        offsets[0], offsets[1] = 0, rows
        (<Leaf*>extend(&self.leaves, sizeof(Leaf)))[0] = Leaf(<PyObject*>source, rows, items, size,
                                                              is_array)
        Py_INCREF(source)
        self.column_count += 1
        self.size += padded(size, ALIGNMENT)
        if self.size >> 62:  # broadcast arrays can claim any size
            raise TooLarge("The value's arrays add up to over 2**62 bytes. Send smaller ones.")
        return 0

    cdef int add_sequence(self, value, int depth) except -1:
        cdef Py_ssize_t index, length = len(value)
        cdef bint is_list = is_exactly(value, PyList_Type)
        if not self.enter(value, length, depth):
            return 0
        if is_list and length >= NUMBERS_FROM and self.add_numbers(value):
            return 0
        put_u8(&self.signature, LIST if is_list else TUPLE)
        put_u32(&self.signature, <uint32_t>length)
        if self.merges_repeats and not is_list:
            find(&self.memo, <void*>value).unfinished = True
        name = self.name
        for index in range(length):
            if self.columns is not None:
                self.name = child_name(name, index)
            item = <object>(PyList_GetItem(value, index) if is_list
                            else PyTuple_GetItem(value, index))
            self.add(item, depth)
        if self.merges_repeats and not is_list:
            find(&self.memo, <void*>value).unfinished = False
        return 0

    cdef bint add_numbers(self, list items) except -1:
        """Add a list as one column, if it is all bools, all ints or all floats."""
        kind = type(items[0])
        cdef int code = FLOAT64 if kind is float else INT64 if kind is int else BOOL8
        if code == BOOL8 and kind is not bool:
            return False
        for item in items:
            if type(item) is not kind:
                return False
        try:
            array = np.array(items, common_dtype(code))
        except OverflowError:
            return False
        self.count_leaf()
        put_u8(&self.signature, NUMBERS)
        put_u8(&self.signature, code)
        self.add_vector(array)
        return True

    cdef int add_vector(self, array) except -1:
        if self.columns is not None:
            self.describe("rows", array.dtype, ())
        return self.add_leaf(array, len(array), len(array), array.nbytes, False)

    cdef int add_dict(self, value, int depth) except -1:
        cdef Py_ssize_t index, size = 0, position = 0, length = PyDict_Size(value)
        cdef PyObject* borrowed_key
        cdef PyObject* borrowed_item
        cdef const char* text
        if not self.enter(value, length, depth):
            return 0
        put_u8(&self.signature, DICT)
        put_u32(&self.signature, <uint32_t>length)
        name = self.name
        for index in range(length):
            if not PyDict_Next(value, &position, &borrowed_key, &borrowed_item):
                raise changed_meanwhile()
            key, item = <object>borrowed_key, <object>borrowed_item
            text = PyUnicode_AsUTF8AndSize(key, &size) if is_exactly(key, PyUnicode_Type) else NULL
            if text != NULL and size < 256:
                put_u8(&self.signature, KEY)
                put_text(&self.signature, text, <uint8_t>size)
                if self.columns is not None:
                    self.name = child_name(name, key)
            else:  # other keys are data, so agents that come and go need no new plan
                PyErr_Clear()
                if self.columns is not None:
                    self.name = child_name(name, f"{index}.key")
                self.add(key, depth)
                if self.columns is not None:
                    self.name = child_name(name, index)
            self.add(item, depth)
        return 0

    cdef int add_pickle(self, payload, list buffers) except -1:
        self.clear()
        self.pickled = True
        put_u8(&self.signature, PICKLE)
        sizes = np.array([buffer.nbytes for buffer in buffers], np.int64)
        cdef uint64_t total = sum([padded(size, ALIGNMENT) for size in sizes.tolist()])
        self.name = "pickle"
        self.add_vector(np.frombuffer(payload, np.uint8))
        self.name = "sizes"
        self.add_vector(sizes)
        self.name = "buffers"
        if self.columns is not None:
            self.describe("bytes", None, ())
        return self.add_leaf(buffers, total, total, total, False)

    cdef bint enter(self, container, Py_ssize_t length, int depth) except -1:
        """Whether a container's items are still to be added."""
        if depth > DEPTH_LIMIT:
            raise TooLarge(f"The value is nested more than {MAX_DEPTH} levels deep. Flatten it.")
        if length == 0:
            self.count_leaf()
        return not self.is_repeat(container)

    cdef bint is_repeat(self, value) except -1:
        """Refer to `value` if it was added before. If not, remember it."""
        if not self.merges_repeats:
            return False
        if 2 * self.memo.count >= self.memo.capacity:
            grow_memo(&self.memo)
        cdef Sighting* slot = find(&self.memo, <void*>value)
        if slot.address == NULL:
            slot[0] = Sighting(<void*>value, <uint32_t>self.memo.count, False)
            Py_INCREF(value)
            self.memo.count += 1
            return False
        self.pickled |= slot.unfinished  # a tuple cannot be made before its items
        self.has_repeats = True
        put_u8(&self.signature, REPEAT)
        put_u32(&self.signature, slot.number)
        return True

    cdef int describe(self, str form, dtype, tuple trailing_shape) except -1:
        self.columns.append((self.name or "value", form, dtype, trailing_shape, self.table.size))
        return 0

    cdef int write_to(self, char* message, uint64_t backlog, bint with_arrays) except -1:
        cdef const Preamble* head = self.plan.head
        memcpy(message, head, head.table_offset)
        (<Preamble*>message).pid = sender.pid
        memcpy((<Preamble*>message).node, sender.node, NODE_ID_SIZE)

        cdef char* body = message + head.table_offset
        cdef uint64_t at = clear_padding(body, self.table.size)
        if self.table.size:
            memcpy(body, self.table.data, self.table.size)
        cdef const Leaf* leaf
        cdef const Patch* patch
        cdef size_t index
        for index in range(self.leaves.size // sizeof(Leaf)):
            leaf, patch = <Leaf*>self.leaves.data + index, self.plan.patches + index
            if patch.rows:
                store(message + patch.rows, leaf.rows)
            if patch.items:
                store(message + patch.items, leaf.items)
            store(message + patch.extent, at)
            store(message + patch.extent + 8, leaf.size)
            if leaf.is_array and not with_arrays:
                at += clear_padding(body + at, leaf.size)
            else:
                at += write_leaf(body + at, <object>leaf.source, leaf.size, backlog)
        store(message + self.plan.body_size_at, at)
        store(body + at, 0xFFFFFFFFULL)
        return 0

    def write(self, Buffer buffer not None, bint with_arrays=True):
        """Write the message into a buffer of its size."""
        buffer.begin_write(self.size)
        try:
            self.write_to(buffer.data, buffer.backlog, with_arrays)
        finally:
            buffer.end_write()


cdef object FLEXIBLE = np.flexible


cdef object changed_meanwhile():
    return RuntimeError("The value changed while it was being sent, so nothing was. Do not "
                        "resize its arrays or containers from another thread.")


cdef str child_name(str parent, key):
    name = f"{parent}.{key}" if parent else str(key)
    return name[:NAME_LIMIT]


cdef inline void store(char* target, uint64_t number) noexcept:
    (<uint64_t*>target)[0] = number


cdef inline uint64_t clear_padding(char* target, uint64_t size) noexcept:
    """Before `size` bytes are written, zero the rest of their last line. Returns the total."""
    if size % ALIGNMENT:
        memset(target + size - size % ALIGNMENT, 0, ALIGNMENT)
    return padded(size, ALIGNMENT)


cdef uint64_t write_leaf(char* target, source, uint64_t size, uint64_t backlog) except? 1:
    cdef PyArrayObject* array = <PyArrayObject*>source
    cdef uint64_t at = 0, taken = clear_padding(target, size)
    cdef npy_intp length = <npy_intp>size
    if is_exactly(source, PyArray_Type):
        if PyArray_NBYTES(array) != length:
            raise changed_meanwhile()
        if PyArray_IS_C_CONTIGUOUS(array):
            copy_bytes(target, PyArray_BYTES(array), size, backlog)
        else:
            view = array_over(target, <object>PyArray_DESCR(array), PyArray_NDIM(array),
                              PyArray_DIMS(array), True)
            PyArray_CopyInto(<PyArrayObject*>view, array)
    elif is_exactly(source, PyUnicode_Type):
        copy_bytes(target, PyUnicode_AsUTF8AndSize(source, NULL), size, backlog)
    elif is_exactly(source, PyBytes_Type):
        copy_bytes(target, PyBytes_AsString(source), size, backlog)
    elif is_exactly(source, PyList_Type):
        for buffer in source:
            if at + padded(buffer.nbytes, ALIGNMENT) > size:
                raise changed_meanwhile()
            at += write_leaf(target + at, buffer, buffer.nbytes, backlog)
    else:  # a buffer that writes itself
        source.write(array_over(target, common_dtype(UINT8), 1, &length, True))
    return taken


cdef Draft spare_draft = None


cdef Draft measured(value, bint merges_repeats):
    global spare_draft
    cdef Draft draft = spare_draft
    if draft is None:
        draft = Draft.__new__(Draft)
    spare_draft = None
    draft.merges_repeats = merges_repeats
    draft.measure(value)
    return draft


cdef void recycle(Draft draft) noexcept:
    """Keep the working memory of a draft that nobody else has seen."""
    global spare_draft
    if draft.signature.capacity + draft.memo.capacity * sizeof(Sighting) < REUSE_LIMIT:
        draft.clear()
        draft.handles = None
        spare_draft = draft


def pack(value, bint merge_repeats=True):
    """Measure `value`. Without `merge_repeats`, an array that occurs twice gets room twice."""
    return measured(value, merge_repeats)


def encode(value):
    """`value` as a message in private memory."""
    cdef Draft draft = measured(value, True)
    cdef Buffer buffer = private_buffer(draft.size)
    draft.write_to(buffer.data, 0, True)
    recycle(draft)
    return buffer
