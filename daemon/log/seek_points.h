/* Where each window of an order starts in the commit log. With a filter that depends on all earlier
 * samples, so it is kept: a follower can then seek, even after those have been dropped. */
#pragma once

#include "daemon/log/commit_log.h"

struct mark {
    uint64_t window;
    struct ledger_place place;
    uint64_t skip; /* The eligible rows of its first sample that earlier windows have. */
};

/* `order` is a hash of all that decides the windows. Finds the latest mark up to `window`. */
int marks_find(struct dataset *dataset, struct hash order, uint64_t window, struct mark *mark,
               bool *found, struct error *err);
int marks_keep(struct dataset *dataset, struct hash order, const struct mark *mark,
               struct error *err);
/* Deletes those that lie before this sample. */
int marks_drop(struct txn *txn, uint64_t first_sample, struct error *err);
