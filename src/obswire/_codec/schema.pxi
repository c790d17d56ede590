# Schemas: how the first of some values is nested, and whether a later one is like it.

cdef enum:
    SCHEMA_DEPTH_LIMIT = 100
    SCHEMA_PART_LIMIT = 50000  # Repeats can make a small value stand for one with no end.

cdef enum:  # The forms of a part.
    AN_ARRAY, A_TENSOR, A_NUMBER, A_NONE, A_TEXT, A_DICT, A_SEQUENCE, A_CONTAINER

cdef object ABSENT = python_columns.ABSENT
cdef object sequences_class = Sequences


@cython.final
cdef class Part:
    """A leaf or a container in a schema.

    A number, an array or a tensor has a `column`. A container has `keys` and `children`, and a
    `node` unless it is a plain dict, list or tuple. None and texts have neither.
    """


@cython.final
cdef class Schema:
    """The parts of a value, and a field for each that has a column."""

    def __dealloc__(self):
        PyMem_Free(self.fields.data)

    cdef Part survey(self, value, int depth):
        """None if `value` takes the general path."""
        self.parts_left -= 1
        if self.parts_left < 0 or depth > SCHEMA_DEPTH_LIMIT:
            return None
        cdef Part child, part = Part.__new__(Part)
        part.cls, part.column = type(value), -1
        if value is None:
            part.form = A_NONE
            return part
        dtype = dtype_of_number(value)
        if dtype is not None:
            part.form = A_NUMBER
            return part if self.add_field(part, dtype, 0, NULL) else None

        if is_exactly(value, PyDict_Type):
            part.form, part.keys, items = A_DICT, tuple(value), tuple((<dict>value).values())
        elif is_exactly(value, PyArray_Type) or is_plain_tensor(value):
            part.form = AN_ARRAY if is_exactly(value, PyArray_Type) else A_TENSOR
            array = value if part.form == AN_ARRAY else array_in(value)
            if array is None or not self.add_field(
                part, <object>PyArray_DESCR(<PyArrayObject*>array),
                PyArray_NDIM(<PyArrayObject*>array), PyArray_DIMS(<PyArrayObject*>array),
            ):
                return None
            return part
        elif is_exactly(value, PyTuple_Type) or is_exactly(value, PyList_Type):
            items = tuple(value)
            part.form, part.keys, self.has_lists = A_SEQUENCE, tuple(range(len(items))), True
        elif (part.cls is str or part.cls is bytes or isinstance(value, Enum)) and (
            node_of(value) is None
        ):
            part.form, self.has_texts = A_TEXT, True
            return None if self.is_concat or depth == 0 else part
        else:
            node = part.node = node_of(value)
            is_recurrent = isinstance(value, sequences_class)
            if node is None or node.is_batch or (is_recurrent and not self.is_concat):
                return None
            part.form, part.keys, items = A_CONTAINER, node.keys, node.parts(value)
            self.has_lists |= lists.is_list(value)

        cdef list children = []
        for item in items:
            child = self.survey(item, depth + 1)
            if child is None:
                return None
            children.append(child)
        part.children = tuple(children)
        return part if len(children) == len(part.keys) else None

    cdef bint add_field(self, Part part, dtype, int ndim, Py_ssize_t* shape) except -1:
        cdef int axis, code = dtype_code(dtype), skipped = self.is_concat
        if code == SPELLED_DTYPE or not skipped <= ndim < FIELD_DIMENSION_LIMIT:
            return False
        cdef Field* field = <Field*>extend(&self.fields, sizeof(Field))
        field.dtype, field.size = common_dtypes[code], dtype_size(dtype)
        field.ndim = ndim - skipped
        for axis in range(field.ndim):
            field.shape[axis] = shape[axis + skipped]
            field.size *= field.shape[axis]
        part.column = self.count
        self.count += 1
        self.row_size += field.size
        return True


cdef Schema schema_of(value, bint is_concat):
    """None if `value` takes the general path."""
    cdef Schema schema = Schema.__new__(Schema)
    schema.is_concat, schema.parts_left = is_concat, SCHEMA_PART_LIMIT
    schema.root = schema.survey(value, 0)
    if schema.root is None:
        return None
    if is_concat and schema.has_lists and not chained.holds_only_columns(value):
        return None
    return schema


cdef inline object dtype_of_number(value):
    """None if `value` is no number."""
    if is_exactly(value, PyFloat_Type):
        return common_dtype(FLOAT64)
    if is_exactly(value, PyLong_Type):
        return common_dtype(INT64)
    if is_exactly(value, PyBool_Type):
        return common_dtype(BOOL8)
    if is_exactly(value, PyComplex_Type):
        return common_dtype(COMPLEX128)
    if is_numpy_scalar(value):
        dtype = dtype_of_scalar(value)
        return dtype if dtype_scalar_type(dtype) == Py_TYPE(value) else None
    return None


cdef bint is_plain_tensor(value) except -1:
    return type(value) is getattr(sys.modules.get("torch"), "Tensor", None)


