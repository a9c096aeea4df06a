/* The long reads that one rank makes in an epoch with lanes. Most are a whole block. Where lanes
 * meet, or a bucket's samples are served long after their neighbours, a read is the part of a block
 * that is needed at the time, and a sample that has no neighbours then is in no read. */
#pragma once

#include "daemon/plan/buckets.h"

/* A request costs about as much as this fraction of a block's bytes. */
#define REQUESTS_IN_BLOCK 8

/* Samples [first, end) of a block, for steps [first_step, last_step]. */
struct read {
    uint32_t block, first, end;
    uint32_t first_step, last_step;
};

/* All zeros has none. */
struct reads {
    struct read *list; /* By block, and then by step. */
    size_t count, room;
};

struct reading {
    const struct blocks *blocks;
    uint64_t steps;
    uint32_t slots; /* Of a step. */
    bool packs;     /* A slot is a group of the schedule, and not a sample. */
    uint32_t lanes, rank, ranks;
    uint64_t reach; /* A read is kept for its next use if that is at most this many steps on. */
    const struct bucketing *bucketing; /* If set, it tells each step's slots. */
};

/* Ranks that share a lane get the same reads of it, so that a node makes them once. False when out
 * of memory. Destroy the reads either way. */
bool reads_plan(struct reads *reads, const struct reading *reading,
                const struct schedule *schedule);
void reads_destroy(struct reads *reads);

/* The most samples in memory at once, if each read is made `lead` steps before its first use. */
uint64_t reads_most_held(const struct reads *reads, uint64_t steps, uint64_t lead);

/* NULL if the sample is best read alone at that step. */
const struct read *reads_find(const struct reads *reads, const struct blocks *blocks,
                              uint32_t sample, uint64_t step);
