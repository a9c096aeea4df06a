/* The library's calls for device memory, passed on to a Python object. ctypes' own callbacks would
 * give it an undefined address if Ctrl-C came at the wrong moment. */
#include "client/python/native.h"

void *allocator_allocate(void *allocator, const latentd_batch *batch,
                         const latentd_tensor *tensor) {
    PyGILState_STATE state = PyGILState_Ensure();
    /* Layouts follow the fields, and their data is still the host's. */
    void *layout = tensor >= batch->fields + batch->field_count ? tensor->data : NULL;
    PyObject *address =
        PyObject_CallMethod(allocator, "allocate", "NNIN", PyLong_FromVoidPtr((void *)batch),
                            lease_shape(tensor), tensor->dtype, PyLong_FromVoidPtr(layout));
    void *memory = address ? PyLong_AsVoidPtr(address) : NULL;
    Py_XDECREF(address);
    if (PyErr_Occurred())
        native_keep_exception();
    PyGILState_Release(state);
    return memory;
}

void allocator_discard(void *allocator, const latentd_batch *batch) {
    PyGILState_STATE state = PyGILState_Ensure();
    Py_XDECREF(PyObject_CallMethod(allocator, "discard", "N", PyLong_FromVoidPtr((void *)batch)));
    if (PyErr_Occurred())
        native_keep_exception();
    PyGILState_Release(state);
}