cdef object array_in(tensor):
    """A view of `tensor`, or None if numpy can have none."""
    try:
        return tensor.numpy()
    except (RuntimeError, TypeError):
        return None


cdef bint match(Stacker stacker, Part part, value, optional) except -1:
    """Whether `value` is like `part`. If so, each column has been shown its leaf."""
    if <PyObject*>Py_TYPE(value) != <PyObject*>part.cls:
        return False
    cdef Py_ssize_t index
    if part.form == A_NUMBER:
        return show_number(<Column*>stacker.columns.data + part.column, value)
    if part.form == AN_ARRAY:
        return show_array(stacker, part.column, value)
    if part.form == A_DICT:
        return match_dict(stacker, part, value, optional)
    if part.form == A_TENSOR:
        array = array_in(value)
        return array is not None and show_array(stacker, part.column, array)
    if part.form == A_NONE:
        return True
    items = value if part.form == A_SEQUENCE else part.node.parts(value)
    if items is None or len(items) != len(part.children):
        return False
    items = tuple(items)
    for index in range(min(PyTuple_Size(items), len(part.children))):
        if not match_child(stacker, part, index, <object>PyTuple_GetItem(items, index), optional):
            return False
    return True


cdef bint match_dict(Stacker stacker, Part part, mapping, optional) except -1:
    cdef Py_ssize_t index, found = 0
    cdef PyObject* item
    for index in range(PyTuple_Size(part.keys)):
        item = PyDict_GetItemWithError(mapping, <object>PyTuple_GetItem(part.keys, index))
        if item != NULL:
            found += 1
            if not match_child(stacker, part, index, <object>item, optional):
                return False
        elif not add_optional(stacker, part, part.keys[index], ABSENT, optional):
            return False
    if found != PyDict_Size(mapping):
        for key, extra in list(mapping.items()):
            if key not in part.keys and not add_optional(stacker, part, key, extra, optional):
                return False
    return True


cdef inline bint match_child(Stacker stacker, Part part, Py_ssize_t index, item,
                             optional) except -1:
    cdef Part child = <Part>PyTuple_GetItem(part.children, index)
    if child.form == A_TEXT and type(item) is child.cls:
        return add_gap(stacker, part, part.keys[index], item)
    if (item is None) != (child.form == A_NONE):
        return add_gap(stacker, part, part.keys[index], item)
    if child.children is not None and is_exactly(optional, PyDict_Type):
        key = part.keys[index]
        optional = optional.get(key) if part.node is None else below(optional, key, part.node)
    return match(stacker, child, item, optional)


cdef bint add_optional(Stacker stacker, Part part, key, item, optional) except -1:
    is_optional = optional is True or (optional is not None and optional.get(key) is True)
    return is_optional and add_gap(stacker, part, key, item)


cdef bint add_gap(Stacker stacker, Part part, key, item) except -1:
    """Keep `item` itself, since no column can: it is absent, None, a text or an extra."""
    if stacker.is_concat or stacker.out is not None:
        return False
    if not (item is None or item is ABSENT or is_exactly(item, PyUnicode_Type)):
        try:
            item = private_tree(item)
        except Exception:  # The general path meets the same error, and reports it.
            return False
    if stacker.new_gaps is None:
        stacker.new_gaps = []
    stacker.new_gaps.append((part, key, item))
    return True


cdef inline bint show_number(Column* column, value) except -1:
    cdef int overflow = 0
    cdef int64_t whole
    cdef double[2] parts
    column.rows = 1
    if is_exactly(value, PyFloat_Type):
        parts[0] = PyFloat_AsDouble(value)
        memcpy(column.number, parts, 8)
    elif is_exactly(value, PyBool_Type):
        (<char*>column.number)[0] = value is True
    elif is_exactly(value, PyLong_Type):
        whole = PyLong_AsLongLongAndOverflow(value, &overflow)
        memcpy(column.number, &whole, 8)
    elif is_exactly(value, PyComplex_Type):
        parts[0], parts[1] = value.real, value.imag
        memcpy(column.number, parts, 16)
    else:
        PyArray_ScalarAsCtype(value, column.number)
    return not overflow


cdef inline bint show_array(Stacker stacker, Py_ssize_t index, value) except -1:
    cdef Field* field = <Field*>stacker.schema.fields.data + index
    cdef Column* column = <Column*>stacker.columns.data + index
    if not PyArray_IS_C_CONTIGUOUS(<PyArrayObject*>value):
        value = PyArray_NewCopy(<PyArrayObject*>value, NPY_CORDER)
    cdef PyArrayObject* array = <PyArrayObject*>value
    cdef int axis, skipped = stacker.is_concat
    if <PyObject*>PyArray_DESCR(array) != field.dtype:
        if dtype_code(<object>PyArray_DESCR(array)) != dtype_code(<object>field.dtype):
            return False
    if PyArray_NDIM(array) != field.ndim + skipped:
        return False
    for axis in range(field.ndim):
        if PyArray_DIMS(array)[axis + skipped] != field.shape[axis]:
            return False
    column.array, column.rows = <PyObject*>value, PyArray_DIMS(array)[0] if skipped else 1
    Py_INCREF(value)
    return True
