#include "client/lib/stream/stream.h"

#include "client/lib/dataset/mixture.h"
#include "client/lib/stream/bucket_sizes.h"
#include "proto/clock.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define RELEASE_TIMEOUT (2 * SECOND)

void session_close(struct session *session) {
    if (!session)
        return;
    connection_hang_up(&session->conn);
    ring_close(session->ring);
    frame_free_message(session->mixture);
    free(session);
}

/* The stream's request, for the version that it has been reading. It borrows `dataset`. */
static Wire__OpenStream current_request(const latentd_stream *stream, Wire__DatasetRef *dataset) {
    Wire__OpenStream request = *stream->request;
    if (request.mixture) {
        request.mixture = stream->session ? stream->session->mixture : request.mixture;
        return request;
    }
    *dataset = *request.dataset;
    request.dataset = dataset;
    if (stream->session && !stream_follows(stream)) {
        const Wire__Dataset *current = ring_plan(stream->session->ring)->dataset;
        dataset->version = current->version;
        dataset->view = current->view;
        dataset->digest = wire_bytes(current->digest.data, current->view ? current->digest.len : 0);
    }
    return request;
}

int stream_preview(const latentd_stream *stream, Wire__Reply **reply, struct error *err) {
    Wire__DatasetRef dataset;
    Wire__OpenStream request = current_request(stream, &dataset);
    return client_call(stream->client, &WIRE_REQUEST(PREVIEW, preview, &request),
                       WIRE__REPLY__BODY_JSON, reply, err);
}

static int open_ring(struct session *session, Wire__OpenStream *request, struct error *err) {
    Wire__Reply *reply;
    TRY(connection_call(&session->conn, &WIRE_REQUEST(OPEN_STREAM, open_stream, request),
                        WIRE__REPLY__BODY_STREAM, &reply, err));
    return ring_open(&session->conn, reply, &session->ring, err);
}

/* A stream that connects again keeps the sizes that it had. */
static int open_with_sizes(const latentd_stream *stream, Wire__OpenStream request, bool again,
                           struct session *session, struct error *err) {
    Wire__OpenStream__Samples samples = *request.samples;
    struct buffer sizes = {0};
    struct bucket_sizer sizer = {stream->size_of_bucket, stream->size_context,
                                 stream->sized_per_rank};
    int code = again ? CODE_OK : bucket_sizes_ask(sizer, &session->conn, &request, &sizes, err);
    const Wire__Stream *before = again ? ring_plan(stream->session->ring) : NULL;
    samples.n_bucket_batches = before ? before->n_bucket_batches : BUFFER_COUNT(sizes, uint64_t);
    samples.bucket_batches = before ? before->bucket_batches : sizes.data;
    request.samples = &samples;
    if (code == CODE_OK)
        code = open_ring(session, &request, err);
    buffer_free(&sizes);
    return code;
}

static int dial(latentd_stream *stream, Wire__OpenStream *request, const struct data_ref *ref,
                struct session *session, struct error *err) {
    if (request->mixture) {
        if (!(request->mixture = session->mixture = frame_copy_message(&request->mixture->base)))
            return FAIL_MEMORY(err);
        if (ref && !mixture_set_digests(session->mixture, ref->sources))
            return FAIL(err, CODE_INVALID, "it is not of a mixture of %zu datasets",
                        session->mixture->n_parts);
    }
    TRY(client_dial(stream->client, &session->conn, err));
    return stream->size_of_bucket
               ? open_with_sizes(stream, *request, stream->session && !ref, session, err)
               : open_ring(session, request, err);
}

/* Opens the stream's request, on other data if `ref` is not NULL. */
static int session_open(latentd_stream *stream, const struct data_ref *ref, struct session **out,
                        struct error *err) {
    Wire__DatasetRef dataset = WIRE__DATASET_REF__INIT;
    Wire__OpenStream request = current_request(stream, &dataset);
    Wire__OpenStream__Packs packs;
    Wire__OpenStream__Rows rows;
    Wire__OpenStream__Following following;
    if (stream_follows(stream)) {
        rows = *request.rows;
        following = *rows.following;
        following.resumes = stream->session || following.start;
        if (stream->session)
            following.start = ref ? ref->start : ring_plan(stream->session->ring)->log_start;
        rows.following = &following;
        request.rows = &rows;
    } else if (ref) {
        dataset.view = dataset.view && !stream->session;
        dataset.digest = wire_bytes(&ref->digest, sizeof ref->digest);
        request.max_steps = request.max_steps ? ref->steps : 0;
    }
    if (ref && stream->adopts_packs) {
        packs = *request.packs;
        packs.packs_per_step = ref->global_batch;
        request.packs = &packs;
    }
    struct session *session = calloc(1, sizeof *session);
    int code = session ? dial(stream, &request, ref, session, err) : FAIL_MEMORY(err);
    if (code == CODE_OK)
        *out = session;
    else
        session_close(session);
    return code;
}

