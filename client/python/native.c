/* The module, and how a call that waits in the library answers Ctrl-C. */
#include "client/python/native.h"

/* What a signal handler raised while this thread waited in the library. */
static _Thread_local PyObject *pending[3];

static bool interrupted(void *context) {
    (void)context;
    PyGILState_STATE state = PyGILState_Ensure();
    bool raised = PyErr_CheckSignals() != 0;
    if (raised) {
        for (size_t i = 0; i < 3; i++)
            Py_CLEAR(pending[i]);
        PyErr_Fetch(&pending[0], &pending[1], &pending[2]);
    }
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

PyMODINIT_FUNC PyInit__native(void);
PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    PyObject *callback = module ? PyLong_FromVoidPtr((void *)interrupted) : NULL;
    if (!callback || lease_add_type(module) != 0 || pass_add_type(module) != 0 ||
        PyModule_AddObjectRef(module, "INTERRUPTED", callback) != 0)
        Py_CLEAR(module);
    Py_XDECREF(callback);
    return module;
}
