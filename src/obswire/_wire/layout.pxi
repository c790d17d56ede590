# Layouts: where the numbers lie in all messages of one schema and one set of lengths. By one, a
# message is stacked without being decoded.

cdef enum:
    LAYOUTS_PER_SCHEMA = 16


@cython.final
cdef class Layout:
    """The `spec` of such a message's value, with each leaf's offset in the message's body.

    The rest of the body is padding, or the `fixed_bytes` that all these messages have at their
    `fixed_spans`: the leaves' lengths, and keys that are no short strings.
    """

    def __dealloc__(self):
        PyMem_Free(self.fixed_spans.data)

    cdef inline bint matches(self, const Preamble* head, uint64_t size) noexcept:
        """The caller has compared the signature."""
        if size - head.table_offset != self.body_size:
            return False
        cdef const char* body = <const char*>head + head.table_offset
        cdef const char* expected = PyBytes_AS_STRING(self.fixed_bytes)
        cdef const Span* span = <const Span*>self.fixed_spans.data
        for _ in range(self.fixed_spans.size // sizeof(Span)):
            if memcmp(body + span.offset, expected, span.size) != 0:
                return False
            expected += span.size
            span += 1
        return True

    cdef Buffer blank_message(self):
        """Such a message with zeros for its leaves."""
        cdef Buffer message = private_buffer(len(self.head) + self.body_size)
        memcpy(message.data, PyBytes_AS_STRING(self.head), len(self.head))
        cdef char* body = <char*>memset(message.data + len(self.head), 0, self.body_size)
        store(body + self.body_size - END_OF_STREAM, END_MARK)
        cdef const char* fixed = self.fixed_bytes
        cdef Span* span = <Span*>self.fixed_spans.data
        for _ in range(self.fixed_spans.size // sizeof(Span)):
            memcpy(body + span.offset, fixed, span.size)
            fixed, span = fixed + span.size, span + 1
        return message


cdef Layout layout_of(const char* message, uint64_t size):
    """None if the message holds anything but numbers, arrays, tensors and None, or is damaged."""
    cdef const Preamble* head = <const Preamble*>message
    if not (size >= sizeof(Preamble) + END_OF_STREAM and head.magic == MAGIC
            and head.version == WIRE_VERSION and head.flags <= HAS_REPEATS
            and is_sound(head, size)):
        return None
    cdef Schema schema
    cdef Layout layout
    try:
        schema = schema_for(<const char*>(head + 1), head.signature_size)
    except ValueError:
        return None
    if schema.layouts is None:
        return None
    for layout in schema.layouts:
        if layout.matches(head, size) and are_current(layout.kinds):
            return layout
    layout = new_layout(schema, head, size)
    if layout is not None:
        schema.layouts = [layout, *(schema.layouts or ())][:LAYOUTS_PER_SCHEMA]
    return layout


cdef inline bint are_current(list kinds) except -1:
    for kind in kinds:
        if not (<ClassInfo>kind).is_current():
            return False
    return True


cdef Layout new_layout(Schema schema, const Preamble* head, uint64_t size):
    """In a slot every number is a view, and so shows where it lies."""
    # This reads a copy, since an error could keep the views for longer than the message lasts.
    cdef Buffer copy = private_buffer(size)
    copy_bytes(copy.data, <const char*>head, size, 0)
    cdef const char* body = copy.data + head.table_offset
    cdef Layout layout = Layout.__new__(Layout)
    layout.body_size, layout.kinds = size - head.table_offset, []
    cdef uint64_t end = layout.body_size - END_OF_STREAM
    taken = [(head.table_size, padded(head.table_size, ALIGNMENT)), (end, end)]
    try:
        layout.spec, slot = spec_of(decode(copy)), decode_slot(copy)
    except Exception:  # Decoding the message itself meets the same error, and reports it.
        return None
    if not locate(layout, layout.spec, slot, body, head.table_size, taken):
        schema.layouts = None
        return None
    fixed, at = [], 0
    for start, stop in sorted(taken):
        if start > at:
            (<Span*>extend(&layout.fixed_spans, sizeof(Span)))[0] = Span(at, start - at)
            fixed.append(PyBytes_FromStringAndSize(body + <uint64_t>at, start - at))
        at = max(at, stop)
    layout.fixed_bytes = b"".join(fixed)
    layout.head = PyBytes_FromStringAndSize(copy.data, head.table_offset)
    return layout


cdef bint locate(Layout layout, TreeSpec spec, view, const char* body, uint64_t table_size,
                 list taken) except -1:
    """Set the offsets in `spec`, and add each leaf's span to `taken`. False if one has none."""
    cdef Py_ssize_t index
    if spec.children is not None:
        if spec.tag == CONTAINER:
            layout.kinds.append(ClassInfo(spec.cls))
        opened = None if spec.cls is Sequences else spec.open(view)
        return opened is not None and all([
            locate(layout, spec.children[index], child_in(opened, spec, index), body, table_size,
                   taken)
            for index in range(len(spec.children))
        ])
    if spec.dtype is None or not is_exactly(view, PyArray_Type):
        return spec.tag == NONE
    spec.offset = PyArray_BYTES(<PyArrayObject*>view) - body
    cdef uint64_t unit = 8 if spec.offset < table_size else ALIGNMENT
    taken.append((spec.offset, spec.offset + padded(size_bytes(spec), unit)))
    return spec.offset + size_bytes(spec) <= layout.body_size and spec.offset <= layout.body_size
