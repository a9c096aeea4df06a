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
    /* If set, each bucket's batch. `batch` is then their greatest common divisor. */
    const uint32_t *batches;
};

static inline uint32_t bucket_batch(const struct bucketing *bucketing, uint32_t bucket) {
    return bucketing->batches ? bucketing->batches[bucket] : bucketing->batch;
}

/* What a step would have if it were full. */
static inline uint32_t step_batch(const struct bucketing *bucketing,
                                  const struct schedule *schedule, uint64_t step) {
    return bucketing->batches
               ? bucketing->batches[bucketing->bucket_of[schedule->samples[schedule->starts[step]]]]
               : bucketing->batch;
}

static inline uint32_t bucket_steps(const struct bucketing *bucketing, uint32_t bucket) {
    uint32_t size = bucketing->sizes[bucket], batch = bucket_batch(bucketing, bucket);
    return size / batch + (!bucketing->drop_last && size % batch);
}

uint64_t bucketing_steps(const struct bucketing *bucketing);
uint32_t bucketing_lanes(const struct bucketing *bucketing);

/* False when out of memory. Destroy the schedule either way. */
bool bucketing_schedule(const struct bucketing *bucketing, uint64_t epoch, struct schedule *out);
