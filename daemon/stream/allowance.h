/* A user's quota of memory. The daemon holds a window once for all its streams, whoever's they are;
 * each user is charged what their own streams would reserve if nobody else had any. */
#pragma once

#include "daemon/stream/budget.h"
#include "daemon/stream/supply.h"

/* These do nothing with the daemon's own budget. */

/* Explains, as shared_charge() does, if this much more would be beyond the quota. */
int allowance_check(const struct budget *budget, uint64_t bytes, const char *purpose,
                    struct error *err);
/* Charges for a stream's window. The terms must stay in place until it leaves, which it may do
 * without having joined. */
int allowance_join(struct budget *budget, const struct terms *terms, struct error *err);
void allowance_leave(struct budget *budget, const struct terms *terms);

/* What this many ranks of a job reserve between them, if nobody else has any window. */
uint64_t terms_need(const struct terms *terms, uint64_t ranks);

/* What streams of one order reserve of a field, if they read this many lanes between them. */
static inline uint64_t lanes_need(const struct terms *terms, const struct demand *demand,
                                  uint64_t lanes) {
    uint64_t ahead = max_u64(min_u64(lanes, terms->lanes_ahead) * demand->lane_bytes,
                             lanes * demand->floor_bytes);
    return min_u64(lanes * demand->lane_bytes + ahead, demand->most_bytes);
}
