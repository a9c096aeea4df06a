/* Several snapshots as one: each one's samples in turn, with the fields that all have alike. It is
 * their block source too, and numbers their segments in turn. Streams of the same mixture share it,
 * and so share their windows. */
#pragma once

#include "daemon/snapshot/snapshot.h"

struct mixture_part {
    struct dataset *dataset;
    struct snapshot *snapshot;
    uint64_t weight;
    uint32_t first_segment; /* The mixture sets it. */
};

struct mixture {
    struct block_source blocks;
    struct snapshot *snapshot;
    struct phrase unshared; /* Fields that some datasets lack, or have with another dtype, rank or
                               encoding. */

    /* The rest is this module's. */
    struct mixture *next;
    unsigned references;
    struct hash recipe;
    struct phrase name;
    struct schema *schema;
    const struct encoding **encodings; /* Of all its ranges. */
    uint8_t *owners;                   /* For each segment, its part. */
    int parent;
    struct table_folder tables;
    struct path tables_name;
    struct weighted_range ranges[MAX_MIXED];
    size_t count;
    struct mixture_part parts[];
};

/* Takes over each part's dataset, which the store has lent, and snapshot; even on failure. */
int mixture_acquire(struct mixture_part *parts, size_t count, struct mixture **out,
                    struct error *err);
void mixture_release(struct mixture *mixture);
/* Adds to the streams of each dataset but the first, which its session counts. */
void mixture_count_streams(const struct mixture *mixture, int change);
