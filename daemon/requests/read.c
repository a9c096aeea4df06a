#include "daemon/dataset/reader.h"
#include "daemon/log/retention.h"
#include "daemon/requests/handlers.h"
#include "daemon/select/views.h"
#include "daemon/session/dataset_ref.h"
#include "daemon/snapshot/mock.h"
#include "daemon/snapshot/stored.h"

#define KEYS_PER_REPLY_BYTES MIB
#define READ_RING_BYTES (2 * MIB)

int handle_describe(struct session *session, const Wire__DatasetRef *request, struct error *err) {
    struct dataset_ref ref;
    int code = dataset_ref_open(&ref, session, request, err);
    if (code == CODE_OK) {
        struct description description;
        dataset_ref_describe(&ref, &description);
        code = session_reply(session, &WIRE_REPLY(DATASET, dataset, &description.message), err);
    }
    dataset_ref_close(&ref);
    return code;
}

int handle_list_encodings(struct session *session, const Wire__DatasetRef *request,
                          struct error *err) {
    struct dataset *dataset;
    TRY(access_open(session, request->name, RIGHT_READ, NULL, &dataset, err));
    const struct schema *schema = dataset_schema(dataset);
    struct description description;
    describe_samples(schema, &(Record__Version)RECORD__VERSION__INIT, &description);
    for (size_t i = 0; i < schema->field_count; i++) {
        const struct encoding *encoding = schema->fields[i].encoding;
        if (encoding)
            description.fields[i].calibration =
                wire_bytes(encoding->calibration, encoding->calibration_size);
    }
    int code = dataset_ref_check_id(dataset, request->id, err);
    if (code == CODE_OK)
        code = session_reply(session, &WIRE_REPLY(DATASET, dataset, &description.message), err);
    store_release(dataset);
    return code;
}

int handle_select(struct session *session, const Wire__Select *request, struct error *err) {
    struct dataset_ref ref;
    struct hash digest;
    int code = dataset_ref_open(&ref, session, request->dataset, err);
    if (code == CODE_OK)
        code = retention_check_still(ref.dataset, "views", err);
    if (code == CODE_OK)
        code =
            views_make(ref.dataset, ref.version, request->picked, &session->identity, &digest, err);
    dataset_ref_close(&ref);
    TRY(code);
    Wire__DatasetRef made = *request->dataset;
    made.digest = wire_bytes(&digest, sizeof digest);
    made.view = true;
    return handle_describe(session, &made, err);
}

static int reply_keys(struct session *session, const struct snapshot *snapshot, uint64_t sample,
                      struct error *err) {
    struct buffer page = {0};
    bool kept = true;
    /* A string in the snapshot ends in its NUL. */
    for (; kept && sample < snapshot->samples && page.size < KEYS_PER_REPLY_BYTES; sample++) {
        struct key key = SNAPSHOT_KEY(snapshot, sample);
        kept =
            buffer_append(&page, key.bytes, key.size + (snapshot->schema->key_kind == KEY_STRING));
    }
    int code = kept ? session_reply(session,
                                    &WIRE_REPLY(KEYS, keys, wire_bytes(page.data, page.size)), err)
                    : FAIL_MEMORY(err);
    buffer_free(&page);
    return code;
}

int handle_list_keys(struct session *session, const Wire__ListKeys *request, struct error *err) {
    struct dataset_ref ref;
    struct snapshot *snapshot = NULL;
    int code = dataset_ref_open(&ref, session, request->dataset, err);
    if (code == CODE_OK)
        code = stored_snapshot(ref.dataset, ref.version, &snapshot, err);
    if (code == CODE_OK)
        code = reply_keys(session, snapshot, request->first, err);
    snapshot_release(snapshot);
    dataset_ref_close(&ref);
    return code;
}

static int copy_payload(struct session *session, struct dataset *dataset,
                        const Record__Sample *record, const Wire__ReadSample *request,
                        uint64_t *length, struct error *err) {
    if (session->role.dataset)
        return session_check_no_role(session, err);
    bool fresh = !session->ring.base;
    if (fresh) {
        TRY(shared_memory_create(&session->ring, session->budget, READ_RING_BYTES,
                                 "reading a sample", err));
        session_attach(session, session->ring.fd);
    }
    *length = session->ring.size;
    int code = (request->encoded ? reader_copy : reader_decode)(dataset, record, request->offset,
                                                                session->ring.base, length, err);
    if (code != CODE_OK && fresh)
        shared_memory_destroy(&session->ring);
    return code;
}

static int find_sample(const struct dataset_ref *ref, uint32_t key_kind, struct key key,
                       Record__Sample **record, struct error *err) {
    if (ref->dataset->mock && key_kind == KEY_INTEGER && key.size == INTEGER_KEY_BYTES)
        TRY(mock_find(ref->dataset, key, record, err));
    if (!*record)
        TRY(reader_find(ref->dataset, key_kind, key, ref->version->number, record, err));
    if (!ref->version->picked.len)
        return CODE_OK;
    struct snapshot *snapshot;
    uint64_t sample;
    TRY(stored_snapshot(ref->dataset, ref->version, &snapshot, err));
    bool picked = snapshot_find(snapshot, key, &sample);
    snapshot_release(snapshot);
    return picked
               ? CODE_OK
               : reader_no_key(ref->dataset->name, ref->version->number, true, key_kind, key, err);
}

int handle_read_sample(struct session *session, const Wire__ReadSample *request,
                       struct error *err) {
    struct dataset_ref ref;
    struct key key = {request->key.data, request->key.len};
    Record__Sample *record = NULL;
    Wire__Sample sample = WIRE__SAMPLE__INIT;
    int code = dataset_ref_open(&ref, session, request->dataset, err);
    if (code == CODE_OK) {
        code = find_sample(&ref, request->key_kind, key, &record, err);
        if (code == CODE_OK && request->payload)
            code = copy_payload(session, ref.dataset, record, request, &sample.length, err);
        reader_blame(ref.dataset->name, dataset_schema(ref.dataset), key, code, err);
    }
    if (code == CODE_OK) {
        if (request->offset == 0) {
            sample.meta = record->meta;
            sample.hash = record->hash;
            sample.stamp = record->stamp;
            sample.n_kept = record->n_kept;
            sample.kept = record->kept;
            sample.n_losses = record->n_losses;
            sample.losses = record->losses;
        }
        sample.n_dims = record->n_dims;
        sample.dims = record->dims;
        code = session_reply(session, &WIRE_REPLY(SAMPLE, sample, &sample), err);
    }
    record_free(record);
    dataset_ref_close(&ref);
    return code;
}
