/* Which eligible row fills each slot of each global batch. docs/architecture.md has the model.
 *
 * Rows are cut into blocks, and an epoch's *sequence* is the blocks in a keyed order. Each lane
 * fills a fixed range of slots from its own stretch of the sequence, one shuffled window at a time.
 * Everything here is integer arithmetic on the settings, so any step can be computed alone. */
#pragma once

#include "daemon/plan/permutation.h"

#include <stdbool.h>

/* Saved states carry this. Any change to the rows that a setting yields needs a new number. */
#define ORDER_VERSION 1
#define ORDER_MAX_LANES 64

/* Remote rows are listed as they are stored, in blocks as large as a request. A large window has
 * more lanes, so that more nodes can each read their own. */
#define REMOTE_ORDER_VERSION 2
#define REMOTE_LANE_BYTES ((uint64_t)64 << 20)
#define REMOTE_MAX_LANES 1024
#define ORDER_MAX_ROWS ((uint64_t)1 << 56)
#define ORDER_BLOCK_BYTES ((uint64_t)128 << 10)

struct order_settings {
    uint64_t rows;        /* 1 to ORDER_MAX_ROWS. */
    uint64_t batch;       /* The global batch size, 1 to 2^31. */
    uint64_t block_rows;  /* 1 to 2^20 - 1. */
    uint64_t window_rows; /* Under one batch counts as one batch. */
    uint64_t seed;
    uint64_t max_steps; /* 0 for no limit. Needs drop_last. */
    bool shuffle;
    bool drop_last;
    unsigned lanes; /* 0 for ORDER_MAX_LANES. */
};

struct order {
    struct order_settings settings;
    uint64_t full_steps;
    uint64_t tail;  /* Rows after the last full batch. */
    uint64_t steps; /* With the tail's step, if it is served. */
    uint64_t window_steps;
    unsigned lanes;
};

struct epoch {
    const struct order *order;
    uint64_t number;
    uint64_t key;
    uint64_t rotation;
    struct permutation blocks;
};

/* The rows that fill slots [first_slot, first_slot + slots) of some consecutive steps. */
struct window {
    uint64_t first_step, steps;
    uint64_t first_slot, slots;
    uint64_t rows;
    uint64_t first_block; /* Where it starts in the sequence, before rotation is wrapped... */
    uint64_t skip;        /* ...and the rows of that block which come before it. */
    uint64_t gap_at,
        gap; /* Indices from gap_at on step over the rows that the short block lacks. */
    struct permutation shuffle;
};

/* A row of a window: the `offset`-th row of the window's `block`-th block. */
struct place {
    uint64_t block;
    uint64_t offset;
};

/* Offsets [begin, end) of a block belong to the window. Offset 0 is eligible row `row`. */
struct block_span {
    uint64_t row, begin, end;
};

/* What one data rank gets at one step. */
struct slice {
    uint64_t first_slot, slots;
    uint64_t valid, global_valid;
};

/* A power of two, so that any such number of nodes up to it divides the lanes. */
unsigned order_remote_lanes(uint64_t window_bytes);

void order_init(struct order *order, const struct order_settings *settings);
/* `size` must divide the batch. */
struct slice order_slice(const struct order *order, uint64_t step, uint32_t rank, uint32_t size);
/* The first slot of a lane; for `lanes`, the batch size. */
uint64_t order_lane_start(const struct order *order, unsigned lane);
unsigned order_lane_of(const struct order *order, uint64_t slot);
/* No window of this lane spans more blocks. */
uint64_t order_window_blocks(const struct order *order, unsigned lane);

/* Steps [first, end), counted on through later epochs. */
struct steps {
    uint64_t first, end;
};

/* The steps of the lane's window that has `step`, which may lie in a later epoch. */
struct steps order_window_steps(const struct order *order, unsigned lane, uint64_t step);

void epoch_init(struct epoch *epoch, const struct order *order, uint64_t number);
void epoch_window(const struct epoch *epoch, unsigned lane, uint64_t step, struct window *window);

#define WINDOW_MAX_PLACES 128
/* Where `count` slots from `slot` on come from. They must lie in the window. */
void window_places(const struct epoch *epoch, const struct window *window, uint64_t step,
                   uint64_t slot, size_t count, struct place *places);
uint64_t window_blocks(const struct epoch *epoch, const struct window *window);
struct block_span window_block(const struct epoch *epoch, const struct window *window,
                               uint64_t block);
