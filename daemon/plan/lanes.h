/* The order of whole samples that come over a network, where a read must be long and a node should
 * fetch only what its ranks serve. docs/architecture.md has the model.
 *
 * Samples are numbered in storage order and cut into *blocks*, each worth one read. An epoch's
 * sequence is the blocks in a keyed order. The *slots* of a step are the samples of a global batch,
 * or its packs. Each *lane* fills an equal share of them from its own stretch of the sequence, a
 * few blocks at a time. Odd lanes go backwards, so two lanes that share a block need it together.
 */
#pragma once

#include "daemon/plan/schedule.h"

/* As SCHEDULE_VERSION, for data that comes over a network. */
#define LANES_VERSION 2
#define LANES_MOST 1024
/* Set in the first sample of each of a lane's windows. */
#define WINDOW_START ((uint32_t)1 << 31)

/* All zeros for an order without lanes. */
struct blocks {
    const uint32_t *starts; /* Each block's first sample, and then the number of samples. */
    uint32_t count;
    uint32_t window; /* Blocks that all lanes together shuffle at a time; at least 1. */
};

uint32_t blocks_find(const struct blocks *blocks, uint32_t sample);

/* At most `most`. It divides `slots`, and does not depend on the mesh. */
uint32_t lanes_count(uint32_t slots, uint32_t most);
/* A block is served within about this many of an epoch's `steps`. */
uint64_t lanes_window_steps(const struct blocks *blocks, uint32_t lanes, uint64_t steps);

/* Which of the `steps * slots` units of all stretches, laid end to end, fills a slot. */
static inline uint64_t lanes_unit(uint32_t lanes, uint32_t slots, uint64_t steps, uint64_t step,
                                  uint32_t slot) {
    uint32_t width = slots / lanes, lane = slot / width;
    return (lane * steps + (lane % 2 ? steps - 1 - step : step)) * width + slot % width;
}

/* Samples of several kinds, of which every stretch should have its share. */
struct kinds {
    const uint32_t *kind_of, *sizes;
    uint32_t count;
};

/* Writes the sequence, not yet shuffled within its windows. `kinds` may be NULL. False when out of
 * memory. */
bool lanes_write_sequence(const struct blocks *blocks, uint32_t lanes, const struct kinds *kinds,
                          uint64_t key, uint32_t *out);
/* Shuffles each window among these samples, and clears their marks. */
void lanes_shuffle_windows(uint32_t *samples, size_t count, uint64_t key);
