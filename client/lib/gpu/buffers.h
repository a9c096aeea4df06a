/* Device memory for whole batches: the caller's, or our own. A buffer is written again only after
 * the work that its last user had queued when it released the batch. The pool lives as long as its
 * stream or any batch. Calls need the context, but for buffer_return(). */
#pragma once

#include "client/lib/gpu/driver.h"
#include "latentd.h"

struct buffers;

struct device_buffer {
    struct buffers *pool;
    struct device_buffer *next; /* Among the free ones, oldest first. */
    CUdeviceptr memory;
    uint64_t size;
    CUevent released;
    CUstream user; /* Set it to the stream whose work must end before the next use. */
};

int buffers_open(const latentd_cuda_options *options, struct buffers **out, struct error *err);
void buffers_close(struct buffers *pool);

/* Makes `writer` wait, if need be, until the buffer is free. */
int buffers_take(struct buffers *pool, uint64_t size, CUstream writer, struct device_buffer **out,
                 struct error *err);
/* From any thread. */
void buffer_return(void *buffer);
