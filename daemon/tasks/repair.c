#include "daemon/tasks/repair.h"

#include "daemon/dataset/reader.h"
#include "daemon/dataset/versions.h"

#include <string.h>

/* In `removals`, followed by a key to remove, or by the name of a record to delete. */
struct removal {
    uint32_t size;
    bool is_key;
};

static int get_draft(struct txn *txn, void *draft, struct error *err) {
    return versions_get_draft(txn, draft, err);
}

int repair_begin(struct repair *repair, struct dataset *dataset, struct error *err) {
    TRY(dataset_freeze(dataset, err));
    *repair = (struct repair){.dataset = dataset};
    int code = index_read(dataset->index, get_draft, &repair->draft, err);
    if (code != CODE_OK) {
        repair_end(repair);
        return code;
    }
    Record__Version empty = *repair->draft;
    empty.samples = empty.n_rows = empty.n_bytes = empty.digest.len = 0;
    totals_init(&repair->totals, dataset_schema(dataset), &empty);
    return CODE_OK;
}

static int list_removal(struct repair *repair, struct key bytes, bool is_key, struct error *err) {
    struct removal entry = {(uint32_t)bytes.size, is_key};
    bool kept = buffer_append(&repair->removals, &entry, sizeof entry) &&
                buffer_append(&repair->removals, bytes.bytes, bytes.size);
    return kept ? CODE_OK : FAIL_MEMORY(err);
}

/* A record's name is its key and its version, unless the key is long or the name is damaged. */
static bool name_gives_key(const struct bookmark *bookmark, uint32_t kind, struct key key) {
    return key_check(kind, key, NULL) == CODE_OK &&
           bookmark->size == key.size + (kind == KEY_STRING) + sizeof(uint64_t) &&
           (kind != KEY_STRING || bookmark->name[key.size] == 0);
}

/* True if the unreadable record before was this key's newer one, under a name that has changed. */
static bool is_superseded(const struct repair *repair, uint32_t kind, struct key key) {
    Record__Sample *record;
    int code = reader_find(repair->dataset, kind, key, repair->draft->number, &record, NULL);
    record_free(record);
    return code == CODE_DAMAGED;
}

int repair_note(struct repair *repair, const struct bookmark *bookmark,
                const Record__Sample *record, bool intact, struct error *err) {
    const struct schema *schema = dataset_schema(repair->dataset);
    struct key key = bookmark_key(bookmark, schema, record);
    struct bookmark before = repair->unreadable;
    bool in_draft = bookmark_version(bookmark) <= repair->draft->number;
    bool continues = before.size && bookmark_same_key(bookmark, &before);
    if (record)
        repair->unreadable.size = 0;
    else
        repair->unreadable = *bookmark;
    if (in_draft && bookmark_same_key(bookmark, &repair->last))
        return CODE_OK;
    if (!continues)
        repair->settled = repair->removals.size;

    /* Without its key, no removal can hide it. It is deleted, unless an older record tells the key.
     */
    if (!in_draft || (!record && !name_gives_key(bookmark, schema->key_kind, key))) {
        TRY(list_removal(repair, (struct key){bookmark->name, bookmark->size}, false, err));
        repair->settled = in_draft ? repair->settled : repair->removals.size;
        return CODE_OK;
    }
    repair->removals.size = repair->settled;
    repair->last = *bookmark;
    if (!intact || !record || continues ||
        (before.size && is_superseded(repair, schema->key_kind, key)))
        return list_removal(repair, key, true, err);
    if (!record->removed)
        totals_count(&repair->totals, record, 1);
    return CODE_OK;
}

bool repair_is_needed(const struct repair *repair) {
    const Record__Version *draft = repair->draft;
    return repair->removals.size || repair->totals.version.samples != draft->samples ||
           !hash_equal(repair->totals.digest, hash_load(draft->digest.data, draft->digest.len));
}

struct commit {
    struct repair *repair;
    uint64_t version;
};

static int commit_in(struct txn *txn, void *context, struct error *err) {
    struct commit *commit = context;
    struct repair *repair = commit->repair;
    const uint8_t *removals = repair->removals.data;
    struct removal entry;
    uint64_t changes = 0;
    for (size_t at = 0; at < repair->removals.size; at += entry.size, changes++) {
        memcpy(&entry, removals + at, sizeof entry);
        at += sizeof entry;
        struct key bytes = {removals + at, entry.size};
        Record__Sample removal = RECORD__SAMPLE__INIT;
        removal.removed = true;
        TRY(entry.is_key ? samples_put(txn, repair->totals.schema, bytes, repair->draft->number,
                                       &removal, err)
                         : txn_delete(txn, TABLE_SAMPLES, bytes, err));
    }
    repair->totals.version.changes = repair->draft->changes + max_u64(changes, 1);
    TRY(versions_put_draft(txn, &repair->totals.version, err));
    return versions_commit(txn, &commit->version, err);
}

int repair_commit(struct repair *repair, uint64_t *version, struct error *err) {
    struct commit commit = {repair, 0};
    TRY(index_write(repair->dataset->index, commit_in, &commit, err));
    *version = commit.version;
    return CODE_OK;
}

void repair_end(struct repair *repair) {
    record_free(repair->draft);
    buffer_free(&repair->removals);
    repair->dataset->frozen = false;
}
