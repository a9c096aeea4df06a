#pragma once

#include "daemon/plan/order.h"

/* The eligible rows in some slots of a step, found the plain way. Returns false if any lies outside
 * the blocks that its window says it has. */
bool order_rows(const struct epoch *epoch, uint64_t step, struct slice slice, uint64_t *rows);
