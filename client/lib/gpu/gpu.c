/* Each call hands over the first upload, and starts those after it as far as the ring has them, so
 * that they are copied during the caller's step. There is no thread. The stream's position counts
 * only what was handed over. */
#include "client/lib/gpu/broadcast.h"
#include "client/lib/gpu/uploads.h"
#include "client/lib/stream/stream.h"
#include "proto/clock.h"

#include <stdlib.h>

#define USUAL_AHEAD 2
#define MOST_AHEAD 8

struct gpu {
    struct context context;
    struct uploads uploads;
    struct broadcast *broadcast;
    unsigned ahead;
    uint64_t first_ticket; /* Of the queue. */
    struct error pinning;
};

static uint64_t queued(const struct gpu *gpu) {
    return gpu->uploads.begun - gpu->uploads.handed;
}

/* A seek makes the queue useless, and a restart or a loaded state the ring too. */
static void match_stream(latentd_stream *stream) {
    struct gpu *gpu = stream->gpu;
    if (gpu->uploads.ring != stream->session->ring) {
        uploads_use_ring(&gpu->uploads, stream->session->ring, &gpu->pinning);
        stream->info.path_reason = gpu->uploads.pinned ? NULL : gpu->pinning.message;
        latentd_stream_set_path(stream,
                                gpu->uploads.pinned ? LATENTD_PATH_PINNED : LATENTD_PATH_PAGEABLE);
    }
    if (gpu->first_ticket != stream->ticket)
        uploads_drop_queued(&gpu->uploads);
    gpu->first_ticket = stream->ticket;
}

static int check_options(const latentd_stream *stream, const latentd_cuda_options *options,
                         struct error *err) {
    if (stream->gpu)
        return FAIL(err, CODE_INVALID, "the stream has a device already");
    if (options->ahead > MOST_AHEAD)
        return FAIL(err, CODE_INVALID, "copies run at most %d batches ahead, not %u", MOST_AHEAD,
                    options->ahead);
    if (options->allocate && options->buffer_count)
        return FAIL(err, CODE_INVALID, "give buffers or an allocator, not both");
    for (size_t i = 0; i < options->buffer_count; i++)
        if (!options->buffers || !options->buffers[i] ||
            options->buffer_bytes < stream->info.batch_bytes)
            return FAIL(err, CODE_INVALID,
                        "each buffer needs the stream's batch_bytes, %llu, and buffer %zu has %llu",
                        (unsigned long long)stream->info.batch_bytes, i,
                        options->buffers && options->buffers[i]
                            ? (unsigned long long)options->buffer_bytes
                            : 0);
    if (options->communicator && stream->request->replica_role == LATENTD_REPLICA_READS)
        return FAIL(err, CODE_INVALID,
                    "a communicator needs a stream whose replica_role is to send or to receive");
    return CODE_OK;
}

static int set_up(latentd_stream *stream, const latentd_cuda_options *options, struct error *err) {
    struct gpu *gpu = stream->gpu;
    gpu->ahead = options->ahead ? options->ahead : USUAL_AHEAD;
    TRY(uploads_open(&gpu->uploads, &gpu->context, options, err));
    if (options->communicator)
        TRY(broadcast_open(options, stream->request->replica_role == LATENTD_REPLICA_SENDS,
                           &gpu->broadcast, err));
    if (ring_header(stream->session->ring))
        match_stream(stream);
    return CODE_OK;
}

static void gpu_close(latentd_stream *stream) {
    struct gpu *gpu = stream->gpu;
    stream->gpu = NULL;
    if (!gpu)
        return;
    /* A forked child leaves all that it inherited alone. */
    if (gpu->context.handle && context_enter(&gpu->context, NULL) == CODE_OK) {
        uploads_close(&gpu->uploads);
        broadcast_close(gpu->broadcast);
        context_leave();
    }
    context_release(&gpu->context);
    free(gpu);
}

static int await_broadcasts(latentd_stream *stream, unsigned most, struct error *err) {
    struct broadcast *broadcast = stream->gpu->broadcast;
    return broadcast ? broadcast_wait(broadcast, most, &stream->client->interrupt, err) : CODE_OK;
}

