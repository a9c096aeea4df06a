/* The ring and the journals together hold every accepted put until a flush makes it durable. Our
 * mapping outlives the daemon, so after any break the writer connects again and replays the puts
 * that the index does not have.
 *
 * Each half of the ring has a journal. One half fills while the daemon flushes the other. A put too
 * large for a half goes through in pieces, and is flushed before the call returns, while the
 * caller's memory can still be read again. */
#include "client/lib/write/writer.h"

#include "client/lib/write/encoder.h"
#include "client/lib/write/encoding_choice.h"
#include "client/lib/write/put_request.h"
#include "proto/bounds.h"
#include "proto/clock.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A writer flushes by itself when its half of the ring is full, or past any of these. */
#define JOURNAL_BYTES (4 * MIB)
#define JOURNAL_AGE (10 * SECOND)
/* A fill's samples are costly, and every rank waits for the last flush, so that is kept short. */
#define SHARED_JOURNAL_AGE (100 * MILLISECOND)
#define PIECE_BYTES (4 * MIB)
#define LONGEST_PAUSE (32 * MILLISECOND)

struct journal_entry {
    uint64_t sequence;
    size_t offset, size; /* Of its frame. 0 bytes once the daemon has refused it. */
};

struct journal {
    struct buffer entries, frames;
    uint64_t used; /* Of its half. */
    uint64_t since, last_sequence;
};

struct latentd_writer {
    latentd_client *client;
    unsigned generation;
    char *name, *fingerprint;
    bool replace_unused_fingerprint;
    uint8_t id[WRITER_ID_BYTES], dataset_id[DATASET_ID_BYTES];
    struct connection conn;
    struct mapping ring;
    uint64_t half_bytes;
    struct journal journals[2];
    unsigned half; /* That is filling. */
    uint64_t sequence, durable_sequence;
    int64_t next_key;
    uint64_t size_limit;
    bool allows_nonfinite;
    bool is_encoded; /* As the daemon said when the writer was opened. */
    struct encoding_choice encoding;
    struct hash accepted_encodings; /* The id of those that the dataset has taken from us. */
};

static void journal_clear(struct journal *journal) {
    journal->entries.size = journal->frames.size = journal->used = journal->last_sequence = 0;
}

static bool holds_puts(const latentd_writer *writer) {
    return writer->journals[0].entries.size || writer->journals[1].entries.size;
}

/* Drops the connection after anything but a plain refusal: the daemon's side of the writer may have
 * forgotten what was not flushed. */
static int after_call(latentd_writer *writer, int code) {
    if (code != CODE_OK && code != CODE_INVALID && code != CODE_CONFLICT && code != CODE_NOT_FOUND)
        connection_close(&writer->conn);
    return code;
}

static int call_once(latentd_writer *writer, const void *frame, size_t size,
                     Wire__WriterState *state, struct error *err) {
    Wire__Reply *reply;
    TRY(after_call(writer, connection_call_packed(&writer->conn, frame, size,
                                                  WIRE__REPLY__BODY_WRITER, &reply, err)));
    *state = *reply->writer;
    if (state->dataset_id.len == DATASET_ID_BYTES)
        memcpy(writer->dataset_id, state->dataset_id.data, DATASET_ID_BYTES);
    frame_free_message(reply);
    return CODE_OK;
}

/* Waiting for room here, and not in the daemon, takes none of its threads. */
static int call_packed(latentd_writer *writer, const void *frame, size_t size,
                       Wire__WriterState *state, struct error *err) {
    for (uint64_t pause = MILLISECOND;; pause = min_u64(2 * pause, LONGEST_PAUSE)) {
        TRY(call_once(writer, frame, size, state, err));
        if (!state->no_room)
            return CODE_OK;
        int code = wait_for(-1, 0, clock_now() + pause, &writer->client->interrupt, err);
        if (code != CODE_TIMEOUT)
            return after_call(writer, code);
    }
}

static int call(latentd_writer *writer, const Wire__Request *request, Wire__WriterState *state,
                struct error *err) {
    struct buffer frame = {0};
    int code = frame_pack(&request->base, &frame, err);
    if (code == CODE_OK)
        code = call_packed(writer, frame.data, frame.size, state, err);
    buffer_free(&frame);
    return code;
}

