/* A dataset without an index, made of other datasets' samples, so that streams can serve a mixture
 * or a follower's window as they do any version. Only its manifest may be read. */
#pragma once

#include "daemon/store/manifest.h"
#include "daemon/store/totals.h"

struct standin {
    struct dataset dataset;
    struct totals totals; /* Its one version. */
};

struct standin_recipe {
    const char *name;
    struct schema *schema; /* It must outlive the stand-in. */
    struct hash digest;
    int tables; /* A folder for derived tables, or -1 to have them in memory. */
    int folder; /* Of its segments, and their seed; unless they are given routes later. */
    uint64_t seed;
    sample_scan *scan;
    void *context;
};

int standin_open(const struct standin_recipe *recipe, struct standin **out, struct error *err);
void standin_close(struct standin *standin);
