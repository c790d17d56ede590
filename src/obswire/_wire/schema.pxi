# Schemas: what all messages of one signature have in common. Each is made once, and cached.

cdef enum:
    SCHEMA_COUNT_LIMIT = 1024
    SCHEMA_BYTES_LIMIT = 32 * 1024 * 1024
    SPEC_BYTES_PER_SIGNATURE_BYTE = 16  # An estimate, for that limit.
    RECENT_SCHEMA_COUNT = 64
    # Arrow's metadata takes over 100 bytes for a column, so only so many scalars get one.
    SCALAR_COLUMN_LIMIT = 1024
    NAME_LIMIT = 200
    READ_ALONE_UP_TO = 512  # With a longer signature, skipping the rest for each key is too slow.

cdef dict schemas = {}
cdef list recent_schemas = [None] * RECENT_SCHEMA_COUNT  # By the size of their signatures.
cdef size_t schema_bytes = 0


@cython.final
@cython.no_gc
cdef class Schema:
    """A signature and its `TreeSpec`. A sender adds the head, and stacking adds layouts."""

    cdef inline bint fits(self, const char* signature, size_t size) noexcept:
        return size == self.signature_size and memcmp(signature, self.signature, size) == 0

    cdef int make_head(self, uint16_t flags, dict kinds) except -1:
        """Make the bytes that come before the table. `kinds` has the classes, by identity."""
        global schema_bytes
        cdef ArrowColumns columns = ArrowColumns(kinds)
        columns.visit(self.spec)
        if flags & HAS_POOL:
            columns.add("texts", "bytes", None, (), 16)
        if flags & HAS_PICKLE:
            for name, form, dtype in header.PICKLE_COLUMNS:
                columns.add(name, form, dtype, (), 16)
        definitions = classes.joined({key: (<ClassInfo>kinds[key]).definition for key in kinds})
        made = header.head(columns.found, self.key, definitions, WIRE_VERSION)
        if self.head != NULL:  # Another thread was quicker, and may be using its head.
            return 0
        head_owner, self.body_size_at, patches_owner = self.head_owners = made
        cdef Preamble* head = <Preamble*><char*><bytearray>head_owner
        head.magic, head.version, head.flags = MAGIC, WIRE_VERSION, flags
        head.signature_size, head.table_size = <uint32_t>self.signature_size, columns.table_size
        head.table_offset = <uint32_t>len(head_owner)
        self.head, self.patches = head, <const Patch*>PyBytes_AS_STRING(patches_owner)
        schema_bytes += head.table_offset
        return 0


cdef inline Schema schema_for(const char* signature, size_t size):
    cdef PyObject* recent = PyList_GET_ITEM(recent_schemas, size % RECENT_SCHEMA_COUNT)
    if recent != <PyObject*>None and (<Schema>recent).fits(signature, size):
        return <Schema>recent
    return look_up_schema(PyBytes_FromStringAndSize(signature, size))


cdef Schema look_up_schema(bytes key):
    global schema_bytes
    cdef Schema schema = schemas.get(key)
    cdef Cursor signature
    if schema is None:
        schema = Schema.__new__(Schema)
        schema.key, schema.signature, schema.signature_size = key, PyBytes_AS_STRING(key), len(key)
        signature = Cursor(schema.signature, schema.signature + schema.signature_size)
        schema.spec, schema.layouts = parse(&signature, 0), []
        check_all_read(&signature)
        schema.positions = positions_in(schema.spec) if len(key) <= READ_ALONE_UP_TO else None
        if len(schemas) >= SCHEMA_COUNT_LIMIT or schema_bytes >= SCHEMA_BYTES_LIMIT:
            schemas.clear()  # Those still in use come back one by one.
            recent_schemas[:] = [None] * RECENT_SCHEMA_COUNT
            schema_bytes = 0
        schemas[key] = schema
        schema_bytes += SPEC_BYTES_PER_SIGNATURE_BYTE * schema.signature_size
    recent_schemas[schema.signature_size % RECENT_SCHEMA_COUNT] = schema
    return schema


cdef dict positions_in(TreeSpec spec):
    """The index of each key of `spec`, if they are all strings; or else None."""
    if spec.keys is None or not all([type(key) is str for key in spec.keys]):
        return None
    return {key: index for index, key in enumerate(spec.keys)}


@cython.final
cdef class ArrowColumns:
    """Finds the `header.Column` for each leaf of a spec, which is named by its key path."""

    cdef list found, path
    cdef dict kinds
    cdef uint32_t table_size, scalar_count

    def __init__(self, dict kinds):
        self.found, self.path, self.kinds = [], [], kinds

    cdef int add(self, name, str form, dtype, tuple trailing_shape, size_t table_bytes) except -1:
        if name is None:
            name = ".".join(map(str, self.path))[:NAME_LIMIT] or "value"
        self.found.append((name, form, dtype, trailing_shape, self.table_size))
        self.table_size += <uint32_t>table_bytes
        return 0

    cdef int visit(self, TreeSpec spec) except -1:
        cdef Tag tag = spec.tag
        if tag == ENUM or tag == SET or tag == FROZENSET:
            self.visit(spec.children[0])
        elif spec.children is not None:
            self.visit_children(spec)
        elif tag == ARRAY or tag == TENSOR or tag == NUMBERS:
            form = "rows" if spec.ndim or tag == NUMBERS else "cell"
            self.add(None, form, spec.dtype, spec.shape[1:], 16)
        elif BIG_INT <= tag <= BYTES:
            self.add(None, "bytes" if tag == BYTES else "text", None, (), 16)
        elif spec.dtype is not None:
            self.scalar_count += 1
            if self.scalar_count <= SCALAR_COLUMN_LIMIT:
                self.add(None, "scalar", spec.dtype, (), 0)
            self.table_size += <uint32_t>padded(spec.row_bytes, 8)
        return 0

    cdef int visit_children(self, TreeSpec spec) except -1:
        names = spec.keys
        if spec.tag == NAMEDTUPLE:
            names = (<ClassInfo>self.kinds[spec.argument]).names
        cdef Py_ssize_t index, last = len(self.path)
        self.path.append(None)
        for index in range(len(spec.children)):
            name = index if names is None else names[index]
            if isinstance(name, TreeSpec):
                self.path[last] = f"{index}.key"
                self.visit(name)
                name = index
            self.path[last] = name
            self.visit(spec.children[index])
        self.path.pop()
        return 0