static int replay(latentd_writer *writer, const struct journal *journal, struct error *err) {
    struct journal_entry *entries = journal->entries.data;
    for (size_t i = 0; i < BUFFER_COUNT(journal->entries, struct journal_entry); i++) {
        Wire__WriterState state;
        if (entries[i].sequence <= writer->durable_sequence || entries[i].size == 0)
            continue;
        int code = call_packed(writer, (uint8_t *)journal->frames.data + entries[i].offset,
                               entries[i].size, &state, err);
        if (code != CODE_OK && connection_is_open(&writer->conn)) {
            entries[i].size = 0;
            error_prefix(err,
                         "an earlier write was refused when it was sent again after a restart");
        }
        TRY(code);
        writer->next_key = state.next_key;
    }
    return CODE_OK;
}

static int open_and_replay(latentd_writer *writer, struct error *err) {
    bool again = writer->ring.base != NULL;
    Wire__OpenWriter request = WIRE__OPEN_WRITER__INIT;
    request.name = wire_text(writer->name);
    request.fingerprint = wire_text(writer->fingerprint);
    request.writer_id = wire_bytes(writer->id, sizeof writer->id);
    request.dataset_id = wire_bytes(writer->dataset_id, again ? sizeof writer->dataset_id : 0);
    request.min_ring_bytes = holds_puts(writer) ? 2 * writer->half_bytes : 0;
    request.size_limit = again ? 0 : writer->size_limit;
    request.replace_unused_fingerprint = !again && writer->replace_unused_fingerprint;
    Wire__WriterState state;
    struct mapping ring;
    TRY(client_dial(writer->client, &writer->conn, err));
    int code = call(writer, &WIRE_REQUEST(OPEN_WRITER, open_writer, &request), &state, err);
    TRY(code == CODE_BUSY ? CODE_UNAVAILABLE : code);
    TRY(mapping_open(&ring, connection_take_fd(&writer->conn), err));
    if (ring.size < max_u64(request.min_ring_bytes, 2)) {
        mapping_close(&ring);
        return FAIL(err, CODE_PROTOCOL, "the daemon's ring is too small");
    }
    if (!holds_puts(writer))
        writer->half_bytes = ring.size / 2;
    for (uint64_t half = 0; again && half < 2; half++)
        if (writer->journals[half].used)
            memcpy(ring.base + half * writer->half_bytes,
                   writer->ring.base + half * writer->half_bytes, writer->journals[half].used);
    mapping_close(&writer->ring);
    writer->ring = ring;
    writer->is_encoded = state.encoded;
    writer->durable_sequence = state.durable_sequence;
    writer->next_key = state.next_key;
    TRY(replay(writer, &writer->journals[!writer->half], err));
    return replay(writer, &writer->journals[writer->half], err);
}

static int attach(void *context, struct error *err) {
    latentd_writer *writer = context;
    if (writer->generation != process_generation())
        return FAIL(err, CODE_FORKED,
                    "this writer belongs to the process that opened it; open "
                    "another one after fork");
    if (connection_is_open(&writer->conn))
        return CODE_OK;
    int code = open_and_replay(writer, err);
    if (code != CODE_OK)
        connection_close(&writer->conn);
    return code;
}

struct flush {
    latentd_writer *writer;
    Wire__Flush request;
    uint64_t version;
};

static int flush_once(void *context, struct error *err) {
    struct flush *flush = context;
    latentd_writer *writer = flush->writer;
    Wire__WriterState state;
    TRY(attach(writer, err));
    TRY(call(writer, &WIRE_REQUEST(FLUSH, flush, &flush->request), &state, err));
    for (size_t half = 0; half < 2; half++)
        if (!flush->request.background ||
            writer->journals[half].last_sequence <= state.durable_sequence)
            journal_clear(&writer->journals[half]);
    flush->version = state.version;
    return CODE_OK;
}

static int flush_now(latentd_writer *writer, struct error *err) {
    return flush_once(&(struct flush){writer, WIRE__FLUSH__INIT, 0}, err);
}

static int turn_to_other_half(latentd_writer *writer, struct error *err) {
    struct flush flush = {writer, WIRE__FLUSH__INIT, 0};
    flush.request.background = true;
    TRY(flush_once(&flush, err));
    /* After a replay, both halves are in the flush that has only just begun. */
    if (writer->journals[!writer->half].entries.size)
        TRY(flush_now(writer, err));
    writer->half = !writer->half;
    return CODE_OK;
}

struct delivery {
    latentd_writer *writer;
    struct put_request request;
    bool sealed; /* Its keys are final, because a daemon may have taken it. */
};

