# What a Stacker makes from its columns: its result, or its items again.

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
    cdef dict gaps = None if stacker.gaps is None else stacker.gaps.get(part)
    for index in range(PyTuple_Size(part.keys)):
        key = <object>PyTuple_GetItem(part.keys, index)
        child = <Part>PyTuple_GetItem(part.children, index)
        contents[key] = None if gaps is not None and key in gaps else build(stacker, child)
    if gaps is not None:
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
