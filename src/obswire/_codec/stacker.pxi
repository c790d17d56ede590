# The compiled path of `stack` and `concat`: values and messages are copied straight into columns.

cdef enum:
    REMEMBERED_COUNTS = 256

cdef object lent_class = Lent
cdef dict last_counts = {}  # For each size of row, how many items the last iterator gave.


@cython.final
cdef class Stacker:
    """Does `ow.stack` for up to `limit` items, or `ow.concat` if `axis` is None.

    It takes items that are like the first, apart from None and `optional` keys. A refusal changes
    nothing. It is for one thread at a time.

        stacker = Stacker(256)
        for message in messages:
            if not stacker.add_buffer(message):
                ...  # Go on in a `Joiner`, from `stacker.messages()` or `stacker.values()`.
        columns = stacker.result()
    """

    def __init__(self, Py_ssize_t limit, axis=0, out=None, optional=None):
        self.limit, self.is_concat, self.out, self.optional = limit, axis is None, out, optional
        self.axis = 0 if axis is None else max(-DIMENSION_LIMIT, min(axis, DIMENSION_LIMIT))
        self.decodes = True

    def __dealloc__(self):
        PyMem_Free(self.columns.data)
        PyMem_Free(self.senders.data)
        PyMem_Free(self.staging.data)
        PyMem_Free(self.ends.data)

    cdef bint add(self, const char* message, uint64_t size) except -1:
        """Copy a message in. If it is laid out like the first, no object is made for it."""
        cdef const Preamble* head = <const Preamble*>message
        if self.count >= self.limit or self.is_concat:
            return False
        if not may_have_layout(head, size):
            return self.add_decoded(message, size)
        if self.count == 0:
            self.layout = layout_of(head, size)
            if self.layout is None:
                return self.add_decoded(message, size)
            if not begin(self, self.layout.schema):
                return False
            make_first_room(self, self.schema.last_count)
            self.heads = []
        elif self.layout is None or not self.layout.matches(head, size):
            return self.add_decoded(message, size)
        cdef bytes head_copy = self.layout.head_like(head)
        if len(head_copy) != head.table_offset:
            return False

        cdef Field* fields = <Field*>self.schema.fields.data
        cdef Column* columns = <Column*>self.columns.data
        cdef Py_ssize_t index
        for index in range(self.schema.count):
            if columns[index].filled == columns[index].capacity:
                grow_column(self, index, 1)
        extend(&self.senders, (self.count + 1) * sizeof(Origin) - self.senders.size)
        (<Origin*>self.senders.data)[self.count] = head.sender
        self.heads.append(head_copy)
        for index in range(self.schema.count):
            append_rows(columns + index, message + head.table_offset + fields[index].offset, 1)
        self.count += 1
        return True

    cdef bint add_decoded(self, const char* message, uint64_t size) except -1:
        """Add a message by way of its value, unless that would run a pickle."""
        cdef const Preamble* head = <const Preamble*>message
        if not (self.decodes and size >= sizeof(Preamble) and head.version == WIRE_VERSION):
            return False
        if head.flags & HAS_PICKLE:
            return False
        cdef Buffer copy = private_buffer(size)
        copy_bytes(copy.data, message, size, 0)
        try:
            value = decode(copy)
        except Exception:  # The general path meets the same error, and reports it.
            return False
        return self.add_value(value, copy)

    def add_buffer(self, Buffer message not None):
        """Copy a message in. False if it has a pickle, or needs the general path."""
        message.check_readable()
        return message.data != NULL and self.add(message.data, message.size)

    cpdef bint add_value(self, value, message=None) except -1:
        """Copy a value in. `messages` will have `message` in its place."""
        if self.count >= self.limit:
            return False
        if self.count == 0 and not begin_with(self, value, message is not None):
            return False
        try:
            if not match(self, self.schema.root, value, self.optional) or not make_room(self):
                return False
            if self.new_gaps is not None:
                keep_gaps(self)
            if message is not None:
                self.heads.append(message)
            append_leaves(self)
        finally:
            forget_leaves(self)
        self.count += 1
        return True

    def add_all(self, items):
        """Add batches or values. None if all were taken, or else an iterator of the rest."""
        cdef bint is_list = is_exactly(items, PyList_Type) or is_exactly(items, PyTuple_Type)
        iterator = iter(items)
        self.expected = len(items) if is_list else length_hint(iterator)
        if self.is_concat and is_list and self.out is None and not add_up(self, items):
            return iterator
        for item in iterator:
            item = value_of(item)
            if not self.add_value(item):
                return chain(python_columns.once([item]), iterator)
            item = None  # With no view left, a channel frees the block as it moves on.
        return None

    cpdef object result(self):
        """What `ow.stack` or `ow.concat` gives for the items. No more can be added after this."""
        if self.count == 0:
            return python_columns.join([], self.axis, self.out)
        self.limit = self.schema.last_count = self.count
        if self.layout is None and not self.expected and self.schema.count:
            remember_count(self)
        trim(self)
        if self.out is None:
            return build(self, self.schema.root)
        if not (self.is_direct or python_columns.fill(self.targets, self.arrays, self.axis)):
            return python_columns.join(self.values(), self.axis, self.out)
        cdef Column* columns = <Column*>self.columns.data
        cdef Py_ssize_t index
        rows = [columns[index].filled for index in range(self.schema.count)]
        return python_columns.first_rows(self.out, self.schema.root, rows, self.axis)

    cpdef list values(self):
        """The values that were added, in private memory."""
        if self.count == 0:
            return []
        cdef Py_ssize_t index
        columns = columns_of(self)
        return [columns.value(self.schema.root, index) for index in range(self.count)]

    cpdef list messages(self):
        """The messages that were added, as they were, in private memory."""
        cdef Py_ssize_t row
        return [
            message_at(self, row) if is_exactly(self.heads[row], PyBytes_Type) else self.heads[row]
            for row in range(self.count)
        ]


