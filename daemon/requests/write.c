#include "daemon/log/retention.h"
#include "daemon/requests/handlers.h"
#include "daemon/session/dataset_ref.h"
#include "daemon/snapshot/mock.h"
#include "daemon/write/fingerprint.h"
#include "daemon/write/omissions.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define LARGEST_RING (128 * MIB)
#define SMALLEST_RING (256 * KIB)

static int reply_state(struct session *session, const struct writer_state *state,
                       struct error *err) {
    Wire__WriterState message = WIRE__WRITER_STATE__INIT;
    message.dataset_id = wire_bytes(session->role.dataset->id, DATASET_ID_BYTES);
    message.durable_sequence = state->durable_sequence;
    message.next_key = state->next_key;
    message.version = state->version;
    message.stale_keys = state->stale_keys;
    message.unchanged = state->unchanged;
    message.no_room = state->no_room;
    message.encoded = dataset_schema(session->role.dataset)->loss_count > 0;
    return session_reply(session, &WIRE_REPLY(WRITER, writer, &message), err);
}

/* The part of the free memory that a new writer may take shrinks with their number, so that the
 * first of hundreds leave room for the last, and for loaders. */
static uint64_t fair_ring_bytes(struct session *session) {
    uint64_t others = 0;
    pthread_mutex_lock(&session->service->lock);
    for (const struct session *other = session->service->sessions; other; other = other->next)
        others += other != session && other->asked_to_write;
    session->asked_to_write = true;
    pthread_mutex_unlock(&session->service->lock);
    return budget_free(session->budget) / (8 + 2 * others);
}

/* A writer flushes when half of its ring is full, and under a size limit that is one commit. */
static int make_ring(struct session *session, uint64_t at_least, uint64_t size_limit,
                     struct error *err) {
    struct budget *budget = session->budget;
    uint64_t size = LARGEST_RING;
    uint64_t most =
        min_u64(fair_ring_bytes(session), size_limit ? size_limit / LIMIT_PER_WRITE : size);
    while (size > SMALLEST_RING && size / 2 >= at_least && size > most)
        size /= 2;
    return shared_memory_create(&session->ring, budget, size, "a writer", err);
}

static int take_size_limit(struct session *session, const Wire__OpenWriter *request,
                           struct dataset *dataset, struct error *err) {
    if (request->size_limit)
        return retention_set_limit(dataset, request->size_limit, err);
    if (!dataset->retention.size_limit)
        return CODE_OK;
    shared_memory_destroy(&session->ring);
    return make_ring(session, request->min_ring_bytes, dataset->retention.size_limit, err);
}

static int become_writer(struct session *session, const Wire__OpenWriter *request,
                         const char *fingerprint, struct error *err) {
    struct dataset_spec spec = {.fingerprint = fingerprint, .creator_uid = session->peer.uid};
    struct role role = {.writes = true};
    memcpy(role.writer_id, request->writer_id.data, WRITER_ID_BYTES);
    TRY(fingerprint_check(fingerprint, err));
    if (request->size_limit && request->size_limit < LEAST_SIZE_LIMIT)
        return FAIL(err, CODE_INVALID, "a size limit is in bytes and at least %s, not %" PRIu64,
                    phrase_size(LEAST_SIZE_LIMIT).text, request->size_limit);
    TRY(make_ring(session, request->min_ring_bytes, request->size_limit, err));
    int code = access_open(session, request->name, RIGHT_WRITE,
                           request->dataset_id.len ? NULL : &spec, &role.dataset, err);
    if (code == CODE_OK)
        code = dataset_ref_check_id(role.dataset, request->dataset_id, err);
    if (code == CODE_OK)
        code = dataset_check_stored(role.dataset, "written to", err);
    if (code == CODE_OK && role.dataset->mock)
        code = FAIL(err, CODE_CONFLICT, "dataset %s is a mock; write under another name",
                    quote(role.dataset->name).text);
    if (code == CODE_OK)
        code = request->replace_unused_fingerprint
                   ? fingerprint_replace_unused(role.dataset, fingerprint, err)
                   : fingerprint_match(role.dataset, fingerprint, err);
    if (code == CODE_OK)
        code = take_size_limit(session, request, role.dataset, err);
    if (code == CODE_OK)
        code = session_set_role(session, &role, err);
    if (code != CODE_OK) {
        store_release(role.dataset);
        shared_memory_destroy(&session->ring);
    }
    return code;
}

/* The fingerprint can be replaced until the dataset counts this writer, so it is matched again. */
static int open_writer(struct session *session, const char *fingerprint, struct writer_state *state,
                       struct error *err) {
    struct writer *writer;
    TRY(writer_open(session->role.dataset, session->role.writer_id, &writer, state, err));
    int code = fingerprint_match(session->role.dataset, fingerprint, err);
    if (code == CODE_OK)
        session->writer = writer;
    else
        writer_close(writer, NULL);
    return code;
}

