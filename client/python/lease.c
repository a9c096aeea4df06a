/* Ties tensors to their memory. PyTorch's do so through DLPack, without the interpreter's help.
 *
 * A tensor that points into its batch keeps all of it. So ids, positions, layouts and narrow
 * fields, which users collect over many steps, are copies. */
#include "client/python/native.h"

#include "client/lib/stream/slot.h"

#include <dlpack/dlpack.h>
#include <stdlib.h>
#include <string.h>

#define DLPACK_BOOL 6 /* Older headers lack the name. */

#define NARROW_SHARE 8 /* A narrow field has at most an eighth of the bytes of all fields. */
#define MOST_COPIED_FROM_RING (256 << 10)

static PyTypeObject *lease_type;

/* A reference to a batch. To NumPy, it is the bytes of one of the batch's tensors. Without a
 * batch, it owns a copy of them. */
typedef struct {
    PyObject base;
    latentd_batch *batch;
    void *bytes;
    Py_ssize_t size;
} Lease;

PyObject *lease_new(latentd_batch *batch, void *bytes, uint64_t size) {
    Lease *lease = PyObject_New(Lease, lease_type);
    if (!lease)
        return NULL;
    if (batch)
        latentd_batch_retain(batch);
    lease->batch = batch;
    lease->bytes = bytes;
    lease->size = (Py_ssize_t)size;
    return &lease->base;
}

static void lease_free(PyObject *self) {
    const Lease *lease = (Lease *)self;
    if (!lease->batch)
        free(lease->bytes);
    latentd_batch_release(lease->batch);
    PyObject_Free(self);
    Py_DECREF(lease_type);
}

/* The stable ABI of Python 3.10 lacks the buffer protocol. */
static PyObject *lease_array_interface(PyObject *self, void *unused) {
    (void)unused;
    const Lease *lease = (Lease *)self;
    return Py_BuildValue("{s(NO) s(n) ss si}", "data", PyLong_FromVoidPtr(lease->bytes), Py_False,
                         "shape", lease->size, "typestr", "|u1", "version", 3);
}

/* May run on any thread, without the GIL, or after the interpreter has gone. */
static void drop_tensor(DLManagedTensor *tensor) {
    if (!tensor->manager_ctx)
        free(tensor->dl_tensor.data);
    latentd_batch_release(tensor->manager_ctx);
    free(tensor);
}

static void drop_unused_capsule(PyObject *capsule) {
    if (PyCapsule_IsValid(capsule, "dltensor"))
        drop_tensor(PyCapsule_GetPointer(capsule, "dltensor"));
}

/* 8-bit floats go as bytes, because older PyTorch has no DLPack code for them. */
static uint8_t dlpack_code(latentd_dtype dtype) {
    static const uint8_t codes[] = {
        [LATENTD_BOOL] = DLPACK_BOOL, [LATENTD_U8] = kDLUInt,     [LATENTD_I8] = kDLInt,
        [LATENTD_U16] = kDLUInt,      [LATENTD_I16] = kDLInt,     [LATENTD_U32] = kDLUInt,
        [LATENTD_I32] = kDLInt,       [LATENTD_U64] = kDLUInt,    [LATENTD_I64] = kDLInt,
        [LATENTD_F16] = kDLFloat,     [LATENTD_BF16] = kDLBfloat, [LATENTD_F32] = kDLFloat,
        [LATENTD_F64] = kDLFloat,
    };
    return dtype < sizeof codes ? codes[dtype] : kDLUInt;
}

/* Points the tensor to a copy of its bytes, to free(). */
static bool detach(latentd_tensor *tensor) {
    uint64_t size = tensor_size(tensor);
    void *copy;
    if (posix_memalign(&copy, SLOT_ALIGNMENT, size ? size : 1) != 0)
        return false;
    tensor->data = memcpy(copy, tensor->data, size);
    return true;
}

/* In this and as_parts(), a NULL batch makes a copy. */
static PyObject *as_capsule(latentd_batch *batch, latentd_tensor tensor) {
    DLManagedTensor *managed = malloc(sizeof *managed + (size_t)2 * tensor.rank * sizeof(int64_t));
    if (!managed || (!batch && !detach(&tensor))) {
        free(managed);
        return PyErr_NoMemory();
    }
    int64_t *shape = (int64_t *)(managed + 1), *strides = shape + tensor.rank, stride = 1;
    for (size_t axis = tensor.rank; axis-- > 0;) {
        shape[axis] = (int64_t)tensor.shape[axis];
        strides[axis] = stride;
        stride *= shape[axis] ? shape[axis] : 1;
    }
    DLDataType type = {dlpack_code(tensor.dtype), (uint8_t)(8 * latentd_dtype_size(tensor.dtype)),
                       1};
    *managed = (DLManagedTensor){
        .dl_tensor = {tensor.data, {kDLCPU, 0}, (int)tensor.rank, type, shape, strides, 0},
        .manager_ctx = batch,
        .deleter = drop_tensor,
    };
    if (batch)
        latentd_batch_retain(batch);
    PyObject *capsule = PyCapsule_New(managed, "dltensor", drop_unused_capsule);
    if (!capsule)
        drop_tensor(managed);
    return capsule;
}

PyObject *lease_shape(const latentd_tensor *tensor) {
    PyObject *shape = PyTuple_New(tensor->rank);
    for (uint32_t axis = 0; shape && axis < tensor->rank; axis++) {
        PyObject *length = PyLong_FromUnsignedLongLong(tensor->shape[axis]);
        if (!length || PyTuple_SetItem(shape, axis, length) != 0)
            Py_CLEAR(shape);
    }
    return shape;
}