cdef Stacker new_stacker(Py_ssize_t limit, Py_ssize_t axis, out):
    """A stacker that takes only messages which are laid out exactly like the first."""
    cdef Stacker stacker = Stacker.__new__(Stacker)
    stacker.limit, stacker.axis, stacker.out = limit, axis, out
    return stacker


cdef inline object value_of(item):
    if is_exactly(item, PyDict_Type):
        return item
    if isinstance(item, BatchBase):
        return (<BatchBase>item).current_value()
    return item.value if isinstance(item, lent_class) else item


cdef bint begin_with(Stacker stacker, value, bint is_message) except -1:
    """Set up the columns for values like this first one."""
    if stacker.is_concat and stacker.schema is not None:
        return True  # `add_up` has done it.
    cdef Schema schema = schema_of(value, stacker.is_concat)
    stacker.layout, stacker.heads = None, []
    # What does not fit a leaf of `out` that is filled last would be found late. Messages can go
    # back to their channel then, but the items of an iterator cannot.
    if schema is None or not begin(stacker, schema) or not (stacker.is_direct or is_message):
        stacker.schema = None
        return False
    cdef Py_ssize_t index
    if stacker.is_concat:
        return True  # Its first rows will show how much room to make.
    if not stacker.expected:
        make_first_room(stacker, last_counts.get(schema.row_size, 0))
        return True
    for index in range(schema.count):
        resize(stacker, index, min(stacker.limit, stacker.expected))
    return True


cdef bint add_up(Stacker stacker, items) except -1:
    """Make room for the rows of all `items`. False if some need the general path."""
    cdef Column* column
    cdef Py_ssize_t index
    for item in items:
        value = value_of(item)
        if stacker.schema is None and not begin_with(stacker, value, False):
            return False
        column = <Column*>stacker.columns.data
        try:
            if not match(stacker, stacker.schema.root, value, None):
                return False
            for index in range(stacker.schema.count):
                column[index].capacity += column[index].rows
        finally:
            forget_leaves(stacker)
    for index in range(0 if stacker.schema is None else stacker.schema.count):
        resize(stacker, index, (<Column*>stacker.columns.data)[index].capacity)
    return True


cdef inline bint make_room(Stacker stacker) except -1:
    """Make room for the leaves that the columns were shown. False if `out` has none."""
    cdef Column* column = <Column*>stacker.columns.data
    cdef Py_ssize_t index, rows
    for index in range(stacker.schema.count):
        rows = column.rows if stacker.is_concat else 1
        if column.filled + rows > column.capacity:
            if column.is_out:
                return False
            if stacker.is_concat and stacker.count == 0:
                rows = guess_rows(stacker, rows)
            grow_column(stacker, index, rows)
        column += 1
    return True


