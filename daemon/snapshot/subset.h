/* The samples that a stream's `keys` picks from a version. */
#pragma once

#include "daemon/snapshot/snapshot.h"

/* All zeros is every sample. */
struct subset {
    uint64_t *bits;
    struct hash hash; /* Of which samples they are, however the keys were listed. */
};

int subset_init(struct subset *subset, const struct snapshot *snapshot, uint32_t key_kind,
                struct key list, struct error *err);
void subset_destroy(struct subset *subset);

static inline bool subset_has(const struct subset *subset, uint64_t sample) {
    return !subset->bits || (subset->bits[sample / 64] >> (sample % 64) & 1);
}
