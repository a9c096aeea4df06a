#include "daemon/session/dataset_ref.h"

#include "daemon/dataset/versions.h"
#include "daemon/log/retention.h"
#include "daemon/select/join.h"
#include "daemon/select/view_files.h"
#include "daemon/select/views.h"
#include "daemon/snapshot/stored.h"
#include "proto/frame.h"

#include <string.h>

struct hash dataset_ref_join_alias(const struct session *session, const struct dataset *left,
                                   struct hash digest) {
    const uint64_t whose[] = {session->peer.uid, (uintptr_t)left};
    return hash_add(digest, hash_bytes(whose, sizeof whose));
}

int dataset_ref_acquire_join(struct session *session, struct dataset_ref refs[2],
                             const Record__Join *record, struct composite **out,
                             struct error *err) {
    struct hash alias = dataset_ref_join_alias(session, refs[LEFT].dataset, join_digest(record));
    struct part parts[2] = {0};
    int code = CODE_OK;
    for (size_t side = LEFT; code == CODE_OK && side <= RIGHT && refs[side].dataset; side++)
        if ((code = retention_check_still(refs[side].dataset, "a side in a join", err)) == CODE_OK)
            code = dataset_ref_take_part(&refs[side], &parts[side], err);
    if (code == CODE_OK)
        return join_acquire(parts, record, alias, out, err);
    part_release(&parts[LEFT]);
    part_release(&parts[RIGHT]);
    return code;
}

/* False if the client may no longer read one of its datasets, or one has been replaced. */
static bool is_current(struct session *session, const struct composite *join) {
    bool current = true;
    for (size_t i = 1; current && i < join->leaf_count; i++) {
        struct dataset *now = NULL;
        access_open(session, wire_text(join->leaves[i].dataset->name), RIGHT_READ, NULL, &now,
                    NULL);
        current = now == join->leaves[i].dataset;
        store_release(now);
    }
    return current;
}

/* NOLINTBEGIN(misc-no-recursion): a side may be a join, down to MAX_JOIN_DEPTH. */
static int open_sides(struct session *session, const struct dataset *left,
                      const Record__Join *record, struct dataset_ref refs[2], struct error *err) {
    if (session->join_depth > MAX_JOIN_DEPTH || record->left_digest.len != HASH_BYTES)
        return FAIL(err, CODE_DAMAGED, "its record leads to no dataset");
    TRY(dataset_ref_find(&refs[LEFT], session, wire_text(left->name),
                         wire_bytes(left->id, sizeof left->id), record->left_digest, err));
    return record->right_name.len ? dataset_ref_find(&refs[RIGHT], session, record->right_name,
                                                     record->right_id, record->right_digest, err)
                                  : CODE_OK;
}

/* `*out` is NULL if the client has made no such join of this left side. */
static int find_join(struct session *session, struct dataset *left, struct hash digest,
                     struct composite **out, struct error *err) {
    *out = composite_find(dataset_ref_join_alias(session, left, digest));
    if (*out && is_current(session, *out))
        return CODE_OK;
    composite_release(*out);
    *out = NULL;
    Record__Join *record;
    TRY(view_files_get_join(left, session->peer.uid, digest, &record, err));
    if (!record)
        return CODE_OK;
    struct dataset_ref refs[2] = {0};
    session->join_depth++;
    int code = open_sides(session, left, record, refs, err);
    if (--session->join_depth == 0 && code != CODE_OK)
        error_prefix(err, "a side of this join of %s cannot be opened", quote(left->name).text);
    if (code == CODE_OK)
        code = dataset_ref_acquire_join(session, refs, record, out, err);
    dataset_ref_close(&refs[LEFT]);
    dataset_ref_close(&refs[RIGHT]);
    record_free(record);
    return code;
}

int dataset_ref_check_id(const struct dataset *dataset, ProtobufCBinaryData id, struct error *err) {
    if (id.len && (id.len != sizeof dataset->id || memcmp(id.data, dataset->id, id.len) != 0))
        return FAIL(err, CODE_NOT_FOUND,
                    "dataset %s was removed and made again since it was opened; open it again",
                    quote(dataset->name).text);
    return CODE_OK;
}

