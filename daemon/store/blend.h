/* A mixture's datasets as one stand-in: each one's samples in turn, with the fields that all have
 * alike. Streams of the same mixture share it, and so share their windows. */
#pragma once

#include "daemon/store/standin.h"

struct ingredient {
    struct dataset *dataset;
    Record__Version *version;
    uint64_t weight;

    /* The blend sets these. */
    uint64_t first_sample;
    uint32_t first_segment;
};

struct blend {
    struct standin *standin;
    bool in_turns; /* It is served unshuffled, so its datasets take turns. */
    struct phrase
        unshared; /* Fields that some datasets lack, or have with another dtype or rank. */

    /* The rest is this module's, but for reading the ingredients. */
    struct blend *next;
    unsigned references;
    struct hash recipe;
    struct schema *schema;
    struct route *routes;
    int parent, tables;
    struct path tables_name;
    size_t count;
    struct ingredient ingredients[];
};

/* Takes over each ingredient's dataset, which the store has lent, and version; even on failure. */
int blend_acquire(struct ingredient *ingredients, size_t count, bool in_turns, struct blend **out,
                  struct error *err);
void blend_release(struct blend *blend);

/* Adds to the streams of each dataset but the first, which its session counts. */
void blend_count_streams(const struct blend *blend, int change);

/* Visits a record for each sample, of which only the meta counts. */
int blend_each_meta(const struct blend *blend, sample_visitor *visit, void *context,
                    struct error *err);
