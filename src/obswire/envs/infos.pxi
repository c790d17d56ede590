# A quick form for the usual infos, which hold only numbers. Pickle takes a Python call for each of
# numpy's. Here such a number is bytes, its type and then its value, and marshal does the rest.

cdef extern from *:
    """
    /* Write a number of one of numpy's own classes, and return its bytes; or 0 for any other. */
    static Py_ssize_t write_scalar(PyObject *value, char *target) {
        if (!PyArray_CheckAnyScalarExact(value) || !PyArray_IsScalar(value, Generic)) return 0;
        PyArray_Descr *dtype = PyArray_DescrFromScalar(value);
        Py_ssize_t size = PyTypeNum_ISNUMBER(dtype->type_num) ? PyDataType_ELSIZE(dtype) : 0;
        uint64_t aligned[4];
        if (size) {
            PyArray_ScalarAsCtype(value, aligned);
            target[0] = (char)dtype->type_num;
            memcpy(target + 1, aligned, size++);
        }
        Py_DECREF(dtype);
        return size;
    }

    static PyObject *read_scalar(const char *source) {
        PyArray_Descr *dtype = PyArray_DescrFromType(source[0]);
        if (!dtype) return NULL;
        uint64_t aligned[4];
        memcpy(aligned, source + 1, PyDataType_ELSIZE(dtype));
        PyObject *value = PyArray_Scalar(aligned, dtype, NULL);
        Py_DECREF(dtype);
        return value;
    }
    """
    Py_ssize_t write_scalar(object value, char* target)
    object read_scalar(const char* source)

cdef object marshalled = marshal.dumps, unmarshalled = marshal.loads


def pack_numbers(list infos):
    """These infos as bytes that do not begin as a pickle does. None if they hold anything else."""
    cdef char scalar[33]
    cdef Py_ssize_t size
    cdef list packed = []
    for row, info, final in infos:
        if final is not None:
            return None
        own = {}
        for key, value in (<dict?>info).items():
            kind = type(value)
            if type(key) is not str:
                return None
            if not (kind is float or kind is int or kind is bool):
                if (size := write_scalar(value, scalar)) == 0:
                    return None
                value = scalar[:size]
            own[key] = value
        packed.append((row, own, None))
    return marshalled(packed)


def unpack_numbers(bytes packed):
    cdef list infos = unmarshalled(packed)
    for _, info, _ in infos:
        for key, value in (<dict?>info).items():
            if type(value) is bytes:
                info[key] = read_scalar(<bytes>value)
    return infos
