#include "daemon/session/dataset_ref.h"
#include "daemon/log/retention.h"

#include "daemon/dataset/versions.h"
#include "daemon/select/views.h"
#include "proto/frame.h"

#include <string.h>

int view_check_id(const struct dataset *dataset, ProtobufCBinaryData id, struct error *err) {
    if (id.len && (id.len != sizeof dataset->id || memcmp(id.data, dataset->id, id.len) != 0))
        return FAIL(err, CODE_NOT_FOUND,
                    "dataset %s was removed and made again since it was opened; open it again",
                    quote(dataset->name).text);
    return CODE_OK;
}

int view_open(struct view *view, struct session *session, const Wire__DatasetRef *reference,
              struct error *err) {
    *view = (struct view){0};
    if (!reference)
        return FAIL(err, CODE_PROTOCOL, "the request names no dataset");
    TRY(access_open(session, reference->name, RIGHT_READ, NULL, &view->dataset, err));
    retention_pin(view->dataset);
    TRY(view_check_id(view->dataset, reference->id, err));
    struct hash digest = hash_load(reference->digest.data, reference->digest.len);
    int code =
        reference->view
            ? FAIL(err, CODE_NOT_FOUND, "dataset %s has no view with the digest %s",
                   quote(view->dataset->name).text, phrase_hex(digest.bytes, HASH_BYTES).text)
            : versions_find(view->dataset, reference->version,
                            reference->digest.len ? &digest : NULL, &view->version, err);
    if (code != CODE_NOT_FOUND)
        return code;
    struct error absence = {0};
    if (err)
        absence = *err;
    if (reference->digest.len)
        TRY(views_find(view->dataset, digest, &view->version, err));
    if (view->version)
        return CODE_OK;
    if (reference->digest.len || reference->version) {
        error_set(err, code,
                  "%s; `latentctl show` lists its versions, and one that `latentctl compact` has "
                  "dropped cannot be resumed",
                  absence.message);
    }
    return code;
}

struct dataset *view_hand_over(struct view *view) {
    struct dataset *dataset = view->dataset;
    if (dataset)
        retention_unpin(dataset);
    view->dataset = NULL;
    return dataset;
}

void view_close(struct view *view) {
    record_free(view->version);
    store_release(view_hand_over(view));
    *view = (struct view){0};
}

void view_describe(const struct view *view, struct description *description) {
    Wire__Dataset *message = &description->message;
    describe_samples(dataset_schema(view->dataset), view->version, description);
    message->id = wire_bytes(view->dataset->id, sizeof view->dataset->id);
    message->fingerprint = view->dataset->record->fingerprint;
    message->size_limit = view->dataset->retention.size_limit;
}

void describe_samples(const struct schema *schema, const Record__Version *version,
                      struct description *description) {
    static const uint8_t no_id[DATASET_ID_BYTES];
    Wire__Dataset *message = &description->message;
    wire__dataset__init(message);
    description->digest = hash_load(version->digest.data, version->digest.len);
    message->id = wire_bytes(no_id, sizeof no_id);
    message->version = version->number;
    message->digest = wire_bytes(&description->digest, sizeof description->digest);
    message->view = version->picked.len > 0;
    message->samples = version->samples;
    message->rows = version_widest(version).rows;
    message->key_kind = schema->key_kind;
    message->n_fields = schema->field_count;
    message->fields = description->pointers;
    for (size_t i = 0; i < schema->field_count; i++) {
        const struct field *field = &schema->fields[i];
        description->fields[i] = wire_field(field->name, field->dtype, field->rank);
        description->pointers[i] = &description->fields[i];
    }
}
