# From a signature to the `TreeSpec` that it spells. Nothing in it is believed until it is checked.
#
# Such a spec differs from `spec_of(value)` in what a signature leaves to each message. An array's
# first axis has no length, a class is only an identity, and a key that is no short string is the
# spec of that key. An enum's member and a set have one child: its value, or a list of its items.

cdef list PLAIN_LEAVES = [None] * (<int>FIXED_SIZE + 1)  # For each tag that says all by itself.
for _tag in (NONE, BIG_INT, STR, BYTES, OBJECT, POOLED_STR, POOLED_BYTES):
    PLAIN_LEAVES[_tag] = new_spec(_tag, None)
for _tag, _code in [(BOOL, BOOL8), (INT, INT64), (FLOAT, FLOAT64), (COMPLEX, COMPLEX128)]:
    PLAIN_LEAVES[_tag] = new_spec(_tag, COMMON_DTYPES[_code])


cdef TreeSpec new_spec(Tag tag, dtype):
    cdef TreeSpec spec = TreeSpec.__new__(TreeSpec)
    spec.tag = tag
    if dtype is not None:
        spec.set_shape(dtype, 0, NULL)
    return spec


cdef inline int parse_u8(Cursor* signature) except -1:
    return <uint8_t>advance(signature, 1)[0]


cdef inline int64_t parse_u32(Cursor* signature) except -1:
    cdef uint32_t number
    memcpy(&number, advance(signature, 4), 4)
    return number


cdef TreeSpec parse(Cursor* signature, int depth):
    cdef int tag = parse_u8(signature)
    if tag > FIXED_SIZE or tag == CONTAINER or tag == KEY:
        raise damaged("its signature makes no sense")
    cdef TreeSpec spec = <TreeSpec>PyList_GET_ITEM(PLAIN_LEAVES, tag)
    if spec is not None:
        return spec
    spec = new_spec(<Tag>tag, None)
    if tag == TENSOR:
        spec.argument = parse_u8(signature)  # Whether it requires a gradient.
        if parse_u8(signature) != ARRAY:
            raise damaged("its signature makes no sense")
    if tag == ARRAY or tag == TENSOR:
        parse_shape(signature, spec, parse_dtype(signature))
    elif tag == SCALAR or tag == NUMBERS:
        spec.set_shape(parse_dtype(signature), 0, NULL)
        if is_flexible(spec.dtype) or (
            tag == NUMBERS and dtype_code(spec.dtype) not in (BOOL8, INT64, FLOAT64)
        ):
            raise damaged("a dtype is not one that it may hold")
    elif tag == FIXED_SIZE:
        spec.argument = parse_u8(signature)
        if spec.argument >= <uint64_t>len(LEAF_KINDS):
            raise damaged("it has a kind of leaf that this obswire does not know")
        spec.set_shape(LEAF_KINDS[spec.argument].dtype, 0, NULL)
    elif tag == REPEAT:
        spec.argument = parse_u32(signature)
    elif depth >= DEPTH_LIMIT:
        raise damaged("it is nested too deeply")
    else:
        parse_container(signature, spec, depth + 1)
    return spec


cdef object parse_dtype(Cursor* signature):
    cdef int size, code = parse_u8(signature)
    if code < COMMON_DTYPE_COUNT:
        return common_dtype(code)
    size = parse_u8(signature)
    dtype = header.text_dtype(PyBytes_FromStringAndSize(advance(signature, size), size))
    if code != SPELLED_DTYPE or dtype is None:
        raise damaged("a dtype is not one that it may hold")
    return dtype


cdef int parse_shape(Cursor* signature, TreeSpec spec, dtype) except -1:
    cdef npy_intp[<int>DIMENSION_LIMIT] shape
    cdef int axis, ndim = parse_u8(signature)
    cdef uint64_t row_items = 1
    if ndim > DIMENSION_LIMIT:
        raise damaged("a shape makes no sense")
    shape[0] = 0
    for axis in range(1, ndim):
        shape[axis] = parse_u32(signature)
        row_items *= shape[axis]
        if row_items > ROW_LIMIT or shape[axis] > ROW_LIMIT:
            raise damaged("a shape makes no sense")
    return spec.set_shape(dtype, ndim, shape)


cdef int parse_container(Cursor* signature, TreeSpec spec, int depth) except -1:
    cdef Tag tag = spec.tag
    cdef list children = []
    cdef list keys = [] if tag == DICT or tag == ORDERED_DICT or tag == DATACLASS else None
    if tag == NAMEDTUPLE or tag == DATACLASS or tag == ENUM:
        memcpy(&spec.argument, advance(signature, 8), 8)
    if tag == ENUM or tag == SET or tag == FROZENSET:
        children.append(parse(signature, depth))
    else:
        for _ in range(2 if tag == DATACLASS else 1):  # Its `__dict__`, and then its slots.
            parse_items(signature, keys, children, tag == DATACLASS, depth)
    spec.keys, spec.children = None if keys is None else tuple(keys), tuple(children)
    return 0


cdef int parse_items(Cursor* signature, list keys, list children, bint are_attributes,
                     int depth) except -1:
    """A child that is spelled like the one before shares its spec, so long lists cost little."""
    cdef const char* last = NULL
    cdef Py_ssize_t size, last_size = 0
    child = None
    for _ in range(parse_u32(signature)):
        if keys is not None and signature.at != signature.end and signature.at[0] == KEY:
            signature.at += 1
            size = parse_u8(signature)
            key = PyUnicode_DecodeUTF8(advance(signature, size), size, NULL)
            # Some Pythons never free an interned string, and the keys of a dict may keep changing.
            keys.append(intern(key) if are_attributes else key)
        elif keys is not None:
            keys.append(parse(signature, depth))
        if 0 < last_size <= signature.end - signature.at and not memcmp(signature.at, last,
                                                                        last_size):
            signature.at += last_size
        else:
            last = signature.at
            child = parse(signature, depth)
            last_size = signature.at - last
        children.append(child)
    return 0