static PyObject *as_parts(latentd_batch *batch, latentd_tensor tensor) {
    if (!batch && !detach(&tensor))
        return PyErr_NoMemory();
    PyObject *lease = lease_new(batch, tensor.data, tensor_size(&tensor));
    if (!lease && !batch)
        free(tensor.data);
    return lease ? Py_BuildValue("(NNI)", lease, lease_shape(&tensor), tensor.dtype) : NULL;
}

static PyObject *make_tensor(latentd_batch *batch, latentd_tensor which, int form,
                             PyObject *maker) {
    PyObject *raw = form == FORM_CAPSULE ? as_capsule(batch, which)
                    : form == FORM_PARTS ? as_parts(batch, which)
                                         : PyLong_FromVoidPtr(which.data);
    PyObject *tensor = raw ? PyObject_CallFunctionObjArgs(maker, raw, NULL) : NULL;
    Py_XDECREF(raw);
    return tensor;
}

/* A larger field stays in the ring, which has only a few slots to hold. Once those are held,
 * batches are copied out, and their narrow fields are parted from them whatever their size. */
static bool is_narrow(const latentd_batch *batch, const latentd_tensor *field) {
    const struct slot_view *view = (const struct slot_view *)batch;
    uint64_t size = tensor_size(field);
    return size <= view->field_bytes / NARROW_SHARE &&
           (size <= MOST_COPIED_FROM_RING || view->copy);
}

PyObject *lease_make_field(latentd_batch *batch, size_t index, int form, PyObject *maker) {
    const latentd_tensor *field = &batch->fields[index];
    return make_tensor(is_narrow(batch, field) ? NULL : batch, *field, form, maker);
}

static PyObject *lease_address(PyObject *self, PyObject *unused) {
    (void)unused;
    return PyLong_FromVoidPtr(((Lease *)self)->batch);
}

static PyObject *lease_tensor(PyObject *self, PyObject *arguments) {
    Py_ssize_t extra;
    int form;
    PyObject *maker;
    latentd_batch *batch = ((Lease *)self)->batch;
    if (!PyArg_ParseTuple(arguments, "niO", &extra, &form, &maker))
        return NULL;
    int64_t *const columns[] = {batch->sample_ids, batch->positions, batch->servings};
    latentd_tensor tensor = {NULL, LATENTD_I64, 1, &batch->rows, columns[(size_t)extra % 3]};
    return tensor.data ? make_tensor(NULL, tensor, form, maker) : Py_NewRef(Py_None);
}

static PyObject *lease_layout(PyObject *self, PyObject *arguments) {
    Py_ssize_t field;
    latentd_layout layout;
    int form;
    PyObject *maker;
    latentd_batch *batch = ((Lease *)self)->batch;
    if (!PyArg_ParseTuple(arguments, "nIiO", &field, &layout, &form, &maker))
        return NULL;
    const latentd_tensor *tensor = latentd_batch_layout(batch, (size_t)field, layout);
    if (!tensor)
        Py_RETURN_NONE;
    return tensor->rank ? make_tensor(NULL, *tensor, form, maker)
                        : PyLong_FromLongLong(*(const int64_t *)tensor->data);
}

static PyObject *lease_labels(PyObject *self, PyObject *which) {
    const latentd_batch *batch = ((Lease *)self)->batch;
    if (!batch->keys || !batch->metas)
        Py_RETURN_NONE;
    const char *const *texts = which == Py_True ? batch->metas : batch->keys->strings;
    PyObject *list = PyList_New((Py_ssize_t)batch->rows);
    for (Py_ssize_t i = 0; list && i < (Py_ssize_t)batch->rows; i++) {
        PyObject *item =
            texts ? Py_BuildValue("z", texts[i]) : PyLong_FromLongLong(batch->keys->integers[i]);
        if (!item || PyList_SetItem(list, i, item) != 0)
            Py_CLEAR(list);
    }
    return list;
}

static PyObject *lease_counts(PyObject *self, PyObject *unused) {
    (void)unused;
    const latentd_batch *batch = ((Lease *)self)->batch;
    typedef unsigned long long count;
    return Py_BuildValue("(KKKKKNKd)", (count)batch->epoch, (count)batch->step, (count)batch->valid,
                         (count)batch->global_valid, (count)batch->global_step,
                         PyBool_FromLong(batch->ends_step), (count)batch->global_tokens,
                         batch->global_mask_sum);
}

static PyMethodDef lease_methods[] = {
    {"tensor", lease_tensor, METH_VARARGS, NULL}, {"layout", lease_layout, METH_VARARGS, NULL},
    {"labels", lease_labels, METH_O, NULL},       {"address", lease_address, METH_NOARGS, NULL},
    {"counts", lease_counts, METH_NOARGS, NULL},  {0},
};

static PyGetSetDef lease_attributes[] = {
    {.name = "__array_interface__", .get = lease_array_interface},
    {0},
};

static PyType_Slot lease_slots[] = {
    {Py_tp_dealloc, lease_free},
    {Py_tp_methods, lease_methods},
    {Py_tp_getset, lease_attributes},
    {0},
};

static PyType_Spec lease_spec = {"latentd._native.Lease", sizeof(Lease), 0,
                                 Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                                 lease_slots};

int lease_add_type(PyObject *module) {
    lease_type = (PyTypeObject *)PyType_FromSpec(&lease_spec);
    return lease_type ? PyModule_AddType(module, lease_type) : -1;
}