cdef Py_ssize_t guess_rows(Stacker stacker, Py_ssize_t first) except -1:
    """How many rows to expect in a column of `concat` whose first item has `first`."""
    cdef Py_ssize_t items = stacker.expected or last_counts.get(stacker.schema.row_size, 1)
    cdef Py_ssize_t affordable = 2**28 // (first * stacker.schema.row_size + 1)
    return first * max(1, min(items, affordable))


cdef int remember_count(Stacker stacker) except -1:
    if len(last_counts) >= REMEMBERED_COUNTS:
        last_counts.clear()
    last_counts[stacker.schema.row_size] = stacker.count
    return 0


cdef inline int append_leaves(Stacker stacker) except -1:
    cdef Column* column = <Column*>stacker.columns.data
    cdef Py_ssize_t* ends = NULL
    cdef Py_ssize_t index
    if stacker.is_concat and stacker.schema.count:
        ends = <Py_ssize_t*>extend(&stacker.ends, stacker.schema.count * sizeof(Py_ssize_t))
    for index in range(stacker.schema.count):
        if column.array != NULL:
            append_rows(column, PyArray_BYTES(<PyArrayObject*>column.array), column.rows)
        elif column.rows:
            append_rows(column, <const char*>column.number, 1)
        else:  # It has a gap here, and this row of it is never read.
            column.filled += 1
        if ends != NULL:
            ends[index] = column.filled
        column += 1
    return 0


cdef int keep_gaps(Stacker stacker) except -1:
    if stacker.gaps is None:
        stacker.gaps = {}
    for part, key, item in stacker.new_gaps:
        if part not in stacker.gaps:
            stacker.gaps[part] = {}
        by_key = <dict>stacker.gaps[part]
        if key not in by_key:
            by_key[key] = {}
        (<dict>by_key[key])[stacker.count] = item
    return 0


cdef object columns_of(Stacker stacker):
    trim(stacker)
    cdef Py_ssize_t* ends = <Py_ssize_t*>stacker.ends.data
    cdef Py_ssize_t index, size = stacker.ends.size // sizeof(Py_ssize_t)
    return python_columns.Columns(
        stacker.arrays, stacker.count, None if stacker.is_concat else stacker.axis,
        stacker.gaps or {},
        [ends[index] for index in range(size)],
    )


cdef object build(Stacker stacker, Part part):
    """The result for `part`, around its columns."""
    if part.form == A_TENSOR:
        return tensor_over(stacker.arrays[part.column])
    if part.column >= 0:
        return stacker.arrays[part.column]
    if part.form == A_NONE:
        return None if stacker.is_concat else np.empty(stacker.count, object)
    cdef dict contents = {}
    cdef Py_ssize_t index
    gaps = () if stacker.gaps is None else stacker.gaps.get(part, ())
    for index in range(len(part.keys)):
        key = part.keys[index]
        contents[key] = None if gaps and key in gaps else build(stacker, part.children[index])
    for key in gaps:
        contents[key] = columns_of(stacker).with_gaps(part, key)
    if part.form == A_DICT:
        return contents
    parts = list(contents.values())
    return part.cls(parts) if part.node is None else part.node.build(parts)


cdef Buffer message_at(Stacker stacker, Py_ssize_t row):
    """The message of a row that was added by its layout, made again from the columns."""
    cdef Layout layout = stacker.layout
    cdef bytes head = <bytes>stacker.heads[row]
    cdef Buffer message = private_buffer(len(head) + layout.body_size)
    memcpy(message.data, PyBytes_AsString(head), len(head))
    (<Preamble*>message.data).sender = (<Origin*>stacker.senders.data)[row]
    cdef char* body = <char*>memset(message.data + len(head), 0, layout.body_size)
    store(body + layout.body_size - END_OF_STREAM, END_MARK)
    cdef const char* fixed = layout.fixed_bytes
    cdef Span* span = <Span*>layout.fixed_spans.data
    for _ in range(layout.fixed_spans.size // sizeof(Span)):
        memcpy(body + span.offset, fixed, span.size)
        fixed, span = fixed + span.size, span + 1
    cdef Field* field = <Field*>layout.schema.fields.data
    cdef Column* column = <Column*>stacker.columns.data
    for _ in range(layout.schema.count):
        copy_runs(body + field.offset, column.run_size, column.data + row * column.run_size,
                  column.capacity * column.run_size, column.runs, column.run_size)
        field, column = field + 1, column + 1
    return message