int handle_open_writer(struct session *session, const Wire__OpenWriter *request,
                       struct error *err) {
    TRY(session_check_no_role(session, err));
    if (request->writer_id.len != WRITER_ID_BYTES)
        return FAIL(err, CODE_PROTOCOL, "a writer's id has %d bytes", WRITER_ID_BYTES);
    char *fingerprint = wire_copy_text(request->fingerprint);
    int code = fingerprint ? become_writer(session, request, fingerprint, err) : FAIL_MEMORY(err);
    struct writer_state state;
    if (code == CODE_OK)
        code = open_writer(session, fingerprint, &state, err);
    free(fingerprint);
    TRY(code);
    session_attach(session, session->ring.fd);
    return reply_state(session, &state, err);
}

static int check_payload(const struct session *session, const Wire__Payload *payload,
                         struct error *err) {
    if (!session->writer)
        return FAIL(err, CODE_PROTOCOL, "this connection has no writer");
    if (!span_fits(payload->offset, payload->length, session->ring.size))
        return FAIL(err, CODE_PROTOCOL, "the payload lies outside the ring");
    return CODE_OK;
}

/* The reply goes first, so that the client prepares its next samples while these are stored. */
static int reply_then_store(struct session *session, const struct writer_state *state,
                            const Wire__Payload *payload, struct error *err) {
    TRY(writer_expects(session->writer, payload->length, err));
    TRY(reply_state(session, state, err));
    writer_feed(session->writer, session->ring.base + payload->offset, payload->length);
    session->bytes_written += payload->length;
    return CODE_OK;
}

int handle_put(struct session *session, Wire__Put **request, struct error *err) {
    Wire__Payload payload = WIRE__PAYLOAD__INIT;
    if ((*request)->payload)
        payload = *(*request)->payload;
    TRY(check_payload(session, &payload, err));
    struct writer_state state;
    TRY(writer_accept(session->writer, request, &state, err));
    if (state.stale_keys || state.unchanged || state.no_room)
        return reply_state(session, &state, err);
    return reply_then_store(session, &state, &payload, err);
}

int handle_put_more(struct session *session, const Wire__Payload *request, struct error *err) {
    TRY(check_payload(session, request, err));
    return reply_then_store(session, &(struct writer_state){0}, request, err);
}

int handle_flush(struct session *session, const Wire__Flush *request, struct error *err) {
    struct writer_state state;
    TRY(check_payload(session, &(Wire__Payload)WIRE__PAYLOAD__INIT, err));
    TRY(writer_flush(session->writer, request, &state, err));
    if (request->commit && (request->finish || !session->role.dataset->retention.size_limit))
        SESSION_LOG(log_line, session, "committed version %" PRIu64 " of %s%s", state.version,
                    quote(session->role.dataset->name).text,
                    request->finish ? ", and finished it" : "");
    return reply_state(session, &state, err);
}

int handle_lease(struct session *session, const Wire__Lease *request, struct error *err) {
    struct buffer states = {0};
    Wire__Leased message = WIRE__LEASED__INIT;
    TRY(check_payload(session, &(Wire__Payload)WIRE__PAYLOAD__INIT, err));
    int code = writer_lease(session->writer, request, &states, &message.leases, err);
    message.states = wire_bytes(states.data, states.size);
    if (code == CODE_OK)
        code = session_reply(session, &WIRE_REPLY(LEASED, leased, &message), err);
    buffer_free(&states);
    return code;
}

int handle_note_omissions(struct session *session, const Wire__Omissions *request,
                          struct error *err) {
    TRY(check_payload(session, &(Wire__Payload)WIRE__PAYLOAD__INIT, err));
    return omissions_note(session->role.dataset, request, err);
}

static int make_mock(struct session *session, ProtobufCBinaryData name,
                     const struct dataset_spec *spec, struct error *err) {
    struct dataset *dataset;
    ProtobufCBinaryData ours = spec->mock->recipe;
    TRY(fingerprint_check(spec->fingerprint, err));
    TRY(access_open(session, name, RIGHT_READ, spec, &dataset, err));
    ProtobufCBinaryData theirs = dataset->record->mock;
    int code = theirs.len ? fingerprint_match(dataset, spec->fingerprint, err) : CODE_OK;
    if (code == CODE_OK &&
        (theirs.len != ours.len || memcmp(theirs.data, ours.data, ours.len) != 0))
        code =
            FAIL(err, CODE_CONFLICT,
                 "dataset %s is there already, and is not this mock; use another name, or remove "
                 "it first",
                 quote(dataset->name).text);
    store_release(dataset);
    return code;
}

int handle_make_mock(struct session *session, const Wire__MakeMock *request, struct error *err) {
    if (!request->mock)
        return FAIL(err, CODE_PROTOCOL, "the request describes no mock");
    uint8_t *recipe = malloc(wire__mock__get_packed_size(request->mock) + 1);
    char *fingerprint = wire_copy_text(request->fingerprint);
    struct mock *mock = NULL;
    int code =
        recipe && fingerprint
            ? mock_load(wire_bytes(recipe, wire__mock__pack(request->mock, recipe)), &mock, err)
            : FAIL_MEMORY(err);
    if (code == CODE_OK)
        code = make_mock(session, request->name,
                         &(struct dataset_spec){.fingerprint = fingerprint,
                                                .creator_uid = session->peer.uid,
                                                .mock = mock},
                         err);
    mock_free(mock);
    free(fingerprint);
    free(recipe);
    return code;
}
