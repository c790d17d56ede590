# The memory of a Stacker's columns: making it, growing it, and copying rows in.

cdef enum:
    FIRST_ROOM = 64 * 1024  # The columns start with about this many bytes, if the limit allows.
    GROWTH = 8
    DOUBLING_FROM = 16 * 1024 * 1024  # A larger column only doubles, to ask for little too much.
    # Touching new pages costs more than a copy, and malloc gives large blocks back to the system.
    # So a column of this many bytes comes from Arrow's pool, which uses them again.
    POOLED_FROM = 128 * 1024


cdef bint begin(Stacker stacker, Schema schema) except -1:
    """Set up a column for each field. False if the axis or `out` does not suit them."""
    cdef Field* field = <Field*>schema.fields.data
    cdef Column* column
    cdef Py_ssize_t axis, wanted = stacker.axis
    stacker.columns.size = stacker.room = 0
    for _ in range(schema.count):
        if field.ndim and not -field.ndim - 1 <= wanted <= field.ndim:
            return False
        column = <Column*>memset(extend(&stacker.columns, sizeof(Column)), 0, sizeof(Column))
        column.axis = <int>(wanted + (wanted < 0) * (field.ndim + 1)) if field.ndim else 0
        column.runs, column.run_size = 1, dtype_size(<object>field.dtype)
        for axis in range(field.ndim):
            if axis < column.axis:
                column.runs *= field.shape[axis]
            else:
                column.run_size *= field.shape[axis]
        field += 1
    stacker.schema, stacker.arrays, stacker.is_direct = schema, [None] * schema.count, True
    return stacker.out is None or bind(stacker)


cdef bint bind(Stacker stacker) except -1:
    """Use the leaves of `out` as columns. One of another dtype or stride is filled last."""
    targets = python_columns.targets_in(stacker.out, stacker.schema.root)
    if targets is None:
        return False
    cdef Field* field = <Field*>stacker.schema.fields.data
    cdef Column* column = <Column*>stacker.columns.data
    cdef Py_ssize_t index, rows, limit = stacker.limit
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
            stacker.arrays[index] = array
        else:
            stacker.is_direct = False
        field, column = field + 1, column + 1
    stacker.targets = targets
    if not stacker.is_concat:
        stacker.limit = limit
    return True


cdef int stage(Stacker stacker, Py_ssize_t capacity) except -1:
    """Start in plain memory. For a few small rows, a copy is quicker than resizing arrays."""
    stacker.staging.size = 0
    cdef char* room = extend(&stacker.staging, capacity * stacker.schema.row_size + 1)
    cdef Column* column = <Column*>stacker.columns.data
    for _ in range(stacker.schema.count):
        if not column.is_out:
            column.data, column.capacity = room, capacity
            room += column.runs * capacity * column.run_size
        column += 1
    return 0


