/* Several snapshots as one: each one's samples in turn, with the fields that all have alike. It is
 * their block source too, and numbers their segments in turn. Streams of the same mixture share it,
 * and so share their windows. */
#pragma once

#include "daemon/snapshot/snapshot.h"

struct ingredient {
    struct dataset *dataset;
    struct snapshot *snapshot;
    uint64_t weight;
    uint32_t first_segment; /* The blend sets it. */
};

struct blend {
    struct block_source blocks;
    struct snapshot *snapshot;
    struct phrase
        unshared; /* Fields that some datasets lack, or have with another dtype or rank. */

    /* The rest is this module's. */
    struct blend *next;
    unsigned references;
    struct hash recipe;
    struct phrase name;
    struct schema *schema;
    uint8_t *owners; /* For each segment, its ingredient. */
    int parent;
    struct table_folder tables;
    struct path tables_name;
    struct weighted_range ranges[MAX_MIXED];
    size_t count;
    struct ingredient ingredients[];
};

/* Takes over each ingredient's dataset, which the store has lent, and snapshot; even on failure. */
int blend_acquire(struct ingredient *ingredients, size_t count, struct blend **out,
                  struct error *err);
void blend_release(struct blend *blend);
/* Adds to the streams of each dataset but the first, which its session counts. */
void blend_count_streams(const struct blend *blend, int change);
