# The inverse of stacking: a message for each row of some columns, with no object for each.

@cython.final
@cython.no_gc
cdef class Unstacker:
    """Makes the message for each row of `columns`, whose every leaf has `rows` rows.

        unstacker = Unstacker({"action": actions, "value": values}, len(callers))
        for index, caller in enumerate(callers):
            draft = unstacker.row(index)
            draft.write(caller.buffer_of(draft.size))

    A `Sequences` needs that many sequences. A row then has the `steps` of one; or, if there is a
    state, a `Sequences` of that one. `history` is a server's `ReplyHistory`.

    Raises:
        ShapeError: A leaf has another number of rows, or a list has two readings.
    """

    def __init__(self, columns, Py_ssize_t rows, history=None):
        cdef Draft draft = blank_draft(True)
        self.rows = rows
        if rows > 0:
            draft.rows = rows
            draft.walk(columns, False)
            if not (draft.cannot_pack or draft.pickled):
                draft.find_schema(columns, False)
                if draft.pickled:
                    raise changed_meanwhile()
                if history is not None and history.schema is not draft.schema:
                    history.record(columns, {})
                    history.schema = draft.schema
                self.draft = draft
                return
        self.drafts = [measured(row, True) for row in split_reply(columns, rows, history)]

    def __len__(self):
        return self.rows

    def __getitem__(self, Py_ssize_t index):
        return self.row(index)

    cpdef uint64_t largest(self):
        """The size of the largest row's message."""
        if self.draft is not None:
            return self.draft.size
        return max([draft.size for draft in self.drafts], default=0)

    cpdef Draft row(self, Py_ssize_t index):
        """The message for one row. It must be written before another row is asked for."""
        if not 0 <= index < self.rows:
            raise IndexError(f"There is no row {index} among {self.rows}.")
        if self.draft is None:
            return self.drafts[index]
        self.draft.row = index
        return self.draft


cdef bint add_column(Draft draft, column, bint is_tensor) except -1:
    """Add what one row of `column` will be. False if that is left to replies.py."""
    cdef PyArrayObject* array = <PyArrayObject*>column
    if PyArray_NDIM(array) == 0 or PyArray_DIMS(array)[0] != draft.rows:
        return False
    if not PyArray_IS_C_CONTIGUOUS(array):
        column = PyArray_NewCopy(array, NPY_CORDER)
    if is_tensor or PyArray_NDIM(<PyArrayObject*>column) > 1:
        return add_shaped(draft, column, 1)
    dtype = <object>PyArray_DESCR(<PyArrayObject*>column)
    if is_flexible(dtype) or not dtype_is_native(dtype):
        return False
    if not add_tag_and_dtype(draft, SCALAR, dtype):
        return False
    cdef size_t table_at = draft.table.size
    add_blank(draft, dtype_size(dtype))
    (<Cell*>extend(&draft.cells, sizeof(Cell)))[0] = Cell(<PyObject*>column, table_at,
                                                          dtype_size(dtype))
    Py_INCREF(column)
    return True


cdef inline const char* row_in(Draft draft, PyObject* column, uint64_t size) except NULL:
    cdef PyArrayObject* array = <PyArrayObject*>column
    if array_size(array) != draft.rows * size or not PyArray_IS_C_CONTIGUOUS(array):
        raise changed_meanwhile()
    return PyArray_BYTES(array) + draft.row * size


cdef int write_cells(Draft draft, char* table) except -1:
    cdef const Cell* cell = <const Cell*>draft.cells.data
    for _ in range(draft.cells.size // sizeof(Cell)):
        memcpy(table + cell.table_at, row_in(draft, cell.column, cell.size), cell.size)
        cell += 1
    return 0
