/* Packs: groups of samples within a token budget. Every epoch has the same number of steps, and a
 * step is `packs_per_step` consecutive groups of the schedule. Calls return false when out of
 * memory. */
#pragma once

#include "daemon/plan/lanes.h"

#define PACK_MAX_TOKENS INT32_MAX
#define PACK_MAX_PER_STEP ((uint32_t)1 << 20)

struct packing {
    struct sequence sequence;
    const uint32_t *lengths; /* For each sample, 1 to `budget`. */
    uint32_t budget;
    uint32_t max_samples;    /* In a pack; at least 1. */
    uint32_t packs_per_step; /* At most the number of samples. */
    /* If not 0, a sample of n tokens costs n * (n + parity) when packs are balanced, instead of n.
     */
    uint32_t parity;
    bool padded; /* A pack takes its longest length for each of its samples. */
    bool drop_last;
    uint64_t min_steps;   /* Spreads the samples over more packs than they need. */
    uint64_t max_steps;   /* 0 for no limit. */
    struct blocks blocks; /* For lanes, which need a shuffle. */

    /* What packing_settle() finds. */
    uint64_t steps;
    uint32_t served; /* Samples in each epoch. If there are fewer than packs, the last are empty. */
    uint64_t tokens; /* Of all samples. */
    uint32_t usual;  /* Tokens in a pack that was filled as far as it would go. */
    uint64_t proven; /* The key of a sequence that is known to fit the steps. */
    uint64_t proven_lane_packs; /* The packs that it gave each lane. */
};

bool packing_settle(struct packing *packing);
/* Destroy the schedule even on failure. */
bool packing_schedule(const struct packing *packing, uint64_t epoch, struct schedule *out);

/* Sets `budget`, which holds the cap, and `min_steps`, so that a step has about `samples_per_step`
 * samples. If `packs_per_step` is 0, sets it to the least multiple of `ranks` that the cap allows.
 * There must be at least `ranks` samples, in all and in a step. */
bool packing_derive(struct packing *packing, uint32_t samples_per_step, uint32_t ranks);

/* No pack has more. */
uint32_t packing_most_samples(const struct packing *packing);
/* The cost of all packs, over what it would be if each cost as much as its step's dearest. */
double packing_evenness(const struct packing *packing, const struct schedule *schedule);

static inline uint32_t packing_lanes(const struct packing *packing) {
    return lanes_count(packing->packs_per_step, packing->blocks.window);
}

/* For this module's own files. */

/* All but a last step that has empty packs. */
static inline uint64_t packing_full_steps(const struct packing *packing) {
    return packing->steps - (packing->served < packing->steps * packing->packs_per_step);
}

bool packing_count_packs(const struct packing *packing, uint64_t *packs);
bool packing_balance(const struct packing *packing, uint64_t key, struct schedule *schedule);
