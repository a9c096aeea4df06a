/* Whether two sides can be joined, belong together, and are cheap to read together. */
#pragma once

#include "daemon/select/join_state.h"

/* These two are for a join that is being made. */
int join_check_sides(const struct join *join, struct error *err);
int join_note_scattering(struct join *join, struct error *err);

/* For a join on equal keys: reads the fields of integers that both sides have, and fails with
 * CODE_CONFLICT if they differ in any sample. */
int join_compare_shared(const struct join *join, struct error *err);
