#include "daemon/select/views.h"

#include "daemon/base/task.h"
#include "daemon/dataset/samples.h"
#include "daemon/index/totals.h"
#include "daemon/select/view_files.h"
#include "proto/frame.h"

#include <stdlib.h>

#define INDEX_WRITE_BYTES (64 * KIB) /* The pages that a commit copies. */

struct access {
    struct {
        char prefix[4];
        struct hash digest;
    } name;
    Record__Version *view;
};

static struct access access_to(struct hash digest, Record__Version *view) {
    return (struct access){{{'v', 'i', 'e', 'w'}, digest}, view};
}

static struct key key_of(const struct access *access) {
    return (struct key){(const uint8_t *)&access->name, sizeof access->name};
}

static int get_in(struct txn *txn, void *context, struct error *err) {
    struct access *access = context;
    return txn_get(txn, TABLE_INFO, key_of(access), &record__version__descriptor, &access->view,
                   err);
}

static int put_in(struct txn *txn, void *context, struct error *err) {
    const struct access *access = context;
    return txn_put(txn, TABLE_INFO, key_of(access), &access->view->base, err);
}

int views_find(struct dataset *dataset, struct hash digest, Record__Version **view,
               struct error *err) {
    struct access access = access_to(digest, NULL);
    int code = index_read(dataset->index, get_in, &access, err);
    Record__Version *filed = NULL;
    if (code == CODE_OK)
        code = view_files_get(dataset, digest, &filed, err);
    bool newer = filed && (!access.view || filed->number > access.view->number);
    record_free(newer ? access.view : filed);
    *view = newer ? filed : access.view;
    return code;
}

static int count_sample(struct key key, const Record__Sample *record, void *totals,
                        struct error *err) {
    (void)key;
    totals_count(totals, record, 1);
    return task_advance(((struct totals *)totals)->version.samples, 0, err);
}

/* A view stands on the newest version that it was made from, where damage may have been mended. */
static int keep(struct dataset *dataset, struct totals *totals, const struct identity *maker,
                struct error *err) {
    bool in_index =
        policy_right(dataset, maker) >= RIGHT_WRITE &&
        table_folder_has_room(&dataset->tables, 2 * totals->version.picked.len + INDEX_WRITE_BYTES);
    struct access found = access_to(totals->digest, NULL);
    TRY(in_index ? index_read(dataset->index, get_in, &found, err)
                 : views_find(dataset, totals->digest, &found.view, err));
    Record__Version *old = found.view;
    bool current = old && old->number >= totals->version.number;
    record_free(old);
    struct access access = access_to(totals->digest, &totals->version);
    if (current)
        return CODE_OK;
    if (!in_index)
        return view_files_put(dataset, maker->uid, &totals->version, err);
    pthread_mutex_lock(&dataset->write_lock);
    int code = dataset_check_not_frozen(dataset, err);
    if (code == CODE_OK)
        code = index_write(dataset->index, put_in, &access, err);
    pthread_mutex_unlock(&dataset->write_lock);
    return code;
}

int views_make(struct dataset *dataset, const Record__Version *from, ProtobufCBinaryData picked,
               const struct identity *maker, struct hash *digest, struct error *err) {
    if (dataset->mock)
        return FAIL(err, CODE_INVALID, "a mock has no views; give its loader `keys` instead");
    if (picked.len != from->samples / 8 + 1)
        return FAIL(err, CODE_PROTOCOL, "the selection does not have a bit for each sample");
    /* Bits count the version's samples, so those of a view of a view are spread out. */
    size_t size = from->picked.len ? from->picked.len : picked.len;
    uint8_t *bits = calloc(size, 1);
    if (!bits)
        return FAIL_MEMORY(err);
    for (uint64_t sample = 0, index = 0; sample < 8 * size; sample++)
        if (!from->picked.len || picked_has(from->picked, sample))
            bits[sample / 8] |= (uint8_t)(picked_has(picked, index++) << (sample % 8));

    Record__Version empty = RECORD__VERSION__INIT;
    empty.number = from->number;
    empty.committed_at = from->committed_at;
    empty.next_segment = from->next_segment;
    empty.picked = wire_bytes(bits, size);
    struct totals totals;
    totals_init(&totals, dataset_schema(dataset), &empty);
    struct task task = {.owner = &totals, .what = "selecting samples", .dataset = dataset->name};
    int code = task_begin(&task, err);
    if (code == CODE_OK) {
        code = samples_each(dataset, &empty, count_sample, &totals, err);
        task_end(&task);
    }
    if (code == CODE_OK)
        code = keep(dataset, &totals, maker, err);
    *digest = totals.digest;
    free(bits);
    return code;
}
