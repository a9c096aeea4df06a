/* The parts of the Python package that ctypes cannot do well. _native.pyi describes them. */
#pragma once

#include <Python.h>

#include "latentd.h"

/* These return -1, or NULL, with an exception set on failure. */
int lease_add_type(PyObject *module);
int pass_add_type(PyObject *module);

/* Retains the batch. As a buffer, the lease is those bytes. */
PyObject *lease_new(latentd_batch *batch, void *bytes, uint64_t size);
/* Calls `maker` with one of the batch's tensors as a DLPack capsule, or else as (buffer, shape,
 * dtype). */
PyObject *lease_make_tensor(latentd_batch *batch, latentd_tensor which, bool capsules,
                            PyObject *maker);
