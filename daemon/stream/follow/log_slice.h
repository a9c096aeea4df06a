/* Some consecutive samples of a commit log, as a snapshot and its rows. It has maps of its own, so
 * that a segment which is dropped does not stay mapped. */
#pragma once

#include "daemon/log/commit_log.h"

#include "daemon/stream/rows/rows.h"

/* All zeros is none. Close it even if opening fails. */
struct stretch {
    struct log_range *range; /* The snapshot's origin. */
    struct rows *rows;       /* Selected, and not yet planned. */
    struct receipt receipt;
};

/* The samples must be committed. */
int stretch_open(struct stretch *stretch, struct dataset *dataset, const struct ledger_place *first,
                 uint64_t samples, Wire__OpenStream *request, struct budget *budget,
                 struct error *err);
void stretch_close(struct stretch *stretch);

/* Has the kernel read the served fields, if they have left the page cache. */
void stretch_foresee(const struct stretch *stretch);

/* Moves `place` on by this many committed samples. */
int stretch_skip(struct dataset *dataset, struct ledger_place *place, uint64_t samples,
                 struct error *err);