/* Sends the put with the first `length` bytes of its payload. */
static int send_put(struct delivery *delivery, uint64_t offset, uint64_t length,
                    Wire__WriterState *state, struct error *err) {
    latentd_writer *writer = delivery->writer;
    struct put_request *request = &delivery->request;
    request->payload.offset = offset;
    request->payload.length = length;
    put_request_rewind(request);
    put_request_copy(request, writer->ring.base + offset, length);
    int code;
    do {
        if (!delivery->sealed)
            TRY(put_request_seal(request, writer->next_key, writer->allows_nonfinite, err));
        code = call(writer, &WIRE_REQUEST(PUT, put, &request->put), state, err);
        if (code == CODE_OK)
            writer->next_key = state->next_key;
    } while (code == CODE_OK && state->stale_keys);
    delivery->sealed = true;
    request->put.automatic_keys = false;
    return code;
}

static int send_whole(struct delivery *delivery, struct error *err) {
    latentd_writer *writer = delivery->writer;
    struct put_request *request = &delivery->request;
    const Wire__Request *message = &WIRE_REQUEST(PUT, put, &request->put);
    struct journal *journal = &writer->journals[writer->half];
    /* Once the daemon has accepted it, journalling must not fail. */
    if (!buffer_reserve(&journal->entries, sizeof(struct journal_entry)) ||
        !buffer_reserve(&journal->frames, wire__request__get_packed_size(message) + 64))
        return FAIL_MEMORY(err);
    Wire__WriterState state;
    TRY(send_put(delivery, writer->half * writer->half_bytes + journal->used, request->bytes,
                 &state, err));
    if (state.unchanged)
        return CODE_OK;
    struct journal_entry entry = {request->put.sequence, journal->frames.size, 0};
    TRY(frame_pack(&message->base, &journal->frames, err));
    entry.size = journal->frames.size - entry.offset;
    if (journal->entries.size == 0)
        journal->since = clock_now();
    buffer_append(&journal->entries, &entry, sizeof entry);
    journal->last_sequence = entry.sequence;
    journal->used += request->bytes;
    return CODE_OK;
}

/* Two places take turns: we fill one while the daemon stores the other. */
static int send_in_pieces(struct delivery *delivery, struct error *err) {
    latentd_writer *writer = delivery->writer;
    uint64_t piece = min_u64(PIECE_BYTES, writer->half_bytes);
    Wire__Payload more = WIRE__PAYLOAD__INIT;
    Wire__WriterState state;
    if (holds_puts(writer))
        TRY(flush_now(writer, err));
    TRY(send_put(delivery, 0, piece, &state, err));
    if (state.unchanged)
        return CODE_OK;
    for (uint64_t left = delivery->request.bytes - piece; left; left -= more.length) {
        more.offset = piece - more.offset;
        more.length = min_u64(left, piece);
        put_request_copy(&delivery->request, writer->ring.base + more.offset, more.length);
        TRY(call(writer, &WIRE_REQUEST(PUT_MORE, put_more, &more), &state, err));
    }
    return flush_now(writer, err);
}

static int deliver_once(void *context, struct error *err) {
    struct delivery *delivery = context;
    latentd_writer *writer = delivery->writer;
    uint64_t bytes = delivery->request.bytes;
    TRY(attach(writer, err));
    if (delivery->request.put.sequence <= writer->durable_sequence)
        return CODE_OK;
    if (bytes > writer->half_bytes)
        return send_in_pieces(delivery, err);
    const struct journal *journal = &writer->journals[writer->half];
    if (journal->entries.size &&
        (bytes > writer->half_bytes - journal->used || journal->frames.size > JOURNAL_BYTES ||
         clock_now() - journal->since >
             (delivery->request.put.shared ? SHARED_JOURNAL_AGE : JOURNAL_AGE)))
        TRY(turn_to_other_half(writer, err));
    return send_whole(delivery, err);
}

/* `code` is what making the request gave. */
static int deliver(struct delivery *delivery, int code, struct error *err) {
    if (code == CODE_OK && delivery->request.put.n_entries) {
        delivery->request.put.sequence = ++delivery->writer->sequence;
        code = client_retry(delivery->writer->client, deliver_once, delivery, err);
    }
    put_request_destroy(&delivery->request);
    return code;
}

