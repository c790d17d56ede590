# Stacking messages: their numbers are copied straight into columns, with no object for each.

cdef enum:
    FIRST_ROOM = 64 * 1024  # The columns start with about this many bytes, if the limit allows.
    GROWTH = 8


@cython.final
cdef class Stacker:
    """Does `ow.stack` for up to `limit` messages of one layout. It is for one thread at a time.

        stacker = Stacker(256)
        for message in messages:
            if not stacker.add_buffer(message):
                ...  # Go on in `ow.stack`, from `stacker.messages()`.
        columns = stacker.result()
    """

    def __init__(self, Py_ssize_t limit, Py_ssize_t axis=0, out=None):
        self.limit, self.axis, self.out = limit, axis, out

    def __dealloc__(self):
        PyMem_Free(self.columns.data)
        PyMem_Free(self.senders.data)
        PyMem_Free(self.staging.data)

    cdef bint add(self, const char* message, uint64_t size) except -1:
        """Copy a message in. False, with nothing changed, if it needs the general path."""
        cdef const Preamble* head = <const Preamble*>message
        if self.count >= self.limit or not may_have_layout(head, size):
            return False
        if self.count == 0:
            if not self.begin(head, size):
                return False
        elif not self.layout.matches(head, size):
            return False
        cdef bytes head_copy = self.layout.head_like(head)
        if len(head_copy) != head.table_offset:
            return False
        if self.count >= self.capacity:
            self.resize(min(self.limit, GROWTH * self.count))

        cdef Field* field = <Field*>self.layout.fields.data
        cdef Column* column = <Column*>self.columns.data
        for _ in range(len(self.arrays)):
            copy_runs(column.data + self.count * column.run_size, column.capacity * column.run_size,
                      message + head.table_offset + field.span.offset, column.run_size,
                      column.runs, column.run_size)
            field, column = field + 1, column + 1
        self.senders.size = self.count * sizeof(Origin)
        memcpy(extend(&self.senders, sizeof(Origin)), &head.sender, sizeof(Origin))
        self.heads.append(head_copy)
        self.count += 1
        return True

    def add_buffer(self, Buffer message not None):
        """Copy a message in. False, with nothing changed, if it needs the general path."""
        message.check_readable()
        return message.data != NULL and self.add(message.data, message.size)

    cdef bint begin(self, const Preamble* head, uint64_t size) except -1:
        """Set up the columns for messages like this first one."""
        cdef Layout layout = layout_of(head, size)
        if layout is None:
            return False
        cdef Py_ssize_t count = layout.fields.size // sizeof(Field)
        cdef Field* field = <Field*>layout.fields.data
        cdef Column* column
        cdef int axis
        self.columns.size = 0
        for _ in range(count):
            if field.ndim and not -field.ndim - 1 <= self.axis <= field.ndim:
                return False
            column = <Column*>extend(&self.columns, sizeof(Column))
            column.axis = <int>(self.axis + (self.axis < 0) * (field.ndim + 1)) if field.ndim else 0
            column.data, column.capacity, column.is_out = NULL, 0, False
            column.runs, column.run_size = 1, dtype_size(<object>field.dtype)
            for axis in range(field.ndim):
                if axis < column.axis:
                    column.runs *= field.shape[axis]
                else:
                    column.run_size *= field.shape[axis]
            field += 1
        cdef list arrays = [None] * count
        if self.out is not None and not self.bind(layout, arrays):
            return False
        self.layout, self.arrays, self.heads = layout, arrays, []
        # Room that is never touched costs next to nothing, and growing costs a copy.
        cdef Py_ssize_t room = min(self.limit, <Py_ssize_t>(FIRST_ROOM // (layout.row_size + 1)))
        if layout.last_count < room:
            self.stage(room)
        else:
            self.resize(min(self.limit, max(2 * layout.last_count, 1)))
        return True

    cdef bint bind(self, Layout layout, list arrays) except -1:
        """Use the leaves of `out` as columns. One of another dtype or stride is filled last."""
        targets = python_columns.targets_in(self.out, layout.recipe)
        if targets is None:
            return False
        cdef Field* field = <Field*>layout.fields.data
        cdef Column* column = <Column*>self.columns.data
        cdef Py_ssize_t index, rows, limit = self.limit
        cdef npy_intp[<int>FIELD_DIMENSION_LIMIT] shape
        cdef PyArrayObject* target
        for index, array in enumerate(targets):
            target = <PyArrayObject*>array
            if PyArray_NDIM(target) != field.ndim + 1:
                return False
            rows = PyArray_DIMS(target)[column.axis]
            column_shape(shape, field, column.axis, rows)
            if rows == 0 or memcmp(shape, PyArray_DIMS(target), (field.ndim + 1) * sizeof(rows)):
                return False
            limit = min(limit, rows)
            if PyArray_IS_C_CONTIGUOUS(target) and array.dtype == <object>field.dtype:
                column.data, column.capacity, column.is_out = PyArray_BYTES(target), rows, True
                arrays[index] = array
            field, column = field + 1, column + 1
        self.limit, self.targets = limit, targets
        return True

    cdef int stage(self, Py_ssize_t capacity) except -1:
        """Start in plain memory. For a few small rows, a copy is quicker than resizing arrays."""
        self.staging.size = 0
        cdef char* room = extend(&self.staging, capacity * self.layout.row_size + 1)
        cdef Column* column = <Column*>self.columns.data
        for _ in range(len(self.arrays)):
            if not column.is_out:
                column.data, column.capacity = room, capacity
                room += column.runs * capacity * column.run_size
            column += 1
        self.capacity = capacity
        return 0

    cdef int resize(self, Py_ssize_t capacity) except -1:
        """Make every column of our own an array of exactly `capacity` rows."""
        cdef npy_intp[<int>FIELD_DIMENSION_LIMIT] shape
        cdef PyArray_Dims dimensions
        cdef Field* field
        cdef Column* column
        cdef Py_ssize_t index
        self.capacity = min(self.capacity, capacity)  # This stays true if an allocation fails.
        for index in range(len(self.arrays)):
            field = <Field*>self.layout.fields.data + index
            column = <Column*>self.columns.data + index
            array = self.arrays[index]
            if column.is_out or (array is not None and column.capacity == capacity):
                continue
            column_shape(shape, field, column.axis, capacity)
            if array is not None and capacity < column.capacity and column.runs == 1:
                dimensions.ptr, dimensions.len = &shape[0], field.ndim + 1
                PyArray_Resize(<PyArrayObject*>array, &dimensions, False, NPY_CORDER)
            else:
                array = array_over(NULL, <object>field.dtype, field.ndim + 1, shape, True)
                if self.count:
                    copy_runs(PyArray_BYTES(<PyArrayObject*>array), capacity * column.run_size,
                              column.data, column.capacity * column.run_size,
                              column.runs, self.count * column.run_size)
                self.arrays[index] = array
            column.data, column.capacity = PyArray_BYTES(<PyArrayObject*>array), capacity
        self.capacity = capacity
        return 0

    cpdef object result(self):
        """What `ow.stack` gives for the messages. No more can be added after this."""
        if self.count == 0:
            return stack([], axis=self.axis, out=self.out)
        self.limit = self.layout.last_count = self.count
        self.resize(self.count)
        if self.out is None:
            return build(self, self.layout.recipe)
        if python_columns.fill(self.targets, self.arrays, self.axis):
            return python_columns.first_rows(self.out, self.count, self.axis)
        return stack([decode(message) for message in self.messages()], axis=self.axis, out=self.out)

    cpdef list messages(self):
        """The messages that were added, as they were, in private memory."""
        cdef list messages = []
        cdef Buffer message
        cdef Py_ssize_t row, head_size
        cdef char* body
        cdef const char* fixed
        cdef Span* span
        cdef Field* field
        cdef Column* column
        for row in range(self.count):
            head = <bytes>self.heads[row]
            head_size = len(head)
            message = private_buffer(head_size + self.layout.body_size)
            memcpy(message.data, PyBytes_AsString(head), head_size)
            (<Preamble*>message.data).sender = (<Origin*>self.senders.data)[row]
            body = <char*>memset(message.data + head_size, 0, self.layout.body_size)
            store(body + self.layout.body_size - END_OF_STREAM, END_MARK)
            fixed, span = self.layout.fixed_bytes, <Span*>self.layout.fixed_spans.data
            for _ in range(self.layout.fixed_spans.size // sizeof(Span)):
                memcpy(body + span.offset, fixed, span.size)
                fixed, span = fixed + span.size, span + 1
            field, column = <Field*>self.layout.fields.data, <Column*>self.columns.data
            for _ in range(len(self.arrays)):
                copy_runs(body + field.span.offset, column.run_size,
                          column.data + row * column.run_size, column.capacity * column.run_size,
                          column.runs, column.run_size)
                field, column = field + 1, column + 1
            messages.append(message)
        return messages


cdef Stacker new_stacker(Py_ssize_t limit, Py_ssize_t axis, out):
    cdef Stacker stacker = Stacker.__new__(Stacker)
    stacker.limit, stacker.axis, stacker.out = limit, axis, out
    return stacker


cdef inline void column_shape(npy_intp* shape, Field* field, int axis, Py_ssize_t rows) noexcept:
    cdef int at
    for at in range(field.ndim):
        shape[at + (at >= axis)] = field.shape[at]
    shape[axis] = rows


cdef inline void copy_runs(char* target, Py_ssize_t target_stride, const char* source,
                           Py_ssize_t source_stride, Py_ssize_t runs, Py_ssize_t size) noexcept:
    cdef Py_ssize_t run
    if runs == 1:
        copy_unaligned(target, source, size)
    elif runs * size >= UNLOCKED_COPY_FROM:
        with nogil:
            for run in range(runs):
                memcpy(target + run * target_stride, source + run * source_stride, size)
    elif size:
        for run in range(runs):
            memcpy(target + run * target_stride, source + run * source_stride, size)


cdef object build(Stacker stacker, recipe):
    """The value that `recipe` describes, around the columns. columns.py explains recipes."""
    cdef Py_ssize_t index
    if is_exactly(recipe, PyLong_Type):
        index = recipe
        if (<Field*>stacker.layout.fields.data)[index].is_tensor:
            return tensor_over(stacker.arrays[index])
        return stacker.arrays[index]
    if recipe is None:
        return np.empty(stacker.count, object)
    node, keys, children = <tuple>recipe
    if keys is None:
        return node.build([build(stacker, child) for child in <list>children])
    cdef dict mapping = {}
    for index in range(len(<list>children)):
        mapping[(<tuple>keys)[index]] = build(stacker, (<list>children)[index])
    return mapping
