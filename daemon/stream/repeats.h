/* Brings a snapshot's weighted ranges into proportion, by listing their eligible rows or samples as
 * often as plan/portions.h says. All that follows treats the list as it would one dataset. */
#pragma once

#include "daemon/base/budget.h"
#include "daemon/snapshot/eligible.h"
#include "daemon/stream/batch_source.h"

/* `eligible` has each row once, and is replaced. `picking` is a hash of what picked those. Without
 * `shuffled`, the ranges take turns. */
int repeat_rows(struct batch_source *source, const struct snapshot *snapshot, bool shuffled,
                struct hash picking, struct eligible *eligible, struct error *err);

/* The list is to free(), and its receipt to refund, even on failure. */
int repeat_samples(struct batch_source *source, const struct snapshot *snapshot, bool shuffled,
                   struct budget *budget, uint32_t **ids, uint32_t *count, struct receipt *receipt,
                   struct error *err);
