# The columns that take containers, and hand each of their parts to a column of its own.

cdef int plan_children(StackColumn column) except -1:
    cdef TreeSpec spec = column.spec
    cdef tuple path = path_of(column)
    cdef Py_ssize_t index
    if spec.tag == CONTAINER:
        branches.check_container(spec.cached_node, *place_of(column))
    column.mode, column.children = BRANCH, []
    for index in range(len(spec.keys)):
        add_child(column, path, spec.keys[index], spec.children[index])
    return 0


cdef inline StackColumn add_child(StackColumn column, tuple path, key, TreeSpec spec):
    cdef StackColumn child = new_column(column.job, path, key, optional_below(column, key), spec)
    if column.job.is_concat:
        child.only_columns = column.only_columns or (is_recurrent(column) and key == "state")
    elif column.ragged is not None:
        set_ragged(child, below(column.ragged, key, column.spec.node))
    column.children.append(child)
    return child


cdef inline object optional_below(StackColumn column, key):
    if not is_exactly(column.optional, PyDict_Type):
        return column.optional
    if column.spec.tag == DICT:
        return (<dict>column.optional).get(key)
    return below(column.optional, key, column.spec.node)


cdef inline bint is_recurrent(StackColumn column) except -1:
    return column.spec.tag == CONTAINER and issubclass(column.spec.cls, Sequences)


cdef bint add_children(StackColumn column, container) except -1:
    """False, with nothing changed, if it is not nested as the column's spec is."""
    cdef TreeSpec spec = column.spec
    opened = spec.open(container)
    if opened is None:
        return False
    if not spec.is_plain:
        return add_with_node(column, container, opened)
    return add_opened(column, container, opened)


cdef inline bint add_opened(StackColumn column, container, opened) except -1:
    cdef Py_ssize_t index, found = 0
    cdef PyObject* child
    for index in range(PyTuple_GET_SIZE(column.spec.keys)):
        child = PyList_GET_ITEM(column.children, index)
        part = child_in(opened, column.spec, index)
        if part is not MISSING:
            found += 1
        elif (<StackColumn>child).optional is not True or column.job.is_concat:
            raise mismatch(column, container)
        add_part(<StackColumn>child, part)
    if is_exactly(opened, PyDict_Type) and found != PyDict_Size(opened):
        gain_keys(column, container, opened)
    return True


cdef bint add_with_node(StackColumn column, container, opened) except -1:
    """The same for a container whose `Node` may hold more than its keys."""
    cdef Job job = column.job
    node = column.spec.cached_node
    if node.is_batch and not is_exactly(opened, PyDict_Type):
        node = branches.own_node(node, container, *place_of(column))
    elif is_exactly(opened, PyDict_Type):
        node = node.with_keys(opened)
    if node is not column.spec.cached_node:
        if column.own_nodes is None:
            column.own_nodes = {}
        column.own_nodes[count_of(column)] = node
    if not (job.is_concat and isinstance(container, Sequences)):
        return add_opened(column, container, opened)
    outer = job.steps, job.cached_context
    job.steps, job.cached_context = (container, path_of(column)), None
    add_opened(column, container, opened)
    job.steps, job.cached_context = outer
    return True


cdef int gain_keys(StackColumn column, container, dict opened) except -1:
    """Add a column for each optional key that earlier items lacked."""
    cdef Job job = column.job
    cdef StackColumn child
    extra = [key for key in opened if key not in column.spec.keys]
    if job.is_concat or job.has_out or any([optional_below(column, k) is not True for k in extra]):
        raise mismatch(column, container)
    if any([below(column.ragged, key) is not None for key in extra]):
        raise mismatch(column, container)
    for key in extra:
        child = add_child(column, path_of(column), key, None)
        child.mode, child.entries = OPTIONAL, [MISSING] * job.count
        add_part(child, opened[key])
    keys = (*column.spec.keys, *extra)
    column.spec = spec_of(column.spec.node.with_keys(keys).build([None] * len(keys)))
    return 0


cdef bint add_unlike_container(StackColumn column, part) except -1:
    """Only a part without rows may differ from a container of `out`. It adds nothing."""
    cdef StackColumn child
    if not (column.job.is_concat and column.job.has_out and column.job.axis == 0
            and lists.is_empty(part)):
        raise mismatch(column, part)
    for child in column.children:
        add_part(child, None if isinstance(child.collector, collectors.Nothing) else part)
    return True


cdef object mismatch(StackColumn column, part):
    return branches.mismatch(
        column.spec.node, part, *place_of(column), column.optional, column.job.has_out
    )


cdef object taken_container(StackColumn column, Py_ssize_t item):
    parts = [taken(child, item) for child in column.children]
    contents = {key: part for key, part in zip(column.spec.keys, parts) if part is not MISSING}
    node = None if column.own_nodes is None else column.own_nodes.get(item)
    if node is None and len(contents) == len(parts):
        return column.spec.build(parts)
    node = node or column.spec.node.with_keys(contents)
    return node.build([contents[key] for key in node.keys])


cdef object joined_container(StackColumn column):
    cdef list parts = [result_of(child) for child in column.children]
    if column.out is not None:
        return column.out.result(parts)
    if column.spec.tag != CONTAINER or not column.spec.cached_node.is_batch:
        return column.spec.build(parts)
    node = column.spec.node
    nodes = [(column.own_nodes or {}).get(item, node) for item in range(count_of(column))]
    return node.joined(nodes, column.job.axis, column.job.is_concat).build(parts)
