/* The memory that windows reserve. Streams of one order reserve the lanes that they read between
 * them, once; and all orders of a block set together reserve no more than all of it.
 *
 * The daemon has one list of windows, for --memory. Each user has another, for their quota, and is
 * charged what their own streams would reserve if nobody else had any. The caller does the locking.
 */
#pragma once

#include "daemon/base/budget.h"
#include "daemon/cache/window_spec.h"

/* One field of one stream. A list of them is a `struct buffer`. */
struct reservation {
    const struct window_spec *spec;
    struct window_need demand;
    void *owner;
    /* reservations_total() sets these. */
    uint64_t order_lanes; /* That the list's streams of this order read. */
    bool whole;           /* Its block set is reserved in full. */
};

/* The window spec must stay in place until it is removed. Remove it after a failure too. */
bool reservations_add(struct buffer *list, const struct window_spec *spec, size_t index,
                      void *owner);
void reservations_remove(struct buffer *list, const struct window_spec *spec);
uint64_t reservations_total(struct buffer *list);

/* What this many ranks of a job reserve between them, if nobody else has any window. */
uint64_t window_spec_need(const struct window_spec *spec, uint64_t ranks);

/* Why a stream that has been added does not fit the `room` that the list may take in all. */
struct shortfall {
    uint64_t need, free; /* For its order. */
    char purpose[64], remedy[160];
};

struct shortfall reservations_shortfall(struct buffer *list, const struct window_spec *spec,
                                        uint64_t room, uint64_t ring_bytes);

/* Charges a user's quota for a stream's window. They do nothing with the daemon's own budget, and a
 * stream may leave without having joined. These two do their own locking. */
int user_quota_join(struct budget *budget, const struct window_spec *spec, uint64_t ring_bytes,
                    struct error *err);
void user_quota_leave(struct budget *budget, const struct window_spec *spec);
