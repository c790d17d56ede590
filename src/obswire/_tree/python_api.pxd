# The parts of the Python and numpy C APIs in use. Both projects document all of them.

from cpython.object cimport PyObject, PyTypeObject
from libc.stdint cimport uint64_t

cdef extern from "Python.h":
    """
    #define allocate(type, args) new_as((PyTypeObject *)(type), type, args)
    #define new_as(base, type, args) (base)->tp_new((PyTypeObject *)(type), args, NULL)
    """
    object new_as(PyTypeObject* base, object type, tuple args)  # base.__new__(type, *args)
    object allocate(object type, tuple args)  # type.__new__(type), without looking it up
    enum: PyBUF_SIMPLE
    PyTypeObject* Py_TYPE(object)
    PyTypeObject* type_of "Py_TYPE"(PyObject*)
    void Py_INCREF(object)
    void Py_XINCREF(PyObject*)
    void Py_XDECREF(PyObject*)
    int PyErr_CheckSignals() except -1
    void PyErr_Clear()
    void* PyMem_Malloc(size_t)
    void* PyMem_Realloc(void*, size_t)
    void PyMem_Free(void*)
    int PyObject_GetBuffer(object, Py_buffer*, int flags) except -1
    void PyBuffer_Release(Py_buffer*)
    int PyBuffer_FillInfo(Py_buffer*, object, void*, Py_ssize_t, int readonly, int flags) except -1

    bint PyDict_Next(object, Py_ssize_t*, PyObject** key, PyObject** value)
    Py_ssize_t PyDict_Size(object)
    int PyDict_SetItem(object, object, object) except -1
    PyObject* PyDict_GetItemWithError(object, object) except? NULL
    int PyDict_Contains(object, object) except -1
    int PyObject_SetItem(object, object, object) except -1
    object PyObject_GenericGetDict(object, void*)
    int PyObject_GenericSetAttr(object, object, object) except -1
    object PyTuple_New(Py_ssize_t)
    Py_ssize_t PyTuple_GET_SIZE(object)
    void PyTuple_SET_ITEM(object, Py_ssize_t, object)  # It steals the item's reference.
    # These four check neither their argument's type nor the index.
    PyObject* PyList_GET_ITEM(object, Py_ssize_t)
    PyObject* PyTuple_GET_ITEM(object, Py_ssize_t)
    double PyFloat_AS_DOUBLE(object)
    char* PyBytes_AS_STRING(object)
    long long PyLong_AsLongLongAndOverflow(object, int* overflow)
    const char* PyUnicode_AsUTF8AndSize(object, Py_ssize_t*)
    object PyUnicode_DecodeUTF8(const char*, Py_ssize_t, const char* errors)
    object PyBytes_FromStringAndSize(const char*, Py_ssize_t)

cdef extern from "numpy/arrayobject.h":
    """
    #define is_exactly(value, Type) (Py_TYPE(value) == &Type)
    #define is_numpy_scalar(value) PyArray_IsScalar(value, Generic)
    #define is_flexible(dtype) PyTypeNum_ISFLEXIBLE(dtype_number(dtype))
    #define dtype_size(dtype) PyDataType_ELSIZE((PyArray_Descr *)(dtype))
    #define dtype_number(dtype) (((PyArray_Descr *)(dtype))->type_num)
    #define dtype_is_native(dtype) PyDataType_ISNOTSWAPPED((PyArray_Descr *)(dtype))
    #define dtype_scalar_type(dtype) (((PyArray_Descr *)(dtype))->typeobj)
    #define has_dtype(array, dtype) \\
        (PyArray_DESCR(array) == (PyArray_Descr *)(dtype) || \\
         PyArray_EquivTypes(PyArray_DESCR(array), (PyArray_Descr *)(dtype)))
    #define holds_plain_numbers(dtype) \\
        (PyTypeNum_ISNUMBER(dtype_number(dtype)) && dtype_is_native(dtype))
    #define dtype_of_scalar(value) ((PyObject *)PyArray_DescrFromScalar(value))
    """
    ctypedef Py_ssize_t npy_intp
    ctypedef struct PyArrayObject
    ctypedef struct PyArray_Descr
    ctypedef enum NPY_ORDER: NPY_CORDER
    enum: NPY_ARRAY_WRITEABLE, NPY_NTYPES_LEGACY
    PyTypeObject PyArray_Type, PyDict_Type, PyList_Type, PyTuple_Type, PyFloat_Type, PyLong_Type
    PyTypeObject PyBool_Type, PyUnicode_Type, PyBytes_Type, PyComplex_Type

    int import_array "_import_array"() except -1
    bint is_exactly(object, PyTypeObject)
    bint is_numpy_scalar(object)
    bint is_flexible(object)
    Py_ssize_t dtype_size(object)
    int dtype_number(object)
    bint dtype_is_native(object)
    bint holds_plain_numbers(object)
    bint has_dtype(PyArrayObject*, object)
    PyTypeObject* dtype_scalar_type(object)

    char* PyArray_BYTES(PyArrayObject*)
    int PyArray_NDIM(PyArrayObject*)
    npy_intp* PyArray_DIMS(PyArrayObject*)
    PyArray_Descr* PyArray_DESCR(PyArrayObject*)
    bint PyArray_IS_C_CONTIGUOUS(PyArrayObject*)
    int PyArray_CopyInto(PyArrayObject* target, PyArrayObject* source) except -1
    object PyArray_NewCopy(PyArrayObject*, NPY_ORDER)
    object dtype_of_scalar(object)
    void PyArray_ScalarAsCtype(object, void*)
    object PyArray_Scalar(void*, PyArray_Descr*, PyObject* base)
    # These two steal a reference: to the dtype, and to the base.
    object PyArray_NewFromDescr(PyTypeObject*, PyArray_Descr*, int ndim, npy_intp* shape,
                                npy_intp* strides, void* data, int flags, PyObject*)
    int PyArray_SetBaseObject(PyArrayObject*, PyObject* base) except -1


cdef inline uint64_t array_size(PyArrayObject* array) noexcept:
    """Its size in bytes."""
    cdef uint64_t size = dtype_size(<object>PyArray_DESCR(array))
    cdef int axis
    for axis in range(PyArray_NDIM(array)):
        size *= PyArray_DIMS(array)[axis]
    return size


cdef inline object array_over(char* data, dtype, int ndim, npy_intp* shape, bint writable):
    """An array over `data`, which the caller keeps alive; over memory of its own if NULL."""
    Py_INCREF(dtype)
    return PyArray_NewFromDescr(&PyArray_Type, <PyArray_Descr*>dtype, ndim, shape, NULL, data,
                                NPY_ARRAY_WRITEABLE if writable and data else 0, NULL)


cdef inline int set_base(array, PyObject* base) except -1:
    """Have `array` keep `base` alive."""
    Py_XINCREF(base)
    return PyArray_SetBaseObject(<PyArrayObject*>array, base)
