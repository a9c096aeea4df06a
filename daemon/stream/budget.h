/* The --memory budget. Whatever is charged keeps its receipt, and refunds it when it is freed.
 *
 * Each user has a budget of their own within the daemon's, and what they are charged counts in
 * both.
 */
#pragma once

#include "proto/bounds.h"
#include "proto/buffer.h"

#include <stdatomic.h>

struct budget {
    uint64_t limit; /* The daemon's, in a user's too. */
    _Atomic uint64_t used;
    /* May be NULL. Refunds what is only charged because it was free, until `bytes` are. */
    void (*relieve)(void *context, uint64_t bytes);
    void *context;

    /* Only a user's has these. */
    struct budget *parent;
    uint64_t quota;        /* UINT64_MAX for none. */
    struct buffer windows; /* This and the next are allowance.c's. */
    uint64_t window_bytes;
};

/* All zeros is a receipt for nothing. */
struct receipt {
    struct budget *budget;
    uint64_t bytes;
};

/* The most that could ever be charged to it. */
static inline uint64_t budget_most(const struct budget *budget) {
    return budget->parent ? min_u64(budget->quota, budget->limit) : budget->limit;
}

static inline uint64_t budget_own_free(const struct budget *budget, uint64_t used) {
    uint64_t most = budget->parent ? budget->quota : budget->limit;
    return most - min_u64(most, used);
}

static inline uint64_t budget_free(const struct budget *budget) {
    uint64_t own = budget_own_free(budget, budget->used);
    const struct budget *parent = budget->parent;
    return parent ? min_u64(own, budget_own_free(parent, parent->used)) : own;
}

/* Leaves the parent alone. */
static inline bool budget_take(struct budget *budget, uint64_t bytes) {
    uint64_t used = budget->used;
    do {
        if (bytes > budget_own_free(budget, used))
            return false;
    } while (!atomic_compare_exchange_weak(&budget->used, &used, used + bytes));
    return true;
}

/* The user's comes last, because it may be freed as soon as it is empty. */
static inline void budget_give(struct budget *budget, uint64_t bytes) {
    if (budget->parent)
        budget->parent->used -= bytes;
    budget->used -= bytes;
}

static inline bool budget_charge(struct budget *budget, uint64_t bytes, struct receipt *receipt) {
    if (!budget_take(budget, bytes))
        return false;
    if (budget->parent && !budget_take(budget->parent, bytes)) {
        budget->used -= bytes;
        return false;
    }
    *receipt = (struct receipt){budget, bytes};
    return true;
}

/* Makes a receipt of this budget, or one for nothing, larger or smaller. */
static inline bool budget_adjust(struct budget *budget, uint64_t bytes, struct receipt *receipt) {
    struct receipt more;
    if (bytes > receipt->bytes && !budget_charge(budget, bytes - receipt->bytes, &more))
        return false;
    if (bytes < receipt->bytes)
        budget_give(budget, receipt->bytes - bytes);
    *receipt = (struct receipt){budget, bytes};
    return true;
}

static inline void budget_refund(struct receipt *receipt) {
    if (receipt->bytes)
        budget_give(receipt->budget, receipt->bytes);
    *receipt = (struct receipt){0};
}
