# A column takes the part of each item that lies at one key path. Its mode says how:
#
#   UNPLANNED  It has had no part yet.
#   DENSE      Numbers, arrays or tensors of one type, dtype and shape, copied into `rows`.
#   BRANCH     Containers, whose parts go to `children`.
#   ATOMS      Texts or registered leaves of one type, in `entries`. They need no copy.
#   OPTIONAL   Parts of which some are None or MISSING, as private copies in `entries`.
#   GENERAL    Anything else. `collector` promotes dtypes, writes to `out`, reads lists, or
#              lays ragged parts end to end.


@cython.final
cdef class StackColumn:
    """Python uses these methods for the columns of a list, and for ragged parts."""

    def add(self, part, /):
        add_part(self, part)

    def result(self):
        return result_of(self)

    def taken(self, Py_ssize_t item, /):
        return taken(self, item)


cdef StackColumn new_column(Job job, tuple parent_path, key, optional, TreeSpec spec):
    """`spec` describes the first part, if that is known."""
    cdef StackColumn column = StackColumn.__new__(StackColumn)
    column.job, column.parent_path, column.key = job, parent_path, key
    column.optional, column.spec = optional, spec
    return column


cdef int set_ragged(StackColumn column, ragged) except -1:
    """Give a new column its key tree. A part that this names goes to a `concat` of its own."""
    column.ragged = ragged
    if ragged is not True:
        return 0
    cdef Job job = Job.__new__(Job)
    job.is_concat, job.limit, job.expected = True, 2**62, column.job.expected
    cdef StackColumn steps = new_column(job, column.parent_path, column.key, None, None)
    steps.only_columns = True
    column.mode, column.collector = GENERAL, ragged_parts.Ragged(*place_of(column), steps)
    column.job.lacks_ragged = False
    return 0


cdef inline tuple path_of(StackColumn column):
    return () if column.parent_path is None else column.parent_path + (column.key,)


cdef tuple place_of(StackColumn column):
    """The first two arguments of a collector."""
    cdef Job job = column.job
    return path_of(column), collectors.JoinOptions(job.is_concat, job.axis, job.borrows)


cdef inline Py_ssize_t count_of(StackColumn column) noexcept:
    return column.count if column.job.is_concat else column.job.count


cdef inline int add_part(StackColumn column, part) except -1:
    if add_usual(column, part) or add_unusual(column, part):
        column.count += 1
    return 0


cdef inline bint add_usual(StackColumn column, part) except -1:
    """False, with nothing changed, if the column's mode does not suit `part`."""
    if column.mode == DENSE:
        return column.rows.add(column.job, part)
    if column.mode == BRANCH:
        return add_children(column, part)
    if column.mode == ATOMS and type(part) is column.spec.cls:
        column.entries.append(part)
        return True
    if column.mode == OPTIONAL:
        column.entries.append(part if part is None or part is MISSING else private_tree(part))
        return True
    return False


cdef bint add_unusual(StackColumn column, part) except -1:
    """Plan the column or have it fall back, and add `part`. False if it was set aside."""
    cdef Job job = column.job
    if column.ragged is True:
        column.collector.add(None if part is MISSING else part)
        return True
    if job.is_concat and not (job.has_out or job.axis) and set_aside_if_empty(column, part):
        return False
    if column.mode == UNPLANNED:
        plan(column, part)
    elif column.mode == GENERAL and job.has_out and job.count == 0:
        adopt_out(column, spec_of(part))
    if add_usual(column, part):
        return True
    if part is MISSING and job.has_out:
        part = None
    if (part is None or part is MISSING) and not (job.is_concat or job.has_out):
        column.entries = [private_tree(taken(column, item)) for item in range(job.count)]
        column.mode = OPTIONAL
        return add_usual(column, part)
    if column.mode == BRANCH:
        return add_unlike_container(column, part)
    fall_back(column, part).add(part)
    return True


cdef int plan(StackColumn column, first) except -1:
    """Choose the mode for parts like `first`."""
    cdef Job job = column.job
    if column.spec is None:
        column.spec = spec_of(first)
    if job.is_concat and column.spec.children is not None and not column.only_columns:
        if column.spec.tag != DICT and lists.is_list(first):
            return plan_lists(column, first)
    if plan_by_spec(column):
        return 0
    if not job.is_concat and (column.spec.cls is str or column.spec.cls in leaf_kinds.BY_CLASS):
        column.mode, column.entries = ATOMS, []
    elif job.is_concat and (first is None or (is_jagged(first) and not job.axis)):
        kind = collectors.Nothing if first is None else collectors.Jagged
        column.mode, column.collector = GENERAL, kind(*place_of(column))
    return 0


cdef bint plan_by_spec(StackColumn column) except -1:
    """Choose one of the modes that need only the column's spec. False if none suits it."""
    if column.spec.children is not None:
        plan_children(column)
    elif column.spec.tag == NONE and not column.job.is_concat:
        column.mode, column.entries = OPTIONAL, []
    elif (rows := rows_for(column.job, column.spec)) is not None:
        column.mode, column.rows = DENSE, rows
    return column.mode != UNPLANNED


