/* How well a stream of rows mixes its samples, measured on some of its first epoch's batches. */
#pragma once

#include "daemon/stream/rows/rows.h"

/* Distinct samples in a global batch, on average. Of a larger batch, 65,536 rows are counted. */
struct shuffle_quality {
    double ours, uniform;
};

int shuffle_quality_measure(const struct rows *rows, struct shuffle_quality *mixing,
                            struct error *err);

/* If a quick look finds the rows badly mixed, says so in their plan, with what would mix well. */
void shuffle_quality_advise(struct rows *rows, uint64_t window_bytes);
