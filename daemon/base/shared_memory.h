/* Memory shared with one client: a memfd that neither side can resize, charged to the budget. It
 * is never used for a second client, because the first can keep its mapping. */
#pragma once

#include "daemon/base/budget.h"
#include "proto/error.h"

#include <stddef.h>

/* All zeros is none. */
struct shared_memory {
    uint8_t *base;
    size_t size;
    int fd;
    struct receipt receipt;
};

/* `purpose` completes "... needs 2 GiB" in the error. */
int shared_memory_create(struct shared_memory *shared, struct budget *budget, uint64_t size,
                         const char *purpose, struct error *err);
/* Allocates HUGE_PAGE bytes now, so that they count against the daemon and a fill never faults. */
void shared_memory_populate(const struct shared_memory *shared, size_t offset);
void shared_memory_destroy(struct shared_memory *shared);
