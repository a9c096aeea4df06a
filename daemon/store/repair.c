#include "daemon/store/repair.h"

#include "daemon/store/versions.h"
#include "proto/frame.h"

#include <endian.h>
#include <string.h>

/* In `doomed`, followed by the record's name and by its long key. */
struct doom {
    uint32_t name_size, key_size;
    uint64_t version;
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

int repair_note(struct repair *repair, const struct bookmark *bookmark,
                const Record__Sample *record, bool intact, struct error *err) {
    struct doom doom = {(uint32_t)bookmark->size, record ? (uint32_t)record->long_key.len : 0,
                        bookmark_version(bookmark)};
    /* Only damage to its name puts a record in a version that is yet to come. */
    if (doom.version <= repair->draft->number) {
        if (bookmark_same_key(bookmark, &repair->last))
            return CODE_OK;
        repair->last = *bookmark;
        if (intact && !record->removed)
            totals_count(&repair->totals, record, 1);
        if (intact)
            return CODE_OK;
    }
    repair->removed++;
    bool kept =
        buffer_append(&repair->doomed, &doom, sizeof doom) &&
        buffer_append(&repair->doomed, bookmark->name, doom.name_size) &&
        (!doom.key_size || buffer_append(&repair->doomed, record->long_key.data, doom.key_size));
    return kept ? CODE_OK : FAIL_MEMORY(err);
}

bool repair_is_needed(const struct repair *repair) {
    const Record__Version *draft = repair->draft;
    return repair->removed || repair->totals.version.samples != draft->samples ||
           !hash_equal(repair->totals.digest, hash_load(draft->digest.data, draft->digest.len));
}

/* The removal is filed by the record's name, which ends in its version: a damaged record may not
 * give its whole key. */
static int bury(struct txn *txn, struct doom doom, const uint8_t *bytes, uint64_t draft,
                struct error *err) {
    struct bookmark place = {.size = doom.name_size};
    uint64_t suffix = htobe64(~draft);
    memcpy(place.name, bytes, place.size);
    struct key name = {place.name, place.size};
    if (doom.version > draft || place.size <= sizeof suffix)
        return txn_delete(txn, TABLE_SAMPLES, name, err);
    memcpy(place.name + place.size - sizeof suffix, &suffix, sizeof suffix);
    Record__Sample removal = RECORD__SAMPLE__INIT;
    removal.removed = true;
    removal.long_key = wire_bytes(bytes + doom.name_size, doom.key_size);
    return txn_put(txn, TABLE_SAMPLES, name, &removal.base, err);
}

struct commit {
    struct repair *repair;
    uint64_t version;
};

static int commit_in(struct txn *txn, void *context, struct error *err) {
    struct commit *commit = context;
    struct repair *repair = commit->repair;
    const uint8_t *doomed = repair->doomed.data;
    struct doom doom;
    for (size_t at = 0; at < repair->doomed.size; at += doom.name_size + doom.key_size) {
        memcpy(&doom, doomed + at, sizeof doom);
        at += sizeof doom;
        TRY(bury(txn, doom, doomed + at, repair->draft->number, err));
    }
    repair->totals.version.changes = repair->draft->changes + max_u64(repair->removed, 1);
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
    buffer_free(&repair->doomed);
    repair->dataset->frozen = false;
}