struct replacement {
    latentd_stream *stream;
    const struct data_ref *ref;
    struct session **out;
};

static int open_replacement(void *context, struct error *err) {
    const struct replacement *wanted = context;
    struct connection *conn = &wanted->stream->session->conn;
    int code = session_open(wanted->stream, wanted->ref, wanted->out, err);
    if (code != CODE_BUDGET || !connection_is_open(conn))
        return code;
    connection_hang_up(conn);
    return session_open(wanted->stream, wanted->ref, wanted->out, err);
}

int session_open_instead(latentd_stream *stream, const struct data_ref *ref, struct session **out,
                         struct error *err) {
    return client_retry(stream->client, open_replacement, &(struct replacement){stream, ref, out},
                        err);
}

struct phrase session_digest(const struct session *session) {
    const Wire__Stream *plan = ring_plan(session->ring);
    ProtobufCBinaryData digest =
        plan->log_identity.len ? plan->log_identity : plan->dataset->digest;
    return phrase_hex(digest.data, digest.len);
}

uint64_t session_batches_per_step(const latentd_stream *stream, const struct session *session) {
    if (stream->request->kind_case != WIRE__OPEN_STREAM__KIND_PACKS)
        return 1;
    return max_u64(ring_plan(session->ring)->global_batch / stream->request->data_size, 1);
}

void stream_adopt(latentd_stream *stream, struct session *session) {
    const Wire__Stream *plan = ring_plan(session->ring);
    session_close(stream->session);
    stream->session = session;
    stream->started = false;
    stream->digest = session_digest(session);
    latentd_stream_info *info = &stream->info;
    info->version = plan->dataset->version;
    info->digest = stream->digest.text;
    info->steps = plan->steps;
    info->batches_per_step = session_batches_per_step(stream, session);
    info->global_batch_size = plan->global_batch;
    info->eligible = plan->eligible;
    info->dropped = plan->dropped;
    info->max_tokens = plan->max_tokens;
    info->skipped = plan->skipped;
    info->poor_mixing = plan->poor_mixing;
    info->better_window = plan->better_window;
    info->better_block = plan->better_block;
    info->batch_bytes = ring_batch_bytes(session->ring);
    latentd_stream_set_path(stream, info->path);
    if (stream->request->max_steps)
        stream->request->max_steps = plan->steps / info->batches_per_step;
    if (stream->adopts_packs)
        stream->request->packs->packs_per_step = plan->global_batch;
}

int stream_attach(void *context, struct error *err) {
    latentd_stream *stream = context;
    if (stream->session && connection_is_open(&stream->session->conn))
        return CODE_OK;
    struct session *session;
    TRY(session_open(stream, NULL, &session, err));
    if (stream->session && ring_plan(session->ring)->order_version !=
                               ring_plan(stream->session->ring)->order_version) {
        session_close(session);
        return FAIL(err, CODE_PROTOCOL,
                    "the daemon was restarted as a release that shuffles differently");
    }
    if (stream->session && strcmp(session_digest(session).text, stream->digest.text) != 0) {
        session_close(session);
        return FAIL(err, CODE_NOT_FOUND,
                    "the dataset's old versions were dropped while this loader was away, so its "
                    "order is gone; make a new loader");
    }
    if (!stream->session)
        stream->info.own_data_epoch = UINT64_MAX;
    stream->info.reconnections += stream->session != NULL;
    stream_adopt(stream, session);
    return CODE_OK;
}

/* The end of an epoch and the start of the next are one place to the daemon. */
static Wire__Seek place_of(const latentd_stream *stream, uint64_t epoch, uint64_t step) {
    Wire__Seek place = WIRE__SEEK__INIT;
    place.epoch = epoch + step / stream->info.steps;
    place.step = step % stream->info.steps;
    return place;
}

