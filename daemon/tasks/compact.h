/* Writes a dataset again in key order, into a hidden folder that then changes places with its own.
 * Until that one rename nothing has changed, and loaders that are open go on with the old files. */
#pragma once

#include "daemon/base/progress.h"
#include "daemon/catalog/store.h"

#define COMPACT_LEAST_MEMORY (2 * CHUNK_BYTES)

/* A version or view that is gone. */
struct dropped {
    uint64_t version;
    struct hash digest;
    bool is_view;
};

struct compaction {
    bool drop_old;   /* Keeps only the newest version, its views, and what is not yet committed. */
    uint64_t memory; /* At least COMPACT_LEAST_MEMORY. */
    struct progress *progress;

    uint64_t bytes_before, bytes_after; /* On disk. */
    struct buffer dropped;              /* The caller frees it. */
};

/* Refused while the dataset has writers, and refuses new ones meanwhile. */
int compact_run(struct dataset *dataset, struct compaction *compaction, struct error *err);
