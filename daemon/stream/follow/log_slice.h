/* Some consecutive samples of a commit log, as a snapshot and its rows. It has maps of its own, so
 * that a segment which is dropped does not stay mapped. */
#pragma once

#include "daemon/log/commit_log.h"

#include "daemon/stream/rows/rows.h"

/* All zeros is none. Close it even if opening fails. */
struct log_slice {
    struct log_range *range; /* The snapshot's origin. */
    struct rows *rows;       /* Selected, and not yet planned. */
    struct receipt receipt;
};

/* The samples must be committed. */
int log_slice_open(struct log_slice *slice, struct dataset *dataset,
                   const struct commit_log_place *first, uint64_t samples,
                   Wire__OpenStream *request, struct budget *budget, struct error *err);
void log_slice_close(struct log_slice *slice);

/* Has the kernel read the served fields, if they have left the page cache. */
void log_slice_prefetch(const struct log_slice *slice);

/* Moves `place` on by this many committed samples. */
int log_slice_skip(struct dataset *dataset, struct commit_log_place *place, uint64_t samples,
                   struct error *err);