cdef int plan_lists(StackColumn column, first) except -1:
    """A list that can only hold columns is a container like any other."""
    path, options = place_of(column)
    may_be = column.job.context().readings(first, path)
    if may_be.columns and not may_be.rows:
        return plan_children(column)
    cdef StackColumn as_columns = None
    if may_be.columns:
        as_columns = new_column(column.job, column.parent_path, column.key, None, column.spec)
        plan_children(as_columns)
    column.mode = GENERAL
    column.collector = branches.Lists(path, options, column.job.context, as_columns)
    return 0


cdef object fall_back(StackColumn column, part):
    """The column's collector, which is given the earlier parts if it is new. `part` is the next."""
    if column.mode == GENERAL:
        return column.collector
    earlier = [taken(column, item, False) for item in range(count_of(column))]
    collector = column.collector  # With `out`, it has one already.
    if collector is None:
        collector = collectors.Gathered(*place_of(column), earlier[0] if earlier else part)
    for each in earlier:
        collector.add(each)
    column.mode, column.collector = GENERAL, collector
    return collector


cdef bint set_aside_if_empty(StackColumn column, part) except -1:
    """In `concat`, a part without rows changes no shape or dtype."""
    if is_exactly(part, PyArray_Type):
        if PyArray_NDIM(<PyArrayObject*>part) == 0 or PyArray_DIMS(<PyArrayObject*>part)[0]:
            return False
    elif is_exactly(part, PyDict_Type) or part is None or not lists.is_empty(part):
        return False
    elif lists.is_list(part) and (counts := column.job.context().counts) and 0 not in counts:
        return False  # Beside rows, `[]` is no empty rollout, but a container without columns.
    if column.empties is None:
        column.empties = {}
    column.empties[column.count + len(column.empties)] = private_copy(part)
    if column.mode == UNPLANNED:
        column.spec = None
    return True


cdef int plan_out(StackColumn column, out) except -1:
    """Have the column fill `out`, which is refused here if it cannot be filled."""
    if column.ragged is True:
        column.collector.check_out(out)
        return 0
    if node_class(out.__class__) is None:
        kind, arguments = (collectors.Nothing, ()) if out is None else (Written, (out,))
        column.mode, column.collector = GENERAL, kind(*place_of(column), *arguments)
        return 0
    column.spec = spec_of(out)
    column.out = branches.OutContainer(column.spec.node, out)
    plan_children(column)
    for child, target in zip(column.children, column.out.targets):
        plan_out(child, target)
    return 0


cdef int adopt_out(StackColumn column, TreeSpec leaf) except -1:
    """Go dense if parts like `leaf` can be copied to the column's leaf of `out`.

    If it has another dtype or strides, they are gathered in rows of our own, and written last.
    """
    cdef Job job = column.job
    cdef DenseRows rows = rows_for(job, leaf)
    if rows is None or not isinstance(column.collector, Written):
        return 0
    target = column.collector.plain_array_for(leaf.shape)
    if target is None:
        return 0
    rows.most = target.shape[rows.axis]
    if PyArray_IS_C_CONTIGUOUS(<PyArrayObject*>target) and target.dtype == leaf.dtype:
        rows.array, rows.data = target, PyArray_BYTES(<PyArrayObject*>target)
        rows.capacity, rows.is_out = rows.most, True
    elif not job.may_refuse_late:
        return 0
    column.mode, column.rows = DENSE, rows
    return 0


cdef object taken(StackColumn column, Py_ssize_t item, bint counts_empties=True):
    """The part of an earlier item. It may share memory with that item or with the result."""
    if counts_empties and column.empties is not None:
        if item in column.empties:
            return column.empties[item]
        item -= bisect(list(column.empties), item)
    if column.mode == DENSE:
        return column.rows.taken(column.job, item)
    if column.mode == BRANCH:
        return taken_container(column, item)
    if column.mode == ATOMS or column.mode == OPTIONAL:
        return column.entries[item]
    return column.collector.taken(item)


cdef object result_of(StackColumn column):
    if column.mode == DENSE:
        return dense_result(column)
    if column.mode == BRANCH:
        return joined_container(column)
    if column.mode == UNPLANNED:  # Every part was empty.
        return max(column.empties.values(), key=np.ndim)
    if column.mode == OPTIONAL:
        return object_array([None if entry is MISSING else entry for entry in column.entries])
    if column.mode == ATOMS:
        return collectors.join_atoms(column.entries)
    return column.collector.result()


cdef object dense_result(StackColumn column):
    cdef DenseRows rows = column.rows
    if rows.filled != rows.capacity and not rows.is_out:
        rows.resize(column.job, rows.filled)
    if column.collector is None:
        return tensor_over(rows.array) if rows.leaf.tag == TENSOR else rows.array
    if not column.collector.take_all(rows.filled, None if rows.is_out else rows.array):
        fall_back(column, None)  # It says which value does not fit.
    return column.collector.result()