cdef int make_first_room(Stacker stacker, Py_ssize_t last_count) except -1:
    """Make room for the rows to expect. The last stack like this one had `last_count`."""
    cdef Py_ssize_t index, room = <Py_ssize_t>(FIRST_ROOM // (stacker.schema.row_size + 1))
    if not stacker.expected and last_count < min(stacker.limit, room):
        return stage(stacker, min(stacker.limit, room))
    # Room that is never touched costs next to nothing, and growing costs a copy.
    room = stacker.expected or max(last_count + last_count // 2, 1)
    for index in range(stacker.schema.count):
        resize(stacker, index, min(stacker.limit, room))
    return 0


cdef int grow_column(Stacker stacker, Py_ssize_t index, Py_ssize_t rows) except -1:
    """Make room for `rows` more."""
    cdef Column* column = <Column*>stacker.columns.data + index
    cdef bint is_large = column.filled * column.runs * column.run_size >= DOUBLING_FROM
    cdef Py_ssize_t factor = 1 if is_large else GROWTH - 1
    cdef Py_ssize_t capacity = column.filled + max(rows, column.filled * factor)
    return resize(stacker, index, capacity if stacker.is_concat else min(stacker.limit, capacity))


cdef int make_room_for_message(Stacker stacker) except -1:
    cdef Column* column = <Column*>stacker.columns.data
    cdef Py_ssize_t index, room = stacker.limit
    for index in range(stacker.schema.count):
        if column[index].filled == column[index].capacity:
            grow_column(stacker, index, 1)
        room = min(room, column[index].capacity)
    stacker.room = room
    return 0


cdef int resize(Stacker stacker, Py_ssize_t index, Py_ssize_t capacity) except -1:
    """Make a column of our own an array of exactly `capacity` rows."""
    cdef npy_intp[<int>FIELD_DIMENSION_LIMIT] shape
    cdef Field* field = <Field*>stacker.schema.fields.data + index
    cdef Column* column = <Column*>stacker.columns.data + index
    array = stacker.arrays[index]
    if column.is_out or (array is not None and column.capacity == capacity):
        return 0
    if stacker.copies.size:
        make_copies(stacker)
    stacker.room = 0
    cdef uint64_t size = capacity * field.size
    cdef bint is_pooled = size >= POOLED_FROM
    column_shape(shape, field, column.axis, capacity)
    if is_pooled and column.runs == 1 and capacity < column.capacity <= 2 * capacity and (
        array is not None
    ):
        array = array[:capacity]
    else:
        memory = pooled_buffer(size) if is_pooled else None
        array = array_over((<Buffer>memory).data if is_pooled else NULL, <object>field.dtype,
                           field.ndim + 1, shape, True)
        if is_pooled:
            set_base(array, <PyObject*>memory)
        if column.filled:
            copy_runs(PyArray_BYTES(<PyArrayObject*>array), capacity * column.run_size,
                      column.data, column.capacity * column.run_size,
                      column.runs, column.filled * column.run_size)
    stacker.arrays[index] = array
    column.data, column.capacity = PyArray_BYTES(<PyArrayObject*>array), capacity
    return 0


cdef int trim(Stacker stacker) except -1:
    """Make each column of our own an array of the rows that it has."""
    cdef Py_ssize_t index
    for index in range(stacker.schema.count):
        resize(stacker, index, (<Column*>stacker.columns.data)[index].filled)
    return 0


cdef inline int append_rows(Stacker stacker, Column* column, const char* source, Py_ssize_t rows,
                            PyObject* owner) except -1:
    """`owner` keeps `source` alive."""
    cdef char* target = column.data + column.filled * column.run_size
    cdef Py_ssize_t size = rows * column.run_size
    if size >= PUT_OFF_FROM and column.runs == 1 and stacker.sources is not None:
        put_off(stacker, target, source, size, <object>owner)
    else:
        copy_runs(target, column.capacity * column.run_size, source, column.run_size,
                  column.runs, size)
    column.filled += rows
    return 0


cdef void forget_leaves(Stacker stacker) noexcept:
    """Let go of the leaves that the columns were shown."""
    cdef Column* column = <Column*>stacker.columns.data
    for _ in range(stacker.columns.size // sizeof(Column)):
        Py_DecRef(column.array)
        column.array, column.rows = NULL, 0
        column += 1
    stacker.new_gaps = None


cdef inline void column_shape(npy_intp* shape, Field* field, int axis, Py_ssize_t rows) noexcept:
    cdef int at
    for at in range(field.ndim):
        shape[at + (at >= axis)] = field.shape[at]
    shape[axis] = rows


cdef inline void copy_runs(char* target, Py_ssize_t target_stride, const char* source,
                           Py_ssize_t source_stride, Py_ssize_t runs, Py_ssize_t size) noexcept:
    """The source may be a view of `out`, so the two may overlap."""
    cdef Py_ssize_t run
    if runs == 1 and 0 < size < PUT_OFF_FROM:
        memmove(target, source, size)
    elif runs == 1 and size and (source + size <= target or target + size <= source):
        copy_bytes(target, source, size, 0)
    elif runs * size >= UNLOCKED_COPY_FROM:
        with nogil:
            for run in range(runs):
                memmove(target + run * target_stride, source + run * source_stride, size)
    elif size:
        for run in range(runs):
            memmove(target + run * target_stride, source + run * source_stride, size)
