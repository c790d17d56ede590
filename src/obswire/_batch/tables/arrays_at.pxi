# Arrays of numbers at known places in a record batch, through Arrow's C data interface.

cdef object BOOL_DTYPE = np.dtype(bool), BYTE_DTYPE = np.dtype(np.uint8)

cdef struct ArrowArray:
    int64_t length
    int64_t null_count
    int64_t offset
    int64_t n_buffers
    int64_t n_children
    const void** buffers
    ArrowArray** children
    ArrowArray* dictionary
    void (*release)(ArrowArray*) noexcept
    void* private_data


def arrays_at(batch, tuple places, /):
    """An array for each `Place` in a valid batch; None if it has nulls or lists of other lengths.

    The places must be those of the batch's schema. All arrays but those of bools are views.
    """
    cdef ArrowArray root
    cdef list arrays = []
    batch._export_to_c(<size_t>&root)
    try:
        for path, dtype, shape in places:
            array = array_at(&root, path, dtype, shape, batch)
            if array is None:
                return None
            arrays.append(array)
        return arrays
    finally:
        root.release(&root)


cdef array_at(const ArrowArray* array, tuple path, dtype, tuple row_shape, owner):
    cdef int64_t start = 0, count = array.length, size, i
    cdef int child, width
    cdef npy_intp[64] shape
    shape[0] = count
    for i in range(len(row_shape)):
        shape[i + 1] = row_shape[i]

    for child, size, width in path:
        if not has_values(array, start, count):
            return None
        start += array.offset
        if width:
            for i in range(start, start + count):
                if offset_at(array, i + 1, width) - offset_at(array, i, width) != size:
                    return None
        start = offset_at(array, start, width) if width else start * size
        count *= size
        array = array.children[child]
    if not has_values(array, start, count):
        return None
    start += array.offset

    cdef char* data = <char*>array.buffers[1]
    cdef npy_intp packed_size = (start + count + 7) // 8
    if dtype is BOOL_DTYPE:
        bools = unpack_bits(array_over(data, BYTE_DTYPE, 1, &packed_size, False), start, count)
        return bools.reshape(shape[0], *row_shape) if row_shape else bools
    view = array_over(data + start * dtype_size(dtype), dtype, len(row_shape) + 1, shape, False)
    set_base(view, <PyObject*>owner)
    return view


cdef inline bint has_values(const ArrowArray* array, int64_t start, int64_t count) noexcept:
    return array.null_count == 0 and count > 0 and 0 <= start <= array.length - count


cdef inline int64_t offset_at(const ArrowArray* lists, int64_t index, int width) noexcept:
    if width == 4:
        return (<const int*>lists.buffers[1])[index]
    return (<const int64_t*>lists.buffers[1])[index]
