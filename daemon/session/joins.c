#include "daemon/session/joins.h"

#include "daemon/base/task.h"
#include "daemon/log/retention.h"
#include "daemon/select/join_checks.h"
#include "daemon/select/view_files.h"

#include <string.h>

static struct hash alias_of(const struct session *session, const struct dataset *left,
                            struct hash digest) {
    const uint64_t whose[] = {session->peer.uid, (uintptr_t)left};
    return hash_add(digest, hash_bytes(whose, sizeof whose));
}

static int acquire(struct session *session, struct dataset_ref refs[2], const Record__Join *record,
                   struct composite **out, struct error *err) {
    struct hash alias = alias_of(session, refs[LEFT].dataset, join_digest(record));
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

static bool same_bytes(ProtobufCBinaryData a, ProtobufCBinaryData b) {
    return key_compare((struct key){a.data, a.len}, (struct key){b.data, b.len}) == 0;
}

static int check_and_file(struct session *session, struct dataset_ref refs[2],
                          const Record__Join *record, struct hash digest, struct error *err) {
    Record__Join *filed;
    TRY(view_files_get_join(refs[LEFT].dataset, session->peer.uid, digest, &filed, err));
    bool is_checked = filed || record->has_pairs || !record->right_name.len;
    bool is_filed = filed && same_bytes(filed->right_name, record->right_name) &&
                    same_bytes(filed->right_id, record->right_id);
    record_free(filed);
    if (is_filed)
        return CODE_OK;
    struct composite *join;
    TRY(acquire(session, refs, record, &join, err));
    int code = is_checked ? CODE_OK : join_compare_shared(join_of(join), err);
    if (code == CODE_OK)
        code =
            view_files_put_join(join->parts[LEFT].dataset, session->peer.uid, digest, record, err);
    composite_release(join);
    return code;
}

/* As a task, so that the ranks of a job compare the sides once. */
static int make(struct session *session, struct dataset_ref refs[2], Record__Join *record,
                struct hash *digest, struct error *err) {
    struct dataset_name name;
    memcpy(name.text, refs[LEFT].dataset->name, sizeof name.text);
    record->left_digest = refs[LEFT].version->digest;
    *digest = join_digest(record);
    struct task task = {.owner = session->service,
                        .recipe = alias_of(session, refs[LEFT].dataset, *digest),
                        .what = "checking a join",
                        .dataset = name.text};
    TRY(task_begin(&task, err));
    int code = check_and_file(session, refs, record, *digest, err);
    task_end(&task);
    return code;
}

int joins_make(struct session *session, struct dataset_ref refs[2], const Wire__Join *request,
               struct hash *digest, struct error *err) {
    uint8_t right_id[DATASET_ID_BYTES];
    Record__Join record = RECORD__JOIN__INIT;
    record.right_name = request->right->name;
    record.right_id =
        wire_bytes(memcpy(right_id, refs[RIGHT].dataset->id, sizeof right_id), sizeof right_id);
    record.right_digest = refs[RIGHT].version->digest;
    record.right_is_remote = refs[RIGHT].dataset->remote != NULL;
    record.n_fields = request->n_fields;
    record.fields = request->fields;
    record.n_names = request->n_names;
    record.names = request->names;
    record.missing = request->missing;
    record.has_pairs = request->has_pairs;
    record.pairs = request->pairs;
    return make(session, refs, &record, digest, err);
}

int joins_select(struct session *session, struct dataset_ref *ref, ProtobufCBinaryData picked,
                 struct hash *digest, struct error *err) {
    if (picked.len != ref->version->samples / 8 + 1)
        return FAIL(err, CODE_PROTOCOL, "the selection does not have a bit for each sample");
    struct dataset_ref refs[2] = {*ref, {0}};
    Record__Join record = RECORD__JOIN__INIT;
    record.picked = picked;
    int code = make(session, refs, &record, digest, err);
    *ref = refs[LEFT];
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

int joins_find(struct session *session, struct dataset *left, struct hash digest,
               struct composite **out, struct error *err) {
    *out = composite_find(alias_of(session, left, digest));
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
        code = acquire(session, refs, record, out, err);
    dataset_ref_close(&refs[LEFT]);
    dataset_ref_close(&refs[RIGHT]);
    record_free(record);
    return code;
}
