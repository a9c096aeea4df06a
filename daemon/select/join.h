/* Two snapshots side by side: the left one's samples, with the fields of their partners on the
 * right. It borrows both sides' lists, and adds a derived table of maps only if their keys differ.
 * A view of a join is a join without a right side. */
#pragma once

#include "daemon/select/join_state.h"

struct hash join_digest(const Record__Join *record);

/* Takes over the parts, even on failure. A view's second is all zeros. */
int join_acquire(struct part parts[2], const Record__Join *record, struct hash alias,
                 struct composite **out, struct error *err);
