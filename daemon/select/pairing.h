/* Which samples of its sides each sample of a join, and each variant, is made of. */
#pragma once

#include "daemon/snapshot/snapshot.h"

enum { LEFT, RIGHT };

/* Of one sample. Joins that each draw multiply theirs. */
#define MAX_VARIANTS 4096

struct pairing {
    uint64_t samples, variants;
    uint64_t draws;      /* Not 0 if some sample has several partners in this very join. */
    uint64_t keeps_left; /* Not 0 if it has just the left side's samples, and no variants. */
};

/* Any may be NULL. `sides` has an entry for each sample, and then for each variant. */
struct pairing_arrays {
    uint32_t *sides[2];
    uint32_t *variant_starts, *odds;
};

/* True if both sides have the same keys, and neither has variants. */
bool pairing_is_aligned(const Record__Join *join, const struct snapshot *const sides[2]);

/* Call it without `arrays` first, which counts. The right side is NULL for a view. */
int pairing_walk(const Record__Join *join, const struct snapshot *const sides[2],
                 struct pairing *pairing, const struct pairing_arrays *arrays, struct error *err);
