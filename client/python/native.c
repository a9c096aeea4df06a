/* The module, and how a call that waits in the library answers Ctrl-C. */
#include "client/python/native.h"

/* What a signal handler or an allocator raised while this thread was in the library. */
static _Thread_local PyObject *pending[3];

void native_keep_exception(void) {
    PyObject *before[] = {pending[0], pending[1], pending[2]};
    PyErr_Fetch(&pending[0], &pending[1], &pending[2]);
    for (size_t i = 0; i < 3; i++)
        Py_XDECREF(before[i]);
}

static bool interrupted(void *context) {
    (void)context;
    PyGILState_STATE state = PyGILState_Ensure();
    bool raised = PyErr_CheckSignals() != 0;
    if (raised)
        native_keep_exception();
    PyGILState_Release(state);
    return raised;
}

static PyObject *raise_pending(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    if (!pending[0])
        Py_RETURN_NONE;
    PyErr_Restore(pending[0], pending[1], pending[2]);
    pending[0] = pending[1] = pending[2] = NULL;
    return NULL;
}

static PyMethodDef functions[] = {
    {"raise_pending", raise_pending, METH_NOARGS, NULL},
    {0},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "latentd._native",
                                        .m_size = -1, .m_methods = functions};

static int add_address(PyObject *module, const char *name, void *address) {
    PyObject *number = PyLong_FromVoidPtr(address);
    int result = number ? PyModule_AddObjectRef(module, name, number) : -1;
    Py_XDECREF(number);
    return result;
}

PyMODINIT_FUNC PyInit__native(void);
PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    if (!module || lease_add_type(module) || pass_add_type(module) ||
        add_address(module, "INTERRUPTED", (void *)interrupted) ||
        add_address(module, "ALLOCATE", (void *)allocator_allocate) ||
        add_address(module, "DISCARD", (void *)allocator_discard) ||
        PyModule_AddIntConstant(module, "PARTS", FORM_PARTS) ||
        PyModule_AddIntConstant(module, "CAPSULE", FORM_CAPSULE) ||
        PyModule_AddIntConstant(module, "ADDRESS", FORM_ADDRESS))
        Py_CLEAR(module);
    return module;
}
