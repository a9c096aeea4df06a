/* Enters durable changes into the index, and keeps the draft's totals and digest current. */
#pragma once

#include "daemon/write/pending_keys.h"

int draft_apply(struct txn *txn, struct dataset *dataset, const struct change *changes,
                size_t count, struct extent *extents, struct error *err);
