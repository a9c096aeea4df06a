/* Writes a version's rows, uniformly shuffled, as a new dataset that appears only when it is whole.
 * The result depends on the rows and the seed alone. */
#pragma once

#include "daemon/base/budget.h"
#include "daemon/base/progress.h"
#include "daemon/catalog/store.h"
#include "proto/wire.pb-c.h"

struct shuffling {
    const Wire__Rewrite__Shuffle *request;
    uint64_t memory; /* To sort in. */
    struct budget *budget;
    uint32_t creator_uid;
    struct progress *progress;
};

int shuffle_run(struct dataset *dataset, const Record__Version *version,
                const struct shuffling *shuffling, struct error *err);
