/* Where each window of an order starts in the commit log. With a filter that depends on all earlier
 * samples, so it is kept: a follower can then seek, even after those have been dropped. */
#pragma once

#include "daemon/log/commit_log.h"

struct seek_point {
    uint64_t window;
    struct commit_log_place place;
    uint64_t skip; /* The eligible rows of its first sample that earlier windows have. */
};

/* `order` is a hash of all that decides the windows. Finds the latest seek point up to `window`. */
int seek_points_find(struct dataset *dataset, struct hash order, uint64_t window,
                     struct seek_point *point, bool *found, struct error *err);
int seek_points_keep(struct dataset *dataset, struct hash order, const struct seek_point *point,
                     struct error *err);
/* Deletes those that lie before this sample. */
int seek_points_drop(struct txn *txn, uint64_t first_sample, struct error *err);