static void show_progress(const latentd_stream *stream) {
    struct ring_header *header = ring_header(stream->session->ring);
    if (!header)
        return;
    atomic_store_explicit(&header->epoch, stream->info.epoch, memory_order_relaxed);
    atomic_store_explicit(&header->step, stream->info.step, memory_order_relaxed);
    atomic_store_explicit(&header->waited_ns, stream->info.waited_ns, memory_order_relaxed);
}

static int send_position(latentd_stream *stream, struct error *err) {
    if (stream->started)
        return CODE_OK;
    Wire__Seek place = place_of(stream, stream->info.epoch, stream->info.step);
    Wire__Reply *reply;
    show_progress(stream);
    TRY(connection_call(&stream->session->conn, &WIRE_REQUEST(SEEK, seek, &place),
                        WIRE__REPLY__BODY_FIRST_TICKET, &reply, err));
    stream->ticket = reply->first_ticket;
    stream->started = true;
    frame_free_message(reply);
    ring_skip_to(stream->session->ring, stream->ticket);
    return CODE_OK;
}

/* Gives NULL if that epoch has the data of the current one. */
static int open_for_epoch(latentd_stream *stream, uint64_t epoch, struct session **session,
                          struct error *err) {
    bool own = epoch >= stream->info.own_data_epoch;
    *session = NULL;
    if (!stream->info.data_differs || own == (stream->info.epoch >= stream->info.own_data_epoch))
        return CODE_OK;
    int code = session_open_instead(stream, own ? &stream->own : &stream->saved, session, err);
    if (code != CODE_OK)
        error_prefix(err, "epoch %" PRIu64 " cannot open %s data", epoch,
                     own ? "the loader's own" : "the saved state's");
    return code;
}

latentd_status latentd_seek(latentd_stream *stream, uint64_t epoch, uint64_t step,
                            latentd_error *error) {
    latentd_stream_info *info = &stream->info;
    struct session *session = NULL;
    if (epoch < INT64_MAX)
        TRY(open_for_epoch(stream, epoch, &session, internal(error)));
    uint64_t steps = session ? ring_plan(session->ring)->steps : info->steps;
    if (step > steps || epoch >= INT64_MAX) {
        session_close(session);
        return FAIL(internal(error), CODE_INVALID,
                    "cannot seek to step %" PRIu64 " of epoch %" PRIu64 ": an epoch has %" PRIu64
                    " steps, and its number is below 2^63",
                    step, epoch, steps);
    }
    if (session)
        stream_adopt(stream, session);
    Wire__Seek from = place_of(stream, info->epoch, info->step), to = place_of(stream, epoch, step);
    stream->started &= from.epoch == to.epoch && from.step == to.step;
    info->epoch = epoch;
    info->step = step;
    show_progress(stream);
    /* This only gives the daemon a head start. If it is away, latentd_next() waits for it. */
    int code = send_position(stream, internal(error));
    return code == CODE_UNAVAILABLE ? CODE_OK : code;
}

int stream_start(latentd_stream *stream, struct error *err) {
    TRY(stream_attach(stream, err));
    return send_position(stream, err);
}

int stream_await(latentd_stream *stream, uint64_t deadline, unsigned *slot, struct error *err) {
    int code = ring_await(stream->session->ring, stream->ticket, deadline,
                          &stream->client->interrupt, slot, &stream->info.waited_ns, err);
    if (code == CODE_UNAVAILABLE)
        connection_close(&stream->session->conn);
    return code;
}

struct position stream_position(const latentd_stream *stream, uint64_t ahead) {
    Wire__Seek place = place_of(stream, stream->info.epoch, stream->info.step + ahead);
    return (struct position){place.epoch, place.step, stream->info.batches_per_step};
}

void stream_advance(latentd_stream *stream, const latentd_batch *batch) {
    stream->ticket++;
    stream->info.step++;
    stream->info.batches++;
    stream->info.bytes += ((const struct slot_view *)batch)->field_bytes;
    atomic_fetch_add_explicit(&ring_header(stream->session->ring)->batches, 1,
                              memory_order_relaxed);
    show_progress(stream);
}

static int next_on_host(latentd_stream *stream, uint64_t deadline, latentd_batch **batch,
                        struct error *err) {
    unsigned slot;
    TRY(stream_start(stream, err));
    TRY(stream_await(stream, deadline, &slot, err));
    int code = ring_take(stream->session->ring, slot, stream_position(stream, 0), batch,
                         &stream->info.copies, err);
    stream->started = code == CODE_OK; /* After a failure, the batch is made again. */
    if (code == CODE_OK)
        stream_advance(stream, *batch);
    return code;
}