int dataset_ref_open(struct dataset_ref *ref, struct session *session,
                     const Wire__DatasetRef *reference, struct error *err) {
    *ref = (struct dataset_ref){0};
    if (!reference)
        return FAIL(err, CODE_PROTOCOL, "the request names no dataset");
    TRY(access_open(session, reference->name, RIGHT_READ, NULL, &ref->dataset, err));
    retention_pin(ref->dataset);
    TRY(dataset_ref_check_id(ref->dataset, reference->id, err));
    struct hash digest = hash_load(reference->digest.data, reference->digest.len);
    int code = reference->view
                   ? FAIL(err, CODE_NOT_FOUND, "dataset %s has no view or join with the digest %s",
                          quote(ref->dataset->name).text, phrase_hex(digest.bytes, HASH_BYTES).text)
                   : versions_find(ref->dataset, reference->version,
                                   reference->digest.len ? &digest : NULL, &ref->version, err);
    if (code != CODE_NOT_FOUND)
        return code;
    struct error absence = {0};
    if (err)
        absence = *err;
    if (reference->digest.len)
        TRY(views_find(ref->dataset, digest, &ref->version, err));
    if (reference->digest.len && !ref->version)
        TRY(find_join(session, ref->dataset, digest, &ref->join, err));
    if (ref->join && !(ref->version = frame_copy_message(&ref->join->snapshot->version->base)))
        return FAIL_MEMORY(err);
    if (ref->version)
        return CODE_OK;
    if (reference->digest.len || reference->version) {
        error_set(err, code,
                  "%s; `latentctl show` lists its versions, and one that `latentctl compact` has "
                  "dropped cannot be resumed",
                  absence.message);
    }
    return code;
}

int dataset_ref_find(struct dataset_ref *ref, struct session *session, ProtobufCBinaryData name,
                     ProtobufCBinaryData id, ProtobufCBinaryData digest, struct error *err) {
    Wire__DatasetRef reference = WIRE__DATASET_REF__INIT;
    reference.name = name;
    reference.id = id;
    reference.digest = digest;
    return dataset_ref_open(ref, session, &reference, err);
}
/* NOLINTEND(misc-no-recursion) */

const struct schema *dataset_ref_schema(const struct dataset_ref *ref) {
    return ref->join ? ref->join->snapshot->schema : dataset_schema(ref->dataset);
}

int dataset_ref_snapshot(const struct dataset_ref *ref, struct snapshot **out, struct error *err) {
    if (!ref->join)
        return stored_snapshot(ref->dataset, ref->version, out, err);
    *out = ref->join->snapshot;
    (*out)->references++;
    return CODE_OK;
}

int dataset_ref_take_part(struct dataset_ref *ref, struct part *part, struct error *err) {
    TRY(dataset_ref_snapshot(ref, &part->snapshot, err));
    part->dataset = dataset_ref_hand_over(ref);
    part->composite = ref->join;
    ref->join = NULL;
    return CODE_OK;
}

struct dataset *dataset_ref_hand_over(struct dataset_ref *ref) {
    struct dataset *dataset = ref->dataset;
    if (dataset)
        retention_unpin(dataset);
    ref->dataset = NULL;
    return dataset;
}

void dataset_ref_close(struct dataset_ref *ref) {
    record_free(ref->version);
    composite_release(ref->join);
    store_release(dataset_ref_hand_over(ref));
    *ref = (struct dataset_ref){0};
}

void dataset_ref_describe(const struct dataset_ref *ref, struct description *description) {
    Wire__Dataset *message = &description->message;
    describe_samples(dataset_ref_schema(ref), ref->version, description);
    if (ref->join) {
        const struct join *join = join_of(ref->join);
        message->view = true;
        message->lineage = wire_bytes(join->lineage, sizeof join->lineage);
        message->sides_id = wire_bytes(&join->sides_id, sizeof join->sides_id);
        message->scattered = join->is_scattered;
    }
    message->id = wire_bytes(ref->dataset->id, sizeof ref->dataset->id);
    message->fingerprint = ref->dataset->record->fingerprint;
    message->size_limit = ref->dataset->retention.size_limit;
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
        description->fields[i].bits = encoding_bits(field->encoding);
        description->pointers[i] = &description->fields[i];
    }
}
