/* The --memory budget. Whatever is charged keeps its receipt, and refunds it when it is freed. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

struct budget {
    uint64_t limit;
    _Atomic uint64_t used;
    /* May be NULL. Refunds what is only charged because it was free, until `bytes` are. */
    void (*relieve)(void *context, uint64_t bytes);
    void *context;
};

/* All zeros is a receipt for nothing. */
struct receipt {
    struct budget *budget;
    uint64_t bytes;
};

static inline uint64_t budget_free(const struct budget *budget) {
    return budget->limit - budget->used;
}

static inline bool budget_charge(struct budget *budget, uint64_t bytes, struct receipt *receipt) {
    uint64_t used = budget->used;
    do {
        if (bytes > budget->limit - used)
            return false;
    } while (!atomic_compare_exchange_weak(&budget->used, &used, used + bytes));
    *receipt = (struct receipt){budget, bytes};
    return true;
}

/* Makes a receipt of this budget, or one for nothing, larger or smaller. */
static inline bool budget_adjust(struct budget *budget, uint64_t bytes, struct receipt *receipt) {
    struct receipt more;
    if (bytes > receipt->bytes && !budget_charge(budget, bytes - receipt->bytes, &more))
        return false;
    if (bytes < receipt->bytes)
        budget->used -= receipt->bytes - bytes;
    *receipt = (struct receipt){budget, bytes};
    return true;
}

static inline void budget_refund(struct receipt *receipt) {
    if (receipt->budget)
        receipt->budget->used -= receipt->bytes;
    *receipt = (struct receipt){0};
}
