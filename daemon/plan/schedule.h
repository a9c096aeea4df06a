/* An epoch of whole samples, planned from their shapes. docs/architecture.md has the model.
 *
 * Samples are numbered from 0 among the eligible ones, in key order. An epoch starts from their
 * *sequence*, a shuffle that keeps neighbours on disk within one window, and deals it into groups:
 * global batches (buckets.h) or packs (packs.h). All of it is integer arithmetic. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Saved states carry this. Any change to the groups that a setting yields needs a new number. */
#define SCHEDULE_VERSION 1
#define SCHEDULE_MAX_SAMPLES ((uint64_t)1 << 31)

struct sequence {
    uint32_t count;  /* 1 to SCHEDULE_MAX_SAMPLES. */
    uint32_t block;  /* Neighbours that stay together between windows; at least 1. */
    uint32_t window; /* Samples that are shuffled together; at least 1. */
    uint64_t seed;
    bool shuffle;
};

/* Group g is samples[starts[g]] up to samples[starts[g + 1]]. All zeros is an empty schedule. */
struct schedule {
    uint32_t *samples; /* With room for the whole sequence. */
    uint32_t *starts;
};

/* Writes `count` samples. Each `key` gives another order. */
void sequence_write(const struct sequence *sequence, uint64_t key, uint32_t *out);

/* A uniform shuffle, in place. */
void shuffle_numbers(uint32_t *numbers, size_t count, uint64_t key);

/* False when out of memory. Destroy the schedule either way. */
bool schedule_init(struct schedule *schedule, uint64_t samples, uint64_t groups);
void schedule_destroy(struct schedule *schedule);

static inline uint32_t schedule_group_size(const struct schedule *schedule, uint64_t group) {
    return schedule->starts[group + 1] - schedule->starts[group];
}
