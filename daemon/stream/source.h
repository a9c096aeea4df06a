/* What the pump needs from a kind of stream. A batch is filled in parts: each part goes through the
 * steps in order on one thread at a time, so it may keep state without locks. */
#pragma once

#include "daemon/plan/order.h"
#include "proto/error.h"

#define SOURCE_MAX_PARTS ORDER_MAX_LANES

struct source {
    uint64_t steps; /* In an epoch; at least 1. */
    uint64_t slot_bytes;
    uint64_t batch_bytes; /* The fields' share of a slot. */
    unsigned parts;

    struct slice (*slice)(const struct source *source, uint64_t step);
    int (*fill)(struct source *source, unsigned part, uint64_t epoch, uint64_t step, uint8_t *slot,
                struct error *err);
    void (*free)(struct source *source);
};