static int put_as_given(latentd_writer *writer, const latentd_samples *samples,
                        const struct hash *stamps, struct error *err) {
    struct delivery delivery = {.writer = writer};
    int code = put_request_of_samples(&delivery.request, samples, err);
    struct hash encodings = delivery.request.marking.id;
    if (code == CODE_OK && hash_equal(encodings, writer->accepted_encodings))
        encoded_omit_calibrations(&delivery.request.put);
    delivery.request.put.shared = stamps != NULL;
    stamps = stamps ? stamps : (const struct hash *)samples->stamps;
    for (size_t i = 0; code == CODE_OK && stamps && i < samples->count; i++)
        if (!hash_equal(stamps[i], (struct hash){0}))
            delivery.request.entries[i].stamp = wire_bytes(&stamps[i], sizeof *stamps);
    TRY(deliver(&delivery, code, err));
    writer->accepted_encodings = encodings;
    return CODE_OK;
}

static int encode_and_put(latentd_writer *writer, const latentd_samples *samples,
                          const struct hash *stamps, struct error *err) {
    if (writer->encoding.encoder)
        TRY(latentd_encode(writer->encoding.encoder, samples, &samples, (latentd_error *)err));
    return put_as_given(writer, samples, stamps, err);
}

int writer_put(latentd_writer *writer, const latentd_samples *samples, const struct hash *stamps,
               struct error *err) {
    struct encoding_choice *choice = &writer->encoding;
    if (samples->encoding_count || samples->count == 0)
        return put_as_given(writer, samples, stamps, err);
    int code = encode_and_put(writer, samples, stamps, err);
    if (code == CODE_OK || choice->is_final) {
        choice->is_final = true;
        return code;
    }
    if (choice->encoder)
        encoder_forget(choice->encoder);
    if (code != CODE_CONFLICT)
        return code;
    /* Another writer may have been the first. A daemon that knows no encodings cannot say. */
    struct error cause;
    int asked = encoding_choice_follow(choice, writer->client, writer->name, &cause);
    if (asked == CODE_CONFLICT && err)
        *err = cause;
    return asked == CODE_OK && choice->is_final && choice->encoder
               ? encode_and_put(writer, samples, stamps, err)
               : code;
}

latentd_status latentd_writer_encode(latentd_writer *writer, const latentd_encoding *encodings,
                                     size_t count, latentd_error *error) {
    return encoding_choice_request(&writer->encoding, writer->client, writer->name, encodings,
                                   count, internal(error));
}

const char *latentd_writer_take_warning(latentd_writer *writer) {
    return latentd_encoder_take_warning(writer->encoding.encoder);
}

int writer_remove(latentd_writer *writer, const latentd_keys *keys, bool shared,
                  struct error *err) {
    struct delivery delivery = {.writer = writer};
    int code = put_request_of_removals(&delivery.request, keys, err);
    delivery.request.put.shared = shared;
    return deliver(&delivery, code, err);
}

struct lease_call {
    latentd_writer *writer;
    Wire__Lease *request;
    Wire__Reply **reply;
};

static int lease_once(void *context, struct error *err) {
    const struct lease_call *lease = context;
    latentd_writer *writer = lease->writer;
    TRY(attach(writer, err));
    return after_call(writer,
                      connection_call(&writer->conn, &WIRE_REQUEST(LEASE, lease, lease->request),
                                      WIRE__REPLY__BODY_LEASED, lease->reply, err));
}

struct omissions_call {
    latentd_writer *writer;
    Wire__Omissions *request;
};

static int note_once(void *context, struct error *err) {
    const struct omissions_call *call = context;
    TRY(attach(call->writer, err));
    return after_call(call->writer,
                      connection_call(&call->writer->conn,
                                      &WIRE_REQUEST(NOTE_OMISSIONS, note_omissions, call->request),
                                      WIRE__REPLY__BODY__NOT_SET, NULL, err));
}

int writer_note_omissions(latentd_writer *writer, Wire__Omissions *request, struct error *err) {
    return client_retry(writer->client, note_once, &(struct omissions_call){writer, request}, err);
}

int writer_lease(latentd_writer *writer, Wire__Lease *request, Wire__Reply **reply,
                 struct error *err) {
    return client_retry(writer->client, lease_once, &(struct lease_call){writer, request, reply},
                        err);
}

latentd_client *writer_client(const latentd_writer *writer) {
    return writer->client;
}

const char *writer_name(const latentd_writer *writer) {
    return writer->name;
}

void latentd_writer_allow_nonfinite(latentd_writer *writer, bool allow) {
    writer->allows_nonfinite = allow;
}

latentd_status latentd_write(latentd_writer *writer, const latentd_samples *samples,
                             latentd_error *error) {
    latentd_samples given;
    TRY(public_copy_struct(&given, sizeof given, samples, internal(error)));
    return writer_put(writer, &given, NULL, internal(error));
}