/* The daemon may be waiting for a slot that a copy still reads, so only then is the doorbell
 * enough. */
static int await_slot(latentd_stream *stream, uint64_t deadline, unsigned *slot,
                      struct error *err) {
    struct uploads *uploads = &stream->gpu->uploads;
    uint64_t start = clock_now();
    int code = CODE_OK;
    while (code == CODE_OK && uploads->freed < uploads->begun &&
           !ring_find(uploads->ring, stream->ticket, slot)) {
        code = pause_polling(start, deadline, &stream->client->interrupt, err);
        if (code == CODE_OK)
            code = uploads_reclaim(uploads, err);
        if (code == CODE_OK)
            code = await_broadcasts(stream, BROADCASTS_IN_FLIGHT, err);
    }
    stream->info.waited_ns += clock_now() - start;
    return code == CODE_OK ? stream_await(stream, deadline, slot, err) : code;
}

/* Each wait may run the caller's `interrupted`, so the context is restored after it. */
static int next_in_context(latentd_stream *stream, CUstream consumer, uint64_t deadline,
                           latentd_batch **out, struct error *err) {
    struct gpu *gpu = stream->gpu;
    unsigned slot;
    TRY(stream_start(stream, err));
    context_restore(&gpu->context);
    match_stream(stream);
    TRY(uploads_reclaim(&gpu->uploads, err));
    if (queued(gpu) == 0) {
        TRY(await_slot(stream, deadline, &slot, err));
        context_restore(&gpu->context);
        int code = uploads_begin(&gpu->uploads, slot, stream_position(stream, 0), err);
        stream->started = code == CODE_OK; /* After a failure, the batch is made again. */
        TRY(code);
    }
    latentd_batch *batch;
    TRY(uploads_order(&gpu->uploads, consumer, &batch, err));
    if (gpu->broadcast) {
        TRY(await_broadcasts(stream, BROADCASTS_IN_FLIGHT - 1, err));
        context_restore(&gpu->context);
        TRY(broadcast_batch(gpu->broadcast, batch, consumer, err));
    }
    uploads_pop(&gpu->uploads);
    stream_advance(stream, batch);
    gpu->first_ticket = stream->ticket;
    *out = batch;

    /* Whatever stops this is reported when that batch's turn comes. */
    while (queued(gpu) < gpu->ahead &&
           ring_find(gpu->uploads.ring, stream->ticket + queued(gpu), &slot) &&
           uploads_begin(&gpu->uploads, slot, stream_position(stream, queued(gpu)), NULL) ==
               CODE_OK)
        continue;
    return CODE_OK;
}

static int gpu_next(latentd_stream *stream, void *consumer, uint64_t deadline,
                    latentd_batch **batch, struct error *err) {
    TRY(context_enter(&stream->gpu->context, err));
    int code = next_in_context(stream, consumer, deadline, batch, err);
    context_leave();
    return code;
}

static int gpu_synchronize(latentd_stream *stream, struct error *err) {
    TRY(context_enter(&stream->gpu->context, err));
    int code = await_broadcasts(stream, 0, err);
    context_leave();
    return code;
}

static bool gpu_is_broken(const latentd_stream *stream) {
    return broadcast_has_failed(stream->gpu->broadcast);
}

latentd_status latentd_stream_use_cuda(latentd_stream *stream, const latentd_cuda_options *given,
                                       latentd_error *error) {
    static const struct gpu_ops ops = {gpu_next, gpu_synchronize, gpu_is_broken, gpu_close};
    struct error *err = internal(error);
    latentd_cuda_options options = {0};
    if (given)
        TRY(public_copy_struct(&options, sizeof options, given, err));
    TRY(check_options(stream, &options, err));
    stream->gpu_ops = &ops;
    struct gpu *gpu = stream->gpu = calloc(1, sizeof *gpu);
    int code = gpu ? context_retain(&gpu->context, options.device, err) : FAIL_MEMORY(err);
    if (code == CODE_OK && (code = context_enter(&gpu->context, err)) == CODE_OK) {
        code = set_up(stream, &options, err);
        context_leave();
    }
    if (code != CODE_OK)
        gpu_close(stream);
    return code;
}
