/* What an epoch of a mixture holds. It is the shortest in which every dataset is served whole and
 * all are in proportion: one is served once, and the others as often as their weights ask. The part
 * of a pass that is left over is spread evenly through its dataset.
 *
 * A dataset is a list of *items* with some *units* each: runs of rows, or samples of one unit. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Repeats are listed, so they may add only so many items. */
#define PORTIONS_MAX_REPEATS ((uint64_t)1 << 28)

/* Set the first three, and zero the rest. A dataset with weight must have units. */
struct portion {
    uint64_t weight, items, units;
    uint64_t quota; /* Its units in an epoch. */

    uint64_t given;
    uint64_t item, seen, taken; /* In this pass. */
};

/* Sets the quotas, and gives a bound on the items, or 0 if there would be too many. Weights are
 * below 2^32, and not all 0. The epoch is `times` as long as it need be. */
uint64_t portions_settle(struct portion *portions, size_t count, uint32_t times);

/* The first `units` of an item. */
struct portion_item {
    size_t portion;
    uint64_t item, units;
};

struct portion_walk {
    struct portion *portions;
    size_t count;
    bool in_turns; /* Keeps every stretch in proportion, instead of each dataset together. */
    uint64_t (*units_of)(const void *context, size_t portion, uint64_t item); /* NULL for 1. */
    const void *context;
};

/* False after the last. */
bool portions_next(const struct portion_walk *serving, struct portion_item *item);
