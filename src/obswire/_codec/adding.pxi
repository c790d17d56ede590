# How a Stacker takes its first item, makes room, and adds values.

cdef enum:
    REMEMBERED_COUNTS = 256

cdef object lent_class = Lent
cdef dict last_counts = {}  # For each size of row, how many items the last iterator gave.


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
    if not stacker.is_concat:  # There, the first rows will show how much room to make.
        make_first_room(stacker, last_counts.get(schema.row_size, 0))
    return True


cdef bint begin_like(Stacker stacker, const Preamble* head, uint64_t size) except -1:
    """Set up the columns for messages like this one."""
    stacker.layout, stacker.heads, stacker.gaps = layout_of(head, size), [], None
    if stacker.layout is None or not begin(stacker, stacker.layout.schema):
        return False
    make_first_room(stacker, stacker.schema.last_count)
    return True


cdef bint change_model(Stacker stacker, const Preamble* head, uint64_t size) except -1:
    """Lay the columns out for this second message, if the first had optional keys that it lacks.

    The first is then the unusual one, as at the end of an episode, and the rest need no decoding.
    """
    if stacker.layout is None or stacker.out is not None or not may_have_layout(head, size):
        return False
    if head.signature_size >= len(stacker.layout.signature):
        return False
    cdef Buffer first = message_at(stacker, 0)
    stacker.count = 0
    if begin_like(stacker, head, size) and append_value(stacker, decode(first), first):
        return True
    stacker.add_laid_out(first.data, first.size, None)
    return False


cdef inline bint add_unread(Stacker stacker, item) except -1:
    """Add a batch by its layout, unless its value was read, and so may have been changed."""
    if stacker.out is not None or not isinstance(item, BatchBase):
        return False
    cdef Buffer memory = (<BatchBase>item).checked()
    memory.check_readable()
    return (<BatchBase>item).unpacked is UNREAD and stacker.add_laid_out(
        memory.data, memory.size, memory
    )


cdef inline bint append_value(Stacker stacker, value, message) except -1:
    try:
        if not match(stacker, stacker.schema.root, value, stacker.optional):
            return False
        if not make_room(stacker):
            return False
        if stacker.new_gaps is not None:
            keep_gaps(stacker)
        if message is not None:
            stacker.heads.append(message)
        append_leaves(stacker)
    finally:
        forget_leaves(stacker)
    stacker.count += 1
    return True


cdef bint add_up(Stacker stacker, items) except -1:
    """Make room for the rows of all `items`. False if some need the general path.

    If they seem to be small, a guess will do, since growing costs less than looking at all.
    """
    cdef Column* column
    cdef Py_ssize_t index, number, size = 0
    for number, item in enumerate(items):
        value = value_of(item)
        if stacker.schema is None and not begin_with(stacker, value, False):
            return False
        column = <Column*>stacker.columns.data
        try:
            if not match(stacker, stacker.schema.root, value, None):
                return False
            for index in range(stacker.schema.count):
                size += column[index].rows * column[index].run_size
            if number == 0 and 0 < size < PUT_OFF_FROM:
                return True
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
            append_rows(stacker, column, PyArray_BYTES(<PyArrayObject*>column.array), column.rows,
                        column.array)
        elif column.rows:
            append_rows(stacker, column, <const char*>column.number, 1, NULL)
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
