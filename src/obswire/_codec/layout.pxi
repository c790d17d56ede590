# Layouts: where the numbers lie in all messages of one signature and one set of shapes.

cdef enum:
    LAYOUT_LIMIT = 64
    HEAD_LIMIT = 256

cdef list layouts = []  # The one that was used last comes first.
cdef set unstackable = set()  # The hashes of the signatures that have no layout.


@cython.final
cdef class Layout:
    """Where the fields of a schema lie in a message's body, and the fixed bytes between them."""

    def __dealloc__(self):
        PyMem_Free(self.fixed_spans.data)

    cdef bint matches(self, const Preamble* head, uint64_t size) noexcept:
        if (size - head.table_offset != self.body_size or head.signature_size != len(self.signature)
                or memcmp(head + 1, PyBytes_AsString(self.signature), head.signature_size) != 0):
            return False
        cdef const char* body = <const char*>head + head.table_offset
        cdef const char* expected = PyBytes_AsString(self.fixed_bytes)
        cdef const Span* span = <const Span*>self.fixed_spans.data
        for _ in range(self.fixed_spans.size // sizeof(Span)):
            if memcmp(body + span.offset, expected, span.size) != 0:
                return False
            expected += span.size
            span += 1
        return True

    cdef bytes head_like(self, const Preamble* head):
        """A copy of the head of a message that matches, apart from its sender.

        Two senders may pickle a class differently, or use different versions of pyarrow. The
        fingerprint tells their heads apart, so that each is copied only once.
        """
        cdef uint64_t fingerprint
        memcpy(&fingerprint, <const char*>(head + 1) + head.signature_size, FINGERPRINT_SIZE)
        if self.last_head is not None and fingerprint == self.last_fingerprint:
            return self.last_head
        cdef bytes copy = self.heads.get(fingerprint)
        if copy is None:
            if len(self.heads) >= HEAD_LIMIT:
                self.heads.clear()
            copy = PyBytes_FromStringAndSize(<const char*>head, head.table_offset)
            self.heads[fingerprint] = copy
        self.last_head, self.last_fingerprint = copy, fingerprint
        return copy


cdef inline bint may_have_layout(const Preamble* head, uint64_t size) noexcept:
    return (size >= sizeof(Preamble) + END_OF_STREAM and head.magic == MAGIC
            and head.version == WIRE_VERSION and head.flags <= HAS_REPEATS and is_sound(head, size))


cdef Layout layout_of(const Preamble* head, uint64_t size):
    """None if the message holds anything but numbers, arrays, tensors and None."""
    cdef Layout layout
    cdef Kind kind
    cdef Py_ssize_t index
    for index in range(len(layouts)):
        layout = <Layout>layouts[index]
        if layout.matches(head, size):
            if index:
                layouts[0], layouts[index] = layout, layouts[0]
            for kind in layout.kinds:
                if not kind.is_current():
                    layouts.clear()
                    return new_layout(head, size)
            return layout
    return new_layout(head, size)


cdef Layout new_layout(const Preamble* head, uint64_t size):
    signature = PyBytes_FromStringAndSize(<const char*>(head + 1), head.signature_size)
    if hash(signature) in unstackable:
        return None
    # The survey looks at a copy, since an error could keep its views for longer than the message.
    cdef Buffer copy = private_buffer(size)
    copy_bytes(copy.data, <const char*>head, size, 0)
    try:
        value, slot = decode(copy), decode_slot(copy)
    except Exception:  # The general path meets the same error, and reports it.
        return None
    body = np.frombuffer(copy, np.uint8)[head.table_offset:]
    cdef Schema schema = schema_of(value, False)
    survey = python_columns.Survey(body)
    if schema is None or schema.has_texts or not survey.run(schema.root, slot):
        if len(unstackable) >= PLAN_COUNT_LIMIT:
            unstackable.clear()
        unstackable.add(hash(signature))
        return None

    cdef Layout layout = Layout.__new__(Layout)
    layout.signature, layout.body_size, layout.heads = signature, len(body), {}
    layout.schema, layout.kinds = schema, [Kind(cls) for cls in survey.classes]
    cdef Py_ssize_t index
    for index in range(schema.count):
        (<Field*>schema.fields.data)[index].offset = survey.spans[index][0]
    fixed = survey.fixed_stretches(head.table_size)
    for start, stop in fixed:
        (<Span*>extend(&layout.fixed_spans, sizeof(Span)))[0] = Span(start, stop - start)
    layout.fixed_bytes = b"".join([body[start:stop].tobytes() for start, stop in fixed])
    layouts.insert(0, layout)
    del layouts[LAYOUT_LIMIT:]
    return layout
