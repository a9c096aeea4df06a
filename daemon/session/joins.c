#include "daemon/session/joins.h"

#include "daemon/base/task.h"
#include "daemon/select/join.h"
#include "daemon/select/join_checks.h"
#include "daemon/select/view_files.h"

#include <string.h>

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
    TRY(dataset_ref_acquire_join(session, refs, record, &join, err));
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
                        .recipe = dataset_ref_join_alias(session, refs[LEFT].dataset, *digest),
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
