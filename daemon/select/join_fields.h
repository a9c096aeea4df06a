/* Which fields a join has, and what they are called. */
#pragma once

#include "daemon/select/join_state.h"

/* Sets `schema` and `fields`. */
int join_list_fields(struct join *join, struct error *err);

/* True if a field of the right side is one of integers that the left has too, which equal keys
 * must agree on. */
bool join_shares_field(const struct join *join, size_t right, size_t *left);
