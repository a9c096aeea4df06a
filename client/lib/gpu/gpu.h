/* A stream's way to a CUDA device. absent.c stands in for it in a build without the toolkit. */
#pragma once

#include "client/lib/stream/stream.h"

/* Gives the stream its `gpu`. */
int gpu_open(latentd_stream *stream, const latentd_cuda_options *options, struct error *err);
/* Waits for the copies. Batches stay valid. */
void gpu_close(struct gpu *gpu);

/* One attempt at the next batch, which fails as ring_await() does. */
int gpu_next(latentd_stream *stream, void *consumer, uint64_t deadline, latentd_batch **batch,
             struct error *err);
/* Waits for the broadcasts so far. */
int gpu_synchronize(latentd_stream *stream, struct error *err);
/* A broadcast has failed, which every later call reports. */
bool gpu_is_broken(const struct gpu *gpu);
