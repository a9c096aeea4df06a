/* The --memory budget. Whatever is charged keeps its receipt, and refunds it when it is freed.
 *
 * Each user has a budget of their own within the daemon's, and what they are charged counts in
 * both.
 */
#pragma once

#include "proto/bounds.h"
#include "proto/buffer.h"
#include "proto/error.h"
#include "proto/text.h"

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
    struct buffer windows; /* This and the next are reservation.c's. */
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
bool budget_take(struct budget *budget, uint64_t bytes);
/* Charges the budget, or explains why it cannot. `purpose` completes "... needs 2 GiB". */
int budget_charge(struct budget *budget, uint64_t bytes, const char *purpose,
                  struct receipt *receipt, struct error *err);
/* Makes a receipt of this budget, or one for nothing, larger or smaller. */
bool budget_adjust(struct budget *budget, uint64_t bytes, struct receipt *receipt);
void budget_refund(struct receipt *receipt);
int budget_refuse_quota(const struct budget *budget, const char *purpose, uint64_t bytes,
                        uint64_t free_bytes, const char *remedy, struct error *err);