bool latentd_ready(const latentd_stream *stream) {
    return !stream->gpu && stream->started && stream->info.step < stream->info.steps &&
           connection_is_open(&stream->session->conn) &&
           ring_can_lend(stream->session->ring, stream->ticket);
}

static int end_epoch(latentd_stream *stream, struct error *err) {
    struct session *session;
    TRY(latentd_stream_synchronize(stream, (latentd_error *)err));
    TRY(open_for_epoch(stream, stream->info.epoch + 1, &session, err));
    if (session)
        stream_adopt(stream, session);
    stream->info.epoch++;
    stream->info.step = 0;
    show_progress(stream);
    return FAIL(err, CODE_END, "the epoch is over");
}

latentd_status latentd_next_on(latentd_stream *stream, void *consumer, int timeout_ms,
                               latentd_batch **batch, latentd_error *error) {
    struct error *err = internal(error);
    latentd_stream_info *info = &stream->info;
    if (info->step == info->steps)
        return end_epoch(stream, err);
    uint64_t deadline =
        timeout_ms < 0 ? NO_DEADLINE : clock_now() + (uint64_t)timeout_ms * MILLISECOND;
    for (;;) {
        int code = stream->gpu ? stream->gpu_ops->next(stream, consumer, deadline, batch, err)
                               : next_on_host(stream, deadline, batch, err);
        if (code == CODE_END) {
            stream->outage = (struct outage){0};
            info->dropped = ring_dropped_at_end(stream->session->ring);
            return end_epoch(stream, err);
        }
        if (code != CODE_UNAVAILABLE && (code != CODE_TIMEOUT || timeout_ms < 0 ||
                                         (stream->gpu && stream->gpu_ops->is_broken(stream)))) {
            stream->outage = (struct outage){0};
            return code;
        }
        uint64_t before = clock_now();
        if (code == CODE_UNAVAILABLE)
            TRY(client_back_off(stream->client, &stream->outage, err));
        uint64_t now = clock_now();
        info->waited_ns += now - before;
        if (now >= deadline)
            return FAIL(err, CODE_TIMEOUT, "no batch came within %d ms", timeout_ms);
    }
}

latentd_status latentd_next(latentd_stream *stream, int timeout_ms, latentd_batch **batch,
                            latentd_error *error) {
    return latentd_next_on(stream, NULL, timeout_ms, batch, error);
}

latentd_status latentd_stream_synchronize(latentd_stream *stream, latentd_error *error) {
    return stream->gpu ? stream->gpu_ops->synchronize(stream, internal(error)) : CODE_OK;
}

void latentd_stream_set_path(latentd_stream *stream, latentd_path path) {
    struct ring_header *header = ring_header(stream->session->ring);
    stream->info.path = path;
    if (header)
        header->path = path;
}

const char *latentd_stream_bottleneck(const latentd_stream *stream) {
    const struct ring_header *header = ring_header(stream->session->ring);
    if (header && header->awaited == stream->info.step + 1)
        return bottleneck_name(BOTTLENECK_PRODUCER);
    return bottleneck_name(header ? header->bottleneck : BOTTLENECK_TRAINER);
}

const latentd_stream_info *latentd_stream_describe(const latentd_stream *stream) {
    return &stream->info;
}

static int release_cursor(void *context, struct error *err) {
    latentd_stream *stream = context;
    Wire__Release release = WIRE__RELEASE__INIT;
    TRY(stream_attach(stream, err));
    return connection_call(&stream->session->conn, &WIRE_REQUEST(RELEASE, release, &release),
                           WIRE__REPLY__BODY__NOT_SET, NULL, err);
}

latentd_status latentd_stream_release_cursor(latentd_stream *stream, latentd_error *error) {
    return client_retry(stream->client, release_cursor, stream, internal(error));
}

void latentd_stream_close(latentd_stream *stream) {
    if (!stream)
        return;
    /* Failing that, the cursor expires. A forked child has no connection, and leaves it alone. */
    if (stream->owns_cursor && stream->session && connection_is_open(&stream->session->conn)) {
        stream->session->conn.deadline = clock_now() + RELEASE_TIMEOUT;
        stream->session->conn.interrupt = NULL;
        release_cursor(stream, NULL);
    }
    if (stream->gpu)
        stream->gpu_ops->close(stream);
    session_close(stream->session);
    free(stream->own.sources);
    free(stream->saved.sources);
    frame_free_message(stream->request);
    client_release(stream->client);
    free(stream);
}
