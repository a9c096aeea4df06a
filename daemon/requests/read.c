#include "daemon/log/retention.h"
#include "daemon/requests/handlers.h"
#include "daemon/select/views.h"
#include "daemon/session/joins.h"
#include "daemon/snapshot/metas.h"
#include "daemon/write/omissions.h"

#include <stdlib.h>

#define KEYS_PER_REPLY_BYTES MIB
#define METAS_PER_REPLY_BYTES (16 * MIB)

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

static int reply_encodings(struct session *session, const struct schema *schema,
                           struct error *err) {
    struct description description;
    describe_samples(schema, &(Record__Version)RECORD__VERSION__INIT, &description);
    for (size_t i = 0; i < schema->field_count; i++) {
        const struct encoding *encoding = schema->fields[i].encoding;
        if (encoding)
            description.fields[i].calibration =
                wire_bytes(encoding->calibration, encoding->calibration_size);
    }
    return session_reply(session, &WIRE_REPLY(DATASET, dataset, &description.message), err);
}

int handle_list_encodings(struct session *session, const Wire__DatasetRef *request,
                          struct error *err) {
    if (request->view) {
        struct dataset_ref ref;
        int code = dataset_ref_open(&ref, session, request, err);
        if (code == CODE_OK)
            code = reply_encodings(session, dataset_ref_schema(&ref), err);
        dataset_ref_close(&ref);
        return code;
    }
    struct dataset *dataset;
    TRY(access_open(session, request->name, RIGHT_READ, NULL, &dataset, err));
    int code = dataset_ref_check_id(dataset, request->id, err);
    if (code == CODE_OK)
        code = reply_encodings(session, dataset_schema(dataset), err);
    store_release(dataset);
    return code;
}

static int describe_made(struct session *session, Wire__DatasetRef from, struct hash digest,
                         struct error *err) {
    from.digest = wire_bytes(&digest, sizeof digest);
    from.view = true;
    return handle_describe(session, &from, err);
}

int handle_join(struct session *session, const Wire__Join *request, struct error *err) {
    struct dataset_ref refs[2] = {0};
    struct hash digest;
    int code = dataset_ref_open(&refs[0], session, request->left, err);
    if (code == CODE_OK)
        code = dataset_ref_open(&refs[1], session, request->right, err);
    if (code == CODE_OK)
        code = joins_make(session, refs, request, &digest, err);
    dataset_ref_close(&refs[0]);
    dataset_ref_close(&refs[1]);
    TRY(code);
    return describe_made(session, *request->left, digest, err);
}

int handle_select(struct session *session, const Wire__Select *request, struct error *err) {
    struct dataset_ref ref;
    struct hash digest;
    int code = dataset_ref_open(&ref, session, request->dataset, err);
    if (code == CODE_OK)
        code = retention_check_still(ref.dataset, "views", err);
    if (code == CODE_OK)
        code = ref.join ? joins_select(session, &ref, request->picked, &digest, err)
                        : views_make(ref.dataset, ref.version, request->picked, &session->identity,
                                     &digest, err);
    dataset_ref_close(&ref);
    TRY(code);
    return describe_made(session, *request->dataset, digest, err);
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

static int reply_metas(struct session *session, const struct snapshot *snapshot, uint64_t sample,
                       struct error *err) {
    struct metas metas;
    struct buffer page = {0};
    int code = metas_open(&metas, snapshot, err);
    for (; code == CODE_OK && sample < snapshot->samples && page.size < METAS_PER_REPLY_BYTES;
         sample++) {
        struct key text = metas_text(&metas, sample);
        if ((text.size && !buffer_append(&page, text.bytes, text.size)) ||
            !buffer_append(&page, "", 1))
            code = FAIL_MEMORY(err);
    }
    if (code == CODE_OK)
        code =
            session_reply(session, &WIRE_REPLY(KEYS, keys, wire_bytes(page.data, page.size)), err);
    table_close(&metas.table);
    buffer_free(&page);
    return code;
}

static int list(struct session *session, const Wire__ListKeys *request, bool metas,
                struct error *err) {
    struct dataset_ref ref;
    struct snapshot *snapshot = NULL;
    int code = dataset_ref_open(&ref, session, request->dataset, err);
    if (code == CODE_OK)
        code = dataset_ref_snapshot(&ref, &snapshot, err);
    if (code == CODE_OK)
        code = (metas ? reply_metas : reply_keys)(session, snapshot, request->first, err);
    snapshot_release(snapshot);
    dataset_ref_close(&ref);
    return code;
}

int handle_list_keys(struct session *session, const Wire__ListKeys *request, struct error *err) {
    return list(session, request, false, err);
}

int handle_list_metas(struct session *session, const Wire__ListKeys *request, struct error *err) {
    return list(session, request, true, err);
}

struct page {
    struct session *session;
    struct buffer records; /* Of Record__Omission *. */
    struct hash next;
    bool goes_on;
};

static int add_omission(struct hash place, const Record__Omission *record, void *context,
                        struct error *err) {
    struct page *page = context;
    page->next = place;
    if ((page->goes_on = BUFFER_COUNT(page->records, void *) == MAX_OMISSIONS_AT_ONCE))
        return CODE_END;
    void *copy = frame_copy_message(&record->base);
    if (copy && buffer_append(&page->records, &copy, sizeof copy))
        return CODE_OK;
    frame_free_message(copy);
    return FAIL_MEMORY(err);
}

static int reply_omissions(const struct page *page, struct error *err) {
    Record__Omission *const *records = page->records.data;
    Wire__Omissions message = WIRE__OMISSIONS__INIT;
    Wire__Omissions__Entry *pointers[MAX_OMISSIONS_AT_ONCE];
    message.n_entries = BUFFER_COUNT(page->records, void *);
    message.entries = pointers;
    message.next = wire_bytes(&page->next, page->goes_on ? HASH_BYTES : 0);
    Wire__Omissions__Entry *entries = calloc(message.n_entries + 1, sizeof *entries);
    if (!entries)
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < message.n_entries; i++) {
        wire__omissions__entry__init(pointers[i] = &entries[i]);
        entries[i].key_kind = records[i]->key_kind;
        entries[i].key = records[i]->key;
        entries[i].stamp = records[i]->stamp;
        entries[i].message = records[i]->message;
    }
    int code = session_reply(page->session, &WIRE_REPLY(OMISSIONS, omissions, &message), err);
    free(entries);
    return code;
}

int handle_list_omissions(struct session *session, const Wire__ListOmissions *request,
                          struct error *err) {
    struct dataset *dataset;
    struct page page = {.session = session};
    TRY(access_open(session, request->name, RIGHT_READ, NULL, &dataset, err));
    int code = omissions_each(dataset, hash_load(request->first.data, request->first.len),
                              add_omission, &page, err);
    store_release(dataset);
    if (code == CODE_OK)
        code = reply_omissions(&page, err);
    for (size_t i = 0; i < BUFFER_COUNT(page.records, void *); i++)
        frame_free_message(((void **)page.records.data)[i]);
    buffer_free(&page.records);
    return code;
}
