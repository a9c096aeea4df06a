/* Global batches that each come from one bucket. A group of the schedule is a step. */
#pragma once

#include "daemon/plan/lanes.h"

struct bucketing {
    struct sequence sequence;
    const uint32_t *bucket_of; /* For each sample. */
    const uint32_t *sizes;     /* Of each bucket. */
    uint32_t buckets;
    uint32_t batch;
    bool drop_last;
    struct blocks blocks; /* For lanes, which need a shuffle. */
};

static inline uint32_t bucket_steps(const struct bucketing *bucketing, uint32_t bucket) {
    uint32_t size = bucketing->sizes[bucket];
    return size / bucketing->batch + (!bucketing->drop_last && size % bucketing->batch);
}

uint64_t bucketing_steps(const struct bucketing *bucketing);
uint32_t bucketing_lanes(const struct bucketing *bucketing);

/* False when out of memory. Destroy the schedule either way. */
bool bucketing_schedule(const struct bucketing *bucketing, uint64_t epoch, struct schedule *out);
