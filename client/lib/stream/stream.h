/* A stream is its request and its position. The connection and the ring can be made again from
 * those at any time, which is all that a restart, a fork or a loaded state needs. */
#pragma once

#include "client/lib/core/client.h"
#include "client/lib/stream/ring.h"
#include "proto/bounds.h"
#include "proto/hash.h"

/* One opening of the stream at the daemon. */
struct session {
    struct connection conn;
    struct ring *ring;
    Wire__Mixture *mixture; /* With the digests that it was opened on; NULL for one dataset. */
};

/* Data that a stream can be opened on. */
struct data_ref {
    struct hash digest;
    uint64_t steps, global_batch;
    char *sources;  /* A mixture's digests. A stream owns those of its two. */
    uint64_t start; /* A follower's. */
};

/* How a stream's batches reach a device. gpu/gpu.c sets these. */
struct gpu_ops {
    /* One attempt at the next batch, which fails as ring_await() does. */
    int (*next)(latentd_stream *stream, void *consumer, uint64_t deadline, latentd_batch **batch,
                struct error *err);
    int (*synchronize)(latentd_stream *stream, struct error *err); /* Waits for the broadcasts. */
    bool (*is_broken)(const latentd_stream *stream); /* A broadcast has failed, for good. */
    void (*close)(latentd_stream *stream);           /* Waits for the copies. Batches stay valid. */
};

struct latentd_stream {
    latentd_client *client;
    Wire__OpenStream *request;
    bool sized_per_rank;
    latentd_bucket_sizer *size_of_bucket; /* NULL if all buckets have one batch size. */
    void *size_context;
    bool owns_cursor;
    bool adopts_packs;       /* A state may change its packs per step. */
    struct session *session; /* Its connection is closed while the daemon is away. */
    bool started;            /* `ticket` is the batch at our position. */
    uint64_t ticket;
    struct outage outage;
    struct gpu *gpu; /* NULL if batches stay on the host. */
    const struct gpu_ops *gpu_ops;
    struct phrase digest;
    latentd_stream_info info;

    bool filled[MAX_MIXED]; /* As in the dataset that it was opened on. */
    /* Set by the first load. Epochs before `info.own_data_epoch` are served from `saved`. */
    struct data_ref own, saved;
};

static inline bool stream_follows(const latentd_stream *stream) {
    const Wire__OpenStream *request = stream->request;
    return request->kind_case == WIRE__OPEN_STREAM__KIND_ROWS && request->rows->following;
}

/* Opens the stream's request on other data, waiting for a daemon that is away. With room for only
 * one window, it hangs up the stream's session, which is opened again when it is needed. */
int session_open_instead(latentd_stream *stream, const struct data_ref *ref, struct session **out,
                         struct error *err);
void session_close(struct session *session);
/* Of its version or mixture; for a follower, of its commit log. */
struct phrase session_digest(const struct session *session);
uint64_t session_batches_per_step(const latentd_stream *stream, const struct session *session);

int stream_preview(const latentd_stream *stream, Wire__Reply **reply, struct error *err);

/* Makes the stream use this session and its version from now on. */
void stream_adopt(latentd_stream *stream, struct session *session);
/* One attempt to give the stream in `context` an open session, if it has none. */
int stream_attach(void *context, struct error *err);

/* The steps of taking a batch: have the daemon fill from our position; wait for the slot, as
 * ring_await() does; and count the batch once it is the caller's. */
int stream_start(latentd_stream *stream, struct error *err);
int stream_await(latentd_stream *stream, uint64_t deadline, unsigned *slot, struct error *err);
struct position stream_position(const latentd_stream *stream, uint64_t ahead);
void stream_advance(latentd_stream *stream, const latentd_batch *batch);
