/* For a build without the CUDA Toolkit, where no stream ever has a `gpu`. */
#include "client/lib/core/public.h"
#include "client/lib/gpu/probe.h"

const char *latentd_cuda_lacks(void) {
    return "this latentd was built without the CUDA Toolkit's headers, so it lacks asynchronous "
           "copies and NCCL; build it where cuda.h and nccl.h are, or with -Dtoolkit_include=DIR";
}

latentd_status latentd_stream_use_cuda(latentd_stream *stream, const latentd_cuda_options *options,
                                       latentd_error *error) {
    (void)stream, (void)options;
    return FAIL(internal(error), CODE_INVALID, "%s", latentd_cuda_lacks());
}

int gpu_probe(int *count, struct error *err) {
    *count = 0;
    return FAIL(err, CODE_INVALID, "%s", latentd_cuda_lacks());
}
