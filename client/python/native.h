/* The parts of the Python package that ctypes cannot do well. _native.pyi describes them. */
#pragma once

#include <Python.h>

#include "latentd.h"

/* These return -1, or NULL, with an exception set on failure. */
int lease_add_type(PyObject *module);
int pass_add_type(PyObject *module);

/* Retains the batch, or without one takes over the bytes. To NumPy, the lease is those bytes. */
PyObject *lease_new(latentd_batch *batch, void *bytes, uint64_t size);
/* What a maker is given: (lease, shape, dtype), a DLPack capsule, or an address on a device. */
enum form { FORM_PARTS, FORM_CAPSULE, FORM_ADDRESS };

/* Calls `maker` with one of the batch's fields. */
PyObject *lease_make_field(latentd_batch *batch, size_t index, int form, PyObject *maker);
PyObject *lease_shape(const latentd_tensor *tensor);

/* Takes the exception that is set, for raise_pending() to raise once the library has returned. */
void native_keep_exception(void);

/* For latentd_cuda_options, whose context is an Uploader. */
void *allocator_allocate(void *allocator, const latentd_batch *batch, const latentd_tensor *tensor);
void allocator_discard(void *allocator, const latentd_batch *batch);
