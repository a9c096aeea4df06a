/* The iterator. A trainer calls it with cold caches, where every line of Python costs a
 * microsecond, so a batch that is ready is handed over without running any, and without letting go
 * of the GIL. */
#include "client/python/native.h"

typedef struct {
    PyObject base;
    latentd_stream *armed;
    PyObject *batch_type, *names, *field_converters, *spec;
    int form;
} Pass;

static PyObject *lease_name, *spec_name;

static void clear(Pass *pass) {
    pass->armed = NULL;
    Py_CLEAR(pass->batch_type);
    Py_CLEAR(pass->names);
    Py_CLEAR(pass->field_converters);
    Py_CLEAR(pass->spec);
}

static int pass_init(PyObject *self, PyObject *arguments, PyObject *keywords) {
    (void)keywords;
    Pass *pass = (Pass *)self;
    PyObject *batch_type, *names, *field_converters, *spec;
    if (!PyArg_ParseTuple(arguments, "OOOiO", &batch_type, &names, &field_converters, &pass->form,
                          &spec))
        return -1;
    clear(pass);
    pass->batch_type = Py_NewRef(batch_type);
    pass->names = Py_NewRef(names);
    pass->field_converters = Py_NewRef(field_converters);
    pass->spec = Py_NewRef(spec);
    return 0;
}

static void pass_free(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    clear((Pass *)self);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(type);
}

static int fill(const Pass *pass, latentd_batch *batch, PyObject *into) {
    for (size_t i = 0; i < batch->field_count; i++) {
        PyObject *name = PyTuple_GetItem(pass->names, (Py_ssize_t)i);
        PyObject *converter = name ? PyTuple_GetItem(pass->field_converters, (Py_ssize_t)i) : NULL;
        PyObject *tensor = converter ? lease_make_field(batch, i, pass->form, converter) : NULL;
        int failed = !tensor || PyDict_SetItem(into, name, tensor) != 0;
        Py_XDECREF(tensor);
        if (failed)
            return -1;
    }
    PyObject *lease = lease_new(batch, NULL, 0);
    int failed = !lease || PyObject_SetAttr(into, lease_name, lease) != 0 ||
                 PyObject_SetAttr(into, spec_name, pass->spec) != 0;
    Py_XDECREF(lease);
    return failed ? -1 : 0;
}

static int report_overflow(PyObject *self, const latentd_batch *batch) {
    if (!batch->overflowed)
        return 0;
    PyObject *none = PyObject_CallMethod(self, "_overflowed", NULL);
    Py_XDECREF(none);
    return none ? 0 : -1;
}

/* Converters may let other threads run, so this never touches the stream. Releases the batch. */
static PyObject *wrap(PyObject *self, latentd_batch *batch) {
    const Pass *pass = (Pass *)self;
    unsigned long long step = batch->step;
    PyObject *result = PyObject_CallNoArgs(pass->batch_type);
    if (result && (fill(pass, batch, result) != 0 || report_overflow(self, batch) != 0))
        Py_CLEAR(result);
    latentd_batch_release(batch);
    if (!result) {
        PyObject *type, *value, *traceback;
        PyErr_Fetch(&type, &value, &traceback);
        Py_XDECREF(PyObject_CallMethod(self, "_missed", "K", step));
        PyErr_Restore(type, value, traceback);
    }
    return result;
}

static PyObject *pass_next(PyObject *self) {
    latentd_stream *stream = ((Pass *)self)->armed;
    latentd_batch *batch;
    if (stream && latentd_ready(stream) && latentd_next(stream, -1, &batch, NULL) == LATENTD_OK)
        return wrap(self, batch);
    return PyObject_CallMethod(self, "_next_slowly", NULL);
}

static PyObject *pass_wait(PyObject *self, PyObject *arguments) {
    PyObject *addresses[2];
    if (!PyArg_ParseTuple(arguments, "OO", &addresses[0], &addresses[1]))
        return NULL;
    latentd_stream *stream = PyLong_AsVoidPtr(addresses[0]);
    void *consumer = stream ? PyLong_AsVoidPtr(addresses[1]) : NULL;
    if (!stream || PyErr_Occurred())
        return PyErr_Occurred() ? NULL : PyErr_Format(PyExc_ValueError, "there is no stream");
    latentd_batch *batch = NULL;
    latentd_error error;
    PyThreadState *thread = PyEval_SaveThread();
    latentd_status status = latentd_next_on(stream, consumer, -1, &batch, &error);
    PyEval_RestoreThread(thread);
    return status == LATENTD_OK ? wrap(self, batch) : Py_BuildValue("(iy)", status, error.message);
}

static PyObject *pass_arm(PyObject *self, PyObject *address) {
    ((Pass *)self)->armed = PyLong_AsVoidPtr(address);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef pass_methods[] = {
    {"wait", pass_wait, METH_VARARGS, NULL},
    {"arm", pass_arm, METH_O, NULL},
    {0},
};

static PyType_Slot pass_slots[] = {
    {Py_tp_init, pass_init},     {Py_tp_dealloc, pass_free},    {Py_tp_iter, PyObject_SelfIter},
    {Py_tp_iternext, pass_next}, {Py_tp_methods, pass_methods}, {0},
};

static PyType_Spec pass_spec = {"latentd._native.Pass", sizeof(Pass), 0,
                                Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, pass_slots};

int pass_add_type(PyObject *module) {
    lease_name = PyUnicode_InternFromString("_lease");
    spec_name = PyUnicode_InternFromString("_spec");
    PyObject *type = lease_name && spec_name ? PyType_FromSpec(&pass_spec) : NULL;
    int result = type ? PyModule_AddType(module, (PyTypeObject *)type) : -1;
    Py_XDECREF(type);
    return result;
}
