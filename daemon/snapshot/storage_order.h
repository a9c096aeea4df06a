/* Remote data is fetched in large pieces, so it is listed in the order in which it is stored. That
 * order is the same on every node. A weighted range of local samples keeps its own. */
#pragma once

#include "daemon/snapshot/snapshot.h"

/* Gives every sample, by range, then by part, then as in the snapshot: to free(), or NULL if its
 * block source is local. */
int storage_order_samples(const struct snapshot *snapshot, uint32_t **order, struct error *err);
