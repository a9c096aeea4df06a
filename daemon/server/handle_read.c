#include "daemon/server/handlers.h"
#include "daemon/server/view.h"
#include "daemon/store/manifest.h"
#include "daemon/store/reader.h"

#define KEYS_PER_REPLY_BYTES MIB
#define READ_RING_BYTES (2 * MIB)

int handle_describe(struct session *session, const Wire__DatasetRef *request, struct error *err) {
    struct view view;
    int code = view_open(&view, session->service->store, request, err);
    if (code == CODE_OK) {
        struct description description;
        view_describe(&view, &description);
        code = session_reply(session, &WIRE_REPLY(DATASET, dataset, &description.message), err);
    }
    view_close(&view);
    return code;
}

static ProtobufCBinaryData page_of_keys(const struct manifest *manifest, uint64_t first) {
    const uint64_t *starts = manifest->key_starts;
    uint64_t end = first = min_u64(first, manifest->samples);
    while (end < manifest->samples && starts[end] - starts[first] < KEYS_PER_REPLY_BYTES)
        end++;
    return wire_bytes(manifest->keys + starts[first], starts[end] - starts[first]);
}

int handle_list_keys(struct session *session, const Wire__ListKeys *request, struct error *err) {
    struct view view;
    struct manifest *manifest = NULL;
    int code = view_open(&view, session->service->store, request->dataset, err);
    if (code == CODE_OK)
        code = manifest_acquire(view.dataset, view.version, &manifest, err);
    if (code == CODE_OK)
        code = session_reply(session,
                             &WIRE_REPLY(KEYS, keys, page_of_keys(manifest, request->first)), err);
    manifest_release(manifest);
    view_close(&view);
    return code;
}

static int copy_payload(struct session *session, struct dataset *dataset,
                        const Record__Sample *record, uint64_t offset, uint64_t *length,
                        struct error *err) {
    if (session->role.dataset)
        return session_check_no_role(session, err);
    bool fresh = !session->ring.base;
    if (fresh) {
        TRY(shared_create(&session->ring, &session->service->budget, READ_RING_BYTES,
                          "reading a sample", err));
        session_attach(session, session->ring.fd);
    }
    *length = session->ring.size;
    int code = reader_copy(dataset, record, offset, session->ring.base, length, err);
    if (code != CODE_OK && fresh)
        shared_destroy(&session->ring);
    return code;
}

int handle_read_sample(struct session *session, const Wire__ReadSample *request,
                       struct error *err) {
    struct view view;
    struct key key = {request->key.data, request->key.len};
    Record__Sample *record = NULL;
    Wire__Sample sample = WIRE__SAMPLE__INIT;
    int code = view_open(&view, session->service->store, request->dataset, err);
    if (code == CODE_OK) {
        code =
            reader_find(view.dataset, request->key_kind, key, view.version->number, &record, err);
        if (code == CODE_OK && request->payload)
            code =
                copy_payload(session, view.dataset, record, request->offset, &sample.length, err);
        reader_blame(view.dataset, key, code, err);
    }
    if (code == CODE_OK) {
        if (request->offset == 0)
            sample.meta = record->meta;
        sample.n_dims = record->n_dims;
        sample.dims = record->dims;
        code = session_reply(session, &WIRE_REPLY(SAMPLE, sample, &sample), err);
    }
    record_free(record);
    view_close(&view);
    return code;
}
