/* Commits a version without the damaged samples. The totals are counted afresh from the intact
 * ones, because a record that is itself damaged cannot be taken out of the old totals. */
#pragma once

#include "daemon/dataset/samples.h"
#include "daemon/index/totals.h"

/* It must not move. The dataset stays frozen from its beginning to its end. */
struct repair {
    struct dataset *dataset;
    Record__Version *draft;
    struct totals totals;
    struct bookmark last;       /* Of the draft's records. */
    struct bookmark unreadable; /* The record before, if that could not be read. */
    struct buffer removals;
    size_t settled; /* Past this, `removals` has only records of `unreadable`'s key. */
};

/* Refused while the dataset has writers. Unless it fails, call repair_end(). */
int repair_begin(struct repair *repair, struct dataset *dataset, struct error *err);
/* Call for every record of the table of samples, in order. `record` is NULL if it is unreadable. */
int repair_note(struct repair *repair, const struct bookmark *bookmark,
                const Record__Sample *record, bool intact, struct error *err);
/* True if the draft has damaged samples, or wrong totals. */
bool repair_is_needed(const struct repair *repair);
int repair_commit(struct repair *repair, uint64_t *version, struct error *err);
void repair_end(struct repair *repair);
