/* Where a mock's field lies in its block of values. Each sample starts a step after the one before,
 * and the starts wrap around. */
#pragma once

#include "daemon/store/chunk.h"

#define CYCLE_BYTES \
    (64 * MIB) /* More than a processor's cache, so that reading it costs as much. */

struct cycle {
    uint32_t page;
    uint32_t
        step; /* An odd number of cache lines, so that a start comes again only after all have. */
};

static inline struct extent cycle_extent(struct cycle cycle, uint64_t sample, uint64_t offset,
                                         uint64_t length) {
    return (struct extent){0, cycle.page, (uint32_t)(sample * cycle.step % CYCLE_BYTES + offset),
                           (uint32_t)length};
}
