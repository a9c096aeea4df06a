/* The index's table of samples. A key has one record for each version that changed it, and a
 * version sees the newest record that is not newer than itself. */
#pragma once

#include "daemon/dataset/dataset.h"

#define VERSION_DRAFT UINT64_MAX
#define EXTENT_WORDS (sizeof(struct extent) / sizeof(uint32_t))

/* `*record` is NULL if the version has no such sample. */
int samples_get(struct txn *txn, const struct schema *schema, struct key key, uint64_t version,
                Record__Sample **record, struct error *err);
int samples_put(struct txn *txn, const struct schema *schema, struct key key, uint64_t version,
                Record__Sample *record, struct error *err);
int samples_delete(struct txn *txn, const struct schema *schema, struct key key, uint64_t version,
                   struct error *err);

/* Visits the samples of a version or view in key order. */
typedef int sample_visitor(struct key key, const Record__Sample *record, void *context,
                           struct error *err);
int samples_each(struct dataset *dataset, const Record__Version *version, sample_visitor *visit,
                 void *context, struct error *err);

static inline bool picked_has(ProtobufCBinaryData picked, uint64_t sample) {
    return sample / 8 < picked.len && (picked.data[sample / 8] >> (sample % 8) & 1);
}

/* A place in the table that outlives transactions. All zeros is before the first record. */
struct bookmark {
    uint8_t name[512];
    size_t size;
};

/* Moves to the next record of any version, or returns CODE_END. After CODE_DAMAGED the bookmark has
 * still moved, unless the table itself is unreadable. */
int samples_next(struct dataset *dataset, struct bookmark *bookmark, Record__Sample **record,
                 struct error *err);

/* Records that were read ahead, in one transaction. All zeros is none. */
struct sample_batch {
    size_t count, taken;
    struct bookmark bookmarks[64];
    Record__Sample *records[64];
};

/* The same but faster, for a dataset that nobody writes and a bookmark that only this moves. */
int samples_next_of_batch(struct dataset *dataset, struct sample_batch *batch,
                          struct bookmark *bookmark, Record__Sample **record, struct error *err);
void sample_batch_clear(struct sample_batch *batch);

/* The key, or the start of a long key if `record` is NULL. */
struct key bookmark_key(const struct bookmark *bookmark, const struct schema *schema,
                        const Record__Sample *record);
uint64_t bookmark_version(const struct bookmark *bookmark);
bool bookmark_same_key(const struct bookmark *a, const struct bookmark *b);
/* The place that is `part` of `parts` through the table, if its keys are spread evenly. */
int samples_estimate_place(struct dataset *dataset, unsigned part, unsigned parts,
                           struct bookmark *bookmark, struct error *err);

static inline const struct extent *sample_extents(const Record__Sample *record) {
    return (const struct extent *)record->extents;
}

static inline size_t sample_extent_count(const Record__Sample *record) {
    return record->n_extents / EXTENT_WORDS;
}
