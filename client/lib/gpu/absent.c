/* For a build without the CUDA Toolkit, where no stream ever has a `gpu`. */
#include "client/lib/gpu/gpu.h"

const char *latentd_cuda_lacks(void) {
    return "this latentd was built without the CUDA Toolkit's headers, so it lacks asynchronous "
           "copies and NCCL; build it where cuda.h and nccl.h are, or with -Dtoolkit_include=DIR";
}

static int lacking(struct error *err) {
    return FAIL(err, CODE_INVALID, "%s", latentd_cuda_lacks());
}

int gpu_open(latentd_stream *stream, const latentd_cuda_options *options, struct error *err) {
    (void)stream, (void)options;
    return lacking(err);
}

void gpu_close(struct gpu *gpu) {
    (void)gpu;
}

int gpu_next(latentd_stream *stream, void *consumer, uint64_t deadline, latentd_batch **batch,
             struct error *err) {
    (void)stream, (void)consumer, (void)deadline, (void)batch;
    return lacking(err);
}

int gpu_synchronize(latentd_stream *stream, struct error *err) {
    (void)stream;
    return lacking(err);
}

bool gpu_is_broken(const struct gpu *gpu) {
    (void)gpu;
    return false;
}