latentd_status latentd_remove(latentd_writer *writer, const latentd_keys *keys,
                              latentd_error *error) {
    return writer_remove(writer, keys, false, internal(error));
}

latentd_status latentd_add(latentd_writer *writer, const latentd_key *key,
                           const latentd_tensor *fields, size_t field_count, const char *meta,
                           latentd_error *error) {
    latentd_column *columns = calloc(field_count + 1, sizeof *columns);
    if (!columns)
        return FAIL_MEMORY(internal(error));
    for (size_t i = 0; i < field_count; i++)
        columns[i] = (latentd_column){fields[i].name, fields[i].dtype, fields[i].rank,
                                      fields[i].shape, (const void *const *)&fields[i].data};
    latentd_keys keys = key ? public_single_key(key) : (latentd_keys){0};
    latentd_samples samples = {.struct_size = sizeof samples,
                               .count = 1,
                               .keys = key ? &keys : NULL,
                               .columns = columns,
                               .column_count = field_count,
                               .metas = &meta};
    int code = latentd_write(writer, &samples, error);
    free(columns);
    return code;
}

int64_t latentd_writer_next_key(const latentd_writer *writer) {
    return writer->next_key;
}

latentd_status latentd_flush(latentd_writer *writer, latentd_error *error) {
    struct flush flush = {writer, WIRE__FLUSH__INIT, 0};
    return client_retry(writer->client, flush_once, &flush, internal(error));
}

static int commit(latentd_writer *writer, bool finish, uint64_t *version, struct error *err) {
    struct flush flush = {writer, WIRE__FLUSH__INIT, 0};
    flush.request.commit = true;
    flush.request.finish = finish;
    TRY(client_retry(writer->client, flush_once, &flush, err));
    if (version)
        *version = flush.version;
    return CODE_OK;
}

latentd_status latentd_commit(latentd_writer *writer, uint64_t *version, latentd_error *error) {
    return commit(writer, false, version, internal(error));
}

latentd_status latentd_finish(latentd_writer *writer, uint64_t *version, latentd_error *error) {
    return commit(writer, true, version, internal(error));
}

latentd_status latentd_writer_open(latentd_client *client, const char *name,
                                   const char *fingerprint, latentd_writer **out,
                                   latentd_error *error) {
    latentd_writer_options options = {.struct_size = sizeof options, .fingerprint = fingerprint};
    return latentd_writer_open_with(client, name, &options, out, error);
}

latentd_status latentd_writer_open_with(latentd_client *client, const char *name,
                                        const latentd_writer_options *given, latentd_writer **out,
                                        latentd_error *error) {
    struct error *err = internal(error);
    latentd_writer_options options;
    TRY(public_copy_struct(&options, sizeof options, given, err));
    latentd_writer *writer = calloc(1, sizeof *writer);
    if (!writer)
        return FAIL_MEMORY(err);
    writer->client = client_retain(client);
    writer->generation = process_generation();
    writer->name = strdup(name ? name : "");
    writer->fingerprint = strdup(options.fingerprint ? options.fingerprint : "");
    writer->size_limit = options.size_limit;
    writer->replace_unused_fingerprint = options.replace_unused_fingerprint;
    int code = writer->name && writer->fingerprint ? CODE_OK : FAIL_MEMORY(err);
    if (code == CODE_OK && getentropy(writer->id, sizeof writer->id) != 0)
        code = FAIL_ERRNO(err, "cannot get random bytes");
    if (code == CODE_OK)
        code = client_retry(client, attach, writer, err);
    if (code == CODE_OK && writer->is_encoded)
        code = encoding_choice_follow(&writer->encoding, client, writer->name, err);
    if (code == CODE_OK)
        *out = writer;
    else
        latentd_writer_close(writer);
    return code;
}

void latentd_writer_close(latentd_writer *writer) {
    if (!writer)
        return;
    struct flush flush = {writer, WIRE__FLUSH__INIT, 0};
    flush.request.last = true;
    if (connection_is_open(&writer->conn) || holds_puts(writer))
        flush_once(&flush, NULL);
    connection_hang_up(&writer->conn);
    mapping_close(&writer->ring);
    for (size_t half = 0; half < 2; half++) {
        buffer_free(&writer->journals[half].entries);
        buffer_free(&writer->journals[half].frames);
    }
    encoding_choice_destroy(&writer->encoding);
    free(writer->name);
    free(writer->fingerprint);
    client_release(writer->client);
    free(writer);
}
