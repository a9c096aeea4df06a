/* Whether compacting a dataset would help, from a few thousand of its records. */
#pragma once

#include "daemon/dataset/dataset.h"

struct fragmentation {
    uint64_t unused_bytes; /* Of segments, beyond what the newest samples take. */
    bool wasteful;         /* That is worth freeing. */
    bool scattered; /* Samples with neighbouring keys lie apart, so blocks take many reads. */
};

int fragmentation_estimate(struct dataset *dataset, struct fragmentation *layout,
                           struct error *err);
