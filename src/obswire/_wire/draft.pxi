# From a value to a message, in two passes: measure it, then copy it to where there is room.

cdef enum:
    COLUMN_LIMIT = 32768  # A value with more is pickled, which is then smaller and quicker.
    SIGNATURE_LIMIT = 16 * 1024 * 1024
    REUSE_LIMIT = 64 * 1024
    COMPARED_UP_TO = 16 * 1024  # In a larger message, the head is too small a part to matter.

cdef struct Leaf:
    PyObject* source  # It is owned: an array, a str, bytes, or a list of a pickle's buffers.
    uint64_t rows, items, size
    bint is_array  # The user's arrays are left blank in a slot.

# An Unstacker's 1-d column, whose element goes in the table as a numpy scalar.
cdef struct Cell:
    PyObject* column  # It is owned.
    uint64_t table_at, size

cdef Origin this_process


def set_sender(uint32_t pid, bytes node):
    """Name this process in the messages that it packs from now on."""
    this_process.pid = pid
    padded_node = node.ljust(NODE_ID_SIZE, b"\0")
    memcpy(this_process.node, PyBytes_AS_STRING(padded_node), NODE_ID_SIZE)


@cython.final
@cython.no_gc
cdef class Draft:
    """A value that has been measured. Its arrays are referred to, not yet copied."""

    def __dealloc__(self):
        self.clear()
        PyMem_Free(self.signature.data)
        PyMem_Free(self.table.data)
        PyMem_Free(self.leaves.data)
        PyMem_Free(self.pool.data)
        PyMem_Free(self.cells.data)
        PyMem_Free(self.memo.sightings.data)

    cdef void clear(self) noexcept:
        while self.leaves.size:
            self.leaves.size -= sizeof(Leaf)
            Py_XDECREF((<Leaf*>(self.leaves.data + self.leaves.size)).source)
        while self.cells.size:
            self.cells.size -= sizeof(Cell)
            Py_XDECREF((<Cell*>(self.cells.data + self.cells.size)).column)
        forget(&self.memo)
        if self.tensors is not None:
            self.tensors = None
        if self.flags:
            self.pooled = self.to_pickle = self.handles = None
        self.signature.size = self.table.size = self.pool.size = self.size = self.flags = 0
        self.leaf_count = self.column_count = self.text_count = 0
        self.pickled = self.cannot_pack = self.has_classes = False

    cdef int measure(self, value) except -1:
        """Pack what can be packed and pickle the rest. If that cannot work, pickle it all."""
        self.walk(value, False)
        if not self.cannot_pack:
            self.find_schema(value, False)
        if self.cannot_pack or (self.pickled and not self.pickle_the_rest(value)):
            self.clear()
            self.walk(value, True)
            self.find_schema(value, True)
            self.pickle_the_rest(value)
        return 0

    cdef int walk(self, value, bint as_one_pickle) except -1:
        """Add everything but the pickle."""
        if as_one_pickle:
            return leave_to_pickle(self, value)
        add(self, value, 0)
        if self.flags & HAS_POOL:
            add_pool(self)
        if self.column_count > COLUMN_LIMIT or self.signature.size > SIGNATURE_LIMIT:
            self.cannot_pack = True
        return 0

    cdef int find_schema(self, value, bint as_one_pickle) except -1:
        """Get the schema for what `walk` found, and count the bytes that lie around the leaves."""
        self.schema = schema_for(self.signature.data, self.signature.size)
        if self.schema.head == NULL:
            if self.has_classes:  # The head defines them, and the first walk did not collect them.
                self.clear()
                self.classes = {}
                self.walk(value, as_one_pickle)
                if not self.schema.fits(self.signature.data, self.signature.size):
                    raise changed_meanwhile()
            self.schema.make_head(self.flags, self.classes or {})
            self.classes = None
        self.size += self.schema.head.table_offset + END_OF_STREAM
        self.size += padded(self.schema.head.table_size, ALIGNMENT)
        return 0

    cdef bint pickle_the_rest(self, value) except -1:
        """False if they refer to a packed part, which would then arrive as two objects."""
        payload, sizes, buffers, self.handles, contents, views = pickling.dumps(self.to_pickle,
                                                                                value)
        if views and self.tensors is not None:
            for tensor in self.tensors.values():
                if view_key(tensor) in views:
                    return False
        if self.memo.count:
            for address in contents():
                if number_in(&self.memo, <void*><size_t>address) >= 0:
                    return False
        cdef uint64_t total = sum([padded(size, ALIGNMENT) for size in sizes.tolist()])
        add_leaf(self, payload, len(payload), len(payload), len(payload), False)
        add_leaf(self, sizes, len(sizes), len(sizes), sizes.nbytes, False)
        add_leaf(self, buffers, total, total, total, False)
        return True

    cdef int write_to(self, char* message, uint64_t backlog, bint with_arrays) except -1:
        cdef char* body = message + write_head(self, message)
        cdef uint64_t at = clear_padding(body, self.table.size)
        if self.table.size:
            memcpy(body, self.table.data, self.table.size)
        if self.cells.size:
            write_cells(self, body)
        cdef const Leaf* leaf
        cdef size_t index
        for index in range(self.leaves.size // sizeof(Leaf)):
            leaf = <Leaf*>self.leaves.data + index
            if leaf.is_array and not with_arrays:
                clear_padding(body + at, leaf.size)
            elif leaf.is_array and self.rows:
                clear_padding(body + at, leaf.size)
                copy_bytes(body + at, row_in(self, leaf.source, leaf.size), leaf.size, backlog)
            else:
                write_leaf(body + at, <object>leaf.source, leaf.size, backlog)
            at += padded(leaf.size, ALIGNMENT)
        store(body + at, END_MARK)
        return 0

    def write(self, Buffer buffer not None, bint with_arrays=True):
        """Write the message into a buffer of its size."""
        buffer.begin_write(self.size)
        try:
            self.write_to(buffer.data, buffer.backlog, with_arrays)
        finally:
            buffer.end_write()


cdef inline size_t write_head(Draft draft, char* message) noexcept:
    """Patch this message's lengths into the schema's head, copy that, and return its size.

    It holds the GIL throughout, so no other thread patches the head in between.
    """
    cdef char* head = <char*>draft.schema.head
    cdef const Leaf* leaf = <const Leaf*>draft.leaves.data
    cdef const Patch* patch = draft.schema.patches
    cdef uint64_t at = padded(draft.table.size, ALIGNMENT)
    for _ in range(draft.leaves.size // sizeof(Leaf)):
        if patch.rows:
            store(head + patch.rows, leaf.rows)
        if patch.items:
            store(head + patch.items, leaf.items)
        store(head + patch.extent, at)
        store(head + patch.extent + 8, leaf.size)
        at += padded(leaf.size, ALIGNMENT)
        leaf, patch = leaf + 1, patch + 1
    store(head + draft.schema.body_size_at, at)
    (<Preamble*>head).sender = this_process
    return copy_head(message, head, draft.schema.head.table_offset, draft.size)


cdef inline size_t copy_head(char* target, const char* head, size_t head_size,
                             uint64_t message_size) noexcept:
    """Write only those parts of a head that differ from what is at `target`. Returns its size.

    A block often still has the same head from its last message. Cache lines that are not written
    stay with the receiver, which then need not fetch them. The preamble differs most often.
    """
    cdef size_t first = sizeof(Preamble)
    if message_size > COMPARED_UP_TO or memcmp(target, head, first):
        memcpy(target, head, first)
    if message_size > COMPARED_UP_TO or memcmp(target + first, head + first, head_size - first):
        memcpy(target + first, head + first, head_size - first)
    return head_size


cdef void copy_message(char* target, const char* message, uint64_t size, uint64_t backlog) noexcept:
    """`copy_bytes` for a message that has been packed already, and may be damaged."""
    cdef size_t at = 0
    if sizeof(Preamble) <= size and sizeof(Preamble) <= (<Preamble*>message).table_offset <= size:
        at = copy_head(target, message, (<Preamble*>message).table_offset, size)
    copy_bytes(target + at, message + at, size - at, backlog)


cdef object changed_meanwhile():
    return RuntimeError("The value changed while it was being sent, so nothing was. Do not "
                        "resize its arrays or containers from another thread.")


cdef inline void store(char* target, uint64_t number) noexcept:
    (<uint64_t*>target)[0] = number


cdef inline uint64_t clear_padding(char* target, uint64_t size) noexcept:
    """Before `size` bytes are written, zero the rest of their last line. Returns the total."""
    if size % ALIGNMENT:
        memset(target + size - size % ALIGNMENT, 0, ALIGNMENT)
    return padded(size, ALIGNMENT)


cdef inline int write_leaf(char* target, source, uint64_t size, uint64_t backlog) except -1:
    cdef PyArrayObject* array = <PyArrayObject*>source
    clear_padding(target, size)
    if not is_exactly(source, PyArray_Type):
        return write_other(target, source, size, backlog)
    if array_size(array) != size:
        raise changed_meanwhile()
    if PyArray_IS_C_CONTIGUOUS(array):
        copy_bytes(target, PyArray_BYTES(array), size, backlog)
        return 0
    view = array_over(target, <object>PyArray_DESCR(array), PyArray_NDIM(array),
                      PyArray_DIMS(array), True)
    return PyArray_CopyInto(<PyArrayObject*>view, array)


cdef int write_other(char* target, source, uint64_t size, uint64_t backlog) except -1:
    cdef uint64_t at = 0, part_size
    cdef npy_intp length = <npy_intp>size
    if is_exactly(source, PyUnicode_Type):
        copy_bytes(target, PyUnicode_AsUTF8AndSize(source, NULL), size, backlog)
    elif is_exactly(source, PyBytes_Type):
        copy_bytes(target, PyBytes_AS_STRING(source), size, backlog)
    elif is_exactly(source, PyList_Type):
        for part in source:
            part_size = part.nbytes
            if at + padded(part_size, ALIGNMENT) > size:
                raise changed_meanwhile()
            write_leaf(target + at, part, part_size, backlog)
            at += padded(part_size, ALIGNMENT)
        if at != size:
            raise changed_meanwhile()
    else:  # It is a pyarrow table, which writes itself.
        source.write(array_over(target, common_dtype(UINT8), 1, &length, True))
    return 0


cdef Draft spare_draft = None


cdef inline Draft blank_draft(bint merges_repeats):
    global spare_draft
    cdef Draft draft = spare_draft
    spare_draft = None
    if draft is None:
        draft = Draft.__new__(Draft)
    draft.merges_repeats, draft.rows = merges_repeats, 0
    return draft


cdef Draft measured(value, bint merges_repeats):
    cdef Draft draft = blank_draft(merges_repeats)
    draft.measure(value)
    return draft


cdef void recycle(Draft draft) noexcept:
    """Keep the working memory of a draft that nobody else has seen."""
    global spare_draft
    if draft.signature.capacity + draft.pool.capacity + draft.memo.sightings.capacity < REUSE_LIMIT:
        draft.clear()
        spare_draft = draft


def pack(value, bint merge_repeats=True):
    """Measure `value`. Without `merge_repeats`, an array that occurs twice gets room twice."""
    return measured(value, merge_repeats)


def encode(value):
    """`value` as a message in private memory. A large one is in Arrow's pool, which reuses it."""
    cdef Draft draft = measured(value, True)
    cdef Buffer buffer = (private_buffer(draft.size) if draft.size < UNLOCKED_COPY_FROM
                          else pooled_buffer(draft.size))
    draft.write_to(buffer.data, 0, True)
    recycle(draft)
    return buffer
